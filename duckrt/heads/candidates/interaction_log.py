"""(owner, candidate) interactions, in the order in which they became visible. Each query row reads a prefix.

An owner is the entity that an interaction belongs to, such as the customer of an order. Throughout, `visible_counts`
holds the length of each row's prefix, and ages are in units of `time_unit`.
"""

from dataclasses import dataclass, field
from enum import IntEnum

import numpy as np
from scipy import sparse

from duckrt.common.compute_once import OnceCache, once_property
from duckrt.common.ragged import compute_offsets, concatenate_ranges
from duckrt.common.sorted_keys import find_run_starts, find_sorted, pack_keys, select_top_k, unpack_keys
from duckrt.graph.query_rows import QueryRows
from duckrt.heads.candidates.cooccurrence import NEIGHBOR_COUNT, compute_neighbor_similarities

MAX_AGE = 1e4
MAX_WINDOW_MICROS = 2**61  # keeps an unbounded window within int64
SLOW_DECAY_AGE = 4  # the age at which an interaction counts half
OCCASION_DECAY_RATE = 0.6  # halvings for each later occasion of the same owner
OCCASION_WEIGHT = 0.2
MAX_POPULARITY_INTERACTIONS = 100_000
# Prefix lengths are rounded down, so that rows with different cutoff times share cached results.
POPULARITY_PREFIX_BITS = 7  # an error below 1%
COOCCURRENCE_PREFIX_LENGTHS = np.unique(np.append(0, 1.25 ** np.arange(100)).astype(np.int64))


class HistoryColumn(IntEnum):
    FAST_DECAY_COUNT = 0
    SLOW_DECAY_COUNT = 1
    OCCASION_DECAY_COUNT = 2
    RECENCY = 3
    MEAN_GAP = 4


_EMPTY_HISTORY = np.array([[0, 0, 0, np.nan, np.nan]], np.float32)


@dataclass
class InteractionHistory:
    """Statistics of the latest interactions of each row's owner, by candidate."""

    keys: np.ndarray  # sorted (row, candidate)
    values: np.ndarray  # [keys, HistoryColumn]

    @property
    def weights(self) -> np.ndarray:
        """[keys]: the score by which candidates are generated."""
        occasion_counts = self.values[:, HistoryColumn.OCCASION_DECAY_COUNT]
        return self.values[:, HistoryColumn.SLOW_DECAY_COUNT] + OCCASION_WEIGHT * occasion_counts

    def select_top(self, k: int) -> np.ndarray:
        """Indices into `keys` of each row's `k` highest weights."""
        return select_top_k(unpack_keys(self.keys)[0], self.weights, k)

    def look_up(self, keys: np.ndarray) -> np.ndarray:
        """[keys, HistoryColumn], including pairs with no interactions."""
        return np.concatenate([self.values, _EMPTY_HISTORY])[find_sorted(self.keys, keys)]


@dataclass
class InteractionLog:
    """All arrays are [interactions]."""

    owner: np.ndarray  # -1 for none
    visible_owner: np.ndarray  # as other rows may read it: -1 unless the owner existed at `time`
    candidate: np.ndarray
    time: np.ndarray  # non-decreasing
    label_id: np.ndarray | None  # None if the interactions are events, not labels
    candidate_count: int
    time_unit: float
    _similarities_cache: OnceCache[int, sparse.csr_array] = field(default_factory=OnceCache, init=False)
    _popularity_cache: OnceCache[tuple[int, int], np.ndarray] = field(default_factory=OnceCache, init=False)

    def count_visible(self, rows: QueryRows) -> np.ndarray:
        if self.label_id is None:
            return np.searchsorted(self.time, rows.cutoff_time, "right")
        return np.searchsorted(self.label_id, rows.visible_label_count)

    def count_by_owner(self, owners: np.ndarray, visible_counts: np.ndarray) -> np.ndarray:
        starts, ends = self._find_owner_ranges(owners, visible_counts)
        return ends - starts

    def count_by_pair(self, owners: np.ndarray, candidates: np.ndarray, visible_counts: np.ndarray) -> np.ndarray:
        pair_keys, pair_index = self._pair_index
        pair_ids = find_sorted(pair_keys, pack_keys(owners, candidates))
        is_found = (pair_ids >= 0) & (owners >= 0)
        starts = np.searchsorted(pair_index, pack_keys(pair_ids[is_found], 0))
        ends = np.searchsorted(pair_index, pack_keys(pair_ids[is_found], visible_counts[is_found]))
        counts = np.zeros(len(owners))
        counts[is_found] = ends - starts
        return counts

    def compute_history(
        self, owners: np.ndarray, visible_counts: np.ndarray, reference_times: np.ndarray, max_length: int
    ) -> InteractionHistory:
        """Aggregate the latest `max_length` visible interactions of each row's owner."""
        starts, ends = self._find_owner_ranges(owners, visible_counts)
        lengths = np.minimum(ends - starts, max_length)
        if not lengths.any():
            return InteractionHistory(np.zeros(0, np.int64), np.zeros((0, len(HistoryColumn)), np.float32))
        rows = np.repeat(np.arange(len(owners)), lengths)
        positions = concatenate_ranges(ends - lengths, lengths)  # in `_owner_index`
        _, interactions = unpack_keys(self._owner_index[positions])
        keys = pack_keys(rows, self.candidate[interactions])
        order = np.argsort(keys, kind="stable")
        ages = self._compute_ages(reference_times[rows], interactions)[order]
        later_occasions = (self._occasion_numbers[ends[rows] - 1] - self._occasion_numbers[positions])[order]

        run_starts = find_run_starts(keys[order])
        run_lengths = np.diff(run_starts, append=len(keys))
        decayed_counts = [
            np.add.reduceat(np.exp2(-ages), run_starts),
            np.add.reduceat(1 / (1 + ages / SLOW_DECAY_AGE), run_starts),
            np.add.reduceat(np.exp2(-OCCASION_DECAY_RATE * later_occasions), run_starts),
        ]
        recency = ages[run_starts + run_lengths - 1]
        mean_gap = np.where(run_lengths > 1, (ages[run_starts] - recency) / np.maximum(run_lengths - 1, 1), np.nan)
        values = np.column_stack([*decayed_counts, recency, mean_gap])
        return InteractionHistory(keys[order][run_starts], values.astype(np.float32))

    def compute_global_shares(
        self, candidates: np.ndarray, visible_counts: np.ndarray, windows: tuple[float, ...]
    ) -> np.ndarray:
        """[pairs, windows]: the candidate's share of all interactions in windows that end at the last visible one."""
        if not len(self.time):
            return np.zeros((len(candidates), len(windows)), np.float32)
        # Rows with the same cutoff time repeat the same lookups.
        lookups, inverse = np.unique(pack_keys(visible_counts, candidates), return_inverse=True)
        visible_counts, candidates = unpack_keys(lookups)
        ends = np.searchsorted(self._candidate_index, pack_keys(candidates, visible_counts))
        shares = []
        for window in windows:
            start_times = self.time[visible_counts - 1] - int(min(window * self.time_unit, MAX_WINDOW_MICROS))
            window_starts = np.minimum(np.searchsorted(self.time, start_times, "right"), visible_counts)
            starts = np.searchsorted(self._candidate_index, pack_keys(candidates, window_starts))
            shares.append((ends - starts) / (visible_counts - window_starts + 1))
        return np.column_stack(shares).astype(np.float32)[inverse]

    def compute_global_recency(
        self, candidates: np.ndarray, visible_counts: np.ndarray, reference_times: np.ndarray
    ) -> np.ndarray:
        """[pairs]: the age of the candidate's last interaction with any owner, or NaN."""
        if not len(self.time):
            return np.full(len(candidates), np.nan)
        lookups, inverse = np.unique(pack_keys(visible_counts, candidates), return_inverse=True)
        lookup_counts, lookup_candidates = unpack_keys(lookups)
        ends = np.searchsorted(self._candidate_index, pack_keys(lookup_candidates, lookup_counts))[inverse]
        last_candidates, last_interactions = unpack_keys(self._candidate_index[ends - 1])
        ages = self._compute_ages(reference_times, last_interactions)
        return np.where((ends > 0) & (last_candidates == candidates), ages, np.nan)

    def select_popular(self, visible_counts: np.ndarray, k: int) -> tuple[np.ndarray, np.ndarray]:
        """Return (rows, candidates): up to `k` candidates for each row, by descending recent popularity."""
        step = 2 ** np.maximum(np.log2(visible_counts + 1).astype(np.int64) - POPULARITY_PREFIX_BITS, 0)
        prefix_lengths, groups = np.unique(visible_counts // step * step, return_inverse=True)
        rankings = [self._get_popular(length, k) for length in prefix_lengths.tolist()]
        sizes = np.array([len(ranking) for ranking in rankings])
        indices = concatenate_ranges(compute_offsets(sizes)[groups], sizes[groups])
        return np.repeat(np.arange(len(visible_counts)), sizes[groups]), np.concatenate(rankings)[indices]

    def compute_cooccurrence(
        self, history: InteractionHistory, visible_counts: np.ndarray, grid_stride: int
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return sorted (row, candidate) keys, and each candidate's weighted similarity to the row's `history`.

        The similarities are those of a prefix whose length is in every `grid_stride`-th entry of the grid.
        """
        top = history.select_top(NEIGHBOR_COUNT)
        rows, candidates = unpack_keys(history.keys[top])
        weights = np.sqrt(history.weights[top], dtype=np.float64)
        weights /= np.sqrt(np.bincount(rows))[rows]
        grid = COOCCURRENCE_PREFIX_LENGTHS[::grid_stride]
        prefix_lengths = grid[np.searchsorted(grid, visible_counts, "right") - 1][rows]
        scores = sparse.csr_array((len(visible_counts), self.candidate_count))
        for length in np.unique(prefix_lengths).tolist():
            in_group = prefix_lengths == length
            profiles = sparse.csr_array((weights[in_group], (rows[in_group], candidates[in_group])), scores.shape)
            scores += profiles @ self._get_similarities(length)
        scores.sort_indices()
        score_rows = np.repeat(np.arange(len(visible_counts)), np.diff(scores.indptr))
        return pack_keys(score_rows, scores.indices), scores.data

    @once_property
    def _owner_index(self) -> np.ndarray:
        """Sorted (owner, interaction) keys."""
        return np.sort(pack_keys(self.owner, np.arange(len(self.owner)))[self.owner >= 0])

    @once_property
    def _candidate_index(self) -> np.ndarray:
        """Sorted (candidate, interaction) keys."""
        return np.sort(pack_keys(self.candidate, np.arange(len(self.candidate))))

    @once_property
    def _pair_index(self) -> tuple[np.ndarray, np.ndarray]:
        """The distinct (owner, candidate) keys, and sorted (index into those, interaction) keys."""
        pair_keys, pair_ids = np.unique(pack_keys(self.owner, self.candidate), return_inverse=True)
        return pair_keys, np.sort(pack_keys(pair_ids, np.arange(len(pair_ids))))

    @once_property
    def _occasion_numbers(self) -> np.ndarray:
        """A counter along `_owner_index` that increases at each new occasion: a label, or an event timestamp."""
        _, interactions = unpack_keys(self._owner_index)
        occasions = (self.time if self.label_id is None else self.label_id)[interactions]
        return np.cumsum(np.diff(occasions, prepend=occasions[:1]) != 0)

    def _find_owner_ranges(self, owners: np.ndarray, visible_counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        starts = np.searchsorted(self._owner_index, pack_keys(owners, 0))
        ends = np.searchsorted(self._owner_index, pack_keys(owners, visible_counts))
        return starts, ends

    def _compute_ages(self, reference_times: np.ndarray, interactions: np.ndarray) -> np.ndarray:
        return np.clip((reference_times - self.time[interactions]) / self.time_unit, 0, MAX_AGE)

    def _get_popular(self, prefix_length: int, k: int) -> np.ndarray:
        return self._popularity_cache.get_or_compute(
            (prefix_length, k), lambda: self._rank_by_popularity(prefix_length, k)
        )

    def _rank_by_popularity(self, prefix_length: int, k: int) -> np.ndarray:
        recent = slice(max(prefix_length - MAX_POPULARITY_INTERACTIONS, 0), prefix_length)
        ages = (self.time[recent][-1:] - self.time[recent]) / self.time_unit
        popularity = np.bincount(self.candidate[recent], (1 + ages) ** -2.0)
        min_popularity = np.partition(popularity, -k)[-k] if len(popularity) > k else 0
        top = np.flatnonzero((popularity >= min_popularity) & (popularity > 0))
        return top[np.argsort(-popularity[top], kind="stable")[:k]]

    def _get_similarities(self, prefix_length: int) -> sparse.csr_array:
        prefix = slice(prefix_length)
        return self._similarities_cache.get_or_compute(
            prefix_length,
            lambda: compute_neighbor_similarities(
                self.visible_owner[prefix], self.candidate[prefix], self.candidate_count
            ),
        )
