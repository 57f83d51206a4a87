"""Gradient-boosted trees on pair features. Each frequent class has its own model; all other candidates share one."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.special import expit

from duckrt.common.parallel import map_parallel
from duckrt.common.workspace import Workspace
from duckrt.features.additive import compute_recency_weights
from duckrt.heads.candidates.pairs import CandidatePairs
from duckrt.heads.gbdt import MAX_ROUNDS, GbdtModel

MAX_DEDICATED_MODELS = 10
MIN_DEDICATED_PAIRS = 150  # of each relevance label
MAX_TRAIN_PAIRS = 100_000
MIN_SAMPLING_SCORE = 0.01
LEARNING_RATE = 0.15
EARLY_STOPPING_ROUNDS = 10
# If the features determine the label, the validation loss keeps falling, so early stopping alone is not enough.
MIN_SPLIT_GAIN = 0.1  # at MAX_TRAIN_PAIRS; gains are proportional to the number of pairs
ROWS_PER_LEAF = 250
MIN_LEAVES = 6
MAX_LEAVES = 24
# The final model has more rows than the validation model, so it trains for more rounds.
FINAL_ROUND_FACTOR = 1.15
# Under drift, the validation model stops early because it has not seen the latest distribution. With stationary
# labels there is no minimum, since the rounds that early stopping rejected would only fit noise.
MIN_FINAL_ROUNDS = 30


@dataclass
class CandidateGbdt:
    group_models: list[GbdtModel]  # the last is shared

    def assign_groups(self, candidates: np.ndarray) -> np.ndarray:
        return np.minimum(candidates, len(self.group_models) - 1)

    def predict(self, pairs: CandidatePairs, workspace: Workspace) -> np.ndarray:
        """[pairs] logits."""
        logits = np.zeros(len(pairs))
        groups = self.assign_groups(pairs.candidate)
        for group in np.unique(groups).tolist():
            in_group = groups == group
            logits[in_group] = self.group_models[group].predict(pairs.features[in_group], workspace)
        return logits


def fit_candidate_gbdts(
    pairs: CandidatePairs,
    relevance_labels: np.ndarray,
    additive_logits: np.ndarray,
    is_ranking: bool,
    is_stationary: bool,
    validation_start: int,
    workspace: Workspace,
) -> tuple[CandidateGbdt, CandidateGbdt]:
    """Return a validation model, fitted on the rows before `validation_start`, and a final model on all rows."""
    # Recent rows weigh more, and rows with long lists must not dominate.
    positive_counts = np.bincount(pairs.row, relevance_labels, pairs.row_count)
    row_weights = compute_recency_weights(pairs.row_count) / np.sqrt(np.maximum(positive_counts, 1))
    weights = row_weights[pairs.row] / row_weights.mean()
    if len(pairs) > MAX_TRAIN_PAIRS:
        probabilities = _compute_sampling_probabilities(relevance_labels, additive_logits)
        is_sampled = np.random.RandomState(1).random(len(pairs)) < probabilities
        pairs = pairs[is_sampled]
        relevance_labels = relevance_labels[is_sampled]
        weights = (weights / probabilities)[is_sampled]

    leaf_count = int(np.clip(pairs.row_count // ROWS_PER_LEAF, MIN_LEAVES, MAX_LEAVES))
    parameters: dict[str, Any] = {
        "learning_rate": LEARNING_RATE,
        "num_leaves": leaf_count,
        "min_gain_to_split": MIN_SPLIT_GAIN * min(len(pairs) / MAX_TRAIN_PAIRS, 1),
    }
    if is_ranking:
        dedicated_count = 0
        parameters |= {"feature_fraction": 0.5}
    else:
        dedicated_count = _count_dedicated_classes(pairs, relevance_labels, validation_start)
        parameters |= {"extra_trees": False, "feature_fraction": 0.3 if dedicated_count else 0.7}

    def fit_group(group: int) -> tuple[GbdtModel, GbdtModel]:
        in_group = np.minimum(pairs.candidate, dedicated_count) == group
        features = pairs.features[in_group]
        labels = relevance_labels[in_group]
        group_weights = weights[in_group]
        end = int(np.searchsorted(pairs.row[in_group], validation_start))
        model = GbdtModel.fit(
            features[:end],
            labels[:end],
            "binary",
            workspace,
            MAX_ROUNDS,
            group_weights[:end],
            (features[end:], labels[end:], group_weights[end:]),
            EARLY_STOPPING_ROUNDS,
            **parameters,
        )
        round_count = max(int(model.round_count * FINAL_ROUND_FACTOR), 1 if is_stationary else MIN_FINAL_ROUNDS)
        return model, GbdtModel.fit(features, labels, "binary", workspace, round_count, group_weights, **parameters)

    validation_models, final_models = zip(*map_parallel(fit_group, range(dedicated_count + 1)), strict=True)
    return CandidateGbdt(list(validation_models)), CandidateGbdt(list(final_models))


def _compute_sampling_probabilities(relevance_labels: np.ndarray, additive_logits: np.ndarray) -> np.ndarray:
    """Keep all positives. Negatives that the additive model already rejects add little, so sample by its score."""
    scores = expit(additive_logits) + MIN_SAMPLING_SCORE
    negative_budget = max(MAX_TRAIN_PAIRS - relevance_labels.sum(), MAX_TRAIN_PAIRS / 2)
    return np.where(relevance_labels > 0, 1, np.minimum(scores * (negative_budget / scores.sum()), 1))


def _count_dedicated_classes(pairs: CandidatePairs, relevance_labels: np.ndarray, validation_start: int) -> int:
    """How many of the most frequent classes can have their own model, leaving enough pairs for the shared one."""
    is_train = pairs.row < validation_start

    def is_trainable(in_group: np.ndarray, min_pair_count: int) -> bool:
        labels = relevance_labels[in_group & is_train]
        has_validation_pairs = bool((in_group & ~is_train).any())
        return min(labels.sum(), (1 - labels).sum()) >= min_pair_count and has_validation_pairs

    for index in range(MAX_DEDICATED_MODELS):
        if not (
            is_trainable(pairs.candidate == index, MIN_DEDICATED_PAIRS) and is_trainable(pairs.candidate > index, 1)
        ):
            return index
    return MAX_DEDICATED_MODELS
