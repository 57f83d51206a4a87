"""Parses SQL and infers expression types during planning, on an empty in-memory DuckDB connection."""

import json
import re
import threading
from functools import cache
from typing import Any

import duckdb

from duckrt.common.errors import DuckrtError
from duckrt.common.sql_text import join_with_commas, quote_identifier

ExpressionNode = dict[str, Any]  # a syntax tree node from json_serialize_sql()

_lock = threading.Lock()


@cache
def _get_connection() -> duckdb.DuckDBPyConnection:
    connection = duckdb.connect(config={"threads": 1, "python_enable_replacements": False})
    connection.execute("SET TimeZone = 'UTC'; SET enable_external_access = false")
    return connection


def fetch_rows(sql: str, *parameters: object) -> list[tuple[Any, ...]]:
    """Run `sql` on the empty database, which has no tables and no access to files."""
    with _lock:
        return _get_connection().execute(sql, list(parameters)).fetchall()


@cache
def parse_statements(script: str) -> list[duckdb.Statement]:
    """Parse `script` once into statements that any connection can execute."""
    with _lock:
        return _get_connection().extract_statements(script)


def get_error_reason(error: Exception) -> str:
    """Return the first line of a DuckDB error, without its type prefix or the excerpt of generated SQL."""
    first_line = str(error).split("\n")[0]
    return first_line.split(" Error: ", 1)[-1].rstrip(".")


def _serialize_sql(sql: str) -> dict[str, Any]:
    return json.loads(fetch_rows("SELECT json_serialize_sql(?)", sql)[0][0])


def serialize_plan(sql: str) -> dict[str, Any]:
    """Bind `sql`, and return its unoptimized logical plan or its error."""
    return json.loads(fetch_rows("SELECT json_serialize_plan(?)", sql)[0][0])


def parse_expression(text: str, description: str) -> ExpressionNode:
    """Parse `text` as exactly one expression, so that it cannot alter the statement that embeds it.

    `description` names the expression in error messages.
    """
    parsed = _serialize_sql(f"SELECT {text}\n")
    if parsed["error"]:
        reason = parsed["error_message"].split("\n")[0]
        raise DuckrtError(f"{description} is not a valid expression ({reason}): {text}")
    minimal_select = _serialize_sql("SELECT 1")["statements"][0]["node"]
    select = parsed["statements"][0]["node"] if len(parsed["statements"]) == 1 else {}
    has_other_clauses = {**select, "select_list": minimal_select["select_list"]} != minimal_select
    if has_other_clauses or len(select["select_list"]) != 1:
        raise DuckrtError(f"{description} must be a single expression, with no other clause: {text}")
    expression = select["select_list"][0]
    if alias := expression["alias"]:
        raise DuckrtError(
            f"{description} has an unexpected alias, '{alias}'. Put a name that has spaces in double quotes: {text}"
        )
    return expression


def format_expression(expression: ExpressionNode) -> str:
    """Convert a syntax tree back to SQL text."""
    serialized = _serialize_sql("SELECT 1")
    serialized["statements"][0]["node"]["select_list"] = [expression]
    sql = fetch_rows("SELECT json_deserialize_sql(?)", json.dumps(serialized))[0][0]
    return sql.removeprefix("SELECT ")


def rename_function(call: ExpressionNode, name: str) -> ExpressionNode:
    return call | {"function_name": name, "qualified_name": {"path": [name]}}


def infer_expression_type(expression: str, source_sql: str, description: str, alias: str = "source") -> str:
    """Return the DuckDB type of `expression` over the query `source_sql`, which it can refer to as `alias`."""
    try:
        return fetch_rows(f"DESCRIBE SELECT {expression} FROM ({source_sql}) AS {quote_identifier(alias)}")[0][1]
    except duckdb.Error as error:
        raise DuckrtError(f"{description} cannot be computed: {get_error_reason(error)}.") from None


@cache
def _list_special_functions() -> list[tuple[str, bool, str | None]]:
    """Return (name, is_aggregate, macro definition) of the aggregates, the macros and the volatile functions.

    The catalog also calls a function unstable if it reads the time zone, but those take or return a zoned value.
    """
    return fetch_rows("""
        SELECT DISTINCT function_name, function_type = 'aggregate', macro_definition FROM duckdb_functions()
        WHERE function_type IN ('aggregate', 'macro') OR stability = 'VOLATILE' OR (
            stability = 'CONSISTENT_WITHIN_QUERY' AND (
                parameters = []
                OR NOT regexp_matches(parameter_types::VARCHAR || return_type, 'TIME ZONE|TIMESTAMPTZ')))""")


@cache
def get_aggregate_names() -> frozenset[str]:
    return frozenset(name for name, is_aggregate, _ in _list_special_functions() if is_aggregate)


@cache
def get_volatile_names() -> frozenset[str]:
    """Return the functions that read the clock, random state or the session, and the macros that call one."""
    functions = _list_special_functions()
    names = {name for name, is_aggregate, definition in functions if not (is_aggregate or definition)}
    names.remove("error")  # volatile only so that it is not evaluated early
    # A macro can also read the clock through a keyword.
    pattern = re.compile(rf"\b(?:{'|'.join(map(re.escape, names))})\(|\bcurrent_timestamp\b", re.IGNORECASE)
    return frozenset(names | {name for name, _, definition in functions if pattern.search(definition or "")})


@cache
def is_session_keyword(name: str) -> bool:
    """Return whether `name` has a value with no table in scope, as current_date has."""
    return not serialize_plan(f"SELECT {quote_identifier(name)}")["error"]


@cache
def get_builtin_names() -> frozenset[str]:
    """Return the lowercase names of DuckDB's functions and keywords, since keywords such as CAST look like calls."""
    rows = fetch_rows("SELECT function_name FROM duckdb_functions() UNION SELECT keyword_name FROM duckdb_keywords()")
    return frozenset(name.lower() for (name,) in rows)


def find_unresolved_name(expression: str, table_name: str, column_names: list[str]) -> str | None:
    """Return a column or table name in `expression` that does not resolve against the given table, if any.

    Other binder errors are ignored, because the expression may use macros that only the caller's session defines.
    """
    select_list = join_with_commas(f"NULL AS {quote_identifier(name)}" for name in column_names)
    try:
        fetch_rows(f"DESCRIBE SELECT {expression} FROM (SELECT {select_list}) AS {quote_identifier(table_name)}")
    except duckdb.Error as error:
        match = re.search(r'(?:Referenced column|Referenced table|a column named) "(.*)"', get_error_reason(error))
        return match[1] if match else None
    return None
