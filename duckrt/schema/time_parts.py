"""Times that are split over columns: (year, month), (year, month, day), (year, quarter) and (year, week)."""

from itertools import pairwise

from duckrt.common.sql_text import join_with_commas
from duckrt.schema.model import Column, Table
from duckrt.schema.raw_tables import RawTables
from duckrt.schema.time_encodings import (
    EncodingKind,
    TimeEncoding,
    TimeGrain,
    build_integer_sql,
    build_period_start_sql,
)
from duckrt.schema.time_roles import TimeColumnRole, classify_time_column, is_fiscal_period, parse_part_name
from duckrt.schema.types import ENCODED_TIME_FAMILIES, TypeFamily

MIN_VALID_FRACTION = 0.9
MIN_YEAR = 1800
MAX_YEAR = 2250
MONTHS_PER_YEAR = 12

_UNNAMED_YEARS = range(1990, 2046)

# The parts that follow the year, in order of preference.
_PART_SEQUENCES = (
    (TimeGrain.MONTH, TimeGrain.DAY),
    (TimeGrain.WEEK,),
    (TimeGrain.MONTH,),
    (TimeGrain.QUARTER,),
)


def find_time_parts(table: Table, columns: list[Column], raw_tables: RawTables) -> tuple[Column, TimeEncoding] | None:
    """Return the year column and the encoding of the best group of `columns` that are named as parts of one time."""
    groups: dict[tuple[str, ...], dict[TimeGrain, Column]] = {}
    for column in columns:
        name = parse_part_name(table, column)
        if name and column.family in ENCODED_TIME_FAMILIES and not is_fiscal_period(column):
            qualifiers, grain = name
            groups.setdefault(qualifiers, {}).setdefault(grain, column)
    roles = {
        qualifiers: classify_time_column(table, parts[TimeGrain.YEAR])
        for qualifiers, parts in groups.items()
        if TimeGrain.YEAR in parts
    }
    for qualifiers in sorted(roles, key=roles.__getitem__):
        parts = groups[qualifiers]
        year_column = parts[TimeGrain.YEAR]
        for grains in _PART_SEQUENCES:
            if roles[qualifiers] <= TimeColumnRole.END and all(grain in parts for grain in grains):
                encoding = _make_encoding(grains[-1], [parts[grain] for grain in grains])
                if is_valid_period(table, year_column, encoding, raw_tables):
                    return year_column, encoding
    return None


def find_unnamed_parts(table: Table, columns: list[Column], raw_tables: RawTables) -> tuple[Column, Column] | None:
    """Return two adjacent `columns` whose values are recent years and all twelve months, in that order."""
    columns = [
        column
        for column in columns
        if column.family is TypeFamily.INTEGER and classify_time_column(table, column) <= TimeColumnRole.END
    ]
    if len(columns) < 2:
        return None
    bounds = raw_tables.workspace.fetch_row(
        f"SELECT {join_with_commas(f'[min({column.field}), max({column.field})]' for column in columns)} "
        f"FROM {raw_tables.build_all_rows_sql(table)}"
    )
    bounds_by_column = dict(zip(columns, bounds, strict=True))
    for pair in pairwise(columns):
        for year_column, month_column in (pair, pair[::-1]):
            if (
                all(year in _UNNAMED_YEARS for year in bounds_by_column[year_column])
                and bounds_by_column[month_column] == [1, MONTHS_PER_YEAR]
                and raw_tables.without_cutoff().count_values(table, (month_column,))[1] == MONTHS_PER_YEAR
            ):
                return year_column, month_column
    return None


def resolve_given_parts(table: Table, raw_tables: RawTables) -> tuple[Column, TimeEncoding] | None:
    """Return the year column and the encoding of `table.time_parts`, in any order, or None if they are no period."""
    columns = table.time_parts
    maximums_sql = join_with_commas(f"coalesce(max({build_integer_sql(column.field)}), 0)" for column in columns)
    maximums = raw_tables.workspace.fetch_row(f"SELECT {maximums_sql} FROM {raw_tables.build_all_rows_sql(table)}")
    year_column = columns[maximums.index(max(maximums))]
    grains = {column: name[1] for column in columns if (name := parse_part_name(table, column))}
    parts = sorted(
        (column for column in columns if column is not year_column),
        key=lambda column: (grains.get(column) is not TimeGrain.MONTH, grains.get(column) is TimeGrain.DAY),
    )
    grain = TimeGrain.DAY if len(parts) > 1 else grains.get(parts[0], TimeGrain.MONTH)
    if grain is TimeGrain.YEAR or (grain is TimeGrain.DAY and len(parts) == 1):
        return None
    encoding = _make_encoding(grain, parts)
    return (year_column, encoding) if is_valid_period(table, year_column, encoding, raw_tables) else None


def is_valid_period(table: Table, year_column: Column, encoding: TimeEncoding, raw_tables: RawTables) -> bool:
    """Return whether nearly all rows that have a year decode to a plausible time."""
    start_sql = build_period_start_sql(encoding, f"t.{year_column.field}", "t")
    is_valid_sql = f"coalesce(year(make_timestamp({start_sql})) BETWEEN {MIN_YEAR} AND {MAX_YEAR}, false)"
    (valid_fraction,) = raw_tables.workspace.fetch_row(
        f"SELECT avg({is_valid_sql}::INTEGER) FROM {raw_tables.build_all_rows_sql(table)} t "
        f"WHERE {build_integer_sql(f't.{year_column.field}')} BETWEEN 2 AND 9998"
    )
    return valid_fraction is not None and valid_fraction >= MIN_VALID_FRACTION


def _make_encoding(grain: TimeGrain, parts: list[Column]) -> TimeEncoding:
    return TimeEncoding(EncodingKind.PARTS, grain, part_indices=tuple(column.index for column in parts))
