"""Keeps multiclass probabilities at the class frequencies unless the training rows show that those change over time.

All query rows share the values of the global features, and one listwise head. Noise that is fitted in either does not
average out over rows: it shifts every prediction in the same direction.
"""

import numpy as np
from scipy.special import chdtri

from duckrt.heads.candidates.pairs import GLOBAL_STATISTICS, CandidatePairs, CandidateStatistic

MIN_GLOBAL_Z_SCORE = 3.5  # allows for testing 7 or 14 features
DRIFT_SIGNIFICANCE_LEVEL = 0.01
MIN_EXPECTED_STRATUM_ROWS = 5  # rarer classes are pooled, as the chi-square test requires


def detect_class_drift(pairs: CandidatePairs, relevance_labels: np.ndarray) -> bool:
    """Whether any global feature of the training `pairs` predicts the label within a class."""
    residuals = _center_by_class(relevance_labels, pairs.candidate)
    for column in pairs.find_features(*GLOBAL_STATISTICS):
        z_score = _compute_rank_z_score(pairs, pairs.features[:, column], residuals)
        # In-sample, a running share is negatively correlated with the next label even on noise, so its test is
        # one-sided. Recency can point either way: bursts or rotation.
        if pairs.feature_specs[column].statistic is CandidateStatistic.GLOBAL_RECENCY:
            z_score = abs(z_score)
        if z_score >= MIN_GLOBAL_Z_SCORE:
            return True
    return False


def compute_poststratification_weights(classes: np.ndarray, rows: np.ndarray, class_priors: np.ndarray) -> np.ndarray:
    """Weights for the validation `rows` that restore the class frequencies of all training rows.

    `classes` is [training rows]. Unweighted, the head would re-estimate the frequencies from this small sample. The
    part of a difference that exceeds sampling error is drift, and it is kept.
    """
    expected_by_class = class_priors * len(rows)
    is_frequent = expected_by_class >= MIN_EXPECTED_STRATUM_ROWS
    _, class_strata = np.unique(np.where(is_frequent, np.arange(len(class_priors)), -1), return_inverse=True)
    row_strata = class_strata[classes[rows]]
    expected = np.bincount(class_strata, expected_by_class)
    observed = np.bincount(row_strata, minlength=len(expected))

    finite_population_correction = 1 - len(rows) / len(classes)
    chi_square = ((observed - expected) ** 2 / expected).sum() / finite_population_correction
    critical_value = chdtri(max(len(expected) - 1, 1), DRIFT_SIGNIFICANCE_LEVEL)
    drift_fraction = 1 - critical_value / max(chi_square, critical_value)
    target_counts = expected + drift_fraction * (observed - expected)
    return target_counts[row_strata] / observed[row_strata]


def _center_by_class(values: np.ndarray, classes: np.ndarray) -> np.ndarray:
    means = np.bincount(classes, values) / np.maximum(np.bincount(classes), 1)
    return values - means[classes]


def _compute_rank_z_score(pairs: CandidatePairs, values: np.ndarray, residuals: np.ndarray) -> float:
    """The score statistic of the ranks of `values` against `residuals`, with the variance clustered by row."""
    _, inverse, counts = np.unique(values, return_inverse=True, return_counts=True)  # NaN ranks highest
    ranks = (np.cumsum(counts) - counts / 2)[inverse]
    row_scores = np.bincount(pairs.row, _center_by_class(ranks, pairs.candidate) * residuals)
    return float(row_scores.sum() / np.sqrt(row_scores @ row_scores + 1e-12))
