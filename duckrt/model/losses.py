"""The training losses of the built-in model, for pretraining and fine-tuning."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from duckrt.model.cells import CellType
from duckrt.model.channels import MEDIAN_INDEX, QUANTILE_LEVELS, AdditiveScoreChannel, Role, encode_sample_size
from duckrt.model.examples import Examples, MaskedExamples
from duckrt.model.transformer import RelationalTransformer

# The weight of the additive model rises from 0 to 1 between these counts of training labels.
MIN_PRIOR_LABEL_COUNT = 450
MAX_PRIOR_LABEL_COUNT = 5000
# A binary target has at least this weight from this count on, as its own history ranks rows worse than features do.
MIN_BINARY_PRIOR_WEIGHT = 0.2
MIN_BINARY_PRIOR_LABEL_COUNT = 20

# MAE scores the median, and the extreme quantiles have small pinball losses, so both get more weight.
QUANTILE_WEIGHTS = np.array([1.5, 1, 1, 1, 3, 1, 1, 1, 1.5, 2, 2]) / 5
MIN_WEIGHTED_SCALE = 0.15  # smaller scales are mostly those of series of zeros, which would dominate the loss


def compute_losses(model: RelationalTransformer, examples: Examples, prior_weight: float = 0.0) -> Tensor:
    """Return the weighted loss of each context, [B].

    The loss is cross-entropy for a boolean target, pinball loss for a number and Huber loss for a datetime or text.
    `prior_weight` scales a penalty on the distance from the additive model's prediction.
    """

    def to_tensor(array: np.ndarray) -> Tensor:
        return torch.as_tensor(array, dtype=torch.float32, device=model.device)

    cells = examples.cells
    states = model(cells)  # [B, d_model]
    labels = to_tensor(examples.label)  # [B]
    levels = to_tensor(QUANTILE_LEVELS)
    target_types = cells.type[cells.targets]  # [B]

    logits = model.decode(states, CellType.BOOLEAN)[:, 0]  # [B]
    quantiles = model.decode(states, CellType.NUMBER)  # [B, levels]
    cross_entropy = F.binary_cross_entropy_with_logits(logits, labels.clamp(0, 1), reduction="none")
    residuals = labels[:, None] - quantiles
    pinball = torch.maximum(levels * residuals, (levels - 1) * residuals) @ to_tensor(QUANTILE_WEIGHTS)

    additive = model.build_shortcut(cells)  # [B, d_model]
    # A steady series has small errors on the scale that all entities share.
    pinball = pinball * additive[:, AdditiveScoreChannel.LOG_SCALE].exp().clamp(min=MIN_WEIGHTED_SCALE).rsqrt()

    if prior_weight:
        # With many labels, the transformer's correction is mostly bias from its pretraining tasks.
        additive_logits = 2 * additive[:, AdditiveScoreChannel.SCORE]
        additive_medians = additive[:, AdditiveScoreChannel.MEDIAN]
        penalty_weights = prior_weight * to_tensor(_compute_additive_weights(examples))
        logit_penalty = F.smooth_l1_loss(logits, additive_logits, reduction="none")
        median_penalty = F.smooth_l1_loss(quantiles[:, MEDIAN_INDEX], additive_medians, reduction="none")
        cross_entropy = cross_entropy + penalty_weights * logit_penalty
        pinball = pinball + 2 * penalty_weights * median_penalty

    losses_by_type = {
        CellType.BOOLEAN: cross_entropy,
        CellType.NUMBER: pinball,
        CellType.DATETIME: F.huber_loss(model.decode(states, CellType.DATETIME)[:, 0], labels, reduction="none"),
    }
    masked_losses = [loss * to_tensor(target_types == cell_type) for cell_type, loss in losses_by_type.items()]
    losses = torch.stack(masked_losses).sum(0)

    if isinstance(examples, MaskedExamples):
        text_contexts = torch.as_tensor(np.flatnonzero(target_types == CellType.TEXT), device=model.device)
        decoded = model.decode(states[text_contexts], CellType.TEXT)  # [text targets, d_text]
        text_losses = F.huber_loss(decoded, to_tensor(examples.embeddings), reduction="none").sum(1)
        losses = losses.index_add(0, text_contexts, text_losses)
    return to_tensor(examples.weight) * losses


def _compute_additive_weights(examples: Examples) -> np.ndarray:
    """Return the reliability of the additive model in each context, [B], from 0 to 1.

    It is 0 where a number's history cells, or a planted effect, hold what the additive model cannot read.
    """
    cells = examples.cells
    cell_contexts = cells.context[cells.row]  # [N]
    is_additive = cells.role == Role.ADDITIVE_SCORE
    lower = encode_sample_size(MIN_PRIOR_LABEL_COUNT)
    upper = encode_sample_size(MAX_PRIOR_LABEL_COUNT)
    sample_sizes = cells.value[is_additive, AdditiveScoreChannel.SAMPLE_SIZE]

    weights = np.zeros(len(cells), np.float32)
    weights[cell_contexts[is_additive]] = np.clip((sample_sizes - lower) / (upper - lower), 0, 1)
    is_binary = cells.type[cells.targets] == CellType.BOOLEAN
    with_labels = cell_contexts[is_additive][sample_sizes > encode_sample_size(MIN_BINARY_PRIOR_LABEL_COUNT)]
    weights[with_labels] = np.maximum(weights[with_labels], MIN_BINARY_PRIOR_WEIGHT * is_binary[with_labels])
    with_history = cell_contexts[cells.role == Role.HISTORY_LEVEL]
    weights[with_history] *= is_binary[with_history]
    if isinstance(examples, MaskedExamples):
        weights[examples.has_planted_effect] = 0
    return weights
