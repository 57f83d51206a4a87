"""The estimator for binary classification and regression."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace

import numpy as np

from duckrt.common import progress
from duckrt.common.compute_once import call_once
from duckrt.common.parallel import map_parallel, map_slices, run_parallel
from duckrt.common.subsampling import select_evenly_spaced
from duckrt.common.timestamps import MIN_TIMESTAMP
from duckrt.encoding.batch import ContextBatch
from duckrt.encoding.builtin_encoder import BuiltinEncoder
from duckrt.encoding.context import EncodingContext
from duckrt.encoding.context_plan import ContextPlan
from duckrt.encoding.encoder import ContextEncoder, get_encoder_class
from duckrt.encoding.extractor import FeatureExtractor
from duckrt.encoding.fitted_feature import FittedFeature
from duckrt.encoding.rtj.calibration import RtjCalibration
from duckrt.encoding.rtj.encoder import RtjEncoder
from duckrt.encoding.rtj.statistics import Moments
from duckrt.features.target import TargetDistribution
from duckrt.features.target_statistics import TargetStatistics
from duckrt.features.traits import encode_traits
from duckrt.graph.profile import build_profile
from duckrt.graph.query_rows import QueryRows
from duckrt.heads.backbone import Backbone
from duckrt.heads.ensemble import CalibratedEnsemble, ModelOutputs
from duckrt.heads.estimator import ENSEMBLE_METHOD, MAX_BATCH_CELLS, TRANSFORMER_METHOD, TREES_METHOD
from duckrt.heads.gbdt import GbdtModel, fit_gbdt_models, get_larger_sample_size
from duckrt.heads.hazard_fit import fit_hazard_trees, select_penalty_factor
from duckrt.heads.predictions import Predictions
from duckrt.heads.rtj_state import MIN_CALIBRATION_ROWS, RtjState, get_calibration_row_count
from duckrt.heads.validation import MIN_TRAIN_ROWS, find_validation_start, select_early_rows
from duckrt.model.cells import Cells
from duckrt.tasks.label_delay import add_label_delay, match_label_age
from duckrt.tasks.query import DECISION_PROBABILITY, PredictionQuery, TaskType
from duckrt.tasks.task import TrainingSplit

# The limits on the validation contexts of the built-in model.
MAX_VALIDATION_CELLS = 100_000
MIN_VALIDATION_ROWS = 32
# Larger values gain little where the labels stop years early, and cost more where they are current.
DELAYED_ROW_FRACTION = 0.25
MAX_DELAY_FRACTION = 0.3


@dataclass
class ValidationPredictions:
    """The result columns for the latest training rows, from models that were fitted on earlier ones."""

    rows: QueryRows
    columns: Predictions


@dataclass
class ScalarEstimator:
    extractor: FeatureExtractor
    target_statistics: TargetStatistics
    trees: GbdtModel | None = None
    ensemble: CalibratedEnsemble = field(default_factory=CalibratedEnsemble)
    rtj_state: RtjState | None = None  # read it through `encoder`

    @property
    def encoder(self) -> ContextEncoder:
        if self.rtj_state:
            return RtjEncoder(self.rtj_state.statistics, self.rtj_state.calibration, self.extractor.target)
        return BuiltinEncoder(self.extractor, self.target_statistics)

    @classmethod
    def fit(
        cls, context: EncodingContext, split: TrainingSplit, query: PredictionQuery, backbone: Backbone | None
    ) -> "ScalarEstimator":
        if context.visibility.entity_depth and get_encoder_class(context.config).has_feature_cells:
            split = _delay_labels(context, split)
        return cls.fit_target(context, split, query.task_type is TaskType.BINARY, backbone)

    @classmethod
    def fit_target(
        cls, context: EncodingContext, split: TrainingSplit, is_binary: bool, backbone: Backbone | None
    ) -> "ScalarEstimator":
        """Fit on `context.encode_labels(split.labels)`. With `backbone` None, no trees or calibration are fitted."""
        context.options.validate(context.config)
        if get_encoder_class(context.config).has_feature_cells:
            return fit_with_validation(context, split, is_binary, backbone)[0]
        return _fit_rtj(context, split, is_binary, backbone)

    @classmethod
    def from_context_plan(cls, plan: ContextPlan) -> "ScalarEstimator":
        """An estimator with no features, which builds contexts of sampled rows only."""
        statistics = TargetStatistics.from_row_count(plan.extractor.target.row_count)
        rtj_state = RtjState(plan.database_statistics) if plan.database_statistics else None
        return cls(plan.extractor, statistics, rtj_state=rtj_state)

    def replace_binary_target(
        self, target: TargetDistribution, features: list[FittedFeature], target_statistics: TargetStatistics
    ) -> "ScalarEstimator":
        """Return a copy with the same sampling plan, for a binary `target` and `features` that the caller computes."""
        extractor = replace(self.extractor, target=target, features=features)
        rtj_state = self.rtj_state
        if rtj_state:
            rate = target.positive_rate
            label_moments = Moments(rate, float(np.sqrt(rate * (1 - rate))))
            rtj_state = replace(rtj_state, statistics=replace(rtj_state.statistics, label=label_moments))
        return replace(self, extractor=extractor, target_statistics=target_statistics, rtj_state=rtj_state)

    def predict(
        self,
        context: EncodingContext,
        query_rows: QueryRows,
        backbone: Backbone,
        k: int,
        methods: Iterable[str] = (ENSEMBLE_METHOD,),
    ) -> dict[str, Predictions]:
        outputs = self.compute_outputs(context, query_rows, self.extractor.transform(context, query_rows), backbone)
        ensembles = {
            ENSEMBLE_METHOD: self.ensemble,
            TRANSFORMER_METHOD: CalibratedEnsemble(),
            TREES_METHOD: CalibratedEnsemble(tree_weight=1.0),
        }
        index_column = {"query_index": np.arange(len(query_rows))}
        return {
            method: index_column | self.build_predictions(outputs, context.options.level, ensembles[method])
            for method in methods
            if method != TREES_METHOD or self.trees
        }

    def encode_contexts(self, context: EncodingContext, query_rows: QueryRows) -> Iterator[Cells]:
        batch_size = max(MAX_BATCH_CELLS // context.max_cells, 1)
        for start in range(0, len(query_rows), batch_size):
            yield self.build_contexts(context, query_rows[start : start + batch_size]).cells

    def encode_training_examples(self, context: EncodingContext, split: TrainingSplit) -> tuple[Cells, np.ndarray]:
        cells = self.build_contexts(context, split.train_rows).cells
        return cells, self.encoder.encode_labels(context.encode_labels(split.labels))

    def count_contexts_per_row(self, context: EncodingContext) -> int:
        return self.encoder.count_draws(context)

    def count_training_examples_per_row(self, context: EncodingContext) -> int:
        return 1

    def get_scalar_estimator(self, context: EncodingContext) -> tuple["ScalarEstimator", EncodingContext]:
        return self, context

    def get_pushdown_extractor(self) -> FeatureExtractor | None:
        return self.extractor if self.encoder.supports_pushdown else None

    def build_contexts(
        self, context: EncodingContext, query_rows: QueryRows, features: np.ndarray | None = None
    ) -> ContextBatch:
        return self.encoder.build_contexts(context, query_rows, features)

    def decode_states(self, states: np.ndarray, backbone: Backbone) -> np.ndarray:
        """Map target cell `states` to [rows, 1] logits, or [rows, quantiles] standardized labels."""
        encoder = self.encoder
        return encoder.calibrate_outputs(backbone.decode(states, encoder.uses_boolean_decoder))

    def compute_outputs(
        self, context: EncodingContext, query_rows: QueryRows, features: np.ndarray, backbone: Backbone
    ) -> ModelOutputs:
        encoder = self.encoder
        (decoded, states), tree_scores = run_parallel(
            lambda: _run_transformer(encoder, context, query_rows, features, backbone),
            lambda: self.trees.predict(features, backbone.workspace) if self.trees else None,
        )
        return ModelOutputs(encoder.calibrate_outputs(decoded), tree_scores, states)

    def build_predictions(
        self, outputs: ModelOutputs, level: float, ensemble: CalibratedEnsemble | None = None
    ) -> dict[str, np.ndarray]:
        """Return the result columns. `level` is the coverage of a regression's interval."""
        ensemble = ensemble or self.ensemble
        target = self.extractor.target
        if not target.is_binary:
            columns = ensemble.predict_regression(outputs, target, level)
            if not self.encoder.has_fitted_quantiles:
                columns["prediction"] = columns["median"]
            return columns
        probabilities = ensemble.predict_probability(outputs)
        minority_rate = min(target.sampled_positive_rate, 1 - target.sampled_positive_rate)
        if target.row_count and minority_rate * (target.row_count + 1) < 1:  # the training labels have one class
            probabilities = np.full(len(probabilities), target.positive_rate)
        decisions = np.ma.masked_array(probabilities >= DECISION_PROBABILITY, np.isnan(probabilities), np.int64)
        return {"prediction": decisions, "probability": probabilities}


def _delay_labels(context: EncodingContext, split: TrainingSplit) -> TrainingSplit:
    """Hide recent labels from the training rows, since stored labels often end long before the query rows."""
    split = split.downsampled or split
    workspace = context.graph.workspace
    if context.visibility.rows_are_labels:
        train_rows = match_label_age(split, workspace, context.horizon or 0)
    else:
        label_table = context.visibility.label_table
        train_rows = add_label_delay(split.train_rows, workspace, label_table, DELAYED_ROW_FRACTION, MAX_DELAY_FRACTION)
    if pool := split.label_pool:
        draw_split = pool.draw_split
        pool = replace(pool, draw_split=lambda size: _delay_labels(context, draw_split(size)))
    return replace(split, train_rows=train_rows, label_pool=pool)


def _run_transformer(
    encoder: ContextEncoder, context: EncodingContext, query_rows: QueryRows, features: np.ndarray, backbone: Backbone
) -> tuple[np.ndarray, np.ndarray]:
    """Return the decoder's outputs [rows, outputs] and the target cells' states [rows, width], averaged over draws."""

    def run_batch(batch: slice) -> tuple[np.ndarray, np.ndarray]:
        def run_draw(draw: int) -> np.ndarray:
            return backbone.compute_states(
                encoder.build_contexts(context, query_rows[batch], features[batch], draw).cells
            )

        draws = map_parallel(run_draw, range(encoder.count_draws(context)))
        return np.mean([backbone.decode(draw, encoder.uses_boolean_decoder) for draw in draws], 0), np.mean(draws, 0)

    batches = map_slices(run_batch, len(query_rows), encoder.get_batch_size(context, len(query_rows)))
    return np.concatenate([decoded for decoded, _ in batches]), np.concatenate([states for _, states in batches])


def _fit_trees(
    extractor: FeatureExtractor,
    get_statistics: Callable[[], TargetStatistics],
    features: np.ndarray,
    labels: np.ndarray,
    is_time_ordered: bool,
    validation_start: int,
    context: EncodingContext,
    can_grow: bool = False,
) -> tuple[GbdtModel | None, GbdtModel | None]:
    """Return the model of the rows before `validation_start`, and that of all. Only a regression reads statistics.

    With `can_grow`, the second alone is None where a larger training sample would be clearly better.
    """
    if np.ptp(labels[:validation_start]) == 0:
        return None, None
    workspace = context.graph.workspace
    if context.visibility.has_lead_times:
        return fit_hazard_trees(features, labels, extractor.target.logit_offset, validation_start, workspace)
    if not extractor.target.is_binary and get_statistics().additive:
        approximate_scores = get_statistics().predict_scores(features)
    else:
        approximate_scores = np.zeros(len(labels))
    return fit_gbdt_models(
        features,
        labels,
        extractor.target,
        approximate_scores,
        extractor.effective_feature_count,
        validation_start,
        workspace,
        is_time_ordered=is_time_ordered,
        can_grow=can_grow,
    )


def fit_with_validation(
    context: EncodingContext, split: TrainingSplit, is_binary: bool, backbone: Backbone | None
) -> tuple[ScalarEstimator, ValidationPredictions | None]:
    """Fit the built-in model. There are no validation predictions if no head is fitted."""
    split = split.downsampled or split
    extractor, features = FeatureExtractor.fit(context, split, is_binary)
    labels = context.encode_labels(split.labels)
    workspace = context.graph.workspace
    penalty_factor = 1.0
    traits = None
    if context.visibility.has_lead_times:
        penalty_factor = select_penalty_factor(extractor, features, labels, split.train_rows.time)
    elif is_binary:  # in a regression, the transformer would make the prior network's corrections a second time
        traits = encode_traits([feature.spec for feature in extractor.features], context.visibility.entity_depth)

    def fit_statistics(rows: slice) -> TargetStatistics:
        with workspace.time_stage("target_statistics"):
            return TargetStatistics.fit(
                features[rows],
                labels[rows],
                extractor.target,
                extractor.label_feature_indices,
                extractor.priors,
                penalty_factor,
                traits,
            )

    if backbone is None or len(labels) < MIN_TRAIN_ROWS or not extractor.features:
        progress.add_total(len(split.query_rows))
        return ScalarEstimator(extractor, fit_statistics(slice(None))), None
    validation_start = find_validation_start(split.train_rows.time)
    max_row_count = max(MAX_VALIDATION_CELLS // context.max_cells, MIN_VALIDATION_ROWS)
    rows = select_evenly_spaced(validation_start, len(labels), max_row_count)
    progress.add_total(len(rows) + len(split.query_rows))
    larger_size = get_larger_sample_size(split, features.shape[1])

    get_statistics = call_once(lambda: fit_statistics(slice(None)))
    get_early_statistics = call_once(lambda: fit_statistics(select_early_rows(validation_start)))

    @call_once
    def get_trees() -> tuple[GbdtModel | None, GbdtModel | None]:
        is_ordered = split.is_time_ordered
        return _fit_trees(
            extractor, get_statistics, features, labels, is_ordered, validation_start, context, bool(larger_size)
        )

    @call_once
    def get_outputs() -> ModelOutputs:
        validation_estimator = ScalarEstimator(extractor, get_early_statistics())
        return validation_estimator.compute_outputs(context, split.train_rows[rows], features[rows], backbone)

    # The transformer can use every free slot, so it starts last, unless the trees would wait for the statistics.
    last_tasks = [get_trees, get_outputs] if is_binary else [get_outputs, get_trees]
    map_parallel(lambda task: task(), [get_statistics, get_early_statistics, *last_tasks])
    statistics = get_statistics()
    outputs = get_outputs()
    validation_trees, trees = get_trees()
    if validation_trees and not trees:
        assert split.label_pool and larger_size
        progress.add_total(-len(split.query_rows))  # the next fit counts them
        return fit_with_validation(context, split.label_pool.draw_split(larger_size), is_binary, backbone)
    estimator = ScalarEstimator(extractor, statistics, trees)
    outputs.tree_scores = validation_trees.predict(features[rows], workspace) if validation_trees else None
    estimator.ensemble = CalibratedEnsemble.fit(outputs, labels[rows], extractor.target, split.is_time_ordered)
    columns = estimator.build_predictions(outputs, context.options.level)
    return estimator, ValidationPredictions(split.train_rows[rows], columns)


def _fit_rtj(
    context: EncodingContext, split: TrainingSplit, is_binary: bool, backbone: Backbone | None
) -> ScalarEstimator:
    workspace = context.graph.workspace
    labels = context.encode_labels(split.labels)
    if context.options.head == "auto":
        extractor, features = FeatureExtractor.fit(context, split, is_binary)
    else:  # RT-J reads no aggregate features, so only the trees would use them
        profile = build_profile(context.graph, MIN_TIMESTAMP, 0, context.horizon)
        extractor = FeatureExtractor(profile, TargetDistribution.from_labels(labels, is_binary))
        features = np.zeros((len(labels), 0), np.float32)
    state = RtjState(RtjEncoder.fit_layout(context, split, extractor, labels))
    estimator = ScalarEstimator(extractor, TargetStatistics.from_row_count(len(labels)), rtj_state=state)
    draw_count = estimator.count_contexts_per_row(context)
    if backbone is None or len(labels) < MIN_CALIBRATION_ROWS or np.ptp(labels) == 0:
        progress.add_total(len(split.query_rows) * draw_count)
        return estimator

    validation_start = 0
    validation_trees = None
    if len(labels) >= MIN_TRAIN_ROWS:
        validation_start = find_validation_start(split.train_rows.time)
        if extractor.features:
            validation_trees, estimator.trees = _fit_trees(
                extractor,
                lambda: estimator.target_statistics,
                features,
                labels,
                split.is_time_ordered,
                validation_start,
                context,
            )
    rows = select_evenly_spaced(validation_start, len(labels), get_calibration_row_count(context))
    progress.add_total((len(rows) + len(split.query_rows)) * draw_count)
    decoded, _ = _run_transformer(estimator.encoder, context, split.train_rows[rows], features[rows], backbone)
    state.calibration = RtjCalibration.fit(
        decoded[:, 0], labels[rows], labels[validation_start:], state.statistics.label, extractor.target
    )
    tree_scores = validation_trees.predict(features[rows], workspace) if validation_trees else None
    outputs = ModelOutputs(estimator.encoder.calibrate_outputs(decoded), tree_scores)
    estimator.ensemble = CalibratedEnsemble.fit(outputs, labels[rows], extractor.target, split.is_time_ordered)
    return estimator
