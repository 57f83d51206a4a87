"""rt_fit and `fitted`: a stored model repeats the direct predictions, or raises a clear error."""

from pathlib import Path

import duckdb
import pandas as pd
import pytest

import duckrt
from duckrt.heads.scalar import ScalarEstimator

SHOP = (Path(__file__).parents[2] / "sql" / "shop.sql").read_text()
pytestmark = pytest.mark.slow

CHURN = "'customers', 'count(orders.*) = 0', horizon := '60 days'"
ANCHOR = "anchor := '2024-06-01'"


def open_shop():
    con = duckdb.connect(config={"threads": 1})
    duckrt.register(con)
    con.execute(SHOP)
    return con


def predict(con, arguments):
    return con.execute(f"FROM rt_predict({arguments}) ORDER BY ALL").df()


def assert_predictions_equal(actual, expected):
    assert len(actual)
    pd.testing.assert_frame_equal(actual, expected, atol=1e-4, rtol=1e-4)


@pytest.fixture(scope="module")
def churn(tmp_path_factory):
    """The model as a Parquet file, and the direct predictions."""
    path = tmp_path_factory.mktemp("stored") / "churn.parquet"
    with open_shop() as con:
        con.execute(f"COPY (FROM rt_fit({CHURN}, {ANCHOR})) TO '{path}'")
        return path, predict(con, f"{CHURN}, {ANCHOR}")


@pytest.fixture
def db(churn):
    with open_shop() as con:
        con.execute(f"CREATE TABLE m AS FROM '{churn[0]}' ORDER BY hash(content)")
        yield con


def test_fitted_call_in_another_database_repeats_predictions_without_fitting(db, churn, monkeypatch):
    monkeypatch.delattr(ScalarEstimator, "fit")
    assert_predictions_equal(predict(db, f"{CHURN}, {ANCHOR}, fitted := 'm'"), churn[1])


def test_model_table_embeds_the_built_in_weights(db, churn, monkeypatch, tmp_path):
    monkeypatch.setattr("duckrt.model.sources.BASE_MODEL_DIRECTORY", tmp_path)
    assert_predictions_equal(predict(db, f"{CHURN}, {ANCHOR}, fitted := 'm'"), churn[1])


def test_fitted_call_ignores_new_tables_and_column_order(db, churn):
    db.execute("""
        CREATE TABLE a_scores (customer_id INTEGER REFERENCES customers (id), score DOUBLE);
        INSERT INTO a_scores SELECT id, id / 600 FROM customers;
        CREATE TABLE notes AS SELECT 1 AS n;
        CREATE TABLE moved AS SELECT qty * 2 AS extra, price, qty, * EXCLUDE (price, qty) FROM orders;
        DROP TABLE orders;
        ALTER TABLE moved RENAME TO orders;
    """)
    links = "links := ['orders.customer_id -> customers.id', 'orders.product_id -> products.id']"
    query = "'Customers', 'COUNT( Orders.* )=0', horizon := INTERVAL 60 DAY"
    assert_predictions_equal(predict(db, f"{query}, {ANCHOR}, {links}, fitted := 'm'"), churn[1])


def test_backfill_equals_its_single_calls(db):
    anchors = [f"2024-06-{day:02}" for day in range(1, 25, 2)]
    call = f"{CHURN}, rows := 'id < 9', fitted := 'm'"
    singles = pd.concat([predict(db, f"{call}, anchor := '{anchor}'") for anchor in anchors])
    singles = singles.sort_values(["id", "as_of"], ignore_index=True)
    assert_predictions_equal(predict(db, f"{call}, anchor := {anchors}"), singles)


@pytest.mark.parametrize(
    "arguments",
    [
        f"'customers', 'avg(orders.price)', horizon := '120 days', steps := 2, level := 0.5, {ANCHOR}",
        "'customers', 'plan = ''basic''', rows := 'id IN (1, 2, 300)', anchor := '2024-06-01'",
        "'orders', 'qty', rows := 'id IN (150, 900)'",
        f"'customers', 'last(orders.product_id)', horizon := '120 days', {ANCHOR}",
        f"'customers', 'list(orders.product_id)', horizon := '120 days', k := 3, among := 'id < 150', {ANCHOR}",
    ],
)
def test_fitted_call_equals_direct_call_for_every_task_and_query_type(db, arguments):
    db.execute(f"CREATE TEMP TABLE other AS FROM rt_fit({arguments})")
    assert_predictions_equal(predict(db, f"{arguments}, fitted := 'other'"), predict(db, arguments))


@pytest.mark.parametrize(
    ("change", "arguments", "message"),
    [
        ("", f"{CHURN}, anchor := '2024-05-01'", "had not closed until 2024-06-01"),
        ("", "'customers', 'count(orders.*) = 1', horizon := '60 days'", "another question: the target"),
        ("", "'customers', 'count(orders.*) = 0', horizon := '30 days'", "another question: the horizon"),
        ("", f"{CHURN}, active := '90 days'", "another question: active"),
        ("", f"{CHURN}, head := 'none'", "fitted with head := 'auto'"),
        ("", f"{CHURN}, exclude := ['products']", "table 'products' is missing"),
        ("ALTER TABLE orders DROP qty", CHURN, "orders.qty is missing"),
        ("ALTER TABLE orders ALTER qty TYPE VARCHAR", CHURN, "orders.qty was INTEGER, and is now VARCHAR"),
        ("DELETE FROM m WHERE part = 'weights' AND piece = 1", CHURN, "is damaged"),
        ("UPDATE m SET content = reverse(content) WHERE part = 'fits'", CHURN, "is damaged"),
        ("UPDATE m SET content = NULL WHERE part = 'about'", CHURN, "is damaged"),
        ("INSERT INTO m FROM m", CHURN, "is damaged"),
        ("DELETE FROM m", CHURN, "has no rows"),
        ("UPDATE m SET format = 99", CHURN, "in format 99"),
        ("ALTER TABLE m DROP piece", CHURN, "not a fitted model"),
        ("DROP TABLE m", CHURN, "no table 'm'"),
    ],
)
def test_fitted_call_rejects_a_mismatch_with_its_cause(db, change, arguments, message):
    db.execute(change or "SELECT 1")
    with pytest.raises(duckdb.Error, match=message):
        predict(db, f"{arguments}, fitted := 'm'")
