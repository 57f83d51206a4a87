"""Counterfactual values from the `assume` argument.

A query row sees them only in its own row, so its prediction does not depend on the other query rows.
"""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from duckrt.common.errors import DuckrtError
from duckrt.common.sql_text import join_with_commas
from duckrt.graph.nodes import Graph, build_folded_text_sql, get_node_table_name, to_int_array
from duckrt.schema.model import Column, Link, Table
from duckrt.schema.types import TypeFamily, get_wire_type


@dataclass
class Assumption:
    table: Table  # the target table, or the entity table of a label table
    column: Column
    value: int | float | str | None  # in the column's wire type


@dataclass(frozen=True)
class _TableOverride:
    rows_sql: str  # the node table, with the assumed values in every row
    link: Link | None  # from the target table to this table; None for the target table itself


class CounterfactualGraph(Graph):
    """A view of `graph` for prediction, which shares its node tables. Fits and labels use `actual_graph`."""

    def __init__(self, graph: Graph, assumptions: list[Assumption]) -> None:
        vars(self).update(vars(graph))
        self.actual_graph = graph
        self.overrides: dict[str, _TableOverride] = {}  # by node table name
        for table in dict.fromkeys(assumption.table for assumption in assumptions):
            is_target = table is self.target_table
            links = [link for link in self.schema.get_links_from(self.target_table) if link.parent is table]
            table_assumptions = [assumption for assumption in assumptions if assumption.table is table]
            for assumption in table_assumptions:
                self._validate_assumption(assumption, is_reachable=is_target or bool(links))
            _check_assumed_cells_available(table, [assumption.column for assumption in table_assumptions])
            rows_sql = self._create_override(table, table_assumptions)
            self.overrides[get_node_table_name(table)] = _TableOverride(rows_sql, None if is_target else links[0])

    def _create_override(self, table: Table, assumptions: list[Assumption]) -> str:
        """Store the assumed values in a one-row table, and return a subquery that applies them to `table`."""
        values_table = f"assumed_{table.index}"
        columns = [assumption.column for assumption in assumptions]
        casts = join_with_commas(
            f"{column.field}::{get_wire_type(column.type)} AS {column.field}" for column in columns
        )
        values = {assumption.column.field: [assumption.value] for assumption in assumptions}
        self.workspace.create_table(values_table, f"SELECT {casts} FROM assumed", assumed=values)
        replacements = join_with_commas(f"a.{column.field} AS {column.field}" for column in columns)
        return f"(SELECT t.* REPLACE ({replacements}) FROM {get_node_table_name(table)} t, {values_table} a)"

    def _validate_assumption(self, assumption: Assumption, is_reachable: bool) -> None:
        table = assumption.table
        column = assumption.column
        role = self.schema.get_column_role(table, column) if is_reachable else "skipped"
        name = table.format_columns(column)
        if role in ("skipped", "identifier"):
            raise DuckrtError(
                f"assume has '{name}', which this call does not read. See rt_schema() for the reason, or remove it."
            )
        if role in ("key", "link", "time"):
            raise DuckrtError(
                f"assume cannot change '{name}', which is a {role}. Pass such a row in new_rows := '...' instead."
            )
        if column.family is TypeFamily.TEXT and assumption.value is not None:
            (value_exists,) = self.workspace.fetch_row(
                f"SELECT count(*) > 0 FROM {get_node_table_name(table)} r, assumed "
                f"WHERE {build_folded_text_sql(column, 'r')} = lower(trim(assumed.value))",
                assumed={"value": [assumption.value]},
            )
            if not value_exists:
                self.workspace.add_notice(f"No row of '{name}' holds the assumed value '{assumption.value}'.")


def _check_assumed_cells_available(table: Table, columns: list[Column]) -> None:
    """Raise an error for an assumed value that would be masked wherever its row is still open."""
    for column in columns:
        if (date := column.available_at) and date not in columns:
            raise DuckrtError(
                f"assume has '{table.format_columns(column)}', which is unknown until {date.name}. "
                f"Also assume a {date.name} before the anchor, or remove it."
            )


def get_actual_graph(graph: Graph) -> Graph:
    return graph.actual_graph if isinstance(graph, CounterfactualGraph) else graph


def gather_with_assumptions(
    graph: Graph, query_row_ids: np.ndarray, table: str, ids: np.ndarray, columns: Mapping[str, str]
) -> pa.Table:
    """Like `Graph.gather_rows`, where row `ids[i]` is read for the query row `query_row_ids[i]`.

    Assumed values apply where that row is the query row itself, or its entity.
    """
    rows = graph.gather_rows(table, ids, columns)
    if not isinstance(graph, CounterfactualGraph) or table not in graph.overrides:
        return rows
    override = graph.overrides[table]
    overridden_ids = query_row_ids
    if override.link:
        target_node_table = get_node_table_name(graph.target_table)
        parents = graph.gather_rows(target_node_table, query_row_ids, {"parent_id": f"r.{override.link.field}"})
        overridden_ids = to_int_array(parents["parent_id"])
    assumed_rows = graph.gather_rows(override.rows_sql, ids, columns)
    indices = np.arange(len(ids)) + len(ids) * (ids == overridden_ids)
    return pa.concat_tables([rows, assumed_rows]).take(indices)
