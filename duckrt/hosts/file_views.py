"""Exposes data files as views, for the commands that accept a directory as a database."""

from collections.abc import Collection
from pathlib import Path

from duckrt.common.errors import DuckrtError
from duckrt.common.sql_text import quote_identifier, quote_literal

READER_BY_SUFFIX = {".parquet": "read_parquet", ".csv": "read_csv"}


def build_file_view_sql(view_name: str, path: Path) -> str:
    """`path` may be a glob pattern."""
    reader = READER_BY_SUFFIX[path.suffix.lower()]
    return f"CREATE VIEW {quote_identifier(view_name)} AS FROM {reader}({quote_literal(str(path))});"


def build_directory_views_sql(directory: Path, suffixes: Collection[str]) -> str:
    """Create a view for each file with one of `suffixes`, and for each subdirectory of Parquet files."""
    statements = []
    for path in sorted(directory.iterdir()):
        if path.name.startswith((".", "_")):
            continue
        if path.is_file() and path.suffix.lower() in suffixes:
            statements.append(build_file_view_sql(path.stem, path))
        elif path.is_dir() and any(path.rglob("*.parquet")):
            statements.append(build_file_view_sql(path.name, path / "**" / "*.parquet"))
    if not statements:
        file_names = " or ".join(f"NAME{suffix}" for suffix in suffixes)
        raise DuckrtError(
            f"'{directory}' has no tables. Each is a file {file_names}, or a directory NAME of Parquet files."
        )
    return "\n".join(statements)
