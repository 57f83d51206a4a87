"""Bucketing by cutoff, with both the CASE expression and the ASOF join."""

import duckdb
import numpy as np
import pytest

from duckrt.graph.query_rows import MAX_CASE_BOUNDARIES, build_bucketed_sql


@pytest.mark.parametrize("boundary_count", [1, 7, MAX_CASE_BOUNDARIES, MAX_CASE_BOUNDARIES + 1])
def test_bucketed_sql_matches_searchsorted(boundary_count):
    boundaries = np.sort(np.random.default_rng(0).integers(0, 200, boundary_count))
    sql = build_bucketed_sql("SELECT range AS time FROM range(-5, 210)", "time", boundaries)
    expected = [(time, np.searchsorted(boundaries, time)) for time in range(-5, boundaries[-1] + 1)]
    with duckdb.connect() as con:
        assert con.execute(f"SELECT time, bucket FROM ({sql}) ORDER BY time").fetchall() == expected
