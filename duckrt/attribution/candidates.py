"""Explains the probability of the predicted class, or the score of each ranked item.

A class also gains from what lowers the logits of its competitors. An item has too many competitors for that to matter.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from duckrt.attribution.additive import compute_additive_contributions, compute_baseline_score
from duckrt.attribution.allocation import compute_mean_gradients
from duckrt.attribution.candidate_features import describe_pair_features
from duckrt.attribution.contexts import TracedContexts
from duckrt.attribution.descriptions import DescriptionFormatter
from duckrt.attribution.explanation import Attribution, Explanation
from duckrt.attribution.tree_paths import TreePathExplainer
from duckrt.attribution.typical_values import list_feature_medians
from duckrt.common import progress
from duckrt.common.sorted_keys import find_run_starts, find_sorted, pack_keys, rank_within_runs, select_top_k
from duckrt.encoding.context import EncodingContext
from duckrt.graph.nodes import to_int_array
from duckrt.graph.query_rows import QueryRows
from duckrt.heads.backbone import Backbone
from duckrt.heads.candidates.estimator import CandidateEstimator
from duckrt.heads.candidates.generation import CandidateBatches
from duckrt.heads.candidates.listwise import CandidateScores
from duckrt.heads.candidates.pair_contexts import list_cell_indices
from duckrt.heads.candidates.pairs import CandidatePairs
from duckrt.model.cells import Cells
from duckrt.tasks.query import PredictionQuery

COMPETITOR_COUNT = 3
# The columns of the listwise head's inputs.
STATE_COLUMNS = slice(None, -2)
ADDITIVE_COLUMN = -2
TREE_COLUMN = -1


def explain_candidates(
    estimator: CandidateEstimator,
    query: PredictionQuery,
    context: EncodingContext,
    query_rows: QueryRows,
    backbone: Backbone,
    k: int,
) -> Iterator[tuple[QueryRows, Explanation]]:
    models = estimator.trees.group_models if estimator.trees else []
    tree_explainers = [TreePathExplainer(model, backbone.workspace) for model in models]
    candidates = estimator.generate_candidates(context, query_rows)
    explainer = _CandidateExplainer(estimator, query, candidates, backbone, tree_explainers)
    for pairs in candidates:
        if len(pairs) and (explanation := explainer.explain_batch(pairs, k)):
            yield query_rows, explanation


@dataclass
class _CandidateExplainer:
    estimator: CandidateEstimator
    query: PredictionQuery
    candidates: CandidateBatches
    backbone: Backbone
    tree_explainers: list[TreePathExplainer]  # for each group of the GBDT

    def explain_batch(self, pairs: CandidatePairs, k: int) -> Explanation | None:
        estimator = self.estimator
        values = self.candidates.vocabulary.values
        scores = estimator.score_pairs(self.candidates, pairs, self.backbone)
        predictions = estimator.build_predictions(self.candidates, pairs, scores, estimator.head, k)
        predicted_candidates = to_int_array(pc.index_in(pa.array(predictions["prediction"], values.type), values))
        predicted_pairs = find_sorted(pairs.keys, pack_keys(predictions["query_index"], predicted_candidates))
        is_scored = predicted_pairs >= 0  # false for the padding of a short list
        if not is_scored.any():
            return None
        predictions = {name: column[is_scored] for name, column in predictions.items()}
        predicted_pairs = predicted_pairs[is_scored]

        pair_probabilities, _ = estimator.head.predict_probabilities(scores)
        if estimator.generator.domain.is_ranking:
            pair_indices = predicted_pairs
            prediction_indices = np.arange(len(predicted_pairs))
        else:
            pair_indices = _add_competitors(pairs, predicted_pairs, pair_probabilities)
            prediction_indices = np.searchsorted(pairs.row[predicted_pairs], pairs.row[pair_indices])
        logit_gains, attributions = self._explain_logits(pairs, scores, pair_indices)

        # Both matrices are [predictions, the predicted pair and then its competitors].
        positions = (prediction_indices, rank_within_runs(prediction_indices))
        probabilities = np.zeros((len(predicted_pairs), positions[1].max() + 1))
        probabilities[positions] = pair_probabilities[pair_indices]
        baseline_shifts = np.zeros(probabilities.shape)
        baseline_shifts[positions] = -logit_gains

        def compute_probability(logit_shifts: np.ndarray) -> np.ndarray:
            shifted = probabilities * np.exp(logit_shifts)
            return shifted[:, 0] / (shifted.sum(1) + np.maximum(1 - probabilities.sum(1), 0))

        gradients = compute_mean_gradients(compute_probability, np.zeros(probabilities.shape), baseline_shifts)
        attributions = [_sum_by_prediction(item, gradients[positions], prediction_indices) for item in attributions]
        return Explanation(predictions, probabilities[:, 0], compute_probability(baseline_shifts), attributions)

    def _explain_logits(
        self, all_pairs: CandidatePairs, scores: CandidateScores, pair_indices: np.ndarray
    ) -> tuple[np.ndarray, list[Attribution]]:
        """For each of `pair_indices`, return its logit minus the baseline logit, and the attributions of that."""
        estimator = self.estimator
        statistics = estimator.pair_estimator.target_statistics
        pairs = all_pairs[pair_indices]
        features = pairs.features[:, estimator.feature_indices]
        rows = self.candidates.query_rows[pairs.query_index]
        formatter = DescriptionFormatter(self.query, self.candidates.context, estimator.pair_estimator, rows)
        state_indices = np.full(len(all_pairs), -1)
        state_indices[scores.encoded_indices] = np.arange(len(scores.encoded_indices))
        state_indices = state_indices[pair_indices]
        encoded = np.flatnonzero(state_indices >= 0)

        inputs = np.zeros((len(pairs), scores.states.shape[1] + 2))
        baseline = np.zeros(inputs.shape)
        contexts = self._trace_contexts(pairs[encoded], encoded) if len(encoded) else None
        if contexts:
            progress.add_total(2 * len(encoded))
            inputs[encoded, STATE_COLUMNS] = scores.states[state_indices[encoded]]
            baseline[encoded, STATE_COLUMNS] = self.backbone.compute_states(contexts.baseline)
        if estimator.feature_indices:
            inputs[:, ADDITIVE_COLUMN] = scores.additive_logits[pair_indices]
            baseline[:, ADDITIVE_COLUMN] = compute_baseline_score(statistics, len(estimator.feature_indices))
        tree_baseline, tree_contributions = self._explain_trees(pairs)
        baseline[:, TREE_COLUMN] = tree_baseline
        inputs[:, TREE_COLUMN] = tree_baseline + tree_contributions.sum(1)

        gradients = compute_mean_gradients(lambda point: self._compute_logits(point, encoded), inputs, baseline)
        effects = tree_contributions * gradients[:, TREE_COLUMN, None]
        if estimator.feature_indices:
            contributions = compute_additive_contributions(statistics, features)
            effects[:, estimator.feature_indices] += contributions * gradients[:, ADDITIVE_COLUMN, None]
        attributions: list[Attribution] = []
        if contexts:
            totals = (gradients * (inputs - baseline))[encoded, STATE_COLUMNS].sum(1)
            through_cells, attributions = contexts.attribute_states(
                self.backbone, gradients[encoded, STATE_COLUMNS], totals, features, formatter
            )
            effects[:, estimator.feature_indices] += through_cells
        medians = np.full(pairs.features.shape[1], np.nan)
        medians[estimator.feature_indices] = list_feature_medians(estimator.pair_estimator)
        attributions += describe_pair_features(formatter, self.candidates, pairs, effects, medians)
        return self._compute_logits(inputs, encoded) - self._compute_logits(baseline, encoded), attributions

    def _compute_logits(self, inputs: np.ndarray, encoded_indices: np.ndarray) -> np.ndarray:
        """The head's logit for each row of `inputs`."""
        states = inputs[encoded_indices, STATE_COLUMNS].astype(np.float32)
        scores = CandidateScores(
            row=np.arange(len(inputs)),
            additive_logits=inputs[:, ADDITIVE_COLUMN],
            tree_logits=inputs[:, TREE_COLUMN] if self.tree_explainers else None,
            encoded_indices=encoded_indices,
            transformer_logits=self.estimator.decode_logits(states, self.backbone),
            states=states,
            remainder_prior=np.zeros(len(inputs)),
        )
        return self.estimator.head.compute_logits(scores)

    def _explain_trees(self, pairs: CandidatePairs) -> tuple[np.ndarray, np.ndarray]:
        """Return the GBDT's baseline, [pairs], and the feature contributions, [pairs, features]."""
        baseline = np.zeros(len(pairs))
        contributions = np.zeros(pairs.features.shape)
        if self.estimator.trees:
            groups = self.estimator.trees.assign_groups(pairs.candidate)
            for group, explainer in enumerate(self.tree_explainers):
                in_group = groups == group
                baseline[in_group] = explainer.baseline
                contributions[in_group] = explainer.compute_contributions(pairs.features[in_group])
        return baseline, contributions

    def _trace_contexts(self, pairs: CandidatePairs, prediction_index: np.ndarray) -> TracedContexts:
        """A pair's cells have the same layout as its row's, so the row's context gives their provenance."""
        pair_estimator = self.estimator.pair_estimator
        rows, first_pairs, context_indices = np.unique(pairs.query_index, return_index=True, return_inverse=True)
        features = pairs.features[first_pairs][:, self.estimator.feature_indices]
        batch = pair_estimator.encoder.build_contexts(
            self.candidates.context, self.candidates.query_rows[rows], features
        )
        row_contexts = TracedContexts.from_batch(pair_estimator, batch)
        source_cells = list_cell_indices(batch.cells, context_indices)
        return TracedContexts(
            pair_estimator,
            Cells.concatenate(list(self.estimator.encode_pairs(self.candidates, pairs))),
            prediction_index,
            row_contexts.origin[source_cells],
            row_contexts.table_index[source_cells],
            row_contexts.row_id[source_cells],
        )


def _add_competitors(pairs: CandidatePairs, predicted_pairs: np.ndarray, probabilities: np.ndarray) -> np.ndarray:
    """Indices into `pairs`, by row: the predicted class, then the COMPETITOR_COUNT next most probable."""
    indices = np.flatnonzero(np.isin(pairs.row, pairs.row[predicted_pairs]))
    priorities = probabilities[indices] + np.isin(indices, predicted_pairs)
    return indices[select_top_k(pairs.row[indices], priorities, 1 + COMPETITOR_COUNT)]


def _sum_by_prediction(attribution: Attribution, gradients: np.ndarray, prediction_indices: np.ndarray) -> Attribution:
    """Convert effects on pair logits to effects on predictions. The displayed value is the predicted pair's."""
    predicted_pairs = find_run_starts(prediction_indices)
    return attribution.take(predicted_pairs, np.bincount(prediction_indices, attribution.effects * gradients))
