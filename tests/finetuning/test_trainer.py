"""Fine-tuning, on a fake clock that advances one second per read, so that machine load has no effect."""

import base64
from itertools import count
from types import SimpleNamespace

import duckdb
import pytest

from duckrt.finetuning import trainer
from duckrt.heads import rtj_state
from duckrt.sampler.rtj import walks

pytestmark = pytest.mark.slow

FEES = "'people', 'sum(loans.fee)', horizon := '30 days'"


@pytest.fixture(autouse=True)
def clock(monkeypatch):
    ticks = count()
    monkeypatch.setattr(trainer, "time", SimpleNamespace(monotonic=lambda: next(ticks)))
    monkeypatch.setattr(trainer, "BATCH_ELEMENTS", 2**16)
    monkeypatch.setattr(trainer, "VALIDATION_ELEMENTS", 2**17)
    return ticks


def fit_model(db, arguments):
    """Return the stored weights and the notices."""
    db.execute(f"CREATE OR REPLACE TEMP TABLE m AS FROM rt_fit({arguments})")
    notices = str(db.execute("FROM rt_notices()").fetchall())
    ((weights,),) = db.execute("SELECT string_agg(content, '' ORDER BY piece) FROM m WHERE part = 'weights'").fetchall()
    return base64.b64decode(weights), notices


def test_finetune_stores_better_weights_within_the_time_limit(db, rows, clock):
    arguments = f"{FEES}, head := 'none'"
    initial_weights, _ = fit_model(db, arguments)
    weights, notices = fit_model(db, f"{arguments}, finetune := INTERVAL 2 MINUTE")
    assert "lowered the loss" in notices and weights != initial_weights and next(clock) < 125
    mae_sql = (
        "SELECT avg(abs(median - CASE plan WHEN 'basic' THEN 2 ELSE 18 END)) FROM rt_predict(%s) JOIN people USING (id)"
    )
    assert rows(mae_sql % f"{arguments}, fitted := 'm'") < rows(mae_sql % arguments)


def test_finetune_discards_worse_weights_and_stops_early(db, clock, monkeypatch):
    monkeypatch.setattr(trainer, "LEARNING_RATE", 30.0)  # so large that training diverges
    arguments = f"{FEES}, head := 'none'"
    weights, notices = fit_model(db, f"{arguments}, finetune := INTERVAL 1 HOUR")
    assert "did not help" in notices and weights == fit_model(db, arguments)[0] and next(clock) < 600


def test_finetune_keeps_the_initial_weights_on_timeout(db):
    assert "ran out of time" in fit_model(db, f"{FEES}, head := 'none', finetune := INTERVAL 1 SECOND")[1]


@pytest.mark.parametrize(
    "query", ["'people', 'list(loans.book_id)', horizon := '30 days'", "'people', 'stage', '2023-07-01'"]
)
def test_finetune_trains_ranking_and_multiclass_targets(db, rows, query):
    db.execute("UPDATE people SET stage = NULL WHERE id < 3")
    assert " steps " in fit_model(db, f"{query}, head := 'none', finetune := INTERVAL 20 SECOND")[1]
    assert rows(f"SELECT count(DISTINCT id) FROM rt_predict({query}, rows := 'id < 3', fitted := 'm')") == [(3,)]


def test_finetune_lowers_the_loss_of_an_rtj_checkpoint(db, rows, rtj, monkeypatch):
    monkeypatch.setattr(walks, "WALK_COUNT", 50)
    monkeypatch.setattr(rtj_state, "CALIBRATION_CELLS", 2**12)
    assert "lowered the loss" in fit_model(db, f"{FEES}, {rtj}, finetune := INTERVAL 1 MINUTE")[1]
    assert rows(f"SELECT isfinite(prediction) FROM rt_predict({FEES}, rows := 'id = 1', fitted := 'm')") == [(True,)]


def test_finetune_rejects_too_few_labels(db):
    db.execute("UPDATE people SET age = NULL WHERE id >= 20")
    with pytest.raises(duckdb.Error, match="needs 80 known values, and there are 20"):
        fit_model(db, "'people', 'age', '2023-07-01', finetune := INTERVAL 1 MINUTE")
