"""Resolves the `predictions` argument of rt_monitor: a table of saved results of rt_predict."""

from dataclasses import dataclass

from duckrt.common.errors import DuckrtError
from duckrt.common.sql_text import join_with_commas, quote_identifier
from duckrt.planner.arguments import Arguments
from duckrt.planner.result_schemas import build_prediction_columns
from duckrt.planner.table_arguments import resolve_table
from duckrt.schema.catalog import Catalog
from duckrt.schema.model import Column, Schema, Table
from duckrt.schema.types import TypeFamily, get_type_family
from duckrt.tasks.query import PredictionQuery, TaskType

_REQUIRED_NAMES = {
    TaskType.BINARY: ("probability",),
    TaskType.SURVIVAL: ("probability",),
    TaskType.REGRESSION: ("prediction",),
    TaskType.MULTICLASS: ("prediction",),
    TaskType.RANKING: ("rank", "prediction"),
}
_OPTIONAL_REGRESSION_NAMES = ("median", "lower", "upper")


@dataclass(frozen=True)
class SavedPredictions:
    table: Table  # a subquery whose columns have the types that rt_predict returns
    keys: dict[Column, Column]  # column of the target table -> column of `table`
    values: dict[str, Column]  # by result column name, including `as_of` and `step`


def resolve_predictions_table(
    arguments: Arguments, catalog: Catalog, query: PredictionQuery, schema: Schema
) -> Table | None:
    """Return the table that `predictions` names, and remove it from `schema`, where it would be read as data."""
    if "predictions" not in arguments.explicit:
        return None
    text = arguments.get_text("predictions")
    if text is None:
        raise DuckrtError("Name a table of saved rt_predict results, like predictions := 'scores'.")
    table = resolve_table(text, catalog, query.target_table)
    query_tables = [query.target_table, query.target_table.derived_from, *query.aggregated_tables]
    for other in [other for other in schema.tables if other.sql_name == table.sql_name and other not in query_tables]:
        schema.remove_table(other)
        schema.assign_indices()
    return table


def plan_saved_predictions(
    table: Table, query: PredictionQuery, transferred_columns: list[Column], index: int
) -> SavedPredictions:
    """Select the columns of `table` to transfer as table number `index`. `transferred_columns` are the source's."""
    result_types = {column.name: column.type for column in build_prediction_columns(query)}
    names = ["as_of", *(["step"] if query.steps else []), *_REQUIRED_NAMES[query.task_type]]
    if missing_names := [name for name in names if not table.find_column(name)]:
        raise DuckrtError(
            f"predictions has '{table.name}', which lacks {join_with_commas(missing_names)}. Scoring a "
            f"{query.task_type} target needs the key and rt_predict's columns {join_with_commas(names)}."
        )
    if query.forecast and not query.steps and table.find_column("step") and table.find_column("window_end"):
        raise DuckrtError(f"'{table.name}' has a row for each step. Pass the same `steps` as to rt_predict.")
    if query.task_type is TaskType.REGRESSION:
        names += filter(table.find_column, _OPTIONAL_REGRESSION_NAMES)
    saved_keys = _find_saved_keys(table, query, transferred_columns, set(result_types))
    sources = [(saved, column.type) for column, saved in saved_keys.items()]
    sources += [(table.get_column(name), result_types[name]) for name in names]
    columns = [
        Column(f"value_{position}", _get_transfer_type(saved, expected_type), position)
        for position, (saved, expected_type) in enumerate(sources)
    ]
    select_list = join_with_commas(
        f"TRY_CAST({quote_identifier(saved.name)} AS {column.type}) AS {column.name}"
        for (saved, _), column in zip(sources, columns, strict=True)
    )
    return SavedPredictions(
        table=Table(table.name, f"(SELECT {select_list} FROM {table.sql_name})", columns, index=index),
        keys=dict(zip(saved_keys, columns, strict=False)),
        values=dict(zip(names, columns[len(saved_keys) :], strict=True)),
    )


def _get_transfer_type(saved: Column, expected_type: str) -> str:
    """A timestamp keeps its type, since a cast to or from TIMESTAMPTZ would shift it by the session's time zone."""
    is_timestamp = get_type_family(saved.type) is get_type_family(expected_type) is TypeFamily.TIMESTAMP
    return saved.type if is_timestamp else expected_type


def _find_saved_keys(
    table: Table, query: PredictionQuery, transferred_columns: list[Column], result_names: set[str]
) -> dict[Column, Column]:
    """With no key, rows are matched on every saved column of the target table that the target does not read."""
    target_table = query.target_table
    label_columns = query.label.columns if query.label else ()
    columns = target_table.key_columns or [column for column in transferred_columns if column not in label_columns]
    names = {
        column: f"{target_table.name}_{column.name}" if column.name.lower() in result_names else column.name
        for column in columns
    }
    keys = {column: saved for column, name in names.items() if (saved := table.find_column(name))}
    if not keys or len(keys) < len(target_table.key_columns):
        raise DuckrtError(
            f"predictions has '{table.name}', which lacks the columns that identify a row of '{target_table.name}': "
            f"{join_with_commas(name for column, name in names.items() if column not in keys)}. "
            "Save them under the names that rt_predict returns."
        )
    return keys
