"""Each entity's expected demand over time: its level, seasons, trends, shocks, life cycle and promotions."""

from dataclasses import dataclass

import numpy as np

from duckrt.pretraining.synthetic.hierarchy import Hierarchy
from duckrt.pretraining.synthetic.seasons import sample_seasonal_effect
from duckrt.pretraining.synthetic.state import GeneratorState

MAX_LOG_CHANGE = 5.0
PROMOTION_PROBABILITY = 0.3


@dataclass
class Promotions:
    """Every array has shape [periods, entities]."""

    is_promoted: np.ndarray
    prices: np.ndarray
    effect: np.ndarray  # on the logarithm of the rate


@dataclass
class Demand:
    log_levels: np.ndarray  # [entities], with a mean near 0
    log_changes: np.ndarray  # [periods, entities], relative to `log_levels`
    promotions: Promotions | None  # their effect is part of `log_changes`


def sample_demand(hierarchy: Hierarchy, arrival_times: np.ndarray) -> Demand:
    """`arrival_times` [entities] are 0 for the entities that are older than the data."""
    state = hierarchy.state
    log_levels = state.rng.uniform(0.2, 2.1) * hierarchy.sample_normal(own_weight=2).clip(-3, 3)
    log_changes = sample_seasonal_effect(hierarchy)
    is_established = np.mean(arrival_times == 0) > 0.8  # such as regions, buildings or staple products
    volatility = state.sample_log_uniform(0.2, 1) if is_established else state.rng.uniform(0.5, 1.1)
    log_changes += volatility * (_sample_trends(hierarchy) + _sample_shocks(hierarchy))
    if state.sample_bernoulli(0.15 if is_established else 0.55):
        log_changes += _sample_life_cycle(hierarchy, arrival_times)
    promotions = _sample_promotions(hierarchy) if state.sample_bernoulli(PROMOTION_PROBABILITY) else None
    if promotions:
        log_changes += promotions.effect
    return Demand(log_levels, log_changes.clip(-2 * MAX_LOG_CHANGE, MAX_LOG_CHANGE), promotions)


def _sample_trends(hierarchy: Hierarchy) -> np.ndarray:
    """[periods, entities] lasting changes: drift that reverts, slopes that persist, and level shifts."""
    state = hierarchy.state
    rng = state.rng
    drift_periods = state.sample_log_uniform(2, 150)
    trends = hierarchy.sample_effect(lambda count: state.sample_autoregressive(count, drift_periods), own_weight=2)
    trends *= state.sample_log_uniform(0.03, 1.0)
    if state.sample_bernoulli(0.55):
        slope_periods = state.sample_log_uniform(6, 500)
        slopes = hierarchy.sample_effect(lambda count: state.sample_autoregressive(count, slope_periods))
        # The total change over the data is between a tenth and several times the level.
        duration = max(state.period_count, 20)
        growth = state.sample_log_uniform(0.1, 2) / np.sqrt(duration * min(slope_periods, duration)) * slopes.cumsum(0)
        trends += growth - growth.mean(axis=0)
    if state.sample_bernoulli(0.35):
        probability = state.sample_log_uniform(0.2, 3) / max(state.period_count, 20)
        shifts = hierarchy.sample_effect(lambda count: _sample_impulses(state, count, probability), own_weight=2)
        trends += rng.uniform(0.15, 0.9) * shifts.cumsum(axis=0)
    return trends


def _sample_shocks(hierarchy: Hierarchy) -> np.ndarray:
    """[periods, entities] brief changes: noise that entities share, and bursts that decay."""
    state = hierarchy.state
    correlation_periods = state.sample_log_uniform(0.1, 2.5)
    shocks = hierarchy.sample_effect(lambda count: state.sample_autoregressive(count, correlation_periods))
    shocks *= state.sample_log_uniform(0.01, 0.35)
    if state.sample_bernoulli(0.3):
        probability = state.sample_log_uniform(0.004, 0.06)
        bursts = np.abs(hierarchy.sample_effect(lambda count: _sample_impulses(state, count, probability), 4))
        decay = np.float32(state.rng.uniform(0, 0.8))
        for period in range(1, state.period_count):
            bursts[period] += decay * bursts[period - 1]
        shocks += state.rng.uniform(0.5, 2) * state.rng.choice([1, 1, 1, -1]) * bursts
    return shocks


def _sample_impulses(state: GeneratorState, series_count: int, probability: float) -> np.ndarray:
    """[periods, series_count] values that are standard normal with `probability`, and otherwise 0."""
    impulses = np.zeros((state.period_count, series_count), np.float32)
    is_impulse = state.rng.random(impulses.shape, dtype=np.float32) < probability
    impulses[is_impulse] = state.rng.standard_normal(int(is_impulse.sum()))
    return impulses


def _sample_life_cycle(hierarchy: Hierarchy, arrival_times: np.ndarray) -> np.ndarray:
    """[periods, entities] effect of age: a ramp after the launch, a decline, or both."""
    state = hierarchy.state
    rng = state.rng
    initial_ages = rng.exponential(state.period_count / 2, hierarchy.entity_count) * (arrival_times == 0)
    ages = np.maximum(state.periods - np.floor(arrival_times), 0) + initial_ages
    ages = (ages * np.exp(rng.uniform(0, 0.6) * hierarchy.sample_normal())).astype(np.float32)
    has_decline = state.sample_bernoulli(0.65)
    effect = np.zeros_like(ages)
    if has_decline:
        decline = (1 + ages / state.sample_log_uniform(0.5, 30)) ** -rng.uniform(0.4, 2.5)
        effect += np.log(state.sample_log_uniform(0.005, 0.5) + decline)
    if not has_decline or state.sample_bernoulli(0.4):
        effect += np.log1p(-rng.uniform(0.5, 0.97) * np.exp(-ages / state.sample_log_uniform(0.7, 12)))
    return effect - effect.mean()


def _sample_promotions(hierarchy: Hierarchy) -> Promotions:
    state = hierarchy.state
    rng = state.rng
    groups = hierarchy.sample_level(own_probability=0.6)
    group_count = int(groups.max()) + 1
    thresholds = rng.uniform(0.3, 1.7) + rng.uniform(0, 0.6) * rng.standard_normal(group_count)
    pressure = state.sample_autoregressive(group_count, state.sample_log_uniform(0.2, 4))
    is_promoted = (pressure > thresholds)[:, groups]
    discounts = is_promoted * rng.choice([0.1, 0.2, 0.3, 0.5], pressure.shape)[:, groups]
    log_price_changes = np.log1p(-discounts) + 0.1 * _sample_impulses(state, group_count, 0.03).cumsum(0)[:, groups]

    responses = np.exp(rng.uniform(0.1, 0.7) * hierarchy.sample_normal()).clip(max=2.5)
    effect = state.sample_log_uniform(0.1, 1.0) * is_promoted - state.sample_log_uniform(0.1, 2.5) * log_price_changes
    if state.sample_bernoulli(0.4):
        effect[1:] -= rng.uniform(0.05, 0.35) * is_promoted[:-1]  # customers stocked up during the promotion
    prices = np.exp(rng.uniform(0.5, 4) + 0.6 * hierarchy.sample_normal() + log_price_changes).round(2)
    return Promotions(is_promoted, prices, responses * effect)
