import numpy as np
import pytest
from scipy.special import expit
from sklearn.linear_model import LogisticRegression, Ridge

from duckrt.features.linear_models import fit_linear_regression, fit_logistic_regression, solve_ridge
from duckrt.features.text_encoders import RIDGE_PENALTIES, EmbeddingRidgeEncoder

RNG = np.random.default_rng(0)
DESIGN = RNG.normal(size=(300, 4)).astype(np.float32).astype(np.float64)
RESPONSES = DESIGN @ [2, -1, 0, 0.5] + RNG.normal(size=300)
ROW_WEIGHTS = RNG.uniform(0.5, 2, 300)


def test_solve_ridge_matches_scikit_learn():
    expected = Ridge(3.0, fit_intercept=False).fit(DESIGN, RESPONSES).coef_
    np.testing.assert_allclose(solve_ridge(DESIGN.T @ DESIGN, DESIGN.T @ RESPONSES, 3.0), expected)


def test_linear_regression_refines_a_float32_gram_matrix_to_float64_precision():
    weights = fit_linear_regression(
        DESIGN.T.astype(np.float32),
        RESPONSES,
        np.full(4, 3.0),
        row_weights=ROW_WEIGHTS,
        initial_weights=np.zeros(4),
        refinement_steps=4,
    )
    expected = Ridge(3.0, fit_intercept=False).fit(DESIGN, RESPONSES, ROW_WEIGHTS).coef_
    np.testing.assert_allclose(weights, expected, atol=1e-12, rtol=0)


def test_logistic_regression_matches_scikit_learn():
    labels = (RESPONSES > 0).astype(np.float64)
    weights = fit_logistic_regression(DESIGN.T, labels, np.full(4, 2.0), row_weights=ROW_WEIGHTS)
    expected = LogisticRegression(C=0.5, fit_intercept=False, tol=1e-10).fit(DESIGN, labels, ROW_WEIGHTS).coef_[0]
    np.testing.assert_allclose(weights, expected, atol=1e-5)


def test_logistic_regression_converges_from_a_distant_offset():
    labels = (np.arange(1000) < 10).astype(np.float64)
    (intercept,) = fit_logistic_regression(np.ones((1, 1000)), labels, np.array([1e-9]), offsets=12.0)
    assert expit(12 + intercept) == pytest.approx(0.01)


def test_embedding_ridge_encoder_returns_leave_one_out_predictions():
    embeddings = DESIGN[:30] - DESIGN[:30].mean(0)
    targets = RESPONSES[:30, None] - RESPONSES[:30].mean()

    def predict_left_out(penalty, index):
        model = Ridge(penalty, fit_intercept=False).fit(np.delete(embeddings, index, 0), np.delete(targets, index))
        return model.predict(embeddings[[index]])

    by_penalty = [np.array([predict_left_out(penalty, index) for index in range(30)]) for penalty in RIDGE_PENALTIES]
    expected = min(by_penalty, key=lambda predictions: ((predictions - targets) ** 2).sum())
    _, leave_one_out = EmbeddingRidgeEncoder.fit(embeddings, targets)
    np.testing.assert_allclose(leave_one_out, expected)
