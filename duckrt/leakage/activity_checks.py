"""Detects statuses and scores that were overwritten according to an entity's latest activity.

A value that is fixed at creation has the same relation to the next window's activity at every cutoff, even if no
entity with that value ever stops. A value that was computed at the end of the data has a different one at the last.

Counts have shape (window_length_count, cutoff_count, group_count), with the last cutoff first.
"""

import numpy as np

from duckrt.leakage.candidates import LeakCandidate, LeakValueType
from duckrt.leakage.event_history import EventHistory
from duckrt.leakage.name_heuristics import matches_status_name

MAX_GROUP_VALUES = 4
SCORE_QUANTILES = (0.25, 0.5, 0.75)
MIN_GROUP_FRACTION = 0.05
MIN_COHORT_RATIO = 0.1  # of a group's fraction of the newer entities, or of the older, to its fraction of all
MIN_LIFETIME_VARIATION = 0.3  # standard deviation, as a fraction of the mean lifetime

MIN_AT_RISK_COUNT = 10  # entities with an event in the window before a cutoff
MIN_EXPECTED_COUNT = 10
MAX_OBSERVED_RATIO = 0.35  # to the excess of the expected count over MIN_EXPECTED_COUNT
MAX_EXACT_OBSERVED_RATIO = 0.03
MIN_CONTROL_RATIO = 0.8  # the other entities must not change in the same direction
MAX_STOP_COUNT_RATIO = 3  # of entities that stop in one window to those that stop in the window before

# If the last events were deleted, a group only declines. That suffices if the other entities rarely stop.
MIN_DECLINE_Z_SCORE = 2.5
MIN_RELATIVE_DECLINE = 0.25
MAX_INACTIVE_P_VALUE = 0.002
MAX_INACTIVE_RATIO = 0.05  # of their inactive count to its expectation
MAX_NAMED_INACTIVE_RATIO = 0.3


def _build_groups(candidate: LeakCandidate, history: EventHistory) -> np.ndarray:
    """Return masks (group_count, entity_count) of frequent values, of a quantity's tails, and of their complements."""
    values = candidate.get_aligned_values(history)
    _, codes, counts = np.unique(values, return_inverse=True, return_counts=True)
    groups = codes == np.argsort(-counts, kind="stable")[:MAX_GROUP_VALUES, None]
    if candidate.is_quantity:
        groups = np.vstack([groups, values > np.quantile(values[~np.isnan(values)], SCORE_QUANTILES)[:, None]])
    groups = groups[np.abs(groups.mean(1) - 0.5) <= 0.5 - MIN_GROUP_FRACTION]
    return np.vstack([groups, ~groups])


def _ends_randomly(history: EventHistory, mask: np.ndarray) -> bool:
    """If all activity ends at one age or on one date, a rule ends it, and that rule was known in advance."""
    lifetimes = (history.last_time - history.first_time)[mask]
    return min(lifetimes.std(), history.last_time[mask].std()) > MIN_LIFETIME_VARIATION * lifetimes.mean()


def _detect_drops(at_risk: np.ndarray, outcomes: np.ndarray, max_ratio: float, min_cutoff_count: int) -> np.ndarray:
    """Test whether an outcome is far rarer at the last cutoff than at any earlier one, and only in the group.

    Returns (window_length_count, group_count). The complement of each group is half the groups away.
    """
    is_measurable = at_risk[:, 1:] >= MIN_AT_RISK_COUNT
    # One standard deviation below the pooled earlier rate, and at most that far above any one cutoff's.
    pooled_count = outcomes[:, 1:].sum(1)
    pooled_rate = (pooled_count - np.sqrt(pooled_count)) / at_risk[:, 1:].sum(1)
    upper_bounds = ((outcomes + 1 + np.sqrt(outcomes + 1)) / at_risk)[:, 1:]
    expected = at_risk[:, 0] * np.minimum(pooled_rate, np.where(is_measurable, upper_bounds, np.inf).min(1))
    has_drop = outcomes[:, 0] <= max_ratio * (expected - MIN_EXPECTED_COUNT)
    is_stable = (outcomes[:, 0] >= MIN_CONTROL_RATIO * expected) & (outcomes[:, 0] > 0)
    is_complement_stable = np.roll(is_stable, is_stable.shape[1] // 2, axis=1)
    return has_drop & is_complement_stable & (is_measurable.sum(1) >= min_cutoff_count)


def _detect_declines(at_risk: np.ndarray, retained: np.ndarray) -> np.ndarray:
    """Test whether retention at the last cutoff is below its pooled earlier rate. Returns (group_count,)."""
    earlier_count = at_risk[:, 1:].sum(1)
    rate = retained.sum(1) / at_risk.sum(1)
    standard_error = np.sqrt(rate * (1 - rate) * (1 / at_risk[:, 0] + 1 / earlier_count))
    decline = retained[:, 1:].sum(1) / earlier_count - retained[:, 0] / at_risk[:, 0]
    is_large = decline > np.maximum(MIN_DECLINE_Z_SCORE * standard_error, MIN_RELATIVE_DECLINE * rate)
    return is_large.any(0)


def check_overwritten_status(candidate: LeakCandidate, history: EventHistory, ends_at_anchor: bool) -> str | None:
    """Return the reason for a finding, or None.

    Unless `history` ends at the anchor, the change must be total, so that later rows cannot cause a chance finding.
    """
    is_masked = candidate.column and candidate.column.available_at
    if is_masked or candidate.is_sum or candidate.value_type is LeakValueType.LINK:
        return None
    groups = _build_groups(candidate, history)
    at_risk, retained, stopped = history.retention_indicators @ groups.T.astype(np.float32)
    max_ratio = MAX_OBSERVED_RATIO if ends_at_anchor else MAX_EXACT_OBSERVED_RATIO
    # A site that closes or a product that is withdrawn also empties a group, but all at once.
    stops_gradually = stopped[:, 0] <= MAX_STOP_COUNT_RATIO * stopped[:, 1]
    has_emptied = _detect_drops(at_risk, retained, max_ratio, 1) & stops_gradually
    # Early dropout makes the first cutoff unrepresentative, so a rise in retention needs two.
    has_no_dropout = _detect_drops(at_risk, at_risk - retained, max_ratio, 2)
    is_leak = (has_emptied | has_no_dropout).any(0)

    if ends_at_anchor:
        is_inactive = history.inactivity_p_value < MAX_INACTIVE_P_VALUE
        is_named = matches_status_name((candidate.column or candidate.table).name)
        expected = (~groups).sum(1) * is_inactive.mean()
        limit = (MAX_NAMED_INACTIVE_RATIO if is_named else MAX_INACTIVE_RATIO) * expected
        rarely_stops = (expected >= MIN_EXPECTED_COUNT) & ((~groups & is_inactive).sum(1) <= limit)
        is_leak |= rarely_stops & _detect_declines(at_risk, retained)

    for group in groups[is_leak]:
        # A cohort's retention changes with its age, although no value was overwritten.
        is_newer = history.first_time >= np.median(history.first_time)
        spans_cohorts = min(group[is_newer].mean(), group[~is_newer].mean()) >= MIN_COHORT_RATIO * group.mean()
        if spans_cohorts and _ends_randomly(history, group):
            return f"depends on whether there are {history.table.name} rows at the end of the data"
    return None
