"""The schema that a model was fitted on.

An estimator refers to tables, columns and links by index. So a call with `fitted` gets the stored structure and
indices, matched by name, whatever its database has gained since or inference would now conclude.
"""

from dataclasses import dataclass

from duckrt.common.errors import DuckrtError
from duckrt.common.workspace import Workspace
from duckrt.schema.availability import list_availability_dates
from duckrt.schema.date_links import is_named_like_date_dimension
from duckrt.schema.inference import restore_date_lookup
from duckrt.schema.model import Backfill, Column, Link, NestedField, Provenance, Schema, Table
from duckrt.schema.raw_tables import RawTables, get_raw_table_name
from duckrt.schema.time_encodings import TimeEncoding
from duckrt.schema.types import TypeFamily, get_type_family

STORED_PROVENANCE = Provenance("inferred", "as in the fitted model")


@dataclass
class StoredColumn:
    name: str
    type: str
    index: int
    is_read: bool
    is_skipped: bool
    reads_as: str | None = None  # the family of the times or numbers that its text holds
    decimal_mark: str = ""
    time_encoding: TimeEncoding | None = None
    real_sentinels: tuple[str, ...] = ()
    available_at: str | None = None
    availability_delay: int = 0
    is_known_at_creation: bool = False
    placeholders: tuple[float | str, ...] = ()
    nested_field: NestedField | None = None


@dataclass
class StoredTable:
    name: str
    columns: list[StoredColumn]
    key: list[str]
    time: str | None
    arrival: str | None = None
    backfill: Backfill | None = None
    row_id: tuple[str, ...] = ()


@dataclass
class StoredLink:
    child: int
    columns: list[str]
    parent: int
    parent_columns: list[str]


def _get_names(columns: tuple[Column, ...]) -> list[str]:
    return [column.name for column in columns]


def _is_read(schema: Schema, table: Table, column: Column) -> bool:
    if schema.get_column_role(table, column) != "skipped" or column in list_availability_dates(table):
        return True
    fields = [each for each in table.columns if each.nested_field and each.nested_field.column == column.name]
    return any(_is_read(schema, table, each) for each in fields)


def _store_column(schema: Schema, table: Table, column: Column) -> StoredColumn:
    return StoredColumn(
        name=column.name,
        type=column.type,
        index=column.index,
        is_read=_is_read(schema, table, column),
        is_skipped=column.exclusion is not None,
        reads_as=column.parsed_family,
        decimal_mark=column.decimal_separator,
        time_encoding=column.time_encoding,
        real_sentinels=column.real_sentinels,
        available_at=column.available_at.name if column.available_at else None,
        availability_delay=column.availability_delay,
        is_known_at_creation=column.is_known_at_creation,
        placeholders=column.placeholders,
        nested_field=column.nested_field,
    )


def _store_table(schema: Schema, table: Table) -> StoredTable:
    columns = [_store_column(schema, table, column) for column in table.columns]
    time_name = table.time_column.name if table.time_column else None
    arrival_name = table.arrival_column.name if table.arrival_column else None
    row_id = tuple(_get_names(table.row_id_columns))
    return StoredTable(
        table.name, columns, _get_names(table.key_columns), time_name, arrival_name, table.backfill, row_id
    )


def _store_link(link: Link) -> StoredLink:
    return StoredLink(link.child.index, _get_names(link.columns), link.parent.index, _get_names(link.parent_columns))


@dataclass
class StoredSchema:
    tables: list[StoredTable]
    links: list[StoredLink]

    @classmethod
    def from_schema(cls, schema: Schema) -> "StoredSchema":
        return cls([_store_table(schema, table) for table in schema.tables], list(map(_store_link, schema.links)))

    def apply_to(
        self, schema: Schema, transferred: dict[Table, list[Column]], workspace: Workspace, model_name: str
    ) -> None:
        """Changes `schema` in place, and renames the `transferred` tables and columns in `workspace` to match."""
        for stored in self.tables:
            if mismatch := _find_mismatch(stored, schema, transferred):
                raise DuckrtError(
                    f"The schema has changed since '{model_name}' was fitted: {mismatch}. "
                    "Give the same tables and schema arguments as to rt_fit, or fit again."
                )
        dimensions = self._restore_date_lookups(schema, RawTables(workspace), model_name)
        tables = [schema.get_table(stored.name) for stored in self.tables]
        links = [_resolve_link(stored, tables, schema) for stored in self.links]
        self._check_given_links(schema, tables, links, workspace, model_name)

        new_names = [
            table.name
            for table in schema.tables
            if table not in tables and table not in dimensions and not is_named_like_date_dimension(table)
        ]
        # Renamed in two passes, since one table's new name may be another's old one.
        for table in filter(transferred.__contains__, schema.tables):
            raw_name = get_raw_table_name(table)
            is_read = table in tables
            workspace.fetch_arrow(
                f"ALTER TABLE {raw_name} RENAME TO old_{raw_name}" if is_read else f"DROP TABLE {raw_name}"
            )
        for index, (table, stored) in enumerate(zip(tables, self.tables, strict=True)):
            old_name = f"old_{get_raw_table_name(table)}"
            old_fields = {column: column.field for column in transferred.get(table, ())}
            table.index = index
            new_names += _apply_stored_table(table, stored)
            if table in transferred:
                _rename_raw_table(workspace, old_name, table, old_fields)
        for index, link in enumerate(links):
            link.index = index
        schema.tables = tables
        schema.links = links
        if new_names:
            workspace.add_notice(f"'{model_name}' was fitted without {', '.join(new_names)}, and does not read them.")

    def _check_given_links(
        self, schema: Schema, tables: list[Table], links: list[Link], workspace: Workspace, model_name: str
    ) -> None:
        """Raises an error for a given link that is not in the stored `links`, unless the fit excluded its column."""
        for link in schema.links:
            if is_named_like_date_dimension(link.parent):  # a fit keeps only some links to it
                continue
            if _is_given(link.provenance) and link.child in tables and link.parent in tables and link not in links:
                stored_columns = self.tables[tables.index(link.child)].columns
                excluded_columns = [link.child.find_column(each.name) for each in stored_columns if each.is_skipped]
                # The leakage and availability checks also exclude links that rt_fit was given.
                if not any(column in excluded_columns for column in link.columns):
                    raise DuckrtError(f"'{model_name}' was fitted without the link {link}. Remove it, or fit again.")
                workspace.add_notice(f"The link {link} is not used: its column was left out of '{model_name}'.")

    def _restore_date_lookups(self, schema: Schema, raw_tables: RawTables, model_name: str) -> list[Table]:
        """Returns the date dimensions that the stored date keys are decoded through."""
        encodings = [column.time_encoding for table in self.tables for column in table.columns if column.time_encoding]
        dimensions = []
        for table_name, key_name in {encoding.dimension for encoding in encodings if encoding.dimension}:
            table = schema.find_table(table_name)
            key_column = table.find_column(key_name) if table else None
            if not (table and key_column and restore_date_lookup(table, key_column, raw_tables)):
                raise DuckrtError(
                    f"The schema has changed since '{model_name}' was fitted: the date dimension '{table_name}' is "
                    f"missing, left out, or no longer has one date for each {key_name}. Restore it, or fit again."
                )
            dimensions.append(table)
        return dimensions


def _is_given(provenance: Provenance | None) -> bool:
    return provenance is not None and provenance.source == "given"


def _find_mismatch(stored: StoredTable, schema: Schema, transferred: dict[Table, list[Column]]) -> str | None:
    """Describes the first difference that would keep the stored estimators from reading this table."""
    table = schema.find_table(stored.name)
    if table is None:
        return f"table '{stored.name}' is missing, left out or no longer linked"
    read_names = [column.name for column in stored.columns if column.is_read]
    for expected in (column for column in stored.columns if column.is_read and not column.nested_field):
        column = table.find_column(expected.name)
        qualified_name = f"{stored.name}.{expected.name}"
        if column is None:
            return f"{qualified_name} is missing"
        if get_type_family(column.type) is not get_type_family(expected.type):
            return f"{qualified_name} was {expected.type}, and is now {column.type}"
        if column not in transferred.get(table, table.columns):
            return f"{qualified_name} is left out"
        for given in column.named_fields.values():
            if given.exclusion and any(map(given.contains_field, read_names)):
                return f"{table.format_columns(given)} is left out"
    time_column = table.time_column
    if (
        time_column
        and _is_given(table.time_provenance)
        and table.find_column(stored.time or "") not in (time_column, *table.time_parts)
    ):
        return f"the time of '{table.name}' was not {time_column.name}"
    key_columns = table.key_columns
    if key_columns and _is_given(table.key_provenance) and key_columns != tuple(map(table.find_column, stored.key)):
        return f"the key of '{table.name}' was not {table.format_columns(*key_columns)}"
    return _find_availability_mismatch(stored, table)


def _find_availability_mismatch(stored: StoredTable, table: Table) -> str | None:
    """Describes the first declaration of `available_at` that the model was not fitted with."""
    row_times = [table.find_column(name) for name in (stored.arrival, stored.time) if name]
    if table.arrival_column and table.arrival_column not in row_times:
        return f"the rows of '{table.name}' did not arrive at {table.arrival_column.name}"
    for expected in (column for column in stored.columns if column.is_read and not column.nested_field):
        date = table.get_column(expected.name).available_at
        dates = [table.find_column(expected.available_at)] if expected.available_at else row_times
        if date and date not in dates:
            return f"{stored.name}.{expected.name} was not available at {date.name}"
    return None


def _resolve_link(stored: StoredLink, tables: list[Table], schema: Schema) -> Link:
    """Prefers the call's own Link object, since the query may refer to it."""
    child = tables[stored.child]
    parent = tables[stored.parent]
    columns = tuple(map(child.get_column, stored.columns))
    parent_columns = tuple(map(parent.get_column, stored.parent_columns))
    for link in schema.links:
        if link.columns == columns and link.parent_columns == parent_columns:
            return link
    return Link(child, columns, parent, parent_columns, STORED_PROVENANCE)


def _apply_stored_table(table: Table, stored: StoredTable) -> list[str]:
    """Returns the qualified names of the columns that `stored` lacks, which are excluded."""
    table.columns += [
        Column(column.name, column.type, column.index, nested_field=column.nested_field)
        for column in stored.columns
        if column.nested_field and column.is_read
    ]
    stored_columns = {column.name.lower(): column for column in stored.columns}
    new_columns = [column for column in table.columns if column.name.lower() not in stored_columns]
    for index, column in enumerate(new_columns, max(column.index for column in stored.columns) + 1):
        column.index = index
        column.exclusion = STORED_PROVENANCE
    for column in table.columns:
        if stored_column := stored_columns.get(column.name.lower()):
            column.index = stored_column.index
            column.exclusion = (column.exclusion or STORED_PROVENANCE) if stored_column.is_skipped else None
            column.set_time_encoding(stored_column.time_encoding)
            column.real_sentinels = stored_column.real_sentinels
            if stored_column.reads_as:
                column.parsed_family = TypeFamily(stored_column.reads_as)
                column.decimal_separator = stored_column.decimal_mark
    for column in table.columns:
        stored_column = stored_columns.get(column.name.lower())
        date_name = stored_column.available_at if stored_column else None
        column.available_at = table.get_column(date_name) if date_name else None
        if stored_column:
            column.availability_delay = stored_column.availability_delay
            column.is_known_at_creation = stored_column.is_known_at_creation
            column.placeholders = stored_column.placeholders
    table.arrival_column = table.get_column(stored.arrival) if stored.arrival else None
    table.backfill = stored.backfill
    table.columns.sort(key=lambda column: column.index)
    table.key_columns = tuple(map(table.get_column, stored.key))
    table.key_provenance = table.key_provenance or STORED_PROVENANCE
    table.time_column = table.get_column(stored.time) if stored.time else None
    table.time_provenance = table.time_provenance or STORED_PROVENANCE
    table.time_parts = table.list_time_parts()
    table.row_id_columns = tuple(filter(None, map(table.find_column, stored.row_id)))
    return [table.format_columns(column) for column in new_columns]


def _rename_raw_table(workspace: Workspace, old_name: str, table: Table, old_fields: dict[Column, str]) -> None:
    new_fields = {old_field: column.field for column, old_field in old_fields.items() if old_field != column.field}
    # In two passes, since one column's new name may be another's old one.
    for old_field in new_fields:
        workspace.fetch_arrow(f"ALTER TABLE {old_name} RENAME {old_field} TO old_{old_field}")
    for old_field, new_field in new_fields.items():
        workspace.fetch_arrow(f"ALTER TABLE {old_name} RENAME old_{old_field} TO {new_field}")
    workspace.fetch_arrow(f"ALTER TABLE {old_name} RENAME TO {get_raw_table_name(table)}")
