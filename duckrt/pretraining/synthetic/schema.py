"""Samples the tables and links of a database, within a random row budget."""

from typing import NamedTuple

import numpy as np

from duckrt.pretraining.synthetic import event_times
from duckrt.pretraining.synthetic.demand_tables import sample_demand_events
from duckrt.pretraining.synthetic.entities import Entities, sample_entities
from duckrt.pretraining.synthetic.events import (
    SyntheticEvents,
    sample_child_events,
    sample_contests,
    sample_events,
    sample_junction_table,
    sample_spells,
)
from duckrt.pretraining.synthetic.names import TableKind
from duckrt.pretraining.synthetic.state import GeneratorState
from duckrt.pretraining.synthetic.tables import SyntheticTable

MIN_DATABASE_ROW_COUNT = 8_000
MIN_EVENT_ROW_COUNT = 30
MIN_ACTOR_COUNT = 80
MAX_ACTOR_COUNT = 4_000
MAX_JUNCTION_ROW_COUNT = 3_000

FIRST_KIND_PROBABILITIES = {
    TableKind.ACTION: 0.46,
    TableKind.DEMAND: 0.25,
    TableKind.RECURRING: 0.13,
    TableKind.CONTEST_ENTRY: 0.16,
}
LATER_KIND_PROBABILITIES = {
    TableKind.ACTION: 0.28,
    TableKind.RECURRING: 0.07,
    TableKind.CONTEST_ENTRY: 0.07,
    TableKind.SPELL: 0.14,
    TableKind.LINE_ITEM: 0.19,
    TableKind.REACTION: 0.25,
}


class _EntityTables(NamedTuple):
    groups: list[Entities]
    actors: list[Entities]
    items: list[Entities]


def sample_tables(state: GeneratorState) -> list[SyntheticTable]:
    """Return the tables of one database, with parents before their children."""
    row_budget = state.sample_log_uniform(10_000, 36_000)
    kinds = [state.sample_key(FIRST_KIND_PROBABILITIES)]
    table_count = int(state.sample_log_uniform(1, 2.5 if kinds[0] is TableKind.DEMAND else 6.5))
    row_fractions = 0.7 * state.rng.dirichlet(np.full(table_count, 2.0)) + 0.3 / table_count
    row_counts = (row_budget * row_fractions).astype(int)
    kinds += [state.sample_key(LATER_KIND_PROBABILITIES) for _ in range(table_count - 1)]

    sampler = _EventTableSampler(state, _sample_entity_tables(state, kinds[0], row_counts[0]))
    for kind, row_count in zip(kinds, row_counts.tolist(), strict=True):
        sampler.add_event_table(kind, row_count)
    sampler.fill_to_minimum_size()
    sampler.add_optional_tables()

    parents = {link.parent for table in sampler.tables for link in table.links}
    return [table for table in sampler.tables if table.links or table in parents]


def _sample_entity_tables(state: GeneratorState, first_kind: TableKind, first_row_count: int) -> _EntityTables:
    """The number of main actors follows from the kind and the row count of the first event table."""
    rng = state.rng
    has_contests = first_kind is TableKind.CONTEST_ENTRY
    events_per_actor = state.sample_log_uniform(10, 120) if has_contests else state.sample_log_uniform(3, 80)
    has_demand = first_kind is TableKind.DEMAND
    if has_demand:
        events_per_actor = state.period_count
    actor_count = int(np.clip(first_row_count / events_per_actor, MIN_ACTOR_COUNT, MAX_ACTOR_COUNT))

    groups: list[Entities] = []
    for _ in range(rng.choice(4, p=[0.2, 0.35, 0.3, 0.15])):
        parents = groups[-1:] if state.sample_bernoulli(0.5) else []
        group_count = int(state.sample_log_uniform(5, 60)) + 2 * sum(map(len, parents))
        groups.append(sample_entities(state, TableKind.GROUP, group_count, parents))

    def sample_members(
        kind: TableKind, entity_count: int, has_team: bool = False, is_established: bool = False
    ) -> Entities:
        team = groups[-1] if groups and has_team else None
        parents = [group for group in groups if group is not team and state.sample_bernoulli(0.45)]
        return sample_entities(state, kind, entity_count, parents, team, is_established)

    has_team = not has_demand and state.sample_bernoulli(0.75 if has_contests else 0.2)
    actors = [sample_members(TableKind.ACTOR, actor_count, has_team, has_demand and state.sample_bernoulli(0.6))]
    if state.sample_bernoulli(0.2):
        actors.append(sample_members(TableKind.ACTOR, int(state.sample_log_uniform(40, 600))))
    item_table_count = rng.choice(3, p=[0.25, 0.6, 0.15])
    items = [sample_members(TableKind.ITEM, int(state.sample_log_uniform(30, 1_800))) for _ in range(item_table_count)]
    return _EntityTables(groups, actors, items)


class _EventTableSampler:
    """Appends event tables to `tables`, which starts with the entity tables."""

    def __init__(self, state: GeneratorState, entity_tables: _EntityTables) -> None:
        self.state = state
        self.groups = entity_tables.groups
        self.actors = entity_tables.actors
        self.items = entity_tables.items
        self.tables = [entities.table for entities in (*self.groups, *self.actors, *self.items)]
        self.event_tables: list[SyntheticEvents] = []

    def add_event_table(self, kind: TableKind, row_count: int) -> None:
        state = self.state
        actors = self.actors[0]
        if self.event_tables and not state.sample_bernoulli(0.65):
            candidates = self.actors + self.items
            actors = candidates[state.rng.integers(len(candidates))]
        partners = self._sample_subset([item for item in self.items if item is not actors], 0.65)
        partners += self._sample_subset(self.groups, 0.1)

        if kind is TableKind.CONTEST_ENTRY:
            contests, events = sample_contests(state, actors, row_count, partners[:1])
            self.tables.append(contests)
        elif kind is TableKind.DEMAND:
            events = sample_demand_events(state, actors)
        elif kind is TableKind.SPELL:
            events = sample_spells(state, actors, row_count, partners[:1])
        elif kind is TableKind.RECURRING:
            actor_rows, times = event_times.sample_recurring_times(state, actors, row_count)
            events = sample_events(state, kind, actors, actor_rows, times, partners[:1])
        elif kind is TableKind.ACTION or not self.event_tables:
            partners += self._sample_subset(self.actors, 0.12)
            actor_rows, times = event_times.sample_action_times(state, actors, row_count)
            events = sample_events(state, TableKind.ACTION, actors, actor_rows, times, partners)
        else:
            if kind is TableKind.LINE_ITEM:
                partners = self._sample_subset(self.items, 0.85)
            else:
                partners = self._sample_subset(self.actors, 0.5)
            parents = self.event_tables[state.rng.integers(len(self.event_tables))]
            events = sample_child_events(state, kind, parents, row_count, partners)
        self._append_events(events)

    def fill_to_minimum_size(self) -> None:
        """Add ACTION tables until there are MIN_DATABASE_ROW_COUNT rows and at least one event table."""
        actors = self.actors[0]
        while True:
            missing_row_count = max(MIN_DATABASE_ROW_COUNT - sum(table.row_count for table in self.tables), 0)
            if not missing_row_count and self.event_tables:
                return
            actor_rows, times = event_times.sample_action_times(self.state, actors, missing_row_count + 2_000)
            partners = self._sample_subset(self.items, 0.6)
            self._append_events(sample_events(self.state, TableKind.ACTION, actors, actor_rows, times, partners))

    def add_optional_tables(self) -> None:
        """Add a CHURN, a MILESTONE and a JUNCTION table, each with a small probability."""
        state = self.state
        if state.sample_bernoulli(0.15):
            actor_rows, times = event_times.sample_churn_event_times(state, self.actors[0])
            self._append_events(sample_events(state, TableKind.CHURN, self.actors[0], actor_rows, times, []))
        if state.sample_bernoulli(0.2):
            counted = self.event_tables[0]
            actor_rows, times = event_times.sample_milestone_times(state, counted.actor_rows, counted.times)
            self._append_events(sample_events(state, TableKind.MILESTONE, counted.actors, actor_rows, times, []))
        if self.groups and state.sample_bernoulli(0.15):
            left = (self.items or self.actors)[0]
            row_count = min(2 * len(left), MAX_JUNCTION_ROW_COUNT)
            self.tables.append(sample_junction_table(state, left, self.groups[0], row_count))

    def _append_events(self, events: SyntheticEvents) -> None:
        if events.table.row_count >= MIN_EVENT_ROW_COUNT:
            self.event_tables.append(events)
            self.tables.append(events.table)

    def _sample_subset(self, candidates: list[Entities], probability: float) -> list[Entities]:
        return [candidate for candidate in candidates if self.state.sample_bernoulli(probability)]
