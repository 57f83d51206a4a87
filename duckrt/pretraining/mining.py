"""Samples random prediction queries with non-constant labels from any database."""

from dataclasses import dataclass, replace
from datetime import datetime, time, timedelta

import numpy as np
from duckdb import DuckDBPyConnection

from duckrt.common.sql_text import join_with_commas, quote_identifier
from duckrt.pretraining.expressions import ExpressionSampler, sample_comparison
from duckrt.pretraining.narrowing import sample_exclusions
from duckrt.pretraining.relations import build_link_condition_sql, count_rows, get_child_links, sort_tables_by_name
from duckrt.pretraining.sources import SourceDatabase
from duckrt.pretraining.sql_names import format_name, format_reference
from duckrt.schema.model import Column, Link, Schema, Table
from duckrt.schema.raw_tables import get_visibility_delay
from duckrt.schema.types import DATETIME_FAMILIES

# A forecast has several targets, which share the cost of one call. They are the arguments of this function.
TARGET_LIST_FUNCTION = "hash"
TARGETS_PER_FORECAST = 4

BINARY_PROBABILITY = 0.36
FORECAST_PROBABILITY = 0.5
FILL_IN_PROBABILITY = 0.38
TIME_UNTIL_PROBABILITY = 0.12
ACTIVE_PROBABILITY = 0.65  # that only recently active entities are predicted
END_DATE_PROBABILITY = 0.75  # that time_until() reads a date column where there is one, and not the next event
FILTERED_TIME_UNTIL_PROBABILITY = 0.3
MAX_STEP_COUNT = 12
EXISTENCE_TEST_PROBABILITY = 0.7  # that a binary query compares a count with zero
FILTERED_SUM_PROBABILITY = 0.15
MAX_ATTEMPT_COUNT = 10
MIN_LABELED_ROW_COUNT = 60
MIN_ENTITY_COUNT = 15
MIN_MINORITY_COUNT = 3  # labels that differ from the most frequent one
MIN_WINDOW_COUNT = 3
MAX_WINDOW_COUNT = 400
MAX_LABEL_COUNT = 100_000  # entities × windows, if that leaves MIN_LIMITED_WINDOW_COUNT windows
MIN_LIMITED_WINDOW_COUNT = 40
# The relative frequency of each horizon in days.
HORIZON_WEIGHTS = dict.fromkeys((2, 3, 4, 10, 14, 21, 45, 60, 120, 180, 730, 1095, 1826, 3652), 1)
HORIZON_WEIGHTS |= dict.fromkeys((1, 7, 30, 90, 365), 4)
GRAIN_HORIZON_FACTOR = 3  # multiplies the weight of a horizon that equals the time between rows
ACTIVE_HORIZON_MULTIPLES = (1, 1, 2, 3, 4, 6, 12)

# The probability of each kind of aggregate: (in a binary query, in a regression query).
AGGREGATE_PROBABILITIES = {
    "count": (0.42, 0.22),
    "filtered count": (0.14, 0.12),
    "sum": (0.08, 0.28),
    "sum of products": (0.02, 0.06),
    "avg": (0.08, 0.2),
    "rate": (0.01, 0.04),
    "min": (0.05, 0.03),
    "max": (0.05, 0.05),
    "bool_or": (0.15, 0.0),
}

LinkPath = tuple[Link, ...]  # from an entity table down to an event table


@dataclass(frozen=True)
class MinedQuery:
    """The arguments of an rt_predict call, apart from `keys`, `links` and `times`."""

    table: str
    column: str
    anchor: datetime | None
    options: dict[str, object]


@dataclass(frozen=True)
class _MinedAggregate:
    function: str
    argument: str
    condition: str | None = None

    @property
    def is_zero_when_empty(self) -> bool:
        return self.function in ("count", "sum")

    def __str__(self) -> str:
        return f"{self.function}({self.argument})" + (f" FILTER ({self.condition})" if self.condition else "")


@dataclass(frozen=True)
class _MinedWindow:
    anchor: datetime
    horizon: timedelta
    active_window: timedelta | None = None

    @property
    def options(self) -> dict[str, object]:
        options: dict[str, object] = {"horizon": self.horizon}
        return options | {"active": self.active_window} if self.active_window else options


def mine_query(con: DuckDBPyConnection, source: SourceDatabase, rng: np.random.Generator) -> MinedQuery | None:
    """Sample one forecast, fill-in or time_until() query. Return None if no attempt gives labels that vary enough.

    The data covers one complete window after a forecast's anchor. A fill-in's target is mostly not NULL.
    """
    miner = _QueryMiner(con, source.read_schema(con), rng)
    samplers = [miner.sample_forecast, miner.sample_fill_in, miner.sample_time_until]
    probabilities = [FORECAST_PROBABILITY, FILL_IN_PROBABILITY, TIME_UNTIL_PROBABILITY]
    for index in rng.choice(len(samplers), len(samplers), replace=False, p=probabilities):
        for _ in range(MAX_ATTEMPT_COUNT):
            if query := samplers[index]():
                exclusions = sample_exclusions(miner.schema, query.table, query.column, rng)
                return replace(query, options=query.options | {"exclude": exclusions})
    return None


@dataclass
class _QueryMiner:
    """Each `sample_` method makes one attempt, and returns None if it is rejected."""

    con: DuckDBPyConnection
    schema: Schema
    rng: np.random.Generator

    def sample_fill_in(self) -> MinedQuery | None:
        tables = sort_tables_by_name(self.schema)
        if not tables:
            return None
        # Prefer large tables: event rows have labeled peers, and are the most common fill-in target.
        weights = np.array([min(count_rows(self.con, table), 5000) + 100 for table in tables])
        table = tables[self.rng.choice(len(tables), p=weights / weights.sum())]
        expressions = ExpressionSampler(self.con, self.schema, table, self.rng, qualify_names=False)
        is_binary = self.rng.random() < BINARY_PROBABILITY
        target = expressions.sample_condition() if is_binary else expressions.sample_numeric_column()
        if target is None:
            return None
        [(labeled_count, majority_count)] = self.con.execute(f"""
            SELECT sum(row_count), max(row_count)
            FROM (SELECT count(*) AS row_count FROM {table.sql_name} WHERE ({target}) IS NOT NULL GROUP BY ({target}))
        """).fetchall()
        min_minority_count = max(2 * MIN_MINORITY_COUNT, labeled_count / 200)
        if labeled_count < MIN_LABELED_ROW_COUNT or labeled_count - majority_count < min_minority_count:
            return None
        return MinedQuery(format_name(table.name), target, None, {})

    def sample_forecast(self) -> MinedQuery | None:
        """Sample up to TARGETS_PER_FORECAST targets on one path and one window."""
        paths = _list_event_paths(self.schema)
        if not paths:
            return None
        path = self._sample_path(paths)
        event_table = path[-1].child
        assert event_table.time_column
        window = self._sample_window(path[0].parent, event_table, event_table.time_column, ACTIVE_PROBABILITY)
        if window is None:
            return None
        expressions = ExpressionSampler(self.con, self.schema, event_table, self.rng, qualify_names=True)
        targets: list[str] = []
        for attempt_index in range(2 * TARGETS_PER_FORECAST):
            is_binary = self.rng.random() < BINARY_PROBABILITY
            if aggregate := self._sample_aggregate(event_table, expressions, is_binary):
                target = self._sample_target(aggregate, self._preview_aggregate(path, aggregate, window), is_binary)
                targets += [target] if target and target not in targets else []
            # A window that rejects its first targets has too few entities or events.
            if len(targets) == TARGETS_PER_FORECAST or (attempt_index >= 2 and not targets):
                break
        if not targets:
            return None
        column = f"{TARGET_LIST_FUNCTION}({join_with_commas(targets)})"
        return _build_path_query(path, paths, column, window.anchor, window.options)

    def sample_time_until(self) -> MinedQuery | None:
        """Sample the time until a row's own end date, or until an entity's next event."""
        step_option = {"steps": int(self.rng.integers(2, MAX_STEP_COUNT + 1))}
        end_dates = self._list_end_dates()
        if end_dates and self.rng.random() < END_DATE_PROBABILITY:
            table, column = end_dates[self.rng.integers(len(end_dates))]
            if not (window := self._sample_window(table, table, column, active_probability=0)):
                return None
            target = self._sample_time_until_target(table, format_name(table.name, column.name))
            return MinedQuery(format_name(table.name), target, window.anchor, window.options | step_option)
        if not (paths := _list_event_paths(self.schema)):
            return None
        path = self._sample_path(paths)
        table = path[-1].child
        assert table.time_column
        if not (window := self._sample_window(path[0].parent, table, table.time_column, ACTIVE_PROBABILITY)):
            return None
        all_rows = f"{format_name(table.name)}.*"
        if not _has_variation(self._preview_aggregate(path, _MinedAggregate("count", all_rows), window) > 0):
            return None
        target = self._sample_time_until_target(table, all_rows)
        return _build_path_query(path, paths, target, window.anchor, window.options | step_option)

    def _list_end_dates(self) -> list[tuple[Table, Column]]:
        """Return the date columns that are NULL in some rows and set in others, in tables with a key."""
        end_dates = []
        for table in sort_tables_by_name(self.schema):
            for column in self.schema.get_value_columns(table):
                if table.key_columns and column.family in DATETIME_FAMILIES:
                    [(row_count, ended_count)] = self.con.execute(
                        f"SELECT count(*), count({quote_identifier(column.name)}) FROM {table.sql_name}"
                    ).fetchall()
                    if MIN_LABELED_ROW_COUNT <= ended_count < row_count:
                        end_dates.append((table, column))
        return end_dates

    def _sample_time_until_target(self, table: Table, argument: str) -> str:
        condition = None
        if self.rng.random() < FILTERED_TIME_UNTIL_PROBABILITY:
            condition = ExpressionSampler(self.con, self.schema, table, self.rng, qualify_names=True).sample_condition()
        return str(_MinedAggregate("time_until", argument, condition))

    def _sample_path(self, paths: list[LinkPath]) -> LinkPath:
        # Entity tables with a few dozen rows are common, but give few labels.
        entity_tables = {path[0].parent for path in paths}
        sizes = {table: min(count_rows(self.con, table), 400) + 1 for table in entity_tables}
        weights = np.array([sizes[path[0].parent] ** 0.5 * (1 if len(path) == 1 else 0.5) for path in paths])
        return paths[self.rng.choice(len(paths), p=weights / weights.sum())]

    def _sample_window(
        self, entity_table: Table, event_table: Table, time_column: Column, active_probability: float
    ) -> _MinedWindow | None:
        """Sample an anchor and a horizon, with training windows before the anchor and one complete window after it."""
        [(first_time, quantile_time, last_time, day_count)] = self.con.execute(f"""
            SELECT min(event_time), quantile_disc(event_time, {self.rng.uniform(0.6, 1)}), max(event_time),
                   count(DISTINCT event_time::DATE)
            FROM (
                SELECT {quote_identifier(time_column.name)}::TIMESTAMP AS event_time
                FROM {event_table.sql_name}
            )
            WHERE isfinite(event_time)
        """).fetchall()
        if day_count <= MIN_WINDOW_COUNT:
            return None
        mean_gap = (last_time - first_time) / (day_count - 1)  # between days with events
        entity_count = max(count_rows(self.con, entity_table), 1)
        max_window_count = np.clip(MAX_LABEL_COUNT / entity_count, MIN_LIMITED_WINDOW_COUNT, MAX_WINDOW_COUNT)
        weights = {}
        for days, weight in HORIZON_WEIGHTS.items():
            horizon = timedelta(days)
            anchor = datetime.combine(min(quantile_time - self.rng.random() * horizon, last_time - horizon), time())
            # A window much shorter than the gap would usually be empty.
            if horizon >= 0.7 * mean_gap and MIN_WINDOW_COUNT <= (anchor - first_time) / horizon <= max_window_count:
                is_grain = days > 1 and abs(horizon / mean_gap - 1) < 0.05
                weights[_MinedWindow(anchor, horizon)] = weight * (GRAIN_HORIZON_FACTOR if is_grain else 1)
        if not weights:
            return None
        window = list(weights)[self.rng.choice(len(weights), p=np.array([*weights.values()]) / sum(weights.values()))]
        if self.rng.random() >= active_probability:
            return window
        return replace(window, active_window=window.horizon * int(self.rng.choice(ACTIVE_HORIZON_MULTIPLES)))

    def _sample_aggregate(
        self, event_table: Table, expressions: ExpressionSampler, is_binary: bool
    ) -> _MinedAggregate | None:
        probabilities = [binary if is_binary else regression for binary, regression in AGGREGATE_PROBABILITIES.values()]
        kind = str(self.rng.choice(list(AGGREGATE_PROBABILITIES), p=probabilities))
        all_rows = f"{format_name(event_table.name)}.*"
        if kind == "count":
            return _MinedAggregate("count", all_rows)
        if kind in ("filtered count", "bool_or", "rate"):
            if (condition := expressions.sample_condition()) is None:
                return None
            return {
                "filtered count": _MinedAggregate("count", all_rows, condition),
                "bool_or": _MinedAggregate("bool_or", condition),
                "rate": _MinedAggregate("avg", f"({condition})::INTEGER"),
            }[kind]
        is_product = kind == "sum of products"
        argument = expressions.sample_product() if is_product else expressions.sample_numeric_column()
        if argument is None:
            return None
        function = "sum" if is_product else kind
        is_filtered = function == "sum" and self.rng.random() < FILTERED_SUM_PROBABILITY
        return _MinedAggregate(function, argument, expressions.sample_condition() if is_filtered else None)

    def _sample_target(self, aggregate: _MinedAggregate, values: np.ndarray, is_binary: bool) -> str | None:
        """Return the target expression, with a threshold for a binary query, if `values` vary enough."""
        if not _has_variation(values):
            return None
        target = str(aggregate)
        if is_binary and aggregate.function != "bool_or":
            is_existence_test = aggregate.function == "count" and self.rng.random() < EXISTENCE_TEST_PROBABILITY
            threshold = "0" if is_existence_test else sample_comparison(self.rng, values).threshold
            target = f"{target} > {threshold}"  # flipping the labels of some fits covers the other operators
            values = values > float(threshold)
        return target if _has_variation(values) else None

    def _preview_aggregate(self, path: LinkPath, aggregate: _MinedAggregate, window: _MinedWindow) -> np.ndarray:
        """Return each entity's value of `aggregate` in the window after the anchor, without NULLs.

        These values only select a threshold and reject constant targets. `duckrt.tasks` computes the training labels,
        but needs the database in a workspace, which would cost a full transfer for each rejected attempt.
        """
        entity_table = path[0].parent
        visible_at = _build_source_visible_at_sql(path[-1].child)
        condition = f"({aggregate.condition or 'true'})"
        argument = "*" if aggregate.function == "count" else aggregate.argument
        value = f"{aggregate.function}({argument}) FILTER ({condition} AND {visible_at} > $anchor)"
        if aggregate.is_zero_when_empty:
            value = f"coalesce({value}, 0)"
        joins = " ".join(
            f"LEFT JOIN {link.child.sql_name} ON {build_link_condition_sql(link, link.child.name, link.parent.name)}"
            for link in path
        )
        exists = f"{_build_source_visible_at_sql(entity_table)} <= $anchor" if entity_table.time_column else "true"
        is_active = f"bool_or({condition} AND {visible_at} <= $anchor)" if window.active_window else "true"
        key = join_with_commas(quote_identifier(entity_table.name, column.name) for column in entity_table.key_columns)
        rows = self.con.execute(
            f"""
            SELECT {value}::DOUBLE
            FROM {entity_table.sql_name} {joins} AND {visible_at} > $start AND {visible_at} <= $end
            WHERE {exists}
            GROUP BY {key}
            HAVING {is_active}
            """,
            {
                "anchor": window.anchor,
                "start": window.anchor - (window.active_window or timedelta()),
                "end": window.anchor + window.horizon,
            },
        ).fetchall()
        return np.array([row[0] for row in rows if row[0] is not None])


def _has_variation(values: np.ndarray) -> bool:
    if len(values) < MIN_ENTITY_COUNT or not np.isfinite(values).all():
        return False
    return len(values) - np.unique(values, return_counts=True)[1].max() >= MIN_MINORITY_COUNT


def _build_path_query(
    path: LinkPath, paths: list[LinkPath], column: str, anchor: datetime, options: dict[str, object]
) -> MinedQuery:
    """Add `via` to `options` if another of `paths` joins the same two tables."""
    entity_table = path[0].parent
    if sum(other[0].parent is entity_table and other[-1].child is path[-1].child for other in paths) > 1:
        options = options | {"via": [format_reference(link.child, link.columns) for link in path]}
    return MinedQuery(format_name(entity_table.name), column, anchor, options)


def _list_event_paths(schema: Schema) -> list[LinkPath]:
    """Return the shortest paths, of one or two links, from a table with a key down to a table with a time column."""
    paths: list[LinkPath] = []
    for entity_table in schema.tables:
        if not entity_table.key_columns:
            continue
        links = get_child_links(schema, entity_table)
        within_one_link = {entity_table, *(link.child for link in links)}
        paths += [(link,) for link in links]
        for link in links:
            next_links = get_child_links(schema, link.child)
            paths += [(link, next_link) for next_link in next_links if next_link.child not in within_one_link]
    return [path for path in paths if path[-1].child.time_column]


def _build_source_visible_at_sql(table: Table) -> str:
    """Return the TIMESTAMP at which a row of `table` becomes visible, which for a DATE is the end of the day."""
    assert table.time_column
    timestamp = f"{quote_identifier(table.name, table.time_column.name)}::TIMESTAMP"
    return f"({timestamp} + to_microseconds({get_visibility_delay(table.time_column)}))"
