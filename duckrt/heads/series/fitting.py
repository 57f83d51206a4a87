"""Fits the series model on a sample of entities, and decides whether a one-step forecast needs it."""

from dataclasses import dataclass, replace

import numpy as np

from duckrt.common.sorted_keys import pack_keys, unpack_keys
from duckrt.common.subsampling import select_evenly_spaced, select_scattered
from duckrt.encoding.context import EncodingContext
from duckrt.encoding.extractor import FeatureExtractor
from duckrt.features.series.decomposition import SeriesDecomposition
from duckrt.features.series.groupings import list_groupings
from duckrt.features.series.inputs import SeriesInputBuilder
from duckrt.features.specs import FeatureSpec
from duckrt.graph.join_paths import find_join_paths
from duckrt.graph.query_rows import QueryRows
from duckrt.heads.backbone import Backbone
from duckrt.heads.estimator import ENSEMBLE_METHOD
from duckrt.heads.scalar import ValidationPredictions
from duckrt.heads.series.blend import HALF_WEIGHT_FACTOR_CHANGE, BlendInputs, BlendWeights, SeriesBlend
from duckrt.heads.series.intervals import SeriesIntervals
from duckrt.heads.series.model import SeriesChunk, SeriesModel, fetch_grouped_panel
from duckrt.heads.series.pretrained import MIN_WEIGHT, PretrainedForecaster
from duckrt.heads.series.regressor import SeriesExamples, SeriesRegressor
from duckrt.heads.series.relational import compute_relational_features, list_candidate_specs, select_relational_features
from duckrt.heads.series.sampling import MAX_TRAIN_ROWS, sample_training_rows
from duckrt.tasks.covariates import list_covariate_specs
from duckrt.tasks.label_tables import fetch_available_times
from duckrt.tasks.series_panel import SeriesRows
from duckrt.tasks.task import TrainingSplit

MAX_PANEL_CELLS = 300_000  # entities × windows
MIN_PANEL_ENTITIES = 400
MIN_ONE_STEP_WINDOWS = 8
MIN_VALIDATION_FRACTION = 0.2  # of the windows
MAX_VALIDATION_FRACTION = 0.4
MIN_VALIDATION_ROWS = 20
MAX_VALIDATION_TRAIN_ROWS = 16_000
MAX_TRANSFORMER_VALIDATION_ROWS = 3000
# A one-step forecast with no season fits trees only if the linear model's error is within this ratio of the other's.
MAX_LINEAR_ERROR_RATIO = 1.03
MAX_ROUNDED_ERROR_RATIO = 0.998


@dataclass
class _ComparedRows:
    """The relational model's validation rows, at step 1 and at one later step."""

    rows: SeriesRows
    first_indices: np.ndarray  # [rows] the index in `rows` of the same origin at step 1
    validation_indices: np.ndarray  # [rows] into the relational model's validation rows


def _select_entity_rows(split: TrainingSplit, validation: ValidationPredictions | None, window_count: int) -> QueryRows:
    """Return one row for each sampled entity, by ascending id and at the cutoff time of the fit."""
    ids = np.unique(split.train_rows.row_id)
    ids = ids[select_evenly_spaced(0, len(ids), max(MAX_PANEL_CELLS // window_count, MIN_PANEL_ENTITIES))]
    if validation:
        ids = np.union1d(ids, validation.rows.row_id)
    return _build_rows(ids, np.full(len(ids), split.cutoff_time), np.zeros(0, np.int64))


def _build_rows(ids: np.ndarray, times: np.ndarray, label_times: np.ndarray) -> QueryRows:
    return QueryRows(ids, times, times, times, np.searchsorted(label_times, times, "right"), np.zeros_like(ids))


class SeriesFitter:
    """The constructor reads the panel and decomposes it, which is cheap. `fit` does the rest."""

    def __init__(
        self,
        context: EncodingContext,
        split: TrainingSplit,
        extractor: FeatureExtractor,
        validation: ValidationPredictions | None,
        backbone: Backbone,
    ) -> None:
        """`extractor` and `validation` belong to the one-step relational model."""
        assert context.series
        graph = context.graph
        self._context = context
        self._source = source = context.series
        self._workspace = graph.workspace
        self._extractor = extractor
        self._validation = validation
        self._backbone = backbone
        self._is_binary = extractor.target.is_binary
        entity_rows = _select_entity_rows(split, validation, source.window_count)
        self._entity_ids = entity_rows.row_id
        ancestor_paths = find_join_paths(graph, extractor.profile, context.visibility).ancestor_paths
        self._groupings = list_groupings(graph, extractor.profile, ancestor_paths)
        self._covariate_specs = list_covariate_specs(graph, source.query, source.timeline.data_end)
        self._panel = fetch_grouped_panel(context, extractor, entity_rows, self._groupings, self._covariate_specs)
        self._decomposition = SeriesDecomposition.fit(self._panel, self._is_binary, source.is_total)

    def fit(self) -> tuple[SeriesModel, SeriesBlend] | None:
        """Return None if the forecast has one step, and the relational model is as good alone."""
        source = self._source
        is_required = source.step_count > 1 or bool(self._covariate_specs)
        has_season = bool(self._decomposition.periods)
        # The panel of delayed labels is complete in hindsight, which would favor the series model in validation.
        may_gain_from_scale = not (self._is_binary or source.has_delayed_labels) and self._validation is not None
        if not (is_required or has_season or may_gain_from_scale):
            return None
        rows, weights = sample_training_rows(
            self._panel, source.fetch_eligibility(self._entity_ids), self._context.options.seed
        )
        if not len(rows):
            return None
        self._builder = SeriesInputBuilder(self._decomposition, self._panel, is_training=True)
        examples = SeriesExamples(self._builder.compute_inputs(rows), rows.entity, self._get_labels(rows), weights)
        start = self._find_validation_start()
        is_early = rows.target < start
        is_validated = min(is_early.sum(), (~is_early).sum()) >= MIN_VALIDATION_ROWS
        compared = self._select_compared_rows(start) if is_validated else None
        linear = SeriesRegressor.fit_linear(examples.take(is_early) if is_validated else examples, self._is_binary)
        if not (is_required or has_season or (compared and self._is_linear_model_close(linear, compared))):
            return None

        specs = list_candidate_specs(self._extractor)
        features = self._compute_relational_features(specs, rows)
        selected = select_relational_features(features, linear.compute_residuals(examples))
        examples = replace(examples, inputs=examples.inputs.with_relational_features(features[:, selected]))
        model = self._create_model([specs[index] for index in selected], linear)
        blend = SeriesBlend(BlendWeights(), BlendWeights())
        comparison = 0
        if is_validated:
            linear.fit_trees(examples.take(is_early), self._workspace, MAX_VALIDATION_TRAIN_ROWS)
            linear.select_tree_weights(examples.take(~is_early), self._workspace)
        self._calibrate(model, examples.take(~is_early) if is_validated else examples)
        if self._context.config.reads_history:
            held_out = np.flatnonzero(~is_early & is_validated)
            held_out = held_out[select_scattered(len(held_out), MAX_TRANSFORMER_VALIDATION_ROWS)]
            model.pretrained = self._fit_pretrained(model, rows[held_out], examples.take(held_out))
        if compared:
            blend, comparison = self._fit_blend(model, compared)
        if not (is_required or comparison > 0 or (comparison == 0 and self._has_strong_season())):
            return None
        model.regressor = replace(
            SeriesRegressor.fit_linear(examples, self._is_binary),
            mean_tree_weight=linear.mean_tree_weight,
            median_tree_weight=linear.median_tree_weight,
        )
        model.regressor.fit_trees(examples, self._workspace, MAX_TRAIN_ROWS)
        return model, blend

    def _get_labels(self, rows: SeriesRows) -> np.ndarray:
        labels = self._panel.values[rows.entity, rows.target]
        return np.minimum(labels, self._decomposition.max_value) - self._decomposition.offset

    def _find_validation_start(self) -> int:
        """Hold out a whole cycle and every step where the history allows, and the relational model's windows."""
        panel = self._panel
        cycle_length = max(self._decomposition.periods, default=0) / panel.window_length
        count = max(round(cycle_length), panel.step_count, round(MIN_VALIDATION_FRACTION * panel.window_count))
        if self._validation:
            first_window = self._source.past_boundaries.searchsorted(self._validation.rows.time.min())
            count = max(count, panel.window_count - int(first_window))
        return panel.window_count - max(min(count, int(MAX_VALIDATION_FRACTION * panel.window_count)), 1)

    def _select_compared_rows(self, validation_start: int) -> _ComparedRows | None:
        if not self._validation:
            return None
        panel = self._panel
        entities = np.searchsorted(self._entity_ids, self._validation.rows.row_id)
        origins = np.searchsorted(self._source.past_boundaries, self._validation.rows.time)
        first = np.flatnonzero(origins >= validation_start)
        first = first[np.isfinite(panel.values[entities[first], origins[first]])]
        if len(first) < MIN_VALIDATION_ROWS:
            return None
        later_counts = np.minimum(panel.step_count, panel.window_count - origins[first]) - 1
        later_targets = origins[first] + (1 + np.arange(len(first)) % later_counts.clip(1)) * (later_counts > 0)
        later = np.flatnonzero((later_counts > 0) & np.isfinite(panel.values[entities[first], later_targets]))
        indices = np.concatenate([first, first[later]])
        rows = SeriesRows(entities[indices], origins[indices], np.concatenate([origins[first], later_targets[later]]))
        return _ComparedRows(rows, np.concatenate([np.arange(len(first)), later]), indices)

    def _is_linear_model_close(self, linear: SeriesRegressor, compared: _ComparedRows) -> bool:
        assert self._validation
        labels = self._get_labels(compared.rows)
        relational_means = self._validation.columns["prediction"][compared.validation_indices]
        means, _ = linear.predict(self._builder.compute_inputs(compared.rows), self._workspace)
        relational_error = np.abs(relational_means - self._decomposition.offset - labels).sum()
        return np.abs(means - labels).sum() < MAX_LINEAR_ERROR_RATIO * relational_error

    def _compute_relational_features(self, specs: list[FeatureSpec], rows: SeriesRows) -> np.ndarray:
        keys, origin_indices = np.unique(pack_keys(rows.origin, rows.entity), return_inverse=True)
        origins, entities = unpack_keys(keys)
        label_times = fetch_available_times(self._workspace, self._context.visibility.label_table)
        origin_rows = _build_rows(self._entity_ids[entities], self._source.past_boundaries[origins], label_times)
        steps = rows.target - rows.origin + 1
        return compute_relational_features(self._extractor, self._context, specs, origin_rows, origin_indices, steps)

    def _create_model(self, relational_specs: list[FeatureSpec], regressor: SeriesRegressor) -> SeriesModel:
        target = self._extractor.target
        has_negative_label = np.nanmin(self._panel.values) < 0
        return SeriesModel(
            self._decomposition,
            self._groupings,
            self._covariate_specs,
            relational_specs,
            regressor,
            min_label=-np.inf if has_negative_label else target.get_lower_bound(),
            is_integer=target.is_integer,
        )

    def _calibrate(self, model: SeriesModel, examples: SeriesExamples) -> None:
        if self._is_binary:
            return
        means, medians = model.regressor.predict(examples.inputs, self._workspace)
        errors = examples.labels - medians
        model.intervals = SeriesIntervals.fit(examples.inputs, means, errors)
        offset = self._decomposition.offset
        rounded_error = np.abs(examples.labels + offset - np.round(medians + offset)).sum()
        model.rounds_median = bool(model.is_integer and rounded_error < MAX_ROUNDED_ERROR_RATIO * np.abs(errors).sum())

    def _fit_pretrained(
        self, model: SeriesModel, rows: SeriesRows, examples: SeriesExamples
    ) -> PretrainedForecaster | None:
        """`rows` and `examples` are the same validation rows. Return None if they show no use for the transformer."""
        pretrained = PretrainedForecaster.fit(self._panel, self._decomposition, self._extractor.target)
        if len(rows):
            series = model.predict_without_transformer(examples.inputs, self._context.options.level, self._workspace)
            forecast = pretrained.predict(self._panel, rows, self._decomposition, self._backbone)
            pretrained.fit_weights(series, forecast, examples.labels + self._decomposition.offset)
        return pretrained if pretrained.weights[:, 0].max() >= MIN_WEIGHT else None

    def _fit_blend(self, model: SeriesModel, compared: _ComparedRows) -> tuple[SeriesBlend, int]:
        """Return the blend, and the result of `compare_with_relational`."""
        assert self._validation
        rows = compared.rows
        features = self._compute_relational_features(model.relational_specs, rows)
        series_inputs = self._builder.compute_inputs(rows).with_relational_features(features)
        chunk = SeriesChunk(self._panel, rows, series_inputs)
        forecast = model.predict(chunk, self._context.options.level, self._backbone)[ENSEMBLE_METHOD]
        relational = {name: values[compared.validation_indices] for name, values in self._validation.columns.items()}
        inputs = BlendInputs(rows.target - rows.origin + 1, forecast, forecast.take(compared.first_indices), relational)
        labels = self._get_labels(rows) + self._decomposition.offset
        blend = SeriesBlend.fit(inputs, labels)
        return blend, blend.compare_with_relational(inputs, labels)

    def _has_strong_season(self) -> bool:
        """Test whether the pooled factor jumps between windows somewhere, which validation may not have seen."""
        factors = self._decomposition.compute_pooled_factors(self._panel, is_training=False)
        return bool(np.abs(np.diff(np.log(factors.mean(0)))).max() > HALF_WEIGHT_FACTOR_CHANGE)
