"""SQL that reads the raw tables, which contain the caller's rows as wire values in the workspace."""

from dataclasses import dataclass, field, replace
from typing import Any

from duckrt.common.compute_once import OnceCache
from duckrt.common.sql_text import join_with_commas, quote_literal
from duckrt.common.timestamps import MICROS_PER_DAY
from duckrt.common.workspace import Workspace
from duckrt.schema.collations import build_collated_field_sql, build_collated_sql, list_link_collations
from duckrt.schema.integer_counts import count_integer_values
from duckrt.schema.model import Column, Link, Table
from duckrt.schema.sentinels import build_is_sentinel_sql
from duckrt.schema.time_encodings import (
    build_last_day_sql,
    build_parse_timestamp_sql,
    build_period_start_sql,
    build_text_end_sql,
    build_time_end_sql,
)
from duckrt.schema.types import DATETIME_FAMILIES, TypeFamily, build_key_cast_sql, get_type_family, get_wire_type

_END_OF_DAY_MICROS = MICROS_PER_DAY - 1
# Spaces, currency symbols and codes, percent signs, apostrophes and closing parentheses.
_NUMBER_FORMATTING_PATTERN = r"[\s\x{a0}\x{202f}\p{Sc}%'’)]|^[A-Z]{3}\s|\s[A-Z]{3}$|^(?:US|R)\$"


def get_raw_table_name(table: Table) -> str:
    return f"raw_{table.index}"


def build_not_null_sql(columns: tuple[Column, ...], alias: str) -> str:
    return " AND ".join(f"{alias}.{column.field} IS NOT NULL" for column in columns)


def build_decoded_sql(column: Column, alias: str) -> str:
    """Return SQL for the first microsecond of the time in `column`, even if it is a sentinel."""
    value_sql = f"{alias}.{column.field}"
    if column.time_encoding:
        return build_period_start_sql(column.time_encoding, value_sql, alias)
    if get_type_family(column.type) in DATETIME_FAMILIES:
        return value_sql
    return build_parse_timestamp_sql(value_sql)  # models of format 1 store no encoding


def build_created_at_sql(column: Column, alias: str) -> str:
    """Return SQL for the timestamp in `column`, or NULL for a sentinel.

    For a date, this is the first microsecond of the day. A period, such as 202405, is read as its last day.
    """
    decoded_sql = build_decoded_sql(column, alias)
    time_sql = build_last_day_sql(column.time_encoding, decoded_sql) if column.time_encoding else decoded_sql
    if column.sentinels:
        return f"CASE WHEN NOT {build_is_sentinel_sql(decoded_sql, column.sentinels)} THEN {time_sql} END"
    return time_sql


def get_visibility_delay(column: Column) -> int:
    """Return the microseconds from a DATE or TIMESTAMP value until it has passed. A date lasts all day."""
    return _END_OF_DAY_MICROS if get_type_family(column.type) is TypeFamily.DATE else 0


def build_visible_at_sql(column: Column, alias: str) -> str:
    """Return SQL for the time at which the value in `column` has passed. For a date, this is the end of the day."""
    created_at_sql = build_created_at_sql(column, alias)
    value_sql = f"{alias}.{column.field}"
    if column.time_encoding:
        return build_time_end_sql(column.time_encoding, created_at_sql, value_sql)
    if get_type_family(column.type) in DATETIME_FAMILIES:
        delay = get_visibility_delay(column)
        return f"({created_at_sql} + {delay})" if delay else created_at_sql
    return build_text_end_sql(created_at_sql, value_sql)


def build_strip_formatting_sql(text_sql: str) -> str:
    """Return SQL that removes currency symbols and spaces, and converts accounting notation such as (5) to -5."""
    return f"replace(regexp_replace({text_sql}, {quote_literal(_NUMBER_FORMATTING_PATTERN)}, '', 'g'), '(', '-')"


def build_unformatted_number_sql(text_sql: str, decimal_separator: str) -> str:
    """Return SQL that converts a formatted number to text that DuckDB can cast."""
    thousands_separator = "," if decimal_separator == "." else "."
    return f"replace(replace({build_strip_formatting_sql(text_sql)}, '{thousands_separator}', ''), ',', '.')"


def build_number_sql(column: Column, alias: str) -> str:
    """Return SQL for the value of `column` as a finite DOUBLE, or NULL."""
    value_sql = f"{alias}.{column.field}"
    if column.decimal_separator:
        value_sql = build_unformatted_number_sql(value_sql, column.decimal_separator)
    if column.parsed_family:
        value_sql = f"TRY_CAST({value_sql} AS DOUBLE)"
    elif get_wire_type(column.type) != "DOUBLE":
        return f"{value_sql}::DOUBLE"
    return f"CASE WHEN isfinite({value_sql}) THEN {value_sql} END"


def build_join_condition_sql(link: Link, child_alias: str, parent_alias: str) -> str:
    conditions = []
    for column, parent_column, collation in zip(
        link.columns, link.parent_columns, list_link_collations(link), strict=True
    ):
        child_value_sql = build_key_cast_sql(f"{child_alias}.{column.field}", column.type, parent_column.type)
        conditions.append(f"{build_collated_sql(child_value_sql, collation)} = {parent_alias}.{parent_column.field}")
    return " AND ".join(conditions)


@dataclass
class RawTables:
    """The rows against which inferences are verified.

    Only rows up to `cutoff_time` are visible, so that rows after the anchor cannot change the inferred schema.
    """

    workspace: Workspace
    cutoff_time: int | None = None
    source_table: Table | None = None  # the physical table that contains the query rows
    _count_cache: OnceCache[str, tuple[Any, ...]] = field(default_factory=OnceCache)  # by SQL

    def without_cutoff(self) -> "RawTables":
        return replace(self, cutoff_time=None)

    def clear_counts(self) -> None:
        """Must be called after rows are added or deleted."""
        self._count_cache.values.clear()

    def fetch_counts(self, sql: str) -> tuple[Any, ...]:
        """Return the one row of `sql`, which runs only once until `clear_counts`."""
        return self._count_cache.get_or_compute(sql, lambda: self.workspace.fetch_row(sql))

    def list_transferred_columns(self, table: Table) -> list[Column]:
        """Return the columns that are in the workspace. They include excluded ones that the query reads."""
        sql = f"FROM {get_raw_table_name(table)} LIMIT 0"
        fields = self._count_cache.get_or_compute(sql, lambda: tuple(self.workspace.fetch_arrow(sql).column_names))
        return [column for column in table.columns if column.field in fields]

    def build_all_rows_sql(self, table: Table) -> str:
        """Return a table expression for all rows of `table`, except those supplied as new rows to predict."""
        if table.derived_from:
            key_fields = join_with_commas(
                f"{build_collated_field_sql(column, 't')} AS {column.field}" for column in table.key_columns
            )
            return f"(SELECT DISTINCT {key_fields} FROM {self.build_all_rows_sql(table.derived_from)} t)"
        if table is self.source_table:
            return f"(FROM {get_raw_table_name(table)} WHERE is_new = 0)"
        return get_raw_table_name(table)

    def build_visible_rows_sql(self, table: Table) -> str:
        """Return a table expression for the rows that are visible at `cutoff_time` or have no timestamp."""
        all_rows_sql = self.build_all_rows_sql(table)
        if self.cutoff_time is None or table.time_column is None:
            return all_rows_sql
        visible_at_sql = build_visible_at_sql(table.time_column, "t")
        return f"(FROM {all_rows_sql} t WHERE coalesce({visible_at_sql} <= {self.cutoff_time}, true))"

    def count_values(self, table: Table, columns: tuple[Column, ...]) -> tuple[int, int]:
        """Return the number of visible rows with no NULL in `columns`, and the number of distinct values in them."""
        fields = join_with_commas(build_collated_field_sql(column, "t") for column in columns)
        from_sql = f"FROM {self.build_visible_rows_sql(table)} t WHERE {build_not_null_sql(columns, 't')}"
        return count_integer_values(self.fetch_counts, columns, from_sql) or self.fetch_counts(
            f"SELECT count(*), count(DISTINCT hash({fields})) {from_sql}"
        )

    def is_unique(self, table: Table, columns: tuple[Column, ...]) -> bool:
        non_null_count, distinct_count = self.count_values(table, columns)
        return non_null_count == distinct_count
