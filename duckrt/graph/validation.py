"""Checks of keys, time columns and links against the rows in the workspace, run while the graph is built."""

from duckrt.common.errors import DuckrtError
from duckrt.common.sql_text import join_with_commas
from duckrt.common.workspace import Workspace
from duckrt.schema.collations import build_collated_sql, list_link_collations
from duckrt.schema.integer_counts import count_integer_values
from duckrt.schema.model import Column, Link, Schema, Table
from duckrt.schema.raw_tables import (
    build_created_at_sql,
    build_join_condition_sql,
    build_not_null_sql,
    get_raw_table_name,
)
from duckrt.schema.types import build_from_wire_sql


def check_unique_keys(workspace: Workspace, schema: Schema, table: Table, is_target: bool) -> None:
    """Raise if a key that a link refers to, or the target table's own key, has a duplicate value."""
    keys = {(link.parent_columns, tuple(list_link_collations(link))) for link in schema.get_links_to(table)}
    if is_target and table.key_columns:
        keys.add((table.key_columns, tuple(column.collation for column in table.key_columns)))
    for key, collations in keys:
        from_sql = (
            f"FROM {get_raw_table_name(table)} r "
            f"WHERE {build_not_null_sql(key, 'r')}{' AND is_new = 0' if is_target else ''}"
        )
        if (counts := count_integer_values(workspace.fetch_row, key, from_sql)) and counts[0] == counts[1]:
            continue
        formatted = join_with_commas(
            f"min({build_from_wire_sql(column.field, column.type)}::VARCHAR)" for column in key
        )
        groups_sql = join_with_commas(map(build_collated_sql, (column.field for column in key), collations))
        duplicates = workspace.fetch_rows(
            f"SELECT {formatted} {from_sql} GROUP BY {groups_sql} HAVING count(*) > 1 ORDER BY ALL LIMIT 1"
        )
        if not duplicates:
            continue
        key_name = table.format_columns(*key)
        is_inferred = is_target and table.key_provenance and table.key_provenance.source == "inferred"
        alternative = f", or rule it out with 'not {key_name}'" if is_inferred else ""
        raise DuckrtError(
            f"The key {key_name} is not unique: more than one row has {join_with_commas(duplicates[0])}. "
            f"Remove the duplicates in a view, or declare the correct key with keys := [...]{alternative}."
        )


def check_time_column(workspace: Workspace, table: Table, time_column: Column, is_partial: bool) -> None:
    """Report the number of rows that have no time, unless only some rows are present."""
    (null_count,) = workspace.fetch_row(
        f"SELECT count(*) FROM {get_raw_table_name(table)} r WHERE {build_created_at_sql(time_column, 'r')} IS NULL"
    )
    if null_count and not is_partial:
        workspace.add_notice(f"{null_count:,} rows of '{table.name}' have no {time_column.name}, and were left out.")


def check_link_matches(workspace: Workspace, link: Link, child_node_table: str, is_truncated: bool) -> None:
    """Report the rows whose foreign key matches no parent. Raise if an explicit link matches none at all."""
    # The node table of an untimed child omits rows with no parent, so those are counted in the raw table.
    counted_table = child_node_table if link.child.time_column else get_raw_table_name(link.child)
    not_null_count, match_count = workspace.fetch_row(
        f"SELECT (SELECT count(*) FROM {counted_table} r WHERE {build_not_null_sql(link.columns, 'r')}), "
        f"count({link.field}) FROM {child_node_table}"
    )
    if not_null_count and not match_count and link.provenance.source != "inferred" and not _has_match(workspace, link):
        raise DuckrtError(
            f"No row of the link {link} matches a parent row. Check its columns, "
            f"or remove it with links := ['not {link.name}']."
        )
    if match_count < not_null_count:
        orphan_count = not_null_count - match_count
        period = " up to the anchor" if is_truncated else ""
        workspace.add_notice(f"{orphan_count:,} of {not_null_count:,} rows have no parent along {link}{period}.")


def _has_match(workspace: Workspace, link: Link) -> bool:
    """Search the raw tables, since the node table may omit the rows after the anchor."""
    return bool(
        workspace.fetch_rows(
            f"SELECT 1 FROM {get_raw_table_name(link.child)} c JOIN {get_raw_table_name(link.parent)} p "
            f"ON {build_join_condition_sql(link, 'c', 'p')} LIMIT 1"
        )
    )
