"""Draws the (entity, origin, target window) triples that the series model is trained on."""

import numpy as np

from duckrt.tasks.series_panel import SeriesPanel, SeriesRows

MAX_TRAIN_ROWS = 40_000
MAX_ORIGINS = 12_000  # (entity, origin) pairs of a multi-step fit, which bounds the cost of relational features
HALF_LIFE_FRACTION = 0.25  # of the history, so that even its first cycle keeps a sixteenth of the latest one's weight
MIN_HALF_LIFE = 12  # windows


def sample_training_rows(panel: SeriesPanel, is_eligible: np.ndarray, seed: int) -> tuple[SeriesRows, np.ndarray]:
    """Return the rows, and weights that complete the sample's preference for recent windows.

    `is_eligible` [entities, windows] marks the entities that are in the population at the start of each window.
    """
    generator = np.random.default_rng(abs(seed))
    window_count = panel.window_count
    step_count = panel.step_count
    has_label = np.isfinite(panel.values)
    label_counts = np.cumsum(np.pad(has_label, ((0, 0), (1, step_count))), 1)
    has_later_label = label_counts[:, step_count:][:, :window_count] > label_counts[:, :window_count]
    has_history = np.arange(window_count) >= min(1, window_count - 1)
    entities, origins = np.nonzero(is_eligible & has_later_label & has_history)

    # Priority sampling: a kept pair's weight is raised to the threshold, which makes weighted sums unbiased.
    weights = 0.5 ** ((window_count - origins) / max(HALF_LIFE_FRACTION * window_count, MIN_HALF_LIFE))
    priorities = weights / (1 - generator.random(len(weights)))
    max_origin_count = max(MAX_ORIGINS, MAX_TRAIN_ROWS // 2 // step_count)
    threshold = np.sort(priorities)[-max_origin_count - 1] if len(weights) > max_origin_count else 0.0
    kept = np.flatnonzero(priorities > threshold)

    targets = origins[kept, None] + np.arange(step_count)  # [pairs, steps]
    is_labeled = np.pad(has_label, ((0, 0), (0, step_count)))[entities[kept, None], targets]
    pair_indices, step_indices = np.nonzero(
        is_labeled & (generator.random(targets.shape) * is_labeled.sum() < MAX_TRAIN_ROWS)
    )
    pairs = kept[pair_indices]
    rows = SeriesRows(entities[pairs], origins[pairs], origins[pairs] + step_indices)
    return rows, np.maximum(weights[pairs], threshold)
