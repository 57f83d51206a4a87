"""A table's row count for each day. The robust span, the grain and the load checks are all computed from it.

Pushdown requests these counts from the caller's statement, so a partial table gives the same ones as a complete table.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields

import numpy as np
import pyarrow as pa

from duckrt.common.sql_text import join_with_commas
from duckrt.common.timestamps import MICROS_PER_DAY
from duckrt.common.workspace import Workspace
from duckrt.graph.nodes import Graph, get_later_times_table_name, get_node_table_name
from duckrt.schema.model import Column, Schema, Table
from duckrt.schema.raw_tables import build_number_sql
from duckrt.schema.types import NUMERIC_FAMILIES, get_type_family
from duckrt.tasks.query import PredictionQuery

MAX_SUMMAND = 1e100  # keeps a total finite


@dataclass(frozen=True)
class DailyCounts:
    """One entry for each day that has rows, in time order. Times are those at which the rows become visible."""

    first_time: np.ndarray  # [days]
    last_time: np.ndarray  # [days]
    row_count: np.ndarray  # [days]
    totals: np.ndarray  # [days, summed columns] of absolute values

    def __len__(self) -> int:
        return len(self.row_count)

    def __getitem__(self, selection: np.ndarray | slice) -> "DailyCounts":
        return DailyCounts(*(getattr(self, field.name)[selection] for field in fields(self)))

    @property
    def gaps(self) -> np.ndarray:
        """[days - 1] The time without rows between consecutive entries."""
        return self.first_time[1:] - self.last_time[:-1]

    def find_longest_gap(self, max_row_count: float) -> int:
        """Return the longest time between two entries that has at most `max_row_count` rows, or 0 for one entry."""
        rows_before = np.cumsum(self.row_count)  # [days] up to and including each day
        next_days = np.minimum(np.searchsorted(rows_before, rows_before + max_row_count, "right"), len(self) - 1)
        return int((self.first_time[next_days] - self.last_time).max(initial=0))

    def count_rows(self, start: float, end: float) -> int:
        """Return the row count of the days that end in (start, end]."""
        return int(self.row_count[(self.last_time > start) & (self.last_time <= end)].sum())


def build_day_sql(time_sql: str) -> str:
    """Return the index of a day. Midnight ends a day, so that an anchor at midnight splits none."""
    return f"ceil({time_sql} / {MICROS_PER_DAY})"


def build_total_sql(value_sql: str) -> str:
    return f"sum(abs({value_sql})) FILTER (abs({value_sql}) < {MAX_SUMMAND})"


def get_daily_counts_table_name(table: Table) -> str:
    """Return the workspace table of a partial table's counts: first_time, last_time, row_count, total_0, ..."""
    return f"daily_counts_{table.index}"


def list_summed_columns(query: PredictionQuery, table: Table) -> list[Column]:
    """Return the numeric columns of `table` that the target of `query` sums."""
    columns = [
        column
        for aggregate in (query.forecast.aggregates if query.forecast else [])
        for column_table, column in aggregate.column_aliases.values()
        if column_table is table
        and get_type_family(column.type) in NUMERIC_FAMILIES
        and "sum(" in aggregate.fingerprint_sql
    ]
    return list(dict.fromkeys(columns))


def list_time_source_tables(schema: Schema, table: Table) -> list[Table]:
    """Return the tables that can supply the time of a row of `table`: itself, or its nearest ancestors with a time."""
    visited = [table]
    for child in visited:
        if child.time_column:
            continue
        parents = [child.derived_from] if child.derived_from else [link.parent for link in schema.get_links_from(child)]
        visited += [parent for parent in dict.fromkeys(parents) if parent not in visited]
    return [source for source in visited if source.time_column]


def fetch_table_counts(
    graph: Graph, table: Table, cutoff_time: int, summed_columns: Sequence[Column] = ()
) -> DailyCounts:
    """Count the rows of `table` up to `cutoff_time`. `summed_columns` is empty, or from `list_summed_columns`."""
    if table in graph.partial_tables:
        return fetch_requested_counts(graph.workspace, table, cutoff_time, len(summed_columns))
    from_sql = f"FROM {get_node_table_name(table)}"
    if table in graph.truncated_tables:
        from_sql = f"FROM ({from_sql} UNION ALL BY NAME FROM {get_later_times_table_name(table)})"
    rows_sql = f"SELECT visible_at AS first_time, visible_at AS last_time, 1 AS row_count, * {from_sql}"
    totals = [build_total_sql(build_number_sql(column, "r")) for column in summed_columns]
    all_days = _fetch_counts(graph.fetch_once, rows_sql, totals)  # shared by all the anchors of a call
    counts = all_days[all_days.first_time <= cutoff_time]  # a copy
    if len(counts) and counts.last_time[-1] > cutoff_time:
        last_day_sql = f"{rows_sql} WHERE visible_at BETWEEN {counts.first_time[-1]} AND {cutoff_time}"
        last_day = _fetch_counts(graph.workspace.fetch_arrow, last_day_sql, totals)
        for field in fields(counts):
            getattr(counts, field.name)[-1:] = getattr(last_day, field.name)
    return counts


def fetch_requested_counts(workspace: Workspace, table: Table, cutoff_time: int, total_count: int) -> DailyCounts:
    """Read the counts that pushdown has requested for `table`, with their first `total_count` totals."""
    rows_sql = f"FROM {get_daily_counts_table_name(table)} WHERE first_time <= last_time AND last_time <= {cutoff_time}"
    return _fetch_counts(workspace.fetch_arrow, rows_sql, [f"sum(total_{index})" for index in range(total_count)])


def fetch_time_counts(workspace: Workspace, times_sql: str) -> DailyCounts:
    """Count the rows of `times_sql`, a SELECT of one time."""
    rows_sql = f"SELECT time AS first_time, time AS last_time, 1 AS row_count FROM ({times_sql}) AS _(time)"
    return _fetch_counts(workspace.fetch_arrow, rows_sql, [])


def count_times(times: np.ndarray) -> DailyCounts:
    """Count `times` [rows], which may be in any order."""
    sorted_times = np.sort(times)
    _, starts, row_counts = np.unique(-(-sorted_times // MICROS_PER_DAY), return_index=True, return_counts=True)
    return DailyCounts(
        sorted_times[starts], sorted_times[starts + row_counts - 1], row_counts, np.zeros((len(starts), 0))
    )


def _fetch_counts(fetch_arrow: Callable[[str], pa.Table], rows_sql: str, total_sqls: list[str]) -> DailyCounts:
    columns = ["min(first_time) AS first", "max(last_time) AS last", "sum(row_count)::BIGINT AS count"]
    columns += [f"coalesce({sql}, 0)::DOUBLE AS sum_{index}" for index, sql in enumerate(total_sqls)]
    days = fetch_arrow(
        f"SELECT {join_with_commas(columns)} FROM ({rows_sql}) r GROUP BY {build_day_sql('last_time')} ORDER BY last"
    )
    first_time, last_time, row_count, *totals = (column.to_numpy() for column in days.columns)
    return DailyCounts(first_time, last_time, row_count, np.reshape(totals, (len(totals), len(row_count))).T)
