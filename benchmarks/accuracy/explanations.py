"""How often rt_explain puts a planted cause first, and how long it takes beside rt_predict.

    python -m benchmarks.accuracy.explanations [--members 2000] [--seeds 3] [--only TEXT] [--model base]

Times are CPU seconds on one thread. `fitted` leaves out the fit, which both calls otherwise share.
"""

import argparse
import logging
import time

import duckdb
import numpy as np

import duckrt
from benchmarks.datasets.planted_causes import CASES, PlantedCause, measure_top_reason_accuracy
from duckrt.common.sql_text import quote_literal


def time_call(con: duckdb.DuckDBPyConnection, table: str, call: str) -> float:
    start = time.process_time()
    con.execute(f"CREATE OR REPLACE TEMP TABLE {table} AS FROM {call}")
    return time.process_time() - start


def measure_case(case: PlantedCause, members: int, seed: int, model: str) -> tuple[float, int, float, float]:
    with duckdb.connect(config={"threads": 1}) as con:
        duckrt.register(con)
        case.create(con, members, seed)
        fit_arguments = f"{case.arguments}, model := {quote_literal(model)}"
        time_call(
            con, "model", f"rt_fit({fit_arguments})"
        )  # also fills the caches, so that no timed call pays for them
        ratios = []
        for arguments in (fit_arguments, f"{case.arguments}, fitted := 'model'"):
            predict_seconds = time_call(con, "answers", f"rt_predict({arguments})")
            ratios.append(time_call(con, "reasons", f"rt_explain({arguments})") / predict_seconds)
        return *measure_top_reason_accuracy(con, case, "reasons"), ratios[0], ratios[1]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--members", type=int, default=2000)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--only", default="", help="the cases whose names hold this text")
    parser.add_argument("--model", default="base")
    arguments = parser.parse_args()
    logging.getLogger("duckrt").setLevel(logging.ERROR)
    print("| Cause | Affected rows | First | Worst seed | Time | Time, `fitted` |\n|---|---|---|---|---|---|")
    for name, case in CASES.items():
        if arguments.only in name:
            runs = [measure_case(case, arguments.members, seed, arguments.model) for seed in range(arguments.seeds)]
            fractions, rows, direct, fitted = np.array(runs).T
            first = f"{np.average(fractions, weights=rows):.1%} | {fractions.min():.1%}"
            print(f"| {name} | {rows.sum():,.0f} | {first} | {direct.mean():.1f}× | {fitted.mean():.1f}× |", flush=True)


if __name__ == "__main__":
    main()
