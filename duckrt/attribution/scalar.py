"""Explains a binary probability or a regression mean."""

from collections.abc import Iterator

import numpy as np

from duckrt.attribution.allocation import compute_mean_gradients
from duckrt.attribution.contexts import TracedContexts
from duckrt.attribution.descriptions import DescriptionFormatter
from duckrt.attribution.explanation import Explanation
from duckrt.attribution.tree_paths import TreePathExplainer
from duckrt.common import progress
from duckrt.encoding.context import EncodingContext
from duckrt.graph.query_rows import QueryRows
from duckrt.heads.backbone import Backbone
from duckrt.heads.ensemble import ModelOutputs
from duckrt.heads.predictions import Predictions
from duckrt.heads.scalar import ScalarEstimator
from duckrt.tasks.query import PredictionQuery

# The columns of the ensemble's inputs.
STATE_COLUMNS = slice(None, -1)
TREE_COLUMN = -1


def explain_scalar(
    estimator: ScalarEstimator,
    query: PredictionQuery,
    context: EncodingContext,
    query_rows: QueryRows,
    backbone: Backbone,
    k: int,
) -> Iterator[tuple[QueryRows, Explanation]]:
    tree_explainer = TreePathExplainer(estimator.trees, backbone.workspace) if estimator.trees else None
    batch_size = estimator.encoder.get_batch_size(context, len(query_rows))
    if context.visibility.has_lead_times and query.steps:  # the steps of one entity are accumulated together
        batch_size = max(batch_size // query.steps, 1) * query.steps
    for start in range(0, len(query_rows), batch_size):
        rows = query_rows[start : start + batch_size]
        formatter = DescriptionFormatter(query, context, estimator, rows)
        yield rows, _explain_batch(estimator, formatter, backbone, tree_explainer)


def _explain_batch(
    estimator: ScalarEstimator,
    formatter: DescriptionFormatter,
    backbone: Backbone,
    tree_explainer: TreePathExplainer | None,
) -> Explanation:
    """Attribute the score to the transformer state and the tree score, and then each of those to its inputs."""
    context = formatter.context
    rows = formatter.rows
    encoder = estimator.encoder
    features = estimator.extractor.transform(context, rows)
    draws = [
        TracedContexts.from_batch(estimator, encoder.build_contexts(context, rows, features, draw))
        for draw in range(encoder.count_draws(context))
    ]
    progress.add_total(2 * len(rows) * len(draws))
    # Both are [draws, rows, d_model].
    states = np.array([backbone.compute_states(draw.cells) for draw in draws], np.float64)
    baseline_states = np.array([backbone.compute_states(draw.baseline) for draw in draws], np.float64)
    tree_contributions = tree_explainer.compute_contributions(features) if tree_explainer else np.zeros(features.shape)
    tree_baseline = np.full(len(rows), tree_explainer.baseline if tree_explainer else 0.0)
    inputs = np.column_stack([states.mean(0), tree_baseline + tree_contributions.sum(1)])
    baseline = np.column_stack([baseline_states.mean(0), tree_baseline])

    def predict(point: np.ndarray) -> Predictions:
        transformer_outputs = estimator.decode_states(point[:, STATE_COLUMNS].astype(np.float32), backbone)
        tree_scores = point[:, TREE_COLUMN] if tree_explainer else None
        outputs = ModelOutputs(transformer_outputs, tree_scores, point[:, STATE_COLUMNS])
        return estimator.build_predictions(outputs, context.options.level)

    def score(point: np.ndarray) -> np.ndarray:
        return predict(point)["probability" if estimator.extractor.target.is_binary else "prediction"]

    gradients = compute_mean_gradients(score, inputs, baseline)
    feature_effects = tree_contributions * gradients[:, TREE_COLUMN, None]
    state_gradients = gradients[:, STATE_COLUMNS] / len(draws)
    attributions = []
    for draw, state_change in zip(draws, states - baseline_states, strict=True):
        totals = (state_gradients * state_change).sum(1)
        through_cells, cell_attributions = draw.attribute_states(backbone, state_gradients, totals, features, formatter)
        feature_effects += through_cells
        attributions += cell_attributions
    specs = [feature.spec for feature in estimator.extractor.features]
    attributions += formatter.describe_features(specs, features, feature_effects)
    predictions = {"query_index": np.arange(len(rows)), **predict(inputs)}
    return Explanation(predictions, score(inputs), score(baseline), attributions)
