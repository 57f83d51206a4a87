"""Parsing and formatting of timestamps and intervals.

Inside duckrt, a timestamp is an integer count of microseconds since the Unix epoch, in UTC.
"""

from dataclasses import dataclass
from datetime import datetime, timedelta

import duckdb

from duckrt.common import sql_parser
from duckrt.common.errors import DuckrtError
from duckrt.common.sql_text import quote_literal

MICROS_PER_SECOND = 1_000_000
SECONDS_PER_DAY = 86_400
MICROS_PER_DAY = SECONDS_PER_DAY * MICROS_PER_SECOND
MIN_TIMESTAMP = -(2**61)  # also the timestamp of rows in a table with no time column
MAX_TIMESTAMP = 2**61
MAX_INTERVAL_YEARS = 1000

_DAYS_PER_YEAR = 365.25
_EPOCH = datetime(1970, 1, 1)
_MICROS_BY_UNIT = {
    "day": MICROS_PER_DAY,
    "hour": 3600 * MICROS_PER_SECOND,
    "minute": 60 * MICROS_PER_SECOND,
    "second": MICROS_PER_SECOND,
}


@dataclass(frozen=True)
class Interval:
    """A positive SQL interval."""

    text: str
    micros: int  # counts a month as 30 days, whereas `build_shift_sql` uses calendar arithmetic

    def build_shift_sql(self, timestamp_sql: str, multiplier: str | int = 1) -> str:
        """Return SQL for `timestamp_sql` + `multiplier` × this interval, in microseconds."""
        return f"epoch_us(make_timestamp({timestamp_sql}) + {quote_literal(self.text)}::INTERVAL * ({multiplier}))"


def parse_interval(value: object, argument: str) -> Interval:
    """Parse `value` as a positive interval. `argument` is the SQL argument's name, for error messages."""
    message = f"{argument} := {value!r} is not a positive interval. Write it like '30 days' or INTERVAL 30 DAY."
    # DuckDB parses a bare number as seconds, which is never the intended unit.
    if not isinstance(value, str) or value.strip().replace(".", "").isdigit():
        raise DuckrtError(message)
    sql = "SELECT parsed::VARCHAR, epoch(parsed) FROM (SELECT ?::INTERVAL AS parsed)"
    try:
        text, seconds = sql_parser.fetch_rows(sql, value)[0]
    except duckdb.Error:
        raise DuckrtError(message) from None
    if seconds <= 0:
        raise DuckrtError(message)
    if seconds > MAX_INTERVAL_YEARS * _DAYS_PER_YEAR * SECONDS_PER_DAY:
        raise DuckrtError(f"{argument} := {value!r} is over the limit of {MAX_INTERVAL_YEARS:,} years.")
    return Interval(text, round(seconds * MICROS_PER_SECOND))


def parse_timestamp(value: object) -> int | None:
    """Parse `value`, or return None if it is not a timestamp string in the years 1000 to 9000.

    A string with no UTC offset is parsed as UTC, regardless of the session's time zone.
    """
    if not isinstance(value, str):
        return None
    rows = sql_parser.fetch_rows(
        "SELECT epoch_us(parsed) FROM (SELECT TRY_CAST(? AS TIMESTAMPTZ) AS parsed) "
        "WHERE year(parsed) BETWEEN 1000 AND 9000",
        value,
    )
    return rows[0][0] if rows else None


def to_datetime(timestamp: int) -> datetime:
    """Convert `timestamp` to a naive datetime in UTC."""
    return _EPOCH + timedelta(microseconds=int(timestamp))


def format_timestamp(timestamp: int) -> str:
    """Format `timestamp` to the second, or as a date if it is at midnight."""
    return f"{to_datetime(timestamp):%Y-%m-%d %H:%M:%S}".removesuffix(" 00:00:00")


def format_duration(micros: float) -> str:
    """Format `micros` in the largest unit that fits, rounded down, such as '3 days'."""
    unit = next((name for name, unit_micros in _MICROS_BY_UNIT.items() if micros >= unit_micros), "second")
    count = int(micros // _MICROS_BY_UNIT[unit])
    return f"{count} {unit}{'' if count == 1 else 's'}"
