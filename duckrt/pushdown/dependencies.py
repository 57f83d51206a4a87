"""Determines the rows that the predictions of the query rows depend on.

A fitted model reads rows along known join paths, and `fetch_rows` fetches those. It also reads properties of the whole
database: the start and end of the data, and the latest labels of random rows. For those, `fetch_rows` fetches the most
likely rows, and `verify_complete` proves that no other row could change the result.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from duckrt.common.sql_text import build_union_all
from duckrt.common.timestamps import MIN_TIMESTAMP
from duckrt.encoding.extractor import FeatureExtractor
from duckrt.features.activity import list_components
from duckrt.features.specs import FeatureSource
from duckrt.graph.nodes import Graph, build_row_hash_sql
from duckrt.graph.query_rows import build_label_hash_sql
from duckrt.pushdown.partial_tables import PartialTables
from duckrt.pushdown.requests import RowRequest
from duckrt.sampler.builtin import RANDOM_GROUP_COUNT, StepMove, build_random_group_sql
from duckrt.schema.model import Schema, Table
from duckrt.schema.raw_tables import build_created_at_sql, get_raw_table_name
from duckrt.tasks.daily_counts import list_time_source_tables
from duckrt.tasks.events import EventSource
from duckrt.tasks.forecast import COMPLETE_ENTITIES_TABLE, ForecastTask
from duckrt.tasks.labeled import LabeledTask
from duckrt.tasks.paths import Hop, HopPath
from duckrt.tasks.query import MissingPattern, PredictionQuery
from duckrt.tasks.task import Task
from duckrt.tasks.timeline import COMPARED_GAP_COUNT

BOUNDARY_ROW_COUNT = 2 * COMPARED_GAP_COUNT
# Entities fetched for each required random label. Some do not exist yet, and in a sparse task most have no label.
DENSE_OVERSAMPLING = 8
SPARSE_OVERSAMPLING = 64


@dataclass
class ModelReadSet:
    """What the feature extractors of a stored model read, starting from one query row."""

    paths: dict[HopPath, bool]  # True if the labels at the end of the path are read
    random_label_count: int  # from each random group

    @classmethod
    def from_extractors(cls, extractors: list[FeatureExtractor], schema: Schema) -> "ModelReadSet":
        paths = [entry for extractor in extractors for entry in _iter_paths(extractor, schema)]
        paths.sort(key=lambda entry: entry[1])  # so that True wins for a path that is listed with both values
        steps = [step for extractor in extractors for step in extractor.steps]
        random_label_count = max((step.fanout for step in steps if step.move == StepMove.RANDOM_LABELS), default=0)
        return cls(dict(paths), random_label_count)


def _iter_paths(extractor: FeatureExtractor, schema: Schema) -> Iterator[tuple[HopPath, bool]]:
    """Yield the path of each feature and each sampling step, with whether it reads labels."""

    def build_path(link_indices: Iterable[int], is_to_parent: bool) -> HopPath:
        return tuple(Hop(schema.links[index], is_to_parent) for index in link_indices if index >= 0)

    specs = [component for feature in extractor.features for component in list_components(feature.spec)]
    join_paths = [(spec.path, spec.source == FeatureSource.LABELS) for spec in specs]
    if history := extractor.history:
        join_paths += [(history.path, True), *((grouping.path, False) for grouping in history.groupings)]
    for join_path, reads_labels in join_paths:
        yield build_path(join_path.parent_links, True) + build_path(join_path.child_links, False), reads_labels
    step_paths: list[HopPath] = []
    for step in extractor.steps:
        prefix = step_paths[step.source_step] if step.source_step >= 0 else ()
        step_paths.append(prefix + build_path([step.link_index], step.move == StepMove.PARENT))
        yield step_paths[-1], step.move == StepMove.LABELS


class RowDependencies(ABC):
    def __init__(
        self, query: PredictionQuery, read_set: ModelReadSet, tables: PartialTables, seed: int, now: int
    ) -> None:
        self.query = query
        self.read_set = read_set
        self.tables = tables
        self.seed = seed
        self.now = now
        self._query_rows_sql = f"(FROM {get_raw_table_name(query.target_table)} WHERE picked = 1)"

    def fetch_rows(self, multiplier: int) -> None:
        """Fetch the required rows. `multiplier` scales the number of likely rows for whole-database properties."""
        for table in list(self.tables.incomplete_tables):
            if table.time_column:
                self.tables.fetch_daily_counts(table)
        self._fetch_global_rows(multiplier)
        for path in self.read_set.paths:
            self.tables.fetch_path(self._query_rows_sql, path)
        self.tables.fetch_ancestors()

    @abstractmethod
    def _fetch_global_rows(self, multiplier: int) -> None:
        """Fetch the rows that are likely to determine the time range of the data and the random labels."""

    @abstractmethod
    def verify_complete(self, graph: Graph) -> Task | None:
        """Return the call's first task, with its labels loaded, if `graph` has every row that any task requires."""


class ForecastDependencies(RowDependencies):
    """The target table is complete, but only the entities in COMPLETE_ENTITIES_TABLE get their events and labels."""

    def __init__(
        self, query: PredictionQuery, read_set: ModelReadSet, tables: PartialTables, seed: int, now: int
    ) -> None:
        super().__init__(query, read_set, tables, seed, now)
        assert query.forecast
        among_aggregates = query.among.aggregates if query.among else []
        self._target_events = [EventSource.resolve(each, query, tables.schema) for each in query.forecast.aggregates]
        self._among_events = [EventSource.resolve(each, query, tables.schema) for each in among_aggregates]
        # The start of the last label window before each anchor. It is estimated until `verify_complete` sets it.
        self._window_start_sqls: set[str] = set()
        # For each event table, the table whose earliest and latest rows are fetched: itself, or a parent with a time.
        self._boundary_tables: dict[Table, Table] = {}

    def _fetch_global_rows(self, multiplier: int) -> None:
        for events in self._target_events:
            self._fetch_boundary_events(events, multiplier)
        window_start_sqls = self._window_start_sqls or self._estimate_window_start_sqls()
        entity_sqls = [
            self.tables.fetch_path(self._query_rows_sql, path)
            for path, reads_labels in self.read_set.paths.items()
            if reads_labels
        ]
        entity_sqls.append(self._query_rows_sql)
        entity_sqls += [self._build_random_entities_sql(start_sql, multiplier) for start_sql in window_start_sqls]
        union_sql = build_union_all(f"FROM {rows_sql}" for rows_sql in entity_sqls)
        self.tables.workspace.create_table(COMPLETE_ENTITIES_TABLE, f"SELECT DISTINCT * FROM ({union_sql})")
        for events in self._target_events + self._among_events:
            self.tables.fetch_path(COMPLETE_ENTITIES_TABLE, events.path)

    def _fetch_boundary_events(self, events: EventSource, multiplier: int) -> None:
        """Fetch the earliest events and the latest before each anchor, or all events if no time range applies."""
        event_table = events.time_table
        if event_table not in self.tables.incomplete_tables:
            return
        path_to_events = () if event_table.time_column else (events.time_hop,)
        boundary_table = path_to_events[0].link.parent if path_to_events else event_table
        if (
            events.aggregate.event_time_column
            or not boundary_table.time_column
            or self._boundary_tables.setdefault(event_table, boundary_table) is not boundary_table
        ):
            self.tables.fetch_table(event_table)
            return
        rows_sql = self.tables.fetch_boundary_rows(
            boundary_table, self.query.anchors or [self.now], BOUNDARY_ROW_COUNT * multiplier, includes_earliest=True
        )
        self.tables.fetch_path(rows_sql, path_to_events)

    def _estimate_window_start_sqls(self) -> set[str]:
        """Assume that the data ends at each anchor, or for a query without anchors, at the latest event."""
        assert self.query.horizon
        data_ends = self.query.anchors
        if not data_ends:
            tables = [self._boundary_tables.get(events.time_table, events.time_table) for events in self._target_events]
            spans = [self.tables.fetch_time_span(table) for table in tables if table.time_column]
            data_ends = [max((span.max_visible_at for span in spans), default=MIN_TIMESTAMP)]
        return {self.query.horizon.build_shift_sql(str(end), -1) for end in data_ends if end > MIN_TIMESTAMP}

    def _build_random_entities_sql(self, window_start_sql: str, multiplier: int) -> str:
        """Select the entities whose labels, if they have one, sort last in the window from `window_start_sql`."""
        query = self.query
        is_sparse = query.active_window or query.among or query.may_be_null
        oversampling = SPARSE_OVERSAMPLING if is_sparse else DENSE_OVERSAMPLING
        entity_count = RANDOM_GROUP_COUNT * self.read_set.random_label_count * oversampling * multiplier
        label_hash_sql = build_label_hash_sql(
            build_row_hash_sql(query.target_table, self.tables.schema), window_start_sql
        )
        return f"(FROM {get_raw_table_name(query.target_table)} r ORDER BY {label_hash_sql} DESC LIMIT {entity_count})"

    def verify_complete(self, graph: Graph) -> Task | None:
        anchors = dict.fromkeys(self.query.requested_anchors)
        tasks = [ForecastTask(self.query, graph, self.seed, anchor, self.now) for anchor in anchors]
        self._window_start_sqls = {f"({task.timeline.anchor_grid[-3]})::BIGINT" for task in tasks}
        # In reverse, so that the workspace holds one task's labels at a time and ends with those of the first.
        for task in reversed(tasks):
            is_complete = self._has_exact_time_range(task) and self._has_random_labels(task)
            if is_complete and task is tasks[0]:
                return task
            task.drop_labels()
            if not is_complete:
                break
        return None

    def _has_exact_time_range(self, task: ForecastTask) -> bool:
        """Return whether every event that can affect the start or the end of the data has been fetched."""
        tables = self.tables
        cutoff_time = self.now if task.requested_anchor is None else task.requested_anchor
        for event_table, boundary_table in self._boundary_tables.items():
            complete_since = int(tables.get_interval_starts(boundary_table, np.array(cutoff_time)))
            for other in list_time_source_tables(tables.schema, event_table):
                if other is not boundary_table:
                    complete_since = int(tables.fetch_daily_counts(other).last_time.max(initial=complete_since))
            may_miss_start = task.timeline.data_start > tables.get_first_interval_end(boundary_table)
            may_miss_end = task.timeline.gap_history_start < complete_since
            if (may_miss_start or may_miss_end) and event_table in task.graph.partial_tables:
                return False
        return True

    def _has_random_labels(self, task: ForecastTask) -> bool:
        """Return whether each random group has enough labels that sort after those of every omitted entity."""
        if not self.read_set.random_label_count:
            return True
        label_table = task.load_labels().context_table.name
        # The grid ends with the end of the data and the anchor, so this starts the last complete label window.
        window_start = int(task.timeline.anchor_grid[-3])
        label_hash_sql = build_label_hash_sql("row_hash", f"{window_start}::BIGINT")
        (max_omitted_hash,) = task.workspace.fetch_row(
            f"SELECT max({label_hash_sql}) FROM {task.entity_table} "
            f"ANTI JOIN {COMPLETE_ENTITIES_TABLE} USING (source_row) WHERE visible_at <= {window_start}"
        )
        if max_omitted_hash is None:
            return True
        complete_groups = task.workspace.fetch_rows(
            f"SELECT 1 FROM {label_table} WHERE time = {window_start} AND row_hash > {max_omitted_hash} "
            f"GROUP BY {build_random_group_sql(self.seed)} HAVING count(*) >= {self.read_set.random_label_count}"
        )
        return len(complete_groups) == RANDOM_GROUP_COUNT


class LabeledDependencies(RowDependencies):
    """For a fill-in or a label table, whose random labels are those of the latest rows before each query row."""

    def _fetch_global_rows(self, multiplier: int) -> None:
        tables = self.tables
        target_table = self.query.target_table
        row_count = BOUNDARY_ROW_COUNT * multiplier
        reads_all_rows = self.query.missing_pattern is not MissingPattern.NEWEST
        if target_table.time_column is None or reads_all_rows:
            tables.fetch_table(target_table)
        tables.fetch_rows(RowRequest(target_table, "picked"))
        created_at_sql = build_created_at_sql(target_table.time_column, "r") if target_table.time_column else "NULL"
        rows = tables.workspace.fetch_rows(f"SELECT DISTINCT {created_at_sql} FROM {self._query_rows_sql} r")
        query_times = [time for (time,) in rows if time is not None]
        if len(query_times) < len(rows) and not self.query.anchors and target_table in tables.incomplete_tables:
            tables.fetch_boundary_rows(target_table, [self.now], row_count)  # such a row follows all the stored ones
        if query_times and target_table in tables.incomplete_tables:
            tables.fetch_boundary_rows(target_table, query_times, row_count)

    def verify_complete(self, graph: Graph) -> Task | None:
        task = LabeledTask(self.query, graph, self.seed, self.query.requested_anchors[0], self.now)
        task.load_labels()
        if self.query.target_table not in graph.partial_tables or self._has_random_labels(task):
            return task
        task.drop_labels()
        return None

    def _has_random_labels(self, task: LabeledTask) -> bool:
        """Return whether each random group has enough labels in the fetched interval before each query row."""
        labels = task.load_labels()
        cutoff_times = task.select_query_rows(labels).cutoff_time  # [query rows]
        if not len(cutoff_times):
            return True
        interval_starts = self.tables.get_interval_starts(self.query.target_table, cutoff_times)
        label_table = labels.context_table
        groups = task.workspace.fetch_arrays(
            f"SELECT {build_random_group_sql(self.seed)} AS random_group FROM {label_table.name} ORDER BY id"
        )["random_group"]
        label_counts = []  # [groups, query rows]
        for group in range(RANDOM_GROUP_COUNT):
            times = label_table.available_times[groups == group]
            label_counts.append(np.searchsorted(times, cutoff_times, "right") - np.searchsorted(times, interval_starts))
        has_enough_labels = np.min(label_counts, axis=0) >= self.read_set.random_label_count
        return bool((has_enough_labels | (interval_starts == MIN_TIMESTAMP)).all())
