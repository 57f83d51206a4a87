"""Looks up the parent tables that a column's name may refer to."""

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from duckrt.schema.model import Column, KeyTier, MatchLevel, Table
from duckrt.schema.naming import (
    ID_MARKERS,
    ColumnName,
    get_table_stem,
    is_abbreviation,
    make_word_set,
    parse_column_name,
    singularize,
)
from duckrt.schema.types import TypeFamily, has_text_wire_type

# A name that matches more tables than this is uninformative, and would add unrelated tables to every call.
MAX_PARENTS = 8

_PREFIX_LENGTH = 2
# For names without delimiters, such as owneruserid: the minimum lengths of `owner` and of `user`.
_MIN_QUALIFIER_LENGTH = 2
_MIN_SUFFIX_LENGTH = 4

_ACTOR_WORDS = make_word_set(
    "user customer client account member person employee staff player team company organization organisation "
    "patient student contact agent vendor merchant driver subscriber profile party"
)
_SELF_REFERENCE_WORDS = make_word_set(
    "parent manager mgr supervisor boss report reports reply referrer referred mentor previous prev"
)
_ROLE_WORDS = _ACTOR_WORDS | make_word_set(
    "sender receiver recipient payer payee buyer seller owner author creator editor assignee reporter reviewer "
    "approver requester follower followee friend opponent winner loser host guest home away rep by manager referrer "
    "borrower lender caller callee from to source src target origin dest destination dst"
)
_CATEGORY_WORDS = make_word_set("type status state kind class level category")
_GENERIC_KEY_NAMES = make_word_set("rowid recordid name title description")


class ParentCandidate(NamedTuple):
    table: Table
    key_column: Column
    match_level: MatchLevel
    note: str  # shown by rt_schema()


class _IndexedKey(NamedTuple):
    table: Table
    column: Column
    tier: KeyTier


def get_referenced_key(table: Table) -> tuple[Column, ...]:
    """Return the known key that links to `table` reference. For a versioned table, this is the entity's key."""
    return table.entity_key_columns or table.key_columns


def _get_key_tiers(table: Table) -> dict[Column, KeyTier]:
    """Return the columns that a link may reference: the key candidates, and the last column of a known key."""
    tiers = dict(table.key_candidates)
    if known_key := get_referenced_key(table):
        tiers.setdefault(known_key[-1], KeyTier.FIRST_ID)
    return tiers


def _rank_key_columns(table: Table, name: ColumnName) -> list[tuple[Column, bool]]:
    """Return (column, whether it is probably the key) for each column that a link called `name` may reference.

    A column with the same name comes first, then one with the same id marker (code for country_code), then a known key.
    """
    tiers = _get_key_tiers(table)
    known_columns = get_referenced_key(table)[-1:]

    def rank_column(column: Column) -> tuple[bool, bool, bool]:
        key_name = parse_column_name(table, column)
        return key_name.normalized != name.normalized, key_name.id_marker != name.id_marker, column not in known_columns

    return [
        (column, tiers[column] <= KeyTier.ABBREVIATED_ID or column in known_columns)
        for column in sorted(tiers, key=rank_column)
    ]


def _list_candidates(
    tables: list[Table], name: ColumnName, match_level: MatchLevel, note: str
) -> list[ParentCandidate]:
    """Return a candidate for each possible key of `tables`, or none if there are more than MAX_PARENTS tables."""
    if len(tables) > MAX_PARENTS:
        return []
    return [
        ParentCandidate(table, column, match_level if is_probable else max(match_level, MatchLevel.PARTIAL), note)
        for table in tables
        for column, is_probable in _rank_key_columns(table, name)
    ]


class ParentIndex:
    """The tables that have a possible key, indexed by each form of name that could refer to them.

    Every lookup returns candidates in order of preference, given `tables` in order of preference.
    """

    def __init__(self, tables: list[Table]) -> None:
        self._tables = [table for table in tables if _get_key_tiers(table)]
        self._tables_by_stem: dict[str, list[Table]] = defaultdict(list)
        self._tables_by_last_word: dict[str, list[Table]] = defaultdict(list)
        self._tables_by_prefix: dict[str, list[Table]] = defaultdict(list)  # of the last word
        self._keys_by_name: dict[str, list[_IndexedKey]] = defaultdict(list)
        self._actor_tables: list[Table] = []
        self._text_key_tables: list[Table] = []
        all_stems = {get_table_stem(table) for table in tables}
        for table in self._tables:
            stem = get_table_stem(table)
            key_tiers = _get_key_tiers(table)
            self._tables_by_stem["".join(stem)].append(table)
            self._tables_by_last_word[stem[-1]].append(table)
            self._tables_by_prefix[stem[-1][:_PREFIX_LENGTH]].append(table)
            if stem[-1] in _ACTOR_WORDS:
                self._actor_tables.append(table)
            if has_text_wire_type(next(iter(key_tiers)).type):
                self._text_key_tables.append(table)
            for column, tier in key_tiers.items():
                name = parse_column_name(table, column)
                names_other_table = name.stem != stem and name.stem in all_stems
                if name.stem and not names_other_table and name.normalized not in _GENERIC_KEY_NAMES:
                    self._keys_by_name[name.normalized].append(_IndexedKey(table, column, tier))

    def find_by_name(self, child: Table, column: Column, name: ColumnName) -> list[ParentCandidate]:
        """Match the longest suffix of `name` that is the name of a table or a key, so home_team_id finds teams."""
        match_level = MatchLevel.EXACT if name.id_marker in ID_MARKERS else MatchLevel.PARTIAL
        for start in range(len(name.stem)):
            is_whole_name = start == 0
            if not is_whole_name and not name.id_marker:
                break
            suffix = "".join(name.stem[start:])
            tables = self._tables_by_stem.get(suffix, [])
            candidates = _list_candidates(tables, name, match_level, "named after that table")
            candidates += self._find_by_key_name(suffix + name.id_marker, column)
            if is_whole_name:
                # A table's own key is not a link to that table, or to a copy of it.
                child_stem = get_table_stem(child)
                candidates = [candidate for candidate in candidates if get_table_stem(candidate.table) != child_stem]
            candidates = [candidate for candidate in candidates if candidate.key_column is not column]
            if candidates:
                return candidates
        return []

    def _find_by_key_name(self, key_name: str, column: Column) -> Iterator[ParentCandidate]:
        keys = self._keys_by_name.get(key_name, [])
        if len(keys) > MAX_PARENTS:
            keys = [key for key in keys if key.tier <= KeyTier.TABLE_ID]
        if len(keys) > MAX_PARENTS:
            return
        for key in keys:
            if key.tier < KeyTier.TEXT or column.family is TypeFamily.TEXT:
                match_level = MatchLevel.EXACT if key.tier <= KeyTier.ABBREVIATED_ID else MatchLevel.PARTIAL
                yield ParentCandidate(key.table, key.column, match_level, "named like that table's key")

    def find_by_similar_name(self, child: Table, name: ColumnName) -> list[ParentCandidate]:
        """Match the last word of `name` to a table's last word, to an abbreviation, or by an undelimited suffix."""
        last_word = name.stem[-1]
        tables = self._tables_by_last_word.get(last_word)
        if not tables:
            same_prefix_tables = self._tables_by_prefix.get(last_word[:_PREFIX_LENGTH], [])
            tables = [table for table in same_prefix_tables if is_abbreviation(last_word, get_table_stem(table))]
        if not tables:
            starts = range(_MIN_QUALIFIER_LENGTH, len(last_word) - _MIN_SUFFIX_LENGTH + 1)
            tables = [table for start in starts for table in self._tables_by_stem.get(last_word[start:], [])]
        tables = [table for table in tables if get_table_stem(table) != get_table_stem(child)]
        return _list_candidates(tables, name, MatchLevel.PARTIAL, "its name resembles that table's")

    def find_by_role(
        self, child: Table, column: Column, name: ColumnName, linked_tables: list[Table]
    ) -> Iterator[ParentCandidate]:
        """Match a column that is named for a role, such as sender_id or referred_by, or any other text id.

        `linked_tables` are the parents that other columns of `child` match exactly.
        """
        words = {singularize(word) for word in name.stem}
        last_word = name.stem[-1]
        is_text = has_text_wire_type(column.type)
        is_single_word = len(words) == 1 and not name.id_marker
        may_be_reference = name.id_marker in ID_MARKERS or last_word in ("by", "to") or is_single_word
        if not may_be_reference or last_word in _CATEGORY_WORDS:
            return
        if words & _SELF_REFERENCE_WORDS and child in self._tables:
            note = "named like a link to another row of its table"
            yield from _list_candidates([child], name, MatchLevel.PARTIAL, note)
        if last_word in _ROLE_WORDS or (name.id_marker and words & (_ROLE_WORDS - _ACTOR_WORDS)):
            linked_actor_tables = [table for table in linked_tables if table in self._actor_tables]
            table_groups = [linked_actor_tables, self._actor_tables, linked_tables]
            if is_text or not self._actor_tables:
                fallback_tables = self._text_key_tables if is_text else self._tables
                table_groups.append([table for table in fallback_tables if table is not child])
            for tables in table_groups:
                yield from _list_candidates(tables, name, MatchLevel.VALUES_ONLY, "named like a role")
        elif is_text and name.id_marker:
            tables = [
                table
                for table in self._text_key_tables
                if table is not child and min(_get_key_tiers(table).values()) < KeyTier.TEXT
            ]
            yield from _list_candidates(tables, name, MatchLevel.VALUES_ONLY, "an id")
