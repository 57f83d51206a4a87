"""The SQL that computes a forecast's population, labels and query rows. Only `evaluator` executes any.

Anchors have the indices 0, 1, ... An event's bucket is the index of the first anchor at or after it. The event is
therefore history from that anchor on, and part of the label of the previous anchor.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from duckrt.common.sql_text import join_with_commas
from duckrt.common.timestamps import MIN_TIMESTAMP, Interval
from duckrt.graph.nodes import build_typed_value_sql
from duckrt.graph.query_rows import build_bucketed_sql
from duckrt.schema.raw_tables import build_created_at_sql, build_not_null_sql
from duckrt.schema.types import build_to_wire_sql, get_element_type
from duckrt.tasks.event_ranges import OwnedEvents, TimeRanges, build_distinct_rows_sql
from duckrt.tasks.events import EventSource
from duckrt.tasks.expression_evaluator import ExpressionEvaluator
from duckrt.tasks.expressions import AggregateExpression
from duckrt.tasks.label_maturity import MAX_UNKNOWN_FRACTION, LabelMaturity
from duckrt.tasks.query import PredictionQuery, TaskType
from duckrt.tasks.timeline import SPARE_WINDOWS, ForecastTimeline

MONTH_LENGTH_MARGIN = 1.1  # an interval in calendar months may exceed its nominal length


@dataclass(frozen=True)
class ForecastSqlBuilder:
    query: PredictionQuery
    horizon: Interval
    step: int
    timeline: ForecastTimeline
    target_events: list[EventSource]
    among_events: list[EventSource]
    entity_table: str
    population_table: str  # (entity, anchor_index, time): each entity, at each anchor at which it is eligible
    evaluator: ExpressionEvaluator
    maturity: LabelMaturity | None = None  # set if a label can still change after its window has ended

    def iter_population_sqls(self, entities_sql: str) -> Iterator[str]:
        """Yield the successive contents of `population_table`. Each must be stored before the next is built."""
        yield self.build_population_sql(entities_sql)
        if self.query.among:
            yield self.build_among_sql(self.query.among)

    def build_population_sql(self, entities_sql: str) -> str:
        """Return the population before `among` is applied. `entities_sql` is `entity_table` or a subset of it."""
        time_sql = self._build_anchor_time_sql("anchor_index")
        if self.query.active_window:
            pairs_sql = self._build_active_pairs_sql(
                entities_sql, self.timeline.align_interval(self.query.active_window)
            )
        else:
            pairs_sql = (
                f"SELECT id AS entity, anchor_index FROM {entities_sql}, range({self._anchor_count}) AS _(anchor_index)"
            )
        if self.query.anchor_column:
            exists_sql = f"r.created_at <= {time_sql} AND r.visible_at <= {self.timeline.anchor}"
        else:
            exists_sql = f"r.visible_at <= {time_sql}"
        has_key_sql = build_not_null_sql(self.query.target_table.key_columns, "r")
        return (
            f"SELECT entity, anchor_index, {time_sql} AS time FROM ({pairs_sql}) "
            f"JOIN {entities_sql} r ON r.id = entity WHERE {exists_sql} AND {has_key_sql}"
        )

    def build_among_sql(self, among: AggregateExpression) -> str:
        """Return the rows of `population_table` whose history satisfies `among`."""
        values_sql = self._build_expression_sql(among, self.among_events, None)
        return f"SELECT entity, anchor_index, time FROM ({values_sql}) WHERE value"

    def build_label_values_sql(self, step: int) -> str:
        """Return (row, time, label_available_at, value) for each closed window of `step`."""
        forecast = self.query.forecast
        assert forecast
        value_sql = build_to_wire_sql("value", forecast.type)
        if self.query.task_type is TaskType.RANKING:
            item_sql = build_to_wire_sql("item", get_element_type(forecast.type))
            value_sql = f"nullif(list_sort(list_distinct(list_transform(value, lambda item: {item_sql}))), [])"
        # The query anchor may equal the last past anchor, which leaves an empty window between them.
        is_closed_sql = f"window_end <= {self.timeline.data_end} AND window_end > time"
        if not self.query.anchor_column:
            is_closed_sql += f" AND anchor_index + {step} < {self._anchor_count - 1}"
        if self.maturity:
            is_closed_sql += (
                f" AND label_available_at <= {self.maturity.known_by} "
                f"QUALIFY is_open IS NOT true OR avg(is_open::INTEGER) OVER () > {MAX_UNKNOWN_FRACTION}"
            )
        values_sql = self._build_expression_sql(forecast, self.target_events, step)
        return (
            f"SELECT entity AS row, time, label_available_at, {value_sql} AS value "
            f"FROM ({values_sql}) WHERE {is_closed_sql}"
        )

    def build_query_rows_sql(self, row_filter: str | None) -> str:
        """Return (row, time, row_hash) for the population at the query anchor, and for the rows of `new_rows`."""
        anchor = self.timeline.anchor
        if self.query.anchor_column:
            last_window_end_sql = self.horizon.build_shift_sql("time", self.query.steps or 1)
            condition = row_filter or f"{last_window_end_sql} > {self.timeline.data_end}"
            new_row_time_sql = f"coalesce({build_created_at_sql(self.query.anchor_column, 'r')}, {anchor})"
        else:
            condition = f"anchor_index = {self._anchor_count - 1} AND {row_filter or 'true'}"
            new_row_time_sql = str(anchor)
        return (
            f"SELECT entity AS row, time, row_hash FROM {self.population_table} "
            f"JOIN {self.entity_table} r ON r.id = entity WHERE {condition} UNION ALL "
            f"SELECT id, {new_row_time_sql}, row_hash FROM {self.entity_table} r WHERE is_new = 1 AND picked = 1"
        )

    @property
    def _anchor_count(self) -> int:
        """The number of anchors of each entity. It is 1 with an anchor column."""
        return max(len(self.timeline.anchor_grid), 1)

    def _build_anchor_time_sql(self, index_sql: str) -> str:
        """Return the time of the anchor at `index_sql`, for the entity with alias `r`."""
        if self.query.anchor_column:
            row_anchor_sql = build_created_at_sql(self.query.anchor_column, "r")
            return self.horizon.build_shift_sql(row_anchor_sql, f"({index_sql})::INTEGER")
        return f"list_extract({self.timeline.anchor_grid.tolist()}::BIGINT[], {index_sql} + 1)"

    def _get_cutoff_time(self, is_label: bool) -> int:
        return self.maturity.known_by if is_label and self.maturity else self.timeline.anchor

    def _build_ranges(self, source: EventSource, step: int | None) -> TimeRanges:
        """Return the range of each row of the population: window `step`, or all history for None."""
        start_sql = MIN_TIMESTAMP if step is None else self._build_anchor_time_sql(f"anchor_index + {step - 1}")
        end_sql = self._build_anchor_time_sql(f"anchor_index + {step or 0}")
        ranges_sql = (
            f"SELECT entity, anchor_index, {start_sql} AS range_start, {end_sql} AS range_end "
            f"FROM {self.population_table} JOIN {self.entity_table} r ON r.id = entity WHERE range_end > range_start"
        )
        if step is None:
            return TimeRanges(ranges_sql, "visible_at", None, "range_end")
        masks_cells = self.query.anchor_column and not source.late_aliases
        return TimeRanges(ranges_sql, "event_at", self.horizon.micros, "range_end" if masks_cells else None)

    def _build_bucketed_events_sql(self, source: EventSource, entity_ids_sql: str, is_label: bool = False) -> str:
        """Return the events of `source` with `bucket`: that of their own time for a label, else of their arrival.

        Only the distinct entities that `entity_ids_sql` selects are read. A panel has few.
        """
        events_sql = source.build_events_sql(self._get_cutoff_time(is_label))
        events_sql = f"FROM ({events_sql}) JOIN ({entity_ids_sql}) USING (entity)"
        time_column = "event_at" if is_label else "visible_at"
        if not self.query.anchor_column:
            return build_bucketed_sql(events_sql, time_column, self.timeline.anchor_grid)
        row_anchor_sql = build_created_at_sql(self.query.anchor_column, "r")
        bucket_sql = " + ".join(
            f"(e.{time_column} > {self.horizon.build_shift_sql(row_anchor_sql, index)})::INTEGER"
            for index in range(self.step + 1)
        )
        window_end_sql = self.horizon.build_shift_sql(row_anchor_sql, f"greatest({bucket_sql}, 1)")
        columns_sql = (
            "e.*" if is_label and source.late_aliases else source.build_masked_columns_sql("e", window_end_sql)
        )
        return (
            f"SELECT {columns_sql}, {bucket_sql} AS bucket "
            f"FROM ({events_sql}) e JOIN {self.entity_table} r ON r.id = e.entity"
        )

    def _build_active_pairs_sql(self, entities_sql: str, active_window: Interval) -> str:
        """Return (entity, anchor_index) where an event of the target lies within `active_window` before the anchor."""
        return " UNION ".join(
            f"({self._build_shared_active_pairs_sql(entities_sql, events, active_window)})"
            if events.is_shared
            else f"({self._build_own_active_pairs_sql(entities_sql, events.source, active_window)})"
            for events in (OwnedEvents(source, self.timeline.anchor) for source in self.target_events)
        )

    def _build_shared_active_pairs_sql(self, entities_sql: str, events: OwnedEvents, active_window: Interval) -> str:
        ranges_sql = (
            f"SELECT id AS entity, anchor_index, {self._build_anchor_time_sql('anchor_index')} AS range_end, "
            f"{active_window.build_shift_sql('range_end', -1)} AS range_start "
            f"FROM {entities_sql} r, range({self._anchor_count}) AS _(anchor_index)"
        )
        cell_cutoff_sql = self.horizon.build_shift_sql("range_end") if self.query.anchor_column else None
        ranges = TimeRanges(ranges_sql, "visible_at", active_window.micros, cell_cutoff_sql)
        return events.build_nonempty_ranges_sql(ranges, self.evaluator)

    def _build_own_active_pairs_sql(self, entities_sql: str, source: EventSource, active_window: Interval) -> str:
        events_sql = self.evaluator.select(
            "entity, bucket, event_at",
            self._build_bucketed_events_sql(source, f"SELECT id AS entity FROM {entities_sql}"),
            source.aggregate.column_aliases,
            f"WHERE {source.aggregate.condition}",
        )
        max_anchor_span = int(active_window.micros * MONTH_LENGTH_MARGIN / self.horizon.micros) + SPARE_WINDOWS
        indices_sql = f"range(bucket, least(bucket + {max_anchor_span}, {self._anchor_count}))"
        latest_events_sql = (
            f"SELECT entity, max(event_at) AS event_at, unnest({indices_sql}) AS anchor_index "
            f"FROM ({events_sql}) GROUP BY entity, bucket"
        )
        window_start_sql = active_window.build_shift_sql(self._build_anchor_time_sql("anchor_index"), -1)
        return (
            f"SELECT DISTINCT entity, anchor_index FROM ({latest_events_sql}) e "
            f"JOIN {self.entity_table} r ON r.id = e.entity WHERE e.event_at > {window_start_sql}"
        )

    def _build_aggregate_sql(self, source: EventSource, alias: str, step: int | None) -> str:
        """Return (entity, anchor_index, `alias`): the aggregate over window `step`, or over all history for None."""
        aggregates = {alias: source.aggregate}
        if step is not None and source.is_delayed:
            aggregates[f"{alias}_known_at"] = replace(source.aggregate, sql="max(known_at)", is_set=False)
            aggregates[f"{alias}_is_open"] = replace(source.aggregate, sql="bool_or(is_open)", is_set=False)
        events = OwnedEvents(source, self._get_cutoff_time(step is not None))
        if step is None or events.is_shared:
            return events.build_aggregate_sql(self._build_ranges(source, step), aggregates, self.evaluator)
        entity_ids_sql = f"SELECT DISTINCT entity FROM {self.population_table}"
        grid = self.timeline.anchor_grid
        # DuckDB would compute the bucket again for a filter on it. With an anchor column, the grid is empty.
        in_window_sql = f"event_at > {grid[step - 1]}" if step <= len(grid) else f"bucket >= {step}"
        events_sql = build_distinct_rows_sql(
            source,
            f"SELECT * EXCLUDE (bucket), bucket - {step} AS anchor_index "
            f"FROM ({self._build_bucketed_events_sql(source, entity_ids_sql, is_label=True)}) WHERE {in_window_sql}",
        )
        columns = [f"{aggregate.sql} AS {name}" for name, aggregate in aggregates.items()]
        return self.evaluator.select(
            f"entity, anchor_index, {join_with_commas(columns)}",
            events_sql,
            source.aggregate.column_aliases,
            "GROUP BY entity, anchor_index",
        )

    def _build_expression_sql(
        self, expression: AggregateExpression, sources: list[EventSource], step: int | None
    ) -> str:
        """Return the population with `value`: `expression` over window `step`, or over all history for None."""
        window_end_sql = self._build_anchor_time_sql(f"anchor_index + {step or 0}")
        cutoff_sql = window_end_sql if step is None or self.query.anchor_column else str(self.timeline.anchor)
        columns = ["p.*"]
        relations = [f"{self.population_table} p"]
        for index, source in enumerate(sources):
            alias = f"a{index}"
            columns.append(alias)
            relations.append(
                f"LEFT JOIN ({self._build_aggregate_sql(source, alias, step)}) USING (entity, anchor_index)"
            )
        for alias, (_, column) in expression.column_aliases.items():
            cell_cutoff_sql = window_end_sql if column.available_at else cutoff_sql
            columns.append(f"{build_typed_value_sql(column, 'r', cell_cutoff_sql)} AS {alias}")
        delayed = [f"a{index}" for index, source in enumerate(sources) if source.is_delayed and step is not None]
        # A negligible delay is 0, and the label then does not wait for its few late cells either.
        delay = self.maturity.delay if delayed and self.maturity else 0
        time_sqls = [f"{window_end_sql} + {delay}", *(f"{alias}_known_at" for alias in delayed if delay)]
        columns += [
            f"{window_end_sql} AS window_end",
            f"greatest({join_with_commas(time_sqls)}) AS label_available_at",
            f"greatest({join_with_commas(['NULL::BOOLEAN', *(f'{alias}_is_open' for alias in delayed)])}) AS is_open",
        ]
        if expression.column_aliases or self.query.anchor_column:
            relations.append(f"JOIN {self.entity_table} r ON r.id = p.entity")
        return self.evaluator.select(
            f"entity, anchor_index, time, window_end, label_available_at, is_open, {expression.sql} AS value",
            f"SELECT {join_with_commas(columns)} FROM {' '.join(relations)}",
            expression.column_aliases,
        )
