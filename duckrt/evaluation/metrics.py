"""The metrics of one method in one fold. A metric that is undefined for the fold is NaN."""

import numpy as np
from sklearn import metrics

from duckrt.common.timestamps import MICROS_PER_DAY
from duckrt.evaluation.survival import compute_survival_metrics
from duckrt.heads.predictions import Predictions
from duckrt.tasks.query import PredictionQuery, TaskType

CALIBRATION_BINS = 10


def compute_metrics(query: PredictionQuery, predictions: Predictions, row_count: int, k: int) -> dict[str, float]:
    """`predictions` must have the column `actual`, and for a ranking, `relevant_count`."""
    predictions = {name: np.asarray(values) for name, values in predictions.items()}
    if query.task_type is TaskType.BINARY:
        return _compute_binary_metrics(predictions["actual"], predictions["probability"])
    if query.task_type is TaskType.SURVIVAL:
        return compute_survival_metrics(predictions["actual"], predictions["probability"], predictions["duration"])
    if query.task_type is TaskType.REGRESSION:
        scores = _compute_regression_metrics(predictions, MICROS_PER_DAY if query.predicts_time else 1)
        return scores if query.predicts_time else scores | _compute_relative_errors(predictions)
    if query.task_type is TaskType.MULTICLASS:
        return _compute_multiclass_metrics(predictions)
    return _compute_ranking_metrics(predictions, row_count, k)


def compute_calibration_error(actual: np.ndarray, probability: np.ndarray) -> float:
    """Return the expected calibration error, with CALIBRATION_BINS bins of equal width."""
    bin_indices = np.searchsorted(np.linspace(0, 1, CALIBRATION_BINS + 1)[1:-1], probability)
    return np.abs(np.bincount(bin_indices, probability - actual)).sum() / len(actual)


def _compute_binary_metrics(actual: np.ndarray, probability: np.ndarray) -> dict[str, float]:
    return {
        "auroc": metrics.roc_auc_score(actual, probability) if np.ptp(actual) else np.nan,
        "average_precision": metrics.average_precision_score(actual, probability) if actual.any() else np.nan,
        "log_loss": metrics.log_loss(actual, probability, labels=[0, 1]),
        "calibration_error": compute_calibration_error(actual, probability),
    }


def _compute_regression_metrics(predictions: Predictions, unit: int) -> dict[str, float]:
    """MAE scores the median and RMSE scores the mean, as each minimizes that error. Errors are in units of `unit`."""
    actual = predictions["actual"] / unit
    mean = predictions["prediction"] / unit
    median = predictions["median"] / unit
    coverage = np.nan  # saved predictions may lack the interval
    if "lower" in predictions and "upper" in predictions:
        is_covered = (predictions["lower"] <= predictions["actual"]) & (predictions["actual"] <= predictions["upper"])
        coverage = float(np.mean(is_covered))
    return {
        "mae": metrics.mean_absolute_error(actual, median),
        "rmse": metrics.root_mean_squared_error(actual, mean),
        "r2": metrics.r2_score(actual, mean) if np.ptp(actual) else np.nan,
        "coverage": coverage,
    }


def _compute_relative_errors(predictions: Predictions) -> dict[str, float]:
    """Return the median's absolute error and the mean's signed error, as fractions of the actual total."""
    actual = predictions["actual"]
    total = np.abs(actual).sum() or np.nan
    return {
        "wape": np.abs(predictions["median"] - actual).sum() / total,
        "bias": (predictions["prediction"] - actual).sum() / total,
    }


def _compute_multiclass_metrics(predictions: Predictions) -> dict[str, float]:
    class_codes: dict[object, int] = {}  # scikit-learn accepts neither fractions nor None as a class
    actual = [class_codes.setdefault(value, len(class_codes)) for value in predictions["actual"].tolist()]
    predicted = [class_codes.setdefault(value, len(class_codes)) for value in predictions["prediction"].tolist()]
    scored_codes = [code for value, code in class_codes.items() if value is not None]
    return {
        "accuracy": metrics.accuracy_score(actual, predicted),
        "macro_f1": metrics.f1_score(actual, predicted, labels=scored_codes, average="macro"),
    }


def _compute_ranking_metrics(predictions: Predictions, row_count: int, k: int) -> dict[str, float]:
    """Return the metrics at `k`, as RelBench defines them. A query row with no ranking scores 0."""
    is_relevant = predictions["actual"]  # [ranked items], in order of query row, then of rank
    rank = predictions["rank"]
    relevant_count = predictions["relevant_count"]
    cumulative_hits = np.cumsum(is_relevant)
    first_item_indices = np.arange(len(is_relevant)) - rank + 1
    hits_at_rank = cumulative_hits - (cumulative_hits - is_relevant)[first_item_indices]
    return {
        "map": (is_relevant * hits_at_rank / rank / np.minimum(relevant_count, k)).sum() / row_count,
        "precision": is_relevant.sum() / k / row_count,
        "recall": (is_relevant / relevant_count).sum() / row_count,
    }
