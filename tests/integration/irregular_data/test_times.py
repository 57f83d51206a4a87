"""Boundary cases of timestamps. General invariance tests are in tests/integration/test_invariance.py."""

from datetime import datetime

import pytest

pytestmark = pytest.mark.slow

HORIZON = "horizon := '30 days'"


def get_order_keys(cells):
    return {cell["source_key"] for cell in cells if cell["source_table"] == "orders"} - {None}


def test_event_at_anchor_is_history_and_not_outcome(shop_db):
    shop_db.execute("""
        INSERT INTO customers VALUES (99, '2023-09-01', 'basic');
        INSERT INTO orders SELECT 1001 + n, 99, 1, TIMESTAMP '2024-05-02' + to_microseconds(n), 10 ** (n + 1)
        FROM range(-1, 2) AS _(n)
    """)
    cells = shop_db.fetch_context(f"'customers', 'sum(orders.amount)', '2024-05-02', {HORIZON}, rows := 'id = 99'")
    assert get_order_keys(cells) == {"1000", "1001"}
    labels = shop_db.call_function("rt_labels", f"'customers', 'sum(orders.amount)', '2024-06-01', {HORIZON}")
    labels = {row["as_of"]: row["label"] for row in labels if row["id"] == 99 and row["label"]}
    assert labels == {datetime(2024, 4, 2): 11, datetime(2024, 5, 2): 100}


def test_date_is_visible_only_after_end_of_day(shop_db):
    shop_db.execute("""
        ALTER TABLE orders ALTER ordered_at TYPE DATE;
        INSERT INTO customers VALUES (99, '2023-09-01', 'basic');
        INSERT INTO orders VALUES (1000, 99, 1, '2024-05-31', 5), (1001, 99, 1, '2024-06-01', 5)
    """)
    cells = shop_db.fetch_context(f"'customers', 'count(orders.*)', '2024-06-01 09:00', {HORIZON}, rows := 'id = 99'")
    assert get_order_keys(cells) == {"1000"}


def test_stale_period_is_excluded_from_labels(shop_db):
    shop_db.execute("DELETE FROM orders WHERE ordered_at > '2024-05-25'")
    query = "'customers', 'count(orders.*) = 0', '2024-06-01', horizon := '7 days'"
    assert max(row["as_of"] for row in shop_db.call_function("rt_labels", query) if row["label"]) < datetime(
        2024, 5, 19
    )
    assert "The data is stale" in shop_db.fetch_notices()


@pytest.mark.parametrize("outlier_date", ["2099-01-01", "infinity", "0001-01-01"])
def test_outlier_date_does_not_change_default_anchor(shop_db, outlier_date):
    query = f"'customers', 'count(orders.*) = 0', {HORIZON}"
    (latest,) = shop_db.fetch_rows("SELECT max(ordered_at) FROM orders")[0]
    shop_db.execute(f"INSERT INTO orders VALUES (1000, 1, 1, '{outlier_date}', 5)")
    rows = shop_db.predict(query)
    assert {row["as_of"] for row in rows} == {latest}
    assert len({row["probability"] for row in rows}) > 10


def test_imputation_context_excludes_children_of_query_row(shop_db):
    shop_db.execute("""
        CREATE TABLE violations AS SELECT id * 3 + n AS id, id AS order_id, ordered_at AS found_at, amount AS fine
        FROM orders, range(2) AS _(n)
    """)
    cells = shop_db.fetch_context("'orders', 'amount', rows := 'id = 400', cells := 512")
    order_ids = {
        int(cell["source_key"]) // 3 for cell in cells if cell["source_table"] == "violations" and cell["source_key"]
    }
    assert order_ids
    assert 400 not in order_ids


def test_scores_are_invariant_to_timestamp_type_and_time_zone(shop_db):
    expected = shop_db.predict_by_key()
    for order_type, customer_type, time_zone, anchor in [
        ("TIMESTAMPTZ", "TIMESTAMP_S", "Asia/Kolkata", "'2024-06-01 02:00+02'"),
        ("TIMESTAMP_NS", "TIMESTAMPTZ", "US/Pacific", "TIMESTAMPTZ '2024-06-01 02:00+02'"),
    ]:
        shop_db.execute(f"""
            SET TimeZone = 'UTC';
            ALTER TABLE orders ALTER ordered_at TYPE {order_type};
            ALTER TABLE customers ALTER signed_up_at TYPE {customer_type};
            SET TimeZone = '{time_zone}'
        """)
        assert shop_db.predict_by_key(f"'customers', 'count(orders.*) = 0', {anchor}, {HORIZON}") == expected


def test_row_with_null_time_is_excluded_and_reported(shop_db):
    expected = shop_db.predict_by_key()
    shop_db.execute("INSERT INTO orders VALUES (1000, 1, 1, NULL, 5)")
    assert shop_db.predict_by_key() == expected
    assert "of 'orders' have no ordered_at" in shop_db.fetch_notices()


def test_future_date_is_equivalent_to_null(shop_db):
    shop_db.execute("""
        ALTER TABLE customers ADD cancelled_at TIMESTAMP;
        UPDATE customers SET cancelled_at = TIMESTAMP '2024-01-01' + to_days(id::INTEGER * 4) WHERE id % 3 = 0
    """)
    expected = shop_db.predict_by_key()
    assert "cancelled_at" not in shop_db.fetch_notices()
    shop_db.execute("UPDATE customers SET cancelled_at = NULL WHERE cancelled_at > '2024-06-01'")
    assert shop_db.predict_by_key() == expected


def test_leaky_aggregate_columns_do_not_change_scores(shop_db):
    expected = shop_db.predict_by_key()
    shop_db.execute("""
        CREATE OR REPLACE TABLE customers AS
        SELECT c.*, count(o.id) AS lifetime_orders, sum(amount) AS total_spend, max(ordered_at) AS last_order_at
        FROM customers c LEFT JOIN orders o ON customer_id = c.id GROUP BY ALL
    """)
    for _ in range(2):
        assert shop_db.predict_by_key() == expected
        assert all(name in shop_db.fetch_notices() for name in ("lifetime_orders", "total_spend", "last_order_at"))
        shop_db.execute("DELETE FROM orders WHERE ordered_at > '2024-06-01'")


@pytest.mark.parametrize(
    "view_sql",
    [
        "CREATE MACRO churn() AS TABLE FROM {call};"
        "CREATE VIEW risk AS SELECT id AS customer_id, probability AS p FROM churn()",
        "CREATE TEMP MACRO churn(who) AS (SELECT probability FROM {call} WHERE id = who);"
        "CREATE VIEW risk AS SELECT id AS customer_id, churn(id) AS p FROM customers",
    ],
)
def test_view_that_predicts_through_macro_is_not_read(shop_db, view_sql):
    shop_db.execute("""
        CREATE MACRO doubled(x) AS 2 * x;
        CREATE VIEW sizes AS SELECT id AS customer_id, doubled(id % 3) AS size FROM customers""")
    shop_db.execute(view_sql.format(call=f"rt_predict('customers', 'count(orders.*) = 0', {HORIZON})"))
    shop_db.execute("CREATE VIEW at_risk AS FROM risk WHERE p > 0.5")
    context_tables = {cell["source_table"] for cell in shop_db.fetch_context(extra_arguments="rows := 'id = 1'")}
    assert context_tables & {"sizes", "risk", "at_risk"} == {"sizes"}


@pytest.mark.parametrize("relation_type", ["TABLE", "VIEW"])
def test_earlier_prediction_results_do_not_change_scores(shop_db, relation_type):
    expected = shop_db.predict_by_key()
    shop_db.execute(f"""
        CREATE {relation_type} scores AS SELECT id AS customer_id, * EXCLUDE (id)
        FROM rt_predict('customers', 'count(orders.*) = 0', '2024-05-31', {HORIZON})
    """)
    if relation_type == "VIEW":
        shop_db.execute("CREATE VIEW at_risk AS SELECT customer_id FROM products, scores WHERE prediction AND id = 1")
    assert shop_db.predict_by_key() == expected
