"""Scoring in parts, on one local Ray that this module starts."""

import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import duckdb
import psutil
import pytest

import duckrt
from duckrt.common.errors import DuckrtError
from duckrt.hosts.ray.cluster import start_local_ray
from duckrt.hosts.ray.database import SharedDatabase
from duckrt.hosts.ray.partitioned_call import PartitionedCall
from duckrt.pipeline.results import NO_QUERY_ROWS_NOTICE
from tests.support.small_shop import CHURN_ARGUMENTS, SCHEMA_ARGUMENTS

pytestmark = pytest.mark.slow

ARGUMENTS = f"{CHURN_ARGUMENTS}, anchor := DATE '2024-05-01'"
CALL = f"rt_predict({ARGUMENTS})"


@pytest.fixture(scope="module")
def address():
    with start_local_ray(2) as address:
        yield address


def read_scores(directory):
    return duckdb.sql(f"SELECT id, probability FROM '{directory}/*.parquet' ORDER BY id").fetchall()


def list_ray_processes():
    return psutil.Process().children(recursive=True)


def kill_busy_worker(run):
    while not run.done():
        for process in list_ray_processes():
            try:
                if "ray::score_part" in process.cmdline():
                    return process.kill()
            except psutil.NoSuchProcess:
                pass
        time.sleep(0.2)
    pytest.fail(f"No worker ran score_part: {run.result()}")


def test_score_matches_one_process_when_a_worker_is_killed(address, small_shop_path, expected_scores, tmp_path):
    with ThreadPoolExecutor(1) as pool:
        run = pool.submit(duckrt.score, small_shop_path, f"FROM {CALL};", tmp_path / "out", workers=2, parts=3)
        kill_busy_worker(run)
        assert run.result() == len(expected_scores)
    assert read_scores(tmp_path / "out") == expected_scores
    assert sorted(os.listdir(tmp_path)) == ["out", small_shop_path.name]
    assert sorted(os.listdir(tmp_path / "out")) == [f"part-0000{index}.parquet" for index in range(3)]


def test_score_reads_a_parquet_directory_with_a_stored_model_and_empty_parts(
    address, small_shop, expected_scores, tmp_path, caplog
):
    small_shop.execute(f"""
        COPY customers TO '{tmp_path}/customers.parquet';
        COPY orders TO '{tmp_path}/orders' (FORMAT parquet, PER_THREAD_OUTPUT);
        COPY (FROM rt_fit({ARGUMENTS})) TO '{tmp_path}/m.parquet';
    """)
    call = f"rt_predict({ARGUMENTS}, fitted := 'm', rows := 'id = 3 OR id = 5')"
    assert duckrt.score(tmp_path, call, tmp_path / "out", parts=3) == 2
    assert read_scores(tmp_path / "out") == [expected_scores[3], expected_scores[5]]
    assert NO_QUERY_ROWS_NOTICE not in caplog.messages


def test_score_reports_a_worker_error_and_writes_nothing(address, small_shop_path, tmp_path):
    with duckdb.connect(small_shop_path) as con:
        con.execute("CREATE TABLE m (format INTEGER, part VARCHAR, piece INTEGER, content VARCHAR)")
    with pytest.raises(DuckrtError, match=r"^The fitted model 'm' is damaged[^\n]*$"):
        duckrt.score(small_shop_path, f"rt_predict({ARGUMENTS}, fitted := 'm')", tmp_path / "out", workers=1)
    assert os.listdir(tmp_path) == [small_shop_path.name]


def test_score_command_joins_a_cluster(address, small_shop, expected_scores, tmp_path):
    small_shop.execute(f"CREATE TABLE m AS FROM rt_fit({ARGUMENTS}); EXPORT DATABASE '{tmp_path}' (FORMAT parquet)")
    arguments = [tmp_path, f"rt_predict({ARGUMENTS}, fitted := 'm')", tmp_path / "out", "--address", address]
    command = [sys.executable, "-m", "duckrt.cli", "score", *arguments, "--workers", "1"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert result.stdout == f"Wrote 40 rows to '{tmp_path / 'out'}'.\n", result.stderr
    assert read_scores(tmp_path / "out") == expected_scores


def test_local_ray_uses_only_loopback_and_no_usage_reporter(address):
    hosts = set()
    for process in filter(psutil.Process.is_running, list_ray_processes()):
        try:
            assert "UsageStatsHead" not in " ".join(process.cmdline())
            hosts |= {
                endpoint.ip
                for connection in process.net_connections()
                for endpoint in (connection.laddr, connection.raddr)
                if endpoint
            }
        except psutil.NoSuchProcess:
            pass
    assert {host.removeprefix("::ffff:") for host in hosts} - {"::1"} == {"127.0.0.1"}


@pytest.mark.parametrize(
    "arguments",
    [
        "'customers', 'age', '2024-05-01', level := 0.5",
        "'customers', 'sum(orders.amount)', [DATE '2024-05-01'], horizon := INTERVAL 20 DAY, assume := {'age': 30}",
    ],
    ids=["fill-in of known rows", "a what-if forecast"],
)
def test_partitioned_call_matches_the_unpartitioned_call(small_shop_path, tmp_path, arguments):
    call = f"rt_predict({arguments}, rows := 'id < 3', {SCHEMA_ARGUMENTS})"
    with SharedDatabase.from_path(small_shop_path).open([]) as (con, service):
        partitioned_call = PartitionedCall.parse(call, con, service)
        model = partitioned_call.fit(con)
        assert (
            sum(partitioned_call.write_part(con, model, part, 2, f"{tmp_path}/{part}.parquet") for part in (0, 1)) == 3
        )
        parts, whole = (
            con.sql(f"SELECT id, prediction, upper FROM {source} ORDER BY id").fetchall()
            for source in (f"'{tmp_path}/*.parquet'", call)
        )
    assert parts == [pytest.approx(row, abs=1e-3) for row in whole]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"database": "nowhere"}, "no database 'nowhere'"),
        ({"database": os.path.dirname(__file__)}, "has no tables"),
        ({"output": os.path.dirname(__file__)}, "already exists"),
        ({"call": f"FROM {CALL} WHERE id = 1"}, "single expression"),
        ({"call": "rt_schema()"}, "must be one rt_predict"),
        ({"call": "rt_predict('custmers', 'age')"}, "^There is no table 'custmers'[^\n]*$"),
        ({"call": "rt_predict('customers', 'age')"}, "rows := '\"age\" IS NULL'"),
        ({"call": f"rt_predict({ARGUMENTS}, new_rows := 'customers')"}, "`new_rows` cannot be split"),
        ({"workers": 0}, "workers must be a whole number"),
        ({"threads": 3}, "at most 2 threads"),
        ({"memory_limit": "plenty"}, "[Mm]emory"),
    ],
)
def test_score_rejects_invalid_arguments(address, small_shop_path, tmp_path, overrides, message):
    with pytest.raises(DuckrtError, match=message):
        duckrt.score(**{"database": small_shop_path, "call": CALL, "output": tmp_path / "out"} | overrides)
    assert os.listdir(tmp_path) == [small_shop_path.name]
