"""Detects columns that aggregate an entity's events (counts, sums, means, maxima), or are functions of an aggregate.

A `check_*` function returns the reason for a finding, or None. `mask` has shape (entity_count,) and selects the
entities of `history` to compare; `values` holds the candidate's values for those entities.
"""

import numpy as np

from duckrt.common.association import compute_rank_correlation
from duckrt.common.timestamps import MICROS_PER_DAY
from duckrt.leakage.candidates import LeakCandidate, LeakValueType
from duckrt.leakage.event_history import EventHistory, EventTotal
from duckrt.leakage.name_heuristics import matches_total_name
from duckrt.leakage.statistical_tests import (
    MAX_DISCRETE_VALUE_COUNT,
    MAX_SQUARED_Z_SCORE,
    MIN_ROW_COUNT,
    FunctionTest,
    compute_dispersion_ratio,
    count_distinct,
    has_exact_matches,
    is_binned_function,
    is_monotonic_function,
)

UNIT_SCALES = (1, 0.01, 100)  # between cents and whole currency units
INTEGER_TOLERANCE = 0.5  # a column with a larger rounding tolerance holds only integers

# Exact matches
MIN_WINDOW_MATCH_FRACTION = 0.5
MIN_WINDOW_MATCH_RATIO = 2  # of matches in the latest window to matches in the preceding one
MIN_STANDARD_ERROR_RATIO = 4  # of a mean's standard error to the rounding tolerance
MIN_MAXIMUM_MATCH_FRACTION = 0.5
MIN_COUNT_MATCH_FRACTION = 0.9
MIN_MASKED_COUNT_MATCH_FRACTION = 0.8

# Functions of a total
MAX_STRUCTURAL_ZERO_P_VALUE = 0.02
MAX_EARLY_TOTAL_CORRELATION = 0.95
MAX_INACTIVE_P_VALUE = 0.003
MIN_FUNCTION_CORRELATION = 0.3
MIN_FUNCTION_ENTITY_COUNT = 13

# Approximate totals
MIN_APPROXIMATE_ENTITY_COUNT = 20
MIN_NAMED_CORRELATION = 0.5
MIN_UNNAMED_CORRELATION = 0.8
MIN_UNNAMED_ENTITY_COUNT = 60
MIN_DISTINCT_TIME_COUNT = 5
MIN_DISPERSION_CARDINALITY = 15
MIN_ALTERNATING_SUM_DISPERSION = 0.6  # events below this are periodic, and have no noise to reproduce
MAX_TOTAL_DISPERSION = 0.25
MAX_RETAINED_FRACTION_DISPERSION = 0.55
MIN_UPPER_BOUND_FRACTION = 0.99
MIN_MEDIAN_RETAINED_FRACTION = 0.4
RECENT_TIME_QUANTILE = 0.7
EXCESS_TOLERANCE = 0.01
MAX_MEDIAN_EXCESS_RATIO = 1.5
MIN_EXCESS_CORRELATION = 0.4
MIN_AGE_CORRELATION = 0.5
MAX_EXCESS_AGE_CORRELATION_RATIO = 0.5

# Functions of another leak
MAX_SOURCE_LEAKS = 8
MAX_RATIO_TOLERANCE = 0.1


def _select_function_tests(candidate: LeakCandidate) -> list[FunctionTest]:
    tests: list[FunctionTest] = [is_monotonic_function] if candidate.is_quantity else []
    if candidate.has_low_cardinality and candidate.column:
        tests.append(is_binned_function)
    return tests


def _find_equal_aggregate(
    candidate: LeakCandidate, history: EventHistory, values: np.ndarray, mask: np.ndarray
) -> str | None:
    """Return the description of the first aggregate that `values` equals."""
    tolerance = candidate.rounding_tolerance
    is_integer = tolerance > INTEGER_TOLERANCE
    for index, total in enumerate(history.totals):
        # Total 0 is the event count, which has no unit.
        scales = UNIT_SCALES if index and candidate.cardinality > MAX_DISCRETE_VALUE_COUNT else (1,)
        if any(has_exact_matches(values, total.values[mask] * scale, tolerance) for scale in scales):
            return total.description
    if is_integer:
        for description, counts in history.integer_aggregates:
            if has_exact_matches(values, counts[mask], tolerance):
                return description
    if candidate.is_sum:
        return None
    if (is_integer or (values == 0).any()) and (window := _find_equal_window_total(history, values, mask, tolerance)):
        return window
    for description, mean, standard_error in history.means:
        is_noisy = standard_error[mask] > MIN_STANDARD_ERROR_RATIO * tolerance
        if has_exact_matches(values[is_noisy], mean[mask][is_noisy], tolerance):
            return description
    for description, maximum in history.maxima:
        match_fraction = (np.abs(values - maximum[mask]) <= tolerance).mean()
        if match_fraction > MIN_MAXIMUM_MATCH_FRACTION and has_exact_matches(values, maximum[mask], tolerance):
            return description
    return None


def _find_equal_window_total(
    history: EventHistory, values: np.ndarray, mask: np.ndarray, tolerance: float
) -> str | None:
    is_nonzero = values != 0
    min_match_count = MIN_WINDOW_MATCH_FRACTION * np.count_nonzero(values)
    for description, latest, preceding in history.window_totals:
        # A monthly fee equals the payments of the last month, but also those of every other month.
        latest_match_count = (np.abs(values - latest[mask]) <= tolerance)[is_nonzero].sum()
        preceding_match_count = (np.abs(values - preceding[mask]) <= tolerance)[is_nonzero].sum()
        is_specific = latest_match_count >= max(min_match_count, MIN_WINDOW_MATCH_RATIO * preceding_match_count)
        if is_specific and has_exact_matches(values, latest[mask], tolerance):
            return description
    return None


def _find_structural_zeros(history: EventHistory, total: EventTotal) -> np.ndarray:
    """Mask the entities whose `total` is 0, if they have too many events for that to be chance, as on a free plan."""
    nonzero_counts = history.sum_by_entity(total.weights != 0)
    is_zero = nonzero_counts == 0
    nonzero_rate = (nonzero_counts - 1)[~is_zero].sum() / max((history.event_count - 1)[~is_zero].sum(), 1)
    p_values = (1 - nonzero_rate) ** history.event_count[is_zero]
    is_structural = is_zero.any() and np.median(p_values) < MAX_STRUCTURAL_ZERO_P_VALUE
    return is_zero & is_structural


def _is_function_of_total(candidate: LeakCandidate, history: EventHistory, mask: np.ndarray, total: EventTotal) -> bool:
    """Test whether `candidate` is a rank, a logarithm or a bin of `total`.

    A column that sets a constant rate or price is not: it fits the early events equally well.
    """
    mask = mask & ~_find_structural_zeros(history, total)
    if not mask.any():
        return False
    values = candidate.get_aligned_values(history)[mask]
    total_values = total.values[mask]
    for test in _select_function_tests(candidate):
        if not test(values, total_values):
            continue
        early_total = history.sum_by_entity(total.weights * (history.time < np.median(history.time)))[mask]
        first_weight = total.weights[history.first_event_indices][mask]
        if (
            test is is_binned_function
            and compute_rank_correlation(total_values, early_total) > MAX_EARLY_TOTAL_CORRELATION
        ):
            return False
        return not (test(values, early_total) or test(values, first_weight))
    return False


def _is_small_count(candidate: LeakCandidate, history: EventHistory, mask: np.ndarray) -> bool:
    """Match a count where most entities have 0 or 1 events, too few distinct values for `has_exact_matches`."""
    if candidate.value_type is not LeakValueType.NUMBER or (history.event_count == 1).sum() < MIN_ROW_COUNT:
        return False
    is_match = candidate.get_aligned_values(history) == history.event_count
    return bool(
        is_match.mean() >= MIN_COUNT_MATCH_FRACTION and is_match[mask].mean() >= MIN_MASKED_COUNT_MATCH_FRACTION
    )


def check_exact_aggregate(candidate: LeakCandidate, history: EventHistory, mask: np.ndarray) -> str | None:
    """Run the tests that a valid feature cannot pass by chance, whichever rows are added."""
    if _is_small_count(candidate, history, mask):
        return f"equals {history.totals[0].description}, including later rows"
    values = candidate.get_aligned_values(history)[mask]
    if candidate.is_quantity and (description := _find_equal_aggregate(candidate, history, values, mask)):
        return f"equals {description}, including later rows"
    if candidate.is_sum or not (candidate.is_quantity or candidate.has_low_cardinality):
        return None

    # If later rows were deleted, the totals of inactive entities are still complete.
    inactive_mask = mask & (history.inactivity_p_value < MAX_INACTIVE_P_VALUE)
    masks = [subset for subset in (mask, inactive_mask) if subset.sum() >= MIN_FUNCTION_ENTITY_COUNT]
    if candidate.value_type is LeakValueType.CATEGORY:
        totals = history.totals  # categories are unordered, so their rank correlation is meaningless
    else:
        correlated = history.find_correlated_totals(values, mask)
        totals = [total for total, correlation in correlated if correlation > MIN_FUNCTION_CORRELATION]
    for total in totals:
        if any(_is_function_of_total(candidate, history, subset, total) for subset in masks):
            return f"is a function of {total.description}, including later rows"
    return None


def _reproduces_sampling_noise(history: EventHistory, values: np.ndarray, mask: np.ndarray, total: EventTotal) -> bool:
    """Test whether `values` fits the realized `total`. A valid feature can fit only its expectation."""
    variances = history.sum_by_entity(total.weights**2)[mask]
    is_frequent = (history.distinct_time_count[mask] >= MIN_DISTINCT_TIME_COUNT) & (variances > 0)
    values = values[is_frequent]
    if len(values) < MIN_UNNAMED_ENTITY_COUNT or count_distinct(values) < MIN_DISPERSION_CARDINALITY:
        return False
    variances = variances[is_frequent]
    total_values = total.values[mask][is_frequent]
    squared_z_scores = history.compute_alternating_sum(total)[mask][is_frequent] ** 2 / variances
    if np.minimum(squared_z_scores, MAX_SQUARED_Z_SCORE).mean() < MIN_ALTERNATING_SUM_DISPERSION:
        return False
    if compute_dispersion_ratio(total_values, variances, np.argsort(values, kind="stable")) < MAX_TOTAL_DISPERSION:
        return True

    # If later rows were deleted, the remaining fraction of a total depends only on the entity's age.
    if values.min() <= 0 or (values >= total_values).mean() < MIN_UPPER_BOUND_FRACTION:
        return False
    retained_fractions = total_values / values
    if np.median(retained_fractions) < MIN_MEDIAN_RETAINED_FRACTION:
        return False
    age_order = np.argsort(history.first_time[mask][is_frequent], kind="stable")
    dispersion = compute_dispersion_ratio(retained_fractions, variances / values**2, age_order)
    return dispersion < MAX_RETAINED_FRACTION_DISPERSION


def _includes_deleted_events(history: EventHistory, values: np.ndarray, mask: np.ndarray, total: EventTotal) -> bool:
    """Test whether `values` grows with the entity's age, and exceeds `total` in proportion to its recent events."""
    if len(values) < MIN_UNNAMED_ENTITY_COUNT:
        return False
    total_values = total.values[mask]
    is_recent = history.time > np.quantile(history.time, RECENT_TIME_QUANTILE)
    recent_total = history.sum_by_entity(total.weights * is_recent)[mask]
    for scale in UNIT_SCALES:
        excess = values / scale - total_values
        is_upper_bound = (excess > -EXCESS_TOLERANCE).mean() >= MIN_UPPER_BOUND_FRACTION
        if is_upper_bound and np.median(excess) < MAX_MEDIAN_EXCESS_RATIO * np.median(total_values):
            rate = np.maximum(recent_total, np.median(np.abs(recent_total)) / 2 + 1e-9)
            age = -history.first_time[mask]
            age_correlation = compute_rank_correlation(values / rate, age)
            excess_age_correlation = compute_rank_correlation(excess / rate, age)
            return (
                compute_rank_correlation(excess, recent_total) > MIN_EXCESS_CORRELATION
                and age_correlation > MIN_AGE_CORRELATION
                and abs(excess_age_correlation) < MAX_EXCESS_AGE_CORRELATION_RATIO * age_correlation
            )
    return False


def check_approximate_aggregate(candidate: LeakCandidate, history: EventHistory, mask: np.ndarray) -> str | None:
    """Run the statistical tests. `history` must end at the anchor, so that later rows cannot change the result."""
    values = candidate.get_aligned_values(history)[mask]
    if not candidate.is_quantity or candidate.is_sum or candidate.column is None:
        return None
    if len(values) < MIN_APPROXIMATE_ENTITY_COUNT:
        return None
    for total, correlation in history.find_correlated_totals(values, mask):
        is_leak = correlation >= MIN_NAMED_CORRELATION and matches_total_name(candidate.column, history.table)
        if not is_leak and correlation >= MIN_UNNAMED_CORRELATION:
            tests = (_reproduces_sampling_noise, _includes_deleted_events)
            is_leak = any(test(history, values, mask, total) for test in tests)
        if is_leak:
            return f"approximates {total.description}, including later rows"
    return None


def find_source_leak(candidate: LeakCandidate, leaks: list[LeakCandidate]) -> LeakCandidate | None:
    """Return the one of `leaks` that `candidate` is a function or a ratio of. This needs no event rows."""
    if candidate.value_type not in (LeakValueType.NUMBER, LeakValueType.CATEGORY):
        return None
    if candidate.column is None or candidate.is_sum:
        return None
    ordered_types = (LeakValueType.NUMBER, LeakValueType.DATE)
    sources = [leak for leak in leaks if leak.column and leak.value_type in ordered_types and not leak.is_sum]
    sources = sources[:MAX_SOURCE_LEAKS]
    tests = _select_function_tests(candidate)
    for source in sources:
        is_present = ~np.isnan(candidate.values + source.values)
        values = candidate.values[is_present]
        source_values = source.values[is_present]
        if source.value_type is LeakValueType.DATE:
            source_values = source_values // MICROS_PER_DAY
        if any(test(values, source_values) for test in tests):
            return source
        may_be_ratio = candidate.is_quantity and candidate.rounding_tolerance < MAX_RATIO_TOLERANCE
        if not may_be_ratio or source.value_type is not LeakValueType.NUMBER:
            continue
        for divisor in sources:
            divisor_values = divisor.values[is_present]
            ratios = source_values / divisor_values
            is_valid = np.isfinite(ratios) & (divisor_values > 1)
            if has_exact_matches(values[is_valid], ratios[is_valid], candidate.rounding_tolerance):
                return source
    return None
