"""Calibration on the frozen test splits, and the errors of the transformer and the trees alone."""

import argparse
import logging
from pathlib import Path

import numpy as np

from benchmarks.harness.instrumentation import capture, compute_error, compute_error_ratio, predict_all_methods
from benchmarks.harness.protocols import Settings
from benchmarks.harness.tasks import find_tasks
from duckrt.evaluation.metrics import compute_calibration_error
from duckrt.heads.estimator import ENSEMBLE_METHOD, METHODS


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.accuracy.calibration", description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="a directory of databases")
    logging.getLogger("duckrt").setLevel(logging.ERROR)
    errors: dict[str, list[float]] = {method: [] for method in METHODS}
    for task in find_tasks(parser.parse_args().data, []):
        if task.kind not in ("binary", "regression"):
            continue
        batches, truth = capture(task, Settings(), predict_all_methods)
        for method in METHODS:
            errors[method].append(
                compute_error(truth, [batch.get(method, batch[ENSEMBLE_METHOD]) for batch in batches])
            )
        predictions = {
            name: np.concatenate([batch[ENSEMBLE_METHOD][name] for batch in batches])
            for name in batches[0][ENSEMBLE_METHOD]
        }
        if task.kind == "binary":
            description = f"calibration error {compute_calibration_error(truth, predictions['probability']):.3f}"
        else:
            covered = ((predictions["lower"] <= truth) & (truth <= predictions["upper"])).mean()
            total = predictions["prediction"].sum() / truth.sum()
            description = (
                f"80% interval covers {covered:.2f}, zeros {(truth == 0).mean():.2f}, sum / actual {total:.2f}"
            )
        print(f"{task!s:34}", *(f"{method} {errors[method][-1]:.4f}" for method in METHODS), description, flush=True)
    print(*(f"{method} {compute_error_ratio(errors[method], errors[ENSEMBLE_METHOD]):.3f}" for method in METHODS))


if __name__ == "__main__":
    main()
