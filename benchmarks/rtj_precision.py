"""The speed and error of each `precision` at RT-J's size, and the peak memory of its largest context.

    python -m benchmarks.rtj_precision --data DIRECTORY

The weights are random, in the published layout. Times are CPU time, on one thread.
"""

import argparse
import logging
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import duckdb
import numpy as np
from scipy.special import logit

from benchmarks.harness.tasks import Task, find_tasks
from benchmarks.peers.usage import get_peak_megabytes
from benchmarks.rtj_task import build_rows_argument, count_test_rows, load_test_call, write_random_checkpoint
from duckrt.common.model_options import MAX_CELLS
from duckrt.model.config import ModelConfig


def predict_scores(task: Task, checkpoint: str, options: str, row_indices: list[int]) -> tuple[np.ndarray, float]:
    """Return the decoder's raw scores, and the seconds per row."""
    logging.getLogger("duckrt").setLevel(logging.ERROR)
    with duckdb.connect(config={"threads": 1}) as connection:
        call = f"{load_test_call(connection, task, checkpoint, 'cpu')}, {build_rows_argument(row_indices)}, {options}"
        start = time.process_time()
        predictions = connection.execute(f"SELECT probability FROM rt_predict({call}) ORDER BY row_key").fetchnumpy()
    return logit(predictions["probability"]), (time.process_time() - start) / len(row_indices)


def measure_peak_gigabytes(task: Task, checkpoint: str) -> float:
    predict_scores(task, checkpoint, f"cells := {MAX_CELLS}", [0])
    return get_peak_megabytes() / 1000


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--data", type=Path)
    parser.add_argument("--task", default="rel-f1/driver-dnf", help="a binary classification task")
    parser.add_argument("--rows", type=int, default=8)
    arguments = parser.parse_args()
    (task,) = find_tasks(arguments.data, [arguments.task])
    row_indices = np.linspace(0, count_test_rows(task) - 1, arguments.rows).astype(int).tolist()
    with tempfile.TemporaryDirectory() as directory:
        checkpoint = write_random_checkpoint(Path(directory), ModelConfig())
        with ProcessPoolExecutor(1, get_context("spawn")) as executor:
            peak_gigabytes = executor.submit(measure_peak_gigabytes, task, checkpoint).result()
        print(f"One row of {MAX_CELLS:,} cells: {peak_gigabytes:.2f} GB.")
        # This call also fills the text embedding cache.
        reference, _ = predict_scores(task, checkpoint, "cells := 256, precision := 'float32'", row_indices)
        print(f"At 256 cells, the standard deviation of the scores is {reference.std():.3f}.\n")
        print("| Precision | Seconds per row | Mean absolute error | Maximum |\n|---|---|---|---|")
        for precision in ("float32", "bfloat16", "int8"):
            options = f"cells := 256, precision := '{precision}'"
            predict_scores(task, checkpoint, options, row_indices[:1])  # loads the weights
            scores, seconds = predict_scores(task, checkpoint, options, row_indices)
            errors = np.abs(scores - reference)
            print(f"| {precision} | {seconds:.2f} | {errors.mean():.4f} | {errors.max():.4f} |")


if __name__ == "__main__":
    main()
