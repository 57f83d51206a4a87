"""Attention over small groups on a CPU, as sparse matrix products over the visible (query, key) pairs.

A dense kernel spends most of its time on the setup of each small group, and needs the keys copied and padded.
The sparse products read the keys in place.
"""

import warnings
from functools import cached_property
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from duckrt.common.ragged import concatenate_ranges

# Up to this absolute score, exp stays within the range of float32 without subtracting the row maximum.
MAX_UNSHIFTED_SCORE = 60.0

# torch warns once that sparse tensors are in beta. Warning filters are not thread-safe, so trigger it at import.
with warnings.catch_warnings(action="ignore"):
    torch.ones(1, 1, device="cpu").to_sparse_csr()


class SparseAttention:
    """A CSR sparsity pattern with a row for each (query, head) and a column for each (key, head)."""

    def __init__(
        self, keys: np.ndarray, starts: np.ndarray, counts: np.ndarray, key_count: int, head_count: int
    ) -> None:
        """Query i attends to keys[starts[i] : starts[i] + counts[i]]. Every key is less than `key_count`."""
        heads = np.arange(head_count)
        columns_by_head = (keys * head_count + heads[:, None]).astype(np.int32).ravel()  # [heads × keys]
        row_starts = (starts[:, None] + heads * len(keys)).ravel()  # [queries × heads] into `columns_by_head`
        self.row_sizes = np.repeat(counts, head_count)
        self.shape = (len(self.row_sizes), key_count * head_count)
        self.column_indices = torch.from_numpy(columns_by_head.take(concatenate_ranges(row_starts, self.row_sizes)))
        self.row_offsets = torch.from_numpy(np.append(0, np.cumsum(self.row_sizes)).astype(np.int32))
        zeros = torch.zeros_like(self.column_indices, dtype=torch.float32)
        self.matrix = torch.sparse_csr_tensor(
            self.row_offsets, self.column_indices, zeros, self.shape, check_invariants=False
        )

    def attend(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        """Each tensor is [queries or keys, heads, head width]. The output of a query with no keys is zero."""
        matrices = (x.flatten(0, 1).float() for x in (q, k, v))
        return _SparseAttentionFunction.apply(*matrices, self).view_as(q).to(v.dtype)

    def compute_dot_products(self, row_vectors: Tensor, column_vectors: Tensor) -> Tensor:
        """[rows, width], [columns, width] -> [pairs]."""
        return torch.sparse.sampled_addmm(self.matrix, row_vectors, column_vectors.T, beta=0).values()

    def multiply(self, weights: Tensor, column_vectors: Tensor) -> Tensor:
        """[pairs], [columns, width] -> [rows, width]."""
        return _multiply_csr(self.row_offsets, self.column_indices, weights, column_vectors)

    def multiply_transposed(self, weights: Tensor, row_vectors: Tensor) -> Tensor:
        """[pairs], [rows, width] -> [columns, width]."""
        column_offsets, row_indices, pair_order = self._transposed_pattern
        return _multiply_csr(column_offsets, row_indices, weights.index_select(0, pair_order), row_vectors)

    def reduce_rows(self, values: Tensor, reduction: str) -> Tensor:
        """[pairs] -> [pairs]: each value is replaced by the reduction over its row."""
        row_values = torch.segment_reduce(values, reduction, offsets=self.row_offsets, unsafe=True)
        return row_values.index_select(0, self._row_indices)

    @cached_property
    def _row_indices(self) -> Tensor:
        return torch.from_numpy(np.repeat(np.arange(len(self.row_sizes), dtype=np.int32), self.row_sizes))

    @cached_property
    def _transposed_pattern(self) -> tuple[Tensor, Tensor, Tensor]:
        from scipy.sparse import csr_array  # a counting sort, which only the backward pass needs

        pair_indices = np.arange(len(self.column_indices), dtype=np.int32)
        csc = csr_array((pair_indices, self.column_indices.numpy(), self.row_offsets.numpy()), self.shape).tocsc()
        return torch.from_numpy(csc.indptr), torch.from_numpy(csc.indices), torch.from_numpy(csc.data)


def _multiply_csr(offsets: Tensor, indices: Tensor, weights: Tensor, dense: Tensor) -> Tensor:
    # With a detached table, torch selects the kernel that saves nothing for a backward pass.
    return F.embedding_bag(
        indices, dense.detach(), offsets, mode="sum", per_sample_weights=weights, include_last_offset=True
    )


class _SparseAttentionFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, pattern: SparseAttention) -> Tensor:
        scores = pattern.compute_dot_products(q, k)
        if scores.abs().max() > MAX_UNSHIFTED_SCORE:
            scores -= pattern.reduce_rows(scores, "max")
        weights = scores.exp_()
        weights /= pattern.reduce_rows(weights, "sum")
        ctx.pattern = pattern
        ctx.save_for_backward(q, k, v, weights)
        return pattern.multiply(weights, v)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor, Tensor, Tensor, None]:
        pattern = ctx.pattern
        q, k, v, weights = ctx.saved_tensors
        grad_output = grad_output.contiguous()
        grad_scores = pattern.compute_dot_products(grad_output, v) * weights
        grad_scores.addcmul_(weights, pattern.reduce_rows(grad_scores, "sum"), value=-1)
        grad_q = pattern.multiply(grad_scores, k)
        grad_k = pattern.multiply_transposed(grad_scores, q)
        grad_v = pattern.multiply_transposed(weights, grad_output)
        return grad_q, grad_k, grad_v, None
