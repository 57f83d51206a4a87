"""Runs the model over any number of contexts, in batches with a bounded cell count."""

from collections.abc import Callable, Iterator

import numpy as np
import torch

from duckrt.model.cells import Cells
from duckrt.model.transformer import RelationalTransformer

# Cells × d_model in one batch. A CPU is fastest while the activations of a layer fit in its cache.
CPU_BATCH_ELEMENTS = 2**20
GPU_BATCH_ELEMENTS = 2**24


def get_max_batch_cells(model: RelationalTransformer) -> int:
    """Return the maximum number of cells in one batch on the model's device."""
    element_count = CPU_BATCH_ELEMENTS if model.device.type == "cpu" else GPU_BATCH_ELEMENTS
    return element_count // model.config.d_model


def compute_target_states(
    model: RelationalTransformer,
    cells: Cells,
    on_batch: Callable[[int], None] = lambda completed_count: None,
    on_step: Callable[[], None] = lambda: None,
) -> np.ndarray:
    """Return the final state of each context's target cell, [B, d_model] float32.

    `on_batch` receives the number of completed contexts after each batch. `on_step` runs at least once for each
    layer, because one batch of a large model takes many seconds. Either callback can raise to cancel.
    """
    with torch.inference_mode():
        # The states stay on the device, so that the CPU plans the next batch while an accelerator runs this one.
        states = torch.empty((len(cells), model.config.d_model), dtype=torch.float32, device=model.device)
        for start, stop in _iter_batch_ranges(cells.context_sizes, get_max_batch_cells(model)):
            batch = cells if stop - start == len(cells) else cells.take(np.arange(start, stop))
            states[start:stop] = model(batch, on_step)
            on_batch(stop)
        return states.cpu().numpy()


def _iter_batch_ranges(context_sizes: np.ndarray, max_cell_count: int) -> Iterator[tuple[int, int]]:
    """Yield ranges of contexts with at most `max_cell_count` cells. A larger context is a batch of its own."""
    cell_ends = np.cumsum(context_sizes)
    start = 0
    while start < len(context_sizes):
        cell_start = cell_ends[start] - context_sizes[start]
        stop = max(int(np.searchsorted(cell_ends, cell_start + max_cell_count, side="right")), start + 1)
        yield start, stop
        start = stop
