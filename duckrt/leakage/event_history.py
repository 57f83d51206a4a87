"""The aggregates that a data mart typically computes from each entity's events."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import combinations

import numpy as np

from duckrt.common.association import compute_correlations, compute_ranks
from duckrt.common.compute_once import once_property
from duckrt.common.sorted_keys import sort_unique
from duckrt.common.timestamps import MICROS_PER_DAY
from duckrt.leakage.sampling import ChildRows
from duckrt.schema.model import Column
from duckrt.schema.types import DATETIME_FAMILIES, TypeFamily

MAX_SUMMED_COLUMNS = 12
MAX_MULTIPLIED_COLUMNS = 5
MAX_FILTER_VALUES = 16  # a column with at most this many distinct values has a filtered count for each
MAX_MAGNITUDE = 1e30  # keeps products and their squares finite
MAX_CORRELATED_TOTALS = 3
MAX_WINDOWED_TOTALS = 2
WINDOW_DAYS = (7, 14, 28, 30, 60, 90, 180, 365)
END_TIME_QUANTILE = 0.999
MAX_TIED_MAXIMUM_FRACTION = 0.3
TIME_BLOCK_COUNT = 12
MAX_EVENT_ORDINAL = 5
WINDOW_COUNTS = (3, 4, 6, 8, 12, 18, 28, 48)  # in the whole history
MAX_CUTOFF_COUNT = 10


@dataclass
class EventTotal:
    table_name: str
    expression: str | None  # the summed expression, or None for the row count
    values: np.ndarray  # (entity_count,) the sum of `weights`
    weights: np.ndarray  # (event_count,)

    @property
    def description(self) -> str:
        return f"the sum of {self.expression}" if self.expression else f"the number of {self.table_name} rows"


class EventHistory:
    """The events in `rows` up to `cutoff_time`, or all if it is None, grouped by entity.

    `entity_count` in shapes counts only the sampled entities that have events.
    """

    def __init__(self, rows: ChildRows, cutoff_time: int | None) -> None:
        self.rows = rows
        self.table = rows.table
        # is_complete is (sample_size,): whether all of the entity's events in this period were loaded.
        if cutoff_time is None:
            self.is_complete = rows.has_all_rows
            self.row_mask = self.is_complete[rows.entity_index]
        else:
            self.is_complete = rows.has_visible_rows
            self.row_mask = rows.time <= cutoff_time

        # Each is (event_count,).
        self.time = rows.time[self.row_mask]
        event_entities = rows.entity_index[self.row_mask]
        is_first_event = np.diff(event_entities, prepend=-1) != 0
        self.group_index = np.cumsum(is_first_event) - 1

        # Each is (entity_count,).
        self.first_event_indices = np.flatnonzero(is_first_event)
        self.last_event_indices = np.append(self.first_event_indices, len(event_entities))[1:] - 1
        self.entity_indices = event_entities[self.first_event_indices]  # into the sample
        self.first_time = self.time[self.first_event_indices]
        self.last_time = self.time[self.last_event_indices]
        self.event_count = self.last_event_indices - self.first_event_indices + 1.0
        self.distinct_time_count = self.sum_by_entity(is_first_event | (np.diff(self.time, prepend=0) != 0))

    def sum_by_entity(self, weights: np.ndarray) -> np.ndarray:
        """(event_count,) -> (entity_count,)"""
        return np.bincount(self.group_index, weights, len(self.entity_indices))

    def get_event_values(self, column: Column) -> np.ndarray:
        return self.rows.values[column][self.row_mask]

    @once_property
    def end_time(self) -> int:
        """The time of the latest event, ignoring outliers."""
        return int(np.quantile(self.time, END_TIME_QUANTILE, method="lower"))

    @once_property
    def inactivity_p_value(self) -> np.ndarray:
        """The probability of no event between `last_time` and `end_time`, if the entity's event rate is constant."""
        active_span = self.last_time - self.first_time
        observed_span = np.maximum(self.end_time - self.first_time, active_span + 1)
        return (active_span / observed_span) ** (self.distinct_time_count - 1)

    @once_property
    def retention_indicators(self) -> np.ndarray:
        """(3, window_length_count, cutoff_count, entity_count), for cutoffs one window apart, back from `end_time`.

        Whether the entity has an event in the window before the cutoff, whether it also has one in the next window,
        and whether it has none after the cutoff.
        """
        age_fractions = (self.end_time - self.time).clip(0) / (self.end_time - self.time.min() + 1)
        has_event = np.zeros((len(WINDOW_COUNTS), max(WINDOW_COUNTS), len(self.entity_indices)), bool)
        for index, window_count in enumerate(WINDOW_COUNTS):
            has_event[index, (age_fractions * window_count).astype(int), self.group_index] = True
        has_event = has_event[:, : MAX_CUTOFF_COUNT + 1]
        is_at_risk = has_event[:, 1:]
        has_later_event = np.logical_or.accumulate(has_event[:, :-1], axis=1)
        return np.array([is_at_risk, is_at_risk & has_event[:, :-1], is_at_risk & ~has_later_event], np.float32)

    @once_property
    def totals(self) -> list[EventTotal]:
        """The event count, then the sums of numeric columns, then the sums of their pairwise products."""
        names = self.rows.column_names
        floats_first = sorted(self.rows.numeric_columns, key=lambda column: column.family is not TypeFamily.FLOAT)
        values = {
            column: np.nan_to_num(self.get_event_values(column)).clip(-MAX_MAGNITUDE, MAX_MAGNITUDE)
            for column in floats_first[:MAX_SUMMED_COLUMNS]
        }
        weights: dict[str | None, np.ndarray] = {None: np.ones(len(self.time))}
        for column, column_values in values.items():
            weights[names[column]] = column_values
        factors = [column for column in self.rows.numeric_columns if column in values][:MAX_MULTIPLIED_COLUMNS]
        for left, right in combinations(factors, 2):
            weights[f"{names[left]} * {names[right]}"] = values[left] * values[right]
        return [
            EventTotal(self.table.name, expression, self.sum_by_entity(array), array)
            for expression, array in weights.items()
        ]

    @once_property
    def _total_ranks(self) -> np.ndarray:
        """(total_count, entity_count)"""
        return np.array([compute_ranks(total.values) for total in self.totals])

    def find_correlated_totals(self, values: np.ndarray, mask: np.ndarray) -> list[tuple[EventTotal, float]]:
        """Return the totals with the largest absolute rank correlation with `values`, and that correlation.

        `values` has one element for each entity in `mask`.
        """
        correlations = np.abs(compute_correlations(compute_ranks(values), self._total_ranks[:, mask]))
        top_indices = np.argsort(-correlations, kind="stable")[:MAX_CORRELATED_TOTALS]
        return [(self.totals[index], correlations[index]) for index in top_indices]

    @once_property
    def integer_aggregates(self) -> list[tuple[str, np.ndarray]]:
        """(description, values) of day counts, distinct counts and filtered counts."""
        table_name = self.table.name
        day_codes = self.time // MICROS_PER_DAY - self.time.min() // MICROS_PER_DAY
        active_days = self.last_time // MICROS_PER_DAY - self.first_time // MICROS_PER_DAY
        aggregates = [
            (f"the number of days with {table_name} rows", self._count_distinct_by_entity(day_codes)),
            (f"the number of days from the first {table_name} row to the last", active_days.astype(float)),
        ]
        for column, codes in self._category_codes.items():
            description = f"the number of distinct values of {self.rows.column_names[column]}"
            aggregates.append((description, self._count_distinct_by_entity(codes)))
        for name, mask in self._iter_category_masks():
            aggregates.append((f"the number of {table_name} rows with one value of {name}", self.sum_by_entity(mask)))
        return aggregates

    @once_property
    def _category_codes(self) -> dict[Column, np.ndarray]:
        """The dense rank (event_count,) of each event's value, for each discrete column."""
        return {
            column: np.unique(self.get_event_values(column), return_inverse=True)[1]
            for column in self.rows.column_names
            if column.family not in (TypeFamily.FLOAT, *DATETIME_FAMILIES) and column not in self.table.key_columns
        }

    def _iter_category_masks(self) -> Iterator[tuple[str, np.ndarray]]:
        for column, codes in self._category_codes.items():
            if 0 < codes.max() < MAX_FILTER_VALUES:
                yield from ((column.name, codes == code) for code in range(codes.max() + 1))

    @once_property
    def event_subsets(self) -> list[tuple[str, np.ndarray, np.ndarray]]:
        """(description, count, first time or NaN) of all events, of those from the nth on, and of each category."""
        table_name = self.table.name
        ordinals = np.arange(len(self.time)) - self.first_event_indices[self.group_index] + 1
        masks = [(f"{count} or more {table_name} rows", ordinals >= count) for count in range(1, MAX_EVENT_ORDINAL + 1)]
        masks += [(f"{table_name} rows with one value of {name}", mask) for name, mask in self._iter_category_masks()]
        starts = self.first_event_indices
        return [
            (description, self.sum_by_entity(mask), np.fmin.reduceat(np.where(mask, self.time, np.nan), starts))
            for description, mask in masks
        ]

    def _count_distinct_by_entity(self, codes: np.ndarray) -> np.ndarray:
        code_count = int(codes.max()) + 1
        distinct_pairs = sort_unique(self.group_index * code_count + codes)
        return np.bincount(distinct_pairs // code_count).astype(float)

    @once_property
    def window_totals(self) -> list[tuple[str, np.ndarray, np.ndarray]]:
        """(description, total in the window that ends at `end_time`, total in the preceding window)."""
        period_count = 3  # the latest window, the preceding window, and everything older
        age_days = (self.end_time // MICROS_PER_DAY - self.time // MICROS_PER_DAY).clip(0)
        window_totals = []
        for days in WINDOW_DAYS:
            bins = self.group_index * period_count + (age_days // days).clip(max=period_count - 1)
            for total in self.totals[:MAX_WINDOWED_TOTALS]:
                sums = np.bincount(bins, total.weights, period_count * len(self.entity_indices))
                latest, preceding, _ = sums.reshape(-1, period_count).T
                window_totals.append((f"{total.description} in the last {days} days", latest, preceding))
        return window_totals

    @once_property
    def means(self) -> list[tuple[str, np.ndarray, np.ndarray]]:
        """(description, mean, standard error)."""
        means = []
        for total in self.totals[1:]:
            mean = total.values / self.event_count
            squared_deviations = (total.weights - mean[self.group_index]) ** 2
            standard_error = np.sqrt(self.sum_by_entity(squared_deviations)) / self.event_count
            means.append((f"the mean of {total.expression}", mean, standard_error))
        return means

    @once_property
    def maxima(self) -> list[tuple[str, np.ndarray]]:
        """(description, maximum). A maximum that events often repeat is omitted, since it may be a list price."""
        maxima = []
        for total in self.totals[1 : 1 + len(self.rows.numeric_columns)]:
            maximum = np.maximum.reduceat(total.weights, self.first_event_indices)
            is_tied = self.sum_by_entity(total.weights == maximum[self.group_index]) > 1
            if is_tied[self.event_count > 1].mean() < MAX_TIED_MAXIMUM_FRACTION:
                maxima.append((f"the maximum of {total.expression}", maximum))
        return maxima

    def compute_alternating_sum(self, total: EventTotal) -> np.ndarray:
        """Return `total` over even time blocks minus `total` over odd ones. It is near 0 for periodic events."""
        start_time = self.time.min()
        elapsed_fraction = (self.time - start_time) / max(self.end_time - start_time, 1)
        block = (elapsed_fraction * TIME_BLOCK_COUNT).astype(int).clip(max=TIME_BLOCK_COUNT - 1)
        return self.sum_by_entity(total.weights * (1 - 2 * (block % 2)))
