"""Tests one candidate link against the rows: is the parent's key unique, and does it contain the child's values?"""

from dataclasses import dataclass
from itertools import combinations

from duckrt.common.sql_text import join_with_commas
from duckrt.schema.model import Column, KeyTier, Link, MatchLevel
from duckrt.schema.raw_tables import RawTables, build_join_condition_sql, build_not_null_sql
from duckrt.schema.types import KEY_FAMILIES, get_type_family, has_text_wire_type

MIN_CONTAINMENT = 0.9
# Sufficient for a self-reference, or for a column with the same name as the key.
MIN_SAME_NAME_CONTAINMENT = 0.5
# Small integers are valid ids of any table. The values of a real link also extend far into the parent's key range.
MIN_KEY_QUANTILE = 0.4
# A column that is named like a key and has fewer duplicates than this is still the key, so that they are reported.
MAX_DUPLICATE_FRACTION = 0.2
MAX_COMPOSITE_KEY_CANDIDATES = 4

_MIN_DISTINCT_VALUES = {MatchLevel.PARTIAL: 2, MatchLevel.VALUES_ONLY: 3}


@dataclass(frozen=True)
class LinkOverlap:
    """The overlap between the values of a link's child columns and those of its parent columns."""

    link: Link
    containment: float  # the fraction of the child's distinct values that occur in the parent
    coverage: float  # the fraction of the parent's distinct keys that occur in the child
    key_quantile: float = 1.0  # the fraction of the parent's keys up to the largest matched one, if they are numeric
    distinct_count: int = 0  # of the child's values


def match_link(link: Link, raw_tables: RawTables) -> LinkOverlap | None:
    """Return the overlap of `link` if it is sufficient for the link's match level, and otherwise None.

    If the parent's column is unique only in combination with others, `link` is extended to that composite key.
    """
    if not _resolve_parent_key(link, raw_tables):
        return None
    if link.is_list:
        return LinkOverlap(link, containment=1, coverage=1) if link.match_level <= MatchLevel.PARTIAL else None
    overlap = measure_overlap(link, raw_tables)
    return overlap if _is_sufficient(overlap) else None


def _is_sufficient(overlap: LinkOverlap) -> bool:
    link = overlap.link
    if link.match_level == MatchLevel.EXACT:
        return overlap.containment > 0 or overlap.distinct_count == 0
    column = link.columns[-1]
    has_key_name = column.name.lower() == link.parent_columns[-1].name.lower()
    if link.match_level == MatchLevel.PARTIAL and (has_key_name or link.child is link.parent):
        return overlap.containment >= MIN_SAME_NAME_CONTAINMENT
    return (
        overlap.containment >= MIN_CONTAINMENT
        and overlap.distinct_count >= _MIN_DISTINCT_VALUES[link.match_level]
        and (has_text_wire_type(column.type) or overlap.key_quantile >= MIN_KEY_QUANTILE)
    )


def _resolve_parent_key(link: Link, raw_tables: RawTables) -> bool:
    """Return whether `link` references a key of its parent, after extending it to a composite key if necessary."""
    parent = link.parent
    if link.parent_columns == parent.key_columns or raw_tables.is_unique(parent, link.parent_columns):
        return True
    key_column = link.parent_columns[-1]
    is_named_like_key = parent.key_candidates.get(key_column, KeyTier.TEXT) <= KeyTier.ABBREVIATED_ID
    if not is_named_like_key and key_column not in parent.key_columns:
        return False
    non_null_count, distinct_count = raw_tables.count_values(parent, link.parent_columns)
    if _extend_to_composite_key(link, raw_tables):
        return True
    has_few_duplicates = non_null_count - distinct_count <= max(MAX_DUPLICATE_FRACTION * non_null_count, 1)
    return link.match_level == MatchLevel.EXACT and has_few_duplicates and not parent.key_columns


def _find_shared_columns(link: Link) -> list[tuple[Column, Column]]:
    """Return the (child column, parent column) pairs, with the same name and family, that could extend `link`."""
    parent = link.parent
    # A key candidate after the first two columns is an alternative key, not the scope of this one.
    alternative_keys = parent.key_candidates.keys() - set(parent.columns[:2])
    pairs = []
    for parent_column in parent.columns:
        if get_type_family(parent_column.type) not in KEY_FAMILIES or parent_column.exclusion:
            continue
        if parent_column in link.parent_columns or parent_column in alternative_keys:
            continue
        column = link.child.find_column(parent_column.name)
        if column and column not in link.columns and column.family is parent_column.family and not column.exclusion:
            pairs.append((column, parent_column))
    return pairs[:MAX_COMPOSITE_KEY_CANDIDATES]


def _extend_to_composite_key(link: Link, raw_tables: RawTables) -> bool:
    """Add one or two shared columns to `link`, if that makes its parent columns unique. Returns whether it did."""
    if link.child is link.parent:
        return False
    shared_pairs = _find_shared_columns(link)
    for extra_pairs in (*combinations(shared_pairs, 1), *combinations(shared_pairs, 2)):
        pairs = [*extra_pairs, *zip(link.columns, link.parent_columns, strict=True)]
        pairs.sort(key=lambda pair: pair[1].index)
        columns, parent_columns = zip(*pairs, strict=True)
        if not raw_tables.is_unique(link.parent, parent_columns):
            continue
        # A price or a name can make the key unique by chance, but then most child rows no longer match.
        extended_link = Link(link.child, columns, link.parent, parent_columns, link.provenance)
        extended_containment = measure_overlap(extended_link, raw_tables).containment
        if extended_containment >= MIN_CONTAINMENT * measure_overlap(link, raw_tables).containment:
            link.columns = columns
            link.parent_columns = parent_columns
            return True
    return False


def measure_overlap(link: Link, raw_tables: RawTables) -> LinkOverlap:
    child_fields = join_with_commas(column.field for column in link.columns)
    parent_fields = join_with_commas(column.field for column in link.parent_columns)
    key_field = link.parent_columns[-1].field
    distinct_count, matched_count, max_matched_key = raw_tables.fetch_counts(f"""
        SELECT count(*), count(parent.{key_field}), max(parent.{key_field})
        FROM (
            SELECT DISTINCT {child_fields} FROM {raw_tables.build_visible_rows_sql(link.child)} t
            WHERE {build_not_null_sql(link.columns, "t")}
        ) child
        LEFT JOIN (SELECT DISTINCT {parent_fields} FROM {raw_tables.build_all_rows_sql(link.parent)}) parent
            ON {build_join_condition_sql(link, "child", "parent")}""")
    if not matched_count:
        return LinkOverlap(link, containment=0.0, coverage=0.0, key_quantile=0.0, distinct_count=distinct_count)
    key_quantile = 1.0
    if link.match_level != MatchLevel.EXACT and isinstance(max_matched_key, int | float):
        (key_quantile,) = raw_tables.fetch_counts(
            f"SELECT avg(({key_field} <= '{max_matched_key}')::INTEGER) "
            f"FROM {raw_tables.build_visible_rows_sql(link.parent)}"
        )
    _, parent_key_count = raw_tables.count_values(link.parent, link.parent_columns)
    return LinkOverlap(
        link,
        containment=matched_count / distinct_count,
        coverage=matched_count / max(parent_key_count, 1),
        key_quantile=key_quantile or 0.0,
        distinct_count=distinct_count,
    )
