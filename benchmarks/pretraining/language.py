"""What the binary tasks' test AUROCs owe to language: to columns' names, and to MiniLM's reading of text."""

import argparse
import logging
import tempfile
from pathlib import Path
from statistics import mean
from unittest import mock

import pyarrow.parquet as pq
import yaml

from benchmarks.harness.instrumentation import capture, compute_error, predict_all_methods
from benchmarks.harness.protocols import Settings
from benchmarks.harness.tasks import Task, find_tasks
from duckrt.heads.estimator import ENSEMBLE_METHOD


def copy_with_renamed_columns(task: Task, directory: Path) -> Task:
    """A copy in which every column is called c1, c2, and so on."""
    names: dict[str, str] = {}

    def rename_column(name: str | None) -> str | None:
        return name and names.setdefault(name, f"c{len(names) + 1}")

    def write_manifest(path: Path, manifest: dict) -> None:
        (directory / path / "manifest.yaml").write_text(yaml.safe_dump(manifest))

    task_path = Path("tasks", task.name)
    for path in [*sorted(task.directory.glob("db/*.parquet")), *sorted((task.directory / task_path).glob("*.parquet"))]:
        table = pq.read_table(path)
        copy = directory / path.relative_to(task.directory)
        copy.parent.mkdir(parents=True, exist_ok=True)
        pq.write_table(table.rename_columns(list(map(rename_column, table.column_names))), copy)
    tables = {
        name: {
            "pkey": rename_column(spec.get("pkey")),
            "time_col": rename_column(spec.get("time_col")),
            "fkeys": {rename_column(column): parent for column, parent in (spec.get("fkeys") or {}).items()},
        }
        for name, spec in task.database["tables"].items()
    }
    write_manifest(Path(), task.database | {"tables": tables})
    removed = [[table, rename_column(column)] for table, column in task.manifest.get("remove_columns") or []]
    columns = {key: rename_column(task.manifest.get(key)) for key in ("entity_col", "time_col", "target_col")}
    write_manifest(task_path, task.manifest | columns | {"remove_columns": removed})
    return Task(directory, task.name)


def compute_auroc(task: Task) -> float:
    batches, truth = capture(task, Settings(), predict_all_methods)
    return 100 * (1 - compute_error(truth, [batch[ENSEMBLE_METHOD] for batch in batches]))


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.pretraining.language", description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="a directory of databases")
    logging.getLogger("duckrt").setLevel(logging.ERROR)
    costs = []
    for task in (task for task in find_tasks(parser.parse_args().data, []) if task.kind == "binary"):
        with tempfile.TemporaryDirectory() as directory:
            scores = {
                "as it is": compute_auroc(task),
                "renamed": compute_auroc(copy_with_renamed_columns(task, Path(directory))),
            }
        if not task.is_forecast:
            with mock.patch("duckrt.encoding.extractor.MAX_EMBEDDED_COLUMNS", 0):
                scores["no text embedded"] = compute_auroc(task)
        costs.append(scores["as it is"] - scores["renamed"])
        print(f"{task!s:34}", *(f"{name} {score:.1f}" for name, score in scores.items()), flush=True)
    print(f"Renaming costs {mean(costs):.2f} points on average, and {max(costs):.2f} at most.")


if __name__ == "__main__":
    main()
