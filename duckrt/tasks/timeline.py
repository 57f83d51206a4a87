"""The time range of a forecast's events, and the grid of past anchors at which labels are computed."""

from dataclasses import dataclass, field, replace

import numpy as np

from duckrt.common.errors import DuckrtError
from duckrt.common.sql_text import build_union_all
from duckrt.common.timestamps import MAX_TIMESTAMP, MIN_TIMESTAMP, Interval, format_duration, format_timestamp
from duckrt.common.workspace import Workspace
from duckrt.graph.nodes import Graph, get_node_table_name
from duckrt.schema.model import Table
from duckrt.schema.raw_tables import build_created_at_sql
from duckrt.tasks.daily_counts import (
    fetch_table_counts,
    fetch_time_counts,
    list_summed_columns,
    list_time_source_tables,
)
from duckrt.tasks.event_ranges import OwnedEvents
from duckrt.tasks.events import EventSource
from duckrt.tasks.grain import Grain, align_interval, count_whole_periods, get_month_count, merge_grains
from duckrt.tasks.incomplete_loads import find_unloaded_period, format_partial_period_notice
from duckrt.tasks.query import PredictionQuery
from duckrt.tasks.robust_span import RobustSpan, find_robust_span, format_outlier_notices

MIN_WINDOWS = 24  # enough for a row's own label history, however many entities there are
MAX_WINDOWS = 1000
# Budgets for entities × windows. They are larger where most pairs are dropped, as NULL or as inactive.
MAX_DENSE_PAIRS = 400_000
MAX_NULLABLE_PAIRS = 1_000_000
MAX_ACTIVE_PAIRS = 4_000_000
SPARE_WINDOWS = 3  # a horizon in calendar months has no fixed length
COMPARED_GAP_COUNT = 2000  # the latest gaps between events that the staleness test reads
FRESHNESS_DIVISOR = 50  # data is never stale within horizon / FRESHNESS_DIVISOR of the anchor


@dataclass(frozen=True)
class ForecastTimeline:
    anchor: int
    data_start: int  # the first event, apart from outliers
    data_end: int  # label windows must end by this time
    gap_history_start: int  # the earliest event that `data_end` depends on
    horizon: Interval  # the query's horizon, aligned to `grain`
    # The length of a training window. It differs from `horizon` only if that is not a whole number of periods.
    past_horizon: Interval
    grain: Grain | None = None
    # Past anchors one `past_horizon` apart, then `anchor`. Empty if each row has its own anchor.
    anchor_grid: np.ndarray = field(default_factory=lambda: np.zeros(0, np.int64))

    def align_interval(self, interval: Interval) -> Interval:
        """Return `interval`, aligned in the same way as `horizon`."""
        return align_interval(interval, self.grain, self.data_end if len(self.anchor_grid) else None)


@dataclass(frozen=True)
class EventSpan:
    """The events up to a cutoff time, without outliers and without a partial last period."""

    start: int
    latest_times: list[int]  # the latest distinct times, in descending order
    grain: Grain | None
    notices: list[str]


def build_window_boundaries(
    workspace: Workspace, interval: Interval, origin: int, first_index: int, last_index: int
) -> np.ndarray:
    """Return `origin` + i × `interval`, for i from `first_index` to `last_index` inclusive."""
    time_sql = interval.build_shift_sql(f"({origin})::BIGINT", "i::INTEGER")
    sql = f"SELECT {time_sql} AS time FROM range({first_index}, {last_index + 1}) AS _(i) ORDER BY i"
    return workspace.fetch_arrays(sql)["time"]


def build_timeline(
    graph: Graph, query: PredictionQuery, sources: list[EventSource], anchor: int | None, now: int, step: int
) -> ForecastTimeline:
    """Read the time range of `sources` up to `anchor`, which defaults to the latest event up to `now`."""
    assert query.horizon
    workspace = graph.workspace
    now = _resolve_current_time(workspace, query, now)
    span = find_event_span(graph, query, sources, anchor, now)
    for notice in span.notices:
        workspace.add_notice(notice)
    latest_times = span.latest_times
    if query.anchor_column:
        latest_times = [max(latest_times[0], _find_latest_row_anchor(workspace, query, now)), *latest_times[1:]]
    latest_time = latest_times[0]
    if anchor is None:
        anchor = data_end = gap_history_start = latest_time
    else:
        data_end, gap_history_start = _find_data_end(latest_times, anchor, query.horizon.micros, span.grain)
    if data_end < anchor:
        workspace.add_notice(
            f"The data is stale: the latest row of {_format_table_names(sources)} ({format_timestamp(latest_time)}) is "
            f"{format_duration(anchor - latest_time)} before the anchor. "
            "Label windows that end after that row are excluded from training."
        )
    horizon = align_interval(query.horizon, span.grain, None if query.anchor_column else data_end)
    timeline = ForecastTimeline(anchor, span.start, data_end, gap_history_start, horizon, horizon, span.grain)
    if query.anchor_column:
        return timeline
    timeline = replace(timeline, past_horizon=_find_past_horizon(workspace, query, sources, timeline))
    return replace(timeline, anchor_grid=_build_anchor_grid(workspace, query, timeline, step))


def find_event_span(
    graph: Graph, query: PredictionQuery, sources: list[EventSource], anchor: int | None, now: int
) -> EventSpan:
    """Read the events up to `anchor`, or up to `now` if it is None."""
    cutoff_time = now if anchor is None else anchor
    selects = []
    grains = set()
    notices = []
    for source in sources:
        spans = _fetch_source_spans(graph, query, source, cutoff_time)
        if not spans:
            continue
        table, span = max(spans.items(), key=lambda entry: entry[1].counts.row_count.sum())
        grains.add(span.grain)
        notices += format_outlier_notices(table, span)
        max_time = span.max_time
        if any(each.max_time < MAX_TIMESTAMP for each in spans.values()):
            # An event that inherits its time is as late as the latest of its parents.
            max_time = min(max_time, max(int(each.counts.last_time[-1]) for each in spans.values()))
        if _has_table_times(source) and (period := find_unloaded_period(graph, query, table, span, anchor, now)):
            notices.append(format_partial_period_notice(table, period))
            max_time = period.previous_time
        selects.append(
            f"SELECT visible_at FROM ({OwnedEvents(source, cutoff_time).build_events_sql()}) "
            f"WHERE event_at BETWEEN {span.min_time} AND {max_time}"
        )
    start, latest_times = graph.workspace.fetch_row(
        f"SELECT min(visible_at), max(visible_at, {COMPARED_GAP_COUNT}) "
        f"FROM (SELECT DISTINCT visible_at FROM ({build_union_all(selects or ['SELECT NULL::BIGINT AS visible_at'])}))"
    )
    if start is None:
        raise DuckrtError(
            f"No row of {_format_table_names(sources)} is dated by {format_timestamp(cutoff_time)}, so there is no "
            "history. Use a later anchor."
        )
    return EventSpan(start, latest_times, merge_grains(grains), notices)


def _format_table_names(sources: list[EventSource]) -> str:
    return " or ".join(dict.fromkeys(f"'{source.time_table.name}'" for source in sources))


def _has_table_times(source: EventSource) -> bool:
    """Return whether each event is dated by the time at which its row becomes visible."""
    return not (source.aggregate.event_time_column or source.is_late)


def _fetch_source_spans(
    graph: Graph, query: PredictionQuery, source: EventSource, cutoff_time: int
) -> dict[Table, RobustSpan]:
    """Return the span of each table that has rows and supplies the times of `source`."""
    if not _has_table_times(source):
        times_sql = f"SELECT event_at FROM ({OwnedEvents(source, cutoff_time).build_events_sql()})"
        counts = {source.time_table: fetch_time_counts(graph.workspace, times_sql)}
    else:
        counts = {
            table: fetch_table_counts(graph, table, cutoff_time, list_summed_columns(query, table))
            for table in list_time_source_tables(graph.schema, source.time_table)
        }
    return {table: find_robust_span(table_counts) for table, table_counts in counts.items() if len(table_counts)}


def _find_latest_row_anchor(workspace: Workspace, query: PredictionQuery, now: int) -> int:
    assert query.anchor_column
    row_anchor_sql = build_created_at_sql(query.anchor_column, "r")
    times_sql = (
        f"SELECT {row_anchor_sql} FROM {get_node_table_name(query.target_table)} r "
        f"WHERE {row_anchor_sql} <= {now} AND is_new = 0"
    )
    return int(find_robust_span(fetch_time_counts(workspace, times_sql)).counts.last_time.max(initial=MIN_TIMESTAMP))


def _find_past_horizon(
    workspace: Workspace, query: PredictionQuery, sources: list[EventSource], timeline: ForecastTimeline
) -> Interval:
    """Return a window length that holds as many periods of the grain as the forecast window does."""
    grain = timeline.grain
    horizon = timeline.horizon
    assert query.horizon
    if grain is None or grain.is_daily:
        return horizon
    period_text = grain.build_interval(1).text
    description = f"{_format_table_names(sources)} has rows every {period_text}"
    if count_whole_periods(query.horizon, grain):
        if grain.month_count and not get_month_count(query.horizon):
            workspace.add_notice(f"{description}, so the horizon '{query.horizon.text}' is read as '{horizon.text}'.")
        return horizon
    if len(query.step_numbers) > 1:
        workspace.add_notice(
            f"{description}, so steps of '{horizon.text}' hold unequal numbers of periods. "
            f"Use a multiple of '{period_text}' as the horizon."
        )
        return horizon
    first_period, last_period = grain.find_periods(build_window_boundaries(workspace, horizon, timeline.anchor, 0, 1))
    if first_period == last_period:
        raise DuckrtError(
            f"{description}, so the window of '{horizon.text}' after {format_timestamp(timeline.anchor)} can hold "
            f"none. Use horizon := '{period_text}'."
        )
    return grain.build_interval(int(last_period - first_period))


def _resolve_current_time(workspace: Workspace, query: PredictionQuery, now: int) -> int:
    """Ignore `now` if every row's anchor is later: de-identified data often has its dates shifted into the future."""
    if not query.anchor_column:
        return now
    (first_anchor,) = workspace.fetch_row(
        f"SELECT min({build_created_at_sql(query.anchor_column, 'r')}) FROM {get_node_table_name(query.target_table)} r"
    )
    return MAX_TIMESTAMP - 1 if first_anchor is not None and first_anchor > now else now


def _find_data_end(latest_times: list[int], anchor: int, horizon_micros: int, grain: Grain | None) -> tuple[int, int]:
    """Return `data_end` and `gap_history_start`.

    If the gap before `anchor` is longer than every recent gap, recording has stopped at the latest event.
    """
    if grain and not grain.is_daily:
        # The data is up to date until the next period is due.
        latest_period, anchor_period = grain.find_periods(np.array([latest_times[0], anchor]))
        return anchor if anchor_period == latest_period else latest_times[0], latest_times[0]
    final_gap = anchor - latest_times[0]
    if final_gap <= horizon_micros // FRESHNESS_DIVISOR:
        return anchor, MAX_TIMESTAMP
    longer_gaps = np.flatnonzero(-np.diff(latest_times) >= final_gap)
    if len(longer_gaps):
        return anchor, latest_times[longer_gaps[0] + 1]
    return latest_times[0], latest_times[-1] if len(latest_times) == COMPARED_GAP_COUNT else MIN_TIMESTAMP


def _get_pair_budget(query: PredictionQuery) -> int:
    if query.active_window:
        return MAX_ACTIVE_PAIRS
    return MAX_NULLABLE_PAIRS if query.forecast and query.forecast.nullable else MAX_DENSE_PAIRS


def _build_anchor_grid(
    workspace: Workspace, query: PredictionQuery, timeline: ForecastTimeline, step: int
) -> np.ndarray:
    horizon = timeline.past_horizon
    (entity_count,) = workspace.fetch_row(
        f"SELECT count(*) FROM {get_node_table_name(query.target_table)} WHERE visible_at <= {timeline.anchor}"
    )
    history_micros = timeline.data_end - timeline.data_start
    window_count = int(np.clip(_get_pair_budget(query) // max(entity_count, 1), MIN_WINDOWS, MAX_WINDOWS)) + step - 1
    window_count = min(window_count, history_micros // horizon.micros + SPARE_WINDOWS)
    past_anchors = build_window_boundaries(workspace, horizon, timeline.data_end, -window_count, 0)
    past_anchors = past_anchors[past_anchors >= timeline.data_start]
    if len(past_anchors) <= step:
        step_text = f" times {step} steps" if step > 1 else ""
        raise DuckrtError(
            f"The horizon '{timeline.horizon.text}'{step_text} is too long: the history runs from "
            f"{format_timestamp(timeline.data_start)} to {format_timestamp(timeline.data_end)}. "
            f"The longest that would do is '{format_duration(history_micros / step)}'."
        )
    return np.append(past_anchors, timeline.anchor)
