"""Formats the queries that error messages suggest as the definition of a view."""

from duckrt.common.sql_text import quote_identifier
from duckrt.schema.model import Column, Table


def format_replacement(table: Table, column: Column, expression_sql: str) -> str:
    """Return a query in backticks that selects `table`, with `expression_sql` in place of `column`."""
    return (
        f"`SELECT * REPLACE ({expression_sql} AS {quote_identifier(column.name)}) FROM {quote_identifier(table.name)}`"
    )
