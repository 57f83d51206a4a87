"""Samples RT-J's contexts: the neighborhood of the query row, then those of its peers, then of random labeled rows.

Whether a row is added depends on all the rows before it. So each iteration of a recursive CTE visits one row for each
context, and carries the context's state in these columns:

    tier, peer_rank   the current tier, and the rank of the next peer
    local_cutoff      the cutoff time of the current neighborhood
    is_ancestor       whether only parent links lead from the neighborhood's root to the current row
    parent_stack      the parents to visit. An entry packs depth, random key and node into one integer
    child_queue       the children to visit, as entries of the same form; the smallest is next
    nodes, marks      the rows added, latest first, and depth * TIER_COUNT + tier for each
    local_cells       the cells of the current neighborhood
    total_cells       the cells of the context
"""

from dataclasses import dataclass

import numpy as np

from duckrt.graph.nodes import Graph
from duckrt.graph.query_rows import QueryRows, VisibilityRules
from duckrt.sampler.rtj.index import SamplerIndex
from duckrt.sampler.rtj.network import FORECAST_LABEL_CELLS, ID_BITS, NODE_BITS, build_node_sql
from duckrt.sampler.rtj.peers import select_random_peers, select_visited_peers

TIER_COUNT = 3  # tier 0 is the query row's own neighborhood
VISITED_PEER_TIER = 1
RANDOM_PEER_TIER = 2

# The layout of an entry.
DEPTH_SHIFT = 55
MAX_DEPTH = 255
MAX_ENTRY = 2**63 - 1
RANDOM_KEY_COUNT = 1 << (DEPTH_SHIFT - NODE_BITS)
NODE_MASK = (1 << NODE_BITS) - 1
ID_MASK = (1 << ID_BITS) - 1


@dataclass(frozen=True)
class ExpansionLimits:
    max_cells: int
    max_local_cells: int  # for the neighborhood of the query row, and of each peer
    fanout: int  # children drawn from one row
    prefer_recent: bool  # whether the newest peers come first


@dataclass
class ExpandedRows:
    """The rows of a batch of contexts, in the order added. A context's last row may exceed `max_cells`."""

    query_index: np.ndarray  # (row_count,), like the other fields
    tier: np.ndarray
    table_slot: np.ndarray
    row_id: np.ndarray


def sample_rtj_contexts(index: SamplerIndex, limits: ExpansionLimits, query_rows: QueryRows, seed: int) -> ExpandedRows:
    graph = index.graph
    visibility = index.visibility
    workspace = graph.workspace
    _create_query_nodes(graph, query_rows, seed)
    select_visited_peers(graph, visibility, index.adjacency, limits.prefer_recent, limits.max_cells)
    expansion_sql = _build_expansion_sql(index, limits, seed, _build_initial_states_sql(visibility), VISITED_PEER_TIER)
    workspace.create_temp_table("states", expansion_sql)

    final_states_sql = "FROM states"
    unfilled_sql = f"FROM states WHERE total_cells < {limits.max_cells}"
    (unfilled_count,) = workspace.fetch_row(f"SELECT count(*) {unfilled_sql}")
    if unfilled_count:
        free_cells_sql = f"SELECT query_index, {limits.max_cells} - total_cells AS free_cells {unfilled_sql}"
        select_random_peers(graph, visibility, free_cells_sql, limits.prefer_recent)
        resumed_sql = f"SELECT * REPLACE (1::BIGINT AS peer_rank, false AS is_done) {unfilled_sql}"
        expansion_sql = _build_expansion_sql(index, limits, seed, resumed_sql, RANDOM_PEER_TIER)
        final_states_sql = f"FROM states WHERE total_cells >= {limits.max_cells} UNION ALL ({expansion_sql})"
    rows = workspace.fetch_arrays(_build_context_rows_sql(final_states_sql))
    return ExpandedRows(**{name: values.astype(np.int64) for name, values in rows.items()})


def _create_query_nodes(graph: Graph, query_rows: QueryRows, seed: int) -> None:
    graph.workspace.create_temp_table(
        "query_nodes",
        f"SELECT query_index, {build_node_sql(graph.target_table.index, 'row_id')} AS node, cutoff_time, "
        f"visible_label_count, hash(hash(row_hash), {seed}) AS random_key FROM query_rows",
        query_rows={
            "query_index": np.arange(len(query_rows), dtype=np.int32),
            "row_id": query_rows.row_id,
            "cutoff_time": query_rows.cutoff_time,
            "visible_label_count": query_rows.visible_label_count,
            "row_hash": query_rows.row_hash,
        },
    )


def _build_initial_states_sql(visibility: VisibilityRules) -> str:
    # A forecast's own label row is in no table, so its traversal starts one link up, at the entity.
    depth = 1 if visibility.is_forecast else 0
    cell_count = FORECAST_LABEL_CELLS if visibility.is_forecast else 0
    return f"""SELECT query_index, random_key, cutoff_time, visible_label_count, 0 AS tier, 1::BIGINT AS peer_rank,
    cutoff_time AS local_cutoff, true AS is_ancestor,
    [node + {depth << DEPTH_SHIFT}] AS parent_stack, []::BIGINT[] AS child_queue,
    []::BIGINT[] AS nodes, []::SMALLINT[] AS marks,
    {cell_count}::BIGINT AS local_cells, {cell_count}::BIGINT AS total_cells, false AS is_done
FROM query_nodes"""


def _build_expansion_sql(index: SamplerIndex, limits: ExpansionLimits, seed: int, states_sql: str, tier: int) -> str:
    """Advance the states in `states_sql` through `peers`, until each context is full or has no peer left."""
    return f"""WITH RECURSIVE state AS (
{states_sql}
UNION ALL (
    WITH popped AS ({_build_pop_entry_sql(tier)}),
    visited AS ({_build_visit_node_sql(index, index.get_reservoir_table(limits.fanout, seed))}),
    checked AS ({_build_check_limits_sql(limits)})
    {_build_next_state_sql(limits)}
))
FROM state WHERE is_done"""


def _build_pop_entry_sql(tier: int) -> str:
    """Choose the next entry: a parent if there is one, then a child of least depth, then the next peer."""
    return f"""
        SELECT s.* EXCLUDE (tier, peer_rank, local_cutoff, is_ancestor, local_cells),
            len(parent_stack) = 0 AS is_stack_empty,
            is_stack_empty AND len(child_queue) = 0 AS is_peer,
            CASE WHEN is_peer THEN p.node WHEN is_stack_empty THEN list_min(child_queue)
                ELSE parent_stack[-1] END AS entry,
            CASE WHEN is_peer THEN {tier} ELSE s.tier END AS tier,
            s.peer_rank + is_peer::INTEGER AS peer_rank,
            CASE WHEN is_peer THEN p.local_cutoff ELSE s.local_cutoff END AS local_cutoff,
            is_peer OR (s.is_ancestor AND NOT is_stack_empty) AS is_ancestor,
            CASE WHEN is_peer THEN 0 ELSE s.local_cells END AS local_cells
        FROM state s LEFT JOIN peers p ON p.query_index = s.query_index AND p.peer_rank = s.peer_rank
        WHERE NOT is_done"""


def _build_visit_node_sql(index: SamplerIndex, reservoir_table: str) -> str:
    """Look up the neighbors of the entry's node, and count its visible cells."""
    return f"""
        SELECT s.*, n.parents, c.children, {_build_previous_depth_sql("s.node")} AS previous_depth,
            coalesce(n.label_id < visible_label_count, false)
                OR (len(nodes) = 0 AND {not index.visibility.is_forecast}) AS has_label,
            n.fixed_cells + len(list_filter(n.dates, lambda date: date <= cutoff_time))
                + has_label::INTEGER AS row_cells
        FROM (SELECT *, entry & {NODE_MASK} AS node, entry >> {DEPTH_SHIFT} AS depth FROM popped) s
        LEFT JOIN {index.node_table} n ON n.node = s.node LEFT JOIN {reservoir_table} c ON c.node = s.node"""


def _build_previous_depth_sql(node_sql: str) -> str:
    """Return the depth at which the node was last added, or NULL."""
    return f"marks[list_position(nodes, {node_sql})] // {TIER_COUNT}"


def _build_check_limits_sql(limits: ExpansionLimits) -> str:
    """Add the node if it is new, or shallower than at its last visit, and it fits in the neighborhood."""
    return f"""
        SELECT *, coalesce(depth < coalesce(previous_depth, {MAX_DEPTH}), false) AS is_shallower,
            is_shallower AND len(nodes) > 0 AND local_cells + row_cells >= {limits.max_local_cells} AS is_local_full,
            is_shallower AND NOT is_local_full AS is_added,
            CASE WHEN is_local_full THEN {MAX_ENTRY} WHEN is_stack_empty THEN entry ELSE -1 END AS last_dequeued_entry
        FROM visited"""


def _build_next_state_sql(limits: ExpansionLimits) -> str:
    """Remove the entry, and enqueue the neighbors of an added node. A full neighborhood clears both lists."""
    next_depth_sql = f"((depth + 1) << {DEPTH_SHIFT})"
    # Most parents are already in the context. Omitting them here saves an iteration for each.
    parent_entries_sql = f"""list_transform(
            list_filter(parents, lambda p: (p.visible_at <= local_cutoff OR (
                is_ancestor AND p.ancestor_visible_at <= local_cutoff AND (tier = 0 OR p.visible_at <= cutoff_time)
            )) AND coalesce(depth + 1 < {_build_previous_depth_sql("p.node")}, true)),
            lambda p: {next_depth_sql} + p.node
        )"""
    # One hash draws the children and a second orders them, so the draw does not bias the order in the queue.
    draw_key_sql = f"(hash(hash(random_key, total_cells), c.stable_id) >> {NODE_BITS + 1} << {NODE_BITS})::BIGINT"
    queue_key_sql = f"(hash(c >> {NODE_BITS}) % {RANDOM_KEY_COUNT} << {NODE_BITS})::BIGINT"
    child_entries_sql = f"""list_transform(
                list_aggregate(list_transform(
                    list_filter(children, lambda c: c.visible_at <= local_cutoff AND local_cutoff < c.evicted_at),
                    lambda c: {draw_key_sql} + c.node
                ), 'min', {limits.fanout}),
                lambda c: {next_depth_sql} + {queue_key_sql} + (c & {NODE_MASK})
            )"""
    return f"""SELECT query_index, random_key, cutoff_time, visible_label_count, tier, peer_rank,
        local_cutoff, is_ancestor,
        CASE WHEN is_local_full THEN []
            ELSE list_concat(parent_stack[:-2], CASE WHEN is_added THEN {parent_entries_sql} END) END,
        list_concat(
            list_filter(child_queue, lambda e: e > last_dequeued_entry),
            CASE WHEN is_added THEN {child_entries_sql} END
        ),
        list_concat(CASE WHEN is_added THEN [node] END, nodes),
        list_concat(CASE WHEN is_added THEN [(depth * {TIER_COUNT} + tier)::SMALLINT] END, marks),
        local_cells + CASE WHEN is_added THEN row_cells ELSE 0 END,
        total_cells + CASE WHEN is_added AND previous_depth IS NULL THEN row_cells ELSE 0 END AS new_total_cells,
        entry IS NULL OR new_total_cells >= {limits.max_cells}
    FROM checked"""


def _build_context_rows_sql(states_sql: str) -> str:
    """Select the columns of `ExpandedRows`. A row that was added again at a lower depth keeps its first position."""
    return f"""SELECT query_index, arg_max(mark, age) % {TIER_COUNT} AS tier, node >> {ID_BITS} AS table_slot,
    node & {ID_MASK} AS row_id
FROM (
    SELECT query_index, unnest(nodes) AS node, unnest(marks) AS mark, unnest(range(len(nodes))) AS age
    FROM ({states_sql})
)
GROUP BY query_index, node ORDER BY query_index, max(age) DESC"""
