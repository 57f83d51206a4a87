"""The visibility rule: the time from which a row, and each of its cells, may be read.

A cell is available with its row, with these exceptions:

    a date                        once it has passed, unless it is planned (`Column.is_known_at_creation`)
    a cell with `available_at`    once that date of the same row has passed, and never while that date is NULL

A row is visible from its own time, or from its `Table.arrival_column` if that is later.
"""

from duckrt.common.sql_text import format_double, join_with_commas, quote_literal
from duckrt.schema.model import Column, Table
from duckrt.schema.raw_tables import build_visible_at_sql
from duckrt.schema.types import DATETIME_FAMILIES, get_wire_type


def get_availability_column(column: Column) -> Column | None:
    """Return the date until which the cells of `column` are masked, or None if they are available with their row."""
    if column.is_known_at_creation:
        return None
    return column.available_at or (column if column.family in DATETIME_FAMILIES else None)


def is_planned_date(column: Column) -> bool:
    return column.is_known_at_creation and column.family in DATETIME_FAMILIES


def list_availability_dates(table: Table) -> list[Column]:
    """Return the columns that the rule reads for `table`. They are transferred even if they are excluded."""
    dates = [table.arrival_column, *(column.available_at for column in table.columns)]
    return [date for date in dict.fromkeys(dates) if date]


def build_available_at_sql(column: Column, alias: str) -> str | None:
    """Return SQL for the time from which a cell is available, which is NULL for never. None means with its row."""
    date = get_availability_column(column)
    if date is None:
        return None
    time_sql = build_visible_at_sql(date, alias)
    return f"({time_sql} + {column.availability_delay})" if column.availability_delay else time_sql


def build_masked_sql(column: Column, alias: str, value_sql: str, cutoff_sql: str | int) -> str:
    """Return `value_sql`, or NULL where the cell of `column` is not available at `cutoff_sql`."""
    available_at_sql = build_available_at_sql(column, alias)
    return f"CASE WHEN {available_at_sql} <= {cutoff_sql} THEN {value_sql} END" if available_at_sql else value_sql


def build_placeholder_sql(column: Column, alias: str) -> str:
    """Return the wire value that a cell held before it became available: NULL, or one of `column.placeholders`."""
    literals = [
        quote_literal(value) if isinstance(value, str) else format_double(value) for value in column.placeholders
    ]
    value_sql = literals[0] if literals else "NULL"
    if len(literals) > 1:  # a row that is still open keeps its own state
        cell_sql = f"{alias}.{column.field}"
        value_sql = f"CASE WHEN {cell_sql} IN ({join_with_commas(literals)}) THEN {cell_sql} ELSE {value_sql} END"
    return f"CAST({value_sql} AS {get_wire_type(column.type)})"


def build_arrival_sql(table: Table, alias: str, event_at_sql: str) -> str:
    """Return the time from which a row of `table` is visible, given its own time. An unknown arrival is no delay."""
    if table.arrival_column is None:
        return event_at_sql
    arrival_sql = build_visible_at_sql(table.arrival_column, alias)
    if backfill := table.backfill:
        estimate_sql = f"least({arrival_sql}, {event_at_sql} + {backfill.typical_delay})"
        arrival_sql = f"CASE WHEN {arrival_sql} <= {backfill.end_time} THEN {estimate_sql} ELSE {arrival_sql} END"
    return f"CASE WHEN {arrival_sql} > {event_at_sql} THEN {arrival_sql} ELSE {event_at_sql} END"
