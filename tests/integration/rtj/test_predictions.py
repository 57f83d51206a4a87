"""rt_predict with a checkpoint in RT-J's layout."""

import shutil
from pathlib import Path

import duckdb
import numpy as np
import pytest
from scipy.special import expit, logit

from duckrt.encoding.rtj.calibration import RtjCalibration
from duckrt.encoding.rtj.statistics import Moments
from duckrt.features.target import TargetDistribution
from duckrt.model.sources import BASE_MODEL_DIRECTORY

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("reduced_sampling")]

CHURN = "'customers', 'count(orders.*) = 0', '2024-05-01', horizon := '30 days'"
SPEND = "'customers', 'sum(orders.price)', '2024-05-01', horizon := '30 days'"


@pytest.fixture
def predict(shop, tiny_checkpoint):
    def run_predict(query, *options, rows="id <= 3", model=tiny_checkpoint):
        arguments = ", ".join([query, f"model := '{model}'", "cells := 256", f"rows := '{rows}'", *options])
        return shop.execute(f"FROM rt_predict({arguments}) ORDER BY id").fetchnumpy()

    return run_predict


def test_auto_head_calibrates_random_weights_on_few_rows(shop, predict, encoded_batches):
    predictions = predict(CHURN, rows="id <= 100")
    assert sum(map(len, encoded_batches)) == len(predictions["id"]) + 2**14 // 256
    ((churn_rate,),) = shop.sql("""
        WITH buyers AS (SELECT customer_id FROM orders WHERE ordered_at BETWEEN '2024-05-01' AND '2024-05-31')
        SELECT avg((id NOT IN (FROM buyers))::INT)
        FROM customers WHERE id <= 100
    """).fetchall()
    assert predictions["probability"].mean() == pytest.approx(churn_rate, abs=0.12)


def test_prediction_is_independent_of_other_rows_and_thread_count(shop, predict):
    batch = predict(SPEND, rows="id <= 20")
    assert (batch["lower"] <= batch["median"]).all()
    assert (batch["lower"] < batch["upper"]).all()
    shop.execute("SET threads = 2")
    single_row = predict(SPEND, rows="id = 7")
    for name in ("prediction", "median", "lower", "upper"):
        assert single_row[name][0] == pytest.approx(batch[name][6], abs=1e-3)


def test_samples_averages_the_scores_of_successive_seeds(predict):
    first, second, averaged = (
        logit(predict(CHURN, "head := 'none'", options)["probability"])
        for options in ("seed := 5", "seed := 6", "seed := 5, samples := 2")
    )
    assert np.abs(first - second).max() > 1e-4
    np.testing.assert_allclose(averaged, (first + second) / 2, atol=1e-6)


def test_bfloat16_changes_predictions_slightly(predict):
    expected = predict(CHURN, "head := 'none'", "precision := 'float32'")["probability"]
    actual = predict(CHURN, "head := 'none'", "precision := 'bfloat16'")["probability"]
    assert 0 < np.abs(actual - expected).max() < 0.05


def test_assumed_value_changes_predictions(predict):
    basic = predict(CHURN, "head := 'none'", "assume := {'plan': 'basic'}")
    premium = predict(CHURN, "head := 'none'", "assume := {'plan': 'premium'}")
    assert (basic["probability"] != premium["probability"]).all()


def test_predict_is_finite_without_labels(shop, predict):
    shop.execute("ALTER TABLE customers ADD vip BOOLEAN")
    assert np.isfinite(predict("'customers', 'vip'", "head := 'none'")["probability"]).all()


def test_legacy_layout_gives_the_same_predictions(predict, tiny_checkpoint, tmp_path):
    for subfolder in ("classification", "regression"):
        shutil.copytree(tiny_checkpoint, tmp_path / subfolder)
    legacy = predict(SPEND, "head := 'none'", model=tmp_path)
    current = predict(SPEND, "head := 'none'")
    assert legacy["prediction"].tolist() == legacy["median"].tolist() == current["median"].tolist()


@pytest.mark.parametrize("is_binary", [True, False])
def test_calibration_corrects_a_miscalibrated_score(is_binary):
    rng = np.random.default_rng(0)
    signal = rng.normal(size=4000)
    labels = (rng.random(4000) < expit(2 * signal - 2)) * 1.0 if is_binary else 50 + 4 * signal + rng.normal(size=4000)
    scores = 0.2 * signal + 0.5
    target = TargetDistribution.from_labels(labels, is_binary)
    moments = Moments.from_optional(labels.mean(), labels.std())
    calibration = RtjCalibration.fit(scores[:500], labels[:500], labels, moments, target)
    outputs = calibration(scores, moments, target)
    if is_binary:
        assert np.abs(expit(outputs[:, 0]) - expit(2 * signal - 2)).mean() < 0.03
    else:
        lower, upper = target.unstandardize(outputs[:, [1, 7]]).T
        assert ((lower < labels) & (labels < upper)).mean() == pytest.approx(0.8, abs=0.05)
        assert (upper - lower).mean() < 5


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("model := '{tiny}', cells := 128", "too few .* 256 to 8,192"),
        ("model := '{tiny}', cells := 8193", "to 8,192"),
        ("model := '{tiny}', cells := 256, local_cells := 512", "more than the context's 256 cells"),
        ("model := '{tiny}', width := 0", "width := 0 is not valid"),
        ("model := '{tiny}', device := 'cuda:99'", "Device 'cuda:99' is not present"),
        ("model := '{tiny}', precision := 'bfloat'", "Did you mean 'bfloat16'"),
        ("model := 'rt-j'", "Did you mean 'stanford-star/rt-j'"),
        ("width := 8", "`width` has no effect"),
        ("model := '{base}', recency := false", "`recency` has no effect"),
    ],
)
def test_predict_rejects_an_invalid_argument(shop, tiny_checkpoint, options, message):
    options = options.format(tiny=tiny_checkpoint, base=BASE_MODEL_DIRECTORY)
    with pytest.raises(duckdb.Error, match=message):
        shop.execute(f"FROM rt_predict({CHURN}, {options})").fetchall()


def test_predict_ignores_a_session_default_that_does_not_apply(shop):
    shop.execute("SET VARIABLE rt_width = 8")
    assert len(shop.execute(f"FROM rt_predict({CHURN}, rows := 'id = 1', head := 'none')").fetchall()) == 1


def truncate_file(path):
    path.write_bytes(path.read_bytes()[:-100])


def increase_d_ff(path):
    path.write_text(path.read_text().replace('"d_ff": 48', '"d_ff": 64'))


@pytest.mark.parametrize(
    ("filename", "corrupt_file", "message"),
    [
        ("model.safetensors", Path.unlink, "has no model.safetensors"),
        ("config.json", Path.unlink, "has no config.json"),
        ("model.safetensors", truncate_file, "truncated"),
        ("config.json", increase_d_ff, "do not match its config.json"),
    ],
)
def test_predict_rejects_an_invalid_checkpoint(predict, tiny_checkpoint, tmp_path, filename, corrupt_file, message):
    directory = Path(shutil.copytree(tiny_checkpoint, tmp_path / "model"))
    corrupt_file(directory / filename)
    with pytest.raises(duckdb.Error, match=message):
        predict(CHURN, model=directory)
