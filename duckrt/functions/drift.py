"""rt_drift: each input of a stored model at the anchor, compared with its state at the fit."""

from collections.abc import Iterator

from duckrt.common.errors import DuckrtError
from duckrt.common.timestamps import format_timestamp
from duckrt.features.drift.comparison import compute_drifts
from duckrt.pipeline.database import prepare_database
from duckrt.pipeline.execution import ExecutionContext, ResultBatch
from duckrt.planner.result_schemas import DRIFT_COLUMNS
from duckrt.tasks.robust_span import find_latest_time


def run_drift(execution: ExecutionContext) -> Iterator[ResultBatch]:
    database = prepare_database(execution)
    model_table = execution.plan.model_table
    assert model_table and database.stored_model
    reference = database.stored_model.metadata.drift_reference
    if reference is None:
        raise DuckrtError(
            f"'{model_table.name}' was fitted by an earlier version of duckrt, and has no reference statistics for "
            "rt_drift. Fit it again with rt_fit."
        )
    anchors = database.query.anchors or [max(find_latest_time(database.graph, database.now), reference.time)]
    if len(anchors) > 1:
        raise DuckrtError("rt_drift compares the data at one time with the fit. Pass one anchor, or none.")
    if anchors[0] < reference.time:
        raise DuckrtError(
            f"'{model_table.name}' was fitted on data up to {format_timestamp(reference.time)}, which is after the "
            f"anchor {format_timestamp(anchors[0])}. Use a later anchor, or fit at an earlier one."
        )
    drifts = compute_drifts(database.graph, database.query, reference, anchors[0])
    yield {column.name: [getattr(drift, column.name) for drift in drifts] for column in DRIFT_COLUMNS}
