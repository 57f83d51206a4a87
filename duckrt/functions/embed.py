"""rt_embed: the final hidden state of each query row's target cell."""

import json
from collections.abc import Iterator
from functools import partial
from itertools import chain

import numpy as np

from duckrt.common.errors import DuckrtError
from duckrt.heads.backbone import Backbone
from duckrt.pipeline.database import PreparedDatabase, prepare_database
from duckrt.pipeline.execution import ExecutionContext, ResultBatch
from duckrt.pipeline.predict import EstimatorBatch, map_estimator_batches
from duckrt.pipeline.results import NO_QUERY_ROWS_NOTICE, build_key_columns
from duckrt.pipeline.task_factory import map_tasks
from duckrt.pipeline.transformer import load_backbone
from duckrt.planner.result_columns import build_embedding_column
from duckrt.tasks.task import Task

EMBEDDING_DECIMALS = 7  # embeddings are transferred as JSON text


def run_embed(execution: ExecutionContext) -> Iterator[ResultBatch]:
    database = prepare_database(execution)
    _check_embedding_width(database)
    backbone = load_backbone(database)
    task_results = map_tasks(
        lambda task: map_estimator_batches(partial(_embed_batch, task, backbone), database, task, None), database
    )
    if not any(task_results):
        database.workspace.add_notice(NO_QUERY_ROWS_NOTICE)
    return chain.from_iterable(task_results)


def _embed_batch(task: Task, backbone: Backbone, batch: EstimatorBatch) -> ResultBatch:
    cell_batches = batch.estimator.encode_contexts(batch.context, batch.query_rows)
    states = np.concatenate([backbone.compute_states(cells) for cells in cell_batches])  # [rows, d_model]
    embeddings = np.round(states.astype(np.float64), EMBEDDING_DECIMALS).tolist()
    return {**build_key_columns(task, batch.query_rows), "embedding": list(map(json.dumps, embeddings))}


def _check_embedding_width(database: PreparedDatabase) -> None:
    """The planner fixes the width of the result column without reading the stored model."""
    width = database.model_config.d_model
    if database.stored_model and build_embedding_column(width) not in database.plan.result_columns:
        raise DuckrtError(
            f"The fitted model's embeddings hold {width} numbers, which the call must know before it reads the table. "
            f"Add model := '{database.stored_model.metadata.options.model}', or fit again."
        )
