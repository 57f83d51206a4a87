"""Times backfills of twelve anchors, and a backtest of three folds, against the single calls, on online-retail.

python -m benchmarks.speed.backfill --data DIRECTORY --threads 1
"""

import argparse
import time
from dataclasses import dataclass
from datetime import date, timedelta
from pathlib import Path

import numpy as np
from duckdb import DuckDBPyConnection

import duckrt
from benchmarks.harness.protocols import Settings, connect, warm_up
from duckrt.pretraining.sources import load_relbench_database

CHURN = "'customers', 'count(invoices.*) = 0', horizon := '30 days'"
ANCHORS = [date(2011, 6, 1) + timedelta(weeks=2 * index) for index in range(12)]
FOLD_COUNT = 3
ANCHORS_PER_STORED_FIT = 3


@dataclass
class Measurement:
    scores: np.ndarray
    seconds: float


def measure_calls(con: DuckDBPyConnection, calls: list[str]) -> Measurement:
    start = time.perf_counter()
    scores = [
        con.execute(f"SELECT probability FROM {call} ORDER BY as_of, customer_id").fetchnumpy()["probability"]
        for call in calls
    ]
    return Measurement(np.concatenate(scores), time.perf_counter() - start)


def measure_fit(con: DuckDBPyConnection, anchors: list[date]) -> float:
    """Store the fits at `anchors` in the table `model`, and return the seconds."""
    start = time.perf_counter()
    con.execute(f"CREATE OR REPLACE TEMP TABLE model AS FROM rt_fit({CHURN}, anchor := ?)", [anchors])
    return time.perf_counter() - start


def build_predict_sql(anchors: list[date], arguments: str = "") -> str:
    return f"rt_predict({CHURN}, anchor := {[str(anchor) for anchor in anchors]}{arguments})"


def print_comparison(name: str, combined: Measurement, singles: Measurement) -> None:
    print(
        f"{name}: {combined.seconds:.1f} seconds for {len(combined.scores):,} rows, against {singles.seconds:.1f} "
        f"for single calls (ratio {combined.seconds / singles.seconds:.2f}). "
        f"The largest difference in a score is {np.abs(combined.scores - singles.scores).max():.1e}.",
        flush=True,
    )


def compare_backfills(con: DuckDBPyConnection, name: str, arguments: str) -> Measurement:
    """Return the measurement of the single calls."""
    singles = measure_calls(con, [build_predict_sql([anchor], arguments) for anchor in ANCHORS])
    print_comparison(name, measure_calls(con, [build_predict_sql(ANCHORS, arguments)]), singles)
    return singles


def compare_backtests(con: DuckDBPyConnection) -> None:
    backtest = measure_calls(con, [f"rt_backtest({CHURN}, anchor := '{ANCHORS[-1]}', folds := {FOLD_COUNT})"])
    fold_anchors = [ANCHORS[-1] - timedelta(days=30 * index) for index in range(FOLD_COUNT, 0, -1)]
    singles = measure_calls(con, [build_predict_sql([anchor]) for anchor in fold_anchors])
    print_comparison(f"A backtest of {FOLD_COUNT} folds", backtest, singles)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.speed.backfill", description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="the directory that holds online-retail")
    parser.add_argument("--threads", type=int)
    args = parser.parse_args()
    settings = Settings(threads=args.threads)
    warm_up(settings)
    with connect(settings) as con:
        load_relbench_database(con, args.data / "online-retail")
        duckrt.register(con)
        measure_fit(con, ANCHORS[:1])
        compare_backfills(con, "A backfill with fitted", ", fitted := 'model'")
        compare_backtests(con)
        singles = compare_backfills(con, "A backfill that fits at each anchor", "")
        fit_seconds = measure_fit(con, ANCHORS[::ANCHORS_PER_STORED_FIT])
        backfill = measure_calls(con, [build_predict_sql(ANCHORS, ", fitted := 'model'")])
        backfill.seconds += fit_seconds
        print_comparison(f"rt_fit at one in {ANCHORS_PER_STORED_FIT} anchors, and a backfill", backfill, singles)


if __name__ == "__main__":
    main()
