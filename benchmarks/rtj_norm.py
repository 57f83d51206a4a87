"""The CPU time of duckrt's RMS normalization against `F.rms_norm`, in whole passes of the built-in model.

python -m benchmarks.rtj_norm
"""

import argparse
import copy
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from unittest import mock

import duckdb
import torch
import torch.nn.functional as F
from torch import Tensor

import duckrt
from duckrt.model import inference, norm, transformer
from duckrt.model.cells import Cells
from duckrt.model.checkpoints import load_model

SHOP_SQL = Path(__file__).parents[1] / "sql" / "shop.sql"
TRAINING_BATCH_SIZE = 128


def torch_rms_norm(x: Tensor, scale: Tensor | None = None, gain: Tensor | None = None) -> Tensor:
    """`norm.rms_norm`, implemented with torch's operator."""
    if scale is None or gain is None:
        return F.rms_norm(x, x.shape[-1:], scale, norm.EPSILON)
    return F.rms_norm(x, x.shape[-1:], None, norm.EPSILON) * scale * gain


def capture_contexts() -> Cells:
    """Return the contexts of a churn forecast on the demo database."""
    spy_patch = mock.patch.object(inference, "compute_target_states", wraps=inference.compute_target_states)
    with duckdb.connect() as connection, spy_patch as spy:
        duckrt.register(connection)
        connection.execute(SHOP_SQL.read_text())
        sql = "FROM rt_predict('customers', 'count(orders.*) = 0', horizon := '30 days', head := 'none')"
        connection.execute(sql).fetchall()
    return Cells.concatenate([call.args[1] for call in spy.call_args_list])


def compare_implementations(run: Callable[[], object], repetition_count: int) -> list[float]:
    """Return the median seconds with duckrt's implementation and with torch's, which alternate."""
    durations: dict[Callable[..., Tensor], list[float]] = {norm.rms_norm: [], torch_rms_norm: []}
    for _ in range(repetition_count):
        for function, seconds in durations.items():
            with mock.patch.object(norm, "rms_norm", function), mock.patch.object(transformer, "rms_norm", function):
                start = time.process_time()
                run()
                seconds.append(time.process_time() - start)
    return [statistics.median(seconds) for seconds in durations.values()]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--repetitions", type=int, default=41)
    arguments = parser.parse_args()
    cells = capture_contexts()
    torch.set_num_threads(1)
    model = copy.deepcopy(load_model("base", device="cpu"))
    batch = cells.take(range(TRAINING_BATCH_SIZE))
    workloads = {
        f"Inference, {len(cells)} contexts": lambda: inference.compute_target_states(model, cells),
        f"Forward and backward, {len(batch)} contexts": lambda: model(batch).sum().backward(),
    }
    print("| Workload | duckrt, ms | F.rms_norm, ms |\n|---|---|---|")
    for name, run in workloads.items():
        duckrt_seconds, torch_seconds = compare_implementations(run, arguments.repetitions)
        print(f"| {name} | {1000 * duckrt_seconds:.1f} | {1000 * torch_seconds:.1f} |")


if __name__ == "__main__":
    main()
