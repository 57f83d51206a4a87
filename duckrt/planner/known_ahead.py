"""Parses `known_ahead`: the tables and columns that may be read for the forecast window."""

from duckrt.common.errors import DuckrtError
from duckrt.planner.arguments import Arguments
from duckrt.schema.catalog import Catalog
from duckrt.schema.model import Column, Schema, Table
from duckrt.schema.references import ColumnReference, QualifiedName, parse_entity
from duckrt.schema.types import DATETIME_FAMILIES
from duckrt.tasks.query import KnownAhead, PredictionQuery


def parse_known_ahead(arguments: Arguments, catalog: Catalog, target_name: QualifiedName) -> list[ColumnReference]:
    """Resolve each entry to a table and its columns. A whole table has no columns."""
    home = catalog.locate_table(target_name)
    references = []
    for text in arguments.get_text_list("known_ahead") or ():
        reference = parse_entity(text)
        name = reference.table
        if not reference.columns and len(name) > 1 and not catalog.locate_table(name, home):
            reference = ColumnReference(name[:-1], name[-1:])
        references.append(reference)
    return references


def list_declared_known_ahead(schema: Schema, target_table: Table) -> list[ColumnReference]:
    """Return the declarations of dbt meta that apply to `target_table`: on the tables it reaches, and on calendars."""
    reachable_tables = schema.find_reachable_tables(target_table, [])
    return [
        ColumnReference((table.name,), tuple(column.name for column in table.known_ahead_columns))
        for table in schema.tables
        if table.known_ahead_columns is not None
        and (table in reachable_tables or not (schema.get_links_from(table) or schema.get_links_to(table)))
    ]


def apply_known_ahead(
    arguments: Arguments, references: list[ColumnReference], schema: Schema, query: PredictionQuery
) -> None:
    """Set `query.known_ahead`. Entries for one table are merged, and a default that does not apply is ignored."""
    if not query.has_series:
        arguments.reject(("known_ahead",), "outside a binary or numeric forecast at a shared anchor")
        return
    columns_by_table: dict[Table, list[Column]] = {}
    whole_tables = set()
    for reference in references:
        table = schema.get_table(reference.table[-1])
        columns_by_table.setdefault(table, []).extend(map(table.get_column, reference.columns))
        if not reference.columns:
            whole_tables.add(table)
    for table, columns in sorted(columns_by_table.items(), key=lambda entry: entry[0].name.lower()):
        known_columns = () if table in whole_tables else tuple(column for column in table.columns if column in columns)
        known = KnownAhead(table, known_columns)
        if not (error_message := _find_error(known, schema, query)):
            query.known_ahead.append(known)
        elif arguments.is_explicit("known_ahead"):
            raise DuckrtError(error_message)


def _find_error(known: KnownAhead, schema: Schema, query: PredictionQuery) -> str | None:
    table = known.table
    if table is query.target_table:
        return (
            f"known_ahead has '{table.name}', whose rows are the entities and are already read. "
            "List a table with a row for each planned date, or remove it."
        )
    event_tables = query.aggregated_tables
    outcomes = {column for column in query.list_aggregated_columns(table) if column.family not in DATETIME_FAMILIES}
    covers_outcomes = not known.columns or (outcomes and outcomes <= set(known.columns))
    # An aggregate may filter on a parent, such as a date dimension, whose values are not the outcome.
    is_parent = any(link.child in event_tables for link in schema.get_links_to(table))
    if table in event_tables and covers_outcomes and not is_parent:
        return (
            f"known_ahead covers the target '{query.target_text}' itself. List only the planned columns of "
            f"'{table.name}', like known_ahead := ['{table.name}.<column>']."
        )
    for column in known.columns:
        if schema.get_column_role(table, column) in ("skipped", "identifier"):
            return (
                f"known_ahead has '{table.format_columns(column)}', which this call does not read. "
                "See rt_schema() for the reason, or remove it."
            )
    return None
