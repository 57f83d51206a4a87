"""Sentinel dates, swapped days and years, and rows that were loaded twice."""

import pytest

from tests.schema.time_forms import ANCHOR, FORMS, QUERY, create_customers_and_moments, write_visits

LABELS_SQL = f"""
    FROM rt_labels('customers', 'sum(visits.pages)', '{ANCHOR}', horizon := '100 hours') WHERE label > 0 ORDER BY ALL"""


@pytest.fixture
def db(empty_db):
    create_customers_and_moments(empty_db.connection)
    return empty_db


@pytest.mark.slow
@pytest.mark.parametrize(
    ("time_sql", "sentinel"),
    [
        ("moment", "'1969-12-31 19:00'"),
        ("moment::DATE", "'0001-01-01'"),
        ("moment::VARCHAR", "'0000-00-00 00:00:00'"),
        ("strftime(moment, '%Y%m%d')::INTEGER", "19000101"),
        ("strftime(moment, '%Y%m%d')::INTEGER", "-1"),
        ("epoch(moment)::BIGINT", "0"),
    ],
)
def test_sentinel_event_time_is_null(db, time_sql, sentinel):
    db.execute(f"CREATE TABLE visits AS SELECT customer_id, pages, {time_sql} AS visited_at FROM moments")
    db.execute(f"UPDATE visits SET visited_at = {sentinel} WHERE pages = 3")
    labels = db.fetch_rows(LABELS_SQL)
    assert "have no visited_at" in db.fetch_notices()
    db.execute("DELETE FROM visits WHERE pages = 3")
    assert labels == db.fetch_rows(LABELS_SQL)


def test_sentinel_date_is_real_where_other_dates_surround_it(db):
    db.execute("CREATE TABLE visits AS SELECT customer_id, make_date(1965 + pages, 1, 1) AS visited_at FROM moments")
    db.fetch_rows("FROM rt_labels('customers', 'count(visits.*)', '1973-06-01', horizon := '1 year')")
    assert "have no" not in db.fetch_notices()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("query", "sentinel"),
    [
        ("'visits', 'ended_at'", "9999-12-31"),
        ("'visits', 'visits.ended_at IS NULL'", "1970-01-01"),
        ("'visits', 'pages', known_at := 'ended_at'", "1900-01-01"),
        ("'visits', 'happens(visits.ended_at)', '2024-01-01', horizon := '60 days'", "1970-01-01"),
    ],
)
def test_sentinel_end_date_is_null(db, query, sentinel):
    db.execute("""
        CREATE TABLE visits AS SELECT rowid AS id, customer_id, pages, moment AS visited_at,
            if(rowid % 3 > 0, moment + to_days(pages * 9), NULL) AS ended_at FROM moments""")
    expected = db.fetch_rows(f"FROM rt_labels({query}) ORDER BY ALL")
    db.execute(f"UPDATE visits SET ended_at = '{sentinel}' WHERE ended_at IS NULL")
    assert db.fetch_rows(f"FROM rt_labels({query}) ORDER BY ALL") == expected


def test_target_that_names_a_sentinel_sees_it(db):
    db.execute("CREATE TABLE visits AS SELECT rowid AS id, if(id % 2, moment, '9999-12-31') AS ended_at FROM moments")
    labels = db.fetch_rows("SELECT DISTINCT label FROM rt_labels('visits', 'ended_at = ''9999-12-31''')")
    assert set(labels) == {(True,), (False,)}


@pytest.mark.slow
@pytest.mark.parametrize(("text_format", "options"), [("%d/%m/%y", ""), ("00%d-%m-%y", "")])
def test_swapped_day_and_year_are_restored(db, tmp_path, text_format, options):
    write_visits(db.connection, FORMS["ISO date"])
    expected = db.fetch_rows(LABELS_SQL)
    path = tmp_path / "visits.csv"
    db.execute(f"""
        COPY (SELECT customer_id, pages, strftime(moment, '{text_format}') AS visited_at FROM moments) TO '{path}';
        CREATE OR REPLACE TABLE visits AS FROM read_csv('{path}'{options})""")
    assert db.fetch_rows(LABELS_SQL) == expected


@pytest.mark.slow
@pytest.mark.parametrize(
    "id_columns", ["rowid AS id", "md5(rowid::VARCHAR) AS txn_ref", "rowid AS VisitID, copy AS _batch_id"]
)
def test_rows_loaded_twice_count_once(db, id_columns):
    write_visits(db.connection, FORMS["ISO time"])
    expected = db.fetch_rows(LABELS_SQL)
    db.execute(f"""
        CREATE OR REPLACE TABLE visits AS
        SELECT {id_columns}, moments.*, TIMESTAMP '2025-01-01' + to_hours(copy) AS _extracted_at
        FROM moments, range(2) AS _(copy) WHERE copy = 0 OR pages < 5""")
    assert db.fetch_rows(LABELS_SQL) == expected
    assert "of 'visits' repeat another row" in db.fetch_notices()


def test_equal_rows_under_id_of_other_entity_are_kept(db):
    db.execute("""
        CREATE TABLE visits AS SELECT moments.rowid AS booking_no, moments.* FROM moments, range(3) AS _(seat)
        WHERE seat <= pages""")
    db.fetch_rows(LABELS_SQL)
    assert "repeat" not in db.fetch_notices()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("form_name", "change_sql"),
    [
        ("surrogate date key", "INSERT INTO visits VALUES (1, 1, -1, 1000)"),
        ("plain", "INSERT INTO visits SELECT * REPLACE ('1970-01-01' AS visited_at, id + 1000 AS id) FROM visits"),
        ("plain", "INSERT INTO visits FROM visits WHERE pages < 3"),
    ],
)
def test_stored_model_with_pushdown_ignores_later_defects(db, monkeypatch, form_name, change_sql):
    form = FORMS.get(form_name)
    columns = form.columns if form else "moment AS visited_at"
    db.execute(f"CREATE TABLE visits AS SELECT customer_id, pages, {columns}, rowid AS id FROM moments")
    if form and form.setup:
        db.execute(form.setup)
    db.execute(f"CREATE TEMP TABLE model AS FROM rt_fit({QUERY}, head := 'none')")
    scores_sql = f"SELECT probability FROM rt_predict({QUERY}, fitted := 'model', rows := 'id IN (3, 30)') ORDER BY id"
    expected = [score for (score,) in db.fetch_rows(scores_sql)]
    db.execute(change_sql)
    monkeypatch.setattr("duckrt.pushdown.requests.LARGE_TABLE_ROW_COUNT", 0)
    assert [score for (score,) in db.fetch_rows(scores_sql)] == pytest.approx(expected, abs=1e-6)
