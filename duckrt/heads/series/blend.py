"""Corrects the series model by its disagreement with the one-step relational model.

The relational model reads more of the database, but not the target window's season or covariates. So its weight falls
where those differ from the latest windows, even if the validation windows were all alike.
"""

from dataclasses import dataclass

import numpy as np
from scipy.special import expit

from duckrt.features.series.smoothing import divide, fill_missing
from duckrt.features.target import logit
from duckrt.heads.ensemble import VARIANCE_INFLATION
from duckrt.heads.predictions import Predictions

HALF_WEIGHT_FACTOR_CHANGE = 0.2  # a log ratio
BLEND_WEIGHTS = np.linspace(0, 1, 11)
DEFAULT_FIRST_WEIGHT = 0.5
DEFAULT_LATER_WEIGHT = 0.25
PRIOR_WEIGHT_STD = 0.35
MAX_DISAGREEMENT = 3.0  # times the entity's past absolute error
MIN_ROWS = 10
MIN_FRACTION_WITH_PAST = 0.8
MIN_GAIN_T_STATISTIC = 2.0
MIN_GAIN = 0.01  # a fraction of the relational model's loss


@dataclass
class SeriesForecast:
    """The series model's predictions. Every array has shape [rows]."""

    columns: Predictions  # the result columns: `probability`, or the mean, the median and the bounds
    scale: np.ndarray
    factor_change: np.ndarray
    noise: np.ndarray  # as in SeriesInputs

    @classmethod
    def concatenate(cls, forecasts: list["SeriesForecast"]) -> "SeriesForecast":
        return cls(
            {name: np.concatenate([each.columns[name] for each in forecasts]) for name in forecasts[0].columns},
            np.concatenate([each.scale for each in forecasts]),
            np.concatenate([each.factor_change for each in forecasts]),
            np.concatenate([each.noise for each in forecasts]),
        )

    def take(self, indices: np.ndarray) -> "SeriesForecast":
        columns = {name: values[indices] for name, values in self.columns.items()}
        return SeriesForecast(columns, self.scale[indices], self.factor_change[indices], self.noise[indices])


@dataclass
class BlendInputs:
    """Each field has one entry for each row."""

    steps: np.ndarray
    series: SeriesForecast  # of the row's own step
    first_series: SeriesForecast  # of step 1
    relational: Predictions  # of step 1


@dataclass
class BlendWeights:
    first_step: float = DEFAULT_FIRST_WEIGHT
    later_steps: float = DEFAULT_LATER_WEIGHT

    def compute_row_weights(self, inputs: BlendInputs) -> np.ndarray:
        """[rows]: the multiplier of the disagreement at step 1."""
        weights = np.where(inputs.steps == 1, self.first_step, self.later_steps)
        weights = weights / (1 + (inputs.first_series.factor_change / HALF_WEIGHT_FACTOR_CHANGE) ** 4)
        if "probability" in inputs.relational:
            return weights
        # The relational model has one scale for all entities, so its error can dwarf a small, steady series.
        first = inputs.first_series
        disagreement = np.abs(inputs.relational["prediction"] - first.columns["prediction"])
        trust = fill_missing(divide(MAX_DISAGREEMENT * first.noise * first.scale, disagreement, 1), 1.0).clip(max=1)
        return weights * trust * inputs.series.scale / first.scale

    def blend_column(self, inputs: BlendInputs, name: str) -> np.ndarray:
        values = [columns[name] for columns in (inputs.series.columns, inputs.first_series.columns, inputs.relational)]
        series, first_series, relational = map(logit, values) if name == "probability" else values
        blended = series + self.compute_row_weights(inputs) * (relational - first_series)
        return expit(blended) if name == "probability" else blended


def compute_losses(name: str, predictions: np.ndarray, labels: np.ndarray, scale: np.ndarray) -> np.ndarray:
    if name == "probability":
        return np.logaddexp(0, logit(predictions) * (1 - 2 * labels))
    errors = (predictions - labels) / np.sqrt(scale)  # so that a few large entities do not decide
    return np.abs(errors) if name == "median" else errors**2


def select_weight(losses: np.ndarray, prior_mean: float) -> float:
    """Return the posterior mean of the weight, given `losses` [BLEND_WEIGHTS, rows]."""
    if losses.shape[1] < MIN_ROWS:
        return prior_mean
    regrets = losses - losses[losses.mean(1).argmin()]
    variances = VARIANCE_INFLATION * regrets.var(1) / losses.shape[1]
    # Near the minimum of a smooth loss, the slope is twice as significant as the regret.
    log_likelihood = -divide((2 * regrets.mean(1)) ** 2, 2 * variances, 0)
    log_posterior = log_likelihood - (BLEND_WEIGHTS - prior_mean) ** 2 / (2 * PRIOR_WEIGHT_STD**2)
    posterior = np.exp(log_posterior - log_posterior.max())
    return float(posterior @ BLEND_WEIGHTS / posterior.sum())


@dataclass
class SeriesBlend:
    mean: BlendWeights  # also of a probability
    median: BlendWeights  # also of the bounds

    @classmethod
    def fit(cls, inputs: BlendInputs, labels: np.ndarray) -> "SeriesBlend":
        # The errors of a few launches would outweigh those of all the other rows.
        has_past = np.isfinite(inputs.series.noise)
        is_scored = has_past | (has_past.mean() < MIN_FRACTION_WITH_PAST)

        def fit_weights(name: str) -> BlendWeights:
            candidates = [BlendWeights(weight, weight).blend_column(inputs, name) for weight in BLEND_WEIGHTS]
            losses = compute_losses(name, np.stack(candidates), labels, inputs.series.scale)
            first_weight = select_weight(losses[:, is_scored & (inputs.steps == 1)], DEFAULT_FIRST_WEIGHT)
            later_weight = select_weight(losses[:, is_scored & (inputs.steps > 1)], first_weight / 2)
            return BlendWeights(first_weight, later_weight)

        if "probability" in inputs.relational:
            return cls(fit_weights("probability"), BlendWeights())
        return cls(fit_weights("prediction"), fit_weights("median"))

    def compare_with_relational(self, inputs: BlendInputs, labels: np.ndarray) -> int:
        """Return 1 if the blend is clearly more accurate than the relational model alone, -1 if less, and else 0."""
        name = "probability" if "probability" in inputs.relational else "median"
        losses = compute_losses(name, inputs.relational[name], labels, inputs.series.scale)
        gains = losses - compute_losses(name, self.blend_columns(inputs)[name], labels, inputs.series.scale)
        threshold = max(MIN_GAIN_T_STATISTIC * gains.std() / np.sqrt(len(gains)), MIN_GAIN * losses.mean())
        return int(np.sign(gains.mean())) if abs(gains.mean()) > threshold else 0

    def blend_columns(self, inputs: BlendInputs) -> Predictions:
        if "probability" in inputs.relational:
            return {"probability": self.mean.blend_column(inputs, "probability")}
        return {
            name: (self.mean if name == "prediction" else self.median).blend_column(inputs, name)
            for name in inputs.series.columns
        }
