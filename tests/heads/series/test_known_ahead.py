"""Plans and calendars are read for the forecast window, and nothing else of the future is."""

import duckdb
import numpy as np
import pandas as pd
import pytest
from pandas.testing import assert_frame_equal

from tests.support.demand_databases import SCHEMA_ARGUMENTS, Sales, connect, generate_levels, to_matrix

pytestmark = pytest.mark.slow

PRODUCT_COUNT = 24
HISTORY_DAYS = 120
STEP_COUNT = 6
DAYS = pd.date_range("2024-01-01", periods=HISTORY_DAYS + STEP_COUNT + 4)
ANCHOR = DAYS[HISTORY_DAYS]
FUTURE = np.s_[:, HISTORY_DAYS : HISTORY_DAYS + STEP_COUNT]
DAILY = f"'products', 'sum(sales.quantity)', horizon := '1 day', steps := {STEP_COUNT}, {SCHEMA_ARGUMENTS}"
AS_OF = f"{DAILY}, anchor := '{ANCHOR}'"
PLANS = "known_ahead := ['sales.(on_promotion, price)', 'Holidays']"


def generate_plans(seed):
    """Return expected sales and the tables. Promotions triple sales, fairs double them, and the elasticity is -2."""
    generator = np.random.default_rng(seed)
    shape = (PRODUCT_COUNT, len(DAYS))
    on_promotion = generator.random(shape) < 0.2
    relative_prices = generator.choice([0.8, 1, 1.2], shape)
    holiday_days = np.append(generator.choice(HISTORY_DAYS, 12, replace=False), HISTORY_DAYS + np.array([1, 4]))
    holidays = pd.DataFrame({"date": DAYS[holiday_days].date, "name": ["Fair", "Saint's day"] * 7})
    holiday_factors = np.ones(len(DAYS))
    holiday_factors[holiday_days] = [2, 0.5] * 7
    rates = generate_levels(PRODUCT_COUNT, 20, 500) * np.where(on_promotion, 3, 1) * holiday_factors
    sales = Sales(DAYS, rates / relative_prices**2)
    prices = relative_prices * np.arange(1, PRODUCT_COUNT + 1)[:, None]
    frame = sales.build_frame(seed, on_promotion=on_promotion, price=prices, visits=generator.poisson(sales.rates))
    return sales, {"sales": frame, "holidays": holidays}


@pytest.fixture(scope="module")
def planned():
    sales, frames = generate_plans(0)
    with connect(**frames) as con:
        con.execute(f"CREATE TEMP TABLE model AS FROM rt_fit({AS_OF}, {PLANS})")
        yield con, sales, con.sql(f"FROM rt_predict({AS_OF}, {PLANS}, fitted := 'model')").df()


def test_forecast_follows_promotions_prices_and_holidays(planned):
    _, sales, result = planned
    assert np.abs(to_matrix(result) / sales.rates[FUTURE] - 1).mean() < 0.06


def test_planned_rows_do_not_move_the_default_anchor(planned):
    _, _, expected = planned
    with connect(**generate_plans(0)[1]) as con:
        con.execute(f"UPDATE sales SET quantity = NULL, visits = NULL WHERE day >= '{ANCHOR}'")
        con.execute("SET VARIABLE rt_known_ahead = ['sales.on_promotion', 'sales.price', 'holidays', 'products']")
        result = con.sql(f"FROM rt_predict({DAILY})").df()
    assert (ANCHOR - result["as_of"]).max() == pd.Timedelta(microseconds=1)
    assert to_matrix(result) == pytest.approx(to_matrix(expected), rel=0.02)


@pytest.mark.parametrize("seed", [0, 1])
def test_scores_ignore_other_future_cells_row_order_and_threads(seed, planned):
    _, frames = generate_plans(seed)
    call = f"FROM rt_predict({AS_OF}, {PLANS}) ORDER BY step, id"
    expected = connect(**frames).sql(call).df() if seed else planned[2]
    with connect(2, **{name: frame.sample(frac=1, random_state=seed) for name, frame in frames.items()}) as con:
        con.execute(f"UPDATE sales SET quantity = hash(day) % 999999, visits = 0 WHERE day >= '{ANCHOR}'")
        con.execute(f"DELETE FROM sales WHERE day >= '{DAYS[HISTORY_DAYS + STEP_COUNT]}'")
        assert_frame_equal(con.sql(call).df(), expected, rtol=1e-4)


def test_explanation_names_the_plan(planned):
    con, _, _ = planned
    reasons = con.sql(f"FROM rt_explain({AS_OF}, {PLANS}, fitted := 'model', top := 100)").df()
    promotions = reasons[reasons["description"] == "mean on_promotion of sales in the forecast window"]
    assert len(promotions) == PRODUCT_COUNT * STEP_COUNT
    assert ((promotions["value"] == "1") == (promotions["effect"] > 0)).all()


def test_date_range_applies_through_the_parent():
    generator = np.random.default_rng(3)
    starts = np.arange(0, len(DAYS) - 8, 11) + generator.integers(0, 4, (3, 12))  # [brands, campaigns]
    is_running = ((np.arange(len(DAYS)) - starts[..., None]) // 4 == 0).any(1)
    brand_ids = np.arange(PRODUCT_COUNT) % 3
    sales = Sales(DAYS, generate_levels(PRODUCT_COUNT, 20, 500) * np.where(is_running[brand_ids], 2, 1))
    dates = {"starts_on": DAYS[starts.ravel()].date, "ends_on": DAYS[starts.ravel() + 3].date}
    con = connect(
        sales=sales.build_frame(),
        products=pd.DataFrame({"id": np.arange(PRODUCT_COUNT), "brand_id": brand_ids}),
        brands=pd.DataFrame({"id": np.arange(3)}),
        campaigns=pd.DataFrame({"brand_id": np.arange(3).repeat(12), **dates}),
    )
    result = con.sql(f"FROM rt_predict({AS_OF}, known_ahead := 'campaigns')").df()
    assert np.abs(to_matrix(result) / sales.rates[FUTURE] - 1).mean() < 0.06


@pytest.mark.parametrize("has_stores_table", [True, False])
def test_entity_with_no_table_reads_the_plans_of_both_its_columns(has_stores_table):
    con = connect(sales=pd.DataFrame({"product_id": range(4)}))
    con.execute("""
        CREATE TABLE stores AS SELECT id AS store_id FROM range(3) _(id);
        CREATE OR REPLACE TEMP VIEW grid AS
        SELECT store_id, id AS product_id, DATE '2024-01-01' + n::INTEGER AS day, hash(store_id, id, n) % 5 = 0 AS deal
        FROM stores, products, range(90) _(n);
        CREATE TABLE deals AS SELECT store_id, product_id, day FROM grid WHERE deal;
        CREATE OR REPLACE TABLE sales AS SELECT * EXCLUDE deal, 10 + 20 * deal::INTEGER AS units FROM grid""")
    if not has_stores_table:
        con.execute("DROP VIEW grid; DROP TABLE stores")
    call = "'sales.(store_id, product_id)', 'sum(sales.units)', horizon := '1 day', steps := 5, known_ahead := 'deals'"
    rows = con.sql(f"FROM rt_backtest({call}, folds := 1)").df()
    assert (rows["prediction"] - rows["actual"]).abs().mean() < 1


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (f"{DAILY}, known_ahead := 'sales'", "covers the target"),
        (f"{DAILY}, known_ahead := 'sales.quantity'", "covers the target"),
        (f"{DAILY}, known_ahead := 'sales.promotion'", "on_promotion"),
        (f"{DAILY}, known_ahead := 'holiday'", "holidays"),
        (f"{DAILY}, known_ahead := 'products'", "already read"),
        (f"{DAILY}, known_ahead := 'sales.price', exclude := 'sales.price'", "does not read"),
        (f"{DAILY}, known_ahead := 'holidays', head := 'none'", "no effect"),
        ("'products', 'list(sales.price)', horizon := '1 day', known_ahead := 'holidays'", "no effect"),
        ("'sales', 'price', known_ahead := 'holidays'", "no effect"),
        (f"{AS_OF}, known_ahead := 'holidays', fitted := 'model'", "known_ahead"),
    ],
)
def test_invalid_known_ahead_is_refused(planned, arguments, message):
    con, _, _ = planned
    with pytest.raises(duckdb.Error, match=message):
        con.sql(f"FROM rt_predict({arguments})").fetchall()
