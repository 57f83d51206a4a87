"""A stored model answers only the query that it was fitted for, from inputs that it can read."""

import duckdb
import pytest

import duckrt
from duckrt.common.errors import DuckrtError
from duckrt.serialization import hash_check
from duckrt.serialization.fingerprint import check_fingerprint

pytestmark = pytest.mark.slow

DATABASE_SQL = """
    CREATE MACRO is_large(amount) AS amount > 3;
    CREATE TABLE customers AS SELECT i AS id FROM range(20) _(i);
    CREATE TABLE loans AS SELECT i AS id, i % 20 AS customer_id, i % 7 AS amount,
        TIMESTAMPTZ '2023-01-02 00:00:00+00' + to_hours(17 * i) AS created_at,
        CASE WHEN i % 3 > 0 THEN created_at + to_days(1 + i % 9) END AS repaid_at,
        CASE WHEN i % 3 = 0 THEN created_at + to_days(1 + i % 7) END AS defaulted_at
    FROM range(300) _(i);
    CREATE TABLE leads AS SELECT i AS id, ['web', 'store', 'phone'][1 + i % 3] AS channel,
        ['red', 'green'][1 + (hash(i) % 2)::INTEGER] AS color,
        CASE WHEN i < 240 THEN i % 3 = 0 END AS converted, CASE WHEN i < 240 THEN 'tier' || i % 3 END AS tier
    FROM range(300) _(i)"""
FORECAST_SQL = "FROM {}('customers', ?, '2023-07-01', horizon := '30 days', {})"


@pytest.fixture
def con():
    with duckdb.connect(config={"threads": 1}) as connection:
        duckrt.register(connection)
        yield connection.execute(DATABASE_SQL)


def fit_forecast(con, target):
    con.execute("CREATE TEMP TABLE model AS " + FORECAST_SQL.format("rt_fit", "head := 'none'"), [target])


def predict_forecast(con, target):
    return con.execute(FORECAST_SQL.format("rt_predict", "fitted := 'model'"), [target]).fetchall()


def test_model_refuses_another_event_column_in_any_time_zone(con):
    fit_forecast(con, "happens(loans.repaid_at)")
    expected = predict_forecast(con, "happens(loans.repaid_at)")
    con.execute("SET TimeZone = 'Asia/Tokyo'")
    assert predict_forecast(con, "happens(LOANS.Repaid_At)") == expected
    with pytest.raises(duckdb.Error, match="the event column was 'loans.repaid_at'"):
        predict_forecast(con, "happens(loans.defaulted_at)")


def test_format_1_event_column_is_recovered_from_the_target_text():
    def build_fingerprint(column):
        return {"the target": ("count", f"'happens({column})'"), "the form": ("forecast", "")}

    added = {"the revision": ("2", ""), "the event column": ("any", "")}
    stored = build_fingerprint("loans.repaid_at")
    check_fingerprint(stored, build_fingerprint("Repaid_At") | added, "model")
    with pytest.raises(DuckrtError, match="repaid_at"):
        check_fingerprint(stored, build_fingerprint("loans.defaulted_at") | added, "model")


def test_model_refuses_changed_settings_and_macros(con):
    target = "sum(loans.amount / 2) FILTER (hour(loans.created_at) < 12 AND is_large(loans.amount))"
    con.execute("SET TimeZone = 'Asia/Tokyo'")
    fit_forecast(con, target)
    con.execute("SET TimeZone = 'UTC'")
    with pytest.raises(duckdb.Error, match="Run SET TimeZone = 'Asia/Tokyo',"):
        predict_forecast(con, target)
    con.execute("SET TimeZone = 'Asia/Tokyo'; SET integer_division = true")
    with pytest.raises(duckdb.Error, match="Run SET integer_division = 'false',"):
        predict_forecast(con, target)
    con.execute("SET integer_division = 'false'")
    assert predict_forecast(con, target)
    con.execute("CREATE OR REPLACE MACRO is_large(amount) AS amount > 5")
    with pytest.raises(duckdb.Error, match="had another meaning"):
        predict_forecast(con, target)


@pytest.mark.parametrize(("target", "excluded"), [("converted", "tier"), ("tier", "converted")])
def test_model_refuses_only_unreadable_main_columns(con, target, excluded):
    arguments = f"'leads', '{target}', exclude := ['leads.{excluded}'], tables := ['leads']"
    con.execute(f"CREATE TEMP TABLE model AS FROM rt_fit({arguments}, head := 'none')")
    query = f"FROM rt_predict({arguments}, fitted := 'model')"
    con.execute("UPDATE leads SET color = 'blue', channel = if(id < 250, 'fair', upper(channel)) WHERE id >= 240")
    assert len(con.execute(query).fetchall()) == 60
    con.execute("UPDATE leads SET channel = 'ch_' || channel WHERE id >= 240")
    with pytest.raises(duckdb.Error, match="leads.channel, and in the rows to predict, 60 of 60 values are categories"):
        con.execute(query)
    con.execute("UPDATE leads SET channel = NULL WHERE id >= 240")
    with pytest.raises(duckdb.Error, match="leads.channel, and in the rows to predict, all 60 values are NULL"):
        con.execute(query)


def test_changed_hash_function_is_detected(con, monkeypatch):
    arguments = "'leads', 'converted', exclude := ['leads.tier'], tables := ['leads']"
    con.execute(f"CREATE TEMP TABLE model AS FROM rt_fit({arguments}, head := 'none')")
    con.execute(f"CREATE TEMP TABLE fold_model AS FROM rt_fit({arguments}, head := 'none', rows := 'id = 1')")
    monkeypatch.setattr(hash_check, "compute_hash_probe", lambda workspace: "other")
    con.execute(f"FROM rt_predict({arguments}, fitted := 'model')").fetchall()
    assert "hash() differs" in str(con.execute("FROM rt_notices()").fetchall())
    with pytest.raises(duckdb.Error, match="folds cannot be reproduced"):
        con.execute(f"FROM rt_predict({arguments}, fitted := 'fold_model')")
