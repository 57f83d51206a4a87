"""Generated shops of any size, and variants of their schema."""

from dataclasses import dataclass

ANCHOR = "2024-01-01"
CHURN = f"'customers', 'count(orders.*) = 0', '{ANCHOR}', horizon := '30 days'"


def build_shop_sql(customers: int) -> str:
    """Fifty orders to a customer on average. Each customer stops at a time of their own."""
    return f"""
    CREATE TABLE customers AS
    SELECT i AS id, TIMESTAMP '2022-01-01' + to_hours((hash(i) % 8000)::INTEGER) AS signed_up_at,
        ['basic', 'premium'][1 + (hash(i || 'plan') % 2)::INTEGER] AS plan
    FROM range({customers}) _(i);
    CREATE TABLE products AS
    SELECT i AS id, 'kind ' || i % 20 AS category, (5 + hash(i) % 100)::INTEGER AS price FROM range(2000) _(i);
    CREATE TABLE orders AS
    SELECT i AS id, c.id AS customer_id, (hash(i || 'what') % 2000)::BIGINT AS product_id,
        signed_up_at + to_minutes((hash(i || 'when') % 1440 * (200 + hash(c.id || 'stay') % 900))::BIGINT)
            AS ordered_at,
        hash(i || 'paid') % 10000 / 100 AS amount
    FROM range({50 * customers}) _(i) JOIN customers c ON c.id = (hash(i || 'who') % {customers})::BIGINT;"""


@dataclass(frozen=True)
class ShopVariant:
    change: str  # SQL that turns the shop into it; {directory} is a scratch directory
    question: str = CHURN
    rows: str = ""  # as it stands between quotes
    one_row: str = "id = 5"


_WIDE = ", ".join(f"hash(id || '{n}') % 100 / 7 AS measure_{n}" for n in range(100))
_WORDS = "['late', 'broken', 'lovely', 'refund', 'parcel', 'thanks', 'again', 'wrong']"
_SENTENCE = " || ' ' || ".join(f"{_WORDS}[1 + (hash(id || '{n}') % 8)::INTEGER]" for n in range(9))
_ONE_DAY = "ordered_at::DATE = ''2023-06-01''"

SHOP_VARIANTS = {
    "plain": ShopVariant(""),
    "wide": ShopVariant(f"CREATE OR REPLACE TABLE orders AS SELECT *, {_WIDE} FROM orders"),
    "deep": ShopVariant("""
        CREATE TABLE parcels AS SELECT id, id AS order_id, hash(id) % 9 / 2 AS weight FROM orders;
        CREATE TABLE scans AS SELECT id, id AS parcel_id, hash(id) % 7 / 3 AS delay FROM parcels;
        CREATE TABLE faults AS SELECT id, id AS scan_id, hash(id) % 5 / 4 AS cost FROM scans WHERE id % 3 = 0"""),
    "hub": ShopVariant("UPDATE orders SET customer_id = 0 WHERE id % 2 = 0"),
    "text": ShopVariant(
        f"CREATE OR REPLACE TABLE orders AS SELECT *, {_SENTENCE} AS note FROM orders;"
        f"CREATE OR REPLACE TABLE customers AS SELECT *, {_SENTENCE} AS biography FROM customers"
    ),
    "six anchors": ShopVariant(
        "", CHURN.replace(f"'{ANCHOR}'", f"range(DATE '2023-07-01', '{ANCHOR}', INTERVAL 1 MONTH)")
    ),
    "parquet": ShopVariant("""
        COPY orders TO '{directory}/orders.parquet'; DROP TABLE orders;
        CREATE VIEW orders AS FROM '{directory}/orders.parquet'"""),
    "regression": ShopVariant("", CHURN.replace("count(orders.*) = 0", "sum(orders.amount)")),
    "classes": ShopVariant("", CHURN.replace("count(orders.*) = 0", "mode(products.category)")),
    "ranking": ShopVariant("", CHURN.replace("count(orders.*) = 0", "list(orders.product_id)")),
    "fill-in": ShopVariant("", "'orders', 'amount'", _ONE_DAY, f"id = (SELECT min(id) FROM orders WHERE {_ONE_DAY})"),
}
