"""Features of late rows, masked cells and planned dates, against direct SQL."""

import numpy as np
import pytest

from duckrt.common.timestamps import MICROS_PER_DAY, parse_timestamp
from duckrt.features.calculator import FeatureCalculator
from duckrt.features.late_events import sum_ranges_above
from duckrt.features.specs import ColumnExpression, FeatureSource, FeatureSpec, Statistic
from duckrt.graph.join_paths import JoinPath
from duckrt.graph.profile import build_profile
from duckrt.graph.query_rows import QueryRows, VisibilityRules
from duckrt.pipeline.database import prepare_database
from tests.support.executions import run_inside_call
from tests.support.sales_pipeline import create_snapshot

CUTOFFS = ("2023-06-01", "2023-06-05", "2023-11-20")


@pytest.mark.parametrize("seed", range(20))
def test_sum_ranges_above_equals_a_scan(seed):
    rng = np.random.default_rng(seed)
    row_count = int(rng.integers(0, 60))
    values = rng.integers(-9, 9, row_count)
    ranks = rng.integers(0, seed + 1, row_count)
    starts, ends = np.sort(rng.integers(0, row_count + 1, (2, 40)), axis=0)
    thresholds = rng.integers(0, seed + 3, 40)
    expected = [
        (values * (ranks > limit))[start:end].sum() for start, end, limit in zip(starts, ends, thresholds, strict=True)
    ]
    assert sum_ranges_above(values, ranks, starts, ends, thresholds).tolist() == expected


# (table, statistic, window, column, planned date, the expected aggregate over that table at `cutoff`)
CASES = [
    ("calls", Statistic.COUNT, 1.0, None, None, "count(*) FILTER (called_at > cutoff - INTERVAL 10 DAY)"),
    ("calls", Statistic.MEAN, 3.0, "minutes", None, "avg(minutes) FILTER (called_at > cutoff - INTERVAL 30 DAY)"),
    ("calls", Statistic.LAST, 0.0, "minutes", None, "arg_max(minutes, called_at)"),
    ("calls", Statistic.RECENCY, 0.0, None, None, "epoch(cutoff - max(called_at)) / 864000"),
    ("calls", Statistic.TENURE, 0.0, None, None, "epoch(cutoff - min(called_at)) / 864000"),
    ("deals", Statistic.MEAN, 0.0, "close_value", None, "avg(close_value) FILTER (closed_at <= cutoff)"),
    ("deals", Statistic.PLANNED, 1, None, "demo_date", "count(*) FILTER (demo_date - cutoff::DATE BETWEEN 0 AND 9)"),
    ("deals", Statistic.PLANNED_AFTER, 1, None, "demo_date", "count(*) FILTER (demo_date - cutoff::DATE > 9)"),
    (
        "deals",
        Statistic.PLANNED,
        2,
        "quote",
        "demo_date",
        "coalesce(sum(quote) FILTER (demo_date - cutoff::DATE BETWEEN 10 AND 19), 0)",
    ),
]


def compute_case_features(execution):
    """Return [cutoffs × agents, cases]."""
    graph = prepare_database(execution).graph
    specs = []
    for table_name, statistic, window, column, date, _ in CASES:
        table = graph.schema.get_table(table_name)
        path = JoinPath((), (graph.schema.get_links_from(table)[0].index,))
        expression = column and ColumnExpression(table.index, table.get_column(column).index)
        date_index = date and table.get_column(date).index
        specs.append(FeatureSpec(FeatureSource.EVENTS, path, statistic, window, expression, date_index))
    agent_ids = graph.workspace.fetch_arrays(f"SELECT id FROM t{graph.target_table.index} ORDER BY c0")["id"]
    times = np.repeat([parse_timestamp(cutoff) for cutoff in CUTOFFS], len(agent_ids))
    rows = QueryRows(np.tile(agent_ids, len(CUTOFFS)), times, times, times, times * 0, times * 0)
    profile = build_profile(graph, times.max(), times.max(), 10 * MICROS_PER_DAY)
    calculator = FeatureCalculator(graph, profile, VisibilityRules(True, False, 0), rows)
    return calculator.compute_features(specs, np.asarray).numbers


@pytest.mark.slow
@pytest.mark.parametrize("max_chunk_values", [2**23, 3000])
def test_features_equal_direct_sql(monkeypatch, max_chunk_values):
    monkeypatch.setattr("duckrt.features.event_buckets.MAX_CHUNK_VALUES", max_chunk_values)
    con = create_snapshot("2024-01-01")
    features = run_inside_call(con, "'agents', 'count(deals.*)', horizon := '10 days'", compute_case_features)
    for index, (table, *_, aggregate_sql) in enumerate(CASES):
        arrival = "loaded_at" if table == "calls" else "created_at"
        expected = con.sql(f"""
            SELECT ({aggregate_sql})::DOUBLE AS value
            FROM (SELECT unnest({list(CUTOFFS)})::TIMESTAMP AS cutoff) CROSS JOIN agents a
            LEFT JOIN {table} ON agent_id = a.id AND {arrival} <= cutoff GROUP BY cutoff, a.id ORDER BY cutoff, a.id
        """).df()["value"]
        np.testing.assert_allclose(features[:, index], expected, rtol=1e-4, err_msg=aggregate_sql)
