"""Standardizes numeric values of any magnitude and skew."""

from dataclasses import dataclass

import numpy as np

MAX_Z_SCORE = 8.0
MIN_STD = 1e-3


@dataclass(frozen=True)
class AsinhScaler:
    """The z-score of asinh((value - center) / unit), clipped to ±MAX_Z_SCORE.

    The transform compresses heavy tails. It is monotonic, so it preserves quantiles.
    """

    center: float = 0.0  # the median
    unit: float = 1.0  # the median of the nonzero absolute deviations from `center`
    mean: float = 0.0  # after asinh
    std: float = 1.0  # after asinh

    @classmethod
    def from_values(cls, values: np.ndarray) -> "AsinhScaler":
        """Fit a scaler to the finite elements of `values`."""
        values = values[np.isfinite(values)]
        if not len(values):
            return cls()
        center = float(np.median(values))
        deviations = np.abs(values - center)
        unit = float(np.median(deviations[deviations > 0])) if deviations.any() else abs(center) or 1.0
        transformed = np.arcsinh((values - center) / unit)
        # Without this lower bound, a rare value could exceed MAX_Z_SCORE and be clipped.
        std_without_clipping = float(np.abs(transformed - transformed.mean()).max()) / MAX_Z_SCORE
        std = max(float(transformed.std()), std_without_clipping, MIN_STD)
        return cls(center, unit, float(transformed.mean()), std)

    def __call__(self, values: np.ndarray) -> np.ndarray:
        transformed = np.arcsinh((values - self.center) / self.unit)
        return np.clip((transformed - self.mean) / self.std, -MAX_Z_SCORE, MAX_Z_SCORE)

    def inverse_transform(self, z_scores: np.ndarray) -> np.ndarray:
        transformed = np.clip(z_scores, -MAX_Z_SCORE, MAX_Z_SCORE) * self.std + self.mean
        return np.sinh(transformed) * self.unit + self.center


def standardize_values(values: np.ndarray) -> np.ndarray:
    """Return the z-scores of `values`, which are zeros if `values` are constant."""
    return (values - values.mean()) / (values.std() + 1e-12)
