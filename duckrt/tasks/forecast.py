"""Forecast queries: labels are aggregates of events, over windows that end before the anchor."""

from dataclasses import replace

import duckdb
import numpy as np

from duckrt.common import sql_parser
from duckrt.common.errors import DuckrtError
from duckrt.common.timestamps import format_timestamp
from duckrt.graph.nodes import Graph
from duckrt.graph.query_rows import QueryRows, StepRows, VisibilityRules
from duckrt.tasks.covariates import has_rows_after
from duckrt.tasks.events import EventSource
from duckrt.tasks.expression_evaluator import ExpressionEvaluator
from duckrt.tasks.forecast_sql import ForecastSqlBuilder
from duckrt.tasks.label_maturity import estimate_label_maturity, format_maturity_notice
from duckrt.tasks.label_tables import LabelTable, TaskLabels, create_label_table
from duckrt.tasks.query import PredictionQuery, TaskType
from duckrt.tasks.series_source import SeriesSource
from duckrt.tasks.task import Task
from duckrt.tasks.timeline import ForecastTimeline, build_timeline

# With a partial graph, this workspace table lists the entities whose events have all been transferred.
COMPLETE_ENTITIES_TABLE = "complete_entities"


def build_is_defined_query(query: PredictionQuery) -> PredictionQuery:
    """Return the binary query for whether the target of `query` is not NULL."""
    assert query.forecast
    is_defined = replace(query.forecast, sql=f"({query.forecast.sql}) IS NOT NULL", type="BOOLEAN", nullable=False)
    return replace(query, forecast=is_defined, task_type=TaskType.BINARY, label_type="BOOLEAN", label_link=None)


class ForecastTask(Task):
    anchor: int

    def __init__(
        self,
        query: PredictionQuery,
        graph: Graph,
        seed: int,
        anchor: int | None,
        now: int,
        step: int = 1,
        timeline: ForecastTimeline | None = None,
        known_by: int | None = None,
    ) -> None:
        """`timeline` is read from the data unless it is given. Labels may wait until `known_by`, or the anchor."""
        super().__init__(query, graph, seed, anchor, step)
        assert query.forecast and query.horizon
        among_aggregates = query.among.aggregates if query.among else []
        target_events = [EventSource.from_graph(aggregate, query, graph) for aggregate in query.forecast.aggregates]
        among_events = [EventSource.from_graph(aggregate, query, graph) for aggregate in among_aggregates]
        _check_via_links(query, target_events + among_events)
        self.timeline = timeline or build_timeline(graph, query, target_events, anchor, now, step)
        self.anchor = self.timeline.anchor
        self.final_fit_time = self.anchor
        label_cutoff = self.anchor if known_by is None else known_by
        maturity = estimate_label_maturity(self.workspace, target_events, label_cutoff, query.horizon.micros)
        if maturity and maturity.delay and step == 1 and known_by is None:
            self.workspace.add_notice(format_maturity_notice(target_events, maturity))
        self._sql_builder = ForecastSqlBuilder(
            query=query,
            horizon=self.timeline.horizon,
            step=step,
            timeline=self.timeline,
            target_events=target_events,
            among_events=among_events,
            entity_table=self.entity_table,
            population_table=self.workspace.allocate_table_name("population"),
            evaluator=ExpressionEvaluator(self.workspace, query.settings),
            maturity=maturity,
        )
        if query.new_rows and (among_aggregates or query.active_window):
            self.workspace.add_notice(
                "The rows of `new_rows` have no history for `among` or `active` to filter on, "
                "so only the conditions of `among` on their own columns apply."
            )

    @property
    def shared_anchor(self) -> int | None:
        return None if self.query.anchor_column else self.anchor

    def create_series_source(self, step_count: int) -> SeriesSource:
        return SeriesSource(self.graph, self._sql_builder, step_count)

    def enable_series(self, now: int) -> None:
        """Make this task of step 1 predict every step, with one fit."""
        self.rows_per_entity = len(self.query.step_numbers)
        self.series = self.create_series_source(self.rows_per_entity)
        if len(self.timeline.anchor_grid) - 1 <= self.rows_per_entity:
            # This raises an error unless the history is as long as all the steps together.
            events = self._sql_builder.target_events
            build_timeline(self.graph, self.query, events, self.requested_anchor, now, self.rows_per_entity)
        for known in self.query.known_ahead:
            if not has_rows_after(self.graph, self.query, known, self.anchor):
                self.workspace.add_notice(
                    f"known_ahead has '{known.table.name}', but none of its rows is dated after the anchor "
                    f"{format_timestamp(self.anchor)}. Add the rows that are planned for the forecast window."
                )

    def expand_rows(self, rows: QueryRows) -> QueryRows:
        if not self.series:
            return rows
        indices, step_indices = np.divmod(np.arange(len(rows) * self.rows_per_entity), self.rows_per_entity)
        return StepRows(**vars(rows[indices]), step=step_indices + 1)

    def get_steps(self, rows: QueryRows) -> np.ndarray:
        return rows.step if isinstance(rows, StepRows) else super().get_steps(rows)

    def compute_window_edges(self, anchors: np.ndarray) -> np.ndarray:
        """[anchors, steps + 1]: each anchor, then the end of each step's window, by calendar arithmetic."""
        distinct_anchors, inverse = np.unique(anchors, return_inverse=True)
        edge_count = len(self.query.step_numbers) + 1
        edges = self.workspace.fetch_arrays(
            f"SELECT {self.timeline.horizon.build_shift_sql('anchor', 'step::INTEGER')} AS edge "
            f"FROM anchors, range({edge_count}) AS _(step) ORDER BY anchor, step",
            anchors={"anchor": distinct_anchors},
        )["edge"]
        return edges.reshape(len(distinct_anchors), edge_count)[inverse]

    def _create_labels(self) -> TaskLabels:
        try:
            self._create_population()
            context_table = self._create_step_labels(1)
            train_table = context_table if self.step == 1 else self._create_step_labels(self.step)
        except (duckdb.ConversionException, duckdb.InvalidInputException, duckdb.OutOfRangeException) as error:
            raise DuckrtError(
                f"'{self.query.target_text}' cannot be computed: {sql_parser.get_error_reason(error)}."
            ) from None
        visibility = VisibilityRules(
            is_forecast=True,
            rows_are_labels=False,
            entity_depth=0,
            parent_time_tolerance=0 if self.query.anchor_column else None,
            label_table=context_table.name,
            forecast_step=self.step,
            horizon=self.timeline.horizon,
        )
        return TaskLabels(context_table, train_table, visibility)

    def _create_population(self) -> None:
        builder = self._sql_builder
        entities_sql = self.entity_table
        if self.graph.partial_tables:
            entities_sql = f"(FROM {self.entity_table} SEMI JOIN {COMPLETE_ENTITIES_TABLE} USING (source_row))"
        for sql in builder.iter_population_sqls(entities_sql):
            self.workspace.create_table(builder.population_table, sql)

    def _create_step_labels(self, step: int) -> LabelTable:
        values_sql = self._sql_builder.build_label_values_sql(step)
        return create_label_table(self.graph, self.query, values_sql, is_unordered=False)

    def drop_labels(self) -> None:
        super().drop_labels()
        self._sql_builder.evaluator.drop_tables()
        self.workspace.drop_table(self._sql_builder.population_table)

    def select_query_rows(self, labels: TaskLabels, row_filter: str | None = None) -> QueryRows:
        if row_filter is None and (self.query.row_filter or self.query.new_rows):
            row_filter = "picked = 1"
        rows = self._fetch_sorted_rows(self._sql_builder.build_query_rows_sql(row_filter))
        return self.build_rows_from_table(labels, rows)

    def build_rows(self, labels: TaskLabels, row_id: np.ndarray, time: np.ndarray, row_hash: np.ndarray) -> QueryRows:
        return QueryRows(
            row_id=row_id,
            time=time,
            cutoff_time=time,
            reference_time=np.minimum(time, self.timeline.data_end),
            visible_label_count=labels.context_table.count_available(time),
            row_hash=row_hash,
        )

    def get_as_of_times(self, rows: QueryRows) -> np.ndarray:
        return rows.time


def _check_via_links(query: PredictionQuery, sources: list[EventSource]) -> None:
    if not query.is_via_explicit:
        return
    followed_links = {link for source in sources for link in source.links}
    for link in query.via:
        if link not in followed_links:
            raise DuckrtError(f"via has '{link.name}', which is on no join path that the query reads. Remove it.")
