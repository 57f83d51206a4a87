"""Computes features, each as of its query row's cutoff time.

Each ancestor's events are totalled in time buckets. Any window is then a difference of prefix sums, so the
events of a high-degree ancestor are scanned once, however many query rows share it.
"""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np
import pyarrow as pa

from duckrt.common.compute_once import OnceCache
from duckrt.common.parallel import map_parallel
from duckrt.common.sorted_keys import argsort_integers, factorize, sort_unique
from duckrt.common.timestamps import MAX_TIMESTAMP, MICROS_PER_DAY, MIN_TIMESTAMP
from duckrt.features.event_buckets import COUNT, EVENT_COUNT, SUM, EventBuckets, EventQuery
from duckrt.features.event_windows import EventWindows
from duckrt.features.feature_sql import (
    EventTimeSql,
    build_expression_sql,
    build_label_history_sql,
    get_fixed_point_step,
)
from duckrt.features.history import LabelWindows, RowHistory
from duckrt.features.late_events import LateEventWindows
from duckrt.features.shared_buckets import SharedEventBuckets
from duckrt.features.specs import (
    NO_LINK,
    TEXT_TRANSFORMS,
    TREND_LONG_WINDOW,
    TREND_SHORT_WINDOW,
    UNBOUNDED_WINDOW,
    ColumnExpression,
    FeatureSource,
    FeatureSpec,
    Statistic,
    Transform,
)
from duckrt.graph.cells import gather_available_cells
from duckrt.graph.join_paths import JoinPath
from duckrt.graph.nodes import Graph, get_node_table_name, to_float_array, to_int_array
from duckrt.graph.profile import DatabaseProfile
from duckrt.graph.query_rows import QueryRows, VisibilityRules
from duckrt.schema.availability import build_available_at_sql
from duckrt.schema.model import Table
from duckrt.schema.raw_tables import build_visible_at_sql

MAX_FEATURE_MAGNITUDE = 1e30  # keeps float32 finite
EPOCH_WEEKDAY = 3  # 1970-01-01 was a Thursday, and Monday is 0

LabelEncoder: TypeAlias = Callable[[pa.ChunkedArray], np.ndarray]
FeatureValues: TypeAlias = np.ndarray | pa.ChunkedArray


@dataclass
class RawFeatures:
    numbers: np.ndarray  # [rows, specs] float32; NaN for missing values and for text features
    texts: dict[int, pa.ChunkedArray]  # the text features, by spec index
    ancestors: dict[tuple[int, ...], np.ndarray]  # [rows] ancestor ids, by JoinPath.parent_links


class FeatureCalculator:
    def __init__(
        self,
        graph: Graph,
        profile: DatabaseProfile,
        visibility: VisibilityRules,
        query_rows: QueryRows,
        shared_buckets: SharedEventBuckets | None = None,
    ) -> None:
        self._graph = graph
        self._schema = graph.schema
        self._profile = profile
        self._visibility = visibility
        self._query_rows = query_rows
        self._shared_buckets = shared_buckets
        self._ancestors: OnceCache[tuple[int, ...], np.ndarray] = OnceCache()
        self._ancestors.values[()] = query_rows.row_id

    def compute_features(self, specs: list[FeatureSpec], encode_labels: LabelEncoder) -> RawFeatures:
        numbers = np.full((len(self._query_rows), len(specs)), np.nan, np.float32, order="F")
        texts: dict[int, pa.ChunkedArray] = {}
        groups = defaultdict(list)
        for index, spec in enumerate(specs):
            groups[spec.source, spec.path, spec.planned_column].append(index)

        def fill_group(indices: list[int]) -> None:
            group = [specs[index] for index in indices]
            with np.errstate(divide="ignore", invalid="ignore", over="ignore"):
                results = self._compute_group(group[0].source, group[0].path, group, encode_labels)
            for index, values in zip(indices, results, strict=True):
                if isinstance(values, np.ndarray):
                    np.clip(values, -MAX_FEATURE_MAGNITUDE, MAX_FEATURE_MAGNITUDE, numbers[:, index])
                else:
                    texts[index] = values

        map_parallel(fill_group, groups.values())
        ordered_texts = {index: texts[index] for indices in groups.values() for index in indices if index in texts}
        return RawFeatures(numbers, ordered_texts, self._ancestors.values)

    def find_ancestors(self, parent_links: tuple[int, ...]) -> np.ndarray:
        """Return the id of each query row's ancestor along `parent_links`, or -1 if it is missing or not visible."""

        def find_parents() -> np.ndarray:
            child_ids = self.find_ancestors(parent_links[:-1])
            parent_table = self._schema.links[parent_links[-1]].parent
            visible_at_sql = self._visibility.build_parent_visible_at_sql(parent_table, "r")
            return self._find_visible_parents(parent_links[-1], child_ids, visible_at_sql)

        return self._ancestors.get_or_compute(parent_links, find_parents)

    def fetch_label_history(self, path: JoinPath) -> RowHistory:
        """Fetch the labels (key, time, label) along `path`, in the order in which they became available."""
        label_counts = self._query_rows.visible_label_count
        ancestor_ids = self.find_ancestors(path.parent_links)
        label_count = int(label_counts.max(initial=0))
        sql = build_label_history_sql(self._schema, self._visibility.label_table, path, label_count)
        distinct_ids, ancestor_indices = factorize(ancestor_ids)
        ancestors = {"ancestor_id": distinct_ids, "base_key": np.arange(len(distinct_ids)) * label_count}
        rows = self._graph.workspace.fetch_arrow(sql, ancestors=ancestors)
        rows = rows.take(argsort_integers(to_int_array(rows["key"])))
        keys = to_int_array(rows["key"])
        base_keys = ancestor_indices * label_count
        return RowHistory(rows, np.searchsorted(keys, base_keys), np.searchsorted(keys, base_keys + label_counts))

    def _compute_group(
        self, source: FeatureSource, path: JoinPath, specs: list[FeatureSpec], encode_labels: LabelEncoder
    ) -> list[FeatureValues]:
        match source:
            case FeatureSource.OWN:
                return self._compute_own_features(path, specs)
            case FeatureSource.EVENTS if specs[0].planned_column is not None:
                return self._compute_planned_features(path, specs, specs[0].planned_column)
            case FeatureSource.EVENTS:
                return self._compute_event_features(path, specs)
            case FeatureSource.LABELS:
                return self._compute_label_features(path, specs, encode_labels)
            case FeatureSource.CALENDAR:
                return self._compute_calendar_features(specs)

    def _list_distinct_ancestors(self, path: JoinPath) -> np.ndarray:
        ancestor_ids = self.find_ancestors(path.parent_links)
        return sort_unique(ancestor_ids[ancestor_ids >= 0])

    def _fetch_buckets(
        self, path: JoinPath, summed: list[ColumnExpression], times: EventTimeSql, edges: np.ndarray
    ) -> EventBuckets:
        query = EventQuery(self._graph, self._profile, path, summed, times)
        return query.fetch_buckets(self._list_distinct_ancestors(path), edges)

    def _gather_column(self, table: Table, row_ids: np.ndarray, sql: str) -> pa.ChunkedArray:
        return self._graph.gather_rows(get_node_table_name(table), row_ids, {"value": sql})["value"]

    def _find_visible_parents(self, link_index: int, child_ids: np.ndarray, visible_at_sql: str) -> np.ndarray:
        link = self._schema.links[link_index]
        parent_ids = to_int_array(self._gather_column(link.child, child_ids, f"r.{link.field}"))
        visible_at = to_int_array(self._gather_column(link.parent, parent_ids, visible_at_sql))
        return np.where(visible_at <= self._query_rows.cutoff_time, parent_ids, -1)

    def _compute_ages(self, times: np.ndarray) -> np.ndarray:
        """In time units, with NaN for a missing time. A planned date has a negative age until it passes."""
        ages = (self._query_rows.reference_time - times) / self._profile.time_unit
        return np.where(times > MIN_TIMESTAMP, ages, np.nan)

    def _evaluate_expressions(
        self, table: Table, row_ids: np.ndarray, expressions: list[ColumnExpression]
    ) -> dict[ColumnExpression, FeatureValues]:
        """Evaluate `expressions` on one row of `table` for each query row."""
        named = {f"value_{index}": expression for index, expression in enumerate(expressions)}
        sqls = {name: build_expression_sql(self._schema, expression, "r") for name, expression in named.items()}
        columns = {name: expression.get_column(self._schema) for name, expression in named.items()}
        rows = gather_available_cells(self._graph, table, row_ids, self._query_rows, sqls, columns)
        values: dict[ColumnExpression, FeatureValues] = {}
        for name, expression in named.items():
            if expression.transform in TEXT_TRANSFORMS:
                values[expression] = rows[name]
            elif expression.transform == Transform.AGE:
                values[expression] = self._compute_ages(to_float_array(rows[name]))
            else:
                values[expression] = to_float_array(rows[name])
        return values

    def _compute_own_features(self, path: JoinPath, specs: list[FeatureSpec]) -> list[FeatureValues]:
        table = path.get_ancestor_table(self._schema, self._graph.target_table)
        row_ids = self.find_ancestors(path.parent_links)
        values = self._evaluate_expressions(table, row_ids, [spec.expression for spec in specs if spec.expression])

        def compute_row_ages() -> np.ndarray:
            created_at = to_float_array(self._gather_column(table, row_ids, "r.created_at"))
            ages = np.fmax(self._query_rows.reference_time - created_at, 0)  # 0 for a new row with a NULL time
            return np.where(row_ids >= 0, ages / self._profile.time_unit, np.nan)

        def compute_feature(spec: FeatureSpec) -> FeatureValues:
            feature = values[spec.expression] if spec.expression else compute_row_ages()
            is_age = spec.expression is None or spec.expression.transform == Transform.AGE
            # A hazard depends on the age at the start of its own window.
            return feature + self._compute_lead_times() if is_age and self._visibility.has_lead_times else feature

        return [compute_feature(spec) for spec in specs]

    def _compute_lead_times(self) -> np.ndarray:
        return (self._query_rows.time - self._query_rows.cutoff_time) / self._profile.time_unit

    def _compute_calendar_features(self, specs: list[FeatureSpec]) -> list[FeatureValues]:
        times = self._query_rows.time
        months = times.astype("datetime64[us]").astype("datetime64[M]").astype(np.int64)
        parts: dict[str, np.ndarray] = {
            Statistic.HOUR: times % MICROS_PER_DAY // (MICROS_PER_DAY // 24),
            Statistic.WEEKDAY: (times // MICROS_PER_DAY + EPOCH_WEEKDAY) % 7 + 1,
            Statistic.MONTH: months % 12 + 1,
            Statistic.LEAD_TIME: self._compute_lead_times(),
        }
        return [parts[spec.statistic] for spec in specs]

    def _find_event_cutoff_times(self, path: JoinPath) -> np.ndarray:
        """Exclude a query row from its own siblings, since a row that is not stored yet cannot be among them."""
        target_table = self._graph.target_table
        visibility = self._visibility
        reaches_siblings = path.parent_links and any(
            self._schema.links[index].child is target_table for index in path.child_links
        )
        if not (reaches_siblings and visibility.is_forecast and visibility.parent_time_tolerance is not None):
            return self._query_rows.cutoff_time
        created_at = self._gather_column(target_table, self._query_rows.row_id, "r.created_at")
        return np.minimum(self._query_rows.cutoff_time, to_int_array(created_at, MAX_TIMESTAMP)) - 1

    def _fetch_event_windows(
        self,
        path: JoinPath,
        table: Table,
        specs: list[FeatureSpec],
        summed: list[ColumnExpression],
        cell_time_sql: str | None,
    ) -> EventWindows:
        windows = {spec.window for spec in specs} - {UNBOUNDED_WINDOW}
        if any(spec.statistic == Statistic.TREND for spec in specs):
            windows |= {TREND_SHORT_WINDOW, TREND_LONG_WINDOW}
        end_times = self._find_event_cutoff_times(path)
        start_times = {
            window: np.minimum(self._query_rows.reference_time - int(window * self._profile.time_unit), end_times)
            for window in windows
        }
        edges = sort_unique(np.concatenate([end_times, *start_times.values()]))
        ancestor_ids = self.find_ancestors(path.parent_links)
        times = EventTimeSql("e.visible_at", "e.event_at" if table in self._graph.late_tables else None, edges)
        if cell_time_sql:
            times = EventTimeSql.from_availability(cell_time_sql)
        windows_class = LateEventWindows if times.window_time_sql else EventWindows
        query = EventQuery(self._graph, self._profile, path, summed, times)
        shared = self._shared_buckets.fetch_buckets(query, edges[-1]) if self._shared_buckets else None
        buckets, edges = shared or (self._fetch_buckets(path, summed, times, edges), edges)
        return windows_class(buckets, edges, ancestor_ids, start_times, end_times)

    def _evaluate_on_events(
        self, table: Table, event_ids: np.ndarray, expressions: list[ColumnExpression]
    ) -> dict[ColumnExpression, FeatureValues]:
        """Evaluate `expressions` on one event for each query row, or on that event's parents."""
        values: dict[ColumnExpression, FeatureValues] = {}
        for link_index in sorted({expression.via_link for expression in expressions}):
            group = [expression for expression in expressions if expression.via_link == link_index]
            if link_index == NO_LINK:
                values |= self._evaluate_expressions(table, event_ids, group)
            else:
                parent_ids = self._find_visible_parents(link_index, event_ids, "r.visible_at")
                values |= self._evaluate_expressions(self._schema.links[link_index].parent, parent_ids, group)
        return values

    def _build_late_cell_time_sql(self, expression: ColumnExpression | None) -> str | None:
        """Return when the event `e` gets the value of `expression`, if that is a cell that is written later."""
        if expression is None or expression.via_link != NO_LINK or expression.transform == Transform.AGE:
            return None
        column = expression.get_column(self._schema)
        return build_available_at_sql(column, "e") if column.available_at else None

    def _compute_event_features(self, path: JoinPath, specs: list[FeatureSpec]) -> list[FeatureValues]:
        """A cell that is written after its row is an event of its own, at its availability time."""
        groups = defaultdict(list)
        for spec in specs:
            groups[self._build_late_cell_time_sql(spec.expression)].append(spec)
        values: dict[FeatureSpec, FeatureValues] = {}
        for cell_time_sql, group in groups.items():
            values.update(zip(group, self._compute_window_features(path, group, cell_time_sql), strict=True))
        return [values[spec] for spec in specs]

    def _compute_window_features(
        self, path: JoinPath, specs: list[FeatureSpec], cell_time_sql: str | None
    ) -> list[FeatureValues]:
        table = path.get_end_table(self._schema, self._graph.target_table)
        of_last_event = [spec.expression for spec in specs if spec.expression and spec.statistic == Statistic.LAST]
        summed = [spec.expression for spec in specs if spec.expression and spec.statistic != Statistic.LAST]
        summed = list(dict.fromkeys(summed))
        events = self._fetch_event_windows(path, table, specs, summed, cell_time_sql)
        last_values = self._evaluate_on_events(table, events.find_last_ids(), of_last_event)
        has_ancestor = self.find_ancestors(path.parent_links) >= 0
        total_counts = events.sum_window(EVENT_COUNT, UNBOUNDED_WINDOW)
        recency = self._compute_ages(events.find_last_times())
        tenure = self._compute_ages(events.find_first_times())
        steps = {expression: get_fixed_point_step(self._profile, expression) for expression in summed}

        def compute_timing_feature(spec: FeatureSpec) -> np.ndarray:
            match spec.statistic:
                case Statistic.COUNT:
                    return events.sum_window(EVENT_COUNT, spec.window)
                case Statistic.RECENCY:
                    return recency
                case Statistic.TENURE:
                    return tenure
                case Statistic.RATE:
                    return total_counts / (tenure + 1)
                case Statistic.OVERDUE:
                    return recency * total_counts / (tenure - recency + 1)
                case Statistic.TREND:
                    recent_counts = events.sum_window(EVENT_COUNT, TREND_SHORT_WINDOW)
                    return recent_counts / events.sum_window(EVENT_COUNT, TREND_LONG_WINDOW)
            raise ValueError(f"The statistic '{spec.statistic}' of events needs an expression")

        def compute_feature(spec: FeatureSpec) -> FeatureValues:
            if spec.expression is None:
                return np.where(has_ancestor, compute_timing_feature(spec), np.nan)
            if spec.statistic == Statistic.LAST:
                return last_values[spec.expression]
            sums = events.sum_window((SUM, spec.expression), spec.window) * steps[spec.expression]
            if spec.statistic == Statistic.SUM:
                return sums
            return sums / events.sum_window((COUNT, spec.expression), spec.window)

        return [compute_feature(spec) for spec in specs]

    def _compute_window_ends(self, window: int) -> np.ndarray:
        """Return the end of forecast window number `window` for each query row."""
        times = self._query_rows.time
        horizon = self._visibility.horizon
        if horizon is None:
            return times + int(window * self._profile.time_unit)
        distinct_times, inverse = np.unique(times, return_inverse=True)
        sql = f"SELECT {horizon.build_shift_sql('time', window)} AS window_end FROM anchors ORDER BY time"
        return to_int_array(self._graph.workspace.fetch_arrow(sql, anchors={"time": distinct_times})["window_end"])[
            inverse
        ]

    def _compute_planned_features(
        self, path: JoinPath, specs: list[FeatureSpec], date_index: int
    ) -> list[FeatureValues]:
        """Aggregate the events that are visible at the cutoff, by the window that their planned date falls in."""
        table = path.get_end_table(self._schema, self._graph.target_table)
        summed = list(dict.fromkeys(spec.expression for spec in specs if spec.expression))
        windows = {int(spec.window) - offset for spec in specs for offset in (0, 1)}
        window_ends = {window: self._compute_window_ends(window) for window in windows}
        window_edges = np.unique(np.concatenate([*window_ends.values()]))
        end_times = self._find_event_cutoff_times(path)
        edges = np.unique(end_times)
        times = EventTimeSql(
            "e.visible_at", build_visible_at_sql(table.get_column_by_index(date_index), "e"), window_edges
        )
        ancestor_ids = self.find_ancestors(path.parent_links)
        events = LateEventWindows(
            self._fetch_buckets(path, summed, times, edges), edges, ancestor_ids, {}, end_times, window_edges
        )

        def compute_feature(spec: FeatureSpec) -> np.ndarray:
            total = (SUM, spec.expression) if spec.expression else EVENT_COUNT
            totals = events.sum_after(total, window_ends[int(spec.window)])
            if spec.statistic == Statistic.PLANNED:
                totals = events.sum_after(total, window_ends[int(spec.window) - 1]) - totals
            step = get_fixed_point_step(self._profile, spec.expression) if spec.expression else 1
            return np.where(ancestor_ids >= 0, totals * step, np.nan)

        return [compute_feature(spec) for spec in specs]

    def _compute_label_features(
        self, path: JoinPath, specs: list[FeatureSpec], encode_labels: LabelEncoder
    ) -> list[FeatureValues]:
        history = self.fetch_label_history(path)
        labels = LabelWindows(history, encode_labels(history.rows["label"]))

        def compute_feature(spec: FeatureSpec) -> np.ndarray:
            match spec.statistic:
                case Statistic.MEAN:
                    return labels.compute_mean(spec.window)
                case Statistic.RECENCY:
                    return self._compute_ages(labels.find_last_times())
                case Statistic.YEAR_AGO:
                    return labels.find_year_ago_labels(self._query_rows.time, self._profile.time_unit)
                case _:
                    return labels.compute_recent_statistic(spec.statistic)

        return [compute_feature(spec) for spec in specs]
