"""Estimates how long after its row a cell is written, for a table that has no date to say when.

Such a column is NULL or one text in nearly all of the newest rows, and in fewer and fewer rows as they get older.
"""

import numpy as np
import pyarrow.compute as pc

from duckrt.common.timestamps import format_duration
from duckrt.schema.date_timing import build_sample_sql
from duckrt.schema.model import Column, Provenance, Table
from duckrt.schema.raw_tables import RawTables, build_visible_at_sql

NEWEST_ROW_COUNT = 20
MIN_NEWEST_FRACTION = 0.85  # of the newest rows, that hold the placeholder
# Of the rows in the older half of the history, that hold it. A text that old rows keep is a category that is growing.
MAX_SETTLED_NULL_FRACTION = 0.7
MAX_SETTLED_TEXT_FRACTION = 0.05
EXCESS_TOLERANCE = 0.03  # an excess of placeholders below this fraction is noise
DELAY_MARGIN = 1.25  # allows for the rows that take longer
MIN_EXCESS_COUNT = 20
MIN_EXCESS_Z_SCORE = 5
# A placeholder that ends abruptly marks rows for the future, or a change of convention, instead of a delay.
MAX_LATE_HALF_FRACTION = 0.8
MAX_HISTORY_FRACTION = 0.5


def estimate_fill_delay(ages: np.ndarray, is_placeholder: np.ndarray, max_settled_fraction: float) -> int | None:
    """Return the age by which the excess of placeholders has gone, or None. Arrays are [rows], by age."""
    settled_fraction = is_placeholder[ages >= ages[-1] * MAX_HISTORY_FRACTION].mean()
    if is_placeholder[ages <= ages[NEWEST_ROW_COUNT - 1]].mean() < MIN_NEWEST_FRACTION:
        return None
    excess_counts = np.cumsum(is_placeholder - settled_fraction - EXCESS_TOLERANCE)
    is_last_of_age = np.append(np.diff(ages) > 0, True)  # so that the order of equal ages has no effect
    index = int(np.argmax(np.where(is_last_of_age, excess_counts, -np.inf)))
    noise = np.sqrt((index + 1) * settled_fraction * (1 - settled_fraction))
    if settled_fraction > max_settled_fraction or excess_counts[index] < max(
        MIN_EXCESS_COUNT, MIN_EXCESS_Z_SCORE * noise
    ):
        return None
    late_half_fraction = is_placeholder[(ages >= ages[index] / 2) & (ages <= ages[index])].mean()
    is_gradual = late_half_fraction - settled_fraction <= MAX_LATE_HALF_FRACTION * (1 - settled_fraction)
    return int(DELAY_MARGIN * ages[index]) if is_gradual and ages[index] <= ages[-1] * MAX_HISTORY_FRACTION else None


def infer_fill_delay(raw_tables: RawTables, table: Table, column: Column) -> None:
    """Mask `column` for a fixed time after its row's own, if the newest rows show that it is written later."""
    assert table.time_column
    time_sql = build_visible_at_sql(table.time_column, "r")
    rows = raw_tables.workspace.fetch_arrow(
        f"SELECT max({time_sql}) OVER () - {time_sql} AS age, r.{column.field} AS value "
        f"FROM ({build_sample_sql(raw_tables, table, [column])}) r WHERE {time_sql} IS NOT NULL "
        "ORDER BY age, hash(value)"
    )
    if len(rows) < 2 * NEWEST_ROW_COUNT:
        return
    ages = rows["age"].to_numpy()
    newest_counts = pc.value_counts(rows["value"].filter(ages <= ages[NEWEST_ROW_COUNT - 1])).to_pylist()
    placeholder = max(newest_counts, key=lambda entry: entry["counts"])["values"]
    if not isinstance(placeholder, str | None):  # zeros also become commoner in a low season
        return
    matches = rows["value"].is_null() if placeholder is None else pc.equal(rows["value"], placeholder).fill_null(False)
    max_settled_fraction = MAX_SETTLED_NULL_FRACTION if placeholder is None else MAX_SETTLED_TEXT_FRACTION
    if delay := estimate_fill_delay(ages, matches.to_numpy(), max_settled_fraction):
        column.available_at = table.time_column
        column.availability_delay = delay
        column.placeholders = () if placeholder is None else (placeholder,)
        note = f"written up to {format_duration(delay)} after {table.time_column.name}"
        column.availability_provenance = Provenance("inferred", note)
