"""time_until() queries: a discrete-time hazard, fitted as one binary task for all steps.

The hazard of step k is the probability of an event in window k after the anchor, given none in the earlier windows.
A row of step k reads the database at its anchor (`cutoff_time`), and its `time` is k - 1 horizons later.
"""

from dataclasses import replace

import numpy as np
import pyarrow as pa

from duckrt.common.errors import DuckrtError
from duckrt.common.timestamps import format_timestamp
from duckrt.graph.nodes import Graph, to_int_array
from duckrt.graph.query_rows import QueryRows
from duckrt.tasks.event_ranges import OwnedEvents
from duckrt.tasks.events import EventSource
from duckrt.tasks.forecast import ForecastTask
from duckrt.tasks.hazards import accumulate_hazards, compute_median_times
from duckrt.tasks.label_tables import LabelTable, TaskLabels, create_label_table
from duckrt.tasks.query import PredictionQuery, TaskType
from duckrt.tasks.survival_sql import SurvivalSqlBuilder
from duckrt.tasks.timeline import ForecastTimeline, build_timeline

# Events in a child table are terminal if none repeats, although this many repeats are expected at the first-event rate.
MIN_EXPECTED_REPEATS = 7


def _build_survival_timeline(query: PredictionQuery, graph: Graph, anchor: int | None, now: int) -> ForecastTimeline:
    """Return a timeline with a past anchor for each step, as far as the history reaches."""
    assert query.forecast and query.horizon and query.steps
    events = EventSource.from_graph(query.forecast.aggregates[0], query, graph)
    sources = [events]
    if not events.path and query.target_table in graph.timed_tables:
        # A new row shows that the table is still recorded, even if no row has ended since.
        creations = replace(events.aggregate, event_time_column=None, column_aliases={})
        sources.append(replace(events, aggregate=creations))
    cutoff_time = now if anchor is None else anchor
    (first_event,) = graph.workspace.fetch_row(
        f"SELECT min(event_at) FROM ({OwnedEvents(events, cutoff_time).build_events_sql()})"
    )
    if first_event is None:
        raise DuckrtError(
            f"'{query.target_text}' has no event by {format_timestamp(cutoff_time)}, "
            "so there is nothing to learn from. Use a later anchor."
        )
    timeline = build_timeline(graph, query, sources, anchor, now, 1)
    if query.anchor_column:
        return timeline
    history_window_count = (timeline.data_end - timeline.data_start) // query.horizon.micros
    if len(timeline.anchor_grid) < history_window_count:
        step = min(query.steps, len(timeline.anchor_grid) + (history_window_count - len(timeline.anchor_grid)) // 2)
        timeline = build_timeline(graph, query, sources, anchor, now, step)
    # Before the first event, a table may hold only the rows that survived until it was loaded.
    first_index = max(int(np.searchsorted(timeline.anchor_grid, first_event)) - 1, 0)
    return replace(timeline, anchor_grid=timeline.anchor_grid[first_index:])


class SurvivalTask(ForecastTask):
    """`query` is the binary query for the hazard."""

    def __init__(self, query: PredictionQuery, graph: Graph, seed: int, anchor: int | None, now: int) -> None:
        assert query.steps
        timeline = _build_survival_timeline(query, graph, anchor, now)
        hazard_query = replace(query, task_type=TaskType.BINARY, horizon=timeline.horizon)
        super().__init__(hazard_query, graph, seed, anchor, now, timeline=timeline)
        self.horizon = timeline.horizon
        self.rows_per_entity = query.steps
        self._survival_sql = SurvivalSqlBuilder(self._sql_builder, query.steps)

    def _create_population(self) -> None:
        """Keep the entities that are at risk at each anchor, and add the time of their next event."""
        super()._create_population()
        builder = self._survival_sql
        self.workspace.create_table(self._sql_builder.population_table, builder.build_risk_set_sql(self._is_terminal()))

    def _is_terminal(self) -> bool:
        """Whether an entity can have only one event, like a cancellation and unlike a failure."""
        if self._survival_sql.is_entity_date:
            return True
        repeat_count, expected_count = self.workspace.fetch_row(self._survival_sql.build_repeat_counts_sql())
        return not repeat_count and (expected_count or 0) >= MIN_EXPECTED_REPEATS

    def _create_step_labels(self, step: int) -> LabelTable:
        """Return the hazard labels of step 1, which features and contexts read."""
        return create_label_table(self.graph, self.query, self._survival_sql.build_hazards_sql(1), is_unordered=False)

    def _create_labels(self) -> TaskLabels:
        labels = super()._create_labels()
        hazards_sql = self._survival_sql.build_sampled_hazards_sql()
        train_table = create_label_table(
            self.graph, self.query, hazards_sql, is_unordered=False, extra_columns=["step"]
        )
        self._report_extrapolation()
        return replace(labels, train_table=train_table, visibility=replace(labels.visibility, has_lead_times=True))

    def _report_extrapolation(self) -> None:
        window_count = len(self.timeline.anchor_grid) - 2
        if not self.query.anchor_column and window_count < self.rows_per_entity:
            self.workspace.add_notice(
                f"The history before {format_timestamp(self.anchor)} has only {window_count} closed windows, "
                "so the later steps are extrapolated."
            )

    def _build_sample_sql(self, labels: TaskLabels, label_count: int, sample_size: int) -> str:
        sample_sql = super()._build_sample_sql(labels, label_count, sample_size)
        return f"FROM ({sample_sql}) JOIN (SELECT id, step FROM {labels.train_table.name}) USING (id)"

    def select_query_rows(self, labels: TaskLabels, row_filter: str | None = None) -> QueryRows:
        """Return one row for each entity, at step 1."""
        if row_filter is None and self.query.anchor_column and not (self.query.row_filter or self.query.new_rows):
            row_filter = self._survival_sql.build_is_open_sql()
        return super().select_query_rows(labels, row_filter)

    def build_rows_from_table(self, labels: TaskLabels, rows: pa.Table) -> QueryRows:
        query_rows = super().build_rows_from_table(labels, rows)
        if "step" not in rows.column_names:
            return query_rows
        return self._set_steps(query_rows, to_int_array(rows["step"]))

    def expand_rows(self, rows: QueryRows) -> QueryRows:
        indices, step_indices = np.divmod(np.arange(len(rows) * self.rows_per_entity), self.rows_per_entity)
        return self._set_steps(rows[indices], step_indices + 1)

    def _set_steps(self, rows: QueryRows, steps: np.ndarray) -> QueryRows:
        return replace(rows, time=rows.cutoff_time + (steps - 1) * self.horizon.micros)

    def get_steps(self, rows: QueryRows) -> np.ndarray:
        return (rows.time - rows.cutoff_time) // self.horizon.micros + 1

    def get_as_of_times(self, rows: QueryRows) -> np.ndarray:
        return rows.cutoff_time

    def fetch_event_times(self) -> pa.Table:
        """Return (row, time, event_time) for each past anchor at which a selected entity was at risk."""
        self._create_population()
        population_table = self._sql_builder.population_table
        event_times = self.workspace.fetch_arrow(
            f"SELECT entity AS row, time, event_time FROM {population_table} "
            f"JOIN {self.entity_table} r ON r.id = entity "
            f"WHERE {'picked = 1' if self.query.row_filter else 'true'} ORDER BY row, time"
        )
        self.workspace.drop_table(population_table)
        return event_times

    def build_predictions(self, rows: QueryRows, columns: dict[str, np.ndarray], level: float) -> dict[str, np.ndarray]:
        """Convert hazards to `probability` and `median`. `rows` must come from `expand_rows`."""
        step_count = self.rows_per_entity
        hazards = columns["probability"].reshape(-1, step_count)
        medians = compute_median_times(hazards, self.compute_window_edges(rows.cutoff_time[::step_count]))
        return {
            "query_index": np.arange(len(rows)),
            "probability": accumulate_hazards(hazards).ravel(),
            "median": medians.repeat(step_count),
        }
