"""SQL that converts a STRUCT, MAP, LIST or JSON column to JSON text, and reads its fields from that text."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

from duckrt.common.sql_text import join_with_commas, quote_literal
from duckrt.common.workspace import Workspace
from duckrt.schema.model import Column, NestedField, Table
from duckrt.schema.raw_tables import get_raw_table_name
from duckrt.schema.types import TypeFamily, build_from_wire_sql, build_to_wire_sql, get_type_family

MAX_LIST_ITEMS = 100  # of a LIST column, which bounds the transfer of one that holds an embedding
ALL_ITEMS = "[*]"

_NESTED_TYPE_PATTERN = re.compile(r"JSON|VARIANT|(STRUCT|MAP)\(.*\)|.*\[\]", re.DOTALL)
_BINARY_TYPE_PATTERN = re.compile(r"\b(BLOB|GEOMETRY)\b")


def is_nested_type(sql_type: str) -> bool:
    return bool(_NESTED_TYPE_PATTERN.fullmatch(sql_type)) and not _BINARY_TYPE_PATTERN.search(sql_type)


def build_to_json_sql(value_sql: str, sql_type: str) -> str:
    if get_type_family(sql_type) is TypeFamily.LIST:
        value_sql = f"list_slice({value_sql}, 1, {MAX_LIST_ITEMS})"
    return f"CAST(CAST({value_sql} AS JSON) AS VARCHAR)"


def build_document_sql(column: Column) -> str:
    """Return SQL for the raw table's `column` as valid JSON text, or NULL."""
    value_sql = column.field
    if is_nested_type(column.type) and not column.is_sent_as_json:
        value_sql = build_to_json_sql(build_from_wire_sql(value_sql, column.type), column.type)
    return f"CASE WHEN json_valid({value_sql}) THEN {value_sql} END"


def _build_scalar_sql(text_sql: str, sql_type: str) -> str:
    parsed_type = "TIMESTAMPTZ" if sql_type == "TIMESTAMP" else sql_type  # the text may have an offset
    return build_to_wire_sql(f"TRY_CAST({text_sql} AS {parsed_type})", parsed_type)


def _build_list_summary_sql(field: NestedField, document_sql: str) -> str:
    paths = list(map(quote_literal, field.paths))
    if field.summary == "count":
        return f"coalesce({join_with_commas(f'json_array_length({document_sql}, {path})' for path in paths)})::DOUBLE"
    item_sqls = join_with_commas(f"json_extract_string({document_sql}, {path})" for path in paths)
    items_sql = f"flatten([{item_sqls}])"
    if field.summary == "items":  # a category with several values
        return f"nullif(array_to_string(list_sort(list_distinct({items_sql})), '|'), '')"
    return f"list_aggregate(list_sort(TRY_CAST({items_sql} AS DOUBLE[])), '{field.summary}')"


def add_field_columns(workspace: Workspace, table: Table) -> None:
    """Add a column to the raw table for each field in `table.columns`."""
    fields = {column: column.nested_field for column in table.columns if column.nested_field}
    if not fields:
        return
    inner_sqls = []
    value_sqls = []
    for source_name in dict.fromkeys(field.column for field in fields.values()):
        source = table.get_column(source_name)
        document_sql = build_document_sql(source)
        paths: list[str] = []  # one call extracts all the scalars, so that a document is parsed once
        for column, field in fields.items():
            if field.column == source_name and field.summary:
                value_sqls.append(f"{_build_list_summary_sql(field, document_sql)} AS {column.field}")
            elif field.column == source_name:
                texts = [f"scalars_{source.index}[{len(paths) + offset + 1}]" for offset in range(len(field.paths))]
                paths += field.paths
                value_sql = _build_scalar_sql(f"coalesce({join_with_commas(texts)})", column.type)
                value_sqls.append(f"{value_sql} AS {column.field}")
        paths_sql = f"[{join_with_commas(map(quote_literal, paths))}]::VARCHAR[]"
        inner_sqls.append(f"json_extract_string({document_sql}, {paths_sql}) AS scalars_{source.index}")
    raw_name = get_raw_table_name(table)
    workspace.create_table(
        raw_name,
        f"SELECT COLUMNS(lambda name: NOT starts_with(name, 'scalars_')), {join_with_commas(value_sqls)} "
        f"FROM (SELECT *, {join_with_commas(inner_sqls)} FROM {raw_name})",
    )


@contextmanager
def use_field_columns(workspace: Workspace, tables: list[Table]) -> Iterator[None]:
    """Add the field columns for the block only, since rows that are transferred later lack them."""
    try:
        for table in tables:
            add_field_columns(workspace, table)
        yield
    finally:
        for table in tables:
            for column in table.columns:
                if column.nested_field:
                    raw_name = get_raw_table_name(table)
                    workspace.fetch_arrow(f"ALTER TABLE IF EXISTS {raw_name} DROP COLUMN IF EXISTS {column.field}")
