"""rt_embed."""

import duckdb
import pytest

FEES_QUERY = "'people', 'sum(loans.fee)', horizon := '30 days'"


@pytest.mark.slow
def test_embed_nearest_neighbors_share_predictive_column(db, rows):
    db.execute(f"CREATE TEMP TABLE e AS SELECT id, plan, embedding FROM rt_embed({FEES_QUERY}) JOIN people USING (id)")
    neighbor_matches = rows("""
        SELECT any_value(a.plan) = arg_max(b.plan, array_cosine_similarity(a.embedding, b.embedding))
        FROM e a JOIN e b ON a.id <> b.id GROUP BY a.id
    """)
    assert neighbor_matches == [(True,)] * 120
    assert rows("SELECT count(DISTINCT embedding) > 60 FROM e") == [(True,)]


@pytest.mark.parametrize(
    "query", [FEES_QUERY, "'people', 'list(loans.book_id)', horizon := '30 days'", "'people', 'stage', '2023-07-01'"]
)
@pytest.mark.slow
def test_embed_is_equal_for_single_row_and_stored_model(db, rows, query):
    db.execute("UPDATE people SET stage = NULL WHERE id < 9")
    db.execute(f"CREATE TEMP TABLE m AS FROM rt_fit({query}, head := 'none')")
    ((in_batch,),) = rows(f"SELECT embedding FROM rt_embed({query}, rows := 'id < 9') WHERE id = 5")
    ((single_row,),) = rows(f"SELECT embedding FROM rt_embed({query}, rows := 'id = 5', fitted := 'm')")
    assert single_row == pytest.approx(in_batch, abs=1e-4)


def test_embed_rejects_argument_without_effect(rows):
    with pytest.raises(duckdb.Error, match="`level` has no effect on an embedding"):
        rows(f"FROM rt_embed({FEES_QUERY}, level := 0.5)")
