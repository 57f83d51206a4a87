"""What a reason calls a table or a column: its comment if that is short enough, or else its name as written."""

import re

from duckrt.features.descriptions import singularize_identifier
from duckrt.schema.model import Column, Table
from duckrt.schema.naming import make_word_set, split_identifier

MAX_COLUMN_COMMENT_CHARACTERS = 100
MAX_TABLE_COMMENT_WORDS = 5
# A table's comment with one of these, such as "One row per order", cannot stand for the rows in a sentence.
_TABLE_DESCRIPTION_WORDS = make_word_set("row rows table model per each every")
_SENTENCE_END_PATTERN = re.compile(r"[.!?;]\s+(?=[^\sa-z])|\n\s*\n|\.\s*$")


def _extract_first_sentence(comment: str) -> str:
    return " ".join(_SENTENCE_END_PATTERN.split(comment.strip())[0].split())


def _get_table_noun(table: Table) -> str:
    comment = _extract_first_sentence(table.comment)
    is_noun = len(comment.split()) <= MAX_TABLE_COMMENT_WORDS and _TABLE_DESCRIPTION_WORDS.isdisjoint(
        split_identifier(comment)
    )
    return comment if comment and is_noun else table.name


def format_rows_noun(table: Table) -> str:
    """Such as "orders" or "usage rows"."""
    noun = _get_table_noun(table)
    return noun if singularize_identifier(noun) != noun else f"{noun} rows"


def format_row_noun(table: Table) -> str:
    """Such as "order" or "usage"."""
    return singularize_identifier(_get_table_noun(table))


def get_column_comment(column: Column) -> str:
    """The first sentence of the comment, or an empty string if it is too long to serve as a name."""
    comment = _extract_first_sentence(column.comment)
    return comment if len(comment) <= MAX_COLUMN_COMMENT_CHARACTERS else ""


def format_column_noun(column: Column) -> str:
    """A comment is quoted, since it may be a clause of its own."""
    comment = get_column_comment(column)
    return f"“{comment}”" if comment else column.name
