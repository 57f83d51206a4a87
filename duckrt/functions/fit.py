"""rt_fit: a stored model, as the rows of a table."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import chain

from duckrt.features.drift.reference import build_drift_reference
from duckrt.heads.backbone import Backbone
from duckrt.pipeline.execution import ExecutionContext, ResultBatch
from duckrt.pipeline.fit import fit_task, prepare_fit
from duckrt.pipeline.task_factory import iter_tasks, map_tasks
from duckrt.pipeline.transformer import load_backbone
from duckrt.serialization.hash_check import compute_hash_probe
from duckrt.serialization.input_columns import list_input_columns
from duckrt.serialization.model_table import MODEL_TABLE_COLUMNS
from duckrt.serialization.stored_fits import FitKey
from duckrt.serialization.stored_model import StoredModel
from duckrt.serialization.weights import WeightsReference, load_embedded_weights, serialize_weights


def run_fit(execution: ExecutionContext) -> Iterator[ResultBatch]:
    database, metadata = prepare_fit(execution)
    options = database.plan.options
    time_limit = database.plan.parameters.finetune
    weights = serialize_weights(options.model, database.query.checkpoint_task)
    backbone: Backbone | None = None
    if time_limit:
        from duckrt.finetuning.trainer import finetune_model  # imports torch

        # The first task has the earliest anchor, so the weights are trained on no label that a later fit may not read.
        first_task = next(iter_tasks(database))
        result = finetune_model(database, first_task, time_limit)
        database = replace(database, first_task=first_task)
        metadata.finetuning_summary = result.summary
        database.workspace.add_notice(result.summary)
        if result.weights:
            weights = result.weights
            backbone = load_embedded_weights(weights, options, database.workspace, options.model)
    if backbone is None and options.head == "auto":
        backbone = load_backbone(database)
    fits = list(chain.from_iterable(map_tasks(lambda task: fit_task(database, task, backbone), database)))
    last_fit = max(fits, key=lambda fit: (fit.cutoff_time, fit.key == FitKey()))
    metadata.input_columns = list_input_columns(
        database.graph, database.query, last_fit.estimator, last_fit.cutoff_time
    )
    metadata.hash_probe = compute_hash_probe(database.workspace)
    metadata.drift_reference = build_drift_reference(database.graph, database.query, last_fit.cutoff_time, database.now)
    if isinstance(weights, WeightsReference):
        metadata.weights_reference = weights
        rows = StoredModel(metadata, fits, None).to_rows()
    else:
        rows = StoredModel(metadata, fits, weights).to_rows()
    yield {name: [row[index] for row in rows] for index, name in enumerate(MODEL_TABLE_COLUMNS)}
