"""A few mistyped dates move neither the span of the data nor the windows."""

import numpy as np
import pytest

from duckrt.common.timestamps import MAX_TIMESTAMP, MICROS_PER_DAY, MIN_TIMESTAMP
from duckrt.tasks.daily_counts import count_times
from duckrt.tasks.robust_span import compute_robust_range, find_robust_span

CHURN = "'customers', 'count(orders.*) = 0', horizon := '30 days'"
MISTYPED_DATES = ["2024-12-01", "2024-05-20", "2004-02-03", "2022-03-01"]


def generate_times(rng, pattern):
    """Return times over two years, in microseconds."""
    days = rng.random(int(rng.integers(3000, 30_000))) ** (0.5 if pattern == "growth" else 1) * 730
    if pattern == "weekdays":
        days = days[days % 7 < 5]
    if pattern == "seasons":
        days = days[days % 365 < 200]
    if pattern == "dates":
        days = np.floor(days)
    return ((19_000 + days) * MICROS_PER_DAY).astype(np.int64)


@pytest.mark.parametrize("pattern", ["uniform", "growth", "weekdays", "seasons", "dates"])
def test_robust_span_excludes_only_outliers(pattern):
    rng = np.random.default_rng(0)
    for _ in range(20):
        times = generate_times(rng, pattern)
        assert find_robust_span(count_times(times)).max_time == MAX_TIMESTAMP
        late = times.max() + rng.integers(400, 4000, rng.integers(1, 10)) * MICROS_PER_DAY
        early = times.min() - rng.integers(400, 4000, rng.integers(1, 10)) * MICROS_PER_DAY
        span = find_robust_span(count_times(np.concatenate([times, late, early])))
        assert span.max_time == times.max()
        assert times.min() <= span.min_time <= np.quantile(times, 0.01)


def test_robust_span_keeps_first_rows_of_new_season():
    rng = np.random.default_rng(0)
    times = generate_times(rng, "seasons")
    times = np.concatenate([times, times[times < times.min() + MICROS_PER_DAY] + 730 * MICROS_PER_DAY])
    span = find_robust_span(count_times(times))
    assert (span.min_time, span.max_time) == (MIN_TIMESTAMP, MAX_TIMESTAMP)


@pytest.mark.parametrize("times", [[], [5], [0, 10**15]])
def test_robust_range_keeps_all_of_few_times(times):
    assert compute_robust_range(np.array(times, np.int64)) == max(times, default=0) - min(times, default=0)


@pytest.fixture
def orders_con(con):
    con.execute("""CREATE TABLE customers AS SELECT i AS id FROM range(40) _(i);
        CREATE TABLE orders AS SELECT i AS id, (hash(i) % 800 // 20 * (hash(i, 1) % 9) // 8)::BIGINT AS customer_id,
            hash(i, 2) % 3 = 0 AS is_gift,
            TIMESTAMP '2023-06-01' + to_hours(5 * i) AS ordered_at FROM range(1400) _(i)""")
    return con


def insert_mistyped_orders(con):
    con.execute(
        "INSERT INTO orders SELECT 5000 + row_number() OVER (), 0, true, t::TIMESTAMP FROM unnest(?) _(t)",
        [MISTYPED_DATES],
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    "sql",
    [
        f"FROM rt_labels({CHURN}) ORDER BY ALL",
        f"FROM rt_labels({CHURN}, anchor := '2024-06-01') ORDER BY ALL",
        f"SELECT DISTINCT anchor FROM rt_backtest({CHURN}, head := 'none') ORDER BY ALL",
        "SELECT DISTINCT anchor FROM rt_backtest('orders', 'is_gift', head := 'none', folds := 1)",
        """SELECT max(known_at) FROM rt_labels('orders', 'count(orders.*)', anchor := 'ordered_at',
            horizon := '7 days', via := ['orders.customer_id'])""",
    ],
    ids=["default_anchor", "later_anchor", "forecast_folds", "fill_in_folds", "anchor_column"],
)
def test_mistyped_dates_move_no_window(orders_con, sql):
    expected = orders_con.execute(sql).fetchall()
    insert_mistyped_orders(orders_con)
    assert orders_con.execute(sql).fetchall() == expected


@pytest.mark.slow
def test_mistyped_label_does_not_postpone_stored_fit(orders_con):
    orders_con.execute("""CREATE TABLE labels AS SELECT id AS customer_id, as_of, hash(id, as_of) % 2 = 0 AS churned
            FROM customers, generate_series(TIMESTAMP '2023-07-01', TIMESTAMP '2024-02-01', INTERVAL 1 MONTH) _(as_of);
        INSERT INTO labels VALUES (1, '2025-02-01', true)""")
    query = "'labels', 'churned', horizon := '30 days'"
    orders_con.execute(f"CREATE TEMP TABLE model AS FROM rt_fit({query}, head := 'none')")
    orders_con.execute("INSERT INTO labels VALUES (2, '2024-03-15', NULL)")
    assert len(orders_con.execute(f"FROM rt_predict({query}, fitted := 'model')").fetchall()) == 1
