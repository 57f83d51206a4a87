"""Resolves the arguments that name a second table: `fitted` and `new_rows`."""

from duckrt.common.errors import DuckrtError
from duckrt.common.sql_text import join_with_commas
from duckrt.planner.arguments import Arguments
from duckrt.schema.catalog import Catalog
from duckrt.schema.model import Table
from duckrt.schema.references import parse_qualified_name
from duckrt.schema.types import get_wire_type
from duckrt.serialization.model_table import MODEL_TABLE_COLUMNS
from duckrt.tasks.query import PredictionQuery


def resolve_table(text: str, catalog: Catalog, target_table: Table) -> Table:
    """Resolve the name `text`, searching the schema of `target_table` too."""
    name = parse_qualified_name(text)
    target_path = catalog.paths.get(target_table.sql_name)
    sql_name = catalog.resolve_name(name, target_path)
    if sql_name is None:
        raise catalog.build_missing_table_error(name, target_path)
    return catalog.build_table(sql_name, name[-1])


def resolve_model_table(arguments: Arguments, catalog: Catalog, target_table: Table, index: int) -> Table | None:
    """Return the table that `fitted` names, as table number `index`, with only rt_fit's columns in rt_fit's order."""
    text = arguments.get_text("fitted")
    if text is None:
        return None
    table = resolve_table(text, catalog, target_table)
    for name, expected_type in MODEL_TABLE_COLUMNS.items():
        column = table.find_column(name)
        if column is None or get_wire_type(column.type) != get_wire_type(expected_type):
            raise DuckrtError(
                f"'{table.name}' is not a fitted model: it has no {expected_type} column '{name}'. "
                "Make one with CREATE TABLE m AS FROM rt_fit(...)."
            )
    table.columns = [table.get_column(name) for name in MODEL_TABLE_COLUMNS]
    table.index = index
    return table


def resolve_new_rows_table(text: str, catalog: Catalog, query: PredictionQuery) -> Table:
    """Return the table named `text`, after checking that it has the columns of the target table."""
    target_table = query.target_table
    event_columns = [aggregate.event_time_column for aggregate in query.forecast.aggregates] if query.forecast else []
    table = resolve_table(text, catalog, target_table)
    required_names = [
        column.name for column in target_table.columns if not (column.exclusion or column in event_columns)
    ]
    missing_names = [name for name in required_names if not table.find_column(name)]
    extra_names = [column.name for column in table.columns if not target_table.find_column(column.name)]
    mismatches = []
    if missing_names:
        mismatches.append(f"lacks {join_with_commas(missing_names)}")
    if extra_names:
        mismatches.append(f"also has {join_with_commas(extra_names)}")
    if mismatches:
        raise DuckrtError(
            f"new_rows must be shaped like '{target_table.name}', but '{table.name}' {' and '.join(mismatches)}. "
            "Match the columns in a view; only the target and excluded columns may be left out."
        )
    return table
