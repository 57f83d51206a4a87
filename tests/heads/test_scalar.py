"""The scalar estimator, through SQL: rare classes, raw cells, stale labels and noise columns."""

from unittest import mock

import numpy as np
import pytest
from sklearn.metrics import roc_auc_score

from benchmarks.datasets import raw_cell_tasks
from duckrt.encoding.extractor import FeatureExtractor

pytestmark = pytest.mark.slow


def limit_train_rows(row_count):
    return mock.patch("duckrt.tasks.task.MAX_TRAIN_ROWS", row_count)


@pytest.mark.parametrize("head", ["auto", "none"])
@pytest.mark.parametrize("minority_class", ["true", "false"])
def test_downsampling_preserves_the_minority_rate(con, head, minority_class):
    con.execute(f"""
        CREATE TABLE cards AS SELECT id, risk, hash(id || 'noise') % 100 AS noise, CASE WHEN id >= 4000 THEN
            (hash(id || 'luck') % 10000 < 8 * risk ** 3 / 10000) = {minority_class} END AS stolen
        FROM (SELECT id, hash(id) % 100 AS risk FROM range(44000) AS _(id))""")
    with limit_train_rows(2000):
        result = con.sql(f"FROM rt_predict('cards', 'stolen', head := '{head}') JOIN cards USING (id)").fetchnumpy()
    probabilities = np.abs(result["probability"] - (minority_class == "false"))
    expected = 8 * result["risk"] ** 3.0 / 1e8
    assert probabilities.mean() == pytest.approx(expected.mean(), rel=0.25)
    assert np.corrcoef(probabilities, expected)[0, 1] > 0.93


@pytest.mark.parametrize("failures_per_600", [0, 40])
def test_downsampling_finds_a_class_that_a_uniform_sample_would_miss(con, failures_per_600):
    con.execute(f"""
        CREATE TABLE parts AS SELECT id, hash(id) % 100 AS wear,
            CASE WHEN id >= 1000 THEN wear = 99 AND hash(id || 'luck') % 600 < {failures_per_600} END AS broke
        FROM range(61000) AS _(id)""")
    with limit_train_rows(500):
        result = con.sql("FROM rt_predict('parts', 'broke') JOIN parts USING (id)").fetchnumpy()
    probabilities = result["probability"]
    assert probabilities.mean() < 0.003
    if failures_per_600:
        assert roc_auc_score(result["wear"] == 99, probabilities) > 0.98
    else:
        assert np.ptp(probabilities) == 0


def test_rt_explain_applies_the_same_logit_offset_as_rt_predict(con):
    con.execute("""
        CREATE TABLE cards AS SELECT id, hash(id) % 100 AS risk,
            CASE WHEN id >= 50 THEN hash(id || 'luck') % 1000 < risk END AS stolen
        FROM range(20000) AS _(id)""")
    with limit_train_rows(2000):
        explained = dict(con.sql("SELECT id, probability FROM rt_explain('cards', 'stolen')").fetchall())
        predicted = dict(con.sql("SELECT id, probability FROM rt_predict('cards', 'stolen')").fetchall())
    assert len(predicted) == 50
    assert explained == pytest.approx(predicted, abs=1e-4)


def test_transformer_beats_trees_on_a_signal_that_no_aggregate_holds(con):
    con.execute(raw_cell_tasks.DATABASE)
    table, arguments, _ = raw_cell_tasks.TASKS[1]
    sql = f"SELECT method, value FROM rt_evaluate('{table}', {arguments}) WHERE metric = 'mae'"
    errors = dict(con.sql(sql).fetchall())
    assert max(errors["duckrt"], errors["transformer"]) < 0.7 * errors["trees"]


def test_estimator_discounts_stale_labels(con):
    """A sensor's level changes every 40 days, so its last label is exact while current and uninformative later."""
    con.execute("""
        CREATE TABLE sensors AS FROM range(20) AS _(id);
        CREATE TABLE truth AS SELECT *, level + hash(id) % 30 AS gauge FROM (
            SELECT id, id % 20 AS sensor_id, TIMESTAMP '2020-01-01' + to_days(id // 20) AS read_at,
                (hash(id % 20 || '/' || (id // 20 + id % 20 * 2) // 40) % 100)::DOUBLE AS level
            FROM range(10000) AS _(id));
        CREATE TABLE readings AS SELECT * REPLACE (CASE WHEN id < 8000 THEN level END AS level) FROM truth""")
    call = "rt_predict('readings', 'level', tables := ['sensors'])"
    (error,) = con.execute(
        f"SELECT avg(abs(median - level)) FROM {call} JOIN truth USING (id) WHERE id > 9000"
    ).fetchone()
    assert error < 10


@pytest.mark.parametrize("row_count", [1000, 5000])
def test_estimator_finds_one_informative_column_among_100(con, row_count):
    columns = ", ".join(f"hash(id || '{index}') % 1000 AS x{index}" for index in range(100))
    con.execute(f"""
        CREATE TABLE cases AS SELECT *, CASE WHEN id % 4 > 0 THEN 100 * (x7 > 780)::INTEGER + hash(id) % 30 END AS y
        FROM (SELECT id, {columns} FROM range({row_count}) AS _(id))""")
    sql = "SELECT avg(median) FROM rt_predict('cases', 'y') JOIN cases USING (id) WHERE x7 > 820"
    (median,) = con.execute(sql).fetchone()
    assert median == pytest.approx(115, abs=8)


@pytest.mark.parametrize(
    ("amount_sql", "expected_row_counts"), [("sin(a / 12) * (b - 50)", [1000, 4000]), ("hash(id, 3) % 100", [1000])]
)
def test_training_sample_grows_only_where_more_labels_help(con, amount_sql, expected_row_counts):
    con.execute(f"""
        CREATE TABLE items AS SELECT *, CASE WHEN id >= 20 THEN {amount_sql} END AS amount
        FROM (SELECT id, hash(id || 'a') % 100 * 1.0 AS a, hash(id || 'b') % 100 * 1.0 AS b FROM range(5000) _(id))""")
    with limit_train_rows(1000), mock.patch.object(FeatureExtractor, "fit", wraps=FeatureExtractor.fit) as fit:
        assert len(con.sql("FROM rt_predict('items', 'amount')").fetchall()) == 20
    assert [len(call.args[1].train_rows) for call in fit.call_args_list] == expected_row_counts


@pytest.mark.parametrize(("anchor_day", "expected_age"), [(100, 0), (104, 0), (108, 10), (120, 20)])
def test_training_rows_see_labels_as_old_as_those_at_the_anchor(con, anchor_day, expected_age):
    con.execute(f"""
        CREATE TABLE users AS FROM range(5) _(id);
        CREATE TABLE visits AS SELECT id AS user_id, TIMESTAMP '2020-01-01' + to_days(day) AS seen_at,
            CASE WHEN day < 100 THEN hash(id, day) % 2 = 0 END AS returned
        FROM users, (FROM range(0, 100, 10) UNION ALL SELECT {anchor_day}) _(day)""")
    anchor = np.datetime64("2020-01-01") + anchor_day
    with mock.patch.object(FeatureExtractor, "fit", wraps=FeatureExtractor.fit) as fit:
        con.sql(f"FROM rt_predict('visits', 'returned', anchor := '{anchor}', horizon := '10 days')").fetchall()
    last_row = fit.call_args.args[1].train_rows[-1:]  # of day 90, by which nine windows have closed
    assert last_row.visible_label_count == 5 * (9 - expected_age // 10)
