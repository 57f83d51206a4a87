"""Binned target means of single features, and feature selection based on them."""

from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from duckrt.common.parallel import map_parallel

PRIOR_ROWS = 8  # pseudo-rows with a zero label that shrink each bin's mean
SELECTION_SAMPLE_ROWS = 6000
EDGE_SAMPLE_ROWS = 4000
MIN_BIN_COUNT = 2
MAX_BIN_COUNT = 14
TAIL_LEVELS = (0.015, 0.97, 0.992)
MIN_ROWS_FOR_TAIL_BINS = 2000
MIN_EXPLAINED_VARIANCE = 1e-6  # keeps every non-constant feature eligible
PURSUIT_DAMPING = 0.5


def compute_bin_edges(values: np.ndarray, levels: np.ndarray) -> np.ndarray:
    """Return the quantiles of finite `values` at `levels`. A value that spans two levels gets its own bin.

    Edges may repeat, which leaves some bins empty.
    """
    ordered = np.sort(values[:: len(values) // EDGE_SAMPLE_ROWS + 1])
    edges = ordered[(levels * len(ordered)).astype(int)]
    repeated = edges[1:][edges[1:] == edges[:-1]]
    return np.sort(np.concatenate([edges, np.nextafter(repeated, -np.inf)]))


@lru_cache(1024)
def get_bin_levels(row_count: int) -> np.ndarray:
    """Return the quantile levels of the bin edges for `row_count` values."""
    bin_count = int(np.clip(row_count**0.4 / 1.5, MIN_BIN_COUNT, MAX_BIN_COUNT))
    tail_levels = TAIL_LEVELS if row_count >= MIN_ROWS_FOR_TAIL_BINS else ()
    return np.sort([*(np.arange(1, bin_count) / bin_count), *tail_levels])


@dataclass
class BinnedTargetMean:
    """The shrunken mean of the centered label as a function of one feature."""

    knots: np.ndarray  # [bins], the feature's mean in each bin
    means: np.ndarray  # [bins]
    ranks: np.ndarray  # [bins], from -1 to 1
    missing_mean: float  # for rows where the feature is NaN
    explained_variance: float  # a fraction of the label's variance, minus the fraction expected by chance
    rank_correlation: float  # between the feature's rank and the label

    @classmethod
    def fit(cls, values: np.ndarray, centered_labels: np.ndarray) -> "BinnedTargetMean":
        is_finite = np.isfinite(values)
        is_complete = is_finite.all()
        finite_values = values if is_complete else values[is_finite]
        finite_labels = centered_labels if is_complete else centered_labels[is_finite]
        if not len(finite_values):
            return cls(np.zeros(1), np.zeros(1), np.zeros(1), 0.0, 0.0, 0.0)
        missing_count = len(values) - len(finite_values)
        missing_sum = centered_labels.sum() - finite_labels.sum()
        missing_mean = float(missing_sum / (missing_count + PRIOR_ROWS))

        edges = compute_bin_edges(finite_values, get_bin_levels(len(finite_values)))
        # Counting the few edges below a value is faster than a binary search.
        bins = (finite_values > edges[:, None]).view(np.uint8).sum(0, np.uint8).astype(np.intp)
        counts = np.bincount(bins)
        is_occupied = counts > 0
        counts = counts[is_occupied]
        label_sums = np.bincount(bins, finite_labels)[is_occupied]
        value_sums = np.bincount(bins, finite_values)[is_occupied]
        means = label_sums / (counts + PRIOR_ROWS)
        ranks = (2 * np.cumsum(counts) - counts) / len(finite_values) - 1

        sum_of_squares = centered_labels @ centered_labels + 1e-12
        degrees_of_freedom = len(counts) - (missing_count == 0)
        explained = (label_sums @ means + missing_sum * missing_mean) / sum_of_squares
        adjusted = float(max(explained - degrees_of_freedom / len(values), MIN_EXPLAINED_VARIANCE))
        correlation = float(ranks @ label_sums / np.sqrt((ranks**2 @ counts + 1e-12) * sum_of_squares))
        return cls(
            value_sums / counts, means, ranks, missing_mean, adjusted if degrees_of_freedom else 0.0, correlation
        )

    def interpolate_mean(self, values: np.ndarray) -> np.ndarray:
        return np.where(np.isnan(values), self.missing_mean, np.interp(values, self.knots, self.means))

    def interpolate_rank(self, values: np.ndarray) -> np.ndarray:
        return np.where(np.isnan(values), 0.0, np.interp(values, self.knots, self.ranks))


def run_matching_pursuit(predictions: np.ndarray, labels: np.ndarray, count: int) -> list[int]:
    """Select `count` rows of `predictions` [features, rows] that correlate with `labels` and not with each other."""
    atoms = predictions - predictions.mean(1, keepdims=True)
    atoms /= np.linalg.norm(atoms, axis=1, keepdims=True) + 1e-12
    projections = atoms @ labels
    selected: list[int] = []
    for _ in range(min(count, len(atoms))):
        # Rounded, so that duplicate features tie exactly in any summation order.
        scores = np.round(np.abs(projections), 6)
        scores[selected] = -1
        best = int(scores.argmax())
        selected.append(best)
        projections = projections - PURSUIT_DAMPING * projections[best] * (atoms @ atoms[best])
    return selected


def select_features(
    features: np.ndarray, labels: np.ndarray, pursuit_count: int, top_count: int
) -> tuple[list[int], list[BinnedTargetMean]]:
    """Return the selected column indices of `features` [rows, features], and the binned mean of every column.

    The `pursuit_count` columns that matching pursuit selects come first, then the rest of the `top_count` columns
    with the highest explained variance.
    """
    stride = len(labels) // SELECTION_SAMPLE_ROWS + 1
    columns = np.ascontiguousarray(features[::stride].T)
    centered_labels = labels[::stride] - labels[::stride].mean()
    binned_means = map_parallel(lambda values: BinnedTargetMean.fit(values, centered_labels), columns)
    eligible = [index for index, binned_mean in enumerate(binned_means) if binned_mean.explained_variance > 0]
    if not eligible:
        return [], binned_means
    predictions = np.stack(map_parallel(lambda index: binned_means[index].interpolate_mean(columns[index]), eligible))
    selected = [eligible[index] for index in run_matching_pursuit(predictions, centered_labels, pursuit_count)]
    by_variance = sorted(eligible, key=lambda index: -round(binned_means[index].explained_variance, 9))
    return list(dict.fromkeys([*selected, *by_variance[:top_count]])), binned_means
