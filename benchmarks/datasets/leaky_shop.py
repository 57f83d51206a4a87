"""Leaks to plant in a shop, under names that say nothing, and honest predictors that must survive the checks."""

from duckdb import DuckDBPyConnection

ANCHOR = "2024-04-01"
TODAY = "2024-07-01"

# Each is computed today, over a customer's orders `o`.
COLUMNS = {
    "count": "count(o.id)",
    "sum": "sum(o.qty * o.price)",
    "sum in cents": "round(100 * coalesce(sum(o.qty * o.price), 0))",
    "filtered count": "count(*) FILTER (o.qty = 1)",
    "distinct count": "count(DISTINCT o.product_id)",
    "average": "round(avg(o.qty * o.price), 2)",
    "last date": "max(o.ordered_at)",
    "last day": "max(o.ordered_at)::DATE",
    "paid until": "max(o.ordered_at)::DATE + 30",
    "days since the last": f"DATE '{TODAY}' - max(o.ordered_at)::DATE",
    "days from first to last": "max(o.ordered_at)::DATE - min(o.ordered_at)::DATE",
    "last id": "max(o.id)",
    "status": f"if(max(o.ordered_at) > DATE '{TODAY}' - 90, 'a', 'b')",
    "recent count": f"count(*) FILTER (o.ordered_at > DATE '{TODAY}' - 90)",
    "logarithm of the sum": "ln(1 + sum(o.qty * o.price))",
    "quartile of the sum": "ntile(4) OVER (ORDER BY coalesce(sum(o.qty * o.price), 0))",
}
_MART = """SELECT customer_id, count(*) AS a, sum(qty * price) AS b, min(ordered_at) AS c, max(ordered_at) AS d
           FROM orders GROUP BY 1"""
_RISK = f"1 - exp(-(DATE '{TODAY}' - max(ordered_at)::DATE) / 60 - hash(customer_id) % 100 / 500)"
TABLES = {
    "mart": _MART,
    "mart with one date": "SELECT customer_id, avg(qty) AS e, max(ordered_at) AS f FROM orders GROUP BY 1",
    "mart by product": "SELECT customer_id, product_id, sum(qty) AS a FROM orders GROUP BY ALL",
    "mart by quarter": "SELECT customer_id, date_trunc('quarter', ordered_at) a, count(*) b FROM orders GROUP BY ALL",
    "list of the lapsed": f"SELECT customer_id FROM orders GROUP BY 1 HAVING max(ordered_at) < DATE '{TODAY}' - 90",
    "scores": f"SELECT customer_id, {_RISK} AS a FROM orders GROUP BY 1",
    "saved result": f"""SELECT customer_id, TIMESTAMP '2023-01-01' AS as_of, {_RISK} AS probability
                        FROM orders GROUP BY 1""",
}


def create_shop(
    con: DuckDBPyConnection, customers: int, seed: int = 0, lapsing: bool = True, steady: bool = False
) -> None:
    """`pace`, `loyalty`, `basket` and `plan` are the true causes of what customers do, and known at sign-up."""
    con.execute(f"""
        CREATE OR REPLACE TEMP MACRO chance(id, purpose) AS (hash(id || purpose || {seed}) % 1000000 + 0.5) / 1000000;
        CREATE OR REPLACE TABLE customers AS SELECT
            id, TIMESTAMP '2023-01-01' + to_minutes((chance(id, 'signup') * 400 * 1440)::INTEGER) AS signed_up_at,
            if(chance(id, 'plan') < 0.3, 'premium', 'basic') AS plan,
            round(exp(2.5 * chance(id, 'pace') - 0.7), 3) AS pace,
            round(chance(id, 'loyalty'), 3) AS loyalty, round(10 + 60 * chance(id, 'basket')) AS basket
        FROM range(1, {customers + 1}) AS _(id);
        CREATE OR REPLACE TABLE products AS SELECT id, round(4 + 80 * chance(id, 'price'), 2) AS list_price
        FROM range(1, 41) AS _(id);
        CREATE OR REPLACE TABLE orders AS
        WITH visits AS (
            SELECT *, id || '/' || n AS visit,
                   sum({"1" if steady else "-ln(chance(id || '/' || n, 'gap'))"} * 30 / pace)
                       OVER (PARTITION BY id ORDER BY n) AS day,
                   signed_up_at + to_minutes((day * 1440)::INTEGER) AS ordered_at
            FROM customers, range(130) AS _(n))
        SELECT row_number() OVER (ORDER BY ordered_at, visit) AS id, id AS customer_id,
               1 + floor(chance(visit, 'product') * 40)::INTEGER AS product_id, ordered_at,
               1 + floor(chance(visit, 'qty') ** 2 * 4)::INTEGER AS qty,
               round(basket * (0.7 + 0.6 * chance(visit, 'price')), 2) AS price
        FROM visits WHERE ordered_at < DATE '{TODAY}' AND ({not lapsing}
            OR day < -ln(chance(id, 'stay')) * exp(4.3 + 2.5 * loyalty) * if(plan = 'premium', 3, 1))
    """)


def plant_columns(con: DuckDBPyConnection, kinds: list[str]) -> list[str]:
    """Returns the names of the new columns."""
    names = [f"x{list(COLUMNS).index(kind)}" for kind in kinds]
    values = ", ".join(f"{COLUMNS[kind]} AS {name}" for kind, name in zip(kinds, names, strict=True))
    con.execute(f"""
        CREATE OR REPLACE TABLE customers AS FROM customers JOIN (
            SELECT c.id, {values} FROM customers c LEFT JOIN orders o ON o.customer_id = c.id GROUP BY c.id
        ) USING (id)
    """)
    return names


def plant_table(con: DuckDBPyConnection, kind: str) -> str:
    name = f"extra{list(TABLES).index(kind)}"
    con.execute(f"CREATE TABLE {name} AS {TABLES[kind]}")
    return name


def delete_future(con: DuckDBPyConnection) -> None:
    for table, time in (("orders", "ordered_at"), ("customers", "signed_up_at")):
        con.execute(f"DELETE FROM {table} WHERE {time} > '{ANCHOR}'")
