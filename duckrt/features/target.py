"""The distribution of the label, and its mapping to the standardized scale of the model."""

from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa

from duckrt.common.scaling import AsinhScaler
from duckrt.graph.nodes import to_float_array

SUMMARY_LEVELS = (0, 0.1, 0.5, 0.9, 1)  # of TargetDistribution.quantiles
MAX_OUTLIER_COUNT = 10
OUTLIER_FACTOR = 20
MIN_PROBABILITY = 1e-5
PRIOR_CLASS_COUNT = 0.5
MAX_WEIGHTED_Z_SCORE = 6


def logit(probability: np.ndarray | float) -> np.ndarray:
    """The log-odds of `probability`, clipped to stay finite."""
    clipped = np.clip(probability, MIN_PROBABILITY, 1 - MIN_PROBABILITY)
    return np.log(clipped / (1 - clipped))


def encode_numeric_labels(labels: pa.ChunkedArray) -> np.ndarray:
    return to_float_array(labels)


def clip_outliers(values: np.ndarray) -> np.ndarray:
    """Clip `values` to median ± OUTLIER_FACTOR × the largest deviation after the top MAX_OUTLIER_COUNT (at most 10%).

    Otherwise one data entry error would move every mean.
    """
    median = np.median(values)
    deviations = np.sort(np.abs(values - median))
    deviations = deviations[deviations > 0]
    outlier_count = min(len(deviations) // 10, MAX_OUTLIER_COUNT)
    limit = OUTLIER_FACTOR * deviations[-outlier_count - 1] if outlier_count else np.inf
    return np.clip(values, median - limit, median + limit)


@dataclass
class TargetDistribution:
    is_binary: bool
    row_count: int
    positive_rate: float = 0.5  # the fraction that is true, or above the minimum, corrected for downsampling
    scale: AsinhScaler = field(default_factory=AsinhScaler)
    quantiles: list[float] = field(default_factory=lambda: [0.0] * len(SUMMARY_LEVELS))
    is_integer: bool = False
    # The log-odds that downsampling added to the training rows. Every fitted model takes its correction from here.
    logit_offset: float = 0.0

    @classmethod
    def from_labels(cls, labels: np.ndarray, is_binary: bool, logit_offset: float = 0.0) -> "TargetDistribution":
        if is_binary or not len(labels):
            positive_count = labels.sum() + PRIOR_CLASS_COUNT
            negative_count = len(labels) - labels.sum() + PRIOR_CLASS_COUNT
            positive_rate = float(positive_count / (positive_count + negative_count * np.exp(logit_offset)))
            return cls(is_binary, len(labels), positive_rate, logit_offset=logit_offset)
        is_integer = bool((labels == np.round(labels)).all())
        labels = clip_outliers(labels)
        quantiles = np.quantile(labels, SUMMARY_LEVELS).tolist()
        positive_rate = float((labels > quantiles[0]).mean())
        return cls(False, len(labels), positive_rate, AsinhScaler.from_values(labels), quantiles, is_integer)

    @property
    def minimum(self) -> float:
        return self.quantiles[0]

    @property
    def maximum(self) -> float:
        return self.quantiles[-1]

    @property
    def sampled_positive_rate(self) -> float:
        """The positive rate among the downsampled training rows."""
        rate = self.positive_rate
        return float(rate / (rate + (1 - rate) * np.exp(-self.logit_offset)))

    def standardize(self, labels: np.ndarray) -> np.ndarray:
        return 2 * (labels - self.positive_rate) if self.is_binary else self.scale(labels)

    def is_positive(self, labels: np.ndarray) -> np.ndarray:
        """Whether each label is true, or above the minimum."""
        return labels > (0.5 if self.is_binary else self.minimum)

    def compute_error_weights(self, z_scores: np.ndarray) -> np.ndarray:
        """The derivative of `unstandardize` at `z_scores`, normalized to mean 1."""
        clipped = np.clip(z_scores, -MAX_WEIGHTED_Z_SCORE, MAX_WEIGHTED_Z_SCORE)
        derivatives = np.cosh(clipped * self.scale.std + self.scale.mean)
        return derivatives / derivatives.mean()

    def unstandardize(self, z_scores: np.ndarray) -> np.ndarray:
        """Invert `standardize` for a numeric label, and clip to the label's lower bound."""
        if self.row_count and self.minimum == self.maximum:
            return np.full(z_scores.shape, self.minimum)
        return np.maximum(self.scale.inverse_transform(z_scores), self.get_lower_bound())

    def get_lower_bound(self) -> float:
        """The minimum if many labels equal it, else 0 if no label is negative."""
        count_at_minimum = round(self.row_count * (1 - self.positive_rate))
        if count_at_minimum > MAX_OUTLIER_COUNT:
            return self.minimum
        return 0 if self.row_count and self.minimum >= 0 else -np.inf
