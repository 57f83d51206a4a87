"""Detects a call that DuckDB binds while another call is being planned, whichever views and macros lead to it.

Between two rounds of planning, DuckDB binds the tables that the planner asked about. A duckrt call inside one of them
re-enters the planner. Unchecked, a cycle of such calls overflows DuckDB's stack and kills the process.
"""

import threading
from collections.abc import Sequence
from typing import NamedTuple

from cachetools import LRUCache

from duckrt.common.errors import DuckrtError
from duckrt.schema.descriptions import PROBED_CALL_MESSAGE, BindMode

MAX_TRACKED_CONNECTIONS = 256

StatementId = Sequence[int]  # the connection's id, the query's id, and the transaction's start time


class _Bind(NamedTuple):
    function_name: str  # of the call that is being planned
    mode: BindMode


class ReentryGuard:
    """Keeps, for each connection, the stack of the binds that its current statement has in progress."""

    def __init__(self) -> None:
        self._stacks: LRUCache[int, tuple[StatementId, list[_Bind]]] = LRUCache(MAX_TRACKED_CONNECTIONS)
        self._lock = threading.Lock()

    def enter_call(self, statement_id: StatementId, function_name: str) -> int:
        """Return the nesting depth of a new call. Raise DuckrtError unless the enclosing calls allow it."""
        stack = self._get_stack(statement_id)
        if stack and stack[-1].mode is not BindMode.NESTED:
            raise DuckrtError(PROBED_CALL_MESSAGE)
        # Every cycle repeats a function. DuckDB also refuses a finite nesting of one macro, so nothing valid is lost.
        if any(bind.function_name == function_name for bind in stack):
            raise DuckrtError(
                f"It calls {function_name} while it is an input of {function_name}, which is recursive. "
                "Store the inner call's result with CREATE TABLE ... AS, and pass no view to a call that it contains."
            )
        return len(stack)

    def begin_bind(self, statement_id: StatementId, function_name: str, mode: BindMode) -> None:
        """Record that DuckDB next binds tables for a call of `function_name`."""
        self._get_stack(statement_id).append(_Bind(function_name, mode))

    def end_bind(self, statement_id: StatementId, depth: int) -> None:
        """Record that the call at `depth` has begun its next round."""
        del self._get_stack(statement_id)[depth:]

    def _get_stack(self, statement_id: StatementId) -> list[_Bind]:
        """An interrupted statement leaves its stack behind, so the connection's next statement replaces it."""
        connection_id = statement_id[0]
        with self._lock:
            if connection_id not in self._stacks or self._stacks[connection_id][0] != statement_id:
                self._stacks[connection_id] = (statement_id, [])
            return self._stacks[connection_id][1]
