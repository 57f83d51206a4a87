"""What the caller's session reports about a table. DuckDB binds the table between two rounds of planning."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import StrEnum
from typing import Any

from duckrt.common.sql_text import quote_literal

# The error that a duckrt call raises when a PROBE binds it.
PROBED_CALL_MESSAGE = "It calls a duckrt function, which is not supported here."

# Each output row of these operators comes from a different row of their only child.
_UNIQUENESS_PRESERVING_OPERATORS = frozenset(
    f"LOGICAL_{name}" for name in ("PROJECTION", "FILTER", "ORDER_BY", "LIMIT", "DISTINCT", "WINDOW", "SAMPLE")
)


class BindMode(StrEnum):
    PROBE = "probe"  # describes a table, and stops at any duckrt call inside it
    NESTED = "nested"  # describes a table, and plans the duckrt calls inside it
    SCAN = "scan"  # finds the base table from which a view inherits its primary key
    EXPAND = "expand"  # expands the macros and user-defined types in a query `(SELECT alias(expression) ...)`
    COLLATE = "collate"  # finds the collations of the columns, which DESCRIBE omits

    def build_plan_sql(self, sql_name: str) -> str:
        """Return an expression for the JSON plan that `TableDescription.with_plan` parses."""
        if self is BindMode.COLLATE:
            # The optimizer reduces this plan to its types, so no scan has to be serializable.
            return f"json_serialize_plan({quote_literal(f'FROM {sql_name} LIMIT 0')}, optimize := true)"
        prefixes = {BindMode.SCAN: "FROM ", BindMode.EXPAND: ""}
        statement = prefixes.get(self, "DESCRIBE FROM ") + sql_name
        return f"json_serialize_plan({quote_literal(statement)})"


class DescriptionsRequired(Exception):
    """Planning must be retried after the caller's session has bound `tables`."""

    def __init__(self, tables: list[str], mode: BindMode = BindMode.PROBE) -> None:
        self.tables = tables
        self.mode = mode


@dataclass(frozen=True)
class TableDescription:
    """The result of DESCRIBE in the caller's session."""

    columns: Sequence[Sequence[str]] = ()  # (name, type)
    primary_key: Sequence[str] = ()  # DESCRIBE also marks a view's columns, even if a join repeats their values
    error: str = ""
    calls_duckrt: bool = False
    # The table whose rows this one has at most once each. Empty if there is none, and None before a SCAN.
    scanned_path: Sequence[str] | None = None
    collations: Sequence[str] | None = None  # of each column; None before a COLLATE
    expanded_sql: str = ""

    @property
    def is_data(self) -> bool:
        """Whether a call may read this table although no argument names it."""
        return not (self.error or self.calls_duckrt)

    @property
    def is_probe_only(self) -> bool:
        return PROBED_CALL_MESSAGE in self.error

    @property
    def error_reason(self) -> str:
        return self.error.partition("\n")[0].rpartition("duckrt: ")[2]

    def with_plan(self, plan: dict[str, Any], mode: BindMode) -> "TableDescription":
        """Add the output of `json_serialize_plan`. Tests pin its undocumented layout."""
        if mode is BindMode.SCAN:
            return replace(self, scanned_path=() if plan["error"] else _find_scanned_path(plan["plans"][0]))
        if mode is BindMode.COLLATE:
            types = [] if plan["error"] else plan["plans"][0].get("return_types", [])
            return replace(self, collations=[(sql_type["type_info"] or {}).get("collation", "") for sql_type in types])
        if plan["error"]:
            error = plan["error_message"]
            return replace(self, error=error, calls_duckrt=self.calls_duckrt or PROBED_CALL_MESSAGE in error)
        node = plan["plans"][0]
        if mode is BindMode.EXPAND:
            return replace(self, expanded_sql=node["expressions"][0]["function_data"]["alias"])
        while "collection" not in node:
            node = node["children"][0]
        describe_columns = node["collection"]["values"][:4]
        names, types, _, key_flags = ([cell.get("value") for cell in cells] for cells in describe_columns)
        primary_key = tuple(name for name, flag in zip(names, key_flags, strict=True) if flag == "PRI")
        return replace(self, columns=tuple(zip(names, types, strict=True)), primary_key=primary_key, error="")


def _find_scanned_path(node: dict[str, Any]) -> Sequence[str]:
    while node["type"] in _UNIQUENESS_PRESERVING_OPERATORS:
        node = node["children"][0]
    if node["type"] != "LOGICAL_GET":
        return ()
    return (node.get("function_data") or {}).get("qualified_name", {}).get("path", ())
