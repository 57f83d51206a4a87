"""Seasonal indices that all entities share, refined for the entities of each parent and category.

The index of a window is computed from the same position in the other cycles, never from the window itself. So the
indices of past windows are out of sample, and a regression on them measures how much of an index recurs.
"""

from dataclasses import dataclass

import numpy as np

from duckrt.common.cycles import YEAR, list_cycles
from duckrt.common.sorted_keys import find_sorted
from duckrt.features.series.smoothing import EPSILON, compute_centered_levels, compute_mean, divide, fill_missing
from duckrt.tasks.series_panel import SeriesPanel

ALL_ENTITIES = -1  # the grouping with a single group
ANNUAL_DECAY = 0.88  # the weight of a year relative to the next one
SHORT_CYCLE_DECAY = 0.97
SMOOTH_POSITIONS_PER_CYCLE = 16  # a cycle with many more windows than this also gets a smoothed index
MIN_CYCLE_WEIGHT = 0.1
MIN_GROUP_SIZE = 3
MAX_STORED_CELLS = 50_000  # groups × windows of one index
MIN_INDEX = 0.02
INDEX_PRIOR_FRACTION = 0.05  # of a group's mean total for one window; pulls the index of a near-empty window to 1
MIN_T_STATISTIC = 3.0
# With less than two cycles, few windows show whether the index recurs. This prior counts as so many windows.
PRIOR_STRENGTH = 0.7
PRIOR_WINDOWS = 2.0
MIN_TESTED_CYCLES = 1.5
MIN_UNTESTED_SIGNAL_RATIO = 3.0  # of an index's variance to its sampling variance
GROUP_PRIOR_WINDOWS = 30.0  # shrinks the strength of each group towards that of the grouping


def get_cycle_decay(period: float) -> float:
    return ANNUAL_DECAY if period == YEAR else SHORT_CYCLE_DECAY


@dataclass
class PooledIndex:
    """A multiplicative index of one cycle, for each group of one grouping."""

    period: float
    bandwidth: float  # windows this far from a position in the cycle no longer count for it
    grouping: int  # an index into `SeriesPanel.groups`, or ALL_ENTITIES
    group_keys: np.ndarray  # [groups], sorted
    times: np.ndarray  # [windows]
    actual_totals: np.ndarray  # [groups, windows]
    expected_totals: np.ndarray  # [groups, windows], given the levels and all earlier indices
    strengths: np.ndarray  # [groups], the fraction of the deviation from 1 that recurs

    def compute_deviations(self, times: np.ndarray, is_training: bool = True) -> np.ndarray:
        """[groups, times]: the index minus 1, before `strengths` are applied.

        Unless `is_training`, a window that no other cycle covers gets its in-sample index. The latest windows of a
        short history are then adjusted on the same basis as the windows to predict.
        """
        offsets = (times - self.times[:, None]) / self.period  # [windows, times], in cycles
        cycle_counts = np.round(offsets)
        kernel = np.maximum(1 - np.abs(offsets - cycle_counts) * self.period / self.bandwidth, 0)
        other_cycles = kernel * get_cycle_decay(self.period) ** np.abs(cycle_counts) * (cycle_counts != 0)
        kernel = np.where(is_training | (other_cycles.sum(0) > MIN_CYCLE_WEIGHT), other_cycles, kernel)
        prior = INDEX_PRIOR_FRACTION * self.expected_totals.mean(1, keepdims=True) * kernel.max(initial=0)
        return divide((self.actual_totals - self.expected_totals) @ kernel, self.expected_totals @ kernel + prior, 0)

    def compute_factors(self, panel: SeriesPanel, is_training: bool = True) -> np.ndarray:
        """[entities, windows + steps]. An entity outside the stored groups gets 1."""
        deviations = self.compute_deviations(panel.times, is_training)
        factors = np.maximum(1 + self.strengths[:, None] * deviations, MIN_INDEX)
        group_indices = find_sorted(self.group_keys, _get_group_keys(panel, self.grouping))
        return np.vstack([factors, np.ones(len(panel.times))])[group_indices]


def _get_group_keys(panel: SeriesPanel, grouping: int) -> np.ndarray:
    return np.zeros(len(panel.values), np.int64) if grouping == ALL_ENTITIES else panel.groups[grouping]


def _estimate_growth(values: np.ndarray) -> np.ndarray:
    """[windows]: the exponential trend of all entities, by the Theil–Sen slope, which a seasonal peak does not move."""
    totals = compute_mean(divide(values, compute_mean(values, 1)[:, None]), 0)
    windows = np.flatnonzero(totals > 0)
    first, second = (windows[indices] for indices in np.triu_indices(len(windows), 1))
    slope = np.median(np.log(totals[second] / totals[first]) / (second - first)) if len(first) else 0.0
    return np.exp(slope * np.linspace(-0.5, 0.5, len(totals)) * (len(totals) - 1))


def _fit_index(
    panel: SeriesPanel, actual: np.ndarray, expected: np.ndarray, period: float, bandwidth: float, grouping: int
) -> PooledIndex | None:
    """Return the index of `actual` over `expected`, both [entities, windows], or None if it does not recur."""
    window_count = actual.shape[1]
    keys = _get_group_keys(panel, grouping)
    group_keys, sizes = np.unique(keys[expected.any(1) & (keys >= 0)], return_counts=True)
    largest = np.argsort(-sizes, kind="stable")[: MAX_STORED_CELLS // window_count]
    group_keys = np.sort(group_keys[largest[(sizes[largest] >= MIN_GROUP_SIZE) | (grouping == ALL_ENTITIES)]])
    if len(group_keys) < (1 if grouping == ALL_ENTITIES else 2):
        return None
    membership = (group_keys[:, None] == keys).astype(np.float64)  # [groups, entities]
    times = panel.times[:window_count]
    index = PooledIndex(
        period, bandwidth, grouping, group_keys, times, membership @ actual, membership @ expected, np.ones(0)
    )
    deviations = index.compute_deviations(times)
    residuals = index.actual_totals - index.expected_totals
    products = deviations * residuals  # [groups, windows]
    squares = deviations**2 * index.expected_totals
    is_untested = window_count * panel.window_length < MIN_TESTED_CYCLES * period
    if is_untested:
        sampling_variance = (membership @ (actual - expected) ** 2).sum()
        is_significant = (residuals**2).sum() > MIN_UNTESTED_SIGNAL_RATIO * sampling_variance
        prior_square = PRIOR_WINDOWS * divide(residuals**2, index.expected_totals, 0).sum() / window_count
    else:
        # Without a season, the products are symmetric around 0, so the negative ones hold half of their variance.
        # Each pair of windows contributes two equal products, which doubles the variance of the sum.
        is_significant = products.sum() > MIN_T_STATISTIC * np.sqrt(4 * np.square(products.clip(max=0)).sum())
        prior_square = 0.0
    strength = (products.sum() + PRIOR_STRENGTH * prior_square) / (squares.sum() + prior_square + EPSILON)
    if not is_significant or strength <= 0:
        return None
    group_prior = GROUP_PRIOR_WINDOWS * squares.mean(1) + prior_square + EPSILON
    index.strengths = np.clip((products.sum(1) + strength * group_prior) / (squares.sum(1) + group_prior), 0, 1)
    return index


def fit_pooled_indices(panel: SeriesPanel, values: np.ndarray, factors: np.ndarray) -> list[PooledIndex]:
    """Fit each cycle's indices from coarse groups to fine ones, each on the residual of those before it.

    `values` [entities, windows] are not negative. `factors` [entities, windows] are effects that are already known.
    """
    window_count = values.shape[1]
    cycles = list_cycles(panel.window_length, window_count * panel.window_length)
    if not cycles:
        return []
    means = compute_mean(values, 1)[:, None]
    values = values * divide(np.ones_like(means), np.sqrt(means), 0)  # so that a few large entities do not decide
    actual = fill_missing(values)
    factors = factors * _estimate_growth(values) * np.isfinite(values)
    groupings = sorted(range(len(panel.groups)), key=lambda grouping: len(np.unique(panel.groups[grouping])))
    indices = []
    for period in cycles:
        width = round(period / panel.window_length)
        bandwidths = [panel.window_length]
        if width > 2 * SMOOTH_POSITIONS_PER_CYCLE and period == YEAR:
            bandwidths.insert(0, period / SMOOTH_POSITIONS_PER_CYCLE)
        expected = factors * compute_centered_levels(values, factors, width)
        for grouping in (ALL_ENTITIES, *groupings):
            for bandwidth in bandwidths:
                if index := _fit_index(panel, actual, expected, period, bandwidth, grouping):
                    indices.append(index)
                    factors = factors * index.compute_factors(panel)[:, :window_count]
                    expected = factors * compute_centered_levels(values, factors, width)
    return indices
