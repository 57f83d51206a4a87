"""Rewrites an expression so that it means in any session what it means in the caller's.

The caller's own binder expands each macro and user-defined type. It alone sees TEMP and uncommitted definitions, and
it applies overloads, default values and the search path. Later stages then read only DuckDB's built-in functions.
"""

from dataclasses import dataclass

import duckdb

from duckrt.common import sql_parser
from duckrt.common.errors import DuckrtError
from duckrt.common.sql_parser import ExpressionNode, format_expression, rename_function
from duckrt.common.sql_settings import DIVISION_SETTING
from duckrt.common.sql_text import join_with_commas, quote_identifier
from duckrt.schema.catalog import Catalog
from duckrt.schema.descriptions import BindMode, DescriptionsRequired
from duckrt.schema.model import Column, Table
from duckrt.tasks.expressions import find_table_names, is_aggregate, iter_nodes, parse_expression, transform_tree

DUCKRT_FUNCTIONS = ("happens", "time_until")
OPERAND_PREFIX = "_rt_operand_"


def _apply_integer_division(node: ExpressionNode) -> ExpressionNode | None:
    """DuckDB applies integer_division while it parses, so a macro's body keeps the meaning that it was created with."""
    if node.get("function_name") != "/" or not node["is_operator"]:
        return None
    return rename_function(node, "//") | {"arguments": transform_tree(node["arguments"], _apply_integer_division)}


def _build_probe_sql(call: ExpressionNode) -> str:
    """Return a query that fails with an error that tells a macro, and its signatures, from a function."""
    return f"(SELECT {quote_identifier(*call['qualified_name']['path'])}(_rt_probe := 1))"


def _is_named_call(node: ExpressionNode) -> bool:
    return node["class"] == "FUNCTION" and not node["is_operator"] and node["function_name"] not in DUCKRT_FUNCTIONS


def _is_user_defined_cast(node: ExpressionNode) -> bool:
    if node["class"] != "CAST":
        return False
    try:
        null = sql_parser.parse_expression("NULL", "NULL")
        sql_parser.fetch_rows(f"DESCRIBE SELECT {format_expression(node | {'child': null})}")
    except duckdb.Error:
        return True
    return False


def _remove_lambda_captures(node: ExpressionNode) -> ExpressionNode | None:
    """A bound function lists the operands that its lambda reads as further arguments."""
    arguments = node.get("arguments") or []
    lambda_index = next(
        (index for index, item in enumerate(arguments) if item["expression"]["class"] == "LAMBDA"), None
    )
    if lambda_index is None or "reduce" in node["function_name"]:
        return None
    return node | {"arguments": transform_tree(arguments[: lambda_index + 1], _remove_lambda_captures)}


@dataclass(frozen=True)
class SessionExpressions:
    catalog: Catalog
    target_table: Table

    def resolve(self, tree: ExpressionNode, argument_name: str) -> ExpressionNode:
        """Return `tree` with the caller's integer_division, macros and types applied."""
        if DIVISION_SETTING in self.catalog.settings:
            tree = transform_tree(tree, _apply_integer_division)
        self.catalog.require_descriptions([_build_probe_sql(node) for node in iter_nodes(tree) if _is_named_call(node)])

        def expand_node(node: ExpressionNode) -> ExpressionNode | None:
            if self._is_user_macro(node) or _is_user_defined_cast(node):
                return self._expand(node, find_table_names(tree), argument_name)
            return None

        return transform_tree(tree, expand_node)

    def _is_user_macro(self, node: ExpressionNode) -> bool:
        """A user's macro can also have the name of a built-in function or macro, which it then hides."""
        if not _is_named_call(node):
            return False
        probe_sql = _build_probe_sql(node)
        error = self.catalog.descriptions[probe_sql].error
        return error.startswith("Macro") and error != sql_parser.serialize_plan(probe_sql).get("error_message")

    def _expand(self, root: ExpressionNode, table_names: list[str], argument_name: str) -> ExpressionNode:
        """Bind `root` with a typed placeholder for each column and aggregate in it, and then restore those."""
        operands: dict[str, tuple[ExpressionNode, str]] = {}  # placeholder -> (node, SQL type)

        def replace_operand(node: ExpressionNode) -> ExpressionNode | None:
            if is_aggregate(node) and node is not root:
                operand = self.resolve(node | {"alias": ""}, argument_name)
                sql_type = self._infer_type(operand, table_names, argument_name)
            elif node["class"] == "STAR" or self._find_column(node, table_names):
                operand = node | {"alias": ""}
                sql_type = self._infer_type(operand, table_names, argument_name)
            else:
                return None
            name = f"{OPERAND_PREFIX}{len(operands)}"
            operands[name] = (operand, sql_type)
            return sql_parser.parse_expression(name, argument_name) | {"alias": node["alias"]}

        def restore_operand(node: ExpressionNode) -> ExpressionNode | None:
            name = node["column_names"][-1] if node["class"] == "COLUMN_REF" else ""
            return operands[name][0] | {"alias": node["alias"]} if name in operands else None

        expression_sql = format_expression(transform_tree(root | {"alias": ""}, replace_operand))
        nulls_sql = join_with_commas(f"NULL::{sql_type} AS {name}" for name, (_, sql_type) in operands.items())
        # alias() returns the text of the bound expression.
        query_sql = f"(SELECT alias({expression_sql}) FROM (SELECT {nulls_sql or '1'}))"
        description = self.catalog.descriptions.get(query_sql)
        if description is None:
            raise DescriptionsRequired([query_sql], BindMode.EXPAND)
        text = format_expression(root)
        if description.error:
            raise DuckrtError(f"{text} cannot be computed: {description.error_reason.rstrip('.')}.")
        try:
            expanded = transform_tree(parse_expression(description.expanded_sql, text), _remove_lambda_captures)
            sql_parser.infer_expression_type(format_expression(expanded), f"SELECT {nulls_sql or '1'}", text)
        except DuckrtError:
            raise DuckrtError(
                f"{argument_name} cannot use {text}, whose definition has a subquery, a struct literal or a function "
                "that is not built in. Compute it as a column of a view."
            ) from None
        return transform_tree(expanded, restore_operand) | {"alias": root["alias"]}

    def _find_column(self, node: ExpressionNode, table_names: list[str]) -> tuple[Column, list[str]] | None:
        """Return the column that `node` refers to, and the names of the struct fields after it."""
        if node["class"] != "COLUMN_REF":
            return None
        names = node["column_names"]
        if len(names) > 1 and (table := self._find_table(names[0])):
            return table.get_column(names[1]), names[2:]
        tables = [*filter(None, map(self._find_table, table_names)), self.target_table]
        column = next(filter(None, (table.find_column(names[0]) for table in tables)), None)
        return (column, names[1:]) if column else None

    def _find_table(self, name: str) -> Table | None:
        if name.lower() == self.target_table.name.lower():
            return self.target_table
        sql_name = self.catalog.resolve_name((name,), self.catalog.paths.get(self.target_table.sql_name))
        return self.catalog.build_table(sql_name, name) if sql_name else None

    def _infer_type(self, operand: ExpressionNode, table_names: list[str], argument_name: str) -> str:
        if operand.get("function_name") == "happens":
            return "BOOLEAN"

        def replace_with_null(node: ExpressionNode) -> ExpressionNode | None:
            if node["class"] == "STAR":
                return sql_parser.parse_expression("NULL::BIGINT", argument_name)
            if found := self._find_column(node, table_names):
                column, field_names = found
                fields_sql = "".join(f".{quote_identifier(name)}" for name in field_names)
                return sql_parser.parse_expression(f"(NULL::{column.type}){fields_sql}", argument_name)
            return None

        sql = format_expression(transform_tree(operand, replace_with_null))
        return sql_parser.infer_expression_type(sql, "SELECT 1", format_expression(operand))
