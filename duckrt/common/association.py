"""Measures of how well one array predicts another. Arrays are (row_count,) unless a comment says otherwise."""

import numpy as np

MAX_CLASS_COUNT = 12
MAX_BIN_COUNT = 64
MIN_ROWS_PER_BIN = 10


def compute_ranks(values: np.ndarray) -> np.ndarray:
    """Return fractional ranks in (0, 1). Tied values share their midrank."""
    _, codes, counts = np.unique(values, return_inverse=True, return_counts=True)
    return (np.cumsum(counts) - counts / 2)[codes] / len(values)


def compute_correlations(values: np.ndarray, references: np.ndarray) -> np.ndarray:
    """Return the Pearson correlation of `values` with each row of `references`, which is (..., row_count)."""
    values = values - values.mean()
    references = references - references.mean(-1, keepdims=True)
    norms = np.sqrt((references**2).sum(-1) * (values @ values))
    return references @ values / np.maximum(norms, 1e-12)


def compute_rank_correlation(first: np.ndarray, second: np.ndarray) -> float:
    """Return Spearman's correlation, or 0 if either array is constant."""
    return float(compute_correlations(compute_ranks(first), compute_ranks(second)))


def compute_auroc(values: np.ndarray, is_positive: np.ndarray) -> float:
    """Both classes must be present."""
    return float((compute_ranks(values)[is_positive].mean() - is_positive.mean() / 2) / (1 - is_positive.mean()))


def encode_bins(values: np.ndarray, is_ordered: bool) -> np.ndarray:
    """Return a code for each category, or for each quantile bin if `is_ordered`. NaN has its own code."""
    if is_ordered and len(np.unique(values)) > MAX_CLASS_COUNT:
        bin_count = min(MAX_BIN_COUNT, max(len(values) // MIN_ROWS_PER_BIN, 2))
        values = np.where(np.isnan(values), -1, np.floor(compute_ranks(values) * bin_count))
    return np.unique(values, return_inverse=True)[1]


def encode_targets(labels: np.ndarray, is_ordered: bool) -> np.ndarray:
    """(row_count,) -> (row_count, output_count): ranks if `is_ordered`, or indicators of the most frequent classes."""
    if is_ordered:
        return compute_ranks(labels)[:, None]
    classes, counts = np.unique(labels, return_counts=True)
    return (labels[:, None] == classes[np.argsort(-counts, kind="stable")[:MAX_CLASS_COUNT]]).astype(float)


def compute_explained_variance(codes: np.ndarray, targets: np.ndarray) -> float:
    """Return the leave-one-out R² of each code's mean as a prediction of `targets` (row_count, output_count)."""
    targets = targets - targets.mean(0)
    sums = np.column_stack([np.bincount(codes, column) for column in targets.T])
    predictions = (sums[codes] - targets) / np.maximum(np.bincount(codes)[codes, None] - 1, 1)
    variance = (targets**2).sum()
    return float(1 - ((targets - predictions) ** 2).sum() / variance) if variance else 0.0
