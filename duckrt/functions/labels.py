"""rt_labels: the training labels of a query, so that a user can check them."""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from duckrt.evaluation.label_values import flatten_labels
from duckrt.graph.nodes import to_float_array, to_int_array
from duckrt.pipeline.database import prepare_database
from duckrt.pipeline.execution import ExecutionContext, ResultBatch
from duckrt.pipeline.results import build_key_columns
from duckrt.pipeline.task_factory import iter_tasks
from duckrt.tasks.query import TaskType


def run_labels(execution: ExecutionContext) -> Iterator[ResultBatch]:
    database = prepare_database(execution)
    query = database.query
    has_label_times = bool(query.forecast or query.known_at) or query.target_table in database.graph.timed_tables
    for task in iter_tasks(database):
        labels = task.load_labels()
        table = database.workspace.fetch_arrow(f"FROM {labels.train_table.name} ORDER BY id")
        task.drop_labels()
        values: pa.ChunkedArray | np.ndarray = table["label"]
        if query.task_type is TaskType.RANKING:  # one result row for each item of a list
            label_indices, values = flatten_labels(task, table["label"])
            table = table.take(label_indices)
        rows = task.build_rows_from_table(labels, table)
        if query.predicts_time:
            values = task.days_to_timestamps(rows, to_float_array(table["label"]))
        elif task.query.task_type is TaskType.BINARY:
            values = pc.cast(values, pa.int64())
        yield {
            **build_key_columns(task, rows),
            "label": values,
            "known_at": np.ma.masked_array(to_int_array(table["label_available_at"]), not has_label_times),
            "anchor": [task.requested_anchor] * len(rows),
        }
