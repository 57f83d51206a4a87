"""Encodes held-out rows of a query as labeled contexts, with the same code that rt_predict uses."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import pyarrow as pa

from duckrt.common.errors import DuckrtError, ResourceError
from duckrt.common.sql_parser import format_expression
from duckrt.encoding.context import EncodingContext
from duckrt.features.target import encode_numeric_labels
from duckrt.heads.scalar import ScalarEstimator
from duckrt.model.examples import Examples
from duckrt.pipeline.database import PreparedDatabase
from duckrt.pipeline.task_factory import create_task
from duckrt.pipeline.transformer import build_encoding_context
from duckrt.pretraining.feature_cache import CachingContext, FeatureCache
from duckrt.pretraining.mining import TARGET_LIST_FUNCTION
from duckrt.pretraining.splits import MinedSplit, SplitSampler
from duckrt.tasks.expressions import analyze_expression, parse_expression
from duckrt.tasks.query import PredictionQuery, TaskType
from duckrt.tasks.task import TrainingSplit

SPLITS_PER_TARGET = 2
MIN_SPLITS_PER_CALL = 4  # preparing a call costs as much as several fits
CONTEXT_SIZE_FACTORS = (1, 1, 1, 1, 1.5, 2.5)  # multiples of the model's default `cells`
LABEL_FLIP_PROBABILITY = 0.5

MIN_REGRESSION_WEIGHT = 0.6
MAX_EXAMPLE_WEIGHT = 3
FEATURELESS_REGRESSION_WEIGHT = 0.5


def build_examples(database: PreparedDatabase) -> list[Examples]:
    """Return the examples of a few random train/test splits of each target of the call."""
    rng = np.random.default_rng(database.plan.options.seed)
    # The first fit profiles the database for all of them, so it must be the one that sees most of it.
    samples = sorted(_iter_splits(database, rng), key=lambda sample: -sample[1].split.cutoff_time)
    if not samples:
        return []
    cache = FeatureCache([rows for _, mined in samples for rows in (mined.split.train_rows, mined.split.query_rows)])
    parts = []
    for query, mined in samples:
        context = CachingContext.from_context(build_encoding_context(database, query, mined.split.visibility), cache)
        context.max_cells = round(context.max_cells * rng.choice(CONTEXT_SIZE_FACTORS))
        is_binary = query.task_type is not TaskType.REGRESSION
        if query.task_type is TaskType.BINARY and rng.random() < LABEL_FLIP_PROBABILITY:
            context.encode_labels = _encode_flipped_labels
        if examples := _encode_examples(context, mined.split, mined.test_labels, is_binary):
            parts.append(examples)
    return parts


def _iter_splits(database: PreparedDatabase, rng: np.random.Generator) -> Iterator[tuple[PredictionQuery, MinedSplit]]:
    queries = _list_target_queries(database)
    for query in queries:
        # The task ends one horizon after the mined anchor, so that the anchor's own window has labels.
        horizon_micros = query.horizon.micros if query.horizon else 0
        try:
            task = create_task(database, query.anchors[0] + horizon_micros if query.anchors else None, query=query)
            sampler = SplitSampler(task, rng)
        except ResourceError:
            raise
        except DuckrtError:  # the data does not support this target
            continue
        for _ in range(max(SPLITS_PER_TARGET, MIN_SPLITS_PER_CALL // len(queries))):
            if mined := sampler.sample_split():
                yield query, mined


def _list_target_queries(database: PreparedDatabase) -> list[PredictionQuery]:
    """Return one query for each argument of the target, if that is a call of TARGET_LIST_FUNCTION."""
    query = database.query
    if not query.target_text.startswith(f"{TARGET_LIST_FUNCTION}("):
        return [query]
    queries = []
    for argument in parse_expression(query.target_text, "The target")["arguments"]:
        text = format_expression(argument["expression"])
        forecast = analyze_expression(argument["expression"], query.target_table, database.schema, "The target")
        task_type = TaskType.BINARY if forecast.type == "BOOLEAN" else TaskType.REGRESSION
        queries.append(
            replace(
                query,
                target_text=text,
                target_name=text,
                forecast=forecast,
                task_type=task_type,
                label_type=forecast.type,
            )
        )
    return queries


def _encode_flipped_labels(labels: pa.ChunkedArray) -> np.ndarray:
    return 1 - encode_numeric_labels(labels)


def _encode_examples(
    context: EncodingContext, split: TrainingSplit, test_labels: pa.ChunkedArray, is_binary: bool
) -> Examples | None:
    estimator = ScalarEstimator.fit_target(context, split, is_binary, None)
    target = estimator.extractor.target
    # A regression whose training labels are all equal has no scale to standardize by.
    if not (is_binary or target.quantiles[0] < target.quantiles[-1]):
        return None
    labels = context.encode_labels(test_labels)
    features = estimator.extractor.transform(context, split.query_rows)
    return Examples(
        cells=estimator.build_contexts(context, split.query_rows, features).cells,
        label=(labels if is_binary else target.standardize(labels)).astype(np.float32),
        weight=_compute_example_weights(estimator, features).astype(np.float32),
    )


def _compute_example_weights(estimator: ScalarEstimator, features: np.ndarray) -> np.ndarray:
    """[rows] loss weights. Imbalanced tasks and rows with large predictions get more, since they dominate the error."""
    target = estimator.extractor.target
    if target.is_binary:
        rate = target.positive_rate
        entropy = -(rate * np.log2(rate) + (1 - rate) * np.log2(1 - rate))
        return np.full(len(features), min(entropy**-0.5, MAX_EXAMPLE_WEIGHT))
    if not estimator.target_statistics.binned_means:
        return np.full(len(features), FEATURELESS_REGRESSION_WEIGHT)
    error_weights = target.compute_error_weights(estimator.target_statistics.predict_scores(features))
    return np.clip(np.sqrt(error_weights), MIN_REGRESSION_WEIGHT, MAX_EXAMPLE_WEIGHT)
