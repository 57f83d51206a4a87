"""A random database whose `visits` table can be written with its times in each supported form."""

from dataclasses import dataclass

ANCHOR = "2024-03-01"
QUERY = f"'customers', 'count(visits.*) = 0', '{ANCHOR}', horizon := '1 month'"

_DATE_DIMENSION_SQL = """
CREATE OR REPLACE TABLE {name} AS
SELECT {key} AS {key_name}, {date} AS full_date, dayname(day) AS weekday, month(day) AS month, year(day) AS year
FROM range(DATE '2020-01-01', DATE '2028-01-01', INTERVAL 1 DAY) AS _(day)"""
SURROGATE_KEY = "date_diff('day', DATE '2019-12-31', {})"


@dataclass(frozen=True)
class TimeForm:
    columns: str  # computed from the TIMESTAMP `moment`
    plain_form: str  # the name of the equivalent form in PLAIN_FORMS
    setup: str = ""
    arguments: str = ""


def build_dimension_sql(key, name="dim_date", key_name="date_key", date="day::DATE"):
    return _DATE_DIMENSION_SQL.format(name=name, key=key, key_name=key_name, date=date)


def _make_text_form(text_format, plain_form):
    return TimeForm(f"strftime(moment, '{text_format}') AS visited_at", plain_form)


PLAIN_FORMS = {
    "timestamp": TimeForm("moment AS visited_at", "timestamp"),
    "date": TimeForm("moment::DATE AS visited_at", "date"),
    "week": TimeForm("date_trunc('week', moment)::DATE + 6 AS visited_at", "week"),
    "month": TimeForm("last_day(moment) AS visited_at", "month"),
    "quarter": TimeForm("last_day(date_trunc('quarter', moment) + INTERVAL 2 MONTH) AS visited_at", "quarter"),
}

FORMS = {
    "epoch seconds": TimeForm("epoch(moment)::BIGINT AS visited_at", "timestamp"),
    "epoch milliseconds in text": TimeForm("epoch_ms(moment)::VARCHAR AS visited_at", "timestamp"),
    "epoch microseconds": TimeForm("epoch_us(moment) AS visited_at", "timestamp"),
    "epoch nanoseconds": TimeForm("epoch_ns(moment) AS visited_at", "timestamp"),
    "serial time": TimeForm("epoch(moment) / 86400 + 25569 AS visited_at", "timestamp"),
    "14 digits": TimeForm("strftime(moment, '%Y%m%d%H%M%S')::BIGINT AS visited_at", "timestamp"),
    "ISO time": _make_text_form("%Y-%m-%dT%H:%M:%SZ", "timestamp"),
    "US time": _make_text_form("%-m/%-d/%y %-I:%M:%S %p", "timestamp"),
    "email time": TimeForm(
        "strftime(moment + INTERVAL 2 HOUR, '%a, %d %b %Y %H:%M:%S +0200') AS visited_at", "timestamp"
    ),
    "YYYYMMDD": TimeForm("strftime(moment, '%Y%m%d')::INTEGER AS visited_at", "date"),
    "YYYYMMDD as DOUBLE": TimeForm("strftime(moment, '%Y%m%d')::DOUBLE AS visited_at", "date"),
    "DDMMYYYY": TimeForm("strftime(moment, '%d%m%Y')::INTEGER AS visited_at", "date"),
    "YYMMDD": TimeForm("strftime(moment, '%y%m%d')::INTEGER AS visited_at", "date"),
    "serial date": TimeForm("moment::DATE - DATE '1899-12-30' AS visited_at", "date"),
    "epoch days": TimeForm(
        "moment::DATE - DATE '1970-01-01' AS visited_at", "date", arguments=", times := ['visits.visited_at']"
    ),
    "ISO date": _make_text_form("%Y-%m-%d", "date"),
    "dd-mm-yy": _make_text_form("%d-%m-%y", "date"),
    "d.m.yyyy": _make_text_form("%-d.%-m.%Y", "date"),
    "month name": _make_text_form("%B %-dth, %Y", "date"),
    "dd-Mon-yy": _make_text_form("%d-%b-%y", "date"),
    "Japanese": _make_text_form("%Y年%-m月%-d日", "date"),
    "year, month and day": TimeForm("year(moment) AS yr, monthname(moment) AS month, day(moment) AS day", "date"),
    "readable date key": TimeForm(
        "strftime(moment, '%Y%m%d')::INTEGER AS visit_date_key",
        "date",
        build_dimension_sql("strftime(day, '%Y%m%d')::INTEGER"),
    ),
    "surrogate date key": TimeForm(
        f"{SURROGATE_KEY.format('moment')} AS visited_on",
        "date",
        build_dimension_sql(SURROGATE_KEY.format("day"), "Calendar", "id"),
    ),
    "given link to a dimension": TimeForm(
        f"{SURROGATE_KEY.format('moment')} AS k",
        "date",
        build_dimension_sql(SURROGATE_KEY.format("day"), "jours", "id", "strftime(day, '%d/%m/%Y')"),
        ", links := ['visits.k -> jours.id']",
    ),
    "YYYYWW": TimeForm("yearweek(moment) AS week", "week"),
    "ISO week": _make_text_form("%G-W%V", "week"),
    "YYYYMM": TimeForm("strftime(moment, '%Y%m')::INTEGER AS period", "month"),
    "YYYYMM under any name": TimeForm("strftime(moment, '%Y%m')::INTEGER AS mois", "month"),
    "YYYY-MM": _make_text_form("%Y-%m", "month"),
    "Mon YYYY": _make_text_form("%b %Y", "month"),
    "year and month": TimeForm("month(moment) AS VisitMonth, year(moment) AS VisitYear", "month"),
    "given year and month": TimeForm(
        "month(moment) AS b, year(moment) AS a", "month", arguments=", times := ['visits.(b, a)']"
    ),
    "month key": TimeForm(
        "date_diff('month', DATE '2019-12-01', moment) AS month_id",
        "month",
        "CREATE TABLE dim_month AS SELECT id, (DATE '2019-12-01' + to_months(id::INTEGER))::DATE AS first_day "
        "FROM range(1, 90) AS _(id)",
    ),
    "YYYY-Q": TimeForm("year(moment) || '-Q' || quarter(moment) AS period", "quarter"),
    "year and quarter": TimeForm("year(moment) AS year, quarter(moment) AS quarter", "quarter"),
}


def create_customers_and_moments(connection, seed=0):
    connection.execute(f"""
        SET threads = 1;
        CREATE OR REPLACE TABLE customers AS SELECT id, ['a', 'b', 'c'][1 + id % 3] AS plan FROM range(40) AS _(id);
        CREATE OR REPLACE TEMP TABLE moments AS
        SELECT floor((hash(n, {seed}) % 1000 / 1000) ** 2 * 40)::BIGINT AS customer_id,
               (hash(n, 1) % 9)::INTEGER AS pages,
               TIMESTAMP '2022-12-01' + to_seconds((hash(n, {seed}, 2) % 50000000)::BIGINT) AS moment
        FROM range(500) AS _(n)""")


def write_visits(connection, form, condition="true"):
    connection.execute(f"""
        CREATE OR REPLACE TABLE visits AS SELECT customer_id, pages, {form.columns} FROM moments WHERE {condition}""")
