"""Each cell's effect on the transformer's output, from one backward pass.

The effect is the change in the cell's token times the gradient at the midpoint of that change: integrated gradients
with a single step. Occluding each column in turn would cost one forward pass for each column.
"""

import numpy as np
import torch

from duckrt.common import progress
from duckrt.common.parallel import map_slices
from duckrt.heads.backbone import Backbone
from duckrt.model.cells import Cells
from duckrt.model.inference import get_max_batch_cells
from duckrt.model.threads import apply_thread_limit


def _compute_batch_effects(backbone: Backbone, cells: Cells, baseline: Cells, gradients: np.ndarray) -> np.ndarray:
    model = backbone.model
    plan = model.plan_attention(cells)
    with torch.no_grad():
        tokens = model.embed_cells(cells, plan.cell_indices)
        baseline_tokens = model.embed_cells(baseline, plan.cell_indices)
    midpoint = ((baseline_tokens + tokens) / 2).requires_grad_()
    with torch.enable_grad():
        # Without checkpointing, a large model's activations for one long context take gigabytes.
        states = model.transform_tokens(
            midpoint, plan, backbone.workspace.check_cancelled, checkpoint_blocks=model.config.is_large
        )
        states = model.scale_states(states, cells)
        (token_gradients,) = torch.autograd.grad(states, midpoint, torch.from_numpy(gradients).float().to(model.device))
    effects = np.zeros(len(cells.type))
    effects[plan.cell_indices] = (token_gradients * (tokens - baseline_tokens)).sum(1).cpu().numpy()
    if model.config.shortcut:
        shortcut_change = (model.build_shortcut(cells) - model.build_shortcut(baseline)).cpu().numpy()
        is_shortcut = cells.role == model.config.shortcut
        effects[is_shortcut] += (gradients * shortcut_change).sum(1)[cells.context[cells.row[is_shortcut]]]
    return effects


def compute_cell_effects(backbone: Backbone, cells: Cells, baseline: Cells, gradients: np.ndarray) -> np.ndarray:
    """[cells]. `gradients`, [contexts, d_model], is the gradient of each score with respect to its target state."""
    batch_size = max(int(get_max_batch_cells(backbone.model) / cells.context_sizes.mean()), 1)
    contexts = np.arange(len(cells))

    def compute_effects(rows: slice) -> np.ndarray:
        apply_thread_limit()
        batch = contexts[rows]
        effects = _compute_batch_effects(backbone, cells.take(batch), baseline.take(batch), gradients[batch])
        progress.add_completed(len(batch))
        return effects

    with backbone.workspace.time_stage("gradients"):
        if backbone.model.config.is_large:  # concurrent batches would multiply the memory of its activations
            batches = [slice(start, start + batch_size) for start in range(0, len(cells), batch_size)]
            return np.concatenate(list(map(compute_effects, batches)))
        return np.concatenate(map_slices(compute_effects, len(cells), batch_size))
