import numpy as np
import pytest
from scipy.special import expit, ndtri

from duckrt.features.target import TargetDistribution
from duckrt.heads.ensemble import CalibratedEnsemble, ModelOutputs, interpolate_quantiles
from duckrt.model.channels import MEDIAN_INDEX, QUANTILE_LEVELS

ROW_COUNT = 4000


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def draw_binary_labels(rng, logits):
    return (rng.random(len(logits)) < expit(logits)).astype(np.float64)


def fit_binary(outputs, labels, logit_offset=0.0):
    return CalibratedEnsemble.fit(outputs, labels, TargetDistribution.from_labels(labels, True, logit_offset))


def build_normal_outputs(target, medians, std):
    return ModelOutputs(target.standardize(medians[:, None] + std * ndtri(QUANTILE_LEVELS)))


def test_interpolate_quantiles_is_linear_and_clamps_at_the_ends():
    quantiles = np.stack([QUANTILE_LEVELS, 10 * QUANTILE_LEVELS])
    expected = np.outer([1, 10], [QUANTILE_LEVELS[0], 0.42, QUANTILE_LEVELS[-1]])
    np.testing.assert_allclose(interpolate_quantiles(quantiles, np.array([0, 0.42, 1])), expected)


def test_default_ensemble_returns_the_transformer_probability(rng):
    logits = rng.normal(size=(5, 1))
    outputs = ModelOutputs(logits, rng.normal(size=5), rng.normal(size=(5, 8)))
    np.testing.assert_allclose(CalibratedEnsemble().predict_probability(outputs), expit(logits[:, 0]))


def test_tree_weight_shifts_every_quantile_by_the_same_amount():
    quantiles = ndtri(QUANTILE_LEVELS)[None] + 1
    combined = CalibratedEnsemble(tree_weight=0.25).combine_outputs(ModelOutputs(quantiles, np.array([5.0])))
    np.testing.assert_allclose(combined, quantiles + 1)
    assert combined[0, MEDIAN_INDEX] == 2


@pytest.mark.parametrize(("transformer_noise", "tree_noise", "low", "high"), [(0, 2, 0, 0.25), (1, 1, 0.35, 0.65)])
def test_fit_weights_the_trees_by_their_accuracy(rng, transformer_noise, tree_noise, low, high):
    logits = rng.normal(size=ROW_COUNT)
    transformer_logits = logits + transformer_noise * rng.normal(size=ROW_COUNT)
    outputs = ModelOutputs(transformer_logits[:, None], logits + tree_noise * rng.normal(size=ROW_COUNT))
    assert low < fit_binary(outputs, draw_binary_labels(rng, logits)).tree_weight < high


def test_fit_uses_only_the_trees_if_they_find_a_sharp_rule(rng):
    labels = draw_binary_labels(rng, np.zeros(ROW_COUNT))
    outputs = ModelOutputs(rng.normal(size=(ROW_COUNT, 1)), 8 * labels - 4)
    assert fit_binary(outputs, labels).tree_weight == 1


def test_fit_lowers_the_slope_of_overconfident_logits(rng):
    logits = rng.normal(size=ROW_COUNT)
    ensemble = fit_binary(ModelOutputs(2 * logits[:, None]), draw_binary_labels(rng, logits))
    assert ensemble.slope == pytest.approx(0.5, abs=0.08)


def test_fit_keeps_the_ranking_of_anticorrelated_logits(rng):
    logits = 3 * rng.normal(size=ROW_COUNT)
    assert fit_binary(ModelOutputs(-logits[:, None]), draw_binary_labels(rng, logits)).slope > 0


@pytest.mark.parametrize(("bias", "low", "high"), [(0.1, -0.02, 0.02), (2.0, 1.2, 2.0)])
def test_fit_corrects_only_a_bias_larger_than_the_usual_drift(rng, bias, low, high):
    logits = rng.normal(size=ROW_COUNT)
    logits -= logits.mean()
    ensemble = fit_binary(ModelOutputs(logits[:, None]), draw_binary_labels(rng, logits + bias))
    assert low < ensemble.intercept < high


def test_fit_on_downsampled_labels_keeps_the_population_rate(rng):
    logits = rng.normal(size=ROW_COUNT) - 3
    outputs = ModelOutputs(logits[:, None])
    ensemble = fit_binary(outputs, draw_binary_labels(rng, logits + 2.5), logit_offset=2.5)
    assert ensemble.predict_probability(outputs).mean() == pytest.approx(expit(logits).mean(), rel=0.1)


def test_fit_adds_a_probe_if_the_states_explain_the_residuals(rng):
    states = rng.normal(size=(ROW_COUNT, 8))
    outputs = ModelOutputs(np.zeros((ROW_COUNT, 1)), states=states)
    ensemble = fit_binary(outputs, draw_binary_labels(rng, 3 * states[:, 0]))
    assert np.corrcoef(ensemble.predict_probability(outputs), states[:, 0])[0, 1] > 0.9


@pytest.mark.parametrize("level", [0.5, 0.8, 0.9])
@pytest.mark.parametrize("predicted_std", [0.5, 1.5])
def test_fit_restores_the_coverage_of_miscalibrated_intervals(rng, level, predicted_std):
    medians = rng.normal(size=ROW_COUNT)
    labels = medians + rng.normal(size=ROW_COUNT)
    target = TargetDistribution.from_labels(labels, False)
    outputs = build_normal_outputs(target, medians, predicted_std)
    columns = CalibratedEnsemble.fit(outputs, labels, target).predict_regression(outputs, target, level)
    coverage = np.mean((columns["lower"] <= labels) & (labels <= columns["upper"]))
    assert level <= coverage <= level + 0.05
    assert np.all((columns["lower"] <= columns["median"]) & (columns["median"] <= columns["upper"]))


def test_fit_scales_up_a_mean_that_is_too_low(rng):
    labels = rng.uniform(0, 10, ROW_COUNT)
    target = TargetDistribution.from_labels(labels, False)
    outputs = build_normal_outputs(target, np.full(ROW_COUNT, 2.5), 0.1)
    assert 1.7 < CalibratedEnsemble.fit(outputs, labels, target).mean_factor < 2


def test_fit_rounds_the_median_of_integer_labels(rng):
    labels = rng.integers(0, 6, ROW_COUNT).astype(np.float64)
    target = TargetDistribution.from_labels(labels, False)
    outputs = build_normal_outputs(target, labels + 0.2, 0.1)
    columns = CalibratedEnsemble.fit(outputs, labels, target).predict_regression(outputs, target, 0.8)
    np.testing.assert_array_equal(columns["median"], labels)


def test_fit_rounds_the_median_of_integer_labels_unless_that_is_clearly_worse(rng):
    labels = rng.integers(0, 50, 25).astype(np.float64)
    target = TargetDistribution.from_labels(labels, False)
    outputs = build_normal_outputs(target, labels + rng.choice([-1, 1], 25) * 3.0, 1)
    assert CalibratedEnsemble.fit(outputs, labels, target).rounds_median


def test_fit_gives_regression_trees_little_weight_with_few_labels(rng):
    labels = rng.normal(size=100)
    target = TargetDistribution.from_labels(labels, False)
    outputs = build_normal_outputs(target, labels[:25] + rng.normal(size=25), 1)
    outputs.tree_scores = target.standardize(labels[:25] + rng.normal(size=25))
    assert CalibratedEnsemble.fit(outputs, labels[:25], target).tree_weight < 0.06


def test_fit_rejects_a_probe_that_raises_the_error_on_the_scale_of_the_labels(rng):
    is_large = rng.random(ROW_COUNT) < 0.03
    labels = np.where(is_large, 1000, 1) * rng.lognormal(0, 0.3, ROW_COUNT)
    target = TargetDistribution.from_labels(labels, False)
    states = rng.normal(size=(ROW_COUNT, 1))
    outputs = ModelOutputs(target.standardize(labels)[:, None] + ~is_large[:, None] * states / 4 + 0 * QUANTILE_LEVELS)
    outputs.states = states
    assert CalibratedEnsemble.fit(outputs, labels, target).probe is None


def test_fit_corrects_a_bias_that_all_periods_share_more_than_that_of_one_period(rng):
    logits = rng.normal(size=ROW_COUNT)

    def fit_intercept(period_biases):
        labels = draw_binary_labels(rng, logits + np.repeat(period_biases, ROW_COUNT // len(period_biases)))
        target = TargetDistribution.from_labels(labels, True)
        return CalibratedEnsemble.fit(ModelOutputs(logits[:, None]), labels, target, is_time_ordered=True).intercept

    assert fit_intercept([0.8, 0.8, 0.8, 0.8]) > 2 * fit_intercept([0, 3.2, 0, 0]) > 0


def test_fit_lowers_the_confidence_for_later_rows_and_keeps_the_mean(rng):
    logits = rng.normal(size=ROW_COUNT) - 2
    outputs = ModelOutputs(logits[:, None])
    labels = draw_binary_labels(rng, logits)
    ensemble = CalibratedEnsemble.fit(outputs, labels, TargetDistribution.from_labels(labels, True), True)
    assert 0.85 < ensemble.slope < 0.97
    assert ensemble.predict_probability(outputs).mean() == pytest.approx(expit(logits).mean(), rel=0.03)
