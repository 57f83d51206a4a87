"""Explanations and backtests do not depend on the rows after the anchor."""

import pytest
from pandas.testing import assert_frame_equal

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("call", ["rt_explain({}, rows := 'id < 40')", "rt_evaluate({}, folds := 1)"])
def test_result_ignores_rows_after_anchor(store, call):
    store.execute("""
        CREATE SCHEMA IF NOT EXISTS complete; CREATE SCHEMA IF NOT EXISTS truncated;
        CREATE OR REPLACE VIEW complete.customers AS FROM main.customers;
        CREATE OR REPLACE VIEW complete.orders AS FROM main.orders;
        CREATE OR REPLACE VIEW truncated.customers AS FROM main.customers WHERE signed_up_at <= '2024-03-01';
        CREATE OR REPLACE VIEW truncated.orders AS FROM main.orders WHERE ordered_at <= '2024-03-01'""")

    def run_call(schema_name):
        arguments = f"'{schema_name}.customers', 'sum(orders.qty)', '2024-03-01', horizon := '90 days'"
        return store.execute(f"FROM {call.format(arguments)}").df()

    expected = run_call("complete")
    assert len(expected) >= 20
    assert_frame_equal(run_call("truncated"), expected, atol=1e-4)
