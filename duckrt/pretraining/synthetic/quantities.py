"""Observed values around an expected demand: counts, amounts and measurements, from smooth to intermittent."""

import numpy as np

from duckrt.pretraining.synthetic.demand import Demand
from duckrt.pretraining.synthetic.state import GeneratorState

MAX_RATE = 1e7


def sample_counts(state: GeneratorState, rates: np.ndarray) -> np.ndarray:
    """[periods, entities] counts with the mean `rates`: regular, Poisson or overdispersed."""
    rng = state.rng
    rates = rates.clip(max=MAX_RATE)
    if state.sample_bernoulli(0.12):
        # Each event follows a nearly constant amount of accumulated demand, as when a stock is reordered.
        phases = rates.cumsum(axis=0, dtype=np.float64) + rng.random(rates.shape[1])
        phases += rng.uniform(0, 0.4) * rng.standard_normal(rates.shape) * np.sqrt(rates)
        return np.diff(np.maximum.accumulate(np.floor(phases.clip(min=0)), axis=0), axis=0, prepend=0)
    if state.sample_bernoulli(0.7):
        # The variance grows with a power of the mean between 1 and 2.
        shapes = state.sample_log_uniform(0.6, 30) * (rates + 1e-9) ** rng.uniform(0, 0.7)
        rates = rng.gamma(shapes, rates / shapes)
    return rng.poisson(rates).astype(np.float64)


def sample_totals(state: GeneratorState, demand: Demand, is_active: np.ndarray) -> np.ndarray:
    """[periods, entities] counts or sums, which are 0 unless `is_active`."""
    rng = state.rng
    rates = np.exp(demand.log_levels + demand.log_changes) * is_active
    kind = rng.choice(["count", "amount", "smooth", "capped"], p=[0.45, 0.3, 0.2, 0.05])
    if kind == "smooth":
        noise_scales = state.sample_log_uniform(0.02, 0.4) * np.exp(-rng.uniform(0, 0.4) * demand.log_levels)
        noise = noise_scales.clip(max=0.8) * rng.standard_t(rng.uniform(4, 20), rates.shape).clip(-6, 6)
        return (state.sample_log_uniform(5, 1e4) * rates * np.exp(noise)).round(rng.choice([0, 2]))
    if kind == "capped":
        capacity = int(state.sample_log_uniform(3, 31))
        odds = state.sample_log_uniform(0.1, 20) * rates
        return rng.binomial(capacity, odds / (1 + odds)).astype(np.float64)
    counts = sample_counts(state, state.sample_log_uniform(0.1, 150) * rates)
    if kind == "count":
        return counts
    return _sample_amounts(state, counts)


def _sample_amounts(state: GeneratorState, counts: np.ndarray) -> np.ndarray:
    """[periods, entities] sums of `counts` skewed amounts, whose mean depends on the entity."""
    rng = state.rng
    unit_amounts = rng.lognormal(rng.uniform(0.5, 5), rng.uniform(0.1, 1.2), counts.shape[1])
    variances = np.log1p(state.sample_log_uniform(0.02, 5) / np.maximum(counts, 1))
    amounts = counts * unit_amounts * np.exp(np.sqrt(variances) * rng.standard_normal(counts.shape) - variances / 2)
    return np.ceil(amounts) if state.sample_bernoulli(0.4) else amounts.round(2)


def sample_averages(state: GeneratorState, demand: Demand, is_active: np.ndarray) -> np.ndarray:
    """[periods, entities] means of a measurement over each period's events, which are NaN without any."""
    rng = state.rng
    rates = state.sample_log_uniform(0.4, 30) * rng.lognormal(0, rng.uniform(0, 1.2), len(demand.log_levels))
    counts = sample_counts(state, rates * is_active)
    noise = state.sample_log_uniform(0.1, 2) * rng.standard_normal(counts.shape) / np.sqrt(np.maximum(counts, 1))
    latent = 0.6 * demand.log_levels + demand.log_changes + noise
    kind = rng.choice(["additive", "skewed", "bounded"])
    if kind == "additive":
        values = latent + rng.choice([0, 3, 10, 30])
    else:
        values = np.exp(0.7 * latent) if kind == "skewed" else 1 / (1 + np.exp(rng.normal() - latent))
    return np.where(counts > 0, state.sample_log_uniform(1, 100) * values, np.nan)
