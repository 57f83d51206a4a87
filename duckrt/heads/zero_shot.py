"""Classification with no labels, by the embedding similarity of a row's text to the target's name or classes."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from scipy.special import expit, softmax

from duckrt.common import sql_parser
from duckrt.encoding.context import EncodingContext
from duckrt.encoding.encoder import get_encoder_class
from duckrt.graph.cells import gather_available_cells
from duckrt.graph.nodes import to_float_array
from duckrt.graph.query_rows import QueryRows
from duckrt.heads.backbone import Backbone
from duckrt.heads.candidates.vocabulary import MAX_CLASSES
from duckrt.heads.estimator import ENSEMBLE_METHOD, TREES_METHOD
from duckrt.heads.predictions import LabelValue, Predictions, build_class_predictions
from duckrt.heads.scalar import ScalarEstimator
from duckrt.heads.sentiment import compute_sentiment_axis, get_polarity
from duckrt.model.cells import Cells
from duckrt.schema.model import Column
from duckrt.schema.naming import split_identifier
from duckrt.schema.types import TypeFamily
from duckrt.tasks.query import DECISION_PROBABILITY, PredictionQuery, TaskType
from duckrt.tasks.task import TrainingSplit

# Unrelated texts have a cosine near 0.05, and a text about a phrase usually has one above 0.3.
DECISION_THRESHOLD = 0.25
LOGIT_SCALE = 12.0
POLARITY_STEP = 0.1  # the cosine with the sentiment axis between adjacent polarities
MAX_TEXTS_PER_ROW = 4
FULL_WEIGHT_WORD_COUNT = 8  # a shorter text, such as a code or a name, has less weight
_BOOLEAN_PREFIX = re.compile(r"^((is|was|has|are|about|flag) )+(?=.)")


def format_as_phrase(name: str) -> str:
    return " ".join(split_identifier(name, min_length_after_acronym=2)) or name


def list_enum_values(type_name: str) -> list[LabelValue]:
    """Return the values of an ENUM type, or [] for any other type or more than MAX_CLASSES values."""
    if not type_name.startswith("ENUM("):
        return []
    ((values,),) = sql_parser.fetch_rows(f"SELECT enum_range(NULL::{type_name})")
    return values if len(values) <= MAX_CLASSES else []


def _list_text_columns(context: EncodingContext) -> list[Column]:
    columns = context.graph.schema.get_value_columns(context.graph.target_table)
    return [column for column in columns if column.family is TypeFamily.TEXT]


@dataclass
class ZeroShotEstimator:
    scalar: ScalarEstimator  # fitted on no rows; it builds the contexts for rt_context and rt_embed
    phrases: list[str]  # one for each class, or the target's name
    classes: list[LabelValue] | None  # None for a binary target

    @staticmethod
    def supports_query(context: EncodingContext, query: PredictionQuery) -> bool:
        if query.task_type is TaskType.MULTICLASS:
            return bool(list_enum_values(query.label_type))
        if get_encoder_class(context.config).supports_zero_shot or context.options.head != "none":
            return False
        return query.task_type is TaskType.BINARY and not query.forecast and bool(_list_text_columns(context))

    @classmethod
    def fit(
        cls, context: EncodingContext, split: TrainingSplit, query: PredictionQuery, backbone: Backbone | None
    ) -> "ZeroShotEstimator":
        split = replace(split, query_rows=split.query_rows[:0])  # the transformer's progress total stays 0
        scalar = ScalarEstimator.fit_target(context.with_constant_labels(0.0), split, is_binary=True, backbone=None)
        if query.task_type is TaskType.BINARY:
            return cls(scalar, [_BOOLEAN_PREFIX.sub("", format_as_phrase(query.target_name))], None)
        classes = list_enum_values(query.label_type)
        return cls(scalar, [format_as_phrase(str(value)) for value in classes], classes)

    def predict(
        self,
        context: EncodingContext,
        query_rows: QueryRows,
        backbone: Backbone,
        k: int,
        methods: Iterable[str] = (ENSEMBLE_METHOD,),
    ) -> dict[str, Predictions]:
        predictions = self.predict_from_text(context, query_rows)
        return {method: predictions for method in methods if method != TREES_METHOD}

    def encode_contexts(self, context: EncodingContext, query_rows: QueryRows) -> Iterator[Cells]:
        scalar, context = self.get_scalar_estimator(context)
        return scalar.encode_contexts(context, query_rows)

    def encode_training_examples(self, context: EncodingContext, split: TrainingSplit) -> None:
        return None

    def count_contexts_per_row(self, context: EncodingContext) -> int:
        return 0

    def count_training_examples_per_row(self, context: EncodingContext) -> int:
        return 1

    def get_scalar_estimator(self, context: EncodingContext) -> tuple[ScalarEstimator, EncodingContext]:
        return self.scalar, context.with_constant_labels(0.0)

    def get_pushdown_extractor(self) -> None:
        return None

    def predict_from_text(self, context: EncodingContext, query_rows: QueryRows) -> Predictions:
        similarities = np.zeros((len(query_rows), len(self.phrases)))
        has_text = np.zeros(len(query_rows), bool)
        for _, weights, column_similarities in self.iter_similarities(context, query_rows):
            similarities += weights[:, None] * column_similarities
            has_text |= weights > 0
        if self.classes is not None:
            return build_class_predictions(self.classes, softmax(2 * LOGIT_SCALE * similarities, 1))
        probabilities = expit(LOGIT_SCALE * (similarities[:, 0] - DECISION_THRESHOLD) * has_text)
        return {
            "query_index": np.arange(len(query_rows)),
            "prediction": (probabilities >= DECISION_PROBABILITY).astype(np.int64),
            "probability": probabilities,
        }

    def iter_similarities(
        self, context: EncodingContext, query_rows: QueryRows
    ) -> Iterator[tuple[Column, np.ndarray, np.ndarray]]:
        """Yield each text column, its weight in each row [rows], and its similarities [rows, phrases]."""
        phrase_vectors, offsets = self._embed_phrases(context)
        graph = context.graph
        columns = _list_text_columns(context)
        without_tags = {
            column.field: f"trim(regexp_replace(r.{column.field}, '<[^>]*>', ' ', 'g'))" for column in columns
        }
        cells = {column.field: column for column in columns}
        texts = gather_available_cells(graph, graph.target_table, query_rows.row_id, query_rows, without_tags, cells)
        word_counts = [to_float_array(pc.count_substring_regex(texts[column.field], r"\S+"), 0) for column in columns]
        weights = np.minimum(np.reshape(word_counts, (len(columns), len(query_rows))), FULL_WEIGHT_WORD_COUNT) ** 2
        # Embedding is slow, so only the longest texts of each row are used.
        weights *= np.argsort(np.argsort(-weights, 0, kind="stable"), 0) < MAX_TEXTS_PER_ROW
        for column, column_weights in zip(columns, weights, strict=True):
            similarities = np.zeros((len(query_rows), len(phrase_vectors)))
            is_used = column_weights > 0
            if is_used.any():
                embeddings = context.embed_texts(texts[column.field].filter(is_used))
                similarities[is_used] = embeddings @ phrase_vectors.T + offsets
            yield column, column_weights / np.maximum(weights.sum(0), 1), similarities

    def _embed_phrases(self, context: EncodingContext) -> tuple[np.ndarray, np.ndarray | float]:
        """Return a vector for each phrase, and the offsets to add to a text's dot products with them."""
        polarities = np.array([get_polarity(phrase) for phrase in self.phrases], np.float64)  # None becomes NaN
        if np.isnan(polarities).any() or not polarities.any():
            return context.embed_texts(pa.chunked_array([self.phrases])).astype(np.float64), 0.0
        offsets = DECISION_THRESHOLD if self.classes is None else -POLARITY_STEP * polarities**2 / 2
        return np.outer(polarities, compute_sentiment_axis(context)), offsets
