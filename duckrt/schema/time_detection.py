"""Detects the text and numeric columns of a table that contain times, and sets their encodings."""

from dataclasses import dataclass, field
from functools import partial

from duckrt.schema.model import IN_EXCLUDE, Column, RoleExclusions, Table
from duckrt.schema.raw_tables import RawTables, build_created_at_sql, build_decoded_sql, build_visible_at_sql
from duckrt.schema.text_columns import (
    LENIENT_TIMESTAMP_PATTERN,
    TIMESTAMP_PATTERN,
    build_match_sql,
    filter_by_sample,
)
from duckrt.schema.time_columns import is_time_inferred
from duckrt.schema.time_encodings import EncodingKind, TimeEncoding, TimeGrain, build_integer_sql
from duckrt.schema.time_numbers import detect_number_encoding, filter_unnamed_candidates, is_epoch_day_count
from duckrt.schema.time_parts import find_time_parts, resolve_given_parts
from duckrt.schema.time_roles import (
    TimeColumnRole,
    TimeNameLevel,
    classify_time_column,
    get_time_name_level,
    has_id_marker,
    is_birth_date,
    is_fiscal_period,
)
from duckrt.schema.time_text import UnreadableTimesError, detect_text_encoding
from duckrt.schema.types import DATETIME_FAMILIES, ENCODED_TIME_FAMILIES, TypeFamily

# The fraction of rows in which a date must agree with another column, for that column to be derived from it.
MIN_AGREEMENT_FRACTION = 0.98

_NUMERIC_TEXT_PATTERN = r"\d{4,19}(\.\d+)?"
_UNNAMED_NUMERIC_TEXT_PATTERN = r"(19|20)\d\d[01]\d([0-3]\d(\d{6})?)?"
_GRAINS = list(TimeGrain)  # from fine to coarse


@dataclass
class UndecodedColumns:
    """The columns that may contain times and have no encoding. `time_checks` decides which of them are errors."""

    unreadable: dict[Column, str] = field(default_factory=dict)  # times in text, with the error message
    uncertain: set[Column] = field(default_factory=set)  # the values fit a time, but the name does not say so


def detect_time_encodings(table: Table, raw_tables: RawTables, undecoded: UndecodedColumns, infer: bool) -> None:
    """Set the encodings of the columns of `table`. Unless `infer` is set, only given columns can be numeric times."""
    given_columns = [] if is_time_inferred(table) else [table.time_column, *table.validity_columns]
    if table.time_parts and (parts := resolve_given_parts(table, raw_tables)):
        table.time_column = parts[0]
        parts[0].set_time_encoding(parts[1])
    levels = {
        column: TimeNameLevel.GIVEN if column in given_columns else get_time_name_level(table, column)
        for column in raw_tables.list_transferred_columns(table)
        if column.family in ENCODED_TIME_FAMILIES
        and (table.has_values(column) or column.exclusion == IN_EXCLUDE)
        and column not in table.time_parts
    }
    _detect_text_times(table, levels, raw_tables, undecoded)
    # `include` keeps a number as a feature, unless the table would then have no time.
    keeps_included = table.time_column is not None and not table.force_included
    numeric_levels = {
        column: level
        for column, level in levels.items()
        if not column.time_encoding
        and column not in undecoded.unreadable
        and (level is TimeNameLevel.GIVEN or (infer and not (column.force_included and keeps_included)))
    }
    _detect_numeric_times(table, numeric_levels, raw_tables, undecoded)


def _detect_text_times(
    table: Table, levels: dict[Column, TimeNameLevel], raw_tables: RawTables, undecoded: UndecodedColumns
) -> None:
    rows_sql = raw_tables.build_all_rows_sql(table)
    for pattern, is_named in ((TIMESTAMP_PATTERN, False), (LENIENT_TIMESTAMP_PATTERN, True)):
        columns = [
            column
            for column, level in levels.items()
            if column.family is TypeFamily.TEXT and (level >= TimeNameLevel.TIME) == is_named
        ]
        for column in filter_by_sample(columns, partial(build_match_sql, pattern=pattern), rows_sql, raw_tables):
            try:
                encoding = detect_text_encoding(table, column, pattern, raw_tables)
            except UnreadableTimesError as error:
                if is_named or not has_id_marker(table, column):
                    undecoded.unreadable[column] = str(error)
                continue
            # An id may resemble a date.
            if encoding and (is_named or not has_id_marker(table, column) or encoding.kind is EncodingKind.ISO_TEXT):
                column.set_time_encoding(encoding)
                column.note = "text, read as times"


def _detect_numeric_times(
    table: Table, levels: dict[Column, TimeNameLevel], raw_tables: RawTables, undecoded: UndecodedColumns
) -> None:
    rows_sql = raw_tables.build_all_rows_sql(table)
    named = [column for column, level in levels.items() if level is not TimeNameLevel.NONE]
    # Only values can show that a column with any other name is a time.
    unnamed = [column for column in levels if column not in named and column not in table.key_candidates]
    columns = [column for column in named if column.family is not TypeFamily.TEXT]
    integer_columns = [column for column in unnamed if column.family is TypeFamily.INTEGER]
    columns += filter_unnamed_candidates(table, integer_columns, raw_tables)
    for group, pattern in ((named, _NUMERIC_TEXT_PATTERN), (unnamed, _UNNAMED_NUMERIC_TEXT_PATTERN)):
        text_columns = [column for column in group if column.family is TypeFamily.TEXT]
        columns += filter_by_sample(text_columns, partial(build_match_sql, pattern=pattern), rows_sql, raw_tables)
    for column in columns:
        encoding = detect_number_encoding(table, column, levels[column], raw_tables)
        if encoding is None:
            # A count of days may start in 1960 or 1970, or at any other origin.
            if levels[column] is TimeNameLevel.DATE and is_epoch_day_count(table, column, raw_tables):
                undecoded.uncertain.add(column)
            continue
        is_count = encoding.kind is not EncodingKind.DIGITS
        if column in unnamed and has_id_marker(table, column) and encoding.grain is not TimeGrain.DAY:
            continue  # ids can look like months or counts, but not like a range of valid days
        if encoding.is_period and is_fiscal_period(column) and levels[column] is not TimeNameLevel.GIVEN:
            continue
        if is_count and levels[column] is not TimeNameLevel.GIVEN and is_birth_date(column):
            continue  # dates before 1970 are negative or small, and a birth date cannot leak
        # Ten-digit codes have the size of epoch seconds, and postal codes can look like the months of one year.
        is_unexplained = column in unnamed and classify_time_column(table, column) is TimeColumnRole.OTHER
        if is_unexplained and (is_count or (encoding.is_period and _is_within_one_year(table, column, raw_tables))):
            undecoded.uncertain.add(column)
        else:
            column.set_time_encoding(encoding)
            column.note = "numbers, read as times"


def _is_within_one_year(table: Table, column: Column, raw_tables: RawTables) -> bool:
    """`column` contains months, such as 202405."""
    year_sql = f"{build_integer_sql(column.field)} // 100"
    (year_count,) = raw_tables.workspace.fetch_row(
        f"SELECT count(DISTINCT {year_sql}) FROM {raw_tables.build_all_rows_sql(table)}"
    )
    return year_count == 1


def propose_time_parts(table: Table, raw_tables: RawTables, exclusions: RoleExclusions) -> None:
    """Decode a year and its parts as a candidate time. `discard_unused_parts` reverts this if another is selected."""
    columns = [column for column in table.columns if table.has_values(column) and column not in exclusions.times]
    if parts := find_time_parts(table, columns, raw_tables):
        parts[0].set_time_encoding(parts[1])


def discard_unused_parts(table: Table) -> None:
    """Set `time_parts` if the time column has parts. Other parts remain plain numbers."""
    table.time_parts = table.list_time_parts()
    for column in table.columns:
        if column.time_encoding and column.time_encoding.part_indices and column is not table.time_column:
            column.set_time_encoding(None)
            column.sentinels = ()


def rule_out_derived_times(table: Table, raw_tables: RawTables, exclusions: RoleExclusions) -> set[Column]:
    """Rule out and return the periods that only summarize a more exact time, as order_month does for created_at."""
    derived_columns = set()
    roles = {
        column: role
        for column in table.columns
        if column.family in DATETIME_FAMILIES and table.has_values(column) and column not in exclusions.times
        if (role := classify_time_column(table, column)) <= TimeColumnRole.END
    }
    for column in roles:
        encoding = column.time_encoding
        if encoding is None or encoding.kind in (EncodingKind.ISO_TEXT, EncodingKind.SWAPPED):
            continue
        for other in (other for other in roles if _rank_exactness(other) < _rank_exactness(column)):
            # A row that is created during or after its period is dated exactly by its creation.
            may_be_later = encoding.is_period and roles[other] <= TimeColumnRole.CREATED
            if _is_in_period(table, other, column, may_be_later, raw_tables):
                derived_columns.add(column)
                break
    exclusions.times |= derived_columns
    return derived_columns


def _rank_exactness(column: Column) -> tuple[int, bool]:
    encoding: TimeEncoding | None = column.time_encoding
    native_grain = TimeGrain.DAY if column.family is TypeFamily.DATE else TimeGrain.INSTANT
    return _GRAINS.index(encoding.grain if encoding else native_grain), encoding is not None


def _is_in_period(table: Table, column: Column, period: Column, may_be_later: bool, raw_tables: RawTables) -> bool:
    time_sql = build_created_at_sql(column, "t")
    start_sql = build_decoded_sql(period, "t")
    condition = f"{time_sql} >= {start_sql}"
    if not may_be_later:
        condition += f" AND {time_sql} <= {build_visible_at_sql(period, 't')}"
    (fraction,) = raw_tables.workspace.fetch_row(
        f"SELECT avg(coalesce({condition}, false)::INTEGER) FROM {raw_tables.build_all_rows_sql(table)} t "
        f"WHERE {start_sql} IS NOT NULL"
    )
    return fraction is not None and fraction >= MIN_AGREEMENT_FRACTION
