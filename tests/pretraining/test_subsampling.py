import duckdb
import pytest

from duckrt.common.errors import DuckrtError
from duckrt.common.sql_text import quote_identifier
from duckrt.pretraining.relations import build_link_condition_sql, count_rows
from duckrt.pretraining.sources import SourceDatabase
from duckrt.pretraining.subsampling import subsample_database
from duckrt.pretraining.synthetic import generate_database


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(8))
def test_subsample_database_meets_the_budget_without_dangling_links(seed):
    con = duckdb.connect(config={"threads": 1})
    schema = subsample_database(con, generate_database(con, seed), 6_000, seed).read_schema(con)
    assert 1_500 < sum(count_rows(con, table) for table in schema.tables) < 7_500
    for link in schema.links:
        assert not con.execute(f"""
            FROM {link.child.sql_name} child
            ANTI JOIN {link.parent.sql_name} parent ON {build_link_condition_sql(link, "child", "parent")}
            WHERE {quote_identifier("child", link.columns[0].name)} IS NOT NULL
        """).fetchall()


def test_subsample_database_keeps_histories_contiguous_and_varies_with_the_seed():
    source = SourceDatabase("site", ["users.id"], ["visits.user_id -> users.id"], ["visits.visited_on"])
    checksums = set()
    for seed in range(4):
        con = duckdb.connect(config={"threads": 1})
        con.execute("""
            CREATE TABLE users AS SELECT range AS id FROM range(500);
            CREATE TABLE visits AS
            SELECT id AS user_id, DATE '2020-01-01' + d::INT AS visited_on FROM users, range(200) days(d);
        """)
        subsample_database(con, source, 20_000, seed)
        [(visit_count, day_count)] = con.execute(
            "SELECT DISTINCT count(*), max(visited_on) - min(visited_on) + 1 FROM visits GROUP BY user_id"
        ).fetchall()
        assert visit_count == day_count
        checksums.add(con.execute("SELECT sum(hash(user_id, visited_on)) FROM visits").fetchone())
    assert len(checksums) == 4


def test_subsample_database_refuses_a_database_file(tmp_path):
    with duckdb.connect(tmp_path / "user.duckdb") as con, pytest.raises(DuckrtError, match="into memory"):
        subsample_database(con, SourceDatabase("user", [], [], []), 10, 0)
