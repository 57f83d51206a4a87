"""Fill-in and label-table queries: the query types whose labels are stored in the target table."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import numpy as np
import pyarrow as pa

from duckrt.common.compute_once import once_property
from duckrt.common.errors import DuckrtError
from duckrt.common.sql_text import build_union_all
from duckrt.common.timestamps import MAX_TIMESTAMP, MICROS_PER_DAY
from duckrt.graph.nodes import Graph, get_node_table_name, to_float_array, to_int_array
from duckrt.graph.query_rows import QueryRows, VisibilityRules
from duckrt.schema.raw_tables import build_visible_at_sql
from duckrt.schema.types import DATETIME_FAMILIES, TypeFamily, get_type_family
from duckrt.tasks.censoring import LabelDelays
from duckrt.tasks.end_times import DurationTail, find_observation_end
from duckrt.tasks.label_tables import TaskLabels, build_label_sql, create_label_table
from duckrt.tasks.open_rows import OutcomeDelays
from duckrt.tasks.query import MissingPattern, PredictionQuery, QueryType, TaskType
from duckrt.tasks.robust_span import find_final_fit_time, find_latest_time
from duckrt.tasks.task import QueryGroup, Task, TrainingSplit

CROSS_VALIDATION_FOLDS = 5
LATEST_CUTOFF = MAX_TIMESTAMP - 1  # all stored rows are visible at this time, and the rows of `new_rows` are not
MIN_SENTINEL_TIME = 230 * 365 * MICROS_PER_DAY  # about the year 2200; later dates, such as 9999-12-31, mean never


def _find_reference_time(query: PredictionQuery, graph: Graph, now: int) -> int:
    """Return the latest row's time. With no time column, it is the latest date in any cell, whatever `now` is."""
    if any(table.time_column for table in graph.schema.tables):
        return find_latest_time(graph, now)
    if query.untimed_reference_time is not None:
        return query.untimed_reference_time
    selects = [
        f"SELECT {build_visible_at_sql(column, 'r')} FROM {get_node_table_name(table)} r "
        f"WHERE visible_at <= {LATEST_CUTOFF}"
        for table in graph.schema.tables
        for column in graph.schema.get_value_columns(table)
        if column.family in DATETIME_FAMILIES
    ]
    times_sql = build_union_all([*selects, "SELECT 0::BIGINT"])
    return graph.workspace.fetch_row(
        f"SELECT max(time) FROM ({times_sql}) AS _(time) WHERE time < {MIN_SENTINEL_TIME}"
    )[0]


def _build_available_at_sql(query: PredictionQuery) -> str:
    """Return the time at which the label of a row of the target table becomes available."""
    is_pending = query.missing_pattern is MissingPattern.PENDING  # an end time is known once it has come
    if query.known_at or is_pending:
        column, column_type = ("known_at", query.known_at.type) if query.known_at else ("label", query.label_type)
        is_date = get_type_family(column_type) is TypeFamily.DATE
        end_of_day_offset = MICROS_PER_DAY - 1 if is_date else 0
        min_delay = int(query.query_type is QueryType.LABEL_TABLE)  # strictly after the row's own time
        return (
            f"CASE WHEN {column} IS NOT NULL THEN "
            f"greatest(({column} + {end_of_day_offset}), visible_at + {min_delay}) END"
        )
    if query.horizon:
        return f"CASE WHEN is_new = 0 THEN {query.horizon.build_shift_sql('visible_at')} END"
    return "visible_at"


class LabeledTask(Task):
    def __init__(self, query: PredictionQuery, graph: Graph, seed: int, anchor: int | None, now: int) -> None:
        super().__init__(query, graph, seed, anchor)
        table = query.target_table
        self._is_label_table = query.query_type is QueryType.LABEL_TABLE
        if self._is_label_table and table.time_column is None:
            raise DuckrtError(
                f"With a horizon, '{table.name}' is read as a label table, and it has no time column. Give one, like "
                f"times := ['{table.name}.<column>'], or remove the horizon to fill the column in."
            )
        is_fill_in = not self._is_label_table
        self.anchor = anchor
        self._is_pending = query.missing_pattern is MissingPattern.PENDING
        is_imputation = query.missing_pattern is MissingPattern.SCATTERED or table.time_column is None
        self.has_unordered_labels = is_fill_in and not self._is_pending and (anchor is not None or is_imputation)
        self._is_cut_at_creation = is_fill_in and not self.has_unordered_labels
        self.max_cutoff_time = LATEST_CUTOFF if anchor is None else anchor
        self.final_fit_time = self.max_cutoff_time
        if anchor is None and not (self.has_unordered_labels or self._is_pending):
            self.final_fit_time = find_final_fit_time(graph, query)
        self.reference_time = _find_reference_time(query, graph, now) if anchor is None else anchor
        self._time_sql = f"coalesce(created_at, {self.reference_time})"
        if self.has_unordered_labels:
            self._time_sql = str(self.reference_time)
        self._available_at_sql = _build_available_at_sql(query)
        is_available_sql = f"coalesce({self._available_at_sql} <= {self.max_cutoff_time}, false)"
        self._is_labeled_sql = f"({build_label_sql(query, 'label')} IS NOT NULL AND {is_available_sql})"
        self._observation_end = self.reference_time  # labels were recorded up to this time
        if self._is_pending and anchor is None and self._label_delays:
            self._observation_end = find_observation_end(self._label_delays.available_times, self.reference_time, now)

    @once_property
    def _label_delays(self) -> LabelDelays | None:
        """None unless labels become available at varying delays after their rows."""
        query = self.query
        if not (query.known_at or self._is_pending) or query.target_table not in self.graph.timed_tables:
            return None
        label_sql = build_label_sql(query, "label")
        if query.predicts_time:
            label_sql = f"{label_sql} - created_at"
        elif query.task_type not in (TaskType.BINARY, TaskType.REGRESSION):
            label_sql = f"CASE WHEN {label_sql} IS NOT NULL THEN hash(label) END"
        rows = self.workspace.fetch_arrow(
            f"SELECT visible_at, {self._available_at_sql} AS available_at, ({label_sql})::DOUBLE AS value "
            f"FROM {self.entity_table} WHERE is_new = 0 ORDER BY id"
        )
        available_times = to_int_array(rows["available_at"], MAX_TIMESTAMP)
        return LabelDelays(to_int_array(rows["visible_at"]), available_times, to_float_array(rows["value"]))

    @once_property
    def _outcome_delays(self) -> OutcomeDelays | None:
        is_binary_fill_in = self.query.task_type is TaskType.BINARY and not self._is_label_table
        if not (is_binary_fill_in and self.query.updates_open_rows and self._label_delays):
            return None
        return OutcomeDelays.fit(self._label_delays, self._observation_end)

    def find_maturity_time(self) -> int | None:
        return self._label_delays.find_maturity_time(self._observation_end) if self._label_delays else None

    def build_training_split(
        self, labels: TaskLabels, label_count: int, cutoff_time: int, query_rows: QueryRows
    ) -> TrainingSplit:
        """Leave out the rows that are too recent for their slow outcomes to be known."""
        maturity_time = self._label_delays.find_maturity_time(cutoff_time) if self._label_delays else None
        if maturity_time is None:
            return super().build_training_split(labels, label_count, cutoff_time, query_rows)
        # In order of availability, the last rows, which weigh most and calibrate the fit, would be the slow outcomes.
        id_sql = "l.id" if self.has_unordered_labels else "row_number() OVER (ORDER BY row) - 1"
        mature_sql = (
            f"(SELECT {id_sql} AS id, row, time, l.row_hash, l.label FROM {labels.train_table.name} l "
            f"JOIN {self.entity_table} r ON r.id = row WHERE l.id < {label_count} AND r.visible_at <= {maturity_time})"
        )
        mature_labels = replace(labels, train_table=replace(labels.train_table, name=mature_sql))
        return super().build_training_split(mature_labels, label_count, cutoff_time, query_rows)

    @property
    def _has_open_rows(self) -> bool:
        """Whether rows that still wait for their labels share one fit at `_observation_end`."""
        if self._is_pending or self._outcome_delays:
            return True
        return bool(self.query.anchors_open_rows and self._is_cut_at_creation and self._label_delays)

    def _find_open_rows(self, rows: QueryRows) -> np.ndarray:
        """[rows]: whether the label has not come by `_observation_end`."""
        if self._is_pending:
            columns = {"is_open": f"(NOT {self._is_labeled_sql})"}
        elif self._has_open_rows:
            columns = {"is_open": f"(is_new = 0 AND ({self._available_at_sql} <= {self.max_cutoff_time}) IS NOT true)"}
        else:
            return np.zeros(len(rows), bool)
        return self.graph.gather_rows(self.entity_table, rows.row_id, columns)["is_open"].to_numpy()

    @property
    def shared_anchor(self) -> int | None:
        return self._observation_end if self._has_open_rows else self.anchor

    def get_fit_times(self, rows: QueryRows) -> np.ndarray:
        """An open row is predicted at the end of the data, although its features are those at its creation."""
        return np.where(self._find_open_rows(rows), self._observation_end, rows.cutoff_time)

    def build_predictions(self, rows: QueryRows, columns: dict[str, np.ndarray], level: float) -> dict[str, np.ndarray]:
        if not (self._label_delays and (self._is_pending or self._outcome_delays)):
            return columns
        is_open = self._find_open_rows(rows)
        if not is_open.any():
            return columns
        if self._outcome_delays:
            row_times = self.graph.gather_rows(self.entity_table, rows.row_id, {"time": "r.visible_at"})["time"]
            return columns | self._outcome_delays.condition_on_open(columns, to_int_array(row_times), is_open)
        tail = DurationTail.fit(self._label_delays, self._observation_end)
        ages = np.maximum(self._observation_end - rows.time, 0) / MICROS_PER_DAY
        conditioned = tail.condition_on_ages(columns, ages, level)
        return columns | {name: np.where(is_open, values, columns[name]) for name, values in conditioned.items()}

    def _create_labels(self, held_out_fold: int | None = None) -> TaskLabels:
        values_sql = (
            f"SELECT id AS row, {self._time_sql} AS time, {self._available_at_sql} AS label_available_at, "
            f"label AS value FROM {self.entity_table} WHERE {self._available_at_sql} <= {self.max_cutoff_time}"
        )
        if held_out_fold is not None:
            values_sql += f" AND row_hash % {CROSS_VALIDATION_FOLDS} <> {held_out_fold}"
        table = create_label_table(self.graph, self.query, values_sql, self.has_unordered_labels)
        visibility = VisibilityRules(
            is_forecast=False,
            rows_are_labels=self._is_label_table,
            entity_depth=0 if self.has_unordered_labels else 1,
            parent_time_tolerance=1 if self._is_cut_at_creation else None,
            label_table=table.name,
        )
        return TaskLabels(table, table, visibility, held_out_fold)

    def _build_query_rows_sql(self, row_filter: str | None, *extra_conditions: str) -> str:
        if row_filter is None:
            has_selection = self.query.row_filter or self.query.new_rows
            row_filter = "picked = 1" if has_selection else f"NOT {self._is_labeled_sql}"
        conditions = [row_filter, *extra_conditions]
        if self.has_unordered_labels or self._is_pending:
            conditions.append(f"(is_new = 1 OR visible_at <= {self.max_cutoff_time})")
        return (
            f"SELECT id AS row, {self._time_sql} AS time, row_hash FROM {self.entity_table} "
            f"WHERE {' AND '.join(conditions)}"
        )

    def select_query_rows(self, labels: TaskLabels, row_filter: str | None = None) -> QueryRows:
        return self.build_rows_from_table(labels, self._fetch_sorted_rows(self._build_query_rows_sql(row_filter)))

    def list_query_groups(self, row_filter: str | None = None) -> list[QueryGroup]:
        """With unordered labels, a labeled row is predicted without its fold, in training and in contexts."""
        if not self.has_unordered_labels:
            return super().list_query_groups(row_filter)
        groups: list[QueryGroup] = []
        for fold in [None, *range(CROSS_VALIDATION_FOLDS)]:
            if fold is None:
                in_group_sql = f"NOT {self._is_labeled_sql}"
            else:
                in_group_sql = f"{self._is_labeled_sql} AND row_hash % {CROSS_VALIDATION_FOLDS} = {fold}"
            rows = self._fetch_sorted_rows(self._build_query_rows_sql(row_filter, in_group_sql))
            if len(rows):
                groups.append(self._open_fold(fold, rows))
        return groups

    @contextmanager
    def _open_fold(self, fold: int | None, rows: pa.Table) -> Iterator[tuple[TaskLabels, QueryRows]]:
        labels = self._create_labels(fold)
        yield labels, self.build_rows_from_table(labels, rows)
        labels.drop_tables(self.workspace)

    def build_rows(self, labels: TaskLabels, row_id: np.ndarray, time: np.ndarray, row_hash: np.ndarray) -> QueryRows:
        if self.has_unordered_labels:
            cutoff_time = np.full(len(row_id), self.max_cutoff_time)
            visible_label_count = np.full(len(row_id), len(labels.context_table.available_times))
            return QueryRows(row_id, time, cutoff_time, time, visible_label_count, row_hash)
        # A fill-in row reads the database as it was one microsecond before the row was created.
        cutoff_time = np.minimum(time - self._is_cut_at_creation, self.max_cutoff_time)
        visible_label_count = labels.context_table.count_available(cutoff_time)
        return QueryRows(row_id, time, cutoff_time, cutoff_time, visible_label_count, row_hash)

    def get_as_of_times(self, rows: QueryRows) -> np.ndarray:
        if self.has_unordered_labels and self.anchor is None:
            return np.full(len(rows), MAX_TIMESTAMP)  # these rows have no cutoff
        as_of_times = np.minimum(rows.time, self.max_cutoff_time)
        return np.where(self._find_open_rows(rows), np.maximum(as_of_times, self._observation_end), as_of_times)

    def get_stored_cutoff_time(self, split: TrainingSplit) -> int:
        """A fit with no cutoff has read the database up to its latest timestamp."""
        return self.reference_time if split.cutoff_time == LATEST_CUTOFF else split.cutoff_time
