"""Attention within groups of cells, without a mask over all pairs of cells.

Groups of similar size are padded to one shape and computed as a batch. On a CPU, small groups use
`SparseAttention` instead.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from duckrt.common.ragged import compute_offsets
from duckrt.model.attention_plan import LayerPlan
from duckrt.model.devices import copy_to_device
from duckrt.model.sparse_attention import SparseAttention

# Above these group sizes, the dense kernel is faster and needs less memory than the sparse products.
MAX_SPARSE_PAIRS = 1024
MAX_SPARSE_KEYS = 256

# The maximum number of keys gathered at once, because a wide parent row is copied for each of its children.
CPU_BUCKET_KEYS = 2**12
GPU_BUCKET_KEYS = 2**15

# Projecting up to this fraction of unused cells is cheaper than gathering the keys.
MAX_UNUSED_KEY_FRACTION = 0.1

SIZE_CLASS_COUNT = 256  # exceeds 2 × log2 of any group size


class CellSelection:
    """The distinct values of `cells`, in increasing order. `positions` maps each entry of `cells` to its rank."""

    def __init__(self, cells: np.ndarray, device: torch.device, max_unused_fraction: float = 0.0) -> None:
        """Other cells are included, up to `max_unused_fraction`, if that gives a prefix, which needs no copy."""
        is_selected = np.bincount(cells) > 0
        self.count = len(is_selected)
        self.positions = cells
        self.indices: Tensor | None = None  # None for a prefix
        if np.count_nonzero(is_selected) < (1 - max_unused_fraction) * len(is_selected):
            self.indices = copy_to_device(np.flatnonzero(is_selected), device)
            self.count = len(self.indices)
            self.positions = (np.cumsum(is_selected) - 1)[cells]

    def gather(self, x: Tensor) -> Tensor:
        return take_prefix(x, self.count) if self.indices is None else x.index_select(0, self.indices)

    def scatter_add(self, x: Tensor, update: Tensor, alpha: float) -> Tensor:
        """Return `x` with alpha × `update` added to the selected cells."""
        if self.indices is None and self.count == len(x):
            return x.add(update, alpha=alpha)
        indices = torch.arange(self.count, device=x.device) if self.indices is None else self.indices
        return x.index_add(0, indices, update.to(x.dtype) * alpha)


def take_prefix(x: Tensor, count: int) -> Tensor:
    return x if count == len(x) else x[:count]  # even a full slice costs a copy in the backward pass


def compute_log_key_counts(key_counts: np.ndarray) -> Tensor:
    """The published model rounds both the count and its logarithm to bfloat16, even when it runs in float32."""
    return torch.from_numpy(key_counts).bfloat16().log().float()


@dataclass
class _Bucket:
    """Groups of similar size, padded to one shape."""

    queries: Tensor  # [groups, max queries]
    keys: Tensor  # [groups, max keys]
    key_mask: Tensor | None  # [groups, 1, 1, max keys], or None if no key is padding
    unpadded_indices: Tensor  # the flat indices into `queries` that are not padding
    output_positions: Tensor  # the values of `queries` at those indices

    def attend(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        output = F.scaled_dot_product_attention(
            _gather_groups(q, self.queries),
            _gather_groups(k, self.keys),
            _gather_groups(v, self.keys),
            self.key_mask,
            scale=1.0,
        )
        return output.transpose(1, 2).flatten(0, 1).index_select(0, self.unpadded_indices)


class AttentionPattern:
    """One layer of the attention plan, as tensors on the model's device."""

    def __init__(self, layer: LayerPlan, head_count: int, device: torch.device) -> None:
        self.output_count = layer.output_count
        self.queries = CellSelection(layer.queries, device)
        self.keys = CellSelection(layer.keys, device, MAX_UNUSED_KEY_FRACTION)
        query_groups = np.empty(self.queries.count, np.int64)
        query_groups[self.queries.positions] = np.repeat(np.arange(len(layer.query_counts)), layer.query_counts)
        self.log_key_counts = compute_log_key_counts(layer.key_counts[query_groups]).to(device)  # [queries]

        query_starts = compute_offsets(layer.query_counts)
        key_starts = compute_offsets(layer.key_counts)
        is_cpu = device.type == "cpu"
        pair_counts = layer.query_counts * layer.key_counts
        is_sparse = is_cpu & (pair_counts <= MAX_SPARSE_PAIRS) & (layer.key_counts <= MAX_SPARSE_KEYS)  # [groups]
        self.sparse: SparseAttention | None = None
        if is_sparse.any():
            sparse_key_counts = (layer.key_counts * is_sparse)[query_groups]
            self.sparse = SparseAttention(
                self.keys.positions, key_starts[query_groups], sparse_key_counts, self.keys.count, head_count
            )

        self.buckets: list[_Bucket] = []
        for groups in _iter_buckets(layer, ~is_sparse, CPU_BUCKET_KEYS if is_cpu else GPU_BUCKET_KEYS):
            queries, is_query = _pad_ranges(self.queries.positions, query_starts[groups], layer.query_counts[groups])
            keys, is_key = _pad_ranges(self.keys.positions, key_starts[groups], layer.key_counts[groups])
            bucket = _Bucket(
                queries=copy_to_device(queries, device),
                keys=copy_to_device(keys, device),
                key_mask=None if is_key.all() else copy_to_device(is_key[:, None, None], device),
                unpadded_indices=copy_to_device(np.flatnonzero(is_query), device),
                output_positions=copy_to_device(queries[is_query], device),
            )
            self.buckets.append(bucket)

    def attend(self, q: Tensor, k: Tensor, v: Tensor, on_step: Callable[[], None]) -> Tensor:
        """Return softmax(q·k) v, with no scaling. Each tensor is [queries or keys, heads, head width]."""
        output = self.sparse.attend(q, k, v) if self.sparse else torch.zeros_like(q)
        if self.buckets and torch.is_grad_enabled():
            positions = torch.cat([bucket.output_positions for bucket in self.buckets])
            return output.index_copy(0, positions, torch.cat([bucket.attend(q, k, v) for bucket in self.buckets]))
        # In place, because small results that outlive large temporaries fragment the heap by gigabytes.
        for bucket in self.buckets:
            output.index_copy_(0, bucket.output_positions, bucket.attend(q, k, v))
            on_step()
        return output


def _gather_groups(x: Tensor, indices: Tensor) -> Tensor:
    """[cells, heads, head width], [groups, length] -> [groups, heads, length, head width]."""
    return x.index_select(0, indices.flatten()).unflatten(0, indices.shape).transpose(1, 2)


def _iter_buckets(layer: LayerPlan, is_included: np.ndarray, max_key_count: int) -> Iterator[np.ndarray]:
    """Yield the included groups in sets whose query and key counts differ by less than a factor of √2."""
    groups = np.flatnonzero(is_included)
    query_classes = np.ceil(2 * np.log2(layer.query_counts[groups]))
    key_classes = np.ceil(2 * np.log2(layer.key_counts[groups]))
    size_classes = query_classes * SIZE_CLASS_COUNT + key_classes
    for size_class in np.unique(size_classes):
        members = groups[size_classes == size_class]
        bucket_size = max(1, max_key_count // layer.key_counts[members].max())
        yield from np.split(members, range(bucket_size, len(members), bucket_size))


def _pad_ranges(values: np.ndarray, starts: np.ndarray, counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return ranges of `values` as matrix rows, padded with their last value, and a mask that is false on padding."""
    columns = np.arange(counts.max())
    return values[starts[:, None] + np.minimum(columns, counts[:, None] - 1)], columns < counts[:, None]
