"""Item-to-item nearest neighbors, by the shrunk cosine similarity of their owner sets."""

import numpy as np
from scipy import sparse

from duckrt.common.sorted_keys import pack_keys, rank_within_runs, select_top_k, sort_unique, unpack_keys

NEIGHBOR_COUNT = 20
# Only the latest interactions are counted. The cost is quadratic in the number for one owner.
MAX_INTERACTIONS = 200_000
MAX_INTERACTIONS_PER_OWNER = 40
COSINE_SHRINKAGE = 5


def _prefilter_top_scores(offsets: np.ndarray, scores: np.ndarray, k: int) -> np.ndarray:
    """Indices of a small superset of the top `k` scores in each segment `offsets[i]:offsets[i + 1]`.

    Split a segment into `k` blocks. The lowest block maximum is then a lower bound on its k-th highest score.
    """
    sizes = np.diff(offsets)
    starts = offsets[:-1][sizes > 0]
    sizes = sizes[sizes > 0]
    block_starts = starts[:, None] + sizes[:, None] * np.arange(k) // k  # [segments, k]
    block_maxima = np.maximum.reduceat(scores, block_starts.ravel()).reshape(-1, k)
    return np.flatnonzero(scores >= np.repeat(block_maxima.min(1), sizes))


def _build_incidence_matrix(owners: np.ndarray, candidates: np.ndarray, candidate_count: int) -> sparse.csr_array:
    """[distinct owners, candidates]: 1 where the candidate is among the owner's latest interactions."""
    latest = np.arange(len(owners))[::-1]
    latest = latest[owners[latest] >= 0]
    by_owner = latest[np.argsort(owners[latest], kind="stable")]
    by_owner = by_owner[rank_within_runs(owners[by_owner]) < MAX_INTERACTIONS_PER_OWNER]
    owner_ids, columns = unpack_keys(sort_unique(pack_keys(owners[by_owner], candidates[by_owner])))
    rows = np.cumsum(rank_within_runs(owner_ids) == 0) - 1
    return sparse.csr_array((np.ones(len(rows)), (rows, columns)), (rows.max(initial=0) + 1, candidate_count))


def compute_neighbor_similarities(owners: np.ndarray, candidates: np.ndarray, candidate_count: int) -> sparse.csr_array:
    """[candidates, candidates], with up to NEIGHBOR_COUNT entries in each row.

    `owners` and `candidates` are [interactions], in time order. Interactions with owner -1 are ignored.
    """
    start = max(len(owners) - MAX_INTERACTIONS, 0)
    incidence = _build_incidence_matrix(owners[start:], candidates[start:], candidate_count)
    counts = incidence.T @ incidence  # symmetric, so its compressed columns can be read as rows
    rows = np.repeat(np.arange(candidate_count), np.diff(counts.indptr))
    columns = counts.indices
    owner_counts = counts.diagonal()
    norms = np.sqrt(owner_counts[rows] * owner_counts[columns])
    similarities = counts.data / (norms + COSINE_SHRINKAGE) * (rows != columns)
    kept = _prefilter_top_scores(counts.indptr, similarities.astype(np.float32), NEIGHBOR_COUNT)
    kept = kept[np.argsort(pack_keys(rows[kept], columns[kept]))]
    kept = kept[select_top_k(rows[kept], similarities[kept], NEIGHBOR_COUNT)]
    return sparse.csr_array((similarities[kept], (rows[kept], columns[kept])), counts.shape)
