"""Runs each case at a base size and at ten times that, and prints the growth of its CPU time.

A call has a fixed cost, so a linear path grows less than tenfold, and any more shows a path that is not linear.
"""

import argparse
import logging
import time

import duckdb

import duckrt
from benchmarks.datasets.growth_cases import GROWTH_CASES, GrowthCase
from benchmarks.harness.protocols import Settings, warm_up

GROWTH_FACTOR = 10


def measure_cpu_seconds(case: GrowthCase, size: int) -> float:
    with duckdb.connect(config={"threads": 1}) as con:
        duckrt.register(con)
        con.execute(f"SET enable_progress_bar = false; {case.build_setup_sql(size)}")
        start = time.process_time()
        con.execute(f"CREATE TEMP TABLE result AS FROM {case.build_call_sql(size)}")
        return time.process_time() - start


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.speed.growth", description=__doc__)
    parser.add_argument("--case", nargs="+", choices=GROWTH_CASES, default=list(GROWTH_CASES))
    args = parser.parse_args()
    logging.getLogger("duckrt").setLevel(logging.ERROR)
    warm_up(Settings(threads=1))
    print(f"| Case | n | Seconds at n | At {GROWTH_FACTOR} n | Growth |\n|---|---:|---:|---:|---:|")
    for name in args.case:
        case = GROWTH_CASES[name]
        small, large = (measure_cpu_seconds(case, case.base_size * factor) for factor in (1, GROWTH_FACTOR))
        print(f"| {name} | {case.base_size:,} | {small:.2f} | {large:.2f} | {large / small:.1f} |", flush=True)


if __name__ == "__main__":
    main()
