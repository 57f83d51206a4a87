"""Samples the contexts of all query rows in one recursive query over the foreign keys.

The traversal follows a tree of `SamplingStep`s. Each step's edges are first reduced to the newest `fanout` for each
source row and cutoff. So the children of a high-degree row are scanned once, and the recursion joins only a few.

A cutoff is a pair (cutoff_time, visible_label_count). A query row's bucket is the index of its cutoff in sorted order.
"""

from dataclasses import dataclass
from enum import StrEnum

import numpy as np

from duckrt.common.ragged import compute_offsets
from duckrt.common.sorted_keys import factorize, pack_keys, unpack_keys
from duckrt.common.sql_text import build_union_all
from duckrt.graph.nodes import Graph, get_node_table_name
from duckrt.graph.query_rows import QueryRows, VisibilityRules, build_bucketed_sql

LABEL_TABLE_INDEX = -1  # the `table_index` of a step that ends at labels
NO_STEP = -1  # the `source_step` of a step that starts from no row
NO_LINK = -1
RANDOM_GROUP_COUNT = 4

# With more buckets than one block, the edges of a source row above MAX_UNPARTITIONED_EDGES are partitioned by block.
BUCKETS_PER_BLOCK = 32
MAX_UNPARTITIONED_EDGES = 128

_SOURCE_ID_BITS = 40  # when a step and a source row id are packed into one integer
_ROW_ID_BITS = 32  # in the sort key


class StepMove(StrEnum):
    """How a step reaches its rows from those of its source step. Stored models contain the values."""

    START = "start"  # the query row
    PARENT = "up"
    CHILDREN = "down"
    LABELS = "labels"  # of the source row, or of the rows that refer to it
    RANDOM_LABELS = "random"
    ANY = "any"  # RT-J's sampler has no plan, so its steps only identify a table and a tier


@dataclass(frozen=True)
class SamplingStep:
    """Step 0 is the query row. Each later step starts from the rows of an earlier one."""

    move: StepMove
    source_step: int
    link_index: int  # NO_LINK for the labels of the source row itself
    table_index: int  # of the rows that it reaches, or LABEL_TABLE_INDEX
    fanout: int = 1  # it keeps this many of the newest rows for each source row
    column_indices: tuple[int, ...] = ()  # the columns that become cells
    cells_per_row: int = 0  # an upper bound
    tier: int = 0  # 0: the query row's neighborhood; 1: peers; 2: random rows


@dataclass
class SampledRows:
    """The rows of a batch of contexts, sorted by query row, then step, then newest first. Each is (row_count,)."""

    query_index: np.ndarray
    step_index: np.ndarray
    row_id: np.ndarray  # in the step's table
    source_row_id: np.ndarray  # of the row that it was reached from


def sample_contexts(
    graph: Graph,
    visibility: VisibilityRules,
    steps: list[SamplingStep],
    cell_budget: int,
    query_rows: QueryRows,
    seed: int,
) -> SampledRows:
    """Run `steps` from each of `query_rows`, and truncate each context to `cell_budget` cells."""
    times, time_indices = factorize(query_rows.cutoff_time)
    cutoff_keys, buckets = factorize(pack_keys(time_indices, query_rows.visible_label_count))
    time_indices, label_counts = unpack_keys(cutoff_keys)
    cutoffs = np.stack([times[time_indices], label_counts], 1)
    rows = graph.workspace.fetch_arrays(
        build_sampler_sql(graph, visibility, steps, cutoffs, seed),
        query_rows={
            "query_index": np.arange(len(query_rows), dtype=np.int32),
            "bucket": buckets.astype(np.int32),
            "row_id": query_rows.row_id,
            "random_group": query_rows.row_hash % RANDOM_GROUP_COUNT,
        },
    )
    step_keys = rows["query_index"].astype(np.int64) * len(steps) + rows["step_index"]
    order = np.argsort((step_keys << _ROW_ID_BITS) - rows["row_id"])

    # Truncated here, since a window function in SQL would sort all the rows again.
    cells_per_row = np.array([step.cells_per_row for step in steps])
    running_cells = np.append(0, np.cumsum(cells_per_row[rows["step_index"][order]]))
    row_counts = np.bincount(rows["query_index"])
    context_cells = running_cells[1:] - np.repeat(running_cells[compute_offsets(row_counts)], row_counts)
    order = order[context_cells <= max(cell_budget, steps[0].cells_per_row)]
    return SampledRows(**{name: values[order].astype(np.int64) for name, values in rows.items()})


def is_ancestor_step(steps: list[SamplingStep], index: int) -> bool:
    """Test whether step `index` reaches the query row or one of its ancestors."""
    return index == 0 or (steps[index].move == StepMove.PARENT and is_ancestor_step(steps, steps[index].source_step))


def build_random_group_sql(seed: int) -> str:
    """Return the random group of a label. A context holds the newest labels of one group."""
    return f"(hash(row_hash, {seed}) % {RANDOM_GROUP_COUNT})::BIGINT"


def build_sampler_sql(
    graph: Graph, visibility: VisibilityRules, steps: list[SamplingStep], cutoffs: np.ndarray, seed: int
) -> str:
    """Return a query over `query_rows` with the columns of `SampledRows`. `cutoffs` is (bucket_count, 2), sorted."""
    ctes = ["edges_0 AS (SELECT row_id FROM query_rows)"]
    edge_sqls = [
        "SELECT 0 AS step_index, 0 AS source_step, 0 AS source_row_id, 0 AS row_id, 0 AS start_bucket, "
        "0 AS stop_bucket WHERE false"
    ]
    for index in range(1, len(steps)):
        step_edges_sql = _build_step_edges_sql(graph, visibility, steps, index, cutoffs, seed)
        ctes.append(f"edges_{index} AS MATERIALIZED ({step_edges_sql})")
        edge_sqls.append(f"SELECT {index}, {steps[index].source_step}, * FROM edges_{index}")
    edges_sql = build_union_all(edge_sqls)
    frontier_sql = "walk"
    join_condition = "e.source_step = w.step_index AND e.source_row_id = w.row_id"
    if len(cutoffs) > BUCKETS_PER_BLOCK:
        edges_sql = _build_partitioned_edges_sql(edges_sql)
        frontier_sql = f"(SELECT *, unnest([-1, bucket // {BUCKETS_PER_BLOCK}]) AS block FROM walk)"
        join_condition += " AND e.block = w.block"
    ctes.append(f"edges AS MATERIALIZED ({edges_sql})")
    ctes_sql = ",\n".join(ctes)
    table_indices = [step.table_index for step in steps]
    return f"""WITH RECURSIVE
{ctes_sql},
walk(query_index, bucket, step_index, row_id, source_row_id) AS (
    SELECT query_index, bucket, 0, row_id, -1::BIGINT FROM query_rows
    UNION ALL
    -- The source "row" of the random labels is their group.
    SELECT query_index, bucket, {NO_STEP}, random_group, -1 FROM query_rows
    UNION ALL
    SELECT DISTINCT w.query_index, w.bucket, e.step_index, e.row_id, w.row_id
    FROM {frontier_sql} w JOIN edges e ON {join_condition}
    WHERE e.start_bucket <= w.bucket AND w.bucket < e.stop_bucket
),
-- A row that is reached twice keeps its earliest step.
deduplicated AS (
    SELECT query_index, row_id, min(step_index::BIGINT << {_SOURCE_ID_BITS} | (source_row_id + 1)) AS step_and_source
    FROM walk WHERE step_index >= 0 GROUP BY query_index, list_extract({table_indices}, step_index + 1), row_id
)
SELECT query_index, step_and_source >> {_SOURCE_ID_BITS} AS step_index, row_id,
    (step_and_source & {2**_SOURCE_ID_BITS - 1}) - 1 AS source_row_id
FROM deduplicated"""


def _build_partitioned_edges_sql(edges_sql: str) -> str:
    """Repeat each edge of a high-degree source for each block that it is valid in. Other edges get block -1."""
    blocks_sql = f"range(start_bucket // {BUCKETS_PER_BLOCK}, (stop_bucket - 1) // {BUCKETS_PER_BLOCK} + 1)"
    is_hub_sql = f"count(*) OVER (PARTITION BY step_index, source_row_id) > {MAX_UNPARTITIONED_EDGES}"
    return f"""SELECT *, unnest(CASE WHEN is_hub THEN {blocks_sql} ELSE [-1] END) AS block
    FROM (SELECT *, {is_hub_sql} AS is_hub FROM ({edges_sql}))"""


def _build_step_edges_sql(
    graph: Graph, visibility: VisibilityRules, steps: list[SamplingStep], index: int, cutoffs: np.ndarray, seed: int
) -> str:
    """Select (source_row_id, row_id, start_bucket, stop_bucket): an edge is valid in that half-open bucket range."""
    step = steps[index]
    bucket_count = len(cutoffs)
    if step.move == StepMove.PARENT:
        link = graph.schema.links[step.link_index]
        is_ancestor = is_ancestor_step(steps, index)
        visible_at_sql = visibility.build_parent_visible_at_sql(link.parent, "p") if is_ancestor else "p.visible_at"
        parents_sql = (
            f"SELECT c.id AS source_row_id, p.id AS row_id, {visible_at_sql} AS visible_at "
            f"FROM {get_node_table_name(link.child)} c SEMI JOIN edges_{step.source_step} s ON s.row_id = c.id "
            f"JOIN {get_node_table_name(link.parent)} p ON p.id = c.{link.field}"
        )
        return (
            f"SELECT source_row_id, row_id, bucket AS start_bucket, {bucket_count} AS stop_bucket "
            f"FROM ({build_bucketed_sql(parents_sql, 'visible_at', cutoffs[:, 0])})"
        )

    newest_sql = (
        f"SELECT source_row_id, unnest(max(id, {step.fanout})) AS row_id, bucket AS start_bucket "
        f"FROM ({_build_bucketed_children_sql(graph, visibility, step, cutoffs, seed)}) GROUP BY source_row_id, bucket"
    )
    if bucket_count == 1:
        return f"SELECT *, 1 AS stop_bucket FROM ({newest_sql})"
    # A row is among the newest until `fanout` newer rows are visible.
    return (
        f"SELECT *, lead(start_bucket, {step.fanout}, {bucket_count}) "
        "OVER (PARTITION BY source_row_id ORDER BY row_id) AS stop_bucket "
        f"FROM ({newest_sql}) QUALIFY start_bucket < stop_bucket"
    )


def _build_bucketed_children_sql(
    graph: Graph, visibility: VisibilityRules, step: SamplingStep, cutoffs: np.ndarray, seed: int
) -> str:
    """Select (source_row_id, id, bucket) for all children or labels of `step`, with their first visible bucket."""
    max_label_ids = cutoffs[:, 1] - 1
    if step.move == StepMove.RANDOM_LABELS:
        labels_sql = f"SELECT {build_random_group_sql(seed)} AS source_row_id, id FROM {visibility.label_table}"
        return build_bucketed_sql(labels_sql, "id", max_label_ids)
    source_sql = "c.row" if step.link_index == NO_LINK else f"c.{graph.schema.links[step.link_index].field}"
    semi_join_sql = f"SEMI JOIN edges_{step.source_step} s ON s.row_id = {source_sql}"
    if step.move == StepMove.LABELS:
        labels_sql = f"SELECT {source_sql} AS source_row_id, id FROM {visibility.label_table} c {semi_join_sql}"
        return build_bucketed_sql(labels_sql, "id", max_label_ids)
    child_table = get_node_table_name(graph.schema.links[step.link_index].child)
    children_sql = f"SELECT {source_sql} AS source_row_id, id, visible_at FROM {child_table} c {semi_join_sql}"
    return build_bucketed_sql(children_sql, "visible_at", cutoffs[:, 0])
