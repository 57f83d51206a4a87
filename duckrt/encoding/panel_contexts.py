"""Builds contexts from a panel alone, with no sampled rows: for the later steps of a forecast, and for pretraining."""

from collections.abc import Sequence

import numpy as np

from duckrt.encoding.cell_values import build_base_rate_values, stack_channels
from duckrt.encoding.history_values import (
    HistoryWindows,
    build_history_values,
    count_lags,
    estimate_labels,
)
from duckrt.features.target import TargetDistribution, logit
from duckrt.model.cells import Cells, CellType
from duckrt.model.channels import AdditiveScoreChannel, Role, encode_sample_size
from duckrt.model.config import ModelConfig

NAIVE_HALF_WIDTH = 0.15  # of the interval from P10 to P90, in standardized labels
MIN_NAIVE_PROBABILITY = 0.02

_TARGET_ROW, _ENTITY_ROW, _HISTORY_ROW = _ROWS = range(3)


def take_lags(matrix: np.ndarray, entities: np.ndarray, origins: np.ndarray, window_length: float) -> np.ndarray:
    """[rows, lags]: the windows of `matrix` [entities, windows] before each of `origins`, from the latest back."""
    windows = origins[:, None] - 1 - np.arange(min(count_lags(window_length), max(origins.max(), 1)))
    return np.where(windows >= 0, matrix[entities[:, None], windows.clip(0)], np.nan)


def build_naive_score_values(windows: HistoryWindows, target: TargetDistribution) -> np.ndarray:
    """[rows, VALUE_WIDTH]: score cells with each entity's own level, in place of an additive model's prediction."""
    estimates = estimate_labels(windows.own, target)
    channels: dict[int, np.ndarray | float] = {AdditiveScoreChannel.SAMPLE_SIZE: encode_sample_size(0)}
    if target.is_binary:
        scores = logit(np.clip(estimates, MIN_NAIVE_PROBABILITY, 1 - MIN_NAIVE_PROBABILITY))
        channels[AdditiveScoreChannel.SCORE] = scores / 2
        channels[AdditiveScoreChannel.P10] = (scores - logit(target.positive_rate)) / 2
        channels[AdditiveScoreChannel.POSITIVE_RATE] = np.tanh(scores / 2)
    else:
        scores = target.standardize(estimates)
        channels[AdditiveScoreChannel.SCORE] = scores
        channels[AdditiveScoreChannel.P10] = scores - NAIVE_HALF_WIDTH
        channels[AdditiveScoreChannel.MEDIAN] = scores
        channels[AdditiveScoreChannel.P90] = scores + NAIVE_HALF_WIDTH
    return stack_channels(len(estimates), channels)


def build_panel_cells(
    windows: HistoryWindows,
    target: TargetDistribution,
    config: ModelConfig,
    score_values: np.ndarray,
    feature_cells: Sequence[tuple[Role, np.ndarray]] = (),
) -> Cells:
    """Lay the cells out as `build_builtin_contexts` does. The entity's row has one cell, with no value."""
    history = build_history_values(windows, target, score_values)
    context_count = len(score_values)
    zeros = stack_channels(context_count, {})
    score_values = score_values.copy()
    score_values[:, AdditiveScoreChannel.LOG_SCALE] = history.log_scales
    base_rate_values = build_base_rate_values(target, np.zeros(context_count))
    evidence = [(Role.BASE_RATE, base_rate_values), (Role.ADDITIVE_SCORE, score_values), *feature_cells]
    # (row, column, type, role, values) for each cell of a context
    layout = [(_TARGET_ROW, 0, CellType.BOOLEAN if target.is_binary else CellType.NUMBER, Role.TARGET, zeros)]
    layout += [(_TARGET_ROW, index, CellType.NUMBER, *cell) for index, cell in enumerate(evidence, 1)]
    layout.append((_ENTITY_ROW, len(layout), CellType.DATETIME, Role.ANCESTOR, zeros))
    column_count = len(layout)
    history_cells = zip(history.roles, history.values.swapaxes(0, 1), strict=True)
    layout += [(_HISTORY_ROW, 0, CellType.DATETIME, *cell) for cell in history_cells]

    values = np.zeros((context_count, len(layout), config.value_width), np.float32)
    for index, (*_, cell_values) in enumerate(layout):
        values[:, index, : cell_values.shape[1]] = cell_values
    is_present = np.pad(history.is_present, ((0, 0), (column_count, 0)), constant_values=True)
    contexts, slots = np.nonzero(is_present)
    rows, columns, types, roles = np.array([cell[:-1] for cell in layout], np.int32)[slots].T
    first_rows = len(_ROWS) * np.arange(context_count)
    edges = first_rows[:, None, None] + np.array([[_TARGET_ROW, _ENTITY_ROW], [_HISTORY_ROW, _ENTITY_ROW]])
    return Cells(
        type=types,
        value=np.nan_to_num(values[is_present], copy=False),
        text=np.zeros(len(slots), np.int32),
        column=columns,
        role=roles,
        masked=slots == 0,
        row=first_rows[contexts] + rows,
        context=np.repeat(np.arange(context_count), len(_ROWS)),
        edges=edges.reshape(-1, 2),
        targets=np.flatnonzero(slots == 0),
        names=np.zeros((column_count, config.d_text * config.reads_names), np.float32),
        texts=np.zeros((0, config.d_text), np.float32),
    )
