"""The folds, outcomes and metrics of a time_until() backtest."""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa

from duckrt.common.timestamps import MAX_TIMESTAMP
from duckrt.evaluation.periods import BacktestFold, filter_period, iter_periods
from duckrt.graph.nodes import to_int_array
from duckrt.graph.query_rows import QueryRows
from duckrt.heads.predictions import Predictions
from duckrt.pipeline.database import PreparedDatabase
from duckrt.pipeline.task_factory import create_task
from duckrt.tasks.survival import SurvivalTask
from duckrt.tasks.task import Task


def iter_survival_groups(
    database: PreparedDatabase, anchor: int | None, requested_count: int
) -> Iterator[list[BacktestFold]]:
    """Yield the latest folds of time_until() whose steps have closed. They use at most half of the history."""
    task = SurvivalTask(database.query, database.graph, 0, anchor, database.now)
    timeline = task.timeline
    outcomes = task.fetch_event_times().rename_columns({"event_time": "label"})
    history_window_count = (timeline.data_end - timeline.data_start) // task.horizon.micros
    if not task.query.anchor_column:
        history_window_count = len(timeline.anchor_grid) - 2
    step_count = min(task.rows_per_entity, history_window_count // 2)
    if not step_count:
        return
    if step_count < task.rows_per_entity:
        database.workspace.add_notice(f"The history is long enough to score only the first {step_count} steps.")
    if task.query.anchor_column:
        window_ends = task.compute_window_edges(to_int_array(outcomes["time"]))[:, step_count]
        outcomes = outcomes.append_column("window_end", pa.array(window_ends)).filter(window_ends <= timeline.data_end)
        for start, end in iter_periods(outcomes, requested_count, by_horizon=False):
            yield [BacktestFold(end, create_task(database, None), filter_period(outcomes, start, end), step_count)]
        return
    # The grid ends with the end of the data and the call's anchor.
    anchors = timeline.anchor_grid[max(step_count // 2, 1) : -step_count - 1][::-1][:requested_count]
    for fold_anchor in anchors.tolist():
        if len(fold_outcomes := filter_period(outcomes, fold_anchor - 1, fold_anchor)):
            yield [BacktestFold(fold_anchor, create_task(database, fold_anchor), fold_outcomes, step_count)]


def build_survival_outcomes(task: Task, rows: QueryRows, event_times: pa.ChunkedArray) -> Predictions:
    """Return the outcome columns of `rows` (from `task.expand_rows`), given each row's first event after its anchor."""
    assert isinstance(task, SurvivalTask)
    window_ends = task.compute_window_edges(rows.cutoff_time[:: task.rows_per_entity])[:, 1:].ravel()
    times = to_int_array(event_times, MAX_TIMESTAMP)
    has_event = times <= window_ends
    return {
        "actual": has_event.astype(np.int64),
        "event_time": np.ma.masked_array(times, ~has_event),
        "duration": np.where(has_event, times - rows.cutoff_time, MAX_TIMESTAMP),
    }


def compute_survival_metrics(actual: np.ndarray, probability: np.ndarray, duration: np.ndarray) -> dict[str, float]:
    """Score one step whose window has closed. Each array is [entities], and `duration` is read only where `actual`."""
    return {
        "concordance": compute_concordance(np.where(actual, duration, MAX_TIMESTAMP), probability),
        "brier": float(np.mean((probability - actual) ** 2)),
    }


def compute_concordance(durations: np.ndarray, risks: np.ndarray) -> float:
    """Return Harrell's C: among the pairs with different `durations`, the fraction whose shorter has the higher risk.

    Rows with no event must share the largest duration. A tie in `risks` counts one half. With no pair, it is NaN.
    """
    duration_ranks = np.unique(durations, return_inverse=True)[1]
    risk_ranks = np.unique(risks, return_inverse=True)[1]
    row_count = len(durations)
    pair_count = 0
    doubled_concordant_count = 0
    # Each pair is counted at the highest bit in which its duration ranks differ.
    for bit in range(int(duration_ranks.max(initial=0)).bit_length()):
        base_keys = (duration_ranks >> (bit + 1)) * row_count
        is_longer = (duration_ranks >> bit) % 2 == 1
        longer_keys = np.sort((base_keys + risk_ranks)[is_longer])
        starts = np.searchsorted(longer_keys, base_keys[~is_longer])
        pair_count += int((np.searchsorted(longer_keys, base_keys[~is_longer] + row_count) - starts).sum())
        for side in ("left", "right"):
            stops = np.searchsorted(longer_keys, (base_keys + risk_ranks)[~is_longer], side)
            doubled_concordant_count += int((stops - starts).sum())
    return doubled_concordant_count / (2 * pair_count) if pair_count else np.nan
