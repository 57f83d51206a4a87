import numpy as np
import pytest

from duckrt.features.series.decomposition import SeriesDecomposition
from duckrt.pretraining.synthetic.panels import sample_panel


@pytest.mark.filterwarnings("error")
def test_sample_panel_has_consistent_shapes_and_values():
    for seed in range(60):
        sample = sample_panel(np.random.default_rng(seed))
        panel = sample.panel
        entity_count = len(panel.values)
        assert sample.future_values.shape == (entity_count, panel.step_count)
        assert panel.covariates.shape[1:] == (entity_count, len(panel.times))
        assert panel.groups.shape[1] == entity_count
        np.testing.assert_allclose(np.diff(panel.times), panel.window_length)
        values = np.hstack([panel.values, sample.future_values])
        assert not np.isinf(values).any()
        if sample.is_binary:
            assert set(values[np.isfinite(values)]) <= {0, 1}
        if sample.is_total:
            assert (sample.future_values >= 0).all()


def test_sample_panel_is_deterministic_for_a_seed_and_has_the_given_size():
    first, second, other = (sample_panel(np.random.default_rng(seed), 20, 30, 3, 7).panel for seed in (1, 1, 2))
    assert (first.values.shape, first.step_count) == ((20, 30), 3)
    np.testing.assert_array_equal(first.values, second.values)
    assert not np.array_equal(first.values, other.values, equal_nan=True)


def test_sample_panel_has_an_annual_cycle_in_some_monthly_panels():
    samples = [sample_panel(np.random.default_rng(seed), 30, 48, 1, 365.25 / 12) for seed in range(20)]
    periods = [SeriesDecomposition.fit(sample.panel, sample.is_binary, sample.is_total).periods for sample in samples]
    assert 5 <= sum(map(bool, periods)) <= 17
