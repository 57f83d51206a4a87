"""Proposes each table's time column, which records when a row was created, from names and types alone."""

from duckrt.schema.model import IN_EXCLUDE, Column, Provenance, RoleExclusions, Schema, Table
from duckrt.schema.time_roles import (
    TimeColumnRole,
    TimeNameLevel,
    classify_time_column,
    get_time_name_level,
    parse_part_name,
)
from duckrt.schema.types import DATETIME_FAMILIES, TIME_COLUMN_FAMILIES

_NOTES_BY_ROLE = {
    TimeColumnRole.OWN_EVENT: "named after the table's own event",
    TimeColumnRole.GENERIC: "named as the row's time",
    TimeColumnRole.CREATED: "named like the time of creation",
    TimeColumnRole.START: "named like a start",
    TimeColumnRole.FIRST: "named like a first appearance",
    TimeColumnRole.OTHER: "the only date that can be the row's own",
    TimeColumnRole.END: "the only date that can be the row's own",
    TimeColumnRole.UPDATED: "an update or load stamp, for want of the event's own time",
}


def is_time_inferred(table: Table) -> bool:
    """Return whether inference decides the time column of `table`, and whether it has one."""
    is_unspecified = table.time_provenance is None or table.time_provenance.source == "inferred"
    return is_unspecified and not table.validity_columns and not table.derived_from


def mark_excluded_time_candidates(schema: Schema, table: Table) -> None:
    """Set `may_be_time` on the columns in `exclude` that could date the rows, so that they are transferred."""
    if not is_time_inferred(table):
        return
    best_role = min(
        (classify_time_column(table, column) for column in table.columns if column.family in DATETIME_FAMILIES),
        default=TimeColumnRole.INELIGIBLE,
    )
    # In a linked table with no likely time, values can show that a column of any name is one.
    needs_time = best_role > TimeColumnRole.OTHER and bool(schema.get_links_from(table))
    for column in table.columns:
        if column.exclusion == IN_EXCLUDE and column.family in TIME_COLUMN_FAMILIES:
            is_named = get_time_name_level(table, column) is not TimeNameLevel.NONE or parse_part_name(table, column)
            may_outrank = classify_time_column(table, column) <= best_role
            column.may_be_time = needs_time or (may_outrank and (column.family in DATETIME_FAMILIES or bool(is_named)))


def classify_datetime_columns(table: Table, exclusions: RoleExclusions) -> dict[Column, TimeColumnRole]:
    """Return the role of each date or timestamp column that `exclusions` permits as a time column."""
    return {
        column: classify_time_column(table, column)
        for column in table.columns
        if column.family in DATETIME_FAMILIES and column not in exclusions.times and table.has_values(column)
    }


def set_inferred_time_column(table: Table, column: Column | None) -> None:
    table.time_column = column
    table.time_provenance = (
        Provenance("inferred", _NOTES_BY_ROLE[classify_time_column(table, column)]) if column else None
    )


def propose_time_column(table: Table, exclusions: RoleExclusions) -> None:
    """Set a provisional time column, which `time_selection` confirms or replaces."""
    if not is_time_inferred(table):
        return
    roles = classify_datetime_columns(table, exclusions)
    candidates = [
        column
        for column, role in roles.items()
        if role <= TimeColumnRole.START or (role == TimeColumnRole.OTHER and len(roles) == 1)
    ]
    if candidates:
        best_column = min(candidates, key=lambda column: (roles[column], column.exclusion is not None))
        set_inferred_time_column(table, best_column)
