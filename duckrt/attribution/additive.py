"""Each feature's contribution to the additive model's score."""

from dataclasses import replace

import numpy as np

from duckrt.attribution.allocation import distribute_effect
from duckrt.features.target_statistics import TargetStatistics


def build_baseline_statistics(statistics: TargetStatistics) -> TargetStatistics:
    """A copy that treats every feature value as the average one. Evaluate it on features that are all 0."""
    model = statistics.additive
    assert model
    flat_means = [
        replace(binned, means=0 * binned.means, ranks=0 * binned.ranks, missing_mean=0.0)
        for binned in statistics.binned_means
    ]
    flat_model = replace(model, ranks=0 * model.ranks, first_stage_effects=0 * model.effects, effects=0 * model.effects)
    return replace(statistics, binned_means=flat_means, additive=flat_model)


def compute_baseline_score(statistics: TargetStatistics, feature_count: int) -> float:
    return float(build_baseline_statistics(statistics).predict_scores(np.zeros((1, feature_count)))[0])


def compute_additive_contributions(statistics: TargetStatistics, features: np.ndarray) -> np.ndarray:
    """[rows, features]. Each row sums to its score minus the baseline score."""
    model = statistics.additive
    assert model
    positions = model.locate_knots(features)
    feature_count = features.shape[1]
    # An interaction is split equally between its two factors. The factors after the features are the first-stage
    # score and the constant 1, whose part goes to the terms of the first-stage score.
    factor_weights = np.eye(feature_count + 2)[model.interaction_factors].mean(0)  # [interactions, factors]
    by_factor = model.compute_interactions(positions).T @ factor_weights  # [rows, factors]
    first_stage_terms = positions.interpolate(model.first_stage_effects).T.astype(np.float64)
    through_first_stage = distribute_effect(by_factor[:, feature_count:].sum(1), first_stage_terms)
    return positions.interpolate(model.effects).T + by_factor[:, :feature_count] + through_first_stage
