"""A selected feature with its fitted state, and the correlations of raw columns with the label."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from duckrt.encoding.context import EncodingContext
from duckrt.features.specs import FeatureSpec
from duckrt.features.text_encoders import EmbeddingRidgeEncoder, TargetEncoder


@dataclass
class FittedFeature:
    """A text feature has exactly one of the two encoders."""

    spec: FeatureSpec
    target_encoder: TargetEncoder | None = None
    embedding_encoder: EmbeddingRidgeEncoder | None = None
    prior: float = 1.0  # the prior relevance, from the length of the path and the similarity of the name

    def encode_text(self, context: EncodingContext, strings: pa.ChunkedArray) -> np.ndarray:
        """[rows, outputs]"""
        if self.embedding_encoder:
            return self.embedding_encoder.transform(context.embed_texts(strings))
        assert self.target_encoder
        return self.target_encoder.transform(strings)


@dataclass
class FeatureCorrelation:
    """The rank correlation between the label and a column, or the indicator of one of its values."""

    table: int
    column: int  # ROW_CELL for the table's row count
    equals: float | str | None
    correlation: float
