"""Maps RT-J's output, one z-score of the label, to the logit or quantiles that the built-in model outputs."""

from dataclasses import dataclass, field

import numpy as np
from scipy.special import expit, ndtri

from duckrt.encoding.rtj.statistics import Moments
from duckrt.features.linear_models import fit_logistic_regression
from duckrt.features.target import TargetDistribution, logit
from duckrt.model.channels import MEDIAN_INDEX, QUANTILE_LEVELS

PRIOR_ROWS = 10  # the weight of each prior, in labeled rows
MIN_SLOPE = 0.02  # positive, so that the model's ranking of the rows is preserved
MIN_SCORE_STD = 0.05
PRIOR_LOGISTIC_SLOPE = 0.7
MAX_PRIOR_LINEAR_SLOPE = 0.5
MAX_INTERCEPT = 100


def _rescale_outputs(outputs: np.ndarray, label_moments: Moments, target: TargetDistribution) -> np.ndarray:
    return outputs if target.is_binary else target.standardize(label_moments.unstandardize(outputs))


@dataclass
class RtjCalibration:
    """With the defaults, an output z gives the probability sigmoid(z) or the median z·σ + μ, as published."""

    slope: float = 1.0
    intercept: float = 0.0
    quantile_offsets: np.ndarray = field(default_factory=lambda: ndtri(QUANTILE_LEVELS))  # from the median
    is_fitted: bool = False

    def __call__(self, outputs: np.ndarray, label_moments: Moments, target: TargetDistribution) -> np.ndarray:
        """Map `outputs` [rows] to [rows, 1] logits, or [rows, quantiles] on the standardized scale of `target`."""
        centers = (self.slope * _rescale_outputs(outputs, label_moments, target) + self.intercept)[:, None]
        return centers if target.is_binary else centers + self.quantile_offsets

    @classmethod
    def fit(
        cls,
        outputs: np.ndarray,
        labels: np.ndarray,
        recent_labels: np.ndarray,
        label_moments: Moments,
        target: TargetDistribution,
    ) -> "RtjCalibration":
        """`labels` align with `outputs`. They are a sample of `recent_labels`, which give the marginal distribution."""
        scores = _rescale_outputs(outputs, label_moments, target)
        mean = float(scores.mean())
        std = max(float(scores.std()), MIN_SCORE_STD)
        z_scores = (scores - mean) / std
        if target.is_binary:
            positive_rate = TargetDistribution.from_labels(recent_labels, is_binary=True).positive_rate
            slope, intercept = _fit_logit_line(z_scores, labels, positive_rate)
            return cls(slope / std, intercept - slope * mean / std, is_fitted=True)
        prior_slope = min(std, MAX_PRIOR_LINEAR_SLOPE)
        slope, quantiles = _fit_quantile_lines(
            z_scores, target.standardize(labels), target.standardize(recent_labels), prior_slope
        )
        intercept = float(quantiles[MEDIAN_INDEX])
        return cls(slope / std, intercept - slope * mean / std, quantiles - intercept, is_fitted=True)


def _fit_logit_line(z_scores: np.ndarray, labels: np.ndarray, positive_rate: float) -> tuple[float, float]:
    """Return the slope, and the intercept at which the mean probability equals `positive_rate`."""
    from scipy.optimize import brentq  # slow to import, and only RT-J needs it

    terms = np.stack([z_scores, np.ones(len(z_scores))])
    prior_weights = np.array([PRIOR_LOGISTIC_SLOPE, logit(positive_rate)])
    penalties = np.array([PRIOR_ROWS / 4, 1.0])
    weights = prior_weights + fit_logistic_regression(terms, labels, penalties, offsets=prior_weights @ terms)
    slope = max(float(weights[0]), MIN_SLOPE)

    def compute_rate_error(intercept: float) -> float:
        return expit(slope * z_scores + intercept).mean() - positive_rate

    return slope, float(brentq(compute_rate_error, -MAX_INTERCEPT, MAX_INTERCEPT))


def _fit_quantile_lines(
    z_scores: np.ndarray, labels: np.ndarray, recent_labels: np.ndarray, prior_slope: float
) -> tuple[float, np.ndarray]:
    """Return the shared slope, and the intercept of each of QUANTILE_LEVELS. All labels are standardized."""
    total_weight = len(z_scores) + PRIOR_ROWS
    slope = max(float(z_scores @ (labels - labels.mean()) + PRIOR_ROWS * prior_slope) / total_weight, MIN_SLOPE)
    residuals = labels - slope * z_scores
    # The tails of a few residuals are too short, so they are shrunk towards those of all recent labels.
    std_ratio = residuals.std() / labels.std() if labels.std() > 0 else 1.0
    recent_mean = recent_labels.mean()
    prior_quantiles = recent_mean + std_ratio * (np.quantile(recent_labels, QUANTILE_LEVELS) - recent_mean)
    sample_weight = len(z_scores) / total_weight
    return slope, sample_weight * np.quantile(residuals, QUANTILE_LEVELS) + (1 - sample_weight) * prior_quantiles
