"""Transformer contexts for (row, candidate) pairs.

A row's context is sampled once, with every label cell set to 0. Each pair copies it, sets the cells of the labels
that contain its candidate to 1, and rewrites the feature cells from its own features.
"""

from dataclasses import replace

import numpy as np

from duckrt.common.ragged import compute_offsets, concatenate_ranges
from duckrt.common.sorted_keys import find_run_starts, find_sorted, pack_keys
from duckrt.encoding.cell_values import build_feature_values, build_score_values
from duckrt.encoding.context import EncodingContext
from duckrt.encoding.encoder import get_encoder_class
from duckrt.heads.candidates.generation import CandidateBatches
from duckrt.heads.candidates.pairs import CandidatePairs
from duckrt.heads.scalar import ScalarEstimator
from duckrt.model.cells import Cells
from duckrt.model.channels import LABEL_ROLES, VALUE_WIDTH, Role

# A pair's feature cells matter far more than the row's raw cells, and each row has several pairs.
DEFAULT_PAIR_CELLS = 32


def build_pair_context(context: EncodingContext) -> EncodingContext:
    """`context` with every label encoded as 0, and with smaller contexts unless the call sets `cells`."""
    if context.options.cells is None and get_encoder_class(context.config).has_feature_cells:
        context = replace(context, max_cells=min(context.max_cells, DEFAULT_PAIR_CELLS))
    return context.with_constant_labels(0.0)


def list_cell_indices(cells: Cells, context_indices: np.ndarray) -> np.ndarray:
    """For each cell of `cells.take(context_indices)`, its index in `cells`."""
    sizes = cells.context_sizes
    return concatenate_ranges(compute_offsets(sizes)[context_indices], sizes[context_indices])


def build_pair_cells(
    estimator: ScalarEstimator, candidates: CandidateBatches, pairs: CandidatePairs, features: np.ndarray
) -> Cells:
    """One context for each pair. `features` is [pairs, the features of `estimator`]."""
    query_indices = pairs.query_index
    first_pairs = find_run_starts(query_indices)
    rows = candidates.query_rows[query_indices[first_pairs]]
    row_contexts = estimator.encoder.build_contexts(candidates.context, rows, features[first_pairs])
    context_indices = np.searchsorted(query_indices[first_pairs], query_indices)  # [pairs]
    cells = row_contexts.cells.take(context_indices)
    source_cells = list_cell_indices(row_contexts.cells, context_indices)  # [cells]

    label_cells = np.flatnonzero(np.isin(row_contexts.cells.role, LABEL_ROLES)[source_cells])
    label_ids = row_contexts.sample.row_id[row_contexts.sample_index[source_cells[label_cells]]]
    cell_candidates = np.repeat(pairs.candidate, row_contexts.cells.context_sizes[context_indices])
    keys = pack_keys(label_ids, cell_candidates[label_cells])
    positive_cells = label_cells[find_sorted(candidates.vocabulary.label_keys, keys) >= 0]
    estimator.encoder.set_label_cells(cells, positive_cells, np.ones(len(positive_cells)))

    statistics = estimator.target_statistics
    target = estimator.extractor.target
    is_score_cell = cells.role == Role.ADDITIVE_SCORE
    if is_score_cell.any():
        cells.value[is_score_cell, :VALUE_WIDTH] = build_score_values(statistics, features, target)
    feature_cells = np.flatnonzero(cells.role == Role.FEATURE)
    feature_indices = row_contexts.origin[source_cells[feature_cells]]
    for index in np.unique(feature_indices).tolist():
        values = build_feature_values(statistics, features, index, target)
        cells.value[feature_cells[feature_indices == index], :VALUE_WIDTH] = values
    return cells
