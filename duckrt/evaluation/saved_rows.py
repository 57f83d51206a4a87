"""Matches the rows of a table of saved predictions to the rows of the target table."""

import pyarrow as pa

from duckrt.common.errors import DuckrtError
from duckrt.common.sql_text import join_with_commas
from duckrt.common.timestamps import MAX_TIMESTAMP, format_timestamp
from duckrt.graph.nodes import get_node_table_name
from duckrt.pipeline.database import PreparedDatabase
from duckrt.planner.saved_predictions import SavedPredictions
from duckrt.tasks.query import QueryType, TaskType

SAVED_TABLE = "saved_predictions"  # the transferred rows
_MATCHED_TABLE = "matched_predictions"


def fetch_saved_rows(database: PreparedDatabase, saved: SavedPredictions) -> pa.Table:
    """Return `row`, `as_of` (MAX_TIMESTAMP for NULL), `step` and the values, sorted by `as_of`, `step`, `row`, `rank`.

    A row that was saved twice with equal values counts once.
    """
    query = database.query
    workspace = database.workspace
    value_sqls = {"step": "1"} | {name: f"s.{column.field}" for name, column in saved.values.items()}
    is_valid_sql = _build_is_valid_sql(database, value_sqls)
    value_sqls["as_of"] = f"coalesce({value_sqls['as_of']}, {MAX_TIMESTAMP})"
    operator = "=" if query.target_table.key_columns else "IS NOT DISTINCT FROM"
    match_sql = " AND ".join(f"r.{column.field} {operator} s.{key.field}" for column, key in saved.keys.items())
    workspace.create_table(
        _MATCHED_TABLE,
        f"SELECT r.id AS row, r.picked, ({is_valid_sql}) IS true AS is_valid, "
        f"{join_with_commas(f'{sql} AS {name}' for name, sql in value_sqls.items())} "
        f"FROM {SAVED_TABLE} s LEFT JOIN {get_node_table_name(query.target_table)} r ON {match_sql}",
    )
    _report_skipped_rows(database, saved)
    is_selected_sql = "picked = 1" if query.row_filter else "row IS NOT NULL"
    rows_sql = (
        f"SELECT DISTINCT * EXCLUDE (picked, is_valid) FROM {_MATCHED_TABLE} "
        f"WHERE is_valid AND {is_selected_sql} AND step BETWEEN 1 AND {len(query.step_numbers)}"
    )
    identity_sql = "as_of, step, row" + (", rank" if "rank" in value_sqls else "")
    _check_unique_rows(database, saved, rows_sql, identity_sql)
    return workspace.fetch_arrow(f"{rows_sql} ORDER BY {identity_sql}")


def _build_is_valid_sql(database: PreparedDatabase, value_sqls: dict[str, str]) -> str:
    query = database.query
    conditions = [] if query.query_type is QueryType.FILL_IN else [f"{value_sqls['as_of']} IS NOT NULL"]
    if "probability" in value_sqls:
        conditions.append(f"{value_sqls['probability']} BETWEEN 0 AND 1")
    elif query.task_type is TaskType.REGRESSION:
        conditions += [f"isfinite({value_sqls[name]})" for name in ("prediction", "median") if name in value_sqls]
    elif query.task_type is TaskType.RANKING:
        conditions += [f"{value_sqls['rank']} >= 1", f"{value_sqls['prediction']} IS NOT NULL"]
    return " AND ".join(conditions) or "true"


def _report_skipped_rows(database: PreparedDatabase, saved: SavedPredictions) -> None:
    """Add a notice for the rows that cannot be scored. If that is every row, raise it as an error."""
    row_count, unmatched_count, invalid_count = database.workspace.fetch_row(
        f"SELECT count(*), count(*) - count(row), count(*) FILTER (NOT is_valid) FROM {_MATCHED_TABLE}"
    )
    reasons = [
        (unmatched_count, f"match no row of '{database.query.target_table.name}'"),
        (invalid_count, f"have a NULL or invalid value in {' or '.join(saved.values)}"),
    ]
    for count, reason in reasons:
        message = f"{count:,} of the {row_count:,} rows of '{saved.table.name}' {reason}"
        if count and count == row_count:
            raise DuckrtError(f"{message}. Pass the table and the target that rt_predict was called with.")
        if count:
            database.workspace.add_notice(f"{message}, and are not scored.")


def _check_unique_rows(database: PreparedDatabase, saved: SavedPredictions, rows_sql: str, identity_sql: str) -> None:
    conflicts = database.workspace.fetch_rows(
        f"SELECT as_of FROM ({rows_sql}) GROUP BY {identity_sql} HAVING count(*) > 1 ORDER BY as_of LIMIT 1"
    )
    if conflicts:
        ((as_of,),) = conflicts
        time_text = "" if as_of == MAX_TIMESTAMP else f" as of {format_timestamp(as_of)}"
        raise DuckrtError(
            f"'{saved.table.name}' has different predictions for one row of '{database.query.target_table.name}'"
            f"{time_text}. Select one run or model in a view, and pass that view as `predictions`."
        )
