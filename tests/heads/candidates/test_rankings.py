"""Ranking targets."""

from unittest import mock

import duckdb
import numpy as np
import pytest

from duckrt.heads.candidates import sources

BOOKS_QUERY = "'people', 'list(loans.book_id)', horizon := '30 days'"


def fetch_rankings(rows, arguments, key="id"):
    return dict(rows(f"SELECT {key}, list(prediction ORDER BY rank) FROM rt_predict({arguments}) GROUP BY ALL"))


@pytest.mark.slow
def test_ranking_puts_repeated_items_first_and_covers_new_entity(db, rows):
    db.execute("INSERT INTO people (id, club_id, joined_at) SELECT 999, club_id, '2023-07-01' FROM people WHERE id = 1")
    db.execute(f"CREATE TEMP TABLE top AS FROM rt_predict({BOOKS_QUERY}, k := 4, rows := 'id < 20 OR id = 999')")
    rankings = rows(
        "SELECT id, list(prediction ORDER BY rank), list(rank ORDER BY rank), list(score ORDER BY rank) "
        "FROM top GROUP BY id"
    )
    assert len(rankings) == 21
    for person, books, ranks, scores in rankings:
        assert len(set(books)) == 4
        assert ranks == [1, 2, 3, 4]
        assert scores == sorted(scores, reverse=True)
        assert set(books[:2]) == {person % 12, 12 + person % 3} if person < 999 else 13 in books


@pytest.mark.slow
def test_ranking_keeps_keys_of_items_two_links_away(rows):
    rankings = fetch_rankings(
        rows, "'people', 'list(books.author_id)', horizon := '30 days', k := 2, rows := 'id IN (3, 4, 5)'"
    )
    assert {person: set(authors) for person, authors in rankings.items()} == {
        i: {f"00{i}", f"00{i - 3}"} for i in (3, 4, 5)
    }


@pytest.mark.slow
def test_batches_share_one_read_of_each_log(rows, monkeypatch):
    arguments = f"{BOOKS_QUERY}, head := 'none', rows := 'id < 4'"
    log_counts = []
    for max_cell_count in (2**21, 1):
        monkeypatch.setattr("duckrt.pipeline.predict.MAX_CELLS_PER_BATCH", max_cell_count)
        with mock.patch.object(sources, "InteractionLog", wraps=sources.InteractionLog) as create_log:
            assert len(fetch_rankings(rows, arguments)) == 4
        log_counts.append(create_log.call_count)
    assert log_counts[0] == log_counts[1] > 0


def test_ranking_with_large_k_lists_each_existing_item_once(db, rows):
    db.execute("INSERT INTO books VALUES (50, '001', '2023-01-01'), (51, '001', '2023-07-02')")
    rankings = fetch_rankings(
        rows, f"{BOOKS_QUERY}, anchor := '2023-07-01', k := 500, rows := 'id = 1', head := 'none'"
    )
    assert sorted(rankings[1]) == [*range(15), 50]


@pytest.mark.slow
def test_ranking_reads_lists_from_label_table(db, rows):
    db.execute("""
        CREATE TABLE wishes AS
        SELECT id AS person_id, DATE '2023-03-01' + 30 * m::INTEGER AS made_at,
            CASE WHEN m < 3 THEN [id % 7, 14] END AS books
        FROM people, range(4) _(m)
    """)
    links = "links := ['wishes.books -> books.id', 'wishes.person_id -> people.id'], times := ['wishes.made_at']"
    rankings = fetch_rankings(rows, f"'wishes', 'books', horizon := '20 days', k := 2, {links}", "person_id")
    assert {person: set(books) for person, books in rankings.items()} == {i: {i % 7, 14} for i in range(120)}


@pytest.mark.slow
def test_label_that_names_a_later_item_does_not_depend_on_other_query_rows(db, rows):
    db.execute("""
        INSERT INTO books VALUES (50, '001', '2023-06-15');
        CREATE TABLE wishes AS
        SELECT id AS person_id, DATE '2023-03-01' + 30 * m::INTEGER AS made_at,
            CASE WHEN m < 3 THEN [id % 7, CASE WHEN id % 2 = 0 THEN 50 END] END AS books
        FROM people, range(5) _(m)
    """)
    links = "links := ['wishes.books -> books.id', 'wishes.person_id -> people.id'], times := ['wishes.made_at']"
    arguments = f"'wishes', 'books', horizon := '20 days', k := 3, {links}"
    db.execute(f"CREATE TEMP TABLE model AS FROM rt_fit({arguments})")
    alone, with_later_rows = (
        rows(f"""SELECT score FROM rt_predict({arguments}, fitted := 'model', rows := 'made_at IN ({dates})')
            WHERE made_at < '2023-06-15' ORDER BY person_id, rank""")
        for dates in ("''2023-05-30''", "''2023-05-30'', ''2023-06-29''")
    )
    assert len(alone) == 360
    np.testing.assert_allclose(alone, with_later_rows, atol=1e-5)


@pytest.mark.slow
def test_ranking_fills_in_list_column(db, rows):
    db.execute("""
        CREATE TABLE posts AS SELECT i AS id, 'desk' || i % 4 AS desk,
            CASE WHEN i >= 4 THEN ['tag, ' || i % 4, 'it''s ' || hash(i) % 9, NULL] END AS tags FROM range(150) _(i)
    """)
    assert fetch_rankings(rows, "'posts', 'tags', k := 1") == {i: [f"tag, {i}"] for i in range(4)}


def test_ranking_without_items_is_empty_and_adds_notice(db, rows):
    db.execute(
        "CREATE TABLE posts AS SELECT i AS id, CASE WHEN i > 0 THEN []::INTEGER[] END AS tags FROM range(9) _(i)"
    )
    assert fetch_rankings(rows, "'posts', 'tags'") == {}
    assert "no item was known" in str(rows("FROM rt_notices()"))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (f"{BOOKS_QUERY}, k := 0", "whole number from 1"),
        (f"{BOOKS_QUERY}, level := 0.5", "`level` has no effect"),
        ("'people', 'stage', k := 3", "`k` has no effect"),
        ("'people', 'list([loans.book_id])', horizon := '30 days'", "list of keys or plain values"),
        ("'people', 'list(loans.book_id) FILTER (loans.fee < 0)', horizon := '30 days'", "nothing to learn"),
    ],
)
def test_ranking_rejects_invalid_arguments(rows, arguments, message):
    with pytest.raises(duckdb.Error, match=message):
        fetch_rankings(rows, arguments)
