"""Deterministic subsampling of index ranges."""

import numpy as np

GOLDEN_RATIO_CONJUGATE = 0.6180339887498949


def select_evenly_spaced(
    start: int, stop: int, max_count: int, *, recency_power: float = 1.0, round_to_nearest: bool = False
) -> np.ndarray:
    """Select at most `max_count` distinct, ascending indices of range(start, stop), including both ends.

    A `recency_power` above 1 makes the indices denser towards `stop`. Fractional positions are rounded down,
    unless `round_to_nearest` is set.
    """
    count = stop - start
    if count <= max_count:
        return np.arange(start, stop)
    if recency_power == 1 and not round_to_nearest:
        # Scaling linspace(0, 1) could leave an integer position just below itself, which would round down.
        positions = np.linspace(start, stop - 1, max_count)
    else:
        positions = start + (count - 1) * np.linspace(0, 1, max_count) ** (1 / recency_power)
    return np.unique((np.round(positions) if round_to_nearest else positions).astype(np.int64))


def select_scattered(count: int, max_count: int) -> np.ndarray:
    """Select about `max_count` ascending indices of range(count). Unlike a fixed stride, they follow no period."""
    return np.flatnonzero(np.arange(count) * GOLDEN_RATIO_CONJUGATE % 1 * count < max_count)
