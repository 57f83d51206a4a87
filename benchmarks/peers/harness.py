"""What the peers' scripts share: loading a task, timing a solution, and writing its predictions."""

import argparse
import json
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import yaml
from usage import get_peak_megabytes

HELD_OUT_FRACTION = 0.15
OBJECTIVES = {
    "binary_classification": "binary",
    "regression": "l1",
    "multiclass_classification": "multiclass",
}


@dataclass
class Problem:
    database: str
    tables: dict[str, pd.DataFrame]
    specs: dict[str, dict[str, Any]]  # as in the database's manifest
    rows: pd.DataFrame  # `entity` and `time`, with the labelled rows first
    labels: pd.Series
    held_out: np.ndarray  # which labelled rows decide when to stop
    entity_table: str
    is_forecast: bool
    objective: str


def load_problem(directory: Path, name: str, split: str, protocol: str) -> Problem:
    database = yaml.safe_load((directory / "manifest.yaml").read_text(encoding="utf-8"))
    task = yaml.safe_load((directory / "tasks" / name / "manifest.yaml").read_text(encoding="utf-8"))
    specs = database["tables"]
    is_forecast = task["kind"] != "autocomplete"
    tables = {table: read_table(directory / "db" / f"{table}.parquet") for table in specs}
    if is_forecast and protocol == "frozen":
        for table, spec in specs.items():
            if spec.get("time_col"):
                is_visible = tables[table][spec["time_col"]] <= pd.Timestamp(database[f"{split}_timestamp"])
                tables[table] = tables[table][is_visible].reset_index(drop=True)
    # Aggregates include the row at the cutoff, so a fill-in's target would be among its own features.
    hidden = [] if is_forecast else [(task["entity_table"], task["target_col"])]
    for table, column in hidden + (task.get("remove_columns") or []):
        tables[table] = tables[table].drop(columns=column)

    names = {task["entity_col"]: "entity", task["time_col"]: "time", task["target_col"]: "label"}
    splits = ["train", "val", "test"] if split == "test" else ["train", "val"]
    parts = [read_table(directory / "tasks" / name / f"{part}.parquet").rename(columns=names) for part in splits]
    labeled_rows = pd.concat(parts[:-1], ignore_index=True)
    if split == "test":
        held_out = np.arange(len(labeled_rows)) >= len(parts[0])
    else:
        held_out = (labeled_rows["time"] >= labeled_rows["time"].quantile(1 - HELD_OUT_FRACTION)).to_numpy()
    rows = pd.concat(parts, ignore_index=True)[["entity", "time"]]
    objective = OBJECTIVES[task["task_type"]]
    labels = labeled_rows["label"]
    return Problem(directory.name, tables, specs, rows, labels, held_out, task["entity_table"], is_forecast, objective)


def read_table(path: Path) -> pd.DataFrame:
    frame = pq.read_table(path).to_pandas(date_as_object=False, ignore_metadata=True)
    return frame.astype(dict.fromkeys(frame.select_dtypes("datetime").columns, "datetime64[ns]"))


def create_small_problem() -> Problem:
    numbers = np.arange(200)
    days = pd.Timestamp("2020-01-01") + pd.to_timedelta(numbers, unit="D")
    tables = {
        "people": pd.DataFrame({"id": numbers[:20], "height": numbers[:20] / 3}),
        "visits": pd.DataFrame({"id": numbers, "person": numbers % 20, "seen": days}),
    }
    specs: dict[str, dict[str, Any]] = {
        "people": {"pkey": "id"},
        "visits": {"pkey": "id", "time_col": "seen", "fkeys": {"person": "people"}},
    }
    rows = pd.DataFrame({"entity": numbers % 20, "time": days})
    labels = pd.Series(numbers[:180] % 2)
    return Problem("small", tables, specs, rows, labels, numbers[:180] > 150, "people", True, "binary")


def run(
    solve: Callable[[Problem, int | None], np.ndarray],
    warm_up: bool = True,
    server: Callable[[], tuple[float, float]] = lambda: (0, 0),
) -> None:
    """`solve` predicts the rows that have no label. Its cost is printed as a line of JSON.

    `server` gives the CPU seconds and peak megabytes of any other process that works for it.
    """
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("database", type=Path)
    parser.add_argument("task")
    parser.add_argument("out", type=Path)
    parser.add_argument("--split", choices=["val", "test"], default="test")
    parser.add_argument("--protocol", choices=["frozen", "rolling"], default="frozen")
    parser.add_argument("--threads", type=int)
    args = parser.parse_args()
    problem = load_problem(args.database, args.task, args.split, args.protocol)
    if warm_up:  # so that lazy imports are outside the timing
        solve(create_small_problem(), args.threads)
    cpu_start = time.process_time() + server()[0]
    start = time.perf_counter()
    predictions = solve(problem, args.threads)
    cost = {"seconds": time.perf_counter() - start, "cpu_seconds": time.process_time() + server()[0] - cpu_start}
    problem.rows.iloc[len(problem.labels) :].assign(answer=predictions).to_parquet(args.out, index=False)
    print(json.dumps({**cost, "peak_mb": get_peak_megabytes() + server()[1]}))
