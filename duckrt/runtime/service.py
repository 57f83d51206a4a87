"""Implements the seven scalar functions behind every call. A host only forwards them to `Service`.

_rt_plan(VARCHAR) -> VARCHAR                   at bind time, generates the call's SELECT
_rt_open(VARCHAR) -> BIGINT                    starts a call, and returns its id
_rt_send(call, table, value, ...) -> BIGINT    receives rows of BIGINT, DOUBLE and VARCHAR
_rt_wait(call) -> BIGINT                       returns a status code or the result's row count, within one poll
_rt_bigint, _rt_double, _rt_varchar(call, column, row)    read the result, or the error at ERROR_COLUMN

None of them raises for a user error. The statement raises it, so that the message has no traceback.
"""

import copy
import hashlib
import itertools
import json
import threading
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import asdict, dataclass, replace
from typing import Any

import pyarrow as pa
from cachetools import LRUCache
from duckdb import DuckDBPyConnection

from duckrt.common.access_settings import AccessSettings
from duckrt.common.errors import DuckrtError
from duckrt.common.protocol import CORRELATED, FAILED
from duckrt.common.sql_settings import select_changed_settings
from duckrt.common.sql_text import join_with_commas, quote_identifier, quote_literal
from duckrt.planner.arguments import Arguments
from duckrt.planner.plan import CallPlan, build_call_plan, to_prediction_plan
from duckrt.planner.registry import FUNCTIONS, FunctionSpec
from duckrt.planner.statement import build_statement_sql
from duckrt.runtime.call import INTERRUPTED_MESSAGE, RunningCall, log_notice
from duckrt.runtime.reentry import MAX_TRACKED_CONNECTIONS, ReentryGuard
from duckrt.schema.catalog import CATALOG_SQL, Catalog
from duckrt.schema.descriptions import BindMode, DescriptionsRequired, TableDescription
from duckrt.schema.prediction_views import has_opaque_call
from duckrt.schema.references import parse_qualified_name

MAX_CACHED_PLANS = 512
CACHE_KEY_LENGTH = 24

# Runs a query on a second connection to the database, and returns its one text value.
CatalogReader = Callable[[str], str]
# The macro's JSON payload (see `build_macro_sql`), plus what earlier rounds of planning added.
PlanRequest = dict[str, Any]


@dataclass(frozen=True)
class PlannedCall:
    plan: CallPlan
    arguments: dict[str, Any]  # the explicit arguments, as DuckDB evaluated them


@dataclass
class _PlanCapture:
    """Collects the plan of the first call that DuckDB binds. Any later one comes from a view that it reads."""

    request: PlanRequest | None = None
    plan: CallPlan | None = None

    def record(self, request: PlanRequest, plan: CallPlan | None) -> None:
        self.request = self.request or request
        if plan and all(request[key] == self.request[key] for key in ("function", "explicit")):
            self.plan = plan


_plan_cache: LRUCache[str, CallPlan] = LRUCache(MAX_CACHED_PLANS)
_plan_cache_lock = threading.Lock()
_plan_capture: ContextVar[_PlanCapture | None] = ContextVar("plan_capture", default=None)


class Service:
    """The runtime of one database."""

    def __init__(
        self,
        read_catalog: CatalogReader,
        notify: Callable[[str], None] = log_notice,
        catalog_type: type[Catalog] = Catalog,
    ) -> None:
        self._read_catalog = read_catalog
        self._notify = notify
        self._catalog_type = catalog_type
        self._functions = dict(FUNCTIONS)
        self._last_listing = ("", "")  # (digest, catalog listing), in one tuple so that an update is atomic
        self._calls: dict[int, RunningCall] = {}
        self._notices: LRUCache[int, list[str]] = LRUCache(MAX_TRACKED_CONNECTIONS)  # of each connection's last call
        self._reentry_guard = ReentryGuard()
        self._call_ids = itertools.count(1)
        self._lock = threading.Lock()

    def add_function(self, function: FunctionSpec) -> None:
        """Accept calls to a function that is not public, on this database only."""
        self._functions[function.name] = function

    def plan_call(self, call_sql: str, con: DuckDBPyConnection) -> PlannedCall:
        """Plan `call_sql`, such as "FROM rt_predict(...)", without running it.

        Only DuckDB can evaluate the arguments and describe the caller's tables. So this binds the call on `con`, a
        registered connection, and DuckDB calls `generate_statement` on this thread.
        """
        capture = _PlanCapture()
        token = _plan_capture.set(capture)
        try:
            con.execute(f"DESCRIBE {call_sql}").fetchall()
        finally:
            _plan_capture.reset(token)
        if capture.request is None or capture.plan is None:
            raise DuckrtError(f"'{call_sql}' calls no duckrt function.")
        arguments = {name: value for name, value in capture.request["explicit"].items() if value is not None}
        return PlannedCall(capture.plan, arguments)

    def generate_statement(self, payload: str) -> str:
        """_rt_plan: return the call's SELECT, or SQL that raises an error or starts another round of planning."""
        try:
            return self._plan_round(_parse_plan_request(payload))
        except DuckrtError as error:
            return f"FROM query(error({quote_literal(f'duckrt: {error}')}))"

    def _plan_round(self, request: PlanRequest) -> str:
        if "depth" in request:
            self._reentry_guard.end_bind(request["statement"], request["depth"])
        else:
            request["depth"] = self._reentry_guard.enter_call(request["statement"], request["function"])
        capture = _plan_capture.get() or _PlanCapture()
        capture.record(request, None)
        arguments = Arguments(dict(request["explicit"]), dict(request["defaults"]))
        if "access" in request and (model := arguments.get_text("model")):
            AccessSettings(**request["access"]).check_model_access(model)
        catalog = self._load_catalog(request)
        try:
            plan = build_call_plan(self._functions[request["function"]], arguments, catalog)
            _check_row_filter_calls(plan, catalog)
        except DescriptionsRequired as required:
            required.tables += _list_model_table_names(request, catalog)
            self._reentry_guard.begin_bind(request["statement"], request["function"], required.mode)
            return _build_next_round_sql(request, required)
        plan = replace(
            plan,
            cache_key=_compute_cache_key(request, plan),
            is_foreground=threading.current_thread() is threading.main_thread(),
        )
        _cache_plan(plan)
        if plan.function.returns_prediction_sql:
            _cache_plan(to_prediction_plan(plan))
        capture.record(request, plan)
        return self.build_statement(plan)

    def build_statement(self, plan: CallPlan) -> str:
        return build_statement_sql(plan)

    def open_call(self, payload: str) -> int:
        """_rt_open: start a call, and return its id or CORRELATED."""
        session = json.loads(payload)
        connection_id = session["connection"]
        with self._lock:
            self._discard_obsolete_calls(connection_id, session["query"])
            # DuckDB opens the call for all the outer rows before it polls any.
            if repeated_call := self._find_unstarted_call(connection_id, session["site"]):
                repeated_call.cancel()
                return CORRELATED
            with _plan_cache_lock:
                # A prepared statement runs its plan many times, and each execution corrects the proposed schema.
                plan = copy.deepcopy(_plan_cache.get(session["plan"]))
            call = RunningCall(plan, session, self._notices.get(connection_id, []), self._notify)
            if plan and not plan.function.preserves_notices:
                self._notices[connection_id] = call.notices
            call_id = next(self._call_ids)
            self._calls[call_id] = call
        return call_id

    def receive_rows(self, call_id: int, table_index: int, columns: list[pa.Array | pa.ChunkedArray]) -> None:
        """_rt_send."""
        self._calls[call_id].receive_rows(table_index, columns)

    def poll_call(self, call_id: int) -> int:
        """_rt_wait."""
        return self._calls[call_id].poll()

    def fetch_values(self, call_id: int, column_index: int, row_indices: pa.Array | pa.ChunkedArray) -> pa.Array:
        """_rt_bigint, _rt_double and _rt_varchar."""
        return self._calls[call_id].fetch_values(column_index, row_indices)

    def interrupt_call(self, call_id: int) -> int:
        """Cancel a call, for a host that cannot interrupt the statement itself. Return its new status."""
        call = self._calls[call_id]
        call.cancel()
        call.error_message = INTERRUPTED_MESSAGE
        return FAILED

    def close(self) -> None:
        """Cancel every call, and remove its spill files."""
        with self._lock:
            calls = self._calls
            self._calls = {}
        for call in calls.values():
            call.cancel()
            call.workspace.close()

    def _load_catalog(self, request: PlanRequest) -> Catalog:
        """List the catalog once for each call. The digest in `request` lets later rounds reuse that listing."""
        digest, listing = self._last_listing
        if request.get("listing_digest") != digest:
            listing = self._read_catalog(CATALOG_SQL)
            digest = hashlib.sha256(listing.encode()).hexdigest()
            request["listing_digest"] = digest
            self._last_listing = (digest, listing)
        descriptions = {table: TableDescription(**fields) for table, fields in request["descriptions"].items()}
        return self._catalog_type(
            json.loads(listing),
            request["database"],
            request["search_path"],
            descriptions,
            self._read_catalog,
            select_changed_settings(request["settings"]),
        )

    def _find_unstarted_call(self, connection_id: int, site_id: str) -> RunningCall | None:
        for call in self._calls.values():
            if (call.session["connection"], call.session["site"]) == (connection_id, site_id) and not call.has_started:
                return call
        return None

    def _discard_obsolete_calls(self, connection_id: int, query_id: int) -> None:
        """Discard the calls that are fully fetched, and those from this connection's earlier statements."""
        for call_id, call in list(self._calls.items()):
            is_superseded = call.session["connection"] == connection_id and call.session["query"] != query_id
            if call.is_fully_fetched or is_superseded:
                self._calls.pop(call_id).cancel()


def _parse_plan_request(payload: str) -> PlanRequest:
    """Parse the payload of a macro, or that of `_build_next_round_sql`."""
    message = json.loads(payload)
    if "request" not in message:
        return {**message, "descriptions": {}}
    request = json.loads(message["request"])
    for table, logical_plan in message["plans"].items():
        description = TableDescription(**request["descriptions"].get(table, {}))
        request["descriptions"][table] = asdict(description.with_plan(logical_plan, BindMode(message["mode"])))
    return request


def _check_row_filter_calls(plan: CallPlan, catalog: Catalog) -> None:
    """Bind `rows` under the re-entry guard if it can reach another call. The statement would bind it with no guard."""
    row_filter = plan.query.row_filter if plan.query else None
    if not (row_filter and plan.source_table and ("SELECT" in row_filter or has_opaque_call(row_filter))):
        return
    table = plan.source_table
    description = catalog.describe(
        f"(SELECT 1 FROM {table.sql_name} {quote_identifier(table.name)} WHERE {row_filter})"
    )
    if description.calls_duckrt and description.error:
        raise DuckrtError(f"rows cannot be evaluated on '{table.name}': {description.error_reason}")


def _list_model_table_names(request: PlanRequest, catalog: Catalog) -> list[str]:
    """The planner reads the `fitted` table last. Describing it in the first round saves a round."""
    fitted = request["explicit"].get("fitted")
    if request["descriptions"] or not isinstance(fitted, str):
        return []
    return catalog.list_candidate_names(parse_qualified_name(fitted))


def _build_next_round_sql(request: PlanRequest, required: DescriptionsRequired) -> str:
    """Call `_rt_plan` again, with `required.tables` bound as the caller's session sees them."""
    logical_plans = join_with_commas(
        f"{quote_literal(table)}, {required.mode.build_plan_sql(table)}" for table in dict.fromkeys(required.tables)
    )
    payload = (
        f"json_object('request', {quote_literal(json.dumps(request))}, 'mode', '{required.mode}', "
        f"'plans', json_object({logical_plans}))"
    )
    return f"FROM query(_rt_plan({payload}::VARCHAR))"


def _compute_cache_key(request: PlanRequest, plan: CallPlan) -> str:
    deferred_indices = [table.index for table in plan.transfer.deferred_tables]
    inputs = {key: value for key, value in request.items() if key not in ("statement", "depth")}
    return hashlib.sha256(json.dumps([inputs, deferred_indices]).encode()).hexdigest()[:CACHE_KEY_LENGTH]


def _cache_plan(plan: CallPlan) -> None:
    with _plan_cache_lock:
        _plan_cache[plan.cache_key] = plan
