"""time_until(): its labels, its curves and its backtests."""

import duckdb
import numpy as np
import pytest

from duckrt.evaluation.survival import compute_concordance
from duckrt.tasks.hazards import compute_median_times
from tests.support.generated_tables import connect_with_uniform

DATABASE_SQL = """
CREATE TEMP TABLE lifetimes AS
SELECT range AS id, DATE '2022-01-01' + (range * 0.9)::INTEGER AS started_on, range % 2 AS tier,
    100 + 400 * tier AS mean_days, started_on + 1 - (mean_days * ln(draw_uniform(range, 1)))::INTEGER AS last_day
FROM range(800);
CREATE TABLE contracts AS SELECT id, started_on, tier, if(last_day < '2024-01-01', last_day, NULL) AS ended_on
FROM lifetimes;
CREATE TABLE pumps AS SELECT range AS id, TIMESTAMP '2023-01-01' + to_days(range::INT) AS installed_at FROM range(40);
CREATE TABLE faults AS
SELECT range AS id, range % 40 AS pump_id, range % 3 AS severity,
    TIMESTAMP '2023-03-01' + to_hours((draw_uniform(range, 2) * 7000)::INT) AS logged_at
FROM range(300)"""
CONTRACT_ARGUMENTS = "'contracts', 'time_until(contracts.ended_on)', horizon := '30 days', steps := 4"


@pytest.fixture(scope="module")
def database():
    with connect_with_uniform(DATABASE_SQL) as con:
        yield con


@pytest.fixture(scope="module")
def curves(database):
    return database.sql(f"FROM rt_predict({CONTRACT_ARGUMENTS})").df()


@pytest.mark.parametrize("seed", range(10))
def test_concordance_equals_the_count_over_all_pairs(seed):
    durations, risks = np.random.default_rng(seed).integers(0, 3 + 5 * seed, (2, 60))
    is_pair = durations[:, None] < durations
    scores = (np.sign(risks[:, None] - risks) + 1) / 2
    assert compute_concordance(durations, risks) == pytest.approx(scores[is_pair].mean())


def test_median_time_is_interpolated_at_a_constant_rate_or_null():
    hazards = np.array([[0.75, 0.1], [0.0, 0.5], [0.2, 0.2]])
    medians = compute_median_times(hazards, np.tile([0, 1000, 2000], (3, 1)))
    assert medians[:2].tolist() == pytest.approx([500, 2000], abs=1)
    assert medians.mask.tolist() == [False, False, True]


@pytest.mark.parametrize("anchor", ["NULL", "'2023-11-05'", "'installed_at'"])
def test_labels_equal_the_first_matching_event_in_each_window(database, anchor):
    result = database.sql(
        f"""SELECT count(DISTINCT step), bool_and(coalesce(first_fault > as_of + to_days(20 * (step - 1)), true)),
            bool_and(label = coalesce(first_fault <= as_of + to_days(20 * step), false)),
            count(*) = count(DISTINCT (id, known_at))
        FROM rt_labels('pumps', 'time_until(faults.*) FILTER (severity > 0)', {anchor}, horizon := '20 days',
            steps := 5) l,
        (SELECT min(logged_at) AS first_fault FROM faults WHERE pump_id = l.id AND severity > 0
            AND logged_at > as_of)"""
    )
    assert result.fetchall() == [(5, True, True, True)]


def test_event_table_with_one_row_for_each_entity_ends_the_risk():
    script = f"""{DATABASE_SQL};
        CREATE TABLE notices AS SELECT id AS contract_id, ended_on AS sent_on FROM contracts WHERE ended_on NOT NULL;
        ALTER TABLE contracts DROP ended_on"""
    with connect_with_uniform(script) as con:
        result = con.sql(
            "SELECT bool_and(as_of::DATE < last_day) "
            "FROM rt_labels('contracts', 'time_until(notices.*)', horizon := '30 days') JOIN lifetimes USING (id)"
        )
        assert result.fetchall() == [(True,)]


@pytest.mark.parametrize(
    ("target", "arguments", "message"),
    [
        ("time_until(contracts.ended_on) > 3", "", "whole target"),
        ("time_until(contracts.tier)", "", "needs (a DATE or TIMESTAMP|one date)"),
        ("time_until(ended_on, started_on)", "", "one date column or one table"),
        ("time_until(ended_on)", ", kind := 'binary'", "Remove `kind`"),
        ("time_until(ended_on)", ", anchor := '2021-01-01'", "later anchor"),
        ("happens(ended_on)", ", kind := 'survival'", "does not suit"),
    ],
)
def test_invalid_call_raises_an_error_with_the_fix(database, target, arguments, message):
    with pytest.raises(duckdb.Error, match=message):
        database.sql(f"FROM rt_labels('contracts', '{target}', horizon := '30 days'{arguments})").fetchall()


@pytest.mark.slow
def test_curves_cover_the_open_rows_and_match_the_true_survival(database, curves):
    truth = database.sql("SELECT id, mean_days FROM lifetimes WHERE last_day >= '2024-01-01'").df().set_index("id")
    probabilities = curves.pivot(index="id", columns="step", values="probability")
    assert probabilities.index.tolist() == truth.index.tolist()
    assert (np.diff(probabilities) >= 0).all()
    expected = 1 - np.exp(-30 * np.arange(1, 5) / truth.to_numpy())
    assert np.abs((probabilities - expected).groupby(truth["mean_days"]).mean()).max(axis=None) < 0.08
    has_median = curves.groupby("id")["median"].first().notna()
    assert has_median.any()
    assert (has_median == (probabilities[4] >= 0.5)).all()


@pytest.mark.slow
def test_stored_model_and_explanations_repeat_the_curves(database, curves):
    database.execute(f"CREATE TEMP TABLE model AS FROM rt_fit({CONTRACT_ARGUMENTS})")
    arguments = f"{CONTRACT_ARGUMENTS}, fitted := 'model', rows := 'id >= 790'"
    expected = curves[curves["id"] >= 790]["probability"].to_numpy()
    stored = database.sql(f"FROM rt_predict({arguments})").df()
    explained = database.sql(
        f"""SELECT any_value(probability) AS probability, any_value(baseline) + sum(effect) AS total
        FROM rt_explain({arguments}, top := 1000) GROUP BY id, step ORDER BY id, step"""
    ).df()
    for actual in (stored["probability"], explained["probability"], explained["total"]):
        assert actual.to_numpy() == pytest.approx(expected, abs=1e-4)
    with pytest.raises(duckdb.Error, match="another question"):
        database.sql(f"FROM rt_predict({arguments.replace('time_until', 'happens')})").fetchall()


@pytest.mark.slow
def test_backtest_equals_a_prediction_without_the_later_rows(database):
    rows = database.sql(f"FROM rt_backtest({CONTRACT_ARGUMENTS}, folds := 1) JOIN lifetimes USING (id)").df()
    rows = rows.sort_values(["id", "step"])
    anchor = rows["anchor"].iloc[0]
    assert (rows["actual"] == (rows["last_day"] <= anchor + rows["step"] * np.timedelta64(30, "D"))).all()
    assert (rows["event_time"].notna() == rows["actual"]).all()
    scores = database.sql(
        f"SELECT metric, value FROM rt_evaluate({CONTRACT_ARGUMENTS}, folds := 1) WHERE method = 'duckrt' AND step = 4"
    )
    scores = dict(scores.fetchall())
    assert scores["concordance"] > 0.6
    assert scores["brier"] == pytest.approx(((rows["probability"] - rows["actual"]) ** 2)[rows["step"] == 4].mean())
    script = f"""{DATABASE_SQL}; DELETE FROM contracts WHERE started_on > '{anchor}';
        UPDATE contracts SET ended_on = NULL WHERE ended_on > '{anchor}'"""
    with connect_with_uniform(script) as con:
        earlier = con.sql(f"FROM rt_predict({CONTRACT_ARGUMENTS}, anchor := '{anchor}')").df()
    assert earlier["probability"].to_numpy() == pytest.approx(rows["probability"].to_numpy(), abs=1e-4)
