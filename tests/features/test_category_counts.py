"""Wide categories are encoded from all the known labels, not only from the training sample."""

from unittest import mock

import numpy as np
import pytest

pytestmark = pytest.mark.slow

CATEGORY_COUNT = 300
ROW_COUNT = 15_000
QUERY_ROW_COUNT = 300


@pytest.fixture(autouse=True)
def limit_train_rows():
    """A sample then holds two labels of each category, out of fifty."""
    with mock.patch("duckrt.tasks.task.MAX_TRAIN_ROWS", 600):
        yield


def create_sales(con, label_sql):
    con.execute(f"""
        CREATE MACRO draw(key) AS hash(key) % 1000 / 1000;
        CREATE TABLE shops AS SELECT id, 'town ' || id % {CATEGORY_COUNT} AS town FROM range({ROW_COUNT}) AS _(id);
        CREATE TABLE sales AS
        SELECT id, id AS shop_id, TIMESTAMP '2020-01-01' + to_hours(id) AS sold_at, brand,
               CASE WHEN id < {ROW_COUNT - QUERY_ROW_COUNT} THEN {label_sql} END AS outcome
        FROM (SELECT *, 'brand ' || hash(id) % {CATEGORY_COUNT} AS brand FROM shops)""")


def correlate_with_effect(con, call_sql, column, category):
    result = con.sql(f"""
        SELECT {column} AS score, draw({category}) AS effect
        FROM {call_sql} AS result JOIN sales USING (id) JOIN shops ON shops.id = shop_id""").fetchnumpy()
    return np.corrcoef(result["score"], result["effect"])[0, 1]


def test_a_binary_fill_in_reads_every_label_of_a_category_and_stores_the_result(con):
    create_sales(con, "draw(id || 'luck') < draw(brand)")
    con.execute("CREATE TABLE model AS FROM rt_fit('sales', 'outcome')")
    call_sql = "rt_predict('sales', 'outcome', fitted := 'model')"
    assert correlate_with_effect(con, call_sql, "probability", "brand") > 0.9


def test_a_numeric_fill_in_reads_every_label_of_a_parents_category(con):
    create_sales(con, "1e6 + draw(town) + 2 * draw(id || 'luck')")
    call_sql = "rt_predict('sales', 'outcome', links := ['sales.shop_id -> shops.id'])"
    assert correlate_with_effect(con, call_sql, "prediction", "town") > 0.85


def test_labels_after_the_anchor_are_not_counted(con):
    create_sales(con, "draw(id || 'luck') < draw(brand)")
    query = "SELECT id, probability FROM rt_predict('sales', 'outcome', anchor := '2021-01-01', rows := 'id = 7')"
    expected = con.sql(query).fetchall()
    con.execute("DELETE FROM sales WHERE sold_at > '2021-01-01'; UPDATE sales SET outcome = NOT outcome WHERE id = 7")
    assert con.sql(query).fetchall() == expected


def test_a_multiclass_fill_in_reads_every_label_of_a_category(con):
    create_sales(con, "CASE WHEN draw(id || 'luck') < draw(brand) THEN 'kept' ELSE 'reason ' || id % 2 END")
    assert correlate_with_effect(con, "rt_predict('sales', 'outcome')", "probabilities['kept']", "brand") > 0.85
