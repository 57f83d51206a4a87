"""Typical values. They come from the fit, so they do not depend on which rows are predicted."""

import numpy as np

from duckrt.features.basis import KNOT_LEVELS
from duckrt.features.specs import FeatureSpec
from duckrt.features.target import TargetDistribution
from duckrt.graph.profile import ColumnKind, DatabaseProfile
from duckrt.heads.scalar import ScalarEstimator
from duckrt.schema.model import Column, Table
from duckrt.schema.types import NUMERIC_FAMILIES, TypeFamily

MEDIAN_KNOT = int(np.abs(KNOT_LEVELS - 0.5).argmin())


def list_feature_medians(estimator: ScalarEstimator) -> list[float]:
    """Each feature's median over the training rows that have a value."""
    additive = estimator.target_statistics.additive
    return additive.knots[:, MEDIAN_KNOT].tolist() if additive else [np.nan] * len(estimator.extractor.features)


def get_feature_medians(estimator: ScalarEstimator) -> dict[FeatureSpec, float]:
    specs = [feature.spec for feature in estimator.extractor.features]
    return dict(zip(specs, list_feature_medians(estimator), strict=True))


def get_typical_label(target: TargetDistribution) -> float:
    return target.positive_rate if target.is_binary else target.scale.center


def format_typical_cell(profile: DatabaseProfile, table: Table, column: Column) -> str | None:
    """A number's median or a category's mode. Dates and free text have no typical value."""
    column_profile = profile.tables[table.index].columns.get(column.index)
    if column_profile is None:
        return None
    if column_profile.kind == ColumnKind.CATEGORY and column_profile.frequent_values:
        mode = column_profile.frequent_values[0]
        return column_profile.spellings.get(mode, mode) if isinstance(mode, str) else f"{mode:.0f}"
    if column_profile.kind != ColumnKind.NUMBER:
        return None
    median = column_profile.scale.center
    if column.family is TypeFamily.BOOLEAN:
        return "true" if median > 0.5 else "false"
    return f"{median:.12g}" if column.family in NUMERIC_FAMILIES else None
