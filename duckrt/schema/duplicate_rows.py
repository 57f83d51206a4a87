"""Removes rows that were loaded more than once under one id, so that each event counts once."""

from duckrt.common.sql_text import join_with_commas, quote_identifier
from duckrt.schema.model import Column, KeyTier, MatchLevel, Schema, Table
from duckrt.schema.naming import parse_column_name
from duckrt.schema.raw_tables import RawTables, build_created_at_sql, build_not_null_sql, get_raw_table_name
from duckrt.schema.time_roles import is_load_metadata
from duckrt.schema.types import DATETIME_FAMILIES, KEY_FAMILIES

MAX_ID_CANDIDATES = 4


def remove_duplicate_rows(schema: Schema, table: Table, raw_tables: RawTables) -> None:
    """Set `row_id_columns` to an id that is unique once repeated loads are removed, and remove them."""
    if _has_result_rows(table, raw_tables) or table.validity_columns:
        return
    candidates = _list_id_candidates(schema, table)
    for columns in candidates:
        if raw_tables.is_unique(table, columns):
            if raw_tables.count_values(table, columns)[0]:
                table.row_id_columns = columns
                return
            continue
        if _may_be_reloaded(table, columns, raw_tables) and _is_unique_without_copies(table, columns, raw_tables):
            table.row_id_columns = columns
            _delete_copies(table, columns, raw_tables)
            return
    if candidates:
        _check_changed_copies(table, candidates[0], raw_tables)


def remove_stored_duplicates(table: Table, raw_tables: RawTables, is_partial: bool) -> None:
    """Remove repeated loads by the id that a stored model found unique."""
    columns = table.row_id_columns or table.key_columns
    if not columns or _has_result_rows(table, raw_tables) or table.validity_columns:
        return
    if raw_tables.is_unique(table, columns):
        return
    if is_partial:
        # The daily counts of the caller's table include the copies. After an error, the whole table is transferred.
        table.error_message = f"'{table.name}' has repeated rows, so it must be read whole."
        return
    _delete_copies(table, columns, raw_tables)
    if not raw_tables.is_unique(table, columns):
        _check_changed_copies(table, columns, raw_tables)


def _has_result_rows(table: Table, raw_tables: RawTables) -> bool:
    """A repeated key of the target table is an error, since each of its rows has a result row."""
    return table is raw_tables.source_table and bool(table.key_columns)


def _list_id_candidates(schema: Schema, table: Table) -> list[tuple[Column, ...]]:
    """Return the key, or else the ids that reference no other table: alone, then within a parent, as line numbers."""
    if table.key_columns:
        return [table.key_columns]
    link_columns = [link.columns[-1] for link in schema.get_links_from(table) if link.match_level == MatchLevel.EXACT]
    id_columns = [
        column
        for column in dict.fromkeys([*table.key_candidates, *table.columns])
        if column.family in KEY_FAMILIES
        and not column.exclusion
        and column not in link_columns
        and parse_column_name(table, column).id_marker
        and not is_load_metadata(table, column)
    ]
    candidates: list[tuple[Column, ...]] = [(column,) for column in id_columns]
    candidates += [
        (parent, column) for parent in link_columns[:1] for column in id_columns if _is_line_number(table, column)
    ]
    return candidates[:MAX_ID_CANDIDATES]


def _is_line_number(table: Table, column: Column) -> bool:
    return parse_column_name(table, column).stem[-1:] in (("line",), ("seq",), ("sequence",))


def _list_content_columns(table: Table) -> list[Column]:
    """Return the transferred columns that two loads of one row have in common."""
    return [
        column
        for column in table.columns
        if column is table.time_column or (table.has_values(column) and not is_load_metadata(table, column))
    ]


def _list_load_stamps(table: Table) -> list[Column]:
    return [
        column
        for column in table.columns
        if column.family in DATETIME_FAMILIES and table.has_values(column) and is_load_metadata(table, column)
    ]


def _build_content_sql(table: Table, raw_tables: RawTables) -> str:
    fields = [f"t.{column.field}" for column in _list_content_columns(table)]
    return join_with_commas([*fields, "t.label"] if table is raw_tables.source_table else fields)


def _is_own_id(table: Table, columns: tuple[Column, ...]) -> bool:
    return columns == table.key_columns or table.key_candidates.get(columns[-1], KeyTier.TEXT) <= KeyTier.ABBREVIATED_ID


def _may_be_reloaded(table: Table, columns: tuple[Column, ...], raw_tables: RawTables) -> bool:
    """Equal rows can share another table's id, as the tickets of one order do. So such an id needs more evidence."""
    row_count, id_count = raw_tables.count_values(table, columns)
    if _is_own_id(table, columns) or len(columns) > 1 or row_count == 2 * id_count:
        return True
    return any(raw_tables.is_unique(table, (*columns, stamp)) for stamp in _list_load_stamps(table))


def _is_unique_without_copies(table: Table, columns: tuple[Column, ...], raw_tables: RawTables) -> bool:
    (content_count,) = raw_tables.workspace.fetch_row(
        f"SELECT count(DISTINCT hash({_build_content_sql(table, raw_tables)})) "
        f"FROM {raw_tables.build_visible_rows_sql(table)} t WHERE {build_not_null_sql(columns, 't')}"
    )
    return content_count == raw_tables.count_values(table, columns)[1]


def _delete_copies(table: Table, columns: tuple[Column, ...], raw_tables: RawTables) -> None:
    """Keep the first load of each row, since the row was available from then."""
    order_sqls = [build_created_at_sql(column, "t") for column in _list_load_stamps(table)]
    order_sqls += [f"t.{column.field}" for column in table.columns if table.has_values(column)]
    raw_name = get_raw_table_name(table)
    is_stored_sql = "t.is_new = 0" if table is raw_tables.source_table else "true"
    (deleted_count,) = raw_tables.workspace.fetch_row(f"""
        DELETE FROM {raw_name} WHERE rowid IN (
            SELECT t.rowid FROM {raw_name} t WHERE {build_not_null_sql(columns, "t")} AND {is_stored_sql}
            QUALIFY row_number() OVER (
                PARTITION BY {_build_content_sql(table, raw_tables)} ORDER BY {join_with_commas(order_sqls)}, t.rowid
            ) > 1
        )""")
    raw_tables.clear_counts()
    if deleted_count:
        raw_tables.workspace.add_notice(
            f"{deleted_count:,} rows of '{table.name}' repeat another row with the same "
            f"{join_with_commas(column.name for column in columns)}, and were left out."
        )


def _check_changed_copies(table: Table, columns: tuple[Column, ...], raw_tables: RawTables) -> None:
    """Record an error if rows with one id and one time were loaded again with other values."""
    stamps = _list_load_stamps(table)
    time_column = table.time_column
    if not stamps or not time_column or time_column in stamps or not _is_own_id(table, columns):
        return
    stamp = next((stamp for stamp in stamps if raw_tables.is_unique(table, (*columns, stamp))), None)
    _, id_count = raw_tables.count_values(table, columns)
    if stamp is None or raw_tables.count_values(table, (*columns, time_column))[1] > id_count:
        return
    ids_sql = join_with_commas(quote_identifier(column.name) for column in columns)
    table.error_message = (
        f"Rows of '{table.name}' were loaded more than once under one {table.format_columns(*columns)}, "
        "with different values. Keep the last load of each in a view, with "
        f"`SELECT * FROM {quote_identifier(table.name)} QUALIFY row_number() OVER "
        f"(PARTITION BY {ids_sql} ORDER BY {quote_identifier(stamp.name)} DESC) = 1`."
    )
