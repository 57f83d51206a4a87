"""Requests the rows of the deferred tables that a stored model needs for the query rows."""

from contextlib import suppress

from duckrt.common.errors import DuckrtError
from duckrt.pipeline.execution import ExecutionContext
from duckrt.pipeline.graph_building import build_graph
from duckrt.planner.plan import CallPlan
from duckrt.pushdown.dependencies import ForecastDependencies, LabeledDependencies, ModelReadSet
from duckrt.pushdown.partial_tables import PartialTables
from duckrt.schema.model import Schema
from duckrt.serialization.stored_model import StoredModel
from duckrt.tasks.query import PredictionQuery
from duckrt.tasks.task import Task

FETCH_MULTIPLIERS = (1, 2, 32)  # the second attempt mostly corrects the estimate of where the data ends


def prepare_partial_task(execution: ExecutionContext, plan: CallPlan, stored_model: StoredModel) -> Task | None:
    """Return the call's first task on a subset of the rows, if that subset provably gives the same predictions.

    Otherwise transfer all the rows and return None.
    """
    query = plan.query
    assert query
    schema = plan.schema
    notices = execution.workspace.notices
    cutoff_time = max(query.anchors, default=execution.session["now"])
    tables = PartialTables(schema, query, plan.transfer.deferred_tables, execution.request_channel, cutoff_time)
    previous_errors = {table: table.error_message for table in schema.tables}
    previous_notice_count = len(notices)
    task = None
    # An error or a notice about a subset of the rows may not hold for all of them.
    with suppress(DuckrtError):
        task = _fetch_until_complete(execution, plan, stored_model, tables)
    if task is None:
        del notices[previous_notice_count:]
        for table in schema.tables:
            table.error_message = previous_errors[table]
            tables.fetch_table(table)
    execution.request_channel.close()
    return task


def _depends_on_delays(query: PredictionQuery, schema: Schema) -> bool:
    """Test whether rows or labels become known after their own time, which requests by period cannot allow for."""
    # The date of happens() or time_until() is the event's own time, and its table is fetched whole.
    event_times = [aggregate.event_time_column for aggregate in query.forecast.aggregates] if query.forecast else []
    has_late_labels = any(
        column.availability_delay or column.available_at is not column or column not in event_times
        for _, column in query.required_columns
        if column.available_at
    )
    return has_late_labels or any(table.arrival_column for table in schema.tables)


def _fetch_until_complete(
    execution: ExecutionContext, plan: CallPlan, stored_model: StoredModel, tables: PartialTables
) -> Task | None:
    query = plan.query
    assert query
    if _depends_on_delays(query, plan.schema):
        return None
    extractors = []
    for fit in stored_model.fits:
        extractor = fit.estimator.get_pushdown_extractor()
        if extractor is None:  # this estimator may read any row
            return None
        extractors.append(extractor)
    read_set = ModelReadSet.from_extractors(extractors, plan.schema)
    dependencies_class = ForecastDependencies if query.forecast else LabeledDependencies
    dependencies = dependencies_class(query, read_set, tables, plan.options.seed, execution.session["now"])
    for assumption in plan.parameters.assumptions:
        tables.fetch_table(assumption.table)  # the notice for an unseen assumed value depends on every row
    for multiplier in FETCH_MULTIPLIERS:
        dependencies.fetch_rows(multiplier)
        if not tables.incomplete_tables:
            break
        graph = build_graph(plan, execution.workspace, frozenset(tables.incomplete_tables))
        if task := dependencies.verify_complete(graph):
            return task
    return None
