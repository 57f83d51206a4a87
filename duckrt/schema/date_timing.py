"""Infers when each further date of a row was written: with the row (planned), when it happened, or as its arrival.

The checks read all rows, including those after the anchor: only the newest show which cells are still to be written.
"""

import re
from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from duckrt.common.sql_text import join_with_commas
from duckrt.common.timestamps import MAX_TIMESTAMP, MICROS_PER_DAY
from duckrt.schema.availability import is_planned_date
from duckrt.schema.model import Backfill, Column, Provenance, Schema, Table
from duckrt.schema.raw_tables import RawTables, build_visible_at_sql
from duckrt.schema.time_roles import TimeColumnRole, classify_time_column, split_time_column_name
from duckrt.schema.types import DATETIME_FAMILIES

SAMPLE_SIZE = 3000  # rows from the whole table, and as many of its newest
MAX_HASHED_COLUMNS = 8  # identify a row of a table with no key
MAX_DATE_COLUMNS = 12
MIN_ROW_COUNT = 10
OUTLIER_COUNT = 4  # of the latest times in a table, which do not move its end
HIGH_QUANTILE = 0.9
MIN_COMPLETE_FRACTION = 0.98  # a date that is set in this fraction of rows is always set

MIN_LATER_FRACTION = 0.05  # of a date's values, for it to record something after the row's creation
MIN_DISTINCT_DAYS = 3

MIN_PLANNED_LATER_FRACTION = 0.5
MIN_NEW_ROW_FILL_RATIO = 0.8  # of the fraction of new rows that have the date to that of all rows
MIN_FUTURE_COUNT = 3
MIN_FUTURE_FRACTION = 0.1  # of the new rows' dates
MAX_DELAY_DRIFT = 3  # between the old rows and the new. A date that is renewed lies further from older rows

MIN_ARRIVAL_DELAY = 1.5 * MICROS_PER_DAY  # longer than a nightly load
MIN_LATE_FRACTION = 0.01
MAX_BULK_LOAD_DURATION = 7 * MICROS_PER_DAY
BACKFILL_DELAY_RATIO = 2  # of a backfilled row's delay to the longest delay of later rows
MAX_ARRIVAL_SPAN_FRACTION = 1 / 3  # of the table's time span. A longer median delay is that of a reload
MIN_RESTAMPED_FRACTION = 0.9

# Values cannot distinguish these from each other in a table whose rows are all old, or with a constant delay.
_PLAN_PATTERN = re.compile(r"due|expect.*|estimat.*|eta|requir.*|schedul.*|planned|promis.*|deadline")
_ARRIVAL_PATTERN = re.compile(r"creat.*|insert.*|load.*|ingest.*|import.*|extract.*|etl|recorded|logged|available")
_PAST_PATTERN = re.compile(r".{2,}ed|paid|sent|sold|won|lost|left|seen|written|actual|last|latest")


@dataclass
class _DateSample:
    """The rows of a sample that have a time. Each array is [rows], in microseconds."""

    table: Table
    column: Column
    times: np.ndarray  # the rows' own
    dates: np.ndarray  # NaN for NULL

    @cached_property
    def has_date(self) -> np.ndarray:
        return ~np.isnan(self.dates)

    @cached_property
    def delays(self) -> np.ndarray:
        return self.dates - self.times

    @property
    def role(self) -> TimeColumnRole:
        return classify_time_column(self.table, self.column)

    def matches_name(self, pattern: re.Pattern[str]) -> bool:
        return any(map(pattern.fullmatch, split_time_column_name(self.table, self.column)))


def build_sample_sql(raw_tables: RawTables, table: Table, columns: list[Column]) -> str:
    """Return a FROM clause with the alias `r`, whatever the row order. Rows with no key are hashed by `columns`."""
    rows_sql = f"{raw_tables.build_all_rows_sql(table)} r"
    time_sql = build_visible_at_sql(table.time_column, "r") if table.time_column else "NULL::BIGINT"
    row_count, recent_time = raw_tables.workspace.fetch_row(
        f"SELECT count(*), max({time_sql}, {SAMPLE_SIZE})[-1] FROM {rows_sql}"
    )
    if row_count <= 2 * SAMPLE_SIZE:
        return f"FROM {rows_sql}"
    fields = [f"r.{column.field}" for column in table.key_columns or columns[:MAX_HASHED_COLUMNS]]
    hash_sql = f"hash({join_with_commas([time_sql, *fields])})"
    condition = f"{hash_sql} % {row_count // SAMPLE_SIZE} = 0"
    if recent_time is not None:
        is_recent_sql = f"{time_sql} >= {recent_time}"
        (recent_count,) = raw_tables.workspace.fetch_row(f"SELECT count(*) FROM {rows_sql} WHERE {is_recent_sql}")
        condition += f" OR ({is_recent_sql} AND {hash_sql} % {max(recent_count // SAMPLE_SIZE, 1)} = 0)"
    return f"FROM {rows_sql} WHERE {condition}"


class DateTimingInference:
    def __init__(self, schema: Schema, raw_tables: RawTables) -> None:
        self._schema = schema
        self._raw_tables = raw_tables

    def infer_table(self, table: Table, columns: Collection[Column]) -> None:
        """Classify the dates among `columns`, which are in the workspace, unless they are declared."""
        dates = [
            column
            for column in columns
            if column.family in DATETIME_FAMILIES
            and column not in (table.time_column, table.arrival_column, *table.validity_columns, *table.key_columns)
            and not column.availability_provenance
            and not self._schema.find_link(table, column)
        ]
        if not dates or table.time_column is None:
            return
        samples = self._fetch_samples(table, table.time_column, dates[:MAX_DATE_COLUMNS], list(columns))
        for sample in samples:
            if not table.arrival_provenance and self._may_be_arrival(sample, samples):
                _set_arrival(sample)
            if sample.column is table.arrival_column or sample.role == TimeColumnRole.UPDATED:
                continue
            if self._is_planned(sample):
                sample.column.is_known_at_creation = True
                sample.column.availability_provenance = Provenance("inferred", "a planned date, set with its row")
            elif _is_observed_later(sample):
                sample.column.available_at = sample.column

    def get_open_threshold(self, table: Table, date: Column) -> int:
        """Return the time after which a value of `date` has not come."""
        return self._get_data_end(table) if is_planned_date(date) and table in self._end_times else MAX_TIMESTAMP

    def _get_data_end(self, table: Table) -> int:
        """Return the end of `table`, or of the typical event table if that is later. A calendar may run far ahead."""
        ends = self._end_times
        event_ends = sorted(end for other, end in ends.items() if self._schema.get_links_from(other) or other is table)
        return max(ends[table], event_ends[len(event_ends) // 2])

    @cached_property
    def _end_times(self) -> dict[Table, int]:
        ends = {}
        for table in self._schema.tables:
            if table.time_column and not table.derived_from:
                time_sql = build_visible_at_sql(table.time_column, "r")
                (ends[table],) = self._raw_tables.workspace.fetch_row(
                    f"SELECT max({time_sql}, {OUTLIER_COUNT + 1})[-1] "
                    f"FROM {self._raw_tables.build_all_rows_sql(table)} r"
                )
        return {table: end for table, end in ends.items() if end is not None}

    def _fetch_samples(
        self, table: Table, time_column: Column, dates: list[Column], columns: list[Column]
    ) -> list[_DateSample]:
        select_list = join_with_commas(
            f"{build_visible_at_sql(column, 'r')}::DOUBLE AS {column.field}" for column in (time_column, *dates)
        )
        arrays = self._raw_tables.workspace.fetch_arrays(
            f"FROM (SELECT {select_list} {build_sample_sql(self._raw_tables, table, columns)}) "
            f"WHERE {time_column.field} IS NOT NULL"
        )
        samples = [_DateSample(table, date, arrays[time_column.field], arrays[date.field]) for date in dates]
        return [sample for sample in samples if sample.has_date.sum() >= MIN_ROW_COUNT]

    def _is_planned(self, sample: _DateSample) -> bool:
        """Test whether the date is already set on the newest rows, and lies past the end of the data there."""
        delays = sample.delays[sample.has_date]
        is_named = sample.matches_name(_PLAN_PATTERN)
        if (delays > 0).mean() < MIN_PLANNED_LATER_FRACTION or (sample.matches_name(_PAST_PATTERN) and not is_named):
            return False
        fill_fraction = sample.has_date.mean()
        if sample.role == TimeColumnRole.END and fill_fraction < MIN_COMPLETE_FRACTION:
            return False  # whether it is set at all is an outcome
        table_end = self._end_times[sample.table]
        # Most of these rows would still lack a date that is written when it happens.
        is_new = sample.times >= min(table_end - np.median(delays) / 2, np.sort(sample.times)[-MIN_ROW_COUNT])
        if sample.has_date[is_new].mean() < MIN_NEW_ROW_FILL_RATIO * fill_fraction:
            return False
        old_delays = sample.delays[sample.has_date & (sample.times <= np.median(sample.times))]
        new_delay = np.quantile(sample.delays[sample.has_date & is_new], HIGH_QUANTILE)
        if len(old_delays) and np.quantile(old_delays, HIGH_QUANTILE) > MAX_DELAY_DRIFT * new_delay:
            return False
        future_count = (sample.dates[is_new] > max(self._get_data_end(sample.table), table_end + MICROS_PER_DAY)).sum()
        return is_named or future_count >= max(MIN_FUTURE_COUNT, MIN_FUTURE_FRACTION * (sample.has_date & is_new).sum())

    def _may_be_arrival(self, sample: _DateSample, samples: list[_DateSample]) -> bool:
        """Test whether the date is stamped once on every row, when the row is written."""
        table = sample.table
        is_entity_table = self._schema.get_links_to(table) and not self._schema.get_links_from(table)
        if is_entity_table or sample.has_date.mean() < MIN_COMPLETE_FRACTION or sample.matches_name(_PLAN_PATTERN):
            return False
        if any(_is_restamped(sample, other) for other in samples if other is not sample):
            return False
        if sample.matches_name(_ARRIVAL_PATTERN):
            return True
        # A past event that every row has, even the newest, must have happened before its row was written.
        is_past_event = sample.role <= TimeColumnRole.OTHER and sample.matches_name(_PAST_PATTERN)
        return is_past_event and np.nanmax(sample.dates) <= max(self._end_times.values()) + MICROS_PER_DAY


def _is_observed_later(sample: _DateSample) -> bool:
    delays = sample.delays[sample.has_date]
    day_count = len(np.unique(sample.dates[sample.has_date] // MICROS_PER_DAY))
    return day_count >= MIN_DISTINCT_DAYS and (delays > 0).mean() > MIN_LATER_FRACTION


def _is_restamped(stamp: _DateSample, other: _DateSample) -> bool:
    """Test whether `stamp` follows a date that only some rows have yet, and so records the last update."""
    is_later = other.delays > MIN_ARRIVAL_DELAY
    if other.has_date.all() or is_later.sum() < MIN_ROW_COUNT:
        return False
    return bool((stamp.dates >= other.dates - MICROS_PER_DAY)[is_later].mean() >= MIN_RESTAMPED_FRACTION)


def _set_arrival(sample: _DateSample) -> None:
    """Make the date its table's arrival column, unless it records only bulk loads or a negligible delay."""
    stamps = sample.dates[sample.has_date]
    delays = sample.delays[sample.has_date]
    is_first_load = stamps <= stamps.min() + MAX_BULK_LOAD_DURATION
    later_delays = delays[~is_first_load]
    if len(later_delays) < MIN_ROW_COUNT or (later_delays > MIN_ARRIVAL_DELAY).mean() < MIN_LATE_FRACTION:
        return
    typical_delay = float(np.median(later_delays))
    if not 0 <= typical_delay + MICROS_PER_DAY <= MAX_ARRIVAL_SPAN_FRACTION * np.ptp(sample.times):
        return
    table = sample.table
    table.arrival_column = sample.column
    table.arrival_provenance = Provenance("inferred", "rows arrive at this time, after their own")
    is_backfilled = is_first_load & (delays > BACKFILL_DELAY_RATIO * later_delays.max())
    if is_backfilled.sum() >= MIN_ROW_COUNT:
        table.backfill = Backfill(int(stamps[is_backfilled].max()), max(int(typical_delay), 0))
