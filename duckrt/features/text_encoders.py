"""Supervised encoders of categories and free text.

A training row's encoding never uses the labels of its own fold, or downstream models would overfit to it.
"""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from scipy import sparse

from duckrt.features.linear_models import solve_ridge

FOLD_COUNT = 5
PRIOR_ROWS = 10  # pseudo-rows with a zero label that shrink each token's effect
# A category may have more tokens than MIN_VOCABULARY_LIMIT, while tokens × outputs is within MAX_EFFECT_COUNT.
MIN_VOCABULARY_LIMIT = 20_000
MAX_EFFECT_COUNT = 300_000
MAX_TEXT_CHARACTERS = 600
MAX_CATEGORY_SPLITS = 16
RIDGE_PENALTIES = (0.3, 1.0, 3.0, 10.0, 30.0, 100.0)


def _tokenize(strings: pa.Array, splits_words: bool) -> pa.ListArray:
    """Split into words, or else at the delimiters of a multi-valued category."""
    if splits_words:
        return pc.split_pattern_regex(pc.utf8_slice_codeunits(strings, 0, MAX_TEXT_CHARACTERS), r"[^\p{L}\p{N}]+")
    return pc.split_pattern_regex(strings, r"\s*[|,;]\s*", max_splits=MAX_CATEGORY_SPLITS)


def _build_token_matrix(
    strings: pa.ChunkedArray, splits_words: bool, vocabulary: list[str] | None
) -> tuple[sparse.csr_array, list[str]]:
    """Return the indicator matrix [rows, tokens] and its vocabulary. Each distinct string is tokenized once."""
    encoded = pc.dictionary_encode(strings.cast(pa.string()).fill_null("").combine_chunks())
    token_lists = _tokenize(encoded.dictionary, splits_words)
    tokens = token_lists.flatten()
    string_indices = pc.list_parent_indices(token_lists).to_numpy()
    known_tokens = pc.unique(tokens).sort() if vocabulary is None else pa.array(vocabulary, pa.string())
    token_indices = pc.index_in(tokens, known_tokens).fill_null(-1).to_numpy()
    is_known = token_indices >= 0
    counts = sparse.csr_array(
        (np.ones(is_known.sum()), (string_indices[is_known], token_indices[is_known])),
        shape=(len(token_lists), len(known_tokens)),
    )
    return counts.sign()[encoded.indices.to_numpy()], known_tokens.to_pylist()


def _sum_token_effects(matrix: sparse.csr_array, effects: np.ndarray) -> np.ndarray:
    """[rows, outputs]: the sum of a row's token effects, divided by the square root of its token count."""
    return matrix @ effects / np.sqrt(np.maximum(matrix.sum(1), 1))[:, None]


def compute_cosine(predictions: np.ndarray, targets: np.ndarray) -> float:
    """Rounded, so that equal predictions tie in any summation order."""
    return round(float((predictions * targets).sum() / np.sqrt((predictions**2).sum() * (targets**2).sum() + 1e-30)), 9)


def _compute_effects(sums: np.ndarray) -> np.ndarray:
    """[tokens, outputs]: the shrunken means, from `sums` whose last column is the count."""
    return sums[:, :-1] / (sums[:, -1:] + PRIOR_ROWS)


@dataclass(frozen=True)
class LabelCounts:
    """How many labels of each group the rows with a given string and fold have. Labels in a group share a target."""

    strings: pa.ChunkedArray  # [entries]
    folds: np.ndarray  # [entries]
    counts: sparse.csr_array  # [entries, groups]
    targets: np.ndarray  # [groups, outputs], centered


@dataclass
class TargetEncoder:
    """Encodes a string by the mean target of the rows that share its category, or each of its words."""

    splits_words: bool
    vocabulary: list[str]
    effects: np.ndarray  # [tokens, outputs]

    @classmethod
    def fit(
        cls,
        strings: pa.ChunkedArray,
        splits_words: bool,
        targets: np.ndarray,
        groups: np.ndarray,
        labels: LabelCounts | None = None,
    ) -> tuple["TargetEncoder", np.ndarray]:
        """Return the encoder and the out-of-fold encodings [rows, outputs].

        `targets` is [rows, outputs] and centered. Rows with the same value of `groups` share a fold. If `labels`
        is given, the effects are estimated from it instead of from `targets`.
        """
        folds = groups % FOLD_COUNT
        labels = labels or LabelCounts(strings, folds, sparse.eye_array(len(targets), format="csr"), targets)
        label_matrix, vocabulary = _build_token_matrix(labels.strings, splits_words, None)
        token_counts = label_matrix.T @ labels.counts.sum(1)
        max_token_count = max(MIN_VOCABULARY_LIMIT, MAX_EFFECT_COUNT // targets.shape[1] * (not splits_words))
        frequent = np.sort(np.argsort(-token_counts, kind="stable")[:max_token_count])
        vocabulary = [vocabulary[index] for index in frequent]
        label_matrix = label_matrix[:, frequent]
        is_sample = labels.strings is strings
        matrix = label_matrix if is_sample else _build_token_matrix(strings, splits_words, vocabulary)[0]

        # [entries, outputs + 1]: the sums of the targets, then the count
        entry_sums = labels.counts @ np.column_stack([labels.targets, np.ones(len(labels.targets))])
        token_matrix = label_matrix.T
        fold_sums = [token_matrix @ (entry_sums * (labels.folds == fold)[:, None]) for fold in range(FOLD_COUNT)]
        sums = sum(fold_sums[1:], fold_sums[0])
        out_of_fold = np.zeros(targets.shape)
        for fold in range(FOLD_COUNT):
            in_fold = folds == fold
            out_of_fold[in_fold] = _sum_token_effects(matrix[in_fold], _compute_effects(sums - fold_sums[fold]))
        return cls(splits_words, vocabulary, _compute_effects(sums)), out_of_fold

    def transform(self, strings: pa.ChunkedArray) -> np.ndarray:
        """[rows, outputs]"""
        matrix, _ = _build_token_matrix(strings, self.splits_words, self.vocabulary)
        return _sum_token_effects(matrix, self.effects)


@dataclass
class EmbeddingRidgeEncoder:
    """Ridge regression on text embeddings, with the penalty chosen by leave-one-out error."""

    center: np.ndarray  # [embedding width]
    weights: np.ndarray  # [embedding width, outputs]

    @classmethod
    def fit(cls, embeddings: np.ndarray, targets: np.ndarray) -> tuple["EmbeddingRidgeEncoder", np.ndarray]:
        """Return the encoder and the leave-one-out predictions of `targets` [rows, outputs]."""
        center = embeddings.mean(0, dtype=np.float64)
        design = embeddings - center
        targets = targets - targets.mean(0)
        gram = design.T @ design

        def fit_with_penalty(penalty: float) -> tuple[np.ndarray, np.ndarray]:
            pseudoinverse = solve_ridge(gram, design.T, penalty)  # [embedding width, rows]
            weights = pseudoinverse @ targets
            leverage = (design * pseudoinverse.T).sum(1, keepdims=True)
            return weights, (design @ weights - leverage * targets) / (1 - leverage)

        fits = map(fit_with_penalty, RIDGE_PENALTIES)
        weights, leave_one_out = min(fits, key=lambda fit: ((fit[1] - targets) ** 2).sum())
        return cls(center, weights), leave_one_out

    def transform(self, embeddings: np.ndarray) -> np.ndarray:
        """[rows, outputs]"""
        return (embeddings - self.center) @ self.weights
