"""The multiplicative effect of the covariates that `known_ahead` supplies."""

from dataclasses import dataclass

import numpy as np

from duckrt.common.subsampling import select_scattered
from duckrt.features.linear_models import fit_poisson_regression
from duckrt.features.series.smoothing import EPSILON, compute_centered_levels, compute_mean, divide, fill_missing
from duckrt.tasks.series_panel import SeriesPanel

LEVEL_WIDTH = 27  # windows
MAX_FITTED_CELLS = 60_000
PENALTY = 3.0
MAX_LOG_EFFECT = 5.0
REFINEMENT_COUNT = 3
MIN_RELATIVE_CHANGE = 1e-4  # smaller changes of a covariate are rounding errors


@dataclass
class CovariateEffect:
    """A log-linear effect. It is fitted on changes within each entity, so that differences in level do not enter it."""

    coefficients: np.ndarray  # [covariates]
    means: np.ndarray  # [covariates]; a missing value counts as the entity's latest one, or else as this
    units: np.ndarray  # [covariates], the standard deviation of each within an entity

    @classmethod
    def fit(cls, panel: SeriesPanel, values: np.ndarray, seasonal_factors: np.ndarray) -> "CovariateEffect":
        """`values` and `seasonal_factors` are [entities, windows]."""
        window_count = values.shape[1]
        means = compute_mean(panel.covariates[:, :, :window_count], (1, 2))
        effect = cls(np.zeros(len(means)), means, np.zeros(len(means)))
        if not np.nansum(values):
            return effect
        cells = np.flatnonzero(np.isfinite(values))
        cells = cells[select_scattered(len(cells), MAX_FITTED_CELLS)]
        observed = np.where(np.isnan(values), np.nan, effect.fill_covariates(panel)[:, :, :window_count])
        ones = np.ones(values.shape)
        changes = np.stack([(row - compute_centered_levels(row, ones, LEVEL_WIDTH)).ravel()[cells] for row in observed])
        effect.units = np.maximum(changes.std(1), MIN_RELATIVE_CHANGE * np.abs(means) + EPSILON)
        terms = np.vstack([changes / effect.units[:, None], np.ones(len(cells))])  # [covariates + 1, cells]
        # The levels absorb part of the effect until they are adjusted for it.
        for _ in range(REFINEMENT_COUNT):
            factors = seasonal_factors * effect.compute_factors(panel)[:, :window_count]
            expected = (factors * compute_centered_levels(values, factors, LEVEL_WIDTH)).ravel()[cells]
            weights = np.sqrt(expected) / (np.sqrt(expected).mean() + EPSILON)
            ratios = divide(values.ravel()[cells], expected, 0)
            corrections = fit_poisson_regression(terms, ratios, np.full(len(terms), PENALTY), weights)
            effect.coefficients += corrections[:-1] / effect.units
        return effect

    def rank_covariates(self) -> np.ndarray:
        """The indices of the covariates, by descending size of their typical effect."""
        return np.argsort(-np.abs(self.coefficients * self.units).round(9), kind="stable")

    def fill_covariates(self, panel: SeriesPanel) -> np.ndarray:
        """[covariates, entities, windows + steps], with no NaN."""
        covariates = panel.covariates
        latest = np.maximum.accumulate(np.isfinite(covariates) * np.arange(covariates.shape[2]), 2)
        return fill_missing(np.take_along_axis(covariates, latest, 2), self.means[:, None, None])

    def compute_log_effects(self, panel: SeriesPanel) -> np.ndarray:
        """[covariates, entities, windows + steps], relative to the mean of each entity's past windows."""
        covariates = self.fill_covariates(panel)
        means = covariates[:, :, : panel.window_count].mean(2, keepdims=True)
        return self.coefficients[:, None, None] * (covariates - means)

    def compute_factors(self, panel: SeriesPanel) -> np.ndarray:
        """[entities, windows + steps]"""
        return np.exp(self.compute_log_effects(panel).sum(0).clip(-MAX_LOG_EFFECT, MAX_LOG_EFFECT))
