"""rt_notices: the notices of the previous call."""

from collections.abc import Iterator

from duckrt.pipeline.execution import ExecutionContext, ResultBatch


def run_notices(execution: ExecutionContext) -> Iterator[ResultBatch]:
    yield {"notice": list(execution.previous_notices)}
