"""Scores every class from a row's numeric and text features. Training rows get out-of-fold scores.

A score is a sum of components: one ridge regression on the binned numeric features, and one encoder for each text
feature. Each component predicts the class code, which is one-hot unless there are more than CODE_WIDTH classes.
"""

from dataclasses import dataclass, field

import numpy as np

from duckrt.common.parallel import map_parallel
from duckrt.common.workspace import Workspace
from duckrt.encoding.context import EncodingContext
from duckrt.encoding.extractor import FeatureExtractor
from duckrt.encoding.fitted_feature import FittedFeature
from duckrt.features.calculator import RawFeatures
from duckrt.features.linear_models import solve_ridge
from duckrt.features.selection import compute_bin_edges
from duckrt.features.specs import FeatureSpec
from duckrt.features.text_encoders import FOLD_COUNT, compute_cosine
from duckrt.graph.query_rows import QueryRows
from duckrt.heads.gbdt import GbdtModel
from duckrt.heads.lightgbm_binding import Booster
from duckrt.tasks.task import TrainingSplit

MAX_NUMERIC_FEATURES = 40
MAX_TEXT_FEATURES = 5
CODE_WIDTH = 128  # with more classes than this, the codes are random sign vectors
PRIOR_PSEUDOCOUNT = 0.5
MIN_BINS = 2
MAX_BINS = 10
BIN_COUNT_EXPONENT = 0.3
RIDGE_PENALTIES = (10.0, 100.0, 1000.0)
MIN_RIDGE_Z_SCORE = 2.0  # of the correlation between the out-of-fold predictions and the class codes
# The GBDT that selects numeric features.
SELECTION_ROWS = 8000
SELECTION_CLASS_GROUPS = 8
SELECTION_ROUNDS = 12
SELECTION_FEATURES_PER_TREE = 8
MIN_SELECTION_FEATURE_FRACTION = 0.3


@dataclass
class ClassScores:
    numeric_features: np.ndarray  # [rows, numeric features]
    predicted_codes: list[np.ndarray]  # for each component, [rows, code width]


@dataclass
class ClassScorer:
    class_priors: np.ndarray  # [classes]
    class_codes: np.ndarray  # [classes, code width]
    numeric_specs: list[FeatureSpec] = field(default_factory=list)
    bin_edges: list[np.ndarray] = field(default_factory=list)  # for each of `numeric_specs`
    ridge_weights: np.ndarray | None = None  # [bins of all numeric features, code width]
    text_features: list[FittedFeature] = field(default_factory=list)

    @classmethod
    def fit(
        cls,
        context: EncodingContext,
        extractor: FeatureExtractor,
        specs: list[FeatureSpec],
        split: TrainingSplit,
        classes: np.ndarray,
        class_count: int,
    ) -> tuple["ClassScorer", ClassScores]:
        """`classes` is [rows], with indices below `class_count`. Also returns out-of-fold scores for `split`."""
        train_rows = split.train_rows
        smoothed_counts = np.bincount(classes, minlength=class_count) + PRIOR_PSEUDOCOUNT
        priors = smoothed_counts / (len(classes) + class_count * PRIOR_PSEUDOCOUNT)
        scorer = cls(priors, _build_class_codes(class_count))
        if not len(classes) or classes.min() == classes.max():
            return scorer, ClassScores(np.zeros((len(classes), 0), np.float32), [])
        raw_features = extractor.compute_raw_features(context, train_rows, specs)
        targets = scorer.class_codes[classes] - scorer.class_codes[classes].mean(0)  # [rows, code width]

        selected = _select_numeric_features(raw_features.numbers, classes, context.graph.workspace)
        scores = ClassScores(raw_features.numbers[:, selected], [])
        scorer.numeric_specs = [specs[index] for index in selected]
        scorer.bin_edges = [_fit_bin_edges(values) for values in scores.numeric_features.T]
        if selected:
            design = scorer.encode_bins(scores.numeric_features)
            weights, out_of_fold = _fit_ridge(design, targets, train_rows.row_id % FOLD_COUNT)
            # Later stages rank-transform the scores, so they would amplify a component that has fitted only noise.
            degrees_of_freedom = len(targets) * (targets.shape[1] - 1)
            if compute_cosine(out_of_fold, targets) * np.sqrt(degrees_of_freedom) >= MIN_RIDGE_Z_SCORE:
                scorer.ridge_weights = weights
                scores.predicted_codes.append(out_of_fold)

        for feature, out_of_fold in _fit_text_features(context, extractor, split, specs, raw_features, targets):
            scorer.text_features.append(feature)
            scores.predicted_codes.append(out_of_fold)
        return scorer, scores

    def transform(self, context: EncodingContext, extractor: FeatureExtractor, rows: QueryRows) -> ClassScores:
        specs = [*self.numeric_specs, *(feature.spec for feature in self.text_features)]
        raw_features = extractor.compute_raw_features(context, rows, specs)
        scores = ClassScores(raw_features.numbers[:, : len(self.numeric_specs)], [])
        if self.ridge_weights is not None:
            scores.predicted_codes.append(self.encode_bins(scores.numeric_features) @ self.ridge_weights)
        for index, feature in enumerate(self.text_features, len(self.numeric_specs)):
            scores.predicted_codes.append(feature.encode_text(context, raw_features.texts[index]))
        return scores

    def encode_bins(self, numeric_features: np.ndarray) -> np.ndarray:
        """[rows, bins of all features], one-hot within each feature. A feature's first bin is for missing values."""
        offsets = np.cumsum([0, *(len(edges) + 2 for edges in self.bin_edges)])
        design = np.zeros((len(numeric_features), offsets[-1]), np.float32)
        rows = np.arange(len(design))
        for values, edges, offset in zip(numeric_features.T, self.bin_edges, offsets[:-1], strict=True):
            design[rows, offset + np.where(np.isfinite(values), np.searchsorted(edges, values) + 1, 0)] = 1
        return design

    def decode_components(self, scores: ClassScores, batch: slice) -> list[np.ndarray]:
        """For each component, [rows, classes]. Rounded, so that summation order cannot change a tree split."""
        return [np.round(codes[batch] @ self.class_codes.T, 6) for codes in scores.predicted_codes]


def _build_class_codes(class_count: int) -> np.ndarray:
    if class_count <= CODE_WIDTH:
        return np.eye(class_count)
    signs = np.random.RandomState(0).randint(2, size=(class_count, CODE_WIDTH)) * 2 - 1
    return signs / np.sqrt(CODE_WIDTH)


def _fit_bin_edges(values: np.ndarray) -> np.ndarray:
    finite_values = values[np.isfinite(values)]
    if not len(finite_values):
        return np.zeros(0)
    bin_count = int(np.clip(len(finite_values) ** BIN_COUNT_EXPONENT, MIN_BINS, MAX_BINS))
    return compute_bin_edges(finite_values, np.arange(1, bin_count) / bin_count)


def _select_numeric_features(features: np.ndarray, classes: np.ndarray, workspace: Workspace) -> list[int]:
    """The columns with the highest split gain in a small GBDT. A univariate test would select redundant columns."""
    feature_count = features.shape[1]
    if not feature_count:
        return []
    stride = len(classes) // SELECTION_ROWS + 1
    groups = np.unique(classes[::stride], return_inverse=True)[1] % SELECTION_CLASS_GROUPS
    model = GbdtModel.fit(
        features[::stride],
        groups,
        "multiclass",
        workspace,
        SELECTION_ROUNDS,
        num_class=max(groups.max() + 1, 2),
        learning_rate=0.3,
        num_leaves=12,
        max_bin=31,
        extra_trees=False,
        feature_fraction=float(np.clip(SELECTION_FEATURES_PER_TREE / feature_count, MIN_SELECTION_FEATURE_FRACTION, 1)),
    )
    gains = Booster(model.model_text).get_feature_gains()
    selected_count = min(int(np.count_nonzero(gains)), MAX_NUMERIC_FEATURES)
    return np.argsort(-gains, kind="stable")[:selected_count].tolist()


def _fit_ridge(design: np.ndarray, targets: np.ndarray, folds: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Select the penalty by cross-validation. Return the weights on all rows, and the out-of-fold predictions."""
    fold_masks = [folds == fold for fold in range(FOLD_COUNT)]
    blocks = [design[mask] for mask in fold_masks]
    # The entries are row counts, which are exact in float32 in any summation order.
    fold_grams = map_parallel(lambda block: (block.T @ block).astype(np.float64), blocks)
    fold_moments = map_parallel(lambda fold: blocks[fold].T @ targets[fold_masks[fold]], range(FOLD_COUNT))
    gram = sum(fold_grams[1:], fold_grams[0])
    moments = sum(fold_moments[1:], fold_moments[0])
    predictions = np.zeros((len(targets), len(RIDGE_PENALTIES) * targets.shape[1]))

    def predict_fold(fold: int) -> None:
        equations = (gram - fold_grams[fold], moments - fold_moments[fold])
        weights = np.hstack([solve_ridge(*equations, penalty) for penalty in RIDGE_PENALTIES])
        predictions[fold_masks[fold]] = blocks[fold] @ weights

    map_parallel(predict_fold, range(FOLD_COUNT))
    trials = zip(RIDGE_PENALTIES, np.hsplit(predictions, len(RIDGE_PENALTIES)), strict=True)
    best_penalty, out_of_fold = min(trials, key=lambda trial: ((trial[1] - targets) ** 2).sum())
    return solve_ridge(gram, moments, best_penalty), out_of_fold.copy()


def _fit_text_features(
    context: EncodingContext,
    extractor: FeatureExtractor,
    split: TrainingSplit,
    specs: list[FeatureSpec],
    raw_features: RawFeatures,
    targets: np.ndarray,
) -> list[tuple[FittedFeature, np.ndarray]]:
    """The MAX_TEXT_FEATURES encoders that best predict `targets`, each with its out-of-fold predictions."""
    encoders = extractor.fit_text_encoders(
        context,
        specs,
        raw_features,
        targets,
        split=split,
        padding=0.0,
        split_orphans=not context.visibility.is_forecast,
    )
    best: list[tuple[float, FittedFeature, np.ndarray]] = []
    for _, feature, out_of_fold in encoders:
        cosine = compute_cosine(out_of_fold, targets)
        if cosine > 0:
            # Truncated at each step, since each entry holds [rows, code width] values.
            best.append((cosine, feature, out_of_fold))
            best.sort(key=lambda entry: -entry[0])
            del best[MAX_TEXT_FEATURES:]
    return [(feature, out_of_fold) for _, feature, out_of_fold in best]
