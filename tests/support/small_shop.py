"""A database with no text columns, so that a new process predicts without loading the text embedder."""

SMALL_SHOP_SQL = """
CREATE TABLE customers AS
SELECT id, TIMESTAMP '2024-01-01' + to_hours(id) AS signed_up_at, (hash(id) % 60)::INTEGER AS age FROM range(40) _(id);
CREATE TABLE orders AS
SELECT id, (hash(id, 1) % 40)::BIGINT AS customer_id, TIMESTAMP '2024-01-05' + to_hours(9 * id) AS ordered_at,
       hash(id, 2) % 100 / 4 AS amount
FROM range(400) _(id);
"""
SCHEMA_ARGUMENTS = """infer := false, keys := ['customers.id', 'orders.id'],
    links := ['orders.customer_id -> customers.id'], times := ['customers.signed_up_at', 'orders.ordered_at']"""
CHURN_ARGUMENTS = f"'customers', 'count(orders.*) = 0', horizon := '10 days', {SCHEMA_ARGUMENTS}"
SCORES_SQL = f"SELECT id, probability FROM rt_predict({CHURN_ARGUMENTS}, anchor := '2024-05-01') ORDER BY id"

# Runs for minutes, for the tests that cancel a call.
_ANCHORS = "list_transform(range(1000), lambda n: TIMESTAMP '2024-04-01' + to_hours(n))"
LONG_RUNNING_SQL = f"SELECT count(*) FROM rt_predict({CHURN_ARGUMENTS}, anchor := {_ANCHORS}, steps := 3)"
