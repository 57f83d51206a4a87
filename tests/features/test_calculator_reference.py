"""The SQL event aggregates against a reference implementation in Python, on random schemas."""

import numpy as np
import pytest

from duckrt.features.calculator import FeatureCalculator
from duckrt.features.specs import UNBOUNDED_WINDOW, ColumnExpression, FeatureSource, FeatureSpec, Statistic
from duckrt.graph.join_paths import JoinPath
from tests.support.executions import run_inside_call
from tests.support.random_databases import ANCHOR, generate_database
from tests.support.workspace_snapshot import take_snapshot

pytestmark = pytest.mark.slow

CALLS = [
    f"'people', 'count(events.*)', '{ANCHOR}', horizon := '30 days'",
    f"'people', 'size', '{ANCHOR}'",
    "'events', 'sort IS NULL'",
]


def build_specs(path, size):
    return [
        FeatureSpec(FeatureSource.EVENTS, path, Statistic.COUNT, 3.0),
        FeatureSpec(FeatureSource.EVENTS, path, Statistic.SUM, 12.0, size),
        FeatureSpec(FeatureSource.EVENTS, path, Statistic.MEAN, UNBOUNDED_WINDOW, size),
        FeatureSpec(FeatureSource.EVENTS, path, Statistic.RECENCY),
        FeatureSpec(FeatureSource.EVENTS, path, Statistic.LAST, UNBOUNDED_WINDOW, size),
    ]


def compute_reference_features(events, size_field, reference_time, time_unit):
    """Compute the features of `build_specs` from one person's visible `events`, which are in time order."""
    sizes = [event[size_field] for event in events if event[size_field] is not None]
    return [
        sum(event["visible_at"] > reference_time - 3 * time_unit for event in events),
        sum(event[size_field] or 0 for event in events if event["visible_at"] > reference_time - 12 * time_unit),
        np.mean(sizes) if sizes else np.nan,
        (reference_time - events[-1]["visible_at"]) / time_unit if events else np.nan,
        events[-1][size_field] if events and events[-1][size_field] is not None else np.nan,
    ]


@pytest.mark.parametrize("seed", range(4))
def test_compute_features_matches_reference(seed):
    def run_calculator(execution):
        snapshot = take_snapshot(execution)
        graph = snapshot.graph
        table = graph.schema.get_table("events")
        link = graph.schema.find_link(table, table.get_column("person"))
        path = JoinPath((link.index,) if graph.target_table is table else (), (link.index,))
        specs = build_specs(path, ColumnExpression(table.index, table.get_column("size").index))
        calculator = FeatureCalculator(graph, snapshot.extractor.profile, snapshot.visibility, snapshot.query_rows)
        features = calculator.compute_features(specs, None)
        return snapshot, link, features.numbers, features.ancestors[path.parent_links]

    con = generate_database(50 + seed).connect()
    snapshot, link, actual, person_ids = run_inside_call(con, CALLS[seed % len(CALLS)], run_calculator)
    size_field = link.child.get_column("size").field
    query_rows = snapshot.query_rows
    time_unit = snapshot.extractor.profile.time_unit
    assert (person_ids >= 0).sum() > 10
    for index in np.flatnonzero(person_ids >= 0):
        events = [
            event
            for event in snapshot.rows[link.child.index]
            if event[link.field] == person_ids[index] and event["visible_at"] <= query_rows.cutoff_time[index]
        ]
        expected = compute_reference_features(events, size_field, query_rows.reference_time[index], time_unit)
        assert actual[index].tolist() == pytest.approx(expected, rel=1e-4, abs=1e-3, nan_ok=True)
