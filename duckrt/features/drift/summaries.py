"""The summary of a sample of one column's values, and the distances between two summaries."""

from collections import Counter
from collections.abc import Container
from dataclasses import dataclass
from enum import IntEnum

import numpy as np

QUANTILE_COUNT = 64
MAX_CATEGORY_COUNT = 256
NOISE_DEVIATIONS = 3  # standard errors of a mean or a fraction that count as sampling noise
KS_CRITICAL_VALUE = 1.73  # of the two-sample Kolmogorov-Smirnov statistic, at p = 0.005


class Change(IntEnum):
    """Indexes the arrays of `compute_distances`. Among equal drifts, the first is reported."""

    NULLS = 0
    NEW_CATEGORIES = 1
    SCALE = 2
    ZEROS = 3
    DISTRIBUTION = 4


@dataclass
class ValueSummary:
    row_count: int
    value_count: int  # not NULL
    # Zeros are counted separately, so that a mostly zero column shows a change in its other values.
    zero_count: int
    quantiles: np.ndarray  # [QUANTILE_COUNT] of the non-zero numbers, or empty
    log_mean: float  # of log10 of their magnitudes
    log_std: float
    categories: dict[str, int]  # counts, commonest first

    @property
    def null_fraction(self) -> float:
        return 1 - self.value_count / max(self.row_count, 1)

    @property
    def zero_fraction(self) -> float:
        return self.zero_count / max(self.value_count, 1)


def summarize_numbers(values: np.ndarray) -> ValueSummary:
    """NaN stands for NULL."""
    numbers = values[~np.isnan(values)]
    non_zero = np.sort(numbers[numbers != 0])
    if not len(non_zero):
        return ValueSummary(len(values), len(numbers), len(numbers), non_zero, 0.0, 0.0, {})
    quantiles = non_zero[((np.arange(QUANTILE_COUNT) + 0.5) * len(non_zero) / QUANTILE_COUNT).astype(np.int64)]
    logs = np.log10(np.abs(non_zero))
    zero_count = len(numbers) - len(non_zero)
    return ValueSummary(len(values), len(numbers), zero_count, quantiles, float(logs.mean()), float(logs.std()), {})


def summarize_categories(values: np.ndarray) -> ValueSummary:
    """`values` are strings or None."""
    counts = Counter(values.tolist())
    null_count = counts.pop(None, 0)
    commonest = sorted(counts.items(), key=lambda pair: (-pair[1], pair[0]))[:MAX_CATEGORY_COUNT]
    return ValueSummary(len(values), len(values) - null_count, 0, np.zeros(0), 0.0, 0.0, dict(commonest))


def compute_distances(reference: ValueSummary, current: ValueSummary, known: Container[str]) -> np.ndarray:
    """[2, changes]: each distance, and the distance that sampling noise explains.

    SCALE is in powers of ten, and the others are fractions of the rows. `known` are the categories that are not new.
    """
    result = np.zeros((2, len(Change)))
    if not (reference.row_count and current.row_count):
        return result
    error = _compute_standard_error(reference.row_count, current.row_count)
    result[:, Change.NULLS] = _compare_fractions(reference.null_fraction, current.null_fraction, error)
    if not (reference.value_count and current.value_count):
        return result
    error = _compute_standard_error(reference.value_count, current.value_count)
    result[:, Change.ZEROS] = _compare_fractions(reference.zero_fraction, current.zero_fraction, error)
    if reference.categories:
        known_count = sum(count for value, count in current.categories.items() if value in known)
        rare_fraction = 1 - sum(count for count in reference.categories.values() if count > 1) / reference.value_count
        # Values that were seen once estimate the rate of unseen ones (Good-Turing).
        result[:, Change.NEW_CATEGORIES] = (1 - known_count / current.value_count, rare_fraction + error * error)
        result[:, Change.DISTRIBUTION] = _compare_categories(reference, current, error)
    elif len(reference.quantiles) and len(current.quantiles):
        error = _compute_standard_error(*(each.value_count - each.zero_count for each in (reference, current)))
        result[:, Change.SCALE] = (
            abs(current.log_mean - reference.log_mean),
            NOISE_DEVIATIONS * reference.log_std * error,
        )
        points = np.concatenate([reference.quantiles, current.quantiles])
        rank_gaps = reference.quantiles.searchsorted(points, "right") - current.quantiles.searchsorted(points, "right")
        result[:, Change.DISTRIBUTION] = (np.abs(rank_gaps).max() / QUANTILE_COUNT, KS_CRITICAL_VALUE * error)
    return result


def _compute_standard_error(first_count: int, second_count: int) -> float:
    """That of a difference between two means, for values of unit variance."""
    return (1 / first_count + 1 / second_count) ** 0.5


def _compare_fractions(reference: float, current: float, error: float) -> tuple[float, float]:
    return abs(current - reference), NOISE_DEVIATIONS * (reference * (1 - reference)) ** 0.5 * error


def _compare_categories(reference: ValueSummary, current: ValueSummary, error: float) -> tuple[float, float]:
    """Return the total variation distance over the reference's categories, with all the others pooled."""
    expected = np.array(list(reference.categories.values())) / reference.value_count
    actual = np.array([current.categories.get(value, 0) for value in reference.categories]) / current.value_count
    distance = (np.abs(actual - expected).sum() + abs(actual.sum() - expected.sum())) / 2
    return distance, (np.sqrt(expected / (2 * np.pi)).sum() + 1) * error
