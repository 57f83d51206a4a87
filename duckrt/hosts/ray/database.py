"""A read-only database that many processes open at once, with the same clock and time zone in each."""

import json
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import duckdb

from duckrt.common.errors import DuckrtError, convert_duckdb_error
from duckrt.hosts.connection import register_functions
from duckrt.hosts.file_views import build_directory_views_sql
from duckrt.runtime.service import CatalogReader, Service


class FixedClockService(Service):
    """Appends notices to `notices`, and fixes the current time, which a call with no anchor depends on."""

    def __init__(self, read_catalog: CatalogReader, now: int, notices: list[str]) -> None:
        super().__init__(read_catalog, notices.append)
        self._now = now

    def open_call(self, payload: str) -> int:
        return super().open_call(json.dumps(json.loads(payload) | {"now": self._now}))


@dataclass(frozen=True)
class SharedDatabase:
    path: Path
    views_sql: str  # for a directory; listed once, so that a run's output is never one of its tables
    now: int  # microseconds since the epoch
    time_zone: str
    duckdb_version: str  # hash(), which partitions the rows, may differ between versions

    @classmethod
    def from_path(cls, name: str | os.PathLike[str]) -> "SharedDatabase":
        path = Path(name).expanduser().absolute()
        if not path.exists():
            raise DuckrtError(f"There is no database '{name}'. Give a DuckDB file, or a directory of Parquet files.")
        with duckdb.connect() as con:
            now, time_zone = con.sql("SELECT epoch_us(now()), current_setting('TimeZone')").fetchall()[0]
        views_sql = build_directory_views_sql(path, [".parquet"]) if path.is_dir() else ""
        return cls(path, views_sql, now, time_zone, duckdb.__version__)

    @contextmanager
    def open(self, notices: list[str]) -> Iterator[tuple[duckdb.DuckDBPyConnection, Service]]:
        """Yield a registered connection whose notices go to `notices`. Converts DuckDB's errors to DuckrtError."""
        if not self.path.exists() or duckdb.__version__ != self.duckdb_version:
            raise DuckrtError(f"Every node needs '{self.path}' at that path, and DuckDB {self.duckdb_version}.")
        is_file = not self.views_sql
        # By default, all the processes would spill into one directory beside the file.
        with tempfile.TemporaryDirectory(prefix="duckrt-") as spill_directory:
            try:
                with duckdb.connect(
                    self.path if is_file else ":memory:", read_only=is_file, config={"temp_directory": spill_directory}
                ) as con:
                    con.execute("SET TimeZone = ?", [self.time_zone])
                    con.execute(f"SET enable_progress_bar = false; {self.views_sql}")
                    yield con, register_functions(con, partial(FixedClockService, now=self.now, notices=notices))
            except duckdb.Error as error:
                raise convert_duckdb_error(error) from None
