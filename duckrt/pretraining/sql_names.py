"""Formats names for rt_predict's arguments, with quotes only where DuckDB requires them."""

import re
from collections.abc import Sequence
from functools import cache

from duckrt.common.sql_parser import fetch_rows
from duckrt.common.sql_text import join_with_commas, quote_identifier
from duckrt.schema.model import Column, Table

_PLAIN_IDENTIFIER = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")


@cache
def _get_reserved_keywords() -> frozenset[str]:
    rows = fetch_rows("SELECT keyword_name FROM duckdb_keywords() WHERE keyword_category <> 'unreserved'")
    return frozenset(keyword for (keyword,) in rows)


def _quote_if_required(name: str) -> str:
    is_plain = _PLAIN_IDENTIFIER.fullmatch(name) and name.lower() not in _get_reserved_keywords()
    return name if is_plain else quote_identifier(name)


def format_name(*parts: str) -> str:
    """Return the dotted name of `parts`, such as `orders."placed on"`."""
    return ".".join(map(_quote_if_required, parts))


def format_reference(table: Table, columns: Sequence[Column]) -> str:
    """Return `table.column`, or `table.(a, b)` for several `columns`."""
    if len(columns) == 1:
        return format_name(table.name, columns[0].name)
    return f"{format_name(table.name)}.({join_with_commas(format_name(column.name) for column in columns)})"
