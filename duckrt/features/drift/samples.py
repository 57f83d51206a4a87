"""Selects the samples of a table's rows that are compared, and reads a column's values in them."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from duckrt.common.subsampling import select_evenly_spaced
from duckrt.common.timestamps import MICROS_PER_DAY
from duckrt.features.drift.summaries import ValueSummary, summarize_categories, summarize_numbers
from duckrt.graph.nodes import Graph, build_value_sql, get_node_table_name, to_float_array
from duckrt.graph.profile import ColumnKind
from duckrt.schema.availability import build_available_at_sql
from duckrt.schema.model import Column, Table

MAX_HISTORY_ROWS = 4096
MAX_WINDOW_ROWS = 512
# A window with fewer rows is extended backwards.
MIN_WINDOW_ROWS = 20
MIN_REFERENCE_ROWS = 200
REFERENCE_WINDOW_COUNT = 3  # the length of the reference period before the fit
WINDOW_FRACTIONS = (1, 1 / 8)  # the shorter window shows a fault soon after it starts
MAX_CATEGORY_LENGTH = 64


@dataclass(frozen=True, eq=False)
class RowSample:
    ids: np.ndarray
    cutoff_time: int  # cells that become available later are read as NULL


class TableSampler:
    """Samples the rows of `table` that are visible at `cutoff_time`."""

    def __init__(self, graph: Graph, table: Table, cutoff_time: int, window_length: float) -> None:
        self.graph = graph
        self.table = table
        self.cutoff_time = cutoff_time
        self.window_length = window_length
        self.is_timed = table in graph.timed_tables
        self._rows_sql = f"FROM {get_node_table_name(table)} WHERE visible_at <= {cutoff_time}"
        self.times = np.sort(graph.workspace.fetch_arrays(f"SELECT visible_at {self._rows_sql}")["visible_at"])

    def count_rows(self, end_time: float) -> int:
        return int(self.times.searchsorted(int(end_time), "right"))

    def select_history(self, end_time: int) -> RowSample:
        return RowSample(select_evenly_spaced(0, self.count_rows(end_time), MAX_HISTORY_ROWS), end_time)

    def select_reference(self, end_time: int) -> RowSample:
        return self._select_period(end_time, REFERENCE_WINDOW_COUNT, MIN_REFERENCE_ROWS)

    def select_windows(self, end_time: int) -> list[RowSample]:
        return [self._select_period(end_time, fraction, MIN_WINDOW_ROWS) for fraction in WINDOW_FRACTIONS]

    def select_unlabeled(self) -> RowSample:
        """Sample the rows to predict of a fill-in's table. The sample is empty if they are too few to compare."""
        ids = self.graph.workspace.fetch_arrays(f"SELECT id {self._rows_sql} AND label IS NULL ORDER BY id")["id"]
        row_count = len(ids) if len(ids) >= MIN_WINDOW_ROWS else 0
        return RowSample(ids[select_evenly_spaced(0, row_count, MAX_WINDOW_ROWS)], self.cutoff_time)

    def _select_period(self, end_time: int, window_count: float, min_row_count: int) -> RowSample:
        stop = self.count_rows(end_time)
        start = min(self.count_rows(end_time - window_count * self.window_length), max(stop - min_row_count, 0))
        return RowSample(select_evenly_spaced(start, stop, int(MAX_WINDOW_ROWS * max(window_count, 1))), end_time)

    def read_columns(
        self, kinds: dict[Column, ColumnKind | None], samples: list[RowSample]
    ) -> dict[Column, "ColumnValues"]:
        """Read the rows of `samples` with one statement. The kind None stands for a link."""
        ids = np.unique(np.concatenate([sample.ids for sample in samples]))
        expressions = {}
        for column, kind in kinds.items():
            expressions[column.field] = self._build_compared_sql(column, kind)
            expressions[f"{column.field}_time"] = build_available_at_sql(column, "r") or "r.visible_at"
        rows = self.graph.gather_rows(get_node_table_name(self.table), ids, expressions)
        return {column: ColumnValues(ids, rows[column.field], rows[f"{column.field}_time"]) for column in kinds}

    def _build_compared_sql(self, column: Column, kind: ColumnKind | None) -> str:
        if kind is None:
            link = self.graph.schema.find_link(self.table, column)
            assert link
            (parent_count,) = self.graph.workspace.fetch_row(
                f"SELECT count(*) FROM {get_node_table_name(link.parent)} WHERE visible_at <= {self.cutoff_time}"
            )
            return f"CASE WHEN r.{link.field} < {parent_count} THEN 1 END"
        value_sql = build_value_sql(column, "r")
        if kind is ColumnKind.DATE:  # dates advance with the rows, but their offsets from the row's time do not
            return f"({value_sql} - {'r.visible_at' if self.is_timed else 0}) / {MICROS_PER_DAY}"
        if kind is ColumnKind.CATEGORY:
            return f"left(({value_sql})::VARCHAR, {MAX_CATEGORY_LENGTH})"
        return f"length({value_sql})" if kind is ColumnKind.TEXT else value_sql


class ColumnValues:
    """The values of one column in the rows `ids`, with the times from which they are available."""

    def __init__(self, ids: np.ndarray, values: pa.ChunkedArray, available_times: pa.ChunkedArray) -> None:
        self._ids = ids
        self.is_categorical = pa.types.is_string(values.type)
        self._values = np.array(values.to_pylist(), object) if self.is_categorical else to_float_array(values)
        self._available_times = to_float_array(available_times)

    def summarize(self, sample: RowSample) -> ValueSummary:
        indices = self._ids.searchsorted(sample.ids)
        is_available = self._available_times[indices] <= sample.cutoff_time
        values = self._values[indices]
        values[~is_available] = None if self.is_categorical else np.nan
        return summarize_categories(values) if self.is_categorical else summarize_numbers(values)
