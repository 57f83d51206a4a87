"""Point processes for event tables. Each function returns [events] actor rows and [events] times, unsorted."""

import numpy as np

from duckrt.pretraining.synthetic.entities import Entities, Trait
from duckrt.pretraining.synthetic.state import GeneratorState

MIN_CONTEST_COUNT = 25
MAX_CONTEST_COUNT = 1500
MILESTONE_COUNT = 20


def sample_action_times(state: GeneratorState, actors: Entities, row_count: int) -> tuple[np.ndarray, np.ndarray]:
    """Sample about `row_count` events at each actor's time-varying rate, optionally with follow-up bursts."""
    rng = state.rng
    actor_count = len(actors)
    table_affinity = rng.lognormal(0, rng.uniform(0, 0.9), actor_count)
    if state.sample_bernoulli(0.25):
        table_affinity *= (rng.random(actor_count) < rng.uniform(0.2, 0.8)) + 1e-3
    weights = actors.event_rate ** rng.uniform(0.6, 1.1) * table_affinity  # [periods, actors]
    # Cap each actor's fraction of the events, so that no single actor dominates the table.
    actor_totals = weights.sum(axis=0) + 1e-9
    weights *= np.minimum(1, max(0.03, 3 / actor_count) * actor_totals.sum() / actor_totals)
    mean_follow_up_count = state.sample_log_uniform(0.1, 3) * state.sample_bernoulli(0.45)
    # In some tables, actors have an event at their arrival time.
    arrival_rows = np.flatnonzero(actors.arrival_times > 0)[:: 1 + 3 * actor_count // row_count]
    if not state.sample_bernoulli(0.4):
        arrival_rows = arrival_rows[:0]

    cumulative_weights = np.cumsum(weights, dtype=np.float64)
    event_count = max(int(row_count / (1 + mean_follow_up_count)) - len(arrival_rows), row_count // 8)
    flat_indices = np.searchsorted(cumulative_weights, np.sort(rng.random(event_count)) * cumulative_weights[-1])
    periods, rows = np.divmod(flat_indices, actor_count)
    start_times = np.maximum(periods, actors.arrival_times[rows])
    times = start_times + rng.random(event_count) * (periods + 1 - start_times)
    rows = np.r_[rows, arrival_rows]
    times = np.r_[times, actors.arrival_times[arrival_rows]]

    follow_up_counts = rng.geometric(1 / (1 + mean_follow_up_count), len(rows)) - 1
    trigger_indices = np.repeat(np.arange(len(rows)), follow_up_counts)
    delays = rng.lognormal(np.log(state.sample_log_uniform(0.002, 0.5)), 1.2, len(trigger_indices))
    return np.r_[rows, rows[trigger_indices]], np.r_[times, times[trigger_indices] + delays]


def sample_recurring_times(state: GeneratorState, actors: Entities, row_count: int) -> tuple[np.ndarray, np.ndarray]:
    """Sample about `row_count` events at a regular interval for each actor, as for subscriptions or wages."""
    rng = state.rng
    actor_count = len(actors)
    tenure = np.minimum(actors.churn_times, state.period_count) - actors.arrival_times
    interval_options = [
        np.ones(actor_count),
        rng.choice([1.0, 3.0, 12.0], actor_count, p=[0.6, 0.25, 0.15]),
        np.exp(-0.5 * actors.traits[:, Trait.ACTIVITY]),
    ]
    intervals = interval_options[rng.integers(len(interval_options))]
    intervals = intervals * (tenure / intervals).sum() / row_count
    event_counts = np.ceil(tenure / intervals).astype(np.int64)
    rows = np.repeat(np.arange(actor_count), event_counts)
    sequence_numbers = np.arange(len(rows)) - np.repeat(np.cumsum(event_counts) - event_counts, event_counts)
    jitter = rng.choice([0, 0.03, 0.2]) * np.abs(rng.standard_normal(len(rows)))
    phases = np.where(actors.arrival_times > 0, 0, rng.random(actor_count) * state.sample_bernoulli(0.7))
    cycles = phases[rows] + sequence_numbers + jitter
    # Some actors change their interval once, so that their mean interval differs from their current one.
    cycles_since_change = np.maximum(cycles - (rng.random(actor_count) * event_counts)[rows], 0)
    relative_changes = rng.choice([-0.5, 0.5, 1, 2], actor_count) * (rng.random(actor_count) < rng.uniform(-0.3, 1.3))
    times = actors.arrival_times[rows] + (cycles + relative_changes[rows] * cycles_since_change) * intervals[rows]
    is_kept = actors.is_active[state.get_period(times), rows] & (rng.random(len(rows)) > rng.uniform(-0.1, 0.15))
    return rows[is_kept], times[is_kept]


def sample_contest_schedule(
    state: GeneratorState, actors: Entities, entry_count: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return [entries] actor rows, [entries] contest rows and [contests] times, for about `entry_count` entries."""
    rng = state.rng
    rate_exponent = rng.uniform(0, 1.2)
    attendance = actors.is_active * np.minimum(1, rng.uniform(0.5, 1.3) * (actors.event_rate + 1e-9) ** rate_exponent)
    entries_per_contest = max(attendance.sum(axis=1).mean(), 1)
    contest_count = int(np.clip(entry_count / entries_per_contest, MIN_CONTEST_COUNT, MAX_CONTEST_COUNT))
    jitter = rng.choice([0.0, 0.8]) * rng.random(contest_count)
    times = (np.arange(contest_count) + jitter) * state.period_count / contest_count
    if state.sample_bernoulli(0.5) and contest_count > 3 * state.period_count / state.cycle_length:
        # Compress each cycle's contests toward its start, which leaves an off-season.
        times -= times % state.cycle_length * rng.uniform(0.15, 0.5)
    attendance = attendance[state.get_period(times)] * (actors.arrival_times <= times[:, None])  # [contests, actors]
    attendance *= min(1, entry_count / max(attendance.sum(), 1))
    contest_rows, actor_rows = np.nonzero(rng.random(attendance.shape, dtype=np.float32) < attendance)
    return actor_rows, contest_rows, times


def sample_churn_event_times(state: GeneratorState, actors: Entities) -> tuple[np.ndarray, np.ndarray]:
    """Sample one event, such as a cancellation, for most of the actors that churn."""
    rng = state.rng
    rows = np.flatnonzero(np.isfinite(actors.churn_times) & (rng.random(len(actors)) < rng.uniform(0.5, 1.2)))
    return rows, actors.churn_times[rows] + rng.exponential(state.sample_log_uniform(0.05, 1), len(rows))


def sample_milestone_times(
    state: GeneratorState, actor_rows: np.ndarray, times: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Sample an event, such as a badge, where an actor's running count of the given events reaches a threshold."""
    rng = state.rng
    order = np.lexsort((times, actor_rows))
    actor_rows = actor_rows[order]
    times = times[order]
    running_counts = np.arange(len(actor_rows)) - np.searchsorted(actor_rows, actor_rows) + 1
    thresholds = np.ceil(rng.integers(1, 5) * rng.uniform(1.5, 3) ** np.arange(MILESTONE_COUNT))
    is_milestone = np.isin(running_counts, thresholds) & (rng.random(len(actor_rows)) < 0.85)
    delays = rng.exponential(state.sample_log_uniform(0.01, 3), int(is_milestone.sum()))
    return actor_rows[is_milestone], times[is_milestone] + delays
