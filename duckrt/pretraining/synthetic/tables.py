"""Synthetic tables as arrays, and their conversion to DuckDB tables with names, keys and types."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from duckdb import DuckDBPyConnection

from duckrt.common.sql_text import quote_identifier
from duckrt.pretraining.sources import SourceDatabase
from duckrt.pretraining.sql_names import format_name
from duckrt.pretraining.synthetic.names import NameGenerator, TableKind
from duckrt.pretraining.synthetic.state import GeneratorState

SECONDS_PER_DAY = 86_400


class SyntheticLink(NamedTuple):
    parent: "SyntheticTable"
    parent_rows: np.ndarray  # [rows]
    null_fraction: float


class SyntheticColumn(NamedTuple):
    kind: str  # selects the column's name
    values: np.ndarray  # [rows]
    null_mask: np.ndarray | None


@dataclass(eq=False)
class SyntheticTable:
    kind: TableKind
    row_count: int
    event_times: np.ndarray | None = None  # [rows], for an event table
    created_at: np.ndarray | None = None  # [rows], for an entity table that records arrival times
    links: list[SyntheticLink] = field(default_factory=list)
    columns: list[SyntheticColumn] = field(default_factory=list)
    extra_dates: list[np.ndarray] = field(default_factory=list)  # date columns other than the time column
    end_times: np.ndarray | None = None  # [rows]; NULL from the end of the data, where the row is still open
    outcomes: np.ndarray | None = None  # [rows] flags, each of which is written at the row's end time

    @property
    def row_times(self) -> np.ndarray | None:
        return self.created_at if self.event_times is None else self.event_times

    def add_link(self, parent: "SyntheticTable", parent_rows: np.ndarray, null_fraction: float = 0.0) -> None:
        """Add a foreign key to `parent_rows`, which is NULL in `null_fraction` of the rows."""
        self.links.append(SyntheticLink(parent, parent_rows, null_fraction))
        if parent.created_at is not None and self.row_times is not None:
            np.minimum.at(parent.created_at, parent_rows, self.row_times)  # a parent exists before its children

    def add_column(self, kind: str, values: np.ndarray, null_mask: np.ndarray | None = None) -> None:
        self.columns.append(SyntheticColumn(kind, values, null_mask))


class _WrittenKey(NamedTuple):
    table_name: str
    column_name: str
    values: pa.Array


def write_tables(
    con: DuckDBPyConnection, state: GeneratorState, tables: list[SyntheticTable], database_name: str
) -> SourceDatabase:
    """Create `tables` in `con`. Parents must precede their children."""
    names = NameGenerator(state.rng)
    source = SourceDatabase(database_name, [], [], [])
    uses_dates = state.sample_bernoulli(0.8 if state.period_days > 40 else 0.4)
    uses_dates |= any(table.kind is TableKind.DEMAND for table in tables)
    parents = {link.parent for table in tables for link in table.links}
    keys: dict[SyntheticTable, _WrittenKey] = {}
    for table in tables:
        table_name = names.sample_table_name(table.kind)
        columns: dict[str, pa.Array] = {}
        if table in parents or state.sample_bernoulli(0.75):
            column_name = names.get_key_name(table_name)
            columns[column_name] = _sample_key_values(state, table, table_name)
            keys[table] = _WrittenKey(table_name, column_name, columns[column_name])
            source.keys.append(format_name(table_name, column_name))
        for link in table.links:
            parent_key = keys[link.parent]
            column_name = names.get_link_name(parent_key.table_name, columns)
            null_mask = state.rng.random(table.row_count) < link.null_fraction
            columns[column_name] = parent_key.values.take(pa.array(link.parent_rows, mask=null_mask))
            parent_reference = format_name(parent_key.table_name, parent_key.column_name)
            source.links.append(f"{format_name(table_name, column_name)} -> {parent_reference}")
        if table.row_times is not None:
            column_name = names.sample_column_name("created_at" if table.event_times is None else "time", columns)
            columns[column_name] = _to_timestamp_array(state, table.row_times, uses_dates)
            source.times.append(format_name(table_name, column_name))
        _append_value_columns(state, names, table, columns)
        source.available_at += _append_end_columns(state, names, table, table_name, columns, uses_dates)
        con.register("synthetic_rows", pa.table(columns))
        con.execute(f"CREATE OR REPLACE TABLE {quote_identifier(table_name)} AS FROM synthetic_rows")
        con.unregister("synthetic_rows")
    return source


def _append_value_columns(
    state: GeneratorState, names: NameGenerator, table: SyntheticTable, columns: dict[str, pa.Array]
) -> None:
    """Append the observed columns of `table` to `columns` in random order, and then its extra dates."""
    for index in state.rng.permutation(len(table.columns)):
        column = table.columns[index]
        column_name = names.sample_column_name(column.kind, columns)
        values = pa.array(column.values, mask=column.null_mask)
        if column.kind == "category":
            values = pa.array(names.sample_category_values(column_name, int(column.values.max()) + 1)).take(values)
        columns[column_name] = values
    for dates in table.extra_dates:
        column_name = names.sample_column_name("birth" if table.event_times is None else "due", columns)
        columns[column_name] = _to_timestamp_array(state, dates, as_dates=True)


def _append_end_columns(
    state: GeneratorState,
    names: NameGenerator,
    table: SyntheticTable,
    table_name: str,
    columns: dict[str, pa.Array],
    uses_dates: bool,
) -> list[str]:
    """Append the end time and the outcome of `table` to `columns`. Return their entries for `available_at`."""
    if table.end_times is None:
        return []
    is_open = table.end_times >= state.period_count
    end_name = names.sample_column_name("end", columns)
    end_times = _to_timestamp_array(state, table.end_times.clip(max=state.period_count), uses_dates)
    columns[end_name] = end_times.take(pa.array(np.arange(table.row_count), mask=is_open))
    if table.outcomes is None:
        return []
    outcome_name = names.sample_column_name("flag", columns)
    columns[outcome_name] = pa.array(table.outcomes, mask=is_open)
    return [f"{format_name(table_name, outcome_name)} -> {format_name(end_name)}"]


def _sample_key_values(state: GeneratorState, table: SyntheticTable, table_name: str) -> pa.Array:
    numbers = np.arange(table.row_count) + state.rng.choice([0, 1, 1, 1000])
    if table.event_times is None:
        if table.created_at is None:
            state.rng.shuffle(numbers)  # sequential keys would leak the unrecorded arrival order
        if state.sample_bernoulli(0.2):
            return pa.array([f"{table_name[0].upper()}{number:05}" for number in numbers.tolist()])
    return pa.array(numbers)


def _to_timestamp_array(state: GeneratorState, times: np.ndarray, as_dates: bool) -> pa.Array:
    seconds = np.floor(times * state.period_days * SECONDS_PER_DAY).astype("timedelta64[s]")
    return pa.array((state.first_day + seconds).astype("datetime64[D]" if as_dates else "datetime64[us]"))
