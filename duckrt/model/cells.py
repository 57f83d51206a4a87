"""A batch of contexts in the transformer's input format: flat arrays with no padding."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import IntEnum
from functools import cached_property
from typing import NamedTuple

import numpy as np

from duckrt.common.ragged import compute_offsets, concatenate_ranges

_CELL_FIELDS = ("type", "value", "text", "column", "role", "masked", "row")


class CellType(IntEnum):
    NUMBER = 0
    TEXT = 1
    DATETIME = 2
    BOOLEAN = 3


class _ContextIndex(NamedTuple):
    """The range of cells, rows and edges that belongs to each context."""

    cell_offsets: np.ndarray  # [B + 1]
    row_offsets: np.ndarray  # [B + 1]
    edge_offsets: np.ndarray  # [B + 1] into `edge_order`
    edge_order: np.ndarray  # [E] the permutation that sorts the edges by context


@dataclass
class Cells:
    """N cells in R rows in B contexts. Cells are sorted by row, and rows by context.

    A database row that two contexts share is two rows here. A row can have no cells.
    """

    type: np.ndarray  # [N] CellType
    value: np.ndarray  # [N, value_width] float32; unused by text cells and masked cells
    text: np.ndarray  # [N] index into `texts`; used only by text cells
    column: np.ndarray  # [N] index into `names`; cells of one context and column attend to each other
    role: np.ndarray  # [N] Role; unused by a model with no role embeddings
    masked: np.ndarray  # [N] bool
    row: np.ndarray  # [N] index of the cell's row
    context: np.ndarray  # [R] index of the row's context
    edges: np.ndarray  # [E, 2] distinct (child row, parent row) pairs, both in one context
    targets: np.ndarray  # [B] index of each context's target cell
    names: np.ndarray  # [columns, d_text] float32 embeddings of column names, of width 0 if they are not read
    texts: np.ndarray  # [strings, d_text] float32 embeddings of cell text

    def __len__(self) -> int:
        return len(self.targets)

    @property
    def context_sizes(self) -> np.ndarray:
        """[B] the number of cells in each context."""
        return np.diff(self._index.cell_offsets)

    @property
    def has_text(self) -> np.ndarray:
        """[N] whether the model reads the cell's text."""
        return (self.type == CellType.TEXT.value) & ~self.masked

    def take(self, contexts: np.ndarray | Sequence[int]) -> "Cells":
        """Return these contexts, in this order, with only the names and texts that they use.

        The first call builds an index, so `row`, `context` and `edges` must not change after it.
        """
        context_indices = np.asarray(contexts, dtype=np.int64)
        cell_starts, cell_counts = _select_ranges(self._index.cell_offsets, context_indices)
        row_starts, row_counts = _select_ranges(self._index.row_offsets, context_indices)
        edge_starts, edge_counts = _select_ranges(self._index.edge_offsets, context_indices)
        cell_indices = concatenate_ranges(cell_starts, cell_counts)
        edge_indices = self._index.edge_order[concatenate_ranges(edge_starts, edge_counts)]
        cell_shifts = compute_offsets(cell_counts) - cell_starts
        row_shifts = compute_offsets(row_counts) - row_starts

        names, column = _compact_table(self.names, self.column[cell_indices])
        result = Cells(
            type=self.type[cell_indices],
            value=self.value.take(cell_indices, axis=0),
            text=np.zeros(len(cell_indices), np.int64),
            column=column,
            role=self.role[cell_indices],
            masked=self.masked[cell_indices],
            row=self.row[cell_indices] + np.repeat(row_shifts, cell_counts),
            context=np.repeat(np.arange(len(context_indices)), row_counts),
            edges=self.edges[edge_indices] + np.repeat(row_shifts, edge_counts)[:, None],
            targets=self.targets[context_indices] + cell_shifts,
            names=names,
            texts=self.texts,
        )
        has_text = result.has_text
        result.texts, result.text[has_text] = _compact_table(self.texts, self.text[cell_indices[has_text]])
        return result

    def filter_cells(self, is_kept: np.ndarray) -> "Cells":
        """Return the same contexts and rows with only the cells in `is_kept` [N], which must include the targets."""
        arrays = {name: getattr(self, name)[is_kept] for name in _CELL_FIELDS}
        return replace(self, **arrays, targets=np.cumsum(is_kept)[self.targets] - 1)

    @staticmethod
    def concatenate(parts: Sequence["Cells"]) -> "Cells":
        """Return the contexts of one or more batches, in order, with only the names and texts that they use."""

        def concatenate_values(field: str) -> np.ndarray:
            return np.concatenate([getattr(part, field) for part in parts])

        def concatenate_indices(field: str, indexed_field: str) -> np.ndarray:
            offsets = compute_offsets(np.array([len(getattr(part, indexed_field)) for part in parts]))
            indices = [getattr(part, field).astype(np.int64) for part in parts]
            return np.concatenate([index + offset for index, offset in zip(indices, offsets, strict=True)])

        result = Cells(
            type=concatenate_values("type"),
            value=concatenate_values("value"),
            text=concatenate_indices("text", indexed_field="texts"),
            column=concatenate_indices("column", indexed_field="names"),
            role=concatenate_values("role"),
            masked=concatenate_values("masked"),
            row=concatenate_indices("row", indexed_field="context"),
            context=concatenate_indices("context", indexed_field="targets"),
            edges=concatenate_indices("edges", indexed_field="context"),
            targets=concatenate_indices("targets", indexed_field="type"),
            names=concatenate_values("names"),
            texts=concatenate_values("texts"),
        )
        # Equal embeddings are not merged: two columns can share one, and must not attend to each other.
        result.names, result.column = _compact_table(result.names, result.column)
        has_text = result.has_text
        result.texts, result.text[has_text] = _compact_table(result.texts, result.text[has_text])
        result.text[~has_text] = 0
        return result

    @cached_property
    def _index(self) -> _ContextIndex:
        boundaries = np.arange(len(self) + 1)
        row_offsets = np.searchsorted(self.context, boundaries)
        edge_contexts = self.context[self.edges[:, 0]]
        edge_order = np.argsort(edge_contexts, kind="stable")
        return _ContextIndex(
            cell_offsets=np.searchsorted(self.row, row_offsets),
            row_offsets=row_offsets,
            edge_offsets=np.searchsorted(edge_contexts[edge_order], boundaries),
            edge_order=edge_order,
        )


def _select_ranges(offsets: np.ndarray, indices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the start and length of the range offsets[i] to offsets[i + 1], for each i in `indices`."""
    starts = offsets[:-1][indices]
    return starts, offsets[1:][indices] - starts


def _compact_table(table: np.ndarray, indices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the rows of `table` that `indices` references, and `indices` renumbered for those rows."""
    used_indices, renumbered = np.unique(indices, return_inverse=True)
    return table[used_indices], renumbered
