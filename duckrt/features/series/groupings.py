"""The parents and categories through which entities pool their seasons."""

from dataclasses import dataclass

import numpy as np

from duckrt.features.calculator import FeatureCalculator
from duckrt.graph.cells import gather_available_cells
from duckrt.graph.join_paths import JoinPath
from duckrt.graph.nodes import Graph, build_value_sql, to_int_array
from duckrt.graph.profile import ColumnKind, DatabaseProfile
from duckrt.graph.query_rows import QueryRows

MAX_GROUPINGS = 8


@dataclass(frozen=True)
class Grouping:
    path: JoinPath  # to the entity itself, or to an ancestor
    column: int | None = None  # entities are grouped by this column's value, or else by the ancestor


def list_groupings(graph: Graph, profile: DatabaseProfile, ancestor_paths: list[JoinPath]) -> list[Grouping]:
    groupings = []
    for path in ancestor_paths:
        table = path.get_ancestor_table(graph.schema, graph.target_table)
        if path.parent_links:
            groupings.append(Grouping(path))
        elif len(table.key_columns) > 1:
            unlinked_columns = [column for column in table.key_columns if not graph.schema.find_link(table, column)]
            groupings += [Grouping(path, column.index) for column in unlinked_columns]
        table_profile = profile.tables[table.index]
        for index, column in table_profile.columns.items():
            # A column whose values do not repeat, such as a name, groups no more than its row does.
            has_repeats = round(max(column.frequencies, default=0) * table_profile.row_count) > 1
            if column.kind == ColumnKind.CATEGORY and has_repeats:
                groupings.append(Grouping(path, index))
    return groupings[:MAX_GROUPINGS]


def fetch_group_keys(
    graph: Graph, calculator: FeatureCalculator, rows: QueryRows, groupings: list[Grouping]
) -> np.ndarray:
    """[groupings, rows]: a hash of the group, which a stored model can match in later data, or -1."""
    keys = np.zeros((len(groupings), len(rows)), np.int64)
    for index, grouping in enumerate(groupings):
        table = grouping.path.get_ancestor_table(graph.schema, graph.target_table)
        columns = {} if grouping.column is None else {"key": table.get_column_by_index(grouping.column)}
        value_sql = build_value_sql(columns["key"], "r") if columns else "r.row_hash"
        key_sql = f"CASE WHEN {value_sql} IS NOT NULL THEN (hash({value_sql}) >> 1)::BIGINT END"
        ids = calculator.find_ancestors(grouping.path.parent_links)
        keys[index] = to_int_array(gather_available_cells(graph, table, ids, rows, {"key": key_sql}, columns)["key"])
    return keys
