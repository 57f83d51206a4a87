"""Which member describes a group of attributions: the one with the largest effect times preference.

A preference is 1 for a plain fact, and less for one that says little to a reader. It changes no effect.
"""

import numpy as np

from duckrt.features.specs import INDICATOR_TRANSFORMS, FeatureSource, FeatureSpec, Statistic

ABSENCE_PREFERENCE = 0.05  # a missing value, or a category that did not occur
ZERO_COUNT_PREFERENCE = 0.3
TYPICAL_VALUE_PREFERENCE = 0.1  # the value equals the typical one
UNKNOWN_TYPICAL_PREFERENCE = 0.3
INDIRECT_PREFERENCE = 0.3  # a past outcome, or a cell of one related row
OBSCURE_PREFERENCE = 0.05  # a statistic that needs an explanation itself
_PREFERENCES_BY_STATISTIC: dict[str, float] = {
    **dict.fromkeys((Statistic.RATE, Statistic.TENURE, Statistic.OVERDUE, Statistic.TREND), INDIRECT_PREFERENCE),
    **dict.fromkeys((Statistic.MINIMUM, Statistic.MAXIMUM, Statistic.MEDIAN, Statistic.STD), OBSCURE_PREFERENCE),
    Statistic.DECAYED_MEAN: INDIRECT_PREFERENCE,
}


def compute_value_preferences(values: np.ndarray, typical: np.ndarray | float) -> np.ndarray:
    """[predictions]. `typical` is NaN where it is unknown."""
    conditions = [np.isnan(values), values == typical, np.broadcast_to(np.isnan(typical), values.shape)]
    return np.select(conditions, [ABSENCE_PREFERENCE, TYPICAL_VALUE_PREFERENCE, UNKNOWN_TYPICAL_PREFERENCE], 1.0)


def compute_feature_preferences(spec: FeatureSpec, values: np.ndarray, typical: float) -> np.ndarray:
    """[predictions]"""
    preferences = compute_value_preferences(values, typical) * _PREFERENCES_BY_STATISTIC.get(spec.statistic, 1.0)
    if spec.source == FeatureSource.LABELS:
        return preferences * INDIRECT_PREFERENCE
    if spec.source != FeatureSource.EVENTS:
        return preferences
    if spec.expression and spec.expression.transform in INDICATOR_TRANSFORMS:
        return np.where(values == 0, preferences * ABSENCE_PREFERENCE, preferences)
    if spec.statistic == Statistic.COUNT:
        return np.where(values == 0, preferences * ZERO_COUNT_PREFERENCE, preferences)
    return preferences
