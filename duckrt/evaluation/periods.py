"""A backtest fold, and the division of rows with their own times into the periods of successive folds."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from duckrt.graph.nodes import to_int_array
from duckrt.tasks.task import Task

MIN_PERIOD_COUNT = 10  # if each row has its own time, a fold holds at most one in this many rows


@dataclass
class BacktestFold:
    anchor: int | None
    task: Task
    outcomes: pa.Table  # `row` and `label`, sorted by `row`. For time_until(), `label` is the event's time
    step_count: int | None = None  # the number of steps to score, if `task` predicts all steps


def iter_periods(outcomes: pa.Table, requested_count: int, by_horizon: bool) -> Iterator[tuple[int, int]]:
    """Yield the period (start, end] of each fold, latest first. Some rows precede every period, for training.

    A period spans one horizon if `by_horizon`, and otherwise a fixed number of rows.
    """
    times = np.sort(to_int_array(outcomes["time"]))
    window_ends = np.sort(to_int_array(outcomes["window_end"]))
    if not len(times):
        return
    period_size = max(len(times) // max(MIN_PERIOD_COUNT, requested_count + 1), 1)
    stop = len(times)
    for _ in range(requested_count):
        end = times[stop - 1]
        earlier_count = np.searchsorted(window_ends, end, "right") if by_horizon else stop - period_size
        earlier_count = min(earlier_count, np.searchsorted(times, end))
        if earlier_count <= 0:
            return
        stop = int(np.searchsorted(times, times[earlier_count - 1], "right"))  # equal times stay in one period
        yield int(times[stop - 1]), int(end)


def filter_period(outcomes: pa.Table, start: int, end: int) -> pa.Table:
    times = to_int_array(outcomes["time"])
    return outcomes.filter((times > start) & (times <= end))
