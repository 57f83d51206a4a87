"""Selects at most one candidate link for each column, by testing the candidates against the rows."""

from collections import defaultdict
from copy import copy

from duckrt.common.parallel import map_parallel
from duckrt.schema.link_matching import MIN_CONTAINMENT, LinkOverlap, match_link
from duckrt.schema.model import Column, KeyTier, Link, MatchLevel, Provenance, Schema, Table
from duckrt.schema.naming import get_layer_rank
from duckrt.schema.raw_tables import RawTables, build_created_at_sql, build_join_condition_sql

# A candidate with a higher containment than this outranks every candidate with a weaker name match.
MAJORITY_CONTAINMENT = 0.5
# The absolute mean of sign(parent time - child time) above which one table consistently precedes the other.
MIN_TIME_ORDER_AGREEMENT = 0.5


def verify_links(schema: Schema, raw_tables: RawTables, required_tables: set[Table]) -> list[Link]:
    """Replace the candidates in `schema.links` with the best verified link of each column.

    Returns the preferred candidate of each column that has no verified link, if its name matched exactly.
    """
    candidates_by_column: dict[Column, list[Link]] = defaultdict(list)
    fixed_links = []
    for link in schema.links:
        if link.provenance.source == "inferred" and not _references_derived_entity(link):
            candidates_by_column[link.columns[-1]].append(link)
        else:
            fixed_links.append(link)
    assigned_columns = {link.columns[-1] for link in fixed_links if not _references_derived_entity(link)}
    schema.links = fixed_links

    candidate_lists = [links for column, links in candidates_by_column.items() if column not in assigned_columns]
    selector = _LinkSelector(raw_tables, required_tables)
    # Accepting a link can set its parent's key, so the selection is serial. This fills the cache of its counts.
    map_parallel(lambda candidates: selector.select_best(list(map(copy, candidates))), candidate_lists)
    rejected_links = []
    for candidates in candidate_lists:
        if overlap := selector.select_best(candidates):
            _accept_link(schema, overlap, raw_tables)
        elif candidates[0].match_level == MatchLevel.EXACT:
            rejected_links.append(candidates[0])
    return rejected_links


def _references_derived_entity(link: Link) -> bool:
    """Return whether the parent is derived from the child's own values, so that the link holds by construction."""
    return link.parent.derived_from is link.child


def _accept_link(schema: Schema, overlap: LinkOverlap, raw_tables: RawTables) -> None:
    link = overlap.link
    note = f"{link.provenance.note}, and {overlap.containment:.0%} of its values are found there"
    link.provenance = Provenance("inferred", note)
    schema.links.append(link)
    parent = link.parent
    if not parent.key_columns and parent is not raw_tables.source_table and not parent.validity_columns:
        parent.key_columns = link.parent_columns
        parent.key_provenance = Provenance("inferred", "a link points at it")


def _is_dominated(link: Link, overlaps: list[LinkOverlap]) -> bool:
    """Return whether the `overlaps` of the candidates verified so far make it unnecessary to test `link`."""
    if not overlaps or overlaps[0].containment <= MAJORITY_CONTAINMENT:
        return False
    if link.match_level > overlaps[0].link.match_level:
        return True
    return any(overlap.link.parent is link.parent and overlap.containment >= MIN_CONTAINMENT for overlap in overlaps)


class _LinkSelector:
    def __init__(self, raw_tables: RawTables, required_tables: set[Table]) -> None:
        self._raw_tables = raw_tables
        self._required_tables = required_tables

    def select_best(self, candidates: list[Link]) -> LinkOverlap | None:
        """Return the overlap of the best of one column's `candidates`, or None if the rows support none."""
        overlaps: list[LinkOverlap] = []
        for link in sorted(candidates, key=lambda link: link.match_level):
            if _is_dominated(link, overlaps):
                continue
            overlap = match_link(link, self._raw_tables)
            if overlap and not self._is_reversed(link):
                overlaps.append(overlap)
        return min(overlaps, key=self._rank_overlap, default=None)

    def _rank_overlap(self, overlap: LinkOverlap) -> tuple[float | str, ...]:
        """Sort key: lower is better. Fractions are rounded, so that small differences defer to later criteria."""
        link = overlap.link
        coverage = round(overlap.coverage, 1) if link.match_level == MatchLevel.VALUES_ONLY else 0
        return (
            overlap.containment <= MAJORITY_CONTAINMENT,
            link.match_level,
            -round(overlap.containment, 1),
            -coverage,
            *self._rank_parent(link.parent),
        )

    def _rank_parent(self, table: Table) -> tuple[bool, int, int, str]:
        """Sort key for tables that have the same key: the lowest is preferred as the parent."""
        return (
            table is not self._raw_tables.source_table,
            get_layer_rank(table) - (table in self._required_tables),
            -len(table.columns),
            table.name.lower(),
        )

    def _is_reversed(self, link: Link) -> bool:
        """Return whether `link` is a one-to-one link whose child should be the parent.

        Two tables that start with the same unique id each propose a link to the other, and only one can be kept.
        """
        raw_tables = self._raw_tables
        child = link.child
        parent = link.parent
        child_tier = child.key_candidates.get(link.columns[-1])
        if link.match_level == MatchLevel.EXACT or child_tier is None or not raw_tables.is_unique(child, link.columns):
            return False
        if parent.key_candidates.get(link.parent_columns[-1], KeyTier.GENERIC_ID) < child_tier:
            return False
        # The earlier table is the parent: an admission precedes its discharge, whichever is the target table.
        time_order = self._measure_time_order(link)
        if abs(time_order) > MIN_TIME_ORDER_AGREEMENT:
            return time_order > 0
        child_count, _ = raw_tables.count_values(child, link.columns)
        parent_count, _ = raw_tables.count_values(parent, link.parent_columns)
        return (-child_count, self._rank_parent(child)) < (-parent_count, self._rank_parent(parent))

    def _measure_time_order(self, link: Link) -> float:
        """Return the mean of sign(parent time - child time) over the joined rows, or 0 if it is undefined."""
        if not link.child.time_column or not link.parent.time_column:
            return 0
        raw_tables = self._raw_tables
        child_time_sql = build_created_at_sql(link.child.time_column, "child")
        parent_time_sql = build_created_at_sql(link.parent.time_column, "parent")
        (mean_sign,) = raw_tables.fetch_counts(f"""
            SELECT avg(sign({parent_time_sql} - {child_time_sql}))
            FROM {raw_tables.build_visible_rows_sql(link.child)} child
            JOIN {raw_tables.build_visible_rows_sql(link.parent)} parent
                ON {build_join_condition_sql(link, "child", "parent")}""")
        return mean_sign or 0
