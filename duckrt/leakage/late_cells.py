"""Infers which cells are written at a later date of their row, so that they are masked until then."""

from dataclasses import dataclass

import numpy as np

from duckrt.common.timestamps import MICROS_PER_DAY
from duckrt.leakage.name_heuristics import matches_overwritten_name
from duckrt.leakage.sampling import ColumnValues, fetch_column_values
from duckrt.leakage.statistical_tests import (
    MAX_CATEGORY_COUNT,
    MAX_DISCRETE_VALUE_COUNT,
    count_distinct,
    is_monotonic_function,
)
from duckrt.schema.availability import is_planned_date
from duckrt.schema.availability_options import exclude_late_links
from duckrt.schema.date_timing import DateTimingInference, build_sample_sql
from duckrt.schema.model import Column, Provenance, Schema, Table
from duckrt.schema.placeholders import MIN_COVERAGE, VALUE_FAMILIES, fetch_placeholders
from duckrt.schema.raw_tables import RawTables, build_visible_at_sql
from duckrt.schema.time_roles import TimeColumnRole, classify_time_column
from duckrt.schema.types import DATETIME_FAMILIES, NUMERIC_FAMILIES

MIN_CLASS_SIZE = 5  # of open rows, and of closed rows
MIN_COMPARED_ROWS = 50
OPEN_PERIOD_QUANTILE = 0.1  # closed rows are compared from this quantile of the open rows' times
MAX_CHANCE = 1e-5
MAX_SHARED_FRACTION = 0.5  # of closed rows that hold one of several placeholders
MAX_YOUNG_OPEN_FRACTION = 0.2
MIN_CHANGE_RATIO = 0.2  # of a column's changes between consecutive rows to those in a random order
MIN_DAY_MATCH_FRACTION = 0.95


@dataclass
class _Closing:
    """One date of the sampled rows. Each array is [rows]."""

    date: Column
    times: np.ndarray | None  # None if the table has no time column
    dates: np.ndarray
    is_open: np.ndarray  # the date is NULL or has not come

    @property
    def delays(self) -> np.ndarray:
        return np.ones(len(self.dates)) if self.times is None else self.dates - self.times


def _is_step_function(codes: np.ndarray, keys: np.ndarray) -> bool:
    """Test whether `codes` mostly follows `keys`, as a month or a campaign follows time."""
    random_change_rate = 1 - ((np.bincount(codes) / len(codes)) ** 2).sum()
    order = np.lexsort((codes, keys))
    order = order[np.lexsort((np.random.default_rng(0).random(len(keys)), keys[order]))]  # shuffles equal keys
    return bool((np.diff(codes[order]) != 0).mean() < MIN_CHANGE_RATIO * random_change_rate)


def _holds_placeholder_while_open(codes: np.ndarray, closing: _Closing) -> bool:
    """Test whether open rows lack values that they would often have if the column were set at creation."""
    is_open = closing.is_open
    times = closing.times
    if min(is_open.sum(), (~is_open).sum()) < MIN_CLASS_SIZE:
        return False
    open_counts = np.bincount(codes[is_open])
    common_codes = np.argsort(-open_counts, kind="stable")[:MAX_CATEGORY_COUNT]
    placeholder_count = int(np.searchsorted(np.cumsum(open_counts[common_codes]), MIN_COVERAGE * is_open.sum())) + 1
    is_final = ~np.isin(codes, common_codes[:placeholder_count])
    if placeholder_count > len(common_codes) or not (is_final & ~is_open).any():
        return False

    is_compared = ~is_open
    if times is not None:
        newest_closed = np.sort(times[~is_open])[-MIN_COMPARED_ROWS:]
        is_compared = is_compared & (times >= min(np.quantile(times[is_open], OPEN_PERIOD_QUANTILE), newest_closed[0]))
        # If rows have their final value from creation, many of the youngest such rows are still open.
        is_young = is_final & (times > times.max() - np.median(closing.delays[is_final & ~is_open]))
        if is_open[is_young].sum() > max(1, MAX_YOUNG_OPEN_FRACTION * is_young.sum()):
            return False
        if any(_is_step_function(codes[~is_open], keys[~is_open]) for keys in (times, closing.dates)):
            return False
    # A row is open in proportion to its delay, so a flag such as autopay that closes rows at once is expected nowhere.
    weights = np.maximum(closing.delays[is_compared], 0) + 1
    shared_fraction = (weights @ ~is_final[is_compared] + weights.mean()) / (weights.sum() + weights.mean())
    if placeholder_count > 1 and shared_fraction > MAX_SHARED_FRACTION:
        return False
    selection_count = min(codes.max() + 1, MAX_CATEGORY_COUNT) ** placeholder_count
    compared_count = min(is_open.sum(), is_compared.sum())
    return bool(shared_fraction**compared_count * selection_count < MAX_CHANCE)


def _is_delay_function(column: Column, values: np.ndarray, closing: _Closing) -> bool:
    """Test whether `values` is the delay in days, or a monotonic function of it."""
    if closing.times is None or is_planned_date(closing.date) or column.family not in NUMERIC_FAMILIES:
        return False
    is_present = ~np.isnan(values + closing.delays)
    values = values[is_present]
    delays = closing.delays[is_present]
    if count_distinct(values) <= MAX_DISCRETE_VALUE_COUNT:
        return False
    matches_days = (np.abs(values - delays / MICROS_PER_DAY) <= 1).mean() > MIN_DAY_MATCH_FRACTION
    return bool(matches_days) or is_monotonic_function(values, delays)


def _select_independent_rows(times: np.ndarray, values: ColumnValues, dates: list[Column]) -> np.ndarray:
    """Return the indices of the rows that are not copies of a row with a date. Copies are no further evidence."""
    cells = np.column_stack([times, *values.values()]).astype(float)
    # Rows with no date are all kept, since they can be equal only because they hold the same placeholders.
    is_selected = np.all([np.isnan(values[date]) for date in dates], axis=0)
    is_selected[np.unique(np.where(np.isnan(cells), np.inf, cells), axis=0, return_index=True)[1]] = True
    return np.flatnonzero(is_selected)


def _may_close_rows(table: Table, date: Column) -> bool:
    if date.family not in DATETIME_FAMILIES or date in table.validity_columns or matches_overwritten_name(date):
        return False
    if table.time_column:
        return date.available_at is date or is_planned_date(date)
    role = classify_time_column(table, date)
    return role in (TimeColumnRole.OTHER, TimeColumnRole.END) or "death" in date.name.lower() or date.name == "dod"


def _infer_late_columns(
    schema: Schema, raw_tables: RawTables, table: Table, columns: list[Column], timing: DateTimingInference
) -> None:
    dates = [column for column in columns if _may_close_rows(table, column)]
    checked_columns = [
        column
        for column in columns
        if column.family in VALUE_FAMILIES
        and schema.get_column_role(table, column) not in ("time", "key")
        and column not in table.key_columns
        and not (column.availability_provenance or column.force_included)
    ]
    if not dates or not checked_columns:
        return
    time_sql = f"{build_visible_at_sql(table.time_column, 'r')}::DOUBLE" if table.time_column else "0.0::DOUBLE"
    from_sql = f"FROM ({build_sample_sql(raw_tables, table, columns)}) r WHERE {time_sql} IS NOT NULL"
    (times,), values = fetch_column_values(
        raw_tables, dict.fromkeys([*dates, *checked_columns], "r"), from_sql, time_sql
    )
    row_indices = _select_independent_rows(times, values, dates)
    times = times[row_indices]
    values = {column: array[row_indices] for column, array in values.items()}
    closings = []
    for date in dates:
        is_open = ~(values[date] <= timing.get_open_threshold(table, date))
        if not is_open.all():
            closings.append(_Closing(date, times if table.time_column else None, values[date], is_open))
    # A status changes at several dates of its row, and is final only after the last.
    closings.sort(key=lambda closing: -np.nanmedian(closing.dates - times))
    for column in checked_columns:
        numbers = values[column].astype(float)
        codes = np.unique(numbers, return_inverse=True)[1]
        for closing in closings:
            if _holds_placeholder_while_open(codes, closing) or _is_delay_function(column, numbers, closing):
                column.available_at = closing.date
                column.availability_provenance = Provenance("inferred", f"written at {closing.date.name}")
                break


def resolve_availability(
    schema: Schema,
    raw_tables: RawTables,
    transferred: dict[Table, list[Column]],
    required_tables: set[Table],
    infer: bool,
) -> None:
    """Infer the availability that is not declared, if `infer` is set, and find every masked column's placeholders."""
    timing = DateTimingInference(schema, raw_tables)
    for table in filter(transferred.__contains__, schema.tables):
        columns = transferred[table]
        if infer and not table.error_message:
            timing.infer_table(table, columns)
            _infer_late_columns(schema, raw_tables, table, columns, timing)
            exclude_late_links(schema, table, required_tables)
        for column in columns:
            if (date := column.available_at) and column.family in VALUE_FAMILIES and not table.error_message:
                threshold = timing.get_open_threshold(table, date)
                column.placeholders = fetch_placeholders(raw_tables, table, column, date, threshold)


def exclude_cells_of_leaky_dates(schema: Schema) -> None:
    """Exclude the columns that were inferred to be masked by a date that leaks, since their absence would leak too."""
    for table in schema.tables:
        for column in table.columns:
            date = column.available_at
            is_inferred = column.availability_provenance and column.availability_provenance.source == "inferred"
            if date and date.exclusion and date.exclusion.source == "inferred" and is_inferred and not column.exclusion:
                column.exclusion = Provenance("inferred", f"the column is written with {date.name}, which was left out")
