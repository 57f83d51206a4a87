"""Solvers for L2-penalized linear, logistic and Poisson regression.

They use NumPy alone, because importing scipy.optimize takes longer than a small call.
"""

import numpy as np
from scipy.special import expit

MAX_NEWTON_STEPS = 100
CONVERGENCE_TOLERANCE = 1e-9  # on the largest change of a logit in one step


def solve_ridge(gram: np.ndarray, moments: np.ndarray, penalties: np.ndarray | float) -> np.ndarray:
    """Solve (XᵀX + diag(penalties)) w = Xᵀy, given `gram` = XᵀX [terms, terms] and `moments` = Xᵀy [terms, ...]."""
    return np.linalg.solve(gram + np.diag(np.broadcast_to(penalties, len(gram))), moments)


def _compute_gram(terms: np.ndarray, row_weights: np.ndarray) -> np.ndarray:
    """[terms, terms], in the dtype of `terms`."""
    scaled = terms * np.sqrt(row_weights).astype(terms.dtype)
    return scaled @ scaled.T


def fit_linear_regression(
    terms: np.ndarray,
    labels: np.ndarray,
    penalties: np.ndarray,
    *,
    row_weights: np.ndarray,
    initial_weights: np.ndarray,
    refinement_steps: int,
) -> np.ndarray:
    """Fit weighted ridge regression on `terms` [terms, rows], and return the weights [terms].

    The Gram matrix has the dtype of `terms`, which may be float32 for speed. Each of the `refinement_steps`
    solves for the float64 residual, so the rounding error of the Gram matrix does not reach the result.
    """
    gram = _compute_gram(terms, row_weights)
    exact_terms = terms.astype(np.float64)
    weights = initial_weights.copy()
    for _ in range(refinement_steps):
        residuals = labels - weights @ exact_terms
        weights += solve_ridge(gram, exact_terms @ (row_weights * residuals) - penalties * weights, penalties)
    return weights


def fit_logistic_regression(
    terms: np.ndarray,
    labels: np.ndarray,
    penalties: np.ndarray,
    *,
    offsets: np.ndarray | float = 0.0,
    row_weights: np.ndarray | float = 1.0,
    initial_weights: np.ndarray | None = None,
    max_steps: int = MAX_NEWTON_STEPS,
    max_logit_change: float = 1.0,
    min_curvature: float = 0.0,
    max_hessian_drift: float = 0.0,
) -> np.ndarray:
    """Fit sigmoid(offsets + weights @ terms) by damped Newton steps, and return the weights [terms].

    `terms` is [terms, rows]. The Hessian has its dtype, and the gradient is always float64. A full step overshoots
    on rare events, so each step moves no logit by more than `max_logit_change`, and `min_curvature` is added to
    each row's second derivative. A Hessian is used until the logits have moved by `max_hessian_drift`.
    """
    exact_terms = terms.astype(np.float64)
    weights = np.zeros(len(terms)) if initial_weights is None else initial_weights.copy()
    logits = offsets + weights @ exact_terms
    hessian_drift = np.inf
    for _ in range(max_steps):
        probabilities = expit(logits)
        if hessian_drift > max_hessian_drift:
            hessian = _compute_gram(terms, row_weights * (probabilities * (1 - probabilities) + min_curvature))
            hessian_drift = 0.0
        gradient = exact_terms @ (row_weights * (labels - probabilities)) - penalties * weights
        step = solve_ridge(hessian, gradient, penalties)
        logit_steps = step @ exact_terms
        logit_change = np.abs(logit_steps).max()
        damping = min(1, max_logit_change / (logit_change + CONVERGENCE_TOLERANCE))
        weights += damping * step
        logits += damping * logit_steps
        hessian_drift += logit_change
        if logit_change < CONVERGENCE_TOLERANCE:
            break
    return weights


def fit_poisson_regression(
    terms: np.ndarray, labels: np.ndarray, penalties: np.ndarray, row_weights: np.ndarray
) -> np.ndarray:
    """Fit exp(weights @ terms) by damped Newton steps, and return the weights [terms]. `terms` is [terms, rows]."""
    weights = np.zeros(len(terms))
    for _ in range(MAX_NEWTON_STEPS):
        means = np.exp(weights @ terms)
        gradient = terms @ (row_weights * (labels - means)) - penalties * weights
        step = solve_ridge(_compute_gram(terms, row_weights * means), gradient, penalties)
        log_change = np.abs(step @ terms).max()
        weights += step / max(log_change, 1)
        if log_change < CONVERGENCE_TOLERANCE:
            break
    return weights
