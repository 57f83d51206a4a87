"""Counts the visits of random walks to labeled rows. A walk moves uniformly among the visible neighbors of a node.

The statement reads the adjacency arrays as lists, because three list lookups take half the time of two hash joins.
It has one projection for each step: a recursive CTE would copy the lists in every iteration.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from duckrt.common.parallel import map_parallel
from duckrt.common.sql_text import join_with_commas
from duckrt.common.workspace import Workspace
from duckrt.sampler.rtj.network import build_links_sql

WALK_COUNT = 10_000
WALK_LENGTH = 20
# The limits of one statement.
MAX_BATCH_ROWS = 32
MAX_BATCH_DEGREES = 2**24  # distinct cutoff times × nodes


@dataclass
class Adjacency:
    """N nodes and E directed edges. A node's index is its position in `nodes`, where the labeled nodes come first.

    A node's edges are in time order, so those visible at any cutoff time are a prefix that later rows cannot change.
    """

    nodes: np.ndarray  # [N]
    label_ids: np.ndarray  # [labeled nodes]
    edge_offsets: np.ndarray  # [N + 1]
    neighbors: np.ndarray  # [E] node indices, counted from 1 as in SQL
    visible_at: np.ndarray  # [E]

    @classmethod
    def fetch(cls, workspace: Workspace, node_table: str) -> "Adjacency":
        nodes = workspace.fetch_arrow(f"SELECT node, label_id FROM {node_table} ORDER BY label_id NULLS LAST, node")
        edges = workspace.fetch_arrays(
            f"""WITH links AS ({build_links_sql(node_table)})
SELECT s.node_index AS source, t.node_index AS neighbor, visible_at
FROM (
    SELECT parent AS source, child AS neighbor, visible_at FROM links
    UNION ALL
    SELECT child, parent, parent_visible_at FROM links
) e JOIN node_indices s ON s.node = e.source JOIN node_indices t ON t.node = e.neighbor
ORDER BY s.node_index, visible_at, e.neighbor""",
            node_indices={"node": nodes["node"], "node_index": np.arange(1, len(nodes) + 1, dtype=np.int32)},
        )
        return cls(
            nodes=nodes["node"].to_numpy(),
            label_ids=nodes["label_id"].drop_null().to_numpy(),
            edge_offsets=np.searchsorted(edges["source"], np.arange(1, len(nodes) + 2)),
            neighbors=edges["neighbor"],
            visible_at=edges["visible_at"],
        )

    def count_visible_edges(self, cutoff_time: int) -> np.ndarray:
        """[N] the degree of each node at `cutoff_time`."""
        visible_counts = np.zeros(len(self.visible_at) + 1, np.uint32)
        np.cumsum(self.visible_at <= cutoff_time, dtype=np.uint32, out=visible_counts[1:])
        return np.diff(visible_counts[self.edge_offsets])


def count_label_visits(workspace: Workspace, adjacency: Adjacency, first_step: int) -> dict[str, np.ndarray]:
    """Return the columns query_index, label_id and visit_count for the walks from the table `query_nodes`."""
    starts = workspace.fetch_arrow("SELECT query_index, node, cutoff_time, random_key FROM query_nodes ORDER BY 1")
    start_indices = pc.index_in(starts["node"], pa.array(adjacency.nodes)).to_numpy() + 1
    cutoff_times = starts["cutoff_time"].to_numpy()
    node_count = len(adjacency.nodes)
    first_edges = adjacency.edge_offsets[:-1] + 1
    sql = _build_visit_counts_sql(WALK_LENGTH - first_step, len(adjacency.label_ids))

    def count_batch_visits(batch: slice) -> pa.Table:
        distinct_times, time_indices = np.unique(cutoff_times[batch], return_inverse=True)
        degrees = np.concatenate([adjacency.count_visible_edges(time) for time in distinct_times])
        arrays = {
            "neighbors": adjacency.neighbors,
            "first_edges": first_edges,
            "degrees": pa.array(degrees, mask=degrees == 0),  # a NULL ends the walk
            "query_indices": starts["query_index"][batch].to_numpy(),
            "random_keys": starts["random_key"][batch].to_numpy(),
            "start_indices": start_indices[batch],
            "degree_offsets": (time_indices * node_count).astype(np.int32),
        }
        lists = {name: pa.LargeListArray.from_arrays([0, len(array)], array) for name, array in arrays.items()}
        return workspace.fetch_arrow(sql, walk_inputs=lists)

    max_cutoff_count = max(MAX_BATCH_DEGREES // node_count, 1)
    visits = pa.concat_tables(map_parallel(count_batch_visits, list(_iter_batches(cutoff_times, max_cutoff_count))))
    return {
        "query_index": visits["query_index"].to_numpy(),
        "label_id": adjacency.label_ids[visits["node_index"].to_numpy() - 1],
        "visit_count": visits["visit_count"].to_numpy(),
    }


def _build_visit_counts_sql(step_count: int, labeled_node_count: int) -> str:
    """Select (query_index, node_index, visit_count) from the one row of `walk_inputs`."""
    step_sqls = [
        f"""step_{step + 1} AS (
    SELECT * REPLACE (hash(random_key) AS random_key),
        neighbors[first_edges[node_{step}] + (random_key % degrees[degree_offset + node_{step}])::BIGINT]
            AS node_{step + 1}
    FROM step_{step}
)"""
        for step in range(step_count)
    ]
    path_sql = join_with_commas(f"node_{step}" for step in range(step_count + 1))
    return f"""WITH starts AS (
    SELECT neighbors, first_edges, degrees, unnest(query_indices) AS query_index, unnest(random_keys) AS random_key,
        unnest(start_indices) AS node_0, unnest(degree_offsets) AS degree_offset
    FROM walk_inputs
),
step_0 AS (SELECT * REPLACE (hash(random_key, unnest(range({WALK_COUNT}))) AS random_key) FROM starts),
{join_with_commas(step_sqls)}
SELECT query_index, node_index, count(*) AS visit_count
FROM (
    SELECT query_index, unnest(list_filter([{path_sql}], lambda node: node <= {labeled_node_count})) AS node_index
    FROM step_{step_count}
) GROUP BY ALL"""


def _iter_batches(cutoff_times: np.ndarray, max_cutoff_count: int) -> Iterator[slice]:
    start = 0
    while start < len(cutoff_times):
        window = cutoff_times[start : start + MAX_BATCH_ROWS]
        change_counts = np.cumsum(np.diff(window, prepend=window[0]) != 0)
        stop = start + int(np.searchsorted(change_counts, max_cutoff_count))
        yield slice(start, stop)
        start = stop
