"""The two baselines of a forecast that repeat one past window: the latest, and the same window one cycle earlier."""

import numpy as np

from duckrt.common.cycles import list_cycles
from duckrt.graph.query_rows import QueryRows
from duckrt.heads.predictions import Predictions
from duckrt.tasks.forecast import ForecastTask

LAST_WINDOW_METHOD = "last_window"
SEASONAL_NAIVE_METHOD = "seasonal_naive"
NAIVE_METHODS = (LAST_WINDOW_METHOD, SEASONAL_NAIVE_METHOD)
MAX_PANEL_CELLS = 20_000_000
LABEL_WEIGHT = 0.5  # of a repeated binary label against the constant, so that its log loss is finite


def predict_naive(
    task: ForecastTask, query_rows: QueryRows, own_past: Predictions, constant: Predictions
) -> dict[str, Predictions]:
    """A row with no label one cycle earlier repeats the latest window, and one with none there either, `own_past`."""
    last_labels, seasonal_labels = _fetch_repeated_labels(task, query_rows)
    seasonal_labels = np.where(np.isnan(seasonal_labels), last_labels, seasonal_labels)
    predictions = {}
    for method, labels in zip(NAIVE_METHODS, (last_labels, seasonal_labels), strict=True):
        if "probability" in own_past:
            columns = {"probability": LABEL_WEIGHT * labels + (1 - LABEL_WEIGHT) * constant["probability"]}
        else:
            # The interval is that of the row's own history, around the repeated label.
            columns = {name: labels + own_past[name] - own_past["median"] for name in ("lower", "upper")}
            columns |= {"prediction": labels, "median": labels}
        predictions[method] = own_past | {
            name: np.where(np.isnan(labels), own_past[name], values) for name, values in columns.items()
        }
    return predictions


def _fetch_repeated_labels(task: ForecastTask, query_rows: QueryRows) -> np.ndarray:
    """[2, rows]: the label of the latest window, and that of the shortest calendar cycle before the target window."""
    steps = task.get_steps(query_rows)
    source = task.create_series_source(int(steps.max()))
    cycles = list_cycles(source.window_length, source.window_count * source.window_length)
    entity_ids, entity_indices = np.unique(query_rows.row_id, return_inverse=True)
    labels = np.full((2, len(query_rows)), np.nan)
    panel_size = MAX_PANEL_CELLS // source.window_count
    for start in range(0, len(entity_ids), panel_size):
        panel = source.fetch_panel(entity_ids[start : start + panel_size])
        indices = np.flatnonzero((entity_indices >= start) & (entity_indices < start + panel_size))
        rows = panel.build_step_rows(entity_indices[indices] - start, steps[indices])
        labels[0, indices] = panel.values[rows.entity, -1]
        if cycles:
            labels[1, indices] = panel.take_previous_cycle(panel.values, rows, cycles[0])
    return labels
