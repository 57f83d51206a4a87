"""The estimator that predicts all the steps of a forecast: a one-step relational model, and the series model."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from duckrt.common.parallel import run_parallel
from duckrt.common.sorted_keys import pack_keys, unpack_keys
from duckrt.encoding.context import EncodingContext
from duckrt.encoding.extractor import FeatureExtractor
from duckrt.graph.query_rows import QueryRows, StepRows
from duckrt.heads.backbone import Backbone
from duckrt.heads.estimator import ENSEMBLE_METHOD, TRANSFORMER_METHOD, TREES_METHOD
from duckrt.heads.predictions import Predictions
from duckrt.heads.scalar import ScalarEstimator, fit_with_validation
from duckrt.heads.series.blend import BlendInputs, SeriesBlend, SeriesForecast
from duckrt.heads.series.fitting import MIN_ONE_STEP_WINDOWS, SeriesFitter
from duckrt.heads.series.model import SeriesModel
from duckrt.model.cells import Cells
from duckrt.tasks.query import PredictionQuery, TaskType
from duckrt.tasks.task import TrainingSplit


@dataclass
class StepLayout:
    """Arranges a batch's rows as forecasts of distinct entities, and adds each entity's first step."""

    entity_rows: QueryRows  # by ascending row id
    entity_indices: np.ndarray  # [forecasts] into `entity_rows`
    steps: np.ndarray  # [forecasts]
    row_forecasts: np.ndarray  # [rows] the index of each row's forecast
    first_forecasts: np.ndarray  # [rows] the index of the forecast of the same entity at step 1

    @classmethod
    def from_rows(cls, rows: QueryRows) -> "StepLayout":
        _, first_rows, entities = np.unique(rows.row_id, return_index=True, return_inverse=True)
        row_keys = pack_keys(entities, rows.step if isinstance(rows, StepRows) else 1)
        first_keys = pack_keys(entities, 1)
        keys = np.union1d(row_keys, first_keys)
        return cls(rows[first_rows], *unpack_keys(keys), keys.searchsorted(row_keys), keys.searchsorted(first_keys))

    @property
    def row_entities(self) -> np.ndarray:
        """[rows] into `entity_rows`."""
        return self.entity_indices[self.row_forecasts]

    def build_blend_inputs(self, forecast: SeriesForecast, relational: Predictions) -> BlendInputs:
        """`forecast` has a row for each forecast, and `relational` for each entity."""
        return BlendInputs(
            self.steps[self.row_forecasts],
            forecast.take(self.row_forecasts),
            forecast.take(self.first_forecasts),
            {name: values[self.row_entities] for name, values in relational.items()},
        )


@dataclass
class SeriesEstimator:
    relational: ScalarEstimator  # predicts step 1
    model: SeriesModel | None = None  # without it, every step repeats step 1
    blend: SeriesBlend | None = None

    @classmethod
    def fit(
        cls, context: EncodingContext, split: TrainingSplit, query: PredictionQuery, backbone: Backbone | None
    ) -> "SeriesEstimator":
        source = context.series
        assert source
        context.options.validate(context.config)
        relational, validation = fit_with_validation(context, split, query.task_type is TaskType.BINARY, backbone)
        is_required = source.step_count > 1 or query.known_ahead
        if (
            backbone is None
            or not relational.extractor.features
            or not (is_required or source.window_count >= MIN_ONE_STEP_WINDOWS)
        ):
            return cls(relational)
        return cls(relational, *SeriesFitter(context, split, relational.extractor, validation, backbone).fit() or ())

    def predict(
        self,
        context: EncodingContext,
        query_rows: QueryRows,
        backbone: Backbone,
        k: int,
        methods: Iterable[str] = (ENSEMBLE_METHOD,),
    ) -> dict[str, Predictions]:
        """TREES_METHOD is the series model alone. TRANSFORMER_METHOD reads only history cells after step 1."""
        methods = list(methods)
        layout = StepLayout.from_rows(query_rows)
        relational, forecasts = run_parallel(
            lambda: self.relational.predict(context, layout.entity_rows, backbone, k, {*methods, ENSEMBLE_METHOD}),
            lambda: self._forecast_series(context, layout, backbone),
        )
        results = {
            method: {name: values[layout.row_entities] for name, values in columns.items()}
            for method, columns in relational.items()
        }
        if self.model and self.blend:
            inputs = layout.build_blend_inputs(forecasts[ENSEMBLE_METHOD], relational[ENSEMBLE_METHOD])
            results[ENSEMBLE_METHOD] = self.model.finish_columns(self.blend.blend_columns(inputs))
            for method in {TREES_METHOD, TRANSFORMER_METHOD}.intersection(methods, forecasts):
                columns = self.model.finish_columns(forecasts[method].take(layout.row_forecasts).columns)
                if method == TRANSFORMER_METHOD:
                    is_first = inputs.steps == 1
                    columns = {name: np.where(is_first, results[method][name], columns[name]) for name in columns}
                results[method] = columns
        index_column = {"query_index": np.arange(len(query_rows))}
        return {method: results[method] | index_column for method in methods if method in results}

    def _forecast_series(
        self, context: EncodingContext, layout: StepLayout, backbone: Backbone
    ) -> dict[str, SeriesForecast]:
        """Return each method's prediction for each forecast of `layout`, before the relational model's correction."""
        if not self.model:
            return {}
        extractor = self.relational.extractor
        chunks = self.model.iter_chunks(context, extractor, layout.entity_rows, layout.entity_indices, layout.steps)
        parts = [self.model.predict(chunk, context.options.level, backbone) for chunk in chunks]
        return {method: SeriesForecast.concatenate([part[method] for part in parts]) for method in parts[0]}

    def encode_contexts(self, context: EncodingContext, query_rows: QueryRows) -> Iterator[Cells]:
        return self.relational.encode_contexts(context, query_rows)

    def encode_training_examples(self, context: EncodingContext, split: TrainingSplit) -> tuple[Cells, np.ndarray]:
        return self.relational.encode_training_examples(context, split)

    def count_contexts_per_row(self, context: EncodingContext) -> int:
        return self.relational.count_contexts_per_row(context)

    def count_training_examples_per_row(self, context: EncodingContext) -> int:
        return self.relational.count_training_examples_per_row(context)

    def get_scalar_estimator(self, context: EncodingContext) -> tuple[ScalarEstimator, EncodingContext]:
        return self.relational, context

    def get_pushdown_extractor(self) -> FeatureExtractor | None:
        """The series model reads a query row's own events and ancestors, which a forecast always fetches."""
        return self.relational.get_pushdown_extractor()
