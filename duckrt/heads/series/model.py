"""The fitted series model, and how it reads the database for a batch of query rows."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from duckrt.common.workspace import Workspace
from duckrt.encoding.context import EncodingContext
from duckrt.encoding.extractor import FeatureExtractor
from duckrt.features.calculator import FeatureCalculator
from duckrt.features.series.decomposition import SeriesDecomposition
from duckrt.features.series.groupings import Grouping, fetch_group_keys
from duckrt.features.series.inputs import SeriesInputBuilder, SeriesInputs
from duckrt.features.specs import FeatureSpec
from duckrt.graph.query_rows import QueryRows
from duckrt.heads.backbone import Backbone
from duckrt.heads.estimator import ENSEMBLE_METHOD, TRANSFORMER_METHOD, TREES_METHOD
from duckrt.heads.predictions import Predictions
from duckrt.heads.series.blend import SeriesForecast
from duckrt.heads.series.intervals import SeriesIntervals
from duckrt.heads.series.pretrained import PretrainedForecaster
from duckrt.heads.series.regressor import SeriesRegressor
from duckrt.heads.series.relational import compute_relational_features
from duckrt.tasks.covariates import CovariateSpec
from duckrt.tasks.query import DECISION_PROBABILITY
from duckrt.tasks.series_panel import SeriesPanel, SeriesRows

# These bound the memory of a prediction: entities × windows × (1 + covariates) in a panel, and in its running sums.
MAX_PANEL_CELLS = 20_000_000
MAX_CHUNK_CELLS = 600_000


def fetch_grouped_panel(
    context: EncodingContext,
    extractor: FeatureExtractor,
    entity_rows: QueryRows,
    groupings: list[Grouping],
    covariate_specs: list[CovariateSpec],
) -> SeriesPanel:
    """`entity_rows` have distinct, ascending row ids."""
    assert context.series
    panel = context.series.fetch_panel(entity_rows.row_id, covariate_specs)
    calculator = FeatureCalculator(context.graph, extractor.profile, context.visibility, entity_rows)
    panel.groups = fetch_group_keys(context.graph, calculator, entity_rows, groupings)
    return panel


@dataclass
class SeriesChunk:
    """The inputs of some successive forecasts of a batch."""

    panel: SeriesPanel
    rows: SeriesRows
    inputs: SeriesInputs


@dataclass
class SeriesModel:
    decomposition: SeriesDecomposition
    groupings: list[Grouping]
    covariate_specs: list[CovariateSpec]
    relational_specs: list[FeatureSpec]
    regressor: SeriesRegressor
    intervals: SeriesIntervals | None = None  # None for a binary target
    min_label: float = -np.inf
    is_integer: bool = False
    rounds_median: bool = False
    pretrained: PretrainedForecaster | None = None

    def iter_chunks(
        self,
        context: EncodingContext,
        extractor: FeatureExtractor,
        entity_rows: QueryRows,
        entity_indices: np.ndarray,
        steps: np.ndarray,
    ) -> Iterator[SeriesChunk]:
        """Yield the inputs for `steps[i]` of `entity_rows[entity_indices[i]]`.

        Row ids are distinct and ascending, and `entity_indices` are sorted, so the chunks are in the same order.
        """
        assert context.series
        relational_features = compute_relational_features(
            extractor, context, self.relational_specs, entity_rows, entity_indices, steps
        )
        cells_per_entity = (context.series.window_count + context.series.step_count) * (1 + len(self.covariate_specs))
        panel_size = max(MAX_PANEL_CELLS // cells_per_entity, 1)
        chunk_size = max(MAX_CHUNK_CELLS // cells_per_entity, 1)
        for panel_start in range(0, len(entity_rows), panel_size):
            panel_rows = entity_rows[panel_start : panel_start + panel_size]
            panel = fetch_grouped_panel(context, extractor, panel_rows, self.groupings, self.covariate_specs)
            for start in range(0, len(panel_rows), chunk_size):
                context.graph.workspace.check_cancelled()
                chunk = panel.take_entities(slice(start, start + chunk_size))
                entities = entity_indices - panel_start - start
                indices = np.flatnonzero((entities >= 0) & (entities < len(chunk.values)))
                rows = chunk.build_step_rows(entities[indices], steps[indices])
                inputs = SeriesInputBuilder(self.decomposition, chunk, is_training=False).compute_inputs(rows)
                yield SeriesChunk(chunk, rows, inputs.with_relational_features(relational_features[indices]))

    def predict(self, chunk: SeriesChunk, level: float, backbone: Backbone) -> dict[str, SeriesForecast]:
        """Return each method's columns before `finish_columns`. `level` is the coverage of the interval."""
        forecast = self.predict_without_transformer(chunk.inputs, level, backbone.workspace)
        if not self.pretrained:
            return {ENSEMBLE_METHOD: forecast, TREES_METHOD: forecast}
        pretrained = self.pretrained.predict(chunk.panel, chunk.rows, self.decomposition, backbone, level)
        return {
            ENSEMBLE_METHOD: self.pretrained.blend(forecast, pretrained),
            TREES_METHOD: forecast,
            TRANSFORMER_METHOD: replace(forecast, columns=pretrained.columns),
        }

    def predict_without_transformer(self, inputs: SeriesInputs, level: float, workspace: Workspace) -> SeriesForecast:
        mean, median = self.regressor.predict(inputs, workspace)
        if self.decomposition.is_binary:
            return SeriesForecast({"probability": mean}, inputs.scale, inputs.factor_change, inputs.noise)
        columns = {"prediction": mean, "median": median}
        if self.intervals:
            columns["lower"], columns["upper"] = median + self.intervals.predict_offsets(inputs, mean, level)
        columns = {name: values + self.decomposition.offset for name, values in columns.items()}
        return SeriesForecast(columns, inputs.scale, inputs.factor_change, inputs.noise)

    def finish_columns(self, columns: Predictions) -> Predictions:
        """Return the result columns: within the label's range, rounded like it, and in order."""
        if self.decomposition.is_binary:
            return {"prediction": (columns["probability"] >= DECISION_PROBABILITY).astype(np.int64), **columns}
        columns = {name: np.maximum(values, self.min_label) for name, values in columns.items()}
        median = np.round(columns["median"]) if self.rounds_median else columns["median"]
        lower, upper = (np.round(columns[name]) if self.is_integer else columns[name] for name in ("lower", "upper"))
        return columns | {"median": median, "lower": np.minimum(lower, median), "upper": np.maximum(upper, median)}
