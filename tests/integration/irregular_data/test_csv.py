"""CSV exports in regional and spreadsheet formats, loaded with DuckDB's read_csv."""

import csv
import re

import duckdb
import pytest

pytestmark = pytest.mark.slow

COUNT_QUERY = "'customers', 'count(orders.*)', '2024-06-01', horizon := '30 days', rows := 'id < 6'"


def make_time_formatter(pattern):
    return lambda time: time.strftime(pattern)


def format_european(amount):
    return f"{amount:,.2f}".translate(str.maketrans(",.", ".,"))


def reload_orders_from_csv(
    shop_db,
    output_directory,
    format_time=str,
    format_amount=str,
    format_key=str,
    blank_row_count=0,
    encoding="utf-8",
    footer=(),
    **dialect,
):
    path = output_directory / "orders.csv"
    with path.open("w", newline="", encoding=encoding) as file:
        writer = csv.writer(file, **dialect)
        writer.writerow(["id", "customer_id", "product_id", "ordered_at", "amount"])
        for order_id, customer_id, product_id, ordered_at, amount in shop_db.fetch_rows("FROM orders ORDER BY id"):
            writer.writerow(
                [order_id, format_key(customer_id), product_id, format_time(ordered_at), format_amount(amount)]
            )
        writer.writerows([[""] * 5] * blank_row_count)
        if footer:
            writer.writerow(footer)
    shop_db.execute("CREATE OR REPLACE TABLE orders AS FROM read_csv(?)", [str(path)])


def fetch_context_orders(shop_db):
    """Return (date, amount) of each order in a context, by (customer id, order id)."""
    cells = [
        cell for cell in shop_db.fetch_context(COUNT_QUERY) if cell["source_table"] == "orders" and cell["source_key"]
    ]
    amount_cells = [cell for cell in cells if cell["source_column"] == "amount"]
    return {
        (cell["id"], float(cell["source_key"])): (cell["source_time"].date(), float(cell["value"]))
        for cell in amount_cells
    }


SUPPORTED_FORMATS = {
    "Excel's UTF-8": {"encoding": "utf-8-sig", "blank_row_count": 3, "format_amount": "${:,.2f}".format},
    "German, padded": {
        "delimiter": ";",
        "format_amount": lambda value: f" {format_european(value)} €",
        "format_time": make_time_formatter(" %Y-%m-%d %H:%M "),
    },
    "pandas": {
        "format_key": "{}.0".format,
        "format_time": make_time_formatter("%Y-%m-%d %H:%M:%S+00:00"),
        "quoting": csv.QUOTE_ALL,
    },
}


def test_supported_csv_formats_give_same_predictions(shop_db, tmp_path):
    shop_db.execute("CREATE SCHEMA original; CREATE TABLE original.orders AS FROM orders")
    expected = shop_db.predict_by_key(COUNT_QUERY, column="prediction")
    for name, csv_options in SUPPORTED_FORMATS.items():
        shop_db.execute("CREATE OR REPLACE TABLE orders AS FROM original.orders")
        reload_orders_from_csv(shop_db, tmp_path, **csv_options)
        assert shop_db.predict_by_key(COUNT_QUERY, column="prediction") == pytest.approx(expected), name


UNUSUAL_FORMATS = {
    "US": ("ordered_at", {"format_time": make_time_formatter("%-m/%-d/%Y %-I:%M %p")}),
    "US, by day": ("ordered_at", {"format_time": make_time_formatter("%m/%d/%Y")}),
    "US, short": ("ordered_at", {"format_time": make_time_formatter("%-m/%-d/%y")}),
    "British, short": ("ordered_at", {"format_time": make_time_formatter("%d/%m/%y")}),
    "British, short, with hours": ("ordered_at", {"format_time": make_time_formatter("%d-%m-%y %H:%M:%S")}),
    "German": ("ordered_at", {"format_time": make_time_formatter("%d.%m.%Y %H:%M"), "delimiter": ";"}),
    "Oracle": ("ordered_at", {"format_time": make_time_formatter("%d-%b-%y")}),
    "in words": ("ordered_at", {"format_time": make_time_formatter("%A, %B %-d, %Y")}),
    "in French": ("ordered_at", {"format_time": make_time_formatter("%-d févr. %Y")}),
    "Japanese": ("ordered_at", {"format_time": make_time_formatter("%Y年%m月%d日")}),
    "a server's log": ("ordered_at", {"format_time": make_time_formatter("%a %b %d %H:%M:%S UTC %Y")}),
    "compact": ("ordered_at", {"format_time": make_time_formatter("%Y%m%d")}),
    "compact, with hours": ("ordered_at", {"format_time": make_time_formatter("%Y%m%d%H%M%S")}),
    "compact ISO": ("ordered_at", {"format_time": make_time_formatter("%Y%m%dT%H%M%SZ")}),
    "epoch": ("ordered_at", {"format_time": lambda time: int(time.timestamp())}),
    "Excel's serial": ("ordered_at", {"format_time": lambda time: 25569 + time.timestamp() / 86400}),
    "mixed": ("ordered_at", {"format_time": lambda time: f"{time:%d/%m/%Y}" if time.day == 20 else str(time)}),
    "too narrow": ("ordered_at", {"format_time": lambda time: "########" if time.day == 20 else str(time)}),
    "a formula's error": ("amount", {"format_amount": lambda value: "#VALUE!" if value < 100 else value}),
    "with units": ("amount", {"format_amount": lambda value: f"{value / 1000:.1f}k"}),
    "a total row": ("id|customer_id|ordered_at", {"footer": ["Total", "", "", "", "123456.78"]}),
}


@pytest.mark.parametrize("name", UNUSUAL_FORMATS)
def test_unusual_csv_format_is_parsed_or_reported(shop_db, tmp_path, name):
    orders = shop_db.fetch_rows("SELECT id, ordered_at::DATE, amount FROM orders")
    expected = {order_id: (day, amount) for order_id, day, amount in orders}
    column_pattern, csv_options = UNUSUAL_FORMATS[name]
    reload_orders_from_csv(shop_db, tmp_path, **csv_options)
    try:
        actual = fetch_context_orders(shop_db)
    except duckdb.Error as error:
        assert re.search(rf"duckrt: (?!An internal).*orders\.({column_pattern})", str(error))
    else:
        assert actual
        assert all(values == expected[order_id] for (_, order_id), values in actual.items())


def test_text_amount_target_is_rejected(shop_db, tmp_path):
    reload_orders_from_csv(shop_db, tmp_path, format_amount="${:,.2f}".format)
    assert "'amount' holds numbers as text" in shop_db.capture_error("'orders', 'amount', rows := 'id = 500'")
    for aggregate in ("max", "sum"):
        assert "orders.amount" in shop_db.capture_error(
            f"'customers', '{aggregate}(orders.amount)', horizon := '30 days'"
        )
