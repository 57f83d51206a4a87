"""The three query types and their arguments, through the SQL functions."""

from datetime import datetime

import numpy as np
import pytest
from sklearn.metrics import roc_auc_score

WINDOW = "'2024-05-01', horizon := '30 days'"
CHURN = f"'customers', 'count(orders.*) = 0', {WINDOW}"
OUTCOMES_SQL = """
    SELECT c.id, count(o.id) AS orders, coalesce(sum(price * qty), 0)::DOUBLE AS spend FROM customers c
    LEFT JOIN orders o ON customer_id = c.id AND ordered_at > '2024-05-01' AND ordered_at <= '2024-05-31' GROUP BY 1"""


def fetch_columns(con, sql):
    return con.sql(sql).fetchnumpy()


@pytest.mark.parametrize("head", ["auto", "none"])
@pytest.mark.slow
def test_binary_forecast_is_accurate_and_calibrated(shop, head):
    actual = fetch_columns(shop, f"FROM rt_predict({CHURN}, head := '{head}') JOIN ({OUTCOMES_SQL}) USING (id)")
    assert list(actual)[:4] == ["id", "as_of", "prediction", "probability"]
    assert [(len(actual["id"]),)] == shop.sql(
        "SELECT count(*) FROM customers WHERE signed_up_at <= '2024-05-01'"
    ).fetchall()
    assert roc_auc_score(actual["orders"] == 0, actual["probability"]) > 0.92
    assert actual["probability"].mean() == pytest.approx((actual["orders"] == 0).mean(), abs=0.05)
    assert (actual["prediction"] == (actual["probability"] >= 0.5)).all()


@pytest.mark.slow
def test_regression_forecast_beats_a_constant_and_matches_the_total(shop):
    call = f"rt_predict('customers', 'sum(orders.price * orders.qty)', {WINDOW})"
    actual = fetch_columns(shop, f"FROM {call} JOIN ({OUTCOMES_SQL}) USING (id)")
    spend = actual["spend"]
    assert np.abs(actual["median"] - spend).mean() < 0.75 * np.abs(np.median(spend) - spend).mean()
    assert actual["prediction"].sum() == pytest.approx(spend.sum(), rel=0.15)
    assert ((actual["lower"] <= spend) & (spend <= actual["upper"])).mean() > 0.75
    assert (actual["lower"] >= 0).all()


def test_aggregate_filter_reads_a_table_two_links_away(shop):
    target = "count(orders.*) FILTER (products.category = ''toys'')"
    actual = shop.sql(f"SELECT sum(label) FROM rt_labels('customers', '{target}', {WINDOW}) WHERE as_of = '2024-04-01'")
    expected = shop.sql("""
        SELECT count(*) FROM orders JOIN products p ON p.id = product_id JOIN customers c ON c.id = customer_id
        WHERE category = 'toys' AND ordered_at > '2024-04-01' AND ordered_at <= '2024-05-01'
          AND signed_up_at <= '2024-04-01'""")
    assert actual.fetchall() == expected.fetchall()


@pytest.mark.slow
def test_fill_in_predicts_null_values_from_a_parent(shop):
    shop.execute("CREATE TABLE truth AS FROM orders WHERE id > (SELECT max(id) - 150 FROM orders)")
    shop.execute("UPDATE orders SET price = NULL WHERE id IN (SELECT id FROM truth)")
    actual = fetch_columns(shop, "FROM rt_predict('orders', 'price', exclude := ['truth']) FULL JOIN truth USING (id)")
    price = actual["price"].astype(float)
    assert len(price) == 150 and (actual["as_of"] == actual["ordered_at"]).all()
    assert np.abs(actual["median"] - price).mean() < 0.15 * np.abs(np.median(price) - price).mean()


@pytest.mark.slow
def test_label_table_predicts_its_null_labels(shop):
    shop.execute("""
        CREATE TABLE churn AS SELECT c.id AS customer_id, day, CASE WHEN day < '2024-05-01' THEN NOT EXISTS (
            FROM orders WHERE customer_id = c.id AND ordered_at > day AND ordered_at <= day + INTERVAL 30 DAY
        ) END AS churned
        FROM customers c, (SELECT TIMESTAMP '2024-05-01' - to_days(30 * i::INTEGER) AS day FROM range(9) _(i))
        WHERE signed_up_at <= day""")
    call = "rt_predict('churn', 'churned', horizon := '30 days')"
    actual = fetch_columns(shop, f"FROM {call} JOIN ({OUTCOMES_SQL}) ON id = customer_id")
    assert list(actual)[:5] == ["customer_id", "day", "as_of", "prediction", "probability"]
    assert roc_auc_score(actual["orders"] == 0, actual["probability"]) > 0.92


@pytest.mark.slow
def test_active_selects_entities_with_recent_events(shop):
    actual = shop.sql(f"SELECT id FROM rt_predict({CHURN}, active := '14 days') ORDER BY id")
    expected = shop.sql("""SELECT DISTINCT customer_id FROM orders
        WHERE ordered_at > '2024-04-17' AND ordered_at <= '2024-05-01' ORDER BY 1""")
    assert actual.fetchall() == expected.fetchall()


@pytest.mark.slow
def test_anchor_defaults_to_the_latest_event(shop):
    actual = shop.sql(
        "SELECT as_of FROM rt_predict('customers', 'count(orders.*)', horizon := '90 days', rows := 'id = 1')"
    )
    assert actual.fetchall() == shop.sql("SELECT max(ordered_at) FROM orders").fetchall()


@pytest.mark.slow
def test_variables_set_defaults_but_not_the_query_type(shop):
    expected = shop.sql(f"FROM rt_predict({CHURN}, rows := 'id < 9', seed := 5)").fetchall()
    shop.execute("SET VARIABLE rt_horizon = '30 days'; SET VARIABLE rt_rows = 'id < 9'; SET VARIABLE rt_seed = 5")
    assert shop.sql("FROM rt_predict('customers', 'count(orders.*) = 0', '2024-05-01')").fetchall() == expected
    assert len(shop.sql("FROM rt_predict('products', 'price')").fetchall()) == 8


def test_predict_returns_no_rows_and_a_notice_without_query_rows(shop):
    assert shop.sql("FROM rt_predict('products', 'price')").fetchall() == []
    assert "rows :=" in shop.sql("FROM rt_notices()").fetchall()[0][0]


@pytest.mark.slow
def test_anchor_list_equals_one_call_per_anchor(shop):
    call = "FROM rt_predict('customers', 'count(orders.*)', {}, horizon := '60 days', rows := 'id < 30')"
    anchors = ["DATE '2023-08-01'", "DATE '2023-09-01'", "DATE '2023-10-01'"]
    expected = [row for anchor in anchors for row in shop.sql(call.format(anchor)).fetchall()]
    assert shop.sql(call.format(f"[{', '.join(anchors)}]")).fetchall() == expected


@pytest.mark.slow
def test_probability_defined_predicts_whether_any_event_occurs(shop):
    actual = fetch_columns(
        shop, f"FROM rt_predict('customers', 'min(orders.ordered_at)', {WINDOW}) JOIN ({OUTCOMES_SQL}) USING (id)"
    )
    assert roc_auc_score(actual["orders"] > 0, actual["probability_defined"]) > 0.92
    assert (actual["median"] >= np.datetime64("2024-05-01")).all() and (
        actual["median"] <= np.datetime64("2024-05-31")
    ).all()


@pytest.mark.slow
def test_context_respects_cells_tables_exclude_and_anchor(shop):
    ((top_customer_id,),) = shop.sql("SELECT mode(customer_id) FROM orders").fetchall()

    def fetch_context(options=""):
        return fetch_columns(shop, f"FROM rt_context({CHURN}, rows := 'id = {top_customer_id}'{options})")

    default = fetch_context()
    large = fetch_context(", cells := 256")
    assert len(default["tier"]) <= 64 < len(large["tier"]) <= 256
    assert set(large["source_table"]) == {"customers", "orders", "products"}
    assert large["source_time"].max() <= datetime(2024, 5, 1)
    assert "products" not in set(fetch_context(", cells := 256, tables := ['orders']")["source_table"])
    assert not any("plan" in (name or "") for name in fetch_context(", exclude := ['customers.plan']")["source_column"])


@pytest.mark.slow
def test_rt_sql_lists_the_sampler_and_returns_a_runnable_statement(shop):
    ((sql,),) = shop.sql(f"FROM rt_sql({CHURN}, rows := 'id < 5')").fetchall()
    assert "-- WITH RECURSIVE" in sql and "walk" in sql
    assert shop.sql(sql).fetchall() == shop.sql(f"FROM rt_predict({CHURN}, rows := 'id < 5')").fetchall()


def test_rt_labels_returns_one_row_per_list_item(shop):
    shop.execute("CREATE TABLE wishes AS SELECT id, [id % 3 + 1, 40] AS items FROM customers WHERE id < 3")
    labels = shop.sql("SELECT id, label FROM rt_labels('wishes', 'items')").fetchall()
    assert sorted(labels) == [(1, 2), (1, 40), (2, 3), (2, 40)]
