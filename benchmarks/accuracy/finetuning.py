"""Scores RelBench forecast tasks with and without fine-tuning.

python -m benchmarks.accuracy.finetuning --data DIRECTORY --tasks rel-f1/driver-dnf --seconds 30 --threads 1
"""

import argparse
import re
from pathlib import Path

import duckrt
from benchmarks.harness.metrics import METRICS, compute_score
from benchmarks.harness.protocols import Settings, connect, prepare, warm_up
from benchmarks.harness.tasks import find_tasks


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.accuracy.finetuning", description=__doc__)
    parser.add_argument("--data", type=Path)
    parser.add_argument("--tasks", nargs="+", default=[], metavar="DB[/TASK]")
    parser.add_argument("--split", choices=["val", "test"], default="test")
    parser.add_argument("--head", choices=["auto", "none"])
    parser.add_argument("--seconds", type=int, default=300)
    parser.add_argument("--threads", type=int)
    args = parser.parse_args()
    settings = Settings(args.split, head=args.head, threads=args.threads)
    warm_up(settings)
    for task in (task for task in find_tasks(args.data, args.tasks) if task.is_forecast):
        with connect(settings) as con:
            (query,) = prepare(con, task, settings)
            duckrt.register(con)
            call = re.search(r"rt_predict\((.*)\)", query, re.S)
            con.execute(f"CREATE TEMP TABLE tuned AS FROM rt_fit({call[1]}, finetune := '{args.seconds} seconds')")
            with_tuned = query.replace(call[1], f"{call[1]}, fitted := 'tuned'")
            before, after = (
                compute_score(task, args.split, con.sql(sql).to_arrow_table()) for sql in (query, with_tuned)
            )
        print(f"{task}: {METRICS[task.kind]} {before:.3f}, and {after:.3f} after fine-tuning", flush=True)


if __name__ == "__main__":
    main()
