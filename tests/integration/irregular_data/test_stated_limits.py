"""The documented limits: input within a limit is accepted, and input over it raises an error that states it."""

import re

import pytest

CHURN_QUERY = "'customers', 'count(orders.*) = 0', horizon := '30 days'"


def build_nested_query(depth):
    return f"'customers', '{'abs(' * depth}count(orders.*){')' * depth}', horizon := '30 days'"


@pytest.mark.parametrize(
    ("query", "message_pattern"),
    [
        (build_nested_query(71), "over 70 deep"),
        (build_nested_query(3000), "deep|depth"),
        (f"'customers', '{'1 + ' * 5000}count(orders.*)', horizon := '30 days'", "deep|depth"),
        (f"'orders', '{'abs(' * 400}amount{')' * 400}'", "over 70 deep"),
        (f"{CHURN_QUERY}, rows := '{'abs(' * 400}id{')' * 400} = 1'", "over 70 deep"),
        (f"{CHURN_QUERY}, rows := repeat(' ', 1000000) || 'true'", "1,000,000 characters"),
        (f"'customers', 'greatest({'count(orders.*), ' * 101}0)', horizon := '30 days'", "100 aggregates"),
        (f"{CHURN_QUERY}, cells := 8193", "8,192"),
        (f"{CHURN_QUERY}, steps := 105", "104"),
        (f"{CHURN_QUERY}, anchor := range(DATE '2020-01-01', DATE '2024-01-01', INTERVAL 1 DAY)", "1,000"),
        ("'customers', 'count(orders.*)', horizon := '1001 years'", "1,000 years"),
        ("'customers', 'list(orders.product_id)', horizon := '30 days', k := 100001", "100,000"),
    ],
    ids=lambda value: value[-20:],
)
def test_argument_over_limit_raises_error(shop_db, query, message_pattern):
    assert re.search(message_pattern, shop_db.capture_error(query))


@pytest.mark.slow
def test_nesting_within_limit_is_accepted(shop_db):
    assert shop_db.call_function("rt_labels", build_nested_query(65))


@pytest.mark.slow
def test_table_count_over_limit_raises_error(shop_db):
    for index in range(200):
        shop_db.execute(f"CREATE VIEW log{index} AS SELECT customer_id, ordered_at FROM orders")
    assert "over the limit of 200" in shop_db.capture_error()
    assert shop_db.call_function("rt_labels", extra_arguments="tables := ['orders', 'log7']")


@pytest.mark.slow
def test_column_count_over_limit_raises_error(shop_db):
    shop_db.execute(
        f"CREATE VIEW wide AS SELECT id AS customer_id, {', '.join(f'1 AS a{n}' for n in range(2000))} FROM customers"
    )
    assert "2,000 columns" in shop_db.capture_error()


@pytest.mark.slow
def test_class_count_over_limit_raises_error(empty_db):
    empty_db.execute(
        "CREATE TABLE things AS SELECT id, if(id = 0, NULL, 'c' || id % 1001) AS grade FROM range(3003) _(id)"
    )
    assert "1,000" in empty_db.capture_error("'things', 'grade'")


@pytest.mark.slow
def test_long_text_is_truncated(shop_db):
    shop_db.execute(
        "ALTER TABLE customers ADD note VARCHAR; UPDATE customers SET note = repeat('word ' || id % 3, 5000)"
    )
    assert len(shop_db.predict_by_key()) == 60


def test_target_magnitude_over_limit_raises_error(shop_db):
    assert "1e+30" in shop_db.capture_error("'orders', 'amount * 1e40', rows := 'id = 500'")
