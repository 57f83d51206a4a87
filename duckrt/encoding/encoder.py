"""The interface that hides the differences between the built-in model and RT-J from estimators."""

from typing import ClassVar, Protocol

import numpy as np

from duckrt.encoding.batch import ContextBatch
from duckrt.encoding.builtin_encoder import BuiltinEncoder
from duckrt.encoding.context import EncodingContext
from duckrt.encoding.extractor import FeatureExtractor
from duckrt.encoding.rtj.encoder import RtjEncoder
from duckrt.encoding.rtj.statistics import DatabaseStatistics
from duckrt.graph.query_rows import QueryRows
from duckrt.model.cells import Cells
from duckrt.model.config import ModelConfig
from duckrt.tasks.task import TrainingSplit


class ContextEncoder(Protocol):
    """Converts query rows to one cell style, and that style's decoder outputs to logits or quantiles."""

    has_feature_cells: ClassVar[bool]  # contexts include target statistics of the aggregate features
    supports_zero_shot: ClassVar[bool]  # the model can predict a binary target from its name alone
    supports_pushdown: ClassVar[bool]  # contexts read only the rows that the sampling steps reach
    predicts_z_score: ClassVar[bool]  # the number decoder outputs one z-score, for binary targets too

    @staticmethod
    def fit_layout(
        context: EncodingContext, split: TrainingSplit, extractor: FeatureExtractor, labels: np.ndarray
    ) -> DatabaseStatistics | None:
        """Adapt the steps of `extractor` to this style, and return the normalization statistics if it needs any."""

    @property
    def uses_boolean_decoder(self) -> bool: ...

    @property
    def has_fitted_quantiles(self) -> bool:
        """Whether the quantiles of `calibrate_outputs` are reliable enough to integrate into a mean."""

    def count_draws(self, context: EncodingContext) -> int:
        """The number of contexts whose outputs are averaged for each row."""

    def get_batch_size(self, context: EncodingContext, row_count: int) -> int:
        """How many of `row_count` rows to encode at once, if all their draws are held in memory."""

    def build_contexts(
        self, context: EncodingContext, query_rows: QueryRows, features: np.ndarray | None, draw: int = 0
    ) -> ContextBatch:
        """Build one context for each row. `features` [rows, features] are computed if needed and None."""

    def encode_labels(self, labels: np.ndarray) -> np.ndarray:
        """Map `labels` to the scale on which the decoder is trained."""

    def calibrate_outputs(self, decoded: np.ndarray) -> np.ndarray:
        """Map the decoder's outputs to [rows, 1] logits, or [rows, quantiles] standardized labels."""

    def decode_logits(self, decoded: np.ndarray) -> np.ndarray:
        """Map the decoder's outputs for a binary target to [rows] logits, with no fitted calibration."""

    def decode_label_cells(self, values: np.ndarray) -> np.ndarray:
        """Recover the labels from the first channel of label cells."""

    def set_label_cells(self, cells: Cells, cell_indices: np.ndarray, labels: np.ndarray) -> None:
        """Overwrite, in place, the label cells at `cell_indices` with `labels`."""

    def build_baseline_values(self, cells: Cells, is_raw: np.ndarray) -> np.ndarray:
        """Return a copy of `cells.value` in which the column and label cells marked by `is_raw` are average."""


_ENCODER_CLASSES: dict[str, type[ContextEncoder]] = {"evidence": BuiltinEncoder, "rt-j": RtjEncoder}


def get_encoder_class(config: ModelConfig) -> type[ContextEncoder]:
    return _ENCODER_CLASSES[config.cell_style]
