"""rt_context: one result row for each cell that the transformer reads."""

from collections.abc import Iterator
from functools import partial
from itertools import chain

import numpy as np

from duckrt.attribution.descriptions import build_display_value_sql
from duckrt.common.sql_text import join_with_commas
from duckrt.common.timestamps import MIN_TIMESTAMP, format_timestamp
from duckrt.encoding.batch import IDENTIFIER_CELL, LABEL_TIME_CELL, ROW_CELL
from duckrt.encoding.history_descriptions import describe_history_cells
from duckrt.features.descriptions import describe_feature
from duckrt.features.specs import get_feature_source
from duckrt.graph.assumptions import gather_with_assumptions
from duckrt.graph.nodes import get_node_table_name, to_int_array
from duckrt.model.channels import HISTORY_ROLES, Role
from duckrt.pipeline.database import prepare_database
from duckrt.pipeline.execution import ExecutionContext, ResultBatch
from duckrt.pipeline.predict import EstimatorBatch, map_estimator_batches
from duckrt.pipeline.results import ColumnArrays, build_key_columns, take_rows
from duckrt.pipeline.task_factory import map_tasks
from duckrt.sampler.builtin import LABEL_TABLE_INDEX
from duckrt.schema.model import Table
from duckrt.tasks.query import PredictionQuery, TaskType
from duckrt.tasks.task import Task

TEXT_COLUMNS = ("source_table", "source_key", "source_column", "value")


def run_context(execution: ExecutionContext) -> Iterator[ResultBatch]:
    database = prepare_database(execution)
    task_results = map_tasks(
        lambda task: map_estimator_batches(partial(_describe_batch, task), database, task, None), database
    )
    return chain.from_iterable(task_results)


def _describe_batch(task: Task, batch: EstimatorBatch) -> ResultBatch:
    builder = _CellColumnsBuilder(task.query, batch)
    cell_columns = builder.build_columns()
    return take_rows(build_key_columns(task, batch.query_rows), builder.query_index) | cell_columns


class _CellColumnsBuilder:
    """Describes the cells of one batch, one group of cells at a time. A `cells` parameter is a mask or indices."""

    def __init__(self, query: PredictionQuery, batch: EstimatorBatch) -> None:
        self.query = query
        self.target_table = query.target_table
        self.query_rows = batch.query_rows
        self.estimator, context = batch.estimator.get_scalar_estimator(batch.context)
        self.graph = context.graph
        self.label_table = context.visibility.label_table
        self.features = self.estimator.extractor.transform(context, self.query_rows)  # [query rows, features]
        self.contexts = self.estimator.build_contexts(context, self.query_rows, self.features)
        self.query_index = self.contexts.cells.context[self.contexts.cells.row]  # [cells]
        cell_count = len(self.query_index)
        self.text_columns = {name: np.full(cell_count, None, object) for name in TEXT_COLUMNS}
        self.source_times = np.full(cell_count, MIN_TIMESTAMP)
        self.tiers = np.zeros(cell_count, np.int64)

    def build_columns(self) -> ColumnArrays:
        self._describe_target_cells()
        self._describe_feature_cells()
        self._describe_history_cells()
        self._describe_sampled_cells()
        self._describe_label_time_cells()
        source_times = np.ma.masked_equal(self.source_times, MIN_TIMESTAMP)
        return {**self.text_columns, "tier": self.tiers, "source_time": source_times}

    def _set_cells(
        self, cells: np.ndarray, table: Table, keys: object, column_name: str | None, values: object
    ) -> None:
        for name, value in zip(TEXT_COLUMNS, (table.name, keys, column_name, values), strict=True):
            self.text_columns[name][cells] = value

    def _fetch_keys(self, table: Table, row_ids: np.ndarray) -> np.ndarray:
        """Return the primary key of each row, as text."""
        key_sql = "NULL::VARCHAR"
        if table.key_columns:
            key_sql = f"concat_ws(', ', {join_with_commas(map(build_display_value_sql, table.key_columns))})"
        return self.graph.gather_rows(get_node_table_name(table), row_ids, {"key": key_sql})["key"].to_numpy()

    def _describe_target_cells(self) -> None:
        roles = self.contexts.cells.role
        table = self.target_table
        keys = self._fetch_keys(table, self.query_rows.row_id)
        self._set_cells(roles == Role.TARGET, table, keys, self.query.target_name, None)
        label_count = str(self.estimator.extractor.target.row_count)
        self._set_cells(roles == Role.BASE_RATE, table, None, "evidence: labels learnt from", label_count)

    def _describe_feature_cells(self) -> None:
        statistics = self.estimator.target_statistics
        if not statistics.binned_means:
            return
        roles = self.contexts.cells.role
        extractor = self.estimator.extractor
        schema = self.graph.schema
        scores = np.char.mod("%.4g", statistics.predict_scores(self.features))
        self._set_cells(roles == Role.ADDITIVE_SCORE, self.target_table, None, "evidence: all summaries", scores)
        is_feature = np.isin(roles, (Role.FEATURE, Role.LABEL_FEATURE))
        for feature_index in np.unique(self.contexts.origin[is_feature]):
            spec = extractor.features[feature_index].spec
            source_table, _ = get_feature_source(spec, schema, self.target_table)
            description = describe_feature(spec, schema, self.target_table, extractor.profile.time_unit)
            values = extractor.format_values(feature_index, self.features[:, feature_index])
            cells = is_feature & (self.contexts.origin == feature_index)
            self._set_cells(cells, source_table, None, f"evidence: {description}", values)

    def _describe_history_cells(self) -> None:
        if not (windows := self.contexts.history):
            return
        assert windows.origin_times is not None
        is_history = np.isin(self.contexts.cells.role, HISTORY_ROLES)
        self.source_times[is_history] = windows.origin_times[self.query_index[is_history]]
        keys = self._fetch_keys(self.target_table, self.query_rows.row_id)
        for index, description in enumerate(describe_history_cells(windows, self.estimator.extractor.target)):
            cells = is_history & (self.contexts.origin == index)
            rows = self.query_index[cells]
            labels = description.format_labels(rows)
            self._set_cells(cells, self.target_table, keys[rows], f"history: {description.text}", labels)

    def _describe_sampled_cells(self) -> None:
        steps = self.estimator.extractor.steps
        cells = np.flatnonzero(self.contexts.sample_index >= 0)
        sample_indices = self.contexts.sample_index[cells]
        step_indices = self.contexts.sample.step_index[sample_indices]
        row_ids = self.contexts.sample.row_id[sample_indices]
        table_indices = np.array([step.table_index for step in steps])[step_indices]
        self.tiers[cells] = np.array([step.tier for step in steps])[step_indices]
        for table_index in np.unique(table_indices):
            in_table = table_indices == table_index
            if table_index == LABEL_TABLE_INDEX:
                self._describe_label_cells(cells[in_table], row_ids[in_table])
            else:
                self._describe_table_cells(self.graph.schema.tables[table_index], cells[in_table], row_ids[in_table])

    def _describe_label_cells(self, cells: np.ndarray, label_ids: np.ndarray) -> None:
        label_sql = "r.label::BOOLEAN::VARCHAR" if self.query.task_type is TaskType.BINARY else "r.label::VARCHAR"
        labels = self.graph.gather_rows(
            self.label_table, label_ids, {"row": "r.row", "time": "r.time", "label": label_sql}
        )
        keys = self._fetch_keys(self.target_table, to_int_array(labels["row"]))
        self._set_cells(cells, self.target_table, keys, self.query.target_name, labels["label"].to_numpy())
        if self.query.forecast or self.target_table.time_column:
            self.source_times[cells] = to_int_array(labels["time"])

    def _describe_table_cells(self, table: Table, cells: np.ndarray, row_ids: np.ndarray) -> None:
        origins = self.contexts.origin[cells]
        columns_by_origin = {ROW_CELL: table.time_column, IDENTIFIER_CELL: None}
        columns_by_origin |= {column.index: column for column in table.columns}
        for origin in np.unique(origins):
            column = columns_by_origin[origin]
            column_cells = cells[origins == origin]
            column_row_ids = row_ids[origins == origin]
            value_sql = build_display_value_sql(column) if column else "NULL::VARCHAR"
            rows = gather_with_assumptions(
                self.graph,
                self.query_rows.row_id[self.query_index[column_cells]],
                get_node_table_name(table),
                column_row_ids,
                {"created_at": "r.created_at", "value": value_sql},
            )
            keys = self._fetch_keys(table, column_row_ids)
            self._set_cells(column_cells, table, keys, column.name if column else None, rows["value"].to_numpy())
            self.source_times[column_cells] = to_int_array(rows["created_at"], MIN_TIMESTAMP)
        identifier_cells = cells[origins == IDENTIFIER_CELL]  # RT-J gives these a random value
        self.text_columns["source_column"][identifier_cells] = "identifier"
        self.text_columns["value"][identifier_cells] = np.char.mod(
            "%.3g", self.contexts.cells.value[identifier_cells, 0]
        )

    def _describe_label_time_cells(self) -> None:
        """RT-J reads a forecast's label as a row, with a cell for its time. Call after `_describe_sampled_cells`."""
        is_label_time = self.contexts.origin == LABEL_TIME_CELL
        if not is_label_time.any():
            return
        is_query_time = is_label_time & (self.contexts.sample_index < 0)
        keys = self._fetch_keys(self.target_table, self.query_rows.row_id)
        self._set_cells(is_query_time, self.target_table, keys, None, None)
        self.source_times[is_query_time] = self.query_rows.time
        self.text_columns["source_column"][is_label_time] = "timestamp"
        self.text_columns["value"][is_label_time] = list(map(format_timestamp, self.source_times[is_label_time]))
