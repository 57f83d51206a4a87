"""The ContextEncoder of the built-in model."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from duckrt.common.sorted_keys import rank_within_runs
from duckrt.encoding.batch import ContextBatch
from duckrt.encoding.builtin import build_builtin_contexts
from duckrt.encoding.cell_values import build_label_channels
from duckrt.encoding.context import EncodingContext
from duckrt.encoding.extractor import FeatureExtractor
from duckrt.features.target import SUMMARY_LEVELS
from duckrt.features.target_statistics import TargetStatistics
from duckrt.graph.query_rows import QueryRows
from duckrt.model.cells import Cells
from duckrt.model.channels import LABEL_ROLES, LabelChannel, Role, ValueChannel
from duckrt.tasks.task import TrainingSplit

# The quantile levels that successive numeric labels of a baseline context take.
BASELINE_LABEL_LEVELS = np.array([0.5, 0.25, 0.75, 0.1, 0.9, 0.4, 0.6])


@dataclass
class BuiltinEncoder:
    extractor: FeatureExtractor
    statistics: TargetStatistics

    has_feature_cells: ClassVar[bool] = True
    supports_zero_shot: ClassVar[bool] = False
    supports_pushdown: ClassVar[bool] = True
    predicts_z_score: ClassVar[bool] = False

    @staticmethod
    def fit_layout(
        context: EncodingContext, split: TrainingSplit, extractor: FeatureExtractor, labels: np.ndarray
    ) -> None:
        """`extractor` already holds the sampling steps and the column scales."""

    @property
    def uses_boolean_decoder(self) -> bool:
        return self.extractor.target.is_binary

    @property
    def has_fitted_quantiles(self) -> bool:
        return True

    def count_draws(self, context: EncodingContext) -> int:
        return 1

    def get_batch_size(self, context: EncodingContext, row_count: int) -> int:
        return max(row_count, 1)

    def build_contexts(
        self, context: EncodingContext, query_rows: QueryRows, features: np.ndarray | None, draw: int = 0
    ) -> ContextBatch:
        features = self.extractor.transform(context, query_rows) if features is None else features
        return build_builtin_contexts(self.extractor, context, query_rows, features, self.statistics)

    def encode_labels(self, labels: np.ndarray) -> np.ndarray:
        target = self.extractor.target
        return labels if target.is_binary else target.standardize(labels)

    def calibrate_outputs(self, decoded: np.ndarray) -> np.ndarray:
        return decoded

    def decode_logits(self, decoded: np.ndarray) -> np.ndarray:
        return decoded[:, 0]

    def decode_label_cells(self, values: np.ndarray) -> np.ndarray:
        target = self.extractor.target
        return values / 2 + target.positive_rate if target.is_binary else target.unstandardize(values)

    def set_label_cells(self, cells: Cells, cell_indices: np.ndarray, labels: np.ndarray) -> None:
        for channel, values in build_label_channels(self.extractor.target, labels).items():
            cells.value[cell_indices, channel] = values

    def build_baseline_values(self, cells: Cells, is_raw: np.ndarray) -> np.ndarray:
        target = self.extractor.target
        values = cells.value.copy()
        values[is_raw, ValueChannel.EFFECT] = 0
        values[is_raw, ValueChannel.STANDARDIZED_VALUE] = 0
        label_cells = np.flatnonzero(np.isin(cells.role, LABEL_ROLES))
        if target.is_binary:
            values[label_cells, LabelChannel.IS_POSITIVE] = target.positive_rate - 0.5
            return values
        # Equal labels would imply a target with no variance, so they are spread over the distribution.
        run_keys = cells.context[cells.row[label_cells]] * len(Role) + cells.role[label_cells]
        levels = BASELINE_LABEL_LEVELS[rank_within_runs(run_keys) % len(BASELINE_LABEL_LEVELS)]
        quantiles = target.standardize(np.array(target.quantiles))
        values[label_cells, LabelChannel.VALUE] = np.interp(levels, SUMMARY_LEVELS, quantiles)
        values[label_cells, LabelChannel.IS_POSITIVE] = (levels > 1 - target.positive_rate) - 0.5
        return values
