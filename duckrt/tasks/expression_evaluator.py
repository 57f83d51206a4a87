"""Evaluates the user's expressions in the workspace, with the collations and settings of the caller's session."""

from duckrt.common.sql_settings import DIVISION_SETTING, SqlSettings, apply_settings
from duckrt.common.sql_text import join_with_commas
from duckrt.common.workspace import Workspace
from duckrt.schema.collations import build_collated_sql
from duckrt.tasks.expressions import ColumnAliases


class ExpressionEvaluator:
    """A setting applies to a whole statement, and duckrt's own SQL needs the defaults, such as UTC for text times.

    So if there are `settings`, the input rows become a table first, with their cells already masked, and the user's
    expression runs over that table in a statement of its own.
    """

    def __init__(self, workspace: Workspace, settings: SqlSettings) -> None:
        self._workspace = workspace
        self._settings = {name: value for name, value in settings.items() if name != DIVISION_SETTING}
        self._result_tables: list[str] = []

    def select(self, columns_sql: str, rows_sql: str, column_aliases: ColumnAliases, clauses_sql: str = "") -> str:
        """Return a query for `SELECT columns_sql FROM (rows_sql) clauses_sql`. It is valid until `drop_tables`."""
        collated_columns = [
            f"{build_collated_sql(alias, column.collation)} AS {alias}"
            for alias, (_, column) in column_aliases.items()
            if column.collation and column.collation != self._settings.get("default_collation")
        ]
        if collated_columns:
            rows_sql = f"SELECT * REPLACE ({join_with_commas(collated_columns)}) FROM ({rows_sql})"
        if not self._settings:
            return f"SELECT {columns_sql} FROM ({rows_sql}) {clauses_sql}".rstrip()
        workspace = self._workspace
        input_table = workspace.allocate_table_name("expression_input")
        result_table = workspace.allocate_table_name("expression_result")
        workspace.create_table(input_table, rows_sql)
        with apply_settings(workspace.fetch_arrow, self._settings):
            workspace.create_table(result_table, f"SELECT {columns_sql} FROM {input_table} {clauses_sql}")
        workspace.drop_table(input_table)
        self._result_tables.append(result_table)
        return f"SELECT * FROM {result_table}"

    def drop_tables(self) -> None:
        while self._result_tables:
            self._workspace.drop_table(self._result_tables.pop())
