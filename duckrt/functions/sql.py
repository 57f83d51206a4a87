"""rt_sql: the SELECT of rt_predict, preceded by the workspace's statements for the first batch as comments."""

from collections.abc import Iterator

from duckrt.pipeline.database import prepare_database
from duckrt.pipeline.execution import ExecutionContext, ResultBatch
from duckrt.pipeline.predict import EstimatorBatch, map_estimator_batches
from duckrt.pipeline.task_factory import iter_tasks
from duckrt.planner.plan import to_prediction_plan
from duckrt.planner.statement import build_statement_sql


def run_sql(execution: ExecutionContext) -> Iterator[ResultBatch]:
    database = prepare_database(execution)
    task = next(iter_tasks(database))
    map_estimator_batches(_build_contexts, database, task, backbone=None, is_first_only=True)
    table_names = ", ".join(f"t{table.index} is {table.name}" for table in database.schema.tables)
    statements = [f"{sql};" for sql in dict.fromkeys(database.workspace.statements)]
    header = "\n\n".join([f"Run in the workspace, where {table_names}:", *statements, "Run by the caller:"])
    comment = "".join(f"-- {line}\n" for line in header.splitlines())
    yield {"sql": [comment + build_statement_sql(to_prediction_plan(database.plan))]}


def _build_contexts(batch: EstimatorBatch) -> None:
    """The workspace records the statements that this runs."""
    estimator, context = batch.estimator.get_scalar_estimator(batch.context)
    estimator.build_contexts(context, batch.query_rows)
