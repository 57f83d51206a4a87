"""Hides random tables and columns from one mined query, which varies its evidence and shortens each of its fits."""

import numpy as np

from duckrt.pretraining.relations import get_child_links, sort_tables_by_name
from duckrt.pretraining.sql_names import format_name
from duckrt.schema.model import Schema
from duckrt.schema.types import DATETIME_FAMILIES

# The numbers of other leaf tables and of other value columns that a query keeps are log-uniform up to these.
MAX_LEAF_TABLE_COUNT = 4
MIN_COLUMN_COUNT = 3
MAX_COLUMN_COUNT = 30


def sample_exclusions(schema: Schema, table_name: str, target: str, rng: np.random.Generator) -> list[str]:
    """Return a value for `exclude`. It omits every table and column whose name occurs in `table_name` or `target`."""
    tables = sort_tables_by_name(schema)
    leaves = [
        table
        for table in tables
        if not get_child_links(schema, table) and format_name(table.name) not in f"{table_name} {target}"
    ]
    leaf_count = int(np.exp(rng.uniform(0, np.log(MAX_LEAF_TABLE_COUNT + 2)))) - 1
    excluded_tables = [leaves[index] for index in rng.permutation(len(leaves))[leaf_count:]]
    column_names = [
        format_name(table.name, column.name)
        for table in tables
        if table not in excluded_tables
        for column in schema.get_value_columns(table)
        if column.family not in DATETIME_FAMILIES and format_name(column.name) not in target
    ]
    column_count = int(np.exp(rng.uniform(np.log(MIN_COLUMN_COUNT), np.log(MAX_COLUMN_COUNT))))
    excluded_columns = [column_names[index] for index in rng.permutation(len(column_names))[column_count:]]
    return [*(format_name(table.name) for table in excluded_tables), *excluded_columns]
