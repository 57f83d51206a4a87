"""Fixtures for a reduced copy of sql/shop.sql."""

from pathlib import Path

import duckdb
import pytest

import duckrt

SHOP_SQL = (Path(__file__).parents[2] / "sql" / "shop.sql").read_text().replace("range(1, 601)", "range(1, 141)")

# A label table, in another schema so that it is not context for queries on the shop.
LABEL_TABLE_SQL = """
CREATE SCHEMA other;
CREATE VIEW other.customers AS FROM main.customers;
CREATE VIEW other.orders AS FROM main.orders;
CREATE TABLE other.churn AS
SELECT c.id AS customer_id, t.taken_at, NOT EXISTS (
    FROM orders o WHERE o.customer_id = c.id AND ordered_at > taken_at AND ordered_at <= taken_at + INTERVAL 1 MONTH
) AS churned
FROM customers c, generate_series(TIMESTAMP '2023-10-01', TIMESTAMP '2024-07-01', INTERVAL 1 MONTH) AS t(taken_at)
WHERE signed_up_at <= taken_at;
"""


@pytest.fixture(scope="session")
def shop_script():
    return SHOP_SQL


@pytest.fixture(scope="module")
def store():
    """A shop of 140 customers, for read-only tests."""
    with duckdb.connect(config={"threads": 1}) as con:
        duckrt.register(con)
        con.execute(SHOP_SQL + LABEL_TABLE_SQL)
        yield con
