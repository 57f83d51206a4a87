"""The interface that the scalar, candidate and zero-shot estimators share."""

from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Protocol, Self

import numpy as np

from duckrt.encoding.context import EncodingContext
from duckrt.encoding.extractor import FeatureExtractor
from duckrt.graph.query_rows import QueryRows
from duckrt.heads.backbone import Backbone
from duckrt.heads.predictions import Predictions
from duckrt.model.cells import Cells
from duckrt.tasks.query import PredictionQuery
from duckrt.tasks.task import TrainingSplit

if TYPE_CHECKING:
    from duckrt.heads.scalar import ScalarEstimator

# Values of the `method` column of rt_evaluate and rt_backtest.
ENSEMBLE_METHOD = "duckrt"
TRANSFORMER_METHOD = "transformer"
TREES_METHOD = "trees"
METHODS = (ENSEMBLE_METHOD, TRANSFORMER_METHOD, TREES_METHOD)

MAX_BATCH_CELLS = 2**18  # in one batch of `encode_contexts`


class Estimator(Protocol):
    @classmethod
    def fit(
        cls, context: EncodingContext, split: TrainingSplit, query: PredictionQuery, backbone: Backbone | None
    ) -> Self:
        """With `backbone` None, no trees or calibration are fitted, as for head := 'none'."""

    def predict(
        self,
        context: EncodingContext,
        query_rows: QueryRows,
        backbone: Backbone,
        k: int,
        methods: Iterable[str] = (ENSEMBLE_METHOD,),
    ) -> dict[str, Predictions]:
        """Return each method's result columns, from one pass of the transformer.

        `k` is the length of a ranking. TREES_METHOD is omitted if no trees were fitted.
        """

    def encode_contexts(self, context: EncodingContext, query_rows: QueryRows) -> Iterator[Cells]:
        """Yield one context for each row, in batches. For classes and items, it is that of the top candidate."""

    def encode_training_examples(
        self, context: EncodingContext, split: TrainingSplit
    ) -> tuple[Cells, np.ndarray] | None:
        """Return the training rows' contexts and their labels on the decoder's scale, or None if there are none."""

    def count_contexts_per_row(self, context: EncodingContext) -> int:
        """The maximum number of contexts that the transformer reads to predict one row."""

    def count_training_examples_per_row(self, context: EncodingContext) -> int:
        """The maximum number of contexts that `encode_training_examples` returns for one row."""

    def get_scalar_estimator(self, context: EncodingContext) -> tuple["ScalarEstimator", EncodingContext]:
        """Return the estimator that builds the contexts of `encode_contexts`, and the context to call it with."""

    def get_pushdown_extractor(self) -> FeatureExtractor | None:
        """Return the extractor that determines which rows `predict` reads, or None if it may read any row."""
