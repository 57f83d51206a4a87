"""Predicts a class, or ranks items, for each row.

Candidates are generated for the row, scored by an additive model, a GBDT and the transformer, and normalized by a
listwise softmax.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, fields, replace

import numpy as np

from duckrt.common import progress
from duckrt.common.parallel import map_slices, run_parallel
from duckrt.common.sorted_keys import pack_keys, select_top_k
from duckrt.encoding.context import EncodingContext
from duckrt.encoding.context_plan import fit_context_plan
from duckrt.encoding.extractor import FeatureExtractor
from duckrt.graph.query_rows import QueryRows
from duckrt.heads.backbone import Backbone
from duckrt.heads.candidates.fitting import (
    TrainingPairs,
    build_training_pairs,
    compute_calibration_weights,
    compute_relevance_labels,
    fit_generator,
    fit_pair_estimator,
    select_calibration_rows,
)
from duckrt.heads.candidates.gbdt import CandidateGbdt, fit_candidate_gbdts
from duckrt.heads.candidates.generation import CandidateBatches, CandidateGenerator
from duckrt.heads.candidates.listwise import MIN_REMAINDER_PRIOR, CandidateScores, ListwiseHead
from duckrt.heads.candidates.pair_contexts import build_pair_cells, build_pair_context
from duckrt.heads.candidates.pairs import CandidatePairs
from duckrt.heads.candidates.sources import InteractionLogReader
from duckrt.heads.estimator import ENSEMBLE_METHOD, MAX_BATCH_CELLS, TRANSFORMER_METHOD, TREES_METHOD
from duckrt.heads.predictions import Predictions, build_class_predictions, build_ranking_predictions
from duckrt.heads.scalar import ScalarEstimator
from duckrt.heads.validation import MIN_TRAIN_ROWS, find_validation_start
from duckrt.model.cells import Cells
from duckrt.tasks.query import PredictionQuery
from duckrt.tasks.task import TrainingSplit

# The transformer scores only a row's top candidates. The others keep the additive model's score.
ENCODED_CLASSES = 3
ENCODED_ITEMS = 5
ENCODED_CANDIDATES_LARGE_MODEL = 3
ENCODED_CANDIDATES_WITH_TREES = 2
ADDITIVE_CHUNK_PAIRS = 8192  # keeps the interaction terms within the processor's cache


@dataclass
class CandidateEstimator:
    generator: CandidateGenerator
    pair_estimator: ScalarEstimator  # for the binary target "the row's label contains the candidate"
    feature_indices: list[int] = field(default_factory=list)  # the pair features that `pair_estimator` reads
    trees: CandidateGbdt | None = None
    head: ListwiseHead = field(default_factory=ListwiseHead)
    encoded_candidate_count: int | None = None  # set with the trees, which leave less for the transformer to add

    @classmethod
    def fit(
        cls, context: EncodingContext, split: TrainingSplit, query: PredictionQuery, backbone: Backbone | None
    ) -> "CandidateEstimator":
        """With no `backbone` (head := 'none'), only the generator and the additive model are fitted."""
        context = build_pair_context(context)
        unfitted = ScalarEstimator.from_context_plan(fit_context_plan(context, split))
        generator, training_rows = fit_generator(context, unfitted.extractor, split, query)
        training = build_training_pairs(context, unfitted.extractor, generator, training_rows)
        estimator = cls(generator, unfitted)
        if training is not None:
            with context.graph.workspace.time_stage("target_statistics"):
                estimator = cls(generator, *fit_pair_estimator(unfitted, training, len(training.pairs)))
            if backbone is not None and training.pairs.row_count >= MIN_TRAIN_ROWS:
                estimator._fit_trees_and_head(training, backbone)
        progress.add_total(len(split.query_rows) * estimator.count_contexts_per_row(context))
        return estimator

    def _fit_trees_and_head(self, training: TrainingPairs, backbone: Backbone) -> None:
        """The head is fitted on the scores that a model of the earlier rows gives to the latest rows."""
        candidates = training.candidates
        pairs = training.pairs
        labels = training.relevance_labels
        validation_start = find_validation_start(candidates.query_rows.time)
        train_pair_count = int(np.searchsorted(pairs.row, validation_start))
        if train_pair_count in (0, len(pairs)) or np.ptp(labels[:train_pair_count]) == 0:
            return
        (pair_estimator, feature_indices), (validation_trees, self.trees) = run_parallel(
            lambda: fit_pair_estimator(self.pair_estimator, training, train_pair_count),
            lambda: fit_candidate_gbdts(
                pairs,
                labels,
                self.compute_additive_scores(pairs),
                self.generator.domain.is_ranking,
                training.is_stationary,
                validation_start,
                backbone.workspace,
            ),
        )
        self.encoded_candidate_count = ENCODED_CANDIDATES_WITH_TREES
        validation_model = replace(
            self, pair_estimator=pair_estimator, feature_indices=feature_indices, trees=validation_trees
        )

        contexts_per_row = self.count_contexts_per_row(candidates.context)
        rows = select_calibration_rows(
            validation_start, pairs.row_count, candidates.context.max_cells * contexts_per_row
        )
        is_selected = np.isin(pairs.row, rows)
        if not is_selected.any():
            return
        progress.add_total(len(rows) * contexts_per_row)
        scores = validation_model.score_pairs(candidates, pairs[is_selected], backbone)
        self.head = ListwiseHead.fit(scores, labels[is_selected], compute_calibration_weights(training, rows))

    def predict(
        self,
        context: EncodingContext,
        query_rows: QueryRows,
        backbone: Backbone,
        k: int,
        methods: Iterable[str] = (ENSEMBLE_METHOD,),
    ) -> dict[str, Predictions]:
        heads = {ENSEMBLE_METHOD: self.head, TRANSFORMER_METHOD: ListwiseHead()}
        if self.trees:
            heads[TREES_METHOD] = ListwiseHead.create_trees_only()
        methods = [method for method in methods if method in heads]
        candidates = self.generate_candidates(context, query_rows)

        def predict_pairs(pairs: CandidatePairs) -> dict[str, Predictions]:
            scores = self.score_pairs(candidates, pairs, backbone)
            return {method: self.build_predictions(candidates, pairs, scores, heads[method], k) for method in methods}

        batches = candidates.map_batches(predict_pairs)
        return {
            method: {name: np.concatenate([batch[method][name] for batch in batches]) for name in batches[0][method]}
            for method in methods
        }

    def encode_contexts(self, context: EncodingContext, query_rows: QueryRows) -> Iterator[Cells]:
        """The context of each row's top candidate."""
        candidates = self.generate_candidates(context, query_rows)
        return self.encode_pairs(candidates, self.select_top_candidates(candidates))

    def encode_training_examples(
        self, context: EncodingContext, split: TrainingSplit
    ) -> tuple[Cells, np.ndarray] | None:
        candidates = self.generate_candidates(context, split.train_rows)
        k = self.count_contexts_per_row(context)
        batches = [pairs[select_top_k(pairs.row, self.compute_additive_scores(pairs), k)] for pairs in candidates]
        cell_batches = [cells for pairs in batches for cells in self.encode_pairs(candidates, pairs)]
        if not cell_batches:
            return None
        keys = np.concatenate([pairs.keys for pairs in batches])
        labels = compute_relevance_labels(candidates.vocabulary, split.labels, keys)
        return Cells.concatenate(cell_batches), self.pair_estimator.encoder.encode_labels(labels)

    def count_contexts_per_row(self, context: EncodingContext) -> int:
        if context.config.is_large:
            return ENCODED_CANDIDATES_LARGE_MODEL
        if self.encoded_candidate_count:
            return self.encoded_candidate_count
        return ENCODED_ITEMS if self.generator.domain.is_ranking else ENCODED_CLASSES

    def count_training_examples_per_row(self, context: EncodingContext) -> int:
        return self.count_contexts_per_row(context)

    def get_scalar_estimator(self, context: EncodingContext) -> tuple[ScalarEstimator, EncodingContext]:
        """The pair estimator, bound to the features of each row's top candidate, for listing its cells."""

        def compute_features(context: EncodingContext, rows: QueryRows) -> np.ndarray:
            pairs = self.select_top_candidates(self.generate_candidates(context, rows))
            return pairs.features[:, self.feature_indices]

        state = {item.name: getattr(self.pair_estimator.extractor, item.name) for item in fields(FeatureExtractor)}
        extractor = _TopCandidateExtractor(**state, compute_features=compute_features)
        return replace(self.pair_estimator, extractor=extractor), build_pair_context(context)

    def get_pushdown_extractor(self) -> FeatureExtractor | None:
        """None: popularity and co-occurrence depend on all rows."""
        return None

    def generate_candidates(self, context: EncodingContext, query_rows: QueryRows) -> CandidateBatches:
        extractor = self.pair_estimator.extractor
        domain = self.generator.domain
        reader = InteractionLogReader(build_pair_context(context), extractor.profile, domain)
        return CandidateBatches(self.generator, context.batch_cache.setdefault(domain, reader), extractor, query_rows)

    def select_top_candidates(self, candidates: CandidateBatches) -> CandidatePairs:
        """One pair for each row: the highest additive score, or candidate -1 if the row has no candidates."""
        batches = [pairs[select_top_k(pairs.row, self.compute_additive_scores(pairs), 1)] for pairs in candidates]
        top = CandidatePairs.concatenate(batches)
        candidate = np.full(top.row_count, -1)
        candidate[top.row] = top.candidate
        features = np.full((top.row_count, top.features.shape[1]), np.nan, np.float32)
        features[top.row] = top.features
        return replace(top, row=np.arange(top.row_count), candidate=candidate, features=features)

    def compute_additive_scores(self, pairs: CandidatePairs) -> np.ndarray:
        """[pairs] logits. Rounded, so that candidates with equal features tie exactly."""
        if not (self.feature_indices and len(pairs)):
            return np.zeros(len(pairs))
        statistics = self.pair_estimator.target_statistics
        logits = map_slices(
            lambda chunk: statistics.predict_scores(pairs.features[chunk, self.feature_indices]),
            len(pairs),
            ADDITIVE_CHUNK_PAIRS,
        )
        return np.round(np.concatenate(logits), 6)

    def encode_pairs(self, candidates: CandidateBatches, pairs: CandidatePairs) -> Iterator[Cells]:
        """One context for each pair, in batches."""
        batch_size = max(MAX_BATCH_CELLS // candidates.context.max_cells, 1)
        for start in range(0, len(pairs), batch_size):
            batch = pairs[start : start + batch_size]
            yield build_pair_cells(self.pair_estimator, candidates, batch, batch.features[:, self.feature_indices])

    def decode_logits(self, states: np.ndarray, backbone: Backbone) -> np.ndarray:
        """[pairs, d_model] -> [pairs]."""
        encoder = self.pair_estimator.encoder
        return encoder.decode_logits(backbone.decode(states, encoder.uses_boolean_decoder))

    def score_pairs(self, candidates: CandidateBatches, pairs: CandidatePairs, backbone: Backbone) -> CandidateScores:
        additive_logits = self.compute_additive_scores(pairs)
        encoded = select_top_k(pairs.row, additive_logits, self.count_contexts_per_row(candidates.context))
        states = [backbone.compute_states(cells) for cells in self.encode_pairs(candidates, pairs[encoded])]
        logits = [self.decode_logits(batch, backbone) for batch in states]
        remainder_prior = np.zeros(pairs.row_count)
        if scorer := self.generator.class_scorer:
            candidate_prior = np.bincount(pairs.row, scorer.class_priors[pairs.candidate], pairs.row_count)
            remainder_prior = np.round(1 - candidate_prior, 12)
        return CandidateScores(
            row=pairs.row,
            additive_logits=additive_logits,
            tree_logits=self.trees.predict(pairs, backbone.workspace) if self.trees else None,
            encoded_indices=encoded,
            transformer_logits=np.concatenate([np.zeros(0), *logits]),
            states=np.concatenate([np.zeros((0, backbone.model.config.d_model), np.float32), *states]),
            remainder_prior=remainder_prior,
        )

    def build_predictions(
        self, candidates: CandidateBatches, pairs: CandidatePairs, scores: CandidateScores, head: ListwiseHead, k: int
    ) -> Predictions:
        pair_probabilities, remainders = head.predict_probabilities(scores)
        if scorer := self.generator.class_scorer:
            # The classes that are not candidates divide the remainder in proportion to their priors.
            scales = remainders / np.maximum(scores.remainder_prior, MIN_REMAINDER_PRIOR)
            probabilities = np.outer(scales, scorer.class_priors)
            probabilities[pairs.row, pairs.candidate] = pair_probabilities
            predictions = build_class_predictions(self.generator.domain.classes, probabilities)
        else:
            padding_keys = np.zeros(0, np.int64)
            if np.bincount(pairs.row, minlength=pairs.row_count).min() < k:
                padding_keys = candidates.select_popular(slice(pairs.row_offset, pairs.row_offset + pairs.row_count), k)
            keys = pack_keys(pairs.row, pairs.candidate)
            items = candidates.vocabulary.values
            predictions = build_ranking_predictions(items, keys, pair_probabilities, padding_keys, k)
        return predictions | {"query_index": predictions["query_index"] + pairs.row_offset}


@dataclass
class _TopCandidateExtractor(FeatureExtractor):
    compute_features: Callable[[EncodingContext, QueryRows], np.ndarray] | None = None

    def transform(self, context: EncodingContext, rows: QueryRows) -> np.ndarray:
        assert self.compute_features
        return self.compute_features(context, rows)
