"""Calls inside views, macros and subqueries. Those that could crash the process run in a child."""

import os
import subprocess
import sys
from pathlib import Path

import duckdb
import pytest

from duckrt.runtime import service

NESTING_COUNT = 14
LABELS = "rt_labels('shops', 'size')"
RECURSIVE_ROWS_SCRIPT = """
import duckdb, duckrt
con = duckdb.connect(config={"threads": 1})
duckrt.register(con)
con.execute('''
    CREATE TABLE shops AS SELECT i AS id, i % 2 AS size FROM range(6) _(i);
    CREATE MACRO is_chosen(x) AS true;
    CREATE OR REPLACE MACRO is_chosen(x) AS
        x IN (SELECT id FROM rt_predict('shops', 'size', rows := 'is_chosen(id)'))''')
for setup, rows in [("", "is_chosen(id)"), ("id IN (SELECT id FROM rt_predict('shops', 'size'))", None)]:
    con.execute("SET VARIABLE rt_rows = ?", [setup or None])
    try:
        con.sql("FROM rt_predict('shops', 'size', rows := ?)", params=[rows]).fetchall()
    except duckdb.Error as error:
        print(str(error).partition(chr(10))[0])
"""


@pytest.fixture
def shops(con):
    con.execute("SET threads = 1; CREATE TABLE shops AS SELECT i AS id, i % 2 AS size FROM range(6) _(i)")
    return con


def run_python(temp_directory, *arguments):
    environment = {**os.environ, "TMPDIR": str(temp_directory)}
    process = subprocess.run([sys.executable, *arguments], env=environment, capture_output=True, text=True, timeout=240)
    assert process.returncode == 0, process.stderr[-3000:]
    assert not list(temp_directory.glob("duckrt-*"))
    return process.stdout


@pytest.mark.slow
def test_random_nestings_give_a_result_or_an_error_and_leave_no_directory(tmp_path):
    outcomes = run_python(tmp_path, Path(__file__).with_name("random_nestings.py"), str(NESTING_COUNT))
    assert all(outcome in outcomes for outcome in ("result", "recursive", "correlated"))


@pytest.mark.slow
def test_recursion_through_rows_is_an_error(tmp_path):
    assert run_python(tmp_path, "-c", RECURSIVE_ROWS_SCRIPT).count("which is recursive") == 2


@pytest.mark.slow
def test_correlated_call_is_refused_after_one_workspace_and_the_suggested_form_runs(shops, monkeypatch):
    calls = []
    running_call = service.RunningCall
    monkeypatch.setattr(service, "RunningCall", lambda *arguments: calls.append(1) or running_call(*arguments))
    outer_sql = "SELECT sum((SELECT label FROM {} p WHERE p.id = r.range)) FROM range(50000) r"
    with pytest.raises(duckdb.Error, match="rt_labels on 'shops' is in a correlated subquery"):
        shops.execute(outer_sql.format(LABELS)).fetchall()
    assert len(calls) == 1
    assert shops.execute(f"WITH p AS MATERIALIZED (FROM {LABELS}) {outer_sql.format('p')}").fetchall() == [(3,)]
    assert len(calls) == 2


@pytest.mark.slow
def test_equal_calls_in_one_statement_and_repeated_executions_are_not_correlated(shops):
    shops.execute(f"PREPARE pairs AS SELECT count(*) FROM {LABELS} a, {LABELS} b")
    assert [shops.execute("EXECUTE pairs").fetchall() for _ in range(2)] == [[(36,)]] * 2


def test_call_reads_a_view_of_another_function_but_not_of_its_own(shops):
    shops.execute(f"CREATE TEMP VIEW sizes AS SELECT id, label AS size FROM {LABELS}")
    assert shops.execute("SELECT count(*) FROM rt_schema(tables := ['sizes'])").fetchall() == [(2,)]
    with pytest.raises(duckdb.Error, match="'sizes' cannot be read: It calls rt_labels while it is an input"):
        shops.execute("FROM rt_labels('sizes', 'size')")


def test_view_with_a_macro_named_like_a_duckrt_function_is_data(shops):
    shops.execute(f"""
        CREATE MACRO rt_double(x) AS 2 * x;
        CREATE VIEW visits AS SELECT id AS shop_id, rt_double(size) AS minutes FROM shops;
        CREATE VIEW scores AS SELECT id AS shop_id, label FROM {LABELS}""")
    assert set(shops.execute("SELECT table_name FROM rt_schema()").fetchall()) == {("shops",), ("visits",)}
