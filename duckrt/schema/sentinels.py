"""Sentinel dates, such as 1970-01-01 and 9999-12-31, which warehouses write instead of NULL.

Each is a real date in a column whose other values surround it, so it means NULL only where it is isolated.
"""

from collections.abc import Iterable
from datetime import date

from duckrt.common.timestamps import MAX_TIMESTAMP, MICROS_PER_DAY, MIN_TIMESTAMP

NEIGHBORHOOD_MICROS = 3660 * MICROS_PER_DAY  # ten years, so that a decennial series has neighbors
MIN_NEIGHBOR_FRACTION = 0.01  # of the values outside the sentinel's range; fewer may be typing errors
MAX_SENTINEL_VALUE_COUNT = 30  # distinct values in one range, which time zone offsets can cause


def _build_range(first_date: str, last_date: str = "") -> tuple[int, int]:
    """Return the inclusive range of these dates, widened by a day on each side for time zone offsets."""
    first_day, last_day = (
        (date.fromisoformat(text) - date(1970, 1, 1)).days for text in (first_date, last_date or first_date)
    )
    return (first_day - 1) * MICROS_PER_DAY, (last_day + 1) * MICROS_PER_DAY


# By name, which stored models record.
SENTINEL_RANGES = {
    "0001": (MIN_TIMESTAMP, _build_range("0001-01-01")[1]),
    "1000": _build_range("1000-01-01"),  # MySQL's minimum
    "1753": _build_range("1753-01-01"),  # SQL Server's minimum
    "1900": _build_range("1899-12-30", "1900-01-01"),  # also day zero of spreadsheets
    "1970": _build_range("1970-01-01"),
    "2038": _build_range("2038-01-19"),  # the maximum of 32-bit epoch seconds
    "2099": _build_range("2099-12-31"),
    "2262": _build_range("2262-04-11"),  # the maximum of 64-bit epoch nanoseconds
    "2999": _build_range("2999-12-31"),
    "9999": (_build_range("9999-01-01")[0], MAX_TIMESTAMP),
}


def build_is_sentinel_sql(micros_sql: str, names: Iterable[str] = SENTINEL_RANGES) -> str:
    """Return SQL for whether `micros_sql` is in the range of one of the sentinels `names`."""
    ranges = (SENTINEL_RANGES[name] for name in names)
    return "(" + " OR ".join(f"{micros_sql} BETWEEN {start} AND {end}" for start, end in ranges) + ")"


def build_is_isolated_sql(micros_sql: str, name: str) -> str:
    """Return an aggregate for whether the sentinel `name` is isolated from the other values of `micros_sql`."""
    start, end = SENTINEL_RANGES[name]
    if start == MIN_TIMESTAMP or end == MAX_TIMESTAMP:
        return "true"
    is_inside_sql = build_is_sentinel_sql(micros_sql, [name])
    is_near_sql = f"{micros_sql} BETWEEN {start - NEIGHBORHOOD_MICROS} AND {end + NEIGHBORHOOD_MICROS}"
    return (
        f"(coalesce(avg(({is_near_sql})::INTEGER) FILTER (NOT {is_inside_sql}), 0) < {MIN_NEIGHBOR_FRACTION} "
        f"AND count(DISTINCT {micros_sql}) FILTER ({is_inside_sql}) <= {MAX_SENTINEL_VALUE_COUNT})"
    )
