"""A linear model of an entity's levels, which extrapolates, and trees that correct it.

A numeric label is divided by `SeriesInputs.scale`, and its errors are weighted by that scale.
"""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from scipy.special import expit

from duckrt.common.parallel import run_parallel
from duckrt.common.subsampling import select_scattered
from duckrt.common.workspace import Workspace
from duckrt.features.linear_models import fit_logistic_regression, solve_ridge
from duckrt.features.series.inputs import LEVEL_HALF_LIVES, SCALE_HALF_LIVES, SeriesFeature, SeriesInputs, SeriesTopic
from duckrt.features.series.smoothing import EPSILON
from duckrt.features.target import logit
from duckrt.heads.gbdt import GbdtModel

LINEAR_PENALTY = 10.0
RATE_SMOOTHING = 0.02  # keeps the logit of an entity's rate finite
MAX_RATIO_QUANTILE = 0.999  # larger ratios of a label to its scale are clipped for the squared loss
MAX_EXTREME_ENTITIES = 5
MIN_ENTITIES_PER_EXTREME = 8
MAX_SCALE_QUANTILE = 0.995  # no row gets more weight than this quantile of the scales

MIN_TREE_ROWS = 200
MEDIAN_ROUNDS = 70
MEAN_ROUNDS = 40
TREE_PARAMETERS: dict[str, Any] = {"learning_rate": 0.1, "feature_fraction": 0.5, "extra_trees": False}
MAX_LEAF_ROWS = 100
TREE_WEIGHTS = np.linspace(0, 1, 5)
DEFAULT_TREE_WEIGHT = 0.5
MIN_TREE_WEIGHT_GAIN = 0.003  # of the validation loss, for a move from the default to 0 or 1


@dataclass
class SeriesExamples:
    """Every array has shape [rows]."""

    inputs: SeriesInputs
    entities: np.ndarray
    labels: np.ndarray  # above the decomposition's offset
    weights: np.ndarray  # for recency

    def take(self, rows: np.ndarray) -> "SeriesExamples":
        return SeriesExamples(self.inputs.take(rows), self.entities[rows], self.labels[rows], self.weights[rows])

    def clip_extremes(self, values: np.ndarray) -> np.ndarray:
        """Clip `values` [rows] for a squared loss. One launch is the target of many rows, so entities count too."""
        entity_maxima = np.zeros(self.entities.max() + 1)
        np.maximum.at(entity_maxima, self.entities, np.abs(values))
        extreme_count = min(int(np.count_nonzero(entity_maxima)) // MIN_ENTITIES_PER_EXTREME, MAX_EXTREME_ENTITIES)
        limit = min(np.sort(entity_maxima)[-extreme_count - 1], np.quantile(np.abs(values), MAX_RATIO_QUANTILE))
        return np.clip(values, -limit, limit) if limit else values


def list_linear_terms(inputs: SeriesInputs, is_binary: bool) -> list[SeriesFeature]:
    """The levels come first. The weight of each changes with the step, which extrapolates or damps a trend."""
    log_step = np.log(inputs.step)
    if is_binary:
        rates = (inputs.relative_levels + RATE_SMOOTHING) / (1 + 2 * RATE_SMOOTHING)
        columns = [*logit(rates.clip(max=1 - RATE_SMOOTHING)), np.isnan(inputs.noise), np.ones(len(log_step))]
    else:
        columns = [*inputs.relative_levels, inputs.relative_trend, inputs.relative_typical_level]
    terms = [*map(SeriesFeature, columns), *(SeriesFeature(column * log_step) for column in columns)]
    if is_binary:
        terms.append(SeriesFeature(np.log(inputs.seasonal_factor), SeriesTopic.SEASON))
        terms.append(replace(inputs.own_covariate_effect, values=np.log(inputs.covariate_factor)))
    return [*terms, inputs.own_covariate_effect]


def build_tree_features(inputs: SeriesInputs, linear_scores: np.ndarray) -> np.ndarray:
    """[rows, features + 1]"""
    return np.column_stack([*(feature.values for feature in inputs.features), linear_scores]).astype(np.float32)


def _compute_weighted_median(values: np.ndarray, weights: np.ndarray) -> float:
    order = np.argsort(values, kind="stable")
    cumulative_weights = np.cumsum(weights[order])
    return float(values[order][np.searchsorted(cumulative_weights, cumulative_weights[-1] / 2)])


@dataclass
class SeriesRegressor:
    is_binary: bool
    linear_weights: np.ndarray  # [terms]
    median_ratio: float = 1.0  # of a label to the linear model's mean
    mean_trees: GbdtModel | None = None  # they predict the linear model's residual, or a binary label's logit
    median_trees: GbdtModel | None = None
    mean_tree_weight: float = DEFAULT_TREE_WEIGHT
    median_tree_weight: float = DEFAULT_TREE_WEIGHT
    mean_factor: float = 1.0  # restores the part of the total that clipping removed

    @classmethod
    def fit_linear(cls, examples: SeriesExamples, is_binary: bool) -> "SeriesRegressor":
        terms = np.stack([term.values for term in list_linear_terms(examples.inputs, is_binary)])
        regressor = cls(is_binary, np.zeros(len(terms)))
        responses, weights = regressor._get_responses(examples)
        if is_binary:
            penalties = np.ones(len(terms))
            regressor.linear_weights = fit_logistic_regression(terms, responses, penalties, row_weights=weights)
            return regressor
        prior = np.zeros(len(terms))
        prior[[LEVEL_HALF_LIVES.index(half_life) for half_life in SCALE_HALF_LIVES]] = 1 / len(SCALE_HALF_LIVES)
        residuals = examples.clip_extremes(responses) - prior @ terms
        # The penalty follows the noise, so that a smooth series is fitted as closely as its data allows.
        penalty = LINEAR_PENALTY * min(np.average(residuals**2, weights=weights), 1) + EPSILON
        regressor.linear_weights = prior + solve_ridge(terms * weights @ terms.T, terms * weights @ residuals, penalty)
        scores = regressor.compute_linear_scores(examples.inputs)
        regressor.median_ratio = _compute_weighted_median(responses / (scores + EPSILON), weights * scores)
        return regressor

    def fit_trees(self, examples: SeriesExamples, workspace: Workspace, max_row_count: int) -> None:
        if len(examples.labels) < MIN_TREE_ROWS or not np.ptp(examples.labels):
            return
        responses, weights = self._get_responses(examples)
        scores = self.compute_linear_scores(examples.inputs)
        features = build_tree_features(examples.inputs, scores)
        rows = select_scattered(len(scores), max_row_count)

        def fit_model(labels: np.ndarray, objective: str, rounds: int) -> GbdtModel:
            leaf_size = int(np.clip(len(rows) // 20, 1, MAX_LEAF_ROWS))
            parameters = TREE_PARAMETERS | {"min_data_in_leaf": leaf_size}
            return GbdtModel.fit(
                features[rows], labels[rows], objective, workspace, rounds, weights[rows], **parameters
            )

        if self.is_binary:
            self.mean_trees = fit_model(responses, "binary", MEDIAN_ROUNDS)
            return
        self.mean_trees, self.median_trees = run_parallel(
            lambda: fit_model(examples.clip_extremes(responses) - scores, "l2", MEAN_ROUNDS),
            lambda: fit_model(responses - self.median_ratio * scores, "l1", MEDIAN_ROUNDS),
        )
        weights = weights * np.isfinite(examples.inputs.noise)  # a launch says nothing about the entities with a past
        clipped_total = weights @ examples.clip_extremes(responses)
        self.mean_factor = float(weights @ responses / clipped_total) if clipped_total > 0 else 1.0

    def select_tree_weights(self, examples: SeriesExamples, workspace: Workspace) -> None:
        """Set the weight of the trees from their errors on `examples`, which they were not fitted on."""
        responses, weights = self._get_responses(examples)
        outputs = self._compute_outputs(examples.inputs, workspace)
        scores = [self._combine_outputs(*outputs, weight, weight) for weight in TREE_WEIGHTS]

        def select_weight(losses: list[np.ndarray]) -> float:
            penalties = MIN_TREE_WEIGHT_GAIN * ((TREE_WEIGHTS - DEFAULT_TREE_WEIGHT) / DEFAULT_TREE_WEIGHT) ** 2
            return float(TREE_WEIGHTS[np.argmin(np.stack(losses) @ weights * (1 + penalties))])

        if self.is_binary:
            self.mean_tree_weight = select_weight([np.logaddexp(0, mean * (1 - 2 * responses)) for mean, _ in scores])
            return
        clipped = examples.clip_extremes(responses)
        self.mean_tree_weight = select_weight([(mean - clipped) ** 2 for mean, _ in scores])
        self.median_tree_weight = select_weight([np.abs(median - responses) for _, median in scores])

    def compute_linear_scores(self, inputs: SeriesInputs) -> np.ndarray:
        """[rows] logits, or means in units of the scale."""
        terms = list_linear_terms(inputs, self.is_binary)
        scores = np.sum([weight * term.values for weight, term in zip(self.linear_weights, terms, strict=True)], 0)
        return scores if self.is_binary else np.maximum(scores, 0)

    def compute_residuals(self, examples: SeriesExamples) -> np.ndarray:
        """[rows]: the errors of the linear model, weighted so that large entities count for more."""
        responses, weights = self._get_responses(examples)
        scores = self.compute_linear_scores(examples.inputs)
        return (
            responses - expit(scores)
            if self.is_binary
            else examples.clip_extremes((responses - scores) * np.sqrt(weights))
        )

    def predict(self, inputs: SeriesInputs, workspace: Workspace) -> tuple[np.ndarray, np.ndarray]:
        """Return the mean and the median above the offset. For a binary target, both are the probability."""
        outputs = self._compute_outputs(inputs, workspace)
        mean, median = self._combine_outputs(*outputs, self.mean_tree_weight, self.median_tree_weight)
        if self.is_binary:
            return expit(mean), expit(mean)
        return self.mean_factor * mean * inputs.scale, median * inputs.scale

    def _get_responses(self, examples: SeriesExamples) -> tuple[np.ndarray, np.ndarray]:
        """Return the values to fit, and row weights with mean 1."""
        scale = np.ones(len(examples.labels)) if self.is_binary else examples.inputs.scale
        weights = examples.weights * np.minimum(scale, np.quantile(scale, MAX_SCALE_QUANTILE))
        return examples.labels / scale, weights / weights.mean()

    def _compute_outputs(self, inputs: SeriesInputs, workspace: Workspace) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the linear scores, and the trees' corrections of the mean and of the median."""
        scores = self.compute_linear_scores(inputs)
        features = build_tree_features(inputs, scores)
        mean_corrections, median_corrections = (
            trees.predict(features, workspace) if trees else np.zeros(len(scores))
            for trees in (self.mean_trees, self.median_trees)
        )
        if self.is_binary and self.mean_trees:
            mean_corrections -= scores
        return scores, mean_corrections, median_corrections

    def _combine_outputs(
        self,
        scores: np.ndarray,
        mean_corrections: np.ndarray,
        median_corrections: np.ndarray,
        mean_weight: float,
        median_weight: float,
    ) -> tuple[np.ndarray, np.ndarray]:
        mean = scores + mean_weight * mean_corrections
        if self.is_binary:
            return mean, mean
        return np.maximum(mean, 0), np.maximum(self.median_ratio * scores + median_weight * median_corrections, 0)
