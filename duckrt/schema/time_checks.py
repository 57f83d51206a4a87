"""Records an error where a table's time cannot be settled, so that a table of events is never read as timeless.

No message suggests a fix that would leave such a table without a time.
"""

from collections.abc import Iterator
from dataclasses import replace

from duckrt.common.sql_text import quote_identifier
from duckrt.schema.model import Column, RoleExclusions, Schema, Table
from duckrt.schema.raw_tables import (
    RawTables,
    build_created_at_sql,
    build_decoded_sql,
    build_join_condition_sql,
    get_raw_table_name,
)
from duckrt.schema.text_columns import MAX_EXAMPLE_LENGTH, NULL_TOKENS_SQL
from duckrt.schema.time_columns import is_time_inferred
from duckrt.schema.time_detection import UndecodedColumns
from duckrt.schema.time_encodings import EncodingKind, TimeEncoding, TimeGrain, build_period_start_sql
from duckrt.schema.time_numbers import build_is_placeholder_sql
from duckrt.schema.time_parts import find_unnamed_parts
from duckrt.schema.time_roles import (
    TimeColumnRole,
    classify_time_column,
    is_fiscal_period,
    is_named_as_latest,
    is_named_as_planned,
    is_named_as_time_unit,
    parse_part_name,
)
from duckrt.schema.time_selection import has_many_rows_per_parent, is_entity_table, list_parent_tables
from duckrt.schema.types import DATETIME_FAMILIES, ENCODED_TIME_FAMILIES, TypeFamily, get_type_family
from duckrt.schema.view_hints import format_replacement

MIN_NON_NULL_FRACTION = 0.8
# Below this ratio of a date's distance from its parent's time to its own range, the row belongs to the parent's event.
MAX_PARENT_DISTANCE_RATIO = 0.25
DAYS_PER_WEEK = 7

_ISO_ENCODING = TimeEncoding(EncodingKind.ISO_TEXT, TimeGrain.INSTANT)
_STATIC_TABLE_HINT = "If its rows have always existed, prefix the column with not in the times argument."


def check_given_time(table: Table, raw_tables: RawTables, undecoded: UndecodedColumns) -> None:
    """Record an error, and clear the time column, if it was given and could not be decoded."""
    column = table.time_column
    if column is None or column.family in DATETIME_FAMILIES:
        return
    if not raw_tables.without_cutoff().count_values(table, (column,))[0]:
        is_text = column.family is TypeFamily.TEXT
        column.set_time_encoding(
            _ISO_ENCODING if is_text else TimeEncoding(EncodingKind.DIGITS, TimeGrain.DAY, ("%Y%m%d",))
        )
        return  # no value shows the encoding
    name = table.format_columns(*(table.time_parts or (column,)))
    if table.time_parts:
        message = f"'{name}' is not a period. List a year with a month, quarter or week, or with a month and a day"
    else:
        message = undecoded.unreadable.pop(column, "") or (
            f"'{name}' is {column.type}, and its values are not times in one known form, so it cannot be a time "
            "column. Convert it to a DATE or TIMESTAMP in a view"
        )
    _record_error(table, column, f"{message}.")
    table.time_column = None
    table.time_parts = ()


def check_encoded_values(schema: Schema, table: Table, raw_tables: RawTables) -> None:
    """Record an error if a column of encoded times has a value that is neither a time nor a placeholder for NULL."""
    for column in table.columns:
        is_time = column is table.time_column
        encoding = _get_encoding(column, is_time)
        if encoding is None or encoding.kind in (EncodingKind.DIMENSION_KEY, EncodingKind.SWAPPED):
            continue
        if not is_time and schema.get_column_role(table, column) != "datetime":
            continue
        rows_sql = get_raw_table_name(table) if is_time else raw_tables.build_visible_rows_sql(table)
        text_sqls = [f"trim(t.{part.field}::VARCHAR)" for part in (table.time_parts if is_time else ()) or (column,)]
        is_value_sql = " AND ".join(
            f"lower({sql}) NOT IN {NULL_TOKENS_SQL} AND NOT {build_is_placeholder_sql(sql)}" for sql in text_sqls
        )
        (invalid_value,) = raw_tables.workspace.fetch_row(
            f"SELECT min(concat_ws('-', {', '.join(text_sqls)})) "
            f"FROM (FROM {rows_sql} t WHERE {build_decoded_sql(column, 't')} IS NULL) t WHERE {is_value_sql}"
        )
        if invalid_value is not None:
            _record_invalid_value(table, column, encoding, invalid_value)


def _get_encoding(column: Column, is_time: bool) -> TimeEncoding | None:
    """Models of format 1 store no encoding for times in text."""
    is_text_time = get_type_family(column.type) is TypeFamily.TEXT and (is_time or column.family in DATETIME_FAMILIES)
    return column.time_encoding or (_ISO_ENCODING if is_text_time else None)


def _record_invalid_value(table: Table, column: Column, encoding: TimeEncoding, value: str) -> None:
    is_time = column is table.time_column
    name = table.format_columns(*((table.time_parts if is_time else ()) or (column,)))
    message = f"'{name}' holds times, and '{value[:MAX_EXAMPLE_LENGTH]}' cannot be read like the rest. "
    if encoding.kind is EncodingKind.PARTS:
        _record_error(table, column, f"{message}Correct that row, or filter it out in a view.")
        return
    column_sql = quote_identifier(column.name)
    time_sql = build_period_start_sql(encoding, column_sql, "")
    fix = format_replacement(table, column, f"CASE WHEN {time_sql} IS NOT NULL THEN {column_sql} END")
    alternative = "" if is_time else f", or leave it out with exclude := ['{name}']"
    _record_error(table, column, f"{message}Correct it, or make such values NULL in a view, with {fix}{alternative}.")


def check_unreadable_columns(
    schema: Schema, table: Table, undecoded: UndecodedColumns, exclusions: RoleExclusions
) -> None:
    """Record an error for each unreadable time that is read, or that could date the rows even if it is excluded."""
    for column in filter(undecoded.unreadable.__contains__, table.columns):
        message = undecoded.unreadable[column]
        if column not in exclusions.times and _outranks_time_column(schema, table, column):
            _record_error(table, column, f"{message}.")
        elif schema.get_column_role(table, column) == "text":
            name = table.format_columns(column)
            _record_error(table, column, f"{message}, or leave it out with exclude := ['{name}'].")


def _outranks_time_column(schema: Schema, table: Table, column: Column) -> bool:
    if not is_time_inferred(table):
        return False
    role = classify_time_column(table, column)
    if table.time_column:
        return role < classify_time_column(table, table.time_column)
    if list_parent_tables(schema, table):
        return role < TimeColumnRole.INELIGIBLE or is_named_as_planned(table, column)
    return role < TimeColumnRole.END


def check_untimed_table(
    schema: Schema, table: Table, raw_tables: RawTables, undecoded: UndecodedColumns, exclusions: RoleExclusions
) -> None:
    """Record an error if `table` has the shape of a table of events, and a column that may be its time."""
    if table.time_column or table.error_message or not is_time_inferred(table):
        return
    # The rows of a table that timed events reference exist before those events.
    is_dimension = any(link.child.time_column for link in schema.get_links_to(table) if link.child is not table)
    if is_dimension or not list_parent_tables(schema, table) or not has_many_rows_per_parent(schema, table, raw_tables):
        return
    columns = [column for column in table.columns if column not in exclusions.times and table.has_values(column)]
    for suspects, fix in _iter_suspects(schema, table, columns, raw_tables, undecoded):
        message = (
            f"'{table.name}' has no certain time column, so its future rows could leak. Its time may be "
            f"{' and '.join(column.name for column in suspects)}. {fix} {_STATIC_TABLE_HINT}"
        )
        _record_error(table, suspects[0], message)
        return


def _iter_suspects(
    schema: Schema, table: Table, columns: list[Column], raw_tables: RawTables, undecoded: UndecodedColumns
) -> Iterator[tuple[tuple[Column, ...], str]]:
    """Yield those of `columns` that may be the time of `table`, with the fix. Those with an exact fix come first."""
    for column in columns:
        argument = f"times := ['{table.format_columns(column)}']"
        if column.family in DATETIME_FAMILIES:
            if _may_date_rows(schema, table, column, raw_tables):
                yield (column,), f"If it says when its rows were created, add {argument}."
        elif column in undecoded.uncertain:
            yield (column,), f"If it is YYYYMM, a count since 1970 or a key of the date dimension, add {argument}."
    if table is raw_tables.source_table or not _needs_own_time(schema, table, raw_tables):
        return
    if (parts := find_unnamed_parts(table, columns, raw_tables)) and not any(map(is_fiscal_period, parts)):
        yield parts, f"If they are a year and a month, add times := ['{table.format_columns(*parts)}']."
    for column in columns:
        if _is_undecoded_time(table, column, raw_tables):
            yield (column,), "Its values are not dates, so add a DATE in a view, or give its date dimension in links."


def _may_date_rows(schema: Schema, table: Table, column: Column, raw_tables: RawTables) -> bool:
    """Return whether the date `column`, which was not selected, places rows in time that no parent's time places."""
    is_near_creation = is_named_as_planned(table, column) or is_named_as_latest(table, column)
    if classify_time_column(table, column) > TimeColumnRole.END and not is_near_creation:
        return False
    time_sql = build_created_at_sql(column, "t")
    rows_sql = raw_tables.build_all_rows_sql(table)
    non_null_fraction, quantiles = raw_tables.workspace.fetch_row(
        f"SELECT count(micros) / count(*), quantile_disc(micros, [0.05, 0.95]) "
        f"FROM (SELECT {time_sql} AS micros FROM {rows_sql} t)"
    )
    if not quantiles or non_null_fraction < MIN_NON_NULL_FRACTION:
        return False
    for link in schema.get_links_from(table):
        if link.parent.time_column and link.parent is not table and not link.parent.derived_from:
            (distance,) = raw_tables.workspace.fetch_row(f"""
                SELECT quantile_disc(abs({time_sql} - {build_created_at_sql(link.parent.time_column, "parent")}), 0.9)
                FROM {rows_sql} t JOIN {raw_tables.build_all_rows_sql(link.parent)} parent
                    ON {build_join_condition_sql(link, "t", "parent")}""")
            if distance is not None and distance <= MAX_PARENT_DISTANCE_RATIO * (quantiles[1] - quantiles[0]):
                return False
    return True


def _needs_own_time(schema: Schema, table: Table, raw_tables: RawTables) -> bool:
    """Return whether there is a cutoff time, and the rows of `table` inherit no event's time."""
    has_event_parent = any(
        parent.time_column and list_parent_tables(schema, parent) and not is_entity_table(schema, parent)
        for parent in list_parent_tables(schema, table)
    )
    has_cutoff = raw_tables.cutoff_time is not None or any(other.time_column for other in schema.tables)
    return has_cutoff and not has_event_parent


def _is_undecoded_time(table: Table, column: Column, raw_tables: RawTables) -> bool:
    """Return whether `column` is named as the row's day or period."""
    if column.family not in ENCODED_TIME_FAMILIES or not is_named_as_time_unit(table, column):
        return False
    if classify_time_column(table, column) > TimeColumnRole.START and not is_fiscal_period(column):
        return False
    part_name = parse_part_name(table, column)
    _, distinct_count = raw_tables.count_values(table, (column,))
    return distinct_count > (DAYS_PER_WEEK if part_name and part_name[1] is TimeGrain.DAY else 1)


def _record_error(table: Table, column: Column, message: str) -> None:
    if column is table.time_column and table.time_provenance:
        table.time_provenance = replace(table.time_provenance, note=message)
    column.note = message
    table.error_message = message
