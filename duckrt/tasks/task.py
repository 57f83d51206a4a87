"""The interface of all query types: label tables, query rows, and the training splits that may predict those rows."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, TypeAlias

import numpy as np
import pyarrow as pa

from duckrt.common.timestamps import MAX_TIMESTAMP, MICROS_PER_DAY
from duckrt.graph.nodes import Graph, get_node_table_name, to_float_array, to_int_array
from duckrt.graph.query_rows import QueryRows, VisibilityRules, build_label_hash_sql
from duckrt.schema.types import TypeFamily, get_type_family
from duckrt.tasks.fit_times import find_fit_cutoff_times
from duckrt.tasks.label_tables import TaskLabels
from duckrt.tasks.query import PredictionQuery, TaskType

if TYPE_CHECKING:
    from duckrt.tasks.series_source import SeriesSource

MAX_TRAIN_ROWS = 24_000
MIN_MINORITY_FRACTION = 0.25  # the majority class is downsampled until the minority class has this fraction
DOWNSAMPLING_MARGIN = 0.8  # downsampling is skipped above this multiple of MIN_MINORITY_FRACTION
MAX_RECENCY_HALF_LIVES = 6  # the most half-lives of the sampling weight between the first label and the last
MAX_AGGREGATED_VALUES = 1_000_000  # DuckDB's limit on n in min(value, n)
MAX_DAY_OFFSET = 1e6  # keeps a predicted timestamp within int64


@dataclass(frozen=True)
class LabelPool:
    """All the labels that a training set was sampled from."""

    sql: str  # selects (row, time, label)
    max_sample_size: int  # a larger sample would add no labels, or only those of a downsampled class
    draw_split: Callable[[int], "TrainingSplit"]  # samples the given number of labels


# Query rows, with the labels that they may read. Exit drops the label tables, which bounds the workspace's memory.
QueryGroup: TypeAlias = AbstractContextManager[tuple[TaskLabels, QueryRows]]


@dataclass
class TrainingSplit:
    """The training set of one estimator, and the query rows that this estimator predicts."""

    cutoff_time: int  # the fit reads nothing after this time
    train_rows: QueryRows  # in the order in which their labels became available
    labels: pa.ChunkedArray  # [train rows]
    query_rows: QueryRows
    visibility: VisibilityRules  # `visibility.label_table` is the label table of this split
    last_label_time: int = -MAX_TIMESTAMP  # when the last label became available
    logit_offset: float = 0.0  # the log odds of true in `labels`, minus the log odds before downsampling
    # The same split with its majority class downsampled, for estimators that correct for `logit_offset`.
    downsampled: "TrainingSplit | None" = None
    label_pool: LabelPool | None = None  # None unless the fit may read more labels than `labels`

    @property
    def is_time_ordered(self) -> bool:
        """Whether the training rows have more than one time."""
        return bool(len(self.train_rows) and self.train_rows.time.min() < self.train_rows.time.max())

    def take(self, indices: np.ndarray) -> "TrainingSplit":
        """Return the split with only the training rows at `indices`."""
        labels = self.labels.take(indices)
        return replace(self, train_rows=self.train_rows[indices], labels=labels, downsampled=None, label_pool=None)


class Task(ABC):
    """A prediction query at one anchor and one forecast step."""

    anchor: int | None  # `requested_anchor`, or for a forecast without one, the end of the data
    final_fit_time: int  # the cutoff time of a row at the anchor, or of a row after all labels
    has_unordered_labels = False  # label ids are in hash order, not time order, and query rows read all labels
    rows_per_entity = 1  # the number of rows that `expand_rows` returns for each of its rows
    series: "SeriesSource | None" = None  # set if the series model may predict this task, at all its steps

    def __init__(self, query: PredictionQuery, graph: Graph, seed: int, anchor: int | None, step: int = 1) -> None:
        self.query = query
        self.graph = graph
        self.workspace = graph.workspace
        self.seed = seed
        self.requested_anchor = anchor
        self.step = step
        self.entity_table = get_node_table_name(query.target_table)
        self._labels: TaskLabels | None = None

    @abstractmethod
    def _create_labels(self) -> TaskLabels:
        """Create the label tables, with no fold held out."""

    @abstractmethod
    def select_query_rows(self, labels: TaskLabels, row_filter: str | None = None) -> QueryRows:
        """Return the rows to predict, in time order.

        `row_filter` is an SQL predicate on `entity_table`. It replaces the selection that the call's arguments make.
        """

    @abstractmethod
    def build_rows(self, labels: TaskLabels, row_id: np.ndarray, time: np.ndarray, row_hash: np.ndarray) -> QueryRows:
        """Add the point-in-time limits to rows of `entity_table`."""

    @abstractmethod
    def get_as_of_times(self, rows: QueryRows) -> np.ndarray:
        """Return the `as_of` result column, with MAX_TIMESTAMP for NULL."""

    @property
    def shared_anchor(self) -> int | None:
        """The anchor, unless each row has its own. Rows at this time get a fit on every label available to them."""
        return self.anchor

    def expand_rows(self, rows: QueryRows) -> QueryRows:
        """Repeat each of `rows` for every step that this task predicts."""
        return rows

    def get_steps(self, rows: QueryRows) -> np.ndarray:
        """Return the `step` result column."""
        return np.full(len(rows), self.step)

    def get_fit_times(self, rows: QueryRows) -> np.ndarray:
        """Return, for each of `rows`, the latest time whose labels its estimator may have read."""
        return rows.cutoff_time

    def find_maturity_time(self) -> int | None:
        """Return the time after which rows have only their quick outcomes as labels, or None if there is no bias."""
        return None

    def build_predictions(self, rows: QueryRows, columns: dict[str, np.ndarray], level: float) -> dict[str, np.ndarray]:
        """Convert an estimator's `columns` for `rows` to the task's. `level` is the coverage of an interval."""
        return columns

    def get_stored_cutoff_time(self, split: TrainingSplit) -> int:
        """Return the earliest cutoff time at which a stored fit of `split` may predict."""
        return split.cutoff_time

    def load_labels(self) -> TaskLabels:
        """Return all the labels. Their tables are created by the first call, and exist until `drop_labels`."""
        if self._labels is None:
            self._labels = self._create_labels()
        return self._labels

    def drop_labels(self) -> None:
        if self._labels is not None:
            self._labels.drop_tables(self.workspace)
            self._labels = None

    def list_query_groups(self, row_filter: str | None = None) -> list[QueryGroup]:
        """Return the non-empty groups of query rows. Each is entered once, and several may be open at a time."""
        labels = self.load_labels()
        query_rows = self.select_query_rows(labels, row_filter)
        if not len(query_rows):
            self.drop_labels()
            return []
        return [self._open_query_group(labels, query_rows)]

    @contextmanager
    def _open_query_group(self, labels: TaskLabels, query_rows: QueryRows) -> Iterator[tuple[TaskLabels, QueryRows]]:
        yield labels, query_rows
        self.drop_labels()

    def list_splits(self, labels: TaskLabels, query_rows: QueryRows) -> list[Callable[[], TrainingSplit]]:
        """Partition `query_rows` into splits, so that no row is predicted by a fit on labels after its cutoff time.

        Returns a function that builds each split, so that only the running fits hold their training rows.
        """
        available_times = labels.train_table.available_times
        if self.has_unordered_labels:
            return [partial(self.build_training_split, labels, len(available_times), self.final_fit_time, query_rows)]
        fit_cutoffs = self.get_fit_times(query_rows).copy()  # [query rows]
        has_own_time = fit_cutoffs != self.shared_anchor
        fit_cutoffs[has_own_time] = find_fit_cutoff_times(self.workspace, labels.train_table, fit_cutoffs[has_own_time])
        splits: list[Callable[[], TrainingSplit]] = []
        for cutoff_time in np.unique(fit_cutoffs).tolist():
            label_count = int(labels.train_table.count_available(cutoff_time))
            rows = query_rows[fit_cutoffs == cutoff_time]
            splits.append(partial(self.build_training_split, labels, label_count, cutoff_time, rows))
        return splits

    def build_final_split(self, labels: TaskLabels) -> TrainingSplit:
        """Return the split that a row at `final_fit_time` would get, with no query rows."""
        zero = np.zeros(1, np.int64)
        placeholder = self.build_rows(labels, zero, np.array([self.final_fit_time]), zero)
        return replace(self.list_splits(labels, placeholder)[0](), query_rows=placeholder[:0])

    def build_training_split(
        self, labels: TaskLabels, label_count: int, cutoff_time: int, query_rows: QueryRows
    ) -> TrainingSplit:
        """Sample up to MAX_TRAIN_ROWS of the first `label_count` labels, with recency weights if they are ordered."""
        last_label_time = int(labels.train_table.available_times[:label_count].max(initial=-MAX_TIMESTAMP))
        all_labels_sql = f"SELECT row, time, label FROM {labels.train_table.name} WHERE id < {label_count}"

        def fetch_split(sample_sql: str, max_sample_size: int) -> TrainingSplit:
            sample = self.workspace.fetch_arrow(f"FROM ({sample_sql}) ORDER BY id")
            train_rows = self.build_rows_from_table(labels, sample)
            if self.has_unordered_labels:
                # A training row reads only the labels before its own, which keeps its label out of its context.
                train_rows.visible_label_count = to_int_array(sample["id"])
            pool = LabelPool(all_labels_sql, max_sample_size, draw_split) if label_count > MAX_TRAIN_ROWS else None
            return TrainingSplit(
                cutoff_time,
                train_rows,
                sample["label"],
                query_rows,
                labels.visibility,
                last_label_time,
                label_pool=pool,
            )

        def draw_split(size: int) -> TrainingSplit:
            split = fetch_split(self._build_sample_sql(labels, label_count, size), label_count)
            if self.query.task_type is not TaskType.BINARY or label_count <= size:
                return split
            positive_rate = (to_float_array(split.labels).sum() + 0.5) / (size + 1)
            minority_class = int(positive_rate < 1 - positive_rate)
            minority_fraction = min(positive_rate, 1 - positive_rate)
            if minority_fraction < DOWNSAMPLING_MARGIN * MIN_MINORITY_FRACTION:
                # The majority class is downsampled uniformly, so that both classes keep the same recency weights.
                pool_size = min(label_count, int(size * MIN_MINORITY_FRACTION / minority_fraction))
                keep_rate = (size - minority_fraction * pool_size) / ((1 - minority_fraction) * pool_size)
                # Hashed twice, since DuckDB's hashes of two lists that share a value are not independent.
                is_drawn_sql = f"hash(hash(row_hash, {self.seed})) < {keep_rate * 2**64}::DOUBLE"
                pool_sql = self._build_sample_sql(labels, label_count, pool_size)
                sample_sql = f"FROM ({pool_sql}) WHERE label = {minority_class} OR {is_drawn_sql}"
                split.downsampled = replace(
                    fetch_split(sample_sql, int(label_count * minority_fraction / MIN_MINORITY_FRACTION)),
                    logit_offset=float(np.log(keep_rate)) * (1 - 2 * minority_class),
                )
            return split

        return draw_split(MAX_TRAIN_ROWS)

    def _build_sample_sql(self, labels: TaskLabels, label_count: int, sample_size: int) -> str:
        """Sample without replacement by the Gumbel top-k method. The weight doubles every `half_life` ids."""
        half_life = max(MAX_TRAIN_ROWS, label_count // MAX_RECENCY_HALF_LIVES)
        if self.has_unordered_labels:
            half_life = MAX_TIMESTAMP
        priority_sql = f"ln(-ln((hash(row_hash, {self.seed}) + 1.0::DOUBLE) / 2e19)) - id * ln(2) / {half_life}"
        from_sql = f"FROM {labels.train_table.name} WHERE id < {label_count}"
        if sample_size < min(label_count, MAX_AGGREGATED_VALUES):
            # Later labels keep replacing the rows of a top-k heap, which costs less if it holds only their priorities.
            from_sql += f" AND {priority_sql} <= (SELECT list_max(min({priority_sql}, {sample_size})) {from_sql})"
        return f"SELECT id, row, time, row_hash, label {from_sql} ORDER BY {priority_sql}, id LIMIT {sample_size}"

    def build_rows_from_table(self, labels: TaskLabels, rows: pa.Table) -> QueryRows:
        """Call `build_rows` on the columns `row`, `time` and `row_hash`."""
        return self.build_rows(
            labels, to_int_array(rows["row"]), to_int_array(rows["time"]), to_int_array(rows["row_hash"])
        )

    def _fetch_sorted_rows(self, rows_sql: str) -> pa.Table:
        """Sort a SELECT of (row, time, row_hash) by time, and give each row the hash that its label would have."""
        row_hash_sql = build_label_hash_sql("row_hash", "time")
        return self.workspace.fetch_arrow(
            f"SELECT row, time, {row_hash_sql} AS row_hash FROM ({rows_sql}) ORDER BY time, row"
        )

    def days_to_timestamps(self, rows: QueryRows, days: np.ndarray) -> np.ndarray:
        """Convert labels or predictions of a date or time target, which are offsets in days, to timestamps."""
        is_date = get_type_family(self.query.label_type) is TypeFamily.DATE
        rounding_offset = MICROS_PER_DAY // 2 if is_date else 0  # a later cast to DATE truncates
        offsets = np.round(np.clip(days, -MAX_DAY_OFFSET, MAX_DAY_OFFSET) * MICROS_PER_DAY).astype(np.int64)
        origin = 0 if self.has_unordered_labels else rows.time
        return offsets + origin + rounding_offset
