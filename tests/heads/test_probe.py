import numpy as np

from duckrt.heads.probe import LinearProbe

STATES = np.random.default_rng(2).normal(size=(1000, 48))
NOISE = np.random.default_rng(3).normal(size=1000)


def fit_probe(residuals):
    probe, _ = LinearProbe.fit(STATES, residuals, np.ones(len(residuals)))
    return probe


def test_probe_ignores_noise():
    assert fit_probe(NOISE) is None


def test_probe_ignores_an_effect_in_only_one_period():
    assert fit_probe(STATES[:, 0] * (np.arange(1000) > 500)) is None


def test_probe_recovers_a_stable_effect():
    probe = fit_probe(STATES[:, 0] + 0.5 * NOISE)
    assert np.abs(probe.predict(STATES) - STATES[:, 0]).mean() < 0.15
