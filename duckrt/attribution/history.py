"""The baseline of the history cells, and the attribution of their effects."""

import numpy as np

from duckrt.attribution.descriptions import DescriptionFormatter
from duckrt.attribution.explanation import Attribution
from duckrt.encoding.history_descriptions import describe_history_cells
from duckrt.encoding.history_values import (
    MIN_LAG_COUNT,
    HistoryWindows,
    build_history_values,
)
from duckrt.features.target import SUMMARY_LEVELS, TargetDistribution
from duckrt.model.cells import Cells
from duckrt.model.channels import HISTORY_ROLES, AdditiveScoreChannel, Role

BASELINE_SERIES_COUNT = 32
MAX_BASELINE_LEVEL = 0.9  # the summary of the labels is too coarse to draw from their tail
DISPLAYED_DECIMALS = 4


def set_baseline_history(
    values: np.ndarray,
    cells: Cells,
    origin: np.ndarray,
    windows: HistoryWindows,
    target: TargetDistribution,
    score_values: np.ndarray,
) -> None:
    """Overwrite the history cells in `values` with their mean over series of independent labels, with no season.

    `score_values` [1, VALUE_WIDTH] is the baseline's score cell, and `origin` is as in ContextBatch.
    """
    draws = np.random.default_rng(0).random((BASELINE_SERIES_COUNT, 2 * MIN_LAG_COUNT))
    if target.is_binary:
        labels = (draws < target.positive_rate).astype(np.float64)
    else:
        labels = np.interp(draws.clip(max=MAX_BASELINE_LEVEL), SUMMARY_LEVELS, target.quantiles)
    cell_steps = windows.steps[cells.context[cells.row]]
    is_history = np.isin(cells.role, HISTORY_ROLES)
    for step in np.unique(windows.steps).tolist():
        baseline = HistoryWindows(labels, np.ones(labels.shape), np.full(len(labels), step), windows.window_length)
        history = build_history_values(baseline, target, score_values.repeat(len(labels), 0))
        has_step = cell_steps == step
        values[is_history & has_step] = history.values.mean(0)[origin[is_history & has_step]]
        is_score = has_step & (cells.role == Role.ADDITIVE_SCORE)
        values[is_score, AdditiveScoreChannel.LOG_SCALE] = history.log_scales.mean()


def attribute_history_cells(
    windows: HistoryWindows, effects: np.ndarray, formatter: DescriptionFormatter
) -> Attribution:
    """`effects` [rows] are totals over all the history cells, since those of a cycle hold the entity's level too."""
    levels = describe_history_cells(windows, formatter.extractor.target)[0].labels[:, 0]
    return formatter.describe_label_cells(True, np.round(levels, DISPLAYED_DECIMALS) + 0.0, effects)  # no -0.0
