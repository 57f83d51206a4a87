"""Observed columns: noisy functions of latent causes and of each other, with realistic marginal distributions."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy.special import ndtr

from duckrt.pretraining.synthetic.sentences import sample_sentences
from duckrt.pretraining.synthetic.state import GeneratorState, standardize
from duckrt.pretraining.synthetic.tables import SyntheticTable

HIDDEN_UNIT_COUNT = 6
RATING_SCALES = ((5, 1), (5, 0.5), (10, 1), (3, 1), (100, 1))  # (maximum, step)


def mix_causes(state: GeneratorState, causes: list[np.ndarray]) -> np.ndarray:
    """[rows] random function of a few `causes`, of unit variance. Earlier causes are selected more often.

    The function is linear, a one-layer tanh network, a maximum or a product.
    """
    rng = state.rng
    priorities = 1 / np.arange(1, len(causes) + 1) ** 1.2
    input_count = min(len(causes), int(rng.geometric(0.5)))
    indices = rng.choice(len(causes), input_count, replace=False, p=priorities / priorities.sum())
    inputs = np.stack([causes[index] for index in indices])  # [inputs, rows]
    weights = rng.choice([-1, 1], input_count) * rng.lognormal(0, 0.5, input_count)
    function_selector = rng.random()
    if function_selector < 0.7:
        return standardize(weights @ inputs)
    if function_selector < 0.85:
        hidden_weights = rng.standard_normal((HIDDEN_UNIT_COUNT, input_count))
        hidden = np.tanh(hidden_weights @ inputs + rng.standard_normal((HIDDEN_UNIT_COUNT, 1)))
        return standardize(rng.standard_normal(HIDDEN_UNIT_COUNT) @ hidden)
    if function_selector < 0.93:
        return standardize((weights[:, None] * inputs).max(axis=0))
    return standardize(inputs[0] * (inputs[-1] + rng.standard_normal())).clip(-5, 5)


def add_random_columns(
    state: GeneratorState, table: SyntheticTable, causes: list[np.ndarray], column_count: int
) -> None:
    """Add `column_count` columns. Each may become a cause of the later ones, which gives a random causal graph."""
    rng = state.rng
    row_count = table.row_count
    if not row_count:
        return
    causes = list(causes)
    weights = np.array([distribution.weight for distribution in COLUMN_DISTRIBUTIONS.values()])
    for kind in rng.choice(list(COLUMN_DISTRIBUTIONS), column_count, p=weights / weights.sum()).tolist():
        signal_fraction = 0 if state.sample_bernoulli(0.15) else rng.uniform(0.25, 0.98)
        noise = rng.standard_t(4, row_count) / 1.4 if state.sample_bernoulli(0.2) else rng.standard_normal(row_count)
        signal = mix_causes(state, causes)
        latent = (np.sqrt(signal_fraction) * signal + np.sqrt(1 - signal_fraction) * noise).clip(-6, 6)
        values = COLUMN_DISTRIBUTIONS[kind].sample_values(state, latent)
        table.add_column(kind, values, _sample_null_mask(state, table, causes))
        if state.sample_bernoulli(0.5):
            causes.insert(1, latent)


def add_rank_columns(
    state: GeneratorState, table: SyntheticTable, contest_rows: np.ndarray, quality: np.ndarray
) -> None:
    """Add each row's rank by `quality` within its contest, and optionally points for the top ranks."""
    order = np.lexsort((-quality, contest_rows))
    ranks = np.empty(len(order), dtype=np.int64)
    ranks[order] = np.arange(len(order)) - np.searchsorted(contest_rows[order], contest_rows[order]) + 1
    table.add_column("rank", ranks)
    if state.sample_bernoulli(0.5) and len(ranks):
        max_scoring_rank = max(3, np.quantile(ranks, state.rng.uniform(0.15, 0.5)))
        table.add_column("sparse", np.ceil(25 * np.maximum(1 - (ranks - 1) / max_scoring_rank, 0) ** 2))


def add_running_total(
    state: GeneratorState, table: SyntheticTable, actor_rows: np.ndarray, times: np.ndarray, quality: np.ndarray
) -> None:
    """Add a cumulative sum for each actor, optionally reset every cycle. The rows must be in time order."""
    cycles = (times // state.cycle_length).astype(np.int64) * state.sample_bernoulli(0.5)
    partitions = actor_rows * (state.period_count + 1) + cycles
    order = np.argsort(partitions, kind="stable")
    increments = quality if state.sample_bernoulli(0.4) else np.maximum(quality, 0)
    increments = increments[order] * state.sample_log_uniform(3, 300)
    cumulative_sums = np.cumsum(increments)
    partition_starts = np.searchsorted(partitions[order], partitions[order])
    totals = np.empty(len(order))
    totals[order] = cumulative_sums - (cumulative_sums - increments)[partition_starts]
    table.add_column("total", totals.round(1))


def _sample_null_mask(state: GeneratorState, table: SyntheticTable, causes: list[np.ndarray]) -> np.ndarray | None:
    """Values are missing completely at random, depending on `causes`, or before the column was first recorded."""
    if not state.sample_bernoulli(0.25):
        return None
    null_fraction = state.sample_log_uniform(0.01, 0.6)
    scores = state.rng.standard_normal(table.row_count)
    if state.sample_bernoulli(0.4):
        scores += 1.5 * mix_causes(state, causes)
    elif table.event_times is not None and state.sample_bernoulli(0.3):
        scores = table.event_times
    return scores < np.quantile(scores, null_fraction)


def _sample_measurements(state: GeneratorState, latent: np.ndarray) -> np.ndarray:
    scale = state.sample_log_uniform(0.1, 1000)
    center = scale * state.rng.choice([0, 3, 10, 50], p=[0.3, 0.35, 0.25, 0.1])
    return (center + scale * latent).round(max(0, 2 - int(np.log10(scale))))


def _sample_amounts(state: GeneratorState, latent: np.ndarray) -> np.ndarray:
    rng = state.rng
    # The quadratic term moves the upper tail from a log-normal distribution toward a power law.
    skewed = latent + rng.uniform(0, 0.15) * np.maximum(latent, 0) ** 2
    amounts = np.exp(rng.uniform(1, 7) + rng.uniform(0.3, 1.5) * np.minimum(skewed, 6))
    if state.sample_bernoulli(0.15):
        amounts *= np.where(rng.random(len(latent)) < state.sample_log_uniform(0.01, 0.4), -1, 1)
    return amounts.round(2)


def _sample_counts(state: GeneratorState, latent: np.ndarray) -> np.ndarray:
    rates = state.sample_log_uniform(0.1, 30) * np.exp(state.rng.uniform(0.3, 1.2) * latent)
    return state.rng.poisson(rates) + state.sample_bernoulli(0.35)


def _sample_zero_inflated(state: GeneratorState, latent: np.ndarray) -> np.ndarray:
    excess = np.maximum(latent - state.rng.uniform(-0.5, 1.8), 0)
    values = state.sample_log_uniform(2, 500) * excess ** state.rng.uniform(0.7, 2)
    return values.round(state.rng.choice([0, 2]))


def _sample_ratings(state: GeneratorState, latent: np.ndarray) -> np.ndarray:
    rng = state.rng
    max_rating, step = RATING_SCALES[rng.integers(len(RATING_SCALES))]
    ratings = max_rating * (rng.uniform(0.5, 0.85) + rng.uniform(0.12, 0.3) * latent)
    step_counts = np.clip(np.round(ratings / step), 1, max_rating / step)
    return step_counts.astype(np.int64) if step == 1 else step_counts * step


def _sample_fractions(state: GeneratorState, latent: np.ndarray) -> np.ndarray:
    return (1 / (1 + np.exp(state.rng.normal(0, 1.2) - state.rng.uniform(0.5, 2) * latent))).round(3)


def _sample_flags(state: GeneratorState, latent: np.ndarray) -> np.ndarray:
    flags = (latent > np.quantile(latent, 1 - state.sample_log_uniform(0.01, 0.6))) ^ state.sample_bernoulli(0.2)
    return flags if state.sample_bernoulli(0.75) else flags.astype(np.int64)


def _sample_categories(state: GeneratorState, latent: np.ndarray) -> np.ndarray:
    """Bin `latent` into codes with Zipf frequencies. The codes are permuted, so their order carries no signal."""
    rng = state.rng
    category_count = int(state.sample_log_uniform(2, 8 if state.sample_bernoulli(0.7) else 40))
    frequencies = rng.permutation(1 / np.arange(1, category_count + 1) ** rng.uniform(0.3, 2))
    bin_edges = np.quantile(latent, np.cumsum(frequencies / frequencies.sum())[:-1])
    return rng.permutation(category_count)[np.searchsorted(bin_edges, latent)]


def _sample_text(state: GeneratorState, latent: np.ndarray) -> np.ndarray:
    """Sample sentences in which either the sentiment or the topic depends on `latent`."""
    signal = ndtr(latent).clip(max=0.999)
    noise = state.rng.random(len(latent))
    if state.sample_bernoulli(0.5):
        return sample_sentences(state.rng, sentiment=signal, topic=noise)
    return sample_sentences(state.rng, sentiment=noise, topic=signal)


class ColumnDistribution(NamedTuple):
    weight: float  # relative frequency among columns
    sample_values: Callable[[GeneratorState, np.ndarray], np.ndarray]  # from [rows] latent values


COLUMN_DISTRIBUTIONS = {
    "measure": ColumnDistribution(1.5, _sample_measurements),
    "amount": ColumnDistribution(1.7, _sample_amounts),
    "count": ColumnDistribution(1.7, _sample_counts),
    "sparse": ColumnDistribution(0.8, _sample_zero_inflated),
    "rating": ColumnDistribution(1.0, _sample_ratings),
    "fraction": ColumnDistribution(0.5, _sample_fractions),
    "flag": ColumnDistribution(1.6, _sample_flags),
    "category": ColumnDistribution(2.0, _sample_categories),
    "code": ColumnDistribution(0.4, _sample_categories),
    "text": ColumnDistribution(0.7, _sample_text),
}
