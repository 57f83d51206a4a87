"""Moving sums along the windows of a panel. A NaN is skipped, and no row of a result depends on another row."""

import numpy as np

EPSILON = 1e-12


def divide(numerator: np.ndarray, denominator: np.ndarray, default: float = np.nan) -> np.ndarray:
    """Return the quotient, or `default` where `denominator` is not positive."""
    quotient = np.full(np.broadcast_shapes(numerator.shape, denominator.shape), default, np.float64)
    return np.divide(numerator, denominator, out=quotient, where=denominator > 0)


def fill_missing(values: np.ndarray, default: float | np.ndarray = 0.0) -> np.ndarray:
    return np.where(np.isnan(values), default, values)


def compute_mean(values: np.ndarray, axis: int | tuple[int, ...] | None = None) -> np.ndarray:
    """The mean of the values that are not NaN, or 0 if there are none."""
    return divide(np.asarray(np.nansum(values, axis)), np.asarray(np.isfinite(values).sum(axis)), 0)


def compute_prefix_sums(values: np.ndarray) -> np.ndarray:
    """[rows, windows + 1]: element t is the sum of the first t windows."""
    return np.pad(np.nancumsum(values, 1), ((0, 0), (1, 0)))


def compute_decayed_sums(values: np.ndarray, half_life: float) -> np.ndarray:
    """[rows, windows + 1]: like `compute_prefix_sums`, with a weight that halves every `half_life` windows."""
    decay = 0.5 ** (1 / half_life)
    sums = np.pad(fill_missing(values).T, ((1, 0), (0, 0))).copy(order="C")  # [windows + 1, rows]
    for index in range(1, len(sums)):
        sums[index] += decay * sums[index - 1]
    return sums.T


def compute_decayed_ratio(numerator: np.ndarray, denominator: np.ndarray, half_life: float) -> np.ndarray:
    """[rows, windows + 1]: the ratio of two decayed sums, or NaN before the first window of `denominator`."""
    return divide(compute_decayed_sums(numerator, half_life), compute_decayed_sums(denominator, half_life))


def compute_centered_levels(values: np.ndarray, factors: np.ndarray, width: int) -> np.ndarray:
    """[rows, windows]: the sum of `values` over that of `factors`, in the `width` windows around each window."""
    window_count = values.shape[1]
    starts = np.clip(np.arange(window_count) - width // 2, 0, max(window_count - width, 0))
    ends = np.minimum(starts + width, window_count)
    value_sums = compute_prefix_sums(values)
    factor_sums = compute_prefix_sums(np.where(np.isnan(values), 0, factors))
    return divide(value_sums[:, ends] - value_sums[:, starts], factor_sums[:, ends] - factor_sums[:, starts], 0)
