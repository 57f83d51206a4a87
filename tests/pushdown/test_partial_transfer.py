"""A stored model predicts a few rows from a partial transfer exactly as it does from a full one."""

import json
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import duckdb
import pandas as pd
import pytest

import duckrt
from benchmarks.datasets.shop_variants import ANCHOR, CHURN, build_shop_sql
from duckrt.graph.nodes import get_node_table_name
from duckrt.pipeline import partial_transfer
from tests.support.random_databases import generate_database

pytestmark = pytest.mark.slow

FIT_ANCHOR = "anchor := '2023-09-01'"
EARLY_ROW_FILTER = "rows := 'id = (SELECT arg_min(id, made) FROM events WHERE made > ''2023-03-01'')'"
COUNT_QUERY = "'people', 'count(events.*)', horizon := '20 days'"
PARTS_QUERY = "'people', 'sum(parts.size) + count(events.*) FILTER (items.size > 0.5)', horizon := '1 month'"
# The query, the extra arguments of rt_fit, and the anchors to predict at.
CASES = [
    (COUNT_QUERY, FIT_ANCHOR, ["['2023-09-01', '2023-11-03 04:00']"]),
    (f"{COUNT_QUERY}, active := '30 days', among := 'count(parts.*) > 1'", FIT_ANCHOR, ["'2023-10-05 20:00'"]),
    (PARTS_QUERY, FIT_ANCHOR, ["NULL"]),
    ("'people', 'avg(events.size)', horizon := '30 days', steps := 2", FIT_ANCHOR, ["NULL"]),
    ("'people', 'happens(events.ended)', horizon := '30 days'", FIT_ANCHOR, ["'2023-10-01'"]),
    ("'people', 'size', cells := 200", FIT_ANCHOR, ["'2023-10-01'"]),
    ("'events', 'size'", EARLY_ROW_FILTER, ["NULL"]),
    ("'events', 'size > 0.5', horizon := '10 days'", EARLY_ROW_FILTER, ["NULL"]),
    ("'items', 'size'", "anchor := NULL", ["NULL"]),
]


@pytest.fixture
def fetched_fractions(monkeypatch):
    """For each call with deferred tables, the fraction of rows fetched from each table that stays incomplete."""
    calls = []
    prepare_partial_task = partial_transfer.prepare_partial_task

    def record_fractions(execution, plan, stored_model):
        task = prepare_partial_task(execution, plan, stored_model)
        fractions = {}
        for table in task.graph.partial_tables if task else ():
            (row_count,) = execution.workspace.fetch_row(f"SELECT count(*) FROM {get_node_table_name(table)}")
            fractions[table.name] = row_count / plan.transfer.deferred_tables[table]
        calls.append(fractions)
        return task

    monkeypatch.setattr(partial_transfer, "prepare_partial_task", record_fractions)
    return calls


@pytest.fixture
def assert_matches_full_transfer(monkeypatch):
    """Lowers the numbers of likely rows to fetch, so that `verify_complete` has to detect missing ones."""
    monkeypatch.setattr(partial_transfer, "FETCH_MULTIPLIERS", (1, 2, 5))
    monkeypatch.setattr("duckrt.pushdown.dependencies.BOUNDARY_ROW_COUNT", 24)
    monkeypatch.setattr("duckrt.pushdown.dependencies.DENSE_OVERSAMPLING", 1)
    monkeypatch.setattr("duckrt.pushdown.dependencies.SPARSE_OVERSAMPLING", 3)
    monkeypatch.setattr("duckrt.pushdown.partial_tables.MAX_KEY_FRACTION", 1)

    def run_call(con, call, large_table_row_count):
        monkeypatch.setattr("duckrt.pushdown.requests.LARGE_TABLE_ROW_COUNT", large_table_row_count)
        return con.execute(f"FROM {call} ORDER BY ALL").df()

    def assert_matches(con, call):
        expected = run_call(con, call, 10**9)
        assert len(expected)
        pd.testing.assert_frame_equal(run_call(con, call, 0), expected, atol=1e-6, rtol=1e-6)

    return assert_matches


def generate_database_with_parts(seed):
    databases = (generate_database(100 * seed + offset, people=400, events=3000) for offset in range(100))
    database = next(database for database in databases if "parts" in database.tables)
    # With only a few parents, every row would be a sibling of a query row.
    for parent, child, column in (("teams", "people", "team"), ("items", "events", "item")):
        original_rows = database.tables[parent]
        database.tables[parent] = [{**original_rows[index % len(original_rows)], "id": index} for index in range(200)]
        for row in database.tables[child]:
            row[column] = None if row[column] is None else row["id"] * 7 % 201
    return database


@pytest.mark.parametrize("case_index", range(len(CASES)))
def test_partial_transfer_matches_full_transfer(case_index, assert_matches_full_transfer, fetched_fractions):
    query, fit_arguments, anchors = CASES[case_index]
    con = generate_database_with_parts(case_index).connect()
    con.execute(f"CREATE TEMP TABLE m AS FROM rt_fit({query}, {fit_arguments}, head := 'none')")
    time_filter = " AND made > ''2023-04-01''" if fit_arguments == EARLY_ROW_FILTER else ""
    rows = f"rows := 'id IN (17, 40, 77, 150, 151){time_filter}'"
    for anchor in anchors:
        assert_matches_full_transfer(con, f"rt_predict({query}, anchor := {anchor}, {rows}, fitted := 'm')")
    assert any(fraction < 1 for fractions in fetched_fractions for fraction in fractions.values())


class LargeShop(NamedTuple):
    path: Path
    probabilities: dict[int, float]  # by customer id, from a full transfer


@pytest.fixture(scope="module")
def large_shop(tmp_path_factory):
    """A database file in which only `orders` exceeds LARGE_TABLE_ROW_COUNT."""
    path = tmp_path_factory.mktemp("pushdown") / "shop.duckdb"
    with duckdb.connect(path, config={"threads": 1}) as con:
        duckrt.register(con)
        con.execute(build_shop_sql(2100))
        con.execute(f"CREATE TABLE m AS FROM rt_fit({CHURN}, head := 'none')")
        scores = con.execute(f"SELECT id, probability FROM rt_predict({CHURN}, fitted := 'm')").fetchall()
    return LargeShop(path, dict(scores))


SINGLE_ROW_SQL = f"SELECT probability FROM rt_predict({CHURN}, fitted := 'm', rows := 'id = 5')"


@pytest.fixture
def shop_transaction(large_shop):
    """A connection in a transaction that is never committed."""
    with duckdb.connect(large_shop.path, config={"threads": 2}) as con:
        duckrt.register(con)
        con.begin()
        yield con


def test_single_row_call_fetches_few_rows_and_sees_uncommitted_changes(shop_transaction, large_shop, fetched_fractions):
    shop_transaction.execute(f"PREPARE one AS {SINGLE_ROW_SQL}")
    assert shop_transaction.execute("EXECUTE one").fetchall() == [
        (pytest.approx(large_shop.probabilities[5], abs=1e-6),)
    ]
    assert fetched_fractions[0]["orders"] < 0.15
    shop_transaction.execute("DELETE FROM orders WHERE customer_id = 5 AND ordered_at > '2023-06-01'")
    assert shop_transaction.execute("EXECUTE one").fetchall()[0][0] > large_shop.probabilities[5] + 0.1


@pytest.mark.parametrize(
    ("update_sql", "anchor"),
    [
        ("DELETE FROM orders WHERE ordered_at > '2024-01-31 09:00'", "'2024-02-01'"),
        ("UPDATE orders SET customer_id = NULL WHERE ordered_at > '2024-03-01'", "NULL"),
    ],
    ids=["stale_data", "null_foreign_keys"],
)
def test_partial_transfer_finds_the_true_end_of_the_data(
    shop_transaction, assert_matches_full_transfer, update_sql, anchor
):
    shop_transaction.execute(update_sql)
    query = CHURN.replace(f"'{ANCHOR}'", anchor)
    assert_matches_full_transfer(shop_transaction, f"rt_predict({query}, fitted := 'm', rows := 'id = 5')")


def test_call_with_many_rows_transfers_whole_tables(shop_transaction, large_shop, fetched_fractions):
    scores = shop_transaction.execute(
        f"SELECT id, probability FROM rt_predict({CHURN}, fitted := 'm', rows := 'id % 2 = 0')"
    )
    assert dict(scores.fetchall()) == pytest.approx(
        {customer_id: large_shop.probabilities[customer_id] for customer_id in range(0, 2100, 2)}, abs=1e-6
    )
    assert fetched_fractions == [{}]


def test_partial_transfer_reads_a_view_only_once(shop_transaction, large_shop, fetched_fractions):
    shop_transaction.execute("""
        CREATE TEMP SEQUENCE reads; CREATE SCHEMA old; CREATE TABLE old.orders AS FROM orders;
        CREATE TEMP VIEW orders AS FROM old.orders WHERE nextval('reads') > 0""")
    assert shop_transaction.execute(SINGLE_ROW_SQL).fetchall() == [
        (pytest.approx(large_shop.probabilities[5], abs=1e-6),)
    ]
    assert shop_transaction.execute("SELECT currval('reads')").fetchall() == [(50 * 2100,)]


def test_partial_transfer_reports_errors_of_the_whole_database(shop_transaction):
    shop_transaction.execute("DELETE FROM orders WHERE ordered_at < '2023-12-20'")
    with pytest.raises(duckdb.Error, match="is too long: the history runs from 2023-12-20"):
        shop_transaction.execute(SINGLE_ROW_SQL).fetchall()


def test_shell_serves_row_requests(large_shop):
    command = [sys.executable, "-m", "duckrt.cli", "shell", large_shop.path, "-readonly", "-json", "-c", SINGLE_ROW_SQL]
    process = subprocess.run(command, input="", capture_output=True, text=True, timeout=120)
    assert json.loads(process.stdout) == [{"probability": pytest.approx(large_shop.probabilities[5], abs=1e-6)}], (
        process.stderr
    )


def test_partial_transfer_handles_new_rows_composite_keys_and_numeric_text(
    con, assert_matches_full_transfer, fetched_fractions
):
    con.execute(f"""{build_shop_sql(300)}
        CREATE TABLE buyers AS SELECT id % 3 AS shop, md5((id // 3)::VARCHAR)::UUID AS code, * EXCLUDE (id)
        FROM customers;
        CREATE TABLE sales AS
        SELECT id, (customer_id % 3)::DOUBLE AS shop, upper(md5((customer_id // 3)::VARCHAR)) AS buyer,
            ordered_at::DATE AS day, amount, CASE WHEN id = 9 THEN '1,5' ELSE '1.' || 100 + id % 7 END AS fee
        FROM orders WHERE ordered_at < '2023-06-01';
        CREATE TABLE scans AS SELECT id AS sale, id % 4 AS delay FROM orders, range(2);
        CREATE TEMP TABLE new_sales AS SELECT * REPLACE (-id AS id, CASE WHEN id = 1 THEN day + 9999 END AS day)
        FROM sales WHERE id IN (1, 2);
        DROP TABLE orders; DROP TABLE customers; DROP TABLE products;
        SET VARIABLE rt_links = ['sales.(shop, buyer) -> buyers.(shop, code)', 'scans.sale -> sales.id'];
        SET VARIABLE rt_times = ['sales.day', 'buyers.signed_up_at'];
        CREATE TEMP TABLE m AS FROM rt_fit('sales', 'amount', head := 'none')""")
    assert_matches_full_transfer(con, "rt_context('sales', 'amount', new_rows := 'new_sales', fitted := 'm')")
    assert fetched_fractions[0]["sales"] < 0.2
