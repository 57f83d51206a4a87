"""The guide's examples, on a real SQLite file and a real PostgreSQL server. Each needs its extension installed.

To include PostgreSQL, set PGHOST (and PGPORT and PGUSER) to a scratch server with an empty database `shop`, and set
DUCKRT_TEST_POSTGRES=1. The test creates and drops tables there.
"""

import os
import re
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow

GUIDE = Path(__file__).parents[2] / "docs/guides/other-databases.md"
TABLE_NAMES = ("customers", "products", "orders")
# The foreign keys of `stock_counts` have names that inference would not match, and one reverses the key's order.
TABLES_SQL = """
CREATE TABLE customers (id INTEGER PRIMARY KEY, signed_up_at TIMESTAMP, plan VARCHAR, country VARCHAR);
CREATE TABLE products (id INTEGER PRIMARY KEY, name VARCHAR, category VARCHAR, price DECIMAL(8, 2));
CREATE TABLE orders (id INTEGER PRIMARY KEY, customer_id INTEGER REFERENCES CUSTOMERS,
    product_id INTEGER REFERENCES products (id), ordered_at TIMESTAMP, qty INTEGER, price DECIMAL(8, 2));
CREATE TABLE bins (aisle INTEGER, shelf INTEGER, PRIMARY KEY (aisle, shelf));
CREATE TABLE stock_counts (x INTEGER, y INTEGER, FOREIGN KEY (y, x) REFERENCES bins (aisle, shelf))"""
EXPECTED_LINKS = {
    ("customer_id", "customers.id"),
    ("product_id", "products.id"),
    ("x", "bins.shelf"),
    ("y", "bins.aisle"),
}


def require_extension(con, name):
    if not con.execute("FROM duckdb_extensions() WHERE installed AND extension_name = ?", [name]).fetchall():
        pytest.skip(f"DuckDB's {name} extension is not installed")


def copy_shop_rows(con):
    for table_name in TABLE_NAMES:
        con.execute(f"INSERT INTO writable.{table_name} FROM memory.main.{table_name}")


def check_guide_example(con, database_type):
    examples = re.findall(r"^```duckdb\n(.*?)^```", GUIDE.read_text(), re.M | re.S)
    result = con.execute(next(sql for sql in examples if f"TYPE {database_type}" in sql)).df()
    expected = con.execute("FROM rt_predict('customers', 'count(orders.*) = 0', horizon := '90 days')").df()
    assert result.sort_values("id")["probability"].tolist() == pytest.approx(
        expected.sort_values("id")["probability"].tolist(), abs=0.001
    )
    links = con.execute("USE shop; SELECT column_name, target FROM rt_schema(infer := false) WHERE role = 'link'")
    assert set(links.fetchall()) == EXPECTED_LINKS


def test_sqlite_gives_the_native_predictions_and_declares_links(shop, tmp_path, monkeypatch):
    require_extension(shop, "sqlite_scanner")
    monkeypatch.chdir(tmp_path)
    with closing(sqlite3.connect("shop.sqlite")) as database:
        database.executescript(f"{TABLES_SQL}; CREATE TABLE notes (not_unique INTEGER REFERENCES orders (qty))")
    shop.execute("ATTACH 'shop.sqlite' AS writable (TYPE sqlite)")
    copy_shop_rows(shop)
    shop.execute("DETACH writable")
    check_guide_example(shop, "sqlite")


@pytest.mark.skipif("DUCKRT_TEST_POSTGRES" not in os.environ, reason="needs a PostgreSQL server")
def test_postgres_gives_the_native_predictions_and_declares_links(shop):
    require_extension(shop, "postgres_scanner")
    shop.execute("ATTACH 'dbname=shop' AS writable (TYPE postgres)")
    for statement in TABLES_SQL.split(";"):
        shop.execute("CALL postgres_execute('writable', ?)", [statement])
    try:
        shop.execute("CALL postgres_clear_cache()")
        copy_shop_rows(shop)
        check_guide_example(shop, "postgres")
    finally:
        shop.execute("CALL postgres_execute('writable', 'DROP TABLE orders, customers, products, stock_counts, bins')")
