"""Which tables and columns leak detection excludes, which it keeps, and the notices that report them."""

import pytest

from benchmarks.datasets.leaky_shop import (
    ANCHOR,
    COLUMNS,
    TABLES,
    create_shop,
    delete_future,
    plant_columns,
    plant_table,
)

CHURN_ARGUMENTS = f"'customers', 'count(orders.*) = 0', '{ANCHOR}', horizon := '30 days', rows := 'id <= 20'"


@pytest.fixture
def clean_shop(con):
    """A generated shop with no leaks."""
    con.execute("SET threads = 1")
    create_shop(con, 800)
    return con


def fetch_exclusions(con, arguments=""):
    """Map each automatically excluded table.column to the reason."""
    rows = con.execute(f"FROM rt_schema({arguments}) WHERE role = 'skipped' AND source = 'inferred'").fetchall()
    return {f"{table}.{column}": note for table, column, *_, note, _ in rows}


def fetch_context(con, arguments=""):
    return con.execute(f"FROM rt_context({CHURN_ARGUMENTS}{arguments}) ORDER BY ALL").fetchall()


def fetch_notices(con):
    return " ".join(text for (text,) in con.execute("FROM rt_notices()").fetchall())


@pytest.mark.parametrize("is_future_deleted", [False, True])
@pytest.mark.slow
def test_aggregates_with_neutral_names_are_excluded(clean_shop, is_future_deleted):
    tables = [plant_table(clean_shop, kind) for kind in TABLES]
    columns = plant_columns(clean_shop, list(COLUMNS))
    if is_future_deleted:
        delete_future(clean_shop)
    exclusions = fetch_exclusions(clean_shop)
    assert {name for name in exclusions if name.startswith("customers.")} == {f"customers.{name}" for name in columns}
    assert {name.split(".")[0] for name in exclusions} == {"customers", *tables}
    assert "the sum of orders.qty * orders.price" in exclusions["customers.x1"]


@pytest.mark.slow
@pytest.mark.parametrize(("lapsing", "steady"), [(True, False), (False, False), (True, True), (False, True)])
def test_causal_features_are_kept(con, lapsing, steady):
    create_shop(con, 800, seed=1, lapsing=lapsing, steady=steady)
    con.execute("""
        CREATE TABLE profiles AS SELECT id AS customer_id, loyalty AS affinity, pace * 30 * basket AS credit_limit
        FROM customers;
        CREATE TABLE opening_balances AS
        SELECT customer_id, TIMESTAMP '2023-10-01' AS recorded_at, count(*) AS n_orders FROM orders
        WHERE ordered_at <= '2023-10-01' GROUP BY 1
    """)
    assert fetch_exclusions(con) == {}


@pytest.mark.slow
def test_leak_enters_context_only_with_include(clean_shop):
    expected_context = fetch_context(clean_shop)
    clean_shop.execute("CREATE TABLE extra0 AS SELECT customer_id, count(*) a, sum(qty) b FROM orders GROUP BY 1")
    plant_columns(clean_shop, ["count", "last date"])
    assert fetch_context(clean_shop) == expected_context
    notices = fetch_notices(clean_shop)
    assert all(f"include := ['{name}']" in notices for name in ("customers.x0", "customers.x6", "extra0"))
    assert "x0" in {row[4] for row in fetch_context(clean_shop, ", include := ['customers.x0']")}
    assert "x0" not in fetch_notices(clean_shop)
    assert "extra0" in {row[2] for row in fetch_context(clean_shop, ", include := ['extra0']")}
    exclusions = fetch_exclusions(clean_shop, "include := ['extra0.a']")
    assert "extra0.b" in exclusions
    assert "extra0.a" not in exclusions


@pytest.mark.parametrize("kind", ["status", "recent count"])
def test_recent_activity_is_excluded_after_later_rows_are_deleted(clean_shop, kind):
    (name,) = plant_columns(clean_shop, [kind])
    delete_future(clean_shop)
    assert set(fetch_exclusions(clean_shop)) == {f"customers.{name}"}


def test_total_of_untimed_grandchildren_is_excluded(clean_shop):
    clean_shop.execute("""
        CREATE TABLE lines AS SELECT id AS order_id, 1 + hash(id, n) % 40 AS product_id, 1 + n AS qty
        FROM orders, range(2) AS _(n);
        ALTER TABLE orders DROP qty; ALTER TABLE orders DROP price; ALTER TABLE orders DROP product_id;
        CREATE OR REPLACE TABLE customers AS SELECT c.*, (
            SELECT sum(qty * list_price) FROM orders o JOIN lines ON order_id = o.id
            JOIN products p ON p.id = product_id WHERE customer_id = c.id) AS a
        FROM customers c;
        CREATE OR REPLACE TABLE products AS
        SELECT *, (SELECT sum(qty) FROM lines WHERE product_id = p.id) AS b FROM products p;
        CREATE OR REPLACE TABLE orders AS
        SELECT *, (SELECT sum(qty * product_id) FROM lines WHERE order_id = o.id) AS c FROM orders o
    """)
    assert set(fetch_exclusions(clean_shop)) == {"customers.a", "products.b"}


def test_total_on_event_rows_is_excluded_and_running_total_is_kept(clean_shop):
    clean_shop.execute("""
        CREATE OR REPLACE TABLE orders AS SELECT *, count(*) OVER (PARTITION BY customer_id) AS a,
            count(*) OVER (PARTITION BY customer_id ORDER BY ordered_at) AS b FROM orders
    """)
    assert set(fetch_exclusions(clean_shop)) == {"orders.a"}


def test_columns_updated_with_later_date_are_masked_and_update_time_is_excluded(clean_shop):
    clean_shop.execute("""
        CREATE OR REPLACE TABLE orders AS SELECT *,
            if(hash(id) % 5 = 0, ordered_at + to_hours(1 + (hash(id, 1) % 900)::INTEGER), NULL) AS refunded_at,
            if(refunded_at IS NULL, 'p', 'q') AS a, if(refunded_at IS NULL, NULL, 'why ' || id) AS b,
            date_diff('hour', ordered_at, refunded_at) AS c, coalesce(refunded_at, ordered_at) AS updated_at,
            ordered_at + INTERVAL 30 DAY AS due_at
        FROM orders
    """)
    assert set(fetch_exclusions(clean_shop)) == {"orders.updated_at"}
    masked_columns = clean_shop.sql("SELECT column_name FROM rt_schema() WHERE available_at = 'refunded_at'").fetchall()
    assert {"a", "b", "c"} <= {name for (name,) in masked_columns}


def test_event_flag_is_excluded_and_agreed_amount_is_kept(clean_shop):
    clean_shop.execute("""
        CREATE TABLE refunds AS SELECT id AS order_id, ordered_at + to_days(7 * n) AS refunded_at, price / 2 AS part
        FROM orders, range(1, 3) AS _(n) WHERE hash(id) % 4 = 0;
        CREATE OR REPLACE TABLE orders AS SELECT *, hash(id) % 4 = 0 AS is_refunded FROM orders
    """)
    assert set(fetch_exclusions(clean_shop)) == {"orders.is_refunded"}


def test_link_to_last_event_is_excluded(clean_shop):
    clean_shop.execute("""
        CREATE OR REPLACE TABLE customers AS
        SELECT *, (SELECT max(id) FROM orders WHERE customer_id = c.id) AS last_order_id FROM customers c
    """)
    assert set(fetch_exclusions(clean_shop)) == {"customers.last_order_id"}


@pytest.mark.parametrize(
    "select_list",
    [
        "id AS customer_id, TIMESTAMP '2023-06-01' AS as_of, loyalty < 0.5 AS prediction, loyalty AS probability",
        "id AS customer_id, loyalty AS churn_risk",
        "id AS customer_id, loyalty AS score, DATE '2023-06-01' AS scored_at, 'v2' AS model",
    ],
)
@pytest.mark.slow
def test_saved_predictions_are_excluded(clean_shop, select_list):
    clean_shop.execute(f"CREATE TABLE previous_run AS SELECT {select_list} FROM customers")
    assert "previous_run" not in {row[2] for row in fetch_context(clean_shop)}
    assert "'previous_run' was left out: the table contains saved predictions" in fetch_notices(clean_shop)


@pytest.mark.slow
def test_untimed_fill_in_keeps_totals_unless_anchored(clean_shop):
    plant_columns(clean_shop, ["count"])
    clean_shop.execute("ALTER TABLE customers DROP signed_up_at")
    clean_shop.execute("FROM rt_context('customers', 'pace', rows := 'id = 1')").fetchall()
    assert "left out" not in fetch_notices(clean_shop)
    clean_shop.execute(f"FROM rt_context('customers', 'pace', '{ANCHOR}', rows := 'id = 1')").fetchall()
    assert "'customers.x0' was left out" in fetch_notices(clean_shop)


@pytest.mark.parametrize("is_future_deleted", [False, True])
def test_training_label_columns_are_excluded(clean_shop, is_future_deleted):
    clean_shop.execute("""
        CREATE TABLE weekly AS SELECT c.id AS customer_id, date, count(o.id) = 0 AS a, sum(o.price) AS b
        FROM customers c CROSS JOIN range(DATE '2023-06-01', DATE '2024-05-01', INTERVAL 14 DAY) AS _(date)
        LEFT JOIN orders o ON customer_id = c.id AND ordered_at > date AND ordered_at <= date + INTERVAL 30 DAY
        GROUP BY ALL;
        CREATE OR REPLACE TABLE orders AS SELECT *, lead(ordered_at::DATE) OVER w - ordered_at::DATE AS a,
            ordered_at::DATE - lag(ordered_at::DATE) OVER w AS b
        FROM orders WINDOW w AS (PARTITION BY customer_id ORDER BY ordered_at)
    """)
    if is_future_deleted:
        delete_future(clean_shop)
    assert set(fetch_exclusions(clean_shop)) == {
        "orders.a",
        "weekly.customer_id",
        "weekly.date",
        "weekly.a",
        "weekly.b",
    }


def test_aggregates_of_sparse_events_are_excluded(clean_shop):
    clean_shop.execute("DELETE FROM orders WHERE hash(id) % 15 > 0; DELETE FROM customers WHERE id > 100")
    clean_shop.execute("DELETE FROM orders WHERE customer_id > 100")
    plant_columns(clean_shop, ["count", "sum", "last day"])
    assert set(fetch_exclusions(clean_shop)) == {"customers.x0", "customers.x1", "customers.x7"}


def test_category_with_structural_zero_total_is_kept(con):
    con.execute("""
        CREATE TABLE members AS SELECT i AS id, if(i < 35, 'kid', 'adult') AS age_group FROM range(80) _(i);
        CREATE TABLE loans AS
        SELECT id * 100 + n AS id, members.id AS member_id,
            TIMESTAMP '2024-01-01' + to_hours((hash(members.id || '/' || n) % 8000)::INTEGER) AS lent_at,
            if(age_group = 'adult' AND (n = 0 OR hash(n || 'late' || members.id) % 2 = 0), 2.5, 0) AS fine
        FROM members, range(20) _(n) WHERE n < if(age_group = 'kid', 9 + members.id % 11, 2 + members.id % 17)""")
    assert con.sql("SELECT column_name FROM rt_schema() WHERE role = 'skipped'").fetchall() == []
