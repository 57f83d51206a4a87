"""Gradient-boosted decision trees on the aggregate features."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from duckrt.common.compute_once import call_once
from duckrt.common.parallel import run_parallel
from duckrt.common.workspace import Workspace
from duckrt.features.additive import compute_recency_weights
from duckrt.features.target import TargetDistribution
from duckrt.heads.lightgbm_binding import THREAD_COUNT, Booster, LabeledRows, train_booster
from duckrt.heads.validation import select_early_rows
from duckrt.tasks.task import TrainingSplit

MAX_ROUNDS = 400
EARLY_STOPPING_ROUNDS = 25
LEARNING_RATE = 0.07

# For the trees of a scalar ensemble, where a few large steps are as accurate as many small ones.
ENSEMBLE_LEARNING_RATE = 0.13
ENSEMBLE_EARLY_STOPPING_ROUNDS = 6
# A tree sees about FEATURES_PER_TREE columns, within FEATURE_FRACTION_RANGE of them.
FEATURES_PER_TREE = 12
FEATURE_FRACTION_RANGE = (0.2, 0.5)
# The leading features are the strongest, and a tree that sees none of them is mostly wasted. So they are repeated.
LEADING_FEATURE_COUNT = 3
LEADING_FEATURE_REPEATS = 2
MAX_EARLY_STOPPING_ROWS = 3000
MIN_FINAL_ROUNDS = 45
FINAL_ROUND_FACTOR = 1.2  # the final model has more rows than the validation model
MAX_DOMINANT_FEATURE_COUNT = 2.0

# The training sample grows where a validation model on every third row has a clearly higher loss.
# A validation model that stops within few rounds has learnt all it can, so it is not even compared.
MIN_GROWTH_ROUNDS = 40
LEARNING_CURVE_STRIDE = 3
MAX_GROWTH_LOSS_RATIO = 0.94
GROWTH_FACTOR = 4
MIN_GROWTH_FACTOR = 1.8
MAX_GROWN_ROWS = 400_000
MAX_GROWN_VALUES = 16_000_000  # rows × features
MIN_GROWN_ROWS = 40_000
GROWN_VALIDATION_STRIDE = 2
GROWN_ROWS_PER_LEAF = 1500
MAX_GROWN_LEAVES = 128


@dataclass
class GbdtModel:
    model_text: str  # in LightGBM's format
    round_count: int
    logit_offset: float = 0.0  # a copy of TargetDistribution.logit_offset, which format 1 stores here too

    @classmethod
    def fit(
        cls,
        features: np.ndarray,
        labels: np.ndarray,
        objective: str,
        workspace: Workspace,
        rounds: int = MAX_ROUNDS,
        weights: np.ndarray | None = None,
        validation: LabeledRows | None = None,
        early_stopping_rounds: int = EARLY_STOPPING_ROUNDS,
        get_extended_rounds: Callable[[], int] = lambda: 0,
        **overrides: Any,
    ) -> "GbdtModel":
        """With `validation`, keeps the rounds up to its lowest loss. `overrides` are LightGBM parameters.

        After `rounds`, training continues up to the round that `get_extended_rounds` then returns.
        """
        parameters = {
            "objective": objective,
            "learning_rate": LEARNING_RATE,
            "num_leaves": int(np.clip(len(labels) // 400, 6, 24)),
            "min_data_in_leaf": int(np.clip(len(labels) // 20, 3, 30)),
            "feature_fraction": 0.3,
            "extra_trees": True,
            "lambda_l2": 5.0,
            "max_bin": 63,
            "deterministic": True,
            "force_col_wise": True,
            "verbose": -1,
            "bin_construct_sample_cnt": 5000,
            "num_threads": THREAD_COUNT,
            # LightGBM sizes a bundle of sparse features from the sample, and overruns it if the rest are denser.
            "enable_bundle": False,
            **overrides,
        }
        rows = (features, labels, weights)
        with workspace.time_stage("trees"):
            model_text, round_count = train_booster(
                parameters,
                rows,
                rounds,
                validation,
                early_stopping_rounds,
                workspace.check_cancelled,
                get_extended_rounds,
            )
        return cls(model_text, round_count)

    def predict(self, features: np.ndarray, workspace: Workspace) -> np.ndarray:
        """[rows] raw scores, corrected for downsampling."""
        with workspace.time_stage("trees"):
            return Booster(self.model_text).predict_scores(features) - self.logit_offset


def fit_gbdt_models(
    features: np.ndarray,
    labels: np.ndarray,
    target: TargetDistribution,
    approximate_scores: np.ndarray,
    effective_feature_count: float,
    validation_start: int,
    workspace: Workspace,
    is_time_ordered: bool,
    can_grow: bool = False,
) -> tuple[GbdtModel, GbdtModel | None]:
    """Return a validation model, fitted on the rows before `validation_start`, and a final model, fitted on all.

    `approximate_scores` are standardized predictions, which weight a regression's errors by the label's own scale.
    With `can_grow`, the final model is None where the validation loss still falls steeply with the number of rows.
    """
    objective = "binary" if target.is_binary else "l1"
    responses = labels if target.is_binary else target.standardize(labels)
    error_weights = np.ones(len(labels)) if target.is_binary else target.compute_error_weights(approximate_scores)
    weights = error_weights
    # After downsampling, a few majority rows set the odds of a leaf, so weights in an arbitrary order add variance.
    if is_time_ordered or not target.logit_offset:
        weights = error_weights * compute_recency_weights(len(labels))
    # If one or two features dominate, every tree must see them.
    has_dominant_feature = effective_feature_count <= MAX_DOMINANT_FEATURE_COUNT
    feature_count = features.shape[1]
    columns = list(range(feature_count))
    feature_fraction = 1.0
    if not has_dominant_feature:
        columns += columns[:LEADING_FEATURE_COUNT] * LEADING_FEATURE_REPEATS
        feature_fraction = float(np.clip(FEATURES_PER_TREE / len(columns), *FEATURE_FRACTION_RANGE))
        features = features[:, columns]
    overrides: dict[str, Any] = {
        "extra_trees": False,
        "learning_rate": ENSEMBLE_LEARNING_RATE,
        "feature_fraction": feature_fraction,
    }
    # The validation model of a grown sample must be large enough to show what the additional rows are worth.
    is_grown = len(labels) >= MIN_GROWN_ROWS
    early = slice(0, validation_start, GROWN_VALIDATION_STRIDE) if is_grown else select_early_rows(validation_start)
    max_late_count = MAX_EARLY_STOPPING_ROWS * (GROWTH_FACTOR if is_grown else 1)
    late = slice(validation_start, None, (len(labels) - validation_start) // max_late_count + 1)
    if is_grown:
        overrides["num_leaves"] = min(len(labels) // GROWN_ROWS_PER_LEAF, MAX_GROWN_LEAVES)

    def fit_validation_model(rows: np.ndarray) -> GbdtModel:
        return GbdtModel.fit(
            features[rows],
            responses[rows],
            objective,
            workspace,
            rounds=MAX_ROUNDS // 2,
            weights=weights[rows],
            validation=(features[late], responses[late], error_weights[late]),
            early_stopping_rounds=EARLY_STOPPING_ROUNDS if is_grown else ENSEMBLE_EARLY_STOPPING_ROUNDS,
            **overrides,
        )

    def compute_loss(model: GbdtModel) -> float:
        scores = model.predict(features[late], workspace)
        if target.is_binary:
            return float(np.logaddexp(0, scores * (1 - 2 * labels[late])).mean())
        return float(np.abs(scores - responses[late]) @ error_weights[late])

    def finish_model(model: GbdtModel) -> GbdtModel:
        return GbdtModel(merge_repeated_columns(model.model_text, columns), model.round_count, target.logit_offset)

    early_rows = np.arange(len(labels))[early]

    @call_once
    def validate() -> tuple[GbdtModel, bool]:
        """Return the validation model, and whether the sample should grow."""
        model = fit_validation_model(early_rows)
        if not can_grow or model.round_count < MIN_GROWTH_ROUNDS:
            return model, False
        smaller_model = fit_validation_model(early_rows[::LEARNING_CURVE_STRIDE])
        return model, compute_loss(model) < MAX_GROWTH_LOSS_RATIO * compute_loss(smaller_model)

    def get_final_rounds() -> int:
        model, should_grow = validate()
        return 0 if should_grow else round(FINAL_ROUND_FACTOR * model.round_count)

    (validation_model, should_grow), final_model = run_parallel(
        validate,
        lambda: GbdtModel.fit(
            features,
            responses,
            objective,
            workspace,
            MIN_FINAL_ROUNDS,
            weights,
            get_extended_rounds=get_final_rounds,
            **overrides,
        ),
    )
    return finish_model(validation_model), None if should_grow else finish_model(final_model)


def get_larger_sample_size(split: TrainingSplit, feature_count: int) -> int | None:
    """Return the size of the training sample that would follow that of `split`, or None if it cannot grow."""
    if split.label_pool is None:
        return None
    size = min(GROWTH_FACTOR * len(split.train_rows), split.label_pool.max_sample_size)
    is_affordable = size <= MAX_GROWN_ROWS and size * feature_count <= MAX_GROWN_VALUES
    return size if is_affordable and size >= MIN_GROWTH_FACTOR * len(split.train_rows) else None


def merge_repeated_columns(model_text: str, columns: list[int]) -> str:
    """Convert a model of `features[:, columns]` to one of `features`. `columns` starts with each index in order."""
    feature_count = max(columns) + 1
    lines = []
    for line in model_text.split("\n"):
        key, _, value = line.partition("=")
        if key == "split_feature":
            line = f"{key}={' '.join(str(columns[int(index)]) for index in value.split())}"
        elif key in ("feature_names", "feature_infos"):
            line = f"{key}={' '.join(value.split()[:feature_count])}"
        elif key == "max_feature_idx":
            line = f"{key}={feature_count - 1}"
        if key != "tree_sizes":  # optional byte offsets, which no longer hold
            lines.append(line)
    return "\n".join(lines)
