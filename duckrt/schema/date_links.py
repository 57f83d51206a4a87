"""Proposes links to date dimensions from columns of any name. `date_dimensions` verifies them."""

from duckrt.schema.model import Column, Link, MatchLevel, Provenance, RoleExclusions, Schema, Table
from duckrt.schema.naming import ID_MARKERS, get_table_stem, make_word_set, parse_column_name
from duckrt.schema.time_roles import TimeNameLevel, get_time_name_level
from duckrt.schema.types import DATETIME_FAMILIES, ENCODED_TIME_FAMILIES, has_text_wire_type

MAX_DIMENSION_COUNT = 4

_CALENDAR_WORDS = make_word_set("date calendar cal day time period week month quarter dimdate datedim dimtime timedim")
_FILLER_WORDS = make_word_set("fiscal business by of spine util reporting d")


def _is_calendar_name(words: tuple[str, ...]) -> bool:
    return not _CALENDAR_WORDS.isdisjoint(words) and (_CALENDAR_WORDS | _FILLER_WORDS).issuperset(words)


def is_named_like_date_dimension(table: Table) -> bool:
    """Return whether `table` is named like dim_date, or has a key in its first column that is named like date_key."""
    key_name = parse_column_name(table, table.columns[0])
    has_date_key = key_name.id_marker in ID_MARKERS and _is_calendar_name(key_name.stem)
    return _is_calendar_name(get_table_stem(table)) or (has_date_key and table.columns[0] in table.key_candidates)


def keep_link_despite_exclusion(link: Link, infer: bool) -> bool:
    """Return whether `link` stays. One from an excluded date key stays until it has dated the rows."""
    if not any(column.exclusion for column in link.columns):
        return True
    link.is_date_proposal = infer and len(link.columns) == 1 and is_named_like_date_dimension(link.parent)
    return link.is_date_proposal


def _get_dimension_key(table: Table) -> Column | None:
    column = next(iter(table.key_columns or table.key_candidates or table.columns))
    return column if len(table.key_columns) <= 1 and column.family in ENCODED_TIME_FAMILIES else None


def propose_date_links(schema: Schema, exclusions: RoleExclusions) -> None:
    """Append a candidate link to each date dimension from each unlinked column that could be its key.

    An excluded column is proposed too, since `exclude` must not remove a table's time.
    """
    dimensions = [table for table in schema.tables if not table.derived_from and is_named_like_date_dimension(table)]
    keys = {table: key for table in dimensions if (key := _get_dimension_key(table))}
    if not keys:
        return
    linked_columns = {link.columns[-1] for link in schema.links if link.match_level == MatchLevel.EXACT}
    # A table that is named as a calendar precedes one that only has a date key.
    parents = sorted(keys, key=lambda table: not _is_calendar_name(get_table_stem(table)))[:MAX_DIMENSION_COUNT]
    for child in schema.tables:
        if child.derived_from or _is_calendar_name(get_table_stem(child)):
            continue
        for column in child.columns:
            if column in linked_columns or column in exclusions.links or not _may_be_date_key(child, column):
                continue
            for parent in parents:
                if parent is not child and has_text_wire_type(keys[parent].type) == has_text_wire_type(column.type):
                    provenance = Provenance("inferred", "a key of that date dimension")
                    link = Link(child, (column,), parent, (keys[parent],), provenance)
                    link.match_level = MatchLevel.VALUES_ONLY
                    link.is_date_proposal = True
                    schema.links.append(link)


def _may_be_date_key(table: Table, column: Column) -> bool:
    if column.family not in ENCODED_TIME_FAMILIES or column in table.time_parts:
        return False
    if column is table.time_column or get_time_name_level(table, column) is not TimeNameLevel.NONE:
        return True
    name = parse_column_name(table, column)
    is_own_key = column in table.key_columns or column in table.key_candidates
    has_date = any(other.family in DATETIME_FAMILIES for other in table.columns)
    return name.id_marker in ID_MARKERS and not is_own_key and not has_date
