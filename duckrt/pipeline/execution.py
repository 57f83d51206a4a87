"""What the runtime passes to a function's entry point, and what the entry point yields."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from duckrt.common.workspace import Workspace
from duckrt.planner.plan import CallPlan
from duckrt.pushdown.channel import RequestChannel

ResultBatch = Mapping[str, Any]  # result rows, as an array or a list for each column


@dataclass(frozen=True)
class ExecutionContext:
    plan: CallPlan
    workspace: Workspace  # holds the transferred tables
    session: dict[str, Any]  # values from the caller's session, such as `now` and `foreign_keys`
    previous_notices: list[str]  # the notices of the caller's previous call
    request_channel: RequestChannel  # requests rows of the deferred tables from the caller's statement
    reads_optional_columns: bool  # whether the caller's statement reads a result column that `is_optional`
