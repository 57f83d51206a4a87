"""The possible candidates: the classes known to a fit, or the items that exist at a row's cutoff time."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from duckrt.common.errors import DuckrtError
from duckrt.common.sorted_keys import pack_keys, sort_unique
from duckrt.graph.nodes import Graph, get_node_table_name, to_int_array
from duckrt.graph.query_rows import QueryRows
from duckrt.heads.predictions import LabelValue
from duckrt.schema.types import build_key_cast_sql, build_to_wire_sql, get_element_type
from duckrt.tasks.labeled import LATEST_CUTOFF
from duckrt.tasks.query import PredictionQuery, TaskType
from duckrt.tasks.task import TrainingSplit

MAX_CLASSES = 1000
# An unverified link from the label is used only if this fraction of the label values match the parent's key.
MIN_MATCHED_FRACTION = 0.8
NO_TABLE = -1


@dataclass(eq=False)
class LabelDomain:
    """The set that a query's label values come from."""

    value_type: str  # the SQL type of one class or item
    is_ranking: bool
    classes: list[LabelValue]  # by descending frequency; empty for a ranking
    table_index: int = NO_TABLE  # the table whose key the values reference
    key_column_index: int = -1

    @classmethod
    def from_split(cls, graph: Graph, query: PredictionQuery, split: TrainingSplit) -> "LabelDomain":
        if query.task_type is TaskType.RANKING:
            domain = cls(get_element_type(query.label_type), True, [])
        else:
            domain = cls(query.label_type, False, _fetch_classes(graph, query, split))
        link = query.label_link
        if not (link and link.parent in graph.schema.tables):
            return domain
        linked = cls(
            domain.value_type, domain.is_ranking, domain.classes, link.parent.index, link.parent_columns[0].index
        )
        if link.provenance.source == "inferred" and link not in graph.schema.links:
            _, values = linked.flatten_labels(graph, split.labels)
            is_matched = pc.is_in(values, linked.fetch_items(graph, split.cutoff_time)["value"].combine_chunks())
            if (pc.mean(is_matched).as_py() or 0) < MIN_MATCHED_FRACTION:
                return domain
        return linked

    def flatten_labels(self, graph: Graph, labels: pa.ChunkedArray) -> tuple[np.ndarray, pa.Array]:
        """Return (index into `labels`, value) for every value in every label."""
        if not self.is_ranking:
            return np.arange(len(labels)), labels.combine_chunks()
        if pa.types.is_string(labels.type):  # a list column is transferred as text
            item_sql = build_to_wire_sql("item", self.value_type)
            items_sql = f"list_transform(CAST(label AS {self.value_type}[]), lambda item: {item_sql})"
            labels = graph.workspace.fetch_arrow(
                f"SELECT list_distinct({items_sql}) AS items FROM text_labels ORDER BY label_index",
                text_labels={"label": labels, "label_index": np.arange(len(labels))},
            )["items"]
        lists = labels.combine_chunks()
        return pc.list_parent_indices(lists).to_numpy().astype(np.int64), lists.flatten()

    def fetch_items(self, graph: Graph, cutoff_time: int) -> pa.Table:
        """(id, visible_at, value) for the rows of the referenced table up to `cutoff_time`, in time order."""
        table = graph.schema.tables[self.table_index]
        key = table.get_column_by_index(self.key_column_index)
        return graph.workspace.fetch_arrow(
            f"SELECT id, visible_at, {build_key_cast_sql(key.field, key.type, self.value_type)} AS value "
            f"FROM {get_node_table_name(table)} WHERE visible_at <= {cutoff_time} AND value IS NOT NULL ORDER BY id"
        )


def _fetch_classes(graph: Graph, query: PredictionQuery, split: TrainingSplit) -> list[LabelValue]:
    available_sql = f"SELECT label FROM {split.visibility.label_table} WHERE label_available_at <= {split.cutoff_time}"
    rows = graph.workspace.fetch_rows(
        f"SELECT label FROM ({available_sql} UNION ALL FROM train_labels) GROUP BY label ORDER BY count(*) DESC, label",
        train_labels={"label": split.labels},
    )
    if len(rows) > MAX_CLASSES:
        raise DuckrtError(
            f"'{query.target_text}' has {len(rows):,} classes, over the limit of {MAX_CLASSES:,}. Group the rare "
            "classes in the expression, or make the target a list to get a ranking."
        )
    return [value for (value,) in rows]


class CandidateVocabulary:
    """Maps classes or items to candidate indices, such that later rows and labels cannot change an earlier index."""

    def __init__(self, domain: LabelDomain, graph: Graph, label_table: str) -> None:
        self.domain = domain
        self.graph = graph
        self.labels = graph.workspace.fetch_arrow(
            f"SELECT row, time, label_available_at, label FROM {label_table} ORDER BY id"
        )
        label_ids, label_values = domain.flatten_labels(graph, self.labels["label"])
        self._items: pa.Table | None = None
        if domain.table_index != NO_TABLE:
            self._items = domain.fetch_items(graph, LATEST_CUTOFF)
        self.visible_at: np.ndarray | None = None  # [candidates], if they are the rows of a table
        self._first_label_ids = np.zeros(len(domain.classes), np.int64)  # [candidates], otherwise
        if not domain.is_ranking:
            self.values = pa.array(domain.classes, label_values.type)
        elif self._items is not None:
            self.values = self._items["value"].combine_chunks()
            self.visible_at = to_int_array(self._items["visible_at"])
        else:
            occurrences = pa.table({"value": label_values, "label": label_ids})
            first_occurrences = occurrences.group_by("value").aggregate([("label", "min")])
            first_occurrences = first_occurrences.sort_by([("label_min", "ascending"), ("value", "ascending")])
            self.values = first_occurrences["value"].combine_chunks()
            self._first_label_ids = to_int_array(first_occurrences["label_min"])
        self.label_keys = self._build_keys(label_ids, label_values)  # sorted (label id, candidate)

    def __len__(self) -> int:
        return len(self.values)

    def encode_labels(self, labels: pa.ChunkedArray) -> np.ndarray:
        """Sorted (index into `labels`, candidate) keys, for every candidate that a label contains."""
        return self._build_keys(*self.domain.flatten_labels(self.graph, labels))

    def encode_item_rows(self, row_ids: np.ndarray) -> np.ndarray:
        """The candidate index of each of `row_ids` in the referenced table, or -1."""
        assert self._items is not None
        item_ids = to_int_array(self._items["id"])
        candidate_by_id = np.full(max(row_ids.max(initial=0), item_ids.max(initial=0)) + 1, -1)
        candidate_by_id[item_ids] = self._encode_values(self._items["value"])
        return candidate_by_id[row_ids]

    def count_available(self, rows: QueryRows) -> np.ndarray:
        """[rows]: how many candidates exist for each row. They are a prefix of the vocabulary."""
        if not self.domain.is_ranking:
            return np.full(len(rows), len(self))
        if self.visible_at is not None:
            return np.searchsorted(self.visible_at, rows.cutoff_time, "right")
        return np.searchsorted(self._first_label_ids, rows.visible_label_count)

    def _encode_values(self, values: pa.Array | pa.ChunkedArray) -> np.ndarray:
        return to_int_array(pc.index_in(values, self.values))

    def _build_keys(self, label_indices: np.ndarray, values: pa.Array) -> np.ndarray:
        candidates = self._encode_values(values)
        return sort_unique(pack_keys(label_indices, candidates)[candidates >= 0])
