"""Random effects that entities share through their parents: with all entities, with a group, or with none."""

from collections.abc import Callable, Sequence

import numpy as np

from duckrt.pretraining.synthetic.state import GeneratorState

MIN_VARIANCE_FRACTION = 0.02  # a level with a smaller fraction of an effect's variance is not sampled


class Hierarchy:
    def __init__(self, state: GeneratorState, groupings: Sequence[np.ndarray], entity_count: int) -> None:
        """Each of `groupings` is the [entities] index of each entity's group."""
        self.state = state
        self.entity_count = entity_count
        self.levels = [np.zeros(entity_count, np.int64), *groupings, np.arange(entity_count)]  # from coarse to fine

    def sample_effect(self, sample_series: Callable[[int], np.ndarray], own_weight: float = 1.0) -> np.ndarray:
        """[..., entities] sum of one series for each level, with random fractions of the variance.

        `sample_series(count)` returns [..., count]. `own_weight` is the expected variance of each entity's own series,
        relative to that of all the shared ones.
        """
        shared_count = len(self.levels) - 1
        fractions = self.state.rng.dirichlet([*[1 / shared_count] * shared_count, own_weight])
        effects = [
            np.float32(np.sqrt(fraction)) * sample_series(int(groups.max()) + 1)[..., groups]
            for groups, fraction in zip(self.levels, fractions, strict=True)
            if fraction >= MIN_VARIANCE_FRACTION
        ]
        return sum(effects[1:], effects[0])

    def sample_normal(self, own_weight: float = 1.0) -> np.ndarray:
        """[entities] constant effect of unit variance."""
        return self.sample_effect(self.state.rng.standard_normal, own_weight).astype(np.float32)

    def sample_level(self, own_probability: float) -> np.ndarray:
        """Return the [entities] groups of one level, which is the entities' own with `own_probability`."""
        is_own = self.state.sample_bernoulli(own_probability)
        return self.levels[-1 if is_own else self.state.rng.integers(len(self.levels) - 1)]
