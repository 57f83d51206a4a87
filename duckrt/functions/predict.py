"""rt_predict. Its stages are in `duckrt.pipeline.predict`."""

from collections.abc import Iterator

from duckrt.pipeline.execution import ExecutionContext, ResultBatch
from duckrt.pipeline.predict import NO_CANDIDATES_NOTICE, predict
from duckrt.pipeline.results import NO_QUERY_ROWS_NOTICE


def run_predict(execution: ExecutionContext) -> Iterator[ResultBatch]:
    batches = predict(execution)
    if not batches and NO_CANDIDATES_NOTICE not in execution.workspace.notices:
        execution.workspace.add_notice(NO_QUERY_ROWS_NOTICE)
    yield from batches
