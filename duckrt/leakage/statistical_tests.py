"""Tests of whether one array is a deterministic function of another, and not merely correlated with it.

All arrays have shape (row_count,) unless a comment says otherwise. `values` is the column under test, and `reference`
is the aggregate or timestamp that it may have been computed from.
"""

from collections.abc import Callable

import numpy as np

FunctionTest = Callable[[np.ndarray, np.ndarray], bool]  # (values, reference) -> whether values = f(reference)

MIN_ROW_COUNT = 8  # no check reports a leak on fewer rows
MAX_CATEGORY_COUNT = 12  # a column with at most this many distinct values may be a flag, a status or a bin
MAX_DISCRETE_VALUE_COUNT = 20  # a numeric column with more distinct values is treated as continuous
MAX_SQUARED_Z_SCORE = 6  # clips outliers in a mean of squared z-scores

# estimate_rounding_tolerance
MAX_DECIMAL_COUNT = 5
HALF_UNIT_TOLERANCE = 0.5001  # half a unit in the last decimal, plus floating-point error

# has_exact_matches
RELATIVE_TOLERANCE = 1e-6
MIN_MATCH_FRACTION = 0.05
MIN_DISTINCT_MATCHES = 4
MIN_PEAK_RATIO = 4  # of exact matches to near misses or chance matches
PEAK_PSEUDOCOUNT = 1
MAX_MATCHES_PER_VALUE = 3
SUFFICIENT_MATCH_COUNT = 60  # a larger sample does not need more distinct matches than this one
NEAR_TOTAL_MATCH_FRACTION = 0.9
MAX_CHANCE_MATCH_FRACTION = 0.7
MAX_BOUND_VIOLATION_FRACTION = 0.01
BOUND_PSEUDOCOUNT = 3
MIN_BOUND_CHANCE_RATIO = 2
MIN_BOUND_DISTINCT_MATCHES = 5
MIN_BOUND_CARDINALITY_RATIO = 0.5

# is_monotonic_function
MIN_MONOTONIC_STEP_COUNT = 12
MAX_DISCORDANT_FRACTION = 0.05

# is_binned_function
MIN_BINNED_ROW_COUNT = 50
ROWS_PER_EXTRA_BOUNDARY = 150  # tolerates noise: one more change of value for each this many rows
MIN_MINORITY_ROW_COUNT = 15
MIN_DISTINCT_REFERENCE_VALUES = 8
MIN_DENSITY_WINDOW = 4  # rows on each side of a boundary
ROWS_PER_DENSITY_WINDOW_ROW = 20
MAX_BOUNDARY_GAP_RATIO = 1.8
MIN_DENSE_BOUNDARY_FRACTION = 2 / 3


def count_distinct(values: np.ndarray) -> int:
    return len(np.unique(values))


def estimate_rounding_tolerance(values: np.ndarray) -> float:
    """Return the largest rounding error that the number of decimals in `values` allows."""
    for decimal_count in range(MAX_DECIMAL_COUNT):
        if np.allclose(values, values.round(decimal_count), rtol=1e-7, atol=0):
            return HALF_UNIT_TOLERANCE * 10.0**-decimal_count
    return HALF_UNIT_TOLERANCE * 10.0**-MAX_DECIMAL_COUNT


def find_mode(values: np.ndarray, width: float) -> float:
    """Return the midpoint of the largest group of `values` that fits in an interval of `width`."""
    ordered = np.sort(values)
    stops = np.searchsorted(ordered, ordered + width, "right")
    start = int(np.argmax(stops - np.arange(len(ordered))))
    return float(ordered[start] + ordered[stops[start] - 1]) / 2


def has_exact_matches(values: np.ndarray, reference: np.ndarray, tolerance: float) -> bool:
    """Test whether `values` equals `reference`, within `tolerance`, more often than a noisy predictor would.

    A predictor has as many near misses as exact matches. Not every row has to match: `values` may include rows that
    were deleted since, or omit the newest. Rows where `reference` is 0 are not evidence.
    """
    residuals = values - reference
    margins = tolerance + RELATIVE_TOLERANCE * np.abs(reference)
    is_nonzero = reference != 0
    is_match = (np.abs(residuals) <= margins) & is_nonzero
    match_count = int(is_match.sum())
    nonzero_count = int(is_nonzero.sum())
    if match_count < max(MIN_ROW_COUNT, MIN_MATCH_FRACTION * nonzero_count):
        return False
    distinct_match_count = count_distinct(reference[is_match])
    if distinct_match_count < MIN_DISTINCT_MATCHES:
        return False

    # If all values are multiples of 10, a near miss has a residual of 10.
    step = np.maximum(2 * margins, np.diff(np.unique([values, reference])).min())
    near_miss_counts = [int((np.abs(residuals + sign * step) < step / 2)[is_nonzero].sum()) for sign in (-1, 1)]
    chance_match_count = int(((np.abs(np.roll(values, 1) - reference) <= margins) & is_nonzero).sum())
    reference_cardinality = count_distinct(reference)

    has_peak = match_count >= MIN_PEAK_RATIO * (max(*near_miss_counts, chance_match_count) + PEAK_PSEUDOCOUNT)
    possible_distinct_count = min(match_count, reference_cardinality, SUFFICIENT_MATCH_COUNT)
    if has_peak and MAX_MATCHES_PER_VALUE * distinct_match_count >= possible_distinct_count:
        return True

    nearly_all_match = match_count >= NEAR_TOTAL_MATCH_FRACTION * nonzero_count
    if nearly_all_match and chance_match_count <= MAX_CHANCE_MATCH_FRACTION * nonzero_count:
        return True

    # The remaining case is a one-sided bound that is often reached. A capacity also bounds a count, but it has few
    # distinct values.
    violation_count = min(int((residuals < -margins).sum()), int((residuals > margins).sum()))
    return (
        violation_count <= MAX_BOUND_VIOLATION_FRACTION * len(residuals)
        and match_count >= MIN_PEAK_RATIO * (min(near_miss_counts) + BOUND_PSEUDOCOUNT)
        and match_count >= MIN_BOUND_CHANCE_RATIO * chance_match_count
        and count_distinct(values) >= MIN_BOUND_CARDINALITY_RATIO * reference_cardinality
        and distinct_match_count >= MIN_BOUND_DISTINCT_MATCHES
    )


def is_monotonic_function(values: np.ndarray, reference: np.ndarray) -> bool:
    """Test whether `values` increases, or decreases, even between rows that are adjacent in `reference` order."""
    order = np.argsort(reference)
    directions = np.sign(np.diff(values[order]))
    is_untied = np.diff(reference[order]) > 0
    increase_count = int((directions[is_untied] > 0).sum())
    decrease_count = int((directions[is_untied] < 0).sum())
    concordant_count = max(increase_count, decrease_count)
    discordant_count = min(increase_count, decrease_count) + int((directions[~is_untied] != 0).sum())
    if concordant_count < MIN_MONOTONIC_STEP_COUNT:
        return False
    return discordant_count <= MAX_DISCORDANT_FRACTION * concordant_count


def is_binned_function(values: np.ndarray, reference: np.ndarray) -> bool:
    """Test whether each of `values` covers one interval of `reference`, with boundaries where `reference` is dense.

    A strong causal feature can also separate the rows, but then few rows lie near the boundary.
    """
    row_count = len(values)
    order = np.argsort(reference)
    boundaries = np.flatnonzero(np.diff(values[order])) + 1
    extra_boundary_count = row_count // ROWS_PER_EXTRA_BOUNDARY
    if row_count < MIN_BINNED_ROW_COUNT or not 0 < len(boundaries) <= MAX_CATEGORY_COUNT + extra_boundary_count:
        return False
    _, bin_sizes = np.unique(values, return_counts=True)
    if (
        row_count - bin_sizes.max() < MIN_MINORITY_ROW_COUNT
        or len(boundaries) > len(bin_sizes) + extra_boundary_count
        or count_distinct(reference) < MIN_DISTINCT_REFERENCE_VALUES
    ):
        return False
    is_dense = _test_boundary_densities(reference[order], boundaries)
    return bool(is_dense) and sum(is_dense) / len(is_dense) > MIN_DENSE_BOUNDARY_FRACTION


def _test_boundary_densities(sorted_reference: np.ndarray, boundaries: np.ndarray) -> list[bool]:
    """Compare the range of the rows around each boundary with that of as many rows further out on both sides.

    Boundaries too close to either end are omitted from the result.
    """
    row_count = len(sorted_reference)
    resolution = np.diff(np.unique(sorted_reference)).min()
    max_window = row_count // ROWS_PER_DENSITY_WINDOW_ROW + MIN_DENSITY_WINDOW
    is_dense = []
    for boundary in boundaries.tolist():
        # A third of the rows on each side: two windows, and a margin that excludes the sparse tail.
        window = min(boundary // 3, (row_count - boundary) // 3, max_window)
        if window < MIN_DENSITY_WINDOW:
            continue
        indices = [boundary - 2 * window, boundary - window, boundary + window - 1, boundary + 2 * window - 1]
        outer_left, left, right, outer_right = sorted_reference[indices]
        outer_range = left - outer_left + outer_right - right
        is_dense.append(right - left <= MAX_BOUNDARY_GAP_RATIO * outer_range + resolution)
    return is_dense


def compute_dispersion_ratio(values: np.ndarray, variances: np.ndarray, order: np.ndarray) -> float:
    """Return the mean squared difference of adjacent `values` in `order`, divided by its sampling variance.

    The ratio is about 1 or more, unless `order` was computed from the noise in `values`.
    """
    ordered_variances = variances[order]
    pair_variances = np.maximum(ordered_variances[1:] + ordered_variances[:-1], 1e-300)
    squared_z_scores = np.diff(values[order]) ** 2 / pair_variances
    return float(np.minimum(squared_z_scores, MAX_SQUARED_Z_SCORE).mean())
