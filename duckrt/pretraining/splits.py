"""Random train/test splits of a task's labels: short and long histories, new entities, few labels and stale ones."""

from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa

from duckrt.graph.query_rows import QueryRows
from duckrt.tasks.label_tables import TaskLabels
from duckrt.tasks.task import Task, TrainingSplit

# The model generalizes better from many small tasks than from a few large ones.
MAX_TEST_ROW_COUNT = 128
MIN_TEST_ROW_COUNT = 12
# The distribution of the number of training rows. Many tasks have fewer labels than the number that is drawn.
TRAIN_SIZE_PROBABILITIES = {0: 0.01, 15: 0.03, 80: 0.18, 250: 0.11, 700: 0.08, 2700: 0.54, 9000: 0.05}
MIN_POOL_SIZE = 2000  # training rows are drawn from the rows with the smallest hashes, which other splits draw too
TRAIN_LABELS_ONLY_PROBABILITY = 0.15  # that contexts contain only the labels of the training rows
STALE_FILL_IN_PROBABILITY = 0.12  # that all test rows read only the labels available to the earliest one

STALE_FORECAST_PROBABILITY = 0.3
MAX_STALE_WINDOW_COUNT = 16
MAX_TEST_WINDOW_FRACTION = 0.4
SHORT_HISTORY_PROBABILITY = 0.25
MAX_SHORT_WINDOW_COUNT = 14
NEW_ENTITY_PROBABILITY = 0.4  # that new entities are oversampled
NEW_ENTITY_WINDOW_COUNT = 3  # an entity is new for this many windows from its first label
NEW_ENTITY_ODDS = 0.6  # of a test row being a new entity, where they are oversampled


@dataclass
class MinedSplit:
    split: TrainingSplit
    test_labels: pa.ChunkedArray  # of `split.query_rows`


class SplitSampler:
    def __init__(self, task: Task, rng: np.random.Generator) -> None:
        self._task = task
        self._rng = rng
        self._labels: TaskLabels = task.load_labels()
        rows = task.workspace.fetch_arrays(f"SELECT row, time FROM {self._labels.train_table.name} ORDER BY id")
        self._row_ids = rows["row"]  # [labels]
        self._times = rows["time"]

    def sample_split(self) -> MinedSplit | None:
        """Train on some labels before a random point, and test on rows after it. Return None if there are too few."""
        task = self._task
        labels = self._labels
        is_forecast = labels.visibility.is_forecast
        is_stale = self._rng.random() < (STALE_FORECAST_PROBABILITY if is_forecast else STALE_FILL_IN_PROBABILITY)
        is_stale &= not labels.visibility.has_lead_times
        if len(self._times) < MIN_TEST_ROW_COUNT:
            return None
        held_out_ids = self._hold_out_windows(is_stale) if is_forecast else self._hold_out_rows()
        if len(held_out_ids) < MIN_TEST_ROW_COUNT:
            return None
        names = ["row", "time", "row_hash", "label", *["step"] * labels.visibility.has_lead_times]
        test_rows = task.graph.gather_rows(
            labels.train_table.name, self._sample_test_ids(held_out_ids), {name: f"r.{name}" for name in names}
        )
        query_rows = task.build_rows_from_table(labels, test_rows)

        cutoff_time = int(query_rows.cutoff_time.min())
        if task.has_unordered_labels:
            label_count = int(held_out_ids.min())
        else:
            label_count = int(np.searchsorted(labels.train_table.available_times, cutoff_time, "right"))
        if task.has_unordered_labels or is_stale:
            query_rows = _limit_visibility(query_rows, label_count, cutoff_time, is_forecast)
        split = self._subsample(task.build_training_split(labels, label_count, cutoff_time, query_rows))
        return MinedSplit(split, test_rows["label"])

    def _hold_out_rows(self) -> np.ndarray:
        """Return the ids of a fill-in's labels just before a random point in time, or of the last unordered ones."""
        rng = self._rng
        ids = np.argsort(self._times, kind="stable")
        if not self._task.has_unordered_labels:
            ids = ids[: round(len(ids) * min(rng.uniform(0.4, 1.2), 1))]
        count = min(len(ids) * rng.uniform(0.2, 0.4), max(4 * MAX_TEST_ROW_COUNT, len(ids) * rng.uniform(0, 0.1)))
        return ids[len(ids) - int(count) :]

    def _hold_out_windows(self, is_stale: bool) -> np.ndarray:
        """Return the ids of a forecast's labels in some successive windows."""
        rng = self._rng
        anchors, label_counts = np.unique(self._times, return_counts=True)
        if is_stale:
            window_count = np.exp(rng.uniform(np.log(2), np.log(MAX_STALE_WINDOW_COUNT)))
        else:
            window_count = max(rng.uniform(1, 5), 1 + MAX_TEST_ROW_COUNT / np.median(label_counts))
        window_count = max(int(min(window_count, MAX_TEST_WINDOW_FRACTION * len(anchors))), 1)
        if rng.random() < SHORT_HISTORY_PROBABILITY:
            first_index = int(rng.integers(2, MAX_SHORT_WINDOW_COUNT + 1))
        else:
            first_index = round(len(anchors) * rng.uniform(0.4, 1.2))
        first_index = min(first_index, len(anchors) - window_count)
        return np.flatnonzero(np.isin(self._times, anchors[first_index : first_index + window_count]))

    def _sample_test_ids(self, ids: np.ndarray) -> np.ndarray:
        """Return a sorted sample of `ids`. Its weights never depend on the labels, so it biases no prediction."""
        weights = np.ones(len(ids))
        if self._labels.visibility.is_forecast and self._rng.random() < NEW_ENTITY_PROBABILITY:
            anchors = np.unique(self._times)
            first_times = np.full(self._row_ids.max() + 1, anchors[-1])
            np.minimum.at(first_times, self._row_ids, self._times)
            ages = anchors.searchsorted(self._times[ids]) - anchors.searchsorted(first_times[self._row_ids[ids]])
            is_new = ages < NEW_ENTITY_WINDOW_COUNT
            weights[is_new] = max(NEW_ENTITY_ODDS * (~is_new).sum() / max(is_new.sum(), 1), 1)
        count = min(len(ids), MAX_TEST_ROW_COUNT)
        return np.sort(self._rng.choice(ids, count, replace=False, p=weights / weights.sum()))

    def _subsample(self, split: TrainingSplit) -> TrainingSplit:
        """Keep a random number of the training rows, and sometimes hide all other labels from the contexts."""
        rng = self._rng
        nominal_size = rng.choice(list(TRAIN_SIZE_PROBABILITIES), p=list(TRAIN_SIZE_PROBABILITIES.values()))
        train_size = int(nominal_size * rng.uniform(0.75, 1.3))
        pool = np.argsort(split.train_rows.row_hash, kind="stable")[: max(train_size, MIN_POOL_SIZE)]
        split = split.take(np.sort(rng.permutation(pool)[:train_size]))
        if rng.random() >= TRAIN_LABELS_ONLY_PROBABILITY or split.visibility.has_lead_times:
            return split
        workspace = self._task.workspace
        table_name = workspace.allocate_table_name("train_labels")
        workspace.create_table(
            table_name,
            f"FROM {self._labels.context_table.name} SEMI JOIN train_rows USING (row, time)",
            train_rows={"row": split.train_rows.row_id, "time": split.train_rows.time},
        )
        return replace(split, visibility=replace(split.visibility, label_table=table_name))


def _limit_visibility(rows: QueryRows, label_count: int, cutoff_time: int, is_forecast: bool) -> QueryRows:
    """Limit `rows` to the first `label_count` labels, and in a forecast also to the data up to `cutoff_time`."""
    rows = replace(rows, visible_label_count=np.minimum(rows.visible_label_count, label_count))
    if not is_forecast:
        return rows
    return replace(
        rows,
        cutoff_time=np.minimum(rows.cutoff_time, cutoff_time),
        reference_time=np.minimum(rows.reference_time, cutoff_time),
    )
