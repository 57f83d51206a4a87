"""Finds the values that a cell holds before it is written, such as 'pending' or 0, for users' expressions to read."""

from duckrt.schema.model import Column, Table
from duckrt.schema.raw_tables import RawTables, build_visible_at_sql
from duckrt.schema.types import NUMERIC_FAMILIES, TypeFamily

VALUE_FAMILIES = (*NUMERIC_FAMILIES, TypeFamily.TEXT, TypeFamily.BOOLEAN)  # the columns that can hold a placeholder
MAX_PLACEHOLDER_COUNT = 12
MIN_COVERAGE = 0.98  # of the open rows
MAX_CLOSED_FRACTION = 0.02  # of the closed rows, that one of several placeholders may occur in


def fetch_placeholders(
    raw_tables: RawTables, table: Table, column: Column, date: Column, open_after: int
) -> tuple[float | str, ...]:
    """Return the wire values of `column` where `date` is NULL or after `open_after`, or () if they are mostly NULL."""
    is_open_sql = f"coalesce({build_visible_at_sql(date, 'r')} > {open_after}, true)"
    rows = raw_tables.workspace.fetch_rows(f"""
        SELECT value, open_count / sum(open_count) OVER (), closed_count / greatest(sum(closed_count) OVER (), 1)
        FROM (
            SELECT r.{column.field} AS value, count(*) FILTER ({is_open_sql}) AS open_count,
                count(*) - open_count AS closed_count
            FROM {raw_tables.build_all_rows_sql(table)} r GROUP BY value
        )
        QUALIFY open_count > 0 ORDER BY open_count DESC, value LIMIT {MAX_PLACEHOLDER_COUNT}""")
    if not rows or rows[0][0] is None or sum(fraction for _, fraction, _ in rows) < MIN_COVERAGE:
        return ()
    if rows[0][1] >= MIN_COVERAGE:
        return (rows[0][0],)
    # An expression reads these even in a masked cell, so none may be an outcome.
    return tuple(value for value, _, fraction in rows if value is not None and fraction <= MAX_CLOSED_FRACTION)
