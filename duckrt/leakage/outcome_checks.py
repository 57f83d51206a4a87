"""Detects columns of timestamped rows that record what happened after the timestamp, as training labels do."""

from collections.abc import Iterator

import numpy as np

from duckrt.common.timestamps import MICROS_PER_DAY
from duckrt.leakage.event_history import EventHistory
from duckrt.leakage.findings import LeakFinding
from duckrt.leakage.statistical_tests import MAX_DISCRETE_VALUE_COUNT, count_distinct, is_monotonic_function
from duckrt.schema.model import Column, Schema
from duckrt.schema.types import DATETIME_FAMILIES, NUMERIC_FAMILIES

MAX_COMPARED_ROWS = 2000
MIN_CLASS_SIZE = 25
MIN_COMPARED_ROWS = 2 * MIN_CLASS_SIZE
MAX_MISMATCH_FRACTION = 0.01
BOUNDARY_RATIO = 1.3  # a delay between 1 and this many windows is near the boundary
MIN_BOUNDARY_ROW_COUNT = 5
MIN_DISTINCT_DELAYS = 5
MAX_MEDIAN_DELAY_FRACTION = 0.8  # of the window
MIN_DAY_MATCH_FRACTION = 0.95


def _compute_next_event_delays(entity_index: np.ndarray, time: np.ndarray, history: EventHistory) -> np.ndarray:
    """Return the delay from each `time` to its entity's next event in `history`, or infinity if there is none."""
    # The sort key is the entity index plus the time scaled to [0, 0.5).
    start_time = min(time.min(), history.time.min())
    time_scale = 2.0 * (max(time.max(), history.time.max()) - start_time + 1)
    event_entities = history.entity_indices[history.group_index]
    event_keys = event_entities + (history.time - start_time) / time_scale
    next_indices = np.searchsorted(event_keys, entity_index + (time - start_time) / time_scale, "right")
    clipped_indices = np.minimum(next_indices, len(event_entities) - 1)
    has_next = (next_indices == clipped_indices) & (event_entities[clipped_indices] == entity_index)
    return np.where(has_next, history.time[clipped_indices] - time, np.inf)


def _is_window_label(is_flagged: np.ndarray, delays: np.ndarray, remaining_time: np.ndarray) -> bool:
    """Test whether `is_flagged` equals `delays <= window` for some window.

    `remaining_time` runs from each row to the end of the data. Rows with an incomplete window are not compared.
    """
    flagged_delays = delays[is_flagged & np.isfinite(delays)]
    if len(flagged_delays) < MIN_CLASS_SIZE:
        return False
    window = float(flagged_delays.max())
    is_mismatch = (is_flagged != (delays <= window))[remaining_time >= window]
    # A monthly or yearly billing plan also separates the delays, but leaves no rows near the boundary.
    boundary_row_count = ((delays > window) & (delays <= BOUNDARY_RATIO * window)).sum()
    return bool(
        len(is_mismatch) >= MIN_COMPARED_ROWS
        and is_mismatch.mean() <= MAX_MISMATCH_FRACTION
        and boundary_row_count >= MIN_BOUNDARY_ROW_COUNT
        and (~is_flagged).sum() >= MIN_CLASS_SIZE
        and count_distinct(flagged_delays) >= MIN_DISTINCT_DELAYS
        and np.median(flagged_delays) < MAX_MEDIAN_DELAY_FRACTION * window
    )


def _is_delay_function(values: np.ndarray, delays: np.ndarray) -> bool:
    """Test whether `values` is `delays` in days, or a monotonic function of it."""
    if len(values) < MIN_CLASS_SIZE:
        return False
    delay_days = delays / MICROS_PER_DAY
    equals_days = (np.abs(values - delay_days) <= 1).mean() > MIN_DAY_MATCH_FRACTION
    if equals_days and np.median(np.abs(delay_days - np.median(delay_days))) > 1:
        return True
    return is_monotonic_function(values, delay_days)


def _binarize_values(values: np.ndarray) -> list[np.ndarray]:
    """Read `values` as a flag, or as an aggregate that is 0 or NULL without events. Returns both polarities."""
    values = np.nan_to_num(values)
    is_flagged = values != (0 if (values == 0).any() else values[0])
    return [is_flagged, ~is_flagged] if 0 < is_flagged.sum() < len(values) else []


def find_outcome_columns(
    schema: Schema, checked_history: EventHistory, histories: list[EventHistory]
) -> Iterator[LeakFinding]:
    """Compare each column of `checked_history` with the delay to the same entity's next event in `histories`."""
    rows = checked_history.rows
    row_indices = np.flatnonzero(checked_history.row_mask)
    row_indices = row_indices[:: len(row_indices) // MAX_COMPARED_ROWS + 1]
    columns = [
        column
        for column in schema.get_value_columns(rows.table)
        if column in rows.values and column.family not in DATETIME_FAMILIES and not column.available_at
    ]
    if len(row_indices) < MIN_COMPARED_ROWS or not columns:
        return
    entity_index = rows.entity_index[row_indices]
    time = rows.time[row_indices]
    values = {column: rows.values[column][row_indices] for column in columns}
    flags = {column: _binarize_values(values[column]) for column in columns}
    continuous_columns = {
        column
        for column in columns
        if column.family in NUMERIC_FAMILIES and count_distinct(values[column]) > MAX_DISCRETE_VALUE_COUNT
    }

    leaky_columns: set[Column] = set()
    for history in histories:
        delays = _compute_next_event_delays(entity_index, time, history)
        is_complete = history.is_complete[entity_index]
        remaining_time = (history.end_time - time)[is_complete]
        in_mart = history.table is not rows.table and not schema.get_links_to(rows.table)
        for column in columns:
            if column in leaky_columns:
                continue
            is_valid = is_complete & np.isfinite(delays + values[column])
            if any(_is_window_label(flag[is_complete], delays[is_complete], remaining_time) for flag in flags[column]):
                reason = f"indicates whether a {history.table.name} row follows within a fixed window"
            elif column in continuous_columns and _is_delay_function(values[column][is_valid], delays[is_valid]):
                reason = f"equals the time until the next {history.table.name} row"
            else:
                continue
            leaky_columns.add(column)
            yield LeakFinding(rows.table, column, reason, in_mart)
