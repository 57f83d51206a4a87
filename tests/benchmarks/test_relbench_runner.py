import sys
from dataclasses import astuple
from datetime import datetime
from pathlib import Path

import duckdb
import pyarrow as pa
import pytest
import yaml

from benchmarks import relbench
from benchmarks.harness import own_past, protocols, report
from benchmarks.harness.metrics import compute_average_precision, compute_score
from benchmarks.harness.protocols import Settings
from benchmarks.harness.report import Result
from benchmarks.harness.submission import write_predictions
from benchmarks.harness.tasks import Task, find_tasks
from benchmarks.peers import launch
from duckrt.common.errors import DuckrtError

FORECAST = {"kind": "forecast", "time_col": "timestamp", "timedelta": "10 days"}
USERS = {"entity_table": "users", "entity_col": "buyer"}
WINDOWS = """
    SELECT timestamp, buyer, {label} FROM timestamps JOIN orders
    ON placed > timestamp AND placed <= timestamp + INTERVAL '{{timedelta}}' GROUP BY ALL
"""
TASKS = {
    "big": FORECAST | USERS | {"task_type": "binary_classification", "target_col": "big"},
    "mean": FORECAST | USERS | {"task_type": "regression", "target_col": "mean"},
    "bought": FORECAST
    | {"task_type": "recommendation", "src_entity_table": "users", "src_entity_col": "buyer"}
    | {"dst_entity_table": "items", "dst_entity_col": "item", "eval_k": 2},
    "price": {"kind": "autocomplete", "task_type": "regression", "time_col": "placed", "target_col": "price"}
    | {"entity_table": "orders", "entity_col": "id", "remove_columns": [["orders", "tax"]]},
}
LABELS = {
    "big": "(max(price) > 4)::INT AS big",
    "mean": "avg(price) AS mean",
    "bought": "list(DISTINCT item) AS item",
}
SPLITS = {
    "train": ("2020-01-01", "2020-02-10"),
    "val": ("2020-02-10", "2020-03-01"),
    "test": ("2020-03-01", "2020-03-21"),
}


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    """A shop where each of 10 users orders daily, always at a price equal to the user's key."""
    root = tmp_path_factory.mktemp("data")
    shop = root / "shop"
    (shop / "db").mkdir(parents=True)
    con = duckdb.connect()
    con.execute("""
        CREATE TABLE users AS SELECT range AS id FROM range(10);
        CREATE TABLE items AS SELECT range AS id FROM range(3);
        CREATE TABLE orders AS
        SELECT i AS id, i % 10 AS buyer, i % 10 % 3 AS item, i % 10 AS price, i % 10 / 5 AS tax,
               TIMESTAMP '2020-01-01 12:00:00' + to_days(i // 10) AS placed
        FROM range(800) r(i)
    """)
    orders = {"pkey": "id", "time_col": "placed", "fkeys": {"buyer": "users", "item": "items"}}
    tables = {"users": {"pkey": "id"}, "items": {"pkey": "id"}, "orders": orders}
    manifest = {"val_timestamp": "2020-02-10", "test_timestamp": "2020-03-01", "tables": tables}
    (shop / "manifest.yaml").write_text(yaml.safe_dump(manifest))
    for table in tables:
        con.execute(f"COPY {table} TO '{shop}/db/{table}.parquet'")
    for name, task in TASKS.items():
        directory = shop / "tasks" / name
        directory.mkdir(parents=True)
        sql = WINDOWS.format(label=LABELS.get(name))
        (directory / "manifest.yaml").write_text(yaml.safe_dump(task | {"sql": sql}))
        for split, (start, end) in SPLITS.items():
            con.execute(f"""
                CREATE OR REPLACE TABLE timestamps AS
                FROM range(TIMESTAMP '{start}', TIMESTAMP '{end}', INTERVAL 10 DAY) r(timestamp)
            """)
            rows = sql.format(timedelta="10 days")
            if name not in LABELS:
                rows = f"SELECT placed, id, price FROM orders WHERE placed BETWEEN '{start}' AND '{end}'"
            con.execute(f"COPY ({rows}) TO '{directory}/{split}.parquet'")
    (root / "peers.csv").write_text(
        "database,task,metric,method,value,seconds,test_rows\n"
        "shop,mean,mae,fastdfs+LightGBM,2,1.5,20\nshop,mean,mae,own past,0.5,,20\n"
    )
    return root


def build_predictions(task, answer):
    rows = task.read_labels("test").to_pylist()[::-1]
    return pa.Table.from_pylist([{"entity": r["entity"], "time": r["time"], "answer": answer(r)} for r in rows])


def test_tasks_are_found_by_name(data):
    assert len(find_tasks(data, [])) == len(find_tasks(data, ["shop"])) == 4
    with pytest.raises(DuckrtError, match="Did you mean 'shop/price'"):
        find_tasks(data, ["shop/prize"])


@pytest.mark.parametrize(
    ("name", "answer", "expected"),
    [
        ("big", lambda row: row["entity"] / 10, 100),
        ("big", lambda row: 0.5, 50),
        ("mean", lambda row: row["label"] + 2, 2),
        ("price", lambda row: 0, 4.5),
        ("bought", lambda row: [99, *row["label"]], 50),
    ],
)
def test_compute_score_matches_each_metric(data, name, answer, expected):
    task = Task(data / "shop", name)
    assert compute_score(task, "test", build_predictions(task, answer)) == pytest.approx(expected)


def test_average_precision_counts_at_most_k_and_no_repeats():
    assert compute_average_precision([1, 2, 3, 4], [1, 9, 2, 3], 3) == pytest.approx((1 + 2 / 3) / 3)
    assert compute_average_precision([1, 2], [1, 1], 2) == 0.5


def test_compute_score_rejects_missing_predictions(data):
    task = Task(data / "shop", "mean")
    with pytest.raises(DuckrtError, match="19 predictions for the 20 test rows"):
        compute_score(task, "test", build_predictions(task, lambda row: 1).slice(1))


@pytest.mark.parametrize(("split", "known"), [("val", 40), ("test", 60)])
def test_label_table_hides_the_split_and_lacks_later_rows(data, split, known):
    con = duckdb.connect()
    [query] = protocols.prepare(con, Task(data / "shop", "big"), Settings(split))
    assert con.execute("SELECT count(big), count(*) FROM task_labels").fetchone() == (known, known + 20)
    assert f"anchor := TIMESTAMP '{SPLITS[split][0]} 00:00:00'" in query
    assert "'task_labels.buyer -> users.id'" in query


def test_fill_in_hides_every_value_after_the_cutoff(data):
    con = duckdb.connect()
    [query] = protocols.prepare(con, Task(data / "shop", "price"), Settings("val", infer=True))
    [(latest,)] = con.execute("SELECT max(placed) FROM orders WHERE price IS NOT NULL").fetchall()
    assert latest == datetime(2020, 2, 9, 12)
    assert "exclude := ['orders.tax']" in query
    assert "links" not in query


def test_rolling_makes_one_call_at_each_time(data, monkeypatch):
    monkeypatch.setitem(protocols.EXPRESSIONS, "shop/mean", ("avg(orders.price)", {}))
    task = Task(data / "shop", "mean")
    settings = Settings(protocol="rolling")
    first, second = protocols.prepare(duckdb.connect(), task, settings)
    assert "2020-03-01" in first and "2020-03-11" in second
    assert compute_score(task, "test", own_past.predict(task, settings)[0]) == 0


def test_ratios_are_geometric_means_of_errors():
    results = [
        Result("a", "x", "auroc", "duckrt", 90),
        Result("a", "x", "auroc", "fastdfs+LightGBM", 60),
        Result("a", "x", "auroc", "own past", 80),
        Result("a", "y", "mae", "duckrt", 8),
        Result("a", "y", "mae", "fastdfs+LightGBM", 1),
    ]
    forecasts, best = report.format_summary_lines(results, forecasts={"a/x"})
    assert "0.250 (geometric mean of 1)" in forecasts
    assert "2.000 (geometric mean of 2)" in best


def test_failing_task_is_reported_and_the_run_goes_on(data, monkeypatch, capsys, tmp_path):
    def predict(task, settings):
        if task.name == "big":
            raise duckdb.BinderException("no such column")
        return build_predictions(task, lambda row: row["label"] + 1), 0.1

    monkeypatch.setattr(protocols, "predict", predict)
    monkeypatch.setattr(protocols, "warm_up", lambda settings: None)
    out = tmp_path / "results.csv"
    assert relbench.main(["--data", str(data), "--tasks", "shop/big", "shop/mean", "--out", str(out)]) == 1
    printed = capsys.readouterr().out
    assert "FAILED: BinderException: no such column" in printed
    assert "Error against fastdfs+LightGBM, forecasts: 0.500" in printed
    [result] = report.read_results(out)
    assert astuple(result)[:7] == ("shop", "mean", "mae", "duckrt", 1, 0.1, 20)
    assert result.lines > 4 and result.is_forecast and result.peak_mb is None


@pytest.mark.parametrize(
    ("name", "answer", "header", "first"),
    [
        ("big", lambda row: row["entity"] / 10, "buyer,timestamp,big", "1,2020-03-01,0.1"),
        ("bought", lambda row: [2, *row["label"]], "buyer,timestamp,item", '1,2020-03-01,"[2,1]"'),
        ("price", lambda row: row["label"], "id,placed,price", "601,2020-03-01 12:00:00,1"),
    ],
)
def test_predictions_are_in_relbenchs_format(data, tmp_path, name, answer, header, first):
    task = Task(data / "shop", name)
    path = write_predictions(tmp_path, report.SQL_THIS_RUN, task, "test", build_predictions(task, answer))
    lines = path.read_text().splitlines()
    assert path == tmp_path / "sql-lightgbm" / f"shop__{name}.csv"
    assert (lines[0], lines[2], len(lines)) == (header, first, len(task.read_labels("test")) + 1)


def test_peer_sees_a_frozen_database_and_reports_its_cost(data, tmp_path, monkeypatch):
    script = tmp_path / "peer.py"
    script.write_text(
        '"""Answers with the day of the last order."""\n\n'
        "from harness import run\n"
        "# It ignores the labels.\n"
        "run(lambda problem, threads: problem.tables['orders']['placed'].max().day, warm_up=False)\n"
    )
    monkeypatch.setenv("PYTHONPATH", str(launch.PEERS_DIRECTORY))
    found, cost = launch.predict(Task(data / "shop", "mean"), Settings("val"), Path(sys.executable), [script])
    assert found["answer"].to_pylist() == [9] * 20
    assert cost.lines == 1 and 20 < cost.peak_mb < 1000 and cost.cpu_seconds < 1
