"""RT-J's speed on CUDA, through SQL and as a forward pass, against the official package's compiled forward pass.

    python -m benchmarks.rtj_gpu --data DIRECTORY

Both run the same test rows in bfloat16 with the same random weights, each on the contexts of its own sampler.
duckrt's forward pass includes attention planning and the transfer to the GPU; the official one includes neither
sampling nor the transfer. The official package runs in both of its mask modes. Compiling it takes minutes.
"""

import argparse
import json
import logging
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from unittest import mock

import duckdb
import numpy as np
import torch

from benchmarks.harness.tasks import Task, find_tasks
from benchmarks.rtj_task import build_rows_argument, count_test_rows, load_test_call, write_random_checkpoint
from duckrt.model import inference
from duckrt.model.cells import Cells
from duckrt.model.checkpoints import load_model
from duckrt.model.config import ModelConfig

PEER_SCRIPT = Path(__file__).parent / "peers" / "rtj_compiled.py"
TIMED_CELLS = 2**18  # rows × cells at each context size
OFFICIAL_BATCH_CELLS = 2**16
REPETITION_COUNT = 3


def measure_seconds(run: Callable[[], object]) -> float:
    """Return the median duration of `run`, which must synchronize with the GPU. The median discards a warm-up."""
    durations = []
    for _ in range(REPETITION_COUNT):
        start = time.perf_counter()
        run()
        durations.append(time.perf_counter() - start)
    return statistics.median(durations)


def select_rows(task: Task, cell_count: int) -> list[int]:
    """Return evenly spaced test rows that fill a whole number of the official package's batches."""
    batch_size = OFFICIAL_BATCH_CELLS // cell_count
    row_count = min(TIMED_CELLS // cell_count, count_test_rows(task)) // batch_size * batch_size
    return np.linspace(0, count_test_rows(task) - 1, row_count).astype(int).tolist()


def time_duckrt(task: Task, checkpoint: str, cell_count: int) -> dict[str, float]:
    """Return the seconds of each measurement, for all selected rows."""
    compute_states = inference.compute_target_states
    with duckdb.connect() as connection:
        arguments = load_test_call(connection, task, checkpoint, "cuda")
        rows = build_rows_argument(select_rows(task, cell_count))
        sql = f"FROM rt_predict({arguments}, cells := {cell_count}, {rows})"
        with mock.patch.object(inference, "compute_target_states", wraps=compute_states) as spy:
            connection.execute(sql).fetchall()
        seconds = {"duckrt, SQL call": measure_seconds(lambda: connection.execute(sql).fetchall())}

    cells = Cells.concatenate([call.args[1] for call in spy.call_args_list])
    model = load_model(checkpoint, device="cuda")
    seconds["duckrt, forward pass"] = measure_seconds(lambda: compute_states(model, cells))
    return seconds


def start_official(task: Task, checkpoint: str, cell_count: int, materialize_masks: bool) -> subprocess.Popen[str]:
    settings = {
        "directory": str(task.directory),
        "task": task.name,
        "model": checkpoint,
        "cells": cell_count,
        "rows": select_rows(task, cell_count),
        "batch_size": OFFICIAL_BATCH_CELLS // cell_count,
        "materialize_masks": materialize_masks,
    }
    command = [sys.executable, str(PEER_SCRIPT), json.dumps(settings)]
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)


def wait_for_compilation(process: subprocess.Popen[str]) -> None:
    assert process.stdout
    if "compiled\n" not in iter(process.stdout.readline, ""):
        raise SystemExit(f"{PEER_SCRIPT.name} exited with status {process.wait()}.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--data", type=Path)
    parser.add_argument("--task", default="rel-f1/driver-dnf")
    parser.add_argument("--cells", type=int, nargs="+", default=[1024, 8192])
    arguments = parser.parse_args()
    if not torch.cuda.is_available():
        raise SystemExit("This benchmark needs a CUDA device. For a CPU, run benchmarks.rtj_speed.")
    logging.getLogger("duckrt").setLevel(logging.ERROR)
    (task,) = find_tasks(arguments.data, [arguments.task])

    with tempfile.TemporaryDirectory() as directory:
        checkpoint = write_random_checkpoint(Path(directory), ModelConfig())
        processes = {
            (cell_count, materialize_masks): start_official(task, checkpoint, cell_count, materialize_masks)
            for cell_count in arguments.cells
            for materialize_masks in (True, False)
        }
        for process in processes.values():
            wait_for_compilation(process)
        results = {cell_count: time_duckrt(task, checkpoint, cell_count) for cell_count in arguments.cells}
        for (cell_count, materialize_masks), process in processes.items():
            seconds = json.loads(process.communicate("\n")[0].splitlines()[-1])
            name = f"official, forward pass, materialize_attn_masks={materialize_masks}"
            results[cell_count][name] = seconds["forward"]
            results[cell_count]["official, sampler"] = seconds["sampling"]

    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, {task}\n")
    print("| Cells | Rows | Measurement | Milliseconds per row |\n|---|---|---|---|")
    for cell_count, measurements in results.items():
        row_count = len(select_rows(task, cell_count))
        for name, seconds in sorted(measurements.items()):
            print(f"| {cell_count:,} | {row_count} | {name} | {1000 * seconds / row_count:.3g} |")


if __name__ == "__main__":
    main()
