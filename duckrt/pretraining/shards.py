"""The cache of mined examples: one file for each synthetic database, subsample of a real one, or group of panels."""

import math
import zlib
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path

import duckdb
import numpy as np
from tqdm import tqdm

from duckrt.common.errors import convert_duckdb_error
from duckrt.common.files import write_atomically
from duckrt.model.examples import Examples
from duckrt.pretraining.config import TrainingConfig
from duckrt.pretraining.examples_function import fetch_examples, is_interrupt, open_connection
from duckrt.pretraining.mining import mine_query
from duckrt.pretraining.panel_examples import build_panel_examples
from duckrt.pretraining.sources import SourceDatabase, load_duckdb_file, load_relbench_database
from duckrt.pretraining.subsampling import subsample_database
from duckrt.pretraining.synthetic import generate_database

PANELS_PER_SHARD = 250


class ShardKind(StrEnum):
    REAL = "real"
    SYNTHETIC = "synthetic"
    PANELS = "panels"


@dataclass(frozen=True)
class Shard:
    kind: ShardKind
    index: int
    database: Path | None = None  # set if `kind` is REAL

    @property
    def name(self) -> str:
        """The file name, which also determines the shard's random seed."""
        return f"{self.database.name if self.database else self.kind}-{self.index}"

    def is_held_out(self, config: TrainingConfig) -> bool:
        """Each real database has its own offset, so that few `draws` still hold out some shards."""
        offset = zlib.crc32(self.database.name.encode()) if self.database else 1
        return (self.index + offset) % config.held_out_every == 0


def list_shards(databases: list[Path], config: TrainingConfig) -> list[Shard]:
    """Return all shards of a run. The databases are evenly interleaved, so that any prefix has their proportions."""
    shards = [Shard(ShardKind.REAL, index, database) for index in range(config.draws) for database in databases]
    shards += [Shard(ShardKind.SYNTHETIC, index) for index in range(config.synthetic)]
    shards.sort(key=lambda shard: shard.index / (config.draws if shard.database else config.synthetic))
    return shards + [Shard(ShardKind.PANELS, index) for index in range(math.ceil(config.panels / PANELS_PER_SHARD))]


def read_shards(shards: list[Shard], directory: Path) -> Examples | None:
    """Concatenate the examples of those `shards` that have been mined. Return None if there are none."""
    paths = [directory / shard.name for shard in shards]
    parts = [Examples.from_bytes(data) for path in paths if path.exists() and (data := path.read_bytes())]
    return Examples.concatenate(parts) if parts else None


def write_missing_shards(
    shards: list[Shard], directory: Path, config: TrainingConfig, model_directory: Path, thread_count: int
) -> None:
    """Mine each of `shards` that has no file in `directory`. A shard is written only once it is complete."""
    missing_shards = [shard for shard in shards if not (directory / shard.name).exists()]
    for shard in tqdm(missing_shards, desc="Mining tasks", unit="shard", disable=None):
        try:
            parts = _mine_shard(shard, config, model_directory, thread_count)
        except (duckdb.Error, RuntimeError) as error:
            if is_interrupt(error):
                raise KeyboardInterrupt from None
            if isinstance(error, duckdb.Error):
                raise convert_duckdb_error(error) from error
            raise
        write_atomically(directory / shard.name, Examples.concatenate(parts).to_bytes() if parts else b"")


def _mine_shard(shard: Shard, config: TrainingConfig, model_directory: Path, thread_count: int) -> list[Examples]:
    if shard.kind is ShardKind.PANELS:
        indices = range(config.panels)[shard.index * PANELS_PER_SHARD :][:PANELS_PER_SHARD]
        return [part for index in indices for part in build_panel_examples([config.seed, index], config.model)]
    seed = zlib.crc32(f"{config.seed}/{shard.name}".encode())
    with open_connection(thread_count) as con:
        source = _load_source(con, shard, config, seed)
        rng = np.random.default_rng(seed)
        parts = []
        for _ in range(config.questions):
            if query := mine_query(con, source, rng):
                parts += fetch_examples(con, source, query, str(model_directory))
    return parts


def _load_source(con: duckdb.DuckDBPyConnection, shard: Shard, config: TrainingConfig, seed: int) -> SourceDatabase:
    if shard.database is None:
        return generate_database(con, seed)
    if shard.database.is_file():
        source = load_duckdb_file(con, shard.database)
    else:
        source = load_relbench_database(con, shard.database)
    return subsample_database(con, source, config.cut_rows, seed)
