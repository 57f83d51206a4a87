"""Windows over daily, weekly and monthly rows each hold the same number of periods."""

import duckdb
import numpy as np
import pandas as pd
import pytest

from duckrt.common.timestamps import MICROS_PER_DAY, parse_interval
from duckrt.common.workspace import Workspace
from duckrt.tasks.daily_counts import count_times
from duckrt.tasks.grain import align_interval, detect_grain
from duckrt.tasks.timeline import build_window_boundaries

MONTHS_BY_FREQUENCY = {"ME": 1, "MS": 1, "BME": 1, "BMS": 1, "QE": 3, "QS-FEB": 3, "YE": 12}


def generate_period_times(frequency, end, period_count):
    return pd.date_range(end=end, periods=period_count, freq=frequency).as_unit("us").asi8


@pytest.mark.parametrize("frequency", MONTHS_BY_FREQUENCY)
def test_aligned_windows_hold_equal_period_counts(frequency):
    rng = np.random.default_rng(0)
    workspace = Workspace(1, "100MB")
    month_count = MONTHS_BY_FREQUENCY[frequency]
    for _ in range(6):
        end = pd.Timestamp("2020-01-01") + pd.Timedelta(days=int(rng.integers(1500)))
        times = generate_period_times(frequency, end, 48) + rng.choice([0, MICROS_PER_DAY - 1])
        grain = detect_grain(count_times(np.repeat(times[:40], 10)))
        assert grain.month_count == month_count
        period_count = int(rng.integers(1, 3))
        origin = int(times[39] + rng.choice([0, 1, 10 * MICROS_PER_DAY]))
        interval = align_interval(parse_interval(f"{period_count * month_count} months", "horizon"), grain, origin)
        boundaries = build_window_boundaries(workspace, interval, origin, -12, 4)
        assert boundaries[12] == origin
        assert set(np.diff(np.searchsorted(times, boundaries, "right"))) == {period_count}
    workspace.close()


@pytest.mark.parametrize(("frequency", "day_count"), [("D", 1), ("B", 1), ("W-SUN", 7), ("2W", 14)])
def test_detect_grain_finds_days_and_weeks(frequency, day_count):
    assert detect_grain(count_times(generate_period_times(frequency, "1970-02-01", 30))).day_count == day_count


def test_detect_grain_rejects_irregular_times():
    rng = np.random.default_rng(0)
    for row_count in (3, 10, 100, 10_000):
        assert detect_grain(count_times(rng.integers(0, 700 * MICROS_PER_DAY, row_count))) is None


def create_sales(con, frequency, end, time_type="DATE"):
    times = pd.DataFrame({"period": pd.date_range(end=end, periods=400 if frequency == "D" else 30, freq=frequency)})
    con.from_df(times).to_table("periods")
    con.execute(f"""CREATE TABLE stores AS SELECT i AS id FROM range(12) _(i);
        CREATE TABLE sales AS SELECT id AS store_id, period::{time_type} AS sold_on, 1 AS units FROM stores, periods;
        DROP TABLE periods""")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("frequency", "end", "time_type", "arguments", "expected"),
    [
        ("ME", "2024-04-30", "DATE", "horizon := '1 month', steps := 3", 1),
        ("ME", "2023-02-28", "TIMESTAMP", "horizon := '1 month', active := '1 month'", 1),
        ("ME", "2024-04-30", "DATE", "horizon := '30 days'", 1),
        ("ME", "2024-04-30", "DATE", "horizon := '3 months', anchor := '2024-08-15'", 3),
        ("MS", "2024-04-01", "DATE", "horizon := '90 days'", 3),
        ("QE", "2024-06-30", "DATE", "horizon := '3 months'", 1),
        ("W", "2024-04-28", "DATE", "horizon := '30 days'", 4),
    ],
)
def test_labels_hold_whole_periods(con, frequency, end, time_type, arguments, expected):
    create_sales(con, frequency, end, time_type)
    labels = con.execute(f"SELECT DISTINCT label FROM rt_labels('stores', 'sum(sales.units)', {arguments})")
    assert labels.fetchall() == [(expected,)]


@pytest.mark.parametrize("time_type", ["DATE", "TIMESTAMP"])
def test_daily_rows_ending_at_month_end_give_calendar_months(con, time_type):
    create_sales(con, "D", "2024-04-30", time_type)
    labels = con.execute("""SELECT label = day(known_at) AND known_at::DATE = last_day(known_at)
        FROM rt_labels('stores', 'sum(sales.units)', horizon := '1 month')""")
    assert set(labels.fetchall()) == {(True,)}


@pytest.mark.slow
def test_backtest_folds_hold_whole_periods(con):
    create_sales(con, "ME", "2024-04-30")
    folds = con.execute("""SELECT DISTINCT anchor::DATE::VARCHAR, actual FROM rt_backtest('stores', 'sum(sales.units)',
        horizon := '1 month', steps := 2, folds := 2, head := 'none') ORDER BY ALL""")
    assert folds.fetchall() == [("2024-01-31", 1), ("2024-02-29", 1)]


def test_date_off_the_grain_moves_no_window(con):
    create_sales(con, "ME", "2024-04-30")
    con.execute("INSERT INTO sales VALUES (1, '2024-05-09', 1)")
    labels = con.execute(
        "SELECT max(known_at)::DATE::VARCHAR FROM rt_labels('stores', 'count(sales.*)', horizon := '1 month')"
    )
    assert labels.fetchall() == [("2024-04-30",)]


def test_horizon_without_a_period_is_refused(con):
    create_sales(con, "ME", "2024-04-30")
    with pytest.raises(duckdb.Error, match=r"'sales' has rows every 1 month.*Use horizon := '1 month'"):
        con.execute("FROM rt_labels('stores', 'sum(sales.units)', horizon := '7 days')").fetchall()
