"""The transformer's forecast of every step from the panel alone, and its weight beside the series model's."""

from dataclasses import dataclass, replace

import numpy as np
from scipy.special import expit

from duckrt.common import progress
from duckrt.common.parallel import map_slices
from duckrt.encoding.history_values import HistoryWindows, count_lags, to_levels
from duckrt.encoding.panel_contexts import build_naive_score_values, build_panel_cells, take_lags
from duckrt.features.series.decomposition import SeriesDecomposition
from duckrt.features.series.peer_index import PeerIndex
from duckrt.features.series.smoothing import divide, fill_missing
from duckrt.features.target import TargetDistribution, logit
from duckrt.heads.backbone import Backbone
from duckrt.heads.ensemble import CALIBRATION_COVERAGE, CalibratedEnsemble, ModelOutputs
from duckrt.heads.predictions import Predictions, concatenate_predictions
from duckrt.heads.series.blend import BLEND_WEIGHTS, MAX_DISAGREEMENT, SeriesForecast, compute_losses, select_weight
from duckrt.tasks.series_panel import SeriesPanel, SeriesRows

MAX_BATCH_ROWS = 2048
PRIOR_WEIGHT = 0.4
MIN_WEIGHT = 0.1  # below it, the gain is not worth a pass of the transformer
# The series model has few examples of an entity with at most this many windows, so those have a weight of their own.
MAX_NEW_ENTITY_WINDOWS = 6
PRIOR_NEW_ENTITY_WEIGHT = 0.6


@dataclass
class PretrainedForecast:
    """Each array has shape [rows]."""

    columns: Predictions  # `probability`, or the mean, the median and the bounds
    is_new: np.ndarray


@dataclass
class PretrainedForecaster:
    target: TargetDistribution
    peers: PeerIndex
    end_time: float  # the middle of the window at lag 0 of `peers`
    # [columns, 2]: for the probability, or for the mean and the median, and by whether the entity is new.
    weights: np.ndarray

    @classmethod
    def fit(
        cls, panel: SeriesPanel, decomposition: SeriesDecomposition, target: TargetDistribution
    ) -> "PretrainedForecaster":
        """The weights are the priors until `fit_weights` is called."""
        values, _ = _remove_covariate_effects(panel, decomposition)
        peers = PeerIndex.fit(to_levels(values[:, ::-1][:, : count_lags(panel.window_length)], target), panel.groups)
        weights = np.tile([PRIOR_WEIGHT, PRIOR_NEW_ENTITY_WEIGHT], (1 if target.is_binary else 2, 1))
        return cls(target, peers, float(panel.times[panel.window_count - 1]), weights)

    def predict(
        self,
        panel: SeriesPanel,
        rows: SeriesRows,
        decomposition: SeriesDecomposition,
        backbone: Backbone,
        level: float = CALIBRATION_COVERAGE,
    ) -> PretrainedForecast:
        values, factors = _remove_covariate_effects(panel, decomposition)
        progress.add_total(len(rows))
        if not self.target.is_binary:
            gains = _compute_gains(values - decomposition.offset, decomposition.typical_level)[:, None]
            values = decomposition.offset + gains * (values - decomposition.offset)
            factors = factors / gains
        adjusted_panel = replace(panel, values=values)
        batches = map_slices(
            lambda batch: self._predict_batch(adjusted_panel, rows[batch], backbone, level), len(rows), MAX_BATCH_ROWS
        )
        columns = concatenate_predictions(batches)
        is_new = columns.pop("is_new")
        if not self.target.is_binary:
            offset = decomposition.offset
            row_factors = factors[rows.entity, rows.target]
            columns = {name: offset + (column - offset) * row_factors for name, column in columns.items()}
        return PretrainedForecast(columns, is_new)

    def fit_weights(self, series: SeriesForecast, forecast: PretrainedForecast, labels: np.ndarray) -> None:
        """Fit on rows that the series model was not trained on."""
        for index, name in enumerate(["probability"] if self.target.is_binary else ["prediction", "median"]):
            candidates = _interpolate(name, series, forecast.columns, BLEND_WEIGHTS[:, None])
            losses = compute_losses(name, candidates, labels, series.scale)
            self.weights[index] = [
                select_weight(losses[:, forecast.is_new == is_new], prior)
                for is_new, prior in ((False, PRIOR_WEIGHT), (True, PRIOR_NEW_ENTITY_WEIGHT))
            ]

    def blend(self, series: SeriesForecast, forecast: PretrainedForecast) -> SeriesForecast:
        """The bounds move with the median, so that they keep their calibrated width."""
        weights = self.weights[:, forecast.is_new.astype(np.int64)]
        name = "probability" if self.target.is_binary else "prediction"
        columns = {name: _interpolate(name, series, forecast.columns, weights[0])}
        if not self.target.is_binary:
            shifts = _interpolate("median", series, forecast.columns, weights[1]) - series.columns["median"]
            columns |= {other: values + shifts for other, values in series.columns.items() if other != name}
        return replace(series, columns=columns)

    def _predict_batch(self, panel: SeriesPanel, rows: SeriesRows, backbone: Backbone, level: float) -> Predictions:
        length = panel.window_length
        own = take_lags(panel.values, rows.entity, rows.origin, length)
        origin_lags = (
            round((self.end_time - panel.times[panel.window_count - 1]) / length) + panel.window_count - rows.origin
        )
        peers = self.peers.compute_factors(panel.groups[:, rows.entity], origin_lags, own.shape[1], length)
        steps = np.round(panel.positions[rows.target] - rows.origin + 1).astype(np.int64)
        windows = HistoryWindows(own, peers, steps, length)
        score_values = build_naive_score_values(windows, self.target)
        cells = build_panel_cells(windows, self.target, backbone.model.config, score_values)
        outputs = ModelOutputs(backbone.decode(backbone.compute_states(cells), self.target.is_binary))
        columns = {"is_new": np.isfinite(to_levels(own, self.target)).sum(1) <= MAX_NEW_ENTITY_WINDOWS}
        if self.target.is_binary:
            return columns | {"probability": CalibratedEnsemble().predict_probability(outputs)}
        return columns | CalibratedEnsemble().predict_regression(outputs, self.target, level)


def _remove_covariate_effects(panel: SeriesPanel, decomposition: SeriesDecomposition) -> tuple[np.ndarray, np.ndarray]:
    """Return the values [entities, windows] without those effects, and their factors [entities, windows + steps]."""
    factors = decomposition.compute_covariate_factors(panel)
    if decomposition.is_binary:
        return panel.values, factors
    levels = np.minimum(panel.values, decomposition.max_value) - decomposition.offset
    return decomposition.offset + levels / factors[:, : panel.window_count], factors


def _compute_gains(levels: np.ndarray, typical_level: float) -> np.ndarray:
    """[entities]: factors that raise small series to `typical_level`, as the labels' shared scale would blur them.

    An intermittent series keeps more of its size, which says how likely a zero is.
    """
    is_positive = levels > 0
    started_counts = (np.logical_or.accumulate(is_positive, 1) & np.isfinite(levels)).sum(1)
    means = divide(np.where(is_positive, levels, 0).sum(1), is_positive.sum(1), typical_level)
    return np.maximum(typical_level / means, 1) ** divide(is_positive.sum(1), started_counts, 0)


def _interpolate(name: str, forecast: SeriesForecast, pretrained: Predictions, weights: np.ndarray) -> np.ndarray:
    series = forecast.columns
    if name == "probability":
        return expit((1 - weights) * logit(series[name]) + weights * logit(pretrained[name]))
    limit = fill_missing(MAX_DISAGREEMENT * forecast.noise * forecast.scale, np.inf)  # protects a steady series
    return series[name] + weights * np.clip(pretrained[name] - series[name], -limit, limit)
