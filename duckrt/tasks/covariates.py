"""Covariates: for each entity and window, a summary of the rows that `known_ahead` allows to be read in advance."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import permutations, zip_longest
from operator import attrgetter

import numpy as np

from duckrt.common.errors import DuckrtError
from duckrt.common.sql_text import join_with_commas, quote_literal
from duckrt.graph.nodes import Graph, build_value_sql, to_float_array, to_int_array
from duckrt.graph.query_rows import build_bucketed_sql
from duckrt.schema.model import Column, Table
from duckrt.schema.raw_tables import build_created_at_sql, build_visible_at_sql
from duckrt.schema.types import DATETIME_FAMILIES, NUMERIC_FAMILIES, TypeFamily
from duckrt.tasks.covariate_owners import build_owner_join_sql
from duckrt.tasks.planned_rows import build_known_rows_sql
from duckrt.tasks.query import KnownAhead, PredictionQuery

MAX_COVARIATES = 32
MAX_DATE_COLUMNS = 3  # of one table
MAX_CATEGORIES = 12  # of one text column
MIN_CATEGORY_ROWS = 2
MIN_ORDERED_FRACTION = 0.95  # of the rows, for two dates to be the start and the end of a range
VALUE_FAMILIES = (*NUMERIC_FAMILIES, *DATETIME_FAMILIES, TypeFamily.TEXT, TypeFamily.BOOLEAN)
FIXED_POINT_TYPE = "DECIMAL(38, 8)"  # a floating-point sum would depend on row order


@dataclass(frozen=True)
class CovariateSpec:
    """Tables and columns are indices."""

    table: int
    start_column: int | None  # the date that places a row in a window; None for a time inherited from a parent
    end_column: int | None = None  # with it, a row counts for each window by the fraction of it that the row covers
    value_column: int | None = None  # None counts the rows
    equals: str | None = None  # for text, the value whose indicator is summarized
    is_mean: bool = False  # a mean is NaN in a window with no row, and a sum is 0
    is_logarithm: bool = False  # positive numbers, such as prices, act through their ratios


def list_covariate_specs(graph: Graph, query: PredictionQuery, cutoff_time: int) -> list[CovariateSpec]:
    """Choose the covariates from the rows up to `cutoff_time`. The entries of `known_ahead` share MAX_COVARIATES."""
    specs_by_table = [list(_iter_table_specs(graph, query, known, cutoff_time)) for known in query.known_ahead]
    return [spec for same_rank in zip_longest(*specs_by_table) for spec in same_rank if spec][:MAX_COVARIATES]


def describe_covariate(
    graph: Graph, spec: CovariateSpec, format_name: Callable[[Column], str] = attrgetter("name")
) -> tuple[Table, Column | None, str]:
    """Return the table and the column that `spec` reads, and a phrase for it."""
    table = graph.schema.tables[spec.table]
    start, end, value = (
        _find_column(table, index) for index in (spec.start_column, spec.end_column, spec.value_column)
    )
    window = "in the forecast window"
    if start and end:
        window = f"whose {format_name(start)} to {format_name(end)} overlaps the forecast window"
    elif start and start is not table.time_column:
        window = f"whose {format_name(start)} is in the forecast window"
    if value is None:
        return table, start, f"number of {table.name} {window}"
    if spec.equals is not None:
        noun = "share" if spec.is_mean else "number"
        return table, value, f"{noun} of {table.name} with {format_name(value)} = '{spec.equals}' {window}"
    statistic = "geometric mean" if spec.is_logarithm else "mean" if spec.is_mean else "total"
    return table, value, f"{statistic} {format_name(value)} of {table.name} {window}"


def fetch_covariates(
    graph: Graph,
    query: PredictionQuery,
    specs: list[CovariateSpec],
    entities_table: str,
    entity_count: int,
    boundaries: np.ndarray,
) -> np.ndarray:
    """Return [specs, entities, windows] for the windows between successive `boundaries`.

    `entities_table` has the columns `id` and `entity_index`.
    """
    covariates = np.zeros((len(specs), entity_count, len(boundaries) - 1))
    covariates[np.array([spec.is_mean for spec in specs], bool)] = np.nan
    indices_by_span: dict[CovariateSpec, list[int]] = {}
    for index, spec in enumerate(specs):
        indices_by_span.setdefault(CovariateSpec(spec.table, spec.start_column, spec.end_column), []).append(index)
    for span, indices in indices_by_span.items():
        table = graph.schema.tables[span.table]
        from_sql, is_shared = build_owner_join_sql(graph.schema, query, table, entities_table)
        values = [f"{_build_covariate_value_sql(table, specs[index])} AS value_{index}" for index in indices]
        rows_sql = _build_windowed_rows_sql(
            table, span, ["0" if is_shared else "entity_index", *values], from_sql, boundaries
        )
        aggregates = [f"{_build_aggregate_sql(specs[index], f'value_{index}')} AS value_{index}" for index in indices]
        rows = graph.workspace.fetch_arrow(
            f"SELECT owner, window_index, {join_with_commas(aggregates)} FROM ({rows_sql}) GROUP BY ALL"
        )
        entities = slice(None) if is_shared else to_int_array(rows["owner"])
        for index in indices:
            missing = np.nan if specs[index].is_mean else 0.0
            covariates[index][entities, to_int_array(rows["window_index"])] = to_float_array(
                rows[f"value_{index}"], missing
            )
    return covariates


def has_rows_after(graph: Graph, query: PredictionQuery, known: KnownAhead, time: int) -> bool:
    """Test whether any date of a row that `known` covers is after `time`."""
    conditions = [f"{_build_time_sql(date)} > {time}" for date in _list_dates(graph, known)]
    sql = f"SELECT 1 FROM {build_known_rows_sql(query, known.table)} k WHERE {' OR '.join(conditions)} LIMIT 1"
    return bool(graph.workspace.fetch_rows(sql))


def _find_column(table: Table, index: int | None) -> Column | None:
    return None if index is None else table.get_column_by_index(index)


def _build_time_sql(date: Column | None) -> str:
    return build_visible_at_sql(date, "k") if date else "k.visible_at"


def _list_known_columns(graph: Graph, known: KnownAhead) -> list[Column]:
    """A whole table stands for its values, even those that a leakage check excluded, and for a key that is a date."""
    own_columns = [column for column in known.table.columns if not column.nested_field]
    return list(known.columns) or [
        column
        for column in own_columns
        if graph.schema.get_column_role(known.table, column) in ("number", "text", "datetime", "boolean")
        or (column.exclusion and column.exclusion.source == "inferred" and column.family in VALUE_FAMILIES)
        or (column.family in DATETIME_FAMILIES and not column.exclusion)
    ]


def _list_dates(graph: Graph, known: KnownAhead) -> list[Column | None]:
    """Return the dates that can place a row in a window. None is the time that the row inherits."""
    table = known.table
    dates: list[Column | None] = [table.time_column] if table.time_column else []
    dates += [column for column in _list_known_columns(graph, known) if column.family in DATETIME_FAMILIES]
    if dates:
        return list(dict.fromkeys(dates))[:MAX_DATE_COLUMNS]
    if table in graph.timed_tables:
        return [None]
    raise DuckrtError(
        f"known_ahead has '{table.name}', which has no time column, so its rows cannot fall in a window. "
        f"Give one, like times := ['{table.name}.<column>'], or remove it from known_ahead."
    )


def _iter_table_specs(
    graph: Graph, query: PredictionQuery, known: KnownAhead, cutoff_time: int
) -> Iterator[CovariateSpec]:
    """Yield the row counts first, then the first summary of each column, and so on."""
    table = known.table
    dates = _list_dates(graph, known)
    past_rows_sql = f"{build_known_rows_sql(query, table)} k WHERE {_build_time_sql(dates[0])} <= {cutoff_time}"
    ranges = [
        CovariateSpec(table.index, start.index, end.index)
        for start, end in permutations(filter(None, reversed(dates)), 2)
        if _is_range(graph, start, end, past_rows_sql)
    ]
    spans = [*ranges, *(CovariateSpec(table.index, date.index if date else None) for date in reversed(dates))]
    # In a table of the target's own events, the existence of a row is part of the outcome.
    has_known_rows = table not in query.aggregated_tables
    if has_known_rows:
        yield from spans
    columns = [column for column in _list_known_columns(graph, known) if column.family not in DATETIME_FAMILIES]
    summaries = [_list_column_summaries(graph, table, column, has_known_rows, past_rows_sql) for column in columns]
    for span in spans:
        for same_rank in zip_longest(*summaries):
            for summary in filter(None, same_rank):
                yield replace(summary, start_column=span.start_column, end_column=span.end_column)


def _is_range(graph: Graph, start: Column, end: Column, rows_sql: str) -> bool:
    is_ordered_sql = f"({build_created_at_sql(start, 'k')} < {build_visible_at_sql(end, 'k')})::INTEGER"
    (fraction,) = graph.workspace.fetch_row(f"SELECT avg({is_ordered_sql}) FROM {rows_sql}")
    return (fraction or 0) >= MIN_ORDERED_FRACTION


def _list_column_summaries(
    graph: Graph, table: Table, column: Column, has_known_rows: bool, rows_sql: str
) -> list[CovariateSpec]:
    value_sql = build_value_sql(column, "k")
    spec = CovariateSpec(table.index, None, value_column=column.index, is_mean=not has_known_rows)
    if column.family is TypeFamily.TEXT:
        categories = graph.workspace.fetch_rows(
            f"SELECT value FROM (SELECT {value_sql} AS value FROM {rows_sql}) WHERE value IS NOT NULL GROUP BY value "
            f"HAVING count(*) >= {MIN_CATEGORY_ROWS} ORDER BY count(*) DESC, value LIMIT {MAX_CATEGORIES}"
        )
        return [replace(spec, equals=category) for (category,) in categories]
    (minimum,) = graph.workspace.fetch_row(f"SELECT min({value_sql}) FROM {rows_sql}")
    mean = replace(spec, is_mean=True, is_logarithm=(minimum or 0) > 0)
    return [spec, mean] if has_known_rows else [mean]


def _build_covariate_value_sql(table: Table, spec: CovariateSpec) -> str:
    if spec.value_column is None:
        return "1"
    value_sql = build_value_sql(table.get_column_by_index(spec.value_column), "k")
    if spec.equals is not None:
        return f"({value_sql} IS NOT DISTINCT FROM {quote_literal(spec.equals)})::INTEGER"
    return f"CASE WHEN {value_sql} > 0 THEN ln({value_sql}) END" if spec.is_logarithm else value_sql


def _build_windowed_rows_sql(
    table: Table, span: CovariateSpec, columns: list[str], from_sql: str, boundaries: np.ndarray
) -> str:
    """Return each row in each of its windows: `columns`, the first as `owner`, then `window_index` and `weight`."""
    owner_sql, *value_sqls = columns
    start, end = (_find_column(table, index) for index in (span.start_column, span.end_column))
    start_sql = build_created_at_sql(start, "k") if start and end else _build_time_sql(start)
    rows_sql = (
        f"SELECT {owner_sql} AS owner, {join_with_commas(value_sqls)}, {start_sql} AS start_time, "
        f"{_build_time_sql(end or start)} AS end_time FROM {from_sql} WHERE end_time > {boundaries[0]}"
    )
    bucketed_sql = build_bucketed_sql(rows_sql, "start_time", boundaries)
    if not end:
        return f"SELECT *, bucket - 1 AS window_index, 1 AS weight FROM ({bucketed_sql})"
    lengths = np.diff(boundaries)
    windows_sql = (
        f"SELECT unnest({boundaries[:-1].tolist()}::BIGINT[]) AS window_start, unnest({lengths.tolist()}::BIGINT[]) "
        f"AS window_length, unnest(range({len(lengths)})) AS window_index"
    )
    last_index_sql = f"least(bucket + 1 + (end_time - start_time) // {lengths.min()}, {len(lengths)})"
    indices_sql = f"range(greatest(bucket - 1, 0), {last_index_sql})"
    overlap_sql = "least(end_time, window_start + window_length) - greatest(start_time, window_start)"
    return (
        f"SELECT *, ({overlap_sql}) / window_length AS weight "
        f"FROM (SELECT *, unnest({indices_sql}) AS window_index FROM ({bucketed_sql})) "
        f"JOIN ({windows_sql}) USING (window_index) WHERE {overlap_sql} > 1"
    )


def _build_aggregate_sql(spec: CovariateSpec, value_sql: str) -> str:
    total_sql = f"sum(TRY_CAST(weight * {value_sql} AS {FIXED_POINT_TYPE}))::DOUBLE"
    if not spec.is_mean:
        return total_sql
    return f"{total_sql} / nullif(sum(weight::{FIXED_POINT_TYPE}) FILTER ({value_sql} IS NOT NULL), 0)::DOUBLE"
