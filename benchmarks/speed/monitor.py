"""Measures the process time of rt_monitor and rt_drift against that of one prediction, on one thread.

python -m benchmarks.speed.monitor --data DIRECTORY [--databases NAME ...]
"""

import argparse
import logging
import time
from pathlib import Path

from duckdb import DuckDBPyConnection

from benchmarks.accuracy.drift import QUERIES, open_database
from benchmarks.harness.protocols import Settings, warm_up
from duckrt.pretraining.sources import read_manifest


def measure_seconds(con: DuckDBPyConnection, sql: str) -> float:
    start_time = time.process_time()
    con.execute(sql).fetchall()
    return time.process_time() - start_time


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--databases", nargs="+", default=["online-retail", "rel-f1", "stack-travel"], choices=QUERIES)
    options = parser.parse_args()
    logging.getLogger("duckrt").setLevel(logging.ERROR)
    warm_up(Settings(threads=1))
    for name in options.databases:
        con, arguments = open_database(options.data / name)
        anchor = f"anchor := '{read_manifest(options.data / name)['val_timestamp']}'"
        con.execute(f"CREATE TABLE model AS FROM rt_fit({arguments}, {anchor}, head := 'none')")
        statements = {
            "rt_predict": f"CREATE TABLE scores AS FROM rt_predict({arguments}, {anchor})",
            "rt_monitor": f"FROM rt_monitor({arguments}, predictions := 'scores')",
            "rt_monitor, fitted": f"FROM rt_monitor({arguments}, predictions := 'scores', fitted := 'model')",
            "rt_drift": f"FROM rt_drift({arguments}, fitted := 'model')",
        }
        print(name, {label: round(measure_seconds(con, sql), 2) for label, sql in statements.items()})
        con.close()


if __name__ == "__main__":
    main()
