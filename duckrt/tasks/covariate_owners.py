"""Joins the rows of a table of `known_ahead` to the entities that they apply to."""

from duckrt.graph.nodes import get_node_table_name
from duckrt.schema.model import GIVEN, Link, Schema, Table
from duckrt.schema.raw_tables import build_join_condition_sql
from duckrt.tasks.paths import HopPath, find_owner_paths
from duckrt.tasks.planned_rows import build_known_rows_sql
from duckrt.tasks.query import PredictionQuery


def build_owner_join_sql(schema: Schema, query: PredictionQuery, table: Table, entities_table: str) -> tuple[str, bool]:
    """Return a FROM clause that joins `table`, as `k`, to its entities, and whether all entities share its rows."""
    entity_table = query.target_table
    relations = [f"{entities_table} JOIN {get_node_table_name(entity_table)} n USING (id)"]
    conditions = []

    def join_paths(paths: list[HopPath], start_alias: str) -> None:
        for path in paths:
            alias = start_alias
            for hop in path[:-1]:
                end_alias = f"n{len(relations)}"
                child, parent = (alias, end_alias) if hop.is_to_parent else (end_alias, alias)
                condition = f"{child}.{hop.link.field} = {parent}.id"
                relations.append(f"JOIN {get_node_table_name(hop.end_table)} {end_alias} ON {condition}")
                alias = end_alias
            # A row that holds only a plan has its keys, but no parent ids.
            conditions.append(build_join_condition_sql(path[-1].link, "k", alias))

    join_paths(find_owner_paths(schema, entity_table, table, query.via), "n")
    source_table = entity_table.derived_from
    # An entity with no table has no links. Each of its key columns matches through its source's link, or by name.
    for key_column in entity_table.key_columns if source_table and not conditions else ():
        assert source_table
        source_columns = (source_table.get_column(key_column.name),)
        links = [
            link
            for link in schema.get_links_from(source_table)
            if link.columns == source_columns and link.parent is not entity_table
        ]
        if links and (paths := find_owner_paths(schema, links[0].parent, table, query.via)):
            parent_alias = f"n{len(relations)}"
            condition = build_join_condition_sql(links[0], "n", parent_alias)
            relations.append(f"JOIN {get_node_table_name(links[0].parent)} {parent_alias} ON {condition}")
            join_paths(paths, parent_alias)
        elif column := table.find_column(key_column.name):
            conditions.append(
                build_join_condition_sql(Link(table, (column,), entity_table, (key_column,), GIVEN), "k", "n")
            )
    rows_sql = f"{build_known_rows_sql(query, table)} k"
    if not conditions:
        return rows_sql, True
    return f"{' '.join(relations)} JOIN {rows_sql} ON {' AND '.join(conditions)}", False
