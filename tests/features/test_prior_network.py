"""The additive model with the pretrained priors."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from duckrt.features.additive import AdditiveModel, MainEffectTerms
from duckrt.features.basis import KnotPositions
from duckrt.features.prior_network import FADE_ROW_COUNTS, load_parameters
from duckrt.features.specs import FeatureSource, FeatureSpec, Statistic
from duckrt.features.target import TargetDistribution
from duckrt.features.traits import encode_traits
from duckrt.graph.join_paths import JoinPath

FEATURE_COUNT = 30
PRIORS = np.ones(FEATURE_COUNT)
# The first feature is the entity's past label.
TRAITS = encode_traits(
    [
        FeatureSpec(FeatureSource.LABELS, JoinPath(), Statistic.DECAYED_MEAN, 8.0),
        *[FeatureSpec(FeatureSource.EVENTS, JoinPath((), (0,)), Statistic.MEAN, 3.0)] * (FEATURE_COUNT - 1),
    ],
    entity_depth=0,
)


def generate_rows(seed, row_count, is_binary):
    rng = np.random.default_rng(seed)
    features = rng.normal(size=(row_count, FEATURE_COUNT)).astype(np.float32)
    labels = 0.5 * features[:, 0] + 0.85 * rng.normal(size=row_count)
    return features, (labels > 0) * 1.0 if is_binary else labels


@pytest.mark.parametrize("is_binary", [False, True])
def test_priors_favor_the_past_label_over_noise_with_few_labels(is_binary):
    def compute_correlation(seed, traits):
        features, labels = generate_rows(seed, 400, is_binary)
        model, _ = AdditiveModel.fit(features[:50], labels[:50], is_binary, PRIORS, traits=traits)
        return np.corrcoef(model.predict_scores(features[50:]), features[50:, 0])[0, 1]

    gains = [compute_correlation(seed, TRAITS) - compute_correlation(seed, None) for seed in range(6)]
    assert np.mean(gains) > 0.1


def test_priors_have_no_effect_with_many_labels():
    features, labels = generate_rows(0, FADE_ROW_COUNTS[1], is_binary=False)
    _, actual = AdditiveModel.fit(features, labels, False, PRIORS, traits=TRAITS)
    _, expected = AdditiveModel.fit(features, labels, False, PRIORS)
    np.testing.assert_array_equal(actual, expected)


@settings(max_examples=25, deadline=None, derandomize=True)
@given(st.integers(0, 10**6), st.sampled_from([2, 3, 9, 120, 600]), st.booleans(), st.sampled_from([0, 0.5, 1]))
def test_scores_are_bounded_and_equal_the_fitted_ones(seed, row_count, is_binary, missing_rate):
    features, labels = generate_rows(seed, row_count, is_binary)
    features = np.round(features**5)
    features[np.random.default_rng(seed).random(features.shape) < missing_rate] = np.nan
    model, scores = AdditiveModel.fit(features, labels, is_binary, PRIORS, traits=TRAITS)
    assert np.abs(scores).max() < 50
    np.testing.assert_allclose(model.predict_scores(features), scores, atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("is_binary", [False, True])
def test_training_reproduces_the_fit_of_the_additive_model(is_binary):
    import torch

    from benchmarks.pretraining.prior_network import build_episode, predict_test_scores

    features, labels = generate_rows(0, 200, is_binary)
    model, _ = AdditiveModel.fit(features[:100], labels[:100], is_binary, PRIORS, traits=TRAITS)
    expected = model.predict_scores(features[100:])
    terms = MainEffectTerms(features[:100], PRIORS).evaluate_first_stage_terms(KnotPositions(features, model.knots))
    target = TargetDistribution.from_labels(labels[:100], is_binary)
    episode = build_episode(terms, labels, target, PRIORS, TRAITS, expected)
    parameters = {name: torch.tensor(values).float() for name, values in load_parameters().items()}
    np.testing.assert_allclose(predict_test_scores(parameters, episode), expected, atol=0.02)
