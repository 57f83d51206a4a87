"""Finds the rows whose labels have had time to become available.

Where the delay of a label depends on its value, the labels of recent rows are a biased sample: only the quick
outcomes are known yet.
"""

from dataclasses import dataclass

import numpy as np
from scipy.special import chdtrc

from duckrt.common.subsampling import select_evenly_spaced

MATURE_FRACTION = 0.98  # of the labels that ever become available, this fraction has by the maturity delay
MIN_KEPT_FRACTION = 0.25  # of the available labels, if the delays are about as long as the history
MIN_KEPT_COUNT = 100
MAX_SAMPLED_ROWS = 50_000
MAX_P_VALUE = 0.01  # for the dependence of labels on their delays
_BIN_LEVELS = (0.2, 0.4, 0.6, 0.8, 0.95)


def estimate_resolved_fractions(durations: np.ndarray, is_resolved: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the distinct resolved `durations`, and the Kaplan-Meier estimate of the fraction resolved by each."""
    delays, counts = np.unique(durations[is_resolved], return_counts=True)
    at_risk_counts = len(durations) - np.searchsorted(np.sort(durations), delays)
    return delays, 1 - np.cumprod(1 - counts / at_risk_counts)


def _assign_quantile_bins(values: np.ndarray) -> np.ndarray:
    """Number the bins from 0. A maximum that is a bin edge gets its own bin, so two classes never share one."""
    edges = np.quantile(values, _BIN_LEVELS, method="lower")
    bins = np.searchsorted(edges, values) + ((values == values.max()) & (edges[-1] == values.max()))
    return np.unique(bins, return_inverse=True)[1]


def _are_dependent(first: np.ndarray, second: np.ndarray) -> bool:
    """Pearson's chi-squared test on the quantile bins of two arrays."""
    rows = _assign_quantile_bins(first)
    columns = _assign_quantile_bins(second)
    observed = np.zeros((rows.max() + 1, columns.max() + 1))
    np.add.at(observed, (rows, columns), 1)
    expected = np.outer(observed.sum(1), observed.sum(0)) / len(first)
    degrees_of_freedom = rows.max() * columns.max()
    statistic = ((observed - expected) ** 2 / expected).sum()
    return bool(degrees_of_freedom and chdtrc(degrees_of_freedom, statistic) < MAX_P_VALUE)


@dataclass(frozen=True)
class LabelDelays:
    """Every field is [stored rows], in order of `row_times`."""

    row_times: np.ndarray
    available_times: np.ndarray  # MAX_TIMESTAMP if the label is not available
    labels: np.ndarray  # numbers, or codes of classes; NaN for NULL

    def find_maturity_time(self, cutoff_time: int) -> int | None:
        """Return the time of the latest row whose label is an unbiased sample at `cutoff_time`, or None if all are."""
        row_count = int(np.searchsorted(self.row_times, cutoff_time, "right"))
        indices = select_evenly_spaced(0, row_count, MAX_SAMPLED_ROWS)
        row_times = self.row_times[indices]
        available_times = self.available_times[indices]
        is_resolved = available_times <= cutoff_time
        is_labeled = is_resolved & ~np.isnan(self.labels[indices])
        if is_labeled.sum() <= MIN_KEPT_COUNT:
            return None
        end_time = max(row_times[-1], available_times[is_resolved].max())
        durations = np.minimum(available_times, end_time) - row_times
        delays, fractions = estimate_resolved_fractions(durations, is_resolved)
        maturity_delay = delays[np.searchsorted(fractions, MATURE_FRACTION * fractions[-1])]
        labeled_times = row_times[is_labeled]
        min_kept_count = max(MIN_KEPT_COUNT, int(MIN_KEPT_FRACTION * len(labeled_times)))
        maturity_time = max(end_time - maturity_delay, labeled_times[min_kept_count - 1])
        is_mature = is_labeled & (row_times <= maturity_time)
        if maturity_time >= row_times[-1] or not _are_dependent(self.labels[indices][is_mature], durations[is_mature]):
            return None
        return int(maturity_time)
