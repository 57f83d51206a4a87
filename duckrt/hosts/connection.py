"""Registers the functions on a Python connection."""

import signal
import threading
import uuid
import weakref
from collections.abc import Callable, Iterable
from types import FrameType
from typing import Any

import duckdb
import pyarrow as pa
from duckdb import DuckDBPyConnection

from duckrt.common import sql_parser
from duckrt.common.errors import DuckrtError
from duckrt.common.protocol import ARROW_TYPES
from duckrt.planner.registry import FunctionSpec, build_all_macros_sql, build_macro_sql
from duckrt.runtime.call import cancel_foreground_calls
from duckrt.runtime.service import CatalogReader, Service

ServiceFactory = Callable[[CatalogReader], Service]


class _RegisteredDatabase:
    """The service of one database. It lives as long as any connection that is registered on that database.

    DuckDB's catalog owns the scalar functions, so if they referenced a connection, the file would never close.
    """

    def __init__(self, create_service: ServiceFactory) -> None:
        self.service = create_service(self._read_catalog)
        self._cursors: weakref.WeakKeyDictionary[DuckDBPyConnection, DuckDBPyConnection] = weakref.WeakKeyDictionary()
        self._lock = threading.Lock()

    def add_connection(self, con: DuckDBPyConnection) -> None:
        with self._lock:
            if con not in self._cursors:
                self._cursors[con] = con.cursor()

    def _read_catalog(self, sql: str) -> str:
        with self._lock:
            for con, cursor in list(self._cursors.items()):
                try:
                    return cursor.execute(sql).fetchall()[0][0]
                except duckdb.ConnectionException:
                    del self._cursors[con]
        raise DuckrtError("The connection that duckrt was registered on is closed. Call duckrt.register() again.")


_registration_lock = threading.Lock()
# The only strong references to the databases.
_databases_by_connection: weakref.WeakKeyDictionary[DuckDBPyConnection, _RegisteredDatabase] = (
    weakref.WeakKeyDictionary()
)
# Keyed by the value of _rt_database().
_databases_by_id: weakref.WeakValueDictionary[str, _RegisteredDatabase] = weakref.WeakValueDictionary()
# DuckDB frees a Python function with the connection that created it, and then crashes when another connection
# calls it. So the functions are never freed, and reference nothing but their database's id.
_retained_functions: list[Callable[..., Any]] = []


def register_functions(
    con: DuckDBPyConnection, create_service: ServiceFactory = Service, extra_functions: Iterable[FunctionSpec] = ()
) -> Service:
    """Create the scalar functions once for each database, and the macros on `con`.

    `create_service` is called only for a database that has no service. `extra_functions` get macros too.
    """
    with _registration_lock:
        database_id = _find_database_id(con) or _register_database(con)
        database = _databases_by_id.get(database_id) or _RegisteredDatabase(create_service)
        _databases_by_id[database_id] = database
        _databases_by_connection[con] = database
        database.add_connection(con)
        # The parsed statements are cached, since dbt registers a cursor for every model and test.
        for statement in sql_parser.parse_statements(build_all_macros_sql()):
            con.execute(statement)
        for function in extra_functions:
            database.service.add_function(function)
            con.execute(build_macro_sql(function))
    return database.service


def _find_database_id(con: DuckDBPyConnection) -> str | None:
    """Return None if `con` cannot see the scalar functions. A failing query would abort its transaction."""
    if con.execute("SELECT json_serialize_plan('SELECT _rt_database()') ->> 'error'").fetchall() == [("true",)]:
        return None
    return con.execute("SELECT _rt_database()").fetchall()[0][0]


def _register_database(con: DuckDBPyConnection) -> str:
    with con.cursor() as cursor:
        if not _find_database_id(cursor):
            database_id = uuid.uuid4().hex
            try:
                # On the caller's connection, since its open transaction would not see them otherwise.
                _create_scalar_functions(con, database_id)
            except duckdb.NotImplementedException:
                # A ROLLBACK removed them from the catalog, but the connection cannot reuse their names.
                _create_scalar_functions(cursor, database_id)
    if visible_id := _find_database_id(con):
        return visible_id
    raise DuckrtError(
        "This transaction began before duckrt was registered on the database. COMMIT, and register again."
    )


def _create_scalar_functions(con: DuckDBPyConnection, database_id: str) -> None:
    def get_service() -> Service:
        return _databases_by_id[database_id].service

    def generate_statement(payload: str) -> str:
        _install_sigint_handler()
        return get_service().generate_statement(payload)

    def open_call(payload: str) -> int:
        return get_service().open_call(payload)

    def poll_call(call_id: int) -> int:
        return _poll_with_deferred_sigint(get_service(), call_id)

    def receive_rows(call_ids: pa.ChunkedArray, table_indices: pa.ChunkedArray, *columns: pa.ChunkedArray) -> pa.Array:
        get_service().receive_rows(call_ids[0].as_py(), table_indices[0].as_py(), list(columns))
        return pa.nulls(len(call_ids), pa.int64())

    def fetch_values(
        call_ids: pa.ChunkedArray, column_indices: pa.ChunkedArray, row_indices: pa.ChunkedArray
    ) -> pa.Array:
        return get_service().fetch_values(call_ids[0].as_py(), column_indices[0].as_py(), row_indices)

    def create_function(
        name: str, function: Callable[..., Any], parameter_types: Any, return_type: Any, **options: Any
    ) -> None:
        _retained_functions.append(function)
        con.create_function(name, function, parameter_types, return_type, **options)

    vectorized = {"type": "arrow", "null_handling": "special", "side_effects": True}
    create_function("_rt_plan", generate_statement, ["VARCHAR"], "VARCHAR")
    create_function("_rt_open", open_call, ["VARCHAR"], "BIGINT", side_effects=True)
    create_function("_rt_wait", poll_call, ["BIGINT"], "BIGINT", side_effects=True)
    create_function("_rt_send", receive_rows, None, "BIGINT", **vectorized)
    for wire_type in ARROW_TYPES:
        create_function(f"_rt_{wire_type.lower()}", fetch_values, ["BIGINT"] * 3, wire_type, **vectorized)
    create_function("_rt_database", lambda: database_id, [], "VARCHAR")


def _handle_sigint(signal_number: int, frame: FrameType | None) -> None:
    cancel_foreground_calls()
    signal.default_int_handler(signal_number, frame)


def _can_handle_sigint() -> bool:
    """False on other threads than the main one, and if the application has installed its own handler."""
    is_main_thread = threading.current_thread() is threading.main_thread()
    return is_main_thread and signal.getsignal(signal.SIGINT) in (signal.default_int_handler, _handle_sigint)


def _install_sigint_handler() -> None:
    """After Ctrl-C, DuckDB waits for its worker threads without interrupting them, and one may be polling a call."""
    if _can_handle_sigint():
        signal.signal(signal.SIGINT, _handle_sigint)


def _poll_with_deferred_sigint(service: Service, call_id: int) -> int:
    """Defer Ctrl-C for one poll. KeyboardInterrupt inside Thread.join makes Python mark a live thread as stopped."""
    if not _can_handle_sigint():
        return service.poll_call(call_id)
    received_signals: list[int] = []
    signal.signal(signal.SIGINT, lambda signal_number, frame: received_signals.append(signal_number))
    try:
        status = service.poll_call(call_id)
    finally:
        signal.signal(signal.SIGINT, _handle_sigint)
    return service.interrupt_call(call_id) if received_signals else status
