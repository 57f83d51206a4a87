"""Looks inside the suite's calls, for studies that the SQL interface has no option for."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from statistics import geometric_mean
from typing import Any
from unittest import mock

import duckdb
import numpy as np
from sklearn.metrics import roc_auc_score

from benchmarks.harness import protocols
from benchmarks.harness.protocols import Settings
from benchmarks.harness.tasks import Task, find_tasks
from duckrt.heads.backbone import Backbone
from duckrt.heads.estimator import METHODS
from duckrt.heads.predictions import Predictions
from duckrt.pipeline.database import PreparedDatabase
from duckrt.pipeline.predict import EstimatorBatch
from duckrt.tasks.task import MAX_TRAIN_ROWS

MIN_VALIDATION_ROWS = 300  # a smaller validation split is mostly noise


def list_scalar_tasks(data: Path, names: list[str]) -> list[Task]:
    tasks = (task for task in find_tasks(data, names) if task.kind in ("binary", "regression"))
    return [task for task in tasks if len(task.read_labels("val")) >= MIN_VALIDATION_ROWS]


@contextmanager
def intercept_batches(inspect_batch: Callable[[EstimatorBatch, Backbone], Any]) -> Iterator[list[Any]]:
    """Collects `inspect_batch(batch, backbone)` for each batch, and replaces each row's prediction with its index."""
    captured = []
    row_count = 0

    def number_rows(database: PreparedDatabase, batch: EstimatorBatch, backbone: Backbone) -> dict[str, np.ndarray]:
        nonlocal row_count
        captured.append(inspect_batch(batch, backbone))
        rows = np.arange(len(batch.query_rows))
        indices = dict.fromkeys(("probability", "median", "lower", "upper"), rows + float(row_count))
        row_count += len(rows)
        return {"query_index": rows, "prediction": 0 * rows, **indices}

    with mock.patch("duckrt.pipeline.predict.predict_batch", number_rows):
        yield captured


def predict_all_methods(batch: EstimatorBatch, backbone: Backbone) -> dict[str, Predictions]:
    return batch.estimator.predict(batch.context, batch.query_rows, backbone, 0, METHODS)


@contextmanager
def limit_train_rows(max_row_count: int) -> Iterator[None]:
    """Downsampling and the label pool would read more labels than `max_row_count`, so a lower limit disables them."""
    overrides = {"MIN_MINORITY_FRACTION": 0, "LabelPool": lambda *_: None} if max_row_count < MAX_TRAIN_ROWS else {}
    with mock.patch.multiple("duckrt.tasks.task", MAX_TRAIN_ROWS=max_row_count, **overrides):
        yield


def capture(task: Task, settings: Settings, inspect_batch: Callable[..., Any]) -> tuple[list[Any], np.ndarray]:
    """What `inspect_batch` returned for each batch of query rows, and their labels in that order."""
    with intercept_batches(inspect_batch) as captured:
        predictions, _ = protocols.predict(task, settings)
    with duckdb.connect() as con:
        con.register("truth", task.read_labels(settings.split))
        con.register("answers", predictions)
        identity = "entity, time" if task.is_forecast else "entity"
        labels = con.sql(f"SELECT label::DOUBLE AS y FROM truth JOIN answers USING ({identity}) ORDER BY answer")
        return captured, labels.fetchnumpy()["y"]


def compute_error(labels: np.ndarray, batches: list[dict[str, np.ndarray]]) -> float:
    """1 - AUROC, or MAE."""
    if "probability" in batches[0]:
        return 1 - roc_auc_score(labels, np.concatenate([batch["probability"] for batch in batches]))
    return float(np.abs(np.concatenate([batch["median"] for batch in batches]) - labels).mean())


def compute_error_ratio(errors: list[float], reference: list[float]) -> float:
    return geometric_mean(a / b for a, b in zip(errors, reference, strict=True))
