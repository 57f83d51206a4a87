import time

import duckdb
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import duckrt

EXPECTED_LINKS = {"orders.customer_id -> customers.id", "orders.product_id -> products.id"}
SCHEMA_ARGUMENTS = f"""infer := false, keys := ['orders.id'], links := {sorted(EXPECTED_LINKS)},
            times := ['orders.ordered_at', 'customers.signed_up_at']"""


@pytest.mark.slow
def test_inferred_schema_matches_given_schema(shop_db):
    assert shop_db.find_columns("link") == EXPECTED_LINKS
    assert shop_db.find_columns("key") == {"customers.id", "products.id", "orders.id"}
    assert all(note for *_, source, note, _ in shop_db.fetch_rows("FROM rt_schema()") if source == "inferred")
    assert shop_db.fetch_context() == shop_db.fetch_context(SCHEMA_ARGUMENTS)


@settings(max_examples=20, deadline=None, derandomize=True)
@given(
    noun=st.sampled_from([("company", "companies"), ("address", "addresses"), ("person", "people"), ("box", "boxes")]),
    is_plural=st.booleans(),
    prefix=st.sampled_from(["", "dim_", "stg_", "stg_crm__", "Dim"]),
    style=st.sampled_from(["{}_id", "{}ID", "{}Id", "{}id", "id_{}", "{} ID", "{}_key"]),
    has_generic_key=st.booleans(),
    sql_type=st.sampled_from(["INTEGER", "DOUBLE", "VARCHAR", "HUGEINT"]),
)
@pytest.mark.slow
def test_link_inference_handles_naming_conventions_and_types(noun, is_plural, prefix, style, has_generic_key, sql_type):
    parent = prefix + (noun[is_plural].title() if prefix == "Dim" else noun[is_plural])
    link = style.format(noun[0])
    key = "id" if has_generic_key else link
    with duckdb.connect(config={"threads": 1}) as con:
        duckrt.register(con)
        con.execute(f'CREATE TABLE "{parent}" AS SELECT range AS "{key}", 1.5 AS size FROM range(9)')
        con.execute(f'CREATE TABLE visits AS SELECT (range % 9)::{sql_type} AS "{link}", range % 3 AS n FROM range(40)')
        links = con.execute("SELECT column_name, target FROM rt_schema() WHERE role = 'link'").fetchall()
    assert links == [(link, f"{parent}.{key}")]


@pytest.mark.slow
def test_link_inference_finds_roles_and_self_references(shop_db):
    shop_db.execute("""
        ALTER TABLE customers ADD referred_by INTEGER; UPDATE customers SET referred_by = id // 3 WHERE id > 9;
        CREATE TABLE transfers AS SELECT 1 + range % 30 AS sender_id, 30 - range % 29 AS receiver_id,
            1 + range % 4 AS type_id, 1 + range % 8 AS store_id, 1 + range % 3 AS agent_id,
            DATE '2023-06-01' + range::INTEGER AS day FROM range(99)""")
    assert shop_db.find_columns("link") - EXPECTED_LINKS == {
        "customers.referred_by -> customers.id",
        "transfers.sender_id -> customers.id",
        "transfers.receiver_id -> customers.id",
    }
    with pytest.raises(duckdb.Error, match="via := .*receiver_id"):
        shop_db.fetch_context(target="count(transfers.*)")
    assert shop_db.fetch_context("via := ['transfers.sender_id']", target="count(transfers.*)")


def test_composite_key_is_inferred_and_returned(empty_db):
    empty_db.execute("""
        CREATE TABLE customers AS FROM (VALUES (1, 23), (12, 3), (1, 3), (12, 23)) AS _(shop, id);
        CREATE TABLE orders AS SELECT shop, id AS customer_id, DATE '2023-01-01' + (n * id)::INTEGER AS ordered_at
        FROM customers, range(120) AS _(n)""")
    assert empty_db.find_columns("link") == {"orders.shop -> customers.shop", "orders.customer_id -> customers.id"}
    assert {row[:2] for row in empty_db.fetch_context()} == {(1, 23), (12, 3), (1, 3), (12, 23)}


def test_label_table_is_identified_by_link_and_time(shop_db):
    shop_db.execute("""
        CREATE TABLE customer_labels AS SELECT id AS customer_id, DATE '2023-06-01' + 30 * n::INTEGER AS as_of_day,
            CASE WHEN n < 4 THEN hash(id, n) % 2 = 0 END AS churned FROM customers, range(5) AS _(n)""")
    result = shop_db.execute("FROM rt_context('customer_labels', 'churned', horizon := '30 days')")
    assert [column[0] for column in result.description[:2]] == ["customer_id", "as_of_day"]
    assert len({row[:2] for row in result.fetchall()}) == 30


@pytest.mark.slow
def test_orphan_rows_and_duplicate_keys_are_reported(shop_db):
    shop_db.execute("UPDATE orders SET customer_id = 999 WHERE id % 20 = 0")
    assert shop_db.fetch_context()
    assert "12 of 253 rows have no parent along orders.customer_id -> customers.id up to the" in shop_db.fetch_notices()
    shop_db.execute("INSERT INTO products SELECT * REPLACE (price + 1 AS price) FROM products WHERE id = 7")
    with pytest.raises(duckdb.Error, match="products.id is not unique: more than one row has 7"):
        shop_db.fetch_context()
    shop_db.execute("UPDATE orders SET customer_id = customer_id + 5000")
    with pytest.raises(duckdb.Error, match="No row of the link orders.customer_id -> customers.id"):
        shop_db.fetch_context()


def test_arguments_override_inference(shop_db):
    assert shop_db.find_columns("link", "links := ['not orders.product_id']") == {"orders.customer_id -> customers.id"}
    assert "orders.product_id -> customers.id" in shop_db.find_columns(
        "link", "links := ['orders.product_id -> customers.id']"
    )
    assert shop_db.find_columns("time", "times := ['not customers.signed_up_at']") == {"orders.ordered_at"}
    assert shop_db.find_columns("link", "infer := false") == set()


@pytest.mark.parametrize(
    "duplicates_sql",
    [
        "CREATE VIEW stg_orders AS SELECT id AS order_id, customer_id, ordered_at AS order_date FROM orders;"
        "CREATE VIEW stg_customers AS SELECT id AS customer_id, plan FROM customers",
        "CREATE TABLE orders__dbt_tmp AS FROM orders; CREATE TABLE customers__dbt_backup AS FROM customers",
        "CREATE TABLE keep_this AS FROM orders WHERE id < 200",
        "CREATE TABLE purchases AS FROM orders AS _(n, customer_id, item, bought_at, units, paid)",
    ],
)
@pytest.mark.slow
def test_duplicate_tables_do_not_change_context(shop_db, duplicates_sql):
    expected = shop_db.fetch_context()
    shop_db.execute(duplicates_sql)
    assert shop_db.fetch_context() == expected
    assert shop_db.find_columns("link") == EXPECTED_LINKS


def test_duplicate_detection_keeps_tables_named_in_query(shop_db):
    shop_db.execute("CREATE VIEW stg_orders AS FROM orders; CREATE VIEW stg_customers AS FROM customers")
    cells = shop_db.fetch_context(table="stg_customers", target="count(stg_orders.*)")
    assert {cell[2] for cell in cells} <= {"stg_customers", "stg_orders", "products"}


def test_duplicate_detection_keeps_child_with_repeated_rows(shop_db):
    shop_db.execute("CREATE TABLE lines AS SELECT id AS order_id, customer_id, ordered_at FROM orders, range(2)")
    assert "lines.order_id -> orders.id" in shop_db.find_columns("link")


@pytest.mark.slow
def test_named_tables_resolve_outside_current_schema(shop_db):
    expected = shop_db.fetch_context()
    shop_db.connection.register("frame", shop_db.execute("FROM orders").df())
    shop_db.execute("""
        CREATE SCHEMA other; CREATE TABLE other.products AS FROM products; DROP TABLE products; DROP TABLE orders;
        CREATE TEMP TABLE orders AS FROM frame""")
    link = "links := ['orders.product_id -> other.products.id']"
    assert shop_db.fetch_context(link) == expected
    shop_db.connection.register(
        "visits", pd.DataFrame({"customer_id": 1, "ts": pd.date_range("2023-06-01", periods=220)})
    )
    assert shop_db.fetch_context(target="count(visits.*)")


@pytest.mark.slow
def test_rows_after_anchor_do_not_change_context(shop_db):
    shop_db.execute("ALTER TABLE orders ADD prod_no INTEGER; UPDATE orders SET prod_no = 1 + id % 7")
    expected = shop_db.fetch_context()
    shop_db.execute("""
        INSERT INTO orders SELECT range % 5, range + 99, 77, '2030-01-01', 9, 1e9, range + 500 FROM range(2000)""")
    assert shop_db.fetch_context() == expected
    shop_db.execute("DELETE FROM orders WHERE ordered_at > '2024-01-01'")
    assert shop_db.fetch_context() == expected


@pytest.mark.slow
def test_unlinked_tables_are_not_read(shop_db):
    failing_select = "SELECT error('read')::INTEGER AS id, 'x' AS name, 1 AS tenant_id, DATE '2024-01-01' AS created_at"
    shop_db.execute(";".join(f"CREATE VIEW other_{index} AS {failing_select}" for index in range(500)))
    start_time = time.process_time()
    assert shop_db.find_columns("link") == EXPECTED_LINKS
    assert time.process_time() - start_time < 5
    assert shop_db.fetch_context()
