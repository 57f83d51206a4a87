"""Random in-place augmentations of a training batch."""

from collections.abc import Sequence

import numpy as np

from duckrt.model.cells import Cells, CellType
from duckrt.model.channels import (
    TABLE_ROLES,
    AdditiveScoreChannel,
    BaseRateChannel,
    FeatureChannel,
    LabelChannel,
    Role,
    RowChannel,
    ValueChannel,
)
from duckrt.model.examples import Examples

_FEATURE_TASK_CHANNELS = [FeatureChannel.STRENGTH, FeatureChannel.SLOPE, FeatureChannel.LOG_PRIOR]
_AGE_CHANNELS = [RowChannel.LOG_AGE, RowChannel.FAST_DECAY, RowChannel.SLOW_DECAY]
_TABLE_TASK_CHANNELS = [*_AGE_CHANNELS, RowChannel.SLOPE]
_VALUE_TASK_CHANNELS = [*_AGE_CHANNELS, ValueChannel.ABSOLUTE_SLOPE, ValueChannel.IS_CATEGORY]
# The channels whose values are equal or similar in all contexts of a task.
_TASK_CHANNELS: dict[Role, Sequence[int]] = {
    Role.BASE_RATE: [
        BaseRateChannel.BASELINE,
        BaseRateChannel.P10,
        BaseRateChannel.MEDIAN,
        BaseRateChannel.P90,
        BaseRateChannel.POSITIVE_RATE,
        BaseRateChannel.SAMPLE_SIZE,
    ],
    Role.ADDITIVE_SCORE: [AdditiveScoreChannel.EXPLAINED_VARIANCE, AdditiveScoreChannel.SAMPLE_SIZE],
    Role.FEATURE: _FEATURE_TASK_CHANNELS,
    Role.LABEL_FEATURE: _FEATURE_TASK_CHANNELS,
    **dict.fromkeys((Role.ANCESTOR, Role.EVENT), _TABLE_TASK_CHANNELS),
    **dict.fromkeys((Role.ANCESTOR_VALUE, Role.EVENT_VALUE, Role.DISTANT_VALUE), _VALUE_TASK_CHANNELS),
}
_SIMILARITY_CHANNELS = np.array([LabelChannel.PARENT_SIMILARITY, LabelChannel.CATEGORY_SIMILARITY])


def add_task_noise(cells: Cells, standard_deviation: float, rng: np.random.Generator) -> None:
    """Add Gaussian noise to the channels that are constant within a task, so that the model cannot memorize tasks."""
    for role, channels in _TASK_CHANNELS.items():
        indices = np.flatnonzero(cells.role == role)
        cells.value[indices[:, None], channels] += rng.normal(0, standard_deviation, (len(indices), len(channels)))


def drop_table_cells(examples: Examples, fraction: float, rng: np.random.Generator) -> None:
    """Remove the events and column values of `fraction` of the contexts whose target is their label.

    Panels have none, so the model would otherwise tell them from mined tasks, and learn different rules for the two.
    """
    cells = examples.cells
    is_selected = (rng.random(len(cells)) < fraction) & (cells.role[cells.targets] == Role.TARGET)
    is_droppable = np.isin(cells.role, TABLE_ROLES) & (cells.role != Role.ANCESTOR)
    examples.cells = cells.filter_cells(~(is_droppable & is_selected[cells.context[cells.row]]))


def add_peer_interaction_effects(examples: Examples, fraction: float, rng: np.random.Generator) -> np.ndarray:
    """In `fraction` of the contexts with numeric peer labels, give the target and its similar peers a shared effect.

    Only raw cells reveal this effect, and mined tasks contain it too rarely for a small model to learn it.
    Returns whether each context got one.
    """
    cells = examples.cells
    context_count = len(examples)
    cell_contexts = cells.context[cells.row]  # [cells]
    is_peer_label = (cells.role == Role.PEER_LABEL) & (cells.type == CellType.NUMBER)
    peer_cells = np.flatnonzero(is_peer_label & (rng.random(context_count) < fraction)[cell_contexts])  # [peers]
    peer_contexts = cell_contexts[peer_cells]
    peer_labels = cells.value[peer_cells, LabelChannel.VALUE]
    is_similar = rng.random(len(peer_cells)) < rng.uniform(0.15, 0.5, context_count)[peer_contexts]

    # Each of these is [contexts].
    peer_counts = np.maximum(np.bincount(peer_contexts, minlength=context_count), 1)
    similar_fractions = np.bincount(peer_contexts, is_similar, context_count) / peer_counts
    peer_means = np.bincount(peer_contexts, peer_labels, context_count) / peer_counts
    effects = rng.normal(0, 1.2, context_count)
    residual_scales = np.where(similar_fractions > 0, rng.uniform(0.2, 1, context_count), 1)
    similarity_channels = _SIMILARITY_CHANNELS[rng.integers(len(_SIMILARITY_CHANNELS), size=context_count)]

    # Centered, so that the mean of the peers' labels still agrees with the feature cells.
    similarities = is_similar - similar_fractions[peer_contexts]
    peer_shrinkage = (residual_scales[peer_contexts] - 1) * (peer_labels - peer_means[peer_contexts])
    cells.value[peer_cells, LabelChannel.VALUE] += peer_shrinkage + effects[peer_contexts] * similarities
    cells.value[peer_cells, similarity_channels[peer_contexts]] = 2 * similarities
    target_shrinkage = (residual_scales - 1) * (examples.label - peer_means)
    examples.label += target_shrinkage + effects * (1 - similar_fractions) * (similar_fractions > 0)
    return similar_fractions > 0
