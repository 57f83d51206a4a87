"""Random subsampling of a database that preserves referential integrity."""

import numpy as np
from duckdb import DuckDBPyConnection

from duckrt.common.errors import DuckrtError
from duckrt.common.sql_text import join_with_commas, quote_identifier
from duckrt.pretraining.relations import (
    build_link_condition_sql,
    count_rows,
    get_child_links,
    get_parent_links,
    sort_tables_by_name,
)
from duckrt.pretraining.sources import SourceDatabase
from duckrt.schema.model import Link, Schema, Table

MAX_SIZE_RATIO = 1.15  # accepted ratio of the result's row count to the requested one
MIN_ENTITY_COUNT = 60
MIN_DISTINCT_TIME_COUNT = 20
MAX_PASS_COUNT = 8
TIME_RANGE_PROBABILITY = 0.5  # that the first pass keeps a time range, not a sample of entities
LEAF_DROP_PROBABILITY = 0.5
UNREFERENCED_KEEP_FRACTION = 0.1


def subsample_database(
    con: DuckDBPyConnection, source: SourceDatabase, max_row_count: int, seed: int
) -> SourceDatabase:
    """Reduce the tables in `con` to about `max_row_count` rows in total, and describe the remaining ones.

    This drops tables and rows, so `con` must hold an in-memory copy without constraints.
    """
    [(path,)] = con.execute("SELECT path FROM duckdb_databases() WHERE database_name = current_database()").fetchall()
    if path:
        raise DuckrtError(f"Subsampling would delete rows from '{path}'. Copy its tables into memory first.")
    schema = source.read_schema(con)
    _Subsampler(con, schema, np.random.default_rng(seed)).reduce_to(max_row_count)
    return SourceDatabase.from_schema(source.name, schema)


class _Subsampler:
    """Modifies the tables in `con`, and removes dropped tables from `schema`. SQL conditions use the alias `r`."""

    def __init__(self, con: DuckDBPyConnection, schema: Schema, rng: np.random.Generator) -> None:
        self.con = con
        self.schema = schema
        self.rng = rng

    def reduce_to(self, max_row_count: int) -> None:
        if sum(self._count_rows().values()) > max_row_count:
            self._drop_leaf_tables(max_row_count)
        for pass_index in range(MAX_PASS_COUNT):
            row_counts = self._count_rows()
            size_ratio = sum(row_counts.values()) / max_row_count
            if size_ratio <= MAX_SIZE_RATIO:
                return
            largest = max(row_counts, key=row_counts.__getitem__)
            fraction = 1 / size_ratio
            if pass_index == 0:
                # The first pass may undershoot, so that the result combines several kinds of subsampling.
                fraction = max(fraction, size_ratio ** -self.rng.uniform(0.4, 1.5))
            entities = [
                table for table in self._list_ancestors(largest) if row_counts[table] * fraction >= MIN_ENTITY_COUNT
            ]
            prefers_time_range = not entities or (pass_index == 0 and self.rng.random() < TIME_RANGE_PROBABILITY)
            if prefers_time_range and self._keep_time_range(largest, fraction):
                self._drop_unreferenced_rows(max_row_count // 10)
                continue
            roots = [table for table in entities if not set(self._list_ancestors(table)) & set(entities)]
            # Sampling the largest table itself leaves gaps in each entity's history, so it is the last resort.
            candidates = roots or entities or [largest]
            weights = np.sqrt([row_counts[table] for table in candidates])
            self._keep_entities(candidates[self.rng.choice(len(candidates), p=weights / weights.sum())], fraction)
            self._drop_unreferenced_rows(max_row_count // 4)

    def _count_rows(self) -> dict[Table, int]:
        return {table: count_rows(self.con, table) for table in sort_tables_by_name(self.schema)}

    def _list_ancestors(self, table: Table) -> list[Table]:
        """Return the ancestors of `table` in breadth-first order."""
        visited = [table]
        for child in visited:
            new_parents = {link.parent for link in get_parent_links(self.schema, child)} - set(visited)
            visited += sorted(new_parents, key=lambda parent: parent.name)
        return visited[1:]

    def _sort_topologically(self) -> list[Table]:
        """Return every table after its parents. A cycle is broken at its first table by name."""
        order: list[Table] = []
        remaining = sort_tables_by_name(self.schema)
        while remaining:
            ready = [
                table
                for table in remaining
                if all(link.parent in order for link in get_parent_links(self.schema, table))
            ]
            order += ready or remaining[:1]
            remaining = [table for table in remaining if table not in order]
        return order

    def _filter_rows(self, table: Table, condition_sql: str) -> None:
        # Rewriting the table, unlike DELETE, makes later scans shorter.
        self.con.execute(
            f"CREATE OR REPLACE TABLE {table.sql_name} AS "
            f"SELECT r.* FROM {table.sql_name} r WHERE {condition_sql} ORDER BY r.rowid"
        )

    def _drop_leaf_tables(self, max_row_count: int) -> None:
        """Drop random tables that no link points to, but always keep one, an event table if there is one."""
        row_counts = self._count_rows()
        leaves = [table for table in row_counts if not get_child_links(self.schema, table)]
        if not leaves:
            return
        candidates = [table for table in leaves if table.time_column and get_parent_links(self.schema, table)] or leaves
        kept_table = candidates[self.rng.choice(len(candidates))]
        for index in self.rng.permutation(len(leaves)):
            table = leaves[index]
            is_droppable = table is not kept_table and sum(row_counts.values()) > max_row_count
            if is_droppable and self.rng.random() < LEAF_DROP_PROBABILITY:
                self.con.execute(f"DROP TABLE {table.sql_name}")
                self.schema.remove_table(table)
                del row_counts[table]
        # `SourceDatabase` cannot name a table that has no key, time column or link left.
        linked_tables = {table for link in self.schema.links for table in (link.child, link.parent)}
        for table in row_counts:
            if not (table.key_columns or table.time_column or table in linked_tables):
                self.schema.remove_table(table)

    def _keep_entities(self, table: Table, fraction: float) -> None:
        """Keep `fraction` of the rows of `table`, with all their descendants."""
        self._filter_rows(table, self._sample_condition_sql(fraction))
        filtered_tables = {table}
        for child in self._sort_topologically():
            links = [link for link in get_parent_links(self.schema, child) if link.parent in filtered_tables]
            if links and child is not table:
                # Filtering by one link keeps the histories along it complete. Requiring every link would not.
                link = next((link for link in links if link.parent is table), links[0])
                sampled_null_sql = f"{_build_is_null_sql(link)} AND {self._sample_condition_sql(fraction)}"
                self._filter_rows(child, f"{_build_has_parent_sql(link)} OR ({sampled_null_sql})")
                filtered_tables.add(child)
        self._clear_dangling_links(filtered_tables)

    def _keep_time_range(self, table: Table, fraction: float) -> bool:
        """Keep a time range with `fraction` of the rows of `table`. Return False if it has too few distinct times."""
        if table.time_column is None:
            return False
        start_quantile = self.rng.uniform(0, 1 - fraction)
        time_sql = quote_identifier(table.time_column.name)
        [(start, end, distinct_time_count)] = self.con.execute(f"""
            WITH time_range AS (
                SELECT quantile_disc({time_sql}, {start_quantile}) AS start_,
                       quantile_disc({time_sql}, {start_quantile + fraction}) AS end_
                FROM {table.sql_name}
            )
            SELECT start_::VARCHAR, end_::VARCHAR,
                   (SELECT count(DISTINCT {time_sql}) FROM {table.sql_name} WHERE {time_sql} BETWEEN start_ AND end_)
            FROM time_range
        """).fetchall()
        if distinct_time_count < MIN_DISTINCT_TIME_COUNT:
            return False
        for other in reversed(self._sort_topologically()):
            if other.time_column:
                time_sql = quote_identifier("r", other.time_column.name)
                conditions = [f"{time_sql} BETWEEN '{start}'::TIMESTAMP AND '{end}'::TIMESTAMP"]
                conditions += map(_build_has_child_sql, get_child_links(self.schema, other))
                self._filter_rows(other, " OR ".join(conditions))
        self._clear_dangling_links({other for other in self.schema.tables if other.time_column})
        return True

    def _drop_unreferenced_rows(self, min_row_count: int) -> None:
        """In root tables with more than `min_row_count` rows, drop most rows that have no children."""
        row_counts = self._count_rows()
        for table in reversed(self._sort_topologically()):
            links = get_child_links(self.schema, table)
            if links and row_counts[table] > min_row_count and not get_parent_links(self.schema, table):
                conditions = [self._sample_condition_sql(UNREFERENCED_KEEP_FRACTION), *map(_build_has_child_sql, links)]
                self._filter_rows(table, " OR ".join(conditions))

    def _clear_dangling_links(self, parents: set[Table]) -> None:
        """Set foreign keys into `parents` to NULL where the parent row was dropped."""
        for link in self.schema.links:
            if link.parent not in parents:
                continue
            if set(link.columns) & set(link.child.key_columns):
                self._filter_rows(link.child, _build_has_parent_sql(link))  # a key column cannot be NULL
                continue
            assignments = join_with_commas(f"{quote_identifier(column.name)} = NULL" for column in link.columns)
            self.con.execute(
                f"UPDATE {link.child.sql_name} r SET {assignments} "
                f"WHERE NOT {_build_is_null_sql(link)} AND NOT {_build_has_parent_sql(link)}"
            )

    def _sample_condition_sql(self, fraction: float) -> str:
        """Return a condition that holds for a new random `fraction` of the rows."""
        return f"hash(r.rowid + {self.rng.integers(2**40)}) % 1000000 < {fraction * 1e6:.0f}"


def _build_has_parent_sql(link: Link) -> str:
    return f"EXISTS (FROM {link.parent.sql_name} parent WHERE {build_link_condition_sql(link, 'r', 'parent')})"


def _build_has_child_sql(link: Link) -> str:
    return f"EXISTS (FROM {link.child.sql_name} child WHERE {build_link_condition_sql(link, 'child', 'r')})"


def _build_is_null_sql(link: Link) -> str:
    return "(" + " OR ".join(f"{quote_identifier('r', column.name)} IS NULL" for column in link.columns) + ")"
