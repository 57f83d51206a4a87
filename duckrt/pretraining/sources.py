"""Source databases for pretraining: loads their tables into a connection, and describes their schema."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import duckdb
import yaml
from duckdb import DuckDBPyConnection

from duckrt.common.errors import DuckrtError
from duckrt.common.sql_text import quote_identifier, quote_literal
from duckrt.pretraining.relations import get_parent_links
from duckrt.pretraining.sql_names import format_name, format_reference
from duckrt.schema.catalog import read_declared_schema
from duckrt.schema.model import GIVEN, Column, Link, Schema, Table
from duckrt.schema.references import ColumnReference, parse_link, parse_reference
from duckrt.schema.types import DATETIME_FAMILIES

MANIFEST_FILE_NAME = "manifest.yaml"


@dataclass
class SourceDatabase:
    """A database's name, and its schema as the values of rt_predict's `keys`, `links`, `times` and `available_at`."""

    name: str
    keys: list[str]
    links: list[str]
    times: list[str]
    available_at: list[str] = field(default_factory=list)

    @classmethod
    def from_schema(cls, name: str, schema: Schema) -> "SourceDatabase":
        keys = [format_reference(table, table.key_columns) for table in schema.tables if table.key_columns]
        links = [
            f"{format_reference(link.child, link.columns)} -> {format_reference(link.parent, link.parent_columns)}"
            for link in schema.links
        ]
        times = [format_reference(table, [table.time_column]) for table in schema.tables if table.time_column]
        return cls(name, keys, links, times)

    def read_schema(self, con: DuckDBPyConnection) -> Schema:
        """Resolve `keys`, `links` and `times` against the tables in `con`.

        Tables and links keep the order in which they are first named, because random draws index into both lists.
        """
        catalog_schema = read_declared_schema(con)
        schema = Schema()

        def resolve_reference(reference: ColumnReference) -> tuple[Table, tuple[Column, ...]]:
            table = catalog_schema.get_table(reference.table[-1])
            if table not in schema.tables:
                table.key_columns = ()  # `keys` replaces the declared key
                schema.tables.append(table)
            return table, tuple(map(table.get_column, reference.columns))

        for text in self.keys:
            table, columns = resolve_reference(parse_reference(text, "keys"))
            table.key_columns = columns
        for text in self.links:
            child, parent = parse_link(text)
            if parent is None:
                raise DuckrtError(f"The link '{text}' has no parent. Write it like '{text} -> customers.id'.")
            schema.links.append(Link(*resolve_reference(child), *resolve_reference(parent), GIVEN))
        for text in self.times:
            table, columns = resolve_reference(parse_reference(text, "times"))
            table.time_column = columns[0]
        return schema


def read_declared_source(con: DuckDBPyConnection) -> SourceDatabase:
    """Describe the current schema of `con` from its declared keys and links.

    A table with a link to another table, and with exactly one DATE or TIMESTAMP column, gets that as its time column.
    """
    schema = read_declared_schema(con)
    schema.links.sort(key=lambda link: link.child.name)
    for table in schema.tables:
        datetime_columns = [column for column in table.columns if column.family in DATETIME_FAMILIES]
        if len(datetime_columns) == 1 and get_parent_links(schema, table):
            table.time_column = datetime_columns[0]
    [(name,)] = con.execute("SELECT current_database()").fetchall()
    return SourceDatabase.from_schema(name, schema)


def load_duckdb_file(con: DuckDBPyConnection, path: Path) -> SourceDatabase:
    """Copy the tables with declared keys or links from the file at `path` into `con`, where they can be modified."""
    try:
        with duckdb.connect(path, read_only=True) as file_connection:
            source = read_declared_source(file_connection)
            tables = source.read_schema(file_connection).tables
        con.execute(f"ATTACH {quote_literal(str(path))} AS original (READ_ONLY)")
    except duckdb.Error as error:
        raise DuckrtError(f"'{path}' cannot be opened as a DuckDB file: {error}") from None
    for table in tables:
        original_name = quote_identifier("original", "main", table.name)
        con.execute(f"CREATE TABLE {quote_identifier(table.name)} AS FROM {original_name}")
    con.execute("DETACH original")
    return source


def read_manifest(directory: str | Path) -> dict[str, Any]:
    """Read the manifest of a RelBench 3 database or task."""
    path = Path(directory) / MANIFEST_FILE_NAME
    if not path.is_file():
        raise DuckrtError(f"'{directory}' has no {MANIFEST_FILE_NAME}. Give a directory in RelBench 3 format.")
    return yaml.safe_load(path.read_text(encoding="utf-8"))


def load_relbench_database(con: DuckDBPyConnection, directory: str | Path) -> SourceDatabase:
    """Copy every table of the RelBench 3 database in `directory` into `con`."""
    manifest = read_manifest(directory)
    table_specs = manifest["tables"]
    source = SourceDatabase(manifest.get("name") or Path(directory).name, [], [], [])
    for table_name, spec in table_specs.items():
        path = Path(directory) / "db" / f"{table_name}.parquet"
        if not path.is_file():
            raise DuckrtError(f"The manifest lists the table '{table_name}', but '{path}' does not exist.")
        con.execute(f"CREATE OR REPLACE TABLE {quote_identifier(table_name)} AS FROM read_parquet(?)", [str(path)])
        if spec.get("pkey"):
            source.keys.append(format_name(table_name, spec["pkey"]))
        if spec.get("time_col"):
            source.times.append(format_name(table_name, spec["time_col"]))
        for column_name, parent_name in (spec.get("fkeys") or {}).items():
            parent_key = format_name(parent_name, table_specs[parent_name]["pkey"])
            source.links.append(f"{format_name(table_name, column_name)} -> {parent_key}")
    return source


def find_databases(paths: list[Path]) -> list[Path]:
    """Expand `paths`, each a DuckDB file, a RelBench directory or a directory of RelBench directories."""
    databases = []
    for path in paths:
        if path.is_file() or (path / MANIFEST_FILE_NAME).exists():
            databases.append(path)
        elif subdirectories := sorted(manifest.parent for manifest in path.glob(f"*/{MANIFEST_FILE_NAME}")):
            databases += subdirectories
        else:
            raise DuckrtError(f"'{path}' is not a DuckDB file, a RelBench directory or a parent of such directories.")
    names = [database.name for database in databases]
    for name in names:
        if names.count(name) > 1:
            raise DuckrtError(f"Two databases have the same name, '{name}'. Rename one of them.")
    return databases
