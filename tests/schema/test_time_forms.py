"""Property: the form in which a database writes its times does not change the results."""

import duckdb
import pytest

import duckrt
from tests.schema.time_forms import ANCHOR, FORMS, PLAIN_FORMS, QUERY, create_customers_and_moments, write_visits

pytestmark = pytest.mark.slow

# Scores cost a fit, so one form of each mechanism is scored. All are compared by their labels.
SCORED_FORMS = (
    "epoch seconds",
    "surrogate date key",
    "year and month",
)
HORIZONS = {"week": "7 days", "month": "1 month", "quarter": "3 months"}
SCORES_SQL = f"SELECT probability FROM rt_predict({QUERY}{{}}) ORDER BY id"


@pytest.fixture(scope="module")
def fetch_plain_result():
    results = {}
    with duckdb.connect() as connection:
        duckrt.register(connection)
        create_customers_and_moments(connection)

        def fetch_result(form, sql):
            if (form.plain_form, sql) not in results:
                write_visits(connection, PLAIN_FORMS[form.plain_form])
                results[form.plain_form, sql] = connection.execute(sql.format("")).fetchall()
            return results[form.plain_form, sql]

        yield fetch_result


def create_database(connection, form):
    create_customers_and_moments(connection)
    if form.setup:
        connection.execute(form.setup)
    write_visits(connection, form)


@pytest.mark.parametrize("name", FORMS)
def test_labels_equal_those_of_plain_column(con, fetch_plain_result, name):
    form = FORMS[name]
    create_database(con, form)
    horizon = HORIZONS.get(form.plain_form, "100 hours")
    arguments = f"'customers', 'sum(visits.pages)', '{ANCHOR}', horizon := '{horizon}'"
    labels_sql = f"FROM rt_labels({arguments}{{}}) WHERE label > 0 ORDER BY ALL"
    assert con.execute(labels_sql.format(form.arguments)).fetchall() == fetch_plain_result(form, labels_sql)


@pytest.mark.parametrize("name", SCORED_FORMS)
def test_scores_equal_those_of_plain_column_and_ignore_later_rows(con, fetch_plain_result, name):
    form = FORMS[name]
    create_database(con, form)
    expected = fetch_plain_result(form, SCORES_SQL)
    assert len(set(expected)) > 10
    con.execute(f"CREATE TEMP TABLE model AS FROM rt_fit({QUERY}{form.arguments})")
    assert con.execute(SCORES_SQL.format(f"{form.arguments}, fitted := 'model'")).fetchall() == expected
    write_visits(con, form, f"moment < '{ANCHOR}'")
    assert con.execute(SCORES_SQL.format(form.arguments)).fetchall() == expected
