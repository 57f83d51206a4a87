"""The two sources of estimators: a fit on a training split, or a stored model."""

from collections.abc import Iterator
from dataclasses import replace

from duckrt.common.errors import DuckrtError
from duckrt.graph.query_rows import QueryRows
from duckrt.heads.backbone import Backbone
from duckrt.heads.estimator import Estimator
from duckrt.heads.factory import fit_estimator
from duckrt.heads.zero_shot import list_enum_values
from duckrt.pipeline.database import PreparedDatabase
from duckrt.pipeline.transformer import build_encoding_context
from duckrt.schema.types import TypeFamily, get_type_family
from duckrt.serialization.stored_fits import FitKey
from duckrt.tasks.label_tables import TaskLabels
from duckrt.tasks.query import PredictionQuery, QueryType, TaskType
from duckrt.tasks.task import Task, TrainingSplit


def fit_split(
    database: PreparedDatabase, task: Task, labels: TaskLabels, split: TrainingSplit, backbone: Backbone | None
) -> Estimator:
    """Fit an estimator on `split`. It has no head if `backbone` is None, or with head := 'none'."""
    if len(split.train_rows):
        _report_degenerate_labels(database, task.query, labels, split)
    else:
        _check_empty_training_set(database, task.query, labels)
    context = replace(build_encoding_context(database, task.query, split.visibility), series=task.series)
    return fit_estimator(context, split, task.query, backbone if database.plan.options.head == "auto" else None)


def build_fit_key(database: PreparedDatabase, task: Task, labels: TaskLabels) -> FitKey:
    predicts_definedness = database.query.may_be_null and not task.query.may_be_null
    return FitKey(step=task.step, predicts_definedness=predicts_definedness, fold=labels.held_out_fold)


def assign_stored_estimators(
    database: PreparedDatabase, task: Task, labels: TaskLabels, query_rows: QueryRows
) -> Iterator[tuple[Estimator, QueryRows]]:
    """Partition `query_rows` among the estimators of the stored model."""
    assert database.stored_model and database.plan.model_table
    model_name = database.plan.model_table.name
    key = build_fit_key(database, task, labels)
    if not database.stored_model.has_fit(key):
        database.workspace.add_notice(
            f"'{model_name}' may have been trained on the selected rows whose value is known. "
            "To hold them out, give the same `rows` to rt_fit."
        )
        key = replace(key, fold=None)
    return database.stored_model.assign_estimators(key, query_rows, task.get_fit_times(query_rows), model_name)


def _report_degenerate_labels(
    database: PreparedDatabase, query: PredictionQuery, labels: TaskLabels, split: TrainingSplit
) -> None:
    """Add a notice if the labels are constant, or if a regression target looks binary."""
    if query.task_type is TaskType.RANKING:
        return
    distinct_labels = (split.downsampled or split).labels.unique().to_pylist()
    is_integer = get_type_family(query.label_type) is TypeFamily.INTEGER
    if query.task_type is TaskType.REGRESSION and is_integer and set(distinct_labels) == {0, 1}:
        database.workspace.add_notice(
            f"'{query.target_text}' holds only 0 and 1. For a probability, add kind := 'binary'."
        )
    has_latest_label = split.last_label_time == labels.context_table.available_times.max()
    if query is database.query and has_latest_label and len(split.train_rows) > 1 and len(distinct_labels) == 1:
        database.workspace.add_notice(
            f"Every known value of '{query.target_text}' is the same, so the prediction is a constant."
        )


def _check_empty_training_set(database: PreparedDatabase, query: PredictionQuery, labels: TaskLabels) -> None:
    """Raise an error if the task needs labels and has none. If only this split has none, add a notice."""
    fits_head = database.plan.options.head == "auto"
    has_no_labels = not len(labels.context_table.available_times) and labels.held_out_fold is None
    has_no_classes = query.task_type is TaskType.MULTICLASS and not list_enum_values(query.label_type)
    has_no_items = query.task_type is TaskType.RANKING and not query.label_link
    if has_no_labels and (fits_head or has_no_classes or has_no_items):
        is_forecast = query.query_type is QueryType.FORECAST
        cause = "no closed window has a value" if is_forecast else "no row has a known value"
        if has_no_classes:
            alternative = "make it an ENUM of the classes and predict with head := 'none'"
        elif has_no_items:
            alternative = "link the list to a table of items and predict with head := 'none'"
        else:
            alternative = "get a zero-shot prediction with head := 'none'"
        raise DuckrtError(
            f"There is nothing to learn '{query.target_text}' from: {cause}. "
            f"Add labels or use a later anchor, or {alternative}."
        )
    if has_no_classes or fits_head:
        outcome = "NULL" if has_no_classes else "zero-shot"
        database.workspace.add_notice(f"Some rows came before any label was known, so their predictions are {outcome}.")
