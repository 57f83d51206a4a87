"""Heuristics on table and column names. They decide only the cases that the values leave ambiguous."""

import re

from duckrt.schema.model import Column, Schema, Table
from duckrt.schema.naming import make_word_set, split_identifier
from duckrt.schema.time_roles import TimeColumnRole, classify_time_column, matches_table_event

_STATUS_PATTERN = (
    r"(in)?active|status|state|churn.*|lapsed|dormant|retained|alive|cancel.*|closed|deleted|lost|current|recency"
)
_OVERWRITTEN_PATTERN = r"last|latest|recent|next|updat.*|modif.*|edit.*|chang.*"
_TOTAL_WORDS = make_word_set("lifetime ltv clv rfm monetary cumulative alltime")
_COUNT_WORDS = make_word_set("total num n nb count cnt number sum")


def is_event_table(schema: Schema, table: Table) -> bool:
    """Test whether `table` has a time column and a link to another table."""
    return table.time_column is not None and any(link.parent is not table for link in schema.get_links_from(table))


def matches_status_name(name: str) -> bool:
    return any(re.fullmatch(_STATUS_PATTERN, word) for word in split_identifier(name))


def matches_event_name(name: str, event_table: Table) -> bool:
    """Test whether `name` refers to `event_table`, as is_returned refers to returns."""
    return any(matches_table_event(word, event_table) for word in split_identifier(name))


def matches_total_name(column: Column, event_table: Table) -> bool:
    words = split_identifier(column.name)
    if _TOTAL_WORDS.intersection(words):
        return True
    return bool(_COUNT_WORDS.intersection(words)) and matches_event_name(column.name, event_table)


def matches_overwritten_name(column: Column) -> bool:
    return any(re.fullmatch(_OVERWRITTEN_PATTERN, word) for word in split_identifier(column.name))


def matches_end_date_name(table: Table, column: Column) -> bool:
    """Match a date that records an event, such as a cancellation. A churn date is computed retrospectively."""
    return classify_time_column(table, column) == TimeColumnRole.END and "churn" not in column.name.lower()
