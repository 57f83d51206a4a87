"""Describes how a column writes its times, and builds the SQL that decodes them to microseconds.

The workspace keeps the original values, so that links, keys and the user's expressions see the caller's types.
"""

import zlib
from dataclasses import dataclass
from enum import StrEnum

from duckrt.common.sql_text import join_with_commas, quote_literal
from duckrt.common.timestamps import MICROS_PER_DAY, MICROS_PER_SECOND


class TimeGrain(StrEnum):
    """The length of the period that one value denotes."""

    INSTANT = "instant"
    DAY = "day"
    WEEK = "week"
    MONTH = "month"
    QUARTER = "quarter"
    YEAR = "year"


class EncodingKind(StrEnum):
    ISO_TEXT = "iso_text"  # text that DuckDB casts, with the year first
    FORMATTED_TEXT = "formatted_text"  # text in one of the strptime `formats`
    QUARTER_TEXT = "quarter_text"  # 2024-Q2, Q2 2024
    DIGITS = "digits"  # a number whose digits are in the strptime format `formats[0]`, such as 20240531
    EPOCH = "epoch"  # a count of the unit `formats[0]` since 1970
    SERIAL = "serial"  # a spreadsheet's count of days since 1899-12-30
    PARTS = "parts"  # the year; the columns `part_indices` have the month, quarter or week, and optionally the day
    DIMENSION_KEY = "dimension_key"  # a key of a date dimension
    SWAPPED = "swapped"  # a DATE or TIMESTAMP that was parsed from dd-mm-yy as yy-mm-dd


@dataclass(frozen=True)
class TimeEncoding:
    kind: EncodingKind
    grain: TimeGrain
    formats: tuple[str, ...] = ()
    part_indices: tuple[int, ...] = ()  # values of `Column.index`
    dimension: tuple[str, ...] = ()  # the names of a date dimension's table and key column

    @property
    def is_period(self) -> bool:
        """Whether a value denotes more than one day."""
        return self.grain not in (TimeGrain.INSTANT, TimeGrain.DAY)


MICROS_BY_EPOCH_UNIT = {
    "days": MICROS_PER_DAY,
    "seconds": MICROS_PER_SECOND,
    "milliseconds": 1000,
    "microseconds": 1,
    "nanoseconds": 0.001,
}
SERIAL_EPOCH_DAY = 25_569  # the serial number of 1970-01-01
MONTH_ABBREVIATIONS = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")
QUARTER_FORMAT = "%Y%q"  # strptime has no code for quarters

_MAX_MICROS = 3e17  # just after the year 9999
_PERIOD_LENGTHS = {
    TimeGrain.WEEK: "7 DAY",
    TimeGrain.MONTH: "1 MONTH",
    TimeGrain.QUARTER: "3 MONTH",
    TimeGrain.YEAR: "1 YEAR",
}
# DuckDB's cast would parse 03-04-24 as a date in the year 3.
_YEAR_FIRST_PATTERN = r"^\s*\d{4}\D"


def get_dimension_lookup_name(dimension: tuple[str, ...]) -> str:
    """Return the workspace table of (date_key, period_start) for `dimension`. It contains no user-defined name."""
    return f"dates_{zlib.crc32(repr(dimension).lower().encode())}"


def count_format_digits(digits_format: str) -> int:
    widths = {"Y": 4, "G": 4, "j": 3, "q": 1}
    return sum(widths.get(code, 2) for code in digits_format.split("%")[1:])


def build_parse_timestamp_sql(text_sql: str) -> str:
    """Return SQL that parses `text_sql` to microseconds, or to NULL unless it starts with a four-digit year."""
    return (
        f"CASE WHEN regexp_matches({text_sql}, '{_YEAR_FIRST_PATTERN}') "
        f"THEN epoch_us(TRY_CAST(trim({text_sql}) AS TIMESTAMPTZ)) END"
    )


def build_strptime_sql(text_sql: str, formats: tuple[str, ...]) -> str:
    """Return SQL for the timestamp that `text_sql` has in the first of `formats` that matches, or NULL."""
    if any("%b" in text_format for text_format in formats):
        # strptime knows neither ordinal suffixes nor the abbreviation Sept.
        text_sql = rf"regexp_replace({text_sql}, '(\d)(?:st|nd|rd|th)\b|(sep)t\b', '\1\2', 'gi')"
    if any("%V" in text_format for text_format in formats):
        formats = tuple(f"{text_format}-%u" for text_format in formats)
        text_sql = f"trim({text_sql}) || '-1'"
    return f"try_strptime({text_sql}, [{join_with_commas(map(quote_literal, formats))}])"


def build_integer_sql(value_sql: str) -> str:
    """Return SQL for a number or numeric text as a BIGINT, or NULL if it has a fraction."""
    number_sql = f"TRY_CAST({value_sql} AS DOUBLE)"
    return f"CASE WHEN {number_sql} % 1 = 0 THEN TRY_CAST({number_sql} AS BIGINT) END"


def build_month_number_sql(value_sql: str) -> str:
    """Return SQL for a month that is written as a number or as an English name."""
    names_sql = join_with_commas(map(quote_literal, MONTH_ABBREVIATIONS))
    name_sql = f"list_position([{names_sql}], lower(left(trim({value_sql}::VARCHAR), 3)))"
    return f"coalesce({build_integer_sql(value_sql)}, {name_sql})"


def _build_date_sql(year_sql: str, month_sql: str, day_sql: str = "1") -> str:
    return f"epoch_us(TRY(make_date({year_sql}, {month_sql}, {day_sql})::TIMESTAMP))"


def _build_quarter_sql(year_sql: str, quarter_sql: str) -> str:
    return _build_date_sql(year_sql, f"3 * ({quarter_sql}) - 2")


def _build_extracted_integer_sql(value_sql: str, pattern: str) -> str:
    return f"TRY_CAST(regexp_extract({value_sql}::VARCHAR, '{pattern}', 1) AS INTEGER)"


def _build_digits_sql(value_sql: str, digits_format: str) -> str:
    integer_sql = build_integer_sql(value_sql)
    if digits_format == QUARTER_FORMAT:
        return _build_quarter_sql(f"{integer_sql} // 10", f"{integer_sql} % 10")
    text_sql = f"printf('%0{count_format_digits(digits_format)}d', {integer_sql})"
    return f"epoch_us({build_strptime_sql(text_sql, (digits_format,))})"


def _build_count_sql(value_sql: str, unit_micros: float, origin: int = 0, resolution: int = 1) -> str:
    """Decode a count of units since `origin` units before 1970, rounded to `resolution` microseconds."""
    micros_sql = f"(TRY_CAST({value_sql} AS DOUBLE) - {origin}) * {unit_micros}"
    rounded_sql = f"round({micros_sql} / {resolution})::BIGINT * {resolution}"
    return f"CASE WHEN abs({micros_sql}) < {_MAX_MICROS} THEN {rounded_sql} END"


def _build_parts_sql(year_sql: str, part_sqls: list[str], grain: TimeGrain) -> str:
    year_sql = build_integer_sql(year_sql)
    if grain in (TimeGrain.MONTH, TimeGrain.DAY):
        return _build_date_sql(year_sql, build_month_number_sql(part_sqls[0]), *map(build_integer_sql, part_sqls[1:]))
    number_sql = _build_extracted_integer_sql(part_sqls[0], r"(\d+)")  # also of Q2 and W05
    if grain is TimeGrain.QUARTER:
        return _build_quarter_sql(year_sql, number_sql)
    return _build_digits_sql(f"{year_sql} * 100 + {number_sql}", "%G%V")


def _build_swapped_sql(value_sql: str) -> str:
    time_sql = f"make_timestamp({value_sql})"
    date_sql = _build_date_sql(f"2000 + day({time_sql})", f"month({time_sql})", f"year({time_sql}) % 100")
    return f"({date_sql} + epoch_us({time_sql}::TIME))"


def build_period_start_sql(encoding: TimeEncoding, value_sql: str, alias: str) -> str:
    """Return SQL for the first microsecond that `value_sql` denotes, or NULL. `alias` is its row."""
    match encoding.kind:
        case EncodingKind.ISO_TEXT:
            return build_parse_timestamp_sql(value_sql)
        case EncodingKind.FORMATTED_TEXT:
            return f"epoch_us({build_strptime_sql(value_sql, encoding.formats)})"
        case EncodingKind.QUARTER_TEXT:
            year_sql = _build_extracted_integer_sql(value_sql, r"(\d{4})")
            return _build_quarter_sql(year_sql, _build_extracted_integer_sql(value_sql, r"(?i)q(\d)"))
        case EncodingKind.DIGITS:
            return _build_digits_sql(value_sql, encoding.formats[0])
        case EncodingKind.EPOCH:
            return _build_count_sql(value_sql, MICROS_BY_EPOCH_UNIT[encoding.formats[0]])
        case EncodingKind.SERIAL:
            # A DOUBLE of this size is not exact to the microsecond.
            return _build_count_sql(value_sql, MICROS_PER_DAY, SERIAL_EPOCH_DAY, resolution=1000)
        case EncodingKind.PARTS:
            part_sqls = [f"{alias}.c{int(index)}" for index in encoding.part_indices]
            return _build_parts_sql(value_sql, part_sqls, encoding.grain)
        case EncodingKind.DIMENSION_KEY:
            lookup_name = get_dimension_lookup_name(encoding.dimension)
            return f"(SELECT period_start FROM {lookup_name} WHERE date_key = {build_lookup_key_sql(value_sql)})"
        case EncodingKind.SWAPPED:
            return _build_swapped_sql(value_sql)


def build_lookup_key_sql(value_sql: str) -> str:
    """Return SQL for a dimension key in a form that is equal for 7, 7.0 and '7'."""
    return rf"regexp_replace({value_sql}::VARCHAR, '\.0$', '')"


def build_text_end_sql(start_sql: str, text_sql: str) -> str:
    """Return SQL for the last microsecond of a time in text. Text with no time of day is a date."""
    return f"({start_sql} + CASE WHEN contains({text_sql}, ':') THEN 0 ELSE {MICROS_PER_DAY - 1} END)"


def build_last_day_sql(encoding: TimeEncoding, start_sql: str) -> str:
    """Return SQL for the last day of the period that starts at `start_sql`. A day or an instant is unchanged."""
    if not encoding.is_period:
        return start_sql
    return f"(epoch_us(make_timestamp({start_sql}) + INTERVAL {_PERIOD_LENGTHS[encoding.grain]}) - {MICROS_PER_DAY})"


def build_time_end_sql(encoding: TimeEncoding, start_sql: str, value_sql: str) -> str:
    """Return SQL for the last microsecond of the day or instant at `start_sql`, which is written as `value_sql`."""
    mixes_dates_and_times = len({"%M" in text_format for text_format in encoding.formats}) > 1
    if encoding.kind is EncodingKind.ISO_TEXT or mixes_dates_and_times:
        return build_text_end_sql(start_sql, value_sql)
    return start_sql if encoding.grain is TimeGrain.INSTANT else f"({start_sql} + {MICROS_PER_DAY - 1})"
