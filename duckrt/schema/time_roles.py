"""Classifies a date or timestamp column by its name: does it record the row's creation, an update, an end?"""

import re
from enum import IntEnum
from os.path import commonprefix

from duckrt.schema.model import Column, Table
from duckrt.schema.naming import (
    ID_MARKERS,
    get_table_stem,
    make_word_set,
    parse_column_name,
    singularize,
    split_column_name,
    split_identifier,
)
from duckrt.schema.time_encodings import TimeGrain
from duckrt.schema.types import DATETIME_FAMILIES, get_type_family


class TimeColumnRole(IntEnum):
    """What a column's name indicates. A lower role is more likely to be the time at which the row was created."""

    OWN_EVENT = 0  # ordered_at in orders
    GENERIC = 1  # timestamp, event_date
    CREATED = 2  # created_at, signup_date
    START = 3  # start_date, pickup_time
    FIRST = 4  # first_seen_at
    OTHER = 5  # not recognized
    END = 6  # closed_at, delivered_at
    UPDATED = 7  # updated_at, _loaded_at
    INELIGIBLE = 8  # birth_date, due_date, last_login_at


class TimeNameLevel(IntEnum):
    """How strongly the name of a numeric or text column says that it contains times."""

    NONE = 0
    TIME = 1  # response_time, billing_month, created
    DATE = 2  # order_date, paid_at
    GIVEN = 3  # listed in `times` or `versions`


TIME_WORDS = make_word_set("at on date time timestamp datetime ts dt dttm tstamp when epoch")

_STOP_WORDS = TIME_WORDS | make_word_set("utc local of day the ms unix")
_GRAINS_BY_WORD = {
    **dict.fromkeys(("year", "yr", "yyyy"), TimeGrain.YEAR),
    **dict.fromkeys(("quarter", "qtr"), TimeGrain.QUARTER),
    **dict.fromkeys(("month", "mon", "mo", "mth", "mm", "moy"), TimeGrain.MONTH),
    **dict.fromkeys(("week", "wk"), TimeGrain.WEEK),
    **dict.fromkeys(("day", "dd", "dom"), TimeGrain.DAY),
}
_PERIOD_WORDS = make_word_set("day week wk month quarter qtr period ym ymd yyyymm yyyymmdd yearmonth yearweek ds")
_DATE_SUFFIXES = make_word_set("date at on dt ds datetime timestamp ts ymd yyyymmdd")
# In the name of an encoded time, these describe the encoding and not the event.
_ENCODING_WORDS = ID_MARKERS | make_word_set("num no nr number name int str text serial seconds millis micros us ns s")
_ENCODED_STOP_WORDS = _ENCODING_WORDS | _PERIOD_WORDS | _GRAINS_BY_WORD.keys() | make_word_set("calendar cal iso")
_PLANNED_PATTERN = r"due|expect.*|estimat.*|eta|requir.*|schedul.*|planned|promis.*|deadline"
_LATEST_PATTERN = r"last|latest|recent"
_BIRTH_DATE_PATTERN = re.compile("birth|dob|born")
_FISCAL_PATTERN = re.compile(r"fiscal|(^|_)(fy|fisc)(_|$)")
_METADATA_WORDS = make_word_set("id file filename name source number run job uuid key")
_GENERIC_EVENT_WORDS = make_word_set(
    "event occurred happened as asof recorded logged observed snapshot anchor cutoff txn transaction"
)
_UNDELIMITED_TIME_PATTERN = re.compile(r"(.{2,}?)(datetime|timestamp|date|time)")
_INDIVISIBLE_WORDS = TIME_WORDS | make_word_set("update lifetime candidate")
_NOUNS_BY_IRREGULAR_VERB = {"paid": "payment", "sold": "sale", "sent": "message", "applied": "application"}

# The first role whose pattern matches any word applies.
_WORD_PATTERNS = {
    TimeColumnRole.INELIGIBLE: (
        rf"dob|dod|birth.*|born|death|{_LATEST_PATTERN}|next"
        rf"|{_PLANNED_PATTERN}|exp|expir.*|renew.*|until|maturity|max|prev.*"
    ),
    TimeColumnRole.UPDATED: (
        r"updat.*|modif.*|load.*|sync.*|ingest.*|etl|extract.*|import.*|refresh.*|fivetran|airbyte|dbt|sdc"
        r"|insert.*|edit.*|batch.*|export.*"
    ),
    TimeColumnRole.END: (
        r"end|ends|ended|to|out|stop.*|finish.*|clos.*|cancel.*|churn.*|delet.*|terminat.*|complet.*|resol.*"
        r"|ship.*|deliver.*|return.*|refund.*|disch.*|drop.*|arriv.*|left|deactiv.*|unsub.*|unreg.*|checkout|approv.*"
    ),
    TimeColumnRole.FIRST: r"first|min|earliest",
    TimeColumnRole.CREATED: (
        r"creat.*|sign|signed|signup|regist.*|join.*|placed|open.*|posted|submit.*|sent|issue.*|purchas.*"
        r"|enrol.*|added|since|booked|ordered|order|publish.*|acquired|onboard.*|received|reported|request.*"
    ),
    TimeColumnRole.START: r"start.*|begin.*|from|in|admit.*|pickup|depart.*|hire.*|launch.*|releas.*|checkin|effective",
}


def split_time_column_name(table: Table, column: Column) -> list[str]:
    """Return the words of the column's name, with undelimited time words separated: orderdate is order, date."""
    words = []
    for word in split_column_name(table, column):
        match = None if word in _INDIVISIBLE_WORDS else _UNDELIMITED_TIME_PATTERN.fullmatch(word)
        words += [match[1], match[2]] if match else [word]
    return words


def _split_without_id_suffix(table: Table, column: Column) -> list[str]:
    """Like `split_time_column_name`, but an undelimited id marker is removed first: orderdatekey is order, date."""
    words = split_time_column_name(table, column)
    match = re.fullmatch(r"(.*?)(date|time|year|month|week|day)(key|id|sk)", words[-1]) if words else None
    return [*words[:-1], *filter(None, match.group(1, 2))] if match else words


def has_id_marker(table: Table, column: Column) -> bool:
    return bool(parse_column_name(table, column).id_marker)


def _split_without_encoding(table: Table, column: Column) -> list[str]:
    return [word for word in _split_without_id_suffix(table, column) if word not in _ENCODING_WORDS]


def get_time_name_level(table: Table, column: Column) -> TimeNameLevel:
    words = _split_without_encoding(table, column)
    if not words:
        return TimeNameLevel.NONE
    is_running_total = words[-2:] == ["to", "date"] and len(words) > 2 and words[-3] not in ("valid", "effective")
    if (words[-1] in _DATE_SUFFIXES or words[0] == "date") and not is_running_total:
        return TimeNameLevel.DATE
    is_participle = words[0].endswith("ed") or words[0] in _NOUNS_BY_IRREGULAR_VERB
    if words[-1] in _PERIOD_WORDS:
        is_own_day = words[-1] == "day" and classify_time_column(table, column) <= TimeColumnRole.CREATED
        return TimeNameLevel.DATE if is_own_day else TimeNameLevel.TIME
    if not TIME_WORDS.isdisjoint(words) or words[-1] in ("created", "updated") or (is_participle and len(words) == 1):
        return TimeNameLevel.TIME
    return TimeNameLevel.NONE


def is_named_as_time_unit(table: Table, column: Column) -> bool:
    """Return whether the name ends like order_date, week or period_id. A name that ends in time may be a duration."""
    return not (_DATE_SUFFIXES | _PERIOD_WORDS).isdisjoint(_split_without_encoding(table, column)[-1:])


def parse_part_name(table: Table, column: Column) -> tuple[tuple[str, ...], TimeGrain] | None:
    """Return the qualifiers and the unit of a name such as order_month or day_of_month, or None for any other."""
    words = _split_without_encoding(table, column)
    if words[-2:] in (["of", "month"], ["of", "year"]) and words[-3:] != ["day", "of", "year"]:
        words = words[:-2]
    grains = [_GRAINS_BY_WORD[word] for word in words if word in _GRAINS_BY_WORD]
    qualifiers = tuple(word for word in words if word not in _GRAINS_BY_WORD and word not in ("of", "calendar", "iso"))
    return (qualifiers, grains[0]) if len(grains) == 1 else None


def is_fiscal_period(column: Column) -> bool:
    """A fiscal year need not start in January, so its periods cannot be dated."""
    return _FISCAL_PATTERN.search("_".join(split_identifier(column.name))) is not None


def is_birth_date(column: Column) -> bool:
    return _BIRTH_DATE_PATTERN.search(column.name.lower()) is not None


def is_named_as_planned(table: Table, column: Column) -> bool:
    return any(re.fullmatch(_PLANNED_PATTERN, word) for word in split_time_column_name(table, column))


def is_named_as_latest(table: Table, column: Column) -> bool:
    return any(re.fullmatch(_LATEST_PATTERN, word) for word in split_time_column_name(table, column))


def is_validity_start(table: Table, column: Column) -> bool:
    """Return whether `column` is the start of a validity interval, such as valid_from or effective_date."""
    words = set(split_time_column_name(table, column))
    if column in table.validity_columns:
        return column is table.validity_columns[0]
    return bool(words & {"valid", "effective"}) and words.isdisjoint({"to", "until", "end", "thru", "through"})


def is_load_metadata(table: Table, column: Column) -> bool:
    """Return whether a loader wrote `column`, as it does _extracted_at and batch_id. It then differs between loads."""
    if classify_time_column(table, column) is not TimeColumnRole.UPDATED:
        return column.name.startswith("_") and column not in table.key_candidates
    is_named_as_metadata = not _METADATA_WORDS.isdisjoint(split_time_column_name(table, column))
    is_own_key = column.index == 0 and column in table.key_candidates
    return (
        column.family in DATETIME_FAMILIES or column.name.startswith("_") or is_named_as_metadata
    ) and not is_own_key


def matches_table_event(word: str, table: Table) -> bool:
    """Return whether `word` names the event that the rows of `table` record, as shipped does for shipments."""
    root = _NOUNS_BY_IRREGULAR_VERB.get(word) or re.sub(r"(ed|ing)$", "", singularize(word))
    # A root of three or four letters must match in full. A longer root may differ in its last two letters.
    min_prefix_length = max(3, min(len(root), 4), len(root) - 2)
    return any(len(commonprefix([root, table_word])) >= min_prefix_length for table_word in get_table_stem(table))


def classify_time_column(table: Table, column: Column) -> TimeColumnRole:
    is_native = get_type_family(column.type) in DATETIME_FAMILIES
    stop_words = _STOP_WORDS if is_native else _STOP_WORDS | _ENCODED_STOP_WORDS
    content_words = [word for word in _split_without_id_suffix(table, column) if word not in stop_words]
    if not content_words:
        return TimeColumnRole.GENERIC
    qualifiers = [word for word in content_words if not matches_table_event(word, table)]
    if not qualifiers:
        return TimeColumnRole.OWN_EVENT
    # Tested before the patterns, which would classify last_updated as INELIGIBLE.
    if not {"updated", "update", "modified", "loaded", "synced"}.isdisjoint(qualifiers) and "next" not in qualifiers:
        return TimeColumnRole.UPDATED
    for role, pattern in _WORD_PATTERNS.items():
        if any(re.fullmatch(pattern, word) for word in qualifiers):
            return role
    if _GENERIC_EVENT_WORDS.issuperset(qualifiers):
        return TimeColumnRole.GENERIC
    # Loaders prefix their metadata columns with an underscore.
    return TimeColumnRole.UPDATED if column.name.startswith("_") else TimeColumnRole.OTHER
