"""Reads cells as they stood at each query row's cutoff time."""

from collections.abc import Mapping

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from duckrt.common.timestamps import MAX_TIMESTAMP
from duckrt.graph.assumptions import gather_with_assumptions
from duckrt.graph.nodes import Graph, get_node_table_name, to_int_array
from duckrt.graph.query_rows import QueryRows
from duckrt.schema.availability import build_available_at_sql
from duckrt.schema.model import Column, Table


def gather_available_cells(
    graph: Graph,
    table: Table,
    ids: np.ndarray,
    query_rows: QueryRows,
    sqls: Mapping[str, str],
    columns: Mapping[str, Column],
) -> pa.Table:
    """Evaluate `sqls` (name -> SQL over the alias `r`) on row `ids[i]` of `table`, for `query_rows[i]`.

    `columns` gives the column that an entry of `sqls` reads. That entry is NULL where the cell is not yet available.
    """
    time_sqls = {name: sql for name, column in columns.items() if (sql := build_available_at_sql(column, "r"))}
    time_names = {sql: f"available_at_{index}" for index, sql in enumerate(dict.fromkeys(time_sqls.values()))}
    selected = {**sqls, **{name: sql for sql, name in time_names.items()}}
    rows = gather_with_assumptions(graph, query_rows.row_id, get_node_table_name(table), ids, selected)
    cells = {name: rows[name] for name in sqls}
    for name, sql in time_sqls.items():
        is_available = to_int_array(rows[time_names[sql]], MAX_TIMESTAMP) <= query_rows.cutoff_time
        cells[name] = pc.if_else(pa.array(is_available), cells[name], pa.scalar(None, cells[name].type))
    return pa.table(cells)
