"""Vectorized index arithmetic for ragged arrays, whose segments have different lengths."""

import numpy as np


def compute_offsets(counts: np.ndarray) -> np.ndarray:
    """Return the start index of each segment, if segments of lengths `counts` are concatenated."""
    return np.cumsum(counts) - counts


def concatenate_ranges(starts: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Concatenate arange(start, start + count) for each pair: [segments] -> [counts.sum()]."""
    indices = np.repeat(starts - compute_offsets(counts), counts)
    indices += np.arange(len(indices))
    return indices
