"""Sums and means of FLOAT and DOUBLE that do not depend on row order, at any magnitude.

A floating-point sum changes with row order, and a threshold would amplify the difference. So each value is added in
fixed point, in one of three ranges of magnitude. NaN and infinity are in none of them, and count as NULL.
"""

from duckrt.common import sql_parser
from duckrt.common.sql_parser import ExpressionNode, format_expression, rename_function

SUMMING_AGGREGATES = {"sum", "avg", "mean"}

# DECIMAL(38, 12) holds this range to 9 digits or more, and cannot overflow. It is much faster than BIGNUM.
MIN_DECIMAL_MAGNITUDE = "1e-3"
MAX_DECIMAL_MAGNITUDE = "1e16"
SMALL_VALUE_SCALE = "pow(2, 1000)"  # a power of two, so that the multiplication is exact


def _build_call_sql(call: ExpressionNode, operand_sql: str) -> str:
    """Return `call` with another operand. It keeps its DISTINCT and FILTER."""
    argument = call["arguments"][0] | {"expression": sql_parser.parse_expression(operand_sql, "The operand")}
    return format_expression(call | {"arguments": [argument]})


def build_decimal_sum_sql(call: ExpressionNode, operand_sql: str) -> str:
    """Return the sum or mean `call` over `operand_sql`, which must be within the range of DECIMAL(38, 12)."""
    return f"({_build_call_sql(call, f'TRY_CAST({operand_sql} AS DECIMAL(38, 12))')})::DOUBLE"


def build_float_sum_sql(call: ExpressionNode, operand_sql: str) -> str:
    """Return the sum or mean `call` over `operand_sql`. A sum over no rows is 0."""
    magnitude_sql = f"abs({operand_sql})"
    is_finite_sql = f"isfinite({operand_sql})"
    is_small_sql = f"{magnitude_sql} < {MIN_DECIMAL_MAGNITUDE} AND {magnitude_sql} > 0"
    is_large_sql = f"{magnitude_sql} > {MAX_DECIMAL_MAGNITUDE} AND {is_finite_sql}"
    medium_sql = f"CASE WHEN NOT ({is_small_sql} OR {is_large_sql}) THEN {operand_sql} END"
    small_sql = f"CASE WHEN {is_small_sql} THEN ({operand_sql}::DOUBLE * {SMALL_VALUE_SCALE})::BIGNUM END"
    large_sql = f"CASE WHEN {is_large_sql} THEN {operand_sql}::DOUBLE::BIGNUM END"
    sum_call = rename_function(call, "sum")
    small_sum_sql = f"{_build_call_sql(sum_call, small_sql)}::DOUBLE / {SMALL_VALUE_SCALE}"
    large_sum_sql = f"{_build_call_sql(sum_call, large_sql)}::DOUBLE"
    medium_sum_sql = build_decimal_sum_sql(sum_call, medium_sql)
    total_sql = " + ".join(f"coalesce({sql}, 0)" for sql in (large_sum_sql, medium_sum_sql, small_sum_sql))
    if call["function_name"] == "sum":
        return f"({total_sql})"
    count_sql = _build_call_sql(rename_function(call, "count"), f"CASE WHEN {is_finite_sql} THEN {operand_sql} END")
    return (
        f"CASE WHEN coalesce({small_sum_sql}, {large_sum_sql}) IS NULL THEN {build_decimal_sum_sql(call, medium_sql)} "
        f"ELSE ({total_sql}) / {count_sql} END"
    )
