"""Detects how a text column writes dates and times."""

from duckrt.common.sql_text import join_with_commas, quote_identifier, quote_literal
from duckrt.schema.model import Column, Table
from duckrt.schema.raw_tables import RawTables
from duckrt.schema.text_columns import MAX_EXAMPLE_LENGTH, build_match_sql, build_value_counts_sql
from duckrt.schema.time_encodings import (
    EncodingKind,
    TimeEncoding,
    TimeGrain,
    build_parse_timestamp_sql,
    build_period_start_sql,
    build_strptime_sql,
)
from duckrt.schema.time_formats import FIELD_ORDERS, derive_formats, get_formats_grain, is_year_field_plausible
from duckrt.schema.view_hints import format_replacement

MIN_TIMESTAMP_FRACTION = 0.6
MAX_SPELLING_COUNT = 24

_QUARTER_PATTERN = r"(?i)\d{4}\W?q[1-4]|q[1-4]\W?\d{4}"


class UnreadableTimesError(Exception):
    """A column contains times that have no reading, or more than one. The message ends with the fix."""


def detect_text_encoding(table: Table, column: Column, pattern: str, raw_tables: RawTables) -> TimeEncoding | None:
    """Return the encoding that reads the most values of `column`, or None if too few of them match `pattern`."""
    values_sql = build_value_counts_sql(column, raw_tables.build_all_rows_sql(table))
    predicates = (
        build_match_sql("text_value", pattern),
        f"{build_parse_timestamp_sql('text_value')} IS NOT NULL",
        build_match_sql("text_value", _QUARTER_PATTERN),
        "contains(text_value, ':')",
    )
    fractions_sql = join_with_commas(f"sum(row_count * ({sql})::INTEGER) / sum(row_count)" for sql in predicates)
    match_fraction, iso_fraction, quarter_fraction, time_fraction = raw_tables.workspace.fetch_row(
        f"SELECT {fractions_sql} FROM {values_sql}"
    )
    if match_fraction is None or match_fraction < MIN_TIMESTAMP_FRACTION:
        return None
    if quarter_fraction >= MIN_TIMESTAMP_FRACTION:
        return TimeEncoding(EncodingKind.QUARTER_TEXT, TimeGrain.QUARTER)
    iso_encoding = TimeEncoding(EncodingKind.ISO_TEXT, TimeGrain.INSTANT if time_fraction else TimeGrain.DAY)
    if iso_fraction == 1:
        return iso_encoding
    examples = _fetch_spellings(values_sql, raw_tables)
    fraction, encodings = _find_best_encodings(examples, values_sql, raw_tables)
    name = table.format_columns(column)
    if max(fraction, iso_fraction) < MIN_TIMESTAMP_FRACTION:
        raise UnreadableTimesError(
            f"'{name}' holds times as text, and DuckDB cannot read '{examples[0][:MAX_EXAMPLE_LENGTH]}' as one. "
            "Convert it to a DATE or TIMESTAMP in a view"
        )
    if iso_fraction >= fraction:
        return iso_encoding
    if len(encodings) > 1:
        fixes = " or ".join(_format_conversion(table, column, encoding) for encoding in encodings)
        raise UnreadableTimesError(
            f"'{name}' holds dates such as '{examples[0][:MAX_EXAMPLE_LENGTH]}', and no value shows the order of day, "
            f"month and year. Convert it in a view, with the right one of {fixes}"
        )
    return encodings[0]


def _fetch_spellings(values_sql: str, raw_tables: RawTables) -> list[str]:
    """Return one value for each of the most frequent arrangements of numbers, words and punctuation."""
    shape_sql = r"regexp_replace(regexp_replace(text_value, '\d\d?', '9', 'g'), '[a-zA-Z]{3,}', 'a', 'g')"
    rows = raw_tables.workspace.fetch_rows(
        f"SELECT min(text_value) AS example FROM {values_sql} "
        f"GROUP BY {shape_sql} ORDER BY sum(row_count) DESC, example LIMIT {MAX_SPELLING_COUNT}"
    )
    return [example for (example,) in rows]


def _find_best_encodings(
    examples: list[str], values_sql: str, raw_tables: RawTables
) -> tuple[float, list[TimeEncoding]]:
    """Return the largest fraction of rows that one field order reads, and the encodings that the values support."""
    fractions = {}
    has_plausible_year = {}
    for formats in dict.fromkeys(derive_formats(examples, field_order) for field_order in FIELD_ORDERS):
        if not formats:
            continue
        encoding = TimeEncoding(EncodingKind.FORMATTED_TEXT, get_formats_grain(formats), formats)
        time_sql = f"make_timestamp({build_period_start_sql(encoding, 'text_value', '')})"
        fractions[encoding], year_count, day_count = raw_tables.workspace.fetch_row(f"""
            SELECT sum(row_count * (time IS NOT NULL)::INTEGER) / sum(row_count),
                   count(DISTINCT year(time)), count(DISTINCT day(time))
            FROM (SELECT row_count, {time_sql} AS time FROM {values_sql})""")
        has_plausible_year[encoding] = is_year_field_plausible(year_count, day_count)
    best_fraction = max(fractions.values(), default=0)
    encodings = [encoding for encoding, fraction in fractions.items() if fraction == best_fraction]
    return best_fraction, list(filter(has_plausible_year.get, encodings)) or encodings


def _format_conversion(table: Table, column: Column, encoding: TimeEncoding) -> str:
    name_sql = quote_identifier(column.name)
    if len(encoding.formats) == 1:
        time_sql = f"try_strptime({name_sql}, {quote_literal(encoding.formats[0])})"
    else:
        time_sql = build_strptime_sql(name_sql, encoding.formats)
    if encoding.is_period:
        time_sql = f"last_day({time_sql})"
    elif encoding.grain is TimeGrain.DAY:
        time_sql += "::DATE"
    return format_replacement(table, column, time_sql)
