"""Seasonal indices and series inputs, on generated panels."""

from dataclasses import replace

import numpy as np
import pytest

from duckrt.common.cycles import DAY, WEEK, YEAR
from duckrt.features.series.decomposition import SeriesDecomposition
from duckrt.features.series.inputs import SeriesInputBuilder
from duckrt.heads.series.regressor import build_tree_features
from duckrt.heads.series.sampling import sample_training_rows
from duckrt.tasks.series_panel import SeriesPanel, SeriesRows


def build_panel(values, window_length, step_count=1):
    entity_count, window_count = values.shape
    times = (np.arange(window_count + step_count) + 0.5) * window_length
    covariates = np.zeros((0, entity_count, len(times)))
    return SeriesPanel(values.astype(float), times, window_length, 0.0, covariates, np.arange(entity_count)[None] % 4)


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("window_count", [14, 40])
def test_growth_and_noise_give_no_season(seed, window_count):
    generator = np.random.default_rng(seed)
    rates = generator.gamma(2, 10, (60, 1)) * 1.03 ** np.arange(window_count)
    panel = build_panel(generator.poisson(rates), YEAR / 12)
    factors = SeriesDecomposition.fit(panel, False, True).compute_pooled_factors(panel, is_training=False)
    assert np.abs(factors - 1).max() < 0.05


@pytest.mark.parametrize(("window_length", "period"), [(DAY / 24, DAY), (DAY, WEEK), (WEEK, YEAR), (30 * DAY, YEAR)])
def test_pooled_factors_recover_a_cycle(window_length, period):
    step_count = round(period / window_length)
    window_count = 4 * step_count
    factors = 1 + 0.5 * np.sin(2 * np.pi * np.arange(window_count + step_count) * window_length / period)
    values = np.random.default_rng(0).poisson(np.linspace(5, 50, 40)[:, None] * factors[:window_count])
    panel = build_panel(values, window_length, step_count)
    fitted = SeriesDecomposition.fit(panel, False, True).compute_pooled_factors(panel)
    assert np.abs(fitted - factors)[:, window_count:].mean() < 0.04


@pytest.mark.parametrize("seed", range(4))
def test_inputs_ignore_windows_after_the_origin(seed):
    generator = np.random.default_rng(seed)
    values = generator.poisson(np.tile(generator.gamma(2, 5, (30, 7)), 10))  # each entity has its own week
    panel = build_panel(values, DAY)
    decomposition = SeriesDecomposition.fit(panel, False, True)
    assert decomposition.own_seasons
    origin = int(generator.integers(20, 50))
    rows = SeriesRows(np.arange(30), np.full(30, origin), origin + generator.integers(0, 20, 30))
    changed = replace(panel, values=np.where(np.arange(70) < origin, values, generator.poisson(3, values.shape)))
    expected, actual = (SeriesInputBuilder(decomposition, each, True).compute_inputs(rows) for each in (panel, changed))
    np.testing.assert_allclose(*(build_tree_features(inputs, inputs.scale) for inputs in (actual, expected)))


def test_training_rows_cover_every_window_and_step():
    panel = build_panel(np.ones((2000, 156)), WEEK, step_count=8)
    rows, _ = sample_training_rows(panel, np.ones(panel.values.shape, bool), seed=0)
    assert set(rows.target) == set(range(1, 156))
    assert set(rows.target - rows.origin) == set(range(8))
