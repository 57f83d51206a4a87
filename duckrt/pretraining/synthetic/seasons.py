"""Seasonal effects on the logarithm of a rate: smooth waves, peaks, off-seasons and irregular profiles."""

import numpy as np

from duckrt.pretraining.synthetic.hierarchy import Hierarchy
from duckrt.pretraining.synthetic.state import DAYS_PER_YEAR, GeneratorState

MIN_CYCLE_LENGTH = 1.9  # periods
MAX_PROFILE_POSITIONS = 366
# By a cycle's length in days: the probability that the data has it, where a cycle holds several periods.
CYCLE_PROBABILITIES = {1: 0.9, 7: 0.85, DAYS_PER_YEAR / 12: 0.12, DAYS_PER_YEAR: 0.75}
OTHER_CYCLE_PROBABILITY = 0.06  # of a cycle that is not in the calendar, such as that of elections


def sample_seasonal_effect(hierarchy: Hierarchy) -> np.ndarray:
    """[periods, entities] sum of the effects of a random subset of the cycles."""
    state = hierarchy.state
    cycle_lengths = [
        days / state.period_days
        for days, probability in CYCLE_PROBABILITIES.items()
        if days >= MIN_CYCLE_LENGTH * state.period_days and state.sample_bernoulli(probability)
    ]
    if state.sample_bernoulli(OTHER_CYCLE_PROBABILITY):
        cycle_lengths.append(float(state.rng.integers(2, 7)))
    effect = np.zeros((state.period_count, hierarchy.entity_count), np.float32)
    for cycle_length in cycle_lengths:
        effect += _sample_cycle_effect(hierarchy, cycle_length)
    return effect


def _sample_cycle_effect(hierarchy: Hierarchy, cycle_length: float) -> np.ndarray:
    state = hierarchy.state
    rng = state.rng
    position_count = min(round(cycle_length), MAX_PROFILE_POSITIONS)
    positions = np.round(state.periods[:, 0] / cycle_length * position_count).astype(np.int64) % position_count

    def sample_effect() -> np.ndarray:
        return hierarchy.sample_effect(lambda count: _sample_profiles(state, position_count, count), 0.4)[positions]

    effect = sample_effect()
    if state.sample_bernoulli(0.3):
        # The profile slowly turns into another one, so that recent cycles predict better than old ones.
        angles = state.periods / cycle_length * state.sample_log_uniform(0.03, 0.3) * min(cycle_length / 12, 1)
        effect = np.cos(angles) * effect + np.sin(angles) * sample_effect()
    amplitudes = state.sample_log_uniform(0.05, 1.0) * np.exp(rng.uniform(0, 0.7) * hierarchy.sample_normal())
    return (amplitudes.clip(max=1.5) * effect).clip(-6, 3.5)


def _sample_profiles(state: GeneratorState, position_count: int, profile_count: int) -> np.ndarray:
    """[positions, profiles] variations of one random shape, each of zero mean and unit variance."""
    rng = state.rng
    phases = (np.arange(position_count)[:, None] + 0.5) / position_count  # [positions, 1], in cycles
    phase_spread = rng.choice([0.02, 0.1, 1.0])

    def sample_phase_distances() -> np.ndarray:
        return np.abs((phases + rng.random() + phase_spread * rng.standard_normal(profile_count)) % 1 - 0.5)

    shape = rng.choice(["waves", "peaks", "off-season", "irregular"], p=[0.4, 0.25, 0.15, 0.2])
    profiles = np.zeros((position_count, profile_count))
    if shape == "waves":
        smoothness = rng.uniform(0.7, 2.5)
        for harmonic in range(1, min(position_count // 2, 4) + 1):
            amplitudes = rng.rayleigh(size=profile_count) / harmonic**smoothness
            profiles += amplitudes * np.cos(2 * np.pi * (harmonic * phases + rng.random(profile_count)))
    elif shape == "peaks":
        for _ in range(rng.integers(1, 5)):
            width = max(state.sample_log_uniform(0.005, 0.12), 0.4 / position_count)
            heights = rng.choice([-1, 1, 1]) * rng.exponential(size=profile_count)
            profiles += heights * np.exp(-0.5 * (sample_phase_distances() / width) ** 2)
    elif shape == "off-season":
        profiles -= sample_phase_distances() < max(rng.uniform(0.06, 0.3), 0.5 / position_count)
    # Positions also differ irregularly, as with holidays. In a long cycle, neighbouring positions share that effect.
    noise = rng.standard_normal((min(position_count, 52), profile_count))
    noise_scale = 1 if shape == "irregular" else rng.uniform(0, 0.3) * profiles.std()
    profiles += noise_scale * noise[np.arange(position_count) * len(noise) // position_count]
    return ((profiles - profiles.mean(axis=0)) / (profiles.std(axis=0) + 1e-9)).astype(np.float32)
