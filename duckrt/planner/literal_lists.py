"""Abbreviates the long IN lists of an expression, whose syntax trees would take seconds to convert and check."""

import json
import re
import uuid
from contextlib import suppress
from dataclasses import dataclass

from duckrt.common import sql_parser
from duckrt.common.errors import DuckrtError
from duckrt.common.sql_parser import ExpressionNode
from duckrt.common.sql_text import quote_literal
from duckrt.schema.model import Column, Table
from duckrt.schema.types import TypeFamily, get_wire_type
from duckrt.tasks import expressions

MIN_ABBREVIATED_LITERALS = 100

_LITERAL = r"(?:-?[0-9]+|'[^']*(?:''[^']*)*')"
_BIGINT_PATTERN = re.compile(r"-?[0-9]{1,18}")
_LIST_PATTERN = re.compile(rf"(?i:\bIN)\s*\(\s*({_LITERAL}(?:\s*,\s*{_LITERAL})*+)\s*\)", re.ASCII)


@dataclass(frozen=True)
class AbbreviatedExpression:
    tree: ExpressionNode  # each long list is one string constant, its placeholder
    lists: dict[str, str]  # the text of each list, by placeholder

    @classmethod
    def parse(cls, text: str, argument_name: str) -> "AbbreviatedExpression":
        expressions.check_length(text, argument_name)
        lists = {}

        def abbreviate_list(match: re.Match[str]) -> str:
            if match[1].count(",") < MIN_ABBREVIATED_LITERALS:
                return match[0]
            placeholder = f"'{uuid.uuid4().hex}'"
            lists[placeholder] = match[1]
            return f"IN ({placeholder})"

        abbreviated_text = _LIST_PATTERN.sub(abbreviate_list, text)
        if lists:
            # The pattern can also match in a comment or between quotes. The placeholder is then not an operand of IN.
            with suppress(DuckrtError):
                tree = expressions.parse_expression(abbreviated_text, argument_name)
                if lists.keys() <= _find_tested_values(tree).keys():
                    return cls(tree, lists)
        return cls(expressions.parse_expression(text, argument_name), {})

    def expand_lists(self, sql: str, table: Table) -> str:
        """Replace the placeholders in `sql`, the text of `tree`, which reads one row of `table`."""
        # Inside these, a name may not be the table's column. A lambda also cannot hold a subquery.
        has_inner_scope = any(node["class"] in ("SUBQUERY", "LAMBDA") for node in expressions.iter_nodes(self.tree))
        tested_values = _find_tested_values(self.tree)
        for placeholder, list_text in self.lists.items():
            column = None if has_inner_scope else _find_column(tested_values[placeholder], table)
            sql = sql.replace(placeholder, (column and _build_subquery_sql(list_text, column)) or list_text)
        return sql


def _find_tested_values(tree: ExpressionNode) -> dict[str, ExpressionNode]:
    """Return each `value` in `value IN (operand)` or `value NOT IN (operand)`, by the text of `operand`."""
    return {
        sql_parser.format_expression(node["children"][1]): node["children"][0]
        for node in expressions.iter_nodes(tree)
        if node["type"] in ("COMPARE_IN", "COMPARE_NOT_IN") and len(node.get("children", ())) == 2
    }


def _find_column(node: ExpressionNode, table: Table) -> Column | None:
    names = node["column_names"] if node["class"] == "COLUMN_REF" else []
    return table.find_column(names[0]) if len(names) == 1 else None


def _build_subquery_sql(list_text: str, column: Column) -> str | None:
    """Select the list's values from one literal, since DuckDB takes 10 µs to plan each literal of its own.

    Return None if the values would need a cast to be compared with `column`.
    """
    literals = re.findall(_LITERAL, list_text)
    values: list[int] | list[str]
    if column.type == "VARCHAR" and all(literal.startswith("'") for literal in literals):
        values = [literal[1:-1].replace("''", "'") for literal in literals]
    elif column.family is TypeFamily.INTEGER and all(map(_BIGINT_PATTERN.fullmatch, literals)):
        values = list(map(int, literals))
    else:
        return None
    return f"""SELECT unnest(from_json({quote_literal(json.dumps(values))}, '["{get_wire_type(column.type)}"]'))"""
