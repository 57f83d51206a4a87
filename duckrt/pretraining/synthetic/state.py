"""State shared by all tables of one synthetic database: the random generator and the calendar."""

from collections.abc import Mapping
from typing import TypeVar

import numpy as np

Key = TypeVar("Key")

DAYS_PER_YEAR = 365.25
PERIOD_DAYS_PROBABILITIES = {
    1: 0.1,
    2: 0.04,
    7: 0.3,
    14: 0.11,
    DAYS_PER_YEAR / 12: 0.3,
    DAYS_PER_YEAR / 4: 0.1,
    DAYS_PER_YEAR: 0.05,
}


def standardize(values: np.ndarray) -> np.ndarray:
    """Scale `values` to zero mean and unit variance."""
    return (values - values.mean()) / (values.std() + 1e-9) if values.size else values


class GeneratorState:
    """Time is a real number from 0 to `period_count`. Latent variables are constant within a period."""

    def __init__(
        self, rng: np.random.Generator, period_days: float | None = None, period_count: int | None = None
    ) -> None:
        """`period_days` and `period_count` are sampled unless they are given."""
        self.rng = rng
        self.period_days = period_days or float(self.sample_key(PERIOD_DAYS_PROBABILITIES))
        self.period_count = period_count or int(rng.integers(40, 70 if self.period_days == DAYS_PER_YEAR else 140))
        last_day = np.datetime64("2005-01-01") + np.timedelta64(int(rng.integers(7500)), "D")
        self.first_day = last_day - np.timedelta64(int(self.period_count * self.period_days), "D")
        has_annual_cycle = 7 <= self.period_days < DAYS_PER_YEAR
        self.cycle_length = DAYS_PER_YEAR / self.period_days if has_annual_cycle else rng.uniform(3.5, 15)  # periods
        if self.period_days == 1:
            self.cycle_length = 7.0

    @property
    def periods(self) -> np.ndarray:
        """[periods, 1] period indices, which broadcast against per-entity arrays."""
        return np.arange(self.period_count)[:, None]

    def get_period(self, times: np.ndarray) -> np.ndarray:
        return np.clip(times.astype(np.int64), 0, self.period_count - 1)

    def sample_bernoulli(self, probability: float) -> bool:
        return bool(self.rng.random() < probability)

    def sample_log_uniform(self, low: float, high: float) -> float:
        return float(np.exp(self.rng.uniform(np.log(low), np.log(high))))

    def sample_key(self, probabilities: Mapping[Key, float]) -> Key:
        """Sample one key of `probabilities`, whose values sum to 1."""
        index = self.rng.choice(len(probabilities), p=list(probabilities.values()))
        return list(probabilities)[index]

    def sample_autoregressive(self, series_count: int, correlation_periods: float) -> np.ndarray:
        """[periods, series_count] AR(1) noise of unit variance, with autocorrelation 1/e at `correlation_periods`."""
        coefficient = np.exp(-1 / correlation_periods)
        noise = self.rng.standard_normal((self.period_count, series_count), dtype=np.float32)
        noise[1:] *= np.float32(np.sqrt(1 - coefficient**2))
        for period in range(1, self.period_count):
            noise[period] += np.float32(coefficient) * noise[period - 1]
        return noise

    def compute_seasonality(self, phases: np.ndarray) -> np.ndarray:
        """[periods, phases] sine waves from -1 to 1. `phases` are in cycles."""
        cycles = self.periods / self.cycle_length + phases
        return np.sin(2 * np.pi * cycles).astype(np.float32)

    def sample_global_trend(self) -> np.ndarray:
        """[periods] random sum of a trend, a seasonal cycle, AR(1) noise and an optional step, of unit variance."""
        rng = self.rng
        elapsed_fraction = np.linspace(0, 1, self.period_count)
        components = [
            3 * elapsed_fraction ** self.sample_log_uniform(0.4, 2.5),
            self.compute_seasonality(rng.random(1))[:, 0],
            self.sample_autoregressive(1, self.sample_log_uniform(1, 30))[:, 0],
            (elapsed_fraction > rng.random()) * 2.0 * self.sample_bernoulli(0.2),
        ]
        return standardize(rng.standard_normal(len(components)) @ np.array(components))
