"""Stronger regularization for the hazards of time_until().

One window's label carries little signal, and a row's errors add up over its steps.
"""

from dataclasses import replace
from typing import Any

import numpy as np

from duckrt.common.workspace import Workspace
from duckrt.encoding.extractor import FeatureExtractor
from duckrt.features.additive import AdditiveModel, compute_recency_weights
from duckrt.heads.gbdt import ENSEMBLE_LEARNING_RATE, GbdtModel
from duckrt.heads.validation import MIN_TRAIN_ROWS, find_validation_start, select_early_rows

PENALTY_FACTORS = (1.0, 6.0, 30.0)
ROUND_COUNT = 60
ROWS_PER_LEAF = 1000
MIN_LEAF_COUNT = 4
MAX_LEAF_COUNT = 12
MAX_MIN_LEAF_ROWS = 100
# Random thresholds suit smooth hazards. Exact ones find spikes, such as cancellations at a renewal date.
TREE_VARIANTS: tuple[dict[str, Any], ...] = (
    {"extra_trees": True, "feature_fraction": 0.5, "lambda_l2": 50.0},
    {"extra_trees": False, "feature_fraction": 1.0, "max_bin": 255},
)


def _compute_log_loss(scores: np.ndarray, labels: np.ndarray) -> float:
    """Rounded, so that equal models tie in any summation order."""
    return round(float(np.logaddexp(0, scores * (1 - 2 * labels)).mean()), 7)


def select_penalty_factor(
    extractor: FeatureExtractor, features: np.ndarray, labels: np.ndarray, times: np.ndarray
) -> float:
    """Return the one of PENALTY_FACTORS whose additive model has the lowest log loss on the latest rows."""
    if len(labels) < MIN_TRAIN_ROWS or not extractor.features:
        return PENALTY_FACTORS[0]
    validation_start = find_validation_start(times)
    early = select_early_rows(validation_start)

    def compute_loss(penalty_factor: float) -> float:
        model, _ = AdditiveModel.fit(features[early], labels[early], True, extractor.priors, penalty_factor)
        return _compute_log_loss(model.predict_scores(features[validation_start:]), labels[validation_start:])

    return min(PENALTY_FACTORS, key=compute_loss)


def fit_hazard_trees(
    features: np.ndarray, labels: np.ndarray, logit_offset: float, validation_start: int, workspace: Workspace
) -> tuple[GbdtModel, GbdtModel]:
    """Return a validation model, fitted on the rows before `validation_start`, and a final model, fitted on all."""
    weights = compute_recency_weights(len(labels))

    def fit_rows(rows: slice, overrides: dict[str, Any]) -> GbdtModel:
        row_count = len(labels[rows])
        parameters = overrides | {
            "learning_rate": ENSEMBLE_LEARNING_RATE,
            "num_leaves": int(np.clip(row_count // ROWS_PER_LEAF, MIN_LEAF_COUNT, MAX_LEAF_COUNT)),
            "min_data_in_leaf": min(row_count // 20 + 1, MAX_MIN_LEAF_ROWS),
        }
        return GbdtModel.fit(
            features[rows], labels[rows], "binary", workspace, ROUND_COUNT, weights[rows], **parameters
        )

    models = [fit_rows(select_early_rows(validation_start), overrides) for overrides in TREE_VARIANTS]
    losses = [
        _compute_log_loss(model.predict(features[validation_start:], workspace), labels[validation_start:])
        for model in models
    ]
    best = int(np.argmin(losses))
    final_model = fit_rows(slice(None), TREE_VARIANTS[best])
    return replace(models[best], logit_offset=logit_offset), replace(final_model, logit_offset=logit_offset)
