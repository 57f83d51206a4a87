"""A generalized additive model of the features, with a few pairwise interactions.

Each feature is expanded into fixed basis functions. The prior scale of a term is proportional to its correlation
with the label, so many weak features are averaged and none dominates. With few labels, `prior_network` adjusts these
scales and gives each term a prior mean.
"""

from dataclasses import dataclass

import numpy as np
from scipy.special import expit

from duckrt.common.scaling import standardize_values
from duckrt.features.basis import BASIS_COUNT, RANK_BASIS, KnotPositions, build_bases
from duckrt.features.linear_models import fit_linear_regression, fit_logistic_regression
from duckrt.features.prior_network import build_prior_inputs, get_network_weight, load_parameters, run_network
from duckrt.features.target import logit

# One for each leading basis function. The cosines can enter only in the second stage.
FIRST_STAGE_BASIS_PRIORS = np.array([1, 1, 1, 0.7, 0.7])
FIRST_STAGE_BASIS_COUNT = len(FIRST_STAGE_BASIS_PRIORS)
MIN_BASIS_STD = 0.15  # otherwise a basis function that few rows reach would be scaled up without bound
MIN_TERM_SCORE = 1e-4
MAX_FIRST_STAGE_TERMS = 160
MAX_SECOND_STAGE_TERMS = 48
MAX_INTERACTION_PARTNERS = 20  # the leading features, which may interact with any other
MIN_SECOND_STAGE_ROWS = 500
SECOND_STAGE_PRIOR_SCALE = 0.25
SCORE_TERM_PRIOR_SCALE = 0.5  # of the squashed first-stage score and of its square
PRIOR_SCORE_SCALE = 0.5  # the prior scale of the factor that multiplies all prior means
SCORE_FACTOR_LIMIT = 1.5  # in standard deviations

RIDGE_PENALTY = 5.0
LOGISTIC_PENALTY_FACTOR = 0.25
INTERCEPT_PENALTY = 1e-3
SOLVER_STEPS = 4
MAX_LOGIT_CHANGE = 6.0
MIN_CURVATURE = 2e-3
MAX_HESSIAN_DRIFT = 0.2


def compute_recency_weights(row_count: int) -> np.ndarray:
    """Exponential weights for rows in time order. The last row weighs about three times as much as the first."""
    return np.exp2(np.linspace(-0.8, 0.8, row_count))


def _select_terms(scores: np.ndarray, max_count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the indices of the highest `scores`, and each selected term's prior scale."""
    count = min(max_count, int((scores > MIN_TERM_SCORE).sum()))
    selected = np.argsort(-np.round(scores, 7), kind="stable")[:count]  # rounded, so that duplicates tie exactly
    return selected, scores[selected] / (np.linalg.norm(scores[selected]) + 1e-12)


def _fit_weights(
    terms: np.ndarray, prior_scales: np.ndarray, labels: np.ndarray, is_binary: bool, leading_weights: np.ndarray
) -> np.ndarray:
    """Return the intercept, then the weight of each of `terms` [terms, rows], starting from `leading_weights`.

    The first term is the prior score, whose weight has a prior mean of 1. The other prior means are 0.
    """
    prior_scores = terms[0].astype(np.float64)
    terms = np.vstack([np.ones((1, len(labels)), np.float32), terms])
    row_weights = compute_recency_weights(len(labels))
    penalty = RIDGE_PENALTY * (LOGISTIC_PENALTY_FACTOR if is_binary else 1)
    penalties = np.append(INTERCEPT_PENALTY, penalty / prior_scales**2)
    initial_weights = np.append(leading_weights, np.zeros(len(terms) - len(leading_weights)))
    prior_means = np.eye(1, len(terms), 1)[0]
    if is_binary:
        return prior_means + fit_logistic_regression(
            terms,
            labels,
            penalties,
            offsets=prior_scores,
            row_weights=row_weights,
            initial_weights=initial_weights - prior_means,
            max_steps=SOLVER_STEPS,
            max_logit_change=MAX_LOGIT_CHANGE,
            min_curvature=MIN_CURVATURE,
            max_hessian_drift=MAX_HESSIAN_DRIFT,
        )
    return prior_means + fit_linear_regression(
        terms,
        labels - prior_scores,
        penalties,
        row_weights=row_weights,
        initial_weights=initial_weights - prior_means,
        refinement_steps=SOLVER_STEPS,
    )


class MainEffectTerms:
    """Every standardized basis function of every feature. Term `i` belongs to feature `i // BASIS_COUNT`."""

    def __init__(self, features: np.ndarray, priors: np.ndarray) -> None:
        self.knots, bases = build_bases(features)
        self.ranks = bases[:, RANK_BASIS].copy()
        self.positions = KnotPositions(features, self.knots)
        density = self.positions.sum_by_slot(np.ones(len(features)))[:, None] / len(features)
        bases -= (bases * density).sum(2, keepdims=True)
        bases /= np.maximum(np.sqrt((bases**2 * density).sum(2, keepdims=True)), MIN_BASIS_STD)
        self._bases = bases
        self._functions = np.concatenate(bases)  # [terms, slots]
        self.priors = priors
        self.first_stage_indices = np.arange(len(self)).reshape(-1, BASIS_COUNT)[:, :FIRST_STAGE_BASIS_COUNT]

    def __len__(self) -> int:
        return len(self._functions)

    def score_terms(self, standardized_labels: np.ndarray) -> np.ndarray:
        """[features, bases]: the absolute correlation with the labels, times the feature's prior."""
        label_sums = self.positions.sum_by_slot(standardized_labels)[:, None]
        correlations = (self._bases * label_sums).sum(2) / len(standardized_labels)
        return np.abs(correlations) * self.priors[:, None]

    def evaluate_terms(self, term_indices: np.ndarray) -> np.ndarray:
        """[terms, rows]"""
        return self.positions.interpolate(self._functions[term_indices], term_indices // BASIS_COUNT)

    def evaluate_first_stage_terms(self, positions: KnotPositions) -> np.ndarray:
        """[features, FIRST_STAGE_BASIS_COUNT, rows]"""
        indices = self.first_stage_indices.ravel()
        terms = positions.interpolate(self._functions[indices], indices // BASIS_COUNT)
        return terms.astype(np.float64).reshape(*self.first_stage_indices.shape, -1)

    def sum_effects(self, effects: np.ndarray) -> np.ndarray:
        """[rows]: the sum of `effects` [features, slots]."""
        nonzero = np.flatnonzero(effects.any(1))
        return self.positions.interpolate(effects[nonzero], nonzero).sum(0)

    def sum_by_feature(self, term_indices: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """[features, slots]: the weighted sum of each feature's terms."""
        membership = np.eye(len(self.knots))[term_indices // BASIS_COUNT].T
        return (membership * weights) @ self._functions[term_indices]


@dataclass
class _FirstStagePrior:
    effects: np.ndarray  # [features, slots]: the prior means, which sum to the prior score
    term_indices: np.ndarray  # of the terms whose weights are fitted
    scales: np.ndarray  # [1 + terms], starting with that of the prior score


def _build_first_stage_prior(
    main_effects: MainEffectTerms, labels: np.ndarray, is_binary: bool, traits: np.ndarray | None
) -> _FirstStagePrior:
    indices = main_effects.first_stage_indices.ravel()
    network_weight = get_network_weight(len(labels))
    if traits is None or not network_weight:
        relevances = main_effects.score_terms(standardize_values(labels))[:, :FIRST_STAGE_BASIS_COUNT]
        effects = np.zeros_like(main_effects.ranks)
        total_factor = score_factor = 1.0
    else:
        terms = main_effects.evaluate_first_stage_terms(main_effects.positions)
        inputs = build_prior_inputs(terms, labels, is_binary, main_effects.priors, traits)
        means, log_factors, log_totals = (network_weight * output for output in run_network(load_parameters(), inputs))
        relevances = inputs.relevances * np.exp(log_factors - log_factors.max())
        relevances /= relevances.max() + 1e-12
        effects = main_effects.sum_by_feature(indices, means.ravel())
        total_factor, score_factor = np.exp(log_totals)
    selected, scales = _select_terms((relevances * FIRST_STAGE_BASIS_PRIORS).ravel(), MAX_FIRST_STAGE_TERMS)
    return _FirstStagePrior(
        effects, indices[selected], np.append(score_factor * PRIOR_SCORE_SCALE, total_factor * scales)
    )


@dataclass
class AdditiveModel:
    """Scores are logits or standardized labels. An average row scores `intercept`."""

    knots: np.ndarray  # [features, knots]
    ranks: np.ndarray  # [features, slots], from -1 to 1
    first_stage_effects: np.ndarray  # [features, slots]; they sum to the first-stage score, in standard deviations
    effects: np.ndarray  # [features, slots]
    interaction_factors: np.ndarray  # [2, interactions], indices into the result of `compute_factors`
    interaction_weights: np.ndarray  # [interactions]
    intercept: float

    @classmethod
    def fit(
        cls,
        features: np.ndarray,
        labels: np.ndarray,
        is_binary: bool,
        priors: np.ndarray,
        penalty_factor: float = 1.0,
        traits: np.ndarray | None = None,
    ) -> tuple["AdditiveModel", np.ndarray]:
        """Return the model and its in-sample scores. `priors` [features] holds each feature's prior relevance.

        The prior network is used only with `traits`, the result of `encode_traits`.
        """
        main_effects = MainEffectTerms(features, priors)
        prior = _build_first_stage_prior(main_effects, labels, is_binary, traits)
        selected = prior.term_indices
        prior_scales = prior.scales / np.sqrt(penalty_factor)
        terms = np.vstack([main_effects.sum_effects(prior.effects), main_effects.evaluate_terms(selected)])
        initial_intercept = np.array([logit(labels.mean()) if is_binary else 0])
        weights = _fit_weights(terms, prior_scales, labels, is_binary, initial_intercept)
        effects = weights[1] * prior.effects + main_effects.sum_by_feature(selected, weights[2:])
        scores = weights[0] + weights[1:] @ terms
        model = cls(
            knots=main_effects.knots,
            ranks=main_effects.ranks,
            first_stage_effects=effects / (scores.std() + 1e-9),
            effects=effects,
            interaction_factors=np.zeros((2, 0), np.int64),
            interaction_weights=np.zeros(0),
            intercept=float(weights[0]),
        )
        if len(labels) < MIN_SECOND_STAGE_ROWS:
            return model, scores

        residuals = standardize_values(labels - (expit(scores) if is_binary else scores))
        factors = model.compute_factors(main_effects.positions)
        added, interactions, added_scales = _select_second_stage_terms(main_effects, factors, residuals)
        added_scales /= np.sqrt(penalty_factor)
        selected = np.append(selected, added)
        terms = np.vstack([terms, main_effects.evaluate_terms(added), factors[interactions].prod(0)])
        weights = _fit_weights(terms, np.concatenate([prior_scales, added_scales]), labels, is_binary, weights)
        model.intercept = float(weights[0])
        main_weights, model.interaction_weights = np.split(weights[2:], [len(selected)])
        model.effects = weights[1] * prior.effects + main_effects.sum_by_feature(selected, main_weights)
        model.interaction_factors = interactions
        return model, weights[0] + weights[1:] @ terms

    def compute_effect(self, values: np.ndarray, feature_index: int) -> np.ndarray:
        """[rows]: the main effect of one feature at `values`."""
        positions = KnotPositions(values[:, None], self.knots[[feature_index]])
        return positions.interpolate(self.effects[[feature_index]])[0]

    def locate_knots(self, features: np.ndarray) -> KnotPositions:
        return KnotPositions(features, self.knots)

    def compute_factors(self, positions: KnotPositions) -> np.ndarray:
        """[features + 2, rows]: each feature's rank at unit variance, the squashed first-stage score, and ones."""
        first_stage_scores = positions.interpolate(self.first_stage_effects).sum(0)
        squashed = SCORE_FACTOR_LIMIT * np.tanh(first_stage_scores / SCORE_FACTOR_LIMIT)
        return np.vstack([3**0.5 * positions.interpolate(self.ranks), squashed, np.ones_like(squashed)])

    def compute_interactions(self, positions: KnotPositions) -> np.ndarray:
        """[interactions, rows]"""
        return self.interaction_weights[:, None] * self.compute_factors(positions)[self.interaction_factors].prod(0)

    def predict_scores(self, features: np.ndarray) -> np.ndarray:
        positions = self.locate_knots(features)
        main_effects = positions.interpolate(self.effects).sum(0, np.float64)
        return self.intercept + main_effects + self.compute_interactions(positions).sum(0)


def _select_second_stage_terms(
    main_effects: MainEffectTerms, factors: np.ndarray, residuals: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Select the terms that correlate most with the first stage's `residuals`.

    Returns the main-effect term indices, the interactions [2, interactions], and the prior scales of both in order.
    """
    feature_count = len(main_effects.knots)
    score_factor = feature_count
    constant_factor = feature_count + 1
    partners = np.append(np.arange(min(MAX_INTERACTION_PARTNERS, feature_count)), score_factor)
    correlations = factors[:feature_count] @ (factors[partners] * residuals).T / len(residuals)
    correlations *= (np.arange(feature_count)[:, None] > partners) | (partners == score_factor)  # each pair once
    term_scores = np.append(main_effects.score_terms(residuals), np.abs(correlations))
    selected, prior_scales = _select_terms(term_scores, MAX_SECOND_STAGE_TERMS)
    prior_scales = prior_scales * SECOND_STAGE_PRIOR_SCALE
    is_main_effect = selected < len(main_effects)
    feature_indices, partner_indices = np.divmod(selected[~is_main_effect] - len(main_effects), len(partners))
    interactions = np.array(
        [
            [*feature_indices, score_factor, score_factor],
            [*partners[partner_indices], score_factor, constant_factor],
        ]
    )
    ordered_scales = [prior_scales[is_main_effect], prior_scales[~is_main_effect], np.full(2, SCORE_TERM_PRIOR_SCALE)]
    return selected[is_main_effect], interactions, np.concatenate(ordered_scales)
