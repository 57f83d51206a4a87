"""The private table function `_rt_examples`, which runs a mined query through rt_predict's own planner and pipeline."""

import base64
import json
import zlib
from dataclasses import replace

import duckdb

from duckrt.common.errors import DuckrtError, ResourceError
from duckrt.common.sql_text import join_with_commas, quote_identifier
from duckrt.hosts.connection import register_functions
from duckrt.model.examples import Examples
from duckrt.pipeline.database import prepare_database
from duckrt.pipeline.execution import ExecutionContext, ResultBatch
from duckrt.planner.registry import FUNCTIONS
from duckrt.planner.result_columns import build_text_columns
from duckrt.pretraining.examples import build_examples
from duckrt.pretraining.mining import MinedQuery
from duckrt.pretraining.sources import SourceDatabase
from duckrt.runtime.call import INTERRUPTED_MESSAGE

# DuckDB keeps neither the type nor the cause of a KeyboardInterrupt, so only the message identifies one.
_INTERRUPT_MESSAGES = (
    INTERRUPTED_MESSAGE,  # while the statement waits for the worker thread
    "KeyboardInterrupt",  # in one of duckrt's other scalar functions
    "Query interrupted",  # in DuckDB itself
)


def _run_examples(execution: ExecutionContext) -> list[ResultBatch]:
    """Return one row of serialized examples for each fit, and no rows if the data does not support the query."""
    try:
        parts = build_examples(prepare_database(execution))
    except ResourceError:
        raise
    except DuckrtError:
        return []
    return [{"examples": [base64.b64encode(examples.to_bytes()).decode()]} for examples in parts]


_EXAMPLES_FUNCTION = replace(
    FUNCTIONS["rt_predict"],
    name="_rt_examples",
    entry_point=_run_examples,
    result_schema=build_text_columns("examples"),
    has_row_keys=False,
    detects_leakage=False,  # a leaking column only makes a task easy, and detection would take a fifth of the time
)


def open_connection(thread_count: int) -> duckdb.DuckDBPyConnection:
    """Open an empty in-memory database on which `_rt_examples` is registered."""
    con = duckdb.connect(config={"threads": thread_count})
    register_functions(con, extra_functions=[_EXAMPLES_FUNCTION])
    return con


def is_interrupt(error: Exception) -> bool:
    """Return whether `error` reports Ctrl-C, which DuckDB converts to another exception during a statement."""
    return any(message in str(error) for message in _INTERRUPT_MESSAGES)


def fetch_examples(
    con: duckdb.DuckDBPyConnection, source: SourceDatabase, query: MinedQuery, model: str
) -> list[Examples]:
    """Return the examples of each fit for `query`, encoded for `model`.

    The list is empty if `query` is unusable, for example because it has too few labels. Any failure that a second
    attempt might not repeat is raised, because the caller caches the result.
    """
    named_arguments = {
        "keys": source.keys,
        "links": source.links,
        "times": source.times,
        "available_at": source.available_at or None,
        "infer": False,
        **query.options,
        "anchor": query.anchor,
        "model": model,
        "seed": _compute_seed(source, query),
    }
    placeholders = join_with_commas(f"{quote_identifier(name)} := ?" for name in named_arguments)
    sql = f"FROM {_EXAMPLES_FUNCTION.name}(?, ?, {placeholders})"
    parameters = [query.table, query.column, *named_arguments.values()]
    try:
        rows = con.execute(sql, parameters).fetchall()
    except duckdb.InvalidInputException as error:
        if not is_interrupt(error) and _is_rejected_by_planner(con, sql, parameters):
            return []
        raise
    return [Examples.from_bytes(base64.b64decode(encoded)) for (encoded,) in rows]


def _is_rejected_by_planner(con: duckdb.DuckDBPyConnection, sql: str, parameters: list[object]) -> bool:
    """EXPLAIN plans the call without running it, which separates planning errors from runtime failures."""
    try:
        con.execute(f"EXPLAIN {sql}", parameters)
    except duckdb.InvalidInputException as error:
        if is_interrupt(error) or "duckrt: " not in str(error):
            raise
        return True
    return False


def _compute_seed(source: SourceDatabase, query: MinedQuery) -> int:
    description = [source.name, query.table, query.column, query.anchor, query.options]
    return zlib.crc32(json.dumps(description, default=str).encode())
