"""Splits table and column names into words, and normalizes them across naming conventions."""

import re
from dataclasses import dataclass
from functools import lru_cache
from os.path import commonprefix

from duckrt.schema.model import Column, Table

WordSequence = tuple[str, ...]


def make_word_set(text: str) -> frozenset[str]:
    return frozenset(text.split())


ID_MARKERS = make_word_set("id key uuid guid sk pk fk")
# These also end the names of columns that are not keys, such as line_number and zip_code.
_WEAK_ID_MARKERS = make_word_set("code cd no nr num nbr number ref via")
_LEADING_ID_MARKERS = make_word_set("id fk pk cod")
_UNDELIMITED_ID_PATTERN = re.compile(r"(.{2,}?)(uuid|id|key|code|num)")
_FALSE_ID_PATTERN = re.compile(
    r".*(paid|valid|grid|void|acid|fluid|rapid|solid|liquid|hybrid|oid|covid|(tur|mon|hoc)key)|said"
)
_MAX_COLUMN_PREFIX_LENGTH = 2
_MIN_COLUMNS_WITH_PREFIX = 3

_MART_AFFIXES = make_word_set("dim fct fact mart tbl tb t d f vw v lkp lookup dimension table dataset data csv master")
_STAGING_AFFIXES = make_word_set("stg staging raw src source base int bronze silver seed")
_RAW_AFFIXES = make_word_set("raw src seed bronze")
_BACKUP_AFFIXES = make_word_set("backup bak copy old tmp temp dbt archive clean cleaned v1 v2 v3 view")
_BACKUP_PREFIXES = make_word_set("tmp temp old")
_SNAPSHOT_AFFIXES = make_word_set("snapshot snap history hist scd scd2 version")
# At the end of a name these are part of the entity, as in page_views and traffic_sources.
_ENTITY_SUFFIXES = make_word_set("source view")

_IRREGULAR_PLURALS = {
    "people": "person",
    "children": "child",
    "movies": "movie",
    "statuses": "status",
    "series": "series",
}
_PLURAL_SUFFIXES = {"ies": "y", "sses": "ss", "tches": "tch", "nches": "nch", "aches": "ach", "xes": "x", "shes": "sh"}

_MIN_ABBREVIATION_LENGTH = 3
_MAX_CONTRACTION_LENGTH = 4


@lru_cache(maxsize=2**16)
def split_identifier(name: str, min_length_after_acronym: int = 3) -> WordSequence:
    """Split `name` into lowercase words, at punctuation and at camel-case boundaries.

    An acronym ends before a capitalized word of at least `min_length_after_acronym` letters. With the default,
    HTTPServer has two words, and the plural in userIDs stays with its acronym.
    """
    boundary = rf"(?<=[a-z\d])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z]{{{min_length_after_acronym - 1}}})|[\W_]+"
    return tuple(re.sub(boundary, " ", name).lower().split())


def singularize(word: str) -> str:
    """Return the singular of the lowercase English noun `word`, by suffix rules."""
    if word in _IRREGULAR_PLURALS:
        return _IRREGULAR_PLURALS[word]
    for plural_suffix, singular_suffix in _PLURAL_SUFFIXES.items():
        if word.endswith(plural_suffix):
            return word.removesuffix(plural_suffix) + singular_suffix
    is_plural = len(word) > 2 and word.endswith("s") and not word.endswith(("ss", "us", "is"))
    return word[:-1] if is_plural else word


@lru_cache(maxsize=2**14)
def _strip_table_affixes(name: str, is_versioned: bool) -> WordSequence:
    parts = name.split("__")
    # dbt's convention is stg_<source>__<table>.
    if len(parts) > 1 and _STAGING_AFFIXES.intersection(split_identifier(parts[0])[:1]):
        name = parts[1]
    affixes = _MART_AFFIXES | _STAGING_AFFIXES
    if is_versioned:
        affixes |= _SNAPSHOT_AFFIXES
    stem = [singularize(word) for word in split_identifier(name)]
    while len(stem) > 1 and stem[0] in affixes | _BACKUP_PREFIXES:
        del stem[0]
    while len(stem) > 1 and stem[-1] in (affixes | _BACKUP_AFFIXES) - _ENTITY_SUFFIXES:
        del stem[-1]
    return tuple(stem)


def get_table_stem(table: Table) -> WordSequence:
    """Return the singular words that name one row: ('order', 'line') for stg_shop__order_lines."""
    return _strip_table_affixes(table.name, bool(table.validity_columns)) or (table.name,)


def get_layer_rank(table: Table) -> int:
    """Rank `table` by the affixes of its name: 0 for a final table, 1 for staging, 2 for raw, 3 for a backup."""
    affixes = {singularize(word) for word in split_identifier(table.name)} - set(get_table_stem(table))
    if affixes & _BACKUP_AFFIXES:
        return 3
    if affixes & _RAW_AFFIXES:
        return 2
    return 1 if affixes & _STAGING_AFFIXES else 0


@dataclass(frozen=True)
class ColumnName:
    """A parsed column name: OwnerUserId has the stem ('owner', 'user') and the id marker 'id'."""

    stem: WordSequence
    id_marker: str  # empty if the name has none

    @property
    def normalized(self) -> str:
        return "".join(self.stem) + self.id_marker


@lru_cache(maxsize=2**16)
def _split_id_marker(words: WordSequence) -> ColumnName:
    if not words:
        return ColumnName((), "")
    if words[-1] in ID_MARKERS | _WEAK_ID_MARKERS:
        stem = words[:-1]
        id_marker = words[-1]
    elif words[0] in _LEADING_ID_MARKERS:
        stem = words[1:]
        id_marker = "id"
    elif (match := _UNDELIMITED_ID_PATTERN.fullmatch(words[-1])) and not _FALSE_ID_PATTERN.fullmatch(words[-1]):
        stem = (*words[:-1], match[1])
        id_marker = match[2]
    else:
        return ColumnName(words, "")
    return ColumnName(tuple(map(singularize, stem)), id_marker)


def split_column_name(table: Table, column: Column) -> WordSequence:
    """Return the words of the column's name, without a short prefix that all columns share, as in o_custkey."""
    words = split_identifier(column.name)
    has_shared_prefix = (
        len(words) > 1
        and len(words[0]) <= _MAX_COLUMN_PREFIX_LENGTH
        and words[0] != "id"
        and len(table.columns) >= _MIN_COLUMNS_WITH_PREFIX
        and all(split_identifier(other.name)[:1] == words[:1] for other in table.columns)
    )
    return words[1:] if has_shared_prefix else words


def parse_column_name(table: Table, column: Column) -> ColumnName:
    return _split_id_marker(split_column_name(table, column))


def is_abbreviation(candidate: str, stem: WordSequence) -> bool:
    """Return whether `candidate` abbreviates `stem`.

    It may be the initials (rc for roll call), or shorten the last word: as a prefix (disp for disposition), as a
    prefix with another ending (tourney for tournament), or as a contraction (dept for department).
    """
    if len(stem) > 1 and candidate == "".join(word[0] for word in stem):
        return True
    last_word = stem[-1]
    if not _MIN_ABBREVIATION_LENGTH <= len(candidate) <= len(last_word):
        return False
    prefix_length = len(commonprefix([candidate, last_word]))
    # Up to two final letters may differ, after a common prefix of at least five.
    if prefix_length >= min(len(candidate), max(5, len(candidate) - 2)):
        return True
    return (
        prefix_length >= 2
        and len(candidate) <= _MAX_CONTRACTION_LENGTH
        and candidate[-1] == last_word[-1]
        and _is_subsequence(candidate, last_word)
    )


def _is_subsequence(letters: str, word: str) -> bool:
    remaining_letters = iter(word)
    return all(letter in remaining_letters for letter in letters)
