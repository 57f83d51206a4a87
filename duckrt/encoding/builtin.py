"""Builds the cells of the built-in model. Times are encoded as ages in the profile's time unit."""

from collections.abc import Hashable
from copy import copy
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from duckrt.common.parallel import map_parallel, run_parallel
from duckrt.common.sorted_keys import argsort_integers, rank_within_runs
from duckrt.common.timestamps import MIN_TIMESTAMP
from duckrt.encoding.batch import ROW_CELL, ContextBatch, RowLookup
from duckrt.encoding.cell_values import (
    ChannelValues,
    build_base_rate_values,
    build_feature_values,
    build_label_channels,
    build_score_values,
    stack_channels,
)
from duckrt.encoding.context import EncodingContext
from duckrt.encoding.extractor import FeatureExtractor
from duckrt.encoding.history_values import HistoryWindows, build_history_values
from duckrt.encoding.names import compute_name_similarities, embed_schema_names, format_cell_name, format_feature_name
from duckrt.encoding.peer_similarity import compute_peer_similarity
from duckrt.features.specs import FeatureSource
from duckrt.features.target_statistics import TargetStatistics
from duckrt.graph.cells import gather_available_cells
from duckrt.graph.nodes import build_value_sql, to_float_array, to_int_array
from duckrt.graph.profile import ColumnKind
from duckrt.graph.query_rows import QueryRows
from duckrt.model.cells import Cells, CellType
from duckrt.model.channels import (
    TABLE_ROLES,
    AdditiveScoreChannel,
    LabelChannel,
    Role,
    RowChannel,
    ValueChannel,
)
from duckrt.sampler.builtin import LABEL_TABLE_INDEX, SampledRows, StepMove, is_ancestor_step, sample_contexts
from duckrt.schema.model import Column, Table

# Changing one of these, or a scale factor below, requires a new checkpoint.
MAX_AGE = 1e4  # time units
SLOW_DECAY_TIME = 5  # time units
RECENCY_RANK_DECAY = 0.7
RARE_CATEGORY_FREQUENCY = 0.01
MAX_EFFECT = 4


def _encode_ages(ages: np.ndarray) -> ChannelValues:
    """`ages` is NaN for a row with no time, which gets zeros. Label, row and value cells share these channels."""
    return {
        RowChannel.LOG_AGE: np.nan_to_num(np.log1p(ages) / 2),
        RowChannel.FAST_DECAY: np.nan_to_num(1.5 * np.exp(-ages)),
        RowChannel.SLOW_DECAY: np.nan_to_num(1.5 * np.exp(-ages / SLOW_DECAY_TIME)),
    }


def _encode_recency_ranks(run_starts: np.ndarray) -> np.ndarray:
    return 1.5 * RECENCY_RANK_DECAY ** (np.arange(len(run_starts)) - run_starts)


@dataclass
class _CellChunk:
    """Cells of one column. Each array is [cells], and a scalar applies to all of them."""

    rows: np.ndarray
    column: tuple[Hashable, str]  # the column's key and its name
    cell_type: CellType
    roles: np.ndarray | int
    values: np.ndarray  # [cells, channels]
    origin: np.ndarray | int = ROW_CELL
    sample_indices: np.ndarray | int = -1


class _BuiltinCellBuilder:
    """Collects cells one column at a time. A parameter `sampled` holds indices into `sample`."""

    def __init__(
        self, extractor: FeatureExtractor, context: EncodingContext, query_rows: QueryRows, sample: SampledRows
    ) -> None:
        self._extractor = extractor
        self._context = context
        self._graph = context.graph
        self._query_rows = query_rows
        self._sample = sample
        self._steps = extractor.steps
        self._time_unit = extractor.profile.time_unit
        self._label_type = CellType.BOOLEAN if extractor.target.is_binary else CellType.NUMBER
        self._correlations = {
            (entry.table, entry.column, entry.equals): entry.correlation for entry in extractor.correlations
        }
        self.table_indices = np.array([step.table_index for step in self._steps])[sample.step_index]
        self._lookup = RowLookup(len(self._graph.schema.tables), sample.query_index, self.table_indices, sample.row_id)

        # A forecast's target has a row of its own, just before its entity's. Other targets are in the query row.
        extra_rows = int(context.visibility.is_forecast)
        # The history cells share one row, which is the last of its context.
        history_rows = int(extractor.history is not None)
        self._batch_rows = np.arange(len(sample.query_index)) + (extra_rows + history_rows) * sample.query_index
        self._batch_rows += extra_rows
        self._row_count = int(self._batch_rows[-1]) + 1 + history_rows
        self._target_rows = self._batch_rows[sample.step_index == 0] - extra_rows
        self._edges = [np.stack([self._target_rows, self._target_rows + extra_rows], 1)]
        self._text_embeddings: list[np.ndarray] = []
        self._chunks: list[_CellChunk] = []

    def add_cells(self, features: np.ndarray, statistics: TargetStatistics, windows: HistoryWindows | None) -> None:
        """Collect the target's cells and each table's in parallel, each in a builder of its own."""

        def build_part(table_index: int | None) -> "_BuiltinCellBuilder":
            part = copy(self)
            part._edges = []
            part._text_embeddings = []
            part._chunks = []
            if table_index is None:
                part.add_target_cells(features, statistics, windows)
            elif table_index == LABEL_TABLE_INDEX:
                part.add_label_cells(np.flatnonzero(self.table_indices == table_index))
            else:
                table = self._graph.schema.tables[table_index]
                part.add_table_cells(table, np.flatnonzero(self.table_indices == table_index))
            return part

        for part in map_parallel(build_part, [None, *np.unique(self.table_indices).tolist()]):
            self._edges += part._edges
            self._text_embeddings += part._text_embeddings
            self._chunks += part._chunks

    def add_target_cells(
        self, features: np.ndarray, statistics: TargetStatistics, windows: HistoryWindows | None
    ) -> None:
        target = self._extractor.target
        rows = self._query_rows
        name = self._context.target_name
        self._add_cells(None, "label", name, self._label_type, Role.TARGET, stack_channels(len(rows), {}))
        time_gaps = np.clip((rows.time - rows.reference_time) / self._time_unit, 0, MAX_AGE)
        self._add_cells(None, "base", name, CellType.NUMBER, Role.BASE_RATE, build_base_rate_values(target, time_gaps))
        if not statistics.binned_means:
            return
        score_values = build_score_values(statistics, features, target)
        if windows:
            score_values[:, AdditiveScoreChannel.LOG_SCALE] = self._add_history_cells(windows, score_values)
        self._add_cells(None, "score", name, CellType.NUMBER, Role.ADDITIVE_SCORE, score_values)
        for index in range(min(len(statistics.binned_means), self._context.config.feature_cells)):
            spec = self._extractor.features[index].spec
            values = build_feature_values(statistics, features, index, target)
            if spec.source == FeatureSource.LABELS:
                self._add_cells(None, index, name, CellType.NUMBER, Role.LABEL_FEATURE, values, index)
            else:
                feature_name = format_feature_name(spec, self._graph.schema, self._graph.target_table)
                self._add_cells(None, index, feature_name, CellType.NUMBER, Role.FEATURE, values, index)

    def add_label_cells(self, sampled: np.ndarray) -> None:
        context = self._context
        columns = {"row": "r.row", "time": "r.time", "label": "r.label"}
        rows = self._graph.gather_rows(context.visibility.label_table, self._sample.row_id[sampled], columns)
        run_starts = self._find_run_starts(sampled)
        query_row_ids = self._query_rows.row_id[self._sample.query_index[sampled]]
        parent_similarity, category_similarity = compute_peer_similarity(
            self._graph, self._extractor.profile, query_row_ids, to_int_array(rows["row"]), run_starts
        )
        channels = {
            **build_label_channels(self._extractor.target, context.encode_labels(rows["label"])),
            **_encode_ages(self._compute_ages(sampled, to_float_array(rows["time"]))),
            LabelChannel.RECENCY_RANK: _encode_recency_ranks(run_starts),
            LabelChannel.PARENT_SIMILARITY: parent_similarity,
            LabelChannel.CATEGORY_SIMILARITY: category_similarity,
        }
        step_indices = self._sample.step_index[sampled]
        roles = Role.OWN_LABEL + np.array([step.tier for step in self._steps])[step_indices]
        values = stack_channels(len(sampled), channels)
        self._add_cells(sampled, "label", context.target_name, self._label_type, roles, values)
        source_tables = np.array([self._steps[step.source_step].table_index for step in self._steps])[step_indices]
        is_linked = roles != Role.RANDOM_LABEL
        self._add_edges(sampled[is_linked], source_tables[is_linked], self._sample.source_row_id[sampled[is_linked]])

    def add_table_cells(self, table: Table, sampled: np.ndarray) -> None:
        steps = self._steps
        step_indices = self._sample.step_index[sampled]
        query_indices = self._sample.query_index[sampled]
        columns_by_step = [step.column_indices if step.table_index == table.index else () for step in steps]
        columns = [column for column in table.columns if any(column.index in indices for indices in columns_by_step)]
        sampled_tables = {step.table_index for step in steps}
        links = [link for link in self._graph.schema.get_links_from(table) if link.parent.index in sampled_tables]
        selected = {"created_at": "r.created_at"}
        selected |= {column.field: build_value_sql(column, "r") for column in columns}
        selected |= {link.field: f"r.{link.field}" for link in links}
        cells = {column.field: column for column in columns}
        row_ids = self._sample.row_id[sampled]
        rows = gather_available_cells(self._graph, table, row_ids, self._query_rows[query_indices], selected, cells)
        for link in links:
            self._add_edges(sampled, link.parent.index, to_int_array(rows[link.field]))

        is_ancestor = np.array([is_ancestor_step(steps, index) for index in range(len(steps))])[step_indices]
        is_event = np.array([step.move == StepMove.CHILDREN for step in steps])[step_indices]
        times = to_float_array(rows["created_at"])
        # A row of `new_rows` with a NULL time is created at its anchor.
        times = np.where(np.isnan(times), self._query_rows.reference_time[query_indices], times)
        ages = self._compute_ages(sampled, times)
        # A query row that is an event or a label has age zero, and already holds the target cell.
        has_row_cell = (is_ancestor | is_event) & ((step_indices > 0) | (self._context.visibility.entity_depth == 0))
        channels = {
            RowChannel.SLOPE: 2 * self._correlations.get((table.index, ROW_CELL, None), 0.0),
            **_encode_ages(ages),
            **self._encode_event_spacing(sampled, times),
        }
        self._add_cells(
            sampled[has_row_cell],
            (table.index, ROW_CELL),
            format_cell_name(table, None),
            CellType.DATETIME,
            np.where(is_ancestor, Role.ANCESTOR, Role.EVENT)[has_row_cell],
            stack_channels(len(sampled), channels)[has_row_cell],
        )

        roles = np.select([is_ancestor, is_event], [Role.ANCESTOR_VALUE, Role.EVENT_VALUE], Role.DISTANT_VALUE)
        for column in columns:
            values = rows[column.field]
            has_cell = np.array([column.index in indices for indices in columns_by_step])[step_indices]
            has_cell &= values.is_valid().to_numpy()
            if has_cell.any():
                values = values.filter(has_cell)
                self._add_value_cells(table, column, sampled[has_cell], values, roles[has_cell], ages[has_cell])

    def build_batch(self, windows: HistoryWindows | None) -> ContextBatch:
        config = self._context.config
        rows = np.concatenate([chunk.rows for chunk in self._chunks])
        order = argsort_integers(rows)
        positions = np.empty(len(rows), np.int64)  # of each chunk's cells in the result
        positions[order] = np.arange(len(rows))
        fields = np.empty((6, len(rows)), np.int32)
        values = np.zeros((len(rows), config.value_width), np.float32)
        column_indices: dict[Hashable, int] = {}
        column_names: list[str] = []
        start = 0
        text_count = 0
        for chunk in self._chunks:
            key, name = chunk.column
            if key not in column_indices:
                column_indices[key] = len(column_names)
                column_names.append(name)
            stop = start + len(chunk.rows)
            is_text = chunk.cell_type is CellType.TEXT
            texts = text_count + np.arange(len(chunk.rows)) if is_text else 0
            chunk_fields = (
                chunk.cell_type,
                column_indices[key],
                chunk.roles,
                texts,
                chunk.sample_indices,
                chunk.origin,
            )
            for field, chunk_field in zip(fields, chunk_fields, strict=True):
                field[start:stop] = chunk_field
            # In attention, one NaN would spread to other rows' contexts.
            finite_values = chunk.values if np.isfinite(chunk.values).all() else np.nan_to_num(chunk.values)
            values[positions[start:stop], : chunk.values.shape[1]] = finite_values
            text_count += is_text * len(chunk.rows)
            start = stop
        types, columns, roles, text_indices, sample_indices, origins = map_parallel(lambda field: field[order], fields)
        row_count = self._row_count
        children, parents = np.concatenate(self._edges).T
        edge_keys = np.sort((children * row_count + parents)[children != parents])
        edge_keys = edge_keys[np.diff(edge_keys, prepend=-1) > 0]

        names = np.zeros((len(column_names), 0), np.float32)
        if config.reads_names:
            schema = self._graph.schema
            names = embed_schema_names(schema, column_names, config.embedder)
            similarities = compute_name_similarities(schema, self._context.target_name, column_names, config)
            is_table_cell = np.isin(roles, TABLE_ROLES)
            values[is_table_cell, ValueChannel.NAME_SIMILARITY] = 2 * similarities[columns[is_table_cell]]
        no_texts = np.zeros((0, names.shape[1] or config.d_text), np.float32)
        is_target = roles == Role.TARGET
        cells = Cells(
            type=types,
            value=values,
            text=text_indices,
            column=columns,
            role=roles,
            masked=is_target,
            row=rows[order],
            context=np.repeat(np.arange(len(self._target_rows)), np.diff(self._target_rows, append=row_count)),
            edges=np.stack(np.divmod(edge_keys, row_count), 1),
            targets=np.flatnonzero(is_target),
            names=names,
            texts=np.concatenate(self._text_embeddings or [no_texts]),
        )
        return ContextBatch(cells, self._sample, sample_indices, origins, windows)

    def _add_history_cells(self, windows: HistoryWindows, score_values: np.ndarray) -> np.ndarray:
        """Add them to the target's column, in a child row of the entity. Returns the logarithm of each row's scale."""
        assert self._extractor.history
        history = build_history_values(windows, self._extractor.target, score_values)
        history_rows = np.append(self._target_rows[1:], self._row_count) - 1
        query_indices, cell_indices = np.nonzero(history.is_present)
        chunk = _CellChunk(
            history_rows[query_indices],
            ("label", self._context.target_name),
            CellType.DATETIME,
            np.array(history.roles)[cell_indices],
            history.values[history.is_present],
            origin=cell_indices,
        )
        self._chunks.append(chunk)
        # The entity is the query row of a forecast, and the first parent of a label table's row.
        entities = np.flatnonzero(self._sample.step_index == len(self._extractor.history.path.parent_links))
        self._edges.append(np.stack([history_rows[self._sample.query_index[entities]], self._batch_rows[entities]], 1))
        return history.log_scales

    def _add_edges(self, sampled: np.ndarray, parent_table: np.ndarray | int, parent_ids: np.ndarray) -> None:
        self._edges.append(self._batch_rows[self._lookup.find_edges(sampled, parent_table, parent_ids)])

    def _add_cells(
        self,
        sampled: np.ndarray | None,
        column_key: Hashable,
        column_name: str,
        cell_type: CellType,
        roles: np.ndarray | int,
        values: np.ndarray,
        origin: int = ROW_CELL,
    ) -> None:
        """Add one cell to each `sampled` row, or to each target's row if `sampled` is None."""
        rows = self._target_rows if sampled is None else self._batch_rows[sampled]
        sample_indices = -1 if sampled is None else sampled
        self._chunks.append(
            _CellChunk(rows, (column_key, column_name), cell_type, roles, values, origin, sample_indices)
        )

    def _add_value_cells(
        self,
        table: Table,
        column: Column,
        sampled: np.ndarray,
        values: pa.ChunkedArray,
        roles: np.ndarray,
        row_ages: np.ndarray,
    ) -> None:
        key = (table.index, column.index)
        name = format_cell_name(table, column.name)
        profile = self._extractor.profile.get_column(*key)
        if profile.kind == ColumnKind.TEXT:
            if column.index in self._extractor.embedded_columns:
                zeros = stack_channels(len(sampled), {})
                self._add_cells(sampled, key, name, CellType.TEXT, roles, zeros, column.index)
                self._text_embeddings.append(self._context.embed_texts(values))
            return
        if profile.kind == ColumnKind.CATEGORY:
            # A value that is not frequent has code -1, which selects the appended default.
            codes = to_int_array(pc.index_in(values, pa.array(profile.frequent_values, values.type)))
            frequencies = np.array([*profile.frequencies, RARE_CATEGORY_FREQUENCY])[codes]
            by_code = [self._correlations.get((*key, value), 0.0) for value in profile.frequent_values]
            correlations = np.array([*by_code, 0.0])[codes]
            z_scores = 1 - 2 * frequencies
            effects = correlations * np.sqrt((1 - frequencies) / frequencies)
        else:
            correlations = np.array(self._correlations.get((*key, None), 0.0))
            if profile.kind == ColumnKind.NUMBER:
                z_scores = profile.scale(to_float_array(values))
            else:
                # A planned date may have a negative age.
                ages = self._compute_ages(sampled, to_float_array(values), -MAX_AGE * column.is_known_at_creation)
                z_scores = np.nan_to_num(np.sign(ages) * np.log1p(np.abs(ages)) / 2) - 1
            effects = z_scores * correlations
        channels = {
            ValueChannel.EFFECT: np.clip(2 * effects, -MAX_EFFECT, MAX_EFFECT),
            **_encode_ages(row_ages),
            ValueChannel.STANDARDIZED_VALUE: z_scores / 2,
            ValueChannel.ABSOLUTE_SLOPE: 2 * np.abs(correlations),
            ValueChannel.IS_CATEGORY: profile.kind == ColumnKind.CATEGORY,
        }
        cell_type = CellType.DATETIME if profile.kind == ColumnKind.DATE else CellType.NUMBER
        self._add_cells(sampled, key, name, cell_type, roles, stack_channels(len(sampled), channels), column.index)

    def _compute_ages(self, sampled: np.ndarray, times: np.ndarray, min_age: float = 0) -> np.ndarray:
        """In time units, with NaN for a row with no time."""
        ages = (self._query_rows.reference_time[self._sample.query_index[sampled]] - times) / self._time_unit
        return np.where(times > MIN_TIMESTAMP, np.clip(ages, min_age, MAX_AGE), np.nan)

    def _find_run_starts(self, sampled: np.ndarray) -> np.ndarray:
        """The rows of one step in one context form a run, newest first. Returns the start index of each row's run."""
        run_keys = self._sample.query_index[sampled] * len(self._steps) + self._sample.step_index[sampled]
        return np.arange(len(run_keys)) - rank_within_runs(run_keys)

    def _encode_event_spacing(self, sampled: np.ndarray, times: np.ndarray) -> ChannelValues:
        run_starts = self._find_run_starts(sampled)
        previous_times = np.roll(times, -1)
        has_previous = np.append(run_starts[1:] == run_starts[:-1], False) & (previous_times > MIN_TIMESTAMP)
        gaps = np.clip((times - previous_times) / self._time_unit, 0, MAX_AGE)
        next_times = gaps + (times - self._query_rows.time[self._sample.query_index[sampled]]) / self._time_unit
        return {
            RowChannel.RECENCY_RANK: _encode_recency_ranks(run_starts),
            RowChannel.PREVIOUS_GAP: has_previous * (0.5 + np.log1p(gaps) / 2),
            RowChannel.NEXT_EVENT_TIME: has_previous * 1.5 * np.tanh(next_times - 0.5),
        }


def build_builtin_contexts(
    extractor: FeatureExtractor,
    context: EncodingContext,
    query_rows: QueryRows,
    features: np.ndarray,
    statistics: TargetStatistics,
) -> ContextBatch:
    graph = context.graph

    def sample_rows() -> SampledRows:
        cell_budget = extractor.count_raw_cells(context)
        with graph.workspace.time_stage("sampler"):
            return sample_contexts(
                graph, context.visibility, extractor.steps, cell_budget, query_rows, context.options.seed
            )

    def fetch_windows() -> HistoryWindows | None:
        history = extractor.history
        with graph.workspace.time_stage("history"):
            return history.fetch_windows(context, extractor.profile, query_rows) if history else None

    sample, windows = run_parallel(sample_rows, fetch_windows)
    with graph.workspace.time_stage("cells"):
        builder = _BuiltinCellBuilder(extractor, context, query_rows, sample)
        builder.add_cells(features, statistics, windows)
        return builder.build_batch(windows)
