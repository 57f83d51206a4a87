"""Finds dates that do not mean what they say: sentinels, and dates whose day and year were swapped by a loader."""

from duckrt.common.sql_text import join_with_commas, quote_identifier
from duckrt.common.timestamps import MICROS_PER_DAY
from duckrt.schema.model import Column, Table
from duckrt.schema.raw_tables import RawTables, build_decoded_sql, get_raw_table_name
from duckrt.schema.sentinels import SENTINEL_RANGES, build_is_isolated_sql, build_is_sentinel_sql
from duckrt.schema.time_encodings import EncodingKind, TimeEncoding, TimeGrain
from duckrt.schema.time_roles import is_validity_start
from duckrt.schema.types import DATETIME_FAMILIES, TypeFamily, get_type_family
from duckrt.schema.view_hints import format_replacement

# After a swap, the days of the month become the years 2001 to 2031 (or 1 to 31), and a few years become the days.
_SWAPPED_CENTURIES = (0, 2000)
_SWAPPED_MIN_YEARS = (1, 2)
_SWAPPED_MAX_YEARS = (30, 31)
_SWAPPED_MIN_DAYS = range(10, 29)
_MAX_SWAPPED_DAY_SPAN = 11
_MICROS_PER_YEAR = 365.2425 * MICROS_PER_DAY

_TimeRanges = dict[Column, tuple[int, int]]


def repair_dates(table: Table, raw_tables: RawTables, is_stored: bool = False) -> None:
    """Set the sentinels of the date columns of `table`, and the encoding of those that are swapped.

    A stored model may see only some rows, so it keeps the `real_sentinels` that the fit found.
    """
    columns = [column for column in raw_tables.list_transferred_columns(table) if column.family in DATETIME_FAMILIES]
    if not columns:
        return
    stored_swaps = [
        column for column in columns if column.time_encoding and column.time_encoding.kind is EncodingKind.SWAPPED
    ]
    for column in stored_swaps:  # the file may have been loaded correctly since
        column.set_time_encoding(None)
    ranges = _fetch_ranges(table, columns, raw_tables)
    for column in _find_swapped_columns(table, ranges, raw_tables):
        if is_stored and not stored_swaps:
            _record_new_swap(table, column)
            continue
        grain = TimeGrain.DAY if column.family is TypeFamily.DATE else TimeGrain.INSTANT
        column.set_time_encoding(TimeEncoding(EncodingKind.SWAPPED, grain))
        del ranges[column]
        name = table.format_columns(column)
        raw_tables.workspace.add_notice(
            f"The days and years of '{name}' were swapped when it was loaded, so 2031-05-24 is read as 2024-05-31. "
            f"To read it as stored, add include := ['{name}']."
        )
    for column, (min_time, max_time) in ranges.items():
        names = [name for name, (start, end) in SENTINEL_RANGES.items() if start <= max_time and min_time <= end]
        column.sentinels = ()
        # An interval that starts at a sentinel has always been valid.
        if names and not is_validity_start(table, column):
            _detect_sentinels(table, column, names, raw_tables)


def assume_sentinels(table: Table, column: Column) -> None:
    """Set every sentinel that a stored model did not find to be a real date, before any row is available to check."""
    if not is_validity_start(table, column):
        column.sentinels = tuple(name for name in SENTINEL_RANGES if name not in column.real_sentinels)


def _fetch_ranges(table: Table, columns: list[Column], raw_tables: RawTables) -> _TimeRanges:
    """Return the minimum and maximum of each of `columns` that has a value."""
    time_sqls = [build_decoded_sql(column, "t") for column in columns]
    bounds = raw_tables.workspace.fetch_row(
        f"SELECT {join_with_commas(f'min({sql}), max({sql})' for sql in time_sqls)} FROM {get_raw_table_name(table)} t"
    )
    return {
        column: (min_time, max_time)
        for column, min_time, max_time in zip(columns, bounds[::2], bounds[1::2], strict=True)
        if min_time is not None
    }


def _detect_sentinels(table: Table, column: Column, names: list[str], raw_tables: RawTables) -> None:
    statistics_sql = join_with_commas(
        f"bool_or({build_is_sentinel_sql('micros', [name])}), {build_is_isolated_sql('micros', name)}" for name in names
    )
    statistics = raw_tables.workspace.fetch_row(
        f"SELECT {statistics_sql} "
        f"FROM (SELECT {build_decoded_sql(column, 't')} AS micros FROM {get_raw_table_name(table)} t)"
    )
    real_names = {name for name, is_isolated in zip(names, statistics[1::2], strict=True) if not is_isolated}
    column.real_sentinels = tuple(sorted(real_names.union(column.real_sentinels)))
    column.sentinels = tuple(
        name
        for name, is_present in zip(names, statistics[::2], strict=True)
        if is_present and name not in column.real_sentinels
    )


def _find_swapped_columns(table: Table, ranges: _TimeRanges, raw_tables: RawTables) -> list[Column]:
    """Return the columns that were parsed as yy/mm/dd: DuckDB's CSV reader reads 31/05/24 as 2031-05-24.

    One column must cover the years that the days of a month become. The others then only have to fit in them.
    """
    years = {}
    for column, bounds in ranges.items():
        min_year, max_year = (1970 + int(micros // _MICROS_PER_YEAR) for micros in bounds)
        is_native = get_type_family(column.type) in DATETIME_FAMILIES
        # The years are approximate at their boundaries.
        if (
            is_native
            and not column.force_included
            and any(0 <= min_year - c <= max_year - c <= 32 for c in _SWAPPED_CENTURIES)
        ):
            years[column] = max_year - min_year
    if max(years.values(), default=0) < _SWAPPED_MAX_YEARS[0] - _SWAPPED_MIN_YEARS[-1] - 1:
        return []
    swapped_columns = []
    has_evidence = False
    for column in years:
        min_year, max_year, min_day, max_day = raw_tables.workspace.fetch_row(
            "SELECT min(year(time)) % 100, max(year(time)) % 100, min(day(time)), max(day(time)) "
            f"FROM (SELECT make_timestamp({column.field}) AS time FROM {raw_tables.build_all_rows_sql(table)})"
        )
        if min_day in _SWAPPED_MIN_DAYS and max_day - min_day <= _MAX_SWAPPED_DAY_SPAN:
            swapped_columns.append(column)
            has_evidence |= min_year in _SWAPPED_MIN_YEARS and max_year in _SWAPPED_MAX_YEARS
    return swapped_columns if has_evidence else []


def _record_new_swap(table: Table, column: Column) -> None:
    time_format = "%y-%m-%d %H:%M:%S.%f"
    swapped_format = "%d-%m-%y %H:%M:%S.%f"
    time_sql = f"strptime(strftime({quote_identifier(column.name)}, '{time_format}'), '{swapped_format}')"
    table.error_message = (
        f"The days and years of '{table.format_columns(column)}' were swapped when it was loaded. "
        f"Swap them back in a view, with {format_replacement(table, column, f'{time_sql}::{column.type}')}."
    )
