"""A partial last period or a stopped table gives the clean result, or an error with a fix that does."""

import re

import duckdb
import numpy as np
import pytest

from duckrt.common.timestamps import MICROS_PER_DAY
from duckrt.tasks.daily_counts import DailyCounts
from duckrt.tasks.incomplete_loads import find_partial_period
from duckrt.tasks.robust_span import find_robust_span

DEMAND = "'products', 'sum(sales.units)', horizon := '7 days'"
CHURN = "'customers', 'count(orders.*) = 0', horizon := '30 days'"
SUGGESTION_PATTERN = r"\w+ := (?:\[[^\]]*\]|'[^']*')"


def has_partial_week(weekly_totals):
    times = (19_000 + 7 * np.arange(len(weekly_totals))) * MICROS_PER_DAY
    counts = DailyCounts(times, times, np.full(len(times), 50), weekly_totals[:, None])
    return find_partial_period(find_robust_span(counts), 0) is not None


def test_partial_period_is_told_from_noise_and_seasons():
    rng = np.random.default_rng(0)
    for _ in range(100):
        weeks = np.arange(rng.integers(60, 200))
        totals = rng.lognormal(0.002 * weeks + 0.3 * np.sin(weeks * 2 * np.pi / 52), rng.uniform(0, 0.05))
        assert not has_partial_week(totals)
        totals[-1] *= rng.integers(1, 5) / 7
        assert has_partial_week(totals)
        totals[-53] *= 0.3
        assert not has_partial_week(totals)


def test_partial_month_is_found_in_high_season():
    months = np.arange("2015-01", "2021-01", dtype="datetime64[M]")
    times = months.astype("datetime64[us]").astype(np.int64)
    totals = np.tile([5, 4, 6, 7, 9, 12, 15, 14, 9, 6, 5, 16], 6) * np.random.default_rng(0).lognormal(0, 0.03, 72)
    for fraction in (1, 0.5):
        counts = DailyCounts(times, times, np.full(72, 50), np.append(totals[:-1], fraction * totals[-1])[:, None])
        assert (find_partial_period(find_robust_span(counts), 0) is not None) == (fraction < 1)


def fetch_suggestions(con, sql, table_name):
    with pytest.raises(duckdb.Error, match=f"'{table_name}'") as error:
        con.execute(sql).fetchall()
    return re.findall(SUGGESTION_PATTERN, str(error.value).partition("\n\nLINE")[0])


@pytest.fixture
def sales_con(con):
    con.execute("""CREATE TABLE products AS SELECT i AS id FROM range(400) _(i);
        CREATE TABLE sales AS SELECT id AS product_id, DATE '2023-01-02' + 7 * week::INT AS sold_on,
            (70 + hash(id, week) % 20)::INT AS units FROM products, range(20) _(week)""")
    return con


@pytest.mark.slow
@pytest.mark.parametrize(
    "change_sql",
    [
        "UPDATE sales SET units = units * 2 // 7 WHERE sold_on = '2023-05-15'",
        "DELETE FROM sales WHERE sold_on = '2023-05-15' AND product_id > 150",
    ],
    ids=["low_values", "missing_rows"],
)
def test_partial_period_is_not_trained_on(sales_con, change_sql):
    sales_con.execute(change_sql)
    labels = sales_con.execute(f"FROM rt_labels({DEMAND}) ORDER BY ALL").fetchall()
    anchor, include = fetch_suggestions(sales_con, f"FROM rt_labels({DEMAND}, anchor := '2023-05-16')", "sales")
    assert sales_con.execute(f"FROM rt_labels({DEMAND}, {anchor}) ORDER BY ALL").fetchall() == labels
    assert len(sales_con.execute(f"FROM rt_labels({DEMAND}, {include})").fetchall()) == len(labels) + 400
    sales_con.execute("DELETE FROM sales WHERE sold_on = '2023-05-15'")
    assert sales_con.execute(f"FROM rt_labels({DEMAND}) ORDER BY ALL").fetchall() == labels


@pytest.mark.slow
def test_pushdown_finds_partial_period_and_outliers(sales_con, monkeypatch):
    sales_con.execute(f"CREATE TEMP TABLE model AS FROM rt_fit({DEMAND}, anchor := '2023-05-01', head := 'none')")
    sales_con.execute("""UPDATE sales SET units = units // 3 WHERE sold_on = '2023-05-15';
        INSERT INTO sales VALUES (300, '2024-05-15', 80), (301, '2013-05-15', 80)""")
    sql = f"SELECT id, as_of::DATE::VARCHAR, prediction FROM rt_predict({DEMAND}, rows := 'id = 7', fitted := 'model')"
    expected = sales_con.execute(sql).fetchone()
    monkeypatch.setattr("duckrt.pushdown.requests.LARGE_TABLE_ROW_COUNT", 0)
    assert sales_con.execute(sql).fetchone() == (7, "2023-05-08", pytest.approx(expected[2]))


@pytest.fixture
def logins_con(con):
    con.execute("""CREATE TABLE customers AS SELECT i AS id FROM range(50) _(i);
        CREATE TABLE orders AS SELECT (hash(i) % 50)::BIGINT AS customer_id, i % 3 = 0 AS is_gift,
            TIMESTAMP '2023-01-01' + to_hours(12 * i) AS ordered_at FROM range(1460) _(i);
        CREATE TABLE logins AS SELECT (hash(i) % 50)::BIGINT AS customer_id,
            TIMESTAMP '2023-01-01' + to_hours(3 * i) AS logged_in_at FROM range(5840) _(i)""")
    return con


@pytest.mark.slow
def test_stopped_table_error_suggests_working_fixes(logins_con, monkeypatch):
    logins_con.execute(f"CREATE TEMP TABLE model AS FROM rt_fit({CHURN}, anchor := '2024-11-01', head := 'none')")
    logins_con.execute("DELETE FROM logins WHERE logged_in_at > '2024-12-05'")
    monkeypatch.setattr("duckrt.pushdown.requests.LARGE_TABLE_ROW_COUNT", 0)
    for arguments in (f"{CHURN}, head := 'none'", f"{CHURN}, fitted := 'model', rows := 'id = 1'"):
        suggestions = fetch_suggestions(logins_con, f"FROM rt_predict({arguments})", "logins")
        assert len(suggestions) >= 2
        for suggestion in suggestions:
            assert logins_con.execute(f"FROM rt_predict({arguments}, {suggestion})").fetchall()


@pytest.mark.slow
def test_stopped_table_is_refused_in_fill_in(logins_con):
    logins_con.execute("""DELETE FROM logins WHERE logged_in_at > '2024-12-05';
        UPDATE orders SET is_gift = NULL WHERE ordered_at > '2024-12-28'""")
    assert "exclude := ['logins']" in fetch_suggestions(logins_con, "FROM rt_predict('orders', 'is_gift')", "logins")


@pytest.mark.slow
@pytest.mark.parametrize(
    "condition",
    ["month(logged_in_at) = 12", "logged_in_at > '2024-01-01'", "logged_in_at > '2024-12-28'"],
    ids=["season", "retired_table", "short_delay"],
)
def test_natural_gap_is_accepted(logins_con, condition):
    logins_con.execute(f"DELETE FROM logins WHERE {condition}")
    assert logins_con.execute(f"FROM rt_context({CHURN}, rows := 'id = 1')").fetchall()
