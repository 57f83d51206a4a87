"""The dbt-duckdb plugin. A profile enables it with `plugins: [{module: duckrt.dbt}]`."""

from dbt.adapters.duckdb.plugins import BasePlugin
from duckdb import DuckDBPyConnection

from duckrt.dbt.service import ProjectService
from duckrt.hosts.connection import register_functions

__all__ = ["Plugin"]


class Plugin(BasePlugin):
    def configure_connection(self, conn: DuckDBPyConnection) -> None:
        register_functions(conn, ProjectService)

    def configure_cursor(self, cursor: DuckDBPyConnection) -> None:
        register_functions(cursor, ProjectService)
