"""The features that the series model borrows from the one-step relational model."""

from dataclasses import replace

import numpy as np

from duckrt.encoding.context import EncodingContext
from duckrt.encoding.extractor import FeatureExtractor
from duckrt.features.selection import select_features
from duckrt.features.specs import FeatureSource, FeatureSpec
from duckrt.graph.join_paths import JoinPath
from duckrt.graph.query_rows import QueryRows

MAX_CANDIDATES = 24
MAX_SELECTED = 10
MIN_EXPLAINED_VARIANCE = 0.002  # of the linear model's residual


def list_candidate_specs(extractor: FeatureExtractor) -> list[FeatureSpec]:
    """Omit what the series already gives, and text, whose encoders have seen the training labels."""
    return [
        spec
        for spec in (feature.spec for feature in extractor.features)
        if not (spec.is_text or spec.source == FeatureSource.CALENDAR)
        and (spec.source, spec.path) != (FeatureSource.LABELS, JoinPath())
    ][:MAX_CANDIDATES]


def shift_to_step(spec: FeatureSpec, step: int) -> FeatureSpec:
    """A feature of planned dates follows the target window. All others describe the origin."""
    return spec if spec.planned_column is None else replace(spec, window=spec.window + step - 1)


def compute_relational_features(
    extractor: FeatureExtractor,
    context: EncodingContext,
    specs: list[FeatureSpec],
    origin_rows: QueryRows,
    origin_indices: np.ndarray,
    steps: np.ndarray,
) -> np.ndarray:
    """[rows, specs]. Row i is the forecast of `steps[i]` from `origin_rows[origin_indices[i]]`."""
    if not specs:
        return np.zeros((len(steps), 0), np.float32)
    distinct_steps, step_indices = np.unique(steps, return_inverse=True)
    columns: dict[FeatureSpec, int] = {}
    column_indices = np.array(  # [distinct steps, specs]
        [
            [columns.setdefault(shift_to_step(spec, step), len(columns)) for spec in specs]
            for step in distinct_steps.tolist()
        ]
    )
    numbers = extractor.compute_raw_features(context, origin_rows, list(columns)).numbers
    return numbers[origin_indices[:, None], column_indices[step_indices]]


def select_relational_features(features: np.ndarray, residuals: np.ndarray) -> list[int]:
    """Return the indices of the columns of `features` [rows, specs] that explain some of `residuals`."""
    if not features.size:
        return []
    selected, binned_means = select_features(features, residuals, MAX_SELECTED, 0)
    return [index for index in selected if binned_means[index].explained_variance > MIN_EXPLAINED_VARIANCE]
