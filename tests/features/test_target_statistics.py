"""The additive model, alone and within TargetStatistics."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.metrics import roc_auc_score

from duckrt.attribution.additive import compute_additive_contributions, compute_baseline_score
from duckrt.features.additive import AdditiveModel
from duckrt.features.target import TargetDistribution
from duckrt.features.target_statistics import TargetStatistics


def fit_and_predict(train_features, labels, query_features, priors=None):
    priors = np.ones(train_features.shape[1]) if priors is None else priors
    model, _ = AdditiveModel.fit(train_features, labels, set(labels) <= {0, 1}, priors)
    return model.predict_scores(query_features)


def test_additive_model_learns_nonlinearity_missingness_and_interactions():
    rng = np.random.default_rng(0)
    features = rng.uniform(-1, 1, (6000, 12)).astype(np.float32)
    features[rng.random(6000) < 0.2, 3] = np.nan
    expected = features[:, 0] ** 2 * 2 + features[:, 1] * features[:, 2] + np.isnan(features[:, 3])
    labels = expected + rng.normal(0, 0.3, 6000)
    scores = fit_and_predict(features[:5000], labels[:5000], features[5000:])
    assert np.abs(scores - expected[5000:]).mean() < 0.1


def test_additive_model_averages_weak_features_with_few_labels():
    rng = np.random.default_rng(1)
    latent = rng.normal(size=3060)
    features = np.hstack([latent[:, None] + 2 * rng.normal(size=(3060, 40)), rng.normal(size=(3060, 80))])
    labels = (latent + 0.5 * rng.normal(size=3060) > 0) * 1.0
    best_single_auroc = max(roc_auc_score(labels[60:], column[60:]) for column in features.T)
    scores = fit_and_predict(features[:60], labels[:60], features[60:])
    assert roc_auc_score(labels[60:], scores) > best_single_auroc + 0.15


def test_additive_model_prefers_the_duplicate_feature_with_the_higher_prior():
    features = np.repeat(np.linspace(-1, 1, 50)[:, None], 2, 1)
    first, second = fit_and_predict(features, features[:, 0], np.eye(2), priors=np.array([4.0, 1.0]))
    assert first > 4 * second > 0


@pytest.mark.slow
@settings(max_examples=25, deadline=None, derandomize=True)
@given(st.integers(0, 10**6), st.sampled_from([2, 9, 120, 700]), st.integers(1, 25), st.booleans())
def test_scores_are_bounded_and_equal_the_sum_of_contributions(seed, row_count, feature_count, is_binary):
    rng = np.random.default_rng(seed)
    features = rng.standard_cauchy((row_count, feature_count)) * 10.0 ** rng.integers(-2, 20, feature_count)
    features = np.round(features).astype(np.float32)
    features[rng.random(features.shape) < rng.choice([0, 0.5, 1], feature_count)] = np.nan
    labels = np.append([0, 1], rng.random(row_count - 2) < 0.05 if is_binary else rng.standard_cauchy(row_count - 2))
    statistics = TargetStatistics.fit(features, labels, TargetDistribution.from_labels(labels, is_binary), [])
    query_features = np.vstack([features, np.full((1, feature_count), 1e30), np.full((1, feature_count), np.nan)])
    scores = statistics.predict_scores(query_features)
    contributions = compute_additive_contributions(statistics, query_features)
    totals = contributions.sum(1) + compute_baseline_score(statistics, feature_count)
    assert np.abs(totals).max() < 50
    np.testing.assert_allclose(totals, scores, atol=1e-4)
    np.testing.assert_allclose(statistics.predict_scores(query_features[:1]), scores[:1], atol=1e-5)
