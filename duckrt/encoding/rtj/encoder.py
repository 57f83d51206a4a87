"""The ContextEncoder of RT-J."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from duckrt.encoding.batch import ContextBatch
from duckrt.encoding.context import EncodingContext
from duckrt.encoding.extractor import FeatureExtractor
from duckrt.encoding.rtj.calibration import RtjCalibration
from duckrt.encoding.rtj.cells import build_rtj_contexts, list_tier_steps, round_to_bfloat16
from duckrt.encoding.rtj.statistics import DatabaseStatistics, fit_database_statistics
from duckrt.features.target import TargetDistribution, logit
from duckrt.graph.query_rows import QueryRows
from duckrt.model.cells import Cells
from duckrt.tasks.task import TrainingSplit

MAX_BATCH_CELLS = 2**18  # a text cell takes 1.5 kB
MIN_PROBABILITY = 0.01


@dataclass
class RtjEncoder:
    statistics: DatabaseStatistics
    calibration: RtjCalibration
    target: TargetDistribution

    has_feature_cells: ClassVar[bool] = False
    supports_zero_shot: ClassVar[bool] = True
    supports_pushdown: ClassVar[bool] = False  # random walks and random peers reach any row
    predicts_z_score: ClassVar[bool] = True

    @staticmethod
    def fit_layout(
        context: EncodingContext, split: TrainingSplit, extractor: FeatureExtractor, labels: np.ndarray
    ) -> DatabaseStatistics:
        extractor.steps = list_tier_steps(context.graph)
        with context.graph.workspace.time_stage("statistics"):
            return fit_database_statistics(context.graph, context.visibility, split.cutoff_time, labels)

    @property
    def uses_boolean_decoder(self) -> bool:
        return False

    @property
    def has_fitted_quantiles(self) -> bool:
        return self.calibration.is_fitted

    def count_draws(self, context: EncodingContext) -> int:
        return context.options.samples

    def get_batch_size(self, context: EncodingContext, row_count: int) -> int:
        return max(MAX_BATCH_CELLS // (context.max_cells * self.count_draws(context)), 1)

    def build_contexts(
        self, context: EncodingContext, query_rows: QueryRows, features: np.ndarray | None, draw: int = 0
    ) -> ContextBatch:
        return build_rtj_contexts(self.statistics, context, query_rows, draw)

    def encode_labels(self, labels: np.ndarray) -> np.ndarray:
        return self.statistics.label.standardize(labels)

    def calibrate_outputs(self, decoded: np.ndarray) -> np.ndarray:
        return self.calibration(decoded[:, 0], self.statistics.label, self.target)

    def decode_logits(self, decoded: np.ndarray) -> np.ndarray:
        probabilities = self.statistics.label.unstandardize(decoded[:, 0])
        return logit(np.clip(probabilities, MIN_PROBABILITY, 1 - MIN_PROBABILITY))

    def decode_label_cells(self, values: np.ndarray) -> np.ndarray:
        labels = np.round(self.statistics.label.unstandardize(values), 2)  # the cells have bfloat16 precision
        return np.clip(labels, 0, 1) if self.target.is_binary else np.maximum(labels, min(self.target.minimum, 0))

    def set_label_cells(self, cells: Cells, cell_indices: np.ndarray, labels: np.ndarray) -> None:
        cells.value[cell_indices, 0] = round_to_bfloat16(self.encode_labels(labels))

    def build_baseline_values(self, cells: Cells, is_raw: np.ndarray) -> np.ndarray:
        values = cells.value.copy()
        values[is_raw] = 0
        return values
