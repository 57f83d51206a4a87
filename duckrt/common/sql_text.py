"""Quoting and joining of SQL text. Every name and value in generated SQL is quoted here."""

from collections.abc import Iterable


def quote_identifier(*parts: str) -> str:
    """Return the qualified name of `parts`, with each part in double quotes."""
    return ".".join('"' + part.replace('"', '""') + '"' for part in parts)


def quote_literal(text: str) -> str:
    """Return a SQL expression for the string `text`."""
    # A string literal cannot contain a NUL character, so each one is concatenated as chr(0).
    literals = ["'" + part.replace("'", "''") + "'" for part in text.split("\0")]
    if len(literals) == 1:
        return literals[0]
    return "(" + " || chr(0) || ".join(literals) + ")"


def format_double(value: float) -> str:
    """Return a DOUBLE literal. DuckDB would parse a bare 0.1 as a DECIMAL."""
    return f"'{float(value)!r}'::DOUBLE"


def join_with_commas(items: Iterable[str]) -> str:
    return ", ".join(items)


def build_union_all(selects: Iterable[str]) -> str:
    return "\nUNION ALL\n".join(selects)
