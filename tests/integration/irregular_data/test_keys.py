"""Unusual keys, links and names. Naming conventions are tested in tests/schema."""

import pytest

pytestmark = pytest.mark.slow

HORIZON = "horizon := '30 days'"


def test_composite_key_parts_are_not_concatenated(empty_db):
    empty_db.execute("""
        CREATE TABLE customers (shop INTEGER, id INTEGER, PRIMARY KEY (shop, id));
        INSERT INTO customers VALUES (1, 23), (12, 3), (1, 3), (12, 23);
        CREATE TABLE orders (shop INTEGER, buyer INTEGER, placed_at DATE,
                             FOREIGN KEY (shop, buyer) REFERENCES customers);
        INSERT INTO orders SELECT 1, 23, DATE '2023-01-01' + n::INTEGER FROM range(520) AS _(n)
    """)
    rows = empty_db.predict(f"'customers', 'count(orders.*)', {HORIZON}")
    counts = {(row["shop"], row["id"]): row["median"] for row in rows}
    assert counts.pop((1, 23)) > 20
    assert len(counts) == 3
    assert max(counts.values()) < 5


@pytest.mark.parametrize(
    "key_template",
    [
        "md5(<>::VARCHAR)::UUID",
        "repeat('0', (<> % 3)::INTEGER) || (<> // 3)",
        "9007199254740990 + <>",
        "170141183460469231731687303715884100000 + <>::HUGEINT",
    ],
)
def test_labels_preserve_key_values(shop_db, key_template):
    shop_db.execute(f"""
        CREATE OR REPLACE TABLE customers AS SELECT * REPLACE ({key_template.replace("<>", "id")} AS id) FROM customers;
        CREATE OR REPLACE TABLE orders AS SELECT * REPLACE ({key_template.replace("<>", "customer_id")} AS customer_id)
        FROM orders
    """)
    labels = shop_db.call_function("rt_labels", f"'customers', 'count(orders.*)', '2024-06-01', {HORIZON}")
    actual = {(row["id"], row["label"]) for row in labels if str(row["as_of"]).startswith("2024-05-02")}
    expected_sql = """SELECT c.id, count(o.id) FILTER (ordered_at > '2024-05-02' AND ordered_at <= '2024-06-01')
                FROM customers c LEFT JOIN orders o ON customer_id = c.id GROUP BY 1"""
    assert actual == set(shop_db.fetch_rows(expected_sql))


def test_context_supports_uuid_event_keys(shop_db):
    shop_db.execute(
        "ALTER TABLE orders ALTER id TYPE UUID USING md5(id::VARCHAR); CREATE VIEW stg_orders AS FROM orders"
    )
    keys = {
        cell["source_key"]
        for cell in shop_db.fetch_context(extra_arguments="rows := 'id = 1'")
        if cell["source_table"] == "orders"
    }
    assert {None} < keys <= {None, *(key for (key,) in shop_db.fetch_rows("SELECT id::VARCHAR FROM orders"))}


def test_orphan_rows_are_reported(shop_db):
    shop_db.execute("UPDATE orders SET customer_id = 1000 + id WHERE id % 20 = 0")
    assert len(shop_db.predict_by_key()) == 60
    assert "23 of 464 rows have no parent along orders.customer_id" in shop_db.fetch_notices()
    shop_db.execute("UPDATE orders SET customer_id = 1000 + id")
    assert "orders.customer_id -> customers.id" in shop_db.capture_error()


def test_masked_target_does_not_leak_through_link_cycle(shop_db):
    shop_db.execute("""
        ALTER TABLE customers ADD referred_by BIGINT; ALTER TABLE customers ADD worth DOUBLE;
        UPDATE customers SET worth = id % 7,
            referred_by = CASE id WHEN 1 THEN 2 WHEN 2 THEN 1 WHEN 3 THEN 3 ELSE id - 1 END
    """)
    for customer_id in (1, 3):
        query = f"'customers', 'worth', '2024-06-01', rows := 'id = {customer_id}'"
        expected = shop_db.predict(query)
        shop_db.execute(f"UPDATE customers SET worth = 1e6 WHERE id = {customer_id}")
        assert shop_db.predict(query) == expected


def test_prediction_uses_features_across_junction_table(empty_db):
    empty_db.execute("""
        CREATE TABLE products AS SELECT id, (hash(id) % 100)::DOUBLE AS price FROM range(2000) AS _(id);
        CREATE TABLE wishlist AS SELECT n // 3 AS customer_id, (hash(n, 1) % 2000)::BIGINT AS product_id
        FROM range(1200) _(n);
        CREATE TABLE customers AS SELECT customer_id AS id, avg(price) > 50 AS splurges
        FROM wishlist JOIN products ON id = product_id GROUP BY 1
    """)
    expected = dict(empty_db.fetch_rows("FROM customers WHERE id < 100"))
    empty_db.execute("UPDATE customers SET splurges = NULL WHERE id < 100")
    predictions = empty_db.predict_by_key("'customers', 'splurges'", column="prediction")
    assert sum(predictions[key] == value for key, value in expected.items()) >= 85


def test_via_distinguishes_two_links_to_one_parent(shop_db):
    shop_db.execute("""
        CREATE TABLE transfers AS
        SELECT customer_id AS sender_id, 1 + id % 60 AS receiver_id, amount, ordered_at AS sent_at
        FROM orders; DROP TABLE orders
    """)
    query = f"'customers', 'count(transfers.*)', '2024-06-01', {HORIZON}"
    assert "via := ['transfers.receiver_id'] or via := ['transfers.sender_id']" in shop_db.capture_error(query)
    sent = shop_db.predict_by_key(query, "via := ['transfers.sender_id']", "median")
    received = shop_db.predict_by_key(query, "via := ['transfers.receiver_id']", "median")
    assert sent[1] > 2 * received[1]


def test_duplicate_key_error_shows_value(shop_db):
    shop_db.execute("INSERT INTO customers FROM customers WHERE id = 7")
    assert "more than one row has 7" in shop_db.capture_error()


def test_context_includes_one_to_one_table_and_all_parents(shop_db):
    dimensions = ["region", "channel", "agent", "store", "campaign", "carrier"]
    for dimension in dimensions:
        shop_db.execute(f"""
            CREATE TABLE {dimension}s AS SELECT id, id * 1.5 AS weight FROM range(1, 6) AS _(id);
            ALTER TABLE orders ADD {dimension}_id INTEGER;
            UPDATE orders SET {dimension}_id = 1 + hash(id, '{dimension}') % 5
        """)
    shop_db.execute("""
        CREATE TABLE profiles (customer_id BIGINT PRIMARY KEY, height DOUBLE);
        INSERT INTO profiles SELECT id, 150 + hash(id) % 40 FROM customers
    """)
    cells = shop_db.fetch_context("'orders', 'amount', rows := 'id = 400', cells := 1024")
    assert {"profiles", "products", *(f"{dimension}s" for dimension in dimensions)} <= {
        cell["source_table"] for cell in cells
    }


def test_predict_includes_inactive_entity_and_excludes_future_entity(shop_db):
    shop_db.execute("INSERT INTO customers VALUES (98, '2024-01-01', 'basic'), (99, '2024-06-02', 'basic')")
    assert set(shop_db.predict_by_key()) == {*range(1, 61), 98}


def test_quoted_names_resolve_case_insensitively(shop_db):
    expected = shop_db.call_function("rt_labels", f"'customers', 'sum(orders.amount)', '2024-06-01', {HORIZON}")
    shop_db.execute("""
        CREATE TABLE "it's" AS SELECT id AS "a""b", signed_up_at AS "größe", plan || ''');--' AS prediction
        FROM customers;
        CREATE TABLE "order" AS SELECT customer_id AS "from", ordered_at AS as_of, amount AS "Unit Price" FROM orders;
        DROP TABLE customers; DROP TABLE orders
    """)
    query = f"""'IT''S', 'sum("ORDER"."unit price")', '2024-06-01', {HORIZON},
        links := ['order.from -> it''s.a"b'], times := ['it''s.größe', 'Order.AS_OF']"""
    actual = shop_db.call_function("rt_labels", query)
    assert sorted(tuple(row.values()) for row in actual) == sorted(tuple(row.values()) for row in expected)
    assert set(shop_db.predict_by_key(query, column="prediction")) == set(range(1, 61))
    predictions = shop_db.predict_by_key(
        """'it''s', 'Prediction', keys := ['it''s.a"b'], rows := '"a""b" > 58'""", column="prediction"
    )
    assert len(predictions) == 2 and all(prediction.endswith("');--") for prediction in predictions.values())


def test_temp_table_shadows_table_but_cte_does_not(shop_db):
    expected = shop_db.predict_by_key()
    call = f"rt_predict('customers', 'count(orders.*) = 0', '2024-06-01', {HORIZON})"
    shadowing_ctes = "WITH customers AS (SELECT 1 AS id), orders AS (FROM main.orders LIMIT 3)"
    assert dict(shop_db.fetch_rows(f"{shadowing_ctes} SELECT id, probability FROM {call}")) == expected
    shop_db.execute("CREATE TEMP TABLE customers AS FROM customers WHERE id <= 40")
    assert len(shop_db.predict_by_key()) == 40


def test_high_degree_entity_fits_small_memory_limit(shop_db):
    shop_db.execute("""
        INSERT INTO orders
        SELECT 1000 + n, 1, 1 + n % 8, TIMESTAMP '2023-11-01' + to_seconds(n * 180), n % 100 FROM range(110000) AS _(n);
        SET memory_limit = '200MB'
    """)
    scores = shop_db.predict_by_key()
    assert len(scores) == 60 and scores[1] < 0.5
