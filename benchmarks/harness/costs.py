"""What an answer costs: time, memory, and the lines of code that a user writes once the tables are loaded."""

import ast
import os
import re
import textwrap
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, replace
from multiprocessing import get_context
from pathlib import Path

import pyarrow as pa

from benchmarks.harness import protocols
from benchmarks.harness.protocols import Settings
from benchmarks.harness.tasks import Task
from benchmarks.peers.usage import get_peak_megabytes

WIDTH = 120  # as for the peers' code
SETUP_LINES = 4  # register(), and the statement that makes the table of labels or hides a fill-in's


@dataclass(frozen=True)
class Cost:
    seconds: float
    cpu_seconds: float | None = None
    peak_mb: float | None = None  # of a process that did nothing else
    lines: int | None = None


def run_in_process(
    task: Task, settings: Settings, predict: Callable[[Task, Settings], tuple[pa.Table, float]]
) -> tuple[pa.Table, Cost]:
    """The CPU seconds include the loading of the tables, which `predict` leaves out of its own time."""
    start = time.process_time()
    predictions, seconds = predict(task, settings)
    return predictions, Cost(seconds, time.process_time() - start)


def run_duckrt_in_process(task: Task, settings: Settings) -> tuple[pa.Table, Cost]:
    predictions, cost = run_in_process(task, settings, protocols.predict)
    with protocols.connect(settings) as con:
        return predictions, replace(
            cost, lines=SETUP_LINES + count_query_lines(protocols.prepare(con, task, settings)[0])
        )


def run_duckrt_isolated(task: Task, settings: Settings) -> tuple[pa.Table, Cost]:
    """In a new process, as each peer is, so that earlier tasks do not count towards its memory."""
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        return pool.submit(_warm_then_measure, task, settings).result()


def _warm_then_measure(task: Task, settings: Settings) -> tuple[pa.Table, Cost]:
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # DuckDB takes this process for an interactive one, and draws bars
    protocols.warm_up(settings, embeds_text=not task.is_forecast or bool(settings.model))
    predictions, cost = run_duckrt_in_process(task, settings)
    return predictions, replace(cost, peak_mb=get_peak_megabytes())


def count_query_lines(query: str) -> int:
    """With a named argument to a line. The keys of the test rows are data, so they are not counted."""
    parts = re.split(r" (?=\w+ := )", re.sub(r" IN \([^)]*\)", " IN ()", query))
    return sum(len(textwrap.wrap(part, WIDTH)) for part in parts)


def count_code_lines(path: Path) -> int:
    """The lines of a Python or SQL file, but for blank ones, comments, docstrings and imports."""
    text = path.read_text(encoding="utf-8")
    skipped: set[int] = set()
    for node in ast.walk(ast.parse(text)) if path.suffix == ".py" else ():
        is_docstring = isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)
        if is_docstring or isinstance(node, ast.Import | ast.ImportFrom):
            skipped.update(range(node.lineno, node.end_lineno + 1))
    lines = (line.strip() for number, line in enumerate(text.splitlines(), 1) if number not in skipped)
    return sum(bool(line) and not line.startswith(("#", "--")) for line in lines)
