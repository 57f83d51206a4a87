"""Spreads the default folds of a forecast over a year, if its data has an annual cycle."""

import numpy as np

from duckrt.common.cycles import YEAR
from duckrt.common.subsampling import select_evenly_spaced
from duckrt.features.series.decomposition import SeriesDecomposition
from duckrt.features.series.pooled_seasons import MIN_TESTED_CYCLES
from duckrt.tasks.forecast import ForecastTask
from duckrt.tasks.query import TaskType

SPREAD_FOLD_COUNT = 5
MAX_PANEL_CELLS = 300_000
MIN_REPEATED_WINDOWS = 6  # with fewer windows in a second year, a curved trend passes the test for a cycle
MIN_AMPLITUDE = 1.1  # the ratio of the highest seasonal index to the lowest


def find_annual_fold_offsets(task: ForecastTask, step_count: int) -> list[int] | None:
    """Return for each fold how many windows its last step ends before the end of the data, in ascending order.

    The folds reach back one year and include the peak of the season. Return None if there is no annual cycle, or if
    successive folds span it anyway.
    """
    source = task.create_series_source(1)
    year_length = round(YEAR / source.window_length)
    max_offset = year_length - step_count
    min_window_count = max(MIN_TESTED_CYCLES * year_length, year_length + MIN_REPEATED_WINDOWS)
    if max_offset < SPREAD_FOLD_COUNT - 2 or source.window_count < min_window_count:
        return None
    (entity_count,) = task.workspace.fetch_row(
        f"SELECT count(*) FROM {task.entity_table} WHERE visible_at <= {task.anchor}"
    )
    panel = source.fetch_panel(select_evenly_spaced(0, entity_count, MAX_PANEL_CELLS // source.window_count))
    decomposition = SeriesDecomposition.fit(panel, task.query.task_type is TaskType.BINARY, source.is_total)
    factors = np.ones(year_length)  # by offset
    for index in decomposition.pooled_indices:
        if index.period == YEAR:
            factors *= index.compute_factors(panel).mean(0)[: panel.window_count][::-1][:year_length]
    if factors.max() < MIN_AMPLITUDE * factors.min():
        return None
    offsets = select_evenly_spaced(0, max_offset + 1, SPREAD_FOLD_COUNT, round_to_nearest=True)
    peak = int(factors.argmax())
    if not np.any((offsets <= peak) & (peak < offsets + step_count)):
        offsets = np.append(offsets, min(peak, max_offset))
    return sorted(offsets.tolist())
