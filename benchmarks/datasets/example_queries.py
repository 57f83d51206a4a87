"""The calls in sql/jobs, each with plain SQL that says which rows it should train on and predict."""

import re
from dataclasses import dataclass
from pathlib import Path

from duckdb import DuckDBPyConnection

SQL = Path(__file__).parents[2] / "sql"


@dataclass(frozen=True)
class ExampleQuery:
    """`expected_sql` lists the population as key, as_of, label and known_at. `times(t)` holds a forecast's anchors."""

    name: str
    database: str | None  # None where only generated data has this shape
    key: str
    expected_sql: str
    train_filter: str  # conditions on `expected_sql`
    prediction_filter: str
    real_setup: str = ""  # prepares the real database
    # makes a small one of the same shape, from the tables of sql/shop.sql in the catalog `shop`
    generated_setup: str = ""


_RETAIL = """
    CREATE TABLE customers AS
    SELECT id AS customer_id, country, signed_up_at - INTERVAL 146 MONTH AS first_seen FROM shop.customers
    WHERE id <= 80;
    CREATE TABLE invoices AS
    SELECT id AS invoice_no, customer_id, ordered_at - INTERVAL 146 MONTH AS ts FROM shop.orders
    WHERE customer_id <= 80;"""
_NEXT_INVOICE = "SELECT min(ts) FROM invoices i WHERE i.customer_id = c.customer_id AND ts > t AND ts <= t + INTERVAL"
_END_OF_DAY = "+ INTERVAL 1 DAY - INTERVAL 1 MICROSECOND"
_LAST_POST = "(SELECT max(CreationDate) FROM posts)"
_LAST_STAY = "(SELECT greatest(max(dischtime), (SELECT max(admittime) FROM admissions)) FROM discharges)"
_APPLICATIONS = """
    CREATE TABLE applications AS SELECT * EXCLUDE status FROM loans ORDER BY date DESC, loan_id LIMIT 20;
    DELETE FROM loans WHERE loan_id IN (SELECT loan_id FROM applications);"""

EXAMPLE_QUERIES = [
    ExampleQuery(
        "answered", "eval/stack-travel", "Id",
        """SELECT Id, CreationDate AS as_of, CreationDate + INTERVAL 1 DAY AS known_at, EXISTS (
               FROM posts a WHERE a.ParentId = q.Id
               AND a.CreationDate > q.CreationDate AND a.CreationDate <= q.CreationDate + INTERVAL 1 DAY) AS label
           FROM posts q WHERE PostTypeId = 1""",
        f"known_at <= {_LAST_POST}", f"known_at > {_LAST_POST}",
        generated_setup="""CREATE TABLE posts AS
            SELECT id AS Id, 1 AS PostTypeId, NULL::INTEGER AS ParentId, ordered_at AS CreationDate
            FROM shop.orders WHERE ordered_at > '2024-06-10'
            UNION ALL SELECT id + 100000, 2, id, ordered_at + to_hours(id % 40)
            FROM shop.orders WHERE ordered_at BETWEEN '2024-06-10' AND '2024-06-28' AND qty > 1""",
    ),
    ExampleQuery(
        "readmission", "pretrain/mimic3-demo", "hadm_id",
        """SELECT hadm_id, dischtime AS as_of, dischtime + INTERVAL 30 DAY AS known_at, EXISTS (
               FROM admissions later WHERE later.subject_id = stay.subject_id
               AND later.admittime > dischtime AND later.admittime <= dischtime + INTERVAL 30 DAY) AS label
           FROM discharges JOIN admissions stay USING (hadm_id)""",
        f"known_at <= {_LAST_STAY}", f"known_at > {_LAST_STAY}",
        generated_setup="""CREATE TABLE patients AS SELECT id AS subject_id, country FROM shop.customers WHERE id <= 50;
            CREATE TABLE admissions AS SELECT id AS hadm_id, customer_id AS subject_id,
                ordered_at + INTERVAL 100 YEAR AS admittime FROM shop.orders WHERE customer_id <= 50;
            CREATE TABLE discharges AS
            SELECT hadm_id, admittime + to_hours(5 + hadm_id % 90) AS dischtime FROM admissions""",
    ),
    ExampleQuery(
        "withdrawal", "pretrain/oulad", "enrollment_id",
        f"""SELECT enrollment_id, t AS as_of, t + INTERVAL 30 DAY AS known_at,
                coalesce(final_result = 'Withdrawn' AND decided_at {_END_OF_DAY} <= known_at, false) AS label
            FROM enrollments LEFT JOIN outcomes USING (enrollment_id), times
            WHERE registered_at {_END_OF_DAY} <= t AND coalesce(decided_at {_END_OF_DAY} > t, true)""",
        "known_at <= '2014-03-01'", "as_of = '2014-03-01'",
        generated_setup="""CREATE TABLE enrollments AS
            SELECT id AS enrollment_id, (signed_up_at - INTERVAL 10 YEAR)::DATE AS registered_at FROM shop.customers;
            CREATE TABLE outcomes AS
            SELECT enrollment_id, if(enrollment_id % 3, 'Withdrawn', 'Pass') AS final_result,
                registered_at + enrollment_id % 200 AS decided_at FROM enrollments WHERE enrollment_id % 7 > 0""",
    ),
    ExampleQuery(
        "weekly_demand", "eval/online-retail", "stock_code, country, step",
        """WITH totals AS (
               SELECT stock_code, country, t, step, sum(quantity) AS total FROM sales, times, range(1, 9) _(step)
               WHERE ts > t + to_weeks(step - 1) AND ts <= t + to_weeks(step) GROUP BY ALL),
           pairs AS (SELECT stock_code, country, min(ts) AS first_sold FROM sales GROUP BY ALL)
           SELECT stock_code, country, step, t AS as_of, t + to_weeks(step) AS known_at, coalesce(total, 0) AS label
           FROM (FROM pairs, times, range(1, 9) _(step) WHERE first_sold <= t)
           LEFT JOIN totals USING (stock_code, country, t, step)""",
        "known_at <= '2011-09-01'", "as_of = '2011-09-01'",
        real_setup="""CREATE TABLE sales AS SELECT stock_code, country, quantity, unit_price, l.ts
            FROM invoice_lines l JOIN invoices USING (invoice_no);
            DROP TABLE invoice_lines; DROP TABLE invoices; DROP TABLE customers; DROP TABLE products""",
        generated_setup="""CREATE TABLE sales AS
            SELECT 'P' || product_id % 2 AS stock_code, country, qty AS quantity, ordered_at - INTERVAL 146 MONTH AS ts
            FROM shop.orders JOIN shop.customers c ON c.id = customer_id WHERE ordered_at > '2023-08-20'""",
    ),
    ExampleQuery(
        "backfill", "eval/online-retail", "customer_id",
        f"""SELECT customer_id, t AS as_of, t + INTERVAL 30 DAY AS known_at, ({_NEXT_INVOICE} 30 DAY) IS NULL AS label
            FROM customers c, times WHERE first_seen <= t""",
        "known_at <= '2011-12-07'", "as_of IN (SELECT DATE '2011-01-07' + to_months(i) FROM range(12) _(i))",
        generated_setup=_RETAIL,
    ),
    ExampleQuery(
        "loan_default", "eval/berka-loans", "loan_id",
        """SELECT loan_id, date AS as_of, date + to_months(duration) AS known_at, status IN ('B', 'D') AS label
           FROM (FROM loans UNION ALL BY NAME FROM applications)""",
        "label IS NOT NULL", "label IS NULL",
        real_setup=_APPLICATIONS,
        generated_setup=f"""CREATE TABLE accounts AS SELECT id AS account_id, plan FROM shop.customers;
            CREATE TABLE loans AS SELECT id + 5000 AS loan_id, id AS account_id, signed_up_at::DATE AS date,
                1 + id % 6 AS duration, ['A', 'B', 'C', 'D'][1 + id % 4] AS status FROM shop.customers;
            {_APPLICATIONS}""",
    ),
    ExampleQuery(
        "next_order", "eval/online-retail", "customer_id",
        f"""SELECT customer_id, t AS as_of, t + INTERVAL 60 DAY AS known_at, ({_NEXT_INVOICE} 60 DAY) AS label
            FROM customers c, times WHERE first_seen <= t""",
        "known_at <= '2011-09-01' AND label IS NOT NULL", "as_of = '2011-09-01'",
        generated_setup=_RETAIL,
    ),
    ExampleQuery(
        "ending_subscriptions", None, "id",
        """SELECT id, t AS as_of, t + INTERVAL 1 MONTH AS known_at, coalesce(ended_at <= known_at, false) AS label
           FROM subscriptions, times WHERE started_at <= t AND coalesce(ended_at > t, true)""",
        "known_at <= '2024-05-01'", "as_of = '2024-05-01'",
        generated_setup="""CREATE TABLE subscriptions AS SELECT id, plan, signed_up_at AS started_at,
            CASE WHEN id % 4 > 0 THEN signed_up_at + to_days(id % 300 + 1) END AS ended_at FROM shop.customers""",
    ),
    ExampleQuery(
        "churn_by_plan", None, "id",
        """SELECT c.id, t AS as_of, t + INTERVAL 30 DAY AS known_at, NOT EXISTS (
               FROM orders o WHERE o.customer_id = c.id AND ordered_at > t AND ordered_at <= t + INTERVAL 30 DAY
           ) AS label
           FROM customers c JOIN plans ON customer_id = c.id, times
           WHERE signed_up_at <= t AND tier = 'premium' AND dbt_valid_from <= t AND coalesce(dbt_valid_to > t, true)""",
        "known_at <= '2024-06-01'", "as_of = '2024-06-01'",
        generated_setup="""CREATE TABLE customers AS SELECT id, signed_up_at FROM shop.customers WHERE id <= 150;
            CREATE TABLE orders AS SELECT id, customer_id, ordered_at FROM shop.orders WHERE customer_id <= 150;
            CREATE TABLE plans AS SELECT id AS customer_id, if((id + n) % 2, 'basic', 'premium') AS tier,
                signed_up_at + to_days(n * 100) AS dbt_valid_from,
                CASE WHEN n < 3 THEN dbt_valid_from + INTERVAL 100 DAY END AS dbt_valid_to
            FROM customers, range(4) _(n)""",
    ),
    ExampleQuery(
        "fill_in_a_file", "eval/berka-loans", "duration, payments, status",
        "SELECT *, NULL::TIMESTAMP AS as_of, NULL::TIMESTAMP AS known_at, amount AS label FROM export",
        "label IS NOT NULL", "label IS NULL",
        real_setup="""CREATE TABLE export AS
            SELECT duration, payments, status, CASE WHEN loan_id % 5 > 0 THEN amount END AS amount FROM loans""",
        generated_setup="""CREATE TABLE export AS SELECT qty AS duration, price AS payments,
            if(id % 3, 'A', 'B') AS status,
            CASE WHEN id % 5 > 0 THEN qty * price END AS amount FROM shop.orders WHERE id <= 300""",
    ),
]  # fmt: skip


def create_generated_database(con: DuckDBPyConnection, example: ExampleQuery) -> None:
    (default_catalog,) = con.execute("SELECT current_database()").fetchall()[0]
    shop_script = (SQL / "shop.sql").read_text()
    con.execute(f"ATTACH ':memory:' AS shop; USE shop; {shop_script}; USE {default_catalog}")
    con.execute(f"{example.generated_setup}; DETACH shop")


def _count_differences(con: DuckDBPyConnection, actual: str, expected: str) -> int:
    difference = f"({actual} EXCEPT ALL {expected}) UNION ALL ({expected} EXCEPT ALL {actual})"
    return con.execute(f"SELECT count(*) FROM ({difference})").fetchall()[0][0]


def check_example_query(con: DuckDBPyConnection, example: ExampleQuery) -> dict[str, int]:
    """Runs the example's call. Counts its labels and predictions, and those that differ from the plain SQL's."""
    call = (SQL / "jobs" / f"{example.name}.sql").read_text()
    con.execute(f"SET VARIABLE rt_exclude = ['answers', 'learnt']; CREATE TEMP TABLE answers AS {call}")
    labels_call = re.sub(r",\s+new_rows := '\w+'", "", call.replace("rt_predict", "rt_labels"))
    con.execute(f"CREATE TEMP TABLE learnt AS {labels_call}")
    con.execute("CREATE TEMP TABLE times AS SELECT as_of AS t FROM learnt UNION SELECT as_of FROM answers")
    con.execute(f"CREATE TEMP TABLE truth AS {example.expected_sql}")
    row = f"SELECT {example.key}, as_of"
    label = f"SELECT DISTINCT {example.key}, as_of, known_at, label"
    # Any past anchor may be trained at, but then the whole population must be.
    window = "as_of, step" if "step" in example.key else "as_of"
    is_trained_window = f"({window}) IN (SELECT ({window}) FROM learnt)"
    is_forecast = "times" in example.expected_sql
    expected = f"{label} FROM truth WHERE {example.train_filter} AND {is_trained_window if is_forecast else 'true'}"
    counts = con.execute("SELECT (SELECT count(*) FROM learnt), count(prediction) FROM answers").fetchall()[0]
    return {
        "labels": counts[0],
        "wrong labels": _count_differences(con, f"{label} FROM learnt", expected),
        "answers": counts[1],
        "wrong answers": _count_differences(
            con, f"{row} FROM answers", f"{row} FROM truth WHERE {example.prediction_filter}"
        ),
    }
