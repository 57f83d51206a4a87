"""Runs the SQL calls whose results a report shows."""

from dataclasses import dataclass, replace
from typing import Any

import duckdb
import pyarrow as pa
import pyarrow.compute as pc

from duckrt.common.errors import DuckrtError
from duckrt.common.sql_text import join_with_commas, quote_identifier, quote_literal
from duckrt.hosts.connection import register_functions
from duckrt.planner.registry import FUNCTIONS
from duckrt.planner.transfer_sql import get_key_columns
from duckrt.schema.references import parse_entity
from duckrt.tasks.query import PredictionQuery, TaskType

ATTRIBUTIONS_PER_ROW = 10
MAX_EXPLAINED_BACKTEST_ROWS = 500
MAX_HISTORY_WINDOWS = 12  # before the first fold of the backtest


def _build_literal_sql(value: object) -> str:
    if isinstance(value, list):
        return f"[{join_with_commas(map(_build_literal_sql, value))}]"
    return quote_literal(value) if isinstance(value, str) else str(value).lower()


@dataclass
class ReportCall:
    table: str
    column: str
    arguments: dict[str, Any]  # the named arguments

    def build_sql(self, function_name: str) -> str:
        """Call `function_name` with those of the arguments that it accepts."""
        function = FUNCTIONS[function_name]
        values = [quote_literal(self.table), quote_literal(self.column)] if function.has_target else []
        for name, value in self.arguments.items():
            if function.accepts_argument(name):
                values.append(f"{name} := {_build_literal_sql(value)}")
        return f"FROM {function_name}({join_with_commas(values)})"

    def with_arguments(self, **changes: object) -> "ReportCall":
        return replace(self, arguments=self.arguments | changes)


@dataclass
class ReportData:
    """In every table of rows, the key columns are renamed key_0, key_1, ..."""

    call: ReportCall
    query: PredictionQuery
    key_names: list[str]
    scores: pa.Table  # from rt_evaluate
    backtest_rows: pa.Table  # from rt_backtest
    attributions: pa.Table  # from rt_explain
    explains_backtest_rows: bool  # true if the call has no query rows to explain
    schema: pa.Table  # from rt_schema
    notices: list[str]
    monitored_scores: pa.Table | None = None  # from rt_monitor
    # These two are set for a numeric forecast whose entities share their windows.
    forecast_rows: pa.Table | None = None  # from rt_predict
    labels: pa.Table | None = None  # from rt_labels

    @property
    def key_aliases(self) -> list[str]:
        return _build_key_aliases(len(self.key_names))


def _build_key_aliases(key_count: int) -> list[str]:
    return [f"key_{index}" for index in range(key_count)]


def _rename_key_columns(rows: pa.Table, first_result_column: str) -> pa.Table:
    key_count = rows.column_names.index(first_result_column)
    return rows.rename_columns([*_build_key_aliases(key_count), *rows.column_names[key_count:]])


def _build_digest_sql(columns: list[str]) -> str:
    return f"md5(concat_ws(chr(31), {join_with_commas(map(quote_identifier, columns))}))"


def _build_latest_rows_filter(con: duckdb.DuckDBPyConnection, backtest_rows: pa.Table, key_names: list[str]) -> str:
    """Build a `rows` predicate that selects the most recent of `backtest_rows`."""
    digest_sql = _build_digest_sql(_build_key_aliases(len(key_names)))
    keys = con.from_arrow(backtest_rows).aggregate(f"{digest_sql} AS digest, max(as_of) AS latest", "digest")
    latest_keys = keys.order("latest DESC, digest").limit(MAX_EXPLAINED_BACKTEST_ROWS).fetchall()
    digests = join_with_commas(quote_literal(digest) for digest, _ in latest_keys)
    return f"{_build_digest_sql(key_names)} IN ({digests})"


def _include_target_table(call: ReportCall) -> ReportCall:
    """rt_schema has no target table, so a `tables` argument must list it."""
    if not call.arguments.get("tables"):
        return call
    target_table = quote_identifier(*parse_entity(call.table).table)
    return call.with_arguments(tables=[target_table, *call.arguments["tables"]])


def _build_history_sql(call: ReportCall, backtest_rows: pa.Table) -> str:
    """Select the labels of the last windows before the backtest's."""
    arguments = {name: value for name, value in call.arguments.items() if name != "steps"}
    first_time = pc.min(backtest_rows["as_of"]).as_py()
    return (
        f"{replace(call, arguments=arguments).build_sql('rt_labels')} WHERE as_of < {quote_literal(str(first_time))} "
        f"QUALIFY dense_rank() OVER (ORDER BY as_of DESC) <= {MAX_HISTORY_WINDOWS}"
    )


def collect_report_data(con: duckdb.DuckDBPyConnection, call: ReportCall) -> ReportData:
    service = register_functions(con)
    notices: list[str] = []

    def run_call(sql: str) -> pa.Table:
        rows = con.sql(sql).to_arrow_table()
        if len(rows):
            notices.extend(notice for (notice,) in con.execute("FROM rt_notices()").fetchall())
        return rows

    # The key names come from the plan, since a result may rename them.
    query = service.plan_call(call.build_sql("rt_backtest"), con).plan.query
    assert query
    key_names = [column.name for column in get_key_columns(query)]

    # This call fits nothing, so an error in `predictions` is reported before the backtest starts.
    monitored_scores = run_call(call.build_sql("rt_monitor")) if "predictions" in call.arguments else None
    scores = run_call(call.build_sql("rt_evaluate"))
    backtest_rows = _rename_key_columns(run_call(call.build_sql("rt_backtest")), "as_of")
    if not len(backtest_rows):
        raise DuckrtError("No row of the backtest has a list, as no item was known by then. Use a later anchor.")

    explain_call = call.with_arguments(top=ATTRIBUTIONS_PER_ROW)
    attributions = run_call(explain_call.build_sql("rt_explain"))
    explains_backtest_rows = not len(attributions) and bool(key_names)
    if explains_backtest_rows:
        row_filter = _build_latest_rows_filter(con, backtest_rows, key_names)
        attributions = run_call(explain_call.with_arguments(rows=row_filter).build_sql("rt_explain"))

    forecast_rows = None
    labels = None
    if query.has_series and query.task_type is TaskType.REGRESSION:
        forecast_rows = _rename_key_columns(run_call(call.build_sql("rt_predict")), "as_of")
        labels = _rename_key_columns(run_call(_build_history_sql(call, backtest_rows)), "as_of")

    schema = run_call(_include_target_table(call).build_sql("rt_schema"))
    return ReportData(
        call,
        query,
        key_names,
        scores,
        backtest_rows,
        _rename_key_columns(attributions, "source_table"),
        explains_backtest_rows,
        schema,
        notices=list(dict.fromkeys(notices)),
        monitored_scores=monitored_scores,
        forecast_rows=forecast_rows,
        labels=labels,
    )
