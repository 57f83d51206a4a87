"""The arithmetic of attribution. Each row of a result depends only on the same row of the inputs."""

from collections.abc import Callable

import numpy as np

INTEGRATION_POINTS = np.array([1, 3, 5]) / 6  # the midpoint rule
FINITE_DIFFERENCE_STEP = 0.01  # the inputs are logits, standardized labels and normalized states
# Terms whose sum is below this fraction of their absolute sum mostly cancel, so they give no reliable scale.
CANCELLATION_FRACTION = 0.03
MIN_DENOMINATOR = 1e-300


def compute_mean_gradients(
    score: Callable[[np.ndarray], np.ndarray], inputs: np.ndarray, baseline: np.ndarray
) -> np.ndarray:
    """The gradient of `score`, averaged along the line from `baseline` to `inputs`. All arrays are [rows, inputs]."""
    differences = np.zeros(inputs.shape)
    for fraction in INTEGRATION_POINTS:
        point = baseline + fraction * (inputs - baseline)
        point_score = score(point)
        for column in range(inputs.shape[1]):
            point[:, column] += FINITE_DIFFERENCE_STEP
            differences[:, column] += score(point) - point_score
            point[:, column] -= FINITE_DIFFERENCE_STEP
    return differences / FINITE_DIFFERENCE_STEP / len(INTEGRATION_POINTS)


def adjust_to_total(effects: np.ndarray, total: np.ndarray) -> np.ndarray:
    """Make each row of `effects` sum to `total`, dividing the residual in proportion to the absolute effects."""
    magnitudes = np.abs(effects)
    residual = total - effects.sum(1)
    return effects + magnitudes * (residual / np.maximum(magnitudes.sum(1), MIN_DENOMINATOR))[:, None]


def distribute_effect(total: np.ndarray, terms: np.ndarray) -> np.ndarray:
    """Divide the effect of a sum, [rows], among its `terms`, [rows, terms]."""
    sums = terms.sum(1)
    damping = CANCELLATION_FRACTION * np.abs(terms).sum(1) + 1e-9
    return adjust_to_total(terms * (total * sums / (sums**2 + damping**2))[:, None], total)
