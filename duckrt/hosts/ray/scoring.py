"""`duckrt.score`: fits once, scores the parts on Ray's workers, and publishes their files together."""

import os
import uuid
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from types import ModuleType

import pyarrow as pa
from duckdb import DuckDBPyConnection
from tqdm import tqdm

from duckrt.common.errors import DuckrtError
from duckrt.hosts.ray.cluster import connect_to_ray, import_ray
from duckrt.hosts.ray.database import SharedDatabase
from duckrt.hosts.ray.output import create_staging_directory, publish_parts
from duckrt.hosts.ray.partitioned_call import PartitionedCall
from duckrt.hosts.ray.scheduler import iter_task_results
from duckrt.pipeline.results import NO_QUERY_ROWS_NOTICE
from duckrt.runtime.call import log_notice

# Each worker applies its memory limit twice: to its connection, and to its workspace.
DATABASES_PER_WORKER = 2


@dataclass(frozen=True)
class ScoringRun:
    database: SharedDatabase
    call: PartitionedCall
    staging_directory: Path
    part_count: int
    thread_count: int  # of each worker
    memory_limit: str | None


@dataclass(frozen=True)
class PartResult:
    index: int
    path: Path
    row_count: int
    notices: list[str]


def score(
    database: str | os.PathLike[str],
    call: str,
    output: str | os.PathLike[str],
    *,
    workers: int | None = None,
    threads: int = 1,
    parts: int | None = None,
    memory_limit: str | None = None,
    address: str | None = None,
) -> int:
    """Run one `rt_predict(...)` call on Ray, write Parquet files to the directory `output`, and return the row count.

    `database` is a DuckDB file or a directory of Parquet files. `workers` parts run at once, each with `threads`
    threads. By default the workers use all cores, with one part each. With no `address`, Ray runs on this machine.
    """
    for name, value in {"workers": workers, "threads": threads, "parts": parts}.items():
        if value is not None and (type(value) is not int or value < 1):
            raise DuckrtError(f"{name} must be a whole number from 1 up, not {value!r}.")
    import_ray()
    shared_database = SharedDatabase.from_path(database)
    output_directory = Path(output).expanduser().resolve()
    notices: list[str] = []
    with (
        create_staging_directory(output_directory) as staging_directory,
        shared_database.open(notices) as (con, service),
    ):
        _set_memory_limit(con, memory_limit)
        partitioned_call = PartitionedCall.parse(call, con, service)
        with connect_to_ray(address, workers * threads if workers else None) as ray:
            worker_count = _choose_worker_count(ray, workers, threads)
            part_count = parts or worker_count
            run = ScoringRun(shared_database, partitioned_call, staging_directory, part_count, threads, memory_limit)
            results = _score_parts(ray, run, partitioned_call.fit(con), worker_count)
        publish_parts([result.path for result in results], staging_directory, output_directory)

    row_count = sum(result.row_count for result in results)
    for result in results:
        notices += result.notices
    for notice in dict.fromkeys(notices):
        # An empty part is worth reporting only if every part is empty.
        if notice != NO_QUERY_ROWS_NOTICE or not row_count:
            log_notice(notice)
    return row_count


def score_part(run: ScoringRun, model: pa.Table | None, part_index: int) -> PartResult:
    """The Ray task. Each attempt writes its own file, and only the file of the successful attempt is published."""
    path = run.staging_directory / f"{uuid.uuid4().hex}.parquet"
    notices: list[str] = []
    with run.database.open(notices) as (con, _):
        core_count = con.sql("SELECT current_setting('threads')").fetchall()[0][0]
        # The machine's other cores run workers too.
        core_fraction = min(run.thread_count / core_count, 1)
        _set_memory_limit(con, run.memory_limit, default_fraction=core_fraction / DATABASES_PER_WORKER)
        con.execute("SET threads = ?", [run.thread_count])
        row_count = run.call.write_part(con, model, part_index, run.part_count, str(path))
    return PartResult(part_index, path, row_count, notices)


def _score_parts(ray: ModuleType, run: ScoringRun, model: pa.Table | None, worker_count: int) -> list[PartResult]:
    """Return the results in order of their part index."""
    task = ray.remote(num_cpus=run.thread_count, max_retries=0)(score_part)
    submit_task = partial(task.remote, run, ray.put(model))
    results = iter_task_results(ray, submit_task, run.part_count, worker_count)
    progress_bar = tqdm(results, "duckrt", run.part_count, leave=False, unit="part", disable=None)
    return sorted(progress_bar, key=lambda result: result.index)


def _choose_worker_count(ray: ModuleType, requested_count: int | None, thread_count: int) -> int:
    core_counts = [int(node["Resources"].get("CPU", 0)) for node in ray.nodes() if node["Alive"]]
    if thread_count > max(core_counts) > 0:
        raise DuckrtError(f"No node has {thread_count} cores for a worker. Use at most {max(core_counts)} threads.")
    return requested_count or max(sum(core_count // thread_count for core_count in core_counts), 1)


def _set_memory_limit(con: DuckDBPyConnection, memory_limit: str | None, default_fraction: float = 1.0) -> None:
    """If `memory_limit` is None, use `default_fraction` of DuckDB's default limit."""
    if memory_limit is None:
        default_bytes = con.sql("SELECT parse_formatted_bytes(current_setting('memory_limit'))").fetchall()[0][0]
        memory_limit = f"{int(default_bytes * default_fraction)} bytes"
    con.execute("SET memory_limit = ?", [memory_limit])
