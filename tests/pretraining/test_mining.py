from datetime import timedelta

import duckdb
import numpy as np
import pytest

from duckrt.pretraining.mining import MAX_WINDOW_COUNT, MIN_WINDOW_COUNT, TARGET_LIST_FUNCTION, mine_query
from duckrt.pretraining.sources import SourceDatabase
from duckrt.pretraining.synthetic import generate_database

LEAGUE_SOURCE = SourceDatabase(
    "league",
    keys=["teams.id", '"group".id'],
    links=['"group".home -> teams.id', '"group".away -> teams.id'],
    times=['"group"."played on"'],
)


@pytest.fixture
def league():
    con = duckdb.connect(config={"threads": 1})
    con.execute("""
        CREATE TABLE teams AS SELECT range AS id FROM range(100);
        CREATE TABLE "group" AS
        SELECT i AS id, hash(i, 1) % 100 AS home, hash(i, 2) % 100 AS away, hash(i, 3) % 7 AS "home goals",
               if(hash(i, 4) % 3 = 0, 'it''s wet', 'dry') AS weather,
               DATE '2020-01-01' + (i // 5)::INT AS "played on"
        FROM range(4000) rows(i)
    """)
    return con


@pytest.mark.slow
def test_mine_query_returns_valid_queries_of_every_type(league):
    rng = np.random.default_rng(0)
    queries = [mine_query(league, LEAGUE_SOURCE, rng) for _ in range(30)]
    first_time, last_time = league.execute(
        'SELECT min("played on")::TIMESTAMP, max("played on")::TIMESTAMP FROM "group"'
    ).fetchone()
    target_types = []
    for query in queries:
        if "steps" not in query.options:
            targets = query.column.removeprefix(TARGET_LIST_FUNCTION).replace('"group".*', "*")
            targets = targets[1:-1] if query.anchor else targets
            target_types += [row[1] for row in league.execute(f'DESCRIBE SELECT {targets} FROM "group"').fetchall()]
        if query.anchor is not None:
            horizon = query.options["horizon"]
            assert MIN_WINDOW_COUNT <= (query.anchor - first_time) / horizon <= MAX_WINDOW_COUNT
            assert query.anchor + horizon <= last_time
            assert query.options.get("active", horizon) % horizon == timedelta()
            assert query.options["via"] in (['"group".home'], ['"group".away'])
    assert len(target_types) > 1.5 * len(queries)
    assert 0.2 < target_types.count("BOOLEAN") / len(target_types) < 0.6
    assert any(query.anchor is None for query in queries)
    assert any(query.column.startswith("time_until(") for query in queries)


def test_mine_query_is_deterministic_for_a_seed(league):
    expected = mine_query(league, LEAGUE_SOURCE, np.random.default_rng(3))
    assert mine_query(league, LEAGUE_SOURCE, np.random.default_rng(3)) == expected


def test_mine_query_returns_none_without_rows_or_tables(league):
    league.execute('DELETE FROM "group"')
    assert mine_query(league, LEAGUE_SOURCE, np.random.default_rng(0)) is None
    assert mine_query(league, SourceDatabase("empty", [], [], []), np.random.default_rng(0)) is None


@pytest.mark.parametrize("seed", range(5))
def test_mine_query_finds_a_query_in_a_synthetic_database(seed):
    con = duckdb.connect(config={"threads": 1})
    assert mine_query(con, generate_database(con, seed), np.random.default_rng(seed)) is not None
