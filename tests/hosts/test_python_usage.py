"""The data sources and calling conventions of a Python connection."""

import asyncio
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import duckdb
import pytest

import duckrt
from tests.support.small_shop import CHURN_ARGUMENTS, SCORES_SQL

CONVERSION_METHODS = {"pandas": "df", "polars": "pl", "arrow": "to_arrow_table"}


@pytest.mark.parametrize("library", CONVERSION_METHODS)
@pytest.mark.parametrize("is_registered", [False, True])
@pytest.mark.slow
def test_predict_reads_data_frames(small_shop, expected_scores, library, is_registered):
    customers = getattr(small_shop.table("customers"), CONVERSION_METHODS[library])()
    orders = getattr(small_shop.table("orders"), CONVERSION_METHODS[library])()
    with duckdb.connect() as con:
        duckrt.register(con)
        if is_registered:
            con.register("customers", customers).register("orders", orders)
            del customers, orders
        assert con.sql(SCORES_SQL).fetchall() == expected_scores


@pytest.mark.slow
def test_predict_reads_views_over_parquet(small_shop, expected_scores, tmp_path):
    for name in ("customers", "orders"):
        path = tmp_path / f"{name}.parquet"
        small_shop.execute(f"COPY {name} TO '{path}'; DROP TABLE {name}; CREATE VIEW {name} AS FROM '{path}'")
    assert small_shop.sql(SCORES_SQL).fetchall() == expected_scores


@pytest.mark.slow
def test_predict_accepts_prepared_parameters(small_shop, expected_scores):
    sql = (
        SCORES_SQL.replace("'2024-05-01'", "$anchor").replace("'10 days'", "$horizon").replace("'customers',", "$name,")
    )
    assert (
        small_shop.execute(sql, {"anchor": "2024-05-01", "horizon": "10 days", "name": "customers"}).fetchall()
        == expected_scores
    )


@pytest.mark.slow
def test_predict_runs_on_cursors_in_threads(small_shop, expected_scores):
    def fetch_scores(_):
        with small_shop.cursor() as cursor:
            duckrt.register(cursor)
            return cursor.sql(SCORES_SQL).fetchall()

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(fetch_scores, range(4))) == [expected_scores] * 4


@pytest.mark.slow
def test_predict_reads_a_read_only_file(small_shop_path, expected_scores):
    with duckdb.connect(small_shop_path, read_only=True) as con:
        duckrt.register(con)
        assert con.sql(SCORES_SQL).fetchall() == expected_scores


@pytest.mark.slow
def test_predict_reads_an_attached_database(con, small_shop_path, expected_scores):
    con.execute(f"ATTACH '{small_shop_path}' AS other (READ_ONLY)")
    assert con.sql(SCORES_SQL.replace("'customers',", "'other.customers',")).fetchall() == expected_scores


@pytest.mark.slow
def test_predict_runs_inside_an_event_loop(small_shop, expected_scores):
    async def run_cell():
        return small_shop.sql(SCORES_SQL).fetchall()

    assert asyncio.run(run_cell()) == expected_scores


@pytest.mark.parametrize(
    "call",
    ["rt_predict('custmers', 'age')", f"rt_predict({CHURN_ARGUMENTS}, model := './no-such-directory')"],
    ids=["while planning", "while running"],
)
@pytest.mark.slow
def test_error_is_one_message_without_a_traceback(small_shop, call):
    with pytest.raises(duckdb.Error) as raised:
        small_shop.sql(f"FROM {call}").fetchall()
    assert str(raised.value).count("duckrt: ") == 1
    assert not any(word in str(raised.value) for word in ("Traceback", ".py", "Python exception", "internal"))


@pytest.mark.slow
def test_registration_and_planning_do_not_import_torch(small_shop_path):
    script = f"""
import duckdb, duckrt, sys
con = duckdb.connect(sys.argv[1])
duckrt.register(con)
con.execute({"DESCRIBE " + SCORES_SQL!r})
assert "torch" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script, small_shop_path], check=True)
