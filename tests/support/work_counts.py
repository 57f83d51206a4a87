"""Measures the work of a call without a clock, from DuckDB's profiler."""

import json
import re
from unittest import mock

from duckrt.common.workspace import Workspace

_CREATE_PREFIX = re.compile(r"CREATE OR REPLACE (TEMP )?TABLE \S+ AS\s")
_QUERY_PREFIX = re.compile(r"[\s(]*(SELECT|FROM|WITH)\b")


def _sum_cardinalities(node):
    if isinstance(node, list):
        return sum(map(_sum_cardinalities, node))
    if not isinstance(node, dict):
        return 0
    return node.get("intermediate_rows", 0) + _sum_cardinalities(list(node.values()))


def count_produced_rows(con, sql):
    """Run `sql`, and return the number of rows that all the operators of its workspace queries produce."""
    fetch_arrow = Workspace.fetch_arrow
    row_counts = []

    def fetch_profiled(workspace, statement, **inputs):
        query = _CREATE_PREFIX.sub("", statement, count=1)
        if _QUERY_PREFIX.match(query):
            profile = fetch_arrow(workspace, f"EXPLAIN (ANALYZE, FORMAT json) {query}", **inputs)[1][0].as_py()
            row_counts.append(_sum_cardinalities(json.loads(profile)))
        return fetch_arrow(workspace, statement, **inputs)

    with mock.patch.object(Workspace, "fetch_arrow", fetch_profiled):
        con.execute(sql).fetchall()
    assert sum(row_counts), "The profile has no row counts."
    return sum(row_counts)
