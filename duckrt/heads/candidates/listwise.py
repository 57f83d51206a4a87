"""The listwise head: a softmax over each row's candidates, linear in the model scores and the transformer state.

The softmax has one more outcome, the remainder, which stands for all classes that are not among the row's candidates.
"""

from dataclasses import dataclass, field

import numpy as np
from scipy.special import log_expit

from duckrt.common.sorted_keys import find_run_starts

# Means of the Gaussian prior on the score weights, in the column order of `build_design_matrix`.
PRIOR_WEIGHTS_WITH_TREES = (0.7, 0.3, 0.2)
PRIOR_WEIGHTS_WITHOUT_TREES = (0.0, 1.0, 0.7)
SCORE_COUNT = len(PRIOR_WEIGHTS_WITH_TREES)
DEFAULT_REMAINDER_BIAS = -2.0
# Precisions of the prior, roughly in rows.
SCORE_PRECISION = 20.0
REMAINDER_PRECISION = 0.5
STATE_PRECISION = 300.0  # for a state of REFERENCE_STATE_WIDTH; it grows in proportion to the width
REFERENCE_STATE_WIDTH = 8
MIN_STATE_STD = 1e-3
MIN_REMAINDER_PRIOR = 1e-12
IMPOSSIBLE_LOGIT = -1e4


@dataclass
class CandidateScores:
    """Each model's output for pairs that are sorted by row."""

    row: np.ndarray  # [pairs]
    additive_logits: np.ndarray  # [pairs]
    tree_logits: np.ndarray | None  # [pairs]
    encoded_indices: np.ndarray  # [encoded pairs]: the pairs that the transformer scored
    transformer_logits: np.ndarray  # [encoded pairs]
    states: np.ndarray  # [encoded pairs, d_model]
    remainder_prior: np.ndarray  # [rows]: the total prior of the classes that are not candidates

    def build_design_matrix(self) -> np.ndarray:
        """[pairs, SCORE_COUNT] log probabilities: the GBDT, the additive model, and transformer minus additive."""
        additive = log_expit(self.additive_logits)
        trees = additive if self.tree_logits is None else log_expit(self.tree_logits)
        transformer_residual = np.zeros(len(self.row))
        transformer_residual[self.encoded_indices] = log_expit(self.transformer_logits) - additive[self.encoded_indices]
        return np.column_stack([trees, additive, transformer_residual])

    def compute_log_softmax(self, pair_logits: np.ndarray, remainder_bias: float) -> tuple[np.ndarray, np.ndarray]:
        """Return the log probabilities of the pairs, [pairs], and of each row's remainder, [rows]."""
        log_priors = np.log(np.maximum(self.remainder_prior, MIN_REMAINDER_PRIOR))
        remainder_logits = np.where(self.remainder_prior > 0, log_priors + remainder_bias, IMPOSSIBLE_LOGIT)
        maxima = remainder_logits.copy()
        if len(self.row):
            starts = find_run_starts(self.row)
            rows = self.row[starts]
            maxima[rows] = np.maximum(maxima[rows], np.maximum.reduceat(pair_logits, starts))
        pair_sums = np.bincount(self.row, np.exp(pair_logits - maxima[self.row]), len(maxima))
        log_normalizers = maxima + np.log(pair_sums + np.exp(remainder_logits - maxima))
        return pair_logits - log_normalizers[self.row], remainder_logits - log_normalizers


@dataclass
class ListwiseHead:
    """The defaults give the transformer's own prediction."""

    weights: np.ndarray = field(default_factory=lambda: np.array([0.0, 1.0, 1.0]))  # [SCORE_COUNT]
    remainder_bias: float = DEFAULT_REMAINDER_BIAS
    state_mean: np.ndarray | None = None  # [d_model]
    state_weights: np.ndarray | None = None  # [d_model]

    @classmethod
    def create_trees_only(cls) -> "ListwiseHead":
        return cls(np.array([1.0, 0.0, 0.0]))

    def compute_logits(self, scores: CandidateScores) -> np.ndarray:
        """[pairs], before the softmax."""
        logits = scores.build_design_matrix() @ self.weights
        if self.state_weights is not None:
            logits[scores.encoded_indices] += (scores.states - self.state_mean) @ self.state_weights
        return logits

    def predict_probabilities(self, scores: CandidateScores) -> tuple[np.ndarray, np.ndarray]:
        """Return the probabilities of the pairs, [pairs], and of each row's remainder, [rows]."""
        log_pairs, log_remainders = scores.compute_log_softmax(self.compute_logits(scores), self.remainder_bias)
        return np.exp(log_pairs), np.exp(log_remainders)

    @classmethod
    def fit(cls, scores: CandidateScores, relevance_labels: np.ndarray, row_weights: np.ndarray) -> "ListwiseHead":
        """Minimize the penalized cross-entropy. `relevance_labels` is [pairs] of 0 or 1; `row_weights` is [rows]."""
        from scipy.optimize import minimize  # slow to import, and scalar targets do not need it

        row = scores.row
        encoded = scores.encoded_indices
        positive_counts = np.bincount(row, relevance_labels, len(scores.remainder_prior))
        is_remainder = (positive_counts == 0) & (scores.remainder_prior > 0)
        row_weights = row_weights * ((positive_counts > 0) | is_remainder)
        pair_targets = relevance_labels / np.maximum(positive_counts, 1)[row] * row_weights[row]
        remainder_targets = is_remainder * row_weights

        design = scores.build_design_matrix()
        state_mean = scores.states.mean(0, dtype=np.float64)
        state_std = scores.states.std(0, dtype=np.float64) + MIN_STATE_STD
        states = (scores.states - state_mean) / state_std
        prior_mean, precision = _build_prior(scores.tree_logits is not None, states.shape[1])
        # Preconditions the optimizer, by the approximate posterior standard deviation of each parameter.
        step_scale = 1 / np.sqrt(precision + row_weights.sum() / 4)

        def compute_loss_and_gradient(step: np.ndarray) -> tuple[float, np.ndarray]:
            parameters = prior_mean + step * step_scale
            weights, remainder_bias, state_weights = _split_parameters(parameters)
            logits = design @ weights
            logits[encoded] += states @ state_weights
            log_pairs, log_remainders = scores.compute_log_softmax(logits, remainder_bias)
            pair_errors = np.exp(log_pairs) * row_weights[row] - pair_targets
            remainder_errors = np.exp(log_remainders) * row_weights - remainder_targets
            gradient = np.concatenate([pair_errors @ design, [remainder_errors.sum()], pair_errors[encoded] @ states])
            penalty_gradient = precision * (parameters - prior_mean)
            penalty = penalty_gradient @ (parameters - prior_mean) / 2
            loss = penalty - pair_targets @ log_pairs - remainder_targets @ log_remainders
            return loss, (gradient + penalty_gradient) * step_scale

        result = minimize(compute_loss_and_gradient, np.zeros(len(prior_mean)), jac=True, method="L-BFGS-B", tol=1e-13)
        weights, remainder_bias, state_weights = _split_parameters(prior_mean + result.x * step_scale)
        return cls(weights, remainder_bias, state_mean, state_weights / state_std)


def _split_parameters(parameters: np.ndarray) -> tuple[np.ndarray, float, np.ndarray]:
    """Return the score weights, the remainder bias and the state weights."""
    return parameters[:SCORE_COUNT], float(parameters[SCORE_COUNT]), parameters[SCORE_COUNT + 1 :]


def _build_prior(has_trees: bool, state_width: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the mean and the precision of each parameter, in the order of `_split_parameters`."""
    score_weights = PRIOR_WEIGHTS_WITH_TREES if has_trees else PRIOR_WEIGHTS_WITHOUT_TREES
    mean = np.concatenate([score_weights, [DEFAULT_REMAINDER_BIAS], np.zeros(state_width)])
    state_precision = np.full(state_width, STATE_PRECISION * state_width / REFERENCE_STATE_WIDTH)
    precision = np.concatenate([np.full(SCORE_COUNT, SCORE_PRECISION), [REMAINDER_PRECISION], state_precision])
    return mean, precision
