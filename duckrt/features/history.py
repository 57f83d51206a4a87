"""Window statistics over the labels that each query row can see."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from duckrt.common.cycles import YEAR
from duckrt.features.feature_sql import FIXED_POINT_RESOLUTION
from duckrt.features.specs import RECENT_LABEL_COUNT, UNBOUNDED_WINDOW, Statistic
from duckrt.graph.nodes import to_float_array

LABEL_DECAY = 0.7  # the weight of a label relative to the next one
MAX_YEAR_AGO_LOOKBACK = 56  # labels
YEAR_AGO_TOLERANCE = 0.6  # time units


@dataclass
class RowHistory:
    """`rows` sorted by ancestor, and for each query row the visible range [start, end) of them."""

    rows: pa.Table
    start: np.ndarray  # [query rows]
    end: np.ndarray  # [query rows]

    def take_visible(self, values: np.ndarray, indices: np.ndarray) -> np.ndarray:
        """Return `values[indices]`, with NaN where an index is outside its query row's range."""
        is_visible = (indices >= self.start) & (indices < self.end)
        return np.append(values, np.nan)[np.where(is_visible, indices, -1)]


def compute_prefix_sums(values: np.ndarray) -> np.ndarray:
    return np.concatenate([[0], np.cumsum(values, dtype=np.int64)])


class LabelWindows:
    """Statistics of the standardized `labels`, which are aligned with `history.rows`."""

    def __init__(self, history: RowHistory, labels: np.ndarray) -> None:
        self._history = history
        self._labels = labels
        self._times = to_float_array(history.rows["time"])
        self._prefix_sums = compute_prefix_sums(np.round(labels * FIXED_POINT_RESOLUTION).astype(np.int64))
        self._lags = np.arange(RECENT_LABEL_COUNT)[:, None]
        self._recent = history.take_visible(labels, history.end - 1 - self._lags)  # [lags, query rows]
        self._sorted_recent = np.sort(self._recent, 0)  # NaN last
        self._recent_counts = np.isfinite(self._recent).sum(0)

    def compute_mean(self, window: float) -> np.ndarray:
        """The mean of the last `window` labels."""
        history = self._history
        is_unbounded = window == UNBOUNDED_WINDOW
        start = history.start if is_unbounded else np.maximum(history.start, history.end - int(window))
        counts = history.end - start
        sums = (self._prefix_sums[history.end] - self._prefix_sums[start]) / FIXED_POINT_RESOLUTION
        # Labels are centered, so one pseudo-row shrinks a short history towards the global mean.
        return np.where(counts > 0, sums / (counts + is_unbounded), np.nan)

    def compute_recent_statistic(self, statistic: str) -> np.ndarray:
        """A statistic of the last RECENT_LABEL_COUNT labels."""
        counts = self._recent_counts
        match statistic:
            case Statistic.MEDIAN:
                return (self._take_ranked((counts - 1) // 2) + self._take_ranked(counts // 2)) / 2
            case Statistic.MINIMUM:
                return self._sorted_recent[0]
            case Statistic.MAXIMUM:
                return self._take_ranked(counts - 1)
            case Statistic.STD:
                deviations = self._recent - np.nansum(self._recent, 0) / counts  # np.nanstd warns if there are none
                return np.sqrt(np.nansum(deviations**2, 0) / counts)
            case Statistic.DECAYED_MEAN:
                weights = LABEL_DECAY**self._lags * np.isfinite(self._recent)
                return np.nansum(self._recent * weights, 0) / weights.sum(0)
        raise ValueError(f"'{statistic}' is not a statistic of labels")

    def find_last_times(self) -> np.ndarray:
        return self._history.take_visible(self._times, self._history.end - 1)

    def find_year_ago_labels(self, times: np.ndarray, time_unit: float) -> np.ndarray:
        """Return the label nearest to one year before `times`, or NaN if none is within YEAR_AGO_TOLERANCE."""
        history = self._history
        lags = np.arange(min(int(YEAR / time_unit) + 1, MAX_YEAR_AGO_LOOKBACK))[:, None]
        label_times = history.take_visible(self._times, history.end - 1 - lags)
        distances = np.nan_to_num(np.abs(label_times - (times - YEAR)), nan=np.inf)
        nearest = history.take_visible(self._labels, history.end - 1 - distances.argmin(0))
        return np.where(distances.min(0) <= time_unit * YEAR_AGO_TOLERANCE, nearest, np.nan)

    def _take_ranked(self, ranks: np.ndarray) -> np.ndarray:
        return np.take_along_axis(self._sorted_recent, np.maximum(ranks, 0)[None], 0)[0]
