"""The baselines that need no model: a constant for all rows, each row's own label history, and the naive ones."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from scipy import sparse

from duckrt.common.ragged import concatenate_ranges
from duckrt.common.sorted_keys import pack_keys
from duckrt.common.timestamps import MICROS_PER_DAY
from duckrt.evaluation.label_values import flatten_labels
from duckrt.evaluation.naive import predict_naive
from duckrt.features.calculator import FeatureCalculator
from duckrt.features.history import RowHistory
from duckrt.graph.join_paths import JoinPath
from duckrt.graph.nodes import to_float_array, to_int_array
from duckrt.graph.profile import DEFAULT_TIME_UNIT, DatabaseProfile
from duckrt.graph.query_rows import QueryRows, VisibilityRules
from duckrt.heads.predictions import Predictions, build_ranking_predictions
from duckrt.pipeline.predict import EstimatorBatch
from duckrt.tasks.forecast import ForecastTask
from duckrt.tasks.query import TaskType
from duckrt.tasks.survival import SurvivalTask
from duckrt.tasks.task import Task

OWN_PAST_METHOD = "own_past"
CONSTANT_METHOD = "constant"
MAX_HISTORY_LENGTH = 64  # the latest labels of an entity that `own_past` reads


def _build_history_path(task: Task) -> JoinPath:
    """Return the path to a row's label history.

    A row that has only one label uses the labels of its first parent's children: a ticket uses its customer's tickets.
    """
    query = task.query
    links = task.graph.schema.get_links_from(query.target_table)
    if (query.forecast and not query.anchor_column) or not links:
        return JoinPath()
    return JoinPath((links[0].index,), (links[0].index,))


def _gather_padded_labels(history: RowHistory) -> tuple[np.ndarray, np.ndarray]:
    """Return the labels, [max length, rows], padded with NaN, and the length of each history, [rows]."""
    lengths = history.end - history.start
    indices = history.start + np.arange(lengths.max(initial=1))[:, None]
    return history.take_visible(to_float_array(history.rows["label"]), indices), lengths


class BaselineEstimator:
    def __init__(self, task: Task, train_labels: pa.ChunkedArray, k: int, level: float) -> None:
        """Fit the constant on `train_labels`. It is also the `own_past` prediction of a row with no history."""
        query = task.query
        self.task = task
        self.k = k if query.task_type is TaskType.RANKING else 1
        self.quantile_levels = {"median": 0.5, "lower": (1 - level) / 2, "upper": (1 + level) / 2}
        self.step_offset_days = 0.0
        if query.predicts_time and query.horizon:
            # The history holds labels of step 1, and the dates of a later step are whole horizons later.
            self.step_offset_days = (task.step - 1) * query.horizon.micros / MICROS_PER_DAY
        if query.task_type in (TaskType.MULTICLASS, TaskType.RANKING):
            _, items = flatten_labels(task, train_labels)
            counts = pa.Table.from_struct_array(items.value_counts())
            sorted_counts = counts.sort_by([("counts", "descending"), ("values", "ascending")])
            self.items_by_popularity = sorted_counts["values"].chunk(0)
        else:
            values = to_float_array(train_labels)
            self.quantiles = {name: np.quantile(values, quantile) for name, quantile in self.quantile_levels.items()}
            self.mean = values.mean()

    def predict(self, batch: EstimatorBatch) -> dict[str, Predictions]:
        """Return the predictions of each baseline for the query rows of `batch`."""
        return self.predict_rows(batch.context.visibility, batch.query_rows)

    def predict_rows(self, visibility: VisibilityRules, query_rows: QueryRows) -> dict[str, Predictions]:
        profile = DatabaseProfile([], DEFAULT_TIME_UNIT)  # a label history reads no column statistics
        calculator = FeatureCalculator(self.task.graph, profile, visibility, query_rows)
        history = calculator.fetch_label_history(_build_history_path(self.task))
        history.start = np.maximum(history.start, history.end - MAX_HISTORY_LENGTH)
        empty_history = RowHistory(history.rows.slice(0, 0), history.end, history.end)
        own_past = self._predict_from_history(history)
        constant = self._predict_from_history(empty_history)
        predictions = {OWN_PAST_METHOD: own_past, CONSTANT_METHOD: constant}
        task = self.task
        if isinstance(task, ForecastTask) and not isinstance(task, SurvivalTask) and task.query.has_series:
            predictions |= predict_naive(task, query_rows, own_past, constant)
        return predictions

    def _predict_from_history(self, history: RowHistory) -> Predictions:
        if self.task.query.task_type is TaskType.BINARY:
            return self._predict_probabilities(history)
        if self.task.query.task_type is TaskType.REGRESSION:
            return self._predict_values(history)
        return self._predict_items(history)

    def _predict_probabilities(self, history: RowHistory) -> Predictions:
        labels, lengths = _gather_padded_labels(history)
        # The constant is one pseudo-observation, so that a short history does not give 0 or 1.
        probability = (np.nansum(labels, 0) + self.mean) / (lengths + 1)
        return {"query_index": np.arange(len(lengths)), "probability": probability}

    def _predict_values(self, history: RowHistory) -> Predictions:
        labels, lengths = _gather_padded_labels(history)
        sorted_labels = np.sort(labels, 0)  # NaN sorts last
        query_index = np.arange(len(lengths))
        mean = np.where(lengths > 0, np.nansum(labels, 0) / np.maximum(lengths, 1), self.mean)
        predictions = {"query_index": query_index, "prediction": mean + self.step_offset_days}
        for name, level in self.quantile_levels.items():
            position = level * np.maximum(lengths - 1, 0)
            lower = sorted_labels[np.floor(position).astype(int), query_index]
            upper = sorted_labels[np.ceil(position).astype(int), query_index]
            quantile = lower + (upper - lower) * (position % 1)
            predictions[name] = np.where(lengths > 0, quantile, self.quantiles[name]) + self.step_offset_days
        return predictions

    def _predict_items(self, history: RowHistory) -> Predictions:
        """Rank classes or items by their count in the row's history, and then by global popularity."""
        label_indices, items = flatten_labels(self.task, history.rows["label"])
        vocabulary = pc.unique(pa.concat_arrays([self.items_by_popularity, items]))
        lengths = history.end - history.start
        label_count = len(history.rows)
        query_index = np.arange(len(lengths))
        row_label_coordinates = (np.repeat(query_index, lengths), concatenate_ranges(history.start, lengths))
        label_item_coordinates = (label_indices, to_int_array(pc.index_in(items, vocabulary)))
        row_labels = sparse.csr_array((np.ones(lengths.sum()), row_label_coordinates), (len(lengths), label_count))
        label_items = sparse.csr_array((np.ones(len(items)), label_item_coordinates), (label_count, len(vocabulary)))
        item_counts = row_labels @ label_items  # [rows, vocabulary]
        item_counts.sort_indices()
        keys = pack_keys(np.repeat(query_index, np.diff(item_counts.indptr)), item_counts.indices)
        popular_codes = np.arange(min(self.k, len(self.items_by_popularity)))
        fallback_keys = pack_keys(query_index[:, None], popular_codes).ravel()
        return build_ranking_predictions(vocabulary, keys, item_counts.data, fallback_keys, self.k)
