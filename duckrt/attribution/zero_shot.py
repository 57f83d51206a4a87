"""Explains a zero-shot prediction by the embedding similarities of the row's text columns."""

from collections.abc import Iterator

import numpy as np

from duckrt.attribution.allocation import distribute_effect
from duckrt.attribution.descriptions import DescriptionFormatter
from duckrt.attribution.explanation import Explanation
from duckrt.encoding.context import EncodingContext
from duckrt.graph.query_rows import QueryRows
from duckrt.heads.backbone import Backbone
from duckrt.heads.zero_shot import DECISION_THRESHOLD, ZeroShotEstimator
from duckrt.tasks.query import PredictionQuery


def explain_zero_shot(
    estimator: ZeroShotEstimator,
    query: PredictionQuery,
    context: EncodingContext,
    query_rows: QueryRows,
    backbone: Backbone,
    k: int,
) -> Iterator[tuple[QueryRows, Explanation]]:
    predictions = estimator.predict_from_text(context, query_rows)
    score = predictions["probability"]
    class_count = len(estimator.classes) if estimator.classes else 2  # a binary target lists no classes
    baseline = np.full(len(query_rows), 1 / class_count)
    predicted_classes = []
    if estimator.classes:
        predicted_classes = [estimator.classes.index(value) for value in predictions["prediction"]]

    columns = []
    terms = []
    for column, weight, cosines in estimator.iter_similarities(context, query_rows):
        if estimator.classes:
            margin = cosines[np.arange(len(query_rows)), predicted_classes] - cosines.mean(1)
        else:
            margin = cosines[:, 0] - DECISION_THRESHOLD
        columns.append(column)
        terms.append(weight * margin)

    attributions = []
    if columns:
        formatter = DescriptionFormatter(query, context, estimator.scalar, query_rows)
        effects = distribute_effect(score - baseline, np.column_stack(terms))  # [rows, columns]
        attributions = [
            formatter.describe_cells(query.target_table.index, column.index, True, query_rows.row_id, column_effects)
            for column, column_effects in zip(columns, effects.T, strict=True)
        ]
    yield query_rows, Explanation(predictions, score, baseline, attributions)
