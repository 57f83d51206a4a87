"""What a fill-in reads for each pattern of NULLs, and rows of `new_rows` that lack a value."""

import pytest

from duckrt.common.timestamps import MICROS_PER_DAY
from duckrt.tasks import labeled
from tests.support.generated_tables import connect_with_uniform
from tests.support.small_shop import CHURN_ARGUMENTS, SMALL_SHOP_SQL

ACCOUNTS_SQL = """
CREATE TABLE accounts AS
SELECT range AS id, TIMESTAMP '2023-01-01' + to_hours(range * 3) AS created_at,
    if({is_missing}, NULL, draw_uniform(range, 1) < 0.4) AS is_company
FROM range(300);
CREATE TABLE payments AS
SELECT row_number() OVER () AS id, a.id AS account_id, created_at + to_days(1 + 9 * n::INT) AS paid_at,
    if(draw_uniform(a.id, 1) < 0.4, 300, 40) + n AS amount
FROM accounts a, range(3) AS _(n)"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("is_missing", "arguments", "is_imputation"),
    [
        ("range % 4 = 3", "", True),
        ("draw_uniform(range, 2) < 0.9", "", True),
        ("range < 100", "", True),
        ("range = 40", "", True),
        ("range % 4 = 3", ", known_at := 'created_at'", False),
        ("range >= 250", "", False),
        ("range = 299", "", False),
        ("range >= 290 OR range % 10 = 0", "", False),
        ("draw_uniform(range, 2) < (range / 300) ** 3", "", False),
        ("false", "", False),
    ],
)
def test_fill_in_has_no_cutoff_only_if_nulls_are_scattered(is_missing, arguments, is_imputation):
    with connect_with_uniform(ACCOUNTS_SQL.format(is_missing=is_missing)) as con:
        result = con.sql(f"SELECT DISTINCT as_of IS NULL FROM rt_labels('accounts', 'is_company'{arguments})")
        assert result.fetchall() == [(is_imputation,)]


@pytest.mark.slow
def test_stored_imputation_reads_later_events_whatever_the_current_nulls():
    with connect_with_uniform(ACCOUNTS_SQL.format(is_missing="range % 4 = 3")) as con:
        con.execute("CREATE TEMP TABLE model AS FROM rt_fit('accounts', 'is_company')")
        con.execute("UPDATE accounts SET is_company = if(id < 270, draw_uniform(id, 1) < 0.4, NULL)")
        result = con.sql(
            "SELECT count(*), bool_and(prediction = (draw_uniform(id, 1) < 0.4)) "
            "FROM rt_predict('accounts', 'is_company', fitted := 'model')"
        )
        assert result.fetchall() == [(30, True)]


@pytest.mark.slow
def test_untimed_predictions_do_not_depend_on_the_current_date(monkeypatch):
    script = """CREATE TABLE pets AS SELECT range AS id, draw_uniform(range, 1) AS weight,
        if(range >= 10, weight + draw_uniform(range, 2) > 1, NULL) AS is_large FROM range(150)"""
    initialize = labeled.LabeledTask.__init__
    with connect_with_uniform(script) as con:
        expected = con.sql("FROM rt_predict('pets', 'is_large')").fetchall()
        monkeypatch.setattr(
            labeled.LabeledTask,
            "__init__",
            lambda *arguments: initialize(*arguments[:-1], arguments[-1] + 3 * MICROS_PER_DAY),
        )
        assert con.sql("FROM rt_predict('pets', 'is_large')").fetchall() == expected


@pytest.mark.slow
def test_new_rows_are_filtered_by_among_and_unaffected_by_a_null_time():
    script = f"""{SMALL_SHOP_SQL} CREATE TEMP TABLE signups AS
        SELECT 100 + range AS id, if(range = 2, NULL, TIMESTAMP '2024-05-01') AS signed_up_at,
            [30, 5, 40, NULL, 50][range + 1] AS age FROM range(5);
        CREATE TEMP TABLE model AS
        FROM rt_fit({CHURN_ARGUMENTS}, among := 'count(orders.*) > 0 AND customers.age > 9')"""
    sql = f"""SELECT id, round(probability, 5) FROM rt_predict({CHURN_ARGUMENTS}, new_rows := 'signups',
        among := 'count(orders.*) > 0 AND customers.age > 9', fitted := 'model')"""
    with connect_with_uniform(script) as con:
        probabilities = dict(con.sql(sql).fetchall())
        assert list(probabilities) == [100, 102, 104]
        assert 0 < probabilities.pop(102) < 1
        con.execute("DELETE FROM signups WHERE id = 102")
        assert dict(con.sql(sql).fetchall()) == pytest.approx(probabilities, abs=1e-4)
