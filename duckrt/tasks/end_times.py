"""Predicts an end time, given that it has not come by the end of the data.

The estimator learns from rows that have ended, so its durations hold for the rows that end within the observed range.
The other rows form an exponential tail. The mixture of the two is then truncated at each row's age.
"""

from dataclasses import dataclass

import numpy as np

from duckrt.common.timestamps import MAX_TIMESTAMP, MICROS_PER_DAY
from duckrt.tasks.censoring import LabelDelays

# Times after the latest row were observed, not planned, if they stop abruptly: at a constant rate, their last
# quarter holds 25% of them, and if they taper linearly, 6%.
FINAL_PERIOD_FRACTION = 0.25
MIN_FINAL_PERIOD_DENSITY = 0.13
MIN_FINAL_PERIOD_COUNT = 3
MIN_TAIL_FRACTION = 1e-4  # so that a row older than every known duration still has a distribution
_POINT_LEVELS = (np.arange(100) + 0.5) / 100
_POINT_HAZARDS = -np.log1p(-_POINT_LEVELS)  # cumulative


def find_observation_end(end_times: np.ndarray, latest_time: int, now: int) -> int:
    """Return the time up to which `end_times` were recorded. `latest_time` is that of the latest row."""
    offsets = end_times[(end_times > latest_time) & (end_times <= now)] - latest_time
    final_count = (offsets > (1 - FINAL_PERIOD_FRACTION) * offsets.max(initial=0)).sum()
    is_abrupt = final_count >= max(MIN_FINAL_PERIOD_DENSITY * len(offsets), MIN_FINAL_PERIOD_COUNT)
    return latest_time + int(offsets.max()) if is_abrupt else latest_time


@dataclass(frozen=True)
class DurationTail:
    """The durations that are too long to have been observed. All are in days."""

    fraction: float
    start: float
    mean_excess: float

    @classmethod
    def fit(cls, delays: LabelDelays, end_time: int) -> "DurationTail":
        """The tail holds the mature rows that are still open, and ends at the mean rate of all rows."""
        exists = delays.row_times <= end_time
        is_open = delays.available_times > end_time
        durations = (np.minimum(delays.available_times, end_time) - delays.row_times) / MICROS_PER_DAY
        is_mature = exists & (delays.row_times <= (delays.find_maturity_time(end_time) or MAX_TIMESTAMP))
        is_tail = is_mature & is_open
        return cls(
            fraction=max(is_tail.sum() / max(is_mature.sum(), 1), MIN_TAIL_FRACTION),
            start=min(durations[is_tail].mean() if is_tail.any() else np.inf, durations[~is_open].max(initial=0)),
            mean_excess=durations[exists].sum() / max((~is_open).sum(), 1),
        )

    def condition_on_ages(
        self, columns: dict[str, np.ndarray], ages: np.ndarray, level: float
    ) -> dict[str, np.ndarray]:
        """Return a regression's `columns` (durations with coverage `level`), given that each exceeds its age."""
        levels = {"lower": (1 - level) / 2, "median": 0.5, "upper": (1 + level) / 2}
        knots = np.column_stack([np.zeros(len(ages)), *(np.maximum(columns[name], 0) for name in levels)])
        knot_hazards = -np.log1p(-np.array([0, *levels.values()]))
        segments = np.minimum(np.searchsorted(knot_hazards, _POINT_HAZARDS), len(levels)) - 1
        positions = (_POINT_HAZARDS - knot_hazards[segments]) / np.diff(knot_hazards)[segments]
        own_points = knots[:, segments] + positions * np.diff(knots)[:, segments]  # [rows, points]
        tail_points = np.maximum(ages, self.start)[:, None] + self.mean_excess * _POINT_HAZARDS
        tail_survival = np.exp(-np.maximum(ages - self.start, 0) / max(self.mean_excess, np.finfo(float).eps))
        tail_weights = np.maximum(self.fraction * tail_survival, MIN_TAIL_FRACTION)[:, None] * np.ones(
            len(_POINT_LEVELS)
        )
        points = np.hstack([own_points, tail_points])
        weights = np.hstack([(1 - self.fraction) * (own_points > ages[:, None]), tail_weights])
        weights /= weights.sum(1, keepdims=True)
        order = np.argsort(points, 1, kind="stable")
        sorted_points = np.take_along_axis(points, order, 1)
        cumulative_weights = np.cumsum(np.take_along_axis(weights, order, 1), 1)
        quantiles = {
            name: sorted_points[np.arange(len(ages)), (cumulative_weights >= quantile).argmax(1)]
            for name, quantile in levels.items()
        }
        return {"prediction": (points * weights).sum(1), **quantiles}
