"""Chooses the folds of a backtest: the rows to score, their actual values, and the task that predicts them.

A fold group is the folds of one anchor, one for each forecast step. Groups are yielded latest first.
"""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import count

import numpy as np
import pyarrow as pa

from duckrt.common.errors import DuckrtError
from duckrt.common.timestamps import MAX_TIMESTAMP, MIN_TIMESTAMP, format_duration, format_timestamp
from duckrt.evaluation.annual_folds import find_annual_fold_offsets
from duckrt.evaluation.label_values import flatten_labels
from duckrt.evaluation.periods import BacktestFold, filter_period, iter_periods
from duckrt.evaluation.survival import iter_survival_groups
from duckrt.graph.nodes import to_int_array
from duckrt.pipeline.database import PreparedDatabase
from duckrt.pipeline.task_factory import create_task
from duckrt.serialization.stored_fits import FitKey
from duckrt.tasks.daily_counts import count_times
from duckrt.tasks.events import EventSource
from duckrt.tasks.forecast import ForecastTask
from duckrt.tasks.grain import align_interval
from duckrt.tasks.labeled import CROSS_VALIDATION_FOLDS
from duckrt.tasks.query import QueryType, TaskType
from duckrt.tasks.robust_span import find_latest_time, find_robust_span
from duckrt.tasks.task import Task
from duckrt.tasks.timeline import ForecastTimeline, build_window_boundaries, find_event_span

DEFAULT_FOLD_COUNT = 3
MIN_ROWS_PER_SHARED_TIME = 5  # a label table with this many rows for each time was computed at a list of anchors
DATA_END_TOLERANCE = 0.02  # of a horizon, so that midnight after the latest event is not past the end of the data


def iter_fold_groups(database: PreparedDatabase, anchor: int | None) -> Iterator[list[BacktestFold]]:
    """Yield the fold groups whose labels are available at `anchor`."""
    query = database.query
    task = create_task(database, anchor)
    requested_count = database.plan.parameters.folds or DEFAULT_FOLD_COUNT
    if task.has_unordered_labels:
        groups = _iter_cross_validation_groups(database, task)
    elif query.task_type is TaskType.SURVIVAL:
        groups = iter_survival_groups(database, anchor, requested_count)
    elif query.query_type is not QueryType.FORECAST:
        groups = _iter_stored_label_groups(database, task, requested_count)
    elif query.anchor_column:
        groups = _iter_anchor_column_groups(database, requested_count)
    elif offsets := _find_default_offsets(database, task):
        requested_count = len(offsets)
        groups = _iter_window_groups(database, task, offsets, requested_count)
    else:
        groups = _iter_window_groups(database, task, count(), requested_count)
    group_count = 0
    for group in groups:
        group_count += 1
        yield group
    if not group_count:
        rows_text = "selected row" if query.row_filter else "row"
        raise DuckrtError(
            f"There is nothing to score '{query.target_text}' on: no {rows_text} has a known label and earlier "
            "labels to train on. Use a later anchor, a shorter horizon or more rows."
        )
    if group_count < requested_count and not task.has_unordered_labels:
        database.workspace.add_notice(
            f"The history is long enough for only {group_count} of the {requested_count} folds."
        )


def fetch_outcomes(task: Task, condition: str = "true") -> pa.Table:
    """Return the labels of the rows that `rows` selects, and drop the label tables of `task`.

    `condition` is a predicate on the label table `l` and the column `fold`.
    """
    query = task.query
    window_end_sql = query.horizon.build_shift_sql("l.time") if query.horizon else "l.time"
    is_selected_sql = "r.picked = 1" if query.row_filter else "true"
    outcomes = task.workspace.fetch_arrow(
        f"SELECT l.row, l.time, {window_end_sql} AS window_end, l.label, r.row_hash % {CROSS_VALIDATION_FOLDS} AS fold "
        f"FROM {task.load_labels().train_table.name} l JOIN {task.entity_table} r ON r.id = l.row "
        f"WHERE {is_selected_sql} AND {condition} ORDER BY l.row"
    )
    task.drop_labels()
    if query.task_type is TaskType.RANKING and len(outcomes):  # an empty stored list has no relevant item to score
        label_indices, _ = flatten_labels(task, outcomes["label"])
        return outcomes.take(np.unique(label_indices))
    return outcomes


def _shift_by_horizons(database: PreparedDatabase, timeline: ForecastTimeline, timestamp: int, count: int) -> int:
    return int(build_window_boundaries(database.workspace, timeline.horizon, timestamp, count, count)[0])


def fetch_window_outcomes(database: PreparedDatabase, scorable: ForecastTimeline, anchor: int, step: int) -> pa.Table:
    """Return the labels at exactly `anchor`. A forecast's own grid counts months back from the end, and may miss it."""
    boundaries = build_window_boundaries(database.workspace, scorable.horizon, anchor, 0, step)
    window_end = int(boundaries[-1])
    anchor_grid = np.append(boundaries, window_end)
    timeline = replace(scorable, anchor=window_end, data_start=anchor, data_end=window_end, anchor_grid=anchor_grid)
    return fetch_outcomes(
        ForecastTask(database.query, database.graph, 0, window_end, database.now, step, timeline, scorable.data_end)
    )


def _find_scorable_timeline(database: PreparedDatabase, task: Task) -> ForecastTimeline:
    """Return a timeline from the first event of a forecast to the latest time at which a scored window may end."""
    query = database.query
    assert query.forecast and query.horizon and task.anchor is not None
    sources = [EventSource.from_graph(aggregate, query, database.graph) for aggregate in query.forecast.aggregates]
    span = find_event_span(database.graph, query, sources, None, max(task.anchor, database.now))
    start = span.start
    latest_event = span.latest_times[0]
    end = task.anchor if task.anchor - latest_event <= DATA_END_TOLERANCE * query.horizon.micros else latest_event
    horizon = align_interval(query.horizon, span.grain, end)
    timeline = ForecastTimeline(end, start, end, MAX_TIMESTAMP, horizon, horizon, span.grain)
    min_window_count = 2 * len(query.step_numbers)
    if _shift_by_horizons(database, timeline, end, -min_window_count) < start:
        raise DuckrtError(
            f"The horizon '{query.horizon.text}' is too long for a backtest, which needs windows to score and earlier "
            f"ones to train on: the history runs from {format_timestamp(start)} to {format_timestamp(end)}. "
            f"The longest that would do is '{format_duration((end - start) / min_window_count)}'."
        )
    return timeline


def _iter_window_groups(
    database: PreparedDatabase, task: Task, offsets: Iterable[int], requested_count: int
) -> Iterator[list[BacktestFold]]:
    """Yield the closed windows of a forecast that end `offsets` windows before the data, skipping empty ones."""
    steps = database.query.step_numbers
    timeline = _find_scorable_timeline(database, task)
    group_count = 0
    for offset in offsets:
        anchor = _shift_by_horizons(database, timeline, timeline.data_end, -len(steps) - offset)
        training_start = _shift_by_horizons(database, timeline, anchor, -len(steps))
        if group_count == requested_count or training_start < timeline.data_start:
            return
        outcomes = {step: fetch_window_outcomes(database, timeline, anchor, step) for step in steps}
        outcomes = {step: table for step, table in outcomes.items() if len(table)}
        if not outcomes:
            continue
        group_count += 1
        if task.series:
            tables = [table.append_column("step", pa.repeat(step, len(table))) for step, table in outcomes.items()]
            table = pa.concat_tables(tables).sort_by([("row", "ascending"), ("step", "ascending")])
            yield [BacktestFold(anchor, create_task(database, anchor), table, len(steps))]
        else:
            yield [BacktestFold(anchor, create_task(database, anchor, step), table) for step, table in outcomes.items()]


def _find_default_offsets(database: PreparedDatabase, task: Task) -> list[int] | None:
    """Return the offsets of folds that span an annual cycle. A stored model can score only the latest windows."""
    if database.plan.parameters.folds or database.stored_model or not database.query.has_series:
        return None
    assert isinstance(task, ForecastTask)
    offsets = find_annual_fold_offsets(task, len(database.query.step_numbers))
    if offsets:
        database.workspace.add_notice(
            f"The target has an annual cycle, so {len(offsets)} folds span the latest year and include its peak. "
            "For the latest windows instead, set `folds`."
        )
    return offsets


def _iter_anchor_column_groups(database: PreparedDatabase, requested_count: int) -> Iterator[list[BacktestFold]]:
    """Yield the latest periods of a forecast in which each row has its own anchor."""
    steps = database.query.step_numbers
    step_outcomes = {step: fetch_outcomes(create_task(database, None, step)) for step in steps}
    for start, end in iter_periods(step_outcomes[steps[-1]], requested_count, by_horizon=False):
        group = []
        for step in steps:
            outcomes = filter_period(step_outcomes[step], start, end)
            if len(outcomes):
                group.append(BacktestFold(end, create_task(database, None, step), outcomes))
        yield group


def _build_is_closed_sql(database: PreparedDatabase) -> str:
    """Return a predicate on the label table `l`: the label became available before the end of the data."""
    query = database.query
    if query.known_at:
        available_at_sql = "l.label_available_at"
    elif query.horizon:
        available_at_sql = query.horizon.build_shift_sql("l.time")
    else:
        available_at_sql = str(MIN_TIMESTAMP)
    return f"{available_at_sql} <= {find_latest_time(database.graph, database.now)}"


def _build_is_mature_sql(task: Task) -> str:
    """Return a predicate on the entity table `r`: the row is old enough that slow outcomes are known as well."""
    maturity_time = task.find_maturity_time()
    if maturity_time is None:
        return "true"
    task.workspace.add_notice(
        f"Rows after {format_timestamp(maturity_time)} are not scored, as only their quick outcomes are known."
    )
    return f"r.visible_at <= {maturity_time}"


def fetch_closed_outcomes(database: PreparedDatabase, task: Task, condition: str = "true") -> pa.Table:
    """Call `fetch_outcomes` for the stored labels that may be scored."""
    return fetch_outcomes(task, f"{_build_is_closed_sql(database)} AND {_build_is_mature_sql(task)} AND {condition}")


def _iter_cross_validation_groups(database: PreparedDatabase, task: Task) -> Iterator[list[BacktestFold]]:
    """Yield one fold with all the rows to score. `task` itself holds out each cross-validation fold in turn."""
    plan = database.plan
    requested_count = plan.parameters.folds or CROSS_VALIDATION_FOLDS
    if requested_count > CROSS_VALIDATION_FOLDS and "folds" in plan.argument_sources.explicit:
        raise DuckrtError(
            f"Known rows are held out in {CROSS_VALIDATION_FOLDS} folds, "
            f"so folds must be from 1 to {CROSS_VALIDATION_FOLDS} here."
        )
    outcomes = fetch_closed_outcomes(database, task, f"fold < {requested_count}")
    folds = outcomes["fold"].unique().to_pylist()
    stored_model = database.stored_model
    if stored_model and not all(stored_model.has_fit(FitKey(fold=fold)) for fold in folds):
        raise DuckrtError(
            "The fitted model was trained on the known rows, so it cannot be scored on them. "
            "Fit it with rows := 'true', which also stores fits that hold them out, or remove `fitted`."
        )
    if folds:
        yield [BacktestFold(task.anchor, task, outcomes)]


def _iter_stored_label_groups(
    database: PreparedDatabase, task: Task, requested_count: int
) -> Iterator[list[BacktestFold]]:
    """Yield the latest periods of a label table, or of a fill-in with time-ordered labels."""
    is_label_table = database.query.query_type is QueryType.LABEL_TABLE
    if is_label_table:
        (open_count,) = database.workspace.fetch_row(
            f"SELECT count(*) FROM {task.load_labels().train_table.name} l WHERE NOT {_build_is_closed_sql(database)}"
        )
        if open_count:
            database.workspace.add_notice(
                f"{open_count:,} labels are not scored, as their windows run past the end of the data."
            )
    outcomes = fetch_closed_outcomes(database, task)
    span = find_robust_span(count_times(to_int_array(outcomes["time"])))
    outcomes = filter_period(outcomes, span.min_time - 1, span.max_time)
    by_horizon = is_label_table and len(outcomes) >= MIN_ROWS_PER_SHARED_TIME * len(outcomes["time"].unique())
    for start, end in iter_periods(outcomes, requested_count, by_horizon):
        fold_task = create_task(database, end if is_label_table else None)
        yield [BacktestFold(end, fold_task, filter_period(outcomes, start, end))]
