"""Results and notices are bit-identical at every thread count."""

import duckdb
import pytest

import duckrt
from duckrt.pipeline import predict

pytestmark = pytest.mark.slow

SHOP_SQL = """
CREATE TABLE customers AS
SELECT i AS id, hash(i, 'age') % 50 / 7 AS age,
    CASE WHEN i % 2 = 0 THEN DATE '2024-01-10' + (hash(i, 'end') % 140)::INTEGER END AS ended_on
FROM range(40) _(i);
CREATE TABLE orders AS
SELECT i AS id, (hash(i, 'who') % 41)::BIGINT AS customer_id,
    ['a', 'b', 'c'][1 + (hash(i, 'kind') % 3)::INTEGER] AS kind,
    hash(i, 'paid') % 100 / 3 AS amount, DATE '2024-01-01' + (i // 2)::INTEGER AS ordered_on
FROM range(300) _(i);
SET VARIABLE rt_infer = false;
SET VARIABLE rt_keys = ['customers.id', 'orders.id'];
SET VARIABLE rt_links = ['orders.customer_id -> customers.id'];
SET VARIABLE rt_times = ['orders.ordered_on']"""
FORECAST = "'2024-05-28', horizon := '20 days'"
CHURN = f"'customers', 'count(orders.*) = 0', {FORECAST}"
CALLS = {
    "backfill": "rt_predict('customers', 'count(orders.*)', ['2024-05-01', '2024-05-20'], horizon := '20 days')",
    "nullable steps": f"rt_predict('customers', 'avg(orders.amount)', {FORECAST}, steps := 2)",
    "classes": f"rt_predict('customers', 'mode(orders.kind)', {FORECAST})",
    "ranking": f"rt_predict('customers', 'list(orders.kind)', {FORECAST})",
    "time_until": f"rt_predict('customers', 'time_until(customers.ended_on)', {FORECAST}, steps := 2)",
    "held-out folds": "rt_predict('customers', 'age', rows := 'id < 4')",
    "timed fill-in": "rt_predict('orders', 'amount > 9', rows := 'id IN (150, 299)')",
    "backtest": f"rt_evaluate({CHURN}, folds := 2)",
    "explanation": f"rt_explain({CHURN})",
    "stored model": f"rt_fit({CHURN})",
}


@pytest.fixture(scope="module")
def connection():
    with duckdb.connect() as con:
        duckrt.register(con)
        yield con.execute(SHOP_SQL)


def fetch_result(con, call, thread_count):
    con.execute(f"SET threads = {thread_count}")
    rows = con.execute(f"FROM {call}").fetchall()
    assert rows
    # `repr` distinguishes every float, and makes NaN equal to itself.
    return repr(rows), con.execute("FROM rt_notices()").fetchall()


@pytest.mark.parametrize("name", CALLS)
def test_result_is_identical_at_every_thread_count(connection, monkeypatch, name):
    monkeypatch.setattr(predict, "MAX_CELLS_PER_BATCH", 1500)
    assert fetch_result(connection, CALLS[name], 4) == fetch_result(connection, CALLS[name], 1)
