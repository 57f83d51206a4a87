"""What each history cell holds, in the label's own unit, for rt_context and rt_explain."""

from dataclasses import dataclass

import numpy as np

from duckrt.common.cycles import CYCLE_NAMES
from duckrt.encoding.history_values import (
    MAX_CYCLES,
    MIN_LAG_COUNT,
    SLOT_EDGES,
    SLOTS_PER_CELL,
    HistoryWindows,
    estimate_labels,
    list_cycle_distances,
)
from duckrt.features.series.peer_index import list_cycle_lengths
from duckrt.features.series.smoothing import divide
from duckrt.features.target import TargetDistribution


@dataclass
class HistoryCellDescription:
    text: str
    labels: np.ndarray  # [rows, slots]: the entity's own labels or their means, from the latest back; NaN if unknown

    def format_labels(self, rows: np.ndarray) -> list[str]:
        """List the labels of each of `rows`, up to its oldest known one."""
        texts = np.where(np.isnan(self.labels[rows]), "NULL", np.char.mod("%.4g", self.labels[rows]))
        known_counts = (np.isfinite(self.labels[rows]) * np.arange(1, texts.shape[1] + 1)).max(1, initial=1)
        return [", ".join(row[:count]) for row, count in zip(texts.tolist(), known_counts.tolist(), strict=True)]


def describe_history_cells(windows: HistoryWindows, target: TargetDistribution) -> list[HistoryCellDescription]:
    """Return one description for each cell of `build_history_values`, in its order."""
    own = np.pad(windows.own, ((0, 0), (0, MIN_LAG_COUNT + 1)), constant_values=np.nan)
    recent = own[:, :MIN_LAG_COUNT]
    sums, counts = (
        np.add.reduceat(each, SLOT_EDGES[:-1], 1) for each in (np.nan_to_num(recent), 1.0 * np.isfinite(recent))
    )
    slot_means = divide(sums, counts)
    levels = np.where(np.isfinite(own).any(1), estimate_labels(windows.own, target), np.nan)
    descriptions = [
        HistoryCellDescription("recent level", levels[:, None]),
        HistoryCellDescription(f"last {SLOTS_PER_CELL} windows", slot_means[:, :SLOTS_PER_CELL]),
        HistoryCellDescription(
            f"means of windows {SLOTS_PER_CELL + 1} to {MIN_LAG_COUNT}", slot_means[:, SLOTS_PER_CELL:]
        ),
    ]
    for cycle_length in list_cycle_lengths(windows.window_length):
        period = min(CYCLE_NAMES, key=lambda period: abs(period - cycle_length * windows.window_length))
        steps = windows.steps[:, None]
        lags = list_cycle_distances(cycle_length, steps, MAX_CYCLES) - steps
        labels = np.take_along_axis(own, lags.clip(max=own.shape[1] - 1), 1)
        descriptions.append(HistoryCellDescription(f"same window in the previous {CYCLE_NAMES[period]}", labels[:, :1]))
        descriptions.append(HistoryCellDescription(f"same window in each earlier {CYCLE_NAMES[period]}", labels))
    return descriptions
