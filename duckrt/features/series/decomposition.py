"""Splits the series of a panel into each entity's level, and factors for its seasons and covariates."""

from dataclasses import dataclass, field

import numpy as np

from duckrt.common.cycles import list_cycles
from duckrt.features.series.covariate_effects import CovariateEffect
from duckrt.features.series.own_seasons import CycleHistory, OwnSeason
from duckrt.features.series.pooled_seasons import PooledIndex, fit_pooled_indices
from duckrt.features.series.smoothing import compute_decayed_ratio, compute_mean, divide, fill_missing
from duckrt.features.target import clip_outliers
from duckrt.tasks.series_panel import SeriesPanel

MAX_NEGATIVE_FRACTION = 0.1  # of the absolute total. Below it, negative values are refunds among positive amounts.
OFFSET_QUANTILE = 0.001
TREND_HALF_LIVES = (2, 18)  # windows


@dataclass
class SeriesDecomposition:
    is_binary: bool
    is_total: bool  # a count or a sum, whose zeros before its first event mean that the entity had not started
    offset: float = 0.0  # levels are measured from this value, which is negative if the target has both signs
    is_flipped: bool = False  # a binary series describes its rarer outcome, whose rate a factor can multiply
    max_value: float = np.inf  # larger values are data entry errors
    typical_level: float = 1.0  # the median level, which stands in for that of an entity with little history
    covariate_effect: CovariateEffect | None = None
    pooled_indices: list[PooledIndex] = field(default_factory=list)
    own_seasons: list[OwnSeason] = field(default_factory=list)
    # [windows]: the time of each window, and by how much all entities' latest level then exceeded their longer one.
    trend_times: np.ndarray = field(default_factory=lambda: np.zeros(1))
    pooled_trends: np.ndarray = field(default_factory=lambda: np.zeros(1))

    @classmethod
    def fit(cls, panel: SeriesPanel, is_binary: bool, is_total: bool) -> "SeriesDecomposition":
        decomposition = cls(is_binary, is_total)
        observed = panel.values[np.isfinite(panel.values)]
        if is_binary:
            decomposition.is_flipped = bool(2 * observed.sum() > len(observed))
        elif len(observed):
            observed = clip_outliers(observed)
            if -observed.clip(max=0).sum() > MAX_NEGATIVE_FRACTION * np.abs(observed).sum():
                decomposition.offset = min(float(np.quantile(observed, OFFSET_QUANTILE)), 0.0)
            decomposition.max_value = float(clip_outliers(np.append(observed, np.inf))[-1])
        values = decomposition.get_history(panel)
        levels = compute_mean(values, 1)
        if levels.any():
            decomposition.typical_level = float(np.median(levels[levels > 0]))
        decomposition._fit_factors(panel, values)
        return decomposition

    @property
    def periods(self) -> list[float]:
        """The cycles that the data shows."""
        return sorted({index.period for index in self.pooled_indices} | {season.period for season in self.own_seasons})

    def get_history(self, panel: SeriesPanel) -> np.ndarray:
        """[entities, windows]: the values above `offset`, with NaN where an entity had not started."""
        if self.is_binary:
            return 1 - panel.values if self.is_flipped else panel.values
        values = np.maximum(np.minimum(panel.values, self.max_value) - self.offset, 0)
        if self.is_total and not self.offset:
            values[~np.logical_or.accumulate(values > 0, 1)] = np.nan
        return values

    def compute_pooled_factors(self, panel: SeriesPanel, is_training: bool = True) -> np.ndarray:
        """[entities, windows + steps]"""
        factors = np.ones((len(panel.values), len(panel.times)))
        for index in self.pooled_indices:
            factors *= index.compute_factors(panel, is_training)
        return factors

    def compute_covariate_factors(self, panel: SeriesPanel) -> np.ndarray:
        """[entities, windows + steps]"""
        if self.covariate_effect:
            return self.covariate_effect.compute_factors(panel)
        return np.ones((len(panel.values), len(panel.times)))

    def _fit_factors(self, panel: SeriesPanel, values: np.ndarray) -> None:
        past = np.s_[:, : panel.window_count]
        if len(panel.covariates):
            self.covariate_effect = CovariateEffect.fit(panel, values, np.ones(values.shape))
        self.pooled_indices = fit_pooled_indices(panel, values, self.compute_covariate_factors(panel)[past])
        pooled_factors = self.compute_pooled_factors(panel)
        if self.covariate_effect and self.pooled_indices:
            self.covariate_effect = CovariateEffect.fit(panel, values, pooled_factors[past])
        factors = (pooled_factors * self.compute_covariate_factors(panel))[past]
        self._fit_pooled_trends(panel, values, np.where(np.isnan(values), np.nan, factors))
        for period in list_cycles(panel.window_length, panel.window_count * panel.window_length):
            if season := OwnSeason.fit(panel, values, factors, period):
                self.own_seasons.append(season)
                history = CycleHistory(panel, values, factors, period)
                factors = factors * season.compute_past_factors(history, values.shape)

    def _fit_pooled_trends(self, panel: SeriesPanel, values: np.ndarray, factors: np.ndarray) -> None:
        """One entity's noise hides a change of a few percent, which the sum over all entities shows."""
        short, long = (fill_missing(compute_decayed_ratio(values, factors, life)[:, 1:]) for life in TREND_HALF_LIVES)
        self.trend_times = panel.times[: panel.window_count]
        self.pooled_trends = divide(divide(short, np.sqrt(long), 0).sum(0), np.sqrt(long).sum(0), 1) - 1
