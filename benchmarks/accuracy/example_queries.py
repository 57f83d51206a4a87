"""Runs the calls in sql/jobs on real databases that declare nothing, and checks their rows against plain SQL."""

import argparse
import tempfile
import time
from pathlib import Path

import duckdb

import duckrt
from benchmarks.datasets.example_queries import EXAMPLE_QUERIES, check_example_query, create_generated_database
from duckrt.pretraining.sources import load_relbench_database


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.accuracy.example_queries", description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="the directory that holds eval/ and pretrain/")
    parser.add_argument("--jobs", nargs="+", choices=[example.name for example in EXAMPLE_QUERIES])
    args = parser.parse_args()
    wrong = 0
    for example in (example for example in EXAMPLE_QUERIES if not args.jobs or example.name in args.jobs):
        with tempfile.TemporaryDirectory() as directory:
            with duckdb.connect(f"{directory}/data.duckdb") as con:
                if example.database:
                    load_relbench_database(con, args.data / example.database)
                    con.execute(example.real_setup)
                else:
                    create_generated_database(con, example)
            with duckdb.connect(f"{directory}/data.duckdb", read_only=True) as con:
                duckrt.register(con)
                start = time.perf_counter()
                counts = check_example_query(con, example)
        print(f"{example.name:22}{time.perf_counter() - start:6.1f} s  {counts}", flush=True)
        wrong += counts["wrong labels"] + counts["wrong predictions"]
    return int(wrong > 0)


if __name__ == "__main__":
    raise SystemExit(main())
