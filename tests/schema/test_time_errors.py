"""A table of events is never read as timeless, and every fix that an error suggests gives the clean result."""

import re

import duckdb
import pytest

from tests.schema.time_forms import ANCHOR, SURROGATE_KEY, build_dimension_sql, create_customers_and_moments

QUERY = f"'customers', 'sum(visits.pages)', '{ANCHOR}', horizon := '100 hours'"
CLEAN_COLUMNS = "moment::DATE AS visited_at"
DAY_KEY = SURROGATE_KEY.format("moment")


@pytest.fixture
def db(empty_db):
    create_customers_and_moments(empty_db.connection)
    return empty_db


def write_visits(db, columns, rows="moments"):
    db.execute(f"CREATE OR REPLACE TABLE visits AS SELECT customer_id, pages, {columns} FROM {rows}")


def fetch_labels(db, argument=""):
    arguments = f"{QUERY}, {argument}" if argument else QUERY
    return db.fetch_rows(f"FROM rt_labels({arguments}) WHERE label > 0 ORDER BY ALL")


def fetch_error(db, argument=""):
    with pytest.raises(duckdb.Error, match="visits") as error_info:
        fetch_labels(db, argument)
    return str(error_info.value).partition("\n\nLINE")[0]


def iter_fixed_labels(db, message):
    """Yield the labels after each query or argument in `message` has been pasted."""
    for argument in re.findall(r"\w+ := \['[^]]*'\]", message):
        yield fetch_labels(db, argument)
    db.execute("CREATE OR REPLACE TEMP TABLE original AS FROM visits")
    for select_sql in re.findall("`(.*?)`", message):
        db.execute(f"CREATE OR REPLACE TABLE visits AS FROM original; CREATE OR REPLACE TABLE visits AS {select_sql}")
        yield fetch_labels(db)


WITH_BAD_ROW = "(FROM moments UNION ALL SELECT 1, 1, NULL)"
RELOADED_ROWS = """(
    SELECT * REPLACE (pages + 2 - load AS pages) FROM (SELECT *, rowid AS id FROM moments), range(1, 3) AS _(load)
    WHERE load = 2 OR id % 3 = 0)"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("columns", "rows"),
    [
        ("moment::DATE AS scheduled_at", "moments"),
        ("epoch(moment::DATE + 1)::BIGINT - 1 AS x", "moments"),
        ("moment::DATE - DATE '1970-01-01' AS visit_day", "moments"),
        ("coalesce(moment::DATE::VARCHAR, 'soon') AS visited_at", WITH_BAD_ROW),
        ("coalesce(strftime(moment, '%d %b %Y'), '31 Feb 2024') AS visited_at", WITH_BAD_ROW),
        ("coalesce(strftime(moment, '%Y%m%d')::INTEGER, 20230231) AS visited_at", WITH_BAD_ROW),
        (
            f"{CLEAN_COLUMNS}, if(hash(moment) % 9 = 3, 'soon', (moment + INTERVAL 3 DAY)::VARCHAR) AS closed_at",
            "moments",
        ),
        (f"{CLEAN_COLUMNS}, if(pages = 3, 'ask', '$1,20' || pages) AS price", "moments"),
        (f"{CLEAN_COLUMNS}, id, TIMESTAMP '2025-01-01' + to_minutes(load) AS _loaded_at", RELOADED_ROWS),
    ],
)
def test_every_suggested_fix_gives_clean_result(db, columns, rows):
    write_visits(db, CLEAN_COLUMNS)
    expected = fetch_labels(db)
    write_visits(db, columns, rows)
    results = list(iter_fixed_labels(db, fetch_error(db)))
    assert results
    assert all(result == expected for result in results)


@pytest.mark.slow
@pytest.mark.parametrize("argument", ["", "exclude := ['visits.visited_at']", "times := ['visits.visited_at']"])
def test_ambiguous_day_and_month_error_offers_both_readings(db, argument):
    db.execute("DELETE FROM moments WHERE day(moment) > 12")
    write_visits(db, CLEAN_COLUMNS)
    expected = fetch_labels(db)
    write_visits(db, "strftime(moment, '%m/%d/%Y') AS visited_at")
    results = list(iter_fixed_labels(db, fetch_error(db, argument)))
    assert [result == expected for result in results] == [False, True]


@pytest.mark.parametrize(
    ("columns", "expected_time"),
    [
        ("moment AS visited_at, moment - INTERVAL 9 DAY AS created_at", "visited_at"),
        ("moment AS visited_at", "visited_at"),
        ("strftime(moment, '%Y%m%d')::INTEGER AS visited_at", "visited_at"),
        ("strftime(moment, '%d %b %Y') AS visited_at, moment + INTERVAL 9 DAY AS closed_at", "visited_at"),
        (f"{DAY_KEY} AS visited_at", "visited_at"),
        ("moment AS updated_at, 1 AS visited_at", "updated_at"),
    ],
)
def test_exclude_keeps_time_column(db, columns, expected_time):
    db.execute(build_dimension_sql(SURROGATE_KEY.format("day")))
    write_visits(db, columns)
    assert f"visits.{expected_time}" in db.find_columns("time", f"exclude := ['visits.{expected_time}']")


@pytest.mark.parametrize(
    ("columns", "expected_times"),
    [
        (f"{DAY_KEY} + 5 AS ship_date_key, {DAY_KEY} AS VisitDateKey, {DAY_KEY} + 9 AS due_date_key", ["VisitDateKey"]),
        ("strftime(moment, '%Y%m')::INTEGER AS visit_month, moment AS created_at", ["created_at"]),
        ("year(moment) AS year, month(moment) AS month, moment AS time_hour", ["time_hour"]),
        ("year(moment) AS year, month(moment) AS month, DATE '2020-01-01' + pages AS start_date", ["year", "month"]),
        ("year(moment) AS year", ["year"]),
        ("strftime(moment, '%Y%m%d')::INTEGER AS fecha_id", ["fecha_id"]),
        ("2025 + pages AS exp_year, 1 + pages AS exp_month", []),
        ("1960 + pages AS birth_year, 1 + pages AS birth_month", []),
        ("pages AS delivery_days, 200001 + pages * 7 AS postal_area, 45000 + pages AS balance", []),
        ("moment::DATE + 900 AS expires_on, pages % 7 AS day", []),
    ],
)
def test_time_column_is_selected_among_encoded_columns(db, columns, expected_times):
    db.execute(build_dimension_sql(SURROGATE_KEY.format("day")))
    write_visits(db, columns)
    rows = db.fetch_rows("SELECT column_name, role, note FROM rt_schema() WHERE table_name = 'visits'")
    assert [name for name, role, _ in rows if role == "time"] == expected_times
    assert not any("could leak" in (note or "") for *_, note in rows)


@pytest.mark.parametrize(
    ("columns", "argument"),
    [
        (f"{DAY_KEY} AS alpha_date_key, {DAY_KEY} + pages - 4 AS beta_date_key", ""),
        (f"{DAY_KEY} AS date_key", "tables := ['visits']"),
        (f"{DAY_KEY} AS k_id", ""),
        ("week(moment) AS week", ""),
        ("year(moment) AS fiscal_year, month(moment) AS fiscal_month", ""),
        ("month(moment) AS monat, year(moment) AS jahr", ""),
        ("if(pages > 0, moment, NULL) AS delivered_at", ""),
        ("-pages AS n", "times := ['visits.n']"),
        ("pages AS a, pages AS b", "times := ['visits.(a, b)']"),
    ],
)
def test_unsettled_time_raises_error(db, columns, argument):
    db.execute(build_dimension_sql(SURROGATE_KEY.format("day")))
    write_visits(db, columns)
    assert re.search("could leak|cannot be a time|not a period", fetch_error(db, argument))


@pytest.mark.parametrize(("parent", "date_name"), [("pumps", "installed_at"), ("calendars", "created_at")])
def test_entity_with_one_row_for_each_day_is_not_a_date_dimension(empty_db, parent, date_name):
    empty_db.execute(f"""
        CREATE TABLE {parent} AS SELECT id, DATE '2023-01-01' + id::INTEGER AS {date_name} FROM range(90) AS _(id);
        CREATE TABLE faults AS SELECT n % 90 AS {parent[:-1]}_id, DATE '2024-01-01' + n::INTEGER AS found_at
        FROM range(200) AS _(n)""")
    assert "faults.found_at" in empty_db.find_columns("time")


def test_fill_in_without_cutoff_accepts_untimed_events(db):
    write_visits(db, "moment AS scheduled_at")
    assert db.fetch_rows("FROM rt_labels('customers', 'plan')")


@pytest.mark.parametrize("column_type", ["INTEGER", "VARCHAR"])
def test_given_time_of_empty_table_is_accepted(db, column_type):
    write_visits(db, CLEAN_COLUMNS)
    db.execute(f"CREATE TABLE calls (customer_id BIGINT, x {column_type})")
    assert fetch_labels(db, "times := ['calls.x']")


@pytest.mark.slow
def test_declared_date_key_of_any_name_survives_exclude(db):
    write_visits(db, CLEAN_COLUMNS)
    expected = fetch_labels(db)
    db.execute(f"""
        CREATE TABLE calendar (k INTEGER PRIMARY KEY, d DATE);
        INSERT INTO calendar SELECT n, DATE '2019-12-31' + n::INTEGER FROM range(1, 3000) AS _(n);
        CREATE OR REPLACE TABLE visits (customer_id BIGINT, pages INTEGER, x INTEGER REFERENCES calendar (k));
        INSERT INTO visits SELECT customer_id, pages, {DAY_KEY} FROM moments""")
    for argument in ("exclude := ['visits.x']", "exclude := ['calendar']", "among := 'max(visits.x) > 0 OR true'"):
        assert fetch_labels(db, argument) == expected


@pytest.mark.parametrize("name", ["last_activity_at", "LastSeen"])
def test_event_table_with_only_a_latest_date_is_not_timeless(shop_db, name):
    shop_db.execute(f"CREATE TABLE sessions AS SELECT customer_id, ordered_at AS {name} FROM orders")
    with pytest.raises(duckdb.Error, match=f"Its time may be {name}"):
        shop_db.execute("FROM rt_labels('customers', 'count(orders.*) = 0', horizon := '30 days')")


def test_planned_date_near_parent_time_is_not_an_error(shop_db):
    shop_db.execute("""
        CREATE TABLE lines AS SELECT id AS order_id, ordered_at + to_days(n::INTEGER) AS due_date
        FROM orders, range(3) AS _(n)""")
    assert "could leak" not in (shop_db.fetch_notes()["lines.due_date"] or "")


@pytest.mark.parametrize("name", ["last_update", "_loaded_at", "created_at"])
def test_bulk_load_stamp_neither_dates_nor_drops_table(shop_db, name):
    shop_db.execute(f"""
        CREATE TABLE tags AS SELECT id FROM range(3) AS _(id);
        CREATE TABLE product_tags AS SELECT id AS product_id, id % 3 AS tag_id, TIMESTAMP '2025-01-01' AS {name}
        FROM products""")
    roles = shop_db.fetch_rows("SELECT role FROM rt_schema() WHERE table_name = 'product_tags' AND role <> 'key'")
    assert roles == [("link",), ("link",), ("skipped",)]


@pytest.mark.slow
def test_later_date_key_is_hidden_and_holidays_are_read(db):
    db.execute(build_dimension_sql(SURROGATE_KEY.format("day")))
    db.execute("CREATE OR REPLACE TABLE dim_date AS SELECT *, hash(date_key) % 3 = 0 AS is_holiday FROM dim_date")
    write_visits(db, f"{DAY_KEY} AS visit_date_key, {DAY_KEY} + (hash(moment) % 90)::INTEGER AS refund_date_key")
    end_key = SURROGATE_KEY.format("DATE '2024-06-30'")  # a date past the end of the data would be a planned date
    db.execute(f"UPDATE visits SET refund_date_key = -1 WHERE refund_date_key > {end_key}")
    context_sql = f"FROM rt_context({QUERY}, rows := 'id < 3', cells := 256) ORDER BY ALL"
    expected = db.fetch_rows(context_sql)
    assert any("is_holiday" in map(str, cell) for cell in expected)
    anchor_key = SURROGATE_KEY.format(f"DATE '{ANCHOR}'")
    db.execute(f"UPDATE visits SET refund_date_key = -1 WHERE refund_date_key >= {anchor_key}")
    assert db.fetch_rows(context_sql) == expected
