"""Window statistics of events that become visible at one time, and are placed in windows by another."""

import numpy as np

from duckrt.features.event_buckets import EventBuckets, TotalKey
from duckrt.features.event_windows import EventWindows
from duckrt.features.history import compute_prefix_sums
from duckrt.features.specs import UNBOUNDED_WINDOW


def sum_ranges_above(
    values: np.ndarray, ranks: np.ndarray, starts: np.ndarray, ends: np.ndarray, thresholds: np.ndarray
) -> np.ndarray:
    """For each query i, sum `values[starts[i]:ends[i]]` where `ranks > thresholds[i]`. No rank is negative.

    This is a wavelet matrix: one stable partition for each bit of the ranks, instead of one scan for each query.
    `values` and `ranks` are [rows], and the other arrays and the result are [queries].
    """
    totals = np.zeros(len(starts), np.int64)
    for bit in reversed(range(int(max(ranks.max(initial=0), thresholds.max(initial=0))).bit_length())):
        is_set = (ranks >> bit & 1).astype(bool)
        set_counts = compute_prefix_sums(is_set)
        set_sums = compute_prefix_sums(values * is_set)
        # The rows in a query's range agree with its threshold in all higher bits.
        follows_set = (thresholds >> bit & 1).astype(bool)
        totals += np.where(follows_set, 0, set_sums[ends] - set_sums[starts])
        unset_count = len(ranks) - set_counts[-1]
        starts = np.where(follows_set, unset_count + set_counts[starts], starts - set_counts[starts])
        ends = np.where(follows_set, unset_count + set_counts[ends], ends - set_counts[ends])
        order = np.argsort(is_set, kind="stable")
        values = values[order]
        ranks = ranks[order]
    return totals


class LateEventWindows(EventWindows):
    """Like `EventWindows`, for buckets that also have `window_bucket`, an index into `window_edges`."""

    def __init__(
        self,
        buckets: EventBuckets,
        bucket_edges: np.ndarray,
        ancestor_ids: np.ndarray,
        start_times: dict[float, np.ndarray],
        end_times: np.ndarray,
        window_edges: np.ndarray | None = None,
    ) -> None:
        super().__init__(buckets, bucket_edges, ancestor_ids, {}, end_times)
        self._window_edges = bucket_edges if window_edges is None else window_edges
        self._start_times = start_times

    def sum_window(self, total: TotalKey, window: float) -> np.ndarray:
        if window == UNBOUNDED_WINDOW:
            return super().sum_window(total, window)
        return self.sum_after(total, self._start_times[window])

    def sum_after(self, total: TotalKey, times: np.ndarray) -> np.ndarray:
        """Sum `total` over the visible events that are placed after `times` [query rows], which are window edges."""
        ranks = self._buckets.window_bucket
        assert ranks is not None
        thresholds = np.searchsorted(self._window_edges, times)
        sums = sum_ranges_above(self._buckets.totals[total], ranks, self._start, self._end, thresholds)
        return sums.astype(np.float64)

    def find_first_times(self) -> np.ndarray:
        return self._take_last_in_order(self._buckets.first_time, np.argsort(-self._buckets.first_time), np.nan)

    def find_last_times(self) -> np.ndarray:
        return self._take_last_in_order(self._buckets.last_time, np.argsort(self._buckets.last_time), np.nan)

    def find_last_ids(self) -> np.ndarray:
        buckets = self._buckets
        return self._take_last_in_order(buckets.last_id, np.lexsort((buckets.last_id, buckets.last_time)), -1)

    def _take_last_in_order(self, values: np.ndarray, order: np.ndarray, missing: float) -> np.ndarray:
        """Return `values` [entries] at each query row's visible entry that comes last in the permutation `order`."""
        max_ranks = self._accumulate_maximum(np.argsort(order))
        return self._take_visible(values[order[max_ranks]], self._end - 1, missing)
