"""The CPU time of RT-J's sampler and cell encoding on one thread, without the transformer and the text embedder.

    python -m benchmarks.rtj_sampler --data DIRECTORY

Each context size runs two full batches. The time includes the index that a call builds once.
"""

import argparse
import logging
import tempfile
import time
from pathlib import Path
from typing import Any
from unittest import mock

import duckdb
import numpy as np

from benchmarks.harness.tasks import Task, find_tasks
from benchmarks.rtj_task import (
    TINY_CONFIG,
    build_rows_argument,
    count_test_rows,
    load_test_call,
    write_random_checkpoint,
)
from duckrt.encoding.batch import ContextBatch
from duckrt.encoding.rtj import cells, encoder
from duckrt.heads.backbone import Backbone

BATCH_COUNT = 2


def time_contexts(task: Task, checkpoint: str, cell_count: int, row_count: int) -> float:
    """Return the CPU seconds that one call spends on building its contexts."""
    durations = []

    def build_contexts(*arguments: Any) -> ContextBatch:
        start = time.process_time()
        batch = cells.build_rtj_contexts(*arguments)
        durations.append(time.process_time() - start)
        return batch

    rows = build_rows_argument(np.linspace(0, count_test_rows(task) - 1, row_count).astype(int))
    with (
        duckdb.connect(config={"threads": 1}) as connection,
        mock.patch.object(encoder, "build_rtj_contexts", build_contexts),
        mock.patch.object(cells, "embed_texts", lambda texts, *_: np.zeros((len(texts), TINY_CONFIG.d_text))),
        mock.patch.object(
            Backbone, "compute_states", lambda _, batch: np.zeros((len(batch), TINY_CONFIG.d_model), "f")
        ),
    ):
        call = load_test_call(connection, task, checkpoint, "cpu")
        connection.execute(f"FROM rt_predict({call}, cells := {cell_count}, {rows})").fetchall()
    return sum(durations)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--data", type=Path)
    parser.add_argument("--task", default="rel-f1/driver-dnf")
    parser.add_argument("--cells", type=int, nargs="+", default=[1024, 8192])
    arguments = parser.parse_args()
    logging.getLogger("duckrt").setLevel(logging.ERROR)
    (task,) = find_tasks(arguments.data, [arguments.task])
    print("| Cells | Rows | Milliseconds per row |\n|---|---|---|")
    with tempfile.TemporaryDirectory() as directory:
        checkpoint = write_random_checkpoint(Path(directory), TINY_CONFIG)
        for cell_count in arguments.cells:
            row_count = min(BATCH_COUNT * encoder.MAX_BATCH_CELLS // cell_count, count_test_rows(task))
            seconds = time_contexts(task, checkpoint, cell_count, row_count)
            print(f"| {cell_count:,} | {row_count} | {1000 * seconds / row_count:.3g} |")


if __name__ == "__main__":
    main()
