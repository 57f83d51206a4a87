"""Labels that become available after a delay, and end times that have not come yet."""

import numpy as np
import pytest

from duckrt.common.timestamps import MAX_TIMESTAMP
from duckrt.tasks.censoring import LabelDelays, estimate_resolved_fractions
from duckrt.tasks.end_times import DurationTail
from tests.support.generated_tables import connect_with_uniform

TICKETS_SQL = """
CREATE TABLE tickets AS SELECT id, opened_at, priority, if(closing_time < '2024-02-10', closing_time, NULL) AS closed_at
FROM (
    SELECT range AS id, TIMESTAMP '2024-01-01' + to_minutes(range * 40) AS opened_at, range % 3 AS priority,
        opened_at + to_minutes((1440 * (1 + 10 * draw_uniform(range, 1)))::INTEGER) AS closing_time
    FROM range(1440))"""
SLOW_TICKET_ARGUMENTS = "'tickets', 'closed_at > opened_at + INTERVAL 6 DAY', known_at := 'closed_at'"
LEASES_SQL = """
CREATE TEMP TABLE truth AS
SELECT range AS id, TIMESTAMP '2022-01-01' + to_hours(range * 12) AS signed_at, range % 3 AS floor_count,
    signed_at + to_hours(1 - (24 * 300 * ln(draw_uniform(range, 1)))::INTEGER) AS actual
FROM range(1460);
CREATE TABLE leases AS SELECT * EXCLUDE (actual), if(actual < '2024-01-01', actual, NULL) AS vacated_at FROM truth"""


def generate_delays(seed, label_sign):
    rng = np.random.default_rng(seed)
    row_times = np.arange(2000) * 10
    delays = rng.integers(1, 3000, 2000)
    labels = delays * label_sign > 1500 * label_sign if label_sign else rng.random(2000) < 0.5
    return LabelDelays(row_times, row_times + delays, labels.astype(float))


def test_resolved_fractions_equal_kaplan_meier_by_hand():
    delays, fractions = estimate_resolved_fractions(np.array([1, 2, 2, 3, 4]), np.array([1, 1, 0, 1, 0], bool))
    assert delays.tolist() == [1, 2, 3]
    assert fractions == pytest.approx([0.2, 0.4, 0.7])


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("label_sign", [1, -1])
def test_maturity_time_precedes_the_cutoff_by_the_longest_delays(seed, label_sign):
    assert 15_000 - 3000 <= generate_delays(seed, label_sign).find_maturity_time(15_000) <= 15_000 - 2800


@pytest.mark.parametrize("seed", range(3))
def test_maturity_time_is_none_if_labels_do_not_depend_on_delays(seed):
    assert generate_delays(seed, 0).find_maturity_time(15_000) is None


def test_maturity_time_ignores_everything_after_the_cutoff():
    delays = generate_delays(0, 1)
    is_known = delays.available_times[:1501] <= 15_000
    earlier = LabelDelays(
        delays.row_times[:1501],
        np.where(is_known, delays.available_times[:1501], MAX_TIMESTAMP),
        np.where(is_known, delays.labels[:1501], np.nan),
    )
    assert earlier.find_maturity_time(15_000) == delays.find_maturity_time(15_000)


@pytest.mark.parametrize("seed", range(5))
def test_conditioned_durations_are_ordered_and_exceed_the_ages(seed):
    rng = np.random.default_rng(seed)
    lower, median, upper = np.sort(rng.normal(20, 30, (3, 200)), 0)
    ages = rng.exponential(10.0**seed, 200)
    tail = DurationTail(rng.random(), rng.exponential(50), rng.exponential(50))
    result = tail.condition_on_ages({"lower": lower, "median": median, "upper": upper}, ages, 0.8)
    assert (np.diff([ages, result["lower"], result["median"], result["upper"]], axis=0) >= 0).all()
    assert (result["prediction"] > ages).all()


@pytest.mark.slow
def test_known_at_gives_unbiased_predictions_and_backtest_folds():
    with connect_with_uniform(TICKETS_SQL) as con:
        (mean,) = con.execute(
            f"SELECT avg(probability) FROM rt_predict({SLOW_TICKET_ARGUMENTS}, rows := 'id >= 1400')"
        ).fetchall()[0]
        (rate,) = con.execute(
            f"SELECT avg(actual::INT) FROM rt_backtest({SLOW_TICKET_ARGUMENTS}, folds := 1)"
        ).fetchall()[0]
    assert mean == pytest.approx(0.5, abs=0.1)
    assert rate == pytest.approx(0.5, abs=0.12)


@pytest.mark.slow
@pytest.mark.parametrize("anchor", ["NULL", "'2023-09-01'"])
def test_open_end_times_lie_in_the_future_and_are_calibrated(anchor):
    arguments = f"'leases', 'vacated_at', {anchor}"
    with connect_with_uniform(LEASES_SQL) as con:
        con.execute(f"CREATE TEMP TABLE result AS FROM rt_predict({arguments})")
        con.execute(f"CREATE TEMP TABLE model AS FROM rt_fit({arguments})")
        is_future, below_median, coverage, as_of = con.sql(
            """SELECT bool_and(least(prediction, lower) >= as_of), avg((actual < median)::INT),
                avg((actual BETWEEN lower AND upper)::INT), min(as_of)::DATE::VARCHAR
            FROM result JOIN truth USING (id)"""
        ).fetchall()[0]
        stored = con.sql(f"FROM rt_predict({arguments}, fitted := 'model')").fetchall()
        assert stored == con.sql("FROM result").fetchall()
        explained = con.sql(f"SELECT id, prediction FROM rt_explain({arguments}, fitted := 'model', top := 1)").df()
        expected = con.sql("SELECT id, prediction FROM result").df().set_index("id")["prediction"]
    assert is_future
    assert as_of == ("2023-12-31" if anchor == "NULL" else "2023-09-01")
    assert below_median == pytest.approx(0.5, abs=0.1)
    assert coverage == pytest.approx(0.8, abs=0.1)
    assert (explained.set_index("id")["prediction"] - expected).dropna().dt.total_seconds().abs().max() < 3600


@pytest.mark.slow
def test_explanation_of_an_open_row_adds_up_to_its_prediction():
    arguments = f"{SLOW_TICKET_ARGUMENTS}, rows := 'closed_at IS NULL AND id < 1330'"
    with connect_with_uniform(TICKETS_SQL) as con:
        expected = dict(con.sql(f"SELECT id, probability FROM rt_predict({arguments})").fetchall())
        totals = con.sql(
            f"SELECT id, any_value(baseline) + sum(effect) FROM rt_explain({arguments}, top := 1000) GROUP BY id"
        )
        assert dict(totals.fetchall()) == pytest.approx(expected, abs=1e-4)
