import numpy as np
import pytest

from duckrt.common.cycles import DAY, YEAR
from duckrt.encoding.history_values import HistoryWindows, build_history_values
from duckrt.encoding.panel_contexts import build_naive_score_values
from duckrt.features.target import TargetDistribution
from duckrt.model.channels import Role

ROW_COUNT = 12


def sample_windows(rng, window_length, is_binary):
    shape = (ROW_COUNT, int(rng.integers(1, 90)))
    own = rng.poisson(rng.lognormal(0, 2, (ROW_COUNT, 1)), shape) - float(rng.choice([0, 3]))
    own = (own > 0).astype(np.float64) if is_binary else own
    target = TargetDistribution.from_labels(own.ravel(), is_binary)
    own[rng.random(shape) < rng.random((ROW_COUNT, 1)) * 1.2] = np.nan
    peers = np.where(rng.random(shape) < 0.2, np.nan, rng.uniform(0.02, 3, shape))
    return HistoryWindows(own, peers, rng.integers(1, 30, ROW_COUNT), window_length), target


def encode_windows(windows, target):
    return build_history_values(windows, target, build_naive_score_values(windows, target))


@pytest.mark.parametrize("is_binary", [False, True])
@pytest.mark.parametrize("window_length", [DAY / 24, DAY, 7 * DAY, YEAR / 12, YEAR / 2, YEAR])
def test_values_are_bounded_and_independent_of_other_rows_and_of_padding(window_length, is_binary):
    windows, target = sample_windows(np.random.default_rng(int(window_length)), window_length, is_binary)
    history = encode_windows(windows, target)
    assert np.abs(history.values).max() < 10
    own, peers = (np.pad(each[:1], ((0, 0), (0, 20)), constant_values=np.nan) for each in (windows.own, windows.peers))
    first_row = encode_windows(HistoryWindows(own, peers, windows.steps[:1], window_length), target)
    np.testing.assert_allclose(first_row.values, history.values[:1], atol=1e-5)
    np.testing.assert_array_equal(first_row.is_present, history.is_present[:1])


def test_cycle_cells_start_once_the_history_covers_the_target_position():
    own = np.arange(1.0, 21).reshape(2, 10)
    windows = HistoryWindows(own, np.ones(own.shape), np.array([2, 3]), YEAR / 12)
    history = encode_windows(windows, TargetDistribution.from_labels(own.ravel(), False))
    assert history.is_present[:, history.roles.index(Role.SEASON)].tolist() == [False, True]
