import duckdb
import pytest


def create_event_table(db, table, **date_columns):
    """Each keyword defines a date column, as an offset in days from `ordered_at` or as a SQL expression."""
    dates = []
    for name, definition in date_columns.items():
        expression = definition if isinstance(definition, str) else f"ordered_at + to_days({definition})"
        dates.append(f"{expression} AS {name}")
    db.execute(f"CREATE OR REPLACE TABLE {table} AS SELECT customer_id, {', '.join(dates)} FROM orders")


@pytest.mark.parametrize(
    ("table", "date_columns", "expected_column"),
    [
        ("visits", {"_loaded_at": 3, "updated_at": 2, "visited_at": 0}, "visited_at"),
        ("tickets", {"closed_at": 4, "opened_at": 0, "due_date": 9}, "opened_at"),
        ("shipments", {"delivered_at": 4, "shipped_at": 1}, "shipped_at"),
        ("payments", {"created_at": 5, "paid_at": 1}, "paid_at"),
        ("trips", {"dropoff_time": 1, "pickup_time": 0}, "pickup_time"),
        ("calls", {"call_date": "ordered_at::DATE", "called_at": 0}, "called_at"),
        ("notes", {"updated_at": 2}, "updated_at"),
        ("notes", {"_loaded_at": "DATE '2025-01-01'"}, None),
        ("leases", {"ended_at": "CASE WHEN id % 3 = 0 THEN ordered_at END"}, None),
    ],
)
def test_event_table_uses_its_own_event_time(shop_db, table, date_columns, expected_column):
    create_event_table(shop_db, table, **date_columns)
    expected = {f"{table}.{expected_column}"} if expected_column else set()
    assert shop_db.find_columns("time") - {"orders.ordered_at", "customers.signed_up_at"} == expected


@pytest.mark.parametrize("name", ["dob", "birth_date", "last_seen_at", "updated_at", "cancelled_at", "mystery"])
def test_entity_table_rejects_unsuitable_dates(shop_db, name):
    shop_db.execute(
        f"ALTER TABLE products ADD {name} DATE; UPDATE products SET {name} = DATE '2024-01-01' + id::INTEGER"
    )
    assert shop_db.find_columns("time") == {"orders.ordered_at", "customers.signed_up_at"}


@pytest.mark.slow
def test_ambiguous_time_column_raises_error(shop_db):
    create_event_table(shop_db, "claims", alpha_date=0, beta_date=20)
    with pytest.raises(duckdb.Error, match=r"alpha_date or beta_date.*times := \['claims.alpha_date'\]"):
        shop_db.fetch_context()
    assert "could leak" in shop_db.fetch_notes()["claims.beta_date"]
    assert shop_db.fetch_context("times := ['not claims.alpha_date']") == shop_db.fetch_context(
        "times := ['claims.beta_date']"
    )


def replace_order_column(db, column, expression):
    db.execute(f"CREATE OR REPLACE TABLE orders AS SELECT * REPLACE ({expression} AS {column}) FROM orders")


@pytest.mark.parametrize(
    ("column", "expression"),
    [
        ("ordered_at", "strftime(ordered_at, ' %Y-%m-%dT%H:%M:%SZ')"),
        ("amount", "amount::VARCHAR"),
        ("amount", "format('${:,.2f}', amount)"),
        ("amount", "translate(format('{:,.2f} €', amount), ',.', '.,')"),
    ],
)
@pytest.mark.slow
def test_text_timestamps_and_amounts_are_parsed(shop_db, column, expression):
    def format_other_cells(cells):
        return sorted(str(cell) for cell in cells if cell[4] != column)

    expected = shop_db.fetch_context()
    replace_order_column(shop_db, column, expression)
    actual = shop_db.fetch_context()
    assert len(actual) == len(expected)
    assert format_other_cells(actual) == format_other_cells(expected)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("column", "expression"),
    [
        ("ordered_at", "CASE WHEN id = 5 THEN 'soon' ELSE ordered_at::VARCHAR END"),
        ("ordered_at", "strftime(ordered_at, '%d Brumaire %Y')"),
        ("amount", "CASE WHEN id % 9 = 0 THEN 'ask Sam' ELSE amount::VARCHAR END"),
    ],
)
def test_unparseable_column_raises_error_with_its_name(shop_db, column, expression):
    replace_order_column(shop_db, column, expression)
    with pytest.raises(duckdb.Error, match=f"'orders.{column}' holds"):
        shop_db.fetch_context()
    assert "in a view" in shop_db.fetch_notes()[f"orders.{column}"]


def test_numeric_codes_remain_text(shop_db):
    shop_db.execute("""
        ALTER TABLE customers ADD zip VARCHAR; ALTER TABLE customers ADD branch VARCHAR;
        UPDATE customers SET zip = (10000 + id)::VARCHAR, branch = lpad(id::VARCHAR, 3, '0')""")
    assert {"customers.zip", "customers.branch"} <= shop_db.find_columns("text")
