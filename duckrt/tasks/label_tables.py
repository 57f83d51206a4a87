"""Label tables: the workspace tables that hold a task's labels.

A label table has the columns `id`, `row` (the id in the target table), `time`, `label_available_at`, `row_hash`,
`label`, and the target table's foreign keys. Ids follow the order in which the labels became available, so the labels
that a row may read are those with `id < visible_label_count`.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from duckrt.common.errors import DuckrtError
from duckrt.common.sql_text import join_with_commas
from duckrt.common.timestamps import MICROS_PER_DAY
from duckrt.common.workspace import Workspace
from duckrt.graph.nodes import Graph, get_node_table_name
from duckrt.graph.numbered_tables import create_numbered_table, drop_numbered_view
from duckrt.graph.query_rows import VisibilityRules, build_label_hash_sql
from duckrt.schema.types import TypeFamily, get_type_family
from duckrt.tasks.query import PredictionQuery, TaskType

MAX_LABEL_MAGNITUDE = 1e30  # larger labels overflow float32
MAX_QUOTED_VALUE_LENGTH = 40


@dataclass(frozen=True)
class LabelTable:
    name: str
    available_times: np.ndarray  # [labels] `label_available_at`, indexed by id

    def count_available(self, times: np.ndarray) -> np.ndarray:
        """Return the number of labels available at each of `times`. The table must be in time order."""
        return np.searchsorted(self.available_times, times, "right")


@dataclass(frozen=True)
class TaskLabels:
    """The label tables that one or more training splits read."""

    context_table: LabelTable  # read by features and by the sampler
    train_table: LabelTable  # the training targets; differs from `context_table` only for forecast steps after 1
    visibility: VisibilityRules  # its `label_table` is the name of `context_table`
    held_out_fold: int | None = None  # the cross-validation fold that both tables omit

    def drop_tables(self, workspace: Workspace) -> None:
        for name in dict.fromkeys([self.context_table.name, self.train_table.name]):
            drop_numbered_view(workspace, name)


def build_label_sql(query: PredictionQuery, value_sql: str) -> str:
    """Convert a wire value to a label, which is a DOUBLE for binary and regression targets."""
    family = get_type_family(query.label_type)
    if query.task_type in (TaskType.MULTICLASS, TaskType.RANKING) and family is not TypeFamily.FLOAT:
        return f"CASE WHEN trim({value_sql}) <> '' THEN {value_sql} END" if family is TypeFamily.TEXT else value_sql
    if family is TypeFamily.TEXT and query.task_type is TaskType.BINARY:
        return f"TRY_CAST(trim({value_sql}) AS BOOLEAN)::DOUBLE"
    return f"CASE WHEN isfinite(TRY_CAST({value_sql} AS DOUBLE)) THEN TRY_CAST({value_sql} AS DOUBLE) END"


def create_label_table(
    graph: Graph, query: PredictionQuery, values_sql: str, is_unordered: bool, extra_columns: Sequence[str] = ()
) -> LabelTable:
    """Create a label table from `values_sql`, a SELECT of (row, time, label_available_at, value, *extra_columns).

    If `is_unordered`, ids follow `row_hash` alone.
    """
    workspace = graph.workspace
    # DuckDB underestimates the rows of `values_sql`. It would hash them, and probe from the entities on one thread.
    values_table = workspace.allocate_table_name("label_values")
    workspace.create_table(values_table, values_sql)
    _check_value_types(workspace, query, values_table)
    label_sql = build_label_sql(query, "l.value")
    if query.predicts_time:
        # Timestamps are not stationary, but their offset in days from the row's own time is.
        origin_sql = "0" if is_unordered else "l.time"
        label_sql = f"({label_sql} - {origin_sql}) / {MICROS_PER_DAY}"
    columns = [
        "l.row",
        "l.time",
        "l.label_available_at",
        f"{build_label_hash_sql('r.row_hash', 'l.time')} AS row_hash",
        f"{label_sql} AS label",
        *(f"r.{link.field}" for link in graph.schema.get_links_from(query.target_table)),
        *(f"l.{name}" for name in extra_columns),
    ]
    joined_sql = (
        f"SELECT {join_with_commas(columns)} FROM {values_table} l "
        f"JOIN {get_node_table_name(query.target_table)} r ON r.id = l.row"
    )
    sort_key = "row_hash, row" if is_unordered else "label_available_at, row_hash, row"
    sorted_sql = f"FROM ({joined_sql}) WHERE label IS NOT NULL AND label_available_at IS NOT NULL ORDER BY {sort_key}"
    name = workspace.allocate_table_name("labels")
    create_numbered_table(workspace, name, [sorted_sql])
    workspace.drop_table(values_table)
    if query.task_type is TaskType.REGRESSION:
        _check_magnitude(workspace, query, name)
    return LabelTable(name, fetch_available_times(workspace, name))


def fetch_available_times(workspace: Workspace, label_table: str) -> np.ndarray:
    """A scan returns the rows as they are stored, in order of id."""
    return workspace.fetch_arrays(f"SELECT label_available_at FROM {label_table}")["label_available_at"]


def _check_magnitude(workspace: Workspace, query: PredictionQuery, label_table: str) -> None:
    if workspace.fetch_rows(f"SELECT 1 FROM {label_table} WHERE abs(label) > {MAX_LABEL_MAGNITUDE} LIMIT 1"):
        raise DuckrtError(
            f"'{query.target_text}' has values beyond {MAX_LABEL_MAGNITUDE:g}. Divide it in the expression."
        )


def _check_value_types(workspace: Workspace, query: PredictionQuery, values_table: str) -> None:
    """Raise an error if a value cannot be converted to a label of the task type that `kind` sets."""
    family = get_type_family(query.label_type)
    if query.task_type is TaskType.BINARY and family is not TypeFamily.BOOLEAN:
        is_valid_sql = f"{build_label_sql(query, 'value')} IN (0, 1)"
        expected = "true or false, or 0 or 1"
    elif query.task_type is TaskType.REGRESSION and family is TypeFamily.TEXT:
        is_valid_sql = "TRY_CAST(value AS DOUBLE) IS NOT NULL"
        expected = "a number"
    else:
        return
    (invalid_value,) = workspace.fetch_row(
        f"SELECT min(nullif(trim(value::VARCHAR), '')) FROM {values_table} WHERE ({is_valid_sql}) IS NOT true"
    )
    if invalid_value is not None:
        raise DuckrtError(
            f"kind := '{query.task_type}' needs '{query.target_text}' to be {expected}, but it holds "
            f"'{invalid_value[:MAX_QUOTED_VALUE_LENGTH]}'. Convert it in the expression, or choose another kind."
        )
