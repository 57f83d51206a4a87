"""The rows of all tables in one node table, for traversals that follow any link in either direction.

A node packs a table's slot and a row's id into one integer. The labels of a forecast are one more table, whose rows
are children of their entities. A row that is only a label becomes visible when its label is available.
"""

from collections.abc import Mapping
from dataclasses import dataclass

from duckrt.common.sql_text import build_union_all, join_with_commas
from duckrt.common.timestamps import MAX_TIMESTAMP
from duckrt.graph.nodes import Graph, get_node_table_name
from duckrt.graph.query_rows import VisibilityRules
from duckrt.schema.model import Table

ID_BITS = 32
NODE_BITS = 42  # the slot and the id
FORECAST_LABEL_CELLS = 2  # the label and its time

# `ancestor_visible_at` applies where the parent is an ancestor of a row that is predicted at its own creation.
_PARENT_LIST_TYPE = "STRUCT(node BIGINT, visible_at BIGINT, ancestor_visible_at BIGINT)[]"


@dataclass(frozen=True)
class CellCountSql:
    """SQL over the alias `r` that counts the cells of a row, excluding its label."""

    fixed: str  # the number of cells that do not depend on the cutoff time
    dates: tuple[str, ...]  # for each cell that may be masked, the time at which it becomes available


def build_node_sql(slot: int, id_sql: str) -> str:
    return f"({slot << ID_BITS}::BIGINT + {id_sql})"


def get_label_slot(graph: Graph) -> int:
    return len(graph.schema.tables)


def build_label_node_sql(graph: Graph, visibility: VisibilityRules, alias: str) -> str:
    """Return the node that carries the label `alias`."""
    if visibility.is_forecast:
        return build_node_sql(get_label_slot(graph), f"{alias}.id")
    return build_node_sql(graph.target_table.index, f"{alias}.row")


def build_network_sql(graph: Graph, visibility: VisibilityRules, cell_counts: Mapping[Table, CellCountSql]) -> str:
    """Select a row for each node. Random choices hash a node's `stable_id`, which hidden rows cannot change."""
    select_sqls = [
        _build_table_nodes_sql(graph, visibility, table, cell_count) for table, cell_count in cell_counts.items()
    ]
    if visibility.is_forecast:
        select_sqls.append(_build_forecast_label_nodes_sql(graph, visibility))
    return build_union_all(select_sqls)


def build_links_sql(node_table: str) -> str:
    """Select a row for each child and parent."""
    return f"""SELECT child, stable_id, visible_at, p.node AS parent, p.ancestor_visible_at AS parent_visible_at
FROM (SELECT node AS child, stable_id, visible_at, unnest(parents) AS p FROM {node_table})"""


def _build_parent_struct_sql(visibility: VisibilityRules, table: Table, alias: str) -> str:
    return (
        f"{{'node': {build_node_sql(table.index, f'{alias}.id')}, 'visible_at': {alias}.visible_at, "
        f"'ancestor_visible_at': {visibility.build_parent_visible_at_sql(table, alias)}}}"
    )


def _build_table_nodes_sql(graph: Graph, visibility: VisibilityRules, table: Table, cell_count: CellCountSql) -> str:
    from_sql = f"{get_node_table_name(table)} r"
    parent_sqls = []
    for link in sorted(graph.schema.get_links_from(table), key=lambda link: link.columns[0].index):
        alias = f"parent_{link.index}"
        from_sql += f" LEFT JOIN {get_node_table_name(link.parent)} {alias} ON {alias}.id = r.{link.field}"
        parent_sqls.append(_build_parent_struct_sql(visibility, link.parent, alias))

    node_sql = build_node_sql(table.index, "r.id")
    stable_id_sql = node_sql
    visible_at_sql = "r.visible_at"
    label_id_sql = "NULL::BIGINT"
    if table is graph.target_table and not visibility.is_forecast:
        from_sql += f" LEFT JOIN {visibility.label_table} l ON l.row = r.id"
        label_id_sql = "l.id"
        if visibility.rows_are_labels:
            visible_at_sql = f"coalesce(l.label_available_at, {MAX_TIMESTAMP})"
            # The query rows are in this table too, and shift the row ids, but not the label ids.
            stable_id_sql = build_node_sql(table.index, "l.id")
    return f"""SELECT {node_sql} AS node, {stable_id_sql} AS stable_id, {visible_at_sql} AS visible_at,
    {label_id_sql} AS label_id, ({cell_count.fixed})::INTEGER AS fixed_cells,
    [{join_with_commas(cell_count.dates)}]::BIGINT[] AS dates,
    list_filter([{join_with_commas(parent_sqls)}]::{_PARENT_LIST_TYPE}, lambda p: p.node IS NOT NULL) AS parents
FROM {from_sql}"""


def _build_forecast_label_nodes_sql(graph: Graph, visibility: VisibilityRules) -> str:
    return f"""SELECT {build_label_node_sql(graph, visibility, "l")} AS node, node AS stable_id,
    l.label_available_at AS visible_at, l.id AS label_id, {FORECAST_LABEL_CELLS - 1} AS fixed_cells, [] AS dates,
    [{_build_parent_struct_sql(visibility, graph.target_table, "r")}] AS parents
FROM {visibility.label_table} l JOIN {get_node_table_name(graph.target_table)} r ON r.id = l.row"""
