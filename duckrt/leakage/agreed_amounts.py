"""Recognizes amounts that are fixed in advance, which the aggregate checks would mistake for totals of later events."""

import numpy as np

from duckrt.common.association import compute_ranks
from duckrt.leakage.candidates import LeakCandidate, LeakValueType
from duckrt.leakage.event_history import EventHistory, EventTotal
from duckrt.leakage.statistical_tests import MIN_ROW_COUNT, count_distinct, find_mode

PROPORTIONALITY_TOLERANCE = 0.01  # of the logarithm of a value's ratio to a total
MIN_SETTLED_FRACTION = 0.05
MIN_OUTSTANDING_FRACTION = 0.02
MIN_UNSTARTED_FRACTION = 0.25  # entities with a value and no events, relative to those with events
NEWEST_ENTITY_QUANTILE = 0.85
MAX_NEWEST_RANK_Z_SCORE = 3
MAX_SPLIT_SLOPE = 0.4  # of log(total) on log(event count); it is 1 for a sum of independent amounts
SLOPE_MARGIN = 3  # standard errors
MAX_INSTALLMENT_VARIATION = 0.15  # mean absolute change between consecutive amounts or gaps, relative to their size
MIN_FIRST_MATCH_FRACTION = 0.9
MAX_TERM_DENSITY = 0.6  # of distinct event counts to their range


def _is_constant_within_entities(values: np.ndarray, group_index: np.ndarray) -> bool:
    is_same_entity = np.diff(group_index) == 0
    relative_changes = np.abs(np.diff(values) / values[1:])[is_same_entity]
    return len(relative_changes) >= MIN_ROW_COUNT and np.minimum(relative_changes, 1).mean() < MAX_INSTALLMENT_VARIATION


def _is_agreed_total(candidate: LeakCandidate, history: EventHistory, total: EventTotal) -> bool:
    """Test whether the events add up to `candidate`, as payments do to a principal, and not the reverse."""
    values = candidate.get_aligned_values(history)
    log_ratios = np.log(values / total.values)
    is_valid = np.isfinite(log_ratios)
    if is_valid.sum() < MIN_ROW_COUNT:
        return False
    excess = log_ratios - find_mode(log_ratios[is_valid], PROPORTIONALITY_TOLERANCE)
    is_settled = np.abs(excess) <= PROPORTIONALITY_TOLERANCE
    if is_settled.sum() < max(MIN_ROW_COUNT, MIN_SETTLED_FRACTION * len(values)):
        return False

    # A running total is 0 or NULL before the first event, and equals the total so far on entities in progress.
    has_no_events = history.is_complete.copy()
    has_no_events[history.entity_indices] = False
    is_set = candidate.values[has_no_events] > 0
    if (~is_set).sum() > is_set.sum():
        return False
    if is_set.sum() >= max(MIN_ROW_COUNT, MIN_UNSTARTED_FRACTION * len(values)):
        return True
    outstanding_count = is_set.sum() + (excess > PROPORTIONALITY_TOLERANCE).sum()
    has_outstanding = outstanding_count >= MIN_OUTSTANDING_FRACTION * len(values)

    counts = history.event_count[is_settled]
    is_later_event = np.diff(history.group_index, prepend=-1) == 0
    gaps = np.diff(history.time, prepend=0)[is_later_event]
    is_periodic = _is_constant_within_entities(gaps, history.group_index[is_later_event])
    if is_periodic and _is_constant_within_entities(total.weights, history.group_index):
        return has_outstanding or count_distinct(counts) <= MAX_TERM_DENSITY * (np.ptp(counts) + 1)
    if count_distinct(counts) == 1:
        return False
    # An amount that is split into more parts is not larger for it.
    (slope, _), covariance = np.polyfit(np.log(counts), np.log(np.abs(total.values[is_settled])), 1, cov=True)
    return slope < MAX_SPLIT_SLOPE and slope + SLOPE_MARGIN * np.sqrt(covariance[0, 0]) < 1


def is_agreed_amount(candidate: LeakCandidate, history: EventHistory) -> bool:
    """Detect a loan's principal or term, or an invoice's amount. It ends up equal to a total, but precedes it."""
    values = candidate.get_aligned_values(history)
    is_present = ~np.isnan(values)
    if candidate.value_type is not LeakValueType.NUMBER or candidate.is_sum or not is_present.any():
        return False
    # A total that was still growing when it was computed is smaller on the newest entities.
    first_time = history.first_time[is_present]
    newest_ranks = compute_ranks(values[is_present])[first_time >= np.quantile(first_time, NEWEST_ENTITY_QUANTILE)]
    uniform_variance = 1 / 12
    if (0.5 - newest_ranks.mean()) > MAX_NEWEST_RANK_Z_SCORE * np.sqrt(uniform_variance / len(newest_ranks)):
        return False
    return any(_is_agreed_total(candidate, history, total) for total in history.totals)


def equals_first_event(candidate: LeakCandidate, histories: list[EventHistory]) -> bool:
    """Detect an installment: it equals a leaking sum divided by a leaking count, but the first event shows it too."""
    return any(
        np.isclose(candidate.get_aligned_values(history), total.weights[history.first_event_indices]).mean()
        >= MIN_FIRST_MATCH_FRACTION
        for history in histories
        for total in history.totals[1:]
    )
