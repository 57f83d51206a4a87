"""Determines the cells that each attention layer must compute, and the keys that they attend to.

A group is a set of cells that share one set of keys: a column (`col`), a row, which attends to itself and its
parents (`feat`), or a row that attends to its children (`nbr`). A backward traversal from the targets finds the
cells that each layer needs. Cells are renumbered in order of discovery, so the output of each layer is a prefix of
its input.
"""

from dataclasses import dataclass

import numpy as np

from duckrt.common.ragged import compute_offsets, concatenate_ranges
from duckrt.model.cells import Cells

ATTENTION_TYPES = ("col", "feat", "nbr")


@dataclass(eq=False)
class LayerPlan:
    """G groups, each with at least one query and one key. Cells are positions in `AttentionPlan.cell_indices`."""

    output_count: int  # the length of the prefix of cells that later layers need
    queries: np.ndarray  # cells, sorted by group
    query_counts: np.ndarray  # [G]
    keys: np.ndarray  # cells, sorted by group; a cell can be a key of several groups
    key_counts: np.ndarray  # [G]


@dataclass
class AttentionPlan:
    cell_indices: np.ndarray  # index into `Cells` of each required cell; the targets come first, in order
    layers: list[LayerPlan]  # ATTENTION_TYPES for each block in turn; equal layers are the same object


@dataclass
class _Groups:
    members: np.ndarray  # [N] every cell once, sorted by group
    member_groups: np.ndarray  # [N] the group of each entry of `members`
    keys: np.ndarray  # [K] cells, sorted by group
    key_groups: np.ndarray  # [K] the group of each entry of `keys`
    key_counts: np.ndarray  # [groups]


def build_attention_plan(cells: Cells, num_blocks: int, min_column_cells: int = 1) -> AttentionPlan:
    """The cells of a column with fewer than `min_column_cells` cells in their context skip `col` attention."""
    groups_by_type = _build_groups(cells)
    is_required = np.zeros(len(cells.type), bool)  # [N]
    is_required[cells.targets] = True
    required_count = len(cells)
    discovered_cells = [cells.targets.astype(np.int64)]
    positions = np.empty(len(is_required), np.int64)  # [N] the new number of each required cell
    positions[cells.targets] = np.arange(len(cells))

    layers: list[LayerPlan] = []  # from the last layer to the first
    layers_per_block = len(ATTENTION_TYPES)
    for attention_type in reversed(ATTENTION_TYPES * num_blocks):
        if len(layers) >= layers_per_block and layers[-layers_per_block].output_count == required_count:
            layers.append(layers[-layers_per_block])  # the set of required cells has converged
            continue
        groups = groups_by_type[attention_type]
        min_key_count = min_column_cells if attention_type == "col" else 1
        is_query = is_required[groups.members] & (groups.key_counts >= min_key_count)[groups.member_groups]
        query_counts = np.bincount(groups.member_groups[is_query], minlength=len(groups.key_counts))
        is_active_group = query_counts > 0
        keys = groups.keys[is_active_group[groups.key_groups]]

        was_required = is_required.copy()
        is_required[keys] = True
        new_cells = np.flatnonzero(is_required ^ was_required)
        positions[new_cells] = np.arange(required_count, required_count + len(new_cells))
        layers.append(
            LayerPlan(
                output_count=required_count,
                queries=positions[groups.members[is_query]],
                query_counts=query_counts[is_active_group],
                keys=positions[keys],
                key_counts=groups.key_counts[is_active_group],
            )
        )
        discovered_cells.append(new_cells)
        required_count += len(new_cells)
    return AttentionPlan(np.concatenate(discovered_cells), layers[::-1])


def _build_groups(cells: Cells) -> dict[str, _Groups]:
    cell_rows = cells.row.astype(np.int64)  # [N]
    child_rows, parent_rows = cells.edges.astype(np.int64).T  # [E] each
    all_rows = np.arange(len(cells.context))
    row_sizes = np.bincount(cell_rows, minlength=len(all_rows))  # [R]
    row_starts = compute_offsets(row_sizes)

    def group_by_row(query_rows: np.ndarray, key_rows: np.ndarray) -> _Groups:
        """The cells of query_rows[i] attend to the cells of key_rows[i]."""
        order = np.argsort(query_rows, kind="stable")
        query_rows = query_rows[order]
        key_rows = key_rows[order]
        key_groups = np.repeat(query_rows, row_sizes[key_rows])
        return _Groups(
            members=np.arange(len(cell_rows)),
            member_groups=cell_rows,
            keys=concatenate_ranges(row_starts[key_rows], row_sizes[key_rows]),
            key_groups=key_groups,
            key_counts=np.bincount(key_groups, minlength=len(all_rows)),
        )

    column_ids = cells.context.astype(np.int64)[cell_rows] * len(cells.names) + cells.column.astype(np.int64)
    column_members = np.argsort(column_ids, kind="stable")
    column_groups = np.cumsum(np.diff(column_ids[column_members], prepend=-1) != 0) - 1
    is_other_row = child_rows != parent_rows  # a row that references itself attends to each of its cells once
    return {
        "col": _Groups(column_members, column_groups, column_members, column_groups, np.bincount(column_groups)),
        "feat": group_by_row(
            np.concatenate([all_rows, child_rows[is_other_row]]),
            np.concatenate([all_rows, parent_rows[is_other_row]]),
        ),
        "nbr": group_by_row(parent_rows, child_rows),
    }
