"""Generates the one SELECT that a call expands to, as a chain of CTEs.

_rt_call      opens the call in the runtime
_rt_rows      numbers the rows of the source table
_rt_sent      streams the tables, as the caller's transaction sees them, to the workspace
_rt_requests  if tables are deferred, loops to send the rows that the execution requests
_rt_poll      loops until the execution ends; DuckDB can interrupt this recursive CTE like any query
_rt_result    fetches the result, or raises the execution's error
"""

import uuid

from duckrt.common.access_settings import AccessSettings
from duckrt.common.protocol import (
    CORRELATED,
    ERROR_COLUMN,
    FAILED,
    OPTIONAL_COLUMNS_MARKER,
    REQUEST,
    SOURCE_ROW,
    SUPPLIED,
    WORKING,
)
from duckrt.common.sql_text import build_union_all, join_with_commas, quote_identifier, quote_literal
from duckrt.planner.plan import CallPlan
from duckrt.planner.transfer_sql import TableTransfer, build_fetch_sqls, build_source_rows_sql, get_key_columns
from duckrt.tasks.query import PredictionQuery

# The first row of a polling loop. Each branch of _rt_sent counts only NULLs, so adding `sent` changes
# nothing but forces DuckDB to finish the transfer first.
_INITIAL_STATUS_SQL = f"SELECT call + (SELECT min(sent) FROM _rt_sent), {WORKING}::BIGINT FROM _rt_call"


def build_statement_sql(plan: CallPlan) -> str:
    ctes = [_build_open_cte(plan)]
    if plan.query and plan.source_table:
        ctes.append(f"_rt_rows AS MATERIALIZED (\n    {build_source_rows_sql(plan, plan.query, plan.source_table)}\n)")
    ctes.append(_build_send_cte(plan))
    if plan.transfer.row_requests:
        ctes.append(_build_request_loop_cte(plan))
    ctes.append(_build_poll_loop_cte(plan))
    ctes.append(_build_result_cte(plan))
    return "WITH RECURSIVE " + ",\n".join(ctes) + "\n" + _build_final_select_sql(plan)


def get_result_wire_types(plan: CallPlan) -> dict[str, str]:
    """Return the names and wire types of the columns that the statement fetches, in order."""
    wire_types = {column.name: column.wire_type for column in plan.result_columns}
    if plan.function.has_row_keys:
        wire_types[SOURCE_ROW] = "BIGINT"
    return wire_types


def _build_open_cte(plan: CallPlan) -> str:
    """The random 'site' distinguishes two equal calls in one statement from two evaluations of one call."""
    subject = f" on '{plan.query.target_table.name}'" if plan.query else ""
    message = (
        f"duckrt: {plan.function.name}{subject} is in a correlated subquery, a LATERAL join or a NOT MATERIALIZED CTE, "
        "where it would run once for each outer row or reference. Move it to the top of the statement, as in "
        f"WITH p AS MATERIALIZED (FROM {plan.function.name}(...)), and read p instead."
    )
    call_sql = f"""SELECT CASE WHEN call = {CORRELATED} THEN error({quote_literal(message)}) ELSE call END AS call
    FROM (SELECT _rt_open(json_object(
        'site', '{uuid.uuid4().hex}', 'access', {AccessSettings.build_select_sql()},
        'plan', {quote_literal(plan.cache_key)}, 'connection', current_connection_id(), 'query', current_query_id(),
        'now', epoch_us(now()), 'threads', current_setting('threads'), 'memory_limit', current_setting('memory_limit'),
        'foreign_keys', (SELECT list([table_name, referenced_table]) FROM duckdb_constraints()
                         WHERE constraint_type = 'FOREIGN KEY'))::VARCHAR) AS call)"""
    if _has_optional_columns(plan):
        # Only the optional columns read `marker`. If none is used, DuckDB removes it, and so never calls the function.
        marker_sql = f"_rt_bigint(call, {OPTIONAL_COLUMNS_MARKER}::BIGINT, 0::BIGINT)"
        call_sql = f"SELECT call, {marker_sql} AS marker FROM ({call_sql})"
    return f"_rt_call AS MATERIALIZED (\n    {call_sql}\n)"


def _has_optional_columns(plan: CallPlan) -> bool:
    return any(column.is_optional for column in plan.result_columns)


def _build_send_cte(plan: CallPlan) -> str:
    selects = ["    SELECT 0 AS sent"]
    for table in plan.transfer.columns:
        if table not in plan.transfer.deferred_tables:
            selects.append(TableTransfer(plan, table).build_all_rows_sql())
    return f"_rt_sent AS MATERIALIZED (\n{build_union_all(selects)}\n)"


def _build_request_loop_cte(plan: CallPlan) -> str:
    selects = [TableTransfer(plan, request.table).build_request_sql(request) for request in plan.transfer.row_requests]
    return f"""_rt_requests(call, status) AS (
    {_INITIAL_STATUS_SQL}
    UNION ALL
    SELECT call, _rt_wait(call + (SELECT min(sent) FROM (
{build_union_all(selects)}
    ))) FROM _rt_requests WHERE status = {WORKING} OR status <= {REQUEST}
)"""


def _build_poll_loop_cte(plan: CallPlan) -> str:
    initial_status = _INITIAL_STATUS_SQL
    if plan.transfer.row_requests:
        initial_status = f"""SELECT call, CASE WHEN status = {SUPPLIED} THEN {WORKING} ELSE status END
    FROM _rt_requests WHERE status IN ({SUPPLIED}, {FAILED})"""
    return f"""_rt_poll(call, status) AS (
    {initial_status}
    UNION ALL
    SELECT call, _rt_wait(call) FROM _rt_poll WHERE status = {WORKING}
)"""


def _build_result_cte(plan: CallPlan) -> str:
    values = build_fetch_sqls(get_result_wire_types(plan).values())
    return f"""_rt_result AS MATERIALIZED (
    SELECT row_index, {join_with_commas(values)} FROM (
        SELECT call, unnest(range(
            CASE WHEN status = {FAILED} THEN error(_rt_varchar(call, {ERROR_COLUMN}::BIGINT, 0::BIGINT)) ELSE status END
        )) AS row_index
        FROM _rt_poll WHERE status <> {WORKING}
    )
)"""


def _build_key_sqls(plan: CallPlan, query: PredictionQuery) -> list[str]:
    """Prefix a key that is named like a result column, or `SELECT prediction` would read the table's own column."""
    result_names = {column.name for column in plan.result_columns}
    keys = []
    for column in get_key_columns(query):
        name = f"{query.target_table.name}_{column.name}" if column.name.lower() in result_names else column.name
        keys.append(f"source.{column.field} AS {quote_identifier(name)}")
    return keys


def _build_final_select_sql(plan: CallPlan) -> str:
    values = []
    for index, column in enumerate(plan.result_columns):
        wire_sql = f"(result.value_{index} + _rt_call.marker)" if column.is_optional else f"result.value_{index}"
        values.append(f"{column.build_decode_sql(wire_sql)} AS {quote_identifier(column.name)}")
    from_sql = "_rt_result result CROSS JOIN _rt_call" if _has_optional_columns(plan) else "_rt_result result"
    if plan.query and plan.function.has_row_keys:
        values = [*_build_key_sqls(plan, plan.query), *values]
        from_sql += f" JOIN _rt_rows source ON source.{SOURCE_ROW} = result.value_{len(plan.result_columns)}"
    return f"SELECT {join_with_commas(values)}\nFROM {from_sql} ORDER BY result.row_index"
