"""rt_explain: the largest feature attributions of each prediction."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import chain

from duckrt.attribution.dispatch import explain_predictions
from duckrt.attribution.explanation import Explanation
from duckrt.attribution.sentences import describe_directions
from duckrt.attribution.survival import accumulate_explanation
from duckrt.common.errors import DuckrtError
from duckrt.graph.query_rows import QueryRows
from duckrt.heads.backbone import Backbone
from duckrt.heads.predictions import concatenate_predictions
from duckrt.pipeline.database import PreparedDatabase, prepare_database
from duckrt.pipeline.execution import ExecutionContext, ResultBatch
from duckrt.pipeline.predict import EstimatorBatch, map_estimator_batches
from duckrt.pipeline.results import (
    NO_QUERY_ROWS_NOTICE,
    ColumnArrays,
    build_key_columns,
    sort_by_source_row,
    take_rows,
)
from duckrt.pipeline.task_factory import map_tasks
from duckrt.pipeline.transformer import load_backbone
from duckrt.tasks.query import TaskType
from duckrt.tasks.task import Task

NO_ATTRIBUTIONS_NOTICE = "Nothing in the data moved any prediction from its baseline."


def run_explain(execution: ExecutionContext) -> Iterator[ResultBatch]:
    database = prepare_database(execution)
    if database.plan.options.precision == "int8":
        raise DuckrtError("An explanation needs gradients, and precision 'int8' has none. Use precision := 'auto'.")
    backbone = load_backbone(database)
    task_results = map_tasks(
        lambda task: map_estimator_batches(partial(_explain_batch, database, task, backbone), database, task, backbone),
        database,
    )
    has_attributions = False
    for batch_results in task_results:
        if attributions := list(chain.from_iterable(batch_results)):
            has_attributions = True
            yield sort_by_source_row(concatenate_predictions(attributions))
    if not has_attributions:
        database.workspace.add_notice(NO_ATTRIBUTIONS_NOTICE if any(task_results) else NO_QUERY_ROWS_NOTICE)


def _explain_batch(
    database: PreparedDatabase, task: Task, backbone: Backbone, batch: EstimatorBatch
) -> list[ColumnArrays]:
    parameters = database.plan.parameters
    results = []
    for query_rows, explanation in explain_predictions(
        batch.estimator, task.query, batch.context, batch.query_rows, backbone, parameters.k
    ):
        if database.query.task_type is TaskType.SURVIVAL:
            explanation = accumulate_explanation(explanation, task.rows_per_entity)
        elif task.query.predicts_time or task.query.task_type is TaskType.BINARY:
            explanation = _condition_explanation(task, query_rows, explanation, database.plan.options.level)
        if columns := _build_attribution_columns(task, query_rows, explanation, parameters.top):
            results.append(columns)
    return results


def _condition_explanation(task: Task, query_rows: QueryRows, explanation: Explanation, level: float) -> Explanation:
    """A row that is still open moves the baseline like the prediction, and the effects explain the difference."""
    predictions = task.build_predictions(query_rows, explanation.predictions, level)
    if task.query.predicts_time:
        score = predictions["prediction"]
        baseline = explanation.baseline + (score - explanation.score)
    else:  # a shift could leave the range of a probability
        score = predictions["probability"]
        baseline = task.build_predictions(query_rows, {"probability": explanation.baseline}, level)["probability"]
    return replace(explanation, predictions=predictions, score=score, baseline=baseline)


def _build_attribution_columns(task: Task, query_rows: QueryRows, explanation: Explanation, top: int) -> ColumnArrays:
    """Return up to `top` result rows for each prediction, or an empty dict if there are none."""
    attributions = explanation.select_top_attributions(top, describe_directions(task.query))
    query_index = attributions.pop("query_index")
    if not len(query_index):
        return {}
    if task.query.predicts_time:
        for name in ("prediction", "baseline"):
            attributions[name] = task.days_to_timestamps(query_rows[query_index], attributions[name])
    return take_rows(build_key_columns(task, query_rows), query_index) | attributions
