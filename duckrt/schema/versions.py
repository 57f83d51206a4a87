"""Slowly changing dimensions (type 2): tables whose rows are versions of an entity, each with a validity interval.

A version is treated as an event at the start of its interval. Its end is masked until it has passed, like any other
date. The versioned entity becomes a derived table, so that a link never references an individual version.
"""

from duckrt.common.sql_text import join_with_commas
from duckrt.common.timestamps import MAX_TIMESTAMP, format_timestamp
from duckrt.schema.model import Column, KeyTier, Link, Provenance, RoleExclusions, Schema, Table
from duckrt.schema.naming import ID_MARKERS, get_table_stem, parse_column_name
from duckrt.schema.raw_tables import RawTables, build_created_at_sql, build_not_null_sql
from duckrt.schema.types import DATETIME_FAMILIES, TypeFamily, build_from_wire_sql

_SNAPSHOT_METADATA_COLUMNS = ("dbt_scd_id", "dbt_updated_at", "is_current", "current_flag", "is_latest")


def mark_versioned(table: Table, validity_columns: tuple[Column, ...], provenance: Provenance) -> None:
    """Set the (valid from, valid to) columns of `table`, and exclude its snapshot metadata columns."""
    table.validity_columns = validity_columns
    table.time_column = validity_columns[0]
    table.time_provenance = provenance
    for name in _SNAPSHOT_METADATA_COLUMNS:
        column = table.find_column(name)
        if column and not column.exclusion and not column.force_included:
            column.exclusion = Provenance("declared", "a snapshot's bookkeeping")


def propose_validity_columns(table: Table, exclusions: RoleExclusions) -> None:
    """Mark `table` as versioned if it has the columns of a dbt snapshot and no argument conflicts with that."""
    valid_from = table.find_column("dbt_valid_from")
    valid_to = table.find_column("dbt_valid_to")
    if not valid_from or not valid_to or valid_from.family not in DATETIME_FAMILIES:
        return
    if not table.validity_columns and table.time_column in (None, valid_from) and valid_from not in exclusions.times:
        provenance = Provenance("inferred", "the start of a version in a dbt snapshot")
        mark_versioned(table, (valid_from, valid_to), provenance)


def infer_entity_key(schema: Schema, table: Table) -> None:
    """Set `entity_key_columns` of a versioned table. The table's own key is those columns plus the valid-from time."""
    candidate_keys = [
        table.key_columns,
        *(link.parent_columns for link in schema.links if link.parent is table),
        *((column,) for column, tier in table.key_candidates.items() if tier < KeyTier.TEXT),
        *(link.columns for link in schema.get_links_from(table)),
        *((column,) for column in table.columns if parse_column_name(table, column).id_marker in ID_MARKERS),
    ]
    entity_key: tuple[Column, ...] = ()
    for key in candidate_keys:
        entity_key = tuple(column for column in key if column not in table.validity_columns and not column.exclusion)
        if entity_key:
            break
    table.entity_key_columns = entity_key
    table.key_columns = (*entity_key, table.validity_columns[0]) if entity_key else ()
    table.key_provenance = table.key_provenance or Provenance("inferred", "one version of one thing")


def link_snapshot_to_source(schema: Schema, snapshot: Table) -> None:
    """Link `snapshot` to the unversioned table that it was taken from, if `schema` contains that table."""
    entity_key = snapshot.entity_key_columns
    if not entity_key or schema.find_link(snapshot, entity_key[0]):
        return
    for table in schema.tables:
        if table.validity_columns or get_table_stem(table) != get_table_stem(snapshot):
            continue
        if all(table.find_column(column.name) for column in entity_key):
            parent_columns = tuple(table.get_column(column.name) for column in entity_key)
            provenance = Provenance("inferred", "a snapshot of that table")
            schema.links.append(Link(snapshot, entity_key, table, parent_columns, provenance))
            return


def add_derived_entity(
    schema: Schema, source_table: Table, columns: tuple[Column, ...], provenance: Provenance
) -> Table:
    """Return a table of the distinct values of `columns`, as a parent of `source_table`. It is added if it is new."""
    for link in schema.get_links_from(source_table):
        if link.parent.derived_from is source_table and link.columns == columns:
            return link.parent
    key_columns = tuple(Column(column.name, column.type, column.index) for column in columns)
    entity_table = Table(
        name=f"{source_table.format_columns(*columns)} values",
        sql_name=source_table.sql_name,
        columns=list(key_columns),
        key_columns=key_columns,
        key_provenance=provenance,
        derived_from=source_table,
    )
    schema.tables.append(entity_table)
    schema.links.append(Link(source_table, columns, entity_table, key_columns, provenance))
    return entity_table


def redirect_links_to_entity(schema: Schema, table: Table) -> None:
    """Make the links to the versioned `table` reference its derived entity table."""
    for link in list(schema.links):
        if link.parent is table and link.parent_columns == table.entity_key_columns:
            link.parent = add_derived_entity(schema, table, table.entity_key_columns, link.provenance)
            link.parent_columns = link.parent.key_columns


def check_validity_intervals(table: Table, raw_tables: RawTables) -> None:
    """Record an error if the valid-to column of a versioned table is not a time, or if its intervals overlap."""
    if not table.entity_key_columns or not table.time_column:
        return
    valid_to = table.validity_columns[1]
    if valid_to.exclusion and valid_to.exclusion.source == "given":  # its values are not in the workspace
        return
    if valid_to.family in (*DATETIME_FAMILIES, TypeFamily.TEXT):
        _check_overlap(table, raw_tables)
        return
    name = table.format_columns(valid_to)
    valid_to.note = (
        f"'{name}' is {valid_to.type}, so it cannot be the end of a validity interval. "
        f"Convert it to a TIMESTAMP in a view, or leave it out with exclude := ['{name}']."
    )
    table.error_message = valid_to.note


def _check_overlap(table: Table, raw_tables: RawTables) -> None:
    entity_key = table.entity_key_columns
    valid_from, valid_to = table.validity_columns
    start_sql = build_created_at_sql(valid_from, "t")
    end_sql = build_created_at_sql(valid_to, "t")
    key_fields = join_with_commas(column.field for column in entity_key)
    key_text_sql = join_with_commas(
        f"{build_from_wire_sql(column.field, column.type)}::VARCHAR" for column in entity_key
    )
    overlaps = raw_tables.workspace.fetch_rows(f"""
        SELECT {key_text_sql}, lead({start_sql}) OVER entity_versions AS next_start
        FROM {raw_tables.build_visible_rows_sql(table)} t
        WHERE {build_not_null_sql(entity_key, "t")} AND {start_sql} IS NOT NULL
        WINDOW entity_versions AS (PARTITION BY {key_fields} ORDER BY {start_sql}, {end_sql})
        QUALIFY next_start < coalesce({end_sql}, {MAX_TIMESTAMP})
        ORDER BY ALL LIMIT 1""")
    if not overlaps:
        return
    *key_values, overlap_time = overlaps[0]
    key_names = join_with_commas(column.name for column in entity_key)
    valid_to.note = (
        f"Versions in '{table.name}' overlap: {key_names} {join_with_commas(key_values)} has two that are valid at "
        f"{format_timestamp(overlap_time)}. End each at the next in a view, with lead({valid_from.name}) OVER "
        f"(PARTITION BY {key_names} ORDER BY {valid_from.name}) AS {valid_to.name}, "
        "or specify the entity's key with keys := [...]."
    )
    table.error_message = valid_to.note
