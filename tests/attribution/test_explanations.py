"""rt_explain."""

from dataclasses import replace

import duckdb
import numpy as np
import pytest

import duckrt
from benchmarks.datasets.planted_causes import CASES, measure_top_reason_accuracy
from benchmarks.rtj_task import TINY_CONFIG, write_random_checkpoint
from duckrt.attribution import contexts
from duckrt.attribution.tree_paths import TreePathExplainer
from duckrt.common.workspace import Workspace
from duckrt.heads.gbdt import GbdtModel
from duckrt.sampler.rtj import walks

CHURN_QUERY = "'customers', 'count(orders.*) = 0', '2024-06-01', horizon := '60 days'"
ALL_ATTRIBUTIONS = "top := 1000"


def assert_effects_sum_to_score(con, arguments, score, key_columns=("id",)):
    """Assert that the predictions equal rt_predict's, and that the baseline plus the effects equals `score`."""
    attributions = con.execute(f"FROM rt_explain({arguments}, {ALL_ATTRIBUTIONS})").df()
    predictions = con.execute(f"FROM rt_predict({arguments})").df().set_index(list(key_columns)).sort_index()
    by_prediction = attributions.groupby(list(key_columns))
    score_std = predictions[score].std()
    assert len(by_prediction) == len(predictions) and score_std > 0
    assert np.allclose(
        by_prediction.baseline.first() + by_prediction.effect.sum(),
        predictions[score],
        atol=1e-4 * score_std,
        rtol=1e-6,
    )
    assert np.allclose(by_prediction[score].first(), predictions[score], atol=1e-4 * score_std, rtol=1e-6)
    if score != "prediction":
        assert list(by_prediction.prediction.first()) == list(predictions.prediction)
    assert by_prediction.effect.apply(lambda effects: effects.abs().is_monotonic_decreasing).all()
    assert attributions.reason.str.fullmatch(r".+, which (raises|lowers) the \w+\.").all()
    assert (attributions.reason.str.contains("which raises") == (attributions.effect > 0)).all()
    assert not attributions.duplicated([*key_columns, "reason"]).any()
    return attributions


@pytest.mark.parametrize(
    "name",
    [
        "own number, fill-in",
        "event's category, forecast",
        "silence, forecast",
        "own category, classes",
    ],
)
@pytest.mark.slow
def test_explain_ranks_planted_cause_first(name):
    with duckdb.connect(config={"threads": 1}) as con:
        duckrt.register(con)
        case = CASES[name]
        case.create(con, 250 if case.is_forecast else 900, seed=7)
        fraction, row_count = measure_top_reason_accuracy(con, case, f"rt_explain({case.arguments})")
    assert row_count >= 25
    assert fraction >= 0.9


@pytest.fixture(scope="module")
def churn_attributions(store):
    return assert_effects_sum_to_score(store, CHURN_QUERY, "probability")


@pytest.mark.slow
def test_explain_reports_existing_columns_and_values(store, churn_attributions):
    columns = set(store.execute("SELECT table_name, column_name FROM duckdb_columns()").fetchall())
    assert set(zip(churn_attributions.source_table, churn_attributions.source_column, strict=True)) <= columns
    countries = churn_attributions[churn_attributions.description == "customers.country"]
    expected_countries = dict(store.execute("SELECT id, country FROM customers").fetchall())
    assert len(countries) and list(countries.value) == [expected_countries[id_] for id_ in countries.id]
    recency_sql = "SELECT customer_id, epoch(TIMESTAMP '2024-06-01' - max(ordered_at)) / 86400 FROM orders"
    days = dict(store.execute(f"{recency_sql} WHERE ordered_at <= '2024-06-01' GROUP BY ALL").fetchall())
    recency = churn_attributions[
        (churn_attributions.description == "days since the last order") & churn_attributions.value.notna()
    ]
    assert len(recency) and np.allclose(recency.value.astype(float), [days[id_] for id_ in recency.id], atol=0.06)


@pytest.mark.slow
def test_explain_is_equal_for_single_row(store, churn_attributions):
    single_row = store.execute(f"FROM rt_explain({CHURN_QUERY}, rows := 'id = 17', top := 3)").df()
    assert list(single_row.columns[:6]) == ["id", "source_table", "source_column", "description", "value", "effect"]
    assert list(single_row.description) == list(churn_attributions[churn_attributions.id == 17].description[:3])
    assert np.allclose(single_row.effect, churn_attributions[churn_attributions.id == 17].effect[:3], atol=1e-4)


@pytest.mark.slow
def test_explain_supports_steps_and_assumed_values(store):
    arguments = "'customers', 'sum(orders.qty)', horizon := '90 days', steps := 2, assume := {'plan': 'premium'}"
    attributions = assert_effects_sum_to_score(store, arguments, "prediction", ("id", "step"))
    assert set(attributions[attributions.description == "customers.plan"].value) == {"premium"}


@pytest.mark.slow
def test_explain_covers_each_ranked_item(store):
    arguments = "'customers', 'list(orders.product_id)', horizon := '90 days', k := 2, rows := 'id < 30'"
    first = assert_effects_sum_to_score(store, arguments, "score", ("id", "rank")).groupby(["id", "rank"]).first()
    assert ((first.source_table == "orders") & (first.source_column == "product_id")).mean() > 0.8


@pytest.mark.slow
def test_explain_reports_date_effects_in_days(store):
    arguments = "'customers', 'min(orders.ordered_at)', horizon := '60 days', rows := 'id < 9'"
    (max_error,) = store.execute(f"""
        SELECT max(abs(moved - epoch(prediction - baseline) / 86400)) FROM (
            SELECT id, prediction, baseline, sum(effect) AS moved
            FROM rt_explain({arguments}, {ALL_ATTRIBUTIONS}) GROUP BY ALL)
        """).fetchone()
    assert max_error < 1e-3


@pytest.fixture(scope="module")
def rtj_arguments(tmp_path_factory):
    model = write_random_checkpoint(tmp_path_factory.mktemp("published"), TINY_CONFIG)
    return f"model := '{model}', cells := 256, head := 'none', rows := 'id < 4'"


@pytest.mark.slow
def test_explain_attributes_raw_cells_and_text_with_rtj(store, rtj_arguments, monkeypatch):
    monkeypatch.setattr(walks, "WALK_COUNT", 100)
    calls = []
    compute_cell_effects = contexts.compute_cell_effects
    monkeypatch.setattr(
        contexts, "compute_cell_effects", lambda *args: calls.append(args) or compute_cell_effects(*args)
    )
    attributions = assert_effects_sum_to_score(store, f"{CHURN_QUERY}, {rtj_arguments}, samples := 2", "probability")
    names = attributions[attributions.source_column == "name"]
    assert len(names) == 3
    assert names.value.str.fullmatch(r"Item \d+").all()

    # For a small change in one column, the effects are the actual change in the transformer's output.
    backbone, cells, _, gradients = calls[0]
    workspace = Workspace(1, "1GB")
    backbone = replace(backbone, workspace=workspace)
    changed = cells.column == cells.column[cells.targets[0]]
    perturbed = replace(cells, value=cells.value - 0.05 * changed[:, None])
    effects = compute_cell_effects(backbone, cells, perturbed, gradients)
    expected = (gradients * (backbone.compute_states(cells) - backbone.compute_states(perturbed))).sum(1)
    workspace.close()
    assert not effects[~changed].any()
    assert np.bincount(cells.context[cells.row], effects) == pytest.approx(expected, rel=0.05)

    classes = f"'customers', 'country', '2024-06-01', {rtj_arguments.replace('id < 4', 'id IN (1, 2)')}"
    assert_effects_sum_to_score(store, classes, "probability")


@pytest.mark.slow
def test_explain_zero_shot_names_text_column(con):
    con.execute("""
        CREATE TABLE notes (id INTEGER PRIMARY KEY, code VARCHAR, body VARCHAR, topic ENUM('football', 'cooking'));
        INSERT INTO notes VALUES (1, 'a', 'The striker scored twice in the cup final', NULL),
            (2, 'b', 'Simmer the onions in butter and add salt', NULL)""")
    first = assert_effects_sum_to_score(con, "'notes', 'topic', head := 'none'", "probability").groupby("id").first()
    assert list(first.description) == ["notes.body"] * 2 and (first.effect > 0).all()
    assert first.value[2] == "Simmer the onions in butter and add salt"


def test_tree_contributions_sum_to_score_and_identify_feature():
    features = np.random.RandomState(0).randn(600, 4).astype(np.float32)
    workspace = Workspace(1, "1GB")
    trees = GbdtModel.fit(features, 3.0 * (features[:, 2] > 0), "l1", workspace, 80)
    explainer = TreePathExplainer(trees, workspace)
    contributions = explainer.compute_contributions(features)
    assert explainer.baseline + contributions.sum(1) == pytest.approx(trees.predict(features, workspace))
    assert (np.abs(contributions).argmax(1) == 2).mean() > 0.9
    workspace.close()


@pytest.mark.parametrize(
    ("arguments", "notice"),
    [
        ("'customers', 'plan'", "nothing to predict"),
        ("'customers', 'count(orders.*) > 999', horizon := '90 days'", "Nothing in the data moved"),
    ],
)
@pytest.mark.slow
def test_explain_empty_result_adds_notice(store, arguments, notice):
    assert not store.execute(f"FROM rt_explain({arguments})").fetchall()
    assert notice in str(store.execute("FROM rt_notices()").fetchall())


@pytest.mark.parametrize(
    ("argument", "message"), [("top := 0", "top := 0 is not valid"), ("precision := 'int8'", "needs gradients")]
)
def test_explain_rejects_invalid_arguments(store, argument, message):
    with pytest.raises(duckdb.Error, match=message):
        store.execute(f"FROM rt_explain({CHURN_QUERY}, {argument})")
