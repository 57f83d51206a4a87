"""The part of an entity's season that the pooled indices miss, from its own earlier cycles."""

from dataclasses import dataclass

import numpy as np

from duckrt.common.subsampling import select_scattered
from duckrt.features.series.pooled_seasons import MIN_INDEX, get_cycle_decay
from duckrt.features.series.smoothing import EPSILON, compute_centered_levels, compute_prefix_sums, divide, fill_missing
from duckrt.tasks.series_panel import SeriesPanel, SeriesRows

MAX_CYCLES = 10
# Candidates for the variance of the true index around 1. An entity's noise is compared with it.
SIGNAL_VARIANCES = (0.003, 0.01, 0.03, 0.1, 0.3, 1.0)
MIN_ERROR_REDUCTION = 0.005
MAX_FITTED_CELLS = 30_000
MIN_WINDOW_FRACTION = 0.03  # a neighbouring window that overlaps less than this is not read


class CycleHistory:
    """Looks up the same position in earlier cycles. A row reads only the windows before its origin."""

    def __init__(self, panel: SeriesPanel, values: np.ndarray, factors: np.ndarray, period: float) -> None:
        """`values` is [entities, windows], and `factors` [entities, windows + steps] are the effects already known."""
        self._decay = get_cycle_decay(period)
        self._cycle_length = period / panel.window_length
        self._positions = panel.positions
        self._values = fill_missing(values)
        self._factors = factors[:, : values.shape[1]] * np.isfinite(values)
        self._value_sums = compute_prefix_sums(self._values)
        self._factor_sums = compute_prefix_sums(self._factors)
        # The noise is measured between successive windows, which share most of their level and season.
        adjusted = divide(self._values, self._factors)
        self._noise_sums = compute_prefix_sums(np.diff(adjusted, axis=1, prepend=np.nan) ** 2 / 2)
        self._square_sums = compute_prefix_sums(adjusted * np.pad(adjusted, ((0, 0), (1, 0)))[:, :-1])

    def compute_deviations(self, rows: SeriesRows) -> tuple[np.ndarray, np.ndarray]:
        """Return the index minus 1 and its sampling variance, both [rows]. They are NaN with no earlier cycle."""
        entity = rows.entity
        width = round(self._cycle_length)
        target = self._positions[rows.target]
        first_cycle = np.ceil((target - rows.origin + 1 - MIN_WINDOW_FRACTION * width) / self._cycle_length).clip(1)
        actual, expected, squared_weights = np.zeros((3, len(entity)))
        for cycle in range(min(MAX_CYCLES, int(self._values.shape[1] / self._cycle_length) + 1)):
            position = target - (first_cycle + cycle) * self._cycle_length
            lower = np.floor(position + MIN_WINDOW_FRACTION).astype(np.int64)
            end = np.minimum(np.maximum(lower - width // 2, 0) + width, rows.origin)
            start = np.maximum(end - width, 0)
            value_sums = self._value_sums[entity, end] - self._value_sums[entity, start]
            level = divide(value_sums, self._factor_sums[entity, end] - self._factor_sums[entity, start], 0)
            neighbors = (lower,) if abs(self._cycle_length - width) < MIN_WINDOW_FRACTION else (lower, lower + 1)
            for window in neighbors:
                is_visible = (window >= 0) & (window < rows.origin)
                weight = self._decay**cycle * np.maximum(1 - np.abs(position - window), 0) * is_visible
                window = window * is_visible
                actual += weight * self._values[entity, window]
                weighted = weight * level * self._factors[entity, window]
                expected += weighted
                squared_weights += weighted**2
        noise = divide(self._noise_sums[entity, rows.origin], self._square_sums[entity, rows.origin], 1 / EPSILON)
        return divide(actual, expected) - 1, noise * divide(squared_weights, expected**2)


@dataclass
class OwnSeason:
    period: float
    signal_variance: float  # of the true index; an index with this sampling variance is shrunk by half

    @classmethod
    def fit(cls, panel: SeriesPanel, values: np.ndarray, factors: np.ndarray, period: float) -> "OwnSeason | None":
        """Choose the shrinkage that best predicts the past windows. Return None if none is better than no index."""
        window_count = values.shape[1]
        width = round(period / panel.window_length)
        past_factors = factors[:, :window_count]
        cells = np.flatnonzero(np.isfinite(values) & (np.arange(window_count) >= width))
        cells = cells[select_scattered(len(cells), MAX_FITTED_CELLS)]
        expected = (past_factors * compute_centered_levels(values, past_factors, width)).ravel()[cells]
        entities, windows = np.divmod(cells, window_count)
        history = CycleHistory(panel, values, factors, period)
        deviations, variances = history.compute_deviations(SeriesRows(entities, windows, windows))

        def compute_error(own_factors: np.ndarray | float) -> float:
            return np.abs(values.ravel()[cells] - expected * own_factors).sum()

        seasons = [cls(period, variance) for variance in SIGNAL_VARIANCES]
        errors = [compute_error(season.shrink(deviations, variances)) for season in seasons]
        is_helpful = min(errors) < (1 - MIN_ERROR_REDUCTION) * compute_error(1.0)
        return seasons[int(np.argmin(errors))] if is_helpful else None

    def shrink(self, deviations: np.ndarray, variances: np.ndarray) -> np.ndarray:
        """[rows] factors, from the result of `CycleHistory.compute_deviations`."""
        shrunk = fill_missing(deviations * self.signal_variance / (self.signal_variance + variances))
        return np.maximum(1 + shrunk, MIN_INDEX)

    def compute_past_factors(self, history: CycleHistory, shape: tuple[int, ...]) -> np.ndarray:
        """[entities, windows]: the factor of each past window, from the windows before it."""
        entities, windows = np.indices(shape).reshape(2, -1)
        return self.shrink(*history.compute_deviations(SeriesRows(entities, windows, windows))).reshape(shape)
