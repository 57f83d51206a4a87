"""Queries over the tables and links of a source database, shared by mining and subsampling."""

from duckdb import DuckDBPyConnection

from duckrt.common.sql_text import quote_identifier
from duckrt.schema.model import Link, Schema, Table


def count_rows(con: DuckDBPyConnection, table: Table) -> int:
    return con.execute(f"SELECT count(*) FROM {table.sql_name}").fetchall()[0][0]


def sort_tables_by_name(schema: Schema) -> list[Table]:
    return sorted(schema.tables, key=lambda table: table.name)


def get_parent_links(schema: Schema, table: Table) -> list[Link]:
    """Return the links from `table` to other tables, without self links."""
    return [link for link in schema.get_links_from(table) if link.parent is not table]


def get_child_links(schema: Schema, table: Table) -> list[Link]:
    """Return the links from other tables to `table`, without self links."""
    return [link for link in schema.get_links_to(table) if link.child is not table]


def build_link_condition_sql(link: Link, child_alias: str, parent_alias: str) -> str:
    """Return the join condition of `link` over the source database's own column names."""
    return " AND ".join(
        f"{quote_identifier(child_alias, column.name)} = {quote_identifier(parent_alias, parent_column.name)}"
        for column, parent_column in zip(link.columns, link.parent_columns, strict=True)
    )
