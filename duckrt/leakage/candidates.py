"""The columns to check for each sampled entity: its own, and those of child tables with one value for each entity."""

from collections.abc import Iterator
from dataclasses import dataclass
from enum import Enum, auto

import numpy as np

from duckrt.common.compute_once import once_property
from duckrt.common.timestamps import MICROS_PER_DAY, MIN_TIMESTAMP
from duckrt.leakage.event_history import EventHistory
from duckrt.leakage.name_heuristics import is_event_table
from duckrt.leakage.sampling import ChildRows, EntitySample
from duckrt.leakage.statistical_tests import MAX_CATEGORY_COUNT, count_distinct, estimate_rounding_tolerance
from duckrt.schema.model import Column, Schema, Table
from duckrt.schema.time_columns import is_time_inferred
from duckrt.schema.time_roles import TimeColumnRole, classify_time_column
from duckrt.schema.types import DATETIME_FAMILIES, NUMERIC_FAMILIES

MIN_QUANTITY_CARDINALITY = 4
MIN_PERIOD_COUNT = 3
MIN_PERIOD_LENGTH = 6 * MICROS_PER_DAY
MIN_CONSTANT_FRACTION = 0.99  # of an entity's consecutive rows, for a column to count as constant within entities

_AMBIGUOUS_TIME_ROLES = (TimeColumnRole.OTHER, TimeColumnRole.UPDATED)


class LeakValueType(Enum):
    NUMBER = auto()
    DATE = auto()
    CATEGORY = auto()
    LINK = auto()


@dataclass(eq=False)
class LeakCandidate:
    table: Table
    column: Column | None  # None for the number of rows that `table` has for the entity
    values: np.ndarray  # (sample_size,) NaN where the entity has none
    visible_at: np.ndarray  # (sample_size,) the time from which each value can be read
    value_type: LeakValueType
    is_event_attribute: bool = False
    child_rows: ChildRows | None = None  # None for a column of the sampled table
    in_mart: bool = False
    is_sum: bool = False  # each value is a sum over several rows of `table`

    @once_property
    def cardinality(self) -> int:
        return count_distinct(self.values)

    @once_property
    def rounding_tolerance(self) -> float:
        return estimate_rounding_tolerance(self.values[~np.isnan(self.values)])

    @property
    def is_quantity(self) -> bool:
        return self.value_type is LeakValueType.NUMBER and self.cardinality >= MIN_QUANTITY_CARDINALITY

    @property
    def has_low_cardinality(self) -> bool:
        return self.cardinality <= MAX_CATEGORY_COUNT

    def get_aligned_values(self, history: EventHistory) -> np.ndarray:
        """Return the values of the entities in `history`, with shape (entity_count,)."""
        return self.values[history.entity_indices]


def _get_value_type(schema: Schema, table: Table, column: Column) -> LeakValueType:
    if schema.find_link(table, column):
        return LeakValueType.LINK
    if column.family in DATETIME_FAMILIES:
        return LeakValueType.DATE
    return LeakValueType.NUMBER if column.family in NUMERIC_FAMILIES else LeakValueType.CATEGORY


def iter_entity_candidates(sample: EntitySample) -> Iterator[LeakCandidate]:
    is_event = is_event_table(sample.schema, sample.table)
    for column, values in sample.values.items():
        value_type = _get_value_type(sample.schema, sample.table, column)
        visible_at = sample.visible_at
        # A masked status is judged from its date on. A total is not, since that date may be its last event's.
        if value_type is LeakValueType.CATEGORY and column.available_at in sample.values:
            visible_at = np.maximum(visible_at, np.nan_to_num(sample.values[column.available_at], nan=np.inf))
        yield LeakCandidate(sample.table, column, values.astype(float), visible_at, value_type, is_event)


def _is_periodic(times: np.ndarray) -> bool:
    distinct_times = np.unique(times)
    return len(distinct_times) >= MIN_PERIOD_COUNT and np.diff(distinct_times).min() >= MIN_PERIOD_LENGTH


def _may_be_mart(schema: Schema, rows: ChildRows, is_one_to_one: bool) -> bool:
    """Test whether `rows.table` has the shape of a data mart: one row for each entity, or each entity and group."""
    table = rows.table
    other_parents = [link.parent for link in schema.get_links_from(table) if link not in rows.links]
    if schema.get_links_to(table) or any(is_event_table(schema, parent) for parent in other_parents):
        return False
    # A table with an error may have two candidate time columns.
    is_untimed = table.time_column is None and not table.error_message
    return is_one_to_one or is_untimed or _is_periodic(rows.time)


def _has_ambiguous_time(table: Table) -> bool:
    if table.time_column is None or not is_time_inferred(table):
        return False
    return classify_time_column(table, table.time_column) in _AMBIGUOUS_TIME_ROLES


def _scatter_to_sample(rows: ChildRows, values: np.ndarray, default: float = np.nan) -> np.ndarray:
    """(entity_count,) -> (sample_size,). An entity with no rows gets `default`; one that was not loaded gets NaN."""
    sample_values = np.where(rows.has_visible_rows, default, np.nan)
    sample_values[rows.entity_index[rows.first_row_indices]] = values
    return sample_values


def iter_child_candidates(sample: EntitySample, rows: ChildRows) -> Iterator[LeakCandidate]:
    schema = sample.schema
    table = rows.table
    starts = rows.first_row_indices
    if table is sample.table or not len(starts):
        return
    is_one_to_one = len(starts) == len(rows.entity_index)
    is_mart = _may_be_mart(schema, rows, is_one_to_one)
    visible_at = np.full(len(sample), MIN_TIMESTAMP)
    if table.time_column:
        visible_at[rows.entity_index[starts]] = rows.time[starts]

    if is_mart and table.time_column is None:
        row_counts = _scatter_to_sample(rows, np.diff(starts, append=len(rows.entity_index)), default=0)
        yield LeakCandidate(
            table,
            None,
            row_counts,
            visible_at,
            LeakValueType.NUMBER,
            child_rows=rows,
            in_mart=True,
            is_sum=not is_one_to_one,
        )
    elif is_mart and is_one_to_one and _has_ambiguous_time(table):
        # The time column was a fallback choice, and may itself be the date of the last event.
        times = _scatter_to_sample(rows, rows.time)
        yield LeakCandidate(
            table, table.time_column, times, sample.visible_at, LeakValueType.DATE, child_rows=rows, in_mart=True
        )

    is_same_entity = np.diff(rows.entity_index) == 0
    for column in schema.get_value_columns(table):
        values = rows.values.get(column)
        if values is None:
            continue
        value_type = _get_value_type(schema, table, column)
        if is_one_to_one or (np.diff(np.nan_to_num(values)) == 0)[is_same_entity].mean() >= MIN_CONSTANT_FRACTION:
            first_values = _scatter_to_sample(rows, values[starts])
            yield LeakCandidate(
                table, column, first_values, visible_at, value_type, child_rows=rows, in_mart=is_mart and is_one_to_one
            )
        elif is_mart and value_type is LeakValueType.NUMBER:
            yield LeakCandidate(
                table,
                column,
                _scatter_to_sample(rows, np.add.reduceat(np.nan_to_num(values), starts)),
                visible_at,
                value_type,
                is_event_attribute=table.time_column is not None,
                child_rows=rows,
                in_mart=True,
                is_sum=True,
            )
