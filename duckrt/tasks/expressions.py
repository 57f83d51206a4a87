"""Splits an expression over aggregates into its aggregates and the scalar expression that combines them.

`Aggregate.fingerprint_sql`, `AggregateExpression.sql` and their aliases (`a0`, `v1_2`, `id`) are part of a stored
model's fingerprint, and must not change. `argument_name` is the name by which error messages refer to the expression.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from duckrt.common import sql_parser
from duckrt.common.errors import DuckrtError
from duckrt.common.sql_parser import ExpressionNode, format_expression, infer_expression_type
from duckrt.common.sql_text import join_with_commas
from duckrt.schema.model import Column, Schema, Table
from duckrt.schema.types import TIME_COLUMN_FAMILIES
from duckrt.tasks.float_sums import SUMMING_AGGREGATES, build_decimal_sum_sql, build_float_sum_sql

MAX_LENGTH = 1_000_000
MAX_DEPTH = 70  # DuckDB cannot deserialize a much deeper tree
ZERO_WHEN_EMPTY = {"count", "count_star", "count_if", "countif", "sum", "fsum", "approx_count_distinct"}
LIST_AGGREGATES = {"list", "array_agg"}
# The results of these depend on row order, so they get ORDER BY id, which is time order.
ORDER_DEPENDENT_AGGREGATES = {
    "first",
    "last",
    "any_value",
    "arbitrary",
    "mode",
    "arg_max",
    "arg_min",
    "max_by",
    "min_by",
    "string_agg",
}

ColumnAliases = dict[str, tuple[Table, Column]]  # the columns that an expression reads, by alias


@dataclass
class Aggregate:
    sql: str  # over `column_aliases` and `id`, the row's index in time order
    fingerprint_sql: str  # the same aggregate, in the form that format 1 stored
    column_aliases: ColumnAliases
    tables: list[Table]
    condition: str  # its FILTER clause, or 'true'
    empty_value_sql: str  # its value over no rows
    event_time_column: Column | None = None  # the argument of happens(), which replaces the row's own timestamp
    is_set: bool = False  # a list() that is the whole target, so that the order and repeats of its items do not count


@dataclass
class AggregateExpression:
    sql: str  # over a0, a1, ... for `aggregates`, and `column_aliases` for the entity's own columns
    type: str
    nullable: bool  # whether it is NULL for an empty window
    aggregates: list[Aggregate] = field(default_factory=list)
    column_aliases: ColumnAliases = field(default_factory=dict)

    @property
    def columns(self) -> list[tuple[Table, Column]]:
        aggregated = [column for aggregate in self.aggregates for column in aggregate.column_aliases.values()]
        return [*self.column_aliases.values(), *aggregated]


def iter_nodes(tree: Any, depth: int = 0) -> Iterator[ExpressionNode]:
    """Yield the expression nodes of DuckDB's JSON syntax tree, in pre-order."""
    if isinstance(tree, list):
        for child in tree:
            yield from iter_nodes(child, depth)
    elif isinstance(tree, dict):
        if "class" in tree:
            depth += 1
            if depth > MAX_DEPTH:
                raise DuckrtError(f"An expression is nested over {MAX_DEPTH} deep. Compute part of it in a view.")
            yield tree
        for child in tree.values():
            yield from iter_nodes(child, depth)


def transform_tree(tree: Any, transform: Callable[[ExpressionNode], ExpressionNode | None]) -> Any:
    """Copy `tree`, replacing each node for which `transform` returns a node."""
    if isinstance(tree, list):
        return [transform_tree(child, transform) for child in tree]
    if not isinstance(tree, dict):
        return tree
    replacement = transform(tree) if "class" in tree else None
    return replacement or {key: transform_tree(child, transform) for key, child in tree.items()}


def check_length(text: str, argument_name: str) -> None:
    if len(text) > MAX_LENGTH:
        raise DuckrtError(f"{argument_name} is over {MAX_LENGTH:,} characters. Compute part of it in a view.")


def parse_expression(text: str, argument_name: str) -> ExpressionNode:
    """Parse `text`, and check it against MAX_LENGTH and MAX_DEPTH."""
    check_length(text, argument_name)
    try:
        tree = sql_parser.parse_expression(text, argument_name)
        list(iter_nodes(tree))
    except RecursionError:
        raise DuckrtError(f"{argument_name} is nested over {MAX_DEPTH} deep. Compute part of it in a view.") from None
    return tree


def is_aggregate(node: ExpressionNode) -> bool:
    return node["class"] == "FUNCTION" and node["function_name"] in {*sql_parser.get_aggregate_names(), "happens"}


def has_aggregate(tree: ExpressionNode) -> bool:
    return any(map(is_aggregate, iter_nodes(tree)))


def _get_qualifier(node: ExpressionNode) -> str | None:
    """Return the table name in `table.column` or `table.*`."""
    if node["class"] == "COLUMN_REF" and len(node["column_names"]) > 1:
        return node["column_names"][0]
    if node["class"] == "STAR":
        return node["relation_name"] or None
    return None


def find_table_names(tree: ExpressionNode) -> list[str]:
    return list(dict.fromkeys(name for node in iter_nodes(tree) if (name := _get_qualifier(node))))


def build_typed_nulls_sql(column_aliases: ColumnAliases) -> str:
    """Return a select list with a placeholder for `id` and each alias, against which an expression can be bound."""
    nulls = [f"NULL::{column.type} AS {alias}" for alias, (_, column) in column_aliases.items()]
    return join_with_commas(["0::BIGINT AS id", *nulls])


def build_empty_window_sql(column_aliases: ColumnAliases, aggregates: list[Aggregate]) -> str:
    """Return one row with the values of `aggregates` over no rows, as a0, a1, ..."""
    empty_values = [f"{aggregate.empty_value_sql} AS a{index}" for index, aggregate in enumerate(aggregates)]
    return f"SELECT {join_with_commas([build_typed_nulls_sql(column_aliases), *empty_values])}"


def _alias_column(node: ExpressionNode, table: Table, column_aliases: ColumnAliases) -> ExpressionNode:
    """Replace a column reference with an alias, and add that to `column_aliases`. Struct fields are kept."""
    column_name, *struct_fields = node["column_names"][1 if _get_qualifier(node) else 0 :]
    column = table.get_column(column_name)
    alias = f"v{table.index}_{column.index}"
    column_aliases[alias] = (table, column)
    return {**node, "column_names": [alias, *struct_fields]}


def _check_supported_syntax(tree: ExpressionNode, argument_name: str) -> None:
    for node in iter_nodes(tree):
        if node["class"] in ("SUBQUERY", "WINDOW", "PARAMETER"):
            raise DuckrtError(
                f"{argument_name} cannot hold a subquery, a window or a parameter. Name a linked table's column "
                "directly, or compute it in a view."
            )


def _check_deterministic(tree: ExpressionNode, column_aliases: ColumnAliases, argument_name: str) -> None:
    """Raise an error if `tree`, whose columns are already `column_aliases`, reads the clock or the session."""
    for node in iter_nodes(tree):
        function_name = node.get("function_name", "").lower()
        # age() with one argument counts from today, which DuckDB's catalog does not say.
        if function_name in sql_parser.get_volatile_names() or (function_name == "age" and len(node["arguments"]) == 1):
            raise DuckrtError(f"{argument_name} cannot call {function_name}(). Write its value into the text.")
        match node.get("column_names"):
            case [name] if name not in column_aliases and sql_parser.is_session_keyword(name):
                raise DuckrtError(f"{argument_name} cannot read {name}. Write its value into the text.")


def _find_aggregated_tables(node: ExpressionNode, entity_table: Table, schema: Schema) -> list[Table]:
    tables = [schema.get_table(name) for name in find_table_names(node)]
    if tables:
        return tables
    column_names = [child["column_names"][0] for child in iter_nodes(node) if child["class"] == "COLUMN_REF"]
    if node["function_name"] == "happens" and all(map(entity_table.find_column, column_names)):
        return [entity_table]
    text = format_expression(node).replace("count_star()", "count(*)")
    raise DuckrtError(f"{text} does not say which table it reads. Write it like count(orders.*) or sum(orders.amount).")


def _analyze_aggregate(
    original: ExpressionNode, entity_table: Table, schema: Schema, argument_name: str
) -> tuple[Aggregate, str]:
    """Return the aggregate and its SQL type."""
    text = format_expression(original)
    function_name = original["function_name"]
    tables = _find_aggregated_tables(original, entity_table, schema)
    column_aliases = ColumnAliases()

    def alias_reference(child: ExpressionNode) -> ExpressionNode | None:
        qualifier = _get_qualifier(child)
        if child["class"] == "COLUMN_REF":
            if qualifier:
                return _alias_column(child, schema.get_table(qualifier), column_aliases)
            matches = [table for table in tables if table.find_column(child["column_names"][0])]
            return _alias_column(child, matches[0], column_aliases) if len(matches) == 1 else None
        if not qualifier:
            return None
        if function_name != "count":
            raise DuckrtError(f"{text} needs a column. Only count() takes a whole table.")
        return sql_parser.parse_expression("id", argument_name)

    node = transform_tree(original, alias_reference)
    _check_deterministic(node, column_aliases, argument_name)
    placeholders_sql = f"SELECT {build_typed_nulls_sql(column_aliases)}"
    condition = format_expression(node["filter"]) if node["filter"] else "true"
    arguments = [argument["expression"] for argument in node["arguments"]]
    if function_name == "happens":
        alias = format_expression(arguments[0]) if len(arguments) == 1 else ""
        time_column = column_aliases[alias][1] if alias in column_aliases else None
        if time_column is None or time_column.family not in TIME_COLUMN_FAMILIES:
            raise DuckrtError(f"{text} needs one date or time column, like happens(subscriptions.ended_at).")
        sql = f"count(*) FILTER ({condition}) > 0"
        infer_expression_type(sql, placeholders_sql, text)  # raises an error if the filter does not bind
        return Aggregate(sql, sql, column_aliases, tables, condition, "false", time_column), "BOOLEAN"
    sql = format_expression(node)
    fingerprint_sql = sql
    if function_name in ORDER_DEPENDENT_AGGREGATES and not node["distinct"]:
        sql = _append_order(node, "id ASC NULLS LAST")  # explicit, since the caller can set default_order
        fingerprint_sql = _append_order(node, "id")
    result_type = infer_expression_type(sql, placeholders_sql, text)
    if function_name in SUMMING_AGGREGATES:
        operand_sql = format_expression(arguments[0])
        if infer_expression_type(operand_sql, placeholders_sql, text) in ("FLOAT", "DOUBLE"):
            sql = build_float_sum_sql(node, f"({operand_sql})")
            fingerprint_sql = build_decimal_sum_sql(node, operand_sql)
    empty_value_sql = f"{'0' if function_name in ZERO_WHEN_EMPTY else 'NULL'}::{result_type}"
    return Aggregate(sql, fingerprint_sql, column_aliases, tables, condition, empty_value_sql), result_type


def _append_order(call: ExpressionNode, order_sql: str) -> str:
    """Return the aggregate `call` with `order_sql` as its last sort key."""
    order_bys = sql_parser.parse_expression(f"first(id ORDER BY {order_sql})", "The order")["order_bys"]
    orders = call["order_bys"]["orders"] + order_bys["orders"]
    return format_expression(call | {"order_bys": order_bys | {"orders": orders}})


def analyze_expression(
    tree: ExpressionNode, entity_table: Table, schema: Schema, argument_name: str
) -> AggregateExpression:
    """Resolve the names in `tree` against `schema`, and infer the expression's type."""
    _check_supported_syntax(tree, argument_name)
    aggregates: list[Aggregate] = []
    column_aliases = ColumnAliases()

    def alias_node(node: ExpressionNode) -> ExpressionNode | None:
        if is_aggregate(node):
            aggregate, aggregate_type = _analyze_aggregate(node, entity_table, schema, argument_name)
            reference_sql = f"coalesce(a{len(aggregates)}, {aggregate.empty_value_sql})::{aggregate_type}"
            aggregate.is_set = node is tree and node["function_name"] in LIST_AGGREGATES
            aggregates.append(aggregate)
            return sql_parser.parse_expression(reference_sql, argument_name)
        qualifier = _get_qualifier(node)
        if qualifier and (node["class"] == "STAR" or schema.get_table(qualifier) is not entity_table):
            text = format_expression(node)
            raise DuckrtError(f"{argument_name} reads {text} outside an aggregate. Wrap it in one, like max({text}).")
        if node["class"] == "COLUMN_REF" and (qualifier or entity_table.find_column(node["column_names"][0])):
            return _alias_column(node, entity_table, column_aliases)
        return None

    aliased_tree = transform_tree(tree, alias_node)
    _check_deterministic(aliased_tree, column_aliases, argument_name)
    sql = format_expression(aliased_tree)
    empty_window_sql = build_empty_window_sql(column_aliases, aggregates)
    result_type = infer_expression_type(sql, empty_window_sql, argument_name)
    ((is_nullable,),) = sql_parser.fetch_rows(f"SELECT TRY({sql}) IS NULL FROM ({empty_window_sql})")
    return AggregateExpression(sql, result_type, is_nullable, aggregates, column_aliases)
