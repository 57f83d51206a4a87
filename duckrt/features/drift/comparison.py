"""Compares the data at an anchor with a model's reference statistics.

A drift is the part of a distance that neither sampling noise nor the column's own past explains. It is from 0 to 1.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from duckrt.common.timestamps import MICROS_PER_DAY, format_duration, format_timestamp
from duckrt.features.drift.reference import (
    ColumnReference,
    DriftReference,
    TableReference,
    compute_log_ratios,
    select_compared_samples,
)
from duckrt.features.drift.samples import WINDOW_FRACTIONS, TableSampler
from duckrt.features.drift.summaries import NOISE_DEVIATIONS, Change, ValueSummary, compute_distances
from duckrt.graph.nodes import Graph
from duckrt.graph.profile import ColumnKind
from duckrt.schema.model import Column, Link, Table
from duckrt.schema.types import TypeFamily
from duckrt.tasks.query import PredictionQuery

PAST_DISTANCE_MARGIN = 1.5
# NULLs and unseen categories remove information, so fewer of them count as much: 10% of the rows give 0.27.
UNREADABLE_VALUE_EXPONENT = 3
UNREADABLE_CHANGES = [Change.NULLS, Change.NEW_CATEGORIES]
MISSING_ROWS = "missing rows"
SIGNIFICANT_DIGITS = 6


@dataclass(frozen=True)
class ColumnDrift:
    """One result row of rt_drift."""

    source_table: str
    source_column: str | None
    drift: float
    training_value: str | None
    current_value: str | None
    change: str | None  # None if `drift` is 0


def compute_drifts(graph: Graph, query: PredictionQuery, reference: DriftReference, anchor: int) -> list[ColumnDrift]:
    """Return the largest drift of each column, in descending order."""
    count_drifts = {}
    value_drifts = {}
    for table_reference in reference.tables:
        table = graph.schema.tables[table_reference.table]
        sampler = TableSampler(graph, table, anchor, reference.window_length)
        count_drifts[table] = list(_iter_row_count_drifts(sampler, table_reference, reference.time))
        value_drifts[table] = list(_iter_value_drifts(sampler, query, table_reference, reference.time))
    drifts = [
        _discount_parent_drift(drift, graph.schema.get_links_from(table), count_drifts)
        for table in count_drifts
        for drift in (*count_drifts[table], *value_drifts[table])
    ]
    largest: dict[tuple[str, str | None], ColumnDrift] = {}
    for drift in sorted(drifts, key=lambda drift: -drift.drift):
        largest.setdefault((drift.source_table, drift.source_column), drift)
    return list(largest.values())


def _discount_parent_drift(
    drift: ColumnDrift, links: list[Link], count_drifts: dict[Table, list[ColumnDrift]]
) -> ColumnDrift:
    """Attribute a missing load to its own table, and not to the links to it or the tables that inherit its time."""
    parent_drifts = [
        parent_drift.drift
        for link in links
        if drift.source_column in (None, link.columns[0].name)
        for parent_drift in count_drifts.get(link.parent, ())
        if parent_drift.change == MISSING_ROWS or drift.source_column is None
    ]
    return replace(drift, drift=drift.drift * (1 - max(parent_drifts, default=0.0)))


def _convert_log_ratio(log_ratio: float) -> float:
    """Map a factor of 2 to 0.5, and one of 100 to 0.99."""
    return 1 - 10 ** -max(log_ratio, 0.0)


def _iter_row_count_drifts(sampler: TableSampler, reference: TableReference, fit_time: int) -> Iterator[ColumnDrift]:
    """Compare the number of rows in each window, and the number that the fit saw. They belong to the time column."""
    table = sampler.table

    def build_drift(drift: float, expected_count: float, row_count: int, period_text: str) -> ColumnDrift:
        change = MISSING_ROWS if row_count < expected_count else "extra rows"
        column_name = table.time_column.name if table.time_column else None
        values = [f"{count:,.0f} rows{period_text}" for count in (expected_count, row_count)]
        return ColumnDrift(table.name, column_name, drift, values[0], values[1], change if drift else None)

    for fraction, expected_count, past_log_ratios in zip(
        WINDOW_FRACTIONS, reference.expected_counts, reference.past_log_ratios, strict=False
    ):
        length = fraction * sampler.window_length
        row_count = len(sampler.times) - sampler.count_rows(sampler.cutoff_time - length)
        poisson_noise = NOISE_DEVIATIONS / np.sqrt(expected_count + 1) / np.log(10)
        tolerances = np.maximum(PAST_DISTANCE_MARGIN * past_log_ratios, poisson_noise)
        excess = (compute_log_ratios(np.array(row_count), expected_count) - tolerances).max()
        yield build_drift(_convert_log_ratio(excess), expected_count, row_count, f" in {format_duration(length)}")
    row_count = sampler.count_rows(fit_time)
    # Without times, added rows cannot be distinguished from ordinary growth.
    compared_count = row_count if sampler.is_timed else min(row_count, reference.row_count)
    drift = abs(compared_count - reference.row_count) / max(compared_count, reference.row_count)
    if drift or table.time_column:
        yield build_drift(drift, reference.row_count, row_count, " before the fit" if sampler.is_timed else "")


def _iter_value_drifts(
    sampler: TableSampler, query: PredictionQuery, reference: TableReference, fit_time: int
) -> Iterator[ColumnDrift]:
    columns = {sampler.table.get_column_by_index(each.column): each for each in reference.columns}
    samples = select_compared_samples(sampler, query, fit_time)
    values = sampler.read_columns({column: each.kind for column, each in columns.items()}, samples)
    has_same_rows = sampler.count_rows(samples[0].cutoff_time) == reference.row_count
    for column, column_reference in columns.items():
        # With no drift, the first is reported, so the latest window precedes the history.
        for index in (*range(1, len(samples)), 0):
            if len(samples[index].ids):
                current = values[column].summarize(samples[index])
                yield _compare_column(sampler, column, column_reference, index, current, has_same_rows)


def _compare_column(
    sampler: TableSampler,
    column: Column,
    reference: ColumnReference,
    sample_index: int,
    current: ValueSummary,
    has_same_rows: bool,
) -> ColumnDrift:
    training = reference.recent if sample_index else reference.history
    known = reference.history.categories | reference.recent.categories
    distances, noise = compute_distances(training, current, known)
    if has_same_rows and not sample_index and training.categories and current.value_count >= training.value_count:
        # The same rows have no sampling noise, so even unique values, such as names, must recur.
        recurring_count = sum(count for value, count in current.categories.items() if value in known)
        distances[Change.NEW_CATEGORIES] = 1 - recurring_count / sum(training.categories.values())
        noise[Change.NEW_CATEGORIES] = 0
    drifts = np.maximum(distances - np.maximum(PAST_DISTANCE_MARGIN * reference.past_distances[sample_index], noise), 0)
    drifts[Change.SCALE] = _convert_log_ratio(drifts[Change.SCALE])
    drifts[UNREADABLE_CHANGES] = 1 - (1 - drifts[UNREADABLE_CHANGES]) ** UNREADABLE_VALUE_EXPONENT
    change = Change(int(drifts.argmax())) if drifts.any() else None
    values = [_format_typical_value(each, column, reference.kind, change, sampler) for each in (training, current)]
    if change is Change.NEW_CATEGORIES:
        values[1] = next((value for value in current.categories if value not in known), values[1])
    change_text = None if change is None else change.name.lower().replace("_", " ")
    return ColumnDrift(sampler.table.name, column.name, float(drifts.max()), values[0], values[1], change_text)


def _format_typical_value(
    summary: ValueSummary, column: Column, kind: ColumnKind | None, change: Change | None, sampler: TableSampler
) -> str | None:
    """Return the fraction that has changed, or else the commonest category or the median non-zero number."""
    if kind is None:
        return f"{summary.null_fraction:.0%} with no parent"
    if change is Change.NULLS or not summary.value_count:
        return f"{summary.null_fraction:.0%} NULL"
    if column.family is TypeFamily.BOOLEAN:
        return f"{1 - summary.zero_fraction:.0%} true"
    if change is Change.ZEROS:
        return f"{summary.zero_fraction:.0%} zero"
    if summary.categories:
        value, count = next(iter(summary.categories.items()))
        return f"{value} ({count / summary.value_count:.0%})" if change is Change.DISTRIBUTION else value
    median = summary.quantiles[len(summary.quantiles) // 2] if len(summary.quantiles) else 0.0
    if kind is ColumnKind.DATE and not sampler.is_timed:
        return format_timestamp(int(median) * MICROS_PER_DAY)
    number = np.format_float_positional(median, SIGNIFICANT_DIGITS, fractional=False, trim="-")
    return number + {ColumnKind.DATE: " days after the row's time", ColumnKind.TEXT: " characters"}.get(kind, "")
