"""A workspace whose running statements can be paused."""

from collections.abc import Mapping
from typing import Any

import pyarrow as pa

from duckrt.common.workspace import CallCancelledError, Workspace


class PausableWorkspace(Workspace):
    """Pauses by interrupting the running statements, and runs them again if the call resumes.

    A stalled caller cannot be distinguished from an interrupted one, so a pause must be reversible. Each
    statement is its own transaction, so the interrupted run has no effect.
    """

    _pause_count = 0

    def fetch_arrow(self, sql: str, **inputs: Mapping[str, Any]) -> pa.Table:
        while True:
            pause_count = self._pause_count
            try:
                return super().fetch_arrow(sql, **inputs)  # `check_cancelled` blocks there while the call is paused
            except CallCancelledError:
                if self._pause_count == pause_count:
                    raise

    def pause(self) -> None:
        with self._lock:
            if self._running_thread_ids:
                self._pause_count += 1
                self.interrupt()
