"""The fitted feature selection and sampling plan of one prediction query."""

from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from duckrt.common.timestamps import MICROS_PER_DAY
from duckrt.encoding.batch import ROW_CELL
from duckrt.encoding.context import EncodingContext
from duckrt.encoding.fitted_feature import FeatureCorrelation, FittedFeature
from duckrt.encoding.label_history import LabelHistory
from duckrt.encoding.names import compute_name_similarities, format_feature_name
from duckrt.features.activity import compute_with_activity, list_activity_specs
from duckrt.features.calculator import RawFeatures
from duckrt.features.category_counts import count_labels_by_category, needs_all_labels
from duckrt.features.integer_codes import list_code_specs
from duckrt.features.planned import list_planned_specs
from duckrt.features.selection import BinnedTargetMean, select_features
from duckrt.features.specs import FeatureSource, FeatureSpec, Statistic, Transform, list_feature_specs
from duckrt.features.target import TargetDistribution
from duckrt.features.text_encoders import EmbeddingRidgeEncoder, TargetEncoder, compute_cosine
from duckrt.features.traits import is_label_valued
from duckrt.graph.join_paths import JoinPath, JoinPaths, find_join_paths
from duckrt.graph.nodes import Graph
from duckrt.graph.profile import ColumnKind, DatabaseProfile
from duckrt.graph.query_rows import QueryRows
from duckrt.sampler.builtin import SamplingStep
from duckrt.sampler.builtin_plan import FeatureImportances, plan_sampling_steps
from duckrt.tasks.robust_span import compute_robust_range
from duckrt.tasks.task import TrainingSplit

# The counts at FEATURE_COUNT_ROWS training rows. Averaging many similar features helps only with few labels.
FEATURE_COUNT_ROWS = (8000, 14_000)
PURSUIT_FEATURE_COUNTS = (56, 44)
TOP_FEATURE_COUNTS = (72, 24)
FIXED_CELL_COUNT = 3  # the target, base rate and additive score cells
HISTORY_MODEL_LABEL_FACTOR = 1.6  # such a model has smaller contexts, in which the labels keep their number
HISTORY_CELL_BUDGET = 12  # history cells are fewer, but twice as wide as the others

# A feature's prior is multiplied by LINK_PRIOR_FACTOR for each link after the first,
# and by NAME_PRIOR_FACTOR to the power of its name's similarity to the target's.
LINK_PRIOR_FACTOR = 0.6
NAME_PRIOR_FACTOR = 4.0
LABEL_FEATURE_SIMILARITY = 0.25

# MiniLM embeds about 200 titles a second, so only some text of the target table is embedded.
MAX_EMBEDDED_COLUMNS = 2
MAX_EMBEDDED_ROWS = 1500

_AGE_STATISTICS = (Statistic.RECENCY, Statistic.TENURE, Statistic.SPAN, Statistic.AGE)
_CORRELATED_TRANSFORMS = (Transform.VALUE, Transform.EQUALS, Transform.AGE)


@dataclass
class FeatureExtractor:
    profile: DatabaseProfile
    target: TargetDistribution
    features: list[FittedFeature] = field(default_factory=list)
    steps: list[SamplingStep] = field(default_factory=list)
    correlations: list[FeatureCorrelation] = field(default_factory=list)
    embedded_columns: list[int] = field(default_factory=list)  # text columns of the target table
    effective_feature_count: float = 0.0  # about how many features are as predictive as the best one
    history: LabelHistory | None = None  # set if history cells replace the label cells

    @classmethod
    def fit(
        cls, context: EncodingContext, split: TrainingSplit, is_binary: bool
    ) -> tuple["FeatureExtractor", np.ndarray]:
        """Return the extractor and the training rows' features [rows, features]."""
        labels = context.encode_labels(split.labels)
        target = TargetDistribution.from_labels(labels, is_binary, split.logit_offset)
        extractor, paths = cls._profile_database(context, split, target)
        if len(labels) > 1 and labels.min() < labels.max():
            matrix, importances = extractor._fit_features(context, split, labels, paths)
        else:
            matrix = np.zeros((len(labels), 0), np.float32)
            importances = FeatureImportances()
        if extractor.features and context.config.reads_history:
            with context.graph.workspace.time_stage("history"):
                extractor.history = LabelHistory.fit(context, split, extractor.profile, paths, target)
        extractor._plan_sampling(context, paths, importances)
        return extractor, matrix

    @classmethod
    def fit_without_features(
        cls, context: EncodingContext, split: TrainingSplit, target: TargetDistribution
    ) -> "FeatureExtractor":
        """Profile the database and plan the sampling, without reading the labels of `split`."""
        extractor, paths = cls._profile_database(context, split, target)
        extractor._plan_sampling(context, paths, FeatureImportances())
        return extractor

    @property
    def label_feature_indices(self) -> list[int]:
        """The indices of the features whose values are standardized labels."""
        return [index for index, feature in enumerate(self.features) if is_label_valued(feature.spec)]

    @property
    def priors(self) -> np.ndarray:
        return np.array([feature.prior for feature in self.features])

    def count_raw_cells(self, context: EncodingContext) -> int:
        """The part of `context.max_cells` that is left for the sampled rows."""
        history_cell_count = HISTORY_CELL_BUDGET if self.history else 0
        return context.max_cells - FIXED_CELL_COUNT - context.config.feature_cells - history_cell_count

    def compute_raw_features(
        self, context: EncodingContext, query_rows: QueryRows, specs: list[FeatureSpec]
    ) -> RawFeatures:
        def compute(plain_specs: list[FeatureSpec]) -> RawFeatures:
            return context.compute_features(
                self.profile,
                query_rows,
                plain_specs,
                lambda labels: self.target.standardize(context.encode_labels(labels)),
            )

        with context.graph.workspace.time_stage("features"):
            return compute_with_activity(specs, compute)

    def transform(self, context: EncodingContext, query_rows: QueryRows) -> np.ndarray:
        """[rows, features]"""
        raw_features = self.compute_raw_features(context, query_rows, [feature.spec for feature in self.features])
        for index, strings in raw_features.texts.items():
            raw_features.numbers[:, index] = self.features[index].encode_text(context, strings)[:, 0]
        return raw_features.numbers

    def format_values(self, feature_index: int, values: np.ndarray) -> np.ndarray:
        """Format a feature's `values` as strings or None, in the units that its description names."""
        spec = self.features[feature_index].spec
        target = self.target
        values = values.astype(np.float64)
        is_age = spec.expression.transform == Transform.AGE if spec.expression else spec.statistic in _AGE_STATISTICS
        if is_age:
            values = np.round(values * self.profile.time_unit / MICROS_PER_DAY, 1)
        elif is_label_valued(spec):
            labels = values / 2 + target.positive_rate if target.is_binary else target.scale.inverse_transform(values)
            values = np.round(labels, 3) + 0.0  # the addition turns -0.0 into 0.0
        return np.where(np.isnan(values), np.array(None), np.char.mod("%.6g", values))

    def fit_text_encoders(
        self,
        context: EncodingContext,
        specs: list[FeatureSpec],
        raw_features: RawFeatures,
        targets: np.ndarray,
        *,
        split: TrainingSplit,
        padding: float = np.nan,
        split_orphans: bool = False,
    ) -> Iterator[tuple[int, FittedFeature, np.ndarray]]:
        """Yield (spec index, feature, out-of-fold encodings [rows, outputs]) for each encoder of each text feature.

        `targets` is [rows, outputs] and centered. An embedding encoder is fitted on the last MAX_EMBEDDED_ROWS
        rows, and earlier rows get `padding`. Rows with the same ancestor share a fold. So do all rows with no
        ancestor, unless `split_orphans` is set. A wide category is encoded from all of `split.label_pool`.
        """
        for index, strings in raw_features.texts.items():
            spec = specs[index]
            assert spec.expression
            groups = raw_features.ancestors[spec.path.parent_links]
            if split_orphans:
                groups = np.where(groups < 0, raw_features.ancestors[()], groups)
            splits_words = spec.expression.transform == Transform.WORDS
            target_encoder, out_of_fold = TargetEncoder.fit(strings, splits_words, targets, groups)
            if split.label_pool and needs_all_labels(spec, target_encoder, out_of_fold, targets):
                label_counts = count_labels_by_category(context.graph, split, spec, targets, split_orphans)
                pooled = TargetEncoder.fit(strings, splits_words, targets, groups, label_counts)
                # Where the effects drift, the sample is better, because it favours recent labels.
                if compute_cosine(pooled[1], targets) > compute_cosine(out_of_fold, targets):
                    target_encoder, out_of_fold = pooled
            yield index, FittedFeature(spec, target_encoder=target_encoder), out_of_fold

            is_target_column = spec.source == FeatureSource.OWN and not spec.path.parent_links
            if is_target_column and spec.expression.column in self.embedded_columns:
                embeddings = context.embed_texts(strings[-MAX_EMBEDDED_ROWS:])
                embedding_encoder, leave_one_out = EmbeddingRidgeEncoder.fit(embeddings, targets[-MAX_EMBEDDED_ROWS:])
                out_of_fold = np.full(targets.shape, padding, np.float64)
                out_of_fold[-MAX_EMBEDDED_ROWS:] = leave_one_out
                yield index, FittedFeature(spec, embedding_encoder=embedding_encoder), out_of_fold

    @classmethod
    def _profile_database(
        cls, context: EncodingContext, split: TrainingSplit, target: TargetDistribution
    ) -> tuple["FeatureExtractor", JoinPaths]:
        graph = context.graph
        with graph.workspace.time_stage("profile"):
            reference_time = int(split.train_rows.reference_time.max()) if len(split.train_rows) else 0
            # If only mature rows are learnt from, they end long before the rows that are profiled.
            reference_time = max(reference_time, split.last_label_time - MICROS_PER_DAY)
            profile = context.build_profile(split.cutoff_time, reference_time)
            paths = find_join_paths(graph, profile, context.visibility)
        extractor = cls(profile, target)
        if not context.visibility.is_forecast:
            columns = profile.tables[graph.target_table.index].columns
            text_columns = [index for index, column in columns.items() if column.kind == ColumnKind.TEXT]
            extractor.embedded_columns = text_columns[:MAX_EMBEDDED_COLUMNS]
        return extractor, paths

    def _plan_sampling(self, context: EncodingContext, paths: JoinPaths, importances: FeatureImportances) -> None:
        label_factor = 0 if self.history else HISTORY_MODEL_LABEL_FACTOR if context.config.reads_history else 1
        self.steps = plan_sampling_steps(
            context.graph,
            self.profile,
            context.visibility,
            paths,
            importances,
            self.count_raw_cells(context),
            label_factor,
        )

    def _fit_features(
        self, context: EncodingContext, split: TrainingSplit, labels: np.ndarray, paths: JoinPaths
    ) -> tuple[np.ndarray, FeatureImportances]:
        """Select the features. Returns their values [rows, features], and the importances for the sampler."""
        graph = context.graph
        train_rows = split.train_rows
        label_span = float(compute_robust_range(train_rows.time))
        specs = list_feature_specs(
            graph.schema, graph.target_table, self.profile, paths, graph.timed_tables, label_span, context.horizon
        )
        if context.horizon:
            specs += list_activity_specs(specs, context.visibility.entity_depth)
        if context.visibility.has_lead_times:
            specs.append(FeatureSpec(FeatureSource.CALENDAR, JoinPath(), Statistic.LEAD_TIME))
        specs += list_planned_specs(graph, self.profile, paths, context.visibility.forecast_step)
        raw_features = self.compute_raw_features(context, train_rows, specs)
        z_scores = self.target.standardize(labels)
        if code_specs := list_code_specs(graph.schema, specs, raw_features, z_scores):
            codes = self.compute_raw_features(context, train_rows, code_specs)
            raw_features.texts |= {len(specs) + index: strings for index, strings in codes.texts.items()}
            raw_features.numbers = np.hstack([raw_features.numbers, codes.numbers])
            specs += code_specs
        with graph.workspace.time_stage("target_statistics"):
            features, matrix = self._encode_text_features(context, split, specs, raw_features, z_scores)
            pursuit_count = round(np.interp(len(labels), FEATURE_COUNT_ROWS, PURSUIT_FEATURE_COUNTS))
            top_count = round(np.interp(len(labels), FEATURE_COUNT_ROWS, TOP_FEATURE_COUNTS))
            selected, binned_means = select_features(matrix, z_scores, pursuit_count, top_count)
            importances, self.correlations = _summarize_importances(graph, features, binned_means)
            self.features = [features[index] for index in selected]
            _set_priors(context, self.features)
            squares = np.square([binned_mean.explained_variance for binned_mean in binned_means])
            self.effective_feature_count = float(squares.sum() / (squares.max(initial=0) + 1e-12))
            return matrix[:, selected], importances

    def _encode_text_features(
        self,
        context: EncodingContext,
        split: TrainingSplit,
        specs: list[FeatureSpec],
        raw_features: RawFeatures,
        z_scores: np.ndarray,
    ) -> tuple[list[FittedFeature], np.ndarray]:
        """Return all candidate features and their numeric values. Embedding features are appended."""
        features = [FittedFeature(spec) for spec in specs]
        matrix = raw_features.numbers
        targets = (z_scores - z_scores.mean())[:, None]
        for index, feature, out_of_fold in self.fit_text_encoders(context, specs, raw_features, targets, split=split):
            if feature.embedding_encoder:
                features.append(feature)
                matrix = np.column_stack([matrix, out_of_fold[:, 0].astype(np.float32)])
            else:
                features[index] = feature
                matrix[:, index] = out_of_fold[:, 0]
        return features, matrix


def _set_priors(context: EncodingContext, features: list[FittedFeature]) -> None:
    schema = context.graph.schema
    names = [format_feature_name(feature.spec, schema, context.graph.target_table) for feature in features]
    similarities = compute_name_similarities(schema, context.target_name, names, context.config)
    for feature, similarity in zip(features, similarities.tolist(), strict=True):
        spec = feature.spec
        link_count = len(spec.path.parent_links) + len(spec.path.child_links)
        exponent = LABEL_FEATURE_SIMILARITY if spec.source == FeatureSource.LABELS else similarity
        feature.prior = LINK_PRIOR_FACTOR ** max(link_count - 1, 0) * NAME_PRIOR_FACTOR**exponent


def _summarize_importances(
    graph: Graph, features: list[FittedFeature], binned_means: list[BinnedTargetMean]
) -> tuple[FeatureImportances, list[FeatureCorrelation]]:
    """Give each path and column the importance and correlation of its most predictive feature."""
    importances = FeatureImportances()
    correlations: dict[tuple[int, int, float | str | None], float] = {}
    ranked = sorted(zip(features, binned_means, strict=True), key=lambda pair: -round(pair[1].explained_variance, 9))
    for feature, binned_mean in ranked:
        spec = feature.spec
        expression = spec.expression
        correlation = binned_mean.rank_correlation
        importances.by_path.setdefault((spec.source, spec.path), round(binned_mean.explained_variance, 9))
        if expression is None and spec.statistic == Statistic.COUNT and not spec.activity_links:
            table = spec.path.get_end_table(graph.schema, graph.target_table)
            correlations.setdefault((table.index, ROW_CELL, None), correlation)
        elif expression and spec.statistic != Statistic.SUM:  # a sum mostly reflects the row count, not the column
            effect = correlation if spec.source == FeatureSource.EVENTS else np.sqrt(binned_mean.explained_variance)
            key = (expression.table, expression.column)
            importances.by_column[key] = max(importances.by_column.get(key, 0.0), round(float(effect) ** 2, 9))
            if expression.transform in _CORRELATED_TRANSFORMS:
                correlations.setdefault((*key, expression.equals), correlation)
    return importances, [FeatureCorrelation(*key, correlation) for key, correlation in correlations.items()]
