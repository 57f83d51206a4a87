"""Runs the transformer for an estimator, with progress reporting and cancellation."""

import threading
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from duckrt.common import progress
from duckrt.common.model_options import ModelOptions
from duckrt.common.parallel import map_slices
from duckrt.common.workspace import Workspace
from duckrt.model.cells import Cells, CellType
from duckrt.model.checkpoints import load_model
from duckrt.model.threads import apply_thread_limit

if TYPE_CHECKING:
    from duckrt.model.transformer import RelationalTransformer

_accelerator_lock = threading.Lock()  # one batch fills an accelerator, and concurrent ones would multiply its memory


@dataclass
class Backbone:
    model: "RelationalTransformer"
    workspace: Workspace

    @classmethod
    def load(cls, options: ModelOptions, checkpoint_task: str, workspace: Workspace) -> "Backbone":
        return cls(load_model(options.model, checkpoint_task, options.device, options.precision), workspace)

    def compute_states(self, cells: Cells) -> np.ndarray:
        """[contexts, width]: the final state of each target cell."""
        from duckrt.model.inference import get_max_batch_cells  # imports torch

        with self.workspace.time_stage("model"):
            if self.model.device.type != "cpu":
                with _accelerator_lock:
                    return self._compute_chunk_states(cells)
            # Each chunk is about one batch of the model.
            chunk_size = max(get_max_batch_cells(self.model) // int(cells.context_sizes.max(initial=1)), 1)
            indices = np.arange(len(cells))
            chunks = map_slices(
                lambda rows: self._compute_chunk_states(cells.take(indices[rows])), len(cells), chunk_size
            )
            return np.concatenate(chunks)

    def _compute_chunk_states(self, cells: Cells) -> np.ndarray:
        from duckrt.model.inference import compute_target_states

        reported_count = 0

        def report_progress(completed_count: int) -> None:
            nonlocal reported_count
            progress.add_completed(completed_count - reported_count)
            reported_count = completed_count

        apply_thread_limit()
        return compute_target_states(self.model, cells, report_progress, self.workspace.check_cancelled)

    def decode(self, states: np.ndarray, uses_boolean_decoder: bool) -> np.ndarray:
        """Return [rows, 1] logits, or the number decoder's outputs in ascending order.

        Those are [rows, quantiles] standardized labels for the built-in model, and [rows, 1] z-scores for RT-J.
        """
        import torch

        apply_thread_limit()
        cell_type = CellType.BOOLEAN if uses_boolean_decoder else CellType.NUMBER
        with torch.inference_mode():
            outputs = self.model.decode(torch.from_numpy(states).to(self.model.device), cell_type)
        return np.sort(outputs.cpu().double().numpy(), 1)
