"""The database as a graph: each row gets an id in time order, and each link a column with the parent's id.

This module defines the time of a row. Table N becomes the node table `tN`, with these additional columns:

    created_at  the start of the row's timestamp: for a DATE, the start of the day
    visible_at  its end: for a DATE, the end of the day. A row is visible where visible_at <= cutoff_time
    event_at    only where rows arrive late: that end, which places the row in windows. `visible_at` is the arrival
    id          0, 1, ... in order of `visible_at`, so a later row cannot change the id of an earlier one
    row_hash    a hash of the key, which breaks ties independently of insertion order
"""

import threading
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from duckrt.common.compute_once import OnceCache
from duckrt.common.sorted_keys import argsort_integers, factorize
from duckrt.common.sql_text import join_with_commas
from duckrt.common.workspace import Workspace
from duckrt.schema.availability import build_available_at_sql, build_placeholder_sql
from duckrt.schema.model import Column, Schema, Table
from duckrt.schema.raw_tables import (
    build_created_at_sql,
    build_number_sql,
    build_visible_at_sql,
)
from duckrt.schema.types import DATETIME_FAMILIES, TypeFamily, build_from_wire_sql, get_type_family

# Up to this size, reading a whole column once costs less than a statement for each lookup.
ALWAYS_CACHED_TABLE_ROWS = 40_000
# So it does in a larger table, where one lookup is for at least this fraction of the rows.
MIN_CACHED_LOOKUP_FRACTION = 1 / 8
MAX_CACHED_TABLE_ROWS = 2**20


def get_node_table_name(table: Table) -> str:
    return f"t{table.index}"


def get_later_times_table_name(table: Table) -> str:
    """For one of `Graph.truncated_tables`, this table has the `visible_at` of each omitted row."""
    return f"later_times_{table.index}"


def build_event_at_sql(alias: str, is_late: bool) -> str:
    """Return the time that places a row in windows. `is_late` is whether its table is in `Graph.late_tables`."""
    return f"{alias}.event_at" if is_late else f"{alias}.visible_at"


def build_folded_text_sql(column: Column, alias: str) -> str:
    return f"lower(trim({alias}.{column.field}))"


def build_value_sql(column: Column, alias: str) -> str:
    """Return the value as model input: a finite DOUBLE, case-folded text, or the time at which a date is visible."""
    if column.family is TypeFamily.TEXT:
        return f"nullif({build_folded_text_sql(column, alias)}, '')"
    if column.family in DATETIME_FAMILIES:
        return f"{build_visible_at_sql(column, alias)}::DOUBLE"
    return build_number_sql(column, alias)


def build_typed_value_sql(column: Column, alias: str, cutoff_sql: str) -> str:
    """Return the value in its original type, for a user's expression, as it stood at `cutoff_sql`."""
    value_sql = f"{alias}.{column.field}"
    if get_type_family(column.type) in DATETIME_FAMILIES:
        value_sql = build_created_at_sql(column, alias)
    if available_at_sql := build_available_at_sql(column, alias):
        placeholder_sql = build_placeholder_sql(column, alias)
        value_sql = f"CASE WHEN {available_at_sql} <= {cutoff_sql} THEN {value_sql} ELSE {placeholder_sql} END"
    return build_from_wire_sql(value_sql, column.type)


def build_row_hash_sql(table: Table, schema: Schema) -> str:
    """Return `row_hash` for the alias `r`."""
    columns = table.key_columns or [
        column
        for column in table.columns
        if schema.get_column_role(table, column) not in ("skipped", "datetime") and not column.available_at
    ]
    # Encoded times are decoded, so that the way in which they are written does not affect the result.
    arguments = ["0"]
    for column in columns:
        if column.time_encoding or column not in table.time_parts:
            arguments.append(build_created_at_sql(column, "r") if column.time_encoding else f"r.{column.field}")
    return f"hash({join_with_commas(arguments)})"


def to_float_array(column: pa.ChunkedArray, missing: float = np.nan) -> np.ndarray:
    column = column.cast(pa.float64(), safe=False)
    return (column.fill_null(missing) if column.null_count else column).to_numpy()


def to_int_array(column: pa.ChunkedArray, missing: int = -1) -> np.ndarray:
    column = column.cast(pa.int64())
    return (column.fill_null(missing) if column.null_count else column).to_numpy()


class _ColumnCache:
    """The values of SQL expressions for every row of a node table, in the order in which the rows are stored."""

    def __init__(self, workspace: Workspace, table_name: str) -> None:
        self._workspace = workspace
        self._table_name = table_name
        self._columns: dict[str, pa.ChunkedArray] = {}
        self._row_indices = np.zeros(0, np.int64)  # by id
        self._lock = threading.Lock()

    def has_columns(self, sqls: Iterable[str]) -> bool:
        return all(sql in self._columns for sql in sqls)

    def gather_rows(self, ids: np.ndarray, expressions: dict[str, str]) -> pa.Table:
        """`expressions` has the column `id`."""
        with self._lock:
            if uncached := [sql for sql in dict.fromkeys(expressions.values()) if sql not in self._columns]:
                rows = self._workspace.fetch_arrow(f"SELECT {join_with_commas(uncached)} FROM {self._table_name} r")
                self._columns.update(zip(uncached, rows.columns, strict=True))
                if expressions["id"] in uncached:
                    self._row_indices = np.append(argsort_integers(to_int_array(self._columns[expressions["id"]])), 0)
        is_missing = (ids < 0) | (ids >= len(self._row_indices) - 1)
        indices = pa.array(self._row_indices.take(ids, mode="clip"), mask=is_missing if is_missing.any() else None)
        return pa.table({name: self._columns[sql] for name, sql in expressions.items()}).take(indices)


@dataclass(eq=False)
class Graph:
    """The node tables of a workspace, which `NodeTableBuilder` creates."""

    workspace: Workspace
    schema: Schema
    target_table: Table  # also has the columns that the caller's statement adds, such as `is_new` and `label`
    partial_tables: frozenset[Table]  # only some of their rows were transferred
    timed_tables: set[Table]  # with a time column, or a time inherited from a parent
    late_tables: set[Table]  # whose rows can arrive after their own time, so they have `event_at`
    truncated_tables: set[Table]  # their rows after the last anchor are omitted, apart from their times
    row_counts: dict[str, int]  # by node table name

    def __post_init__(self) -> None:
        self._column_caches = {name: _ColumnCache(self.workspace, name) for name in self.row_counts}
        self._query_cache: OnceCache[str, pa.Table] = OnceCache()

    def fetch_once(self, sql: str) -> pa.Table:
        """Return the result of `sql`, a small query of node tables, which runs only once for this graph."""
        return self._query_cache.get_or_compute(sql, lambda: self.workspace.fetch_arrow(sql))

    def gather_rows(self, table: str, ids: np.ndarray, columns: Mapping[str, str]) -> pa.Table:
        """Evaluate `columns` (name -> SQL over the alias `r`) for the rows `ids` of a workspace table.

        The result has one row for each of `ids`, in order, and also the column `id`. A missing id gives NULLs.
        """
        expressions = {"id": "r.id", **columns}
        if cache := self._column_caches.get(table):
            max_row_count = np.clip(
                len(ids) / MIN_CACHED_LOOKUP_FRACTION, ALWAYS_CACHED_TABLE_ROWS, MAX_CACHED_TABLE_ROWS
            )
            if self.row_counts[table] <= max_row_count or cache.has_columns(expressions.values()):
                return cache.gather_rows(ids, expressions)
        return self._gather_with_query(table, ids, expressions)

    def _gather_with_query(self, table: str, ids: np.ndarray, expressions: dict[str, str]) -> pa.Table:
        distinct_ids, inverse = factorize(ids.astype(np.int64, copy=False))
        valid_ids = distinct_ids[distinct_ids >= 0]
        select_list = join_with_commas(f"{sql} AS {name}" for name, sql in expressions.items())
        select_sql = f"SELECT {select_list} FROM {table} r"
        if len(valid_ids) and valid_ids[-1] - valid_ids[0] < len(valid_ids):  # a contiguous range needs no join
            rows = self.workspace.fetch_arrow(f"{select_sql} WHERE r.id BETWEEN {valid_ids[0]} AND {valid_ids[-1]}")
        else:
            rows = self.workspace.fetch_arrow(
                f"{select_sql} SEMI JOIN requested USING (id)", requested={"id": valid_ids}
            )
        fetched_ids = to_int_array(rows["id"])
        order = argsort_integers(fetched_ids)
        # The appended elements keep the lookups in range, and -2 equals no id, not even the -1 of a NULL.
        row_indices = np.append(order, 0)[np.searchsorted(fetched_ids[order], distinct_ids)]
        is_missing = np.append(fetched_ids, -2)[row_indices] != distinct_ids
        return rows.take(pa.array(row_indices[inverse], mask=is_missing[inverse]))
