"""The result columns that identify a query row, and the order of result rows."""

import numpy as np

from duckrt.common.protocol import SOURCE_ROW
from duckrt.common.timestamps import MAX_TIMESTAMP
from duckrt.graph.nodes import to_int_array
from duckrt.graph.query_rows import QueryRows
from duckrt.tasks.forecast import ForecastTask
from duckrt.tasks.task import Task

ColumnArrays = dict[str, np.ndarray]  # arrays of equal length, by column name

NO_QUERY_ROWS_NOTICE = (
    "There is nothing to predict: no row was selected, exists at the anchor or has a NULL target. "
    "Select rows with rows := '...'; rows := 'true' selects all of them."
)


def build_key_columns(task: Task, rows: QueryRows) -> ColumnArrays:
    """Return `source_row`, `as_of`, `step` and its window. The caller's statement joins on `source_row` for the key."""
    source_rows = task.graph.gather_rows(task.entity_table, rows.row_id, {SOURCE_ROW: f"r.{SOURCE_ROW}"})
    as_of = task.get_as_of_times(rows)
    columns = {
        SOURCE_ROW: to_int_array(source_rows[SOURCE_ROW]),
        "as_of": np.ma.masked_equal(as_of, MAX_TIMESTAMP),
        "step": task.get_steps(rows),
    }
    if task.query.steps and isinstance(task, ForecastTask):
        distinct_times, time_indices = np.unique(as_of, return_inverse=True)
        edges = task.compute_window_edges(distinct_times)
        columns["window_start"] = edges[time_indices, columns["step"] - 1]
        columns["window_end"] = edges[time_indices, columns["step"]]
    return columns


def take_rows(columns: ColumnArrays, indices: np.ndarray) -> ColumnArrays:
    return {name: values[indices] for name, values in columns.items()}


def sort_by_source_row(columns: ColumnArrays) -> ColumnArrays:
    """Sort into the order of the caller's table. The sort is stable, so the items of a ranking stay in rank order."""
    return take_rows(columns, np.argsort(columns[SOURCE_ROW], kind="stable"))


def sort_by_step(columns: ColumnArrays) -> ColumnArrays:
    """Sort stably, into the order in which separate tasks would give the steps."""
    return take_rows(columns, np.argsort(columns["step"], kind="stable"))
