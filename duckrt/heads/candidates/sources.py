"""The sources of a row's candidates, and the SQL that reads each source as an interaction log."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from duckrt.common.compute_once import OnceCache, once_property
from duckrt.common.sorted_keys import argsort_integers, unpack_keys
from duckrt.common.timestamps import MAX_TIMESTAMP
from duckrt.encoding.context import EncodingContext
from duckrt.features.calculator import FeatureCalculator
from duckrt.features.specs import FeatureSpec
from duckrt.graph.assumptions import get_actual_graph
from duckrt.graph.join_paths import JoinPath, JoinPaths, build_path_join_sql
from duckrt.graph.nodes import Graph, build_value_sql, get_node_table_name, to_int_array
from duckrt.graph.profile import DatabaseProfile
from duckrt.graph.query_rows import QueryRows
from duckrt.heads.candidates.interaction_log import InteractionLog
from duckrt.heads.candidates.vocabulary import CandidateVocabulary, LabelDomain
from duckrt.schema.model import Schema, Table
from duckrt.tasks.labeled import LATEST_CUTOFF

MAX_LABEL_SOURCES = 4
MAX_EVENT_SOURCES = 3
MAX_CATEGORY_SOURCES = 3
# Labels duplicate an event source if, on the latest rows, precision and recall against it both reach this.
MIN_DUPLICATE_OVERLAP = 0.9
OVERLAP_SAMPLE_ROWS = 500


@dataclass(frozen=True)
class CandidateSource:
    """By default, the labels of the rows that share the ancestor of `path` with the query row."""

    path: JoinPath
    item_links: tuple[int, ...] = ()  # if set, events instead of labels: the links from the path's end to the item
    shared_category: FeatureSpec | None = None  # if set, the owner is this feature's value instead of the ancestor

    @property
    def is_events(self) -> bool:
        return bool(self.item_links)


class _LabelInteractions(NamedTuple):
    """Each candidate that a label names, in the order in which they become visible."""

    label_id: np.ndarray
    visible_label_id: np.ndarray  # of the label with which it becomes visible
    candidate: np.ndarray
    time: np.ndarray


def _find_item_links(schema: Schema, events: Table, item_table_index: int, excluded_link: int) -> tuple[int, ...]:
    """The shortest chain of one or two links from `events` to the item table, or () if there is none."""
    links = [link for link in schema.get_links_from(events) if link.index != excluded_link]
    chains = [[link] for link in links]
    chains += [[link, parent_link] for link in links for parent_link in schema.get_links_from(link.parent)]
    for chain in chains:
        if chain[-1].parent.index == item_table_index:
            return tuple(link.index for link in chain)
    return ()


def find_sources(
    graph: Graph, domain: LabelDomain, paths: JoinPaths, categories: list[FeatureSpec]
) -> list[CandidateSource]:
    """The nearest label, event and category sources, in that order. The first is the row's own labels."""
    label_paths = list(dict.fromkeys(paths.label_paths[:MAX_LABEL_SOURCES])) or [JoinPath()]
    event_sources = []
    for path in paths.event_paths:
        events = path.get_end_table(graph.schema, graph.target_table)
        item_links = _find_item_links(graph.schema, events, domain.table_index, path.child_links[-1])
        if item_links:
            event_sources.append(CandidateSource(path, item_links))
    event_sources.sort(key=lambda source: len(source.path.parent_links + source.path.child_links + source.item_links))
    return [
        *(CandidateSource(path) for path in label_paths),
        *event_sources[:MAX_EVENT_SOURCES],
        *(CandidateSource(spec.path, shared_category=spec) for spec in categories[:MAX_CATEGORY_SOURCES]),
    ]


class InteractionLogReader:
    """Reads each source's whole log once, for all the batches of rows. A row sees only a prefix of a log."""

    def __init__(self, context: EncodingContext, profile: DatabaseProfile, domain: LabelDomain) -> None:
        self.context = context
        self._graph = context.graph
        self._visibility = context.visibility
        self._profile = profile
        self._domain = replace(domain)  # `domain` is a weak key of `batch_cache`, which its value must not hold
        self._logs: OnceCache[CandidateSource, InteractionLog] = OnceCache()
        self._category_logs: OnceCache[CandidateSource, tuple[InteractionLog, pa.Array]] = OnceCache()

    @once_property
    def vocabulary(self) -> CandidateVocabulary:
        return CandidateVocabulary(self._domain, self._graph, self._visibility.label_table)

    @once_property
    def _label_interactions(self) -> _LabelInteractions:
        """An item that is dated after its label appears with the first label that follows it, and so never early."""
        vocabulary = self.vocabulary
        label_ids, candidates = unpack_keys(vocabulary.label_keys)
        # Unordered labels all share one `time`.
        is_ordered = self._visibility.is_forecast or self._visibility.entity_depth > 0
        times = to_int_array(vocabulary.labels["label_available_at" if is_ordered else "time"])
        visible_ids = label_ids
        if vocabulary.visible_at is not None:
            visible_ids = np.maximum(label_ids, np.searchsorted(times, vocabulary.visible_at[candidates]))
        order = argsort_integers(visible_ids)[: np.count_nonzero(visible_ids < len(times))]
        return _LabelInteractions(label_ids[order], visible_ids[order], candidates[order], times[visible_ids[order]])

    def read_sources(self, sources: list[CandidateSource], rows: QueryRows) -> list[tuple[InteractionLog, np.ndarray]]:
        """Return the log of each of `sources`, and the owner of each of `rows` in it."""
        calculator = FeatureCalculator(self._graph, self._profile, self._visibility, rows)
        return [self._read_source(source, calculator) for source in sources]

    def _read_source(self, source: CandidateSource, calculator: FeatureCalculator) -> tuple[InteractionLog, np.ndarray]:
        spec = source.shared_category
        if spec is None:
            return self._get_log(source), calculator.find_ancestors(source.path.parent_links)
        log, categories = self._category_logs.get_or_compute(source, lambda: self._read_by_category(source, spec))
        return log, to_int_array(pc.index_in(_compute_categories(calculator, spec), categories))

    def _get_log(self, source: CandidateSource) -> InteractionLog:
        def read_log() -> InteractionLog:
            if source.is_events:
                return self._read_event_log(source)
            return self._build_label_log(source.path, self._fetch_label_owners(source.path))

        return self._logs.get_or_compute(source, read_log)

    def _build_log(
        self,
        path: JoinPath,
        owners: np.ndarray,
        candidates: np.ndarray,
        times: np.ndarray,
        label_ids: np.ndarray | None,
    ) -> InteractionLog:
        owner_table = get_node_table_name(path.get_ancestor_table(self._graph.schema, self._graph.target_table))
        owner_rows = self._graph.workspace.fetch_arrow(f"SELECT visible_at FROM {owner_table} ORDER BY id")
        owner_visible_at = np.append(to_int_array(owner_rows["visible_at"]), MAX_TIMESTAMP)  # the last is for owner -1
        visible_owners = np.where(owner_visible_at[owners] <= times, owners, -1)
        return InteractionLog(
            owners, visible_owners, candidates, times, label_ids, len(self.vocabulary), self._profile.time_unit
        )

    def _build_events_sql(self, source: CandidateSource) -> str:
        schema = self._graph.schema
        event_table = get_node_table_name(source.path.get_end_table(schema, self._graph.target_table))
        path_join = build_path_join_sql(schema, source.path, event_table)
        from_sql = path_join.from_sql
        time_sqls = ["e.visible_at"]
        alias = "e"
        for link_index in source.item_links:
            link = schema.links[link_index]
            parent = f"parent_{link_index}"
            from_sql += f" JOIN {get_node_table_name(link.parent)} {parent} ON {parent}.id = {alias}.{link.field}"
            time_sqls.append(f"{parent}.visible_at")
            alias = parent
        return (
            f"SELECT {path_join.ancestor_id_sql} AS owner, {alias}.id AS item, "
            f"{path_join.build_visible_at_sql(*time_sqls)} AS time FROM {from_sql} "
            f"WHERE time <= {LATEST_CUTOFF} ORDER BY time, e.id"
        )

    def _read_event_log(self, source: CandidateSource) -> InteractionLog:
        events = self._graph.workspace.fetch_arrow(self._build_events_sql(source))
        candidates = self.vocabulary.encode_item_rows(to_int_array(events["item"]))
        is_known = candidates >= 0
        owners = to_int_array(events["owner"])[is_known]
        times = to_int_array(events["time"])[is_known]
        return self._build_log(source.path, owners, candidates[is_known], times, None)

    def _fetch_label_owners(self, path: JoinPath) -> np.ndarray:
        """[labels]: the ancestor's id, or -1 if the path passes through a row that is later than the label."""
        path_join = build_path_join_sql(self._graph.schema, path, self._visibility.label_table, keep_unmatched=True)
        owner_sql = path_join.ancestor_id_sql
        for time_sql in path_join.intermediate_time_sqls:
            owner_sql = f"CASE WHEN {time_sql} <= greatest(e.label_available_at, e.time) THEN {owner_sql} END"
        owners = self._graph.workspace.fetch_arrow(
            f"SELECT {owner_sql} AS owner FROM {path_join.from_sql} ORDER BY e.id"
        )
        return to_int_array(owners["owner"])

    def _build_label_log(self, path: JoinPath, label_owners: np.ndarray) -> InteractionLog:
        label_ids, visible_ids, candidates, times = self._label_interactions
        return self._build_log(path, label_owners[label_ids], candidates, times, visible_ids)

    def _read_by_category(self, source: CandidateSource, spec: FeatureSpec) -> tuple[InteractionLog, pa.Array]:
        """Return the log, and the category that each of its owners stands for."""
        if source.is_events:
            log = self._get_log(replace(source, shared_category=None))
            categories = self._fetch_event_categories(source.path, spec, log)  # [interactions]
        else:
            categories = self._compute_label_categories(spec)  # [labels]
            log = self._build_label_log(source.path, np.full(len(categories), -1))
        distinct_categories = pc.unique(categories).drop_null()
        owners = to_int_array(pc.index_in(categories, distinct_categories))
        owners = owners if source.is_events else owners[self._label_interactions.label_id]
        return replace(log, owner=owners), distinct_categories

    def _fetch_event_categories(self, path: JoinPath, spec: FeatureSpec, log: InteractionLog) -> pa.ChunkedArray:
        assert spec.expression
        table = path.get_ancestor_table(self._graph.schema, self._graph.target_table)
        category_sql = f"{build_value_sql(table.get_column_by_index(spec.expression.column), 'r')}::VARCHAR"
        rows = self._graph.gather_rows(get_node_table_name(table), log.visible_owner, {"category": category_sql})
        return rows["category"]

    def _compute_label_categories(self, spec: FeatureSpec) -> pa.ChunkedArray:
        labels = self.vocabulary.labels
        row_ids = to_int_array(labels["row"])
        times = to_int_array(labels["time"])
        cutoff_times = np.maximum(times, to_int_array(labels["label_available_at"]))
        label_rows = QueryRows(
            row_id=row_ids,
            time=times,
            cutoff_time=cutoff_times,
            reference_time=cutoff_times,
            visible_label_count=np.zeros_like(row_ids),
            row_hash=row_ids,
        )
        calculator = FeatureCalculator(get_actual_graph(self._graph), self._profile, self._visibility, label_rows)
        return _compute_categories(calculator, spec)


def _compute_categories(calculator: FeatureCalculator, spec: FeatureSpec) -> pa.ChunkedArray:
    return calculator.compute_features([spec], to_int_array).texts[0]


def replace_duplicate_label_sources(
    reader: InteractionLogReader,
    sources: list[CandidateSource],
    train_rows: QueryRows,
    labels: pa.ChunkedArray,
    cutoff_time: int,
) -> list[CandidateSource]:
    """If each label only lists the events in its window, read those events instead: they are finer and more recent."""
    event_sources = [source for source in sources if source.is_events]
    horizon = reader.context.horizon
    if not (event_sources and horizon and len(train_rows)):
        return sources
    at_start = train_rows[-OVERLAP_SAMPLE_ROWS:]
    at_end = replace(at_start, cutoff_time=np.minimum(at_start.time + int(horizon), cutoff_time))
    rows, items = unpack_keys(reader.vocabulary.encode_labels(labels[-OVERLAP_SAMPLE_ROWS:]))
    is_available = items < reader.vocabulary.count_available(at_end).max()
    rows = rows[is_available]
    items = items[is_available]

    def compute_overlap(log: InteractionLog, owners: np.ndarray) -> float:
        start = log.count_visible(at_start)
        end = log.count_visible(at_end)
        matches = log.count_by_pair(owners[rows], items, end[rows]) - log.count_by_pair(
            owners[rows], items, start[rows]
        )
        event_count = (log.count_by_owner(owners, end) - log.count_by_owner(owners, start)).sum()
        return min(np.count_nonzero(matches) / max(len(matches), 1), matches.sum() / max(event_count, 1))

    overlaps = [compute_overlap(*log_and_owners) for log_and_owners in reader.read_sources(event_sources, at_end)]
    if max(overlaps) < MIN_DUPLICATE_OVERLAP:
        return sources
    duplicated = event_sources.pop(int(np.argmax(overlaps)))
    category_sources = [
        replace(duplicated, shared_category=source.shared_category)
        for source in sources
        if source.shared_category and source.shared_category.path.parent_links == duplicated.path.parent_links
    ]
    return [duplicated, *event_sources, *category_sources]
