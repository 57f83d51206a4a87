"""A ridge regression on the target cell's final state, fitted to the ensemble's validation residuals.

The state holds more information about the raw cells than the pretrained decoder, which serves every task, uses.
"""

from dataclasses import dataclass

import numpy as np

from duckrt.features.linear_models import solve_ridge

MIN_PROBE_ROWS = 200
RIDGE_PENALTY = 3.0  # relative to each dimension's variance
# The states are nearly collinear, and a weak penalty would amplify their shift from the validation to the final fit.
VARIANCE_FLOOR = 3.0
# The out-of-fold R² above which the probe is used at all, and at full weight. Smaller gains reflect one period's
# drift, and are harmful in the next period.
MIN_EXPLAINED_VARIANCE = 0.1
FULL_WEIGHT_EXPLAINED_VARIANCE = 0.25


@dataclass
class LinearProbe:
    center: np.ndarray  # [width]
    weights: np.ndarray  # [width]

    @classmethod
    def fit(
        cls, states: np.ndarray, residuals: np.ndarray, precisions: np.ndarray
    ) -> tuple["LinearProbe | None", np.ndarray]:
        """Return the probe, or None if it does not generalize, and the out-of-fold corrections [rows].

        The rows are in time order, and the two folds are their halves. `precisions` are the row weights.
        """
        row_count = len(residuals)
        if row_count < MIN_PROBE_ROWS:
            return None, np.zeros(row_count)
        precisions = precisions / precisions.mean()
        center = precisions @ states / row_count
        residuals = residuals - precisions @ residuals / row_count
        design = states - center
        penalties = RIDGE_PENALTY * (states.var(0, np.float64) + VARIANCE_FLOOR)

        def fit_weights(rows: slice) -> np.ndarray:
            weighted = design[rows].T * precisions[rows]
            return solve_ridge(weighted @ design[rows], weighted @ residuals[rows], penalties)

        early = slice(row_count // 2)
        late = slice(row_count // 2, None)
        corrections = np.append(design[early] @ fit_weights(late), design[late] @ fit_weights(early))
        explained = 1 - precisions @ (residuals - corrections) ** 2 / (precisions @ residuals**2 + 1e-12)
        shrinkage_weight = np.interp(explained, (MIN_EXPLAINED_VARIANCE, FULL_WEIGHT_EXPLAINED_VARIANCE), (0, 1))
        probe = cls(center, shrinkage_weight * fit_weights(slice(None))) if shrinkage_weight else None
        return probe, shrinkage_weight * corrections

    def predict(self, states: np.ndarray) -> np.ndarray:
        return (states - self.center) @ self.weights
