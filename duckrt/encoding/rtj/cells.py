"""Builds RT-J's cells: one for each value, as a z-score or as embedded text."""

import numpy as np
import pyarrow as pa
from scipy.special import ndtri

from duckrt.encoding.batch import IDENTIFIER_CELL, LABEL_TIME_CELL, ROW_CELL, ContextBatch, RowLookup
from duckrt.encoding.context import EncodingContext
from duckrt.encoding.names import format_cell_name
from duckrt.encoding.rtj.statistics import DatabaseStatistics, build_cell_sql, is_date
from duckrt.graph.cells import gather_available_cells
from duckrt.graph.nodes import Graph, to_float_array, to_int_array
from duckrt.graph.query_rows import QueryRows
from duckrt.model.cells import Cells, CellType
from duckrt.model.channels import Role
from duckrt.model.text_embeddings import embed_names, embed_texts
from duckrt.sampler.builtin import LABEL_TABLE_INDEX, SampledRows, SamplingStep, StepMove
from duckrt.sampler.rtj.expansion import TIER_COUNT, ExpandedRows, ExpansionLimits, sample_rtj_contexts
from duckrt.sampler.rtj.index import SamplerIndex
from duckrt.sampler.rtj.network import get_label_slot
from duckrt.schema.model import Column, Table
from duckrt.schema.types import TypeFamily

FORECAST_ROW_ID = -1  # of the row that holds a forecast's target cell
TARGET_POSITION = -1  # the target cell comes first in its row


def list_tier_steps(graph: Graph) -> list[SamplingStep]:
    """The list that `SampledRows.step_index` indexes: each table in each tier, since any move may reach it."""
    table_indices = [*(table.index for table in graph.schema.tables), LABEL_TABLE_INDEX]
    return [
        SamplingStep(StepMove.ANY, -1, -1, table_index, tier=tier)
        for tier in range(TIER_COUNT)
        for table_index in table_indices
    ]


def round_to_bfloat16(values: np.ndarray) -> np.ndarray:
    """Round to nearest even, as in the model's training data. The result is float32."""
    bits = np.ascontiguousarray(values, np.float32).view(np.uint32)
    return ((bits + 0x7FFF + (bits >> 16 & 1)) & 0xFFFF0000).view(np.float32)


def _insert_forecast_rows(rows: ExpandedRows, query_count: int, label_slot: int) -> ExpandedRows:
    """Start each context with a label row for the forecast's target."""
    query_indices = np.arange(query_count)
    starts = np.searchsorted(rows.query_index, query_indices)
    return ExpandedRows(
        query_index=np.insert(rows.query_index, starts, query_indices),
        tier=np.insert(rows.tier, starts, 0),
        table_slot=np.insert(rows.table_slot, starts, label_slot),
        row_id=np.insert(rows.row_id, starts, FORECAST_ROW_ID),
    )


class _RtjCellBuilder:
    """Collects cells one column at a time. A parameter `row_indices` holds indices into `rows`."""

    def __init__(
        self, statistics: DatabaseStatistics, context: EncodingContext, query_rows: QueryRows, rows: ExpandedRows
    ) -> None:
        self._statistics = statistics
        self._context = context
        self._graph = context.graph
        self._query_rows = query_rows
        self._label_slot = get_label_slot(context.graph)
        if context.visibility.is_forecast:
            rows = _insert_forecast_rows(rows, len(query_rows), self._label_slot)
        self._rows = rows
        self._target_rows = np.searchsorted(rows.query_index, np.arange(len(query_rows)))
        self._lookup = RowLookup(len(self._graph.schema.tables), rows.query_index, rows.table_slot, rows.row_id)
        self._column_names: list[str] = []
        self._strings: list[str] = []
        self._chunks: list[dict[str, np.ndarray]] = []
        self._edges = [np.zeros((0, 2), np.int64)]

    def add_forecast_labels(self) -> None:
        """Each label is a row of its own, with a timestamp cell and an edge to its entity."""
        target_table = self._graph.target_table
        rows = self._rows
        row_indices = np.flatnonzero((rows.table_slot == self._label_slot) & (rows.row_id != FORECAST_ROW_ID))
        label_ids = rows.row_id[row_indices]
        columns = {"row": "r.row", "time": "r.time", "label": "r.label"}
        labels = self._graph.gather_rows(self._context.visibility.label_table, label_ids, columns)
        self._add_label_cells(row_indices, label_ids, labels["label"], position=1)
        row_indices = np.append(self._target_rows, row_indices)
        times = self._statistics.dates.standardize(np.append(self._query_rows.time, to_float_array(labels["time"])))
        name = format_cell_name(target_table, "timestamp")
        self._add_cells(row_indices, name, CellType.DATETIME, times, LABEL_TIME_CELL, positions=0)
        entity_ids = np.append(self._query_rows.row_id, to_int_array(labels["row"]))
        self._edges.append(self._lookup.find_edges(row_indices, target_table.index, entity_ids))

    def add_column_labels(self) -> None:
        """Each visible label is a cell in its row of the target table."""
        target_table = self._graph.target_table
        rows = self._rows
        row_indices = np.setdiff1d(np.flatnonzero(rows.table_slot == target_table.index), self._target_rows)
        labels_by_row = f"(SELECT row AS id, id AS label_id, label FROM {self._context.visibility.label_table})"
        columns = {"label_id": "r.label_id", "label": "r.label"}
        labels = self._graph.gather_rows(labels_by_row, rows.row_id[row_indices], columns)
        label_ids = to_int_array(labels["label_id"])
        label_counts = self._query_rows.visible_label_count[rows.query_index[row_indices]]
        is_visible = (label_ids >= 0) & (label_ids < label_counts)
        target_columns = (
            column.index
            for column in target_table.columns
            if format_cell_name(target_table, column.name) == self._context.target_name
        )
        visible_labels = labels["label"].filter(pa.array(is_visible, pa.bool_()))
        self._add_label_cells(row_indices[is_visible], label_ids[is_visible], visible_labels, next(target_columns, 0))

    def add_table_cells(self, table: Table) -> None:
        statistics = self._statistics.tables[table.index]
        columns = statistics.select_columns(table)
        masked_columns = {column.field: column for column in statistics.select_masked_columns(table)}
        links = self._graph.schema.get_links_from(table)
        # Rows with no key can share a hash, but the id of a query row may depend on the other query rows.
        identity = "r.row_hash" if table.key_columns or table is self._graph.target_table else "r.row_hash, r.id"
        selected = {"uniform_noise": f"((hash({identity}) >> 12) + 0.5) / 2 ** 52"}
        selected |= {column.field: build_cell_sql(table, column) for column in columns}
        selected |= {link.field: f"r.{link.field}" for link in links}
        row_indices = np.flatnonzero(self._rows.table_slot == table.index)
        query_rows = self._query_rows[self._rows.query_index[row_indices]]
        row_ids = self._rows.row_id[row_indices]
        rows = gather_available_cells(self._graph, table, row_ids, query_rows, selected, masked_columns)
        for link in links:
            self._edges.append(self._lookup.find_edges(row_indices, link.parent.index, to_int_array(rows[link.field])))
        for column in columns:
            has_cell = rows[column.field].is_valid().to_numpy()
            cell_type, values = self._encode_values(table, column, rows[column.field].filter(has_cell))
            name = format_cell_name(table, column.name)
            self._add_cells(row_indices[has_cell], name, cell_type, values, column.index, positions=column.index)
        if statistics.has_identifier:
            noise = ndtri(to_float_array(rows["uniform_noise"]))
            name = format_cell_name(table, "identifier")
            self._add_cells(row_indices, name, CellType.NUMBER, noise, IDENTIFIER_CELL, positions=len(table.columns))

    def build_batch(self) -> ContextBatch:
        workspace = self._graph.workspace
        embedder = self._context.config.embedder
        fields = self._sort_and_truncate_cells()
        row_indices = fields["row"]
        is_target = fields["position"] == TARGET_POSITION
        is_text = fields["type"] == CellType.TEXT
        used_strings, used_indices = np.unique(fields["value"][is_text].astype(np.int64), return_inverse=True)
        text_indices = np.zeros(len(row_indices), np.int64)
        text_indices[is_text] = used_indices
        with workspace.time_stage("text"):
            names = embed_names(self._column_names, embedder)
            strings = [self._strings[index] for index in used_strings]
            texts = embed_texts(strings, embedder, lambda _: workspace.check_cancelled())
        roles = np.where(fields["label_id"] >= 0, Role.OWN_LABEL + self._rows.tier[row_indices], Role.DISTANT_VALUE)
        cells = Cells(
            type=fields["type"],
            value=round_to_bfloat16(np.where(is_text, 0, fields["value"])[:, None]),
            text=text_indices,
            column=fields["column"],
            role=np.where(is_target, Role.TARGET, roles),
            masked=is_target,
            row=row_indices,
            context=self._rows.query_index,
            edges=self._select_distinct_edges(),
            targets=np.flatnonzero(is_target),
            names=round_to_bfloat16(names),
            texts=round_to_bfloat16(texts),
        )
        sample, sample_indices = self._build_sample(row_indices, fields["label_id"])
        has_no_source = is_target | (self._rows.row_id[row_indices] == FORECAST_ROW_ID)
        return ContextBatch(cells, sample, np.where(has_no_source, -1, sample_indices), fields["origin"])

    def _encode_values(self, table: Table, column: Column, values: pa.ChunkedArray) -> tuple[CellType, np.ndarray]:
        """The value of a text cell is its index in `_strings`."""
        if is_date(table, column):
            return CellType.DATETIME, self._statistics.dates.standardize(to_float_array(values))
        if column.family is TypeFamily.TEXT:
            encoded = values.combine_chunks().dictionary_encode()
            string_indices = len(self._strings) + encoded.indices.to_numpy()
            self._strings += encoded.dictionary.to_pylist()
            return CellType.TEXT, string_indices
        moments = self._statistics.tables[table.index].columns[column.index]
        return CellType.NUMBER, moments.standardize(to_float_array(values))

    def _add_cells(
        self,
        row_indices: np.ndarray,
        column_name: str,
        cell_type: CellType,
        values: np.ndarray,
        origin: int,
        positions: np.ndarray | int,
        label_ids: np.ndarray | int = -1,
    ) -> None:
        """Add the cells of one column. `positions` orders the cells within a row."""
        fields = {
            "row": row_indices,
            "column": len(self._column_names),
            "type": cell_type,
            "value": values,
            "origin": origin,
            "position": positions,
            "label_id": label_ids,
        }
        count = len(row_indices)
        self._chunks.append({name: np.broadcast_to(np.asarray(field), count) for name, field in fields.items()})
        self._column_names.append(column_name)

    def _add_label_cells(
        self, row_indices: np.ndarray, label_ids: np.ndarray, labels: pa.ChunkedArray, position: int
    ) -> None:
        """Also adds the target cells, which share the labels' column."""
        query_count = len(self._query_rows)
        label_values = self._context.encode_labels(labels) if len(row_indices) else np.zeros(0)
        self._add_cells(
            np.append(self._target_rows, row_indices),
            self._context.target_name,
            CellType.NUMBER,
            np.append(np.zeros(query_count), self._statistics.label.standardize(label_values)),
            ROW_CELL,
            positions=np.repeat([TARGET_POSITION, position], [query_count, len(row_indices)]),
            label_ids=np.append(np.full(query_count, -1), label_ids),
        )

    def _select_distinct_edges(self) -> np.ndarray:
        """[edges, 2], sorted. Each pair is packed into one integer, as `np.unique` is slow along an axis."""
        row_count = len(self._rows.query_index)
        children, parents = np.concatenate(self._edges).T
        return np.stack(np.divmod(np.unique(children * row_count + parents), row_count), axis=1)

    def _sort_and_truncate_cells(self) -> dict[str, np.ndarray]:
        """Keep the first `max_cells` cells of each context, which may cut a row short."""
        fields = {name: np.concatenate([chunk[name] for chunk in self._chunks]) for name in self._chunks[0]}
        order = np.lexsort((fields["position"], fields["row"]))
        query_indices = self._rows.query_index[fields["row"][order]]
        ranks = np.arange(len(order)) - np.searchsorted(query_indices, query_indices)
        order = order[ranks < self._context.max_cells]
        return {name: values[order] for name, values in fields.items()}

    def _build_sample(self, row_indices: np.ndarray, label_ids: np.ndarray) -> tuple[SampledRows, np.ndarray]:
        """Return the rows, and each cell's index into them. Each label cell is appended as a row of the label table."""
        rows = self._rows
        row_count = len(rows.query_index)
        is_label = label_ids >= 0
        source_rows = np.append(np.arange(row_count), row_indices[is_label])
        table_slots = np.append(rows.table_slot, np.full(is_label.sum(), self._label_slot))
        step_indices = rows.tier[source_rows] * (self._label_slot + 1) + table_slots
        row_ids = np.append(rows.row_id, label_ids[is_label])
        sample = SampledRows(rows.query_index[source_rows], step_indices, row_ids, np.full(len(row_ids), -1))
        return sample, np.where(is_label, row_count + np.cumsum(is_label) - 1, row_indices)


def build_rtj_contexts(
    statistics: DatabaseStatistics, context: EncodingContext, query_rows: QueryRows, draw: int = 0
) -> ContextBatch:
    """`draw` is added to the call's random seed."""
    graph = context.graph
    options = context.options
    local_cells = min(options.local_cells, context.max_cells)
    limits = ExpansionLimits(context.max_cells, local_cells, options.width, options.recency)
    cell_counts = {table: statistics.tables[table.index].build_cell_count(table) for table in graph.schema.tables}
    with graph.workspace.time_stage("sampler"):
        index = context.sampler_indexes.get_or_compute(
            tuple(cell_counts.values()), lambda: SamplerIndex(graph, context.visibility, cell_counts)
        )
        rows = sample_rtj_contexts(index, limits, query_rows, options.seed + draw)
    builder = _RtjCellBuilder(statistics, context, query_rows, rows)
    with graph.workspace.time_stage("cells"):
        if context.visibility.is_forecast:
            builder.add_forecast_labels()
        else:
            builder.add_column_labels()
        for table_index in np.setdiff1d(rows.table_slot, [get_label_slot(graph)]):
            builder.add_table_cells(graph.schema.tables[table_index])
    return builder.build_batch()
