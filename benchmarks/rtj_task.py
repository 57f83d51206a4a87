"""A RelBench task as a label table, and a checkpoint with random weights, for comparisons with the official RT-J."""

import json
from collections.abc import Iterable
from pathlib import Path

import torch
from duckdb import DuckDBPyConnection
from safetensors.torch import save_file

import duckrt
from benchmarks.harness.tasks import Task
from duckrt.common.sql_text import quote_identifier, quote_literal
from duckrt.model.config import SIZE_FIELDS, ModelConfig
from duckrt.model.transformer import RelationalTransformer
from duckrt.pretraining.sources import load_relbench_database
from duckrt.pretraining.sql_names import format_name

SPLITS = ("train", "val", "test")
TINY_CONFIG = ModelConfig(num_blocks=2, d_model=32, num_heads=4, d_ff=48)


def write_random_checkpoint(directory: Path, config: ModelConfig) -> str:
    """Write random weights in the published layout, and return the value for `model :=`."""
    torch.manual_seed(0)
    model = RelationalTransformer(config)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if not name.endswith("scale"):
                parameter.normal_(std=parameter.shape[-1] ** -0.5)
    directory.mkdir(parents=True, exist_ok=True)
    save_file(model.bfloat16().state_dict(), directory / "model.safetensors")
    sizes = {name: getattr(config, name) for name in SIZE_FIELDS}
    (directory / "config.json").write_text(json.dumps({"embedder": "all-MiniLM-L12-v2", "model": sizes}))
    return str(directory)


def load_label_table(connection: DuckDBPyConnection, task: Task) -> str:
    """Load all splits into a table named after the task, and return the leading arguments of a call on it.

    The primary key `row_key` is the split and the row index in its file, such as 'test 3'.
    """
    database = load_relbench_database(connection, task.directory)
    splits_sql = " UNION ALL ".join(
        f"SELECT '{split} ' || file_row_number AS row_key, * EXCLUDE (file_row_number) "
        f"FROM read_parquet({quote_literal(str(task.get_split_path(split)))}, file_row_number := true)"
        for split in SPLITS
    )
    connection.execute(f"CREATE TABLE {quote_identifier(task.name)} AS {splits_sql}")
    duckrt.register(connection)
    entity_key = format_name(task.entity_table, task.get_key_column(task.entity_table))
    declarations = {
        "keys": [*database.keys, format_name(task.name, "row_key")],
        "links": [*database.links, f"{format_name(task.name, task.entity)} -> {entity_key}"],
        "times": [*database.times, format_name(task.name, task.time)],
    }
    arguments = [
        quote_literal(format_name(task.name)),
        quote_literal(format_name(task.target)),
        f"horizon := {quote_literal(task.horizon)}",
        f"kind := '{task.kind}'",
        *(f"{name} := [{', '.join(map(quote_literal, values))}]" for name, values in declarations.items()),
        "infer := false",
    ]
    return ", ".join(arguments)


def load_test_call(connection: DuckDBPyConnection, task: Task, model: str, device: str) -> str:
    """Load the task, and return the arguments of an uncalibrated call at the cutoff of its test split."""
    return (
        f"{load_label_table(connection, task)}, anchor := '{task.get_cutoff_time('test')}', "
        f"model := {quote_literal(model)}, "
        f"head := 'none', device := '{device}'"
    )


def count_test_rows(task: Task) -> int:
    return len(task.read_labels("test"))


def build_rows_argument(row_indices: Iterable[int]) -> str:
    """Return the `rows :=` argument that selects these rows of the test split."""
    keys = ", ".join(f"'test {index}'" for index in row_indices)
    return f"rows := {quote_literal(f'row_key IN ({keys})')}"
