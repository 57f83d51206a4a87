"""Detects flags that record whether an entity ever has some event, such as a refund or a second order."""

import numpy as np

from duckrt.leakage.candidates import LeakCandidate
from duckrt.leakage.event_history import EventHistory
from duckrt.leakage.name_heuristics import matches_event_name, matches_status_name

MIN_CLASS_SIZE = 10
MIN_RECALL = 0.9
MIN_EXPECTED_PENDING_COUNT = 5
MIN_DOUBLE_RATIO = 0.2  # of entities with two events to those with one; below it, one event is the rule
MAX_PENDING_RATIO = 0.1  # of observed to expected flagged entities with no event
MIN_DELAY_VARIATION = 0.4  # standard deviation, as a fraction of the mean delay

# These apply if the column is named after the event table.
MIN_NAMED_RECALL = 0.98
MAX_NAMED_PENDING_FRACTION = 0.3


def _estimate_pending_count(delays: np.ndarray, ages: np.ndarray, counts: np.ndarray) -> float:
    """Estimate how many more flagged entities would have no event yet, if the flag had been set in advance.

    Each argument has one element for each flagged entity with events. `delays` runs to the first, and `ages` to the
    end of the data.
    """
    censored_count = (1 - np.searchsorted(np.sort(delays), ages, "right") / len(delays)).sum()
    single_count, double_count = np.bincount(counts.astype(int), minlength=3)[1:3]
    is_random = delays.std() > MIN_DELAY_VARIATION * delays.mean()
    if not is_random or double_count < max(MIN_CLASS_SIZE, MIN_DOUBLE_RATIO * single_count):
        return censored_count
    # Where events come at random, many entities with one event imply some with none (the Chao1 estimator).
    return max(censored_count, single_count**2 / (2 * double_count))


def check_event_flag(candidate: LeakCandidate, history: EventHistory) -> str | None:
    """Return the reason for a finding, or None.

    A category that always leads to an event, as a paid plan leads to a payment, looks like such a flag on old
    entities. But it is also set on entities whose event is still pending, and a flag that the event sets never is.
    """
    column = candidate.column
    if column is None or candidate.is_sum or not candidate.has_low_cardinality:
        return None
    is_named = matches_event_name(column.name, history.table) and (
        matches_status_name(column.name) or not matches_event_name(column.name, candidate.table)
    )
    is_loaded = history.is_complete & (candidate.child_rows.has_visible_rows if candidate.child_rows else True)
    codes = np.unique(candidate.values, return_inverse=True)[1]
    category_sizes = np.bincount(codes, is_loaded)
    entities = history.entity_indices
    visible_at = candidate.visible_at[entities]
    for index, (description, counts, first_time) in enumerate(history.event_subsets):
        is_all_events = index == 0
        has_event = (counts > 0) & is_loaded[entities]
        is_flag_value = 2 * np.bincount(codes[entities], has_event, len(category_sizes)) > category_sizes
        is_match = has_event & is_flag_value[codes[entities]]
        flagged_count = category_sizes[is_flag_value].sum()
        if min(flagged_count, is_loaded.sum() - flagged_count) < MIN_CLASS_SIZE:
            continue
        start_time = np.maximum(visible_at, history.time.min() if is_all_events else history.first_time)[is_match]
        delays = first_time[is_match] - start_time
        recall = is_match.sum() / has_event.sum()
        if recall < MIN_RECALL or np.median(delays) <= 0:
            continue
        pending_count = flagged_count - is_match.sum()
        expected_count = _estimate_pending_count(delays, history.end_time - start_time, counts[is_match])
        has_no_pending = (
            expected_count >= MIN_EXPECTED_PENDING_COUNT and pending_count <= MAX_PENDING_RATIO * expected_count
        )
        # If the latest events were deleted, a flag has pending entities too, and only its name can decide.
        matches_name = is_named and is_all_events and recall >= MIN_NAMED_RECALL
        if has_no_pending or (matches_name and pending_count <= MAX_NAMED_PENDING_FRACTION * flagged_count):
            return f"indicates whether there will ever be {description}"
    return None
