"""rt_schema: the role of each column, and whether it was declared or inferred."""

from collections.abc import Iterator

from duckrt.pipeline.execution import ExecutionContext, ResultBatch
from duckrt.pipeline.schema_resolution import resolve_schema
from duckrt.schema.model import Column, Provenance, Schema, Table


def run_schema(execution: ExecutionContext) -> Iterator[ResultBatch]:
    schema = resolve_schema(execution)
    tables = [table for table in (*schema.tables, *schema.unread_tables) if not table.derived_from]
    rows = []
    for table in sorted(tables, key=lambda table: table.name.lower()):
        for column in table.columns:
            for role, link_target, provenance in _iter_roles(schema, table, column):
                source = provenance.source if provenance else "declared"
                note = provenance.note if provenance else None
                available_at = _find_available_at_name(table, column) if role != "skipped" else None
                rows.append((table.name, column.name, role, link_target, source, note or None, available_at))
    yield {column.name: [row[index] for row in rows] for index, column in enumerate(execution.plan.result_columns)}


def _find_available_at_name(table: Table, column: Column) -> str | None:
    """Return the column that gives the cell's availability time, or None where the defaults apply."""
    row_time = table.arrival_column or (table.time_column if column.is_known_at_creation else None)
    date = column.available_at or row_time
    return date.name if date else None


def _iter_roles(schema: Schema, table: Table, column: Column) -> Iterator[tuple[str, str | None, Provenance | None]]:
    """Yield (role, link target, provenance). A column can have several roles, such as key and link."""
    if table.exclusion:
        yield "skipped", None, table.exclusion
        return
    if column in table.key_columns:
        yield "key", None, table.key_provenance
    for link in schema.links:
        if link.child is table and column in link.columns and link.parent.derived_from is not table:
            parent = link.parent.derived_from or link.parent
            yield "link", parent.format_columns(link.parent_columns[link.columns.index(column)]), link.provenance
    role = schema.get_column_role(table, column)
    if role == "time":
        yield role, None, table.time_provenance
    elif role == "key" and column not in table.key_columns:
        yield role, None, next(link.provenance for link in schema.get_links_to(table) if column in link.parent_columns)
    elif role in ("skipped", "identifier"):
        yield "skipped", None, column.exclusion or Provenance("declared", f"{column.type} is not read")
    elif column in table.validity_columns and table.time_provenance:
        yield role, None, Provenance(table.time_provenance.source, column.note or "the end of a version")
    elif role not in ("key", "link") and column.availability_provenance:
        yield role, None, column.availability_provenance
    elif role not in ("key", "link") and column is table.arrival_column:
        yield role, None, table.arrival_provenance
    elif role not in ("key", "link"):
        yield role, None, Provenance("inferred", column.note) if column.note else None
