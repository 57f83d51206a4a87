"""Each test separates a deterministic function of a reference from a strong but noisy predictor of it."""

import numpy as np
import pytest
from scipy.stats import rankdata, spearmanr

from duckrt.common.association import compute_correlations, compute_rank_correlation, compute_ranks
from duckrt.leakage.statistical_tests import (
    MIN_BINNED_ROW_COUNT,
    MIN_MONOTONIC_STEP_COUNT,
    MIN_ROW_COUNT,
    compute_dispersion_ratio,
    estimate_rounding_tolerance,
    find_mode,
    has_exact_matches,
    is_binned_function,
    is_monotonic_function,
)

ROW_COUNT = 500
INTEGER_TOLERANCE = 0.5001


@pytest.fixture(params=range(5))
def rng(request):
    return np.random.default_rng(request.param)


@pytest.fixture
def rates(rng):
    return rng.uniform(10, 200, ROW_COUNT)


@pytest.fixture
def counts(rng, rates):
    return rng.poisson(rates).astype(float)


def test_ranks_match_scipy_midranks(counts):
    assert compute_ranks(counts) == pytest.approx((rankdata(counts) - 0.5) / ROW_COUNT)


def test_rank_correlation_matches_scipy(rates, counts):
    assert compute_rank_correlation(rates, counts) == pytest.approx(spearmanr(rates, counts).statistic)


def test_correlations_are_per_row_and_zero_for_constant_reference():
    values = np.arange(10.0)
    references = np.array([3 * values + 1, -values, np.ones(10)])
    assert compute_correlations(values, references) == pytest.approx([1, -1, 0])


@pytest.mark.parametrize(
    ("values", "expected"), [([1.0, 20.0], 0.5), ([1.5, 2.0], 0.05), ([19.99, 5.0], 0.005), ([np.pi], 0.000005)]
)
def test_rounding_tolerance_is_half_of_last_decimal(values, expected):
    assert estimate_rounding_tolerance(np.array(values)) == pytest.approx(expected, rel=1e-3)


def test_mode_is_midpoint_of_densest_interval():
    assert find_mode(np.array([50.0, 10.0, 0.0, 11.0, 12.0, 51.0]), width=2) == 11


def test_exact_matches_accepts_copy(counts):
    assert has_exact_matches(counts, counts, INTEGER_TOLERANCE)


def test_exact_matches_accepts_rounded_copy(rates):
    assert has_exact_matches(rates.round(2), rates, estimate_rounding_tolerance(rates.round(2)))


def test_exact_matches_accepts_count_that_includes_deleted_rows(rng, counts):
    deleted_counts = rng.poisson(1.0, ROW_COUNT)
    assert has_exact_matches(counts + deleted_counts, counts, INTEGER_TOLERANCE)


@pytest.mark.parametrize("unit", [1, 10])
def test_exact_matches_rejects_noisy_predictor(rng, counts, unit):
    predictions = (counts + rng.normal(0, 1.5, ROW_COUNT)).round()
    assert (predictions == counts).mean() > 0.15
    assert not has_exact_matches(unit * predictions, unit * counts, INTEGER_TOLERANCE)


def test_exact_matches_rejects_capacity(rng, counts):
    capacities = rng.choice([20.0, 50.0, 80.0, 100.0, 150.0], ROW_COUNT)
    assert not has_exact_matches(capacities, np.minimum(counts, capacities), INTEGER_TOLERANCE)


def test_exact_matches_ignores_zeros():
    reference = np.append(np.zeros(ROW_COUNT), np.arange(1.0, 21.0))
    assert not has_exact_matches(np.where(reference == 0, 0, reference + 7), reference, INTEGER_TOLERANCE)


def test_exact_matches_requires_minimum_row_count():
    values = np.arange(1.0, MIN_ROW_COUNT + 1)
    assert has_exact_matches(values, values, INTEGER_TOLERANCE)
    assert not has_exact_matches(values[1:], values[1:], INTEGER_TOLERANCE)
    assert not has_exact_matches(values[:0], values[:0], INTEGER_TOLERANCE)


@pytest.mark.parametrize("function", [np.log1p, np.negative, compute_ranks])
def test_monotonic_function_accepts_transform(counts, function):
    assert is_monotonic_function(function(counts), counts)


def test_monotonic_function_rejects_strong_predictor(rates, counts):
    assert compute_rank_correlation(rates, counts) > 0.95
    assert not is_monotonic_function(rates, counts)


def test_monotonic_function_requires_minimum_step_count():
    values = np.arange(MIN_MONOTONIC_STEP_COUNT + 1.0)
    assert is_monotonic_function(values, values)
    assert not is_monotonic_function(values[1:], values[1:])


def test_binned_function_accepts_quartiles_in_any_order(rates):
    quartiles = (compute_ranks(rates) * 4).astype(int)
    assert is_binned_function(np.array([7.0, 1.0, 9.0, 3.0])[quartiles], rates)


def test_binned_function_rejects_well_separated_groups(rng):
    groups = rng.integers(2, size=ROW_COUNT).astype(float)
    assert not is_binned_function(groups, rng.normal(20 * groups, 1))


def test_binned_function_rejects_bins_of_strong_predictor(rates, counts):
    assert not is_binned_function((rates > 100).astype(float), counts)


def test_binned_function_requires_minimum_row_count():
    reference = np.arange(float(MIN_BINNED_ROW_COUNT))
    bins = (reference >= MIN_BINNED_ROW_COUNT / 2).astype(float)
    assert is_binned_function(bins, reference)
    assert not is_binned_function(bins[1:], reference[1:])


def test_dispersion_ratio_is_near_one_in_order_of_expectation(rates, counts):
    assert compute_dispersion_ratio(counts, rates, np.argsort(rates)) == pytest.approx(1, abs=0.25)


def test_dispersion_ratio_is_near_zero_in_order_of_realized_value(rates, counts):
    assert compute_dispersion_ratio(counts, rates, np.argsort(counts)) < 0.05
