"""Passes row requests from a call's worker thread to the caller's statement, one at a time."""

import queue
import threading
import time
from collections.abc import Sequence
from typing import Any

import pyarrow as pa

from duckrt.common.protocol import ARROW_TYPES, SUPPLIED, WORKING, encode_request_status
from duckrt.common.workspace import Workspace
from duckrt.pushdown.requests import RowRequest

ParameterRows = Sequence[tuple[Any, ...]]  # the keys or time ranges of one request
NO_PARAMETERS: ParameterRows = ((),)  # the statement serves a request only if it has at least one parameter row


class RequestChannel:
    def __init__(self, row_requests: list[RowRequest], workspace: Workspace, timeout_seconds: float) -> None:
        """Neither thread blocks for longer than `timeout_seconds`, so that both can be interrupted."""
        self.row_requests = row_requests  # the requests that the statement can serve
        self.workspace = workspace
        self.timeout_seconds = timeout_seconds
        self.is_open = bool(row_requests)  # whether the statement still accepts requests
        self.is_sending = False  # whether the statement is serving a request
        self.destination_table = ""  # the workspace table that receives the requested rows
        self.parameter_arrays: list[pa.Array] = []
        self._statuses: queue.SimpleQueue[int] = queue.SimpleQueue()
        self._request_served = threading.Semaphore(0)

    def request_rows(
        self, request: RowRequest, destination_table: str, parameter_rows: ParameterRows = NO_PARAMETERS
    ) -> None:
        """Called by the worker thread. Blocks until the rows are in `destination_table`."""
        start_time = time.perf_counter()
        self.destination_table = destination_table
        self.parameter_arrays = [
            pa.array([row[index] for row in parameter_rows], ARROW_TYPES[wire_type])
            for index, wire_type in enumerate(request.wire_types)
        ]
        self._statuses.put(encode_request_status(self.row_requests, request, len(parameter_rows)))
        while not self._request_served.acquire(timeout=self.timeout_seconds):
            self.workspace.check_cancelled()
        self.workspace.flush()
        self.workspace.stage_seconds["transfer"] += time.perf_counter() - start_time

    def close(self) -> None:
        """Tell the statement that there are no more requests."""
        self._statuses.put(SUPPLIED)

    def poll(self) -> int:
        """Called by the statement, which polls again only after it has served the previous request."""
        if self.is_sending:
            self._request_served.release()
        try:
            status = self._statuses.get(timeout=self.timeout_seconds)
        except queue.Empty:
            status = WORKING
        self.is_open = status != SUPPLIED
        self.is_sending = status not in (WORKING, SUPPLIED)
        return status
