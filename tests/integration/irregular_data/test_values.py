"""Labels and values of every type, including extreme values."""

import duckdb
import pytest

pytestmark = pytest.mark.slow

HORIZON = "horizon := '30 days'"


@pytest.mark.parametrize(
    ("label", "minimum", "maximum"),
    [("false", 0, 0.1), ("NULL", 0, 1), ("if(id = 9, true, NULL)", 0, 1), ("id = 9", 0, 0.01)],
)
def test_nearly_constant_labels_give_bounded_probabilities(empty_db, label, minimum, maximum):
    empty_db.execute(f"""
        CREATE TABLE things AS SELECT id, hash(id) % 10 AS size, if(id < 3, NULL, {label})::BOOLEAN AS broken
        FROM range({5003 if maximum < 0.1 else 100}) AS _(id)
    """)
    query = "'things', 'broken', rows := 'id < 3'"
    if label == "NULL":
        assert "known" in empty_db.capture_error(query)
        return
    scores = empty_db.predict_by_key(query)
    assert len(scores) == 3
    assert all(minimum <= score <= maximum for score in scores.values())
    if label == "false":
        metrics = empty_db.call_function("rt_evaluate", "'things', 'broken'")
        assert {row["value"] for row in metrics if row["metric"] == "auroc"} == {None}


def test_regression_is_robust_to_zero_inflation_and_outliers(shop_db):
    shop_db.execute("""
        UPDATE orders SET amount = if(hash(id, 5) % 12 = 0 OR customer_id < 3, 50, 0);
        UPDATE orders SET amount = if(id = 100, 1e9, 'inf'::DOUBLE), customer_id = 60 WHERE id IN (100, 300)
    """)
    scores = shop_db.predict_by_key(f"'customers', 'sum(orders.amount)', '2024-06-01', {HORIZON}", column="prediction")
    inlier_scores = sorted(score for key, score in scores.items() if key != 60)
    assert len(set(inlier_scores)) > 10
    assert inlier_scores[0] >= 0
    assert inlier_scores[len(inlier_scores) // 2] < 100
    assert inlier_scores[-1] < 5000


def test_every_type_is_used_or_listed_as_skipped(shop_db):
    supported = {
        "e": "plan::ENUM('basic', 'premium')",
        "d": "(id % 7 / 3)::DECIMAL(30, 4)",
        "h": "(id % 5)::HUGEINT << 90",
        "i": "to_days((id % 9)::INTEGER)",
        "t": "TIME '01:00' + to_hours(id % 20)",
        "f": "if(id % 2, 'nan', id::VARCHAR)::FLOAT",
    }
    skipped = {
        "l": "[id]",
        "s": "{'a': id}",
        "b": "plan::BLOB",
        "m": "MAP {id: 1}",
        "bits": "id::BIT",
        "j": "[1, 2]::INT[2]",
    }
    columns = ", ".join(f"{sql} AS {name}" for name, sql in (supported | skipped | {"nothing": "NULL"}).items())
    shop_db.execute(f"CREATE OR REPLACE TABLE customers AS SELECT *, {columns} FROM customers")
    reported_as_skipped = {
        name for (name,) in shop_db.fetch_rows("SELECT column_name FROM rt_schema() WHERE role = 'skipped'")
    }
    assert reported_as_skipped - {"nothing"} == set(skipped)
    assert set(supported) <= {
        cell["source_column"] for cell in shop_db.fetch_context(extra_arguments="rows := 'id = 4', cells := 2048")
    }
    assert len(shop_db.predict_by_key()) == 60


@pytest.mark.parametrize(
    ("value", "extra_arguments"),
    [
        ("['low', 'mid', 'top'][n]", ""),
        ("['low', 'mid', 'top'][n]::ENUM('low', 'mid', 'top')", ""),
        ("n::TINYINT", ", kind := 'multiclass'"),
    ],
)
def test_predicted_classes_keep_target_type(empty_db, value, extra_arguments):
    empty_db.execute(f"""
        CREATE TABLE things AS SELECT id, n * 10 + hash(id) % 3 AS size, {value} AS grade
        FROM (SELECT id, 1 + id % 3 AS n FROM range(150) AS _(id))
    """)
    correct_count_sql = f"""SELECT count(*) FILTER (prediction = grade AND typeof(prediction) = typeof(grade))
                FROM rt_predict('things', 'grade', rows := 'id = 0'{extra_arguments}) JOIN things USING (id)"""
    assert empty_db.fetch_rows(correct_count_sql) == [(1,)]


def test_multiclass_supports_500_classes(empty_db):
    empty_db.execute("""
        CREATE TABLE things AS SELECT id, 'maker ' || id % 500 AS maker, if(id < 5, NULL, 'c' || id % 500) AS grade
        FROM range(2500) AS _(id)
    """)
    rows = empty_db.predict("'things', 'grade'")
    assert [row["prediction"] for row in rows] == [f"c{row['id']}" for row in rows] and len(rows) == 5


@pytest.mark.parametrize("empty_table", ["orders", "customers", "products"])
def test_empty_table_fails_only_if_required(shop_db, empty_table):
    shop_db.execute(f"DELETE FROM {empty_table}")
    if empty_table == "products":
        assert len(shop_db.predict_by_key()) == 60
    else:
        with pytest.raises(duckdb.Error, match=f"duckrt: .*{empty_table}"):
            shop_db.predict_by_key()
