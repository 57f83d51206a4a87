"""The columns that a stored model relies on most, and the check that it can still read them."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from duckrt.common.errors import DuckrtError
from duckrt.common.sql_text import quote_literal
from duckrt.common.timestamps import MAX_TIMESTAMP
from duckrt.encoding.fitted_feature import FittedFeature
from duckrt.features.specs import Transform
from duckrt.graph.nodes import Graph, build_value_sql, get_node_table_name
from duckrt.heads.candidates.estimator import CandidateEstimator
from duckrt.heads.estimator import Estimator
from duckrt.heads.scalar import ScalarEstimator
from duckrt.schema.availability import get_availability_column
from duckrt.schema.model import Column, Table
from duckrt.schema.types import TypeFamily
from duckrt.tasks.query import PredictionQuery

# A main column explains this fraction of the label's variance, and this fraction of what the best column explains.
MIN_EXPLAINED_VARIANCE = 0.02
MIN_RELATIVE_VARIANCE = 0.25
MAX_CATEGORY_COUNT = 1000
MIN_FILLED_FRACTION = 0.9  # of the training rows, for a column that must not become all NULL
# A group of rows is unreadable if it has this many values, and the model knows at most this fraction of them.
MIN_CHECKED_ROW_COUNT = 10
MIN_PARTIAL_ROW_COUNT = 100  # a few rows of a partly transferred table may all belong to one entity
MAX_KNOWN_FRACTION = 0.1
MAX_QUOTED_LENGTH = 40
NEW_ROWS = "new_rows"

ColumnIndex = tuple[int, int]  # (table index, column index)


@dataclass
class InputColumn:
    table: int
    column: int
    categories: list[str] | None  # case-folded; None unless the column is categorical text
    is_required: bool  # whether nearly all training rows had a value


def list_input_columns(
    graph: Graph, query: PredictionQuery, estimator: Estimator, cutoff_time: int
) -> list[InputColumn]:
    """Describe the main columns of `estimator`, from the rows that it was fitted on."""
    variances: dict[ColumnIndex, float] = {}
    for index, variance in _iter_explained_variances(estimator):
        variances[index] = max(variances.get(index, 0.0), variance)
    threshold = max(MIN_EXPLAINED_VARIANCE, MIN_RELATIVE_VARIANCE * max(variances.values(), default=0.0))
    inputs = []
    for table in graph.schema.tables:
        is_labeled_sql = " AND label IS NOT NULL" if query.label and table is query.target_table else ""
        for column in graph.schema.get_value_columns(table):
            if variances.get((table.index, column.index), 0.0) < threshold:
                continue
            condition = f"visible_at <= {min(cutoff_time, MAX_TIMESTAMP - 1)}{is_labeled_sql}"
            rows_sql = _build_values_sql(table, column, condition)
            inputs.append(_describe_column(graph, table, column, rows_sql))
    return inputs


def _build_values_sql(table: Table, column: Column, condition: str) -> str:
    return f"SELECT {build_value_sql(column, 'r')} AS value FROM {get_node_table_name(table)} r WHERE {condition}"


def _describe_column(graph: Graph, table: Table, column: Column, rows_sql: str) -> InputColumn:
    (filled_fraction,) = graph.workspace.fetch_row(
        f"SELECT coalesce(favg((value IS NOT NULL)::INTEGER), 0) FROM ({rows_sql})"
    )
    is_required = filled_fraction >= MIN_FILLED_FRACTION and not get_availability_column(column)
    categories = None
    if column.family is TypeFamily.TEXT:
        rows = graph.workspace.fetch_rows(
            f"SELECT value, count(*) FROM ({rows_sql}) WHERE value IS NOT NULL GROUP BY value "
            f"ORDER BY value LIMIT {MAX_CATEGORY_COUNT + 1}"
        )
        # The fraction of values that occur once estimates how often new ones are to be expected (Good-Turing).
        is_closed = sum(count == 1 for _, count in rows) < MAX_KNOWN_FRACTION * sum(count for _, count in rows)
        categories = [value for value, _ in rows] if is_closed and len(rows) <= MAX_CATEGORY_COUNT else None
    return InputColumn(table.index, column.index, categories, is_required)


def _iter_explained_variances(estimator: Estimator) -> Iterator[tuple[ColumnIndex, float]]:
    if isinstance(estimator, ScalarEstimator):
        extractor = estimator.extractor
        for correlation in extractor.correlations:
            yield (correlation.table, correlation.column), correlation.correlation**2
        rate = extractor.target.positive_rate
        yield from _iter_category_variances(
            extractor.features, 4 * rate * (1 - rate) if extractor.target.is_binary else 1
        )
    elif isinstance(estimator, CandidateEstimator) and (scorer := estimator.generator.class_scorer):
        centered_codes = scorer.class_codes - scorer.class_priors @ scorer.class_codes  # [classes, code width]
        yield from _iter_category_variances(
            scorer.text_features, scorer.class_priors @ np.square(centered_codes).sum(1)
        )


def _iter_category_variances(
    features: list[FittedFeature], label_variance: float
) -> Iterator[tuple[ColumnIndex, float]]:
    for feature in features:
        expression = feature.spec.expression
        if feature.target_encoder and expression and expression.transform == Transform.CATEGORY and label_variance:
            squares = np.square(feature.target_encoder.effects).sum(1)  # [tokens]
            yield (expression.table, expression.column), float(squares.sum() / max(len(squares), 1) / label_variance)


def check_input_columns(
    inputs: list[InputColumn], graph: Graph, query: PredictionQuery, fit_time: int, now: int, model_name: str
) -> None:
    """Raise an error if one of `inputs` has only unseen categories, or only NULLs, in a group of rows."""
    for expected in inputs:
        table = graph.schema.tables[expected.table]
        column = table.get_column_by_index(expected.column)
        min_row_count = MIN_PARTIAL_ROW_COUNT if table in graph.partial_tables else MIN_CHECKED_ROW_COUNT
        is_known_sql = "value IN (FROM categories)" if expected.categories else "true"
        for group, condition in _list_row_groups(graph, table, query, fit_time, now).items():
            row_count, value_count, known_count = graph.workspace.fetch_row(
                f"SELECT count(*), count(value), count(value) FILTER ({is_known_sql}) "
                f"FROM ({_build_values_sql(table, column, condition)})",
                categories={"category": expected.categories or [""]},
            )
            subject = f"'{model_name}' relies on {table.format_columns(column)}, and in {group}"
            is_unknown = value_count >= min_row_count and known_count <= MAX_KNOWN_FRACTION * value_count
            if expected.categories and is_unknown:
                raise DuckrtError(
                    f"{subject}, {value_count - known_count:,} of {value_count:,} values are categories that it was "
                    f"not fitted on. It knows values such as '{expected.categories[0][:MAX_QUOTED_LENGTH]}'. "
                    "Map the new values to the fitted ones in a view, or fit again."
                )
            # `new_rows` may omit any column.
            if expected.is_required and group != NEW_ROWS and row_count >= min_row_count and not value_count:
                raise DuckrtError(
                    f"{subject}, all {row_count:,} values are NULL. Restore them, or fit again with "
                    f"exclude := [{quote_literal(table.format_columns(column))}]."
                )


def _list_row_groups(graph: Graph, table: Table, query: PredictionQuery, fit_time: int, now: int) -> dict[str, str]:
    """Return predicates on the node table, by description. None depends on `rows`, or reads past the anchor."""
    is_visible_sql = f"visible_at <= {max(query.anchors, default=now)}"
    groups = {f"the rows of '{table.name}'": is_visible_sql}
    if table in graph.timed_tables:
        groups["the rows that were added after the fit"] = f"{is_visible_sql} AND visible_at > {fit_time}"
    if table is query.target_table and query.label:
        groups["the rows to predict"] = f"{is_visible_sql} AND label IS NULL"
    if table is query.target_table and query.new_rows:
        groups[NEW_ROWS] = "is_new = 1"
    return groups
