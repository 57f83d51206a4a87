"""Runs RelBench 3 tasks through rt_predict, and prints scores and times beside the peers'."""

import argparse
import os
import sys
from collections.abc import Callable, Sequence
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path

import pyarrow as pa

from benchmarks.harness import costs, own_past, protocols, report
from benchmarks.harness.costs import Cost
from benchmarks.harness.metrics import METRICS, compute_score
from benchmarks.harness.protocols import EXPRESSIONS, Settings
from benchmarks.harness.report import Result
from benchmarks.harness.submission import write_predictions
from benchmarks.harness.tasks import HUB_DEFAULT, KINDS, Task, find_tasks
from benchmarks.peers import launch
from duckrt.common.errors import DuckrtError

Method = Callable[[Task, Settings], tuple[pa.Table, Cost]]


def parse_arguments(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.relbench", description=__doc__)
    add = parser.add_argument
    add("--data", type=Path, help="a directory of databases, and peers.csv (default: RelBench's Hub datasets)")
    add(
        "--tasks",
        nargs="+",
        default=[],
        metavar="DB[/TASK]",
        help=f"default: all, or {HUB_DEFAULT} from the Hub",
    )
    add("--split", choices=["val", "test"], default="test")
    add(
        "--protocol",
        choices=["frozen", "rolling"],
        default="frozen",
        help="a forecast sees the database as of the split's timestamp, or as of its own time",
    )
    add("--head", choices=["auto", "none"])
    add("--model", help="a Hub id or a directory (default: the built-in model)")
    add("--infer", action="store_true", help="give no keys, links or times")
    add("--peer", action="store_true", help="also run fastdfs + LightGBM, after duckrt on each task")
    add("--peer-python", type=Path, help="a Python that has benchmarks/peers/requirements-fastdfs.txt")
    add("--sql-features", action="store_true", help="also run SQL features + LightGBM, where they are written")
    add("--getml", type=Path, metavar="PYTHON", help="also run getML + LightGBM, in requirements-getml.txt's Python")
    add("--graphsage", type=Path, metavar="PYTHON", help="also run GraphSAGE, in requirements-graphsage.txt's Python")
    add("--isolate", action="store_true", help="run duckrt in a new process for each task, and record its memory")
    add(
        "--predictions",
        type=Path,
        metavar="DIRECTORY",
        help="write RelBench's prediction tables, a directory to a method",
    )
    add("--threads", type=int, help="for every method (default: all cores)")
    add("--out", type=Path, help="write this run's results as CSV, after every task")
    args = parser.parse_args(argv)
    if (args.peer or args.sql_features) and not args.peer_python:
        parser.error("--peer and --sql-features need --peer-python. See benchmarks/peers/requirements-fastdfs.txt.")
    if args.peer_python and not args.sql_features:
        args.peer = True
    for flag, python in {
        "--peer-python": args.peer_python,
        "--getml": args.getml,
        "--graphsage": args.graphsage,
    }.items():
        if python and not python.is_file():
            parser.error(f"{flag}: '{python}' is not a file.")
    if args.predictions and args.predictions.is_file():
        parser.error(f"--predictions: '{args.predictions}' is a file. Give a directory.")
    if args.out and not args.out.parent.is_dir():
        parser.error(f"--out: the directory '{args.out.parent}' does not exist.")
    return args


def select_methods(task: Task, args: argparse.Namespace) -> dict[str, Method]:
    kind = KINDS.get(task.manifest["task_type"])
    methods: dict[str, Method] = {
        report.DUCKRT: costs.run_duckrt_isolated if args.isolate else costs.run_duckrt_in_process
    }
    if args.peer and kind not in (None, "ranking"):
        methods[report.FASTDFS_THIS_RUN] = partial(launch.predict, python=args.peer_python, peer=launch.FASTDFS)
    if task.is_forecast and kind in ("binary", "regression"):
        if args.sql_features and (peer := launch.find_sql_features(task)):
            methods[report.SQL_THIS_RUN] = partial(launch.predict, python=args.peer_python, peer=peer)
        if args.getml:
            methods[report.GETML_THIS_RUN] = partial(launch.predict, python=args.getml, peer=launch.GETML)
        if args.graphsage:
            methods[report.GRAPHSAGE_THIS_RUN] = partial(launch.predict, python=args.graphsage, peer=launch.GRAPHSAGE)
        if args.protocol == "rolling":
            methods[report.OWN_PAST_THIS_RUN] = partial(costs.run_in_process, predict=own_past.predict)
    return methods


def measure_method(task: Task, settings: Settings, name: str, method: Method, output_directory: Path | None) -> Result:
    threads = {None: "all cores", 1: "1 thread"}.get(settings.threads, f"{settings.threads} threads")
    setting = f"{settings.split} split, {settings.protocol} protocol, {threads}"
    result = Result(task.directory.name, task.name, "", name, is_forecast=task.is_forecast, setting=setting)
    try:
        result = replace(result, metric=METRICS[task.kind], test_rows=len(task.read_labels(settings.split)))
        predictions, cost = method(task, settings)
        value = compute_score(task, settings.split, predictions)
        if output_directory:
            write_predictions(output_directory, name, task, settings.split, predictions)
    except Exception as error:  # one task's failure must not cost the others' results
        return replace(result, failure=_format_error(error))
    return replace(result, value=value, **asdict(cost))


def _format_error(error: Exception) -> str:
    return " ".join(f"{type(error).__name__}: {error}".split())[:400]


def read_recorded_peers(data: Path | None, settings: Settings) -> list[Result]:
    """peers.csv holds frozen test scores, which say nothing about another split or protocol."""
    if data and (data / "peers.csv").is_file() and (settings.split, settings.protocol) == ("test", "frozen"):
        return report.read_results(data / "peers.csv")
    return []


def main(argv: Sequence[str] | None = None) -> int:
    args = parse_arguments(argv)
    settings = Settings(args.split, args.protocol, args.head, args.model, args.infer, args.threads)
    if args.threads:
        os.environ["OMP_NUM_THREADS"] = str(args.threads)  # torch reads it at import, which is still to come
    try:
        tasks = find_tasks(args.data, args.tasks)
    except DuckrtError as error:
        print(error, file=sys.stderr)
        return 2
    if settings.protocol == "rolling":
        tasks = [task for task in tasks if str(task) in (*EXPRESSIONS, *args.tasks)] or tasks
    peers = read_recorded_peers(args.data, settings)
    try:
        if not args.isolate:
            protocols.warm_up(settings)
    except Exception as error:
        print(f"The warm-up failed, so the first time includes imports. {_format_error(error)}", file=sys.stderr)

    measured: list[Result] = []
    for task in tasks:
        methods = select_methods(task, args)
        results = [measure_method(task, settings, name, method, args.predictions) for name, method in methods.items()]
        print(*report.format_task_lines(results + [p for p in peers if p.name == str(task)]), sep="\n", flush=True)
        measured += results
        if args.out:
            report.write_results(args.out, measured)
    forecasts = {str(task) for task in tasks if task.is_forecast}
    print("", *report.format_summary_lines(measured + peers, forecasts), sep="\n")
    return int(any(result.value is None for result in measured))


if __name__ == "__main__":
    sys.exit(main())
