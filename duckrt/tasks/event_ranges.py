"""SQL that aggregates events over ranges of time that overlap, without a copy of an event for each range.

Ranges overlap if entities share their events through an ancestor, such as the orders of an order's shop, or if each
range is the whole history before an anchor. An event's `owner` is that ancestor, or else its entity.
"""

from dataclasses import dataclass, replace

from duckrt.common.sql_text import join_with_commas
from duckrt.common.timestamps import MAX_TIMESTAMP
from duckrt.graph.nodes import get_node_table_name
from duckrt.schema.availability import get_availability_column
from duckrt.tasks.events import EventSource, build_hop_join_sql
from duckrt.tasks.expression_evaluator import ExpressionEvaluator
from duckrt.tasks.expressions import Aggregate
from duckrt.tasks.window_aggregates import build_window_sql

_RANGE_KEYS = "owner, range_start, range_end"
# The ranges sort after all the events, so each frame holds only events.
_FRAME_SQL = (
    f"PARTITION BY owner ORDER BY sort_key ASC RANGE BETWEEN coalesce({MAX_TIMESTAMP} - range_start - 1, 0) PRECEDING "
    f"AND coalesce({MAX_TIMESTAMP} - range_end, 0) PRECEDING"
)


@dataclass(frozen=True)
class TimeRanges:
    sql: str  # a SELECT of (entity, anchor_index, range_start, range_end); a range excludes its start
    time_column: str  # `event_at` or `visible_at`, which places an event in a range
    length_micros: int | None  # the typical length of a range, or None if the ranges hold all history
    # The time as of which a range reads cells, as an expression of `range_end`. None is the events' cutoff time.
    cell_cutoff_sql: str | None = None


@dataclass(frozen=True)
class OwnedEvents:
    """The events of `source` up to `cutoff_time`, each listed once for its owner."""

    source: EventSource
    cutoff_time: int

    @property
    def _owner_hop_count(self) -> int:
        """The number of hops from an entity to its owner. It is 0 if the aggregate reads the entity's own row."""
        source = self.source
        hop_count = next((index for index, hop in enumerate(source.path) if not hop.is_to_parent), 0)
        if not hop_count:
            return 0
        event_tables = {source.path[-1].end_table, *source.parent_paths}
        return hop_count if all(table in event_tables for table, _ in source.aggregate.column_aliases.values()) else 0

    @property
    def is_shared(self) -> bool:
        return self._owner_hop_count > 0

    def _build_owners_sql(self) -> str:
        """Return (entity, owner), for shared events."""
        hops = self.source.path[: self._owner_hop_count]
        joins = [
            build_hop_join_sql(hop, f"n{index}", f"n{index + 1}", self.cutoff_time) for index, hop in enumerate(hops)
        ]
        return (
            f"SELECT n0.id AS entity, n{len(hops)}.id AS owner FROM {get_node_table_name(self.source.entity_table)} "
            f"n0 {' '.join(joins)} WHERE n0.visible_at <= {self.cutoff_time}"
        )

    def add_owner_column(self, rows_sql: str) -> str:
        """Add `owner`, which may be NULL, to a SELECT with the column `entity`."""
        if not self.is_shared:
            return f"SELECT *, entity AS owner FROM ({rows_sql})"
        return f"FROM ({rows_sql}) LEFT JOIN ({self._build_owners_sql()}) USING (entity)"

    def build_events_sql(self) -> str:
        """Return the columns of `EventSource.build_events_sql`, with `owner` instead of `entity`."""
        source = self.source
        if hop_count := self._owner_hop_count:
            source = replace(source, entity_table=source.path[hop_count - 1].end_table, path=source.path[hop_count:])
        events_sql = f"SELECT * RENAME (entity AS owner) FROM ({source.build_events_sql(self.cutoff_time)})"
        if not hop_count:
            return events_sql
        return f"FROM ({events_sql}) SEMI JOIN ({self._build_owners_sql()}) USING (owner)"

    def build_aggregate_sql(
        self, ranges: TimeRanges, aggregates: dict[str, Aggregate], evaluator: ExpressionEvaluator
    ) -> str:
        """Return (entity, anchor_index, range_start) and `aggregates` by alias. An empty range may have no row."""
        entity_ranges_sql = self.add_owner_column(ranges.sql)
        ranges_sql = f"SELECT DISTINCT {_RANGE_KEYS} FROM ({entity_ranges_sql})"
        column_aliases = self.source.aggregate.column_aliases
        column_sqls = {alias: build_window_sql(aggregate, _FRAME_SQL) for alias, aggregate in aggregates.items()}
        # A frame can neither mask a cell by its own time nor drop a repeated row.
        has_masked_cells = any(get_availability_column(column) for _, column in column_aliases.values())
        if None in column_sqls.values() or self.source.repeats_rows or (ranges.cell_cutoff_sql and has_masked_cells):
            column_sqls = {alias: _build_grouped_sql(aggregate) for alias, aggregate in aggregates.items()}
            rows_sql = self._build_joined_rows_sql(ranges, ranges_sql)
            clause_sql = f"GROUP BY {_RANGE_KEYS}"
        else:
            rows_sql = (
                f"SELECT *, {ranges.time_column} AS sort_key FROM ({self.build_events_sql()}) "
                f"SEMI JOIN ({entity_ranges_sql}) USING (owner) "
                f"UNION ALL BY NAME SELECT *, {MAX_TIMESTAMP} AS sort_key FROM ({ranges_sql})"
            )
            clause_sql = "QUALIFY range_end IS NOT NULL"
        columns_sql = join_with_commas(f"{sql} AS {alias}" for alias, sql in column_sqls.items())
        values_sql = evaluator.select(f"{_RANGE_KEYS}, {columns_sql}", rows_sql, column_aliases, clause_sql)
        return (
            f"SELECT entity, anchor_index, range_start, {join_with_commas(aggregates)} FROM ({entity_ranges_sql}) "
            f"JOIN ({values_sql}) USING ({_RANGE_KEYS})"
        )

    def build_nonempty_ranges_sql(self, ranges: TimeRanges, evaluator: ExpressionEvaluator) -> str:
        """Return (entity, anchor_index) where a range holds an event that is dated in it, and passes the FILTER."""
        aggregate = self.source.aggregate
        latest_time = replace(aggregate, sql=f"max(event_at) FILTER ({aggregate.condition})", is_set=False)
        times_sql = self.build_aggregate_sql(ranges, {"latest_time": latest_time}, evaluator)
        return f"SELECT entity, anchor_index FROM ({times_sql}) WHERE latest_time > range_start"

    def _build_joined_rows_sql(self, ranges: TimeRanges, ranges_sql: str) -> str:
        """Return a copy of each event for each of the distinct ranges of its owner that holds it."""
        source = self.source
        time_sql = f"e.{ranges.time_column}"
        conditions = ["r.owner = e.owner", f"{time_sql} > range_start", f"{time_sql} <= range_end"]
        if ranges.length_micros:
            # An equality on bands of time keeps the join from comparing each range with all the owner's events.
            first_band_sql, last_band_sql, event_band_sql = (
                f"floor({sql} / {ranges.length_micros})::BIGINT" for sql in ("range_start", "range_end", time_sql)
            )
            bands_sql = f"unnest(generate_series({first_band_sql}, {last_band_sql}))"
            ranges_sql = f"SELECT *, {bands_sql} AS band FROM ({ranges_sql})"
            conditions.append(f"band = {event_band_sql}")
        columns_sql = source.build_masked_columns_sql("e", ranges.cell_cutoff_sql) if ranges.cell_cutoff_sql else "e.*"
        rows_sql = (
            f"SELECT {columns_sql}, range_start, range_end FROM ({self.build_events_sql()}) e "
            f"JOIN ({ranges_sql}) r ON {' AND '.join(conditions)}"
        )
        return build_distinct_rows_sql(source, rows_sql)


def _build_grouped_sql(aggregate: Aggregate) -> str:
    return f"list_distinct({aggregate.sql})" if aggregate.is_set else aggregate.sql


def build_distinct_rows_sql(source: EventSource, events_sql: str) -> str:
    """Merge the events that reach the same row at the end of the path of `source`, and keep their latest times."""
    if not source.repeats_rows:
        return events_sql
    time_columns = ["visible_at", "event_at", *(["known_at"] if source.is_delayed else [])]
    latest_times_sql = join_with_commas(f"max({name}) AS {name}" for name in time_columns)
    return f"SELECT * EXCLUDE ({join_with_commas(time_columns)}), {latest_times_sql} FROM ({events_sql}) GROUP BY ALL"
