"""One rt_predict call, from the transferred tables to the result columns.

    prepare_database      verify the schema, exclude leaking columns, number each table's rows in time order
    map_tasks             one task for each anchor, and for each forecast step that needs its own fit
    list_query_groups     compute the labels in SQL, and select the rows to predict
    list_splits           give each row a training set that ends by the row's cutoff time
    fit_split             estimator.fit; with `fitted`, the stored model supplies the estimators instead
    predict_batch         estimator.predict, in batches of bounded size
    sort_by_source_row    restore the order of the caller's table

Tasks, groups, splits and batches are nested parallel maps. The other functions that read query rows (rt_explain,
rt_embed, rt_context, rt_sql and the backtests) call `map_estimator_batches`, and replace only the last two stages.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from duckrt.common import progress
from duckrt.common.parallel import Result, flat_map_parallel, map_parallel, round_task_count, run_parallel
from duckrt.common.protocol import SOURCE_ROW
from duckrt.encoding.context import EncodingContext
from duckrt.graph.query_rows import QueryRows
from duckrt.heads.backbone import Backbone
from duckrt.heads.estimator import ENSEMBLE_METHOD, Estimator
from duckrt.heads.predictions import Predictions, concatenate_predictions
from duckrt.pipeline.database import PreparedDatabase, prepare_database
from duckrt.pipeline.estimators import assign_stored_estimators, fit_split
from duckrt.pipeline.execution import ExecutionContext
from duckrt.pipeline.results import ColumnArrays, build_key_columns, sort_by_source_row, sort_by_step, take_rows
from duckrt.pipeline.task_factory import create_is_defined_task, map_tasks
from duckrt.pipeline.transformer import build_encoding_context, load_backbone
from duckrt.tasks.incomplete_loads import check_context_tables
from duckrt.tasks.task import QueryGroup, Task, TrainingSplit

MAX_CELLS_PER_BATCH = 2**21  # bounds the memory of a batch's contexts
# Each batch scans the large tables. So beyond this many, batches grow instead, by at most MAX_BATCH_GROWTH times.
PREFERRED_MAX_BATCH_COUNT = 16
MAX_BATCH_GROWTH = 4
BYTES_PER_CELL = 250  # a batch's peak memory, measured with the built-in model
MAX_CUTOFF_TIMES_PER_BATCH = 4096  # bounds the number of time buckets in one SQL statement

NO_CANDIDATES_NOTICE = "Some rows have no ranking, since no item was known by their cutoff time."


@dataclass(frozen=True)
class EstimatorBatch:
    """A batch of query rows, with the fitted estimator that may predict them and the data that it reads."""

    estimator: Estimator
    context: EncodingContext
    query_rows: QueryRows
    group_rows: QueryRows  # all the query rows that read the same label table


def predict(execution: ExecutionContext) -> list[ColumnArrays]:
    """Return the result columns of each task that has any."""
    database = prepare_database(execution)
    backbone = load_backbone(database)
    predict_columns = partial(_predict_columns, database, backbone, execution.reads_optional_columns)
    return [columns for columns in map_tasks(predict_columns, database) if columns]


def _predict_columns(
    database: PreparedDatabase, backbone: Backbone, reads_optional_columns: bool, task: Task
) -> ColumnArrays:
    # A target such as max(orders.price) is NULL for an empty window. A second, binary task predicts that.
    columns, is_defined = run_parallel(
        lambda: predict_task(database, task, backbone),
        lambda: (
            predict_task(database, create_is_defined_task(database, task), backbone) if reads_optional_columns else {}
        ),
    )
    if columns and task.query.may_be_null:
        columns["probability_defined"] = is_defined.get("probability", np.full(len(columns[SOURCE_ROW]), np.nan))
    return sort_by_step(columns) if columns and task.series else columns


def predict_task(database: PreparedDatabase, task: Task, backbone: Backbone) -> ColumnArrays:
    """Return the result columns of `task`, or an empty dict if there are no result rows."""

    def build_columns(batch: EstimatorBatch) -> ColumnArrays:
        query_rows = batch.query_rows
        predictions = predict_batch(database, batch, backbone)
        predictions = task.build_predictions(query_rows, predictions, database.plan.options.level)
        query_index = predictions.pop("query_index")  # [result rows]; a ranking has up to k for each query row
        if task.query.predicts_time:
            predictions = {name: task.days_to_timestamps(query_rows, days) for name, days in predictions.items()}
        if len(np.unique(query_index)) < len(query_rows):
            database.workspace.add_notice(NO_CANDIDATES_NOTICE)
        return take_rows(build_key_columns(task, query_rows), query_index) | predictions if len(query_index) else {}

    batch_results = [columns for columns in map_estimator_batches(build_columns, database, task, backbone) if columns]
    return sort_by_source_row(concatenate_predictions(batch_results)) if batch_results else {}


def map_estimator_batches(
    function: Callable[[EstimatorBatch], Result],
    database: PreparedDatabase,
    task: Task,
    backbone: Backbone | None,
    row_filter: str | None = None,
    is_first_only: bool = False,
) -> list[Result]:
    """Apply `function` to the query rows of `task` in parallel batches. A batch's label table is dropped afterwards.

    If `backbone` is None, the estimators are fitted without a head, which is enough to encode contexts.
    `row_filter` is an SQL predicate that replaces the call's own selection of rows.
    `is_first_only` skips every batch but the first, and their fits.
    """
    stored_model = database.stored_model
    first_fit_time = min(fit.cutoff_time for fit in stored_model.fits) if stored_model else None
    context_count = _count_contexts_per_entity(task, backbone)
    selection = slice(1 if is_first_only else None)

    def map_group(group: QueryGroup) -> list[Result]:
        with group as (labels, group_rows):
            check_context_tables(task, group_rows, database.now, first_fit_time)
            # Only query rows read the values that `assume` sets.
            context = build_encoding_context(database, task.query, labels.visibility)
            context = replace(context, graph=database.query_graph, series=task.series)

            def map_batches(estimator: Estimator, query_rows: QueryRows) -> list[Result]:
                cells_per_row = context.max_cells * context_count
                batches = _split_into_batches(query_rows, cells_per_row)[selection]
                batch_bytes = len(batches[0]) * cells_per_row * BYTES_PER_CELL
                return map_parallel(
                    lambda rows: function(EstimatorBatch(estimator, context, task.expand_rows(rows), group_rows)),
                    batches,
                    database.workspace.count_tasks_in_memory(batch_bytes),
                )

            def map_split(build_split: Callable[[], TrainingSplit]) -> list[Result]:
                split = build_split()
                estimator = fit_split(database, task, labels, split, backbone)
                # The fit has counted only one step of each query row.
                progress.add_total(len(split.query_rows) * (context_count - 1))
                return map_batches(estimator, split.query_rows)

            if not stored_model:
                return flat_map_parallel(map_split, task.list_splits(labels, group_rows)[selection])
            assignments = list(assign_stored_estimators(database, task, labels, group_rows))[selection]
            for estimator, query_rows in assignments:
                progress.add_total(len(query_rows) * context_count * estimator.count_contexts_per_row(context))
            return flat_map_parallel(lambda assignment: map_batches(*assignment), assignments)

    return flat_map_parallel(map_group, task.list_query_groups(row_filter)[selection])


def _count_contexts_per_entity(task: Task, backbone: Backbone | None) -> int:
    """The steps of a series share one context, but the functions that return contexts repeat it for each step."""
    return 1 if task.series and backbone else task.rows_per_entity


def _count_batches(cell_count: int) -> int:
    count = math.ceil(cell_count / MAX_CELLS_PER_BATCH)
    return round_task_count(max(min(count, PREFERRED_MAX_BATCH_COUNT), math.ceil(count / MAX_BATCH_GROWTH)))


def _split_into_batches(query_rows: QueryRows, cells_per_row: int) -> list[QueryRows]:
    """The batches must not depend on the thread count, since the last bits of a score depend on its batch."""
    max_row_count = math.ceil(len(query_rows) / _count_batches(len(query_rows) * cells_per_row))
    time_ranks = np.cumsum(np.diff(query_rows.cutoff_time, prepend=0) != 0)  # [query rows] dense rank of the cutoff
    batches = []
    start = 0
    while start < len(query_rows):
        time_limit_stop = int(np.searchsorted(time_ranks, time_ranks[start] + MAX_CUTOFF_TIMES_PER_BATCH))
        stop = min(start + max_row_count, time_limit_stop)
        batches.append(query_rows[start:stop])
        start = stop
    return batches


def predict_batch(database: PreparedDatabase, batch: EstimatorBatch, backbone: Backbone) -> Predictions:
    """Compute the features, sample and encode the contexts, run the transformer, and apply the calibrated head."""
    k = database.plan.parameters.k
    return batch.estimator.predict(batch.context, batch.query_rows, backbone, k)[ENSEMBLE_METHOD]
