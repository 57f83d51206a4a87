"""Proposes candidate links from names and types, favoring recall. `link_verification` selects among them."""

from collections.abc import Iterator

from duckrt.schema.model import Column, KeyTier, Link, MatchLevel, Provenance, RoleExclusions, Schema, Table
from duckrt.schema.naming import ColumnName, get_layer_rank, get_table_stem, parse_column_name, singularize
from duckrt.schema.parent_index import ParentCandidate, ParentIndex, get_referenced_key
from duckrt.schema.types import KEY_FAMILIES, TypeFamily, get_element_type, get_type_family, has_text_wire_type


def propose_links(schema: Schema, target_table: Table | None, exclusions: RoleExclusions) -> None:
    """Append candidate links to `schema.links`. A column may get several, in order of preference."""
    parent_index = ParentIndex(_list_possible_parents(schema, target_table))
    assigned_columns = {link.columns[-1] for link in schema.links if not link.parent.derived_from} | exclusions.links
    for child in schema.tables:
        columns = [
            column
            for column in child.columns
            if column not in assigned_columns
            and not column.exclusion
            and (column.family in KEY_FAMILIES or (child is target_table and _is_list_of_keys(column)))
        ]
        proposed_pairs = set()
        for column, candidate in _iter_parent_candidates(parent_index, child, columns):
            pair = (column, candidate.key_column)
            if pair not in proposed_pairs and (link := _build_link(child, column, candidate)):
                proposed_pairs.add(pair)
                schema.links.append(link)


def is_likely_link(link: Link) -> bool:
    """Return whether `link` is reliable enough to determine result columns, which are fixed before rows are read."""
    if link.match_level != MatchLevel.PARTIAL:
        return link.match_level == MatchLevel.EXACT
    key_column = link.parent_columns[-1]
    key_tier = link.parent.key_candidates.get(key_column, KeyTier.FIRST_ID)
    return link.columns[-1].name.lower() == key_column.name.lower() and key_tier <= KeyTier.FIRST_ID


def _list_possible_parents(schema: Schema, target_table: Table | None) -> list[Table]:
    """Return the tables that links may reference: the target table first, then final tables before staging tables."""
    unversioned_stems = {get_table_stem(table) for table in schema.tables if not table.validity_columns}
    tables = []
    for table in schema.tables:
        # If a table has a snapshot, links reference the table itself, and the snapshot becomes its child.
        is_snapshot_of_other = table.validity_columns and get_table_stem(table) in unversioned_stems
        if not table.exclusion and (table is target_table or not is_snapshot_of_other):
            tables.append(table)
    return sorted(tables, key=lambda table: (table is not target_table, get_layer_rank(table)))


def _is_list_of_keys(column: Column) -> bool:
    return column.family is TypeFamily.LIST and get_type_family(get_element_type(column.type)) in KEY_FAMILIES


def _parse_link_name(table: Table, column: Column) -> ColumnName:
    """Parse the name of `column`. A list is parsed in the singular, so tag_ids is equivalent to tag_id."""
    name = parse_column_name(table, column)
    if column.family is not TypeFamily.LIST:
        return name
    stem = tuple(map(singularize, name.stem))
    return ColumnName(stem[:-1], "id") if stem[-1:] == ("id",) else ColumnName(stem, name.id_marker)


def _iter_parent_candidates(
    parent_index: ParentIndex, child: Table, columns: list[Column]
) -> Iterator[tuple[Column, ParentCandidate]]:
    """Yield the matches by name for all `columns`, then the matches by role for those with no exact match."""
    linked_tables = []
    unmatched_columns = []
    for column in columns:
        name = _parse_link_name(child, column)
        key_tier = child.key_candidates.get(column, KeyTier.TEXT)
        if not name.stem or key_tier == KeyTier.TABLE_ID:
            continue
        is_own_id = key_tier <= KeyTier.ABBREVIATED_ID
        candidates = parent_index.find_by_name(child, column, name)
        if not candidates and name.id_marker and not is_own_id:
            candidates = parent_index.find_by_similar_name(child, name)
        for candidate in candidates:
            yield column, candidate
        exact_parents = [candidate.table for candidate in candidates if candidate.match_level == MatchLevel.EXACT]
        linked_tables += exact_parents
        if not exact_parents and not is_own_id and column.family is not TypeFamily.LIST:
            unmatched_columns.append((column, name))
    linked_tables = list(dict.fromkeys(linked_tables))
    for column, name in unmatched_columns:
        for candidate in parent_index.find_by_role(child, column, name, linked_tables):
            yield column, candidate


def _build_link(child: Table, column: Column, candidate: ParentCandidate) -> Link | None:
    """Build the link, or return None if `child` lacks compatible columns for all parts of the parent's key."""
    parent, key_column, match_level, note = candidate
    if match_level == MatchLevel.VALUES_ONLY and has_text_wire_type(column.type) != has_text_wire_type(key_column.type):
        return None
    known_key = get_referenced_key(parent)
    parent_columns = known_key if key_column in known_key else (key_column,)
    counterparts = [column if part is key_column else child.find_column(part.name) for part in parent_columns]
    child_columns = tuple(part for part in counterparts if part and not part.exclusion)
    if len(set(child_columns)) < len(parent_columns) or child_columns == parent_columns:
        return None
    return Link(child, child_columns, parent, parent_columns, Provenance("inferred", note), match_level=match_level)
