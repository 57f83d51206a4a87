"""The demo's query in a new process, against twice the time of `import torch` plus the query's warm time.

Times are CPU seconds since the process began, on one thread.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import duckdb
import numpy as np

SQL = Path(__file__).parents[2] / "sql"
TORCH = "import time, torch; print(time.process_time())"
DEMO = """
import duckdb, duckrt, sys, time
con = duckdb.connect(sys.argv[1], config={"threads": 1})
con.execute("SET enable_progress_bar = false")
duckrt.register(con)
for _ in range(2):
    con.execute(sys.argv[2]).fetchall()
    print(time.process_time())
"""


def read_process_times(script: str, cache: Path, *arguments: str) -> list[float]:
    environment = {**os.environ, "DUCKRT_CACHE": str(cache), "OMP_NUM_THREADS": "1"}
    return list(
        map(float, subprocess.check_output([sys.executable, "-c", script, *arguments], env=environment).split())
    )


def run_trial(database: Path, cache: Path) -> list[float]:
    """The first run of the demo has an empty cache directory, as a new user's has."""
    empty, cached = (read_process_times(DEMO, cache, str(database), (SQL / "demo.sql").read_text()) for _ in range(2))
    return [*read_process_times(TORCH, cache), cached[1] - cached[0], cached[0], empty[0]]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.speed.cold_start", description=__doc__)
    parser.add_argument("--repeats", type=int, default=5)
    repeats = parser.parse_args().repeats
    with tempfile.TemporaryDirectory() as directory:
        database = Path(directory, "shop.duckdb")
        with duckdb.connect(database) as con:
            con.execute((SQL / "shop.sql").read_text())
        torch, warm, *cold = np.median(
            [run_trial(database, Path(directory, str(run))) for run in range(repeats)], axis=0
        )
    print(
        f"`import torch` takes {torch:.2f} s and the warm query {warm:.2f} s, which allows {2 * torch + warm:.2f} s.\n"
    )
    print("| Cache | First answer, seconds | Beyond the warm time, in imports of torch |\n|---|---:|---:|")
    for case, seconds in zip(("used before", "empty"), cold, strict=True):
        print(f"| {case} | {seconds:.2f} | {(seconds - warm) / torch:.2f} |")


if __name__ == "__main__":
    main()
