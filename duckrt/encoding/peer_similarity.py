"""The similarity between a query row and the labeled rows of its context, which no aggregate feature captures."""

import numpy as np

from duckrt.graph.assumptions import gather_with_assumptions, get_actual_graph
from duckrt.graph.nodes import Graph, build_value_sql, get_node_table_name, to_int_array
from duckrt.graph.profile import ColumnKind, DatabaseProfile

MAX_COMPARED_COLUMNS = 8  # links, and as many categories
MAX_SIMILARITY = 3


def _list_category_sqls(graph: Graph, profile: DatabaseProfile) -> list[str]:
    sqls = []
    for column in graph.target_table.columns:
        column_profile = profile.tables[graph.target_table.index].columns.get(column.index)
        if column.available_at:
            continue
        if column_profile and column_profile.frequent_values and column_profile.kind == ColumnKind.CATEGORY:
            sqls.append(build_value_sql(column, "r"))
    return sqls


def compute_peer_similarity(
    graph: Graph, profile: DatabaseProfile, query_row_ids: np.ndarray, peer_row_ids: np.ndarray, run_starts: np.ndarray
) -> np.ndarray:
    """[2, peers]: the number of parents, and of categories, that each peer shares with its query row.

    The arguments are [peers]. Counts are centered within each run of peers, which `run_starts` identifies.
    """
    link_sqls = [f"r.{link.columns[-1].field}" for link in graph.schema.get_links_from(graph.target_table)]
    groups = (link_sqls, _list_category_sqls(graph, profile))
    compared = [(group_index, sql) for group_index, sqls in enumerate(groups) for sql in sqls[:MAX_COMPARED_COLUMNS]]
    similarity = np.zeros((len(groups), len(query_row_ids)))
    if not compared:
        return similarity
    columns = {f"hash_{index}": f"hash({sql}) >> 1" for index, (_, sql) in enumerate(compared)}
    table_name = get_node_table_name(graph.target_table)
    query_hashes = gather_with_assumptions(graph, query_row_ids, table_name, query_row_ids, columns)
    peer_hashes = get_actual_graph(graph).gather_rows(table_name, peer_row_ids, columns)
    run_sizes = np.bincount(run_starts)[run_starts]
    for (group_index, _), name in zip(compared, columns, strict=True):
        is_equal = to_int_array(query_hashes[name]) == to_int_array(peer_hashes[name])
        similarity[group_index] += is_equal - np.bincount(run_starts, is_equal)[run_starts] / run_sizes
    return np.clip(2 * similarity, -MAX_SIMILARITY, MAX_SIMILARITY)
