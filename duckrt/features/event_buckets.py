"""Totals the events of a join path by ancestor and time bucket.

SQL selects the events, in chunks of bounded size, and numpy totals them. That is faster than a GROUP BY with two
aggregates for each expression, and it evaluates a parent's expressions without a join.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import pyarrow as pa

from duckrt.common.parallel import map_parallel
from duckrt.common.sorted_keys import factorize, find_sorted
from duckrt.common.sql_text import join_with_commas
from duckrt.common.timestamps import MAX_TIMESTAMP
from duckrt.features.feature_sql import EventTimeSql, build_expression_sql, get_fixed_point_step, to_fixed_point
from duckrt.features.specs import NO_LINK, ColumnExpression
from duckrt.graph.join_paths import JoinPath, PathJoinSql, build_path_join_sql
from duckrt.graph.nodes import Graph, get_node_table_name, to_float_array, to_int_array
from duckrt.graph.profile import DatabaseProfile
from duckrt.schema.availability import build_available_at_sql

MAX_CHUNK_VALUES = 2**23  # events × selected columns
SAMPLED_EVENT_COUNT = 2**14  # from which the bounds of chunks are estimated

# (SUM or COUNT, expression), where COUNT counts the values that are not NULL. EVENT_COUNT counts the events.
TotalKey = tuple[str, ColumnExpression | None]
SUM = "sum"
COUNT = "count"
EVENT_COUNT: TotalKey = (COUNT, None)


@dataclass
class EventBuckets:
    """One entry for each ancestor and bucket that has events, sorted by `key`. Each array is [entries]."""

    key: np.ndarray  # ancestor id × edge count + the index of the first edge by which the events are visible
    window_bucket: np.ndarray | None  # with `EventTimeSql.window_time_sql`, the same index for that time
    first_time: np.ndarray
    last_time: np.ndarray
    last_id: np.ndarray
    totals: dict[TotalKey, np.ndarray]  # sums are in fixed point


@dataclass
class _ValueSource:
    """Expressions that are evaluated on the events, or once for each of their parents."""

    columns: dict[ColumnExpression, pa.ChunkedArray]
    row_indices: np.ndarray | None = None  # [events] into parents' `columns`; -1 where the event cannot read them

    def align_to_events(self, values: np.ndarray) -> np.ndarray:
        """Map `values`, which are aligned with `columns`, to [events], with 0 where they are not available."""
        return values if self.row_indices is None else np.append(values, 0.0)[self.row_indices]


class _Groups:
    """Groups entries by `key` and `window_bucket`."""

    def __init__(self, key: np.ndarray, window_bucket: np.ndarray | None) -> None:
        self._key, self._indices = factorize(key)  # [groups], [entries]
        self._window_bucket = None
        if window_bucket is not None:
            bucket_count = window_bucket.max(initial=0) + 1
            pairs, self._indices = factorize(self._indices * bucket_count + window_bucket)
            key_indices, self._window_bucket = np.divmod(pairs, bucket_count)
            self._key = self._key[key_indices]

    def sum_values(self, values: np.ndarray | None) -> np.ndarray:
        """[entries] -> [groups]. None counts the entries."""
        return np.bincount(self._indices, values, len(self._key)).astype(np.int64)

    def build_buckets(
        self, first_time: np.ndarray, last_time: np.ndarray, ids: np.ndarray, totals: dict[TotalKey, np.ndarray]
    ) -> EventBuckets:
        """`totals` are [groups], and the other arrays [entries]."""
        last_times = self._reduce(np.maximum, last_time, np.iinfo(np.int64).min)
        if self._window_bucket is not None:  # ids are in order of arrival, so they only break ties
            ids = np.where(last_time == last_times[self._indices], ids, -1)
        first_times = self._reduce(np.minimum, first_time, np.iinfo(np.int64).max)
        last_ids = self._reduce(np.maximum, ids, -1)
        return EventBuckets(self._key, self._window_bucket, first_times, last_times, last_ids, totals)

    def _reduce(self, function: np.ufunc, values: np.ndarray, identity: int) -> np.ndarray:
        results = np.full(len(self._key), identity)
        function.at(results, self._indices, values)
        return results


@dataclass(frozen=True)
class EventQuery:
    """The events at the end of `path`, and the `expressions` to total."""

    graph: Graph
    profile: DatabaseProfile
    path: JoinPath
    expressions: list[ColumnExpression]
    times: EventTimeSql

    def fetch_buckets(self, ancestor_ids: np.ndarray, edges: np.ndarray) -> EventBuckets:
        """Total the events of `ancestor_ids`, which strictly ascend, up to the last of the sorted `edges`."""
        graph = self.graph
        table = self.path.get_end_table(graph.schema, graph.target_table)
        join = build_path_join_sql(graph.schema, self.path, get_node_table_name(table))
        visible_at_sql = join.build_visible_at_sql(self.times.visible_at_sql)
        columns = self._list_columns(join.ancestor_id_sql, visible_at_sql)
        from_sql = (
            f"FROM {join.from_sql} SEMI JOIN ancestors ON ancestors.ancestor_id = {join.ancestor_id_sql} "
            f"WHERE {visible_at_sql} <= {edges[-1]}"
        )
        if self.times.window_time_sql:
            from_sql += f" AND {self.times.window_time_sql} <= {MAX_TIMESTAMP}"
        select_sql = f"SELECT {join_with_commas(f'{sql} AS {name}' for name, sql in columns.items())} {from_sql}"
        ancestors = {"ancestor_id": ancestor_ids}

        def total_chunk(id_range: tuple[int, int]) -> EventBuckets:
            sql = f"{select_sql} AND e.id >= {id_range[0]} AND e.id < {id_range[1]}"
            return self._total_events(graph.workspace.fetch_arrow(sql, ancestors=ancestors), edges)

        id_ranges = self._split_ids(join, ancestor_ids, edges[-1], MAX_CHUNK_VALUES // len(columns))
        return _merge_buckets(map_parallel(total_chunk, id_ranges))

    def _split_ids(
        self, join: PathJoinSql, ancestor_ids: np.ndarray, cutoff_time: int, max_event_count: int
    ) -> list[tuple[int, int]]:
        """Return half-open ranges of event ids, each with about `max_event_count` visible events of `ancestor_ids`."""
        graph = self.graph
        row_count = graph.row_counts[get_node_table_name(self.path.get_end_table(graph.schema, graph.target_table))]
        if row_count <= max_event_count:
            return [(0, row_count)]
        step = row_count // SAMPLED_EVENT_COUNT + 1
        sample = graph.fetch_once(
            f"SELECT e.id, {join.ancestor_id_sql} AS ancestor_id, e.visible_at FROM {join.from_sql} "
            f"WHERE hash(e.id) <= {(2**64 - 1) // step}::UBIGINT ORDER BY e.id"
        )
        is_selected = find_sorted(ancestor_ids, to_int_array(sample["ancestor_id"])) >= 0
        sampled_ids = to_int_array(sample["id"])[is_selected & (to_int_array(sample["visible_at"]) <= cutoff_time)]
        stride = max_event_count // step + 1
        return list(pairwise([0, *sampled_ids[stride::stride].tolist(), row_count]))

    def _group_by_link(self) -> dict[int, list[ColumnExpression]]:
        groups: dict[int, list[ColumnExpression]] = {NO_LINK: []}
        for expression in self.expressions:
            groups.setdefault(expression.via_link, []).append(expression)
        return groups

    def _list_columns(self, ancestor_id_sql: str, visible_at_sql: str) -> dict[str, str]:
        schema = self.graph.schema
        columns = {"ancestor_id": ancestor_id_sql, "id": "e.id", "path_visible_at": visible_at_sql}
        if self.times.window_time_sql:
            columns["window_time"] = self.times.window_time_sql
        groups = self._group_by_link()
        for index, expression in enumerate(groups.pop(NO_LINK)):
            columns[f"value_{index}"] = build_expression_sql(schema, expression, "e")
        if groups and visible_at_sql != "e.visible_at":
            columns["row_visible_at"] = "e.visible_at"
        return columns | {f"parent_{index}": f"e.{schema.links[index].field}" for index in groups}

    def _total_events(self, events: pa.Table, edges: np.ndarray) -> EventBuckets:
        times = to_int_array(events["path_visible_at"])
        key = to_int_array(events["ancestor_id"]) * len(edges) + np.searchsorted(edges, times)
        row_visible_at = to_int_array(events["row_visible_at"]) if "row_visible_at" in events.column_names else times
        window_bucket = None
        if self.times.window_time_sql:
            assert self.times.window_edges is not None
            times = to_int_array(events["window_time"])
            window_bucket = np.searchsorted(self.times.window_edges, times)
        groups = _Groups(key, window_bucket)
        totals = {EVENT_COUNT: groups.sum_values(None)}
        for source in self._iter_value_sources(events, row_visible_at):
            available_counts = totals[EVENT_COUNT]
            if source.row_indices is not None and (source.row_indices < 0).any():
                available_counts = groups.sum_values(source.row_indices >= 0)
            for expression, column in source.columns.items():
                values = to_fixed_point(to_float_array(column, 0), get_fixed_point_step(self.profile, expression))
                totals[SUM, expression] = groups.sum_values(source.align_to_events(values))
                totals[COUNT, expression] = available_counts
                if column.null_count:
                    totals[COUNT, expression] = groups.sum_values(source.align_to_events(column.is_valid().to_numpy()))
        return groups.build_buckets(times, times, to_int_array(events["id"]), totals)

    def _iter_value_sources(self, events: pa.Table, visible_at: np.ndarray) -> Iterator[_ValueSource]:
        """Yield the events' own values, then their parents'. `visible_at` [events] is when each event reads them."""
        schema = self.graph.schema
        groups = self._group_by_link()
        yield _ValueSource({each: events[f"value_{index}"] for index, each in enumerate(groups.pop(NO_LINK))})
        for link_index, expressions in groups.items():
            parent_ids, indices = factorize(to_int_array(events[f"parent_{link_index}"]))
            by_time_sql: dict[str, dict[str, ColumnExpression]] = {}
            for index, expression in enumerate(expressions):
                time_sql = build_available_at_sql(expression.get_column(schema), "r") or "r.visible_at"
                by_time_sql.setdefault(time_sql, {})[f"value_{index}"] = expression
            for time_sql, named in by_time_sql.items():
                sqls = {name: build_expression_sql(schema, expression, "r") for name, expression in named.items()}
                parents = self.graph.gather_rows(
                    get_node_table_name(schema.links[link_index].parent),
                    parent_ids,
                    {"row_time": "r.visible_at", "cell_time": time_sql, **sqls},
                )
                times = [to_int_array(parents[name], np.iinfo(np.int64).max) for name in ("row_time", "cell_time")]
                is_available = np.maximum(*times)[indices] <= visible_at
                columns = {expression: parents[name] for name, expression in named.items()}
                yield _ValueSource(columns, np.where(is_available, indices, -1))


def _merge_buckets(chunks: list[EventBuckets]) -> EventBuckets:
    if len(chunks) == 1:
        return chunks[0]
    key, first_time, last_time, last_id = (
        np.concatenate([getattr(chunk, name) for chunk in chunks])
        for name in ("key", "first_time", "last_time", "last_id")
    )
    window_buckets = [chunk.window_bucket for chunk in chunks if chunk.window_bucket is not None]
    groups = _Groups(key, np.concatenate(window_buckets) if window_buckets else None)
    totals = {
        name: groups.sum_values(np.concatenate([chunk.totals[name] for chunk in chunks])) for name in chunks[0].totals
    }
    return groups.build_buckets(first_time, last_time, last_id, totals)
