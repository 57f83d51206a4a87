"""Runs a peer's script in its own Python, and collects its predictions."""

import json
import subprocess
import tempfile
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks.harness.costs import Cost, count_code_lines
from benchmarks.harness.protocols import Settings
from benchmarks.harness.tasks import Task
from duckrt.common.errors import DuckrtError

PEERS_DIRECTORY = Path(__file__).parent

# A peer is the files that its user would have to write, with the script first.
FASTDFS = [PEERS_DIRECTORY / "fastdfs_lightgbm.py", PEERS_DIRECTORY / "boosting.py"]
GETML = [PEERS_DIRECTORY / "getml_lightgbm.py", PEERS_DIRECTORY / "boosting.py"]
GRAPHSAGE = [PEERS_DIRECTORY / "graphsage.py"]


def find_sql_features(task: Task) -> list[Path] | None:
    """The peer with SQL features, if they have been written for this task's entities."""
    query = PEERS_DIRECTORY / "features" / f"{task.directory.name}.{task.entity_table}.sql"
    return [PEERS_DIRECTORY / "sql_lightgbm.py", PEERS_DIRECTORY / "boosting.py", query] if query.is_file() else None


def predict(task: Task, settings: Settings, python: Path, peer: list[Path]) -> tuple[pa.Table, Cost]:
    """The peer's predictions, and its cost from loaded tables to having them."""
    with tempfile.TemporaryDirectory() as directory:
        out = Path(directory) / "answers.parquet"
        command = [python.absolute(), peer[0], task.directory.absolute(), task.name, out]
        flags = ["--split", settings.split, "--protocol", settings.protocol]
        flags += ["--threads", str(settings.threads)] if settings.threads else []
        process = subprocess.run([*map(str, command), *flags], cwd=directory, capture_output=True, text=True)
        if process.returncode:
            reason = process.stderr.strip().splitlines() or [f"exit status {process.returncode}"]
            raise DuckrtError(f"The peer failed: {reason[-1]}")
        [cost] = (line for line in process.stdout.splitlines() if line.startswith('{"seconds"'))
        return pq.read_table(out), Cost(**json.loads(cost), lines=sum(map(count_code_lines, peer)))
