import numpy as np
import pytest

from duckrt.common.sorted_keys import argsort_integers, factorize, find_sorted, select_top_k


def test_select_top_k_matches_stable_sort():
    rng = np.random.default_rng(0)
    group_ids = rng.integers(0, 20, 200)
    scores = rng.choice([-np.inf, -2.5, -0.0, 0.0, 1e-9, 3.0, np.inf], 200)
    order = np.lexsort((-scores, group_ids))
    expected = np.concatenate([order[group_ids[order] == group_id][:8] for group_id in range(20)])
    assert select_top_k(group_ids, scores, 8).tolist() == expected.tolist()


def test_find_sorted_returns_minus_one_for_absent_keys():
    search_keys = np.array([1, 5, 6, 9])
    assert find_sorted(np.array([2, 5, 7]), search_keys).tolist() == [-1, 1, -1, -1]
    assert find_sorted(np.array([], dtype=np.int64), search_keys).tolist() == [-1] * 4


@pytest.mark.parametrize("key_count", [0, 1, 2, 255, 256])
@pytest.mark.parametrize("magnitude", [1, 2**53, 2**54, 2**55, 2**62])
def test_integer_sorts_match_numpy(key_count, magnitude):
    keys = np.random.default_rng(0).choice([-magnitude, -1, 0, 7, magnitude], key_count)
    assert argsort_integers(keys).tolist() == np.argsort(keys, kind="stable").tolist()
    for actual, expected in zip(factorize(keys), np.unique(keys, return_inverse=True), strict=True):
        assert actual.tolist() == expected.tolist()
