"""Panels of entities × windows, as a forecast reads them from a database, without generating the database."""

from dataclasses import dataclass

import numpy as np

from duckrt.common.cycles import DAY
from duckrt.pretraining.synthetic import activity
from duckrt.pretraining.synthetic.demand import Demand, sample_demand
from duckrt.pretraining.synthetic.hierarchy import Hierarchy
from duckrt.pretraining.synthetic.quantities import sample_averages, sample_counts, sample_totals
from duckrt.pretraining.synthetic.state import DAYS_PER_YEAR, GeneratorState, standardize
from duckrt.tasks.series_panel import SeriesPanel

WINDOW_DAYS_PROBABILITIES = {
    1 / 24: 0.02,
    1: 0.16,
    4: 0.03,
    7: 0.24,
    14: 0.04,
    30: 0.1,
    DAYS_PER_YEAR / 12: 0.21,
    60: 0.04,
    DAYS_PER_YEAR / 4: 0.1,
    DAYS_PER_YEAR / 2: 0.02,
    DAYS_PER_YEAR: 0.04,
}
MIN_WINDOW_COUNT = 4
MAX_WINDOW_COUNT = 420
MIN_ENTITY_COUNT = 12
MAX_ENTITY_COUNT = 400
MAX_CELL_COUNT = 25_000  # limits a sampled entity count
MAX_STEP_COUNT = 14
BINARY_PROBABILITY = 0.3
AVERAGE_PROBABILITY = 0.15
ESTABLISHED_PROBABILITY = 0.4  # that nearly all entities are older than the data


@dataclass
class SyntheticPanel:
    panel: SeriesPanel
    future_values: np.ndarray  # [entities, steps]; NaN where the target is NULL
    is_binary: bool
    is_total: bool  # a count or a sum, which is 0 in a window with no events


def sample_panel(
    rng: np.random.Generator,
    entity_count: int | None = None,
    window_count: int | None = None,
    step_count: int | None = None,
    window_days: float | None = None,
) -> SyntheticPanel:
    """Sample a panel, and each argument that is None. Every entity exists at the end of the past windows."""
    state = GeneratorState(rng)
    window_days = window_days or state.sample_key(WINDOW_DAYS_PROBABILITIES)
    window_count = window_count or _sample_window_count(state, window_days)
    step_count = step_count or int(state.sample_log_uniform(1, min(MAX_STEP_COUNT, window_count / 2) + 1))
    max_entity_count = min(MAX_ENTITY_COUNT, MAX_CELL_COUNT / window_count)
    entity_count = entity_count or int(state.sample_log_uniform(MIN_ENTITY_COUNT, max_entity_count))
    state = GeneratorState(rng, window_days, window_count + step_count)

    groupings = _sample_groupings(state, entity_count)
    hierarchy = Hierarchy(state, groupings, entity_count)
    is_established = state.sample_bernoulli(ESTABLISHED_PROBABILITY)
    arrival_times = rng.permutation(activity.sample_arrival_times(state, entity_count, is_established))
    arrival_times *= window_count / state.period_count
    arrival_times[rng.random(entity_count) < rng.choice([0, 0, 0.03, 0.15])] = window_count  # with no history at all
    demand = sample_demand(hierarchy, arrival_times)
    is_binary = state.sample_bernoulli(BINARY_PROBABILITY)
    is_average = state.sample_bernoulli(AVERAGE_PROBABILITY)
    churn_probability = (0.1 if is_established else 0.5) + 0.3 * is_binary
    is_active = _sample_active_periods(hierarchy, demand, arrival_times, churn_probability)
    values = _sample_values(state, demand, is_active, is_binary, is_average)
    if state.sample_bernoulli(0.6):  # the entity table records each arrival
        values[state.periods < arrival_times] = np.nan

    covariates = np.zeros((0, *values.shape))
    if demand.promotions and state.sample_bernoulli(0.75):
        covariates = np.stack([demand.promotions.is_promoted, demand.promotions.prices])[: rng.integers(1, 3)]
    groupings = [groups for groups in groupings if state.sample_bernoulli(0.9)]  # some are not observed
    if state.sample_bernoulli(0.3):
        groupings.append(rng.integers(rng.integers(2, 9), size=entity_count))  # with no effect
    panel = SeriesPanel(
        values=values[:window_count].T.copy(),
        times=(state.first_day.astype(np.int64) + (state.periods[:, 0] + 0.5) * window_days) * DAY,
        window_length=window_days * DAY,
        step_offset=0.0,
        covariates=covariates.transpose(0, 2, 1).copy(),
        groups=rng.permutation(np.array(groupings, np.int64).reshape(-1, entity_count)),
    )
    return SyntheticPanel(panel, values[window_count:].T.copy(), is_binary, is_total=not (is_binary or is_average))


def _sample_window_count(state: GeneratorState, window_days: float) -> int:
    """Half of the histories have under two annual cycles, or under 24 windows if a year holds fewer than 12."""
    cycle_length = np.clip(DAYS_PER_YEAR / window_days, 12, MAX_WINDOW_COUNT / 3)
    if state.sample_bernoulli(0.5):
        cycle_count = state.rng.uniform(0.2, 2)
    else:
        cycle_count = state.sample_log_uniform(2, min(10, MAX_WINDOW_COUNT / cycle_length))
    return max(round(cycle_count * cycle_length), MIN_WINDOW_COUNT)


def _sample_groupings(state: GeneratorState, entity_count: int) -> list[np.ndarray]:
    """Return up to three [entities] groupings with unequal groups. Each is crossed with the last, or merges groups."""
    rng = state.rng
    groupings: list[np.ndarray] = []
    for _ in range(rng.choice(4, p=[0.15, 0.35, 0.35, 0.15])):
        members = groupings[-1] if groupings and state.sample_bernoulli(0.5) else np.arange(entity_count)
        member_count = int(members.max()) + 1
        group_count = int(state.sample_log_uniform(2, max(member_count / 3, 3)))
        groupings.append(rng.choice(group_count, member_count, p=rng.dirichlet(np.full(group_count, 2.0)))[members])
    return groupings


def _sample_active_periods(
    hierarchy: Hierarchy, demand: Demand, arrival_times: np.ndarray, churn_probability: float
) -> np.ndarray:
    """[periods, entities] mask, which is false before an arrival, in pauses and outages, and after churn."""
    state = hierarchy.state
    is_active = state.periods >= np.floor(arrival_times)
    if state.sample_bernoulli(churn_probability):
        is_active, _ = activity.sample_active_periods(
            state,
            arrival_times,
            standardize(demand.log_changes),
            standardize(demand.log_levels),
            hierarchy.sample_normal(),
        )
    if state.sample_bernoulli(0.15):
        groups = hierarchy.sample_level(own_probability=0.7)
        outage_scores = state.sample_autoregressive(int(groups.max()) + 1, state.sample_log_uniform(0.3, 10))
        is_active &= outage_scores[:, groups] < state.rng.uniform(1.3, 2.4)
    return is_active


def _sample_values(
    state: GeneratorState, demand: Demand, is_active: np.ndarray, is_binary: bool, is_average: bool
) -> np.ndarray:
    """[periods, entities] values of the target. A binary one is 0 or 1."""
    if is_binary and not is_average and state.sample_bernoulli(0.6):
        rates = state.sample_log_uniform(0.1, 4) * np.exp(demand.log_levels + demand.log_changes) * is_active
        values = sample_counts(state, rates)
        threshold = 0.0
    else:
        values = (sample_averages if is_average else sample_totals)(state, demand, is_active)
        if not is_binary:
            return values
        observed = values[is_active & np.isfinite(values)]
        threshold = np.quantile(observed, state.rng.uniform(0.3, 0.95)) if len(observed) else 0.0
    return np.where(np.isnan(values), np.nan, (values > threshold) ^ state.sample_bernoulli(0.4))
