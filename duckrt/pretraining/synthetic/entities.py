"""Entity tables (actors, items and groups) and the latent variables of their rows."""

from dataclasses import dataclass
from enum import IntEnum

import numpy as np

from duckrt.pretraining.synthetic import activity
from duckrt.pretraining.synthetic.columns import add_random_columns
from duckrt.pretraining.synthetic.names import TableKind
from duckrt.pretraining.synthetic.state import GeneratorState, standardize
from duckrt.pretraining.synthetic.tables import SyntheticTable

MATCH_CANDIDATE_COUNT = 3


class Trait(IntEnum):
    """Columns of `Entities.traits`: latent variables that are constant over time."""

    BASE_LEVEL = 0
    ACTIVITY = 1
    FRAILTY = 2
    PREFERENCE = 3


@dataclass
class Entities:
    table: SyntheticTable
    arrival_times: np.ndarray  # [entities]
    churn_times: np.ndarray  # [entities]
    cluster: np.ndarray  # [entities]; most links stay within a cluster
    traits: np.ndarray  # [entities, len(Trait)]
    level: np.ndarray  # [periods, entities]; latent skill, quality or wealth
    is_active: np.ndarray  # [periods, entities]
    event_rate: np.ndarray  # [periods, entities]; zero in inactive periods
    team: "Entities | None" = None
    team_rows: np.ndarray | None = None  # [periods, entities] row indices in `team`

    def __len__(self) -> int:
        return len(self.arrival_times)

    def get_latent_causes(self, state: GeneratorState, rows: np.ndarray, times: np.ndarray) -> list[np.ndarray]:
        """Return the latent variables of `rows` at `times`, each [events], in decreasing order of influence."""
        log_age = np.log1p(np.maximum(times - self.arrival_times[rows], 0))
        return [
            self.level[state.get_period(times), rows],
            self.traits[rows, Trait.PREFERENCE],
            self.traits[rows, Trait.ACTIVITY],
            standardize(log_age),
        ]

    def sample_rows(self, state: GeneratorState, times: np.ndarray, clusters: np.ndarray | None = None) -> np.ndarray:
        """Sample one row for each of `times`, in proportion to its event rate, preferring rows in `clusters`."""
        rng = state.rng
        has_arrived = state.periods >= np.floor(self.arrival_times)
        weights = self.event_rate + 1e-6 * has_arrived
        # Each period's probabilities sum to 1, so one binary search over the flattened sums serves all periods.
        cumulative_weights = np.cumsum(weights / weights.sum(axis=1, keepdims=True), dtype=np.float64)
        period = state.get_period(times)

        def sample_once() -> np.ndarray:
            flat_indices = np.searchsorted(cumulative_weights, period + rng.uniform(1e-4, 1 - 1e-4, len(times)))
            return flat_indices % len(self)

        rows = sample_once()
        if clusters is not None:
            for _ in range(rng.integers(3)):
                is_in_cluster = self.cluster[rows] == clusters % (self.cluster.max() + 1)
                rows = np.where(is_in_cluster, rows, sample_once())
        return rows


def sample_entities(
    state: GeneratorState,
    kind: TableKind,
    entity_count: int,
    parents: list[Entities],
    team: Entities | None = None,
    is_established: bool = False,
) -> Entities:
    """Sample entities with a constant link to each of `parents` and a time-varying membership in `team`.

    If `is_established`, nearly all of them are older than the data, and none pauses or churns.
    """
    rng = state.rng
    is_group = kind is TableKind.GROUP
    arrival_times = np.zeros(entity_count)
    if not is_group:
        arrival_times = activity.sample_arrival_times(state, entity_count, is_established)
    records_arrival = not is_group and state.sample_bernoulli(0.6)
    table = SyntheticTable(kind, entity_count, created_at=arrival_times.copy() if records_arrival else None)
    cluster = rng.integers(rng.integers(1, 9), size=entity_count)
    traits = rng.standard_normal((entity_count, len(Trait)))
    traits += rng.uniform(0, 1) * rng.standard_normal((cluster.max() + 1, len(Trait)))[cluster]
    inherited_level = np.zeros((state.period_count, entity_count), dtype=np.float32)
    for parent in parents:
        parent_rows = parent.sample_rows(state, arrival_times, cluster)
        table.add_link(parent.table, parent_rows)
        traits += rng.uniform(0, 1.2, len(Trait)) * parent.traits[parent_rows]
        inherited_level += rng.uniform(0, 0.6) * parent.level[:, parent_rows]
    traits = ((traits - traits.mean(axis=0)) / traits.std(axis=0)).astype(np.float32)

    level = _sample_levels(state, arrival_times, traits[:, Trait.BASE_LEVEL]) + inherited_level
    team_rows = None
    if team is not None:
        team_rows = _sample_team_rows(state, team, traits[:, Trait.BASE_LEVEL])
        level += state.sample_log_uniform(0.5, 2) * np.take_along_axis(team.level, team_rows, axis=1)
    level = standardize(level)

    activity_propensity = activity.sample_activity_propensity(state, traits[:, Trait.ACTIVITY])
    if is_group or is_established:
        is_active = state.periods >= np.floor(arrival_times)
        churn_times = np.full(entity_count, np.inf)
    else:
        is_active, churn_times = activity.sample_active_periods(
            state, arrival_times, level, activity_propensity, traits[:, Trait.FRAILTY]
        )
    decays_with_age = not is_group and state.sample_bernoulli(0.65 if kind is TableKind.ITEM else 0.3)
    event_rate = activity.sample_event_rates(state, arrival_times, level, activity_propensity, cluster, decays_with_age)
    event_rate = event_rate * is_active

    # The entity's own columns depend only on variables that are fixed on arrival, so they cannot leak later values.
    causes = [*rng.permutation(traits.T), standardize(arrival_times)]
    add_random_columns(state, table, causes, int(state.sample_log_uniform(1, 9)))
    if state.sample_bernoulli(0.25):
        age_years = rng.uniform(18, 40) + 3 * traits[:, Trait.FRAILTY]
        table.extra_dates.append(arrival_times - age_years * 365 / state.period_days)
    if kind is TableKind.ACTOR and not is_established and state.sample_bernoulli(0.25):
        table.end_times = churn_times
    return Entities(table, arrival_times, churn_times, cluster, traits, level, is_active, event_rate, team, team_rows)


def _sample_levels(state: GeneratorState, arrival_times: np.ndarray, base_level: np.ndarray) -> np.ndarray:
    """[periods, entities] `base_level` plus slow drift, optional fast drift and an optional unimodal effect of age."""
    rng = state.rng
    entity_count = len(arrival_times)
    drift_scale = state.sample_log_uniform(0.2, 1.5)
    level = base_level + drift_scale * state.sample_autoregressive(entity_count, state.sample_log_uniform(6, 100))
    if state.sample_bernoulli(0.3):
        level += rng.uniform(0.1, 0.6) * state.sample_autoregressive(entity_count, state.sample_log_uniform(1, 4))
    if state.sample_bernoulli(0.35):
        peak_age = state.period_count * rng.uniform(0.05, 0.3)
        relative_age = np.maximum(state.periods - arrival_times, 0) / peak_age
        level += rng.normal(0.7, 0.7) * np.e * relative_age * np.exp(-relative_age)
    return level


def _sample_team_rows(state: GeneratorState, team: Entities, base_level: np.ndarray) -> np.ndarray:
    """[periods, entities] rows of `team`. Transfers are rare, and favor a team whose level is near `base_level`."""
    rng = state.rng
    is_transfer = rng.random((state.period_count, len(base_level))) < state.sample_log_uniform(0.01, 0.12)
    is_transfer[0] = True
    periods, rows = np.nonzero(is_transfer)
    candidates = rng.integers(len(team), size=(MATCH_CANDIDATE_COUNT, len(rows)))
    distance = np.abs(team.level[periods, candidates] - base_level[rows]) + rng.exponential(size=candidates.shape)
    new_team_rows = np.zeros(is_transfer.shape, dtype=np.int64)
    new_team_rows[periods, rows] = candidates[distance.argmin(axis=0), np.arange(len(rows))]
    last_transfer_period = np.maximum.accumulate(is_transfer * state.periods, axis=0)
    return np.take_along_axis(new_team_rows, last_transfer_period, axis=0)
