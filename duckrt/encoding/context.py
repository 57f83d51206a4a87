"""The inputs that every encoding step of one prediction query shares."""

from collections.abc import Hashable
from dataclasses import dataclass, field, replace
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import pyarrow as pa

from duckrt.common.compute_once import OnceCache
from duckrt.common.model_options import ModelOptions
from duckrt.features.calculator import FeatureCalculator, LabelEncoder, RawFeatures
from duckrt.features.shared_buckets import SharedEventBuckets
from duckrt.features.specs import FeatureSpec
from duckrt.features.target import encode_numeric_labels
from duckrt.graph.nodes import Graph
from duckrt.graph.profile import DatabaseProfile, build_profile
from duckrt.graph.query_rows import QueryRows, VisibilityRules
from duckrt.model.config import ModelConfig
from duckrt.model.text_embeddings import embed_texts
from duckrt.sampler.rtj.index import SamplerIndex
from duckrt.tasks.series_source import SeriesSource

MAX_EMBEDDED_CHARACTERS = 200


@dataclass
class EncodingContext:
    graph: Graph
    visibility: VisibilityRules
    target_name: str  # the name of the target cell, as the model reads it
    horizon: float | None
    max_cells: int  # in one context
    options: ModelOptions
    config: ModelConfig
    encode_labels: LabelEncoder = encode_numeric_labels
    series: SeriesSource | None = None  # see Task.series
    shared_buckets: SharedEventBuckets | None = None  # set if the call has several anchors or folds
    # `replace` does not copy this field, so an index never outlives its `graph` and `visibility`.
    sampler_indexes: OnceCache[Hashable, SamplerIndex] = field(default_factory=OnceCache, init=False, compare=False)
    # What the batches of one estimator share. The key is a part of that estimator, so the value is freed with it.
    batch_cache: WeakKeyDictionary[Any, Any] = field(default_factory=WeakKeyDictionary, init=False, compare=False)

    def build_profile(self, cutoff_time: int, reference_time: int) -> DatabaseProfile:
        """Pretraining overrides this and `compute_features`, so that many fits share their results."""
        return build_profile(self.graph, cutoff_time, reference_time, self.horizon)

    def compute_features(
        self, profile: DatabaseProfile, rows: QueryRows, specs: list[FeatureSpec], encode_labels: LabelEncoder
    ) -> RawFeatures:
        calculator = FeatureCalculator(self.graph, profile, self.visibility, rows, self.shared_buckets)
        return calculator.compute_features(specs, encode_labels)

    def with_constant_labels(self, value: float) -> "EncodingContext":
        """Return a copy in which every label is encoded as `value`, for labels that are not numbers."""
        return replace(self, encode_labels=lambda labels: np.full(len(labels), value))

    def embed_texts(self, strings: pa.ChunkedArray) -> np.ndarray:
        """[strings, embedding width], from the first MAX_EMBEDDED_CHARACTERS of each string."""
        workspace = self.graph.workspace
        with workspace.time_stage("text"):
            texts = [(text or "")[:MAX_EMBEDDED_CHARACTERS] for text in strings.to_pylist()]
            return embed_texts(texts, self.config.embedder, lambda _: workspace.check_cancelled())
