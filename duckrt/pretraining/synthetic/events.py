"""Event tables: their links to entities and to other events, and their observed columns."""

from dataclasses import dataclass

import numpy as np

from duckrt.pretraining.synthetic.columns import add_random_columns, add_rank_columns, add_running_total, mix_causes
from duckrt.pretraining.synthetic.entities import MATCH_CANDIDATE_COUNT, Entities, Trait
from duckrt.pretraining.synthetic.event_times import sample_action_times, sample_contest_schedule
from duckrt.pretraining.synthetic.names import TableKind
from duckrt.pretraining.synthetic.state import GeneratorState, standardize
from duckrt.pretraining.synthetic.tables import SyntheticTable

POINTER_JUMP_COUNT = 6  # resolves chains of up to 2**6 repeated choices


@dataclass
class SyntheticEvents:
    table: SyntheticTable
    times: np.ndarray  # [events]
    actors: Entities
    actor_rows: np.ndarray  # [events]
    quality: np.ndarray  # [events]; the latent variable that drives the event's columns and its child events


def sample_events(
    state: GeneratorState,
    kind: TableKind,
    actors: Entities,
    actor_rows: np.ndarray,
    times: np.ndarray,
    partners: list[Entities],
) -> SyntheticEvents:
    """Build a table with one event for each of `actor_rows` and `times`, linked to one row of each of `partners`."""
    order = _get_time_order(state, times)
    actor_rows = actor_rows[order]
    times = times[order]
    table = SyntheticTable(kind, len(actor_rows), event_times=times)
    causes = _link_actors(state, table, actors, actor_rows, times)
    causes = _link_partners(state, table, partners, actors, actor_rows, times, causes)
    interaction_effects = _sample_interaction_effects(state, table, actor_rows)
    quality = _add_event_columns(state, table, causes, times, interaction_effects)
    if state.sample_bernoulli(0.12):
        add_running_total(state, table, actor_rows, times, quality)
    return SyntheticEvents(table, times, actors, actor_rows, quality)


def sample_contests(
    state: GeneratorState, actors: Entities, entry_count: int, venues: list[Entities]
) -> tuple[SyntheticTable, SyntheticEvents]:
    """Return a table of scheduled contests, and about `entry_count` entries that are ranked within their contest."""
    actor_rows, contest_rows, contest_times = sample_contest_schedule(state, actors, entry_count)
    contests = SyntheticTable(TableKind.CONTEST, len(contest_times), event_times=contest_times)
    contest_effects = state.rng.standard_normal(contests.row_count)
    for venue in venues:
        venue_rows = venue.sample_rows(state, contest_times)
        contests.add_link(venue.table, venue_rows)
        contest_effects = standardize(contest_effects + venue.traits[venue_rows, Trait.BASE_LEVEL])
    add_random_columns(state, contests, [contest_effects, standardize(contest_times)], int(state.rng.integers(1, 4)))

    times = contest_times[contest_rows]
    entries = SyntheticTable(TableKind.CONTEST_ENTRY, len(actor_rows), event_times=times)
    entries.add_link(contests, contest_rows)
    level, *other_causes = _link_actors(state, entries, actors, actor_rows, times)
    quality = _add_event_columns(state, entries, [level, contest_effects[contest_rows], *other_causes], times)
    if state.sample_bernoulli(0.7):
        add_rank_columns(state, entries, contest_rows, quality)
    if state.sample_bernoulli(0.3):
        add_running_total(state, entries, actor_rows, times, quality)
    return contests, SyntheticEvents(entries, times, actors, actor_rows, quality)


def sample_child_events(
    state: GeneratorState, kind: TableKind, parents: SyntheticEvents, row_count: int, partners: list[Entities]
) -> SyntheticEvents:
    """Sample about `row_count` children of `parents`. A LINE_ITEM has its parent's time, and a REACTION a later one."""
    rng = state.rng
    parent_count = len(parents.times)
    quality_effect = np.exp(rng.uniform(0.2, 1.1) * parents.quality)
    weights = quality_effect * rng.gamma(state.sample_log_uniform(0.5, 5), size=parent_count)
    min_child_count = int(kind is TableKind.LINE_ITEM and row_count > parent_count)
    child_counts = min_child_count + rng.poisson(weights * (row_count - min_child_count * parent_count) / weights.sum())
    parent_rows = np.repeat(np.arange(parent_count), child_counts)
    times = parents.times[parent_rows]
    if kind is TableKind.REACTION:
        times = times + rng.lognormal(np.log(state.sample_log_uniform(0.03, 5)), rng.uniform(0.7, 2.5), len(times))
    order = _get_time_order(state, times)
    parent_rows = parent_rows[order]
    times = times[order]

    table = SyntheticTable(kind, len(times), event_times=times)
    table.add_link(parents.table, parent_rows)
    actors = parents.actors
    actor_rows = parents.actor_rows[parent_rows]
    if state.sample_bernoulli(0.25):
        table.add_link(actors.table, actor_rows)
    level, *other_causes = actors.get_latent_causes(state, actor_rows, times)
    causes = [standardize(parents.quality[parent_rows] + rng.random() * level), *other_causes]
    causes = _link_partners(state, table, partners, actors, actor_rows, times, causes)
    return SyntheticEvents(table, times, actors, actor_rows, _add_event_columns(state, table, causes, times))


def sample_spells(state: GeneratorState, actors: Entities, row_count: int, partners: list[Entities]) -> SyntheticEvents:
    """Sample rows that stay open for a while, like subscriptions or deals. Those open at the end are censored."""
    rng = state.rng
    spell_count = int(min(row_count, len(actors) * state.sample_log_uniform(1, 8)))
    events = sample_events(state, TableKind.SPELL, actors, *sample_action_times(state, actors, spell_count), partners)
    spell_count = len(events.times)
    # The columns reveal `quality` only in part, so the hazard falls with age even for a Weibull shape of 1.
    log_scales = np.log(state.period_count * state.sample_log_uniform(0.02, 0.5)) + rng.normal(0, 0.8) * events.quality
    durations = np.exp(log_scales) * rng.weibull(state.sample_log_uniform(0.6, 4), spell_count)
    if state.sample_bernoulli(0.2):
        term = state.period_count * state.sample_log_uniform(0.03, 0.2)
        durations = np.where(rng.random(spell_count) < 0.8, np.ceil(durations / term) * term, durations)
    if state.sample_bernoulli(0.5):
        events.table.outcomes = rng.normal(0, 1.5) * events.quality + rng.logistic(size=spell_count) > rng.normal(0.5)
        durations *= np.exp(rng.normal(0, 0.6) * events.table.outcomes)
    durations[rng.random(spell_count) < rng.uniform(-0.4, 0.4)] = np.inf  # some never end
    events.table.end_times = events.times + durations
    return events


def sample_junction_table(state: GeneratorState, left: Entities, right: Entities, row_count: int) -> SyntheticTable:
    """Sample a many-to-many table with no time column. It depends only on constant traits, so it cannot leak."""
    left_rows = state.rng.integers(len(left), size=row_count)
    candidates = state.rng.integers(len(right), size=(MATCH_CANDIDATE_COUNT, row_count))
    distance = np.abs(right.traits[candidates, Trait.BASE_LEVEL] - left.traits[left_rows, Trait.BASE_LEVEL])
    right_rows = candidates[distance.argmin(axis=0), np.arange(row_count)]
    table = SyntheticTable(TableKind.JUNCTION, row_count)
    table.add_link(left.table, left_rows)
    table.add_link(right.table, right_rows)
    causes = [
        left.traits[left_rows, Trait.BASE_LEVEL],
        right.traits[right_rows, Trait.BASE_LEVEL],
        left.traits[left_rows, Trait.PREFERENCE],
    ]
    add_random_columns(state, table, causes, int(state.rng.integers(4)))
    return table


def _get_time_order(state: GeneratorState, times: np.ndarray) -> np.ndarray:
    """Return the indices of the `times` before the end of the data, in time order."""
    order = np.argsort(times, kind="stable")
    return order[times[order] < state.period_count]


def _link_actors(
    state: GeneratorState, table: SyntheticTable, actors: Entities, actor_rows: np.ndarray, times: np.ndarray
) -> list[np.ndarray]:
    """Link `table` to `actors` and to their current teams. Return the actors' latent causes."""
    null_fraction = state.sample_log_uniform(0.01, 0.25) * state.sample_bernoulli(0.1)
    table.add_link(actors.table, actor_rows, null_fraction)
    if actors.team is not None and actors.team_rows is not None:
        table.add_link(actors.team.table, actors.team_rows[state.get_period(times), actor_rows])
    return actors.get_latent_causes(state, actor_rows, times)


def _link_partners(
    state: GeneratorState,
    table: SyntheticTable,
    partners: list[Entities],
    actors: Entities,
    actor_rows: np.ndarray,
    times: np.ndarray,
    causes: list[np.ndarray],
) -> list[np.ndarray]:
    """Link each row to one row of each of `partners`. Return `causes` with the partners' latent variables added."""
    rng = state.rng
    for partner in partners:
        partner_rows = partner.sample_rows(state, times, actors.cluster[actor_rows])
        if state.sample_bernoulli(0.5):
            partner_rows = _add_repeat_choices(state, actor_rows, partner_rows)
        null_fraction = state.sample_log_uniform(0.02, 0.5) * state.sample_bernoulli(0.12)
        table.add_link(partner.table, partner_rows, null_fraction)
        level, preference, *_ = partner.get_latent_causes(state, partner_rows, times)
        # A partner from the actors' own table is an opponent, whose level has a negative effect.
        weight = state.sample_log_uniform(0.3, 1.5) * (-1 if partner is actors else 1)
        affinity = rng.uniform(0, 0.6) * preference * actors.traits[actor_rows, Trait.PREFERENCE]
        causes = [standardize(causes[0] + weight * level + affinity), preference, *causes[1:]]
        if table.kind in (TableKind.LINE_ITEM, TableKind.ACTION) and state.sample_bernoulli(0.5):
            price = np.exp(rng.uniform(0, 4) + rng.uniform(0.4, 1.2) * preference)
            discount_factor = np.where(rng.random(len(price)) < 0.15, 0.8, 1)
            table.add_column("amount", (price * discount_factor).round(2))
    return causes


def _sample_interaction_effects(
    state: GeneratorState, table: SyntheticTable, actor_rows: np.ndarray
) -> np.ndarray | None:
    """[events] random effect of each (actor, partner) or (actor, category) pair, or None for a table without one.

    No aggregate over either side alone captures this effect.
    """
    rng = state.rng
    row_count = len(actor_rows)
    if not row_count or state.sample_bernoulli(0.55):
        return None
    if len(table.links) > 1 and state.sample_bernoulli(0.7):
        groups = table.links[-1].parent_rows
    else:
        groups = rng.integers(rng.integers(2, 6), size=row_count)
        table.add_column("category", groups)
    _, pair_indices = np.unique(actor_rows * (groups.max() + 1) + groups, return_inverse=True)
    return rng.standard_normal(row_count)[pair_indices]


def _add_repeat_choices(state: GeneratorState, actor_rows: np.ndarray, partner_rows: np.ndarray) -> np.ndarray:
    """Replace some `partner_rows` with an earlier choice of the same actor. The rows must be in time order."""
    rng = state.rng
    row_count = len(actor_rows)
    order = np.argsort(actor_rows, kind="stable")
    indices = np.arange(row_count)
    actor_start_indices = np.searchsorted(actor_rows[order], actor_rows[order])
    lag = rng.geometric(state.sample_log_uniform(0.1, 1), row_count)
    is_repeat = (rng.random(row_count) < rng.uniform(0.2, 0.85)) & (indices - lag >= actor_start_indices)
    source_indices = np.where(is_repeat, indices - lag, indices)
    for _ in range(POINTER_JUMP_COUNT):
        source_indices = source_indices[source_indices]
    repeated_rows = np.empty_like(partner_rows)
    repeated_rows[order] = partner_rows[order][source_indices]
    return repeated_rows


def _add_event_columns(
    state: GeneratorState,
    table: SyntheticTable,
    causes: list[np.ndarray],
    times: np.ndarray,
    interaction_effects: np.ndarray | None = None,
) -> np.ndarray:
    """Add observed columns to `table`. Return the [events] latent quality."""
    rng = state.rng
    global_trend = state.sample_global_trend()[state.get_period(times)]
    signal_fraction = rng.uniform(0.25, 0.9)
    signal = standardize(causes[0] + rng.uniform(0, 0.5) * mix_causes(state, [global_trend, *causes[1:]]))
    quality = np.sqrt(signal_fraction) * signal + np.sqrt(1 - signal_fraction) * rng.standard_normal(len(times))
    if interaction_effects is not None:
        weight = state.sample_log_uniform(0.7, 5)
        quality = standardize(quality + weight * interaction_effects)
        causes = [standardize(cause + weight * interaction_effects) for cause in causes]
    add_random_columns(state, table, [quality, *causes, global_trend], int(state.sample_log_uniform(1.5, 11)))
    if state.sample_bernoulli(0.08):
        table.extra_dates.append(times + rng.choice([7, 14, 30], len(times)) / state.period_days)
    return quality
