import numpy as np
import pytest

from duckrt.common.cycles import YEAR
from duckrt.features.series.peer_index import PeerIndex

MONTH = YEAR / 12
ENTITY_COUNT = 120
LAG_COUNT = 24


def compute_fitted_factors(values, groups):
    index = PeerIndex.fit(values, groups)
    return index, index.compute_factors(groups, np.zeros(len(values), np.int64), LAG_COUNT, MONTH)


@pytest.mark.parametrize("seed", range(3))
def test_index_recovers_each_groups_windows_and_omits_an_unrelated_grouping(seed):
    rng = np.random.default_rng(seed)
    groups = rng.integers(4, size=(2, ENTITY_COUNT))
    expected = rng.uniform(0.5, 1.5, (4, LAG_COUNT))[groups[1]]
    values = rng.poisson(rng.lognormal(3, 1, (ENTITY_COUNT, 1)) * expected).astype(np.float64)
    values[rng.random(values.shape) < 0.2] = np.nan
    index, factors = compute_fitted_factors(values, groups)
    assert [each.grouping for each in index.group_indices] == [1]
    assert np.abs(factors / factors.mean(1, keepdims=True) - expected / expected.mean(1, keepdims=True)).mean() < 0.05


def test_single_series_has_a_constant_index():
    values = np.random.default_rng(0).poisson(20, (1, LAG_COUNT)).astype(np.float64)
    _, factors = compute_fitted_factors(values, np.zeros((0, 1), np.int64))
    np.testing.assert_allclose(factors, 1, atol=1e-6)


def test_windows_after_the_fit_repeat_the_last_cycle():
    index = PeerIndex(np.arange(14.0), [])
    factors = index.compute_factors(np.zeros((0, 2), np.int64), np.array([-2, 12]), 4, MONTH)
    np.testing.assert_array_equal(factors, [[10, 11, 0, 1], [12, 13, np.nan, np.nan]])
