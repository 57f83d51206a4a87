"""Infers the primary key of each table."""

from duckrt.schema.model import Column, KeyTier, Provenance, RoleExclusions, Schema, Table
from duckrt.schema.naming import ID_MARKERS, get_table_stem, is_abbreviation, make_word_set, parse_column_name
from duckrt.schema.raw_tables import RawTables
from duckrt.schema.types import DATETIME_FAMILIES, KEY_FAMILIES, TypeFamily

MAX_SCOPE_COLUMNS = 2

_NOTES_BY_TIER = {
    KeyTier.GENERIC_ID: "named like a key",
    KeyTier.TABLE_ID: "an id named after the table",
    KeyTier.ABBREVIATED_ID: "an id whose name resembles the table's",
    KeyTier.FIRST_ID: "the first column, and an id",
    KeyTier.TEXT: "the first column",
}
_NATURAL_KEY_NAMES = make_word_set("sku isbn asin upc ean vin email username ticker symbol")


def _classify_key_candidate(table: Table, column: Column, all_table_stems: set[str]) -> KeyTier | None:
    """Return the tier of `column` as a key of `table`, or None if it is not a candidate."""
    name = parse_column_name(table, column)
    table_words = get_table_stem(table)
    column_stem = "".join(name.stem)
    table_stem = "".join(table_words)
    is_first = column.index == 0
    if name.id_marker in ID_MARKERS and column_stem in ("", "row", "record"):
        return KeyTier.GENERIC_ID
    if name.id_marker and column_stem == table_stem:
        return KeyTier.TABLE_ID
    if name.id_marker and column_stem in all_table_stems:  # probably a foreign key
        return None
    resembles_table = column_stem and (
        is_abbreviation(column_stem, table_words)
        or column_stem.endswith(table_stem)
        or column_stem.startswith(table_stem)
    )
    is_short_id = name.id_marker in ID_MARKERS and len(column_stem) <= len(table_stem)
    if name.id_marker and resembles_table and (is_first or is_short_id):
        return KeyTier.ABBREVIATED_ID
    if is_first and (name.id_marker or column_stem in _NATURAL_KEY_NAMES):
        return KeyTier.FIRST_ID
    if column.family is TypeFamily.TEXT and (is_first or name.normalized in ("code", "sku")):
        return KeyTier.TEXT
    return None


def _rank_key_candidate(candidate: tuple[Column, KeyTier]) -> tuple[bool, KeyTier, int]:
    """Sort key: a first column that is named like the table's id, then by tier, then by position."""
    column, tier = candidate
    is_leading_id = column.index == 0 and tier <= KeyTier.ABBREVIATED_ID
    return not is_leading_id, tier, column.index


def propose_keys(schema: Schema, exclusions: RoleExclusions) -> None:
    """Set `key_candidates` on every table, from names and types."""
    all_table_stems = {"".join(get_table_stem(table)) for table in schema.tables}
    for table in schema.tables:
        candidates = []
        for column in table.columns:
            if column.family not in KEY_FAMILIES or column in exclusions.keys or column.exclusion:
                continue
            tier = _classify_key_candidate(table, column, all_table_stems)
            if tier is not None:
                candidates.append((column, tier))
        table.key_candidates = dict(sorted(candidates, key=_rank_key_candidate))


def _find_scope_columns(schema: Schema, table: Table, id_column: Column) -> tuple[Column, ...]:
    """Return the columns before `id_column` that form a composite key with it: (shop, id), (order_id, line_id)."""
    leading_columns = tuple(table.columns[: id_column.index])
    if not 0 < len(leading_columns) <= MAX_SCOPE_COLUMNS:
        return ()
    if any(column.family not in KEY_FAMILIES or column.exclusion for column in leading_columns):
        return ()
    children = [link.child for link in schema.links if link.parent is table and link.child is not table]
    is_in_all_children = children and all(
        child.find_column(column.name) for child in children for column in leading_columns
    )
    table_stem = get_table_stem(table)
    references_owner = len(table_stem) > 1 and parse_column_name(table, leading_columns[0]).stem == table_stem[:-1]
    return leading_columns if is_in_all_children or references_owner else ()


def _set_inferred_key(table: Table, columns: tuple[Column, ...], note: str) -> None:
    table.key_columns = columns
    table.key_provenance = Provenance("inferred", note)


def choose_target_key(schema: Schema, table: Table, is_required: bool, exclusions: RoleExclusions) -> None:
    """Choose the target table's key from names alone, because it determines the result columns during planning.

    Unless a key `is_required`, a weak candidate is not worth a uniqueness error. The result then has all columns.
    """
    has_datetime = any(column.family in DATETIME_FAMILIES for column in table.columns)
    for column, tier in table.key_candidates.items():
        is_referenced = any(link.parent is table and link.parent_columns == (column,) for link in schema.links)
        is_likely = (
            tier <= KeyTier.TABLE_ID
            or (tier == KeyTier.ABBREVIATED_ID and column.index == 0)
            or (is_referenced and not has_datetime)
        )
        if is_likely or is_required:
            _set_inferred_key(table, (*_find_scope_columns(schema, table, column), column), _NOTES_BY_TIER[tier])
            return
    first_column = table.columns[0]
    is_eligible = first_column not in exclusions.keys and not first_column.exclusion
    if is_required and is_eligible and parse_column_name(table, first_column).id_marker:
        _set_inferred_key(table, (first_column,), _NOTES_BY_TIER[KeyTier.FIRST_ID])


def infer_unread_table_key(table: Table) -> None:
    """Infer the key of a table whose rows are not read, if a name identifies it."""
    for column, tier in table.key_candidates.items():
        if tier <= KeyTier.TABLE_ID and not table.key_columns:
            _set_inferred_key(table, (column,), f"{_NOTES_BY_TIER[tier]}; its rows were not read")


def verify_key(table: Table, raw_tables: RawTables) -> None:
    """Set the key to the first candidate that is named like the table's id and is unique.

    A weaker candidate becomes the key only when a verified link references it.
    """
    for column, tier in table.key_candidates.items():
        if tier <= KeyTier.ABBREVIATED_ID and not column.parsed_family and raw_tables.is_unique(table, (column,)):
            _set_inferred_key(table, (column,), f"{_NOTES_BY_TIER[tier]}, and unique")
            return
