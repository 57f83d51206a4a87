"""Flattens multiclass and ranking labels."""

import numpy as np
import pyarrow as pa

from duckrt.heads.candidates.vocabulary import LabelDomain
from duckrt.schema.types import get_element_type
from duckrt.tasks.query import TaskType
from duckrt.tasks.task import Task


def flatten_labels(task: Task, labels: pa.ChunkedArray) -> tuple[np.ndarray, pa.Array]:
    """Return (index in `labels`, value) for each class or list item in `labels`."""
    is_list = task.query.task_type is TaskType.RANKING
    value_type = get_element_type(task.query.label_type) if is_list else task.query.label_type
    return LabelDomain(value_type, is_list, []).flatten_labels(task.graph, labels)
