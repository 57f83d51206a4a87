"""Prediction over a relational database, from plain SQL, inside DuckDB."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from duckdb import DuckDBPyConnection

    from duckrt.hosts.ray.scoring import score

__all__ = ["register", "score"]


def register(con: "DuckDBPyConnection") -> None:
    """Add `rt_predict` and the other SQL functions to a connection or cursor. Idempotent."""
    from duckrt.hosts.connection import register_functions

    register_functions(con)


def __getattr__(name: str) -> object:
    """Import `score` on first use, so that `duckrt --help` does not load DuckDB."""
    if name != "score":
        raise AttributeError(f"module 'duckrt' has no attribute '{name}'")
    from duckrt.hosts.ray.scoring import score

    return score
