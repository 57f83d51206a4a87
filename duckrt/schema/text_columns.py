"""The patterns of times and numbers in text, and the detection of numbers. `time_text` decodes the times."""

from collections.abc import Callable

from duckrt.common.sql_text import join_with_commas, quote_identifier, quote_literal
from duckrt.schema.model import Column, Schema, Table
from duckrt.schema.naming import make_word_set, parse_column_name, split_identifier
from duckrt.schema.raw_tables import RawTables, build_strip_formatting_sql, build_unformatted_number_sql
from duckrt.schema.types import TypeFamily
from duckrt.schema.view_hints import format_replacement

# A column is scanned in full only if enough values match in a sample of its first rows.
SAMPLE_ROW_COUNT = 500
SAMPLE_TEXT_LENGTH = 60
MIN_SAMPLE_MATCH_FRACTION = 0.1

# With this many numeric values, the others are reported as an error and the column is not read as text.
MIN_NUMBER_PERCENT = 98
MIN_AMOUNT_PERCENT = 50  # for a column that is named like an amount
MAX_EXAMPLE_LENGTH = 40

# A target with fewer distinct values is a set of classes, whatever their format.
MIN_TARGET_DISTINCT_COUNT = 20
MIN_TARGET_TIMESTAMP_FRACTION = 0.8
MIN_TARGET_NUMBER_FRACTION = 0.5

NULL_TOKENS = ("", "null", "none", "nan", "nat", "n/a", "na", "#n/a", "-", "--", "?", "\\n", "unknown", "missing")
NULL_TOKENS_SQL = f"({join_with_commas(map(quote_literal, NULL_TOKENS))})"

_MONTH = r"(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
_WEEKDAY = r"([a-z]{3,9},? )?"
_TIME_OF_DAY = r"([ t,]+(at )?\d{1,2}[:.]\d\d.*)?"
_DATE_FORMATS = (
    r"(19|20)\d\d[-/.]\d\d?[-/.]\d\d?",  # 2024-05-31
    r"[0-3]?\d[-/][0-3]?\d[-/](\d\d){1,2}",  # 31/05/24, 5/31/2024
    r"[0-3]?\d\.[01]?\d\.(19|20)\d\d",  # 31.5.2024
    r"[0-3]\d\.[01]\d\.\d\d",  # 31.05.24
    r"(19|20)\d\d[-/m](0[1-9]|1[0-2])",  # 2024-05
    r"(0[1-9]|1[0-2])[-/](19|20)\d\d",  # 05/2024
    r"(19|20)\d\d[- ]?(q[1-4]|w[0-5]\d)|q[1-4][-/ ]?(19|20)\d\d",  # 2024-Q2, 2024-W05, Q2 2024
    rf"(19|20)\d\d[-/ ]{_MONTH}([-/ ]\d\d?)?",  # 2024-May-31
    rf"\d\d?(st|nd|rd|th)?[-/ .]*{_MONTH}[-/ ,]*\d{{2,4}}",  # 31-May-24
    rf"{_MONTH}[-/ ]+(\d\d?(st|nd|rd|th)?,? )?\d{{2,4}}",  # May 31st, 2024
    r"(19|20)\d\d ?[年년] ?\d\d? ?[月월].*",  # 2024年5月31日
    r"(19|20)\d{6}t\d{4,6}.*",  # 20240531T120000Z
    rf"{_MONTH} +\d\d? \d\d:\d\d.* (19|20)\d\d",  # May 31 12:00:00 UTC 2024
)
TIMESTAMP_PATTERN = rf"(?i){_WEEKDAY}({'|'.join(_DATE_FORMATS)}){_TIME_OF_DAY}"
# In a column with a name such as ordered_at, a year next to any other number is sufficient.
LENIENT_TIMESTAMP_PATTERN = rf"{TIMESTAMP_PATTERN}|.{{0,20}}(\d\D+(19|20)\d\d|(19|20)\d\d\D+\d).{{0,20}}"

_NUMBER_PATTERN = r"[-+]?[\d.,]*\d[\d.,]*([eE][-+]?\d+)?"
_DECIMAL_POINT_PATTERN = r"[-+]?(\d*|\d{1,3}(,\d{2,3})*,\d{3})(\.\d*)?([eE][-+]?\d+)?"  # 1,200.50
_DECIMAL_COMMA_PATTERN = r"[-+]?(\d*|\d{1,3}(\.\d{3})+)(,\d+)?"  # 1.200,50
_AMOUNT_WORDS = make_word_set(
    "amount amt price cost total revenue spend salary balance fee charge charges quantity qty"
)
_CODE_WORDS = make_word_set(
    "zip postal postcode phone fax mobile tel ssn iban isbn ean upc sku version account name title"
)


def build_match_sql(text_sql: str, pattern: str) -> str:
    return f"regexp_full_match({text_sql}, {quote_literal(pattern)})"


def _build_number_match_sql(text_sql: str) -> str:
    return build_match_sql(build_strip_formatting_sql(text_sql), _NUMBER_PATTERN)


def build_value_counts_sql(column: Column, rows_sql: str) -> str:
    """Return a subquery of (text_value, row_count) for the trimmed values of `column` that are not null tokens."""
    return (
        f"(SELECT trim({column.field}) AS text_value, count(*) AS row_count "
        f"FROM {rows_sql} "
        f"WHERE lower(trim({column.field})) NOT IN {NULL_TOKENS_SQL} GROUP BY text_value)"
    )


def filter_by_sample(
    columns: list[Column], build_predicate_sql: Callable[[str], str], rows_sql: str, raw_tables: RawTables
) -> list[Column]:
    """Return the `columns` whose first rows contain enough values that satisfy the predicate, or only null tokens."""
    if not columns:
        return []
    # The columns are stacked, since DuckDB would compile the predicate's pattern again for each.
    values_sql = (
        f"SELECT unnest(range({len(columns)})) AS column_index, "
        f"trim(left(unnest([{join_with_commas(column.field for column in columns)}]), {SAMPLE_TEXT_LENGTH})) AS value "
        f"FROM (FROM {rows_sql} LIMIT {SAMPLE_ROW_COUNT})"
    )
    fractions = dict(
        raw_tables.workspace.fetch_rows(
            f"SELECT column_index, avg(({build_predicate_sql('value')})::INTEGER) FROM ({values_sql}) "
            f"WHERE lower(value) NOT IN {NULL_TOKENS_SQL} GROUP BY column_index"
        )
    )
    return [column for index, column in enumerate(columns) if fractions.get(index, 1) > MIN_SAMPLE_MATCH_FRACTION]


def _list_text_columns(table: Table) -> list[Column]:
    return [
        column
        for column in table.columns
        if column.family is TypeFamily.TEXT and not column.exclusion and column is not table.time_column
    ]


def _ends_with_word(column: Column, words: frozenset[str]) -> bool:
    return not words.isdisjoint(split_identifier(column.name)[-1:])


def detect_text_numbers(schema: Schema, table: Table, raw_tables: RawTables) -> None:
    """Set `parsed_family` on the text columns that contain numbers, or record an error if a few values do not parse."""
    columns = [
        column
        for column in _list_text_columns(table)
        if schema.get_column_role(table, column) == "text" and not (column.note or _is_named_like_code(table, column))
    ]
    matches = filter_by_sample(columns, _build_number_match_sql, raw_tables.build_visible_rows_sql(table), raw_tables)
    for column in columns:
        is_amount = _ends_with_word(column, _AMOUNT_WORDS)
        if is_amount or column in matches:
            _scan_for_numbers(table, column, is_amount, raw_tables)


def check_stored_numbers(table: Table, raw_tables: RawTables) -> None:
    """Record an error if text that a stored model reads as numbers has a value that does not parse."""
    for column in table.columns:
        if column.parsed_family is TypeFamily.FLOAT and not column.exclusion:
            stored_separator = column.decimal_separator
            _scan_for_numbers(table, column, _ends_with_word(column, _AMOUNT_WORDS), raw_tables)
            column.decimal_separator = stored_separator


def _is_named_like_code(table: Table, column: Column) -> bool:
    if parse_column_name(table, column).id_marker:
        return True
    words = split_identifier(column.name)
    return not _CODE_WORDS.isdisjoint(words) and _AMOUNT_WORDS.isdisjoint(words)


def _scan_for_numbers(table: Table, column: Column, is_amount: bool, raw_tables: RawTables) -> None:
    is_number_sql = build_match_sql("stripped", _NUMBER_PATTERN)
    is_point_sql = f"({is_number_sql} AND {build_match_sql('stripped', _DECIMAL_POINT_PATTERN)})"
    is_comma_sql = f"({is_number_sql} AND {build_match_sql('stripped', _DECIMAL_COMMA_PATTERN)})"
    statistics = raw_tables.workspace.fetch_row(rf"""
        SELECT sum(row_count),
               sum(row_count * (TRY_CAST(text_value AS DOUBLE) IS NOT NULL)::INTEGER),
               sum(row_count * {is_point_sql}::INTEGER),
               sum(row_count * {is_comma_sql}::INTEGER),
               sum(row_count * regexp_matches(stripped, '^[-+]?\d')::INTEGER),
               bool_or(regexp_matches(text_value, '^0\d+$')),
               coalesce(min(text_value) FILTER (NOT {is_point_sql} AND NOT {is_comma_sql}),
                        min(text_value) FILTER (NOT {is_point_sql}))
        FROM (
            SELECT *, {build_strip_formatting_sql("text_value")} AS stripped
            FROM {build_value_counts_sql(column, raw_tables.build_visible_rows_sql(table))}
        )""")
    row_count, castable_count, point_count, comma_count, leading_digit_count, is_padded, invalid_value = statistics
    if not row_count or (is_padded and not is_amount):  # leading zeros indicate a code
        return
    if row_count in (castable_count, point_count, comma_count):
        column.parsed_family = TypeFamily.FLOAT
        column.note = "text, read as numbers"
        if castable_count != row_count:
            column.decimal_separator = "." if point_count == row_count else ","
        return
    is_mostly_amounts = is_amount and leading_digit_count * 100 >= row_count * MIN_AMOUNT_PERCENT
    if is_mostly_amounts or max(point_count, comma_count) * 100 >= row_count * MIN_NUMBER_PERCENT:
        name = table.format_columns(column)
        number_sql = quote_identifier(column.name)
        if castable_count < max(point_count, comma_count):
            number_sql = build_unformatted_number_sql(number_sql, "." if point_count >= comma_count else ",")
        number_sql = f"TRY_CAST({number_sql} AS DOUBLE)"
        column.note = (
            f"'{name}' holds numbers as text, and '{invalid_value[:MAX_EXAMPLE_LENGTH]}' cannot be read like the rest. "
            f"Convert it in a view, with {format_replacement(table, column, number_sql)}, "
            f"or leave it out with exclude := ['{name}']."
        )
        table.error_message = column.note


def detect_target_text_type(table: Table, raw_tables: RawTables) -> str | None:
    """Return "times" or "numbers" if the text labels of `table` are many such values, or None if they are classes."""
    distinct_count, timestamp_fraction, number_fraction = raw_tables.workspace.fetch_row(rf"""
        SELECT count(*),
               avg({build_match_sql("text_value", TIMESTAMP_PATTERN)}::INTEGER),
               avg(({_build_number_match_sql("text_value")} AND NOT regexp_full_match(text_value, '\d+'))::INTEGER)
        FROM (
            SELECT DISTINCT trim(label) AS text_value FROM {raw_tables.build_visible_rows_sql(table)}
            WHERE lower(trim(label)) NOT IN {NULL_TOKENS_SQL}
        )""")
    if distinct_count < MIN_TARGET_DISTINCT_COUNT:
        return None
    if timestamp_fraction > MIN_TARGET_TIMESTAMP_FRACTION:
        return "times"
    return "numbers" if number_fraction > MIN_TARGET_NUMBER_FRACTION else None
