"""The specifications of the public SQL functions, and the macros that define them on a connection."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from duckrt.common.access_settings import AccessSettings
from duckrt.common.sql_settings import build_current_settings_sql
from duckrt.common.sql_text import join_with_commas, quote_identifier, quote_literal
from duckrt.planner import result_schemas
from duckrt.planner.arguments import APPENDED_ARGUMENTS, MODEL_ARGUMENTS, QUERY_ARGUMENTS, SCHEMA_ARGUMENTS
from duckrt.planner.result_columns import ResultColumn, build_text_columns
from duckrt.serialization.model_table import MODEL_TABLE_COLUMNS
from duckrt.tasks.query import PredictionQuery

# Takes the call's ExecutionContext, which a higher layer defines, and yields its result batches.
EntryPoint = Callable[[Any], Iterable[Mapping[str, Any]]]


@dataclass(frozen=True)
class RejectedArguments:
    """Arguments that a macro declares only to explain that they have no effect."""

    names: tuple[str, ...] = ()
    reason: str = ""  # completes "`name` has no effect ..."


@dataclass(frozen=True)
class FunctionSpec:
    name: str
    entry_point: str | EntryPoint  # a string is 'module:function' under duckrt, imported only when the function runs
    arguments: tuple[str, ...]
    result_schema: list[ResultColumn] | Callable[[PredictionQuery], list[ResultColumn]]
    rejected_arguments: RejectedArguments = RejectedArguments()
    has_row_keys: bool = False  # each result row starts with the key of the target table
    is_fit_only: bool = False  # predicts no rows
    requires_model: bool = False  # `fitted` must be set
    checks_inputs: bool = True  # refuses a column that the stored model relies on and can no longer read
    detects_leakage: bool = True
    supports_pushdown: bool = False  # with a stored model, needs only the rows reachable from the query rows
    reads_later_rows: bool = False  # scores outcomes, which may follow the anchor
    returns_embedding: bool = False  # the first result column is as wide as the model's hidden state
    returns_prediction_sql: bool = False  # the result is rt_predict's statement, so its plan must be cached too
    preserves_notices: bool = False  # does not replace the notices of the connection's previous call

    def __deepcopy__(self, memo: dict[int, object]) -> "FunctionSpec":
        return self

    @property
    def has_target(self) -> bool:
        """Whether the function takes the positional arguments `table` and `column`."""
        return "anchor" in self.arguments

    def accepts_argument(self, name: str) -> bool:
        return name in self.arguments and name not in self.rejected_arguments.names


_COMMON_ARGUMENTS = (*QUERY_ARGUMENTS, *SCHEMA_ARGUMENTS, *MODEL_ARGUMENTS, "k")
PREDICT_ARGUMENTS = (*_COMMON_ARGUMENTS, "fitted")
FIT_ARGUMENTS = (*_COMMON_ARGUMENTS, "finetune")
_BACKTEST_ARGUMENTS = (*PREDICT_ARGUMENTS, "folds")
_EXPLAIN_ARGUMENTS = (*PREDICT_ARGUMENTS, "top")
_LABEL_ARGUMENTS = (*(name for name in QUERY_ARGUMENTS if name not in ("rows", "new_rows")), *SCHEMA_ARGUMENTS)
_REJECTED_BY_BACKTESTS = RejectedArguments(("new_rows", "assume"), "on a backtest, which scores historical rows")

_FUNCTION_SPECS = (
    FunctionSpec(
        "rt_predict",
        "functions.predict:run_predict",
        PREDICT_ARGUMENTS,
        result_schemas.build_prediction_columns,
        has_row_keys=True,
        supports_pushdown=True,
    ),
    FunctionSpec(
        "rt_evaluate",
        "functions.evaluate:run_evaluate",
        _BACKTEST_ARGUMENTS,
        result_schemas.build_evaluation_columns,
        rejected_arguments=_REJECTED_BY_BACKTESTS,
        reads_later_rows=True,
    ),
    FunctionSpec(
        "rt_backtest",
        "functions.backtest:run_backtest",
        _BACKTEST_ARGUMENTS,
        result_schemas.build_backtest_columns,
        rejected_arguments=_REJECTED_BY_BACKTESTS,
        reads_later_rows=True,
        has_row_keys=True,
    ),
    FunctionSpec(
        "rt_monitor",
        "functions.monitor:run_monitor",
        (*QUERY_ARGUMENTS, *SCHEMA_ARGUMENTS, "level", "k", "fitted", "predictions"),
        result_schemas.build_evaluation_columns,
        rejected_arguments=RejectedArguments(("new_rows", "assume"), "on rt_monitor, which scores stored rows"),
        reads_later_rows=True,
        checks_inputs=False,
    ),
    FunctionSpec(
        "rt_drift",
        "functions.drift:run_drift",
        (*QUERY_ARGUMENTS, *SCHEMA_ARGUMENTS, "fitted"),
        result_schemas.DRIFT_COLUMNS,
        rejected_arguments=RejectedArguments(("rows", "new_rows", "assume"), "on rt_drift, which reads whole tables"),
        requires_model=True,
        checks_inputs=False,
    ),
    FunctionSpec(
        "rt_explain",
        "functions.explain:run_explain",
        _EXPLAIN_ARGUMENTS,
        result_schemas.build_explanation_columns,
        rejected_arguments=RejectedArguments(("level",), "on an explanation"),
        has_row_keys=True,
        supports_pushdown=True,
    ),
    FunctionSpec(
        "rt_context",
        "functions.context:run_context",
        PREDICT_ARGUMENTS,
        result_schemas.build_context_columns,
        has_row_keys=True,
        supports_pushdown=True,
    ),
    FunctionSpec(
        "rt_fit",
        "functions.fit:run_fit",
        FIT_ARGUMENTS,
        [ResultColumn(name, column_type) for name, column_type in MODEL_TABLE_COLUMNS.items()],
        rejected_arguments=RejectedArguments(("assume",), "on rt_fit, which reads the stored values"),
        is_fit_only=True,
    ),
    FunctionSpec(
        "rt_embed",
        "functions.embed:run_embed",
        PREDICT_ARGUMENTS,
        result_schemas.build_time_columns,
        rejected_arguments=RejectedArguments(("k", "level", "samples"), "on an embedding"),
        has_row_keys=True,
        supports_pushdown=True,
        returns_embedding=True,
    ),
    FunctionSpec(
        "rt_labels",
        "functions.labels:run_labels",
        _LABEL_ARGUMENTS,
        result_schemas.build_label_columns,
        rejected_arguments=RejectedArguments(("assume",), "on rt_labels, which reads the stored values"),
        has_row_keys=True,
    ),
    FunctionSpec(
        "rt_sql",
        "functions.sql:run_sql",
        PREDICT_ARGUMENTS,
        build_text_columns("sql"),
        returns_prediction_sql=True,
    ),
    FunctionSpec(
        "rt_schema",
        "functions.schema:run_schema",
        SCHEMA_ARGUMENTS,
        build_text_columns("table_name", "column_name", "role", "target", "source", "note", "available_at"),
    ),
    FunctionSpec(
        "rt_notices",
        "functions.notices:run_notices",
        (),
        build_text_columns("notice"),
        preserves_notices=True,
    ),
)
FUNCTIONS = {function.name: function for function in _FUNCTION_SPECS}


def build_macro_sql(function: FunctionSpec) -> str:
    """Define the table macro. `_rt_plan` generates the SELECT at bind time, and the caller's transaction runs it."""
    positional_names = ["table", "column"] if function.has_target else []
    parameters = [quote_identifier(name) for name in positional_names]
    ordered_names = [name for name in function.arguments if name not in APPENDED_ARGUMENTS]
    ordered_names += [name for name in APPENDED_ARGUMENTS if name in function.arguments]
    parameters += [f"{quote_identifier(name)} := NULL" for name in ordered_names]
    explicit = join_with_commas(
        f"{quote_literal(name)}, {quote_identifier(name)}" for name in (*positional_names, *function.arguments)
    )
    defaults = join_with_commas(f"{quote_literal(name)}, getvariable('rt_{name}')" for name in function.arguments)
    # The width of an embedding is read from the checkpoint during planning.
    access = f", 'access', {AccessSettings.build_select_sql()}" if function.returns_embedding else ""
    return f"""CREATE OR REPLACE TEMP MACRO {function.name}({join_with_commas(parameters)}) AS TABLE
FROM query(_rt_plan(json_object(
    'function', '{function.name}', 'explicit', json_object({explicit}), 'defaults', json_object({defaults}),
    'settings', {build_current_settings_sql()},
    'database', current_database(), 'search_path', current_setting('search_path'),
    'statement', json_array(current_connection_id(), current_query_id(), epoch_us(now())){access}
)::VARCHAR));"""


def build_all_macros_sql() -> str:
    return "\n".join(map(build_macro_sql, FUNCTIONS.values()))
