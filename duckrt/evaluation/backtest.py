"""Predicts each fold with the stages of rt_predict, and joins the actual values to the predictions."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from duckrt.common.compute_once import OnceCache
from duckrt.common.errors import DuckrtError
from duckrt.common.parallel import flat_map_parallel, map_parallel
from duckrt.common.protocol import SOURCE_ROW
from duckrt.common.ragged import compute_offsets
from duckrt.common.sorted_keys import find_sorted, pack_keys
from duckrt.common.timestamps import MICROS_PER_DAY, format_timestamp
from duckrt.evaluation.baselines import CONSTANT_METHOD, OWN_PAST_METHOD, BaselineEstimator
from duckrt.evaluation.folds import iter_fold_groups
from duckrt.evaluation.label_values import flatten_labels
from duckrt.evaluation.naive import NAIVE_METHODS
from duckrt.evaluation.perfect_predictors import report_perfect_predictors
from duckrt.evaluation.periods import BacktestFold
from duckrt.evaluation.survival import build_survival_outcomes
from duckrt.graph.nodes import to_float_array, to_int_array
from duckrt.graph.query_rows import QueryRows, VisibilityRules
from duckrt.heads.backbone import Backbone
from duckrt.heads.estimator import METHODS
from duckrt.heads.predictions import Predictions, concatenate_predictions
from duckrt.pipeline.database import PreparedDatabase
from duckrt.pipeline.predict import EstimatorBatch, map_estimator_batches
from duckrt.pipeline.results import ColumnArrays, build_key_columns, take_rows
from duckrt.pipeline.transformer import load_backbone
from duckrt.schema.types import TypeFamily, get_type_family
from duckrt.tasks.query import TaskType
from duckrt.tasks.task import Task

ALL_METHODS = (*METHODS, OWN_PAST_METHOD, CONSTANT_METHOD, *NAIVE_METHODS)


@dataclass
class FoldResult:
    anchor: int | None
    step: int
    key_columns: ColumnArrays  # [scored rows]
    # By method. Each has `actual`, and a `query_index` into `key_columns`. A ranking also has `relevant_count`.
    predictions: dict[str, Predictions]

    @property
    def row_count(self) -> int:
        return len(self.key_columns[SOURCE_ROW])

    def select_step(self, step: int) -> "FoldResult":
        """Return the rows of one `step`. Each query row must have exactly one prediction."""
        indices = np.flatnonzero(self.key_columns["step"] == step)
        predictions = {
            method: take_rows(columns, indices) | {"query_index": np.arange(len(indices))}
            for method, columns in self.predictions.items()
        }
        return FoldResult(self.anchor, step, take_rows(self.key_columns, indices), predictions)


def compute_backtest(database: PreparedDatabase, methods: Sequence[str]) -> list[FoldResult]:
    """Return the folds in order of anchor and step. A fold that several of the call's anchors share appears once."""
    backbone = load_backbone(database)
    if not database.query.has_series:
        methods = [method for method in methods if method not in NAIVE_METHODS]
    scored_anchors: set[int | None] = set()
    results: list[FoldResult] = []
    for anchor in database.query.requested_anchors:
        for fold_anchor, group_results in _predict_fold_groups(database, backbone, anchor, methods, scored_anchors):
            scored_anchors.add(fold_anchor)
            results += group_results
    return sorted(results, key=lambda result: (result.anchor or 0, result.step))


class _EarlierFoldError(Exception):
    """A fold group other than the latest could not be predicted. The arguments are its index and a notice."""


def _predict_fold_groups(
    database: PreparedDatabase,
    backbone: Backbone,
    anchor: int | None,
    methods: Sequence[str],
    scored_anchors: set[int | None],
) -> list[tuple[int | None, list[FoldResult]]]:
    """Return the anchor and the results of each fold group before `anchor` that is not in `scored_anchors`.

    An error in the latest group is raised. An error in an earlier one ends the list with a notice.
    """
    groups: dict[int, tuple[int | None, list[FoldResult]]] = {}  # by index

    def predict_group(group_index: int, folds: list[BacktestFold]) -> None:
        fold_anchor = folds[0].anchor
        if fold_anchor in scored_anchors:
            return
        try:
            results = flat_map_parallel(lambda fold: _predict_steps(database, backbone, fold, methods), folds)
        except DuckrtError as error:
            failure = "The backtest could not predict"
            if fold_anchor is not None:
                failure += f" as of {format_timestamp(fold_anchor)}"
            if group_index == 0:
                raise DuckrtError(f"{failure}. {error}") from None
            notice = f"{failure}, so it has only {group_index} of its folds. {error}"
            raise _EarlierFoldError(group_index, notice) from None
        groups[group_index] = (fold_anchor, results)

    failed_index = math.inf
    try:
        map_parallel(lambda group: predict_group(*group), enumerate(iter_fold_groups(database, anchor)))
    except _EarlierFoldError as error:
        failed_index, notice = error.args
        database.workspace.add_notice(notice)
    return [groups[index] for index in sorted(groups) if index < failed_index]


def _predict_steps(
    database: PreparedDatabase, backbone: Backbone, fold: BacktestFold, methods: Sequence[str]
) -> list[FoldResult]:
    """Return one result for each step of `fold` that has scored rows."""
    result = _predict_fold(database, backbone, fold, methods)
    if result is None or not fold.step_count:
        return [result] if result else []
    step_results = map(result.select_step, range(1, fold.step_count + 1))
    return [step_result for step_result in step_results if step_result.row_count]


@dataclass
class _ScoredBatch:
    batch: EstimatorBatch  # with only the rows that have an outcome
    labels: pa.ChunkedArray  # [rows]
    key_columns: ColumnArrays
    predictions: dict[str, Predictions]  # by method


def _predict_fold(
    database: PreparedDatabase, backbone: Backbone, fold: BacktestFold, methods: Sequence[str]
) -> FoldResult | None:
    task = fold.task
    workspace = database.workspace
    scored_rows_table = workspace.allocate_table_name("scored_rows")
    workspace.create_table(scored_rows_table, "FROM given", given={"id": fold.outcomes["row"]})
    score_batch = partial(_score_batch, database, backbone, fold, methods, OnceCache())
    scored = map_estimator_batches(score_batch, database, task, backbone, f"id IN (FROM {scored_rows_table})")
    workspace.drop_table(scored_rows_table)
    if not scored:
        return None
    if database.query.task_type is not TaskType.SURVIVAL:
        report_perfect_predictors(task, scored[-1].batch, [(part.batch.query_rows, part.labels) for part in scored])
    row_offsets = compute_offsets(np.array([len(part.labels) for part in scored]))
    complete_predictions = {}
    for method in methods:
        if all(method in part.predictions for part in scored):
            batches = [part.predictions[method] for part in scored]
            for columns, row_offset in zip(batches, row_offsets, strict=True):
                columns["query_index"] = columns["query_index"] + row_offset
            complete_predictions[method] = concatenate_predictions(batches)
        else:
            has_no_head = database.plan.options.head == "none"
            reason = "head := 'none' does not fit it" if has_no_head else "the labels were too few or too similar"
            workspace.add_notice(f"Some folds have no score for '{method}', as {reason}.")
    key_columns = concatenate_predictions([part.key_columns for part in scored])
    return FoldResult(fold.anchor, task.step, key_columns, complete_predictions)


def _score_batch(
    database: PreparedDatabase,
    backbone: Backbone,
    fold: BacktestFold,
    methods: Sequence[str],
    baseline_cache: OnceCache[str, BaselineEstimator | None],
    batch: EstimatorBatch,
) -> _ScoredBatch:
    """Predict the rows of `batch` that have an outcome. `baseline_cache` is keyed by label table."""
    task = fold.task
    outcome_indices = _find_outcomes(fold, batch.query_rows)
    query_rows = batch.query_rows[outcome_indices >= 0]
    batch = replace(batch, query_rows=query_rows)
    model_methods = [method for method in methods if method in METHODS]
    predictions = batch.estimator.predict(
        batch.context, query_rows, backbone, database.plan.parameters.k, model_methods
    )
    if CONSTANT_METHOD in methods:
        visibility = batch.context.visibility
        fit = partial(fit_baselines, database, task, visibility, batch.group_rows)
        if baselines := baseline_cache.get_or_compute(visibility.label_table, fit):
            predictions |= baselines.predict(batch)
    labels = fold.outcomes["label"].take(outcome_indices[outcome_indices >= 0])
    for method, columns in predictions.items():
        columns = task.build_predictions(query_rows, columns, database.plan.options.level)
        if database.query.task_type is TaskType.SURVIVAL:
            predictions[method] = columns | build_survival_outcomes(task, query_rows, labels)
        else:
            predictions[method] = add_actual_values(task, query_rows, columns, labels)
    return _ScoredBatch(batch, labels, build_key_columns(task, query_rows), predictions)


def _find_outcomes(fold: BacktestFold, rows: QueryRows) -> np.ndarray:
    """Return the index in `fold.outcomes` of each of `rows`, or -1. If the outcomes have `step`, it must match too."""
    row_ids = to_int_array(fold.outcomes["row"])
    if "step" not in fold.outcomes.column_names:
        return find_sorted(row_ids, rows.row_id)
    keys = pack_keys(row_ids, to_int_array(fold.outcomes["step"]))
    return find_sorted(keys, pack_keys(rows.row_id, fold.task.get_steps(rows)))


def fit_baselines(
    database: PreparedDatabase, task: Task, visibility: VisibilityRules, query_rows: QueryRows
) -> BaselineEstimator | None:
    """Fit on the labels that all `query_rows` may read. Return None if there are none."""
    label_count = query_rows.visible_label_count.min()
    if not label_count:
        return None
    labels = database.workspace.fetch_arrow(
        f"SELECT label FROM {visibility.label_table} WHERE id < {label_count} ORDER BY id"
    )["label"]
    return BaselineEstimator(task, labels, database.plan.parameters.k, database.plan.options.level)


def add_actual_values(
    task: Task, query_rows: QueryRows, predictions: Predictions, labels: pa.ChunkedArray
) -> Predictions:
    """Add the column `actual`, from `labels` [query rows]. For a ranking, it is 1 if the item is in the true list."""
    query = task.query
    query_index = predictions["query_index"]
    if query.task_type is TaskType.MULTICLASS:
        return predictions | {"actual": labels.to_numpy()}
    if query.task_type is TaskType.BINARY:
        return predictions | {"actual": to_int_array(labels)}
    if query.task_type is TaskType.RANKING:
        label_indices, items = flatten_labels(task, labels)
        predicted_codes = to_int_array(pc.index_in(pa.array(predictions["prediction"], items.type), items))
        relevant_keys = pack_keys(label_indices, to_int_array(pc.index_in(items, items)))
        is_relevant = np.isin(pack_keys(query_index, predicted_codes), relevant_keys) & (predicted_codes >= 0)
        relevant_counts = np.bincount(label_indices, minlength=len(query_rows))
        return predictions | {"actual": is_relevant.astype(np.int64), "relevant_count": relevant_counts[query_index]}
    columns = predictions | {"actual": to_float_array(labels)}
    if query.predicts_time:
        resolution = MICROS_PER_DAY if get_type_family(query.label_type) is TypeFamily.DATE else 1
        for name in columns.keys() - {"query_index"}:
            columns[name] = task.days_to_timestamps(query_rows, columns[name]) // resolution * resolution
    return columns
