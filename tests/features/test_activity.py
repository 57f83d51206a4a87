"""Features of all of an entity's event tables together."""

from unittest import mock

import numpy as np
import pytest

from duckrt.features import activity
from duckrt.features.activity import compute_with_activity, list_activity_specs
from duckrt.features.calculator import RawFeatures
from duckrt.features.specs import FeatureSource, FeatureSpec, Statistic
from duckrt.graph.join_paths import JoinPath

# Statistic -> [rows, links]. The second row has no events on one link, and the third has none at all.
COMPONENT_VALUES = {
    Statistic.COUNT: [[1, 7], [0, 3], [0, 0]],
    Statistic.RECENCY: [[5, 2], [np.nan, 1], [np.nan, np.nan]],
    Statistic.TENURE: [[5, 9], [np.nan, 4], [np.nan, np.nan]],
}


def compute_components(specs):
    columns = [np.array(COMPONENT_VALUES[spec.statistic], np.float32)[:, spec.path.child_links[0]] for spec in specs]
    return RawFeatures(np.column_stack(columns), {}, {})


def test_activity_features_combine_their_components_and_keep_the_other_columns():
    recencies = [FeatureSpec(FeatureSource.EVENTS, JoinPath((), (link,)), Statistic.RECENCY) for link in (0, 1)]
    assert not list_activity_specs(recencies[:1], 0)
    specs = [recencies[0], *(spec for spec in list_activity_specs(recencies, 0) if not spec.window)]
    expected = [[5, 3, 2, 9, 7], [np.nan, 1, 1, 4, 3], [np.nan, 0, np.nan, np.nan, np.nan]]
    np.testing.assert_allclose(compute_with_activity(specs, compute_components).numbers, expected, rtol=1e-6)


@pytest.mark.slow
def test_a_stored_model_repeats_and_explains_activity_features(con):
    con.execute("CREATE TABLE users AS FROM range(150) AS _(id)")
    for table in ("posts", "comments"):
        con.execute(f"""
            CREATE TABLE {table} AS SELECT id AS user_id, DATE '2020-01-01' + day::INTEGER AS created_at
            FROM users, range(360) AS _(day)
            WHERE day < hash(id) % 700 AND hash(id || '{table}' || day) % 25 = 0""")
    arguments = "'users', 'count(posts.*) + count(comments.*) > 0', horizon := '30 days'"
    con.execute(f"CREATE TABLE model AS FROM rt_fit({arguments})")
    with mock.patch.object(activity, "_combine", wraps=activity._combine) as combine:
        predicted = dict(con.sql(f"SELECT id, probability FROM rt_predict({arguments}, fitted := 'model')").fetchall())
    assert combine.called
    explained = con.sql(
        f"SELECT id, probability, source_table FROM rt_explain({arguments}, fitted := 'model')"
    ).fetchall()
    assert {row[0]: row[1] for row in explained} == pytest.approx(predicted, abs=1e-4)
    assert {row[2] for row in explained} >= {"posts", "comments"}
