"""Reads the past windows of a forecast's entities into a panel.

A label table holds few windows where there are many entities. A panel holds several years, for only the entities that
are asked for, so its length does not depend on the label budget.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from duckrt.common.compute_once import once_property
from duckrt.common.cycles import YEAR
from duckrt.graph.nodes import Graph, to_float_array, to_int_array
from duckrt.tasks.covariates import CovariateSpec, fetch_covariates
from duckrt.tasks.forecast_sql import MONTH_LENGTH_MARGIN, ForecastSqlBuilder
from duckrt.tasks.label_tables import build_label_sql
from duckrt.tasks.query import PredictionQuery, TaskType
from duckrt.tasks.series_panel import SeriesPanel
from duckrt.tasks.timeline import SPARE_WINDOWS, build_window_boundaries

HISTORY_YEARS = 6
MIN_WINDOWS = 180
MAX_WINDOWS = 1150  # three years of days
MONTH = YEAR / 12


class SeriesSource:
    def __init__(self, graph: Graph, builder: ForecastSqlBuilder, step_count: int) -> None:
        self.graph = graph
        self.query = builder.query
        self.timeline = builder.timeline
        self.step_count = step_count
        self.has_delayed_labels = builder.maturity is not None
        self._builder = builder

    @once_property
    def past_boundaries(self) -> np.ndarray:
        """[windows + 1], ending with the end of the data."""
        timeline = self.timeline
        horizon = timeline.past_horizon
        window_count = int(np.clip(HISTORY_YEARS * YEAR / horizon.micros, MIN_WINDOWS, MAX_WINDOWS))
        window_count = min(window_count, (timeline.data_end - timeline.data_start) // horizon.micros + SPARE_WINDOWS)
        boundaries = build_window_boundaries(self.graph.workspace, horizon, timeline.data_end, -window_count, 0)
        # A window that starts one period of the grain before the first row is complete too.
        start = timeline.data_start - (MONTH_LENGTH_MARGIN * timeline.grain.micros if timeline.grain else 0)
        return boundaries[boundaries >= min(start, timeline.anchor_grid[0])]

    @once_property
    def future_boundaries(self) -> np.ndarray:
        """[steps + 1], starting with the anchor."""
        timeline = self.timeline
        return build_window_boundaries(self.graph.workspace, timeline.horizon, timeline.anchor, 0, self.step_count)

    @property
    def window_count(self) -> int:
        return len(self.past_boundaries) - 1

    @property
    def window_length(self) -> float:
        lengths = np.diff(self.past_boundaries)
        is_calendar_months = np.ptp(lengths) > 0
        return max(round(lengths.mean() / MONTH), 1) * MONTH if is_calendar_months else float(lengths[0])

    @property
    def is_total(self) -> bool:
        """Whether the target is 0 in a window with no events."""
        assert self.query.forecast
        return self.query.task_type is TaskType.REGRESSION and not self.query.forecast.nullable

    def fetch_panel(self, entity_ids: np.ndarray, covariate_specs: Sequence[CovariateSpec] = ()) -> SeriesPanel:
        """`entity_ids` are distinct and ascending. The panel has no groups, and ignores `active` and `among`."""
        workspace = self.graph.workspace
        with workspace.time_stage("series"):
            entities_table = self._create_entities_table(entity_ids)
            builder = self._create_population(entities_table, replace(self.query, active_window=None, among=None))
            rows = workspace.fetch_arrow(
                f"SELECT row, time, {build_label_sql(self.query, 'value')} AS label "
                f"FROM ({builder.build_label_values_sql(1)})"
            )
            values = np.full((len(entity_ids), self.window_count), np.nan)
            windows = np.searchsorted(self.past_boundaries, to_int_array(rows["time"]))
            values[np.searchsorted(entity_ids, to_int_array(rows["row"])), windows] = to_float_array(rows["label"])
            spans = (self.past_boundaries, self.future_boundaries)
            covariates = [
                fetch_covariates(self.graph, self.query, list(covariate_specs), entities_table, len(entity_ids), span)
                for span in spans
            ]
            workspace.drop_table(builder.population_table)
            workspace.drop_table(entities_table)
        return SeriesPanel(
            values=values,
            times=np.concatenate([span[:-1] + np.diff(span) / 2 for span in spans]),
            window_length=self.window_length,
            step_offset=(self.timeline.anchor - self.timeline.data_end) / self.window_length,
            covariates=np.concatenate(covariates, 2),
            groups=np.zeros((0, len(entity_ids)), np.int64),
        )

    def fetch_eligibility(self, entity_ids: np.ndarray) -> np.ndarray:
        """[entities, windows]: whether each entity is in the population at the start of each window."""
        workspace = self.graph.workspace
        entities_table = self._create_entities_table(entity_ids)
        population_table = self._create_population(entities_table, self.query).population_table
        rows = workspace.fetch_arrays(
            f"SELECT entity, anchor_index FROM {population_table} WHERE anchor_index < {self.window_count}"
        )
        workspace.drop_table(population_table)
        workspace.drop_table(entities_table)
        is_eligible = np.zeros((len(entity_ids), self.window_count), bool)
        is_eligible[np.searchsorted(entity_ids, rows["entity"]), rows["anchor_index"]] = True
        return is_eligible

    def _create_entities_table(self, entity_ids: np.ndarray) -> str:
        name = self.graph.workspace.allocate_table_name("series_entities")
        given = {"id": entity_ids, "entity_index": np.arange(len(entity_ids))}
        self.graph.workspace.create_table(name, "FROM given", given=given)
        return name

    def _create_population(self, entities_table: str, query: PredictionQuery) -> ForecastSqlBuilder:
        """Create the population of `query` on the panel's windows, and return the builder that reads it."""
        workspace = self.graph.workspace
        builder = replace(
            self._builder,
            query=query,
            timeline=replace(self.timeline, anchor_grid=np.append(self.past_boundaries, self.timeline.anchor)),
            population_table=workspace.allocate_table_name("population"),
        )
        entities_sql = f"(FROM {builder.entity_table} SEMI JOIN {entities_table} USING (id))"
        for sql in builder.iter_population_sqls(entities_sql):
            workspace.create_table(builder.population_table, sql)
        return builder
