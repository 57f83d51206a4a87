"""Totals each join path's events once for all the anchors of a backfill, or all the folds of a backtest.

Each distinct event time is a bucket edge, so the same buckets give any window at any cutoff time. Totals are integers,
so the features equal those from the buckets of one batch, and later events cannot change them.
"""

import threading
from dataclasses import dataclass, field, replace

import numpy as np

from duckrt.common.compute_once import OnceCache
from duckrt.common.sorted_keys import sort_unique
from duckrt.features.event_buckets import COUNT, EVENT_COUNT, SUM, EventBuckets, EventQuery
from duckrt.features.feature_sql import get_fixed_point_step
from duckrt.features.specs import ColumnExpression
from duckrt.graph.join_paths import build_path_join_sql
from duckrt.graph.nodes import get_node_table_name

MAX_SHARED_VALUES = 2**24  # int64 values in one call; a path that does not fit is totalled for each batch
ARRAYS_PER_PATH = 6  # the edges, and each entry's key, first time, last time, last id and event count
ARRAYS_PER_EXPRESSION = 2  # its sums and counts


@dataclass
class _PathBuckets:
    entry_count: int  # an estimate
    edges: np.ndarray = field(default_factory=lambda: np.zeros(0, np.int64))
    buckets: EventBuckets | None = None  # its `totals` has only EVENT_COUNT
    # (sums, counts), by expression and fixed-point step. Each fit has its own profile, which sets the step.
    totals: dict[tuple[ColumnExpression, float], tuple[np.ndarray, np.ndarray]] = field(default_factory=dict)
    lock: threading.Lock = field(default_factory=threading.Lock)


class SharedEventBuckets:
    """The buckets of all ancestors' events up to `end_time`."""

    def __init__(self, end_time: int) -> None:
        self._end_time = end_time
        self._paths: OnceCache[tuple[tuple[int, ...], str], _PathBuckets] = OnceCache()
        self._free_value_count = MAX_SHARED_VALUES
        self._lock = threading.Lock()

    def fetch_buckets(self, query: EventQuery, cutoff_time: int) -> tuple[EventBuckets, np.ndarray] | None:
        """Return the buckets and edges for rows up to `cutoff_time`, or None if `query` cannot be shared."""
        if query.times.window_time_sql or cutoff_time > self._end_time:
            return None
        path_key = (query.path.child_links, query.times.visible_at_sql)
        shared = self._paths.get_or_compute(path_key, lambda: _PathBuckets(self._estimate_entry_count(query)))
        keys = {each: (each, get_fixed_point_step(query.profile, each)) for each in query.expressions}
        with shared.lock:
            missing = [expression for expression, key in keys.items() if key not in shared.totals]
            if missing or not shared.buckets:
                array_count = ARRAYS_PER_EXPRESSION * len(missing) + (0 if shared.buckets else ARRAYS_PER_PATH)
                if not self._reserve_values(array_count * shared.entry_count):
                    return None
                self._add_totals(shared, replace(query, expressions=missing))
        assert shared.buckets
        totals = dict(shared.buckets.totals)
        for expression, key in keys.items():
            totals[SUM, expression], totals[COUNT, expression] = shared.totals[key]
        return replace(shared.buckets, totals=totals), shared.edges

    def _reserve_values(self, value_count: int) -> bool:
        with self._lock:
            if value_count > self._free_value_count:
                return False
            self._free_value_count -= value_count
            return True

    def _build_events_sql(self, query: EventQuery) -> str:
        """Select (ancestor_id, time) for each event up to `end_time`."""
        graph = query.graph
        table = query.path.get_end_table(graph.schema, graph.target_table)
        join = build_path_join_sql(graph.schema, query.path, get_node_table_name(table))
        time_sql = join.build_visible_at_sql(query.times.visible_at_sql)
        return (
            f"SELECT {join.ancestor_id_sql} AS ancestor_id, {time_sql} AS time FROM {join.from_sql} "
            f"WHERE {join.ancestor_id_sql} IS NOT NULL AND {time_sql} <= {self._end_time}"
        )

    def _estimate_entry_count(self, query: EventQuery) -> int:
        sql = f"SELECT approx_count_distinct(hash(ancestor_id, time)) FROM ({self._build_events_sql(query)})"
        return query.graph.workspace.fetch_row(sql)[0]

    def _add_totals(self, shared: _PathBuckets, query: EventQuery) -> None:
        graph = query.graph
        if not shared.buckets:
            times = graph.workspace.fetch_arrays(f"SELECT DISTINCT time FROM ({self._build_events_sql(query)})")["time"]
            shared.edges = sort_unique(np.append(times, self._end_time))
        ancestor_table = query.path.get_ancestor_table(graph.schema, graph.target_table)
        buckets = query.fetch_buckets(np.arange(graph.row_counts[get_node_table_name(ancestor_table)]), shared.edges)
        for expression in query.expressions:
            step = get_fixed_point_step(query.profile, expression)
            shared.totals[expression, step] = (buckets.totals[SUM, expression], buckets.totals[COUNT, expression])
        shared.buckets = shared.buckets or replace(buckets, totals={EVENT_COUNT: buckets.totals[EVENT_COUNT]})
