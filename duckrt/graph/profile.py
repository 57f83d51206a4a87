"""Column statistics, estimated from a sample of the rows that are visible at the cutoff time of a fit."""

import re
from dataclasses import dataclass, field
from enum import StrEnum

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from duckrt.common.parallel import map_parallel
from duckrt.common.scaling import AsinhScaler
from duckrt.common.sql_text import join_with_commas
from duckrt.common.subsampling import select_evenly_spaced
from duckrt.common.timestamps import MICROS_PER_DAY, MIN_TIMESTAMP
from duckrt.graph.nodes import Graph, build_value_sql, get_node_table_name, to_float_array, to_int_array
from duckrt.schema.availability import build_masked_sql
from duckrt.schema.model import Column, Table
from duckrt.schema.types import DATETIME_FAMILIES, TypeFamily

MAX_SAMPLE_ROWS = 2048

MAX_FREQUENT_CATEGORIES = 6
MIN_CATEGORY_FREQUENCY = 0.02
MIN_NUMBER_FREQUENCY = 0.2
MIN_FREE_TEXT_WORDS = 4  # on average
MAX_PHRASE_CATEGORIES = 20  # a text column with at most this many repeated values is categorical, however long
MIN_OPTIONAL_NULL_FRACTION = 0.02
MAX_OPTIONAL_NULL_FRACTION = 0.98

# With no horizon, the time unit is a fraction of the median row age in the largest timed table.
TIME_UNITS_PER_MEDIAN_AGE = 25
MIN_TIME_UNIT = 1e6  # one second
DEFAULT_TIME_UNIT = 30 * MICROS_PER_DAY

_IDENTIFIER_PATTERN = re.compile(r"(^|[\W_])(?i:id|key|zip|postcode)$|[a-z](Id|ID|Key)$")


class ColumnKind(StrEnum):
    """Stored models contain the values."""

    NUMBER = "number"
    CATEGORY = "category"
    TEXT = "text"  # free text
    DATE = "date"


@dataclass
class ColumnProfile:
    kind: ColumnKind
    scale: AsinhScaler = field(default_factory=AsinhScaler)
    frequent_values: list[float | str] = field(default_factory=list)
    frequencies: list[float] = field(default_factory=list)  # of `frequent_values`, as fractions of all rows
    spellings: dict[str, str] = field(default_factory=dict)  # of those `frequent_values` whose letter case is folded


@dataclass
class TableProfile:
    row_count: int
    columns: dict[int, ColumnProfile]  # by column index; constant columns are omitted
    optional_links: list[int]  # indices of the links that are NULL in some rows, but not in nearly all
    median_time: float


@dataclass
class DatabaseProfile:
    tables: list[TableProfile]
    time_unit: float  # in microseconds; the unit of ages and windows, which is the horizon if there is one

    def get_column(self, table_index: int, column_index: int) -> ColumnProfile:
        return self.tables[table_index].columns[column_index]


def select_profile_ids(row_count: int) -> np.ndarray:
    """Return up to MAX_SAMPLE_ROWS evenly spaced ids below `row_count`."""
    return select_evenly_spaced(0, row_count, MAX_SAMPLE_ROWS)


def build_profile(graph: Graph, cutoff_time: int, reference_time: int, horizon: float | None) -> DatabaseProfile:
    tables = graph.schema.tables
    count_sqls = join_with_commas(
        f"(SELECT count(*) FROM {get_node_table_name(table)} WHERE visible_at <= {cutoff_time})" for table in tables
    )
    row_counts = graph.workspace.fetch_row(f"SELECT {count_sqls}")
    profiles = map_parallel(lambda table: _profile_table(graph, table, row_counts[table.index], cutoff_time), tables)
    time_unit = _estimate_time_unit(profiles, reference_time) if horizon is None else horizon
    return DatabaseProfile(profiles, float(round(time_unit)))


def _estimate_time_unit(profiles: list[TableProfile], reference_time: int) -> float:
    timed_profiles = [profile for profile in profiles if profile.median_time > MIN_TIMESTAMP]
    if not timed_profiles:
        return DEFAULT_TIME_UNIT
    largest = max(timed_profiles, key=lambda profile: profile.row_count)
    return max((reference_time - largest.median_time) / TIME_UNITS_PER_MEDIAN_AGE, MIN_TIME_UNIT)


def _profile_table(graph: Graph, table: Table, row_count: int, cutoff_time: int) -> TableProfile:
    if not row_count:
        return TableProfile(0, {}, [], MIN_TIMESTAMP)
    columns = graph.schema.get_value_columns(table)
    links = graph.schema.get_links_from(table)
    expressions = {
        column.field: build_masked_sql(column, "r", build_value_sql(column, "r"), cutoff_time) for column in columns
    }
    expressions |= {link.field: f"(r.{link.columns[0].field} IS NULL)::INTEGER" for link in links}
    expressions |= {
        f"raw_{column.field}": f"r.{column.field}" for column in columns if column.family is TypeFamily.TEXT
    }
    expressions["visible_at"] = "r.visible_at"
    sample = graph.gather_rows(get_node_table_name(table), select_profile_ids(row_count), expressions)

    column_profiles = {}
    for column in columns:
        if profile := _profile_column(column, sample[column.field]):
            if column.family is TypeFamily.TEXT:
                profile.spellings = _find_spellings(profile, sample[column.field], sample[f"raw_{column.field}"])
            column_profiles[column.index] = profile
    optional_links = [
        link.index
        for link in links
        if MIN_OPTIONAL_NULL_FRACTION < to_int_array(sample[link.field]).mean() < MAX_OPTIONAL_NULL_FRACTION
    ]
    median_time = float(np.median(to_float_array(sample["visible_at"])))
    return TableProfile(row_count, column_profiles, optional_links, median_time)


def _profile_column(column: Column, values: pa.ChunkedArray) -> ColumnProfile | None:
    """Return None for a column that is constant, or whose dates are all hidden."""
    if column.family in DATETIME_FAMILIES:
        return ColumnProfile(ColumnKind.DATE) if values.null_count < len(values) else None
    non_null = values.drop_null()
    value_counts = _count_values(non_null)
    if len(value_counts) + (values.null_count > 0) <= 1:
        return None
    is_text = column.family is TypeFamily.TEXT
    if is_text and _is_free_text(non_null, len(value_counts)):
        return ColumnProfile(ColumnKind.TEXT)

    is_binary = len(value_counts) <= 2  # one value then determines the other
    if is_text or (column.family is TypeFamily.INTEGER and _IDENTIFIER_PATTERN.search(column.name)):
        profile = ColumnProfile(ColumnKind.CATEGORY)
        max_value_count = 1 if is_binary else MAX_FREQUENT_CATEGORIES
        min_frequency = MIN_CATEGORY_FREQUENCY
    else:
        profile = ColumnProfile(ColumnKind.NUMBER, AsinhScaler.from_values(to_float_array(non_null)))
        # The mode of a number, such as zero, often has a special meaning.
        max_value_count = 0 if is_binary else 1
        min_frequency = MIN_NUMBER_FREQUENCY
    for value, count in value_counts[:max_value_count]:
        if count >= min_frequency * len(values):
            profile.frequent_values.append(value)
            profile.frequencies.append(count / len(values))
    return profile


def _find_spellings(profile: ColumnProfile, folded: pa.ChunkedArray, raw: pa.ChunkedArray) -> dict[str, str]:
    """Map each frequent value to its commonest stored form, if that differs."""
    spellings = {
        str(value): str(_count_values(raw.filter(pc.equal(folded, value)))[0][0]) for value in profile.frequent_values
    }
    return {value: spelling for value, spelling in spellings.items() if spelling != value}


def _count_values(values: pa.ChunkedArray) -> list[tuple[float | str, int]]:
    """Return (value, count) pairs, by descending count and then by value."""
    if not len(values):
        return []
    entries = pc.value_counts(values)
    pairs = zip(entries.field("values").to_pylist(), entries.field("counts").to_numpy().tolist(), strict=True)
    return sorted(pairs, key=lambda pair: (-pair[1], pair[0]))


def _is_free_text(values: pa.ChunkedArray, distinct_count: int) -> bool:
    mean_word_count = pc.mean(pc.count_substring(values, " ")).as_py() + 1
    return mean_word_count >= MIN_FREE_TEXT_WORDS and distinct_count > min(MAX_PHRASE_CATEGORIES, len(values) // 2)
