"""Forecasts of generated series, against their expected values."""

import duckdb
import numpy as np
import pandas as pd
import pytest
from pandas.testing import assert_frame_equal

from tests.support.demand_databases import SCHEMA_ARGUMENTS, Sales, connect, generate_levels, to_matrix

pytestmark = pytest.mark.slow

PRODUCT_COUNT = 30
NEW_PRODUCT_COUNT = 2
HISTORY_MONTHS = 46
STEP_COUNT = 12
MONTHLY = f"'products', 'sum(sales.quantity)', horizon := '1 month', {SCHEMA_ARGUMENTS}"
YEAR_AHEAD = f"{MONTHLY}, anchor := '2023-11-01', steps := {STEP_COUNT}"


@pytest.fixture(scope="module")
def monthly():
    """Toys peak in December and garden products in June. All grow by 1% a month, and two began three months ago."""
    days = pd.date_range("2020-01-31", periods=HISTORY_MONTHS + STEP_COUNT, freq="ME")
    is_toy = np.arange(PRODUCT_COUNT) % 2 == 0
    is_peak = days.month.to_numpy() == np.where(is_toy, 12, 6)[:, None]
    rates = generate_levels(PRODUCT_COUNT, 30, 30_000) * np.where(is_peak, 3, 1) * 1.01 ** np.arange(len(days))
    rates[:NEW_PRODUCT_COUNT, : HISTORY_MONTHS - 3] = 0
    sales = Sales(days, rates)
    products = pd.DataFrame({"id": np.arange(PRODUCT_COUNT), "department_id": np.where(is_toy, 1, 2)})
    with connect(sales=sales.build_frame(), products=products, departments=pd.DataFrame({"id": [1, 2]})) as con:
        con.execute(f"CREATE TEMP TABLE model AS FROM rt_fit({YEAR_AHEAD})")
        yield con, sales, con.sql(f"FROM rt_predict({YEAR_AHEAD}, fitted := 'model')").df()


def test_forecast_follows_scale_season_and_growth(monthly):
    _, sales, result = monthly
    ratios = to_matrix(result) / sales.rates[:, HISTORY_MONTHS:]
    assert np.abs(ratios[NEW_PRODUCT_COUNT:] - 1).mean() < 0.05
    assert np.abs(ratios.mean(0) - 1).max() < 0.08


def test_new_product_borrows_the_season_of_its_parent(monthly):
    _, sales, result = monthly
    ratios = (to_matrix(result) / sales.rates[:, HISTORY_MONTHS:])[:NEW_PRODUCT_COUNT]
    assert np.abs(ratios - 1).max() < 0.25


def test_result_has_windows_in_step_order(monthly):
    _, _, result = monthly
    assert list(result.columns[-2:]) == ["window_start", "window_end"]
    assert result["step"].is_monotonic_increasing
    windows = result[["window_start", "window_end"]].drop_duplicates()
    assert list(windows["window_start"]) == list(pd.date_range("2023-11-01", periods=STEP_COUNT, freq="MS"))
    assert list(windows["window_end"]) == list(pd.date_range("2023-12-01", periods=STEP_COUNT, freq="MS"))


def test_stored_model_equals_a_direct_call_on_any_rows(monthly):
    con, _, result = monthly
    subset = con.sql(f"FROM rt_predict({YEAR_AHEAD}, rows := 'id % 7 = 1')").df()
    assert_frame_equal(subset, result[result["id"] % 7 == 1].reset_index(drop=True), rtol=1e-5)


def test_stored_model_keeps_the_season_at_a_later_anchor(monthly):
    con, sales, _ = monthly
    result = con.sql(f"FROM rt_predict({MONTHLY}, anchor := '2024-04-01', steps := {STEP_COUNT}, fitted := 'model')")
    ratios = to_matrix(result.df())[:, :7] / sales.rates[:, HISTORY_MONTHS + 5 :]
    assert np.abs(ratios - 1).mean() < 0.07


def test_explanation_names_the_season_and_sums_to_the_prediction(monthly):
    con, _, result = monthly
    reasons = con.sql(f"FROM rt_explain({YEAR_AHEAD}, fitted := 'model', rows := 'id = 4', top := 100)").df()
    by_step = reasons.groupby("step")
    expected = to_matrix(result)[4]
    assert by_step["prediction"].first().to_numpy() == pytest.approx(expected, rel=1e-4)
    assert (by_step["effect"].sum() + by_step["baseline"].first()).to_numpy() == pytest.approx(expected, rel=1e-4)
    seasonal = reasons[reasons["description"].str.startswith("seasonal index")].set_index("step")
    assert seasonal["effect"][2] > 0.5 * expected[1]  # December
    assert seasonal["effect"][3] < 0


def test_naive_baselines_repeat_past_windows(monthly):
    con, sales, _ = monthly
    scores = con.sql(f"FROM rt_evaluate({MONTHLY}, steps := 2, folds := 1, head := 'none')").df()
    scores = scores.set_index(["method", "metric", "step"])["value"]
    quantities = sales.build_frame()["quantity"].to_numpy().reshape(sales.rates.shape)
    for step, window in ((1, -2), (2, -1)):
        actual = quantities[:, window]
        for method, repeated in (("last_window", quantities[:, -3]), ("seasonal_naive", quantities[:, window - 12])):
            assert scores[method, "wape", step] == pytest.approx(np.abs(repeated - actual).sum() / actual.sum())
            assert scores[method, "bias", step] == pytest.approx(repeated.sum() / actual.sum() - 1)


def test_default_folds_span_the_year_and_include_a_peak(monthly):
    con, _, _ = monthly
    rows = con.sql(f"FROM rt_backtest({MONTHLY}, head := 'none', rows := 'id = 4')").df()
    window_starts = rows["as_of"] + pd.Timedelta(days=1)
    assert (window_starts.max() - window_starts.min()).days > 330
    assert set(window_starts.dt.month) & {6, 12}


def test_steps_beyond_the_history_are_refused(monthly):
    con, _, _ = monthly
    with pytest.raises(duckdb.Error, match="times 80 steps is too long"):
        con.sql(f"FROM rt_predict({MONTHLY}, steps := 80)").fetchall()


def test_intervals_widen_with_the_step_and_cover_a_random_walk():
    days = pd.date_range("2023-01-01", periods=48, freq="7D")
    walks = np.cumsum(np.random.default_rng(2).normal(0, 0.08, (150, len(days))), 1)
    frame = Sales(days, generate_levels(150, 500, 5000) * np.exp(walks)).build_frame()
    call = f"'products', 'sum(sales.quantity)', '{days[39].date()} 23:59:59.999999', horizon := '7 days', steps := 8"
    result = connect(sales=frame).sql(f"FROM rt_predict({call}, {SCHEMA_ARGUMENTS})").df()
    lower, upper = to_matrix(result, "lower"), to_matrix(result, "upper")
    actual = frame["quantity"].to_numpy().reshape(150, -1)[:, 40:]
    assert (np.diff((upper - lower).mean(0)) > 0).all()
    assert 0.74 < ((lower <= actual) & (actual <= upper)).mean() < 0.86


def test_binary_forecast_follows_the_day_of_the_week():
    days = pd.date_range("2024-01-01", periods=70 + 7)
    rates = generate_levels(40, 0.5, 2) * np.where(days.day_of_week >= 5, 0.05, 1)
    frame = Sales(days, rates).build_frame().query("quantity > 0")
    call = f"'products', 'count(sales.*) = 0', '{days[70].date()}', horizon := '1 day', steps := 7"
    result = connect(sales=frame).sql(f"FROM rt_predict({call}, {SCHEMA_ARGUMENTS})").df()
    assert np.abs(to_matrix(result, "probability") - np.exp(-rates[:, 70:])).mean() < 0.07


def test_single_series_with_both_signs_keeps_its_season():
    days = pd.date_range("2019-01-31", periods=60, freq="ME")
    expected = 10 * np.sin(2 * np.pi * days.month.to_numpy() / 12)
    frame = pd.DataFrame({"product_id": 0, "day": days.date, "quantity": expected + np.cos(np.arange(60) ** 2)})
    call = "'products', 'avg(sales.quantity)', '2023-01-01', horizon := '1 month', steps := 12"
    result = connect(sales=frame).sql(f"FROM rt_predict({call}, {SCHEMA_ARGUMENTS})").df()
    assert np.abs(to_matrix(result)[0] - expected[48:]).mean() < 2
    assert (result["probability_defined"] > 0.9).all()
