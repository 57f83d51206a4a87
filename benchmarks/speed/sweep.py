"""Times each function, kind of target and shape of database, in each host, and splits the time by stage.

Each row is a new process that makes its call twice. The seconds are the second call's. Start-up is what the first
took beyond that, counted from the launch of the process. With several sizes, growth is the ratio of the seconds to
those of the same row at the first size.
"""

import argparse
import tempfile
import time
from collections.abc import Iterator
from itertools import product
from pathlib import Path
from typing import Any

import duckdb

import duckrt
from benchmarks.datasets.shop_variants import SHOP_VARIANTS, build_shop_sql
from benchmarks.harness.hosts import DATABASE, HOSTS, read_last_stages

FUNCTIONS = {
    "rt_predict": "rt_predict({question}{rows})",
    "one row": "rt_predict({question}, rows := '{one_row}')",
    "rt_fit": "rt_fit({question}{rows})",
    "fitted": "rt_predict({question}{rows}, fitted := 'model')",
    "fitted, one row": "rt_predict({question}, fitted := 'model', rows := '{one_row}')",
    "rt_embed": "rt_embed({question}{rows})",
    "rt_explain": "rt_explain({question}{rows})",
    "rt_evaluate": "rt_evaluate({question}{rows}, folds := 1)",
    "rt_backtest": "rt_backtest({question}{rows}, folds := 1)",
    "rt_context": "rt_context({question}{rows})",
    "rt_labels": "rt_labels({question})",
    "rt_sql": "rt_sql({question}{rows})",
    "rt_schema": "rt_schema()",
}
PARTS = {
    "SQL": ("schema", "leakage", "graph", "profile", "features", "sampler", "cells"),
    "Model": ("model", "text", "gradients"),
    "Head": ("target_statistics", "trees", "candidates"),
}
COLUMNS = ("Start-up", "Seconds", "Planning", "Transfer", *PARTS, "Rest", "Peak GB", "Growth")


def measure_query(host: str, directory: Path, query: str, settings: dict[str, Any]) -> list[float]:
    launched = time.time()
    (_, first_ended), (began, ended) = HOSTS[host](directory, [query, query], settings)
    stages = read_last_stages(directory)
    total = ended - began
    parts = [
        stages["ended"] - stages["call"] - began,
        stages["transfer"] + ended - stages["ended"],  # of the tables, and then of the answers
        *(sum(stages.get(stage, 0.0) for stage in part) for part in PARTS.values()),
    ]
    return [first_ended - launched - total, total, *parts, total - sum(parts), stages["peak"] / 1000]


def sweep_variant(
    shape: str, customer_count: int, args: argparse.Namespace, directory: Path
) -> Iterator[tuple[str, list[float]]]:
    """Yield the leading cells and the figures of each row."""
    functions = args.function or (list(FUNCTIONS) if shape == "plain" else ["rt_predict"])
    settings = {"threads": args.threads, "memory_limit": args.memory_limit}
    variant = SHOP_VARIANTS[shape]
    parts = vars(variant) | {"rows": variant.rows and f", rows := '{variant.rows}'"}
    queries = {name: f"FROM {sql.format(**parts)}" for name, sql in FUNCTIONS.items()}
    with duckdb.connect(directory / DATABASE, config=settings) as con:
        con.execute("SET enable_progress_bar = false")
        con.execute(build_shop_sql(customer_count) + variant.change.format(directory=directory))
        if any("fitted" in name for name in functions):
            duckrt.register(con)
            con.execute(f"CREATE TABLE model AS {queries['rt_fit']}")
    for name in functions:
        for host in args.host:
            yield f"{shape} | {name} | {host}", measure_query(host, directory, queries[name], settings)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.speed.sweep", description=__doc__)
    parser.add_argument("--customers", type=int, nargs="+", default=[4000])
    parser.add_argument("--shape", nargs="+", choices=SHOP_VARIANTS, default=list(SHOP_VARIANTS))
    parser.add_argument(
        "--function", nargs="+", choices=FUNCTIONS, help="default: all on the plain shape, and rt_predict on the rest"
    )
    parser.add_argument("--host", nargs="+", choices=HOSTS, default=["python"])
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--memory-limit", default="8GB")
    args = parser.parse_args()
    print("| Customers | Shape | Call | Host |", *(f"{column} |" for column in COLUMNS))
    print("|---:|---|---|---|" + "---:|" * len(COLUMNS))
    first_seconds: dict[str, float] = {}
    for shape, customer_count in product(args.shape, args.customers):
        with tempfile.TemporaryDirectory() as directory:
            for case, figures in sweep_variant(shape, customer_count, args, Path(directory)):
                seconds = figures[COLUMNS.index("Seconds")]
                figures.append(seconds / first_seconds.setdefault(case, seconds))
                print(f"| {customer_count:,} | {case} |", *(f"{figure:.2f} |" for figure in figures), flush=True)


if __name__ == "__main__":
    main()
