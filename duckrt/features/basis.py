"""Piecewise-linear basis functions of one feature, with knots at its quantiles.

A function is a vector of slots: its value at each knot, its value for a missing feature, and one slot of padding.
"""

from collections.abc import Iterator

import numpy as np

from duckrt.common.scaling import MAX_Z_SCORE, MIN_STD

KNOT_LEVELS = np.array([0, 0.003, 0.01, 0.025, *np.arange(1, 20) / 20, 0.975, 0.99, 0.997, 0.9993, 1])
KNOT_COUNT = len(KNOT_LEVELS)
MISSING_SLOT = KNOT_COUNT
SLOT_COUNT = KNOT_COUNT + 2
PERCENTILE_LEVELS = np.linspace(0, 1, 101)
# Rank, magnitude, missing indicator, upper tail, lower tail and two cosines.
BASIS_COUNT = 7
RANK_BASIS = 0
CHUNK_VALUE_COUNT = 2**14  # small enough for the cache, and large enough to amortize a NumPy call


def _compute_magnitudes(knots: np.ndarray, percentiles: np.ndarray) -> np.ndarray:
    """Scale each feature's `knots` as an AsinhScaler that was fitted on its `percentiles` would."""
    centers = np.median(percentiles, 1, keepdims=True)
    deviations = np.sort(np.abs(percentiles - centers))
    zero_counts = (deviations == 0).sum(1, keepdims=True)
    units = np.take_along_axis(deviations, (zero_counts + percentiles.shape[1] - 1) // 2, 1)
    units[units == 0] = 1
    transformed = np.arcsinh((percentiles - centers) / units)
    z_scores = np.arcsinh((knots - centers) / units) - transformed.mean(1, keepdims=True)
    return np.clip(z_scores / np.maximum(transformed.std(1, keepdims=True), MIN_STD), -MAX_Z_SCORE, MAX_Z_SCORE)


def build_bases(features: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the knots [features, knots] and the bases [features, bases, slots] of `features` [rows, features]."""
    is_finite = np.isfinite(features)
    ordered = np.ascontiguousarray(np.where(is_finite, features, np.inf).T)
    ordered.sort()
    ordered[np.isinf(ordered[:, 0])] = 0  # a feature with no finite value
    counts = np.maximum(is_finite.sum(0), 1)[:, None]

    def take_quantiles(levels: np.ndarray) -> np.ndarray:
        return np.take_along_axis(ordered, np.round(levels * (counts - 1)).astype(np.intp), 1)

    knots = take_quantiles(KNOT_LEVELS)
    rank_sums = [
        values[:count].searchsorted(feature_knots) + values[:count].searchsorted(feature_knots, "right")
        for values, feature_knots, count in zip(ordered, knots, counts[:, 0], strict=True)
    ]
    midranks = np.array(rank_sums) / (2 * counts)
    unit_ranks = (midranks - midranks[:, :1]) / (midranks[:, -1:] - midranks[:, :1] + 1e-9)
    bases = np.zeros((len(knots), BASIS_COUNT, SLOT_COUNT))
    bases[:, RANK_BASIS, :KNOT_COUNT] = 2 * midranks - 1
    bases[:, 1, :KNOT_COUNT] = _compute_magnitudes(knots, take_quantiles(PERCENTILE_LEVELS).astype(np.float64))
    bases[:, 2, MISSING_SLOT] = 1
    bases[:, 3, :KNOT_COUNT] = unit_ranks**8
    bases[:, 4, :KNOT_COUNT] = (1 - unit_ranks) ** 8
    bases[:, 5, :KNOT_COUNT] = np.cos(2 * np.pi * unit_ranks)
    bases[:, 6, :KNOT_COUNT] = np.cos(3 * np.pi * unit_ranks)
    return knots, bases


def _iter_chunks(item_count: int, row_count: int) -> Iterator[slice]:
    """Partition `item_count` vectors of `row_count` values into slices of about CHUNK_VALUE_COUNT values."""
    size = CHUNK_VALUE_COUNT // (row_count + 1) + 1
    return (slice(start, start + size) for start in range(0, item_count, size))


def _flatten_slots(slots: np.ndarray, slot_count: int) -> np.ndarray:
    """Convert `slots` [vectors, rows] to indices into a flattened array [vectors, slot_count]."""
    return slots + slot_count * np.arange(len(slots))[:, None]


class KnotPositions:
    """The position of each value of `features` [rows, features] among its feature's `knots` [features, knots]."""

    def __init__(self, features: np.ndarray, knots: np.ndarray) -> None:
        positions = np.empty((len(knots), len(features)), np.float32)
        gaps = np.diff(knots.astype(np.float64), append=np.inf)
        for chunk in _iter_chunks(*positions.shape):
            # NaN stays NaN. Counting the knots below a value is faster than np.interp's binary search.
            values = np.clip(np.ascontiguousarray(features[:, chunk].T), knots[chunk, :1], knots[chunk, -1:])
            slots = (values >= knots[chunk, 1:].T[:, :, None]).view(np.uint8).sum(0, np.uint8)
            indices = _flatten_slots(slots, KNOT_COUNT)
            with np.errstate(invalid="ignore"):
                fractions = (values - knots[chunk].astype(np.float64).take(indices)) / gaps[chunk].take(indices)
            positions[chunk] = np.fmin(slots + fractions, MISSING_SLOT)
        self._lower_slots = positions.astype(np.uint8)  # [features, rows]
        self._fractions = positions - self._lower_slots  # [features, rows]

    def interpolate(self, functions: np.ndarray, feature_indices: np.ndarray | None = None) -> np.ndarray:
        """Evaluate `functions` [functions, slots] on each row, giving [functions, rows].

        `feature_indices` holds each function's feature. By default there is one function for each feature.
        """
        values = np.empty((len(functions), self._lower_slots.shape[1]), np.float32)
        functions = functions.astype(np.float32)
        slopes = np.diff(functions, append=np.float32(0))
        for chunk in _iter_chunks(*values.shape):
            selected = chunk if feature_indices is None else feature_indices[chunk]
            indices = _flatten_slots(self._lower_slots[selected], SLOT_COUNT)
            values[chunk] = functions[chunk].take(indices) + slopes[chunk].take(indices) * self._fractions[selected]
        return values

    def sum_by_slot(self, row_values: np.ndarray) -> np.ndarray:
        """Sum `row_values` [rows] into [features, slots], splitting each linearly between its two adjacent knots."""
        sums = np.zeros((len(self._lower_slots), SLOT_COUNT))
        for feature_sums, slots, fractions in zip(sums, self._lower_slots, self._fractions, strict=True):
            indices = slots.astype(np.intp)
            upper_sums = np.bincount(indices, row_values * fractions, SLOT_COUNT)
            feature_sums += np.bincount(indices, row_values, SLOT_COUNT) - upper_sums
            feature_sums[1:] += upper_sums[:-1]
        return sums
