"""Parses the references in arguments, such as `orders.(shop, buyer) -> customers.(shop, id)`."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum

from duckrt.common.errors import DuckrtError

QualifiedName = tuple[str, ...]  # a table's name, preceded by any catalog and schema

_TOKEN_PATTERN = re.compile(
    r'\s*(?:"(?P<quoted>(?:[^"]|"")*)"\s*(?=$|[.,()]|->)'
    r"|(?P<delimiter>->|[.,()])"
    r"|(?P<unquoted>(?:(?!->)[^.,()])+))"
)


@dataclass(frozen=True)
class ColumnReference:
    """The names of a table and some of its columns."""

    table: QualifiedName
    columns: tuple[str, ...]


class _Delimiter(Enum):
    DOT = "."
    COMMA = ","
    LEFT_PARENTHESIS = "("
    RIGHT_PARENTHESIS = ")"
    ARROW = "->"


_Token = str | _Delimiter  # a string is a name


def _tokenize(text: str) -> list[_Token]:
    tokens: list[_Token] = []
    for match in _TOKEN_PATTERN.finditer(text.strip()):
        if match["delimiter"]:
            tokens.append(_Delimiter(match["delimiter"]))
        elif match["quoted"] is not None:
            tokens.append(match["quoted"].replace('""', '"'))
        else:
            tokens.append(match["unquoted"].strip())
    return tokens


def _match_names(tokens: list[_Token], separator: _Delimiter) -> tuple[str, ...] | None:
    """Return the names in `tokens` if they alternate with `separator`, and otherwise None."""
    names = tuple(token for token in tokens[::2] if isinstance(token, str) and token)
    is_valid = len(tokens) == 2 * len(names) - 1 and all(token is separator for token in tokens[1::2])
    return names if is_valid else None


def _match_reference(tokens: list[_Token]) -> ColumnReference | None:
    """Match `table.column` or `table.(a, b)`."""
    if _Delimiter.LEFT_PARENTHESIS in tokens and tokens[-1] is _Delimiter.RIGHT_PARENTHESIS:
        parenthesis_index = tokens.index(_Delimiter.LEFT_PARENTHESIS)
        table_name = _match_names(tokens[: parenthesis_index - 1], _Delimiter.DOT)
        column_names = _match_names(tokens[parenthesis_index + 1 : -1], _Delimiter.COMMA)
        if table_name and column_names and tokens[parenthesis_index - 1] is _Delimiter.DOT:
            return ColumnReference(table_name, column_names)
        return None
    parts = _match_names(tokens, _Delimiter.DOT)
    return ColumnReference(parts[:-1], parts[-1:]) if parts and len(parts) > 1 else None


def parse_qualified_name(text: str) -> QualifiedName:
    """Parse a dotted name. Any other `text` is returned whole, as a table name that contains delimiters."""
    return _match_names(_tokenize(text), _Delimiter.DOT) or (text,)


def parse_entity(text: str) -> ColumnReference:
    """Parse the `table` argument: a table name, or `table.(columns)` for an entity with no table of its own."""
    tokens = _tokenize(text)
    if _Delimiter.LEFT_PARENTHESIS in tokens and (reference := _match_reference(tokens)):
        return reference
    return ColumnReference(parse_qualified_name(text), ())


def split_negation(text: str) -> tuple[bool, str]:
    """Return whether `text` starts with `not`, and the text without that prefix."""
    remainder = re.sub(r"^\s*not\s+", "", text, flags=re.IGNORECASE)
    return remainder != text, remainder


def parse_reference(text: str, argument: str) -> ColumnReference:
    """Parse `table.column` or `table.(a, b)`. `argument` is the SQL argument's name, for the error message."""
    if reference := _match_reference(_tokenize(text)):
        return reference
    raise DuckrtError(f"{argument} has '{text}'. Write it like 'orders.id' or 'orders.(shop, id)'.")


def parse_link(text: str) -> tuple[ColumnReference, ColumnReference | None]:
    """Parse `child -> parent`. The parent is None if `text` has no arrow."""
    tokens = _tokenize(text)
    has_arrow = _Delimiter.ARROW in tokens
    arrow_index = tokens.index(_Delimiter.ARROW) if has_arrow else len(tokens)
    child = _match_reference(tokens[:arrow_index])
    parent = _match_reference(tokens[arrow_index + 1 :])
    if child and (not has_arrow or (parent and len(parent.columns) == len(child.columns))):
        return child, parent
    raise DuckrtError(
        f"links has '{text}'. Write it like 'orders.customer_id -> customers.id', with as many columns on each side."
    )


def parse_availability(text: str, find_table: Callable[[str], object]) -> tuple[ColumnReference, str | None]:
    """Parse `table.column -> date`, `table.(a, b) -> date` or `table -> date`. The date is None with no arrow.

    A whole table has no columns in the result. `find_table` distinguishes `schema.table` from `table.column`.
    """
    tokens = _tokenize(text)
    has_arrow = _Delimiter.ARROW in tokens
    arrow_index = tokens.index(_Delimiter.ARROW) if has_arrow else len(tokens)
    subject = _match_reference(tokens[:arrow_index])
    name = _match_names(tokens[:arrow_index], _Delimiter.DOT)
    if name and (len(name) == 1 or (find_table(name[-1]) and not find_table(name[-2]))):
        subject = ColumnReference(name, ())
    date = _match_names(tokens[arrow_index + 1 :], _Delimiter.DOT)
    if subject and not has_arrow:
        return subject, None
    if subject and date and (len(date) == 1 or date[-2].lower() == subject.table[-1].lower()):
        return subject, date[-1]
    raise DuckrtError(
        f"available_at has '{text}'. Write it like 'deals.(stage, close_value) -> close_date' or "
        "'orders -> loaded_at', with one date of the same table after the arrow."
    )
