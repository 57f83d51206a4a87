"""The tables and arrays that the sampler reads. They do not depend on the query rows, so all batches share them."""

import weakref
from collections import deque
from collections.abc import Mapping
from contextlib import suppress

from duckrt.common.compute_once import OnceCache
from duckrt.common.timestamps import MAX_TIMESTAMP
from duckrt.common.workspace import Workspace
from duckrt.graph.nodes import Graph
from duckrt.graph.query_rows import VisibilityRules
from duckrt.sampler.rtj.network import CellCountSql, build_links_sql, build_network_sql
from duckrt.sampler.rtj.walks import Adjacency
from duckrt.schema.model import Table

# A parent's reservoir holds about RESERVOIR_FACTOR * fanout + RESERVOIR_MARGIN children, so it rarely has too few.
RESERVOIR_FACTOR = 2
RESERVOIR_MARGIN = 32

# The tables of garbage-collected indexes. A finalizer can run inside any statement, so it must not run SQL itself.
_unused_tables: weakref.WeakKeyDictionary[Workspace, deque[str]] = weakref.WeakKeyDictionary()


class SamplerIndex:
    def __init__(self, graph: Graph, visibility: VisibilityRules, cell_counts: Mapping[Table, CellCountSql]) -> None:
        self.graph = graph
        self.visibility = visibility
        self._unused_tables = _unused_tables.setdefault(graph.workspace, deque())
        self._drop_unused_tables()
        self.node_table = self._create_table("network", build_network_sql(graph, visibility, cell_counts))
        self.adjacency = Adjacency.fetch(graph.workspace, self.node_table)
        self._reservoir_tables: OnceCache[str, str] = OnceCache()

    def get_reservoir_table(self, fanout: int, seed: int) -> str:
        """Return the name of the table (node, children), which the first call with these arguments creates."""
        sql = _build_child_reservoirs_sql(self.node_table, fanout, seed)
        return self._reservoir_tables.get_or_compute(sql, lambda: self._create_table("child_reservoirs", sql))

    def _create_table(self, prefix: str, select_sql: str) -> str:
        name = self.graph.workspace.allocate_table_name(prefix)
        self.graph.workspace.create_table(name, select_sql)
        weakref.finalize(self, self._unused_tables.append, name)
        return name

    def _drop_unused_tables(self) -> None:
        """Otherwise a backfill would keep a copy of the network for each anchor."""
        with suppress(IndexError):  # the queue is empty
            while True:
                self.graph.workspace.drop_table(self._unused_tables.pop())


def _build_child_reservoirs_sql(node_table: str, fanout: int, seed: int) -> str:
    """For each parent, select a uniform sample of its children at every time.

    A child is in the sample from `visible_at` until `evicted_at`, when the parent has more than
    reservoir_size / uniform children, for the child's uniform random value. So a high-degree parent's list is short.
    """
    reservoir_size = RESERVOIR_FACTOR * fanout + RESERVOIR_MARGIN
    uniform_sql = f"((hash(hash(hash(stable_id, {seed})), parent) + 1.0::DOUBLE) / 2 ** 64)"
    evicted_at_sql = f"coalesce(evictor.visible_at, {MAX_TIMESTAMP})"
    return f"""WITH ranked AS MATERIALIZED (
    SELECT parent, child, stable_id, visible_at,
        row_number() OVER (PARTITION BY parent ORDER BY visible_at, child) AS child_rank
    FROM ({build_links_sql(node_table)})
),
admitted AS (
    SELECT *, least({reservoir_size} / {uniform_sql}, 1e15)::BIGINT + 1 AS eviction_rank
    FROM ranked WHERE child_rank < eviction_rank
)
SELECT c.parent AS node, list(
    {{'node': c.child, 'stable_id': c.stable_id, 'visible_at': c.visible_at, 'evicted_at': {evicted_at_sql}}}
) AS children
FROM admitted c LEFT JOIN ranked evictor ON evictor.parent = c.parent AND evictor.child_rank = c.eviction_rank
WHERE c.visible_at < {evicted_at_sql} GROUP BY c.parent"""
