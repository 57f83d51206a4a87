"""The rows to build contexts for, and the point-in-time rules on what each of them can read."""

from dataclasses import dataclass, fields
from typing import Self

import numpy as np

from duckrt.common.timestamps import Interval
from duckrt.schema.model import Table

MAX_CASE_BOUNDARIES = 128  # above this, an ASOF join is faster than a CASE expression


@dataclass
class QueryRows:
    """Every field has shape (row_count,). Times are microseconds since the epoch."""

    row_id: np.ndarray  # in the target table
    time: np.ndarray  # the row's own time, or its anchor
    cutoff_time: np.ndarray  # rows and dates after this are hidden
    reference_time: np.ndarray  # ages are measured from this: `cutoff_time`, unless the data ends earlier
    visible_label_count: np.ndarray  # labels with a smaller id are visible
    row_hash: np.ndarray

    def __len__(self) -> int:
        return len(self.row_id)

    def __getitem__(self, selection: np.ndarray | slice) -> Self:
        return type(self)(*(getattr(self, field.name)[selection] for field in fields(self)))


@dataclass
class StepRows(QueryRows):
    """Query rows that are repeated for the steps of a forecast, which share one fit and one context."""

    step: np.ndarray


@dataclass(frozen=True)
class VisibilityRules:
    """Which rows and labels the query rows of one prediction query can read."""

    # A forecast has many labels for each row of the target table; the other query types have one.
    is_forecast: bool
    # The rows of the target table are only labels, so they are not read as events.
    rows_are_labels: bool
    # The number of links from a query row up to the entity with the history: 0 for an entity, 1 for an event or label.
    entity_depth: int
    # A row that is predicted at its own creation has parents even if they share its day or timestamp. They are
    # visible where created_at - parent_time_tolerance <= cutoff_time. With None, `visible_at` applies as usual.
    parent_time_tolerance: int | None = None
    # The workspace table that holds the labels.
    label_table: str = "labels"
    # A row is one step of time_until(): its window starts `time` - `cutoff_time` after its anchor.
    has_lead_times: bool = False
    # The label of a forecast covers this window after the query row's time, counted in horizons from 1.
    forecast_step: int = 1
    horizon: Interval | None = None

    def build_parent_visible_at_sql(self, table: Table, alias: str) -> str:
        """Return the time from which the row `alias` of `table` is visible as an ancestor of the query row."""
        if self.parent_time_tolerance is None or table.arrival_column:
            return f"{alias}.visible_at"
        return f"({alias}.created_at - {self.parent_time_tolerance})"


def build_label_hash_sql(row_hash_sql: str, time_sql: str) -> str:
    """Return the hash that orders labels with the same `label_available_at`."""
    return f"hash({row_hash_sql}, {time_sql}) >> 2"


def build_bucketed_sql(select_sql: str, column: str, boundaries: np.ndarray) -> str:
    """Add the column `bucket` to `select_sql`: the index of the first of the sorted `boundaries` that is >= `column`.

    Rows above the last boundary are dropped.
    """
    if len(boundaries) > MAX_CASE_BOUNDARIES:
        distinct_boundaries, buckets = np.unique(boundaries, return_index=True)
        buckets_sql = (
            f"SELECT unnest({_build_integer_list_sql(distinct_boundaries)}) AS boundary, "
            f"unnest({_build_integer_list_sql(buckets)}) AS bucket"
        )
        return f"SELECT e.*, bucket FROM ({select_sql}) e ASOF JOIN ({buckets_sql}) ON e.{column} <= boundary"
    bucket_sql = _build_binary_search_sql(column, boundaries, 0, len(boundaries) - 1)
    return f"SELECT *, {bucket_sql} AS bucket FROM ({select_sql}) WHERE {column} <= {boundaries[-1]}"


def _build_integer_list_sql(values: np.ndarray) -> str:
    return f"string_split('{' '.join(map(str, values.tolist()))}', ' ')::BIGINT[]"


def _build_binary_search_sql(column: str, boundaries: np.ndarray, low: int, high: int) -> str:
    if low == high:
        return str(low)
    middle = (low + high) // 2
    lower_sql = _build_binary_search_sql(column, boundaries, low, middle)
    upper_sql = _build_binary_search_sql(column, boundaries, middle + 1, high)
    return f"CASE WHEN {column} <= {boundaries[middle]} THEN {lower_sql} ELSE {upper_sql} END"
