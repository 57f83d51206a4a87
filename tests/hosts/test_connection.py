"""Registering, closing, interrupting and exiting, on Python connections."""

import os
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import duckdb
import pytest

import duckrt
from duckrt.common.errors import DuckrtError
from duckrt.runtime.call import RunningCall
from tests.support.small_shop import CHURN_ARGUMENTS, LONG_RUNNING_SQL, SCORES_SQL

TABLE_COUNT_SQL = "SELECT count(DISTINCT table_name) FROM rt_schema(infer := false)"


def can_call_functions(con):
    return con.sql(TABLE_COUNT_SQL).fetchall() == [(2,)]


def is_file_released(path):
    """A database that is still open refuses a second configuration."""
    try:
        duckdb.connect(path, read_only=True).close()
    except duckdb.ConnectionException:
        return False
    return True


def test_register_is_idempotent_and_accepts_cursors(small_shop):
    duckrt.register(small_shop)
    with small_shop.cursor() as cursor:
        duckrt.register(cursor)
        assert can_call_functions(cursor)
    assert can_call_functions(small_shop)


def test_register_works_in_a_transaction_and_after_its_rollback(small_shop_path):
    with duckdb.connect(small_shop_path) as con:
        con.execute("BEGIN; INSERT INTO customers VALUES (99, now(), abs(-1))")
        duckrt.register(con)
        duckrt.register(con)
        assert can_call_functions(con)
        assert con.sql("SELECT age FROM customers WHERE id = 99").fetchall() == [(1,)]
        con.rollback()
        duckrt.register(con)
        assert can_call_functions(con)


def test_register_rejects_a_transaction_older_than_the_functions(small_shop_path):
    with duckdb.connect(small_shop_path) as con, con.cursor() as early_cursor:
        early_cursor.execute("BEGIN; SELECT lower('A')")
        duckrt.register(con)
        with pytest.raises(DuckrtError, match="COMMIT"):
            duckrt.register(early_cursor)
        early_cursor.commit()
        duckrt.register(early_cursor)
        assert can_call_functions(early_cursor)


@pytest.mark.parametrize("second_registers_first", [False, True])
@pytest.mark.parametrize("closes_explicitly", [False, True])
def test_functions_outlive_the_connection_that_created_them(small_shop_path, closes_explicitly, second_registers_first):
    first = duckdb.connect(small_shop_path)
    second = duckdb.connect(small_shop_path)
    duckrt.register(first)
    if second_registers_first:
        duckrt.register(second)
    if closes_explicitly:
        first.close()
    del first
    if not second_registers_first:
        duckrt.register(second)
    assert can_call_functions(second)


@pytest.mark.parametrize("closes_explicitly", [False, True])
def test_database_file_is_released_with_its_connection(small_shop_path, closes_explicitly):
    con = duckdb.connect(small_shop_path)
    duckrt.register(con)
    assert can_call_functions(con)
    assert not is_file_released(small_shop_path)
    if closes_explicitly:
        con.close()
    else:
        del con
    assert is_file_released(small_shop_path)


@pytest.mark.slow
def test_statement_can_contain_two_calls(small_shop, expected_scores):
    join_sql = f"""SELECT id, a.probability FROM ({SCORES_SQL}) a
        JOIN rt_predict({CHURN_ARGUMENTS}, anchor := '2024-04-01') b
        USING (id) WHERE b.as_of = '2024-04-01' ORDER BY id"""
    assert small_shop.sql(join_sql).fetchall() == expected_scores


@pytest.mark.slow
def test_limit_leaves_no_threads_running(small_shop, expected_scores):
    for limit in (0, 2):
        assert small_shop.sql(f"{SCORES_SQL} LIMIT {limit}").fetchall() == expected_scores[:limit]
    for thread in threading.enumerate():
        if thread.name == "duckrt":
            thread.join(5)
            assert not thread.is_alive()


@pytest.mark.slow
def test_prepared_statement_reads_current_data_on_each_execution(small_shop, expected_scores):
    small_shop.execute(f"PREPARE scores AS {SCORES_SQL}")
    assert small_shop.execute("EXECUTE scores").fetchall() == expected_scores
    small_shop.execute("INSERT INTO customers VALUES (99, '2024-02-01', 30)")
    assert len(small_shop.execute("EXECUTE scores").fetchall()) == len(expected_scores) + 1


@pytest.mark.parametrize("method", ["interrupt", "ctrl-c"])
@pytest.mark.slow
def test_cancelled_call_leaves_the_connection_usable(small_shop, expected_scores, method, monkeypatch):
    if method == "ctrl-c" and threading.current_thread() is not threading.main_thread():
        pytest.skip("signals reach only the main thread")
    stop_times = []

    def stop_call():
        stop_times.append(time.monotonic())
        if method == "interrupt":
            small_shop.interrupt()
        else:
            os.kill(os.getpid(), signal.SIGINT)

    def execute_until_stopped(call, execute=RunningCall._execute):
        # Timed from here, as DuckDB ignores an interrupt that arrives before the statement runs.
        threading.Timer(0.5, stop_call).start()
        execute(call)

    with monkeypatch.context() as patch, pytest.raises((duckdb.Error, RuntimeError, KeyboardInterrupt)) as raised:
        patch.setattr(RunningCall, "_execute", execute_until_stopped)
        small_shop.sql(LONG_RUNNING_SQL).fetchall()
    assert "interrupt" in repr(raised.value).lower()
    assert time.monotonic() - stop_times[0] < 2
    assert small_shop.sql(SCORES_SQL).fetchall() == expected_scores


@pytest.mark.slow
def test_process_exits_cleanly_after_ctrl_c(tmp_path):
    script = """
import duckdb, duckrt, os, signal, threading
from tests.support.small_shop import *
con = duckdb.connect()
duckrt.register(con)
con.execute(SMALL_SHOP_SQL + SCORES_SQL)
threading.Timer(1, os.kill, [os.getpid(), signal.SIGINT]).start()
try:
    con.execute(LONG_RUNNING_SQL)
except BaseException:
    print("interrupted")
"""
    result = subprocess.run(
        [sys.executable, "-c", script],
        cwd=Path(__file__).parents[2],
        env={**os.environ, "TMPDIR": str(tmp_path)},
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert (result.returncode, result.stdout.split()[-1:]) == (0, ["interrupted"]), result.stderr
    assert not list(tmp_path.glob("duckrt-*"))
