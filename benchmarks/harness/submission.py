"""Writes predictions as RelBench's prediction tables, which `python -m relbench.submit DIRECTORY` scores."""

import re
from pathlib import Path

import duckdb
import pyarrow as pa

from benchmarks.harness.tasks import Task
from duckrt.common.sql_text import quote_identifier


def write_predictions(root: Path, method: str, task: Task, split: str, predictions: pa.Table) -> Path:
    """Each method has a directory of its own, since a submission may hold nothing else."""
    directory = root / "-".join(re.findall(r"\w+", method.removesuffix("(this run)").lower()))
    directory.mkdir(parents=True, exist_ok=True)
    path = directory / f"{task.directory.name}__{task.name}.csv"
    entity, time_column, target = map(quote_identifier, (task.entity, task.time, task.target))
    with duckdb.connect() as con:
        con.register("truth", task.read_labels(split))
        con.register("answers", predictions)
        # The evaluator matches times as text, so they must be spelled as pandas spells them.
        con.sql(f"""
            SELECT entity AS {entity}, truth.time AS {time_column},
                   {"to_json(answer)" if task.kind == "ranking" else "answer"} AS {target}
            FROM truth JOIN answers USING ({task.identity}) ORDER BY 2, 1
        """).df().to_csv(path, index=False)
    return path
