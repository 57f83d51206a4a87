"""Rewrites an aggregate as window functions, which take logarithmic time for each frame."""

from duckrt.common.sql_parser import ExpressionNode, format_expression, parse_expression
from duckrt.tasks.expressions import LIST_AGGREGATES, Aggregate, is_aggregate, iter_nodes, transform_tree

# A list is as long as its frame, and bitstring_agg needs column statistics, which a window does not have.
_UNSUPPORTED_AGGREGATES = {*LIST_AGGREGATES, "bitstring_agg"}
# The aggregates that return the value of one row: the window function that finds it, and whether NULLs are skipped.
_POSITIONAL_AGGREGATES = {
    "first": ("first_value", False),
    "arbitrary": ("first_value", False),
    "any_value": ("first_value", True),
    "last": ("last_value", False),
}
_EXTREMUM_DIRECTIONS = {"arg_max": "DESC", "max_by": "DESC", "arg_min": "ASC", "min_by": "ASC"}
_DESCRIPTION = "The aggregate"


def build_window_sql(aggregate: Aggregate, frame_sql: str) -> str | None:
    """Return `aggregate` over the window `frame_sql`, or None if DuckDB would read all the rows of each frame."""
    tree = parse_expression(aggregate.sql, _DESCRIPTION)
    # DISTINCT would merge the items that are equal under a collation.
    if aggregate.is_set and not any(column.collation for _, column in aggregate.column_aliases.values()):
        return f"{format_expression(_remove_orders(tree) | {'distinct': True})} OVER ({frame_sql})"
    if not all(_is_supported(call) for call in iter_nodes(tree) if is_aggregate(call)):
        return None
    return format_expression(
        transform_tree(tree, lambda node: _convert_call(node, frame_sql) if is_aggregate(node) else None)
    )


def _remove_orders(call: ExpressionNode) -> ExpressionNode:
    return call | {"order_bys": call["order_bys"] | {"orders": []}}


def _is_supported(call: ExpressionNode) -> bool:
    name = call["function_name"]
    if not call["order_bys"]["orders"]:
        return name not in _UNSUPPORTED_AGGREGATES
    is_extremum = name in _EXTREMUM_DIRECTIONS and len(call["arguments"]) == 2
    return not call["distinct"] and (is_extremum or name in _POSITIONAL_AGGREGATES)


def _convert_call(call: ExpressionNode, frame_sql: str) -> ExpressionNode:
    orders = call["order_bys"]["orders"]
    if not orders:
        return parse_expression(f"{format_expression(call)} OVER ({frame_sql})", _DESCRIPTION)
    name = call["function_name"]
    operand_sqls = [f"({format_expression(argument['expression'])})" for argument in call["arguments"]]
    window_function, skips_nulls = _POSITIONAL_AGGREGATES.get(name, ("first_value", True))
    conditions = [f"({format_expression(call['filter'])})" if call["filter"] else "true"]
    if skips_nulls:
        conditions += [f"{sql} IS NOT NULL" for sql in operand_sqls]
    order_sql = f" ORDER BY {operand_sqls[1]} {_EXTREMUM_DIRECTIONS[name]}" if name in _EXTREMUM_DIRECTIONS else ""
    # These functions take no FILTER. A list distinguishes a NULL value from a row that the filter rejects.
    value_sql = f"CASE WHEN {' AND '.join(conditions)} THEN [{operand_sqls[0]}] END"
    tree = parse_expression(
        f"({window_function}({value_sql}{order_sql} IGNORE NULLS) OVER ({frame_sql}))[1]", _DESCRIPTION
    )
    window = next(node for node in iter_nodes(tree) if node["class"] == "WINDOW")
    window["arg_orders"] = [*window.get("arg_orders", []), *orders]
    return tree
