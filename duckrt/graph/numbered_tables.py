"""Tables whose `id` numbers their rows in a sort order, from 0.

The id is the row's position in storage. With `row_number()`, DuckDB would merge and insert the rows on one thread.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from duckrt.common.sql_text import join_with_commas
from duckrt.common.workspace import Workspace


def create_numbered_table(
    workspace: Workspace,
    name: str,
    sorted_sqls: Sequence[str],
    derived_columns: Iterable[str] = (),
    is_materialized: bool = False,
    **inputs: Mapping[str, Any],
) -> int:
    """Store the rows of `sorted_sqls` in turn, and return their count. `derived_columns` read a row as `r`.

    `name` is a view unless `is_materialized`. That costs a copy, but DuckDB then knows the range of `id`, and joins
    on it twice as fast.
    """
    storage_name = _get_storage_name(name)
    (row_count,) = workspace.fetch_row(f"CREATE OR REPLACE TABLE {storage_name} AS\n{sorted_sqls[0]}", **inputs)
    for sql in sorted_sqls[1:]:
        row_count += workspace.fetch_row(f"INSERT INTO {storage_name}\n{sql}", **inputs)[0]
    select_sql = f"SELECT {join_with_commas(['r.rowid AS id', 'r.*', *derived_columns])} FROM {storage_name} r"
    if is_materialized:
        workspace.create_table(name, select_sql)
        workspace.drop_table(storage_name)
    else:
        workspace.fetch_arrow(f"CREATE OR REPLACE VIEW {name} AS {select_sql}")
    return row_count


def drop_numbered_view(workspace: Workspace, name: str) -> None:
    """Drop a numbered table that is not materialized."""
    workspace.fetch_arrow(f"DROP VIEW IF EXISTS {name}")
    workspace.drop_table(_get_storage_name(name))


def _get_storage_name(name: str) -> str:
    return f"{name}_rows"
