"""RT-J's random walks against a recursive reference query."""

import numpy as np
import pytest

from duckrt.common.workspace import Workspace
from duckrt.sampler.rtj import walks
from duckrt.sampler.rtj.network import build_links_sql

NODE_COUNT = 30
QUERY_COUNT = 7
WALK_COUNT = 20

REFERENCE_SQL = f"""WITH RECURSIVE links AS ({build_links_sql("network")}),
edges AS (
    SELECT parent AS source, child AS neighbor, visible_at FROM links
    UNION ALL SELECT child, parent, parent_visible_at FROM links
),
visible AS (
    SELECT query_index, source, list(neighbor ORDER BY visible_at, neighbor) AS neighbors
    FROM edges JOIN query_nodes ON visible_at <= cutoff_time GROUP BY ALL
),
walk(query_index, random_key, step, node) AS (
    SELECT query_index, hash(random_key, i), 1, node FROM query_nodes, range({WALK_COUNT}) _(i)
    UNION ALL
    SELECT query_index, hash(random_key), step + 1, neighbors[1 + (random_key % len(neighbors)::UBIGINT)::BIGINT]
    FROM walk JOIN visible USING (query_index) WHERE source = node AND step < {walks.WALK_LENGTH}
)
SELECT query_index, label_id, count(*) FROM walk JOIN network USING (node)
WHERE label_id IS NOT NULL GROUP BY ALL ORDER BY ALL"""


def create_random_network(workspace, seed):
    """The network has isolated nodes, self-references, repeated links and nodes with no visible edge."""
    rng = np.random.default_rng(seed)
    nodes = (rng.permutation(NODE_COUNT) * 1000).tolist()

    def draw_parents():
        parents = rng.choice(nodes[:20], rng.integers(3))
        return [{"node": int(node), "ancestor_visible_at": int(rng.integers(10))} for node in parents]

    columns = {
        "node": nodes,
        "visible_at": rng.integers(10, size=NODE_COUNT),
        "label_id": [index if index % 3 else None for index in range(NODE_COUNT)],
        "parents": [draw_parents() for _ in nodes],
    }
    workspace.create_table("network", "SELECT *, node AS stable_id FROM columns", columns=columns)
    queries = {
        "query_index": np.arange(QUERY_COUNT, dtype=np.int32),
        "node": rng.choice(nodes, QUERY_COUNT),
        "cutoff_time": rng.integers(4, 10, QUERY_COUNT),
    }
    workspace.create_table("query_nodes", "SELECT *, hash(query_index) AS random_key FROM queries", queries=queries)


@pytest.mark.parametrize(("seed", "max_batch_rows", "max_cutoff_count"), [(0, 32, 8), (1, 3, 8), (2, 32, 1)])
def test_visit_counts_equal_the_reference(monkeypatch, seed, max_batch_rows, max_cutoff_count):
    monkeypatch.setattr(walks, "WALK_COUNT", WALK_COUNT)
    monkeypatch.setattr(walks, "MAX_BATCH_ROWS", max_batch_rows)
    monkeypatch.setattr(walks, "MAX_BATCH_DEGREES", max_cutoff_count * NODE_COUNT)
    workspace = Workspace(1, "1GB")
    create_random_network(workspace, seed)
    visits = walks.count_label_visits(workspace, walks.Adjacency.fetch(workspace, "network"), first_step=1)
    expected = workspace.fetch_rows(REFERENCE_SQL)
    assert len(expected) > QUERY_COUNT
    assert sorted(zip(*visits.values(), strict=True)) == expected
