"""Plots the validation suite's error against the size of a context, and against the number of labels fitted on."""

import argparse
import logging
from pathlib import Path

from matplotlib.figure import Figure

from benchmarks.harness.instrumentation import (
    capture,
    compute_error,
    compute_error_ratio,
    limit_train_rows,
    list_scalar_tasks,
    predict_all_methods,
)
from benchmarks.harness.protocols import Settings
from benchmarks.harness.tasks import Task
from duckrt.heads.estimator import ENSEMBLE_METHOD, METHODS
from duckrt.tasks.task import MAX_TRAIN_ROWS

CELLS = (32, 64, 128)
DEFAULT_CELLS = 32
LABELS = (100, 1000, MAX_TRAIN_ROWS)


def compute_errors(tasks: list[Task], cells: int, labels: int) -> dict[str, list[float]]:
    errors: dict[str, list[float]] = {method: [] for method in METHODS}
    for task in tasks:
        with limit_train_rows(labels):
            batches, truth = capture(task, Settings("val", cells=cells), predict_all_methods)
        for method in METHODS:
            # Where all the labels are the same there are no trees, and every method gives one constant.
            errors[method].append(
                compute_error(truth, [batch.get(method, batch[ENSEMBLE_METHOD]) for batch in batches])
            )
    return errors


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.pretraining.context_and_labels", description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="a directory of databases")
    parser.add_argument("--tasks", nargs="+", default=[], metavar="DB[/TASK]")
    parser.add_argument("--out", type=Path, default=Path("docs/benchmarks/context-and-labels.png"))
    args = parser.parse_args()
    logging.getLogger("duckrt").setLevel(logging.ERROR)
    tasks = list_scalar_tasks(args.data, args.tasks)
    default = (DEFAULT_CELLS, MAX_TRAIN_ROWS)
    sweeps = {
        "Cells in a context": {cells: (cells, MAX_TRAIN_ROWS) for cells in CELLS},
        "Most labels fitted on": {labels: (DEFAULT_CELLS, labels) for labels in LABELS},
    }
    errors = {
        point: compute_errors(tasks, *point) for point in {p for sweep in sweeps.values() for p in sweep.values()}
    }
    figure = Figure((8, 3.2), layout="tight")
    for axes, (title, sweep) in zip(figure.subplots(1, 2), sweeps.items(), strict=True):
        for method in METHODS:
            ratios = [
                compute_error_ratio(errors[point][method], errors[default][ENSEMBLE_METHOD]) for point in sweep.values()
            ]
            print(f"{title}, {method}, {len(tasks)} tasks:", *map("{}: {:.3f}".format, sweep, ratios))
            axes.plot(list(map(str, sweep)), ratios, "o-", label=method)
        axes.set(xlabel=title, ylabel="Error against the default")
        axes.legend()
    figure.savefig(args.out)


if __name__ == "__main__":
    main()
