"""Finds tables that contain the same rows, such as a staging view and its mart, so that each row is read once."""

from itertools import combinations

import numpy as np

from duckrt.common.sorted_keys import find_sorted
from duckrt.common.sql_text import join_with_commas
from duckrt.common.timestamps import MICROS_PER_DAY
from duckrt.schema.model import Column, MatchLevel, Provenance, Schema, Table
from duckrt.schema.naming import get_layer_rank, get_table_stem
from duckrt.schema.raw_tables import RawTables, build_created_at_sql
from duckrt.schema.types import DATETIME_FAMILIES, TypeFamily, build_key_cast_sql

MIN_SHARED_COLUMN_FRACTION = 0.8  # of the narrower table
MIN_SHARED_COLUMN_COUNT = 3  # or 2, if both tables have exactly two columns
MIN_SHARED_ROW_FRACTION = 0.9  # of the smaller table
MIN_CHECKSUM_ROW_COUNT = 11  # in smaller tables, unrelated columns can have equal checksums

ColumnMapping = dict[Column, Column]  # from the columns of one table to their counterparts in another


def exclude_duplicate_tables(schema: Schema, raw_tables: RawTables, required_tables: set[Table]) -> None:
    """Exclude each table that duplicates a preferred table, and redirect the links that reference it."""
    comparator = _TableComparator(raw_tables)
    neighbors = _LinkNeighbors(schema)
    explicitly_linked_tables = {
        table for link in schema.links if link.provenance.source != "inferred" for table in (link.child, link.parent)
    }

    def rank_table(table: Table) -> tuple[int, ...]:
        """Sort key: the lowest is kept."""
        return (
            table is not raw_tables.source_table,
            table not in required_tables,
            table not in explicitly_linked_tables,
            get_layer_rank(table),
            -comparator.count_rows(table),
            -len(table.columns),
            len(table.name),
        )

    tables = [
        table
        for table in schema.tables
        if not table.derived_from and not table.validity_columns and _list_comparable_columns(table)
    ]
    for pair in combinations(tables, 2):
        if any(table in schema.unread_tables for table in pair) or not neighbors.may_be_duplicates(*pair):
            continue
        original, duplicate = sorted(pair, key=rank_table)
        if duplicate in required_tables or duplicate.force_included:
            continue
        if mapping := comparator.match_tables(duplicate, original):
            _redirect_links(schema, duplicate, original, mapping)
            schema.exclude_table(duplicate, Provenance("inferred", f"it holds the same rows as '{original.name}'"))


def _redirect_links(schema: Schema, duplicate: Table, original: Table, mapping: ColumnMapping) -> None:
    for link in schema.links:
        if link.parent is duplicate and all(column in mapping for column in link.parent_columns):
            link.parent = original
            link.parent_columns = tuple(mapping[column] for column in link.parent_columns)
    # A link from the original to its duplicate now maps each row to itself.
    schema.links = [link for link in schema.links if link.columns != link.parent_columns]


def _list_comparable_columns(table: Table) -> list[Column]:
    """Return the scalar columns whose values are transferred to the workspace."""
    return [
        column
        for column in table.columns
        if column.family not in (TypeFamily.LIST, TypeFamily.OTHER)
        and (not column.exclusion or column is table.time_column)
    ]


def _build_comparable_sql(column: Column, other: Column) -> str:
    """Return SQL for `column` in a form that is comparable with `other`. A date and a timestamp compare by day."""
    if column.family in DATETIME_FAMILIES and other.family in DATETIME_FAMILIES:
        resolution = MICROS_PER_DAY if TypeFamily.DATE in (column.family, other.family) else 1
        return f"{build_created_at_sql(column, 't')} // {resolution}"
    return build_key_cast_sql(f"t.{column.field}", column.type, other.type)


class _LinkNeighbors:
    """The parents and children of each table before any is excluded. They select the pairs to compare."""

    def __init__(self, schema: Schema) -> None:
        self._parents: dict[Table, set[Table]] = {}
        self._children: dict[Table, set[Table]] = {}
        self._exact_references: dict[Table, set[tuple[Column, ...]]] = {}
        for table in schema.tables:
            self._parents[table] = {link.parent for link in schema.links if link.child is table}
            self._children[table] = {link.child for link in schema.links if link.parent is table}
            self._exact_references[table] = {
                link.columns for link in schema.get_links_to(table) if link.match_level == MatchLevel.EXACT
            }

    def may_be_duplicates(self, left: Table, right: Table) -> bool:
        if get_table_stem(left) == get_table_stem(right):
            return True
        if self._children[left] & self._children[right]:
            # Small lookup tables can match by chance, but then each has a link that names it and not the other.
            left_references = self._exact_references[left]
            right_references = self._exact_references[right]
            return left_references <= right_references or right_references <= left_references
        has_common_parent = bool(self._parents[left] & self._parents[right])
        return has_common_parent or left in self._parents[right] or right in self._parents[left]


class _TableComparator:
    """Compares the visible rows of tables, and caches their row counts and checksums."""

    def __init__(self, raw_tables: RawTables) -> None:
        self._raw_tables = raw_tables
        self._row_counts: dict[Table, int] = {}
        self._columns_by_checksum: dict[Table, dict[int, Column]] = {}
        self._hash_counts: dict[str, tuple[np.ndarray, np.ndarray]] = {}

    def count_rows(self, table: Table) -> int:
        if table not in self._row_counts:
            rows_sql = self._raw_tables.build_visible_rows_sql(table)
            (self._row_counts[table],) = self._raw_tables.workspace.fetch_row(f"SELECT count(*) FROM {rows_sql}")
        return self._row_counts[table]

    def match_tables(self, left: Table, right: Table) -> ColumnMapping:
        """Map the columns of `left` to those of `right` if the tables are duplicates. Otherwise return no columns."""
        if get_table_stem(left) == get_table_stem(right):
            mapping = self._map_key_and_time(left, right)
        else:
            mapping = self._map_by_name_or_checksum(left, right)
        return mapping if mapping and self._have_same_rows(left, right, mapping) else {}

    def _index_by_checksum(self, table: Table) -> dict[int, Column]:
        if table not in self._columns_by_checksum:
            columns = _list_comparable_columns(table)
            checksums_sql = join_with_commas(f"sum(hash({column.field}))" for column in columns)
            rows_sql = self._raw_tables.build_visible_rows_sql(table)
            checksums = self._raw_tables.workspace.fetch_row(f"SELECT {checksums_sql} FROM {rows_sql}")
            self._columns_by_checksum[table] = dict(zip(checksums, columns, strict=True))
        return self._columns_by_checksum[table]

    @staticmethod
    def _map_by_name(left: Table, right: Table) -> ColumnMapping:
        right_columns = _list_comparable_columns(right)
        return {
            column: counterpart
            for column in _list_comparable_columns(left)
            if (counterpart := right.find_column(column.name)) and counterpart in right_columns
        }

    def _map_key_and_time(self, left: Table, right: Table) -> ColumnMapping:
        """Two layers of one table may rename every column, but they have the same key and time column."""
        if left.key_columns and len(left.key_columns) == len(right.key_columns):
            mapping = dict(zip(left.key_columns, right.key_columns, strict=True))
        else:
            mapping = self._map_by_name(left, right)
        if mapping and left.time_column and right.time_column:
            mapping[left.time_column] = right.time_column
        return mapping

    def _map_by_name_or_checksum(self, left: Table, right: Table) -> ColumnMapping:
        mapping = {
            column: other for column, other in self._map_by_name(left, right).items() if column.family is other.family
        }
        widths = [len(_list_comparable_columns(table)) for table in (left, right)]
        min_count = 2 if widths == [2, 2] else MIN_SHARED_COLUMN_COUNT
        required_count = max(MIN_SHARED_COLUMN_FRACTION * min(widths), min_count)
        may_be_renamed = len(mapping) < required_count <= min(widths)
        if may_be_renamed and self.count_rows(left) == self.count_rows(right) >= MIN_CHECKSUM_ROW_COUNT:
            right_by_checksum = self._index_by_checksum(right)
            mapping = {
                column: right_by_checksum[checksum]
                for checksum, column in self._index_by_checksum(left).items()
                if checksum in right_by_checksum
            }
        # If the time columns do not correspond, the rows are different events.
        if left.time_column and right.time_column and mapping.get(left.time_column) is not right.time_column:
            return {}
        return mapping if len(mapping) >= required_count else {}

    def _have_same_rows(self, left: Table, right: Table, mapping: ColumnMapping) -> bool:
        """Return whether most rows of the smaller table occur in the larger one, with the same multiplicity.

        The tables need not be equal, since a copy may be stale or filtered.
        """
        left_values = [
            _build_comparable_sql(column, other if column.family in DATETIME_FAMILIES else column)
            for column, other in mapping.items()
        ]
        right_values = [_build_comparable_sql(other, column) for column, other in mapping.items()]
        left_hashes, left_counts = self._count_row_hashes(left, left_values)
        right_hashes, right_counts = self._count_row_hashes(right, right_values)
        indices = find_sorted(right_hashes, left_hashes)
        shared_count = left_counts[np.append(right_counts, 0)[indices] == left_counts].sum()
        smaller_count = min(self.count_rows(left), self.count_rows(right))
        return bool(shared_count > 0 and shared_count >= MIN_SHARED_ROW_FRACTION * smaller_count)

    def _count_row_hashes(self, table: Table, value_sqls: list[str]) -> tuple[np.ndarray, np.ndarray]:
        """Return the sorted distinct hashes and their row counts. Cached, as tables of one shape form many pairs."""
        sql = (
            f"SELECT (hash({join_with_commas(value_sqls)}) >> 1)::BIGINT AS row_hash "
            f"FROM {self._raw_tables.build_visible_rows_sql(table)} t"
        )
        if sql not in self._hash_counts:
            row_hashes = self._raw_tables.workspace.fetch_arrays(sql)["row_hash"]
            self._hash_counts[sql] = np.unique(row_hashes, return_counts=True)
        return self._hash_counts[sql]
