"""rt_monitor: the metrics of saved predictions whose outcomes are known, beside those of the baselines."""

from collections.abc import Iterator

from duckrt.evaluation.monitor import iter_scored_steps
from duckrt.evaluation.saved_rows import SAVED_TABLE
from duckrt.functions.evaluate import iter_metric_batches
from duckrt.pipeline.database import prepare_database
from duckrt.pipeline.execution import ExecutionContext, ResultBatch
from duckrt.schema.raw_tables import get_raw_table_name


def run_monitor(execution: ExecutionContext) -> Iterator[ResultBatch]:
    saved = execution.plan.saved_predictions
    assert saved
    # Resolving the schema drops every other raw table.
    execution.workspace.fetch_arrow(f"ALTER TABLE {get_raw_table_name(saved.table)} RENAME TO {SAVED_TABLE}")
    database = prepare_database(execution)
    for result in iter_scored_steps(database, saved):
        yield from iter_metric_batches(database.query, result, result.k)
