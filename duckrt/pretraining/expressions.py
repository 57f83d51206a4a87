"""Random SQL expressions over one table's columns, with constants sampled from its data."""

import re
from typing import Any, NamedTuple

import numpy as np
from duckdb import DuckDBPyConnection

from duckrt.common.sql_text import join_with_commas, quote_identifier, quote_literal
from duckrt.pretraining.sql_names import format_name
from duckrt.schema.model import Column, Schema, Table
from duckrt.schema.types import TypeFamily

SAMPLE_ROW_COUNT = 600
MIN_VALUE_COUNT = 30
MIN_ROWS_PER_CATEGORY = 8
LOG_UNIFORM_TAIL_PROBABILITY = 0.6
UPPER_TAIL_PROBABILITY = 0.7
EQUALITY_PROBABILITY = 0.8

_NUMERIC_FAMILIES = (TypeFamily.INTEGER, TypeFamily.WIDE_INTEGER, TypeFamily.FLOAT)
_VALUE_FAMILIES = (*_NUMERIC_FAMILIES, TypeFamily.BOOLEAN, TypeFamily.TEXT)
_IDENTIFIER_NAME = re.compile(r"(^|_)(id|ID|Id)$|[a-z]I[dD]$")


class ThresholdComparison(NamedTuple):
    operator: str
    threshold: str  # an SQL literal

    def __str__(self) -> str:
        return f"{self.operator} {self.threshold}"


def sample_comparison(rng: np.random.Generator, values: np.ndarray) -> ThresholdComparison:
    """Sample a comparison such as `> 3` that splits `values`, often unevenly. They must not all be equal."""
    distinct_values = np.unique(values)
    if rng.random() < LOG_UNIFORM_TAIL_PROBABILITY:
        tail_fraction = np.exp(rng.uniform(np.log(0.02), np.log(0.5)))
    else:
        tail_fraction = rng.uniform(0.25, 0.5)
    is_upper_tail = rng.random() < UPPER_TAIL_PROBABILITY
    quantile = np.quantile(values, 1 - tail_fraction if is_upper_tail else tail_fraction, method="lower")
    threshold = min(quantile, distinct_values[-2])
    rounded = float(f"{threshold:.3g}")
    if distinct_values[0] <= rounded < distinct_values[-1]:
        threshold = rounded
    return ThresholdComparison(">" if is_upper_tail else "<=", f"{threshold:.12g}")


def _list_value_columns(schema: Schema, table: Table) -> list[Column]:
    """Return the numeric, boolean and text columns that are not a key, a link or the time column."""
    return [column for column in schema.get_value_columns(table) if column.family in _VALUE_FAMILIES]


class ExpressionSampler:
    """Classifies the columns of `table` from a row sample, and samples expressions over them."""

    def __init__(
        self, con: DuckDBPyConnection, schema: Schema, table: Table, rng: np.random.Generator, qualify_names: bool
    ) -> None:
        """With `qualify_names`, the expressions prefix each column with the table's name."""
        self.rng = rng
        # By the column's name in SQL, with its sampled values.
        self.numeric_columns: dict[str, np.ndarray] = {}
        self.categorical_columns: dict[str, list[Any]] = {}
        self.boolean_columns: list[str] = []
        columns = _list_value_columns(schema, table)
        if not columns:
            return
        rows = con.execute(
            f"SELECT {join_with_commas(quote_identifier(column.name) for column in columns)} FROM {table.sql_name} "
            f"ORDER BY hash(rowid + {rng.integers(2**40)}) LIMIT {SAMPLE_ROW_COUNT}"
        ).fetchall()
        for index, column in enumerate(columns):
            column_sql = format_name(table.name, column.name) if qualify_names else format_name(column.name)
            self._classify_column(column, column_sql, [row[index] for row in rows if row[index] is not None])

    def _classify_column(self, column: Column, column_sql: str, values: list[Any]) -> None:
        distinct_count = len(set(values))
        if len(values) < MIN_VALUE_COUNT or distinct_count <= 1:
            return
        if column.family is TypeFamily.BOOLEAN:
            self.boolean_columns.append(column_sql)
        elif column.family in _NUMERIC_FAMILIES and distinct_count > 2 and not _IDENTIFIER_NAME.search(column.name):
            numbers = np.array(values, dtype=np.float64)
            if np.isfinite(numbers).all():
                self.numeric_columns[column_sql] = numbers
        elif distinct_count <= len(values) / MIN_ROWS_PER_CATEGORY:
            self.categorical_columns[column_sql] = values

    def sample_numeric_column(self) -> str | None:
        return str(self.rng.choice(list(self.numeric_columns))) if self.numeric_columns else None

    def sample_product(self) -> str | None:
        if len(self.numeric_columns) <= 1:
            return None
        left, right = self.rng.choice(list(self.numeric_columns), 2, replace=False)
        # The product of two integers could overflow their type.
        return f"{left}::DOUBLE * {right}"

    def sample_condition(self) -> str | None:
        """Sample a boolean column, an equality with a frequent value, or a comparison with a quantile."""
        # Boolean and categorical columns have twice the weight of numeric ones.
        candidates = [*self.boolean_columns * 2, *list(self.categorical_columns) * 2, *self.numeric_columns]
        if not candidates:
            return None
        column_sql = str(self.rng.choice(candidates))
        if column_sql in self.numeric_columns:
            return f"{column_sql} {sample_comparison(self.rng, self.numeric_columns[column_sql])}"
        if column_sql in self.categorical_columns:
            values = self.categorical_columns[column_sql]
            value = values[self.rng.integers(len(values))]
            operator = "=" if self.rng.random() < EQUALITY_PROBABILITY else "<>"
            return f"{column_sql} {operator} {quote_literal(value) if isinstance(value, str) else value}"
        return column_sql
