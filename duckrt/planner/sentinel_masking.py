"""Makes sentinel dates NULL in the row expressions that the caller's statement evaluates: targets and known_at."""

import copy
import re
from collections.abc import Callable

from duckrt.common import sql_parser
from duckrt.common.sql_parser import ExpressionNode
from duckrt.common.sql_text import join_with_commas, quote_identifier
from duckrt.schema.model import Column, Table
from duckrt.schema.sentinels import SENTINEL_RANGES, build_is_isolated_sql, build_is_sentinel_sql
from duckrt.schema.types import DATETIME_FAMILIES, build_to_wire_sql
from duckrt.tasks.expressions import iter_nodes

_SENTINEL_LITERAL_PATTERN = re.compile(rf"\b({'|'.join(SENTINEL_RANGES)}|1899|1969)\b|infinity")


def mask_sentinels(tree: ExpressionNode, table: Table, resolve_column: Callable[[list[str]], Column]) -> str | None:
    """Return the SQL of `tree` with sentinel dates as NULL, or None if it reads no date.

    An expression that mentions a sentinel's year, such as `ended_at <> '9999-12-31'`, already handles it.
    """
    masked_tree = copy.deepcopy(tree)
    nodes = [node for node in iter_nodes(masked_tree) if node.get("column_names")]
    date_nodes = [node for node in nodes if resolve_column(node["column_names"]).family in DATETIME_FAMILIES]
    if not date_nodes or _SENTINEL_LITERAL_PATTERN.search(sql_parser.format_expression(tree)):
        return None
    for node in date_nodes:
        masked_sql = _build_masked_column_sql(table, resolve_column(node["column_names"]))
        node.clear()
        node.update(sql_parser.parse_expression(masked_sql, "A date column"))
    return sql_parser.format_expression(masked_tree)


def _build_masked_column_sql(table: Table, column: Column) -> str:
    column_sql = quote_identifier(table.name, column.name)
    micros_sql = build_to_wire_sql(column_sql, column.type)
    isolation_sqls = join_with_commas(build_is_isolated_sql("micros", name) for name in SENTINEL_RANGES)
    is_isolated_sql = (
        f"(SELECT [{isolation_sqls}] "
        f"FROM (SELECT {micros_sql} AS micros FROM {table.sql_name} AS {quote_identifier(table.name)}))"
    )
    cases_sql = " ".join(
        f"WHEN {build_is_sentinel_sql(micros_sql, [name])} THEN {index}"
        for index, name in enumerate(SENTINEL_RANGES, 1)
    )
    return f"CASE WHEN {is_isolated_sql}[CASE {cases_sql} END] IS NOT true THEN {column_sql} END"
