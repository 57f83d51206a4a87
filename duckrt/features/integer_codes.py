"""Finds integer columns, such as a store number, whose values are categories although their names do not say so."""

from dataclasses import replace

import numpy as np

from duckrt.features.calculator import RawFeatures
from duckrt.features.selection import BinnedTargetMean
from duckrt.features.specs import FeatureSource, FeatureSpec, Transform
from duckrt.schema.model import Schema
from duckrt.schema.types import TypeFamily

MIN_DISTINCT_VALUES = 30  # the trees and the binned means resolve fewer values as numbers
MIN_Z_SCORE = 4.0


def list_code_specs(
    schema: Schema, specs: list[FeatureSpec], raw_features: RawFeatures, labels: np.ndarray
) -> list[FeatureSpec]:
    """Return a category for each integer column among `specs` whose values have effects that no smooth curve gives.

    `labels` [rows] are standardized, and in time order if they have one.
    """
    code_specs = []
    for spec, values in zip(specs, raw_features.numbers.T, strict=True):
        expression = spec.expression
        if spec.source != FeatureSource.OWN or expression is None or expression.transform != Transform.VALUE:
            continue
        is_integer = expression.get_column(schema).family is TypeFamily.INTEGER
        if is_integer and _has_value_effects(values, raw_features.ancestors[spec.path.parent_links], labels):
            code_specs.append(replace(spec, expression=replace(expression, transform=Transform.CATEGORY)))
    return code_specs


def _has_value_effects(values: np.ndarray, owner_ids: np.ndarray, labels: np.ndarray) -> bool:
    """Test whether a value's residuals in the first half of the rows predict those of other owners in the second.

    Rows of the same period, or with the same owner of the cell, would agree for reasons that do not generalize.
    """
    distinct_values, codes = np.unique(values, return_inverse=True)
    if len(distinct_values) < MIN_DISTINCT_VALUES:
        return False
    centered_labels = labels - labels.mean()
    residuals = centered_labels - BinnedTargetMean.fit(values, centered_labels).interpolate_mean(values)
    is_late = np.arange(len(labels)) >= len(labels) // 2
    # [values, early or late, even or odd owner]
    sums = np.bincount(4 * codes + 2 * is_late + owner_ids % 2, residuals, 4 * len(distinct_values)).reshape(-1, 2, 2)
    products = sums[:, 0] * sums[:, 1, ::-1]
    return bool(products.sum() > MIN_Z_SCORE * np.sqrt(np.square(products).sum()))
