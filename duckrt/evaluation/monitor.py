"""Scores saved predictions against their outcomes, beside the baselines that were available at the same time."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa

from duckrt.common.errors import DuckrtError
from duckrt.common.timestamps import MAX_TIMESTAMP, MICROS_PER_DAY, format_timestamp
from duckrt.evaluation.backtest import add_actual_values, fit_baselines
from duckrt.evaluation.folds import MIN_ROWS_PER_SHARED_TIME
from duckrt.evaluation.saved_outcomes import fetch_saved_outcomes
from duckrt.evaluation.saved_rows import fetch_saved_rows
from duckrt.evaluation.survival import build_survival_outcomes
from duckrt.graph.nodes import to_float_array, to_int_array
from duckrt.graph.numbered_tables import create_numbered_table
from duckrt.graph.query_rows import QueryRows, StepRows
from duckrt.heads.estimator import ENSEMBLE_METHOD
from duckrt.heads.predictions import Predictions
from duckrt.pipeline.database import PreparedDatabase
from duckrt.pipeline.results import take_rows
from duckrt.pipeline.task_factory import create_task
from duckrt.planner.saved_predictions import SavedPredictions
from duckrt.tasks.label_tables import LabelTable, TaskLabels, fetch_available_times
from duckrt.tasks.query import QueryType, TaskType
from duckrt.tasks.task import Task


@dataclass
class ScoredStep:
    anchor: int | None
    step: int
    row_count: int
    predictions: dict[str, Predictions]  # by method, as `compute_metrics` takes them
    k: int


def iter_scored_steps(database: PreparedDatabase, saved: SavedPredictions) -> Iterator[ScoredStep]:
    """Yield each step of each `as_of` that has outcomes, in that order."""
    query = database.query
    if len(query.anchors) > 1:
        raise DuckrtError("In rt_monitor, `anchor` is the one time up to which outcomes are read. Pass one, or none.")
    saved_rows = fetch_saved_rows(database, saved)
    if query.task_type is TaskType.RANKING and len(saved_rows):
        database, saved_rows = _truncate_rankings(database, saved_rows)
    task = create_task(database, query.requested_anchors[0])
    rows = fetch_saved_outcomes(database, task, saved_rows) if len(saved_rows) else None
    if unknown_count := len(saved_rows) - len(rows or ()):
        database.workspace.add_notice(
            f"{unknown_count:,} of {len(saved_rows):,} rows of '{saved.table.name}' are not scored, as their windows "
            "have not closed by the end of the data, or their outcomes are NULL."
        )
    if rows is None:
        return
    as_of_times, starts = np.unique(to_int_array(rows["as_of"]), return_index=True)
    has_shared_anchors = query.query_type is QueryType.FORECAST and not query.anchor_column
    if not has_shared_anchors and len(rows["row"].unique()) < MIN_ROWS_PER_SHARED_TIME * len(as_of_times):
        yield from _score_group(database, task, rows)
        return
    for start, stop in zip(starts, [*starts[1:], len(rows)], strict=True):
        yield from _score_group(database, task, rows[start:stop])


def _truncate_rankings(database: PreparedDatabase, saved_rows: pa.Table) -> tuple[PreparedDatabase, pa.Table]:
    """Keep the first `k` items. Unless `k` is set, it is the length of the longest saved list."""
    plan = database.plan
    ranks = to_int_array(saved_rows["rank"])
    is_set = "k" in plan.argument_sources.explicit | plan.argument_sources.variables
    k = plan.parameters.k if is_set else int(ranks.max())
    return replace(database, plan=plan.with_options(plan.options, k)), saved_rows.filter(ranks <= k)


def _score_group(database: PreparedDatabase, task: Task, saved_rows: pa.Table) -> Iterator[ScoredStep]:
    """`saved_rows` [saved rows] have outcomes. A ranking has several for each query row, which are adjacent."""
    identities = np.stack([to_int_array(saved_rows[name]) for name in ("as_of", "step", "row")])
    is_first = np.append(True, np.diff(identities).any(0))
    outcomes = saved_rows.filter(is_first)  # [query rows]
    times = to_int_array(outcomes["time"])
    steps = to_int_array(outcomes["step"])
    zeros = np.zeros(len(outcomes), np.int64)
    rows = StepRows(to_int_array(outcomes["row"]), times, times, times, zeros, zeros, steps)
    anchor = int(identities[0].max())

    saved = _read_saved_values(database, saved_rows, is_first)
    baselines = _predict_baselines(database, task, rows, anchor)
    if database.query.task_type is TaskType.SURVIVAL:
        step_count = task.rows_per_entity
        event_times = outcomes["label"].take(np.arange(len(rows)).repeat(step_count))
        actual = build_survival_outcomes(task, task.expand_rows(rows), event_times)
        actual = take_rows(actual, np.arange(len(rows)) * step_count + steps - 1)
        predictions = {method: columns | actual for method, columns in ({ENSEMBLE_METHOD: saved} | baselines).items()}
    else:
        # Saved times are already timestamps, so only `actual` is converted.
        scored_columns = {name: saved[name] for name in ("query_index", "prediction") if name in saved}
        predictions = {ENSEMBLE_METHOD: add_actual_values(task, rows, scored_columns, outcomes["label"]) | saved}
        for method, columns in baselines.items():
            predictions[method] = add_actual_values(task, rows, columns, outcomes["label"])
    for step in np.unique(steps).tolist():
        is_in_step = steps == step
        yield ScoredStep(
            anchor=None if anchor == MAX_TIMESTAMP else anchor,
            step=step,
            row_count=int(is_in_step.sum()),
            predictions={
                method: take_rows(columns, np.flatnonzero(is_in_step[columns["query_index"]]))
                for method, columns in predictions.items()
            },
            k=database.plan.parameters.k,
        )


def _read_saved_values(database: PreparedDatabase, saved_rows: pa.Table, is_first: np.ndarray) -> Predictions:
    task_type = database.query.task_type
    query_index = np.cumsum(is_first) - 1
    columns = {"query_index": query_index}
    if task_type in (TaskType.BINARY, TaskType.SURVIVAL):
        return columns | {"probability": to_float_array(saved_rows["probability"])}
    if task_type is not TaskType.REGRESSION:
        columns["prediction"] = np.array(saved_rows["prediction"].to_pylist(), object)
        # Renumbered, since a list from which items were deleted has gaps.
        return columns | {"rank": np.arange(len(saved_rows)) - np.flatnonzero(is_first)[query_index] + 1}
    names = [name for name in ("prediction", "median", "lower", "upper") if name in saved_rows.column_names]
    columns |= {name: to_float_array(saved_rows[name]) for name in names}
    if "median" not in columns:
        database.workspace.add_notice("The saved predictions have no `median`, so mae and wape score `prediction`.")
    return {"median": columns["prediction"]} | columns


def _predict_baselines(database: PreparedDatabase, task: Task, rows: StepRows, anchor: int) -> dict[str, Predictions]:
    """Predict `rows` from the labels known by their `as_of`, of which `anchor` is the latest."""
    query = database.query
    failure = "There are no baselines" + ("" if anchor == MAX_TIMESTAMP else f" as of {format_timestamp(anchor)}")
    try:
        if query.query_type is QueryType.FORECAST and not query.anchor_column:
            task = create_task(database, anchor)
        labels = task.load_labels()
    except DuckrtError as error:
        database.workspace.add_notice(f"{failure}. {error}")
        return {}
    if query.query_type is QueryType.FILL_IN:
        labels = _remove_scored_labels(task, labels, rows, anchor)
    rows = StepRows(**vars(task.build_rows(labels, rows.row_id, rows.time, rows.row_hash)), step=rows.step)
    estimator = fit_baselines(database, task, labels.visibility, rows)
    predictions = {}
    if estimator is None:
        database.workspace.add_notice(f"{failure}, as no label was known before the first row.")
    elif query.task_type is TaskType.SURVIVAL:
        all_steps = task.expand_rows(rows)
        indices = np.arange(len(rows)) * task.rows_per_entity + rows.step - 1
        for method, hazards in estimator.predict_rows(labels.visibility, all_steps).items():
            columns = task.build_predictions(all_steps, hazards, database.plan.options.level)
            predictions[method] = take_rows(columns, indices) | {"query_index": np.arange(len(rows))}
    else:
        for method, columns in estimator.predict_rows(labels.visibility, rows).items():
            predictions[method] = _shift_to_steps(task, columns, rows.step)
    if query.query_type is QueryType.FORECAST:
        task.drop_labels()
    elif query.query_type is QueryType.FILL_IN:
        labels.drop_tables(task.workspace)
    return predictions


def _shift_to_steps(task: Task, columns: Predictions, steps: np.ndarray) -> Predictions:
    """A baseline reads labels of step 1, and the dates of a later step are whole horizons later."""
    if not (task.query.predicts_time and task.query.horizon):
        return columns
    offset_days = (steps - 1) * task.query.horizon.micros / MICROS_PER_DAY
    return {name: values if name == "query_index" else values + offset_days for name, values in columns.items()}


def _remove_scored_labels(task: Task, labels: TaskLabels, rows: QueryRows, anchor: int) -> TaskLabels:
    """The labels of a fill-in's scored rows were NULL when they were predicted, so no baseline may read them."""
    workspace = task.workspace
    name = workspace.allocate_table_name("labels")
    sorted_sql = (
        f"SELECT * EXCLUDE (id) FROM {labels.context_table.name} ANTI JOIN scored USING (row) "
        f"WHERE label_available_at <= {anchor} ORDER BY id"
    )
    create_numbered_table(workspace, name, [sorted_sql], scored={"row": rows.row_id})
    table = LabelTable(name, fetch_available_times(workspace, name))
    return TaskLabels(table, table, replace(labels.visibility, label_table=name))
