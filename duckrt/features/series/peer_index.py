"""The level of an entity's peers in each past window, relative to their own means.

It averages all entities, and is refined for the entity's parents and categories. Unlike a seasonal index, it is not
folded into cycles: the transformer reads it as a sequence.
"""

from dataclasses import dataclass

import numpy as np

from duckrt.common.cycles import WEEK, YEAR, list_cycles
from duckrt.common.sorted_keys import find_sorted
from duckrt.features.series.pooled_seasons import MIN_GROUP_SIZE, MIN_INDEX
from duckrt.features.series.smoothing import EPSILON, compute_mean, divide, fill_missing

MAX_LAG_COUNT = 380  # a year of days, and two weeks before it
MAX_GROUP_INDICES = 2
MAX_GROUP_CELLS = 20_000  # groups × windows of one index
MIN_EXPLAINED_FRACTION = 0.01  # of the squared residuals, for a grouping to be kept


def list_cycle_lengths(window_length: float) -> list[float]:
    """Return the lengths in windows of the cycles that fit in MAX_LAG_COUNT windows. There are at most two."""
    periods = list_cycles(window_length, (MAX_LAG_COUNT - 1) * window_length)
    if WEEK in periods:  # the same weekday matters more than the same date
        periods = [YEAR // WEEK * WEEK if period == YEAR else period for period in periods]
    return [period / window_length for period in periods]


@dataclass
class GroupIndex:
    grouping: int  # an index into the `groups` of `PeerIndex.fit`
    group_keys: np.ndarray  # [groups], sorted
    ratios: np.ndarray  # [groups, lags]

    def compute_factors(self, groups: np.ndarray, lags: np.ndarray | slice = slice(None)) -> np.ndarray:
        """[entities, lags]. An entity outside the stored groups gets 1."""
        ratios = np.vstack([self.ratios, np.ones(self.ratios.shape[1])])
        return ratios[:, lags][find_sorted(self.group_keys, groups[self.grouping])]


@dataclass
class PeerIndex:
    """Lag 0 is the latest window of the fit."""

    ratios: np.ndarray  # [lags], of all entities; NaN in a window with no label
    group_indices: list[GroupIndex]

    @classmethod
    def fit(cls, values: np.ndarray, groups: np.ndarray) -> "PeerIndex":
        """`values` [entities, lags] are NaN or not negative. `groups` is [groupings, entities], with -1 for none."""
        is_known = np.isfinite(values)
        means = compute_mean(values, 1)[:, None]
        weights = divide(np.ones_like(means), np.sqrt(means), 0)  # so that a few large entities do not decide
        actual = fill_missing(values) * weights
        everyone = np.ones((1, len(values)))
        ratios = np.ones(values.shape[1])
        for _ in range(2):  # entities cover different windows, so their levels depend on the index
            levels = divide(actual.sum(1), is_known @ ratios, 0)[:, None] * is_known
            (ratios,), _ = _fit_ratios(actual, levels, everyone)
        index = cls(np.where(is_known.any(0), ratios, np.nan), [])

        expected = levels * ratios
        gains = [_fit_group_index(actual, expected, groups, grouping)[1] for grouping in range(len(groups))]
        for grouping in np.argsort(gains, kind="stable")[::-1][: MAX_GROUP_INDICES + 1].tolist():
            group_index, gain = _fit_group_index(actual, expected, groups, grouping)
            if gain > MIN_EXPLAINED_FRACTION and len(index.group_indices) < MAX_GROUP_INDICES:
                index.group_indices.append(group_index)
                expected = expected * group_index.compute_factors(groups)
        return index

    def compute_factors(
        self, groups: np.ndarray, origin_lags: np.ndarray, lag_count: int, window_length: float
    ) -> np.ndarray:
        """[rows, lag_count]: each row's index from its lag in `origin_lags` back, or NaN before the fitted windows.

        `groups` is [groupings, rows]. A negative lag is a window after the fit, and repeats the last cycle.
        """
        covered = [length for length in list_cycle_lengths(window_length) if length <= len(self.ratios)]
        factors = np.empty((len(origin_lags), lag_count))
        for origin_lag in np.unique(origin_lags).tolist():
            rows = np.flatnonzero(origin_lags == origin_lag)
            lags = origin_lag + np.arange(lag_count)
            lags = np.where(lags < 0, lags % max(covered, default=1), lags).astype(np.int64)
            is_fitted = lags < len(self.ratios)
            lags = lags * is_fitted
            row_factors = np.where(is_fitted, self.ratios[lags], np.nan)
            for group_index in self.group_indices:
                row_factors = row_factors * group_index.compute_factors(groups[:, rows], lags)
            factors[rows] = row_factors
        return factors


def _fit_group_index(
    actual: np.ndarray, expected: np.ndarray, groups: np.ndarray, grouping: int
) -> tuple[GroupIndex, float]:
    keys = groups[grouping]
    group_keys, sizes = np.unique(keys[expected.any(1) & (keys >= 0)], return_counts=True)
    largest = np.argsort(-sizes, kind="stable")[: MAX_GROUP_CELLS // actual.shape[1]]
    group_keys = np.sort(group_keys[largest[sizes[largest] >= MIN_GROUP_SIZE]])
    ratios, gain = _fit_ratios(actual, expected, (group_keys[:, None] == keys).astype(np.float64))
    return GroupIndex(grouping, group_keys, ratios), gain


def _fit_ratios(actual: np.ndarray, expected: np.ndarray, membership: np.ndarray) -> tuple[np.ndarray, float]:
    """Return each group's ratio of `actual` to `expected`, [groups, lags], shrunk towards 1 by its sampling variance.

    The second result estimates the fraction of the squared residuals that the ratios explain out of sample.
    `membership` is [groups, entities].
    """
    residuals = actual - expected
    totals = membership @ expected
    residual_totals = membership @ residuals
    deviations = divide(residual_totals, totals, 0)
    # Within a group, the residuals are taken about the group's ratio. One entity alone has no degree of freedom.
    squares = membership @ expected**2
    within = (
        membership @ residuals**2 - 2 * deviations * (membership @ (residuals * expected)) + deviations**2 * squares
    )
    degrees = totals - divide(squares, totals, 0)
    noise = divide(within.sum(1), degrees.sum(1) - EPSILON * totals.sum(1), 1 / EPSILON).clip(0)[:, None]
    signal = max(float(((residual_totals**2 - noise * totals).sum()) / ((totals**2).sum() + EPSILON)), 0.0)
    shrinkage = divide(signal * totals, signal * totals + noise, 0)
    gain = float((shrinkage * signal * squares).sum() / ((residuals**2).sum() + EPSILON))
    return np.maximum(1 + shrinkage * deviations, MIN_INDEX), gain
