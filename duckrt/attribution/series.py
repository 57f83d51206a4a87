"""Explains a forecast that blends the series model with the one-step relational model."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
from scipy.special import expit

from duckrt.attribution.allocation import distribute_effect
from duckrt.attribution.descriptions import DescriptionFormatter, build_number_attribution
from duckrt.attribution.explanation import Attribution, Explanation, FeatureGroup
from duckrt.attribution.names import format_column_noun
from duckrt.attribution.scalar import explain_scalar
from duckrt.attribution.sentences import Phrase, ValueFormat
from duckrt.attribution.tree_paths import TreePathExplainer
from duckrt.common.cycles import CYCLE_NAMES
from duckrt.common.workspace import Workspace
from duckrt.encoding.context import EncodingContext
from duckrt.features.series.inputs import LEVEL_HALF_LIVES, SCALE_HALF_LIVES, SeriesTopic
from duckrt.features.target import logit
from duckrt.graph.query_rows import QueryRows
from duckrt.heads.backbone import Backbone
from duckrt.heads.estimator import ENSEMBLE_METHOD
from duckrt.heads.series.blend import SeriesForecast
from duckrt.heads.series.estimator import SeriesEstimator, StepLayout
from duckrt.heads.series.model import SeriesChunk, SeriesModel
from duckrt.heads.series.regressor import build_tree_features, list_linear_terms
from duckrt.tasks.covariates import describe_covariate
from duckrt.tasks.query import PredictionQuery

MAX_BATCH_ROWS = 20_000

_Source = tuple[SeriesTopic, int]  # a topic, and the index of its covariate or relational feature
_HISTORY: _Source = (SeriesTopic.HISTORY, 0)
_SEASON: _Source = (SeriesTopic.SEASON, 0)


def explain_series(
    estimator: SeriesEstimator,
    query: PredictionQuery,
    context: EncodingContext,
    query_rows: QueryRows,
    backbone: Backbone,
    k: int,
) -> Iterator[tuple[QueryRows, Explanation]]:
    for start in range(0, len(query_rows), MAX_BATCH_ROWS):
        rows = query_rows[start : start + MAX_BATCH_ROWS]
        layout = StepLayout.from_rows(rows)
        # The built-in encoder explains all the rows in one batch.
        ((_, relational),) = explain_scalar(estimator.relational, query, context, layout.entity_rows, backbone, k)
        explanation = _repeat_for_rows(relational, layout.row_entities)
        if estimator.model:
            formatter = DescriptionFormatter(query, context, estimator.relational, rows)
            explanation = _add_series_model(estimator, formatter, layout, relational, explanation, backbone)
        yield rows, explanation


def _repeat_for_rows(explanation: Explanation, indices: np.ndarray) -> Explanation:
    predictions = {name: values[indices] for name, values in explanation.predictions.items()}
    return replace(
        explanation,
        predictions=predictions | {"query_index": np.arange(len(indices))},
        score=explanation.score[indices],
        baseline=explanation.baseline[indices],
        attributions=[each.take(indices, each.effects[indices]) for each in explanation.attributions],
    )


def _add_series_model(
    estimator: SeriesEstimator,
    formatter: DescriptionFormatter,
    layout: StepLayout,
    relational: Explanation,
    repeated: Explanation,
    backbone: Backbone,
) -> Explanation:
    """The series model is explained against the relational model's baseline. `repeated` has a row for each result."""
    model = estimator.model
    assert model and estimator.blend
    context = formatter.context
    workspace = context.graph.workspace
    forecasts = []
    chunk_effects = []
    chunk_values = []
    chunk_medians = []
    for chunk in model.iter_chunks(
        context, formatter.extractor, layout.entity_rows, layout.entity_indices, layout.steps
    ):
        forecasts.append(model.predict(chunk, context.options.level, backbone)[ENSEMBLE_METHOD])
        chunk_effects.append(_compute_effects(model, chunk, forecasts[-1], workspace))
        chunk_values.append(_compute_displayed_values(model, chunk))
        chunk_medians.append(_compute_covariate_medians(model, chunk))
    inputs = layout.build_blend_inputs(SeriesForecast.concatenate(forecasts), relational.predictions)
    columns = model.finish_columns(estimator.blend.blend_columns(inputs))
    name = "probability" if model.decomposition.is_binary else "prediction"
    weights = estimator.blend.mean.compute_row_weights(inputs)
    attributions = [replace(each, effects=each.effects * weights) for each in repeated.attributions]

    values = {source: column[layout.row_forecasts] for source, column in _concatenate_columns(chunk_values).items()}
    medians = np.concatenate(chunk_medians, 1)[:, layout.row_forecasts]
    effects = {
        source: column[layout.row_forecasts] - weights * column[layout.first_forecasts]
        for source, column in _concatenate_columns(chunk_effects).items()
    }
    relational_effects = weights * (repeated.score - repeated.baseline)
    effects[_HISTORY] = columns[name] - repeated.baseline - relational_effects - sum(effects.values())
    attributions += _describe_sources(model, formatter, values, effects, repeated.baseline, medians)
    predictions = {"query_index": repeated.predictions["query_index"], **columns}
    return replace(repeated, predictions=predictions, score=columns[name], attributions=attributions)


def _concatenate_columns(chunks: list[dict[_Source, np.ndarray]]) -> dict[_Source, np.ndarray]:
    return {source: np.concatenate([chunk[source] for chunk in chunks]) for source in chunks[0]}


def _compute_effects(
    model: SeriesModel, chunk: SeriesChunk, forecast: SeriesForecast, workspace: Workspace
) -> dict[_Source, np.ndarray]:
    """Return the effect on the mean of each source but the history, which is the remainder."""
    inputs = chunk.inputs
    regressor = model.regressor
    terms = list_linear_terms(inputs, regressor.is_binary)
    linear_weight = 1 - regressor.mean_tree_weight if regressor.is_binary and regressor.mean_trees else 1
    contributions = [
        (term, linear_weight * weight * term.values)
        for term, weight in zip(terms, regressor.linear_weights, strict=True)
    ]
    if regressor.mean_trees:
        features = build_tree_features(inputs, regressor.compute_linear_scores(inputs))
        by_feature = TreePathExplainer(regressor.mean_trees, workspace).compute_contributions(features)
        contributions += zip(inputs.features, regressor.mean_tree_weight * by_feature[:, :-1].T, strict=True)
    scores = {source: np.zeros(len(chunk.rows)) for source in _list_sources(model)}
    for feature, values in contributions:
        if feature.topic is not SeriesTopic.HISTORY:
            scores[feature.topic, feature.index] += values
    total = sum(scores.values())
    if regressor.is_binary:
        probability = forecast.columns["probability"]
        change = probability - expit(logit(probability) - total)
        return dict(zip(scores, distribute_effect(change, np.column_stack([*scores.values()])).T, strict=True))

    effects = {source: regressor.mean_factor * inputs.scale * values for source, values in scores.items()}
    # What remains is the history's own forecast, times the factors.
    remainder = forecast.columns["prediction"] - model.decomposition.offset - sum(effects.values())
    without_covariates = remainder / inputs.covariate_factor
    effects[_SEASON] += without_covariates * (1 - 1 / inputs.seasonal_factor)
    if effect := model.decomposition.covariate_effect:
        log_effects = effect.compute_log_effects(chunk.panel)[:, chunk.rows.entity, chunk.rows.target]
        for index, values in enumerate(distribute_effect(remainder - without_covariates, log_effects.T).T):
            effects[SeriesTopic.COVARIATE, index] += values
    return effects


def _list_sources(model: SeriesModel) -> list[_Source]:
    covariates = [(SeriesTopic.COVARIATE, index) for index in range(len(model.covariate_specs))]
    return [_SEASON, *covariates, *((SeriesTopic.RELATIONAL, index) for index in range(len(model.relational_specs)))]


def _compute_displayed_values(model: SeriesModel, chunk: SeriesChunk) -> dict[_Source, np.ndarray]:
    inputs = chunk.inputs
    decomposition = model.decomposition
    level = inputs.relative_levels[LEVEL_HALF_LIVES.index(SCALE_HALF_LIVES[0])] * inputs.level + decomposition.offset
    values = {_HISTORY: 1 - level if decomposition.is_flipped else level, _SEASON: inputs.seasonal_factor}
    for index, spec in enumerate(model.covariate_specs):
        covariate = chunk.panel.covariates[index, chunk.rows.entity, chunk.rows.target]
        values[SeriesTopic.COVARIATE, index] = np.exp(covariate) if spec.is_logarithm else covariate
    for feature in inputs.features:
        if feature.topic is SeriesTopic.RELATIONAL:
            values[feature.topic, feature.index] = feature.values
    return values


def _compute_covariate_medians(model: SeriesModel, chunk: SeriesChunk) -> np.ndarray:
    """[covariates, forecasts]: the median over the entity's own past windows, or NaN if it has none."""
    panel = chunk.panel
    history = np.where(np.isnan(panel.values), np.nan, panel.covariates[:, :, : panel.values.shape[1]])
    has_history = np.isfinite(history).any(2)
    medians = np.full(has_history.shape, np.nan)
    if has_history.any():
        medians[has_history] = np.nanmedian(history[has_history], 1)
    is_logarithm = [spec.is_logarithm for spec in model.covariate_specs]
    medians[is_logarithm] = np.exp(medians[is_logarithm])
    return medians[:, chunk.rows.entity]


def _describe_sources(
    model: SeriesModel,
    formatter: DescriptionFormatter,
    values: dict[_Source, np.ndarray],
    effects: dict[_Source, np.ndarray],
    baseline: np.ndarray,
    covariate_medians: np.ndarray,
) -> Iterator[Attribution]:
    def describe(
        source: _Source, group: FeatureGroup, description: str, typical: np.ndarray | float, phrase: Phrase
    ) -> Attribution:
        return build_number_attribution(group, description, values[source], effects[source], typical, phrase)

    if model.decomposition.is_binary:
        phrase = Phrase.from_subject("The recent rate of the outcome", ValueFormat.FRACTION)
    else:
        phrase = Phrase.from_subject("The recent level of the outcome")
    group = formatter.get_label_group("own")
    yield describe(_HISTORY, group, "recent level of its own outcomes", baseline, phrase)
    if periods := model.decomposition.periods:
        cycles = " and the ".join(CYCLE_NAMES[period] for period in periods)
        group = formatter.get_label_group("season")
        subject = f"At this point of the {cycles}, the outcome"
        phrase = Phrase(f"{subject} runs at ", " of its average", ValueFormat.FRACTION, {None: f"{subject} is unknown"})
        yield describe(_SEASON, group, f"seasonal index of the forecast window within the {cycles}", 1.0, phrase)
    for index, spec in enumerate(model.covariate_specs):
        table, column, description = describe_covariate(formatter.context.graph, spec)
        group = FeatureGroup(table.name, column.name if column else None, "known ahead")
        _, _, subject = describe_covariate(formatter.context.graph, spec, format_column_noun)
        phrase = Phrase.from_subject(f"The {subject}")
        yield describe((SeriesTopic.COVARIATE, index), group, description, covariate_medians[index], phrase)
    if sources := [source for source in effects if source[0] is SeriesTopic.RELATIONAL]:
        features, feature_effects = (
            np.column_stack([columns[source] for source in sources]) for columns in (values, effects)
        )
        yield from formatter.describe_features(model.relational_specs, features, feature_effects)
