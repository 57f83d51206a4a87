"""Finds the time span of a table's rows without the few mistyped dates that lie outside it."""

from dataclasses import dataclass

import numpy as np

from duckrt.common.timestamps import MAX_TIMESTAMP, MICROS_PER_DAY, MIN_TIMESTAMP, format_timestamp
from duckrt.graph.nodes import Graph
from duckrt.schema.model import Table
from duckrt.tasks.daily_counts import DailyCounts, count_times, fetch_table_counts
from duckrt.tasks.grain import MIN_DAY_SIZE, Grain, detect_grain
from duckrt.tasks.query import PredictionQuery

# The outliers at one end are at most this fraction of the rows, or MIN_OUTLIER_LIMIT rows if that is more.
MAX_OUTLIER_FRACTION = 0.01
MIN_OUTLIER_LIMIT = 10
MIN_ROWS_PER_OUTLIER = 10
MAX_OUTLIER_DENSITY = 0.05  # relative to the rows next to them
DENSITY_ROWS_PER_OUTLIER = 5  # that density is measured over this multiple of the outlier limit
RECURRING_GAP_QUANTILE = 0.9  # includes weekends, but not seasons
GAP_MARGIN = 2
SMALL_DAY_QUANTILE = 0.05
# The history that is searched for a period as sparse as the candidate outliers: the longer of these two.
PRECEDENT_MICROS = 3 * 365 * MICROS_PER_DAY
PRECEDENT_DURATIONS = 10


@dataclass(frozen=True)
class RobustSpan:
    counts: DailyCounts  # without the outliers
    grain: Grain | None
    # Inclusive bounds that exclude the outliers. An end with no outliers is unbounded.
    min_time: int = MIN_TIMESTAMP
    max_time: int = MAX_TIMESTAMP


def find_robust_span(counts: DailyCounts) -> RobustSpan:
    row_count = int(counts.row_count.sum())
    limit = min(max(int(MAX_OUTLIER_FRACTION * row_count), MIN_OUTLIER_LIMIT), row_count // MIN_ROWS_PER_OUTLIER)
    reversed_counts = DailyCounts(-counts.last_time, -counts.first_time, counts.row_count, counts.totals)[::-1]
    start = _count_trailing_outlier_days(reversed_counts, limit)
    stop = len(counts) - _count_trailing_outlier_days(counts, limit)
    grain = detect_grain(counts[start:stop])
    if grain:
        # A date that is close to the last period, but not on the grain, would still shift every window.
        is_on_grain = grain.contains_times(counts.first_time[:stop]) & grain.contains_times(counts.last_time[:stop])
        stop = int(np.flatnonzero(is_on_grain)[-1]) + 1
    kept = counts[start:stop]
    return RobustSpan(
        counts=kept,
        grain=grain,
        min_time=int(kept.first_time[0]) if start else MIN_TIMESTAMP,
        max_time=int(kept.last_time[-1]) if stop < len(counts) else MAX_TIMESTAMP,
    )


def format_outlier_notices(table: Table, span: RobustSpan) -> list[str]:
    return [
        f"A few rows of '{table.name}' are dated well {side} all the others, which {verb} at {format_timestamp(time)}. "
        "They move neither the default anchor nor the training windows."
        for side, verb, time in (("before", "start", span.min_time), ("after", "end", span.max_time))
        if MIN_TIMESTAMP < time < MAX_TIMESTAMP
    ]


def _count_trailing_outlier_days(counts: DailyCounts, limit: int) -> int:
    """Return the number of last days that hold at most `limit` rows, and far fewer than their duration predicts."""
    rows_before = np.cumsum(counts.row_count)  # [days] up to and including each day
    rows_after = counts.row_count.sum() - rows_before
    last_core_day = int(np.argmax(rows_after <= limit)) if len(counts) else 0
    if last_core_day >= len(counts) - 1:
        return 0
    first_core_day = min(int(np.searchsorted(rows_before, limit, "right")), last_core_day)
    core = counts[first_core_day : last_core_day + 1]

    # The changepoint that maximizes the row deficit after it.
    durations = counts.last_time[-1] - counts.last_time[last_core_day:]  # [candidate last days]
    row_rate = _compute_final_row_rate(core, DENSITY_ROWS_PER_OUTLIER * limit)
    deficits = MAX_OUTLIER_DENSITY * row_rate * durations - rows_after[last_core_day:]
    last_day = last_core_day + int(np.argmax(deficits))
    outliers = counts[last_day + 1 :]
    if not len(outliers):
        return 0
    start, end = counts.last_time[[last_day, -1]]
    if np.median(outliers.row_count) < MIN_DAY_SIZE * np.quantile(core.row_count, SMALL_DAY_QUANTILE):
        natural_gap = np.quantile(core.gaps, RECURRING_GAP_QUANTILE) if len(core) > 1 else 0
    else:  # days of this size occur, so these may be a low season or the start of a high one
        recent = core[core.last_time >= start - max(PRECEDENT_MICROS, PRECEDENT_DURATIONS * (end - start))]
        natural_gap = recent.find_longest_gap(outliers.row_count[:-1].sum())
    return len(outliers) if end - start > max(GAP_MARGIN * natural_gap, MICROS_PER_DAY) else 0


def _compute_final_row_rate(counts: DailyCounts, row_count: int) -> float:
    """Return the rows per microsecond over the last days that hold `row_count` rows."""
    rows_after = counts.row_count.sum() - np.cumsum(counts.row_count)
    previous_day = int(np.count_nonzero(rows_after >= row_count)) - 1
    if previous_day < 0:
        return counts.row_count.sum() / max(counts.last_time[-1] - counts.first_time[0], MICROS_PER_DAY)
    return rows_after[previous_day] / (counts.last_time[-1] - counts.last_time[previous_day])


def compute_robust_range(times: np.ndarray) -> int:
    """Return `np.ptp(times)` without the outliers, or 0 if `times` is empty."""
    counts = find_robust_span(count_times(times)).counts
    return int(counts.last_time[-1] - counts.first_time[0]) if len(counts) else 0


def find_final_fit_time(graph: Graph, query: PredictionQuery) -> int:
    """Return a time by which the stored labels are available, apart from those of rows that are dated far too late."""
    latest_cutoff = MAX_TIMESTAMP - 1
    if query.known_at or not query.target_table.time_column:
        return latest_cutoff
    max_time = find_robust_span(fetch_table_counts(graph, query.target_table, latest_cutoff)).max_time
    if max_time == MAX_TIMESTAMP or not query.horizon:
        return min(max_time, latest_cutoff)
    return graph.workspace.fetch_row(f"SELECT {query.horizon.build_shift_sql(str(max_time))}")[0]


def find_latest_time(graph: Graph, now: int) -> int:
    """Return the end of the latest robust span up to `now`, or the start of the current day if no row has a time."""
    spans = [
        find_robust_span(fetch_table_counts(graph, table, now)) for table in graph.schema.tables if table.time_column
    ]
    end_times = [int(span.counts.last_time[-1]) for span in spans if len(span.counts)]
    return max(end_times, default=now // MICROS_PER_DAY * MICROS_PER_DAY)
