"""The inputs of the series model for one entity, origin and target window.

They are ratios to the entity's level, so that series of all sizes share one model.
"""

from dataclasses import dataclass, replace
from enum import Enum, auto

import numpy as np

from duckrt.features.series.covariate_effects import CovariateEffect
from duckrt.features.series.decomposition import TREND_HALF_LIVES, SeriesDecomposition
from duckrt.features.series.own_seasons import CycleHistory
from duckrt.features.series.smoothing import (
    compute_decayed_ratio,
    compute_decayed_sums,
    compute_prefix_sums,
    divide,
    fill_missing,
)
from duckrt.tasks.series_panel import SeriesPanel, SeriesRows

# All in windows.
LEVEL_HALF_LIVES = (0.5, 2, 6, 18, 54)
SCALE_HALF_LIVES = (6, 54)  # the level is the mean of these two, so it does not vanish soon after the last event
RECENT_HALF_LIFE = 4
LONG_HALF_LIFE = 24
OWN_EFFECT_PRIOR_WINDOWS = 3.0

TYPICAL_LEVEL_DECAY_POWER = 3  # of the number of positive windows, by which the typical level fades from an entity's
MAX_TREE_COVARIATES = 8
MAX_LAGGED_COVARIATES = 2
RAW_LAG_COUNT = 4


class SeriesTopic(Enum):
    """What a feature says about a prediction. An explanation reports one effect for each."""

    HISTORY = auto()
    SEASON = auto()
    COVARIATE = auto()
    RELATIONAL = auto()  # a feature of the one-step model


@dataclass(frozen=True)
class SeriesFeature:
    values: np.ndarray  # [rows]
    topic: SeriesTopic = SeriesTopic.HISTORY
    index: int = 0  # of the covariate or the relational feature

    def __getitem__(self, rows: np.ndarray) -> "SeriesFeature":
        return replace(self, values=self.values[rows])


@dataclass
class SeriesInputs:
    """Every array has shape [rows], unless its comment gives another."""

    level: np.ndarray  # positive; 1 for a binary target
    seasonal_factor: np.ndarray
    covariate_factor: np.ndarray
    step: np.ndarray  # the distance in windows from the last visible window to the target window
    relative_levels: np.ndarray  # [LEVEL_HALF_LIVES, rows], in units of `level`
    relative_trend: np.ndarray  # the change that all entities' trend implies, in units of `level`
    relative_typical_level: np.ndarray  # the part of `level` that is borrowed from other entities
    own_covariate_effect: SeriesFeature  # the fraction by which this entity's response exceeds the pooled one
    noise: np.ndarray  # the entity's past absolute error, in units of `level`
    factor_change: np.ndarray  # the log ratio of the target window's factors to those of the latest windows
    features: list[SeriesFeature]  # for the trees

    @property
    def scale(self) -> np.ndarray:
        return self.level * self.seasonal_factor * self.covariate_factor

    def take(self, rows: np.ndarray) -> "SeriesInputs":
        arrays = {name: value[..., rows] for name, value in vars(self).items() if isinstance(value, np.ndarray)}
        features = [feature[rows] for feature in self.features]
        return SeriesInputs(**arrays, own_covariate_effect=self.own_covariate_effect[rows], features=features)

    def with_relational_features(self, values: np.ndarray) -> "SeriesInputs":
        """`values` is [rows, features]."""
        added = [SeriesFeature(column, SeriesTopic.RELATIONAL, index) for index, column in enumerate(values.T)]
        return replace(self, features=[*self.features, *added])


class _CovariateHistory:
    """The covariates of a panel, and each entity's past response to them."""

    def __init__(self, effect: CovariateEffect, panel: SeriesPanel, values: np.ndarray, expected: np.ndarray) -> None:
        """`expected` [entities, windows] predicts `values` from earlier windows and the pooled effect."""
        past = np.s_[:, : panel.window_count]
        is_observed = np.isfinite(values)
        self._indices = effect.rank_covariates()[:MAX_TREE_COVARIATES].tolist()
        self._covariates = effect.fill_covariates(panel)[self._indices]
        self._log_factors = np.log(effect.compute_factors(panel))
        *self._means, self._mean_log_factors = (
            compute_decayed_ratio(series[past] * is_observed, is_observed, LONG_HALF_LIFE)
            for series in (*self._covariates, self._log_factors)
        )
        relative_errors = divide(values - expected, (values + expected) / 2)
        changes = self._log_factors[past] - self._mean_log_factors[:, :-1]
        squares = compute_prefix_sums(changes**2 * np.isfinite(relative_errors))
        prior = OWN_EFFECT_PRIOR_WINDOWS * divide(squares, compute_prefix_sums(is_observed), 0)
        self._own_slopes = divide(compute_prefix_sums(changes * relative_errors), squares + prior, 0)

    def compute_features(self, rows: SeriesRows) -> list[SeriesFeature]:
        """The first feature is `SeriesInputs.own_covariate_effect`."""
        at_origin = (rows.entity, rows.origin)
        change = fill_missing(self._log_factors[rows.entity, rows.target] - self._mean_log_factors[at_origin])
        features = [SeriesFeature(self._own_slopes[at_origin] * change, SeriesTopic.COVARIATE, self._indices[0])]
        for rank, (index, covariate) in enumerate(zip(self._indices, self._covariates, strict=True)):
            windows = [rows.target]
            if rank < MAX_LAGGED_COVARIATES:
                windows += [(rows.target - 1).clip(0), (rows.origin - 1).clip(0)]
            columns = [covariate[rows.entity, window] - self._means[rank][at_origin] for window in windows]
            columns.append(covariate[rows.entity, rows.target])
            features += [SeriesFeature(column, SeriesTopic.COVARIATE, index) for column in columns]
        return features


class SeriesInputBuilder:
    """Computes running sums over a panel once. The inputs of a row then read only the windows before its origin."""

    def __init__(self, decomposition: SeriesDecomposition, panel: SeriesPanel, is_training: bool) -> None:
        self._decomposition = decomposition
        self._panel = panel
        self._values = values = decomposition.get_history(panel)
        self._pooled_factors = decomposition.compute_pooled_factors(panel, is_training)
        self._covariate_factors = decomposition.compute_covariate_factors(panel)
        factors = (self._pooled_factors * self._covariate_factors)[:, : panel.window_count]
        self._cycle_histories = []
        for season in decomposition.own_seasons:
            self._cycle_histories.append(CycleHistory(panel, values, factors, season.period))
            factors = factors * season.compute_past_factors(self._cycle_histories[-1], values.shape)
        is_observed = np.isfinite(values)
        is_positive = values > 0
        factors = np.where(is_observed, factors, np.nan)

        # The remaining arrays are [entities, windows + 1], indexed by the origin.
        self._levels = {life: compute_decayed_ratio(values, factors, life) for life in LEVEL_HALF_LIVES}
        expected = self._levels[SCALE_HALF_LIVES[0]][:, :-1] * factors
        self._noise = compute_decayed_ratio(np.abs(values - expected), factors * np.isfinite(expected), LONG_HALF_LIFE)
        self._recent_factors = compute_decayed_ratio(factors, is_observed, RECENT_HALF_LIFE)
        self._positive_counts = compute_prefix_sums(is_positive)
        self._unscaled_statistics = [compute_prefix_sums(is_observed), _count_windows_since(is_positive)]
        self._root_levels = []  # closer to the median of a skewed series than its mean is
        for life in (RECENT_HALF_LIFE, LONG_HALF_LIFE):
            window_counts = compute_decayed_sums(is_observed, life)
            self._unscaled_statistics.append(divide(compute_decayed_sums(is_positive, life), window_counts))
            self._root_levels.append(divide(compute_decayed_sums(np.sqrt(values / factors), life), window_counts) ** 2)
        effect = decomposition.covariate_effect
        self._covariate_history = _CovariateHistory(effect, panel, values, expected) if effect else None

    def compute_inputs(self, rows: SeriesRows) -> SeriesInputs:
        decomposition = self._decomposition
        panel = self._panel
        at_origin = (rows.entity, rows.origin)
        levels = {life: fill_missing(level[at_origin]) for life, level in self._levels.items()}
        borrowed = decomposition.typical_level / (1 + self._positive_counts[at_origin]) ** TYPICAL_LEVEL_DECAY_POWER
        level = borrowed + np.mean([levels[life] for life in SCALE_HALF_LIVES], 0)
        if decomposition.is_binary:
            level = np.ones(len(level))
        seasonal_factor, seasonal_features = self._compute_seasonal_features(rows, level)
        covariate_factor = self._covariate_factors[rows.entity, rows.target]
        covariate_features = self._covariate_history.compute_features(rows) if self._covariate_history else []
        step = panel.positions[rows.target] - rows.origin + 1
        relative_levels = np.stack(list(levels.values())) / level
        noise = self._noise[at_origin] / level
        history_columns = [
            *relative_levels,
            *(root_level[at_origin] / level for root_level in self._root_levels),
            *(statistic[at_origin] for statistic in self._unscaled_statistics),
            noise,
            np.log(level),
            step,
        ]
        if self._covariate_history:  # the trees can then tell a promoted window from a new level
            lags = rows.origin - np.arange(1, RAW_LAG_COUNT + 1)[:, None]
            history_columns += list(np.where(lags >= 0, self._values[rows.entity, lags.clip(0)], np.nan) / level)
        # A stored model keeps the last trend that it saw.
        trends = np.interp(
            panel.times[(rows.origin - 1).clip(0)], decomposition.trend_times, decomposition.pooled_trends
        )
        recent_factor = fill_missing(self._recent_factors[at_origin], 1.0)
        return SeriesInputs(
            level=level,
            seasonal_factor=seasonal_factor,
            covariate_factor=covariate_factor,
            step=step,
            relative_levels=relative_levels,
            relative_trend=trends * levels[TREND_HALF_LIVES[1]] / level,
            relative_typical_level=borrowed / level,
            own_covariate_effect=next(iter(covariate_features), SeriesFeature(np.zeros(len(level)))),
            noise=noise,
            factor_change=np.log(seasonal_factor * covariate_factor / recent_factor),
            features=[*map(SeriesFeature, history_columns), *seasonal_features, *covariate_features],
        )

    def _compute_seasonal_features(self, rows: SeriesRows, level: np.ndarray) -> tuple[np.ndarray, list[SeriesFeature]]:
        """Return the seasonal factor of each target window, and the features that describe its season."""
        decomposition = self._decomposition
        factor = self._pooled_factors[rows.entity, rows.target]
        columns = [factor] if decomposition.pooled_indices else []
        for season, history in zip(decomposition.own_seasons, self._cycle_histories, strict=True):
            deviations, variances = history.compute_deviations(rows)
            factor = factor * season.shrink(deviations, variances)
            columns.append(deviations)
        for period in decomposition.periods:
            columns.append(self._panel.take_previous_cycle(self._values, rows, period) / level)
            columns.append(self._panel.times[rows.target] / period % 1)
        return factor, [SeriesFeature(column, SeriesTopic.SEASON) for column in columns]


def _count_windows_since(is_marked: np.ndarray) -> np.ndarray:
    """[entities, windows + 1]: the distance from each origin to the latest marked window before it, or NaN."""
    window_numbers = np.arange(is_marked.shape[1] + 1)
    latest = np.maximum.accumulate(np.pad(is_marked, ((0, 0), (1, 0))) * window_numbers, 1)
    return np.where(latest > 0, window_numbers - latest, np.nan)
