"""Paths over foreign keys from a query row to the rows that its features and its context are built from."""

from dataclasses import dataclass

import numpy as np

from duckrt.graph.nodes import Graph, get_node_table_name, to_int_array
from duckrt.graph.profile import DatabaseProfile, select_profile_ids
from duckrt.graph.query_rows import VisibilityRules
from duckrt.schema.model import Link, Schema, Table

MAX_ANCESTOR_PATHS = 12
MAX_DESCENDANT_PATHS = 32  # to events, and to labels
MAX_LINKS_ABOVE_ENTITY = 2
MIN_SHORTCUT_AGREEMENT = 0.98


@dataclass(frozen=True)
class JoinPath:
    """From the query row up `parent_links` to an ancestor, then down `child_links`. Both index `Schema.links`."""

    parent_links: tuple[int, ...] = ()
    child_links: tuple[int, ...] = ()

    def get_ancestor_table(self, schema: Schema, target_table: Table) -> Table:
        return schema.links[self.parent_links[-1]].parent if self.parent_links else target_table

    def get_end_table(self, schema: Schema, target_table: Table) -> Table:
        if self.child_links:
            return schema.links[self.child_links[-1]].child
        return self.get_ancestor_table(schema, target_table)


@dataclass
class JoinPaths:
    ancestor_paths: list[JoinPath]  # to the query row itself, and to its ancestors
    event_paths: list[JoinPath]  # to the descendants of an ancestor
    label_paths: list[JoinPath]  # to the rows of the target table that share an ancestor with the query row


@dataclass(frozen=True)
class PathJoinSql:
    """SQL fragments that join the end rows of a path, with the alias `e`, to their ancestor."""

    from_sql: str  # the FROM clause, without the keyword; an intermediate table has the alias `m`
    ancestor_id_sql: str
    intermediate_time_sqls: tuple[str, ...]  # `visible_at` of the intermediate row, if the path has one

    def build_visible_at_sql(self, *time_sqls: str) -> str:
        """Return the latest of `time_sqls` and the intermediate row's `visible_at`."""
        all_time_sqls = [*time_sqls, *self.intermediate_time_sqls]
        return all_time_sqls[0] if len(all_time_sqls) == 1 else f"greatest({', '.join(all_time_sqls)})"


def build_path_join_sql(schema: Schema, path: JoinPath, end_table: str, keep_unmatched: bool = False) -> PathJoinSql:
    """Join `end_table`, a node table or a label table, up the child links of `path`.

    With no child links, `end_table` is a label table and the ancestor is the labeled row. With `keep_unmatched`, an
    end row whose intermediate row is missing is kept, with a NULL ancestor.
    """
    links = [schema.links[index] for index in path.child_links]
    if len(links) <= 1:
        return PathJoinSql(f"{end_table} e", f"e.{links[0].field if links else 'row'}", ())
    upper_link, lower_link = links
    join_type = "LEFT JOIN" if keep_unmatched else "JOIN"
    from_sql = f"{end_table} e {join_type} {get_node_table_name(upper_link.child)} m ON m.id = e.{lower_link.field}"
    return PathJoinSql(from_sql, f"m.{upper_link.field}", ("m.visible_at",))


def find_join_paths(graph: Graph, profile: DatabaseProfile, visibility: VisibilityRules) -> JoinPaths:
    """List the ancestors of a query row, and the descendants of its entity and of that entity's parents."""
    schema = graph.schema
    target_table = graph.target_table
    entity_depth = visibility.entity_depth
    ancestor_paths = _find_ancestor_paths(schema, target_table, entity_depth + MAX_LINKS_ABOVE_ENTITY)
    event_paths = []
    label_paths = [JoinPath()] if visibility.is_forecast else []
    for ancestor_path in ancestor_paths:
        parent_links = ancestor_path.parent_links
        if not entity_depth <= len(parent_links) <= entity_depth + 1:
            continue
        is_self_reference = bool(parent_links) and ancestor_path.get_end_table(schema, target_table) is target_table
        if is_self_reference and not visibility.is_forecast:
            label_paths.append(ancestor_path)
        for links in _find_child_link_chains(graph, profile, ancestor_path, len(parent_links) > entity_depth):
            path = JoinPath(parent_links, tuple(link.index for link in links))
            end_table = links[-1].child
            if end_table is target_table:
                label_paths.append(path)
            crosses_labels = visibility.rows_are_labels and any(link.child is target_table for link in links)
            if not crosses_labels and profile.tables[end_table.index].row_count:
                event_paths.append(path)
    event_paths.sort(key=lambda path: len(path.parent_links) + len(path.child_links))
    return JoinPaths(ancestor_paths, event_paths[:MAX_DESCENDANT_PATHS], label_paths[:MAX_DESCENDANT_PATHS])


def _find_ancestor_paths(schema: Schema, target_table: Table, max_depth: int) -> list[JoinPath]:
    """Search breadth first, starting with the empty path."""
    paths = [JoinPath()]
    min_depths = {target_table: 0}
    for path in paths:  # the list is also the queue
        if len(path.parent_links) == max_depth:
            break
        for link in schema.get_links_from(path.get_ancestor_table(schema, target_table)):
            if link.index in path.parent_links:
                continue
            parent_links = (*path.parent_links, link.index)
            depth = len(parent_links)
            has_self_link = any(schema.links[index].child is schema.links[index].parent for index in parent_links)
            # A longer path to a table that a shorter path reaches nearly always ends at the same row.
            if has_self_link or min_depths.setdefault(link.parent, depth) == depth:
                paths.append(JoinPath(parent_links))
    return paths[:MAX_ANCESTOR_PATHS]


def _find_child_link_chains(
    graph: Graph, profile: DatabaseProfile, ancestor_path: JoinPath, is_above_entity: bool
) -> list[tuple[Link, ...]]:
    """List the chains of one or two links down from an ancestor.

    Above the entity, a chain of two links must descend the ancestor path and end at the target table.
    """
    schema = graph.schema
    chains: list[tuple[Link, ...]] = []
    for upper_link in schema.get_links_to(ancestor_path.get_ancestor_table(schema, graph.target_table)):
        chains.append((upper_link,))
        for lower_link in schema.get_links_to(upper_link.child):
            returns_to_target = (
                lower_link.child is graph.target_table and upper_link.index in ancestor_path.parent_links
            )
            if lower_link is upper_link or (is_above_entity and not returns_to_target):
                continue
            if not _has_shortcut(graph, profile, upper_link, lower_link):
                chains.append((upper_link, lower_link))
    return chains


def _has_shortcut(graph: Graph, profile: DatabaseProfile, upper_link: Link, lower_link: Link) -> bool:
    """Test whether one direct link reaches the same ancestor as the two, as from invoice lines to the customer."""
    end_table = lower_link.child
    direct_fields = [link.field for link in graph.schema.get_links_from(end_table) if link.parent is upper_link.parent]
    if not direct_fields or end_table is lower_link.parent or upper_link.child is upper_link.parent:
        return False
    ids = select_profile_ids(profile.tables[end_table.index].row_count)
    link_columns = {field: f"r.{field}" for field in (lower_link.field, *direct_fields)}
    end_rows = graph.gather_rows(get_node_table_name(end_table), ids, link_columns)

    # An id at or above a profile's row_count belongs to a row after the cutoff time.
    intermediate_ids = to_int_array(end_rows[lower_link.field])
    intermediate_ids = np.where(
        intermediate_ids < profile.tables[upper_link.child.index].row_count, intermediate_ids, -1
    )
    intermediate_rows = graph.gather_rows(
        get_node_table_name(upper_link.child), intermediate_ids, {"ancestor_id": f"r.{upper_link.field}"}
    )
    ancestor_ids = to_int_array(intermediate_rows["ancestor_id"])
    is_visible = (ancestor_ids >= 0) & (ancestor_ids < profile.tables[upper_link.parent.index].row_count)
    min_match_count = MIN_SHORTCUT_AGREEMENT * is_visible.sum()
    return any(
        (to_int_array(end_rows[field]) == ancestor_ids)[is_visible].sum() >= min_match_count for field in direct_fields
    )
