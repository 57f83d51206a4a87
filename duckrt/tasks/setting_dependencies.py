"""Finds the settings that can change the value of a query's expressions. Where in doubt, a setting is included."""

from collections.abc import Iterator
from typing import Any

from duckrt.common import sql_parser
from duckrt.common.sql_parser import ExpressionNode
from duckrt.common.sql_settings import DEFAULT_SETTINGS, DIVISION_SETTING, TIME_SETTINGS, SqlSettings
from duckrt.common.sql_text import join_with_commas, quote_identifier
from duckrt.schema.model import Column, Table
from duckrt.tasks.expressions import build_empty_window_sql, build_typed_nulls_sql, iter_nodes
from duckrt.tasks.query import PredictionQuery

COLLATION_SETTING = "default_collation"
ORDER_SETTINGS = ("default_order", "default_null_order")
FLOAT_SETTING = "ieee_floating_point_ops"

# They read a TIMESTAMPTZ as an instant, which is the same in every time zone.
_INSTANT_FUNCTIONS = ("epoch", "epoch_ms", "epoch_us", "epoch_ns", "to_timestamp", "greatest", "least")
_SORTING_NAME_PARTS = ("sort", "grade_up")


def find_setting_dependencies(query: PredictionQuery, settings: SqlSettings) -> SqlSettings:
    """Return those of `settings` that the target, `among` or `known_at` of `query` depends on."""
    names = _find_setting_names(query) if settings else set()
    return {name: value for name, value in settings.items() if name in names}


def list_compared_columns(query: PredictionQuery) -> list[tuple[Table, Column]]:
    """Return the collated columns that `query` reads, unless its expressions have no operation on text."""
    columns = [(table, column) for table, column in query.required_columns if column.collation]
    return columns if columns and COLLATION_SETTING in _find_setting_names(query) else []


def _find_setting_names(query: PredictionQuery) -> set[str]:
    names: set[str] = set()
    for sql, source_sql in _iter_expressions(query):
        plan = sql_parser.serialize_plan(
            f"SELECT {sql} FROM ({source_sql}) {quote_identifier(query.target_table.name)}"
        )
        if plan["error"]:
            return set(DEFAULT_SETTINGS)
        names.update(*map(_list_bound_node_settings, _iter_bound_nodes(plan)))
        names.update(*map(_list_syntax_node_settings, iter_nodes(sql_parser.parse_expression(sql, "The expression"))))
    return names


def _list_syntax_node_settings(node: ExpressionNode) -> tuple[str, ...]:
    function_name = node.get("function_name", "")
    if function_name == "//":
        return (DIVISION_SETTING,)
    has_default_order = any("ORDER_DEFAULT" in order.values() for order in node.get("order_bys", {}).get("orders", ()))
    return ORDER_SETTINGS if has_default_order or any(part in function_name for part in _SORTING_NAME_PARTS) else ()


def _iter_expressions(query: PredictionQuery) -> Iterator[tuple[str, str]]:
    """Yield the SQL of each expression, with a query that it can be bound against."""
    for expression in query.aggregate_expressions:
        yield expression.sql, build_empty_window_sql(expression.column_aliases, expression.aggregates)
        for aggregate in expression.aggregates:
            yield aggregate.sql, f"SELECT {build_typed_nulls_sql(aggregate.column_aliases)}"
    for row_expression in filter(None, (query.label, query.known_at)):
        nulls = [f"NULL::{column.type} AS {quote_identifier(column.name)}" for column in set(row_expression.columns)]
        yield row_expression.sql, f"SELECT {join_with_commas(nulls) or '1'}"


def _iter_bound_nodes(plan: Any) -> Iterator[dict[str, Any]]:
    if isinstance(plan, dict) and "expression_class" in plan:
        yield plan
    if isinstance(plan, dict | list):
        for child in plan.values() if isinstance(plan, dict) else plan:
            yield from _iter_bound_nodes(child)


def _format_bound_type(node: dict[str, Any]) -> str:
    """Return a text that names the node's type and all of its nested types."""
    return str(node.get("return_type") or node.get("value", {}).get("type"))


def _list_bound_node_settings(node: dict[str, Any]) -> list[str]:
    result_type = _format_bound_type(node)
    operand_types = [_format_bound_type(child) for child in node.get("children", ())]
    is_cast = node["type"] == "OPERATOR_CAST"
    if is_cast and "'id': 'NULL'" in operand_types[0]:
        return []
    names = []
    if not is_cast and any("VARCHAR" in operand_type for operand_type in operand_types):
        names.append(COLLATION_SETTING)
    if node["expression_class"] != "BOUND_FUNCTION" or node["type"].startswith("COMPARE"):
        return names
    has_time_zone = any("TIME ZONE" in text or "TIMESTAMPTZ" in text for text in (result_type, *operand_types))
    if has_time_zone and node.get("qname", {}).get("path", [""])[-1] not in _INSTANT_FUNCTIONS:
        names += TIME_SETTINGS
    if not is_cast and ("DOUBLE" in result_type or "FLOAT" in result_type):
        names.append(FLOAT_SETTING)
    return names
