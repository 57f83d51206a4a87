"""Creates the node tables from the raw tables."""

from collections.abc import Mapping

from duckrt.common.errors import DuckrtError
from duckrt.common.parallel import map_parallel
from duckrt.common.sql_text import join_with_commas
from duckrt.common.timestamps import MAX_TIMESTAMP, MIN_TIMESTAMP
from duckrt.common.workspace import Workspace
from duckrt.graph.nodes import (
    Graph,
    build_event_at_sql,
    build_row_hash_sql,
    get_later_times_table_name,
    get_node_table_name,
)
from duckrt.graph.numbered_tables import create_numbered_table
from duckrt.graph.parent_joins import ParentJoins, get_parent_alias
from duckrt.graph.validation import check_link_matches, check_time_column, check_unique_keys
from duckrt.schema.availability import build_arrival_sql
from duckrt.schema.collations import build_collated_field_sql
from duckrt.schema.model import Link, Schema, Table
from duckrt.schema.raw_tables import (
    build_created_at_sql,
    build_join_condition_sql,
    build_not_null_sql,
    build_visible_at_sql,
    get_raw_table_name,
)
from duckrt.schema.types import DATETIME_FAMILIES

MIN_PERIOD_ROWS = 2**23
PERIOD_ROWS_PER_PARENT = 4
MAX_PERIOD_COUNT = 16
SAMPLED_ROW_COUNT = 2**14  # from which the bounds of periods are estimated


class NodeTableBuilder:
    """Creates the node tables, parents first. A link that closes a cycle is resolved afterwards, by an UPDATE."""

    def __init__(
        self,
        workspace: Workspace,
        schema: Schema,
        target_table: Table,
        partial_tables: frozenset[Table],
        end_times: Mapping[Table, int],
    ) -> None:
        """A table in `end_times` has a time column and no children, and no row after its end time will be read."""
        self.workspace = workspace
        self.schema = schema
        self.target_table = target_table
        self.partial_tables = partial_tables
        self.end_times = end_times
        self.timed_tables: set[Table] = set()
        self.late_tables: set[Table] = set()
        self.row_counts: dict[str, int] = {}
        self._built_tables: set[Table] = set()
        self._deferred_links: list[Link] = []

    def build_graph(self) -> Graph:
        tables = self.schema.tables
        for table in tables:
            if table.derived_from:
                self._create_derived_raw_table(table, table.derived_from)
        map_parallel(
            lambda table: check_unique_keys(self.workspace, self.schema, table, table is self.target_table), tables
        )
        # Untimed tables start first: in a cycle they are then built last, and can inherit their parents' times.
        for table in sorted(tables, key=lambda table: table.time_column is not None):
            self._build_with_parents(table, set())
        for link in self._deferred_links:
            self.workspace.fetch_arrow(
                f"UPDATE {get_node_table_name(link.child)} c SET {link.field} = p.id "
                f"FROM {self._build_parent_rows_sql(link)} p WHERE {build_join_condition_sql(link, 'c', 'p')}"
            )
        map_parallel(
            lambda link: check_link_matches(
                self.workspace, link, get_node_table_name(link.child), link.child in self.end_times
            ),
            [
                link
                for table in tables
                if table not in self.partial_tables
                for link in self.schema.get_links_from(table)
            ],
        )
        if not self.partial_tables:  # otherwise more rows may be added, and the graph rebuilt
            for table in tables:
                self.workspace.fetch_arrow(f"DROP TABLE {get_raw_table_name(table)}")
        return Graph(
            self.workspace,
            self.schema,
            self.target_table,
            self.partial_tables,
            self.timed_tables,
            self.late_tables,
            set(self.end_times),
            self.row_counts,
        )

    def _create_derived_raw_table(self, table: Table, source_table: Table) -> None:
        """Create one row for each distinct key in `source_table`, at the time of its first occurrence."""
        if source_table.time_column is None:
            raise DuckrtError(
                f"Table '{source_table.name}' has no time column. "
                f"Declare one with times := ['{source_table.name}.<column>']."
            )
        key_fields = join_with_commas(build_collated_field_sql(column, "r") for column in table.key_columns)
        visible_at_sql = build_arrival_sql(source_table, "r", build_visible_at_sql(source_table.time_column, "r"))
        columns = [
            # Of the spellings that a collation treats as equal, the earliest does not depend on later rows.
            *(
                f"first(r.{column.field} ORDER BY {visible_at_sql}, r.{column.field}) AS {column.field}"
                if column.collation
                else column.field
                for column in table.key_columns
            ),
            f"min({build_created_at_sql(source_table.time_column, 'r')}) AS first_created_at",
            f"min({visible_at_sql}) AS first_visible_at",
        ]
        if table is self.target_table:
            columns += ["min(source_row) AS source_row", "bool_or(picked = 1)::BIGINT AS picked", "0 AS is_new"]
        self.workspace.create_table(
            get_raw_table_name(table),
            f"SELECT {join_with_commas(columns)} FROM {get_raw_table_name(source_table)} r "
            f"WHERE {build_not_null_sql(table.key_columns, 'r')} GROUP BY {key_fields}",
        )

    def _build_with_parents(self, table: Table, pending_descendants: set[Table]) -> None:
        if table in self._built_tables:
            return
        links = self.schema.get_links_from(table)
        for link in links:
            if link.parent is not table and link.parent not in pending_descendants:
                self._build_with_parents(link.parent, pending_descendants | {table})
        resolved_links = [link for link in links if link.parent in self._built_tables]
        self._deferred_links += [link for link in links if link not in resolved_links]
        if table.time_column and not table.derived_from:
            check_time_column(self.workspace, table, table.time_column, is_partial=table in self.partial_tables)
        self._create_node_table(table, resolved_links)
        self._built_tables.add(table)
        if table.derived_from or table.time_column or any(link.parent in self.timed_tables for link in resolved_links):
            self.timed_tables.add(table)

    def _build_parent_rows_sql(self, link: Link) -> str:
        where_sql = " WHERE is_new = 0" if link.parent is self.target_table else ""
        return f"(FROM {get_node_table_name(link.parent)}{where_sql})"

    def _create_node_table(self, table: Table, resolved_links: list[Link]) -> None:
        is_target = table is self.target_table
        created_at_sql, visible_at_sql = self._build_time_sqls(table, resolved_links)
        event_at_sql = self._build_event_at_sql(table, resolved_links, visible_at_sql)
        visible_at_sql = build_arrival_sql(table, "r", visible_at_sql)
        if is_target:
            visible_at_sql = f"CASE WHEN r.is_new = 1 THEN {MAX_TIMESTAMP} ELSE {visible_at_sql} END"
        row_hash_sql = build_row_hash_sql(table, self.schema)
        columns = ["r.*", f"{visible_at_sql} AS visible_at"]
        # The sort copies each column, so those that depend only on the row itself are computed after it.
        derived_columns = [f"{row_hash_sql} AS row_hash"]
        (derived_columns if table.time_column else columns).append(f"{created_at_sql} AS created_at")
        if event_at_sql:
            self.late_tables.add(table)
            columns.append(f"{event_at_sql} AS event_at")
        columns += [
            f"{f'{get_parent_alias(link)}.id' if link in resolved_links else 'NULL::BIGINT'} AS {link.field}"
            for link in self.schema.get_links_from(table)
        ]

        sort_keys = ["visible_at", row_hash_sql, *self._list_tie_breakers(table)]
        is_kept_sql = self._omit_later_rows(table, visible_at_sql)
        (raw_row_count,) = self.workspace.fetch_row(f"SELECT count(*) FROM {get_raw_table_name(table)}")
        parent_sqls = {link: self._build_parent_rows_sql(link) for link in resolved_links}
        joins = ParentJoins(self.workspace, parent_sqls, raw_row_count)
        rows_sql = f"""FROM (
    SELECT {join_with_commas(columns)}
    FROM {get_raw_table_name(table)} r{joins.sql}
) r WHERE {is_kept_sql}"""
        sorted_sqls = [
            f"{rows_sql}{period_sql} ORDER BY {join_with_commas(sort_keys)}"
            for period_sql in self._list_period_sqls(table, resolved_links, raw_row_count, rows_sql, row_hash_sql)
        ]
        name = get_node_table_name(table)
        is_parent = is_target or bool(self.schema.get_links_to(table))
        self.row_counts[name] = create_numbered_table(self.workspace, name, sorted_sqls, derived_columns, is_parent)
        joins.drop_tables()

    def _list_period_sqls(
        self, table: Table, links: list[Link], row_count: int, rows_sql: str, row_hash_sql: str
    ) -> list[str]:
        """Return the conditions that divide `rows_sql` into periods, so that each sort needs less memory.

        Each period reads the times and hashes the parents again, so both must be cheap.
        """
        if table.time_column is None or table.time_column.parsed_family or table.derived_from:
            return [""]
        parent_row_count = sum(self.row_counts[get_node_table_name(link.parent)] for link in links)
        count = min(row_count // max(MIN_PERIOD_ROWS, PERIOD_ROWS_PER_PARENT * parent_row_count), MAX_PERIOD_COUNT)
        if count <= 1:
            return [""]
        (quantiles,) = self.workspace.fetch_row(
            f"SELECT quantile_disc(visible_at, {[index / count for index in range(1, count)]}) {rows_sql} "
            f"AND {row_hash_sql} % {row_count // SAMPLED_ROW_COUNT + 1} = 0"
        )
        bounds = sorted(set(quantiles or ()))
        starts = ["", *(f" AND visible_at > {bound}" for bound in bounds)]
        ends = [*(f" AND visible_at <= {bound}" for bound in bounds), ""]
        return [start + end for start, end in zip(starts, ends, strict=True)]

    def _list_tie_breakers(self, table: Table) -> list[str]:
        """Rows with no key can share a hash. Return the columns that the hash omits."""
        if table.key_columns:
            return []
        fields = [column.field for column in self.schema.get_value_columns(table) if column.family in DATETIME_FAMILIES]
        return [*fields, "label"] if table is self.target_table else fields

    def _omit_later_rows(self, table: Table, visible_at_sql: str) -> str:
        """Store the times of the rows after the end time of `table`, and return a predicate for the rows to keep."""
        if table not in self.end_times:
            return "visible_at IS NOT NULL"
        is_kept_sql = f"visible_at <= {self.end_times[table]}"
        times_sql = f"FROM (SELECT {visible_at_sql} AS visible_at FROM {get_raw_table_name(table)} r)"
        self.workspace.create_table(get_later_times_table_name(table), f"{times_sql} WHERE NOT {is_kept_sql}")
        return is_kept_sql

    def _build_event_at_sql(self, table: Table, resolved_links: list[Link], own_time_sql: str) -> str | None:
        """Return `event_at`, or None if it equals `visible_at`. Rows with no time arrive with their parents."""
        if table.arrival_column:
            return own_time_sql
        timed_links = [link for link in resolved_links if link.parent in self.timed_tables]
        if table.time_column or not any(link.parent in self.late_tables for link in timed_links):
            return None
        time_sqls = [
            build_event_at_sql(get_parent_alias(link), link.parent in self.late_tables) for link in timed_links
        ]
        return f"greatest({MIN_TIMESTAMP}, {join_with_commas(time_sqls)})"

    def _build_time_sqls(self, table: Table, resolved_links: list[Link]) -> tuple[str, str]:
        """Return the expressions for `created_at` and `visible_at`."""
        if table.derived_from:
            return "r.first_created_at", "r.first_visible_at"
        if table.time_column:
            return build_created_at_sql(table.time_column, "r"), build_visible_at_sql(table.time_column, "r")
        # A row with no time cannot precede its parents: the lines of an order are created with the order.
        aliases = {get_parent_alias(link): link for link in resolved_links if link.parent in self.timed_tables}
        if not aliases:
            return f"{MIN_TIMESTAMP}::BIGINT", f"{MIN_TIMESTAMP}::BIGINT"
        created_at_sql = f"greatest({MIN_TIMESTAMP}, {join_with_commas(f'{alias}.created_at' for alias in aliases)})"
        visible_at_sql = f"greatest({MIN_TIMESTAMP}, {join_with_commas(f'{alias}.visible_at' for alias in aliases)})"
        if table is self.target_table:
            return created_at_sql, visible_at_sql
        # A missing parent may be a later row that was deleted, so the time of its child is unknown.
        is_orphan_sql = " OR ".join(
            f"({build_not_null_sql(link.columns, 'r')} AND {alias}.id IS NULL)" for alias, link in aliases.items()
        )
        return created_at_sql, f"CASE WHEN NOT ({is_orphan_sql}) THEN {visible_at_sql} END"
