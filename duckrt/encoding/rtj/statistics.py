"""Selects the columns that become RT-J cells, and computes their moments over the rows visible at the cutoff."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from duckrt.common.sql_text import join_with_commas
from duckrt.graph.nodes import Graph, build_value_sql, get_node_table_name
from duckrt.graph.query_rows import VisibilityRules
from duckrt.sampler.rtj.network import CellCountSql
from duckrt.schema.availability import build_available_at_sql, build_masked_sql, get_availability_column
from duckrt.schema.model import Column, Table
from duckrt.schema.raw_tables import build_created_at_sql
from duckrt.schema.types import DATETIME_FAMILIES, TypeFamily

MAX_DISTINCT_CHECK_ROWS = 1_000_000
MAX_VALUE_MAGNITUDE = 1e100  # so that squares do not overflow
MAX_Z_SCORE = 1e6  # so that they do not overflow in the model's float32 either


@dataclass
class Moments:
    mean: float = 0.0
    standard_deviation: float = 1.0

    @classmethod
    def from_optional(cls, mean: float | None, standard_deviation: float | None) -> "Moments":
        """A missing `mean` becomes 0, and a missing or zero `standard_deviation` becomes 1."""
        return cls(float(mean or 0.0), float(standard_deviation or 1.0))

    def standardize(self, values: np.ndarray) -> np.ndarray:
        return np.clip((values - self.mean) / self.standard_deviation, -MAX_Z_SCORE, MAX_Z_SCORE)

    def unstandardize(self, z_scores: np.ndarray) -> np.ndarray:
        return z_scores * self.standard_deviation + self.mean


def is_date(table: Table, column: Column) -> bool:
    return column is table.time_column or column.family in DATETIME_FAMILIES


def build_cell_sql(table: Table, column: Column) -> str:
    """The cell's value in row `r`: the raw text, or a DOUBLE."""
    if is_date(table, column):
        return f"{build_created_at_sql(column, 'r')}::DOUBLE"
    if column.family is TypeFamily.TEXT:
        return f"r.{column.field}"
    value = build_value_sql(column, "r")
    return f"CASE WHEN abs({value}) < {MAX_VALUE_MAGNITUDE} THEN {value} END"


@dataclass
class TableStatistics:
    columns: dict[int, Moments]  # by column index; the moments are used only for numbers
    has_identifier: bool  # if most rows are duplicates, each gets a random cell that distinguishes it

    def select_columns(self, table: Table) -> list[Column]:
        return [column for column in table.columns if column.index in self.columns]

    def select_masked_columns(self, table: Table) -> list[Column]:
        """The columns whose cells may become available after their row."""
        columns = self.select_columns(table)
        return [column for column in columns if column is not table.time_column and get_availability_column(column)]

    def build_cell_count(self, table: Table) -> CellCountSql:
        masked_columns = self.select_masked_columns(table)
        terms = [str(int(self.has_identifier))]
        time_sqls = []
        for column in self.select_columns(table):
            has_value_sql = f"{build_cell_sql(table, column)} IS NOT NULL"
            if column in masked_columns:
                time_sqls.append(f"CASE WHEN {has_value_sql} THEN {build_available_at_sql(column, 'r')} END")
            else:
                terms.append(f"({has_value_sql})::INTEGER")
        return CellCountSql(" + ".join(terms), tuple(time_sqls))


@dataclass
class DatabaseStatistics:
    tables: list[TableStatistics]
    dates: Moments  # one scale for every date and timestamp in the database
    label: Moments


class _DateSummary(NamedTuple):
    value_count: float
    mean: float
    variance: float


def _build_visible_cells_sql(table: Table, columns: list[Column], cutoff_time: int, label_table: str | None) -> str:
    """A subquery of the cells visible at `cutoff_time`, restricted to the rows in `label_table` if it is given."""
    cells = ["r.id"]
    for column in columns:
        cells.append(f"{build_masked_sql(column, 'r', build_cell_sql(table, column), cutoff_time)} AS {column.field}")
    condition = f"visible_at <= {cutoff_time}"
    if label_table:
        condition += f" AND id IN (SELECT row FROM {label_table} WHERE label_available_at <= {cutoff_time})"
    return f"(SELECT {join_with_commas(cells)} FROM {get_node_table_name(table)} r WHERE {condition})"


def _build_column_summary_sql(table: Table, column: Column) -> str:
    """A list of: whether the column varies, and the count, mean and variance of its numbers."""
    name = column.field
    number = "NULL::DOUBLE" if column.family is TypeFamily.TEXT and column is not table.time_column else name
    varies = f"min({name}) <> max({name}) OR count({name}) NOT IN (0, count(*))"
    return f"[({varies})::DOUBLE, count({number}), avg({number}), var_pop({number})]"


def _fit_table_statistics(
    graph: Graph, table: Table, cutoff_time: int, label_table: str | None
) -> tuple[TableStatistics, list[_DateSummary]]:
    """`label_table` is given if the rows of `table` are the labels. Its constant columns are then kept."""
    value_columns = graph.schema.get_value_columns(table)
    columns = [column for column in table.columns if column is table.time_column or column in value_columns]
    cells = _build_visible_cells_sql(table, columns, cutoff_time, label_table)
    aggregates = ["count(*)", *(_build_column_summary_sql(table, column) for column in columns)]
    row_count, *summaries = graph.workspace.fetch_row(f"SELECT {join_with_commas(aggregates)} FROM {cells}")
    moments = {}
    date_summaries = []
    for column, (varies, count, mean, variance) in zip(columns, summaries, strict=True):
        if varies or column is table.time_column or label_table:
            sample_std = np.sqrt(variance * count / (count - 1)) if count > 1 else None
            moments[column.index] = Moments.from_optional(mean, sample_std)
            if is_date(table, column) and count:
                date_summaries.append(_DateSummary(count, mean, variance))
    fields = join_with_commas(["0", *(column.field for column in columns if column.index in moments)])
    (distinct_count,) = graph.workspace.fetch_row(
        f"SELECT count(DISTINCT hash({fields})) FROM {cells} WHERE id < {MAX_DISTINCT_CHECK_ROWS}"
    )
    is_mostly_duplicates = not moments or 2 * distinct_count < min(row_count, MAX_DISTINCT_CHECK_ROWS)
    return TableStatistics(moments, is_mostly_duplicates and not label_table), date_summaries


def _pool_date_moments(summaries: list[_DateSummary]) -> Moments:
    if not summaries:
        return Moments(0.0, MAX_VALUE_MAGNITUDE)  # with no reference dates, every date is standardized to zero
    counts, means, variances = np.array(summaries, np.float64).T
    mean = np.average(means, weights=counts)
    return Moments.from_optional(mean, np.sqrt(np.average(variances + (means - mean) ** 2, weights=counts)))


def fit_database_statistics(
    graph: Graph, visibility: VisibilityRules, cutoff_time: int, labels: np.ndarray
) -> DatabaseStatistics:
    tables = []
    date_summaries = []
    for table in graph.schema.tables:
        rows_are_labels = visibility.rows_are_labels and table is graph.target_table
        label_table = visibility.label_table if rows_are_labels else None
        statistics, table_date_summaries = _fit_table_statistics(graph, table, cutoff_time, label_table)
        tables.append(statistics)
        date_summaries += table_date_summaries
    if visibility.is_forecast:
        label_times = graph.workspace.fetch_rows(
            f"SELECT count(*), avg(time), var_pop(time) FROM {visibility.label_table} "
            f"WHERE label_available_at <= {cutoff_time} HAVING count(*) > 0"
        )
        date_summaries += [_DateSummary(*row) for row in label_times]
    label_mean = labels.mean() if len(labels) else None
    label_std = labels.std(ddof=1) if len(labels) > 1 else None
    return DatabaseStatistics(tables, _pool_date_moments(date_summaries), Moments.from_optional(label_mean, label_std))
