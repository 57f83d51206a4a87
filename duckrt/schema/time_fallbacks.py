"""Handles the weakest evidence of a row's time: a year alone, and the stamp of a bulk load."""

from duckrt.common.timestamps import MICROS_PER_DAY
from duckrt.schema.model import Provenance, RoleExclusions, Schema, Table
from duckrt.schema.raw_tables import RawTables, build_created_at_sql
from duckrt.schema.time_columns import is_time_inferred, set_inferred_time_column
from duckrt.schema.time_encodings import EncodingKind, TimeEncoding, TimeGrain
from duckrt.schema.time_parts import is_valid_period
from duckrt.schema.time_roles import TimeColumnRole, classify_time_column, parse_part_name
from duckrt.schema.time_selection import MIN_UPDATE_DAY_COUNT, has_many_rows_per_parent, list_parent_tables
from duckrt.schema.types import DATETIME_FAMILIES, ENCODED_TIME_FAMILIES

_YEAR_ENCODING = TimeEncoding(EncodingKind.DIGITS, TimeGrain.YEAR, ("%Y",))
_BULK_LOAD = Provenance("declared", "the stamp of a bulk load")


def select_year_column(schema: Schema, table: Table, raw_tables: RawTables, exclusions: RoleExclusions) -> None:
    """Date an untimed table of events by a plain year column. In a table that is referenced, a year is an attribute."""
    if table.time_column or table.error_message or not is_time_inferred(table) or schema.get_links_to(table):
        return
    parents = list_parent_tables(schema, table)
    is_fill_in_table = table is raw_tables.source_table and not any(parent.derived_from for parent in parents)
    if not parents or is_fill_in_table:
        return
    for column in table.columns:
        name = parse_part_name(table, column)
        is_candidate = (
            column.family in ENCODED_TIME_FAMILIES and table.has_values(column) and column not in exclusions.times
        )
        if (
            is_candidate
            and name
            and name[1] is TimeGrain.YEAR
            and classify_time_column(table, column) <= TimeColumnRole.CREATED
            and is_valid_period(table, column, _YEAR_ENCODING, raw_tables)
            and has_many_rows_per_parent(schema, table, raw_tables)
        ):
            column.set_time_encoding(_YEAR_ENCODING)
            set_inferred_time_column(table, column)
            return


def exclude_bulk_load_stamps(schema: Schema, table: Table, raw_tables: RawTables, exclusions: RoleExclusions) -> None:
    """Exclude the update stamps that have hardly any distinct days, and the creation day of a whole link table."""
    value_columns = schema.get_value_columns(table)
    is_link_table = len(set(list_parent_tables(schema, table))) > 1 and all(
        column.family in DATETIME_FAMILIES for column in value_columns
    )
    for column in table.columns:
        is_candidate = column in value_columns or (column is table.time_column and is_time_inferred(table))
        if not is_candidate or column.family not in DATETIME_FAMILIES or column.force_included:
            continue
        role = classify_time_column(table, column)
        is_creation = role is TimeColumnRole.CREATED and is_link_table and "creat" in column.name.lower()
        if column in table.validity_columns or not (is_creation or role is TimeColumnRole.UPDATED):
            continue
        # The stamps of later rows must not decide whether an update stamp is a feature.
        rows_sql = raw_tables.build_all_rows_sql(table) if is_creation else raw_tables.build_visible_rows_sql(table)
        (day_count,) = raw_tables.workspace.fetch_row(
            f"SELECT count(DISTINCT {build_created_at_sql(column, 't')} // {MICROS_PER_DAY}) FROM {rows_sql} t"
        )
        if 0 < day_count < (2 if is_creation else MIN_UPDATE_DAY_COUNT):
            column.exclusion = column.exclusion or _BULK_LOAD
            exclusions.times.add(column)
            if column is table.time_column:
                set_inferred_time_column(table, None)
