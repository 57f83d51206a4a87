"""Features from the buckets that anchors share, against those from the buckets of one batch."""

import numpy as np
import pytest

from duckrt.common.timestamps import MICROS_PER_DAY
from duckrt.features import shared_buckets
from duckrt.features.calculator import FeatureCalculator
from duckrt.features.event_buckets import EventQuery
from duckrt.features.shared_buckets import SharedEventBuckets
from duckrt.features.specs import FeatureSource, list_feature_specs
from duckrt.graph.join_paths import find_join_paths
from duckrt.graph.profile import build_profile
from duckrt.graph.query_rows import QueryRows, VisibilityRules
from duckrt.pipeline.database import prepare_database
from tests.support.executions import run_inside_call
from tests.support.random_databases import ANCHOR, generate_database

pytestmark = pytest.mark.slow

CALL = f"'people', 'count(events.*)', '{ANCHOR}', horizon := '30 days'"
HORIZON = 30 * MICROS_PER_DAY
VISIBILITY = VisibilityRules(is_forecast=True, rows_are_labels=False, entity_depth=0)


def compute_event_features(graph, cutoff_time, shared):
    """Return the event features of every other person, with the profile of a fit at `cutoff_time`."""
    profile = build_profile(graph, cutoff_time, cutoff_time, HORIZON)
    paths = find_join_paths(graph, profile, VISIBILITY)
    specs = list_feature_specs(
        graph.schema, graph.target_table, profile, paths, graph.timed_tables, 10 * HORIZON, HORIZON
    )
    ids = np.arange(0, profile.tables[graph.target_table.index].row_count, 2)
    times = cutoff_time - ids % 3 * HORIZON
    rows = QueryRows(ids, times, times, times, 0 * ids, 0 * ids)
    calculator = FeatureCalculator(graph, profile, VISIBILITY, rows, shared)
    return calculator.compute_features([spec for spec in specs if spec.source == FeatureSource.EVENTS], None).numbers


@pytest.mark.parametrize(("seed", "max_value_count"), [(0, 2**24), (1, 2**24), (3, 20_000)])
def test_shared_buckets_give_the_same_features(monkeypatch, seed, max_value_count):
    monkeypatch.setattr(shared_buckets, "MAX_SHARED_VALUES", max_value_count)

    def compute_feature_pairs(execution):
        database = prepare_database(execution)
        (end_time,) = database.query.anchors
        shared = SharedEventBuckets(end_time)
        # The last cutoff is after `end_time`, where the shared buckets are incomplete.
        cutoff_times = [end_time + int(days * MICROS_PER_DAY) for days in (-100.375, -31, 0, 20)]
        return [
            [compute_event_features(database.graph, cutoff_time, each) for each in (shared, None)]
            for cutoff_time in cutoff_times
        ]

    con = generate_database(seed).with_future_outliers().connect()
    for actual, expected in run_inside_call(con, CALL, compute_feature_pairs):
        assert np.isfinite(expected).any()
        np.testing.assert_array_equal(actual, expected)


def test_backfill_scans_events_no_more_often_than_one_anchor(monkeypatch):
    con = generate_database(0).connect()
    arguments = "'people', 'count(events.*)', horizon := '30 days'"
    con.execute(f"CREATE TEMP TABLE model AS FROM rt_fit({arguments}, anchor := '2023-07-01')")
    scanned_paths = []
    fetch_buckets = EventQuery.fetch_buckets

    def record_scan(query, *args):
        scanned_paths.append(query.path.child_links)
        return fetch_buckets(query, *args)

    monkeypatch.setattr(EventQuery, "fetch_buckets", record_scan)

    def count_scans(anchors):
        scanned_paths.clear()
        con.execute(f"FROM rt_predict({arguments}, anchor := ?, fitted := 'model')", [anchors]).fetchall()
        return len(scanned_paths)

    anchors = ["2023-07-01", "2023-07-20", "2023-08-11 13:00", "2023-09-01"]
    assert 0 < count_scans(anchors) <= count_scans(anchors[:1])
