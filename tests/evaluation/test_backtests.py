"""rt_evaluate against scikit-learn on the predictions of rt_predict, with actual values from plain SQL."""

from datetime import datetime, timedelta

import duckdb
import numpy as np
import pytest
from sklearn import metrics
from sklearn.calibration import calibration_curve

from benchmarks.harness.metrics import compute_average_precision

pytestmark = pytest.mark.slow

METHODS = ["duckrt", "transformer", "trees", "own_past", "constant", "last_window", "seasonal_naive"]
CHURN = "'customers', 'count(orders.*) = 0', horizon := '60 days'"
LABELS = "'other.churn', 'churned', horizon := '1 month', times := ['churn.taken_at']"


def fetch_fold_metrics(con, arguments):
    """Return the metrics by anchor and method."""
    folds = {}
    for anchor, method, metric, value, rows in con.execute(f"FROM rt_evaluate({arguments})").fetchall():
        folds.setdefault(anchor, {}).setdefault(method, {"rows": rows})[metric] = value
    return folds


def build_window_sql(value, horizon, table="orders", match="customer_id = p.id", start="p.as_of"):
    window = f"ordered_at > {start} AND ordered_at <= {start} + INTERVAL '{horizon}'"
    return f"(SELECT {value} FROM {table} WHERE {match} AND {window})"


def fetch_predictions(con, arguments, outcome, where="true"):
    sql = f"SELECT p.*, {outcome} AS y FROM rt_predict({arguments}) p WHERE y IS NOT NULL AND {where}"
    return con.execute(sql).df()


def compute_binary_metrics(y, probability):
    positive_rates, mean_probabilities = calibration_curve(y, probability, n_bins=10)
    bin_sizes = np.bincount(np.searchsorted(np.linspace(0, 1, 11)[1:-1], probability))
    return {
        "rows": len(y),
        "auroc": metrics.roc_auc_score(y, probability),
        "average_precision": metrics.average_precision_score(y, probability),
        "log_loss": metrics.log_loss(y, probability),
        "calibration_error": np.average(np.abs(positive_rates - mean_probabilities), weights=bin_sizes[bin_sizes > 0]),
    }


def compute_regression_metrics(rows):
    return {
        "rows": len(rows),
        "mae": metrics.mean_absolute_error(rows.y, rows["median"]),
        "rmse": metrics.root_mean_squared_error(rows.y, rows.prediction),
        "r2": metrics.r2_score(rows.y, rows.prediction),
        "coverage": rows.y.between(rows.lower, rows.upper).mean(),
        "wape": (rows.y - rows["median"]).abs().sum() / rows.y.abs().sum(),
        "bias": (rows.prediction - rows.y).sum() / rows.y.abs().sum(),
    }


def approx_metrics(scores):
    return pytest.approx(scores, rel=1e-4, abs=1e-5)


def fetch_notices(con):
    return " ".join(notice for (notice,) in con.execute("FROM rt_notices()").fetchall())


@pytest.fixture(scope="module")
def churn_folds(store):
    return fetch_fold_metrics(store, f"{CHURN}, folds := 2")


def test_folds_are_the_latest_closed_windows(store, churn_folds):
    (end,) = store.execute("SELECT max(ordered_at) FROM orders").fetchone()
    assert list(churn_folds) == [end - timedelta(120), end - timedelta(60)]
    assert all(list(fold) == METHODS for fold in churn_folds.values())


def test_fold_metrics_match_rt_predict(store, churn_folds):
    for anchor, fold in churn_folds.items():
        rows = fetch_predictions(store, f"{CHURN}, anchor := '{anchor}'", build_window_sql("count(*) = 0", "60 days"))
        assert fold["duckrt"] == approx_metrics(compute_binary_metrics(rows.y, rows.probability))
    headless = fetch_predictions(
        store, f"{CHURN}, anchor := '{anchor}', head := 'none'", build_window_sql("count(*) = 0", "60 days")
    )
    assert fold["transformer"] == approx_metrics(compute_binary_metrics(headless.y, headless.probability))


def test_baselines_use_only_earlier_windows(store, churn_folds):
    anchor = max(churn_folds)
    rows = store.execute(f"""
        WITH labels AS (
            SELECT id, lag_count, {build_window_sql("count(*) = 0", "60 days")}::INTEGER AS y FROM (
                SELECT *, TIMESTAMP '{anchor}' - to_days(60 * lag_count::INTEGER) AS as_of
                FROM customers, range(20) _(lag_count)
            ) p WHERE signed_up_at <= as_of AND as_of >= (SELECT min(ordered_at) FROM orders)
        )
        SELECT max(y) FILTER (lag_count = 0) AS y, prior_mean,
            (coalesce(sum(y) FILTER (lag_count > 0), 0) + prior_mean) / count(*) AS row_history
        FROM labels, (SELECT avg(y) AS prior_mean FROM labels WHERE lag_count > 0) GROUP BY id, prior_mean""").df()
    assert churn_folds[anchor]["own_past"] == approx_metrics(compute_binary_metrics(rows.y, rows.row_history))
    assert churn_folds[anchor]["constant"] == approx_metrics(compute_binary_metrics(rows.y, rows.prior_mean))


def test_rt_backtest_returns_the_scored_rows(store, churn_folds):
    rows = store.execute(
        f"SELECT *, {build_window_sql('count(*) = 0', '60 days')} AS y FROM rt_backtest({CHURN}, folds := 1) p"
    ).df()
    assert list(rows.columns) == ["id", "as_of", "prediction", "probability", "actual", "anchor", "y"]
    assert (rows.actual == rows.y).all()
    assert churn_folds[max(churn_folds)]["duckrt"] == approx_metrics(
        compute_binary_metrics(rows.actual, rows.probability)
    )


def test_nullable_target_with_population_filters_matches_rt_predict(store):
    # February's window ends on the 29th, and counting back a month from there misses its anchor.
    query = """'customers', 'avg(orders.price)', horizon := '1 month', level := 0.5, active := '90 days',
        among := 'count(orders.*) > 1', rows := 'id % 5 > 0', via := ['orders.customer_id']"""
    ((anchor, fold),) = fetch_fold_metrics(store, f"{query}, anchor := '2024-03-31', folds := 1").items()
    assert anchor == datetime(2024, 2, 29)
    rows = fetch_predictions(store, f"{query}, anchor := '{anchor}'", build_window_sql("avg(price)", "1 month"))
    assert fold["duckrt"] == approx_metrics(compute_regression_metrics(rows))


def test_steps_of_a_derived_entity_match_rt_predict(store):
    query = "'orders.(product_id, qty)', 'count(orders.*)', horizon := '60 days', steps := 2, head := 'none'"
    scores = store.execute(f"FROM rt_evaluate({query}, anchor := '2024-06-01', folds := 1)").df()
    assert set(scores.anchor) == {datetime(2024, 2, 2)}
    assert "no score for 'trees'" in fetch_notices(store)
    start = "(p.as_of + to_days(60 * (p.step - 1)))"
    outcome = build_window_sql("count(*)", "60 days", match="(product_id, qty) = (p.product_id, p.qty)", start=start)
    for step, rows in fetch_predictions(store, f"{query}, anchor := '2024-02-02'", outcome).groupby("step"):
        step_scores = scores[(scores.step == step) & (scores.method == "duckrt")]
        assert dict(zip(step_scores.metric, step_scores.value, strict=True)) | {
            "rows": step_scores.rows.max()
        } == approx_metrics(compute_regression_metrics(rows))


def test_date_target_is_scored_in_days(store):
    query = "'customers', 'min(orders.ordered_at)::DATE', horizon := '60 days', head := 'none'"
    ((anchor, fold),) = fetch_fold_metrics(store, f"{query}, folds := 1").items()
    rows = fetch_predictions(
        store, f"{query}, anchor := '{anchor}'", build_window_sql("min(ordered_at)::DATE", "60 days")
    )
    days = rows[["y", "prediction", "median", "lower", "upper"]].apply(lambda dates: (dates - rows.y.min()).dt.days)
    expected = compute_regression_metrics(days)
    del expected["wape"], expected["bias"]  # relative errors are undefined for dates, whose origin is arbitrary
    assert fold["duckrt"] == approx_metrics(expected)


def test_ranking_metrics_match_rt_predict(store):
    query = "'customers', 'list(orders.product_id)', horizon := '90 days', k := 4"
    ((anchor, fold),) = fetch_fold_metrics(store, f"{query}, folds := 1").items()
    rows = fetch_predictions(
        store, f"{query}, anchor := '{anchor}'", build_window_sql("list(DISTINCT product_id)", "90 days")
    )
    lists = [(set(group.y.iloc[0]), list(group.sort_values("rank").prediction)) for _, group in rows.groupby("id")]
    assert fold["duckrt"] == approx_metrics(
        {
            "rows": len(lists),
            "map": np.mean([compute_average_precision(relevant, ranked, 4) for relevant, ranked in lists]),
            "precision": np.mean([len(relevant & set(ranked)) / 4 for relevant, ranked in lists]),
            "recall": np.mean([len(relevant & set(ranked)) / len(relevant) for relevant, ranked in lists]),
        }
    )
    assert fold["own_past"]["map"] > 1.5 * fold["constant"]["map"] > 0


def test_fill_in_holds_out_every_labeled_row(store):
    query = "'customers', 'country', '2024-06-01', head := 'none', tables := []"
    ((anchor, fold),) = fetch_fold_metrics(store, query).items()
    rows = fetch_predictions(store, f"{query}, rows := 'true'", "(SELECT country FROM customers WHERE id = p.id)")
    assert anchor == datetime(2024, 6, 1)
    assert fold["duckrt"] == approx_metrics(
        {
            "rows": len(rows),
            "accuracy": metrics.accuracy_score(rows.y, rows.prediction),
            "macro_f1": metrics.f1_score(rows.y, rows.prediction, average="macro"),
        }
    )


@pytest.mark.parametrize(
    ("query", "time", "outcome", "label_delay_days"),
    [
        (
            "'orders', 'qty', known_at := 'ordered_at + INTERVAL 20 DAY'",
            "ordered_at",
            "(SELECT qty FROM orders WHERE id = p.id)",
            20,
        ),
        (
            "'customers', 'count(orders.*)', 'signed_up_at', horizon := '60 days'",
            "signed_up_at",
            build_window_sql("count(*)", "60 days"),
            60,
        ),
    ],
    ids=["fill-in", "column anchor"],
)
def test_rows_with_their_own_cutoff_times_match_rt_predict(store, query, time, outcome, label_delay_days):
    query += ", head := 'none'"
    folds = fetch_fold_metrics(store, f"{query}, folds := 2")
    earlier, later = folds
    assert later + timedelta(label_delay_days) <= store.execute("SELECT max(ordered_at) FROM orders").fetchone()[0]
    row_filter = f"rows := $${time} > '{earlier}' AND {time} <= '{later}'$$"
    assert folds[later]["duckrt"] == approx_metrics(
        compute_regression_metrics(fetch_predictions(store, f"{query}, {row_filter}", outcome))
    )


def test_label_table_skips_windows_past_the_end_of_the_data(store):
    folds = fetch_fold_metrics(store, f"{LABELS}, folds := 2")
    assert list(folds) == [datetime(2024, 5, 1), datetime(2024, 6, 1)]
    assert "140 labels are not scored" in fetch_notices(store)
    outcome = "(SELECT churned FROM other.churn WHERE (customer_id, taken_at) = (p.customer_id, p.taken_at))"
    rows = fetch_predictions(store, f"{LABELS}, anchor := '2024-05-01'", outcome, "taken_at = '2024-05-01'")
    assert folds[datetime(2024, 5, 1)]["duckrt"] == approx_metrics(compute_binary_metrics(rows.y, rows.probability))
    assert folds[datetime(2024, 5, 1)]["own_past"]["auroc"] > 0.7


def test_anchor_list_merges_shared_folds_and_stops_at_the_end_of_the_data(store, churn_folds):
    anchors = "anchor := ['2024-03-01', '2024-04-30', '2031-01-01']"
    folds = fetch_fold_metrics(store, f"{CHURN}, {anchors}, folds := 2, head := 'none', rows := 'id < 30'")
    assert set(folds) == {datetime(2023, 11, 2), datetime(2024, 1, 1), datetime(2024, 3, 1), *churn_folds}


def test_stored_model_is_scored_only_after_its_cutoff_time(store, churn_folds):
    store.execute(f"CREATE TEMP TABLE model AS FROM rt_fit({CHURN}, anchor := '{max(churn_folds)}')")
    folds = fetch_fold_metrics(store, f"{CHURN}, fitted := 'model'")
    assert "only 1 of its folds" in fetch_notices(store)
    assert list(folds) == [max(churn_folds)]
    assert folds[max(churn_folds)]["duckrt"] == approx_metrics(churn_folds[max(churn_folds)]["duckrt"])
    with pytest.raises(duckdb.Error, match="could not predict as of 2024-01-01.*fit at an earlier anchor"):
        fetch_fold_metrics(store, f"{CHURN}, anchor := '2024-03-01', fitted := 'model'")


def test_stored_fill_in_is_not_scored_on_its_training_rows(store):
    query = "'customers', 'plan', '2024-06-01', head := 'none', tables := []"
    store.execute(f"CREATE TEMP TABLE fill_in_model AS FROM rt_fit({query})")
    with pytest.raises(duckdb.Error, match="was trained on the known rows"):
        fetch_fold_metrics(store, f"{query}, fitted := 'fill_in_model'")


def test_undefined_metric_is_null(store):
    (fold,) = fetch_fold_metrics(
        store, "'customers', 'count(orders.*) > 999', horizon := '60 days', folds := 1"
    ).values()
    assert fold["duckrt"]["auroc"] is None and fold["duckrt"]["average_precision"] is None
    assert 0 < fold["duckrt"]["log_loss"] < 0.01


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("'customers', 'count(orders.*)', horizon := '300 days'", "too long for a backtest.*is '27. days'"),
        (f"{CHURN}, folds := 0", "folds := 0 is not valid"),
        (f"{CHURN}, new_rows := 'customers'", "`new_rows` has no effect on a backtest"),
        (f"{CHURN}, rows := 'false'", "nothing to score.*no selected row"),
        ("'customers', 'plan', '2024-06-01', folds := 6", "from 1 to 5 here"),
    ],
)
def test_rt_evaluate_rejects_invalid_arguments(store, arguments, message):
    with pytest.raises(duckdb.Error, match=message):
        fetch_fold_metrics(store, arguments)


def test_empty_list_label_is_not_scored(con):
    con.execute("CREATE TABLE notes AS SELECT i AS id, ['a', 'b'][:i % 3] AS tags FROM range(60) _(i)")
    scores = con.sql("SELECT value, rows FROM rt_evaluate('notes', 'tags', head := 'none') WHERE metric = 'recall'")
    assert set(scores.fetchall()) == {(1.0, 40)}


@pytest.mark.slow
def test_trend_over_six_windows_is_not_an_annual_cycle(shop):
    call = "rt_backtest('customers', 'count(orders.*) = 0', horizon := '90 days', head := 'none', rows := 'id < 9')"
    assert shop.execute(f"SELECT count(DISTINCT as_of) FROM {call}").fetchone() == (3,)
    assert not any("annual cycle" in str(notice) for notice in shop.execute("FROM rt_notices()").fetchall())
