"""The comparison of labeled rows with unlabeled rows."""

import re

import numpy as np
import pytest

# Each is written when the label is, and has its initial value while the order is open.
LATE_COLUMNS = {
    "status": "if(is_open, 'pending', if(actual, 'late', 'on time'))",
    "stage": "if(is_open, ['new', 'packed', 'shipped'][1 + id % 3], if(actual, 'late', 'on time'))",
    "null_amount": "if(is_open, NULL, if(actual, 5 + id % 20, 0))",
    "zero_amount": "if(NOT is_open AND actual AND draw(id, 'refund') < 0.6, 5 + id % 20, 0)",
    "sentinel": "if(is_open, -1, 1 + id % 5 + 3 * actual::INTEGER)",
    "flag": "NOT is_open AND actual AND draw(id, 'complaint') < 0.7",
    "remark": "if(NOT is_open AND actual, 'remark ' || id, NULL)",
    "percentage": "if(is_open, 10 * (1 + id % 4), 100 * actual::INTEGER)",
}
# Each is known at creation, predicts the label, and may differ between old and new rows.
VALID_COLUMNS = {
    "distance": "distance",
    "zone": "'zone ' || (distance // 250)::INTEGER",
    "is_express": "distance < 100",
    "year_number": "year(ordered_at)",
    "month_name": "monthname(ordered_at)",
    "rising_price": "distance + id",
    "optional_weight": "if(id % 2 = 0, NULL, distance)",
    "holiday": "if(id % 700 < 60 AND actual, 'holiday', NULL)",
    "new_carrier": "if(id > 1300 AND id % 2 = 0, 'c', if(distance < 500, 'a', 'b'))",
}


def create_orders(con, columns, is_open="id >= 1400", seed=0, has_time=True):
    select_list = ", ".join(f"{sql} AS {name}" for name, sql in columns.items())
    con.execute(f"""
        CREATE OR REPLACE TEMP MACRO draw(id, salt) AS (hash(id || salt || {seed}) % 1000000 + 0.5) / 1000000;
        CREATE OR REPLACE TEMP TABLE truth AS SELECT id, TIMESTAMP '2023-01-01' + to_hours(id * 6) AS ordered_at,
            round(draw(id, 'distance') * 1000) AS distance,
            draw(id, 'late') < 1 / (1 + exp(3.2 - distance / 250)) AS actual, {is_open} AS is_open
        FROM range(1600) _(id);
        CREATE OR REPLACE TABLE orders AS SELECT id, {"ordered_at, " * has_time} {select_list},
            if(is_open, NULL, actual) AS is_late FROM truth""")


def fetch_excluded_names(con, arguments="", target="'orders', 'is_late'"):
    con.execute(f"FROM rt_labels({target}{arguments})").fetchall()
    notices = " ".join(notice for (notice,) in con.execute("FROM rt_notices()").fetchall())
    return {name.removeprefix("orders.") for name in re.findall(r"'([\w.]+)' was left out", notices)}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("is_open", "has_time", "arguments"),
    [
        ("id >= 1400", True, ""),
        ("id >= 1400", True, ", anchor := '2025-01-01'"),
        ("id >= 1400", False, ""),
        ("draw(id, 'open') < exp((id - 1600) / 200)", True, ""),
    ],
)
def test_only_columns_written_with_label_are_excluded(con, is_open, has_time, arguments):
    valid_columns = {
        name: sql for name, sql in VALID_COLUMNS.items() if has_time or "id" not in sql and "_at" not in sql
    }
    create_orders(con, LATE_COLUMNS | valid_columns, is_open, has_time=has_time)
    assert fetch_excluded_names(con, arguments) == set(LATE_COLUMNS)


@pytest.mark.parametrize("seed", range(6))
def test_valid_columns_are_kept_for_any_number_of_unlabeled_rows(con, seed):
    open_count = int(np.random.default_rng(seed).choice([1, 3, 10, 30, 100, 400]))
    create_orders(con, VALID_COLUMNS, f"id >= {1600 - open_count} OR draw(id, 'lost') < {seed % 2 / 5}", seed)
    assert fetch_excluded_names(con) == set()


@pytest.mark.parametrize(
    ("column", "is_open"),
    [
        ("'maker ' || id % 200", "id >= 1595"),
        ("'maker ' || id % 200", "id % 200 < 2 AND id >= 600"),
        ("'maker ' || id // 5", "id >= 1599"),
        ("distance + id / 1e4", "id >= 1597"),
        ("-distance - id / 1e4", "id >= 1599"),
        ("if(id % 41 = 0, 'rare', 'zone ' || id % 2)", "id >= 1599"),
    ],
)
def test_strong_predictor_is_kept_if_unlabeled_rows_have_ordinary_values(con, column, is_open):
    create_orders(con, {"feature": column}, is_open)
    label = "feature" if "distance" in column else "(hash(feature) % 1000)::DOUBLE"
    con.execute(f"""
        CREATE OR REPLACE TABLE orders AS
        SELECT * EXCLUDE (is_late), if(is_late IS NULL, NULL, 2 * {label}) AS cost FROM orders""")
    assert fetch_excluded_names(con, target="'orders', 'cost'") == set()


def test_status_is_excluded_with_two_open_rows_unless_included(con):
    create_orders(con, {"status": LATE_COLUMNS["status"]}, "id >= 1598")
    assert fetch_excluded_names(con) == {"status"}
    assert fetch_excluded_names(con, ", include := ['orders.status']") == set()


def test_old_rows_with_lost_labels_do_not_hide_status(con):
    create_orders(con, {"status": LATE_COLUMNS["status"]})
    con.execute("UPDATE orders SET is_late = NULL WHERE id % 7 = 0")
    assert fetch_excluded_names(con) == {"status"}


def test_column_that_determines_which_rows_are_labeled_is_kept(con):
    create_orders(con, {"zone": VALID_COLUMNS["zone"]}, "distance < 250 AND id % 2 = 0")
    assert fetch_excluded_names(con) == set()


def test_linked_rows_written_with_label_are_excluded(con):
    create_orders(con, {"distance": "distance", "invoice_id": "id"})
    con.execute(f"""
        CREATE TABLE invoices AS SELECT id, distance AS total, {LATE_COLUMNS["status"]} AS outcome FROM truth;
        CREATE TABLE claims AS SELECT id AS order_id, 'damage' AS cause FROM truth WHERE actual AND NOT is_open;
        CREATE TABLE lines AS SELECT id AS order_id, distance / 10 + n AS weight FROM truth, range(2) _(n)""")
    assert fetch_excluded_names(con) == {"invoices.outcome"}
    assert fetch_excluded_names(con, ", anchor := '2025-01-01'") == {"invoices.outcome", "claims"}


@pytest.mark.parametrize("label", ["distance + 300 * actual::INTEGER", "if(actual, 'late', 'zone ' || id % 2)"])
def test_late_columns_are_excluded_for_other_label_types(con, label):
    columns = {name: LATE_COLUMNS[name] for name in ("status", "null_amount", "flag")}
    create_orders(con, columns | {"distance": "distance", "result": f"if(is_open, NULL, {label})"})
    assert fetch_excluded_names(con, ", exclude := ['orders.is_late']", "'orders', 'result'") == set(columns)


@pytest.mark.slow
def test_predictions_equal_those_without_late_columns(con):
    create_orders(con, {"distance": "distance"})
    query = "SELECT id, probability FROM rt_predict('orders', 'is_late', rows := 'id IN (900, 1590)') ORDER BY id"
    expected = con.execute(query).fetchall()
    create_orders(con, {"distance": "distance"} | LATE_COLUMNS)
    assert con.execute(query).fetchall() == expected
