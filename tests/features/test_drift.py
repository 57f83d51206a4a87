"""rt_drift ranks a planted change first, and stays below the threshold on unchanged data."""

import duckdb
import numpy as np
import pytest

import duckrt
from duckrt.features.drift.summaries import compute_distances, summarize_categories, summarize_numbers
from duckrt.serialization.stored_model import StoredModel
from tests.conftest import SQL

THRESHOLD = 0.25
CHURN = "'customers', 'count(orders.*) = 0', horizon := '30 days'"
IS_NEW = "ordered_at > '2024-03-01'"


@pytest.fixture(scope="module")
def fitted_shop():
    with duckdb.connect() as con:
        duckrt.register(con)
        con.execute((SQL / "shop.sql").read_text())
        con.execute(f"CREATE TABLE model AS FROM rt_fit({CHURN}, anchor := '2024-03-01', head := 'none')")
        yield con


@pytest.fixture
def transaction(fitted_shop):
    fitted_shop.execute("BEGIN")
    yield fitted_shop
    fitted_shop.execute("ROLLBACK")


def fetch_drifts(con, anchor="2024-03-31"):
    return con.sql(f"FROM rt_drift({CHURN}, anchor := '{anchor}', fitted := 'model')").fetchall()


@pytest.mark.slow
def test_unchanged_data_stays_below_the_threshold_and_later_rows_are_not_read(transaction):
    rows = fetch_drifts(transaction)
    assert {("orders", "price"), ("customers", "plan"), ("products", "category")} <= {row[:2] for row in rows}
    assert max(row[2] for row in rows) < THRESHOLD
    transaction.execute("DELETE FROM orders WHERE ordered_at > '2024-03-31'")
    assert fetch_drifts(transaction) == rows


@pytest.mark.slow
@pytest.mark.parametrize(
    ("statement", "expected"),
    [
        (f"UPDATE orders SET price = price * 100 WHERE {IS_NEW}", ("orders", "price", "scale")),
        ("UPDATE orders SET price = price * 100 WHERE ordered_at > '2024-03-27'", ("orders", "price", "scale")),
        ("UPDATE orders SET price = price / 100 WHERE ordered_at < '2024-01-01'", ("orders", "price", "scale")),
        (f"UPDATE orders SET qty = NULL WHERE {IS_NEW} AND id % 2 = 0", ("orders", "qty", "nulls")),
        (f"UPDATE orders SET product_id = NULL WHERE {IS_NEW}", ("orders", "product_id", "nulls")),
        ("UPDATE customers SET plan = 'tier ' || length(plan)", ("customers", "plan", "new categories")),
        ("UPDATE products SET category = category[:3]", ("products", "category", "new categories")),
        ("DELETE FROM orders WHERE ordered_at > '2024-03-25'", ("orders", "ordered_at", "missing rows")),
    ],
)
def test_planted_change_ranks_first(transaction, statement, expected):
    transaction.execute(statement)
    first, second, *_ = fetch_drifts(transaction)
    assert (*first[:2], first[-1]) == expected
    assert first[2] > THRESHOLD > second[2]


@pytest.mark.slow
def test_rows_to_predict_of_an_untimed_table_are_compared_separately(con):
    con.execute(
        "CREATE TABLE leads AS SELECT id, hash(id) % 90 + 9.5 AS budget, budget > 50 AS won FROM range(600) _(id)"
    )
    con.execute("CREATE TABLE model AS FROM rt_fit('leads', 'won', head := 'none', include := ['leads.budget'])")
    con.execute("INSERT INTO leads SELECT id + 600, budget * 100, NULL FROM leads LIMIT 30")
    ((_, column, drift, training_value, current_value, _),) = con.sql(
        "FROM rt_drift('leads', 'won', fitted := 'model')"
    ).fetchall()
    assert (column, drift > THRESHOLD) == ("budget", True)
    assert float(current_value) > 50 * float(training_value)


@pytest.mark.slow
def test_model_without_reference_statistics_must_be_fitted_again(transaction):
    model = StoredModel.from_rows(transaction.sql("FROM model").fetchall(), "model")
    model.metadata.drift_reference = None
    transaction.execute("CREATE TABLE earlier AS FROM model LIMIT 0")
    transaction.executemany("INSERT INTO earlier VALUES (?, ?, ?, ?)", model.to_rows())
    with pytest.raises(duckdb.Error, match="no reference statistics for rt_drift. Fit it again"):
        transaction.sql(f"FROM rt_drift({CHURN}, fitted := 'earlier')").fetchall()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [("", "needs a stored model"), (", anchor := '2024-01-01', fitted := 'model'", "Use a later anchor")],
)
def test_invalid_arguments_raise_an_error(fitted_shop, arguments, message):
    with pytest.raises(duckdb.Error, match=message):
        fitted_shop.sql(f"FROM rt_drift({CHURN}{arguments})").fetchall()


@pytest.mark.parametrize("seed", range(20))
def test_sampling_noise_explains_the_distance_between_samples_of_one_distribution(seed):
    generator = np.random.default_rng(seed)
    row_count = generator.integers(20, 500)
    numbers = generator.lognormal(0, 2, 1500 + row_count) * generator.choice([0, 1, 1, np.nan], 1500 + row_count)
    categories = generator.zipf(1.5, 1500 + row_count).astype(str).astype(object)
    for summarize, values in ((summarize_numbers, numbers), (summarize_categories, categories)):
        reference = summarize(values[:1500])
        distances, noise = compute_distances(reference, summarize(values[1500:]), reference.categories)
        assert (distances - noise).max() < THRESHOLD / 2
