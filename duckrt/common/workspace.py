"""The private in-memory DuckDB database in which one call runs its queries.

The caller's statement streams its own snapshot of the tables into the workspace. Each stage can then query the data
without accessing the caller's database. The table with index N is stored as `raw_N`.
"""

import logging
import shutil
import threading
import time
import uuid
import warnings
import weakref
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import duckdb
import numpy as np
import pyarrow as pa

from duckrt.common.access_settings import AccessSettings, to_settable_size
from duckrt.common.errors import ResourceError
from duckrt.common.parallel import Scheduler, allocate_unique_suffix, run_in_order

logger = logging.getLogger("duckrt.sql")

MAX_BUFFERED_BYTES = 32 << 20
CLOSE_RETRY_SECONDS = 0.05
# Concurrent tasks share `memory_limit`, so a low limit allows fewer of them.
MIN_BYTES_PER_TASK = 128 << 20
TASK_MEMORY_FRACTION = 0.5  # of `memory_limit`
# DuckDB divides work by row group, and its threads slow a small call by a tenth. Either limit enables them.
MAX_SINGLE_THREADED_ROWS = 500_000  # transferred
MAX_SINGLE_THREADED_SECONDS = 0.25  # of one statement, in CPU time

_ARROW_COPY_WARNING = "Arrow output on a DB-API result"


class CallCancelledError(Exception):
    """The caller's statement no longer waits for the result."""


def _remove_directory(directory: Path | None) -> None:
    if directory:
        shutil.rmtree(directory, ignore_errors=True)


def _ignore_arrow_copy_warning() -> None:
    """Adding a filter again removes it for a moment, in which another thread could warn, so that is avoided."""
    if not any(getattr(message, "pattern", None) == _ARROW_COPY_WARNING for _, message, *_ in warnings.filters[:1]):
        warnings.filterwarnings("ignore", _ARROW_COPY_WARNING, module=__name__)


@contextmanager
def _register_tables(con: duckdb.DuckDBPyConnection, tables: dict[str, pa.Table]) -> Iterator[None]:
    for name, table in tables.items():
        con.register(name, table)
    try:
        yield
    finally:
        for name in tables:
            con.unregister(name)


class Workspace:
    """A DuckDB database, with the scheduler, notices, statement log and stage timings of one call.

    The tasks of a parallel map may share it. Each thread has its own cursor, and so its own TEMP tables and settings.

    In every method that runs SQL, each keyword argument maps column names to arrays. The statement can read it as a
    table with the keyword's name.
    """

    def __init__(
        self,
        thread_count: int,
        memory_limit: str,
        check_cancelled: Callable[[], None] = lambda: None,
        access: AccessSettings | None = None,
    ) -> None:
        self.thread_count = thread_count
        self.memory_limit = memory_limit
        self.check_cancelled = check_cancelled  # raises CallCancelledError; long computations call it regularly
        self.notices: list[str] = []
        self.statements: list[str] = []
        self.stage_seconds: dict[str, float] = {}
        self.access = access or AccessSettings()
        spill_root = self.access.get_spill_root()
        self.spill_directory = spill_root / f"duckrt-{uuid.uuid4().hex}" if spill_root else None
        self._remove_spill_directory = weakref.finalize(self, _remove_directory, self.spill_directory)
        self._buffers: dict[str, list[pa.Table]] = {}
        self._buffered_bytes = 0
        self._stage_depths: Counter[str] = Counter()  # the number of open `time_stage` blocks
        self._stage_start_times: dict[str, float] = {}
        self._cursors: dict[int, duckdb.DuckDBPyConnection] = {}  # by thread id
        self._running_thread_ids: set[int] = set()  # of the threads that are in a statement
        self._inserting_thread_ids: set[int] = set()  # their statements cannot be repeated, so are not interrupted
        self._row_count = 0  # transferred
        self._needs_pool = False
        self._pool_size: int | None = None  # the number of DuckDB's own threads, or None until they are enabled
        self._is_closed = False
        self._lock = threading.Condition()
        self._con = duckdb.connect(
            config={
                "threads": 1,
                "temp_directory": str(self.spill_directory or ""),
                "python_enable_replacements": False,
                "checkpoint_threshold": "1000TB",  # a checkpoint would compress tables that are soon dropped
            }
        )
        self._con.execute("SET GLOBAL TimeZone = 'UTC'; SET enable_progress_bar = false")
        self._con.execute("SET memory_limit = ?", [to_settable_size(memory_limit)])
        if self.access.temp_file_encryption:
            # httpfs provides the cipher, and cannot be loaded once external access is disabled.
            with suppress(duckdb.Error):
                self._con.execute("LOAD httpfs")
        for name, value in self.access.get_workspace_settings().items():
            self._con.execute(f"SET {name} = ?", [value])
        self._limit_bytes = self._parse_memory_limit()
        self.scheduler = Scheduler(self.count_tasks_in_memory(MIN_BYTES_PER_TASK), on_idle=self._grow_thread_pool)

    def append_rows(self, table_name: str, rows: pa.Table) -> None:
        """Buffer `rows` for insertion into `table_name`. They are visible to queries after `flush`."""
        with self._lock:
            self._buffers.setdefault(table_name, []).append(rows)
            self._row_count += len(rows)
            self._needs_pool |= self._row_count > MAX_SINGLE_THREADED_ROWS
            self._buffered_bytes += rows.get_total_buffer_size()
            buffers = self._take_buffers() if self._buffered_bytes > MAX_BUFFERED_BYTES else {}
        if buffers:  # without the lock, so that the caller's other threads keep sending rows
            self._insert_buffers(buffers)

    def flush(self) -> None:
        """Insert all buffered rows. No call of `append_rows` may be running."""
        self._insert_buffers(self._take_buffers())

    def _take_buffers(self) -> dict[str, list[pa.Table]]:
        buffers = self._buffers
        self._buffers = {}
        self._buffered_bytes = 0
        return buffers

    def _insert_buffers(self, buffers: dict[str, list[pa.Table]]) -> None:
        with self._convert_errors(), self._use_cursor(self._inserting_thread_ids) as cursor:
            self._create_spill_directory()
            for table_name, batches in buffers.items():
                # DuckDB takes the GIL for each Arrow batch, so the small ones are combined first.
                with _register_tables(cursor, {"buffered_rows": pa.concat_tables(batches).combine_chunks()}):
                    cursor.execute(f"INSERT INTO {table_name} FROM buffered_rows")

    def fetch_arrow(self, sql: str, **inputs: Mapping[str, Any]) -> pa.Table:
        """Run and log `sql`. The other query methods all call this one."""
        self.check_cancelled()
        run_in_order(lambda: self.statements.append(sql))
        start_time = time.perf_counter()
        try:
            tables = {name: pa.table(columns) for name, columns in inputs.items()}
            with (
                self._convert_errors(),
                self._use_cursor(self._running_thread_ids) as cursor,
                _register_tables(cursor, tables),
            ):
                _ignore_arrow_copy_warning()
                # The copy that DuckDB warns about is cheaper than con.sql(), which binds a statement twice.
                return cursor.execute(sql).to_arrow_table()
        finally:
            logger.debug("%.3f s: %s", time.perf_counter() - start_time, sql)

    def fetch_arrays(self, sql: str, **inputs: Mapping[str, Any]) -> dict[str, np.ndarray]:
        """Return the result of `sql` as one array for each column name."""
        result = self.fetch_arrow(sql, **inputs)
        return {name: result[name].to_numpy() for name in result.column_names}

    def fetch_rows(self, sql: str, **inputs: Mapping[str, Any]) -> list[tuple[Any, ...]]:
        columns = [column.to_pylist() for column in self.fetch_arrow(sql, **inputs).columns]
        return list(zip(*columns, strict=True))

    def fetch_row(self, sql: str, **inputs: Mapping[str, Any]) -> tuple[Any, ...]:
        """Return the first row of `sql`, which must return at least one."""
        return self.fetch_rows(sql, **inputs)[0]

    def create_table(self, table_name: str, select_sql: str, **inputs: Mapping[str, Any]) -> None:
        """Create or replace `table_name` with the result of `select_sql`."""
        self.fetch_arrow(f"CREATE OR REPLACE TABLE {table_name} AS\n{select_sql}", **inputs)

    def create_temp_table(self, table_name: str, select_sql: str, **inputs: Mapping[str, Any]) -> None:
        """Like `create_table`, but only this thread sees the table, so concurrent tasks may use the same name."""
        self.fetch_arrow(f"CREATE OR REPLACE TEMP TABLE {table_name} AS\n{select_sql}", **inputs)

    def allocate_table_name(self, prefix: str) -> str:
        """Return `prefix` with a suffix that no earlier call on this workspace has returned."""
        return f"{prefix}_{allocate_unique_suffix()}"

    def drop_table(self, table_name: str) -> None:
        self.fetch_arrow(f"DROP TABLE IF EXISTS {table_name}")

    def add_notice(self, text: str) -> None:
        """Record `text` for rt_notices(), unless it is already recorded."""
        run_in_order(lambda: None if text in self.notices else self.notices.append(text))

    @contextmanager
    def time_stage(self, stage: str) -> Iterator[None]:
        """Add to `stage_seconds[stage]` the wall-clock time for which any thread is in such a block."""
        with self._lock:
            self._stage_start_times.setdefault(stage, time.perf_counter())
            self._stage_depths[stage] += 1
        try:
            yield
        finally:
            with self._lock:
                self._stage_depths[stage] -= 1
                if not self._stage_depths[stage]:
                    seconds = time.perf_counter() - self._stage_start_times.pop(stage)
                    self.stage_seconds[stage] = self.stage_seconds.get(stage, 0.0) + seconds

    def count_tasks_in_memory(self, bytes_per_task: int) -> int:
        """Return how many tasks of this size may run at a time, from 1 to `thread_count`."""
        return int(np.clip(TASK_MEMORY_FRACTION * self._limit_bytes / bytes_per_task, 1, self.thread_count))

    def _parse_memory_limit(self) -> float:
        limit = to_settable_size(self.memory_limit)
        if limit == "-1":
            return np.inf
        return self._con.execute("SELECT parse_formatted_bytes(?)", [limit]).fetchall()[0][0]

    def _resize_thread_pool(self) -> None:
        """Give DuckDB's own threads the part of the budget that tasks leave.

        DuckDB restarts them all, and first waits for their work. So they change only if they can have none.
        `threads` is set only once, so a running statement has already been divided for the threads that join it.
        """
        if self._pool_size is None:
            if not self._needs_pool or self._running_thread_ids or self._inserting_thread_ids:
                return
            self._con.execute(f"SET threads = {self.thread_count}")
            self._pool_size = self.thread_count - 1
        busy_count = self.scheduler.count_busy_slots()
        if self._pool_size != self.thread_count - busy_count and not (self._pool_size and self._running_thread_ids):
            self._con.execute(f"SET external_threads = {busy_count}")
            self._pool_size = self.thread_count - busy_count

    def _grow_thread_pool(self) -> None:
        """Let a long statement, which started while every slot was busy, use the slots that have become free."""
        with self._lock, suppress(duckdb.Error):  # the scheduler's callback must not raise
            if self._running_thread_ids and not self._is_closed:
                self._resize_thread_pool()

    @contextmanager
    def _use_cursor(self, thread_ids: set[int]) -> Iterator[duckdb.DuckDBPyConnection]:
        """Yield this thread's cursor, and keep its id in `thread_ids` meanwhile."""
        thread_id = threading.get_ident()
        with self._lock:
            if self._is_closed:
                raise CallCancelledError
            if thread_id not in self._cursors:
                self._cursors[thread_id] = self._con.cursor().execute("SET enable_progress_bar = false")
            self._resize_thread_pool()
            thread_ids.add(thread_id)
        start_cpu_time = time.thread_time()
        try:
            yield self._cursors[thread_id]
        finally:
            with self._lock:  # so that a late interrupt cannot reach the next statement
                self._needs_pool |= time.thread_time() - start_cpu_time > MAX_SINGLE_THREADED_SECONDS
                thread_ids.remove(thread_id)
                self._lock.notify_all()

    def _create_spill_directory(self) -> None:
        """Create the directory as late as possible, so that a statement that fails early leaves none behind.

        DuckDB would create it with permissions for all users. If creation fails, DuckDB reports that when it spills.
        """
        if self.spill_directory:
            with suppress(OSError):
                self.spill_directory.mkdir(mode=0o700, parents=True, exist_ok=True)

    @contextmanager
    def _convert_errors(self) -> Iterator[None]:
        try:
            yield
        except duckdb.InterruptException:
            raise CallCancelledError from None
        except duckdb.Error as error:
            reason = str(error).partition("\n")[0]
            if "max_temp_directory_size" in str(error):
                raise ResourceError(
                    f"The workspace exceeded max_temp_directory_size = '{self.access.max_temp_directory_size}'. "
                    "Increase it or memory_limit, or restrict the input with tables := [...]."
                ) from None
            if isinstance(error, duckdb.OutOfMemoryException):
                raise ResourceError(
                    f"Out of memory: the workspace exceeded memory_limit = '{self.memory_limit}'. "
                    "Increase memory_limit, or restrict the input with tables := [...]."
                ) from None
            if isinstance(error, duckdb.IOException) or "crypto module" in reason:
                raise ResourceError(
                    f"The workspace exceeded memory_limit = '{self.memory_limit}', and could not spill to "
                    f"temp_directory. {reason}"
                ) from None
            raise

    def interrupt(self) -> None:
        """Interrupt the running statements. Any thread may call this, even after `close`."""
        with self._lock:
            for thread_id in self._running_thread_ids:
                self._cursors[thread_id].interrupt()

    def close(self) -> None:
        """Cancel the running statements, close the database and delete its spill directory. It may be called again."""
        with self._lock:
            self._is_closed = True
            while self._running_thread_ids or self._inserting_thread_ids:  # DuckDB refuses to close a busy cursor
                self.interrupt()
                self._lock.wait(CLOSE_RETRY_SECONDS)
            self._con.close()
            self._remove_spill_directory()
