"""Finds and describes tasks in RelBench 3's directory format."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from functools import cached_property
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from duckrt.common.errors import DuckrtError, format_suggestion
from duckrt.pretraining.sources import read_manifest

HUB_DATASETS = ("stanford-star/relbench-v1", "stanford-star/relbench-v2-extra")
HUB_DEFAULT = "rel-f1"

# RelBench's task types, as rt_predict's kinds.
KINDS = {
    "binary_classification": "binary",
    "regression": "regression",
    "multiclass_classification": "multiclass",
    "recommendation": "ranking",
}


@dataclass
class Task:
    directory: Path  # the database's
    name: str

    def __str__(self) -> str:
        return f"{self.directory.name}/{self.name}"

    @cached_property
    def database(self) -> dict[str, Any]:
        return read_manifest(self.directory)

    @cached_property
    def manifest(self) -> dict[str, Any]:
        return read_manifest(self.directory / "tasks" / self.name)

    @property
    def kind(self) -> str:
        if (task_type := self.manifest["task_type"]) not in KINDS:
            raise DuckrtError(f"Tasks of the type '{task_type}' are not supported.")
        return KINDS[task_type]

    @property
    def is_forecast(self) -> bool:
        return self.manifest["kind"] != "autocomplete"

    @property
    def entity_table(self) -> str:
        return self.manifest.get("entity_table") or self.manifest["src_entity_table"]

    @property
    def entity(self) -> str:
        return self.manifest.get("entity_col") or self.manifest["src_entity_col"]

    @property
    def time(self) -> str:
        return self.manifest["time_col"]

    @property
    def target(self) -> str:
        return self.manifest.get("target_col") or self.manifest["dst_entity_col"]

    @property
    def horizon(self) -> str:
        return self.manifest["timedelta"]

    @property
    def identity(self) -> str:
        """The columns that match an answer to its row of `truth`."""
        return "entity, time" if self.is_forecast else "entity"

    def get_key_column(self, table: str) -> str:
        return self.database["tables"][table]["pkey"]

    def get_cutoff_time(self, split: str) -> datetime:
        return datetime.fromisoformat(str(self.database[f"{split}_timestamp"]))

    def get_split_path(self, split: str) -> Path:
        return self.directory / "tasks" / self.name / f"{split}.parquet"

    def read_labels(self, split: str) -> pa.Table:
        """The rows to score, as `entity`, `time` and `label`."""
        columns = [self.entity, self.time, self.target]
        return pq.read_table(self.get_split_path(split), columns=columns).rename_columns(["entity", "time", "label"])


def find_tasks(data: Path | None, names: Sequence[str]) -> list[Task]:
    """The tasks named as `database/task` or `database`, or with no names, all of them."""
    if data is None:
        databases = dict.fromkeys(name.split("/")[0] for name in names or [HUB_DEFAULT])
        directories = [_download(database) for database in databases]
    else:
        directories = [manifest.parent for manifest in sorted(data.glob("*/manifest.yaml"))]
    tasks = [
        Task(directory, manifest.parent.name)
        for directory in directories
        for manifest in sorted(directory.glob("tasks/*/manifest.yaml"))
    ]
    if not tasks:
        raise DuckrtError(f"'{data}' has no tasks. Give the directory that holds one directory for each database.")
    chosen = []
    for name in names:
        found = [task for task in tasks if name in (str(task), task.directory.name)]
        if not found:
            raise DuckrtError(f"There is no task '{name}'. {format_suggestion(name, map(str, tasks))}")
        chosen += found
    return chosen or tasks


def _download(database: str) -> Path:
    from huggingface_hub import snapshot_download

    for dataset in HUB_DATASETS:
        try:
            root = snapshot_download(dataset, repo_type="dataset", allow_patterns=f"{database}/*")
        except Exception as error:  # the Hub's client raises its HTTP library's errors as well as its own
            raise DuckrtError(f"Could not download {dataset}: {error}\nGive a local directory with --data.") from error
        if (Path(root) / database / "manifest.yaml").is_file():
            return Path(root) / database
    raise DuckrtError(f"'{database}' is in neither {' nor '.join(HUB_DATASETS)}.")
