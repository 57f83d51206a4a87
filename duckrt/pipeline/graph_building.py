"""Builds the time-ordered node tables from the raw tables in the workspace."""

from contextlib import ExitStack

from duckrt.common.workspace import Workspace
from duckrt.graph.node_builder import NodeTableBuilder
from duckrt.graph.nodes import Graph
from duckrt.pipeline.label_availability import apply_label_availability
from duckrt.pipeline.schema_resolution import check_stored_schema
from duckrt.planner.plan import CallPlan
from duckrt.schema.model import Table
from duckrt.schema.nested_values import use_field_columns


def build_graph(plan: CallPlan, workspace: Workspace, partial_tables: frozenset[Table] = frozenset()) -> Graph:
    """`partial_tables` are the tables of which only some rows have been transferred."""
    assert plan.query
    with workspace.time_stage("graph"), ExitStack() as stack:
        if plan.model_table:
            check_stored_schema(plan, workspace, partial_tables)
            stack.enter_context(use_field_columns(workspace, plan.schema.tables))
        apply_label_availability(plan.query, workspace)
        end_times = {table: max(plan.query.anchors) for table in _list_truncated_tables(plan, partial_tables)}
        builder = NodeTableBuilder(workspace, plan.schema, plan.query.target_table, partial_tables, end_times)
        return builder.build_graph()


def _list_truncated_tables(plan: CallPlan, partial_tables: frozenset[Table]) -> list[Table]:
    """Return the tables whose rows after the last anchor were needed only by the schema and leakage checks."""
    query = plan.query
    assert query
    if not query.anchors or plan.function.reads_later_rows:
        return []
    complete_tables = {query.target_table, *(known.table for known in query.known_ahead)}
    return [
        table
        for table in plan.schema.tables
        # A parent is kept whole, since its children may be dated before it.
        if table.time_column and not plan.schema.get_links_to(table) and table not in complete_tables | partial_tables
    ]
