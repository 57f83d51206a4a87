"""One running call. It executes on a worker thread, and only while the caller's statement polls it."""

import atexit
import importlib
import logging
import threading
import time
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import pyarrow as pa

from duckrt.common import progress
from duckrt.common.access_settings import AccessSettings
from duckrt.common.errors import DuckrtError
from duckrt.common.protocol import ARROW_TYPES, ERROR_COLUMN, FAILED, OPTIONAL_COLUMNS_MARKER, WORKING
from duckrt.common.sql_text import join_with_commas
from duckrt.common.workspace import CallCancelledError
from duckrt.model.threads import limit_library_threads
from duckrt.pipeline.execution import ExecutionContext
from duckrt.planner.plan import CallPlan
from duckrt.planner.registry import EntryPoint, FunctionSpec
from duckrt.planner.statement import get_result_wire_types
from duckrt.planner.transfer_sql import get_raw_columns
from duckrt.pushdown.channel import RequestChannel
from duckrt.runtime.pausable_workspace import PausableWorkspace
from duckrt.schema.raw_tables import get_raw_table_name

POLL_SECONDS = 0.1
# A statement that stops polling was interrupted, or has stalled. The call pauses first, and is cancelled later.
PAUSE_TIMEOUT_SECONDS = 0.5
CANCEL_TIMEOUT_SECONDS = 30
# During a transfer the cause may be a slow view, so the timeout is longer and counts only idle time.
TRANSFER_TIMEOUT_SECONDS = 300
IDLE_CPU_FRACTION = 0.05
EXIT_TIMEOUT_SECONDS = 10
MAX_INTERNAL_ERROR_LENGTH = 300

INTERRUPTED_MESSAGE = "duckrt: The call was interrupted."
PLAN_NOT_FOUND_MESSAGE = "duckrt: This statement was planned too long ago, or in another process. Run the call again."

logger = logging.getLogger("duckrt")
_live_calls: "weakref.WeakSet[RunningCall]" = weakref.WeakSet()


def log_notice(text: str) -> None:
    logger.warning(text)


class RunningCall:
    """The statement calls `receive_rows`, then `poll` until the status is final, then `fetch_values`.

    `plan` is None if the plan cache no longer has the statement's plan, and the call then fails.
    """

    def __init__(
        self,
        plan: CallPlan | None,
        session: dict[str, Any],
        previous_notices: list[str],
        notify: Callable[[str], None],
    ) -> None:
        self._start_time = time.perf_counter()
        self.plan = plan
        self.session = session
        access = AccessSettings(**session["access"])
        self.workspace = PausableWorkspace(session["threads"], session["memory_limit"], self._check_cancelled, access)
        self.notices = self.workspace.notices
        self.error_message = "" if plan else PLAN_NOT_FOUND_MESSAGE
        self._previous_notices = previous_notices
        self._notify = notify
        self._request_channel = RequestChannel(plan.transfer.row_requests if plan else [], self.workspace, POLL_SECONDS)
        self._result_arrays: list[pa.Array] = []
        self._unfetched_count: int | None = None  # result values that the statement has yet to fetch
        self._last_poll_time = time.monotonic()
        self._reads_optional_columns = False
        self._is_cancelled = False
        self._progress = progress.Progress()
        self._lock = threading.Lock()
        self._worker = threading.Thread(target=self._run_worker, name="duckrt", daemon=True)
        self._raw_table_names = self._create_raw_tables(plan) if plan else {}
        self._closed = threading.Event()
        _live_calls.add(self)
        watchdog_arguments = (weakref.ref(self), self._closed)
        threading.Thread(target=_run_watchdog, args=watchdog_arguments, name="duckrt", daemon=True).start()

    @property
    def is_fully_fetched(self) -> bool:
        return self._unfetched_count == 0

    @property
    def has_started(self) -> bool:
        return self._worker.ident is not None

    def receive_rows(self, table_index: int, columns: list[pa.Array | pa.ChunkedArray]) -> None:
        self._last_poll_time = time.monotonic()
        if self.error_message:
            return
        channel = self._request_channel
        table_name = channel.destination_table if channel.is_sending else self._raw_table_names[table_index]
        rows = pa.table(columns, names=[f"c{index}" for index in range(len(columns))])
        with self._record_errors():
            self.workspace.append_rows(table_name, rows)

    def poll(self) -> int:
        """Wait for up to POLL_SECONDS, and return a status code or the result's row count."""
        self._last_poll_time = time.monotonic()
        if not self.has_started:
            self._worker.start()
        if self._request_channel.is_open:
            return self._request_channel.poll()
        self._worker.join(POLL_SECONDS)
        self._last_poll_time = time.monotonic()
        with self._lock:
            if self._worker.is_alive() and not self._is_cancelled:
                self._progress.draw_bar()
                return WORKING
            self._progress.clear_bar()
        for notice in self.notices:
            self._notify(notice)
        if self._is_cancelled and not self._result_arrays:
            self.error_message = self.error_message or INTERRUPTED_MESSAGE
        if self.error_message:
            self._unfetched_count = 1
            return FAILED
        self._unfetched_count = sum(map(len, self._result_arrays))
        return len(self._result_arrays[0])

    def fetch_values(self, column_index: int, row_indices: pa.Array | pa.ChunkedArray) -> pa.Array:
        """Read the error message, the parameters of the pending row request, or the result."""
        if column_index == OPTIONAL_COLUMNS_MARKER:
            assert not self.has_started, "The marker is in the CTE that opens the call, so it precedes the first poll"
            self._reads_optional_columns = True
            return pa.array([0] * len(row_indices), pa.int64())
        if column_index == ERROR_COLUMN:
            values = pa.array([self.error_message] * len(row_indices), pa.string())
        elif self._request_channel.is_sending:
            return self._request_channel.parameter_arrays[column_index].take(row_indices)
        else:
            values = self._result_arrays[column_index].take(row_indices)
        with self._lock:
            if self._unfetched_count is not None:
                self._unfetched_count -= len(row_indices)
            if self.is_fully_fetched:
                self._result_arrays = []
        return values

    def cancel(self) -> None:
        self._is_cancelled = True
        if self._worker.is_alive():
            self.workspace.interrupt()
        else:
            self.error_message = self.error_message or INTERRUPTED_MESSAGE
            self._close()

    def _create_raw_tables(self, plan: CallPlan) -> dict[int, str]:
        """Create an empty workspace table for each transferred table, and return their names by table index."""
        table_names = {}
        for table in plan.transfer.columns:
            table_name = get_raw_table_name(table)
            definitions = [f"{name} {wire_type}" for name, wire_type in get_raw_columns(plan, table).items()]
            self.workspace.fetch_arrow(f"CREATE TABLE {table_name} ({join_with_commas(definitions)})")
            table_names[table.index] = table_name
        self.workspace.statements.clear()  # rt_sql does not show these statements
        return table_names

    def _close(self) -> None:
        self.workspace.close()
        self._closed.set()

    @property
    def _is_poll_overdue(self) -> bool:
        return time.monotonic() - self._last_poll_time >= PAUSE_TIMEOUT_SECONDS

    def _check_cancelled(self) -> None:
        """Block the worker and its tasks while the call is paused, and raise if the call is cancelled."""
        while self._is_poll_overdue and not self._is_cancelled and self.has_started:
            time.sleep(POLL_SECONDS)
        if self._is_cancelled:
            raise CallCancelledError

    def _enforce_timeouts(self, missed_poll_count: int, is_process_idle: bool) -> int:
        """Pause or cancel the call if its statement has stopped polling. Return the new `missed_poll_count`."""
        if not self._is_poll_overdue and not self._is_cancelled:
            return 0
        is_executing = self.has_started and not self._request_channel.is_sending
        if is_executing:
            self.workspace.pause()
            with self._lock:
                self._progress.clear_bar()
        timeout_seconds = CANCEL_TIMEOUT_SECONDS if is_executing else TRANSFER_TIMEOUT_SECONDS
        # Counts polls and not wall-clock time, so that suspending the machine cancels nothing.
        if missed_poll_count * POLL_SECONDS >= timeout_seconds:
            self.cancel()
        return missed_poll_count + 1 if is_executing or is_process_idle else missed_poll_count

    @contextmanager
    def _record_errors(self) -> Iterator[None]:
        """Store an exception as `error_message`, which the statement then raises with no Python traceback."""
        try:
            yield
        except DuckrtError as error:
            self.error_message = f"duckrt: {error}"
        except CallCancelledError:
            self.error_message = INTERRUPTED_MESSAGE
        except Exception as error:
            logger.debug("The call failed", exc_info=True)
            self.error_message = (
                "duckrt: An internal error, not a fault in the call: "
                f"{type(error).__name__}: {str(error)[:MAX_INTERNAL_ERROR_LENGTH]}. "
                "The 'duckrt' logger has the details at DEBUG level."
            )

    def _run_worker(self) -> None:
        progress.current_progress.set(self._progress)
        try:
            if not self.error_message:
                with self._record_errors():
                    self._execute()
        finally:
            self._request_channel.close()
            self._close()

    def _execute(self) -> None:
        assert self.plan
        stage_seconds = self.workspace.stage_seconds
        self.workspace.flush()
        stage_seconds["transfer"] = time.perf_counter() - self._start_time
        entry_point = _load_entry_point(self.plan.function)
        execution = ExecutionContext(
            self.plan,
            self.workspace,
            self.session,
            self._previous_notices,
            self._request_channel,
            self._reads_optional_columns,
        )
        with limit_library_threads(), self.workspace.scheduler.activate():
            self._result_arrays = _concatenate_batches(entry_point(execution), get_result_wire_types(self.plan))
        stage_seconds["call"] = time.perf_counter() - self._start_time
        logger.debug("Seconds by stage: %s", {stage: round(seconds, 3) for stage, seconds in stage_seconds.items()})


def _load_entry_point(function: FunctionSpec) -> EntryPoint:
    if not isinstance(function.entry_point, str):
        return function.entry_point
    module_name, function_name = function.entry_point.split(":")
    return getattr(importlib.import_module(f"duckrt.{module_name}"), function_name)


def _concatenate_batches(batches: Iterable[Mapping[str, Any]], wire_types: dict[str, str]) -> list[pa.Array]:
    """Return one array for each column in `wire_types`."""
    batches = list(batches)
    arrays = []
    for name, wire_type in wire_types.items():
        arrow_type = ARROW_TYPES[wire_type]
        chunks = [pa.array(batch[name], arrow_type, from_pandas=True) for batch in batches]
        arrays.append(pa.chunked_array(chunks, arrow_type).combine_chunks())
    return arrays


def _run_watchdog(reference: "weakref.ref[RunningCall]", closed: threading.Event) -> None:
    """Holds only a weak reference between checks, so that a call whose database has closed can be collected."""
    missed_poll_count = 0
    cpu_time = time.process_time()
    while not closed.wait(POLL_SECONDS) and (call := reference()):
        previous_cpu_time = cpu_time
        cpu_time = time.process_time()
        is_process_idle = cpu_time - previous_cpu_time < IDLE_CPU_FRACTION * POLL_SECONDS
        missed_poll_count = call._enforce_timeouts(missed_poll_count, is_process_idle)
        del call


def cancel_foreground_calls() -> None:
    for call in list(_live_calls):
        if call.plan and call.plan.is_foreground and call._worker.is_alive():
            call.cancel()


@atexit.register
def _cancel_all_calls() -> None:
    """A thread that is still inside torch or DuckDB when Python exits would crash the process."""
    for call in list(_live_calls):
        call.cancel()
        if call._worker.is_alive():
            call._worker.join(EXIT_TIMEOUT_SECONDS)
