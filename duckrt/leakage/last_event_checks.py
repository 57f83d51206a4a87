"""Detects columns that were computed from an entity's last event: its date, its age or its values.

A `check_*` function returns the reason for a finding, or None. `mask` has shape (entity_count,) and selects the
entities of `history` to compare; `values` holds the candidate's values for those entities.
"""

import numpy as np

from duckrt.common.association import compute_rank_correlation
from duckrt.common.timestamps import MICROS_PER_DAY
from duckrt.leakage.candidates import LeakCandidate, LeakValueType
from duckrt.leakage.event_history import EventHistory
from duckrt.leakage.name_heuristics import matches_end_date_name
from duckrt.leakage.statistical_tests import (
    MIN_ROW_COUNT,
    FunctionTest,
    count_distinct,
    find_mode,
    is_binned_function,
    is_monotonic_function,
)
from duckrt.schema.model import Column
from duckrt.schema.types import TypeFamily

MIN_LAST_TO_FIRST_RATIO = 3  # of matches with the last event's time to matches with the first event's

# The date of the last event
MIN_POPULATED_FRACTION = 0.9
MIN_DATE_COUNT = 5
MIN_AFTER_FIRST_EVENT_FRACTION = 0.5
TOLERANCES_PER_SPAN = 20  # a time span is measurable if it is this many times the matching tolerance
MIN_DATE_MATCH_FRACTION = 0.9
MAX_FIRST_DATE_MATCH_FRACTION = 0.7
MIN_OFFSET_MATCH_FRACTION = 0.25
MIN_BOUND_DATE_COUNT = 20
MIN_AFTER_LAST_EVENT_FRACTION = 0.97
MAX_BOUND_FIRST_MATCH_FRACTION = 0.5
MIN_LIFETIME_CORRELATION = 0.5

# Days since the last event
RECENCY_TOLERANCE = 1.01 * MICROS_PER_DAY
MIN_RECENCY_MATCH_COUNT = 2 * MIN_ROW_COUNT
MIN_RECENCY_MATCH_FRACTION = 0.05
MAX_FIRST_TIME_CORRELATION = 0.85

# A value of the last event
MIN_CHANGED_ENTITY_COUNT = 20
MIN_KEY_MATCH_FRACTION = 0.2
MIN_VALUE_MATCH_FRACTION = 0.85
MIN_LAST_TO_FIRST_VALUE_RATIO = 5
MIN_LAST_TO_CHANCE_RATIO = 1.4


def _match_modal_offset(times: np.ndarray, event_times: np.ndarray, width: float) -> np.ndarray:
    """Mask the rows whose offset from `event_times` is in the most common interval of `width`."""
    offsets = times - event_times
    return np.abs(offsets - find_mode(offsets, width)) <= width / 2


def _choose_date_tolerance(dates: np.ndarray, first_time: np.ndarray, last_time: np.ndarray) -> float:
    has_day_resolution = count_distinct(dates % MICROS_PER_DAY) == 1 or count_distinct(last_time % MICROS_PER_DAY) == 1
    if has_day_resolution:
        return MICROS_PER_DAY
    return min(MICROS_PER_DAY, float(np.median(last_time - first_time)) / TOLERANCES_PER_SPAN)


def check_last_event_date(candidate: LeakCandidate, history: EventHistory, mask: np.ndarray) -> str | None:
    """Detect a date that the last event sets. Masking it until it has passed would reveal that more events follow."""
    assert candidate.column
    dates = candidate.get_aligned_values(history)
    is_populated = (~np.isnan(dates)).mean() >= MIN_POPULATED_FRACTION
    mask = mask & (dates <= history.end_time + MICROS_PER_DAY)
    dates = dates[mask]
    first_time = history.first_time[mask]
    last_time = history.last_time[mask]
    if len(dates) < MIN_DATE_COUNT or (dates >= first_time).mean() < MIN_AFTER_FIRST_EVENT_FRACTION:
        return None
    is_end_date = matches_end_date_name(candidate.table, candidate.column)
    if is_end_date and (candidate.is_event_attribute or not is_populated):
        return None

    tolerance = _choose_date_tolerance(dates, first_time, last_time)
    last_match_count = int(_match_modal_offset(dates, last_time, tolerance).sum())
    first_match_count = int(_match_modal_offset(dates, first_time, tolerance).sum())
    match_fraction = (np.abs(dates - last_time) <= tolerance).mean()
    equals_last_time = (
        match_fraction >= MIN_DATE_MATCH_FRACTION and first_match_count <= MAX_FIRST_DATE_MATCH_FRACTION * len(dates)
    )
    has_constant_offset = (
        last_match_count >= max(MIN_ROW_COUNT, MIN_OFFSET_MATCH_FRACTION * len(dates))
        and last_match_count >= MIN_LAST_TO_FIRST_RATIO * first_match_count
        and np.ptp(last_time) > TOLERANCES_PER_SPAN * tolerance
        and np.median(dates - last_time) >= -tolerance
    )
    may_track_activity = is_populated and not is_end_date
    if equals_last_time or (may_track_activity and has_constant_offset):
        return f"is set by the last {history.table.name} row, so masking it would reveal later rows"

    # An upper bound on the event times, such as the last login in a database that stores only orders.
    if (
        may_track_activity
        and not candidate.is_event_attribute
        and candidate.column is not candidate.table.time_column
        and len(dates) >= MIN_BOUND_DATE_COUNT
        and (dates >= last_time).mean() >= MIN_AFTER_LAST_EVENT_FRACTION
        and first_match_count < MAX_BOUND_FIRST_MATCH_FRACTION * len(dates)
        and compute_rank_correlation(dates - first_time, last_time - first_time) > MIN_LIFETIME_CORRELATION
    ):
        return f"is an upper bound on the times of {history.table.name} rows, so masking it would reveal later rows"
    return None


def _is_recency_in_days(values: np.ndarray, first_time: np.ndarray, last_time: np.ndarray) -> bool:
    """Test whether `values` counts the days from the last event to one fixed date, at least for inactive entities."""
    times = -values * MICROS_PER_DAY
    is_match = _match_modal_offset(times, last_time, RECENCY_TOLERANCE)
    match_count = is_match.sum()
    if match_count < max(MIN_RECENCY_MATCH_COUNT, MIN_RECENCY_MATCH_FRACTION * len(values)):
        return False
    if count_distinct(values[is_match].round()) < MIN_RECENCY_MATCH_COUNT:
        return False
    offsets = times - last_time
    deviations = np.abs(offsets - np.median(offsets[is_match]))
    near_miss_count = (np.abs(deviations - 2 * RECENCY_TOLERANCE) <= RECENCY_TOLERANCE).sum()
    first_match_count = _match_modal_offset(times, first_time, RECENCY_TOLERANCE).sum()
    return match_count >= max(near_miss_count, MIN_LAST_TO_FIRST_RATIO * first_match_count)


def _find_copied_column(
    candidate_column: Column, history: EventHistory, values: np.ndarray, mask: np.ndarray
) -> Column | None:
    """Return the event column whose last value `values` equals."""
    is_text = candidate_column.family is TypeFamily.TEXT
    for column in history.rows.values:
        if column is candidate_column or (column.family is TypeFamily.TEXT) != is_text:
            continue
        event_values = history.get_event_values(column)
        first_values = event_values[history.first_event_indices][mask]
        last_values = event_values[history.last_event_indices][mask]
        has_changed = (first_values != last_values) & ~np.isnan(first_values + last_values)
        if has_changed.sum() < MIN_CHANGED_ENTITY_COUNT:
            continue
        # A predictor of the entity's typical value matches the first event as often as the last.
        matches_last = (values == last_values)[has_changed]
        matches_first = (values == first_values)[has_changed]
        min_fraction = MIN_KEY_MATCH_FRACTION if column in history.table.key_columns else MIN_VALUE_MATCH_FRACTION
        if matches_last.mean() < max(min_fraction, MIN_LAST_TO_FIRST_VALUE_RATIO * matches_first.mean()):
            continue
        chance_fraction = (np.roll(values, 1) == last_values)[has_changed].mean()
        is_varied = count_distinct(last_values[has_changed][matches_last]) > 1
        if is_varied and matches_last.mean() >= MIN_LAST_TO_CHANCE_RATIO * chance_fraction:
            return column
    return None


def check_last_event_function(candidate: LeakCandidate, history: EventHistory, mask: np.ndarray) -> str | None:
    """Detect a copy of a value of the last event, or a function of its date. Chance cannot pass these tests."""
    if candidate.is_sum:
        return None
    values = candidate.get_aligned_values(history)[mask]
    if candidate.column and (column := _find_copied_column(candidate.column, history, values, mask)):
        return f"equals the last {history.rows.column_names[column]}, which is written later"
    if candidate.value_type is LeakValueType.LINK:
        return None
    first_time = history.first_time[mask]
    last_time = history.last_time[mask]
    tests: list[FunctionTest] = [is_monotonic_function] if candidate.is_quantity else []
    if candidate.has_low_cardinality:
        tests.append(is_binned_function)
    # If lifetimes are short, a cohort or a sign-up year fits the last event as well as the first.
    is_function = (
        any(test(values, last_time // MICROS_PER_DAY) for test in tests)
        and abs(compute_rank_correlation(values, first_time)) < MAX_FIRST_TIME_CORRELATION
    )
    if is_function or (candidate.is_quantity and _is_recency_in_days(values, first_time, last_time)):
        return f"is a function of the date of the last {history.table.name} row"
    return None
