"""The result of encoding a batch of query rows, and the edge lookup that both cell builders use."""

from dataclasses import dataclass

import numpy as np

from duckrt.encoding.history_values import HistoryWindows
from duckrt.model.cells import Cells
from duckrt.sampler.builtin import SampledRows

# Values of ContextBatch.origin for cells that hold no column.
ROW_CELL = -1  # represents a row and its timestamp, or a label
IDENTIFIER_CELL = -2  # RT-J's random row identifier
LABEL_TIME_CELL = -3  # RT-J's timestamp of a forecast label

_ROW_ID_BITS = 32


@dataclass
class ContextBatch:
    """Cells, and the source of each."""

    cells: Cells
    sample: SampledRows
    sample_index: np.ndarray  # [cells], the index of the cell's row in `sample`, or -1 if it was not sampled
    origin: np.ndarray  # [cells], the index of its column, feature or history cell, or one of the constants above
    history: HistoryWindows | None = None  # the source of the history cells


class RowLookup:
    """Finds sampled rows by (query index, table index, row id). Table indices run from -1 to `table_count`."""

    def __init__(self, table_count: int, query_index: np.ndarray, table_index: np.ndarray, row_id: np.ndarray) -> None:
        self._table_count = table_count
        self._query_index = query_index
        keys = self._pack_keys(query_index, table_index, row_id)
        self._order = np.argsort(keys)
        self._sorted_keys = keys[self._order]

    def _pack_keys(self, query_index: np.ndarray, table_index: np.ndarray | int, row_id: np.ndarray) -> np.ndarray:
        return ((query_index * (self._table_count + 2) + table_index + 1) << _ROW_ID_BITS) + row_id

    def find_edges(self, children: np.ndarray, parent_table: np.ndarray | int, parent_ids: np.ndarray) -> np.ndarray:
        """Return [edges, 2] (child, parent) indices, for the `children` whose parent is in the same context."""
        keys = self._pack_keys(self._query_index[children], parent_table, parent_ids)
        indices = np.minimum(np.searchsorted(self._sorted_keys, keys), len(self._sorted_keys) - 1)
        is_found = (self._sorted_keys[indices] == keys) & (parent_ids >= 0)
        return np.stack([children[is_found], self._order[indices[is_found]]], 1)
