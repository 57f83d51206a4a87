"""Window statistics of the events that each query row can see."""

import numpy as np

from duckrt.common.sorted_keys import argsort_integers
from duckrt.features.event_buckets import EventBuckets, TotalKey
from duckrt.features.history import compute_prefix_sums
from duckrt.features.specs import UNBOUNDED_WINDOW


class EventWindows:
    """Window sums over `buckets`, as differences of prefix sums.

    `ancestor_ids`, `end_times` and each array of `start_times` are [query rows]. None of these times may split a
    bucket's events, so `bucket_edges` holds either all of them or all the events' times.
    """

    def __init__(
        self,
        buckets: EventBuckets,
        bucket_edges: np.ndarray,
        ancestor_ids: np.ndarray,
        start_times: dict[float, np.ndarray],
        end_times: np.ndarray,
    ) -> None:
        self._buckets = buckets
        self._bucket_ancestor_ids = buckets.key // len(bucket_edges)
        order = argsort_integers(ancestor_ids)  # a search is several times as fast for keys that are nearly sorted

        def find_entries(bucket_indices: np.ndarray | int) -> np.ndarray:
            indices = np.empty(len(order), np.int64)
            indices[order] = np.searchsorted(buckets.key, (ancestor_ids * len(bucket_edges) + bucket_indices)[order])
            return indices

        # Each query row sees the entries in [_start, _end).
        self._start = find_entries(0)
        self._end = find_entries(np.searchsorted(bucket_edges, end_times, "right"))
        self._window_starts = {
            window: find_entries(np.searchsorted(bucket_edges, times, "right")) for window, times in start_times.items()
        }
        self._window_starts[UNBOUNDED_WINDOW] = self._start
        self._prefix_sums: dict[TotalKey, tuple[np.ndarray, np.ndarray]] = {}  # [entries + 1], and that at `_end`

    def sum_window(self, total: TotalKey, window: float) -> np.ndarray:
        if total not in self._prefix_sums:
            prefix_sums = compute_prefix_sums(self._buckets.totals[total])
            self._prefix_sums[total] = (prefix_sums, prefix_sums[self._end])
        prefix_sums, end_sums = self._prefix_sums[total]
        return (end_sums - prefix_sums[self._window_starts[window]]).astype(np.float64)

    def find_first_times(self) -> np.ndarray:
        return self._take_visible(self._buckets.first_time, self._start, np.nan)

    def find_last_times(self) -> np.ndarray:
        return self._take_visible(self._buckets.last_time, self._end - 1, np.nan)

    def find_last_ids(self) -> np.ndarray:
        """Return the id of each query row's latest visible event, or -1."""
        return self._take_visible(self._accumulate_maximum(self._buckets.last_id), self._end - 1, -1)

    def _accumulate_maximum(self, values: np.ndarray) -> np.ndarray:
        """Return the running maximum of `values` [entries] within each ancestor. No value is negative."""
        offsets = self._bucket_ancestor_ids * (values.max(initial=0) + 1)
        return np.maximum.accumulate(offsets + values) - offsets

    def _take_visible(self, values: np.ndarray, indices: np.ndarray, missing: float) -> np.ndarray:
        """Return `values[indices]`, with `missing` for a query row that sees no entry."""
        return np.append(values, missing)[np.where(self._start < self._end, indices, -1)]
