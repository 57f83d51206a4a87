"""rt_monitor agrees with scikit-learn on outcomes that plain SQL computes, and with rt_evaluate's baselines."""

import duckdb
import numpy as np
import pytest
from sklearn import metrics

pytestmark = pytest.mark.slow

CHURN = "'customers', 'count(orders.*) = 0', horizon := '30 days'"
AS_OF_SQL = "unnest([TIMESTAMP '2024-04-10 09:30', '2024-06-01', '2024-06-20']) AS _(as_of)"
WINDOW_SQL = "FROM orders o WHERE customer_id = s.id AND ordered_at > as_of AND ordered_at <= as_of + INTERVAL 30 DAY"
CLOSED_TIMES = ["2024-04-10 09:30:00", "2024-06-01 00:00:00"]


def save_scores(con, values_sql, extra_relations=""):
    """Save arbitrary predictions for the customers that exist at each `as_of`."""
    con.execute(
        f"CREATE OR REPLACE TABLE scores AS SELECT id, as_of, {values_sql} "
        f"FROM customers, {AS_OF_SQL}{extra_relations} WHERE signed_up_at <= as_of"
    )


def fetch_metrics(con, arguments, method="duckrt", key="anchor::VARCHAR"):
    rows = con.sql(
        f"SELECT {key}, metric, value, rows FROM rt_monitor({arguments}, predictions := 'scores') "
        f"WHERE method = '{method}'"
    ).fetchall()
    result = {}
    for group, metric, value, row_count in rows:
        result.setdefault(group, {"rows": row_count})[metric] = value
    return result


def fetch_columns(con, select_list, condition):
    return [
        np.array(column)
        for column in zip(*con.sql(f"SELECT {select_list} FROM scores s WHERE {condition}").fetchall(), strict=True)
    ]


def test_binary_metrics_match_scikit_learn_for_closed_windows(shop):
    save_scores(shop, "chance(id, as_of::VARCHAR) AS probability")
    shop.execute("INSERT INTO scores FROM scores LIMIT 50")
    result = fetch_metrics(shop, CHURN)
    assert list(result) == CLOSED_TIMES
    shop.execute("CREATE OR REPLACE TABLE scores AS SELECT DISTINCT * FROM scores")
    for as_of, values in result.items():
        actual, probability = fetch_columns(shop, f"NOT EXISTS ({WINDOW_SQL}), probability", f"as_of = '{as_of}'")
        assert values["rows"] == len(actual)
        assert values["auroc"] == pytest.approx(metrics.roc_auc_score(actual, probability))
        assert values["log_loss"] == pytest.approx(metrics.log_loss(actual, probability))
    assert list(fetch_metrics(shop, f"{CHURN}, anchor := '2024-06-30'")) == CLOSED_TIMES[:1]


def test_regression_metrics_match_scikit_learn_for_each_step(shop):
    save_scores(shop, "step, 3 * chance(id, step) AS prediction", ", range(1, 3) AS steps(step)")
    arguments = "'customers', 'sum(orders.qty)', horizon := '30 days', steps := 2"
    result = fetch_metrics(shop, arguments, key="(anchor::VARCHAR, step)")
    assert list(result) == [(CLOSED_TIMES[0], 1), (CLOSED_TIMES[0], 2), (CLOSED_TIMES[1], 1)]
    for (as_of, step), values in result.items():
        window_sql = WINDOW_SQL.replace("as_of", f"as_of + INTERVAL {30 * (step - 1)} DAY")
        actual, prediction = fetch_columns(
            shop, f"(SELECT coalesce(sum(qty), 0) {window_sql}), prediction", f"as_of = '{as_of}' AND step = {step}"
        )
        assert values["mae"] == pytest.approx(metrics.mean_absolute_error(actual, prediction))
        assert values["r2"] == pytest.approx(metrics.r2_score(actual, prediction))
        assert values["coverage"] is None


def test_ranking_metrics_match_plain_sql(shop):
    save_scores(shop, "rank, 1 + (id * 7 + rank - 1) % 40 AS prediction", ", range(1, 4) AS ranks(rank)")
    result = fetch_metrics(shop, "'customers', 'list(orders.product_id)', horizon := '30 days'")
    assert list(result) == CLOSED_TIMES
    for as_of, values in result.items():
        is_hit, relevant_count = fetch_columns(
            shop,
            f"prediction IN (SELECT product_id {WINDOW_SQL}), (SELECT count(DISTINCT product_id) {WINDOW_SQL})",
            f"as_of = '{as_of}' AND EXISTS ({WINDOW_SQL})",
        )
        assert values["precision"] == pytest.approx(is_hit.mean())
        assert values["recall"] == pytest.approx((is_hit / relevant_count).sum() / values["rows"])


def test_survival_metrics_match_scikit_learn(shop):
    save_scores(shop, "step, chance(id, 'risk') ** (1 / step) AS probability", ", range(1, 4) AS steps(step)")
    arguments = "'customers', 'time_until(orders.*)', horizon := '30 days', steps := 3"
    result = fetch_metrics(shop, arguments, key="(anchor::VARCHAR, step)")
    assert list(result) == [(CLOSED_TIMES[0], 1), (CLOSED_TIMES[0], 2), (CLOSED_TIMES[1], 1)]
    for (as_of, step), values in result.items():
        first_sql = f"(SELECT epoch(min(ordered_at)) {WINDOW_SQL.replace('30 DAY', f'{30 * step} DAY')})"
        times, risks = fetch_columns(
            shop, f"coalesce({first_sql}, 1e12), probability", f"as_of = '{as_of}' AND step = {step}"
        )
        assert values["brier"] == pytest.approx(metrics.brier_score_loss(times < 1e12, risks))
        is_concordant = (np.sign(risks[:, None] - risks) + 1) / 2
        assert values["concordance"] == pytest.approx(is_concordant[times[:, None] < times].mean())


@pytest.mark.parametrize("as_of_sql", ["signed_up_at", "NULL::TIMESTAMP"])
def test_fill_in_rows_are_pooled_and_hidden_from_the_baselines(shop, as_of_sql):
    shop.execute(
        f"CREATE TABLE scores AS SELECT id::VARCHAR AS id, {as_of_sql} AS as_of, country AS actual, "
        "if(id % 2 = 0, country, 'Spain') AS prediction FROM customers WHERE signed_up_at > '2024-02-01'"
    )
    (values,) = fetch_metrics(shop, "'customers', 'country'").values()
    actual, prediction = fetch_columns(shop, "actual, prediction", "true")
    assert values["accuracy"] == pytest.approx(metrics.accuracy_score(actual, prediction))
    assert values["macro_f1"] == pytest.approx(metrics.f1_score(actual, prediction, average="macro"))
    (constant,) = fetch_metrics(shop, "'customers', 'country'", "constant").values()
    ((mode,),) = shop.sql("SELECT mode(country) FROM customers WHERE signed_up_at <= '2024-02-01'").fetchall()
    assert constant["accuracy"] == pytest.approx(np.mean(actual == mode))


@pytest.mark.parametrize(
    "arguments",
    [
        "'customers', 'sum(orders.qty)', horizon := '60 days', steps := 2, active := '90 days'",
        "'customers', 'time_until(orders.*)', horizon := '60 days', steps := 2",
        "'customers', 'count(orders.*) > 1', 'signed_up_at', horizon := '30 days'",
        "'orders.(product_id)', 'list(orders.customer_id)', horizon := '60 days'",
    ],
)
def test_saved_backtest_rows_reproduce_rt_evaluate(shop, arguments):
    shop.execute("DELETE FROM orders WHERE customer_id > 60")
    shop.execute(f"CREATE TABLE scores AS FROM rt_backtest({arguments}, folds := 1, head := 'none')")
    select_sql = "SELECT * EXCLUDE (value), round(value, 6) FROM {} ORDER BY ALL"
    evaluation_sql = f"rt_evaluate({arguments}, folds := 1, head := 'none') WHERE method <> 'transformer'"
    expected = shop.sql(select_sql.format(evaluation_sql)).fetchall()
    assert shop.sql(select_sql.format(f"rt_monitor({arguments}, predictions := 'scores')")).fetchall() == expected


@pytest.mark.parametrize(
    ("select_list", "message"),
    [
        ("id, as_of", "lacks probability"),
        ("as_of, probability", "identify a row of 'customers': id"),
        ("-id AS id, as_of, probability", "match no row of 'customers'"),
        ("id, as_of, 100 + probability AS probability", "NULL or invalid value"),
        ("id, as_of, unnest([probability, 0.5]) AS probability", "different predictions for one row"),
    ],
)
def test_unusable_predictions_raise_an_error(shop, select_list, message):
    save_scores(shop, "chance(id, 'score') AS probability")
    shop.execute(f"CREATE VIEW broken AS SELECT {select_list} FROM scores")
    with pytest.raises(duckdb.Error, match=message):
        shop.sql(f"FROM rt_monitor({CHURN}, predictions := 'broken')").fetchall()
