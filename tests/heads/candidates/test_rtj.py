"""Classes, rankings and embeddings with an RT-J checkpoint. Its weights are random, so only the fitted head learns."""

import pytest

from duckrt.sampler.rtj import walks

FORECAST_ARGUMENTS = "horizon := '30 days', rows := 'id IN (1, 2)'"


@pytest.fixture(autouse=True)
def reduce_walk_count(monkeypatch):
    monkeypatch.setattr(walks, "WALK_COUNT", 100)


@pytest.mark.slow
def test_rtj_ranking_lists_repeated_items(rows, rtj):
    call = f"rt_predict('people', 'list(loans.book_id)', {FORECAST_ARGUMENTS}, k := 2, {rtj})"
    assert rows(f"SELECT id, prediction FROM {call} ORDER BY ALL") == [(1, 1), (1, 13), (2, 2), (2, 14)]


@pytest.mark.slow
def test_rtj_stored_model_predicts_classes(db, rows, rtj):
    expected = rows("SELECT stage FROM people WHERE id IN (0, 1, 2) ORDER BY id")
    db.execute("UPDATE people SET stage = NULL WHERE id < 3")
    db.execute(f"CREATE TEMP TABLE m AS FROM rt_fit('people', 'stage', '2023-07-01', {rtj})")
    assert (
        rows("SELECT prediction FROM rt_predict('people', 'stage', '2023-07-01', fitted := 'm') ORDER BY id")
        == expected
    )


@pytest.mark.slow
def test_rtj_embedding_changes_with_assumed_value(rows, rtj):
    call = f"SELECT embedding, typeof(embedding) FROM rt_embed('people', 'sum(loans.fee)', {FORECAST_ARGUMENTS}, {rtj}"
    actual = rows(f"{call})")
    assumed = rows(f"{call}, assume := {{age: 99}})")
    assert actual[0][1] == "FLOAT[32]"
    assert actual[0] != assumed[0]
    assert actual[1] != assumed[1]
