"""Values, and not names, distinguish an attribute that is fixed at creation from one that later events wrote."""

import pytest

END = "TIMESTAMP '2024-04-01'"


@pytest.fixture(params=[0, 1, 2])
def seeded_con(con, request):
    con.execute(f"CREATE TEMP MACRO draw(id, salt) AS (hash(id || salt || {request.param}) % 1000000 + 0.5) / 1000000")
    return con


def fetch_excluded_columns(con):
    sql = "SELECT column_name FROM rt_schema() WHERE role = 'skipped' AND source = 'inferred'"
    return {name for (name,) in con.execute(sql).fetchall()}


def add_columns(con, table, event_table, link, columns):
    """`columns` maps names to aggregates over the entity `p` and its events `e`."""
    select_list = ", ".join(f"{sql} AS {name}" for name, sql in columns.items())
    con.execute(f"""CREATE OR REPLACE TABLE {table} AS FROM {table} JOIN (
        SELECT p.id, {select_list} FROM {table} p LEFT JOIN {event_table} e ON e.{link} = p.id
        GROUP BY p.id) USING (id)""")


def create_customers(con, stays_sql="false"):
    """Customers order every 8 to 58 days. They stop at random, unless `stays_sql` is true."""
    con.execute(f"""
        CREATE TABLE customers AS SELECT id, {END} - to_days((draw(id, 'signup') * 450)::INTEGER) AS signed_up_at,
            draw(id, 'group') < 0.4 AS in_group FROM range(900) _(id);
        CREATE TABLE orders AS SELECT row_number() OVER () AS id, c.id AS customer_id,
            signed_up_at + to_hours((24 * (n + draw(c.id, 'day' || n)) * (8 + 50 * draw(c.id, 'gap')))::INTEGER)
                AS at_time,
            if(draw(c.id, 'channel' || n) < 0.08, 'phone', 'web') AS channel
        FROM customers c, range(60) _(n) WHERE at_time <= {END}
            AND ({stays_sql} OR at_time < signed_up_at + to_days((-ln(draw(c.id, 'stay')) * 300)::INTEGER));
        ALTER TABLE orders RENAME at_time TO ordered_at""")


def test_group_that_never_stops_is_kept_under_any_name(seeded_con):
    create_customers(seeded_con, "in_group")
    columns = dict.fromkeys(["autopay", "autopay_status", "is_active"], "any_value(p.in_group)")
    add_columns(seeded_con, "customers", "orders", "customer_id", columns)
    assert fetch_excluded_columns(seeded_con) == set()


def test_group_that_closes_on_one_date_is_kept(seeded_con):
    create_customers(seeded_con)
    seeded_con.execute(f"""DELETE FROM orders WHERE ordered_at > {END} - INTERVAL 70 DAY
        AND customer_id IN (SELECT id FROM customers WHERE in_group)""")
    assert fetch_excluded_columns(seeded_con) == set()


def test_values_overwritten_after_inactivity_are_excluded(seeded_con):
    create_customers(seeded_con)
    silence = f"date_diff('day', coalesce(max(ordered_at), any_value(signed_up_at)), {END})"
    columns = {
        "plan": f"if({silence} > 60 AND draw(p.id, 'a') < 0.9, 'free', 'paid')",
        "segment": f"if({silence} > 90 AND draw(p.id, 'b') < 0.7, 'x', 'tier ' || p.id % 3)",
        "credit": f"if({silence} > 45 AND draw(p.id, 'c') < 0.8, 0, round(10 + 90 * draw(p.id, 'd'), 2))",
        "contract_type": f"if({silence} > 120 AND draw(p.id, 'e') < 0.9, NULL, 'monthly')",
    }
    add_columns(seeded_con, "customers", "orders", "customer_id", columns)
    assert fetch_excluded_columns(seeded_con) == set(columns)


def test_flags_set_by_events_are_excluded(seeded_con):
    create_customers(seeded_con)
    columns = {
        "customer_type": "if(count(e.id) > 1, 'returning', 'new')",
        "kind": "count(e.id) >= 3",
        "category": "coalesce(bool_or(channel = 'phone'), false)::INTEGER",
        "method": "if(count(e.id) > 0, 'a', 'b')",
    }
    add_columns(seeded_con, "customers", "orders", "customer_id", columns)
    assert fetch_excluded_columns(seeded_con) == set(columns)


def test_category_that_always_leads_to_event_is_kept(seeded_con):
    create_customers(seeded_con)
    seeded_con.execute(f"""
        CREATE TABLE visits AS
        SELECT id AS customer_id, signed_up_at + to_days(1 + (60 * draw(id, 'v'))::INTEGER) AS visited_at
        FROM customers WHERE in_group AND visited_at <= {END}""")
    assert fetch_excluded_columns(seeded_con) == set()


@pytest.mark.parametrize(
    ("term_sql", "amount_sql", "end"),
    [
        ("[6, 12, 18][1 + id % 3]", "x / y", END),
        ("[6, 12, 18][1 + id % 3]", "x / y", "TIMESTAMP '2030-01-01'"),
        ("3 + id % 10", "1.1 * x / y", END),
    ],
)
def test_principal_is_kept_and_amount_paid_is_excluded(seeded_con, term_sql, amount_sql, end):
    seeded_con.execute(f"""
        CREATE TABLE loans AS SELECT id, {END} - to_days((draw(id, 'start') * 900)::INTEGER) AS created_at,
            round(1000 + 9000 * draw(id, 'x')) AS x, {term_sql} AS y FROM range(500) _(id);
        CREATE TABLE payments AS
        SELECT l.id AS loan_id, created_at + to_months(n::INTEGER) AS paid_at, {amount_sql} AS z
        FROM loans l, range(1, 19) _(n)
        WHERE n <= y AND paid_at <= {end} AND (draw(l.id, 'default') > 0.15 OR n < y * draw(l.id, 'stop'))""")
    add_columns(seeded_con, "loans", "payments", "loan_id", {"amount": "coalesce(sum(z), 0)", "term": "count(z)"})
    assert fetch_excluded_columns(seeded_con) == {"amount", "term"}


def test_amount_paid_in_unequal_parts_is_kept(seeded_con):
    seeded_con.execute(f"""
        CREATE TABLE invoices AS SELECT id, {END} - to_days((draw(id, 'start') * 600)::INTEGER) AS created_at,
            round(100 + 900 * draw(id, 'x'), 2) AS x FROM range(500) _(id);
        CREATE TABLE payments AS FROM (
            SELECT i.id AS invoice_id, created_at + to_days(1 + (60 * draw(i.id, 'day' || n))::INTEGER) AS paid_at,
                x * draw(i.id, 'part' || n) / sum(draw(i.id, 'part' || n)) OVER (PARTITION BY i.id) AS z
            FROM invoices i, range(4) _(n) WHERE n <= i.id % 4) WHERE paid_at <= {END}""")
    add_columns(seeded_con, "invoices", "payments", "invoice_id", {"amount": "coalesce(sum(z), 0)"})
    assert fetch_excluded_columns(seeded_con) == {"amount"}
