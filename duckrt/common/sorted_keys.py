"""Packs pairs of integers into sortable int64 keys, and searches and groups sorted arrays."""

import numpy as np

LOW_BITS = 32


def pack_keys(high: np.ndarray | int, low: np.ndarray | int) -> np.ndarray:
    """Return int64 keys that sort by `high`, then by `low`. `low` must be in [0, 2**LOW_BITS)."""
    return (np.asarray(high, np.int64) << LOW_BITS) + low


def unpack_keys(keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the `high` and `low` parts of keys from `pack_keys`."""
    return keys >> LOW_BITS, keys & (2**LOW_BITS - 1)


def find_run_starts(sorted_values: np.ndarray) -> np.ndarray:
    """Return the index at which each run of equal values starts."""
    return np.flatnonzero(np.diff(sorted_values, prepend=sorted_values[:1] - 1))


def sort_unique(keys: np.ndarray) -> np.ndarray:
    """Return the sorted distinct `keys`. np.unique hashes integers, which is several times slower than sorting."""
    sorted_keys = np.sort(keys)
    return sorted_keys[find_run_starts(sorted_keys)]


def factorize(keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return `np.unique(keys, return_inverse=True)` for int64 `keys`, several times as fast."""
    if not len(keys):
        return keys, keys
    min_key = int(keys.min())
    key_range = int(keys.max()) - min_key + 1
    if key_range <= 2 * len(keys):  # a lookup table then needs no more memory than a sort
        offsets = keys - min_key
        is_present = np.zeros(key_range, bool)
        is_present[offsets] = True
        return np.flatnonzero(is_present) + min_key, (np.cumsum(is_present) - 1)[offsets]
    order = argsort_integers(keys)
    sorted_keys = keys[order]
    run_starts = find_run_starts(sorted_keys)
    inverse = np.empty(len(keys), np.int64)
    inverse[order] = np.repeat(np.arange(len(run_starts)), np.diff(run_starts, append=len(keys)))
    return sorted_keys[run_starts], inverse


def argsort_integers(keys: np.ndarray) -> np.ndarray:
    """Return a stable argsort of int64 `keys`. Where each key's index fits in its low bits, np.sort is much faster."""
    if not len(keys):
        return np.zeros(0, np.int64)
    index_bits = len(keys).bit_length()
    min_key = int(keys.min())
    if (int(keys.max()) - min_key).bit_length() + index_bits > 63:
        return np.argsort(keys, kind="stable")
    packed = keys - min_key
    packed <<= index_bits
    packed |= np.arange(len(keys))
    packed.sort()
    packed &= 2**index_bits - 1
    return packed


def find_sorted(sorted_keys: np.ndarray, search_keys: np.ndarray) -> np.ndarray:
    """Return the index in `sorted_keys` of each of `search_keys`, or -1 where it is absent."""
    if not len(sorted_keys):
        return np.full(len(search_keys), -1)
    indices = np.minimum(np.searchsorted(sorted_keys, search_keys), len(sorted_keys) - 1)
    return np.where(sorted_keys[indices] == search_keys, indices, -1)


def rank_within_runs(sorted_values: np.ndarray) -> np.ndarray:
    """Number the elements 0, 1, ... within each run of equal values."""
    run_starts = find_run_starts(sorted_values)
    run_lengths = np.diff(run_starts, append=len(sorted_values))
    return np.arange(len(sorted_values)) - np.repeat(run_starts, run_lengths)


def _to_descending_key(scores: np.ndarray) -> np.ndarray:
    """Map `scores` to integers in [0, 2**32) that ascend as the float32 scores descend."""
    normalized = scores.astype(np.float32) + np.float32(0)  # turns -0.0 into 0.0
    bits = normalized.view(np.int32).astype(np.int64)
    return np.where(bits < 0, bits + 2**LOW_BITS, 2 ** (LOW_BITS - 1) - 1 - bits)


def select_top_k(group_ids: np.ndarray, scores: np.ndarray, k: int) -> np.ndarray:
    """Return the indices of each group's `k` highest scores, ordered by group and then by descending score.

    `group_ids` and `scores` have the same length. Ties keep their input order.
    """
    order = np.argsort(pack_keys(group_ids, _to_descending_key(scores)), kind="stable")
    return order[rank_within_runs(group_ids[order]) < k]
