"""Scores a fill-in task with every label hidden.

python -m benchmarks.accuracy.zero_shot --data DIRECTORY --task stack-ai/question-topic
"""

import argparse
from pathlib import Path

import duckrt
from benchmarks.harness.metrics import METRICS, compute_score
from benchmarks.harness.protocols import Settings, connect, prepare
from benchmarks.harness.tasks import find_tasks
from duckrt.common.sql_text import quote_identifier


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.accuracy.zero_shot", description=__doc__)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--task", default="stack-ai/question-topic")
    parser.add_argument("--split", choices=["val", "test"], default="test")
    parser.add_argument("--threads", type=int)
    args = parser.parse_args()
    settings = Settings(args.split, head="none", threads=args.threads)
    (task,) = find_tasks(args.data, [args.task])
    if task.is_forecast:
        parser.error(f"{task} is a forecast, whose labels cannot be hidden.")
    with connect(settings) as con:
        (query,) = prepare(con, task, settings)
        con.execute(f"UPDATE {quote_identifier(task.entity_table)} SET {quote_identifier(task.target)} = NULL")
        duckrt.register(con)
        print(f"{task}: {METRICS[task.kind]} {compute_score(task, args.split, con.sql(query).to_arrow_table()):.1f}")


if __name__ == "__main__":
    main()
