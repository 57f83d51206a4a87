"""Converts the hazards of successive steps to a cumulative distribution and its median."""

import numpy as np

MEDIAN_PROBABILITY = 0.5
MAX_HAZARD = 1 - 1e-12  # keeps the cumulative hazard finite


def accumulate_hazards(hazards: np.ndarray) -> np.ndarray:
    """Map `hazards` [entities, steps] to the probability of an event by the end of each step."""
    return 1 - np.cumprod(1 - hazards, 1)


def compute_median_times(hazards: np.ndarray, window_edges: np.ndarray) -> np.ndarray:
    """[entities]: when the probability reaches one half, masked if that is after the last window.

    `window_edges` is [entities, steps + 1]. The event rate is constant within a window.
    """
    rates = -np.log1p(-np.minimum(hazards, MAX_HAZARD))
    is_reached = accumulate_hazards(hazards) >= MEDIAN_PROBABILITY
    indices = np.arange(len(hazards)), is_reached.argmax(1)
    remaining_rates = -np.log1p(-MEDIAN_PROBABILITY) - (np.cumsum(rates, 1) - rates)[indices]
    fractions = np.clip(remaining_rates / np.maximum(rates[indices], np.finfo(float).tiny), 0, 1)
    offsets = np.ceil(fractions * np.diff(window_edges)[indices]).astype(np.int64)
    return np.ma.masked_array(window_edges[indices] + offsets, ~is_reached[:, -1])
