"""Detects overwritten dates, and statuses that reveal a later date of their row but cannot be masked by it."""

from collections.abc import Iterator

import numpy as np

from duckrt.common.timestamps import MICROS_PER_DAY
from duckrt.leakage.findings import LeakFinding
from duckrt.leakage.name_heuristics import matches_overwritten_name, matches_status_name
from duckrt.leakage.sampling import fetch_column_values
from duckrt.leakage.statistical_tests import MAX_CATEGORY_COUNT, count_distinct
from duckrt.schema.date_timing import build_sample_sql
from duckrt.schema.model import Column, Schema, Table
from duckrt.schema.raw_tables import RawTables, build_visible_at_sql
from duckrt.schema.time_roles import TimeColumnRole, classify_time_column
from duckrt.schema.types import DATETIME_FAMILIES

MICROS_PER_MINUTE = 6e7
MIN_LATER_FRACTION = 0.05
MIN_DISTINCT_DAYS = 3
MIN_DISTINCT_DELAYS = 5

MIN_CLASS_SIZE = 10  # of rows with the date, and of rows without
MIN_STATUS_RECALL = 0.95
MAX_STATUS_FALSE_POSITIVE_RATE = 0.5


def _is_set_after_creation(table: Table, date_column: Column, dates: np.ndarray, delays: np.ndarray) -> bool:
    """`dates` holds the non-NULL values of `date_column`, and `delays` their offsets from the row's time."""
    if count_distinct(dates // MICROS_PER_DAY) < MIN_DISTINCT_DAYS:
        return False
    if table.time_column is None:
        return classify_time_column(table, date_column) > TimeColumnRole.FIRST
    # A date at a fixed offset, such as the end of a trial, was known when the row was created.
    has_varied_delay = count_distinct(delays // MICROS_PER_MINUTE) >= MIN_DISTINCT_DELAYS
    return has_varied_delay and bool((delays > 0).sum() > MIN_LATER_FRACTION * len(delays))


def _predicts_date_presence(values: np.ndarray, has_date: np.ndarray) -> bool:
    """Allows for rows whose date was cleared, as when later data is removed, but whose status was not reset."""
    if min(has_date.sum(), (~has_date).sum()) < MIN_CLASS_SIZE or count_distinct(values) > MAX_CATEGORY_COUNT:
        return False
    codes = np.unique(values, return_inverse=True)[1]
    majority_vote = (2 * np.bincount(codes, has_date) > np.bincount(codes))[codes]
    recall = majority_vote[has_date].mean()
    return bool(recall >= MIN_STATUS_RECALL and majority_vote[~has_date].mean() <= MAX_STATUS_FALSE_POSITIVE_RATE)


def find_overwritten_columns(schema: Schema, raw_tables: RawTables, table: Table) -> Iterator[LeakFinding]:
    columns = schema.get_value_columns(table)
    dates = [
        column for column in columns if column.family in DATETIME_FAMILIES and column not in table.validity_columns
    ]
    statuses = [
        column
        for column in columns
        if column.family not in DATETIME_FAMILIES and not column.available_at and matches_status_name(column.name)
    ]
    if not dates or not (statuses or any(map(matches_overwritten_name, dates))):
        return
    time_sql = f"{build_visible_at_sql(table.time_column, 'r')}::DOUBLE" if table.time_column else "NULL::DOUBLE"
    from_sql = f"FROM ({build_sample_sql(raw_tables, table, columns)}) r"
    if raw_tables.cutoff_time is not None:
        from_sql += f" WHERE coalesce({time_sql} <= {raw_tables.cutoff_time}, true)"
    (times,), values = fetch_column_values(raw_tables, dict.fromkeys([*dates, *statuses], "r"), from_sql, time_sql)
    for date in dates:
        has_date = ~np.isnan(values[date])
        if not _is_set_after_creation(table, date, values[date][has_date], (values[date] - times)[has_date]):
            continue
        if matches_overwritten_name(date):
            yield LeakFinding(table, date, "is overwritten by each update, so masking it would reveal later updates")
        elif not date.is_known_at_creation:
            for status in statuses:
                if _predicts_date_presence(values[status], has_date):
                    yield LeakFinding(table, status, f"indicates whether {date.name} will be set")
