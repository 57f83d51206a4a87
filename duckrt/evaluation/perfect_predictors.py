"""Reports a column that alone predicts a fold's labels almost perfectly, as a copy of the label would."""

from collections.abc import Iterator
from dataclasses import fields

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from duckrt.common.association import (
    compute_auroc,
    compute_explained_variance,
    compute_rank_correlation,
    encode_bins,
    encode_targets,
)
from duckrt.common.sql_text import quote_literal
from duckrt.features.calculator import FeatureCalculator
from duckrt.features.specs import FeatureSource, FeatureSpec, Transform, get_feature_source, list_feature_specs
from duckrt.graph.join_paths import find_join_paths
from duckrt.graph.nodes import to_float_array
from duckrt.graph.query_rows import QueryRows
from duckrt.pipeline.predict import EstimatorBatch
from duckrt.tasks.query import TaskType
from duckrt.tasks.task import Task

MAX_ROW_COUNT = 2000
MIN_ROW_COUNT = 20
MIN_MINORITY_COUNT = 5  # rows whose label is not the most frequent one
MIN_AUROC = 0.98
MIN_RANK_CORRELATION = 0.99
MIN_EXPLAINED_VARIANCE = {TaskType.BINARY: 0.9, TaskType.MULTICLASS: 0.85, TaskType.REGRESSION: 0.98}


def report_perfect_predictors(
    task: Task, last_batch: EstimatorBatch, scored_batches: list[tuple[QueryRows, pa.ChunkedArray]]
) -> None:
    """Add a notice for each such column. `scored_batches` holds the fold's query rows, with their actual values."""
    query = task.query
    labels = pa.chunked_array([chunk for _, batch_labels in scored_batches for chunk in batch_labels.chunks])
    if query.task_type not in MIN_EXPLAINED_VARIANCE or len(labels) < MIN_ROW_COUNT:
        return
    query_rows = QueryRows(
        *(np.concatenate([getattr(rows, field.name) for rows, _ in scored_batches]) for field in fields(QueryRows))
    )
    indices = np.argsort(query_rows.cutoff_time, kind="stable")[:: len(labels) // MAX_ROW_COUNT + 1]
    labels = labels.take(indices)
    label_values = _encode_categories(labels) if query.task_type is TaskType.MULTICLASS else to_float_array(labels)
    if len(labels) - np.unique(label_values, return_counts=True)[1].max() < MIN_MINORITY_COUNT:
        return
    for spec, values in _iter_column_values(task, last_batch, query_rows[indices]):
        if _is_perfect_predictor(values, not spec.is_text, label_values, query.task_type):
            table, column_name = get_feature_source(spec, task.graph.schema, query.target_table)
            name = f"{table.name}.{column_name}"
            task.workspace.add_notice(
                f"'{name}' alone predicts '{query.target_text}' almost perfectly. If it is written after the outcome, "
                f"this backtest is too optimistic: add exclude := [{quote_literal(name)}], or give its time in "
                "available_at."
            )


def _encode_categories(values: pa.ChunkedArray) -> np.ndarray:
    return to_float_array(pc.index_in(values, pc.unique(values)))


def _iter_column_values(
    task: Task, batch: EstimatorBatch, query_rows: QueryRows
) -> Iterator[tuple[FeatureSpec, np.ndarray]]:
    """Yield the columns that `query_rows` read: their own, their ancestors' and untimed children's.

    Aggregates of timed events are omitted, since their timestamps already keep later rows out.
    """
    graph = task.graph
    schema = graph.schema
    visibility = batch.context.visibility
    profile = batch.estimator.get_scalar_estimator(batch.context)[0].extractor.profile
    paths = find_join_paths(graph, profile, visibility)
    specs = [
        spec
        for spec in list_feature_specs(schema, graph.target_table, profile, paths, set(), 0, None)
        if spec.expression
        and spec.expression.transform != Transform.WORDS
        and (spec.source == FeatureSource.OWN or _reads_untimed_children(task, spec))
    ]
    calculator = FeatureCalculator(graph, profile, visibility, query_rows)
    features = calculator.compute_features(specs, to_float_array)
    for index, spec in enumerate(specs):
        yield spec, _encode_categories(features.texts[index]) if spec.is_text else features.numbers[:, index]


def _reads_untimed_children(task: Task, spec: FeatureSpec) -> bool:
    if spec.path.parent_links or len(spec.path.child_links) != 1:
        return False
    child_table = spec.path.get_end_table(task.graph.schema, task.graph.target_table)
    return task.has_unordered_labels or child_table.time_column is None


def _is_perfect_predictor(values: np.ndarray, is_ordered: bool, labels: np.ndarray, task_type: TaskType) -> bool:
    """`values` and `labels` are [rows]."""
    is_regression = task_type is TaskType.REGRESSION
    explained_variance = compute_explained_variance(
        encode_bins(values, is_ordered), encode_targets(labels, is_regression)
    )
    if explained_variance >= MIN_EXPLAINED_VARIANCE[task_type]:
        return True
    if not is_ordered or task_type is TaskType.MULTICLASS:
        return False
    for missing_value in (-np.inf, np.inf):
        filled_values = np.where(np.isnan(values), missing_value, values)
        if is_regression:
            is_perfect = abs(compute_rank_correlation(filled_values, labels)) >= MIN_RANK_CORRELATION
        else:
            is_perfect = abs(compute_auroc(filled_values, labels == 1) - 0.5) >= MIN_AUROC - 0.5
        if is_perfect:
            return True
    return False
