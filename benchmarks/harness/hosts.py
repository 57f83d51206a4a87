"""Runs queries in a new process of Python, the shell or dbt, and says when each began and ended."""

import json
import os
import subprocess
import sys
from datetime import datetime
from pathlib import Path
from typing import Any

Span = tuple[float, float]  # in seconds since the epoch

DATABASE = "shop.duckdb"
LOG = "stages.jsonl"
# Python runs a `sitecustomize` as it starts, which reaches the shell's worker and dbt alike.
RECORDER = f"""
import json, logging
from benchmarks.peers.usage import get_peak_megabytes

class Recorder(logging.Handler):
    def emit(self, record):
        if isinstance(record.args, dict):
            with open("{LOG}", "a") as log:
                print(json.dumps(record.args | dict(ended=record.created, peak=get_peak_megabytes())), file=log)

logging.getLogger("duckrt").addHandler(Recorder())
logging.getLogger("duckrt").setLevel(logging.DEBUG)
logging.getLogger("duckrt.sql").setLevel(logging.INFO)
"""
PYTHON = f"""
import duckdb, duckrt
con = duckdb.connect("{DATABASE}")
duckrt.register(con)
con.execute(open("calls.sql").read())
"""
PROJECT = {"name": "hosts", "profile": "hosts", "flags": {"send_anonymous_usage_stats": False}}


def _run_python(directory: Path, *arguments: str) -> None:
    (directory / "sitecustomize.py").write_text(RECORDER)
    path = os.pathsep.join([str(directory), str(Path(__file__).parents[2])])
    process = subprocess.run(
        [sys.executable, *arguments],
        cwd=directory,
        env={**os.environ, "DO_NOT_TRACK": "1", "PYTHONPATH": path},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
    )
    if process.returncode:
        sys.exit(process.stdout + process.stderr)


def _run_script(directory: Path, queries: list[str], settings: dict[str, Any], *arguments: str) -> list[Span]:
    script = [f"SET {name} = '{value}'" for name, value in settings.items()]
    for number, query in enumerate(queries):
        script += [
            "SET VARIABLE began = epoch(now())",
            f"CREATE OR REPLACE TABLE answers.call_{number} AS {query}",
            "SET VARIABLE spans = getvariable('spans') || [[getvariable('began'), epoch(now())]]",
        ]
    script = ["CREATE SCHEMA IF NOT EXISTS answers", "SET VARIABLE spans = []", *script]
    (directory / "calls.sql").write_text(
        ";\n".join([*script, "COPY (SELECT getvariable('spans') AS spans) TO 'spans.json';"])
    )
    _run_python(directory, *arguments)
    return json.loads((directory / "spans.json").read_text())["spans"]


def run_in_python(directory: Path, queries: list[str], settings: dict[str, Any]) -> list[Span]:
    return _run_script(directory, queries, settings, "-c", PYTHON)


def run_in_shell(directory: Path, queries: list[str], settings: dict[str, Any]) -> list[Span]:
    return _run_script(directory, queries, settings, "-m", "duckrt.cli", "shell", DATABASE, "-f", "calls.sql")


def run_in_dbt(directory: Path, queries: list[str], settings: dict[str, Any]) -> list[Span]:
    target = {"type": "duckdb", "path": DATABASE, "schema": "answers", "settings": settings}
    profile = {"target": "dev", "outputs": {"dev": {**target, "plugins": [{"module": "duckrt.dbt"}]}}}
    (directory / "dbt_project.yml").write_text(json.dumps(PROJECT))
    (directory / "profiles.yml").write_text(json.dumps({"hosts": profile}))
    (directory / "models").mkdir(exist_ok=True)
    for number, query in enumerate(queries):
        (directory / "models" / f"call_{number}.sql").write_text("{{ config(materialized='table') }}\n" + query)
    _run_python(directory, "-c", "from dbt.cli.main import cli; cli()", "run", "--threads", "1")
    results = json.loads((directory / "target" / "run_results.json").read_text())["results"]
    timestamps = [(model["timing"][0]["started_at"], model["timing"][-1]["completed_at"]) for model in results]
    return sorted(tuple(datetime.fromisoformat(timestamp).timestamp() for timestamp in pair) for pair in timestamps)


def read_last_stages(directory: Path) -> dict[str, float]:
    """The last call's seconds by stage, when its job `ended`, and the `peak` megabytes of the job's process."""
    return json.loads((directory / LOG).read_text().splitlines()[-1])


HOSTS = {"python": run_in_python, "shell": run_in_shell, "dbt": run_in_dbt}
