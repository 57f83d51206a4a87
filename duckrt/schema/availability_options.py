"""Applies the `available_at` argument to a schema, and removes the links that are set after their row."""

from duckrt.common.errors import DuckrtError
from duckrt.schema.model import GIVEN, Column, Provenance, ProvenanceSource, RoleExclusions, Schema, Table
from duckrt.schema.references import ColumnReference, parse_availability, split_negation
from duckrt.schema.table_scope import TableScope
from duckrt.schema.types import DATETIME_FAMILIES

ARGUMENT = "available_at"

_RULED_OUT = Provenance("given", "ruled out in available_at")


def declare_availability(table: Table, columns: tuple[Column, ...], date: Column | None, source: Provenance) -> None:
    """Make `columns`, or the whole row if there are none, available at `date`. None only disables inference."""
    if not columns:
        table.arrival_column = date
        table.arrival_provenance = source
    for column in columns:
        column.available_at = date
        column.availability_provenance = source


def apply_availability_entries(scope: TableScope, exclusions: RoleExclusions) -> None:
    """Apply the argument, whose entries override the catalog's declarations."""
    for is_negated, text in map(split_negation, scope.options.available_at):
        subject, date_name = parse_availability(text, scope.schema.find_table)
        if date_name is None and not is_negated:
            raise DuckrtError(f"available_at has '{text}', with no time. Write it like '{text} -> closed_at'.")
        names = (*subject.columns, date_name) if date_name else subject.columns
        if resolved := scope.resolve_reference(ColumnReference(subject.table, names), ARGUMENT):
            table, columns = resolved
            date = None if is_negated else columns[-1]
            declare_availability(table, columns[: len(subject.columns)], date, _RULED_OUT if is_negated else GIVEN)
    for table in scope.schema.tables:
        # Neither a date that is known at another time, nor an arrival time, is the row's own time.
        exclusions.times.update(column for column in table.columns if column.available_at not in (None, column))
        has_other_date = any(
            column.family in DATETIME_FAMILIES and column is not table.arrival_column for column in table.columns
        )
        if table.arrival_column and has_other_date:
            exclusions.times.add(table.arrival_column)


def resolve_declared_availability(schema: Schema) -> None:
    """Check the declarations, once time columns, text types and links are settled. Sets `Table.error_message`."""
    for table in schema.tables:
        if (arrival := table.arrival_column) and _check_date(table, arrival):
            if table.time_column is None:
                table.time_column = arrival
                table.time_provenance = table.arrival_provenance
            if table.time_column is arrival:
                table.arrival_column = None
        for column in table.columns:
            if (date := column.available_at) and _check_date(table, date):
                _resolve_declared_column(schema, table, column, date)


def _check_date(table: Table, date: Column) -> bool:
    if date is table.time_column or date.family in DATETIME_FAMILIES:
        return True
    table.error_message = date.note = (
        f"available_at points at '{table.format_columns(date)}', which is {date.type}. "
        "It must be a date or a time of the same row."
    )
    return False


def _resolve_declared_column(schema: Schema, table: Table, column: Column, date: Column) -> None:
    name = table.format_columns(column)
    if date in (table.time_column, table.arrival_column):
        column.available_at = None
        column.is_known_at_creation = column is not table.time_column
    elif column is table.time_column:
        table.error_message = column.note = (
            f"available_at has '{name}', which is the table's time column. If rows are created at {date.name}, use "
            f"times := ['{table.format_columns(date)}']. If they arrive late, replace the entry with "
            f"'{table.name} -> {date.name}'."
        )
    elif column in table.key_columns or schema.get_column_role(table, column) == "key":
        table.error_message = column.note = (
            f"available_at has '{name}', which is a key, and so exists with its row. If whole rows arrive late, "
            f"replace the entry with '{table.name} -> {date.name}'."
        )
    elif schema.find_link(table, column):
        _exclude_link_column(schema, column, date, "given")


def _exclude_link_column(schema: Schema, column: Column, date: Column, source: ProvenanceSource) -> None:
    """Remove the links of `column`, which is unknown until `date`: a join cannot be masked by time."""
    schema.links = [link for link in schema.links if column not in link.columns]
    column.exclusion = Provenance(source, f"the column is a link that is unknown until {date.name}")


def exclude_late_links(schema: Schema, table: Table, required_tables: set[Table]) -> None:
    """A link cannot be masked by time, so one that is set later is not followed, unless the target may need it."""
    for link in schema.get_links_from(table):
        for column in link.columns:
            if column.available_at and not {table, link.parent} <= required_tables:
                _exclude_link_column(schema, column, column.available_at, "inferred")
            column.available_at = None
