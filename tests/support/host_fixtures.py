import duckdb
import pytest

import duckrt
from tests.support.small_shop import SCORES_SQL, SMALL_SHOP_SQL


@pytest.fixture
def small_shop(con):
    con.execute(SMALL_SHOP_SQL)
    return con


@pytest.fixture
def small_shop_path(tmp_path):
    path = tmp_path / "small.duckdb"
    with duckdb.connect(path) as con:
        con.execute(SMALL_SHOP_SQL)
    return path


@pytest.fixture(scope="session")
def expected_scores():
    """Compares equal to the rows of SCORES_SQL."""
    with duckdb.connect() as con:
        duckrt.register(con)
        rows = con.execute(SMALL_SHOP_SQL + SCORES_SQL).fetchall()
    assert len({probability for _, probability in rows}) > 20
    return [(key, pytest.approx(probability, abs=1e-4)) for key, probability in rows]
