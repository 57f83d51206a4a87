"""Training-time augmentation for stored labels, which often end long before the query rows."""

from dataclasses import replace

import numpy as np

from duckrt.common.workspace import Workspace
from duckrt.graph.query_rows import QueryRows
from duckrt.tasks.label_tables import fetch_available_times
from duckrt.tasks.robust_span import compute_robust_range
from duckrt.tasks.task import TrainingSplit

HASH_BUCKETS = 1000  # `row_hash` modulo this is the uniform draw that sets a row's delay


def add_label_delay(
    train_rows: QueryRows, workspace: Workspace, label_table: str, delayed_fraction: float, max_delay_fraction: float
) -> QueryRows:
    """Hide the latest labels from `delayed_fraction` of `train_rows`.

    The delays are uniform, up to `max_delay_fraction` of the time range of `train_rows`.
    """
    if not len(train_rows):
        return train_rows
    relative_delays = np.maximum(1 - train_rows.row_hash % HASH_BUCKETS / (HASH_BUCKETS * delayed_fraction), 0)
    delays = relative_delays * max_delay_fraction * compute_robust_range(train_rows.time)
    return _hide_labels(train_rows, workspace, label_table, delays.astype(np.int64))


def match_label_age(split: TrainingSplit, workspace: Workspace, horizon: float) -> QueryRows:
    """Return the training rows, with labels as old as those of the rows that are predicted at `split.cutoff_time`.

    Otherwise the fit would rely on an entity's latest label, which those rows lack. Ages are rounded to `horizon`.
    """
    delay = split.cutoff_time - split.last_label_time - int(horizon / 2)
    if delay <= 0 or not len(split.train_rows):
        return split.train_rows
    return _hide_labels(split.train_rows, workspace, split.visibility.label_table, delay)


def _hide_labels(rows: QueryRows, workspace: Workspace, label_table: str, delays: np.ndarray | int) -> QueryRows:
    label_counts = np.searchsorted(fetch_available_times(workspace, label_table), rows.cutoff_time - delays, "right")
    return replace(rows, visible_label_count=np.minimum(label_counts, rows.visible_label_count))
