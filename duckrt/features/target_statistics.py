"""What the training labels imply about a row with given features: binned target means and an additive model."""

from dataclasses import dataclass

import numpy as np
from scipy.special import expit

from duckrt.features.additive import AdditiveModel
from duckrt.features.selection import BinnedTargetMean, compute_bin_edges, get_bin_levels
from duckrt.features.target import TargetDistribution

FEATURE_CELL_COUNT = 9  # the leading features, each of which gets a cell of its own
OUTCOME_LEVELS = (0.1, 0.5, 0.9)


@dataclass
class TargetStatistics:
    """Fitted on a feature matrix whose columns are in the order that `select_features` returned."""

    binned_means: list[BinnedTargetMean]  # of the first FEATURE_CELL_COUNT features
    label_feature_indices: list[int]  # the features whose values are standardized labels
    priors: np.ndarray  # [features], the prior relevance of each
    additive: AdditiveModel | None
    score_knots: np.ndarray  # [bins], the mean additive score in each bin
    score_outcomes: np.ndarray  # [bins, 4], the standardized label's OUTCOME_LEVELS quantiles and the positive rate
    explained_variance: float  # the additive model's in-sample R²
    row_count: int

    @classmethod
    def from_row_count(cls, row_count: int) -> "TargetStatistics":
        """The statistics of a fit with no features."""
        return cls([], [], np.ones(0), None, np.zeros(1), np.zeros((1, len(OUTCOME_LEVELS) + 1)), 0.0, row_count)

    @classmethod
    def fit(
        cls,
        features: np.ndarray,
        labels: np.ndarray,
        target: TargetDistribution,
        label_feature_indices: list[int],
        priors: np.ndarray | None = None,
        penalty_factor: float = 1.0,
        traits: np.ndarray | None = None,
    ) -> "TargetStatistics":
        row_count, feature_count = features.shape
        if row_count <= 1 or not feature_count:
            return cls.from_row_count(row_count)
        priors = np.ones(feature_count) if priors is None else priors
        z_scores = target.standardize(labels)
        centered = z_scores - z_scores.mean()
        binned_means = [BinnedTargetMean.fit(values, centered) for values in features.T[:FEATURE_CELL_COUNT]]

        responses = labels if target.is_binary else z_scores
        additive, scores = AdditiveModel.fit(features, responses, target.is_binary, priors, penalty_factor, traits)
        residuals = responses - (expit(scores) if target.is_binary else scores)
        explained_variance = float(np.clip(1 - residuals.var() / (responses.var() + 1e-12), 0, 1))
        additive.intercept -= target.logit_offset
        knots, outcomes = _summarize_by_score(scores - target.logit_offset, z_scores, target.is_positive(labels))
        return cls(
            binned_means, label_feature_indices, priors, additive, knots, outcomes, explained_variance, row_count
        )

    def predict_scores(self, features: np.ndarray) -> np.ndarray:
        """[rows] logits, or standardized labels."""
        assert self.additive
        return self.additive.predict_scores(features)


def _summarize_by_score(
    scores: np.ndarray, z_scores: np.ndarray, is_positive: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Bin the rows by score, and return `score_knots` and `score_outcomes`."""
    rounded = np.round(scores, 4)  # so that equal scores share a bin in any summation order
    bins = np.searchsorted(compute_bin_edges(rounded, get_bin_levels(len(scores))), rounded)
    masks = [bins == index for index in np.unique(bins)]
    knots = np.array([scores[mask].mean() for mask in masks])
    outcomes = np.array([[*np.quantile(z_scores[mask], OUTCOME_LEVELS), is_positive[mask].mean()] for mask in masks])
    return knots, outcomes
