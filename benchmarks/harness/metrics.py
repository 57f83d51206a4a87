"""Scores, as RelBench defines them. All but MAE are percentages."""

from collections.abc import Sequence
from typing import Any

import duckdb
import numpy as np
import pyarrow as pa
from sklearn.metrics import roc_auc_score

from benchmarks.harness.tasks import Task
from duckrt.common.errors import DuckrtError

METRICS = {"binary": "auroc", "regression": "mae", "multiclass": "accuracy", "ranking": "map"}


def compute_score(task: Task, split: str, predictions: pa.Table) -> float:
    """Score a table of `entity`, `answer` and, for a forecast, `time`. Other rows in it are ignored."""
    truth = task.read_labels(split)
    with duckdb.connect() as con:
        con.register("truth", truth)
        con.register("answers", predictions)
        pairs = con.execute(f"""
            SELECT label, answer FROM truth JOIN answers USING ({task.identity})
            WHERE answer IS NOT NULL
        """).fetchall()
    if len(pairs) != len(truth):
        raise DuckrtError(f"There are {len(pairs)} predictions for the {len(truth)} test rows.")
    labels, values = zip(*pairs, strict=True)
    if task.kind == "binary":
        return 100 * float(roc_auc_score(np.array(labels, dtype=bool), values))
    if task.kind == "regression":
        return float(np.abs(np.array(labels, dtype=float) - np.array(values, dtype=float)).mean())
    if task.kind == "multiclass":
        return 100 * float(np.mean([label == prediction for label, prediction in pairs]))
    k = task.manifest["eval_k"]
    return 100 * float(np.mean([compute_average_precision(label, ranked, k) for label, ranked in pairs if label]))


def compute_average_precision(relevant: Sequence[Any], ranked: Sequence[Any], k: int) -> float:
    expected = set(relevant)
    hits = np.array([item in expected for item in list(dict.fromkeys(ranked))[:k]], dtype=float)
    return float((hits * hits.cumsum() / np.arange(1, len(hits) + 1)).sum() / min(k, len(expected)))


def convert_score_to_error(metric: str, value: float) -> float:
    """A score turned into a quantity where 0 is perfect, so that ratios between methods make sense."""
    return value if metric == "mae" else 100 - value
