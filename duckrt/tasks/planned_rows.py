"""Rows of the target's event table that hold only a plan, such as next week's promotion with no sales yet.

They are moved out of the table before its schema is inferred. So they are not events, they do not move the default
anchor, and their empty columns do not look like a leak. Only covariates read them.
"""

from duckrt.common.workspace import Workspace
from duckrt.graph.nodes import get_node_table_name
from duckrt.schema.model import Schema, Table
from duckrt.schema.raw_tables import get_raw_table_name
from duckrt.schema.types import DATETIME_FAMILIES
from duckrt.tasks.query import PredictionQuery


def move_planned_rows(workspace: Workspace, schema: Schema, query: PredictionQuery) -> None:
    """A row is a plan if the columns that the target reads are NULL, or for a row count, all its other numbers."""
    for index, known in enumerate(query.known_ahead):
        table = known.table
        columns = [column for column in table.columns if not column.nested_field]
        numbers = [column for column in columns if schema.get_column_role(table, column) == "number"]
        outcome_columns = [
            column
            for column in query.list_aggregated_columns(table) or numbers
            if column not in known.columns and column.family not in DATETIME_FAMILIES
        ]
        has_outcomes = known.columns and outcome_columns and table in query.aggregated_tables
        is_plan_sql = " AND ".join(f"{column.field} IS NULL" for column in outcome_columns) if has_outcomes else "false"
        workspace.create_table(_get_table_name(index), f"FROM {get_raw_table_name(table)} WHERE {is_plan_sql}")
        workspace.fetch_arrow(f"DELETE FROM {get_raw_table_name(table)} WHERE {is_plan_sql}")


def build_known_rows_sql(query: PredictionQuery, table: Table) -> str:
    """Return all the rows of a table of `known_ahead`. Only its own columns are set in the rows that were moved."""
    index = [known.table for known in query.known_ahead].index(table)
    return f"(FROM {get_node_table_name(table)} UNION ALL BY NAME FROM {_get_table_name(index)})"


def _get_table_name(index: int) -> str:
    return f"planned_rows_{index}"
