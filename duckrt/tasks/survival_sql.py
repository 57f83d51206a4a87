"""The SQL that computes the risk set and the hazard labels of a time_until() query. Nothing here executes it."""

from dataclasses import dataclass

from duckrt.common.timestamps import MAX_TIMESTAMP
from duckrt.tasks.event_ranges import OwnedEvents
from duckrt.tasks.forecast_sql import ForecastSqlBuilder


@dataclass(frozen=True)
class SurvivalSqlBuilder:
    """After `build_risk_set_sql`, the population table of `forecast` also has the column `event_time`."""

    forecast: ForecastSqlBuilder
    step_count: int

    @property
    def is_entity_date(self) -> bool:
        """Whether the event is a date column of the entity's own row."""
        return not self.forecast.target_events[0].path

    @property
    def label_delay(self) -> int:
        """The time after a window's end by which its late rows and cells have arrived."""
        return self.forecast.maturity.delay if self.forecast.maturity else 0

    @property
    def _events(self) -> OwnedEvents:
        return OwnedEvents(self.forecast.target_events[0], self.forecast.timeline.anchor)

    def _build_events_sql(self, is_filtered: bool = True) -> str:
        aggregate = self._events.source.aggregate
        return self.forecast.evaluator.select(
            "DISTINCT owner, event_at",
            self._events.build_events_sql(),
            aggregate.column_aliases,
            f"WHERE {aggregate.condition if is_filtered else 'true'}",
        )

    def _build_first_events_sql(self) -> str:
        """Return (owner, first_time, repeat_count), over the events that the aggregate's FILTER rejects too."""
        return (
            f"SELECT owner, min(event_at) AS first_time, count(*) - 1 AS repeat_count "
            f"FROM ({self._build_events_sql(is_filtered=False)}) GROUP BY owner"
        )

    def build_repeat_counts_sql(self) -> str:
        """Count the events after an entity's first, and those expected if they came at the rate of first events."""
        timeline = self.forecast.timeline
        entities_sql = self._events.add_owner_column(
            f"SELECT id AS entity, visible_at FROM {self.forecast.entity_table}"
        )
        exposure_sql = f"coalesce(first_time, {timeline.data_end}) - greatest(r.visible_at, {timeline.data_start})"
        return (
            f"SELECT sum(repeat_count)::BIGINT, count(first_time) * sum({timeline.data_end} - first_time)::DOUBLE "
            f"/ greatest(sum(greatest({exposure_sql}, 0)), 1)::DOUBLE FROM ({entities_sql}) r "
            f"LEFT JOIN ({self._build_first_events_sql()}) USING (owner) WHERE r.visible_at <= {timeline.data_end}"
        )

    def build_risk_set_sql(self, is_terminal: bool) -> str:
        """Return the population with `event_time`, the first event after each anchor, or NULL if it is censored.

        If `is_terminal`, any event ends the entity's risk, even one that the aggregate's FILTER rejects.
        """
        population_sql = self._events.add_owner_column(f"FROM {self.forecast.population_table}")
        if is_terminal:
            population_sql = (
                f"FROM ({population_sql}) p ANTI JOIN ({self._build_first_events_sql()}) e "
                "ON e.owner = p.owner AND e.first_time <= p.time"
            )
        return (
            f"SELECT p.* EXCLUDE (owner), e.event_at AS event_time FROM ({population_sql}) p "
            f"ASOF LEFT JOIN ({self._build_events_sql()}) e ON e.owner = p.owner AND p.time < e.event_at"
        )

    def _build_window_end_sql(self, step_sql: str) -> str:
        if self.forecast.query.anchor_column:
            return self.forecast.horizon.build_shift_sql("time", f"({step_sql})::INTEGER")
        # The grid ends with the query anchor, which closes no window.
        return (
            f"list_extract({self.forecast.timeline.anchor_grid[:-1].tolist()}::BIGINT[], anchor_index + {step_sql} + 1)"
        )

    def build_hazards_sql(self, step_count: int, risk_set_sql: str | None = None, condition: str = "true") -> str:
        """Return (row, time, step, label_available_at, value) for each closed window that starts with no event yet."""
        event_time_sql = f"coalesce(event_time, {MAX_TIMESTAMP})"
        return (
            f"SELECT entity AS row, time, step, {self._build_window_end_sql('step')} AS window_end, "
            f"window_end + {self.label_delay} AS label_available_at, ({event_time_sql} <= window_end)::BIGINT AS value "
            f"FROM {risk_set_sql or self.forecast.population_table}, range(1, {step_count + 1}) AS _(step) "
            f"WHERE {condition} AND {event_time_sql} > {self._build_window_end_sql('step - 1')} "
            f"AND label_available_at <= {self.forecast.timeline.data_end}"
        )

    def build_sampled_hazards_sql(self) -> str:
        """Keep one step for each entity and window, or the fit would count one event once for each earlier anchor.

        The step is uniform over the anchors since the entity's previous event. Their number is known at the anchor
        that is drawn, so the sample is unbiased.
        """
        risk_set_sql = (
            "(SELECT p.*, r.row_hash, anchor_index - min(anchor_index) OVER (PARTITION BY entity, event_time) "
            f"AS earlier_anchor_count FROM {self.forecast.population_table} p "
            f"JOIN {self.forecast.entity_table} r ON r.id = entity)"
        )
        # With an anchor column, each window has only one anchor.
        is_drawn_sql = "true"
        if not self.forecast.query.anchor_column:
            anchor_count_sql = f"least(earlier_anchor_count + step, {self.step_count})::UBIGINT"
            is_drawn_sql = f"hash(hash(row_hash, anchor_index + step)) % {anchor_count_sql} = step - 1"
        return self.build_hazards_sql(self.step_count, risk_set_sql, is_drawn_sql)

    def build_is_open_sql(self) -> str:
        """Return a predicate on the risk set: there is no event yet, and the last window has not closed."""
        last_window_end_sql = self._build_window_end_sql(str(self.step_count))
        return f"event_time IS NULL AND {last_window_end_sql} > {self.forecast.timeline.data_end}"
