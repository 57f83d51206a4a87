"""Masks a column value in some contexts, so that the model also learns to predict numbers, datetimes and text."""

from dataclasses import replace

import numpy as np

from duckrt.model.cells import CellType
from duckrt.model.channels import Role, ValueChannel
from duckrt.model.examples import Examples, MaskedExamples

MASKABLE_ROLES = (Role.ANCESTOR_VALUE, Role.EVENT_VALUE, Role.DISTANT_VALUE)
# Nearly all column values are numbers, so the other types are oversampled.
SAMPLING_WEIGHTS = {CellType.NUMBER: 1, CellType.DATETIME: 10, CellType.TEXT: 100}
MASKED_LOSS_WEIGHT = 0.5


def mask_values(examples: Examples, max_context_count: int, rng: np.random.Generator) -> MaskedExamples:
    """Return `examples` with a masked column value as the target of up to `max_context_count` contexts."""
    cells = examples.cells
    cell_contexts = cells.context[cells.row]  # [cells]
    candidates = np.flatnonzero(np.isin(cells.role, MASKABLE_ROLES))
    type_weights = np.array([SAMPLING_WEIGHTS.get(cell_type, 1) for cell_type in CellType])
    # Weighted sampling without replacement: take the smallest exponential keys.
    sampling_keys = rng.exponential(1 / type_weights[cells.type[candidates]])
    sampled_cells = candidates[np.argsort(sampling_keys)[:max_context_count]]
    contexts, first_indices = np.unique(cell_contexts[sampled_cells], return_index=True)
    masked_cells = sampled_cells[first_indices]  # one for each of `contexts`

    targets = cells.targets.copy()
    targets[contexts] = masked_cells
    is_masked = cells.masked.copy()
    is_masked[masked_cells] = True
    labels = examples.label.copy()
    labels[contexts] = 2 * cells.value[masked_cells, ValueChannel.STANDARDIZED_VALUE]  # the channel holds half
    weights = examples.weight.copy()
    weights[contexts] = MASKED_LOSS_WEIGHT
    text_cells = masked_cells[cells.type[masked_cells] == CellType.TEXT]
    text_embeddings = cells.texts[cells.text[text_cells]]

    # The additive score predicts the original label, and the model's shortcut would add it to the new target.
    is_stale_score = (cells.role == Role.ADDITIVE_SCORE) & np.isin(cell_contexts, contexts)
    values = np.where(is_stale_score[:, None], np.float32(0), cells.value)
    new_cells = replace(cells, targets=targets, masked=is_masked, value=values)
    return MaskedExamples(new_cells, labels, weights, text_embeddings)
