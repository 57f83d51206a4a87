"""Chooses the label times at which fits end, so that rows with many different cutoff times share few fits.

A row's fit is the last one that ends by its cutoff time. The choice reads only the labels before that time, so neither
later labels nor the other query rows can change it.
"""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from duckrt.common.timestamps import MAX_TIMESTAMP
from duckrt.common.workspace import Workspace
from duckrt.tasks.label_tables import LabelTable

# A fit ends after each of these numbers of distinct label times.
_FIT_GRID = np.unique(np.concatenate([np.arange(25), 24 * 1.3 ** np.arange(80)]).astype(np.int64))

# Between two of them, a fit also ends at each of this many steps by which the labels' distribution has shifted.
DRIFT_STEP_COUNT = 8
LABEL_BUCKET_COUNT = 8
MIN_CHI_SQUARED = 30  # a p-value of 0.0001 for continuous labels, and of at most 0.01 for any
MIN_DIVERGENCE = 0.05  # chi-squared for each label, as for a shift of 0.22 standard deviations
MAX_REFERENCE_LABELS = 20_000


def find_fit_cutoff_times(workspace: Workspace, label_table: LabelTable, cutoff_times: np.ndarray) -> np.ndarray:
    """Return the time of the last label in the fit for each of `cutoff_times`. `label_table` is in time order."""
    if not len(cutoff_times):
        return cutoff_times
    distinct_times = np.concatenate([[-MAX_TIMESTAMP], np.unique(label_table.available_times)])
    label_counts = label_table.count_available(distinct_times)  # indexed by the number of distinct times
    time_counts = np.searchsorted(distinct_times[1:], cutoff_times, "right")
    labels = workspace.fetch_arrow(f"SELECT label FROM {label_table.name} ORDER BY id")["label"]
    is_list = pa.types.is_nested(labels.type)  # lists are not tested for drift
    ranks = np.zeros(len(labels)) if is_list else pc.rank(labels, tiebreaker="dense").to_numpy()

    fit_ends = [_FIT_GRID]
    for index in np.unique(np.searchsorted(_FIT_GRID, time_counts, "right") - 1):
        steps = np.linspace(_FIT_GRID[index], _FIT_GRID[index + 1], DRIFT_STEP_COUNT, endpoint=False).astype(np.int64)
        last_end = steps[0]
        for step in steps[(steps > last_end) & (steps < len(label_counts))]:
            if _has_drifted(ranks[: label_counts[last_end]], ranks[label_counts[last_end] : label_counts[step]]):
                fit_ends.append(np.array([step]))
                last_end = step
    grid = np.unique(np.concatenate(fit_ends))
    return distinct_times[grid[np.searchsorted(grid, time_counts, "right") - 1]]


def _has_drifted(fitted_ranks: np.ndarray, new_ranks: np.ndarray) -> bool:
    """A two-sample chi-squared test on quantile buckets, which also requires the difference to be large."""
    if not len(new_ranks):
        return False
    reference = fitted_ranks[:: len(fitted_ranks) // MAX_REFERENCE_LABELS + 1]
    edges = np.unique(np.quantile(reference, np.arange(1, LABEL_BUCKET_COUNT) / LABEL_BUCKET_COUNT, method="lower"))
    # A label that equals an edge is counted apart from both its neighbours, so that a rare class on either side shows.
    buckets = [
        np.searchsorted(edges, ranks) + np.searchsorted(edges, ranks, "right") for ranks in (reference, new_ranks)
    ]
    counts = np.array([np.bincount(each, minlength=2 * len(edges) + 1) for each in buckets])  # [2, buckets]
    shares = counts / counts.sum(1, keepdims=True)
    divergence = np.sum((shares[0] - shares[1]) ** 2 / np.maximum(counts.sum(0), 1)) * counts.sum()
    effective_count = len(reference) * len(new_ranks) / counts.sum()
    return bool(divergence >= MIN_DIVERGENCE and divergence * effective_count >= MIN_CHI_SQUARED)
