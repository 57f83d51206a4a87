"""Finds the outcomes of saved predictions, as they are known at the end of the data."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import pyarrow as pa

from duckrt.common.timestamps import MICROS_PER_DAY
from duckrt.evaluation.folds import DATA_END_TOLERANCE, fetch_closed_outcomes, fetch_outcomes, fetch_window_outcomes
from duckrt.graph.nodes import to_int_array
from duckrt.pipeline.database import PreparedDatabase
from duckrt.pipeline.task_factory import create_task
from duckrt.tasks.event_ranges import OwnedEvents
from duckrt.tasks.events import EventSource
from duckrt.tasks.forecast import ForecastTask
from duckrt.tasks.grain import align_interval
from duckrt.tasks.label_maturity import estimate_label_maturity
from duckrt.tasks.query import TaskType
from duckrt.tasks.task import Task
from duckrt.tasks.timeline import build_window_boundaries


def fetch_saved_outcomes(database: PreparedDatabase, task: Task, saved_rows: pa.Table) -> pa.Table | None:
    """Return the `saved_rows` whose outcome is known, in order, with `label` and its `time`. `task` is at the anchor.

    For time_until(), `label` is the time of the first event after `as_of`.
    """
    query = database.query
    match_sql = "s.row = o.row AND s.step = o.step"
    if not isinstance(task, ForecastTask):
        tables = [_add_step(fetch_closed_outcomes(database, task), 1)]
    elif query.task_type is TaskType.SURVIVAL:
        tables = [_fetch_event_times(database, task, saved_rows)]
        match_sql += " AND s.as_of = o.time"
    elif query.anchor_column:
        tables = [_add_step(fetch_outcomes(create_task(database, None, step)), step) for step in query.step_numbers]
    else:
        tables = list(_iter_window_outcomes(database, task, saved_rows))
        match_sql += " AND s.as_of = o.time"
    if not tables:
        return None
    outcomes = pa.concat_tables(tables)
    indices = database.workspace.fetch_arrays(
        f"SELECT s.position AS saved, o.position AS outcome FROM saved s JOIN outcomes o ON {match_sql} ORDER BY 1",
        saved=_number_rows(saved_rows, "as_of"),
        outcomes=_number_rows(outcomes, "time"),
    )
    matched = outcomes.take(indices["outcome"])
    rows = saved_rows.take(indices["saved"])
    return rows.append_column("time", matched["time"]).append_column("label", matched["label"]) if len(rows) else None


def _number_rows(table: pa.Table, time_name: str) -> dict[str, np.ndarray]:
    return {name: to_int_array(table[name]) for name in ("row", "step", time_name)} | {
        "position": np.arange(len(table))
    }


def _add_step(outcomes: pa.Table, step: int) -> pa.Table:
    return outcomes.append_column("step", pa.repeat(step, len(outcomes)))


def _find_closed_windows(database: PreparedDatabase, task: ForecastTask, window_ends: np.ndarray) -> np.ndarray:
    """Test whether the data covers each of `window_ends`, which may follow its latest row within one day or period."""
    timeline = task.timeline
    data_end = timeline.data_end
    if timeline.grain and not timeline.grain.is_daily:
        is_covered = timeline.grain.find_periods(window_ends) <= timeline.grain.find_periods(np.array([data_end]))
    else:
        next_midnight = -(-data_end // MICROS_PER_DAY) * MICROS_PER_DAY
        is_covered = window_ends <= min(next_midnight, data_end + int(DATA_END_TOLERANCE * timeline.horizon.micros))
    cutoff_time = database.now if task.requested_anchor is None else task.requested_anchor
    return (window_ends <= data_end) | (is_covered & (window_ends <= cutoff_time))


def _iter_window_outcomes(database: PreparedDatabase, task: ForecastTask, saved_rows: pa.Table) -> Iterator[pa.Table]:
    assert task.query.horizon
    timeline = task.timeline
    for as_of in saved_rows["as_of"].unique().to_pylist():
        horizon = align_interval(task.query.horizon, timeline.grain, as_of)
        window_ends = build_window_boundaries(database.workspace, horizon, as_of, 1, len(task.query.step_numbers))
        for index in np.flatnonzero(_find_closed_windows(database, task, window_ends)).tolist():
            scorable = replace(timeline, horizon=horizon, data_end=max(timeline.data_end, int(window_ends[index])))
            yield _add_step(fetch_window_outcomes(database, scorable, as_of, index + 1), index + 1)


def _fetch_event_times(database: PreparedDatabase, task: ForecastTask, saved_rows: pa.Table) -> pa.Table:
    """Return (row, step, time, label) for the closed steps of time_until()."""
    assert database.query.forecast
    timeline = task.timeline
    source = EventSource.from_graph(database.query.forecast.aggregates[0], database.query, database.graph)
    events = OwnedEvents(source, task.anchor)
    outcomes = database.workspace.fetch_arrow(
        f"SELECT row, step, as_of AS time, e.event_at AS label, "
        f"{timeline.horizon.build_shift_sql('as_of', 'step::INTEGER')} AS window_end "
        f"FROM ({events.add_owner_column('SELECT *, row AS entity FROM saved')}) s ASOF LEFT JOIN ("
        f"SELECT owner, event_at FROM ({events.build_events_sql()}) WHERE {source.aggregate.condition}"
        ") e ON e.owner = s.owner AND s.as_of < e.event_at",
        saved=_number_rows(saved_rows, "as_of"),
    )
    maturity = estimate_label_maturity(database.workspace, [source], task.anchor, timeline.horizon.micros)
    available_times = to_int_array(outcomes["window_end"]) + (maturity.delay if maturity else 0)
    return outcomes.filter(_find_closed_windows(database, task, available_times))
