"""RT-J's speed on a CPU through SQL, including sampling, against the forward pass alone of the other two packages.

    python -m venv rtj-peers && rtj-peers/bin/pip install -r benchmarks/peers/requirements-rtj.txt
    python -m benchmarks.rtj_speed --data DIRECTORY --peer-python rtj-peers/bin/python

The weights are random, in the published layout. No timed row is queried twice. All three packages run in bfloat16
if the CPU supports it, and otherwise in float32, because emulated bfloat16 is many times slower.
"""

import argparse
import json
import logging
import subprocess
import tempfile
import time
from collections.abc import Callable
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import duckdb
import numpy as np
import torch
from torch import nn

from benchmarks.harness.tasks import Task, find_tasks
from benchmarks.rtj_task import build_rows_argument, count_test_rows, load_test_call, write_random_checkpoint
from duckrt.model.checkpoints import load_model
from duckrt.model.config import ModelConfig
from duckrt.model.precision import select_precision
from duckrt.model.text_embeddings import embed_texts

PEER_SCRIPT = Path(__file__).parent / "peers" / "rtj_forward.py"
TIMED_CELLS = 6144  # rows × cells at each context size


class SpeedResult(NamedTuple):
    row_count: int
    seconds_per_row: float
    peak_fraction: float  # achieved FLOP/s divided by the peak


class FlopCounter:
    """Counts the floating-point operations in the linear layers of a model."""

    def __init__(self, model: nn.Module) -> None:
        self.flop_count = 0
        for layer in model.modules():
            if isinstance(layer, nn.Linear):
                layer.register_forward_hook(self._count_layer)

    def _count_layer(self, layer: nn.Linear, inputs: object, output: torch.Tensor) -> None:
        self.flop_count += 2 * layer.in_features * output.numel()


def measure_peak_flops(layer: nn.Linear, clock: Callable[[], float]) -> float:
    """Return the FLOP/s of the fastest of several large matrix products."""
    inputs = torch.randn(2048, layer.in_features).to(layer.weight.dtype)
    durations = []
    with torch.inference_mode():
        for _ in range(10):
            start = clock()
            layer(inputs)
            durations.append(clock() - start)
    return 2 * len(inputs) * layer.weight.numel() / min(durations)


def time_duckrt(task: Task, checkpoint: str, arguments: argparse.Namespace) -> dict[int, SpeedResult]:
    clock = getattr(time, arguments.clock)
    model = load_model(checkpoint, device="cpu")
    widest_layer = model.blocks[0].ffn.w1
    peak_flops = measure_peak_flops(widest_layer, clock)
    counter = FlopCounter(model)
    unused_rows = iter(np.random.default_rng(0).permutation(count_test_rows(task)).tolist())
    results = {}
    with duckdb.connect(config={"threads": arguments.threads}) as connection:
        call = load_test_call(connection, task, checkpoint, "cpu")

        def time_call(cell_count: int, row_count: int) -> float:
            rows = build_rows_argument(islice(unused_rows, row_count))
            sql = f"FROM rt_predict({call}, cells := {cell_count}, {rows})"
            counter.flop_count = 0
            start = clock()
            assert len(connection.execute(sql).fetchall()) == row_count
            return clock() - start

        embed_texts(["warm-up"])  # loads the text embedder, which a context with no text cell does not
        time_call(256, 1)
        for cell_count in arguments.cells:
            row_count = arguments.rows or max(round(TIMED_CELLS / cell_count), 1)
            seconds = time_call(cell_count, row_count)
            results[cell_count] = SpeedResult(row_count, seconds / row_count, counter.flop_count / seconds / peak_flops)
    print(f"All packages run in {widest_layer.weight.dtype}, with a measured peak of {peak_flops / 1e9:.0f} GFLOP/s.")
    return results


def time_peers(task: Task, checkpoint: str, arguments: argparse.Namespace) -> dict[str, dict[str, tuple[float, bool]]]:
    settings = {name: getattr(arguments, name) for name in ("threads", "clock", "whole", "cells")}
    settings |= {"directory": str(task.directory), "task": task.name, "model": checkpoint}
    settings["dtype"] = select_precision("auto", ModelConfig(), torch.device("cpu"))
    command = [arguments.peer_python.absolute(), PEER_SCRIPT, json.dumps(settings)]
    process = subprocess.run(command, capture_output=True, text=True)
    if process.returncode:
        raise SystemExit(f"{PEER_SCRIPT.name} exited with status {process.returncode}:\n{process.stderr[-2000:]}")
    return json.loads(process.stdout.splitlines()[-1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--peer-python", type=Path, required=True)
    parser.add_argument("--data", type=Path)
    parser.add_argument("--task", default="rel-f1/driver-dnf")
    parser.add_argument("--cells", type=int, nargs="+", default=[256, 1024, 4096])
    parser.add_argument("--rows", type=int, help="rows at each context size (default: fewer for larger contexts)")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--clock", choices=["perf_counter", "process_time"], default="perf_counter")
    parser.add_argument("--whole", action="store_true", help="time all blocks of the peers instead of extrapolating")
    arguments = parser.parse_args()
    logging.getLogger("duckrt").setLevel(logging.ERROR)
    torch.set_num_threads(arguments.threads)
    (task,) = find_tasks(arguments.data, [arguments.task])
    with tempfile.TemporaryDirectory() as directory:
        checkpoint = write_random_checkpoint(Path(directory), ModelConfig())
        duckrt_results = time_duckrt(task, checkpoint, arguments)
        peer_results = time_peers(task, checkpoint, arguments)

    print(f"Seconds per row (and duckrt's speedup), threads: {arguments.threads}. ~ is extrapolated from one block.\n")
    print(f"| Cells | Rows | duckrt | Fraction of peak | {' | '.join(peer_results)} |")
    print(f"{'|---' * (4 + len(peer_results))}|")
    for cell_count, (row_count, seconds, peak_fraction) in duckrt_results.items():
        columns = [f"{cell_count:,}", str(row_count), f"{seconds:.3g}", f"{peak_fraction:.0%}"]
        for results in peer_results.values():
            peer_seconds, is_measured = results[str(cell_count)]
            columns.append(f"{'' if is_measured else '~'}{peer_seconds:.3g} ({peer_seconds / seconds:.1f}×)")
        print(f"| {' | '.join(columns)} |")


if __name__ == "__main__":
    main()
