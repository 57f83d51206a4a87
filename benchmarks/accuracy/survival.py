"""time_until() against a Cox model from lifelines: concordance, Brier score and error of the curve."""

import argparse
import logging
import subprocess
import tempfile
import time
from datetime import datetime, timedelta
from pathlib import Path

import duckdb
import numpy as np
import pandas as pd

import duckrt
from benchmarks.datasets.survival_tasks import BENCHMARKS, SurvivalBenchmark
from benchmarks.peers.launch import PEERS_DIRECTORY
from duckrt.evaluation.survival import compute_survival_metrics

MAX_LANDMARKS = 12  # the earlier anchors that the Cox model is trained on, half the steps apart


def fetch_outcomes(
    con: duckdb.DuckDBPyConnection, benchmark: SurvivalBenchmark, anchor: datetime, follow_up_days: int
) -> pd.DataFrame:
    """Return the features at `anchor`, with `duration` and `has_event`, censored after `follow_up_days`."""
    return con.execute(
        f"""SELECT * EXCLUDE (days), least(days, $days) AS duration, coalesce(days <= $days, false)::INT AS has_event
        FROM ({benchmark.features_sql}) LEFT JOIN (
            SELECT id, epoch(min(time) - $anchor) / 86400 AS days FROM ({benchmark.events_sql})
            WHERE time > $anchor GROUP BY id) USING (id) ORDER BY id""",
        {"anchor": anchor, "days": follow_up_days},
    ).df()


def predict_cox(
    con: duckdb.DuckDBPyConnection, benchmark: SurvivalBenchmark, anchor: datetime, test: pd.DataFrame, python: Path
) -> pd.DataFrame:
    total_days = benchmark.step_days * benchmark.step_count
    offsets = [index * total_days // 2 for index in range(1, MAX_LANDMARKS + 1)]
    train = [fetch_outcomes(con, benchmark, anchor - timedelta(days), min(days, total_days)) for days in offsets]
    with tempfile.TemporaryDirectory() as directory:
        paths = [Path(directory) / f"{name}.csv" for name in ("train", "test", "output")]
        pd.concat([rows for rows in train if len(rows)]).to_csv(paths[0], index=False)
        test.drop(columns=["duration", "has_event"]).to_csv(paths[1], index=False)
        days = range(benchmark.step_days, total_days + 1, benchmark.step_days)
        subprocess.run([python.absolute(), PEERS_DIRECTORY / "cox.py", *paths, *map(str, days)], check=True)
        return pd.read_csv(paths[2])


def predict_duckrt(con: duckdb.DuckDBPyConnection, benchmark: SurvivalBenchmark, anchor: datetime) -> pd.DataFrame:
    return con.sql(
        f"""SELECT #1 AS id, step, probability FROM rt_predict('{benchmark.table}', '{benchmark.target}', '{anchor}',
            horizon := '{benchmark.step_days} days', steps := {benchmark.step_count}{benchmark.arguments})"""
    ).df()


def fetch_true_curves(con: duckdb.DuckDBPyConnection, benchmark: SurvivalBenchmark, anchor: datetime) -> pd.DataFrame:
    assert benchmark.truth_sql
    return pd.concat(
        con.execute(benchmark.truth_sql, {"anchor": anchor, "days": step * benchmark.step_days}).df().assign(step=step)
        for step in range(1, benchmark.step_count + 1)
    )


def run_benchmark(name: str, options: argparse.Namespace) -> None:
    benchmark = BENCHMARKS[name]
    anchor = datetime.fromisoformat(benchmark.anchors[options.split])
    con = duckdb.connect(config={"threads": 1})
    duckrt.register(con)
    con.execute(benchmark.setup_sql.replace("{data}", str(options.data)))
    test = fetch_outcomes(con, benchmark, anchor, benchmark.step_days * benchmark.step_count)
    start_time = time.process_time()
    results = {"duckrt": predict_duckrt(con, benchmark, anchor)}
    print(f"{name}: {len(test):,} rows, event rate {test['has_event'].mean():.3f}, ", end="")
    print(f"{time.process_time() - start_time:.1f} s")
    if options.lifelines:
        results["cox"] = predict_cox(con, benchmark, anchor, test, options.lifelines)
    if benchmark.truth_sql:
        results["truth"] = fetch_true_curves(con, benchmark, anchor)
    curves = {  # [rows, steps]
        method: rows.pivot(index="id", columns="step", values="probability").loc[test["id"]].to_numpy()
        for method, rows in results.items()
    }
    durations = np.round(test["duration"].to_numpy() * 86400).astype(np.int64)
    for method, curve in curves.items():
        metrics = compute_survival_metrics(test["has_event"].to_numpy(), curve[:, -1], durations)
        metrics["mean"] = curve[:, -1].mean()
        if "truth" in curves:
            errors = curve - curves["truth"]
            metrics |= {"mean curve error": np.abs(errors.mean(0)).max(), "row error": np.abs(errors).mean()}
        print(f"  {method:7}", *(f"{metric} {value:.4f}" for metric, value in metrics.items()), sep="  ", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.accuracy.survival", description=__doc__)
    parser.add_argument("--data", type=Path, help="a directory of databases; without it, only generated data is used")
    parser.add_argument("--lifelines", type=Path, help="a Python that has peers/requirements-lifelines.txt")
    parser.add_argument("--split", choices=["val", "test"], default="test")
    parser.add_argument("--tasks", nargs="+", choices=BENCHMARKS, default=BENCHMARKS)
    options = parser.parse_args()
    logging.getLogger("duckrt").setLevel(logging.ERROR)
    for name in options.tasks:
        if options.data or BENCHMARKS[name].truth_sql:
            run_benchmark(name, options)


if __name__ == "__main__":
    main()
