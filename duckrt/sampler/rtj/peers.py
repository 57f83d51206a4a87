"""Selects and ranks peers: the labeled rows whose neighborhoods follow the query row's own in its context.

Both public functions read the table `query_nodes`, and replace `peers(query_index, peer_rank, node, local_cutoff)`.
A peer's neighborhood holds no row after `local_cutoff`, the peer's own time.
"""

from duckrt.common.sql_text import join_with_commas
from duckrt.graph.nodes import Graph
from duckrt.graph.query_rows import VisibilityRules
from duckrt.sampler.rtj.network import build_label_node_sql
from duckrt.sampler.rtj.walks import Adjacency, count_label_visits

RECENCY_OVERSAMPLING = 4  # with `prefer_recent`, the newest of this many times more random draws are kept


def select_visited_peers(
    graph: Graph, visibility: VisibilityRules, adjacency: Adjacency, prefer_recent: bool, max_peer_count: int
) -> None:
    """Tier 1: the labeled rows that random walks reach, by visit count, or newest first if `prefer_recent`."""
    first_step = 2 if visibility.is_forecast else 1  # a forecast's walk starts at the entity, one link from the label
    visits = count_label_visits(graph.workspace, adjacency, first_step)
    peers_sql = f"""SELECT query_index, {_build_peer_rank_sql(prefer_recent, "visit_count DESC")} AS peer_rank,
    {build_label_node_sql(graph, visibility, "l")} AS node, {_build_local_cutoff_sql(visibility)} AS local_cutoff
FROM visits v JOIN {visibility.label_table} l ON l.id = v.label_id JOIN query_nodes q USING (query_index)
WHERE l.id < q.visible_label_count QUALIFY peer_rank <= {max_peer_count}"""
    graph.workspace.create_temp_table("peers", peers_sql, visits=visits)


def select_random_peers(graph: Graph, visibility: VisibilityRules, free_cells_sql: str, prefer_recent: bool) -> None:
    """Tier 2: random labeled rows that tier 1 did not select. `free_cells_sql` selects (query_index, free_cells)."""
    oversampling = RECENCY_OVERSAMPLING if prefer_recent else 1
    peers_sql = f"""WITH draw_indices AS (
    SELECT *, free_cells * {oversampling} AS draw_count,
        unnest(range(least(draw_count, visible_label_count))) AS draw_index
    FROM ({free_cells_sql}) JOIN query_nodes USING (query_index)
),
draws AS (
    SELECT DISTINCT query_index, free_cells,
        CASE WHEN visible_label_count <= draw_count THEN draw_index
            ELSE (hash(random_key, draw_index) % visible_label_count)::BIGINT END AS id
    FROM draw_indices
),
labeled_nodes AS (
    SELECT id, time, {build_label_node_sql(graph, visibility, "l")} AS node FROM {visibility.label_table} l
)
SELECT query_index, {_build_peer_rank_sql(prefer_recent)} AS peer_rank, l.node,
    {_build_local_cutoff_sql(visibility)} AS local_cutoff
FROM draws d JOIN query_nodes q USING (query_index) JOIN labeled_nodes l USING (id)
WHERE NOT EXISTS (FROM peers p WHERE p.query_index = d.query_index AND p.node = l.node)
QUALIFY peer_rank <= free_cells"""
    graph.workspace.create_temp_table("peers", peers_sql)


def _build_peer_rank_sql(prefer_recent: bool, *sort_keys: str) -> str:
    """Rank the label `l` among the peers of the query row `q`. A hash breaks ties."""
    recency_keys = ["l.time DESC"] if prefer_recent else []
    order_sql = join_with_commas([*recency_keys, *sort_keys, "hash(hash(q.random_key), l.id)"])
    return f"row_number() OVER (PARTITION BY query_index ORDER BY {order_sql})"


def _build_local_cutoff_sql(visibility: VisibilityRules) -> str:
    """Return the cutoff time for the neighborhood of the label `l`, in the context of the query row `q`."""
    if not visibility.is_forecast and visibility.entity_depth == 0:
        return "q.cutoff_time"  # all rows of such a fill-in have the same cutoff time
    return f"least(q.cutoff_time, l.time - {visibility.parent_time_tolerance or 0})"
