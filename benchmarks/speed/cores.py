"""Times one call on one thread and on several, and prints the speed-up, the serial share and what 16 cores would give.

The serial share is the Karp-Flatt metric: the share that explains the measured speed-up under Amdahl's law. So it
includes waits for the GIL, uneven tasks and parallel overhead. It needs `--threads` idle cores.

The ceiling is the throughput of that many separate processes, each on one thread, over that of one alone. They share
only the caches and the memory bus, so no code can scale better on the machine.
"""

import argparse
import statistics
import tempfile
from concurrent.futures import ThreadPoolExecutor
from operator import itemgetter
from pathlib import Path

import duckdb

from benchmarks.datasets.shop_variants import SHOP_VARIANTS, build_shop_sql
from benchmarks.harness.hosts import DATABASE, HOSTS, read_last_stages

PROJECTED_CORE_COUNT = 16
WARM_UP_SQL = "FROM rt_predict('products', 'price', rows := 'id = 1', tables := ['products'])"  # loads the libraries
# These precede the fit, and overlap no other stage.
SEQUENTIAL_STAGES = ("transfer", "schema", "leakage", "graph")


def compute_serial_share(speed_up: float, thread_count: int) -> float:
    return min(max((thread_count / speed_up - 1) / (thread_count - 1), 0), 1)


def measure_call(host: str, directory: Path, query: str, thread_count: int) -> dict[str, float]:
    """Call twice. Return the last call's stages, and as `total` the seconds of the faster one."""
    _, *spans = HOSTS[host](directory, [WARM_UP_SQL, query, query], {"threads": thread_count})
    return read_last_stages(directory) | {"total": min(ended - began for began, ended in spans)}


def measure_round(host: str, directories: list[Path], query: str) -> list[dict[str, float]]:
    """Time one thread, then a thread for each of `directories`, then a process for each."""
    measurements = [measure_call(host, directories[0], query, count) for count in (1, len(directories))]
    with ThreadPoolExecutor(len(directories)) as pool:
        concurrent = list(pool.map(lambda directory: measure_call(host, directory, query, 1), directories))
    return [*measurements, {"total": statistics.mean(stages["total"] for stages in concurrent)}]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.speed.cores", description=__doc__)
    parser.add_argument("--customers", type=int, nargs="+", default=[4000, 100_000])
    parser.add_argument("--shape", choices=SHOP_VARIANTS, default="plain")
    parser.add_argument("--host", nargs="+", choices=HOSTS, default=["python"])
    parser.add_argument("--threads", type=int, default=2, help="at least 2")
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    if args.threads < 2:
        parser.error("--threads must be at least 2")
    variant = SHOP_VARIANTS[args.shape]
    rows_argument = variant.rows and f", rows := '{variant.rows}'"
    query = f"FROM rt_predict({variant.question}{rows_argument})"
    columns = ["1 thread", f"{args.threads} threads", "Speed-up", "Ceiling", "Serial share"]
    columns.append(f"On {PROJECTED_CORE_COUNT} cores")
    columns += [*(f"Speed-up of {stage}" for stage in SEQUENTIAL_STAGES), "Peak GB"]
    print("| Customers | Host |", *(f"{column} |" for column in columns))
    print("|---:|---|" + "---:|" * len(columns))
    for customer_count in args.customers:
        with tempfile.TemporaryDirectory() as directory_name:
            directories = [Path(directory_name, str(index)) for index in range(args.threads)]
            for directory in directories:
                directory.mkdir()
                with duckdb.connect(directory / DATABASE) as con:
                    con.execute("SET enable_progress_bar = false")
                    con.execute(build_shop_sql(customer_count) + variant.change.format(directory=directory))
            for host in args.host:
                # The rounds alternate, since a shared machine's speed drifts. Each setting keeps its fastest.
                rounds = [measure_round(host, directories, query) for _ in range(args.repeats)]
                serial, parallel, concurrent = (
                    min(each, key=itemgetter("total")) for each in zip(*rounds, strict=True)
                )
                speed_up = serial["total"] / parallel["total"]
                share = compute_serial_share(speed_up, args.threads)
                cells = [
                    f"{serial['total']:.2f} s",
                    f"{parallel['total']:.2f} s",
                    f"{speed_up:.2f}",
                    f"{args.threads * serial['total'] / concurrent['total']:.2f}",
                    f"{share:.0%}",
                    f"{1 / (share + (1 - share) / PROJECTED_CORE_COUNT):.1f}",
                    *(f"{serial[stage] / parallel[stage]:.2f}" for stage in SEQUENTIAL_STAGES),
                    f"{serial['peak'] / 1000:.2f}, {parallel['peak'] / 1000:.2f}",
                ]
                print(f"| {customer_count:,} | {host} |", *(f"{cell} |" for cell in cells), flush=True)


if __name__ == "__main__":
    main()
