"""Detects incomplete loads: a last period that is only partly there, and a context table whose rows have stopped."""

from dataclasses import dataclass

import numpy as np

from duckrt.common.errors import DuckrtError
from duckrt.common.sql_text import quote_literal
from duckrt.common.timestamps import MICROS_PER_DAY, format_duration, format_timestamp, to_datetime
from duckrt.graph.nodes import Graph
from duckrt.graph.query_rows import QueryRows
from duckrt.schema.model import Schema, Table
from duckrt.tasks.daily_counts import DailyCounts, fetch_table_counts, list_time_source_tables
from duckrt.tasks.events import EventSource
from duckrt.tasks.grain import Grain
from duckrt.tasks.query import PredictionQuery, QueryType
from duckrt.tasks.robust_span import GAP_MARGIN, RobustSpan, find_robust_span
from duckrt.tasks.task import Task

# A partial period
BASELINE_PERIOD_COUNT = 3  # a period is compared with the median of this many before it, on the same weekday if daily
MIN_COMPARED_PERIODS = 5
MAX_PARTIAL_FRACTION = 0.85  # of that median
MIN_DEVIATIONS = 4  # robust standard deviations of the earlier periods' fractions
MAD_TO_STANDARD_DEVIATION = 1.4826
MAX_PRECEDENT_FRACTION = 0.02  # of the earlier periods may be as low
YEAR_MICROS = 364 * MICROS_PER_DAY  # whole weeks
SEASON_TOLERANCE_DAYS = 2
DAYS_PER_WEEK = 7
# A partial day must lack this fraction of a label window to move the default anchor. It must lack more to raise an
# error, since a holiday looks the same.
MIN_SKIPPED_WINDOW_FRACTION = 0.1
MIN_REJECTED_WINDOW_FRACTION = 0.25

# A stopped table
MIN_MISSING_ROWS = 30
MAX_ROWS_PER_PARENT = 2
MIN_LATER_DAYS = 5  # with rows on this many later days, the table is still being loaded
MIN_GAP_WINDOWS = 0.15
MAX_GAP_WINDOWS = 6  # after this, the latest training windows show the table as stopped too
MAX_GAP_HISTORY_FRACTION = 0.5  # a longer gap may be a season that the history is too short to show
WINDOWS_PER_HISTORY = 25  # the length of a window, for a query with no horizon
STOPPED_GAP_MARGIN = 1.75  # times the longest earlier gap
RAMP_UP_FRACTION = 0.02  # gaps among this first fraction of the rows do not count
LOW_SEASON_FRACTION = 0.02  # of the missing rows: an earlier period with this few counts as a gap
FINAL_RATE_DIVISOR = 4  # the final rate is measured over this fraction of the period that it is compared with
FINAL_RATE_FRACTION = 0.5  # a table whose row rate had already fallen below this has declined, not stopped


@dataclass(frozen=True)
class PartialPeriod:
    time: int  # the latest row of the period
    previous_time: int  # the latest row before the period
    loaded_fraction: float


def _format_anchor(timestamp: int) -> str:
    """Return an `anchor` argument at which the rows up to `timestamp` are visible."""
    return f"anchor := '{str(to_datetime(timestamp)).removesuffix(' 00:00:00')}'"


def find_unloaded_period(
    graph: Graph, query: PredictionQuery, table: Table, span: RobustSpan, anchor: int | None, now: int
) -> PartialPeriod | None:
    """Return a partial last period, which the default anchor must precede. With `anchor`, raise an error for it."""
    assert query.horizon
    if table.force_included or query.anchor_column:
        return None
    min_window_fraction = MIN_SKIPPED_WINDOW_FRACTION if anchor is None else MIN_REJECTED_WINDOW_FRACTION
    period = find_partial_period(span, min_window_fraction * query.horizon.micros)
    if period is None or anchor is None:
        return period
    if find_robust_span(fetch_table_counts(graph, table, max(anchor, now))).counts.last_time[-1] > period.time:
        return None  # later periods were loaded, so the drop is real
    raise DuckrtError(
        _format_partial_period(
            table, period, f"Predict from the period before it, with {_format_anchor(period.previous_time)}"
        )
    )


def find_partial_period(span: RobustSpan, min_missing_micros: float) -> PartialPeriod | None:
    """Return the last period, if its row count or a total is far lower than the earlier periods make plausible."""
    grain = span.grain
    if grain is None:
        return None
    counts = span.counts[grain.contains_times(span.counts.last_time)]
    periods = grain.find_periods(counts.last_time)  # [days]
    measures = np.zeros((periods[-1] - periods[0] + 1, 1 + counts.totals.shape[1]))  # [periods, measures]
    np.add.at(measures, periods - periods[0], np.column_stack([counts.row_count, counts.totals]))
    for values in measures.T:
        fraction = _find_anomalous_fraction(values, measures[:, 0] > 0, grain)
        if fraction is None:
            continue
        if not grain.is_daily or (1 - fraction) * grain.micros >= min_missing_micros:
            previous_time = counts.last_time[periods < periods[-1]][-1]
            return PartialPeriod(int(counts.last_time[-1]), int(previous_time), fraction)
    return None


def _find_anomalous_fraction(values: np.ndarray, has_rows: np.ndarray, grain: Grain) -> float | None:
    """Return the last of `values` [periods] as a fraction of its expected value, if that is anomalously low."""
    lags = np.arange(1, BASELINE_PERIOD_COUNT + 1) * (DAYS_PER_WEEK if grain.is_daily else 1)
    indices = np.arange(lags[-1], len(values))
    baselines = np.median(values[indices[:, None] - lags], axis=1)
    fractions = np.full(len(values), np.nan)  # [periods]
    fractions[indices] = values[indices] / np.where(has_rows[indices] & (baselines > 0), baselines, np.nan)
    year_lag = round(YEAR_MICROS / grain.micros)
    # The lower of two years, so that a peak must recur to be expected.
    seasonal_factors = np.minimum(
        _shift_periods(fractions, year_lag), np.nan_to_num(_shift_periods(fractions, 2 * year_lag), nan=1.0)
    )
    if _is_last_anomalous(fractions):
        tolerance = max(SEASON_TOLERANCE_DAYS // grain.day_count, 1) if grain.day_count else 0  # in periods
        previous_year = fractions[::-1][year_lag - tolerance : year_lag + tolerance + 1]
        # A drop is seasonal if the previous year had half of it, on a log scale.
        if not (previous_year <= max(fractions[-1], MAX_PRECEDENT_FRACTION) ** 0.5).any():
            return float(fractions[-1])
    adjusted = fractions / np.where(seasonal_factors > 0, seasonal_factors, np.nan)
    # Only months fall at the same point of each year's season.
    return float(adjusted[-1]) if 0 < grain.month_count < 12 and _is_last_anomalous(adjusted) else None


def _shift_periods(values: np.ndarray, lag: int) -> np.ndarray:
    return np.concatenate([np.full(lag, np.nan), values])[: len(values)]


def _is_last_anomalous(fractions: np.ndarray) -> bool:
    """Return whether the last of `fractions` is far below the others. NaN marks a period with no baseline."""
    earlier = fractions[:-1][~np.isnan(fractions[:-1])]
    if len(earlier) < MIN_COMPARED_PERIODS:
        return False
    median = np.median(earlier)
    deviation = MAD_TO_STANDARD_DEVIATION * np.median(np.abs(earlier - median))
    is_low = fractions[-1] <= min(MAX_PARTIAL_FRACTION, median * np.exp(-MIN_DEVIATIONS * deviation))
    return bool(is_low and (earlier <= fractions[-1]).mean() <= MAX_PRECEDENT_FRACTION)


def format_partial_period_notice(table: Table, period: PartialPeriod) -> str:
    return _format_partial_period(table, period, "The default anchor is the period before it")


def _format_partial_period(table: Table, period: PartialPeriod, advice: str) -> str:
    return (
        f"The last period of '{table.name}' ({to_datetime(period.time):%Y-%m-%d}) looks incomplete: it has "
        f"{period.loaded_fraction:.0%} of the expected volume. {advice}. "
        f"If the period is complete, pass {_format_include(table)}."
    )


def _format_include(table: Table) -> str:
    return f"include := [{quote_literal(table.name)}]"


def check_context_tables(task: Task, query_rows: QueryRows, now: int, first_fit_time: int | None) -> None:
    """Raise an error if a table of events stops abruptly before the latest of `query_rows`, and other data goes on.

    The training rows saw that table up to date, so the query rows would all appear to have become inactive.
    `first_fit_time` is the earliest time as of which the stored model can predict, or None without one.
    """
    if task.has_unordered_labels:
        return  # training rows and query rows read the same state of the database
    graph = task.graph
    query = task.query
    tables = _list_context_tables(graph.schema, query)
    if not tables:
        return
    cutoff_time = now if task.anchor is None else task.anchor
    spans = {
        table: find_robust_span(fetch_table_counts(graph, table, cutoff_time))
        for table in graph.schema.tables
        if table.time_column and not (table is query.target_table and query.query_type is QueryType.LABEL_TABLE)
    }
    counts = {table: span.counts for table, span in spans.items() if len(span.counts)}
    latest_time = max((int(table_counts.last_time[-1]) for table_counts in counts.values()), default=cutoff_time)
    data_end = min(int(query_rows.reference_time.max()), latest_time)
    for table in tables:
        if table not in counts or not _has_stopped(counts[table], data_end, query):
            continue
        parents = {link.parent for link in graph.schema.get_links_from(table)} - {table}
        if any(_ends_with_parent(counts[table], counts[parent]) for parent in parents if parent in counts):
            continue
        end_time = int(counts[table].last_time[-1])
        if not _has_later_loads(fetch_table_counts(graph, table, max(cutoff_time, now)), end_time):
            fixes = _list_stopped_table_fixes(task, table, end_time, first_fit_time)
            raise DuckrtError(
                f"The rows of '{table.name}' stop at {format_timestamp(end_time)}, "
                f"{format_duration(data_end - end_time)} before the rest of the data, so recent activity would be "
                f"read as absent. {', or '.join(fixes)}. If no rows are missing, pass {_format_include(table)}."
            )


def _has_later_loads(counts: DailyCounts, end_time: int) -> bool:
    """Return whether more rows follow `end_time` than a few mistyped dates explain."""
    later = counts[counts.last_time > end_time]
    return len(later) >= MIN_LATER_DAYS or later.row_count.sum() >= MIN_MISSING_ROWS


def _ends_with_parent(counts: DailyCounts, parent_counts: DailyCounts) -> bool:
    """Return whether the rows are created with their parents, like a customer's address, and so end with them."""
    has_same_end = abs(parent_counts.last_time[-1] - counts.last_time[-1]) <= GAP_MARGIN * counts.gaps.max()
    return bool(has_same_end and counts.row_count.sum() <= MAX_ROWS_PER_PARENT * parent_counts.row_count.sum())


def _list_context_tables(schema: Schema, query: PredictionQuery) -> list[Table]:
    """Return the tables to check. Those that alone date a forecast's events define the end of the data instead."""
    skipped_tables = []
    if query.forecast and len(query.forecast.aggregates) == 1:
        source = EventSource.resolve(query.forecast.aggregates[0], query, schema)
        skipped_tables = list_time_source_tables(schema, source.time_table)
    event_tables = _list_event_tables(schema, query.target_table)
    return [table for table in event_tables if table not in skipped_tables and not table.force_included]


def _list_event_tables(schema: Schema, target_table: Table) -> list[Table]:
    """Return the tables with a time column that descend from `target_table` or its ancestors, but are neither."""
    ancestors = [target_table]
    for table in ancestors:
        ancestors += {link.parent for link in schema.get_links_from(table)}.difference(ancestors)
    related = list(ancestors)
    for table in related:
        related += {link.child for link in schema.get_links_to(table)}.difference(related)
    return [
        table
        for table in schema.tables
        if table in related and table not in ancestors and table.time_column and not table.validity_columns
    ]


def _has_stopped(counts: DailyCounts, data_end: int, query: PredictionQuery) -> bool:
    end_time = counts.last_time[-1]
    history_micros = end_time - counts.first_time[0]
    window_micros = query.horizon.micros if query.horizon else history_micros / WINDOWS_PER_HISTORY
    gap = data_end - end_time
    missing_row_count = counts.count_rows(end_time - gap, end_time)
    established = counts[np.cumsum(counts.row_count) > RAMP_UP_FRACTION * counts.row_count.sum()]
    natural_gap = max(established.find_longest_gap(LOW_SEASON_FRACTION * missing_row_count), MICROS_PER_DAY)
    min_gap = max(STOPPED_GAP_MARGIN * natural_gap, MIN_GAP_WINDOWS * window_micros)
    max_gap = min(MAX_GAP_WINDOWS * window_micros, MAX_GAP_HISTORY_FRACTION * history_micros)
    if not min_gap < gap <= max_gap or missing_row_count < MIN_MISSING_ROWS:
        return False
    final_micros = max(gap / FINAL_RATE_DIVISOR, min_gap)
    final_rate = counts.count_rows(end_time - final_micros, end_time) / final_micros
    earlier_micros = min(FINAL_RATE_DIVISOR * final_micros, history_micros)
    return bool(
        final_rate >= FINAL_RATE_FRACTION * counts.count_rows(end_time - earlier_micros, end_time) / earlier_micros
    )


def _list_stopped_table_fixes(task: Task, table: Table, end_time: int, first_fit_time: int | None) -> list[str]:
    query = task.query
    links = [
        link
        for expression in query.aggregate_expressions
        for aggregate in expression.aggregates
        for link in EventSource.resolve(aggregate, query, task.graph.schema).links
    ]
    fixes = ["Load the missing rows"]
    if not any(table in (link.child, link.parent) for link in links):
        exclusion = f"predict without it, with exclude := [{quote_literal(table.name)}]"
        fixes.append(exclusion if first_fit_time is None else "fit a model without it")
    if query.forecast and not query.anchor_column and (first_fit_time is None or first_fit_time <= end_time):
        fixes.append(f"predict as of its last row, with {_format_anchor(end_time)}")
    return fixes
