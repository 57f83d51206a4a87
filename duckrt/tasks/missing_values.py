"""Judges from the times of a fill-in's NULL rows what a NULL means."""

import numpy as np

from duckrt.common.timestamps import MAX_TIMESTAMP
from duckrt.graph.nodes import Graph, get_node_table_name, to_int_array
from duckrt.tasks.end_times import find_observation_end
from duckrt.tasks.label_tables import build_label_sql
from duckrt.tasks.query import MissingPattern, PredictionQuery, QueryType
from duckrt.tasks.robust_span import find_latest_time

# Scattered NULLs have a mean time rank of 0.5. The limit allows some drift, and sampling noise ÷ √(NULL rows).
MAX_SCATTERED_RANK = 0.6
RANK_NOISE = 0.2
MIN_TRAILING_RUN_PROBABILITY = 0.001  # a less likely run of NULLs at the end is a batch of new rows
MIN_PENDING_Z_SCORE = 2.5
MIN_AFTER_CREATION_FRACTION = 0.95
MAX_STALE_GAPS = 2  # pending times stop at most this many of their longest gaps before the end of the data


def detect_missing_pattern(query: PredictionQuery, graph: Graph, now: int) -> MissingPattern:
    """Judge from all stored rows, whichever are selected."""
    table = query.target_table
    may_impute = graph.schema.get_links_to(table) and not (query.anchors or query.known_at or query.new_rows)
    if query.query_type is not QueryType.FILL_IN or not table.time_column or not (may_impute or query.predicts_time):
        return MissingPattern.NEWEST
    rows = graph.workspace.fetch_arrow(
        f"SELECT created_at, {build_label_sql(query, 'label')} IS NULL AS is_null, "
        f"{'label' if query.predicts_time else 'NULL::BIGINT'} AS end_time "
        f"FROM {get_node_table_name(table)} WHERE is_new = 0 ORDER BY id"
    )
    row_times = to_int_array(rows["created_at"])
    is_null = rows["is_null"].to_numpy()
    if is_null.all() or not is_null.any():
        return MissingPattern.NEWEST
    end_times = to_int_array(rows["end_time"], MAX_TIMESTAMP)
    if query.predicts_time and _are_pending(row_times, end_times, find_latest_time(graph, now), now):
        return MissingPattern.PENDING
    if not (may_impute and _are_scattered(row_times, is_null)):
        return MissingPattern.NEWEST
    graph.workspace.add_notice(
        f"The NULLs of '{query.target_text}' are spread over old rows, so each row is read with its later events. "
        f"To read each as it was created, add known_at := '{table.time_column.name}'."
    )
    return MissingPattern.SCATTERED


def _compute_mean_rank(row_times: np.ndarray, is_null: np.ndarray) -> float:
    """The mean rank of the NULL rows among the ascending `row_times`, from 0 to 1."""
    null_times = row_times[is_null]
    rank_sums = np.searchsorted(row_times, null_times) + np.searchsorted(row_times, null_times, "right")
    return float(rank_sums.mean() / (2 * len(row_times)))


def _are_scattered(row_times: np.ndarray, is_null: np.ndarray) -> bool:
    is_trailing = row_times > row_times[~is_null].max()
    earlier_null_rate = is_null[~is_trailing].mean()
    if earlier_null_rate ** is_trailing.sum() < min(MIN_TRAILING_RUN_PROBABILITY, earlier_null_rate):
        return False
    max_rank = MAX_SCATTERED_RANK + RANK_NOISE / np.sqrt(is_null.sum())
    return bool(earlier_null_rate and _compute_mean_rank(row_times, is_null) <= max_rank)


def _are_pending(row_times: np.ndarray, end_times: np.ndarray, latest_time: int, now: int) -> bool:
    """Whether `end_times` (MAX_TIMESTAMP for NULL) are censored at the end of the data."""
    is_null = end_times == MAX_TIMESTAMP
    known_times = np.sort(end_times[~is_null])
    if (end_times >= row_times)[~is_null].mean() < MIN_AFTER_CREATION_FRACTION:
        return False
    observation_end = find_observation_end(known_times, latest_time, now)
    if observation_end > latest_time and np.median(known_times) > latest_time:
        return True  # a closed cohort, in which all rows have about the same age
    longest_gap = np.diff(np.append(row_times[0], known_times)).max()
    is_current = observation_end - known_times[-1] <= MAX_STALE_GAPS * longest_gap
    # If no known row is newer than a NULL one, the NULLs follow from the row's time and not from its duration.
    is_interleaved = row_times[~is_null].max() >= row_times[is_null].min()
    rank_std = np.sqrt((1 - is_null.mean()) / (12 * is_null.sum()))
    is_newer = _compute_mean_rank(row_times, is_null) - 0.5 > MIN_PENDING_Z_SCORE * rank_std
    return bool(is_current and is_interleaved and is_newer)
