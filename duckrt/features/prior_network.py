"""A small pretrained network that sets the prior mean and scale of each term of an additive model with few labels.

It reads what kind of feature a term belongs to, and how the term correlates with the label, with the entity's past
labels and with the other features. Only the first of these correlations depends much on the labels' noise.
`python -m benchmarks.pretraining.prior_network` trains it. Changing an input requires new parameters.
"""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from duckrt.common.scaling import standardize_values
from duckrt.features.basis import RANK_BASIS
from duckrt.features.traits import IS_LABEL_VALUED, IS_TARGET_ENCODED

PARAMETERS_PATH = Path(__file__).with_suffix(".json")

# The network's outputs have full weight up to the first row count, and none from the second.
FADE_ROW_COUNTS = (1000, 2000)
MIN_RELEVANCE = 0.02  # so that a term with no correlation in a small sample can still get a weight
MAX_LOG_FACTOR = 8.0
# The sign of each basis function's slope, in a feature that rises with the label by construction.
_MONOTONIC_SIGNS = np.array([1, 1, 0, 1, -1])


@dataclass
class PriorInputs:
    """In training, the fields are torch tensors."""

    task: Any  # [task inputs]
    features: Any  # [features, feature inputs]
    terms: Any  # [features, bases, term inputs]; none of these changes if a feature is negated
    directions: Any  # [features, bases, directions]; a prior mean is a linear combination of these
    relevances: Any  # [features, bases]; the prior scales are proportional to these where the network outputs 0


def get_network_weight(row_count: int) -> float:
    return float(np.interp(row_count, FADE_ROW_COUNTS, (1, 0)))


@cache
def load_parameters() -> dict[str, np.ndarray]:
    return {name: np.array(values) for name, values in json.loads(PARAMETERS_PATH.read_text("utf-8")).items()}


def run_network(parameters: Mapping[str, Any], inputs: PriorInputs) -> tuple[Any, Any, Any]:
    """Works on arrays and on tensors.

    Returns the prior means [features, bases], the log factors of `inputs.relevances` [features, bases], and the log
    factors [2] of two prior scales: that of all the terms together, and that of the sum of the prior means.
    """
    by_feature = inputs.features @ parameters["feature_weights"] + inputs.task @ parameters["task_weights"]
    hidden = by_feature[:, None] + inputs.terms @ parameters["term_weights"] + parameters["basis_biases"]
    outputs = hidden.clip(min=0) @ parameters["output_weights"] + parameters["output_biases"]
    means = (outputs[..., 1:] * inputs.directions).sum(2)
    return means, outputs[..., 0].clip(-MAX_LOG_FACTOR, MAX_LOG_FACTOR), inputs.task @ parameters["scale_weights"]


def build_prior_inputs(
    terms: np.ndarray, labels: np.ndarray, is_binary: bool, priors: np.ndarray, traits: np.ndarray
) -> PriorInputs:
    """`terms` [features, bases, rows] are standardized. `priors` is [features], and `traits` [features, traits]."""
    row_count = len(labels)

    def correlate_terms(values: np.ndarray) -> np.ndarray:
        return terms @ standardize_values(values) / row_count

    ranks = terms[:, RANK_BASIS] / (np.linalg.norm(terms[:, RANK_BASIS], axis=1, keepdims=True) + 1e-6)
    similarities = ranks @ ranks.T  # [features, features]
    squared_similarities = similarities**2
    cubed_similarities = squared_similarities * similarities
    duplicate_counts = np.maximum((squared_similarities**2).sum(1), 1)  # [features]
    distinct_count = (1 / duplicate_counts).sum()

    correlations = correlate_terms(labels)  # [features, bases]
    slopes = correlations[:, RANK_BASIS]
    history_weights = traits[:, IS_LABEL_VALUED] * priors * (np.maximum(slopes, 0) + row_count**-0.5) ** 2
    history_correlations = correlate_terms(history_weights @ ranks)
    consensus_correlations = correlate_terms((slopes * np.abs(slopes) * priors / duplicate_counts) @ ranks)
    neighbor_slopes = cubed_similarities @ slopes / np.maximum(np.abs(cubed_similarities).sum(1), 1)

    magnitudes = np.abs(correlations)
    best_magnitudes = magnitudes.max(1)  # [features]
    log_residual_variances = np.log(1.01 - np.minimum(best_magnitudes, 1) ** 2)
    rate_at_minimum = np.mean(labels == labels.min())
    effective_row_count = row_count * (4 * labels.var() if is_binary else 1) + 1
    task_inputs = [
        1,
        np.log(row_count) / 2 - 2.5,
        np.log(effective_row_count) / 2 - 2.3,
        is_binary,
        0 if is_binary else rate_at_minimum,
        2 * magnitudes.max() - 1,
        -log_residual_variances.min() / 2,
        4 * np.sqrt(np.mean(slopes**2)),
        2 * (traits[:, IS_LABEL_VALUED] * slopes).max(),
        np.log(distinct_count) / 2 - 1.5,
    ]
    feature_inputs = [
        np.log(duplicate_counts) / 2,
        2 * best_magnitudes,
        2 * np.abs(slopes),
        2 * np.abs(neighbor_slopes),
        2 * np.abs(history_correlations[:, RANK_BASIS]),
        2 * np.abs(consensus_correlations[:, RANK_BASIS]),
        log_residual_variances.min() - log_residual_variances,
    ]
    t_statistics = correlations * effective_row_count**0.5
    signs = np.tanh(2 * t_statistics)
    variances = np.mean(terms**2, 2)
    term_inputs = [
        2 * magnitudes,
        np.log1p(np.abs(t_statistics)),
        (magnitudes / (magnitudes.max() + 1e-9)) ** 4,
        2 * np.abs(history_correlations),
        2 * np.abs(consensus_correlations),
        2 * history_correlations * signs,
        2 * consensus_correlations * signs,
        variances,
    ]
    is_varying = variances > 1e-4
    known_signs = np.outer(traits[:, IS_LABEL_VALUED] + traits[:, IS_TARGET_ENCODED], _MONOTONIC_SIGNS) * is_varying
    directions = np.stack([correlations, history_correlations, consensus_correlations, 0.3 * known_signs], 2)
    direction_scales = (1 if is_binary else 0.5) / (duplicate_counts * distinct_count**0.5)
    return PriorInputs(
        task=np.array(task_inputs),
        features=np.column_stack([traits, *feature_inputs]),
        terms=np.stack(term_inputs, 2),
        directions=directions * direction_scales[:, None, None],
        relevances=(magnitudes + MIN_RELEVANCE) * priors[:, None] * is_varying,
    )
