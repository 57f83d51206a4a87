"""What the fit and one part of `duckrt score` cost, and whether two Ray workers give one process's scores.

    python -m benchmarks.speed.ray_parts [--rows 20000]

Times are CPU time, on one thread, with imports left out.
"""

import argparse
import logging
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

import duckdb

import duckrt
from duckrt.hosts.ray.database import SharedDatabase
from duckrt.hosts.ray.partitioned_call import PartitionedCall

T = TypeVar("T")

SHOP = Path(__file__).parents[2] / "sql" / "shop.sql"
CALL = """FROM rt_predict(
    'customers', 'count(orders.*) = 0', '2024-06-01', horizon := '90 days', tables := ['orders', 'products'])"""


def measure_cpu_seconds(work: Callable[[], T]) -> tuple[T, float]:
    start = time.process_time()
    return work(), time.process_time() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rows", type=int, default=20_000, help="customers to score")
    rows = parser.parse_args().rows
    logging.getLogger("duckrt").setLevel(logging.ERROR)
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        with duckdb.connect(directory / "shop.duckdb") as con:
            con.execute(SHOP.read_text().replace("range(1, 601)", f"range(1, {rows + 1})"))
        with SharedDatabase.from_path(directory / "shop.duckdb").open([]) as (con, service):
            con.execute("SET threads = 1")
            ((orders,),) = con.sql("SELECT count(*) FROM orders").fetchall()
            con.execute(f"COPY ({CALL}) TO '{directory}/whole.parquet'").fetchall()
            split = PartitionedCall.parse(CALL, con, service)
            model, seconds = measure_cpu_seconds(lambda: split.fit(con))
            print(f"{rows:,} customers, {orders:,} orders.\n\n| Step | Rows answered | Seconds |\n|---|---|---|")
            print(f"| Fit | | {seconds:.2f} |")
            for parts in (1000, 10, 1):
                count, seconds = measure_cpu_seconds(
                    lambda n=parts: split.write_part(con, model, 0, n, f"{directory}/part.parquet")
                )
                print(f"| One part of {parts:,} | {count:,} | {seconds:.2f} |")
        duckrt.score(directory / "shop.duckdb", CALL, directory / "out", workers=2)
        ((count, gap),) = duckdb.sql(
            "SELECT count(*), max(abs(coalesce(a.probability - b.probability, 1))) "
            f"FROM '{directory}/whole.parquet' a FULL JOIN '{directory}/out/*.parquet' b USING (id)"
        ).fetchall()
        print(f"\nTwo workers against one process: {count:,} rows, largest difference in probability {gap:.1g}.")


if __name__ == "__main__":
    main()
