"""Updates the probability of a row's outcome by the fact that the row is still open.

If won deals close sooner than lost ones, a deal that has been open for long is less likely to be won than it was at its
creation. The update is Bayes' rule, with the delays of each outcome taken from the mature rows.
"""

from dataclasses import dataclass

import numpy as np

from duckrt.tasks.censoring import LabelDelays
from duckrt.tasks.query import DECISION_PROBABILITY

# If fewer of the recent rows have closed than this fraction of those expected to, their outcomes were withheld.
MIN_CLOSED_RATIO = 0.5


@dataclass(frozen=True)
class OutcomeDelays:
    """The sorted delays of the mature rows of each class, in microseconds."""

    positive: np.ndarray
    negative: np.ndarray
    end_time: int  # of the latest row or label; other tables may run further

    @classmethod
    def fit(cls, rows: LabelDelays, cutoff_time: int) -> "OutcomeDelays | None":
        """Return None if being open at `cutoff_time` says nothing about a binary label."""
        maturity_time = rows.find_maturity_time(cutoff_time)
        if maturity_time is None:
            return None
        is_closed = rows.available_times <= cutoff_time
        end_time = int(max(rows.row_times[rows.row_times <= cutoff_time][-1], rows.available_times[is_closed].max()))
        is_mature = rows.row_times <= maturity_time
        delays = rows.available_times - rows.row_times
        recent_ages = end_time - rows.row_times[~is_mature & (rows.row_times <= end_time)]
        expected_count = np.searchsorted(np.sort(delays[is_mature & is_closed]), recent_ages).sum() / is_mature.sum()
        if (is_closed & ~is_mature).sum() < MIN_CLOSED_RATIO * expected_count:
            return None
        positive, negative = (np.sort(delays[is_mature & is_closed & (rows.labels == label)]) for label in (1, 0))
        return cls(positive, negative, end_time)

    def condition_on_open(
        self, columns: dict[str, np.ndarray], row_times: np.ndarray, is_open: np.ndarray
    ) -> dict[str, np.ndarray]:
        """Return the result `columns`, updated where a row `is_open` at `end_time`. Each array is [rows]."""
        ages = self.end_time - row_times
        prior = columns["probability"]
        # The pseudo-count leaves a row that is older than every known delay at its first probability.
        pseudo_fraction = 1 / (len(self.positive) + len(self.negative))
        positive, negative = (
            1 - np.searchsorted(delays, ages, "right") / len(delays) + pseudo_fraction
            for delays in (self.positive, self.negative)
        )
        posterior = np.where(is_open, prior * positive / (prior * positive + (1 - prior) * negative), prior)
        decisions = np.ma.masked_array(posterior >= DECISION_PROBABILITY, np.isnan(posterior), np.int64)
        return {"prediction": decisions, "probability": posterior}
