"""Plans one call from its arguments and the catalog. Planning reads no data and has no side effects."""

from dataclasses import dataclass, field, replace

from duckrt.common.errors import DuckrtError
from duckrt.common.model_options import ModelOptions
from duckrt.common.timestamps import Interval
from duckrt.graph.assumptions import Assumption
from duckrt.model.sources import read_embedding_width
from duckrt.planner.arguments import Arguments, parse_schema_options
from duckrt.planner.assumptions import parse_assumptions
from duckrt.planner.model_arguments import parse_model_options
from duckrt.planner.query_parser import parse_query
from duckrt.planner.registry import FUNCTIONS, FunctionSpec
from duckrt.planner.result_columns import ResultColumn, build_embedding_column
from duckrt.planner.result_schemas import build_prediction_columns
from duckrt.planner.saved_predictions import SavedPredictions, plan_saved_predictions, resolve_predictions_table
from duckrt.planner.table_arguments import resolve_model_table
from duckrt.pushdown.requests import RowRequest, list_row_requests, select_deferred_tables
from duckrt.schema.availability import list_availability_dates
from duckrt.schema.builder import SchemaBuilder
from duckrt.schema.catalog import Catalog
from duckrt.schema.model import Column, RoleExclusions, Schema, Table
from duckrt.schema.nested_values import is_nested_type
from duckrt.schema.options import SchemaOptions
from duckrt.schema.types import DATETIME_FAMILIES, TypeFamily, get_element_type, get_type_family
from duckrt.tasks.query import PredictionQuery, QueryType, TaskType

DEFAULT_K = 10
DEFAULT_TOP = 5


@dataclass(frozen=True)
class InferencePlan:
    """The inputs for verifying the proposed schema against the data."""

    schema_options: SchemaOptions = field(default_factory=SchemaOptions)
    role_exclusions: RoleExclusions = field(default_factory=RoleExclusions)
    committed_table_names: frozenset[str] = frozenset()  # the tables that the planner's connection can list


@dataclass(frozen=True)
class TransferPlan:
    """The data that the statement sends to the workspace."""

    columns: dict[Table, list[Column]] = field(default_factory=dict)
    deferred_tables: dict[Table, int] = field(default_factory=dict)  # sent only on request; estimated row counts
    row_requests: list[RowRequest] = field(default_factory=list)  # the requests that the statement can serve


@dataclass(frozen=True)
class FunctionParameters:
    """The arguments that belong neither to the query nor to the model."""

    k: int = DEFAULT_K  # items in each ranking
    folds: int | None = None
    top: int = DEFAULT_TOP  # attributions for each prediction
    finetune: Interval | None = None
    assumptions: list[Assumption] = field(default_factory=list)


@dataclass(frozen=True)
class ArgumentSources:
    """The names of the arguments that have a value, by the source of that value."""

    explicit: frozenset[str] = frozenset()
    variables: frozenset[str] = frozenset()


@dataclass(frozen=True)
class CallPlan:
    """Everything that is known about a call before any data is read.

    `schema` and `query` are proposals, which an execution corrects in place. So each execution takes a deep copy.
    """

    function: FunctionSpec
    result_columns: list[ResultColumn]
    schema: Schema = field(default_factory=Schema)
    query: PredictionQuery | None = None
    options: ModelOptions = field(default_factory=ModelOptions)
    model_table: Table | None = None  # the table that `fitted` names
    parameters: FunctionParameters = field(default_factory=FunctionParameters)
    inference: InferencePlan = field(default_factory=InferencePlan)
    transfer: TransferPlan = field(default_factory=TransferPlan)
    argument_sources: ArgumentSources = field(default_factory=ArgumentSources)
    saved_predictions: SavedPredictions | None = None  # the table that `predictions` names
    cache_key: str = ""  # the running statement looks the plan up by this key
    is_foreground: bool = False  # planned on the main thread, so Ctrl-C cancels it

    @property
    def fits_depend_on_rows(self) -> bool:
        """Whether the query rows determine which estimators are fitted."""
        return self.query is not None and _fits_depend_on_rows(self.query, self.parameters.finetune)

    @property
    def source_table(self) -> Table | None:
        """The physical table that holds the query rows."""
        if self.query is None:
            return None
        return self.query.target_table.derived_from or self.query.target_table

    def with_options(self, options: ModelOptions, k: int) -> "CallPlan":
        """Return a copy with the `options` and `k` of a stored model."""
        return replace(self, options=options, parameters=replace(self.parameters, k=k))


def build_call_plan(function: FunctionSpec, arguments: Arguments, catalog: Catalog) -> CallPlan:
    if function.has_target:
        return _plan_query_call(function, arguments, catalog)
    assert isinstance(function.result_schema, list)
    if not function.arguments:
        return CallPlan(function, function.result_schema)
    builder = SchemaBuilder(catalog, parse_schema_options(arguments), [])
    schema = builder.build_reachable_schema([])
    return CallPlan(
        function,
        function.result_schema,
        schema,
        inference=_plan_inference(builder, catalog),
        transfer=TransferPlan(_plan_columns(schema, query_columns=set())),
    )


def to_prediction_plan(plan: CallPlan) -> CallPlan:
    """Return rt_predict's plan for the same arguments."""
    assert plan.query
    return replace(
        plan,
        function=FUNCTIONS["rt_predict"],
        result_columns=build_prediction_columns(plan.query),
        cache_key=f"{plan.cache_key}/predict",
    )


def _plan_query_call(function: FunctionSpec, arguments: Arguments, catalog: Catalog) -> CallPlan:
    query, schema, builder = parse_query(arguments, catalog)
    _validate_task_arguments(arguments, query)
    arguments.reject(function.rejected_arguments.names, function.rejected_arguments.reason)
    parameters = _parse_parameters(function, arguments, query, schema)
    options = parse_model_options(arguments, query)
    predictions_table = resolve_predictions_table(arguments, catalog, query, schema)
    model_table = resolve_model_table(arguments, catalog, query.target_table, index=len(schema.tables))
    if function.requires_model and model_table is None:
        raise DuckrtError(f"{function.name} needs a stored model. Name a table from rt_fit, like fitted := 'model'.")
    transfer = _plan_transfer(function, query, schema, model_table, catalog)
    saved_predictions = None
    if predictions_table:
        source_columns = transfer.columns[query.target_table.derived_from or query.target_table]
        saved_predictions = plan_saved_predictions(predictions_table, query, source_columns, len(schema.tables) + 1)
        transfer.columns[saved_predictions.table] = saved_predictions.table.columns
    return CallPlan(
        function,
        _build_result_columns(function, query, options),
        schema,
        query,
        options,
        model_table,
        parameters,
        inference=_plan_inference(builder, catalog),
        transfer=transfer,
        saved_predictions=saved_predictions,
        argument_sources=ArgumentSources(
            explicit=frozenset(filter(arguments.is_explicit, arguments.explicit)),
            variables=frozenset(name for name, value in arguments.defaults.items() if value is not None),
        ),
    )


def _fits_depend_on_rows(query: PredictionQuery, finetune: Interval | None) -> bool:
    if finetune is not None:
        # Fine-tuned weights are trained on the latest labels, so no earlier or held-out fit can use them.
        return False
    return query.query_type is not QueryType.FORECAST or query.anchor_column is not None


def _validate_task_arguments(arguments: Arguments, query: PredictionQuery) -> None:
    if query.task_type is not TaskType.RANKING:
        arguments.reject(("k",), f"on a {query.task_type} target")
    elif get_type_family(get_element_type(query.label_type)) in (TypeFamily.LIST, TypeFamily.OTHER):
        raise DuckrtError(
            f"'{query.target_text}' is {query.label_type}. A ranking needs a list of keys or plain values."
        )
    if query.task_type in (TaskType.MULTICLASS, TaskType.RANKING):
        arguments.reject(("samples",), f"on a {query.task_type} target, which reads one context for each candidate")


def _parse_parameters(
    function: FunctionSpec, arguments: Arguments, query: PredictionQuery, schema: Schema
) -> FunctionParameters:
    finetune = arguments.get_interval("finetune")
    if function.is_fit_only and not _fits_depend_on_rows(query, finetune):
        arguments.reject(("rows", "new_rows"), "on this fit, which trains on every known label")
    return FunctionParameters(
        k=arguments.get_integer("k") or DEFAULT_K,
        folds=arguments.get_integer("folds"),
        top=arguments.get_integer("top") or DEFAULT_TOP,
        finetune=finetune,
        assumptions=parse_assumptions(arguments, query, schema),
    )


def _build_result_columns(function: FunctionSpec, query: PredictionQuery, options: ModelOptions) -> list[ResultColumn]:
    columns = function.result_schema if isinstance(function.result_schema, list) else function.result_schema(query)
    if function.returns_embedding:
        return [build_embedding_column(read_embedding_width(options.model)), *columns]
    return columns


def _plan_inference(builder: SchemaBuilder, catalog: Catalog) -> InferencePlan:
    table_names = frozenset(path[-1] for path in catalog.paths.values())
    return InferencePlan(builder.options, builder.exclusions, table_names)


def _plan_columns(schema: Schema, query_columns: set[Column]) -> dict[Table, list[Column]]:
    """Decide how each column is sent, and return those that are sent at all."""
    required_columns = query_columns.union(*map(list_availability_dates, schema.tables))
    _mark_json_columns(schema, required_columns)
    return _select_transferred_columns(schema, required_columns)


def _mark_json_columns(schema: Schema, required_columns: set[Column]) -> None:
    """A nested column that nothing reads whole is sent as JSON, so that its fields can be extracted."""
    for table in schema.tables:
        for column in table.columns:
            is_unused = column not in required_columns and schema.get_column_role(table, column) == "skipped"
            column.is_sent_as_json = is_unused and not column.exclusion and is_nested_type(column.type)


def _select_transferred_columns(schema: Schema, required_columns: set[Column]) -> dict[Table, list[Column]]:
    """Select the columns of each physical table that have a role or are in `required_columns`."""
    return {
        table: [
            column
            for column in table.columns
            if column in required_columns
            or column.is_sent_as_json
            or table.has_values(column)
            or column.family in DATETIME_FAMILIES  # an excluded date may still say when other cells are written
            or schema.get_column_role(table, column) != "skipped"
        ]
        for table in schema.tables
        if not table.derived_from
    }


def _plan_transfer(
    function: FunctionSpec, query: PredictionQuery, schema: Schema, model_table: Table | None, catalog: Catalog
) -> TransferPlan:
    columns = _plan_columns(schema, {column for _, column in query.required_columns})
    if model_table is None:
        return TransferPlan(columns)
    columns[model_table] = model_table.columns
    if not function.supports_pushdown or query.known_ahead:
        return TransferPlan(columns)
    deferred_tables = select_deferred_tables(query, schema, catalog)
    row_requests = []
    for table in deferred_tables:
        row_requests += list_row_requests(table, columns[table], schema, query)
    return TransferPlan(columns, deferred_tables, row_requests)
