"""The reference statistics that rt_fit stores: each input's summary, and how far it moved between earlier windows."""

from dataclasses import dataclass

import numpy as np

from duckrt.features.drift.samples import (
    MIN_WINDOW_ROWS,
    REFERENCE_WINDOW_COUNT,
    WINDOW_FRACTIONS,
    ColumnValues,
    RowSample,
    TableSampler,
)
from duckrt.features.drift.summaries import Change, ValueSummary, compute_distances
from duckrt.graph.nodes import Graph
from duckrt.graph.profile import ColumnKind, TableProfile, build_profile
from duckrt.schema.model import Column
from duckrt.tasks.query import PredictionQuery, QueryType
from duckrt.tasks.robust_span import find_latest_time

PAST_WINDOW_COUNT = 12
PAST_DISTANCE_QUANTILE = 0.9
PAST_COUNT_WINDOW_COUNT = 104  # row counts are cheap, so they can cover more seasons
PAST_COUNT_QUANTILE = 0.95


@dataclass
class ColumnReference:
    column: int
    kind: ColumnKind | None  # None for a link
    history: ValueSummary  # of all rows
    recent: ValueSummary  # of the reference period, which is all rows in a table with no times
    past_distances: np.ndarray  # [samples of `select_compared_samples`, changes]


@dataclass
class TableReference:
    table: int
    row_count: int
    expected_counts: np.ndarray  # [windows] rows in each of WINDOW_FRACTIONS; empty if counts are not compared
    past_log_ratios: np.ndarray  # [windows, 2]: the usual deficit and surplus of rows, in powers of ten
    columns: list[ColumnReference]


@dataclass
class DriftReference:
    time: int  # the end of the data that the model was fitted on
    window_length: float
    tables: list[TableReference]


@dataclass(frozen=True)
class _PastComparison:
    sample_index: int  # in `select_compared_samples`
    history: RowSample
    reference: RowSample
    current: RowSample


def build_drift_reference(graph: Graph, query: PredictionQuery, fit_time: int, now: int) -> DriftReference:
    end_time = find_latest_time(graph, min(fit_time, now))
    profile = build_profile(graph, end_time, end_time, query.horizon.micros if query.horizon else None)
    tables = [
        _build_table_reference(TableSampler(graph, table, end_time, profile.time_unit), query, table_profile)
        for table, table_profile in zip(graph.schema.tables, profile.tables, strict=True)
        if table_profile.row_count and not table.derived_from
    ]
    return DriftReference(end_time, profile.time_unit, tables)


def select_compared_samples(sampler: TableSampler, query: PredictionQuery, fit_time: int) -> list[RowSample]:
    """The first sample is compared with `ColumnReference.history`, and the others with `recent`."""
    if sampler.is_timed:
        return [sampler.select_history(fit_time), *sampler.select_windows(sampler.cutoff_time)]
    has_labels = query.label and sampler.table is query.target_table
    return [sampler.select_history(sampler.cutoff_time), *([sampler.select_unlabeled()] if has_labels else [])]


def compute_log_ratios(counts: np.ndarray, expected_counts: np.ndarray) -> np.ndarray:
    """[..., 2]: the deficit and the surplus of `counts`, in powers of ten."""
    log_ratios = np.log10((counts + 1) / (expected_counts + 1))
    return np.maximum(np.stack([-log_ratios, log_ratios], -1), 0)


def _build_table_reference(sampler: TableSampler, query: PredictionQuery, profile: TableProfile) -> TableReference:
    table = sampler.table
    kinds: dict[Column, ColumnKind | None] = {
        table.get_column_by_index(index): column.kind for index, column in profile.columns.items()
    }
    label_columns = query.label.columns if query.label else ()
    for link in sampler.graph.schema.get_links_from(table):
        if not link.parent.derived_from and link.columns[0] not in label_columns:
            kinds[link.columns[0]] = None
    samples = select_compared_samples(sampler, query, sampler.cutoff_time)
    history = samples[0]
    recent = sampler.select_reference(sampler.cutoff_time) if sampler.is_timed else history
    comparisons = _list_past_comparisons(sampler, samples)
    read_samples = [history, recent, *(sample for each in comparisons for sample in (each.reference, each.current))]
    columns = [
        ColumnReference(
            column=column.index,
            kind=kinds[column],
            history=values.summarize(history),
            recent=values.summarize(recent),
            past_distances=_compute_past_distances(values, comparisons, len(samples)),
        )
        for column, values in sampler.read_columns(kinds, read_samples).items()
    ]
    # The user decides at which times a label table has rows.
    has_loads = sampler.is_timed and not (table is query.target_table and query.query_type is QueryType.LABEL_TABLE)
    fractions = WINDOW_FRACTIONS if has_loads else ()
    return TableReference(
        table=table.index,
        row_count=len(sampler.times),
        expected_counts=_estimate_window_counts(sampler, np.array([sampler.cutoff_time])) * np.array(fractions),
        past_log_ratios=np.array([_compute_past_log_ratios(sampler, fraction) for fraction in fractions]),
        columns=columns,
    )


def _list_past_comparisons(sampler: TableSampler, samples: list[RowSample]) -> list[_PastComparison]:
    """Repeat the comparison of rt_drift for earlier fits, each one window before its check."""
    history = samples[0]
    end_time = sampler.cutoff_time
    if not sampler.is_timed:  # only the masks of dates change with time
        earlier = RowSample(history.ids, int(end_time - sampler.window_length))
        return [
            _PastComparison(index, history, history if index else earlier, each) for index, each in enumerate(samples)
        ]
    comparisons = []
    for _ in range(PAST_WINDOW_COUNT):
        windows = sampler.select_windows(end_time)
        end_time = int(min(end_time - sampler.window_length, sampler.times[windows[0].ids[0]] - 1))
        reference = sampler.select_reference(end_time)
        if len(reference.ids) < MIN_WINDOW_ROWS:
            break
        earlier = RowSample(history.ids[history.ids <= reference.ids[-1]], end_time)
        comparisons += [_PastComparison(index, earlier, reference, window) for index, window in enumerate(windows, 1)]
    return comparisons


def _compute_past_distances(values: ColumnValues, comparisons: list[_PastComparison], sample_count: int) -> np.ndarray:
    distances: list[list[np.ndarray]] = [[] for _ in range(sample_count)]
    references: dict[RowSample, tuple[ValueSummary, dict[str, int]]] = {}
    for comparison in comparisons:
        if comparison.reference not in references:
            summary = values.summarize(comparison.reference)
            older = values.summarize(comparison.history).categories if values.is_categorical else {}
            references[comparison.reference] = (summary, older | summary.categories)
        reference, known = references[comparison.reference]
        distance, _ = compute_distances(reference, values.summarize(comparison.current), known)
        distances[comparison.sample_index].append(distance)
    return np.array([np.quantile(each or np.zeros((1, len(Change))), PAST_DISTANCE_QUANTILE, 0) for each in distances])


def _count_rows(sampler: TableSampler, end_times: np.ndarray, window_count: float) -> np.ndarray:
    start_times = end_times - int(window_count * sampler.window_length)
    return sampler.times.searchsorted(end_times, "right") - sampler.times.searchsorted(start_times, "right")


def _estimate_window_counts(sampler: TableSampler, end_times: np.ndarray) -> np.ndarray:
    """Return the mean number of rows in a window of the reference period before each of `end_times`."""
    history_window_counts = (end_times - float(sampler.times[0])) / sampler.window_length
    return _count_rows(sampler, end_times, REFERENCE_WINDOW_COUNT) / history_window_counts.clip(
        1, REFERENCE_WINDOW_COUNT
    )


def _compute_past_log_ratios(sampler: TableSampler, window_fraction: float) -> np.ndarray:
    """[2]: a high quantile of the deficit and of the surplus of earlier windows."""
    window_length = int(sampler.window_length)
    end_times = sampler.cutoff_time - np.arange(PAST_COUNT_WINDOW_COUNT) * int(window_fraction * window_length)
    end_times = end_times[end_times - 2 * window_length >= sampler.times[0]]
    if not len(end_times):
        return np.zeros(2)
    expected_counts = window_fraction * _estimate_window_counts(sampler, end_times - window_length)
    log_ratios = compute_log_ratios(_count_rows(sampler, end_times, window_fraction), expected_counts)
    # The fit has seen its own last window, so a refit accepts that state.
    return np.maximum(np.quantile(log_ratios, PAST_COUNT_QUANTILE, 0), log_ratios[0])
