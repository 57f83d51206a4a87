"""Prediction intervals around the series model's median, calibrated on its errors in several past windows."""

from dataclasses import dataclass

import numpy as np

from duckrt.features.linear_models import fit_poisson_regression
from duckrt.features.series.inputs import SeriesInputs
from duckrt.features.series.smoothing import EPSILON, fill_missing

ERROR_LEVELS = np.array(
    [0, 0.005, 0.025, 0.05, 0.1, 0.15, 0.25, 0.35, 0.5, 0.65, 0.75, 0.85, 0.9, 0.95, 0.975, 0.995, 1]
)
RATIO_SMOOTHING = 0.02  # keeps the logarithm of a ratio to the scale finite
SPREAD_PENALTY = 5.0
MAX_ERROR_QUANTILE = 0.995
MIN_STEP_EXPONENT = 0.02  # an interval grows at least with this power of the step
MAX_STEP_EXPONENT = 1.0
MIN_BIN_ROWS = 400
MAX_BIN_COUNT = 6


def _compute_spread_terms(inputs: SeriesInputs, mean: np.ndarray) -> np.ndarray:
    """[terms, rows]. The first is the logarithm of the step."""
    return np.stack(
        [
            np.log(inputs.step),
            np.log(fill_missing(inputs.noise, 1.0) + RATIO_SMOOTHING),
            np.log(mean / inputs.scale + RATIO_SMOOTHING),
            np.log(inputs.seasonal_factor * inputs.covariate_factor),
            np.log(inputs.level),
        ]
    )


@dataclass
class SeriesIntervals:
    """An error is its expected absolute size (the spread), times a quantile of such standardized errors."""

    term_ranges: np.ndarray  # [terms, 2]; a term is clipped to the range that the fit saw
    spread_weights: np.ndarray  # [terms + 1], of a log-linear model whose last term is constant
    # A series that is near zero relative to its spread has skewed errors, so the quantiles depend on that ratio.
    bin_edges: np.ndarray  # [bins - 1]
    error_quantiles: np.ndarray  # [bins, ERROR_LEVELS]

    @classmethod
    def fit(cls, inputs: SeriesInputs, mean: np.ndarray, errors: np.ndarray) -> "SeriesIntervals":
        """`errors` [rows] are labels minus medians."""
        terms = _compute_spread_terms(inputs, mean)
        ranges = np.column_stack([terms.min(1), terms.max(1)])
        ranges[0, 1] = np.inf
        sizes = np.abs(errors) / inputs.scale
        sizes = np.minimum(sizes, np.quantile(sizes, MAX_ERROR_QUANTILE, method="higher")) + EPSILON
        centers = terms.mean(1)
        centered_terms = np.vstack([terms - centers[:, None], np.ones(len(sizes))])
        penalties = np.full(len(centered_terms), SPREAD_PENALTY)
        weights = fit_poisson_regression(centered_terms, sizes / sizes.mean(), penalties, np.ones(len(sizes)))
        weights[0] = np.clip(weights[0], MIN_STEP_EXPONENT, MAX_STEP_EXPONENT)
        weights[-1] += np.log(sizes.mean()) - weights[:-1] @ centers
        intervals = cls(ranges, weights, np.zeros(0), np.zeros(0))

        spreads = intervals._compute_spreads(inputs, mean)
        bin_count = int(np.clip(len(sizes) // MIN_BIN_ROWS, 1, MAX_BIN_COUNT))
        edges = np.unique(np.quantile(mean / spreads, np.arange(1, bin_count) / bin_count, method="lower"))
        intervals.bin_edges = edges[edges < (mean / spreads).max()]
        bins = np.searchsorted(intervals.bin_edges, mean / spreads)
        intervals.error_quantiles = np.stack(
            [
                np.quantile((errors / spreads)[bins == index], ERROR_LEVELS, method="weibull")
                for index in range(len(intervals.bin_edges) + 1)
            ]
        )
        return intervals

    def predict_offsets(self, inputs: SeriesInputs, mean: np.ndarray, coverage: float) -> np.ndarray:
        """[2, rows]: the lower and the upper bound, minus the median."""
        spreads = self._compute_spreads(inputs, mean)
        levels = np.array([1 - coverage, 1 + coverage]) / 2
        quantiles = np.stack([np.interp(levels, ERROR_LEVELS, row) for row in self.error_quantiles])  # [bins, 2]
        return quantiles[np.searchsorted(self.bin_edges, mean / spreads)].T * spreads

    def _compute_spreads(self, inputs: SeriesInputs, mean: np.ndarray) -> np.ndarray:
        terms = _compute_spread_terms(inputs, mean).clip(self.term_ranges[:, :1], self.term_ranges[:, 1:])
        return inputs.scale * np.exp((self.spread_weights[:-1, None] * terms).sum(0) + self.spread_weights[-1])
