"""Joins each row of a raw table to its parents' nodes."""

from duckrt.common.workspace import Workspace
from duckrt.schema.model import Link
from duckrt.schema.raw_tables import build_join_condition_sql
from duckrt.schema.types import get_wire_type

MAX_LOOKUP_ROWS = 2**20  # DuckDB's limit on a join that indexes an array
MIN_CHILD_ROWS = 200_000
MIN_CHILDREN_PER_LOOKUP_ROW = 4
MAX_KEY_MAGNITUDE = 2**62

_NODE_COLUMNS_SQL = "COLUMNS('^(id|created_at|visible_at|event_at)$')"


def get_parent_alias(link: Link) -> str:
    return f"parent_{link.index}"


class ParentJoins:
    """The join clauses of one statement over the alias `r`. A row with no parent gets NULLs."""

    def __init__(self, workspace: Workspace, parent_sqls: dict[Link, str], child_row_count: int) -> None:
        """`parent_sqls` has the parents' rows for each link."""
        self._workspace = workspace
        self._child_row_count = child_row_count
        self._lookup_tables: list[str] = []
        self.sql = "".join(f"\n    {self._build_join_sql(link, sql)}" for link, sql in parent_sqls.items())

    def drop_tables(self) -> None:
        for name in self._lookup_tables:
            self._workspace.drop_table(name)

    def _build_join_sql(self, link: Link, parents_sql: str) -> str:
        """An inner join on dense integers takes a fifth of the time of an outer one, so it gets a row for every key."""
        alias = get_parent_alias(link)
        key_range = self._fetch_dense_key_range(link, parents_sql)
        if key_range is None:
            return f"LEFT JOIN {parents_sql} {alias} ON {build_join_condition_sql(link, 'r', alias)}"
        low, high = key_range
        name = self._workspace.allocate_table_name("parent_lookup")
        self._lookup_tables.append(name)
        self._workspace.create_table(
            name,
            f"SELECT lookup_key, {_NODE_COLUMNS_SQL} FROM range({low - 1}, {high + 1}) AS _(lookup_key) "
            f"LEFT JOIN {parents_sql} p ON p.{link.parent_columns[0].field} = lookup_key",
        )
        key_sql = f"r.{link.columns[0].field}"
        lookup_key_sql = f"CASE WHEN {key_sql} BETWEEN {low} AND {high} THEN {key_sql} ELSE {low - 1} END"
        return f"JOIN {name} {alias} ON {alias}.lookup_key = {lookup_key_sql}"

    def _fetch_dense_key_range(self, link: Link, parents_sql: str) -> tuple[int, int] | None:
        """Return the lowest and the highest key of the parents, or None if a lookup table would be no faster."""
        if [get_wire_type(column.type) for column in (*link.columns, *link.parent_columns)] != ["BIGINT"] * 2:
            return None
        if self._child_row_count < MIN_CHILD_ROWS:
            return None
        field = link.parent_columns[0].field
        low, high = self._workspace.fetch_row(f"SELECT min({field}), max({field}) FROM {parents_sql}")
        if low is None or max(-low, high) > MAX_KEY_MAGNITUDE:
            return None
        max_row_count = min(MAX_LOOKUP_ROWS, self._child_row_count / MIN_CHILDREN_PER_LOOKUP_ROW)
        return (low, high) if high - low + 2 <= max_row_count else None  # one more row is for unmatched keys
