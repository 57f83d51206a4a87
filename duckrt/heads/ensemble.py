"""A weighted average of the transformer and the trees, calibrated on the validation rows.

Every parameter is shrunk towards a default, and moves only as far as the validation rows justify.
"""

from dataclasses import dataclass, field

import numpy as np
from scipy.special import expit

from duckrt.features.linear_models import fit_logistic_regression
from duckrt.features.target import TargetDistribution
from duckrt.heads.probe import LinearProbe
from duckrt.model.channels import MEDIAN_INDEX, QUANTILE_LEVELS

# The tree weight. Its prior mean rises to MAX_PRIOR_TREE_WEIGHT with the number of training rows.
TREE_WEIGHTS = np.linspace(0, 0.9, 10)
MAX_PRIOR_TREE_WEIGHT = 0.5
PRIOR_WEIGHT_HALF_ROWS = 500
PRIOR_WEIGHT_STD = 0.2
# Trees cannot extrapolate, so with fewer rows than this they pull a regression's large predictions too far down.
REGRESSION_TREE_HALF_ROWS = 250
VARIANCE_INFLATION = 3  # the errors of rows in one window are correlated
# Trees below this fraction of the transformer's loss have found a sharp rule, which averaging would blur.
DECISIVE_LOSS_RATIO = 0.75

# The typical change from one period to the next in the logit of a rate, and in the logarithm of a mean.
LOGIT_DRIFT_SCALE = 0.6
LOG_MEAN_DRIFT_SCALE = 0.2

# Platt scaling
SLOPE_PENALTY = 40.0
INTERCEPT_PENALTY = 20.0
PENALTY_PER_ROW = 0.02
MAX_SLOPE_DECREASE = 0.9
CALIBRATION_PERIOD_COUNT = 4
# The drift scales of the slope. An increase is trusted less, because the final models are fitted on more rows than
# the validation models, and are more confident already.
SLOPE_INCREASE_DRIFT_SCALE = 0.4
SLOPE_DECREASE_DRIFT_SCALE = 0.1
FUTURE_SLOPE_FACTOR = 0.93  # effects weaken after the period in which they were fitted
MIN_LOGISTIC_PRECISION = 0.01

# Conformal intervals. Later rows fall outside an interval more often than validation rows, by MISCOVERAGE_DRIFT.
COVERAGE_LEVELS = np.array([0.0, 0.3, 0.5, 0.7, 0.8, 0.9, 0.95, 0.99])
MISCOVERAGE_DRIFT = 0.15
MAX_DRIFTING_MISCOVERAGE = 0.2
CONFORMAL_PRIOR_ROWS = 50
CALIBRATION_COVERAGE = 0.8
# If the positive rate is below the first, a lower bound within the second (in scale units) of the minimum snaps to it.
MAX_SNAPPING_POSITIVE_RATE = 0.9
SNAPPING_DISTANCE = 0.02

MIN_MEAN_FACTOR = 0.1
MAX_MEAN_FACTOR = 4

# The midpoint rule that integrates quantiles into a mean. It is finer in the upper tail, which holds much of a mean.
_QUADRATURE_EDGES = np.concatenate([np.linspace(0, 0.9, 19), [0.93, 0.96, 0.975, 0.99, 0.996, 1]])
_QUADRATURE_LEVELS = (_QUADRATURE_EDGES[1:] + _QUADRATURE_EDGES[:-1]) / 2
_QUADRATURE_WEIGHTS = np.diff(_QUADRATURE_EDGES)


def interpolate_quantiles(quantiles: np.ndarray, levels: np.ndarray) -> np.ndarray:
    """Interpolate `quantiles` [rows, QUANTILE_LEVELS] linearly to [rows, levels]."""
    return quantiles @ np.stack([np.interp(levels, QUANTILE_LEVELS, row) for row in np.eye(len(QUANTILE_LEVELS))])


def _interpolate_interval(quantiles: np.ndarray, coverage: float) -> np.ndarray:
    """[rows, 2]: the central interval."""
    return interpolate_quantiles(quantiles, np.array([1 - coverage, 1 + coverage]) / 2)


def _shrink_bias(validation_bias: float, drift_scale: float) -> float:
    """Multiply `validation_bias` by bias² / (bias² + drift_scale²).

    A bias well below `drift_scale` is mostly the validation period's own drift, which the final fit has seen.
    """
    return validation_bias**3 / (validation_bias**2 + drift_scale**2)


def _is_separable(logits: np.ndarray, labels: np.ndarray) -> bool:
    """Test that both classes occur in `labels`, and that every positive has a higher logit than every negative."""
    is_positive = labels > 0
    return bool(0 < is_positive.sum() < len(labels) and logits[is_positive].min() > logits[~is_positive].max())


def _compute_losses(scores: np.ndarray, labels: np.ndarray, target: TargetDistribution) -> np.ndarray:
    """Each row's log loss, or its absolute error on the label's own scale. `scores` include `target.logit_offset`."""
    if target.is_binary:
        return np.logaddexp(0, scores * (1 - 2 * labels))
    return np.abs(target.unstandardize(scores) - labels)


def _is_clearly_lower(losses: np.ndarray, reference_losses: np.ndarray) -> bool:
    """Test whether the mean of `losses` is below that of `reference_losses` by more than one standard error."""
    gains = reference_losses - losses
    return bool(gains.mean() > np.sqrt(VARIANCE_INFLATION * gains.var() / len(gains)))


def _select_tree_weight(losses: np.ndarray, target: TargetDistribution) -> float:
    """Return the posterior mean of the tree weight, given `losses` [TREE_WEIGHTS, rows]."""
    mean_losses = losses.mean(1)
    best = mean_losses.argmin()
    variance = VARIANCE_INFLATION * np.var(losses[-1] - losses[0]) / losses.shape[1] + 1e-18
    decisive_loss = min(DECISIVE_LOSS_RATIO * mean_losses[0], mean_losses[0] - 2 * variance**0.5)
    if best == len(mean_losses) - 1 and mean_losses[-1] < decisive_loss:
        return 1.0
    train_row_count = target.row_count
    prior_mean = MAX_PRIOR_TREE_WEIGHT * train_row_count / (train_row_count + PRIOR_WEIGHT_HALF_ROWS)
    log_prior = -((TREE_WEIGHTS - prior_mean) ** 2) / (2 * PRIOR_WEIGHT_STD**2)
    regrets = (losses - losses[best]).mean(1)
    posterior = np.exp(log_prior - regrets / np.sqrt(variance))
    weight = float(posterior @ TREE_WEIGHTS / posterior.sum())
    return weight if target.is_binary else weight / (1 + (REGRESSION_TREE_HALF_ROWS / train_row_count) ** 2)


def _compute_working_residuals(
    scores: np.ndarray, labels: np.ndarray, target: TargetDistribution
) -> tuple[np.ndarray, np.ndarray]:
    """Return the residuals and weights of one step of iteratively reweighted least squares."""
    if target.is_binary:
        precisions = expit(scores) * expit(-scores) + MIN_LOGISTIC_PRECISION
        return (labels - expit(scores)) / precisions, precisions
    residuals = target.standardize(labels) - scores
    # Large residuals are downweighted, because the score estimates the median.
    mean_error = np.abs(residuals).mean() + 1e-9
    return residuals, 1 / np.maximum(np.abs(residuals), mean_error)


@dataclass
class ModelOutputs:
    transformer_outputs: np.ndarray  # [rows, 1] logits, or [rows, quantiles] standardized labels
    tree_scores: np.ndarray | None = None  # [rows]
    states: np.ndarray | None = None  # [rows, width], the final states of the target cells

    @property
    def central_output(self) -> np.ndarray:
        """[rows]: the transformer's logit or median."""
        return _get_central_column(self.transformer_outputs)


def _get_central_column(outputs: np.ndarray) -> np.ndarray:
    return outputs[:, min(MEDIAN_INDEX, outputs.shape[1] - 1)]


@dataclass
class CalibratedEnsemble:
    """With the defaults, it returns the transformer's predictions unchanged."""

    tree_weight: float = 0.0
    slope: float = 1.0
    intercept: float = 0.0
    conformal_offsets: np.ndarray = field(default_factory=lambda: np.zeros(len(COVERAGE_LEVELS)))
    mean_factor: float = 1.0
    rounds_median: bool = False
    probe: LinearProbe | None = None

    @classmethod
    def fit(
        cls, outputs: ModelOutputs, labels: np.ndarray, target: TargetDistribution, is_time_ordered: bool = False
    ) -> "CalibratedEnsemble":
        """Fit on validation rows, whose `labels` are downsampled like the training rows.

        With `is_time_ordered`, the rows are the latest in time order, and the rows to predict are later still.
        """
        ensemble = cls()
        if not target.is_binary:
            labels = np.clip(labels, target.minimum, target.maximum)
        if outputs.tree_scores is not None:
            scores = np.stack([_get_central_column(cls(weight).combine_outputs(outputs)) for weight in TREE_WEIGHTS])
            losses = _compute_losses(scores + target.logit_offset, labels, target)
            ensemble.tree_weight = _select_tree_weight(losses, target)
        combined = ensemble.combine_outputs(outputs) + target.logit_offset
        if outputs.states is not None:
            combined += ensemble._fit_probe(outputs.states, _get_central_column(combined), labels, target)[:, None]
        if target.is_binary:
            # Downsampling may have removed all errors, and Platt scaling would then inflate the minority's odds.
            if target.logit_offset and _is_separable(combined[:, 0], labels):
                return ensemble
            ensemble._fit_platt_scaling(combined[:, 0], labels, is_time_ordered)
            ensemble.intercept += (ensemble.slope - 1) * target.logit_offset
        else:
            ensemble._fit_conformal_offsets(combined, target.standardize(labels))
            ensemble._fit_point_estimates(combined, labels, target)
        return ensemble

    def combine_outputs(self, outputs: ModelOutputs) -> np.ndarray:
        """Shift the transformer's outputs towards the trees' scores, and by the probe's correction."""
        shifts = np.zeros(len(outputs.transformer_outputs))
        if outputs.tree_scores is not None:
            shifts += self.tree_weight * (outputs.tree_scores - outputs.central_output)
        if self.probe and outputs.states is not None:
            shifts += self.probe.predict(outputs.states)
        return outputs.transformer_outputs + shifts[:, None]

    def predict_probability(self, outputs: ModelOutputs) -> np.ndarray:
        return expit(self.slope * self.combine_outputs(outputs)[:, 0] + self.intercept)

    def predict_regression(
        self, outputs: ModelOutputs, target: TargetDistribution, level: float
    ) -> dict[str, np.ndarray]:
        """Return the mean (`prediction`), the `median`, and the `lower` and `upper` bounds with coverage `level`."""
        quantiles = self.combine_outputs(outputs)
        median = target.unstandardize(quantiles[:, MEDIAN_INDEX])
        if self.rounds_median:
            median = np.round(median)
        offsets = np.interp(level, COVERAGE_LEVELS, self.conformal_offsets) * np.array([-1, 1])
        bounds = target.unstandardize(_interpolate_interval(quantiles, level) + offsets)
        lower, upper = (np.round(bounds) if target.is_integer else bounds).T
        if target.positive_rate < MAX_SNAPPING_POSITIVE_RATE:
            # A minimum that many rows share exactly must not fall just outside the interval.
            is_near_minimum = np.abs(lower - target.minimum) < SNAPPING_DISTANCE * target.scale.unit
            lower = np.where(is_near_minimum, target.minimum, lower)
        points = target.unstandardize(interpolate_quantiles(quantiles, _QUADRATURE_LEVELS))
        if target.row_count:
            # A small error in an extreme quantile grows exponentially on the label's own scale.
            lowest = np.minimum(target.minimum, lower)
            highest = np.maximum(target.maximum, upper)
            points = np.clip(points, lowest[:, None], highest[:, None])
        return {
            "prediction": self.mean_factor * (points @ _QUADRATURE_WEIGHTS),
            "median": median,
            "lower": np.minimum(lower, median),
            "upper": np.maximum(upper, median),
        }

    def _fit_probe(
        self, states: np.ndarray, scores: np.ndarray, labels: np.ndarray, target: TargetDistribution
    ) -> np.ndarray:
        """Set `probe`, and return its out-of-fold corrections of `scores`."""
        probe, corrections = LinearProbe.fit(states, *_compute_working_residuals(scores, labels, target))
        # With a heavy tail, a correction can lower the standardized error and raise the error on the label's scale.
        if not _is_clearly_lower(*(_compute_losses(x, labels, target) for x in (scores + corrections, scores))):
            return np.zeros(len(scores))
        self.probe = probe
        return corrections

    def _fit_platt_scaling(self, logits: np.ndarray, labels: np.ndarray, is_time_ordered: bool) -> None:
        """Fit each of several consecutive periods, and keep a correction only as far as they agree on it."""
        precisions = expit(logits) * expit(-logits) + 1e-12
        pivot = np.average(logits, weights=precisions)  # a slope change about this point keeps the mean probability
        terms = np.stack([logits - pivot, np.ones(len(logits))])
        period_count = min(CALIBRATION_PERIOD_COUNT, len(labels)) if is_time_ordered else 1
        penalties = (np.array([SLOPE_PENALTY, INTERCEPT_PENALTY]) + PENALTY_PER_ROW * len(labels)) / period_count
        corrections = [
            fit_logistic_regression(terms[:, rows], labels[rows], penalties, offsets=logits[rows])
            for rows in np.array_split(np.arange(len(labels)), period_count)
        ]
        slope_change, bias = np.mean(corrections, 0)
        slope_std, bias_std = np.std(corrections, 0)
        slope = 1 + slope_change
        if is_time_ordered:
            drift_scale = SLOPE_INCREASE_DRIFT_SCALE if slope_change > 0 else SLOPE_DECREASE_DRIFT_SCALE
            slope = FUTURE_SLOPE_FACTOR * (1 + _shrink_bias(slope_change, np.hypot(drift_scale, slope_std)))
        self.slope = float(max(slope, 1 - MAX_SLOPE_DECREASE))
        self.intercept = float(_shrink_bias(bias, np.hypot(LOGIT_DRIFT_SCALE, bias_std)) + (1 - self.slope) * pivot)

    def _fit_conformal_offsets(self, quantiles: np.ndarray, z_scores: np.ndarray) -> None:
        shrinkage_weight = len(z_scores) / (len(z_scores) + CONFORMAL_PRIOR_ROWS)
        for index, coverage in enumerate(COVERAGE_LEVELS[1:], 1):
            lower, upper = _interpolate_interval(quantiles, coverage).T
            nonconformity = np.maximum(lower - z_scores, z_scores - upper)
            adjusted_coverage = coverage + MISCOVERAGE_DRIFT * min(1 - coverage, MAX_DRIFTING_MISCOVERAGE)
            self.conformal_offsets[index] = shrinkage_weight * np.quantile(nonconformity, adjusted_coverage)

    def _fit_point_estimates(self, quantiles: np.ndarray, labels: np.ndarray, target: TargetDistribution) -> None:
        """Set `rounds_median` and `mean_factor`."""
        columns = self.predict_regression(ModelOutputs(quantiles), target, CALIBRATION_COVERAGE)
        # The median of an integer is an integer, so rounding is the default.
        errors, rounded_errors = np.abs([columns["median"], np.round(columns["median"])] - labels)
        self.rounds_median = target.is_integer and not _is_clearly_lower(errors, rounded_errors)
        means = columns["prediction"]
        if 0 <= target.minimum < target.maximum and means.sum() > 0:
            ratio = labels.sum() / means.sum()
            relative_variance = np.var(labels - ratio * means) / len(labels) / (labels.mean() ** 2 + 1e-30)
            log_ratio = np.log(np.clip(ratio, MIN_MEAN_FACTOR, MAX_MEAN_FACTOR))
            self.mean_factor = float(np.exp(_shrink_bias(log_ratio, LOG_MEAN_DRIFT_SCALE + relative_variance**0.5)))
