"""Labels equal plain SQL on the caller's connection, whatever its settings, collations, macros and types."""

import random

import duckdb
import pytest

import duckrt

ORDERS_SQL = """
    CREATE TYPE priority_level AS ENUM ('low', 'medium', 'high');
    CREATE MACRO apply_discount(amount, rate := 0.2) AS amount * (1 - rate);
    CREATE TEMP MACRO halve(value) AS value / 2, (value, other) AS (value + other) / 2;
    CREATE TEMP MACRO is_morning(time) AS hour(time) < 12;
    CREATE TEMP MACRO is_paid(status) AS status = 'paid';
    CREATE TEMP MACRO total_revenue(quantity, price) AS sum(quantity * apply_discount(price));
    CREATE TEMP MACRO sum_shifted(value) AS list_sum(list_transform([1, 2], lambda item: item + value));
    CREATE TEMP MACRO gcd(a, b) AS a + b;
    CREATE TABLE customers (id BIGINT PRIMARY KEY);
    INSERT INTO customers FROM range(8);
    CREATE TABLE orders (
        id BIGINT PRIMARY KEY, customer_id BIGINT REFERENCES customers, ordered_at TIMESTAMPTZ,
        status VARCHAR {collation}, priority VARCHAR, quantity INTEGER, price {price_type});
    INSERT INTO orders SELECT i, hash(i) % 8, TIMESTAMPTZ '2023-01-01 00:00:00+00' + to_minutes(i * 1170),
        ['paid', 'PAID', 'páid', 'Open', 'zero'][1 + (hash(i, 1) % 5)::INTEGER], ['low', 'medium', 'high'][1 + i % 3],
        nullif(hash(i, 2) % 7, 0), (1 + hash(i, 3) % 50) * {price_scale}
    FROM range(200) _(i)"""
SETTINGS = {
    "TimeZone": ["UTC", "America/Los_Angeles", "Asia/Kathmandu"],
    "Calendar": ["gregorian", "gregorian", "hebrew"],
    "integer_division": ["false", "true"],
    "default_collation": ["", "", "nocase"],
    "default_order": ["ASC", "DESC"],
    "default_null_order": ["NULLS_LAST", "NULLS_FIRST"],
    "ieee_floating_point_ops": ["true", "false"],
}
COLLATIONS = ["", "COLLATE NOCASE", "COLLATE NOACCENT", "COLLATE NOCASE.NOACCENT", "COLLATE de"]
PRICES = [("DOUBLE", "0.37"), ("DOUBLE", "1e25"), ("DOUBLE", "1e-15"), ("DOUBLE", "1e-4"), ("DECIMAL(9, 2)", "0.37")]
NUMBERS = [
    "orders.price",
    "orders.quantity / 2",
    "halve(orders.quantity)",
    "halve(orders.quantity, orders.id) / 3",
    "apply_discount(orders.price, rate := 0.5)",
    "sum_shifted(orders.quantity)",
    "gcd(orders.quantity, 4)",
    "month(orders.ordered_at)",
    "epoch(orders.ordered_at::DATE) / 86400",
]
PREDICATES = [
    "true",
    "orders.status = 'paid'",
    "orders.status < 'p'",
    "orders.status IN ('paid', 'open')",
    "is_paid(orders.status)",
    "is_morning(orders.ordered_at)",
    "orders.ordered_at > '2023-03-20 01:00'",
    "orders.priority::priority_level >= 'medium'::priority_level",
]
TARGETS = [
    "coalesce(sum({number}) FILTER ({predicate}), 0)",
    "avg({number}) FILTER ({predicate})",
    "coalesce(sum(DISTINCT {number}), 0)",
    "halve(count(orders.id) FILTER ({predicate}), 1)",
    "count(DISTINCT orders.status) FILTER ({predicate}) / 2",
    "first({number} ORDER BY orders.quantity, orders.id)",
    "(max(orders.status) FILTER ({predicate}) = 'ZERO')::INTEGER",
    "list_sort(list(orders.id) FILTER ({predicate}))[1]",
    "coalesce(total_revenue(orders.quantity, orders.price), 0)",
]


def connect(script: str) -> duckdb.DuckDBPyConnection:
    con = duckdb.connect(config={"threads": 1})
    duckrt.register(con)
    con.execute(script)
    return con


def connect_to_orders(collation="", price_type="DOUBLE", price_scale="1"):
    return connect(ORDERS_SQL.format(collation=collation, price_type=price_type, price_scale=price_scale))


def assert_labels_equal_plain_sql(con, target, entity="customers", key="id", join="orders.customer_id = labels.id"):
    con.execute("CREATE OR REPLACE TEMP TABLE labels AS FROM rt_labels(?, ?, horizon := '30 days')", [entity, target])
    rows = con.execute(f"""
        SELECT any_value(label)::DOUBLE, ({target})::DOUBLE FROM labels LEFT JOIN orders
            ON {join} AND epoch(ordered_at) - epoch(as_of) BETWEEN 1e-7 AND 30 * 86400
        GROUP BY labels.{key}, as_of""").fetchall()
    assert rows
    assert [label for label, _ in rows] == pytest.approx([expected for _, expected in rows], rel=1e-8, abs=0), target


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(12))
def test_labels_equal_plain_sql_in_random_sessions(seed):
    rng = random.Random(seed)
    con = connect_to_orders(rng.choice(COLLATIONS), *rng.choice(PRICES))
    for name, values in SETTINGS.items():
        con.execute(f"SET {name} = ?", [rng.choice(values)])
    for template in rng.sample(TARGETS, 3):
        assert_labels_equal_plain_sql(
            con, template.format(number=rng.choice(NUMBERS), predicate=rng.choice(PREDICATES))
        )


@pytest.mark.parametrize(
    ("parent_collation", "child_collation", "default_collation"),
    [("COLLATE NOCASE", "", ""), ("", "COLLATE NOCASE", ""), ("", "", "nocase")],
)
def test_links_match_keys_by_their_collation(parent_collation, child_collation, default_collation):
    con = connect(f"""
        SET default_collation = '{default_collation}';
        CREATE TABLE customers (id VARCHAR {parent_collation});
        INSERT INTO customers SELECT 'key' || i FROM range(8) _(i);
        CREATE TABLE orders (id BIGINT, customer_id VARCHAR {child_collation}, ordered_at TIMESTAMP);
        INSERT INTO orders SELECT i, ['key', 'KEY', 'Key'][1 + i % 3] || hash(i) % 8,
            TIMESTAMP '2023-01-01' + to_minutes(i * 1170) FROM range(200) _(i)""")
    assert_labels_equal_plain_sql(con, "count(orders.id)")


def test_derived_entity_merges_keys_that_its_collation_equates():
    con = connect_to_orders("COLLATE NOCASE")
    assert_labels_equal_plain_sql(con, "count(orders.id)", "orders.(status)", "status", "orders.status = labels.status")
    assert con.execute("SELECT count(DISTINCT encode(status)) FROM labels").fetchall() == [(4,)]


def test_time_zone_expression_reads_dates_as_masked_at_the_anchor():
    con = connect_to_orders()
    con.execute("""
        ALTER TABLE orders ADD shipped_at TIMESTAMPTZ;
        UPDATE orders SET shipped_at = ordered_at + to_days((1 + id % 40)::INTEGER);
        SET TimeZone = 'Asia/Tokyo'""")
    query = """
        FROM rt_labels('customers', 'count(orders.*)', '2023-05-01', horizon := '30 days',
            among := 'count(orders.*) FILTER (' || ? || ') % 2 = 0') ORDER BY ALL"""
    expected = con.execute(query, ["orders.shipped_at IS NOT NULL"]).fetchall()
    assert con.execute(query, ["hour(orders.shipped_at) >= 0"]).fetchall() == expected


def test_fill_in_target_uses_macros_and_integer_division():
    con = connect_to_orders()
    con.execute("SET integer_division = true")
    labels = con.execute("SELECT id, label FROM rt_labels('orders', 'halve(quantity) + quantity / 2') ORDER BY id")
    assert (
        labels.fetchall()
        == con.execute(
            "SELECT id, halve(quantity) + quantity / 2 FROM orders WHERE quantity IS NOT NULL ORDER BY id"
        ).fetchall()
    )


def test_volatile_expressions_are_refused_by_name():
    con = connect_to_orders()
    con.execute("CREATE MACRO add_noise(value) AS value + random(); CREATE SEQUENCE numbers")
    predicates = {
        "current_date": "orders.ordered_at < current_date",
        "localtimestamp": "orders.ordered_at < localtimestamp",
        "ago": "orders.ordered_at < ago(INTERVAL 1 DAY)",
        "age": "age(orders.ordered_at) > INTERVAL 1 DAY",
        "uuidv7": "uuidv7() IS NOT NULL",
        "nextval": "nextval('numbers') > 1",
        "getvariable": "orders.id > getvariable('limit')",
        "random": "add_noise(orders.id) > 1",
    }
    for name, predicate in predicates.items():
        with pytest.raises(duckdb.Error, match=rf"duckrt: The target cannot (call|read) {name}\b"):
            con.execute(
                "FROM rt_labels('customers', ?, horizon := '30 days')", [f"count(orders.*) FILTER ({predicate})"]
            )


def test_macro_with_a_subquery_is_refused():
    con = connect_to_orders()
    con.execute("CREATE MACRO scale_by_count(value) AS value * (SELECT count(*) FROM customers)")
    with pytest.raises(duckdb.Error, match="duckrt: .*scale_by_count.*column of a view"):
        con.execute("FROM rt_labels('customers', 'sum(scale_by_count(orders.id))', horizon := '30 days')")
