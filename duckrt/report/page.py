"""Renders the HTML page. The template escapes every value, so names and cell values cannot inject markup."""

from dataclasses import dataclass
from functools import partial
from importlib import resources
from itertools import groupby
from typing import Any, NamedTuple

import jinja2
import numpy as np
import pyarrow as pa

from duckrt.attribution.names import format_row_noun
from duckrt.common.model_options import ModelOptions
from duckrt.common.number_text import format_percentage, format_quantity
from duckrt.report import axes, decisions, formats, line_charts, statistics
from duckrt.report.data import ReportData
from duckrt.report.titles import build_default_title
from duckrt.report.verdict import build_verdict
from duckrt.tasks.query import TaskType

MAX_DISPLAYED_KEY_COLUMNS = 3


class MetricLabel(NamedTuple):
    title: str
    description: str


@dataclass(frozen=True)
class PlotLabels:
    predicted: str
    actual: str
    effect: str  # what an attribution changes
    has_diagonal: bool = True  # whether predicted and actual values are on one scale


METHOD_LABELS = {
    "duckrt": "duckrt",
    "transformer": "Transformer alone",
    "trees": "Trees alone",
    "own_past": "Row's own history",
    "constant": "Constant",
    "last_window": "Last window",
    "seasonal_naive": "Same window one cycle earlier",
}
METRIC_LABELS = {
    "auroc": MetricLabel("AUROC", "the probability that a positive row scores above a negative one"),
    "average_precision": MetricLabel("Average precision", "precision, averaged over the positive rows"),
    "log_loss": MetricLabel("Log loss", "lower is better"),
    "calibration_error": MetricLabel("Calibration error", "the mean gap between a probability and the observed rate"),
    "mae": MetricLabel("MAE", "the mean absolute error of the median"),
    "rmse": MetricLabel("RMSE", "the root mean squared error of the mean"),
    "wape": MetricLabel("WAPE", "the absolute error of the median, as a fraction of the actual total"),
    "bias": MetricLabel("Bias", "the predicted total minus the actual one, as a fraction of the actual total"),
    "r2": MetricLabel("R²", "the fraction of variance explained"),
    "coverage": MetricLabel("Coverage", "the fraction of outcomes between lower and upper"),
    "accuracy": MetricLabel("Accuracy", "the fraction of rows whose predicted class was correct"),
    "macro_f1": MetricLabel("Macro F1", "F1, with every class weighted equally"),
    "map": MetricLabel("MAP", "mean average precision of the rankings"),
    "precision": MetricLabel("Precision", "the fraction of ranked items that were relevant"),
    "recall": MetricLabel("Recall", "the fraction of relevant items that were ranked"),
    "concordance": MetricLabel(
        "Concordance", "the probability that the row with the earlier event has the higher risk"
    ),
    "brier": MetricLabel("Brier score", "the mean squared error of the probability"),
}
# Keyed by the first metric that rt_evaluate returns for each task type.
PLOT_LABELS = {
    "auroc": PlotLabels("Predicted probability", "Observed positive rate", "probability"),
    "concordance": PlotLabels("Predicted probability by the last step", "Observed event rate", "probability"),
    "mae": PlotLabels("Mean prediction", "Mean outcome", "prediction"),
    "accuracy": PlotLabels("Probability of the predicted class", "Accuracy", "predicted class's probability"),
    "map": PlotLabels("Score", "Fraction of relevant items", "ranked items' scores", has_diagonal=False),
}


def _load_template() -> jinja2.Template:
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters |= {
        "format_number": formats.format_number,
        "format_tick": formats.format_tick,
        "format_anchor": formats.format_anchor,
        "format_cell": formats.format_cell,
        "format_percentage": lambda value: formats.MISSING_TEXT if value is None else format_percentage(value),
        "format_quantity": format_quantity,
        "format_count": "{:,}".format,
    }
    return environment.from_string(resources.files("duckrt.report").joinpath("page.html").read_text("utf-8"))


def _select_decision_rows(data: ReportData) -> pa.Table:
    """The steps of time_until() are cumulative, so only the last is counted."""
    is_survival = data.query.task_type is TaskType.SURVIVAL
    return decisions.select_last_step(data.backtest_rows) if is_survival else data.backtest_rows


def _format_key(data: ReportData, row: statistics.Record) -> str:
    """A table with no key is identified by all its columns, of which only the first are shown."""
    values = [formats.format_cell(row[alias]) for alias in data.key_aliases]
    if len(values) == 1 and data.query.target_table.key_columns:
        return f"{format_row_noun(data.query.target_table)} {values[0]}"
    pairs = [f"{name} {value}" for name, value in zip(data.key_names, values, strict=True)]
    return ", ".join(pairs[:MAX_DISPLAYED_KEY_COLUMNS])


def _build_decision_variables(data: ReportData) -> dict[str, Any]:
    """Build the template variables of the sections that depend on the task type."""
    task_type = data.query.task_type
    format_key = partial(_format_key, data)
    has_thresholds = task_type in (TaskType.BINARY, TaskType.SURVIVAL)
    return {
        "verdict": build_verdict(data.scores, data.query.predicts_time),
        "format_key": format_key,
        "top_rows": decisions.select_top_rows(data),
        "thresholds": decisions.compute_thresholds(_select_decision_rows(data)) if has_thresholds else [],
        "class_scores": decisions.compute_class_scores(data.backtest_rows) if task_type is TaskType.MULTICLASS else [],
        "forecast_charts": [] if data.labels is None else line_charts.build_forecast_charts(data, format_key),
        "survival_charts": line_charts.build_survival_charts(data) if task_type is TaskType.SURVIVAL else [],
    }


def _build_monitoring_variables(data: ReportData) -> dict[str, Any] | None:
    scores = data.monitored_scores
    if scores is None or not len(scores):
        return None
    verdict = build_verdict(scores, data.query.predicts_time)
    metric = scores["metric"][0].as_py()
    direction = "lower" if metric in statistics.LOWER_IS_BETTER_METRICS else "higher"
    y_label = f"{METRIC_LABELS[metric].title} ({direction} is better)"
    labels = {method: METHOD_LABELS[method] for method in ("duckrt", verdict.baseline) if method}
    return {
        "verdict": verdict,
        "chart": line_charts.build_monitoring_chart(scores, metric, y_label, labels),
        "folds": statistics.group_scores_by_fold(scores, metric),
        "methods": list(labels),
    }


def _build_backtest_variables(data: ReportData) -> dict[str, Any]:
    """Build the template variables of the score tables and the plots."""
    mean_scores = statistics.compute_mean_scores(data.scores)
    metrics = list(mean_scores["duckrt"])
    level = data.call.arguments.get("level", ModelOptions.level)
    best_scores = {
        metric: statistics.select_best_score(metric, [scores.get(metric) for scores in mean_scores.values()], level)
        for metric in metrics
    }
    labels = PLOT_LABELS[metrics[0]]
    bins = statistics.CalibrationBins.from_backtest(_select_decision_rows(data))
    all_values = np.concatenate([bins.predicted, bins.actual])
    return {
        "mean_scores": mean_scores,
        "metrics": metrics,
        "level": level,
        "best_scores": best_scores,
        "folds": statistics.group_scores_by_fold(data.scores, metrics[0]),
        "bins": bins,
        "labels": labels,
        "x_axis": axes.build_x_axis(all_values if labels.has_diagonal else bins.predicted),
        "y_axis": axes.build_y_axis(all_values if labels.has_diagonal else bins.actual),
        "lift_axis": axes.build_y_axis(np.append(bins.actual, 0)),
    }


def render_page(data: ReportData, database_name: str, title: str | None = None) -> str:
    explained_count = statistics.count_explained_predictions(data.attributions)
    schema_rows_by_table = groupby(data.schema.to_pylist(), lambda row: row["table_name"])
    return _load_template().render(
        data=data,
        call=data.call,
        query=data.query,
        title=title or build_default_title(data.query),
        database_name=database_name,
        monitoring=_build_monitoring_variables(data),
        drivers=statistics.compute_drivers(data.attributions, explained_count),
        explained_count=explained_count,
        tables=[(name, list(rows)) for name, rows in schema_rows_by_table],
        axes=axes,
        METHOD_LABELS=METHOD_LABELS,
        METRIC_LABELS=METRIC_LABELS,
        **_build_decision_variables(data),
        **_build_backtest_variables(data),
    )
