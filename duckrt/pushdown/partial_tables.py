"""The workspace's raw tables while the deferred ones contain only the rows requested so far."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from duckrt.common.sql_text import join_with_commas
from duckrt.common.timestamps import MAX_TIMESTAMP, MIN_TIMESTAMP
from duckrt.pushdown.channel import NO_PARAMETERS, ParameterRows, RequestChannel
from duckrt.pushdown.requests import RowRequest
from duckrt.schema.model import Schema, Table
from duckrt.schema.raw_tables import (
    build_join_condition_sql,
    build_visible_at_sql,
    get_raw_table_name,
    get_visibility_delay,
)
from duckrt.schema.time_repairs import assume_sentinels
from duckrt.schema.types import build_key_cast_sql
from duckrt.tasks.daily_counts import (
    DailyCounts,
    fetch_requested_counts,
    fetch_time_counts,
    get_daily_counts_table_name,
    list_summed_columns,
)
from duckrt.tasks.paths import Hop, HopPath
from duckrt.tasks.query import PredictionQuery
from duckrt.tasks.robust_span import find_robust_span

# Beyond any of these limits, the whole table is fetched.
MAX_KEY_FRACTION = 0.25  # of the keys in a link's parent table
MAX_INTERVAL_COUNT = 16
MAX_ANCESTOR_DEPTH = 12  # a self link can form a chain of any length

_RECEIVED_ROWS_TABLE = "received_rows"

TimeInterval = tuple[int, int]  # inclusive bounds on `visible_at`


class TimeSpan(NamedTuple):
    min_visible_at: int
    max_visible_at: int
    row_count: int


def _merge_intervals(intervals: Iterable[TimeInterval]) -> list[TimeInterval]:
    """Return `intervals` in order, with overlapping ones merged."""
    merged: list[TimeInterval] = []
    for start, end in sorted(intervals):
        if merged and start <= merged[-1][1]:
            previous_start, previous_end = merged.pop()
            merged.append((previous_start, max(previous_end, end)))
        else:
            merged.append((start, end))
    return merged


def _get_source_table_name(table: Table) -> str:
    """A derived entity has no raw table of its own."""
    return get_raw_table_name(table.derived_from or table)


class PartialTables:
    """Fetches rows on demand. A `rows_sql` is a table name or a parenthesized query with a raw table's columns."""

    def __init__(
        self,
        schema: Schema,
        query: PredictionQuery,
        deferred_row_counts: dict[Table, int],
        channel: RequestChannel,
        cutoff_time: int,
    ) -> None:
        """`cutoff_time` is the latest anchor, or the current time for a query without anchors."""
        self.schema = schema
        self.query = query
        self.target_table = query.target_table
        self.channel = channel
        self.workspace = channel.workspace
        self.cutoff_time = cutoff_time
        # With the estimated row count of the whole table.
        self.incomplete_tables = {
            table: deferred_row_counts[table] for table in schema.tables if table in deferred_row_counts
        }
        self._fetched_keys: dict[RowRequest, set[tuple[Any, ...]]] = defaultdict(set)
        self._fetched_intervals: dict[Table, list[TimeInterval]] = defaultdict(list)
        self._daily_counts: dict[Table, DailyCounts] = {}

    def fetch_table(self, table: Table) -> None:
        """Fetch all rows of `table`, unless it is already complete."""
        if self.incomplete_tables.pop(table, None) is not None:
            self.workspace.fetch_arrow(f"TRUNCATE {get_raw_table_name(table)}")
            self.channel.request_rows(RowRequest(table, "whole"), get_raw_table_name(table))

    def fetch_rows(self, request: RowRequest, parameter_rows: ParameterRows = NO_PARAMETERS) -> None:
        """Add the rows that `request` selects to their raw table, unless they are already there."""
        if parameter_rows and self._prepare_request(request):
            raw_table = get_raw_table_name(request.table)
            self.workspace.create_table(_RECEIVED_ROWS_TABLE, f"FROM {raw_table} LIMIT 0")
            self.channel.request_rows(request, _RECEIVED_ROWS_TABLE, parameter_rows)
            # Duplicate rows always arrive together, so EXCEPT ALL is exact for a table without a key.
            self.workspace.fetch_arrow(
                f"INSERT INTO {raw_table} FROM {_RECEIVED_ROWS_TABLE} EXCEPT ALL FROM {raw_table}"
            )

    def fetch_path(self, rows_sql: str, path: HopPath) -> str:
        """Fetch every row that `path` reaches from `rows_sql`. Return the SQL for the rows at its end."""
        for hop in path:
            self._fetch_linked_rows(rows_sql, hop)
            if hop.is_to_parent:
                condition = build_join_condition_sql(hop.link, "hop_start", "hop_end")
            else:
                condition = build_join_condition_sql(hop.link, "hop_end", "hop_start")
            end_table = _get_source_table_name(hop.end_table)
            rows_sql = f"(FROM {end_table} hop_end SEMI JOIN {rows_sql} hop_start ON {condition})"
        return rows_sql

    def fetch_ancestors(self) -> None:
        """Fetch all ancestors of the rows fetched so far, since any of them can supply a row's time or values."""
        links = [link for table in self.schema.tables for link in self.schema.get_links_from(table)]
        depth = 0
        while True:
            extended_tables = []
            for link in links:
                if self._fetch_linked_rows(_get_source_table_name(link.child), Hop(link, is_to_parent=True)):
                    extended_tables.append(link.parent)
            if not extended_tables:
                return
            depth += 1
            if depth > MAX_ANCESTOR_DEPTH:
                for table in extended_tables:
                    self.fetch_table(table)

    def fetch_daily_counts(self, table: Table) -> DailyCounts:
        """Return the counts up to `cutoff_time`, over all rows of `table` in the caller's database."""
        if table not in self._daily_counts:
            self._daily_counts[table] = self._request_daily_counts(table)
        return self._daily_counts[table]

    def fetch_time_span(self, table: Table) -> TimeSpan:
        """Return the span of `fetch_daily_counts`, without outliers."""
        counts = find_robust_span(self.fetch_daily_counts(table)).counts
        if not len(counts):
            return TimeSpan(MAX_TIMESTAMP, MIN_TIMESTAMP, 0)
        return TimeSpan(int(counts.first_time[0]), int(counts.last_time[-1]), int(counts.row_count.sum()))

    def fetch_boundary_rows(
        self, table: Table, times: Sequence[int], row_count: int, includes_earliest: bool = False
    ) -> str:
        """Fetch about `row_count` rows before each of `times`, and optionally the earliest. Return their SQL."""
        assert table.time_column
        span = self.fetch_time_span(table)
        delay = get_visibility_delay(table.time_column)
        # Assumes that the rows are spread evenly over the span.
        duration = max(span.max_visible_at - span.min_visible_at, 0) * row_count // max(span.row_count, 1) + 2 * delay
        intervals = [(min(time, span.max_visible_at) - duration, time) for time in times]
        intervals.append((MIN_TIMESTAMP, span.min_visible_at + (duration if includes_earliest else 0) - 1))
        intervals = _merge_intervals(intervals)
        if len(intervals) > MAX_INTERVAL_COUNT:
            self.fetch_table(table)
            intervals = [(MIN_TIMESTAMP, MAX_TIMESTAMP)]
        self._fetched_intervals[table] = _merge_intervals([*self._fetched_intervals[table], *intervals])
        column_ranges = [(start - delay, end - delay) for start, end in intervals]
        self.fetch_rows(RowRequest(table, "periods", (table.time_column,)), column_ranges)
        visible_at = build_visible_at_sql(table.time_column, "r")
        condition = " OR ".join(f"{visible_at} BETWEEN {start} AND {end}" for start, end in intervals)
        return f"(FROM {get_raw_table_name(table)} r WHERE {condition})"

    def get_first_interval_end(self, table: Table) -> int:
        """Return the time up to which `fetch_boundary_rows` has fetched all the earliest rows of `table`."""
        return self._fetched_intervals[table][0][1]

    def get_interval_starts(self, table: Table, times: np.ndarray) -> np.ndarray:
        """Return the start of the fetched interval that contains each of `times`, or MAX_TIMESTAMP if none does."""
        starts, ends = np.array(self._fetched_intervals[table]).T
        indices = np.searchsorted(starts, times, "right") - 1
        return np.where(times <= ends[indices], starts[indices], MAX_TIMESTAMP)

    def _prepare_request(self, request: RowRequest) -> bool:
        """Return whether `request` has to be sent. If the statement cannot serve it, fetch the whole table instead.

        That happens when the stored model has a link or a time column that the planner did not propose, or when
        the time column is encoded.
        """
        is_encoded = request.kind in ("periods", "span") and request.columns[0].time_encoding
        if is_encoded or request not in self.channel.row_requests:
            self.fetch_table(request.table)
        return request.table in self.incomplete_tables

    def _request_daily_counts(self, table: Table) -> DailyCounts:
        """For an incomplete `table`, also create the workspace table that `fetch_table_counts` reads."""
        time_column = table.time_column
        assert time_column
        summed_columns = list_summed_columns(self.query, table)
        request = RowRequest(table, "span", (time_column, *summed_columns))
        if not self._prepare_request(request):
            visible_at = build_visible_at_sql(time_column, "r")
            times_sql = (
                f"SELECT {visible_at} FROM {_get_source_table_name(table)} r WHERE {visible_at} <= {self.cutoff_time}"
            )
            return fetch_time_counts(self.workspace, times_sql)
        counts_table = get_daily_counts_table_name(table)
        columns = ["first_value BIGINT", "last_value BIGINT", "row_count BIGINT"]
        columns += [f"total_{index} DOUBLE" for index in range(len(summed_columns))]
        self.workspace.fetch_arrow(f"CREATE TABLE {counts_table} ({join_with_commas(columns)})")
        self.channel.request_rows(request, counts_table)
        assume_sentinels(table, time_column)
        # Each struct stands for a row of the raw table.
        field = time_column.field
        rows_sql = f"SELECT *, {{{field}: first_value}} first_row, {{{field}: last_value}} last_row FROM {counts_table}"
        self.workspace.create_table(
            counts_table,
            f"SELECT *, {build_visible_at_sql(time_column, 'first_row')} AS first_time, "
            f"{build_visible_at_sql(time_column, 'last_row')} AS last_time FROM ({rows_sql})",
        )
        return fetch_requested_counts(self.workspace, table, self.cutoff_time, len(summed_columns))

    def _estimate_row_count(self, table: Table) -> int:
        if row_count := self.incomplete_tables.get(table):
            return row_count
        return self.workspace.fetch_row(f"SELECT count(*) FROM {_get_source_table_name(table)}")[0]

    def _fetch_linked_rows(self, rows_sql: str, hop: Hop) -> bool:
        """Fetch the rows that `hop` reaches from `rows_sql`. Return whether a request was necessary."""
        link = hop.link
        table = hop.end_table
        if table not in self.incomplete_tables:
            return False
        max_key_count = int(MAX_KEY_FRACTION * self._estimate_row_count(link.parent)) + 1
        keys = self.workspace.fetch_rows(f"{self._build_keys_sql(rows_sql, hop)} LIMIT {max_key_count + 1}")
        if len(keys) > max_key_count:
            self.fetch_table(table)
            return True
        matched_columns = link.parent_columns if hop.is_to_parent else link.columns
        request = RowRequest.by_keys(table, matched_columns, link.parent_columns)
        new_keys = [key for key in keys if key not in self._fetched_keys[request]]
        self._fetched_keys[request].update(new_keys)
        self.fetch_rows(request, new_keys)
        return bool(new_keys)

    def _build_keys_sql(self, rows_sql: str, hop: Hop) -> str:
        """Select the distinct parent keys that `hop` follows from `rows_sql`, without parents that are already here."""
        link = hop.link
        if hop.is_to_parent:
            keys = [
                build_key_cast_sql(f"r.{column.field}", column.type, parent_column.type)
                for column, parent_column in zip(link.columns, link.parent_columns, strict=True)
            ]
            stored_filter = " WHERE is_new = 0" if link.parent is self.target_table else ""
            parents_sql = f"(FROM {get_raw_table_name(link.parent)}{stored_filter})"
            condition = build_join_condition_sql(link, "child", "parent")
            rows_sql = f"(SELECT child.* FROM {rows_sql} child ANTI JOIN {parents_sql} parent ON {condition})"
        else:
            keys = [f"r.{column.field}" for column in link.parent_columns]
        not_null = " AND ".join(f"{key} IS NOT NULL" for key in keys)
        return f"SELECT DISTINCT {join_with_commas(keys)} FROM {rows_sql} r WHERE {not_null}"
