"""Tables with one row for each entity and period, such as weekly sales."""

import numpy as np

from duckrt.pretraining.synthetic.columns import add_random_columns
from duckrt.pretraining.synthetic.demand import sample_demand
from duckrt.pretraining.synthetic.entities import Entities, Trait
from duckrt.pretraining.synthetic.events import SyntheticEvents
from duckrt.pretraining.synthetic.hierarchy import Hierarchy
from duckrt.pretraining.synthetic.names import TableKind
from duckrt.pretraining.synthetic.quantities import sample_totals
from duckrt.pretraining.synthetic.state import DAYS_PER_YEAR, GeneratorState, standardize
from duckrt.pretraining.synthetic.tables import SyntheticTable

ROUNDING_MARGIN_DAYS = 1e-6  # keeps a date from being rounded down to the day before


def sample_demand_events(state: GeneratorState, entities: Entities) -> SyntheticEvents:
    """Sample the demand of `entities`, who share seasons and trends through their parents and clusters."""
    rng = state.rng
    if state.sample_bernoulli(0.6):
        entities.table.add_column("category", entities.cluster)
    groupings = [entities.cluster, *(link.parent_rows for link in entities.table.links)]
    demand = sample_demand(Hierarchy(state, groupings, len(entities)), entities.arrival_times)
    # The entities' columns then say something about the level of a new one.
    angle = rng.uniform(0, 1.2)
    trait_levels = demand.log_levels.std() * entities.traits[:, Trait.BASE_LEVEL]
    demand.log_levels = np.cos(angle) * demand.log_levels + np.sin(angle) * trait_levels
    totals = sample_totals(state, demand, entities.is_active)

    period_times = _compute_period_times(state)
    has_row = entities.is_active & (period_times < state.period_count)[:, None]
    if state.sample_bernoulli(0.6):
        has_row &= totals > 0
    periods, rows = np.nonzero(has_row)
    times = period_times[periods]
    table = SyntheticTable(TableKind.DEMAND, len(rows), event_times=times)
    table.add_link(entities.table, rows)
    table.add_column("count", totals[has_row])
    if demand.promotions and state.sample_bernoulli(0.7):
        table.add_column("flag", demand.promotions.is_promoted[has_row])
        table.add_column("amount", demand.promotions.prices[has_row])
    quality = standardize(np.log1p(totals[has_row]))
    add_random_columns(state, table, [quality, entities.level[has_row]], int(rng.choice([0, 0, 1, 2])))
    return SyntheticEvents(table, times, entities, rows, quality)


def _compute_period_times(state: GeneratorState) -> np.ndarray:
    """[periods] time of each period's rows. Months, quarters and years follow the calendar."""
    periods = state.periods[:, 0]
    days = periods * state.period_days
    if month_count := round(12 * state.period_days / DAYS_PER_YEAR):
        month_starts = state.first_day.astype("datetime64[M]") + 1 + periods * month_count
        is_month_end = state.sample_bernoulli(0.3)
        days = (month_starts.astype("datetime64[D]") - state.first_day).astype(np.int64) - is_month_end
    return (days + ROUNDING_MARGIN_DAYS) / state.period_days
