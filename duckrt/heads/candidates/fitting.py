"""The stages of fitting a CandidateEstimator: the generator, the training pairs and the additive pair model."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from duckrt.common.sorted_keys import find_sorted
from duckrt.common.subsampling import select_evenly_spaced
from duckrt.encoding.context import EncodingContext
from duckrt.encoding.extractor import FeatureExtractor
from duckrt.encoding.fitted_feature import FittedFeature
from duckrt.features.selection import select_features
from duckrt.features.specs import FeatureSource, FeatureSpec, Transform, list_feature_specs
from duckrt.features.target import TargetDistribution
from duckrt.features.target_statistics import TargetStatistics
from duckrt.graph.join_paths import find_join_paths
from duckrt.graph.nodes import Graph
from duckrt.graph.profile import DatabaseProfile
from duckrt.graph.query_rows import QueryRows
from duckrt.heads.candidates.calibration import compute_poststratification_weights, detect_class_drift
from duckrt.heads.candidates.class_scorer import ClassScorer, ClassScores
from duckrt.heads.candidates.feature_names import build_feature_spec
from duckrt.heads.candidates.generation import CandidateBatches, CandidateGenerator
from duckrt.heads.candidates.pairs import GLOBAL_STATISTICS, TREE_ONLY_STATISTICS, CandidatePairs
from duckrt.heads.candidates.sources import InteractionLogReader, find_sources, replace_duplicate_label_sources
from duckrt.heads.candidates.vocabulary import CandidateVocabulary, LabelDomain
from duckrt.heads.scalar import ScalarEstimator
from duckrt.tasks.label_delay import add_label_delay
from duckrt.tasks.query import PredictionQuery
from duckrt.tasks.robust_span import compute_robust_range
from duckrt.tasks.task import TrainingSplit

MAX_RANKING_TRAIN_ROWS = 5000
RANKING_RECENCY_POWER = 2
# Training rows span the whole history, so they share fewer matrices of item similarities than query rows do.
TRAINING_COOCCURRENCE_STRIDE = 3
MAX_ADDITIVE_PAIRS = 30_000
MAX_ADDITIVE_FEATURES = 14
DELAYED_ROW_FRACTION = 0.4
MAX_DELAY_FRACTION = 0.2
# The transformer's budget for the validation rows on which the listwise head is fitted.
CALIBRATION_CELLS = 64_000
MIN_CALIBRATION_ROWS = 16


@dataclass
class TrainingRows:
    rows: QueryRows
    labels: pa.ChunkedArray
    reader: InteractionLogReader
    # Both are None for a ranking.
    classes: np.ndarray | None = None  # [rows]
    class_scores: ClassScores | None = None  # out of fold


@dataclass
class TrainingPairs:
    candidates: CandidateBatches
    pairs: CandidatePairs
    relevance_labels: np.ndarray  # [pairs]: 1 where the row's label contains the candidate, else 0
    classes: np.ndarray | None  # [rows]; None for a ranking
    is_stationary: bool  # a multiclass target with no evidence of drift


def fit_generator(
    context: EncodingContext, extractor: FeatureExtractor, split: TrainingSplit, query: PredictionQuery
) -> tuple[CandidateGenerator, TrainingRows]:
    """Also returns the rows of `split` that the later stages train on."""
    graph = context.graph
    profile = extractor.profile
    rows = split.train_rows
    domain = LabelDomain.from_split(graph, query, split)
    reader = InteractionLogReader(context, profile, domain)
    paths = find_join_paths(graph, profile, context.visibility)
    time_span = float(compute_robust_range(rows.time))
    specs = list_feature_specs(
        graph.schema, graph.target_table, profile, paths, graph.timed_tables, time_span, context.horizon
    )
    if domain.is_ranking:
        selected = select_evenly_spaced(
            0, len(rows), MAX_RANKING_TRAIN_ROWS, recency_power=RANKING_RECENCY_POWER, round_to_nearest=True
        )
        training = TrainingRows(rows[selected], split.labels.take(selected), reader)
        sources = find_sources(
            graph, domain, paths, [spec for spec in specs if _is_shared_category(spec, graph, profile)]
        )
        with graph.workspace.time_stage("candidates"):
            sources = replace_duplicate_label_sources(
                reader, sources, training.rows, training.labels, split.cutoff_time
            )
        return CandidateGenerator(domain, sources), training

    class_indices = {value: index for index, value in enumerate(domain.classes)}
    classes = np.array([class_indices[value] for value in split.labels.to_pylist()], np.int64)
    specs = [spec for spec in specs if spec.source != FeatureSource.LABELS]
    with graph.workspace.time_stage("target_statistics"):
        scorer, class_scores = ClassScorer.fit(context, extractor, specs, split, classes, len(class_indices))
    generator = CandidateGenerator(domain, find_sources(graph, domain, paths, []), scorer)
    return generator, TrainingRows(rows, split.labels, reader, classes, class_scores)


def _is_shared_category(spec: FeatureSpec, graph: Graph, profile: DatabaseProfile) -> bool:
    """Whether `spec` is a categorical column of the row or an ancestor, with values that many rows share."""
    expression = spec.expression
    if spec.source != FeatureSource.OWN or expression is None or expression.transform != Transform.CATEGORY:
        return False
    if expression.get_column(graph.schema).available_at:  # it would group past rows by a value written later
        return False
    return bool(profile.get_column(expression.table, expression.column).frequent_values)


def compute_relevance_labels(vocabulary: CandidateVocabulary, labels: pa.ChunkedArray, keys: np.ndarray) -> np.ndarray:
    """For each (index into `labels`, candidate) key, 1 if the label contains the candidate, else 0."""
    return (find_sorted(vocabulary.encode_labels(labels), keys) >= 0).astype(np.float64)


def build_training_pairs(
    context: EncodingContext, extractor: FeatureExtractor, generator: CandidateGenerator, training: TrainingRows
) -> TrainingPairs | None:
    """None unless there are both positive and negative pairs."""
    if not len(training.rows):
        return None
    delayed_rows = training.rows
    if context.visibility.entity_depth:
        delayed_rows = add_label_delay(
            training.rows,
            context.graph.workspace,
            context.visibility.label_table,
            DELAYED_ROW_FRACTION,
            MAX_DELAY_FRACTION,
        )
    candidates = CandidateBatches(
        generator,
        training.reader,
        extractor,
        training.rows,
        training.class_scores,
        delayed_rows.visible_label_count,
        TRAINING_COOCCURRENCE_STRIDE,
    )
    pairs = CandidatePairs.concatenate(candidates.map_batches(lambda batch: batch))
    relevance_labels = compute_relevance_labels(candidates.vocabulary, training.labels, pairs.keys)
    if not len(pairs) or np.ptp(relevance_labels) == 0:
        return None
    is_stationary = not generator.domain.is_ranking and not detect_class_drift(pairs, relevance_labels)
    if is_stationary:
        # A running class share then only identifies a row's position, which lets a model memorize the latest labels.
        # No model selects a column that is all NaN.
        pairs.features[:, pairs.find_features(*GLOBAL_STATISTICS)] = np.nan
    return TrainingPairs(candidates, pairs, relevance_labels, training.classes, is_stationary)


def fit_pair_estimator(
    estimator: ScalarEstimator, training: TrainingPairs, pair_count: int
) -> tuple[ScalarEstimator, list[int]]:
    """Fit the additive model of `estimator` on the first `pair_count` pairs. Also returns the columns it reads."""
    pairs = training.pairs
    sample = np.flatnonzero(np.random.RandomState(0).random(pair_count) < MAX_ADDITIVE_PAIRS / max(pair_count, 1))
    column_count = len(pairs.feature_specs) - len(pairs.find_features(*TREE_ONLY_STATISTICS))
    features = pairs.features[sample, :column_count]
    labels = training.relevance_labels[sample]
    target = TargetDistribution.from_labels(labels, True)
    columns: list[int] = []
    if len(labels):
        columns, _ = select_features(features, target.standardize(labels), MAX_ADDITIVE_FEATURES, 0)

    class_scorer = training.candidates.generator.class_scorer
    graph = training.candidates.context.graph
    time_unit = estimator.extractor.profile.time_unit
    specs = [build_feature_spec(pairs.feature_specs[column], class_scorer, graph, time_unit) for column in columns]
    statistics = TargetStatistics.fit(features[:, columns], labels, target, [])
    return estimator.replace_binary_target(target, [FittedFeature(spec) for spec in specs], statistics), columns


def select_calibration_rows(validation_start: int, row_count: int, cells_per_row: int) -> np.ndarray:
    """The validation rows on which the listwise head is fitted."""
    max_count = max(CALIBRATION_CELLS // cells_per_row, MIN_CALIBRATION_ROWS)
    return validation_start + select_evenly_spaced(0, row_count - validation_start, max_count, round_to_nearest=True)


def compute_calibration_weights(training: TrainingPairs, calibration_rows: np.ndarray) -> np.ndarray:
    """[rows]: each training row's weight in the fit of the listwise head, which is 0 outside `calibration_rows`."""
    weights = np.zeros(training.pairs.row_count)
    scorer = training.candidates.generator.class_scorer
    if scorer is None or training.classes is None:
        weights[calibration_rows] = 1
    else:
        weights[calibration_rows] = compute_poststratification_weights(
            training.classes, calibration_rows, scorer.class_priors
        )
    return weights
