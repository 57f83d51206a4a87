"""Detects numbers that encode times: 20240531, 202405, epoch counts and spreadsheet serial dates."""

from dataclasses import dataclass
from typing import Any

from duckrt.common.sql_text import join_with_commas
from duckrt.schema.model import Column, Table
from duckrt.schema.raw_tables import RawTables
from duckrt.schema.sentinels import build_is_sentinel_sql
from duckrt.schema.time_encodings import (
    MICROS_BY_EPOCH_UNIT,
    QUARTER_FORMAT,
    EncodingKind,
    TimeEncoding,
    TimeGrain,
    build_period_start_sql,
)
from duckrt.schema.time_formats import get_formats_grain, is_year_field_plausible
from duckrt.schema.time_roles import TimeNameLevel, split_time_column_name

# The fraction of values that must be plausible times. The rest are reported, or treated as mistyped dates.
MIN_PLAUSIBLE_FRACTION = 0.8
# Without a name that says so, a column is a time only if all its values are, and chance cannot explain that.
MIN_UNNAMED_DISTINCT_COUNT = 3
MIN_UNNAMED_MONTH_DENSITY = 0.8  # of the months between the first and the last
FIRST_CHECKED_VALUE_COUNT = 100

_DIGITS_YEARS = (1800, 2250)
_COUNT_YEARS = (1980, 2100)  # ordinary quantities would decode to the 1970s
_UNNAMED_YEARS = (1990, 2045)
_EPOCH_SECONDS_RANGE = (3e8, 4.2e9)
_EPOCH_DAYS_RANGE = (3650, 25_000)
_SERIAL_RANGE = (25_000, 75_000)
_NON_DATE_RANGE = (32, 99)  # as digits, these end in neither a month nor a day
# By the number of digits. Of the formats in one group, exactly one must fit. An earlier group takes precedence.
_DIGITS_FORMATS: dict[int, list[tuple[str, ...]]] = {
    5: [("%m%Y",), ("%d%m%y", "%m%d%y")],
    6: [("%Y%m",), ("%m%Y",), ("%y%m%d", "%d%m%y", "%m%d%y")],
    7: [("%Y%j",), ("%d%m%Y", "%m%d%Y")],
    8: [("%Y%m%d",), ("%d%m%Y", "%m%d%Y")],
    10: [("%Y%m%d%H",)],
    12: [("%Y%m%d%H%M",)],
    14: [("%Y%m%d%H%M%S",)],
}
_UNNAMED_FORMATS = ("%Y%m", "%Y%m%d", "%Y%m%d%H%M%S")
_UNNAMED_MAXIMUM_RANGES = (
    (199_001, 204_512),
    (999_901, 999_999),
    (19_900_101, 29_991_231),
    (99_990_101, 99_999_999),
    (1.99e13, 2.05e13),
    *((6e8 * scale, 2.4e9 * scale) for scale in (1, 1e3, 1e6, 1e9)),
)


@dataclass(frozen=True)
class _NumberProfile:
    """Of a column's values, other than zero, negative numbers and all nines."""

    median: float
    has_fraction: bool


def build_is_placeholder_sql(value_sql: str) -> str:
    """Return SQL for whether a value stands for a missing date without being one: -1, 0000-00-00 or 99999999."""
    return rf"regexp_full_match(trim({value_sql}::VARCHAR), '-[\d.]+|[0\W]*|9{{4}}[9\W]*(\.0)?|-?infinity')"


def filter_unnamed_candidates(table: Table, columns: list[Column], raw_tables: RawTables) -> list[Column]:
    """Return the integer `columns` whose maximum has the size of a date or of an epoch count."""
    if not columns:
        return []
    rows_sql = raw_tables.build_all_rows_sql(table)
    maximums_sql = join_with_commas(f"max({column.field})" for column in columns)
    maximums = raw_tables.workspace.fetch_row(f"SELECT {maximums_sql} FROM {rows_sql}")

    def has_non_date_values(column: Column) -> bool:
        """An id column can have any maximum. This rejects it without reading each distinct value."""
        sql = f"SELECT 1 FROM {rows_sql} WHERE {column.field} BETWEEN {_NON_DATE_RANGE[0]} AND {_NON_DATE_RANGE[1]}"
        return bool(raw_tables.workspace.fetch_rows(f"{sql} LIMIT 1"))

    return [
        column
        for column, maximum in zip(columns, maximums, strict=True)
        if maximum
        and any(low <= maximum <= high for low, high in _UNNAMED_MAXIMUM_RANGES)
        and not (maximum < _EPOCH_SECONDS_RANGE[0] and has_non_date_values(column))
    ]


def detect_number_encoding(
    table: Table, column: Column, name_level: TimeNameLevel, raw_tables: RawTables
) -> TimeEncoding | None:
    """Return the one encoding under which the numbers or numeric text in `column` are plausible times, or None."""
    values_sql = _build_distinct_values_sql(column, raw_tables.build_all_rows_sql(table))
    median, has_fraction = raw_tables.workspace.fetch_row(
        f"SELECT quantile_disc(value, 0.5), bool_or(value % 1 <> 0) FROM {values_sql}"
    )
    if median is None:
        return None
    words = split_time_column_name(table, column)
    for group in _list_encoding_groups(_NumberProfile(median, has_fraction), words, name_level):
        encodings = [encoding for encoding in group if _is_plausible(encoding, values_sql, name_level, raw_tables)]
        if encodings:
            return encodings[0] if len(encodings) == 1 else None
    return None


def _build_distinct_values_sql(column: Column, rows_sql: str) -> str:
    # DuckDB would push the filter below a DISTINCT, and match the pattern for each row.
    return f"""(
        FROM (
            SELECT min(number) AS value FROM (SELECT TRY_CAST({column.field} AS DOUBLE) AS number FROM {rows_sql})
            GROUP BY number
        ) WHERE isfinite(value) AND NOT {build_is_placeholder_sql("value")})"""


def is_epoch_day_count(table: Table, column: Column, raw_tables: RawTables) -> bool:
    """Return whether `column` would be read as days since 1970 if it were given as the time column."""
    encoding = detect_number_encoding(table, column, TimeNameLevel.GIVEN, raw_tables)
    return encoding is not None and encoding.kind is EncodingKind.EPOCH


def _make_digits_encoding(digits_format: str) -> TimeEncoding:
    return TimeEncoding(EncodingKind.DIGITS, get_formats_grain((digits_format,)), (digits_format,))


def _list_encoding_groups(
    profile: _NumberProfile, words: list[str], name_level: TimeNameLevel
) -> list[list[TimeEncoding]]:
    """Return the encodings that the size of the values and the column's name permit, in order of precedence."""
    median = profile.median
    digit_count = len(str(int(median)))
    count_grain = TimeGrain.INSTANT if profile.has_fraction else TimeGrain.DAY
    groups = []
    # Ordinary quantities have the size of serial dates, so only a name such as order_date identifies them.
    if name_level >= TimeNameLevel.DATE and _SERIAL_RANGE[0] <= median <= _SERIAL_RANGE[1]:
        groups.append([TimeEncoding(EncodingKind.SERIAL, count_grain)])
    if name_level is TimeNameLevel.GIVEN and _EPOCH_DAYS_RANGE[0] <= median <= _EPOCH_DAYS_RANGE[1]:
        groups.append([TimeEncoding(EncodingKind.EPOCH, count_grain, ("days",))])
    if not profile.has_fraction:
        format_groups = _list_digits_formats(digit_count, words, name_level)
        # 20242 is the second quarter of 2024 rather than a count of days.
        index = 0 if format_groups == [(QUARTER_FORMAT,)] else len(groups)
        groups[index:index] = [list(map(_make_digits_encoding, formats)) for formats in format_groups]
    for unit, micros in MICROS_BY_EPOCH_UNIT.items():
        if unit != "days" and _EPOCH_SECONDS_RANGE[0] <= median * micros / 1e6 <= _EPOCH_SECONDS_RANGE[1]:
            groups.append([TimeEncoding(EncodingKind.EPOCH, TimeGrain.INSTANT, (unit,))])
    return groups


def _list_digits_formats(digit_count: int, words: list[str], name_level: TimeNameLevel) -> list[tuple[str, ...]]:
    groups = _DIGITS_FORMATS.get(digit_count, [])
    if name_level is TimeNameLevel.NONE:
        return [formats for formats in groups if formats[0] in _UNNAMED_FORMATS]
    name = "".join(words)
    if digit_count == 4:
        return [("%Y",)] if name_level is TimeNameLevel.GIVEN else []
    if digit_count == 5 and ("quarter" in name or "qtr" in name):
        return [(QUARTER_FORMAT,)]
    if digit_count == 6 and ("week" in name or "wk" in words):
        return [("%G%V",)]
    # Many quantities would pass as one of the shorter formats.
    return [formats for formats in groups if formats[0].startswith("%Y") or name_level >= TimeNameLevel.DATE]


def _is_plausible(encoding: TimeEncoding, values_sql: str, name_level: TimeNameLevel, raw_tables: RawTables) -> bool:
    is_unnamed = name_level is TimeNameLevel.NONE
    is_digits = encoding.kind is EncodingKind.DIGITS
    min_year, max_year = _UNNAMED_YEARS if is_unnamed else _DIGITS_YEARS if is_digits else _COUNT_YEARS

    def fetch_statistics(from_sql: str) -> tuple[Any, ...]:
        return raw_tables.workspace.fetch_row(f"""
            SELECT avg(coalesce(year(time) BETWEEN {min_year} AND {max_year}, false)::INTEGER), count(*),
                   date_diff('month', min(time), max(time)) + 1, count(DISTINCT year(time)), count(DISTINCT day(time))
            FROM (
                SELECT {build_period_start_sql(encoding, "value", "")} AS micros, make_timestamp(micros) AS time
                FROM {from_sql}
            ) WHERE NOT coalesce({build_is_sentinel_sql("micros")}, false)""")

    # One implausible value rules out an unnamed column, such as ids up to 200,000, and such values decode slowly.
    if is_unnamed and fetch_statistics(f"(FROM {values_sql} LIMIT {FIRST_CHECKED_VALUE_COUNT})")[0] not in (None, 1):
        return False
    # Distinct values are counted, so that neither a frequent sentinel nor a frequent code decides.
    plausible_fraction, distinct_count, month_span, year_count, day_count = fetch_statistics(values_sql)
    if not distinct_count:
        return False
    if "%y" in "".join(encoding.formats) and not is_year_field_plausible(year_count, day_count):
        return False
    if not is_unnamed:
        # A shorter format often fits most values of another, so it must fit all.
        is_exact = is_digits and encoding.formats[0] not in _UNNAMED_FORMATS
        return plausible_fraction >= (1 if is_exact else MIN_PLAUSIBLE_FRACTION)
    if plausible_fraction < 1 or distinct_count < MIN_UNNAMED_DISTINCT_COUNT:
        return False
    return not encoding.is_period or distinct_count >= MIN_UNNAMED_MONTH_DENSITY * month_span
