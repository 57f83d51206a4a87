"""Parses the `assume` argument, which overrides column values for a what-if prediction."""

import duckdb

from duckrt.common import sql_parser
from duckrt.common.errors import DuckrtError, format_suggestion
from duckrt.graph.assumptions import Assumption
from duckrt.planner.arguments import Arguments
from duckrt.schema.model import Column, Schema, Table
from duckrt.schema.types import build_to_wire_sql
from duckrt.tasks.query import PredictionQuery, QueryType


def _convert_to_wire_value(table: Table, column: Column, value: object) -> int | float | str | None:
    wire_sql = build_to_wire_sql(f"CAST(? AS {column.type})", column.type)
    try:
        return sql_parser.fetch_rows(f"SELECT {wire_sql}", value)[0][0]
    except duckdb.Error:
        raise DuckrtError(
            f"assume gives {value!r} for '{table.format_columns(column)}', which is {column.type}. "
            "Give a value of that type."
        ) from None


def _is_flat_struct(value: object) -> bool:
    return isinstance(value, dict) and bool(value) and not any(isinstance(item, list | dict) for item in value.values())


def parse_assumptions(arguments: Arguments, query: PredictionQuery, schema: Schema) -> list[Assumption]:
    """An entry that does not apply to `query` is an error if `assume` is explicit, and is ignored in a default."""
    values = arguments.get_value("assume")
    if values is None:
        return []
    if not _is_flat_struct(values):
        raise arguments.build_invalid_value_error(
            "assume", "a STRUCT of columns and their values, like {'plan': 'premium'}"
        )
    tables = [query.target_table]
    if query.query_type is QueryType.LABEL_TABLE:
        # A label table's row refers to an entity, and the entity's table has the columns to override.
        tables += [link.parent for link in schema.get_links_from(query.target_table)]

    assumptions = []
    for name, value in values.items():
        table = next((table for table in tables if table.find_column(name)), None)
        is_target = query.label and table is query.target_table and name.lower() == query.target_name.lower()
        if table and not is_target:
            column = table.get_column(name)
            assumptions.append(Assumption(table, column, _convert_to_wire_value(table, column, value)))
        elif arguments.is_explicit("assume"):
            if is_target:
                raise DuckrtError(f"assume cannot set '{name}', which is the target. Remove it.")
            suggestion = format_suggestion(name, (column.name for table in tables for column in table.columns))
            raise DuckrtError(
                f"assume has '{name}', which is not a column of '{query.target_table.name}'. {suggestion}"
            )
    return assumptions
