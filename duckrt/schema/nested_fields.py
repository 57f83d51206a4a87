"""Finds the fields of nested columns in the rows up to the anchor, and adds each to its table as a column.

This follows the inference of keys, links and time columns, so a field is never one of those. It precedes the inference
of availability and the leakage checks, which treat a field like any other column.
"""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from datetime import datetime
from typing import Any

from duckrt.schema.model import Column, NestedField, Provenance, Schema, Table
from duckrt.schema.nested_values import ALL_ITEMS, add_field_columns, build_document_sql, is_nested_type
from duckrt.schema.raw_tables import RawTables
from duckrt.schema.text_columns import NULL_TOKENS, TIMESTAMP_PATTERN, filter_by_sample
from duckrt.schema.time_roles import TimeNameLevel, get_time_name_level

SAMPLE_DOCUMENT_COUNT = 1000
MAX_SAMPLE_DOCUMENT_LENGTH = 20_000
MAX_DEPTH = 4  # keys and lists
MAX_FIELD_COUNT = 32  # of one column
MIN_FIELD_ROW_COUNT = 5  # of the rows that hold the sampled documents; rarer keys are usually ids
MIN_TYPE_FRACTION = 0.95  # of a field's values; the others are read as NULL

_READ_AS_FIELDS = Provenance("declared", "read as its fields")
_UNREADABLE_TIME = Provenance("declared", "a time in a field is read only in ISO form; convert it in a view")
_NUMBER_PATTERN = re.compile(r"[-+]?(0|[1-9]\d*)(\.\d+)?([eE][-+]?\d+)?")  # leading zeros indicate a code
_KEY_PATTERN = re.compile(r'(?!\*$)[^"\\\[\]\x00]+')  # the keys that a JSON path can name

Documents = list[tuple[Any, int]]  # each distinct value, with its number of rows
KeyPath = tuple[str, ...]  # object keys, and ALL_ITEMS for a list


@dataclass
class _FieldSample:
    """What the sampled documents hold at one key path, in any letter case."""

    spellings: set[KeyPath] = field(default_factory=set)
    row_counts: dict[int, int] = field(default_factory=dict)  # by document index
    texts: list[str] = field(default_factory=list)  # the scalars
    is_list: bool = False

    @property
    def row_count(self) -> int:
        return sum(self.row_counts.values())


def _iter_values(value: Any, path: KeyPath) -> Iterator[tuple[KeyPath, Any]]:
    """Yield the scalars and lists in `value`. Lists inside lists are not read."""
    if isinstance(value, dict) and len(path) < MAX_DEPTH:
        for key in filter(_KEY_PATTERN.fullmatch, value):
            yield from _iter_values(value[key], (*path, key))
    elif isinstance(value, list) and ALL_ITEMS not in path:
        yield path, value
        for item in value:
            yield from _iter_values(item, (*path, ALL_ITEMS))
    elif isinstance(value, str | int | float):
        yield path, value


def _sample_documents(table: Table, column: Column, raw_tables: RawTables) -> Documents:
    """Return distinct objects and lists, or none if `column` is text that mostly holds something else."""
    rows = raw_tables.workspace.fetch_rows(f"""
        SELECT {build_document_sql(column)}, row_count FROM (
            SELECT {column.field}, count(*) AS row_count FROM {raw_tables.build_visible_rows_sql(table)}
            WHERE length({column.field}) BETWEEN 1 AND {MAX_SAMPLE_DOCUMENT_LENGTH}
            GROUP BY {column.field} ORDER BY hash({column.field}) LIMIT {SAMPLE_DOCUMENT_COUNT}
        )""")
    documents = []
    for text, row_count in rows:
        try:
            documents.append((json.loads(text or ""), row_count))
        except (ValueError, RecursionError):  # DuckDB also accepts some text that is not standard JSON
            continue
    if is_nested_type(column.type):
        return documents
    documents = [(document, row_count) for document, row_count in documents if isinstance(document, dict | list)]
    return documents if 2 * len(documents) > len(rows) else []


def _collect_samples(documents: Documents) -> dict[KeyPath, _FieldSample]:
    samples: dict[KeyPath, _FieldSample] = {}
    for index, (document, row_count) in enumerate(documents):
        for path, value in _iter_values(document, ()):
            sample = samples.setdefault(tuple(key.lower() for key in path), _FieldSample())
            sample.spellings.add(path)
            sample.row_counts[index] = row_count
            if isinstance(value, list):
                sample.is_list = True
            elif (text := str(value).strip()).lower() not in NULL_TOKENS:
                sample.texts.append(text)
    return samples


def _is_iso_time(text: str) -> bool:
    try:
        return text[4:5] == "-" and bool(datetime.fromisoformat(text))
    except ValueError:
        return False


def _infer_type(texts: list[str]) -> str:
    min_count = max(MIN_TYPE_FRACTION * len(texts), 1)
    if sum(text.lower() in ("true", "false") for text in texts) >= min_count:
        return "BOOLEAN"
    if sum(bool(_NUMBER_PATTERN.fullmatch(text)) for text in texts) >= min_count:
        return "DOUBLE"
    if sum(map(_is_iso_time, texts)) >= min_count:
        return "DATE" if not any(":" in text for text in texts) else "TIMESTAMP"
    return "VARCHAR"


def _holds_times(table: Table, path: KeyPath, texts: list[str]) -> bool:
    key = next((key for key in reversed(path) if key != ALL_ITEMS), "")
    is_named = get_time_name_level(table, Column(key, "VARCHAR", -1)) is TimeNameLevel.DATE
    return is_named or 2 * sum(bool(re.fullmatch(TIMESTAMP_PATTERN, text)) for text in texts[:100]) > len(texts[:100])


def _get_list_path(path: KeyPath) -> KeyPath:
    return path[: path.index(ALL_ITEMS)] if ALL_ITEMS in path else path


def _list_summaries(path: KeyPath, sample: _FieldSample) -> list[tuple[str, str]]:
    """Return the summary and the type of each field that `sample` gives."""
    if sample.is_list:
        return [("count", "DOUBLE")]
    sql_type = _infer_type(sample.texts)
    if ALL_ITEMS not in path:
        return [("", sql_type)]
    numeric = [("mean", "DOUBLE"), ("max", "DOUBLE")] if sql_type == "DOUBLE" else []
    is_continuous = sql_type == "DOUBLE" and any("." in text for text in sample.texts)
    return numeric if is_continuous else [*numeric, ("items", "VARCHAR")]


def _format_json_path(path: KeyPath) -> str:
    return "$" + "".join(key if key == ALL_ITEMS else f'."{key}"' for key in path)


def _format_name(column: Column, path: KeyPath, summary: str = "") -> str:
    return ".".join([column.name, *(key for key in path if key != ALL_ITEMS), *filter(None, [summary])])


def _iter_field_columns(table: Table, column: Column, documents: Documents) -> Iterator[Column]:
    """Yield the fields of `column`, commonest first. Each inherits the declarations of `column`."""
    samples = _collect_samples(documents)
    time_paths = {path for path, sample in samples.items() if _holds_times(table, min(sample.spellings), sample.texts)}
    # A list with times is a log, whose later items cannot be masked.
    log_paths = {_get_list_path(path) for path in time_paths if ALL_ITEMS in path}
    for path, sample in sorted(samples.items(), key=lambda item: (-item[1].row_count, item[0])):
        if _get_list_path(path) in log_paths or sample.row_count < MIN_FIELD_ROW_COUNT:
            continue
        spellings = sorted(sample.spellings)
        for summary, sql_type in _list_summaries(path, sample):
            name = _format_name(column, spellings[0], summary) if path or summary else f"{column.name}.value"
            list_name = _format_name(column, _get_list_path(path)) if summary else ""
            nested_field = NestedField(column.name, tuple(map(_format_json_path, spellings)), summary, list_name)
            field_column = replace(column, name=name, type=sql_type, nested_field=nested_field, named_fields={})
            field_column.is_sent_as_json = False
            if path in time_paths and sql_type not in ("DATE", "TIMESTAMP"):
                field_column.exclusion = _UNREADABLE_TIME
            yield field_column


def _apply_named_fields(table: Table, column: Column, fields: list[Column], raw_tables: RawTables) -> None:
    """Apply the arguments that name a field of `column`, or an object or list that contains fields."""
    for given in column.named_fields.values():
        matches = [each for each in fields if given.contains_field(each.name)]
        if not matches:
            raw_tables.workspace.add_notice(f"'{table.format_columns(given)}' is not a field. rt_schema() lists them.")
        for match in matches:
            match.exclusion = given.exclusion or match.exclusion
            match.force_included |= given.force_included
            if given.availability_provenance:
                match.available_at = given.available_at
                match.availability_provenance = given.availability_provenance


def _list_nested_columns(schema: Schema, table: Table, raw_tables: RawTables) -> list[Column]:
    """Return the columns of nested types, and the text columns that may hold JSON."""
    columns = [column for column in raw_tables.list_transferred_columns(table) if not column.exclusion]
    roles = {column: schema.get_column_role(table, column) for column in columns}
    texts = [column for column in columns if roles[column] == "text"]
    rows_sql = raw_tables.build_visible_rows_sql(table)
    texts = filter_by_sample(texts, lambda text_sql: f"left({text_sql}, 1) IN ('{{', '[')", rows_sql, raw_tables)
    return [each for each in columns if each in texts or (roles[each] == "skipped" and is_nested_type(each.type))]


def expand_nested_columns(schema: Schema, table: Table, raw_tables: RawTables) -> list[Column]:
    """Append the fields of the nested columns to `table.columns` and to the raw table, and return them."""
    first_field_index = len(table.columns)
    for column in _list_nested_columns(schema, table, raw_tables):
        fields: list[Column] = []
        for field_column in _iter_field_columns(table, column, _sample_documents(table, column, raw_tables)):
            if len(fields) < MAX_FIELD_COUNT and not table.find_column(field_column.name):
                field_column.index = max(each.index for each in table.columns) + 1
                table.columns.append(field_column)
                fields.append(field_column)
        _apply_named_fields(table, column, fields, raw_tables)
        if fields:
            column.exclusion = _READ_AS_FIELDS
    add_field_columns(raw_tables.workspace, table)
    return table.columns[first_field_index:]


def exclude_fields_of_leaky_lists(table: Table) -> None:
    """If one summary of a list holds the future, its items were written later, and so all its summaries do."""
    summaries = [(column, column.nested_field) for column in table.columns if column.nested_field]
    leaks = {
        nested_field.list_name: column.exclusion
        for column, nested_field in summaries
        if nested_field.list_name and column.exclusion and column.exclusion.source == "inferred"
    }
    for column, nested_field in summaries:
        if not (column.exclusion or column.force_included):
            column.exclusion = leaks.get(nested_field.list_name)
