"""Runs the leak checks, and excludes what they find from the schema.

Exact checks, which chance cannot pass, read all rows. Statistical checks read only the rows up to the anchor. So on
data with no leak, a row after the anchor cannot change the result.
"""

from collections.abc import Iterator

import numpy as np

from duckrt.common.parallel import flat_map_parallel, map_parallel
from duckrt.leakage.activity_checks import check_overwritten_status
from duckrt.leakage.aggregate_checks import check_approximate_aggregate, check_exact_aggregate, find_source_leak
from duckrt.leakage.agreed_amounts import equals_first_event, is_agreed_amount
from duckrt.leakage.candidates import LeakCandidate, LeakValueType, iter_child_candidates, iter_entity_candidates
from duckrt.leakage.event_history import EventHistory
from duckrt.leakage.findings import LeakFinding, apply_findings
from duckrt.leakage.flag_checks import check_event_flag
from duckrt.leakage.label_checks import LabelSource, find_columns_written_with_label
from duckrt.leakage.last_event_checks import check_last_event_date, check_last_event_function
from duckrt.leakage.outcome_checks import find_outcome_columns
from duckrt.leakage.overwrite_checks import find_overwritten_columns
from duckrt.leakage.sampling import ChildRows, EntitySample
from duckrt.leakage.saved_predictions import find_saved_predictions
from duckrt.leakage.statistical_tests import MIN_ROW_COUNT
from duckrt.schema.inference import list_physical_tables
from duckrt.schema.model import Schema, Table
from duckrt.schema.raw_tables import RawTables

MAX_EVENT_STREAMS = 16  # that the columns of one table are compared with
# A column that may aggregate rows two links away
MAX_NEGATIVE_RATIO = 0.1  # of negative to positive values
MIN_AGGREGATE_CARDINALITY = 7


def drop_saved_predictions(schema: Schema, required_tables: set[Table]) -> None:
    """Must run before links are verified, so that a table of scores is not mistaken for the table that it scores."""
    findings = [finding for table in list_physical_tables(schema) for finding in find_saved_predictions(schema, table)]
    apply_findings(schema, findings, required_tables)


def drop_leaks(schema: Schema, raw_tables: RawTables, required_tables: set[Table]) -> None:
    """Exclude leaky tables and columns from `schema`. `required_tables` can only lose columns."""
    if not any(table.time_column for table in schema.tables):
        return
    checks = [_find_event_leaks(schema, raw_tables, table) for table in schema.tables if schema.get_links_to(table)]
    checks += [find_overwritten_columns(schema, raw_tables, table) for table in list_physical_tables(schema)]
    with np.errstate(all="ignore"):
        findings: list[LeakFinding] = flat_map_parallel(list, checks)  # each is a generator
    apply_findings(schema, findings, required_tables)


def drop_label_leaks(schema: Schema, raw_tables: RawTables, required_tables: set[Table], source: LabelSource) -> None:
    """Exclude from `schema` the tables and columns that are written together with the labels of `source`."""
    with np.errstate(all="ignore"):
        findings = find_columns_written_with_label(schema, raw_tables, source)
    apply_findings(schema, findings, required_tables)


def _find_event_leaks(schema: Schema, raw_tables: RawTables, table: Table) -> Iterator[LeakFinding]:
    """Find the columns that were computed from later events of the entities in `table`."""
    sample = EntitySample(schema, raw_tables, table)
    links = schema.get_links_to(table) if len(sample) >= MIN_ROW_COUNT else []
    children = map_parallel(sample.fetch_child_rows, links)
    candidates = list(iter_entity_candidates(sample))
    for rows in children:
        candidates += iter_child_candidates(sample, rows)
    candidates = [candidate for candidate in candidates if candidate.cardinality > 1]

    streams = _select_event_streams(sample, children, candidates)
    raw_tables.workspace.drop_table(sample.table_name)
    histories = [entry for rows in streams for entry in _iter_histories(rows, raw_tables.cutoff_time)]

    def check_history(history: EventHistory, ends_at_anchor: bool) -> list[tuple[LeakCandidate, str | None]]:
        raw_tables.workspace.check_cancelled()
        return [(candidate, _check_candidate(candidate, history, ends_at_anchor)) for candidate in candidates]

    reasons: dict[LeakCandidate, str] = {}
    for candidate, reason in flat_map_parallel(lambda entry: check_history(*entry), histories):
        if reason:
            reasons.setdefault(candidate, reason)

    visible_histories = [history for history, ends_at_anchor in histories if ends_at_anchor]
    for history in visible_histories:
        if history.table.time_column and len(history.rows.links) == 1:
            yield from find_outcome_columns(schema, history, visible_histories)
    if direct_leaks := list(reasons):
        for candidate in candidates:
            source = None if candidate in reasons else find_source_leak(candidate, direct_leaks)
            if source and source.column and not equals_first_event(candidate, visible_histories):
                source_name = source.table.format_columns(source.column)
                reasons[candidate] = f"is a function of {source_name}, which depends on later rows"
    for candidate, reason in reasons.items():
        yield LeakFinding(candidate.table, candidate.column, reason, candidate.in_mart)


def _select_event_streams(
    sample: EntitySample, children: list[ChildRows], candidates: list[LeakCandidate]
) -> list[ChildRows]:
    """Return the largest timed `children`, then timed grandchildren if a candidate may aggregate them."""
    streams = sorted((rows for rows in children if rows.is_timed), key=lambda rows: -len(rows.time))
    streams = streams[:MAX_EVENT_STREAMS]
    median_time = min((np.median(rows.time) for rows in streams), default=-np.inf)
    if not any(_may_aggregate_grandchildren(candidate, median_time) for candidate in candidates):
        return streams
    paths = [
        (*rows.links, link)
        for rows in children
        if len(rows.time) and rows.table is not sample.table
        for link in sample.schema.get_links_to(rows.table)
        if link.child not in (sample.table, rows.table) and (rows.is_timed or link.child.time_column)
    ]
    grandchildren = map_parallel(lambda path: sample.fetch_child_rows(*path), paths[: MAX_EVENT_STREAMS - len(streams)])
    return streams + [rows for rows in grandchildren if rows.is_timed]


def _may_aggregate_grandchildren(candidate: LeakCandidate, median_time: float) -> bool:
    """Test whether `candidate` justifies loading rows two links away: a recent date, or a possible count or sum."""
    if candidate.value_type is LeakValueType.DATE:
        return bool((candidate.values > median_time).any())
    is_signed = (candidate.values < 0).sum() > MAX_NEGATIVE_RATIO * (candidate.values > 0).sum()
    return candidate.is_quantity and candidate.cardinality >= MIN_AGGREGATE_CARDINALITY and not is_signed


def _iter_histories(rows: ChildRows, cutoff_time: int | None) -> Iterator[tuple[EventHistory, bool]]:
    """Yield (history, ends_at_anchor): first of all events, if any is after `cutoff_time`, then of those up to it."""
    if cutoff_time is not None and rows.time.max() > cutoff_time:
        full_history = EventHistory(rows, None)
        if len(full_history.entity_indices):
            yield full_history, False
    visible_history = EventHistory(rows, cutoff_time)
    if len(visible_history.entity_indices):
        yield visible_history, True


def _check_candidate(candidate: LeakCandidate, history: EventHistory, ends_at_anchor: bool) -> str | None:
    """Return why `candidate` leaks the events in `history`, or None."""
    if candidate.child_rows is history.rows and (candidate.in_mart or candidate.column is None):
        return None
    # A timestamped snapshot may aggregate the events that precede it.
    is_snapshot = candidate.in_mart and candidate.table.time_column not in (None, candidate.column)
    event_time = history.first_time if is_snapshot else history.last_time
    has_later_event = event_time > candidate.visible_at[history.entity_indices]
    if not has_later_event.any():
        return None
    mask = has_later_event & (history.distinct_time_count > 1) & ~np.isnan(candidate.get_aligned_values(history))
    if candidate.value_type is LeakValueType.DATE:
        return check_last_event_date(candidate, history, mask)

    if mask.sum() >= MIN_ROW_COUNT:
        reason = None if candidate.value_type is LeakValueType.LINK else check_exact_aggregate(candidate, history, mask)
        if not reason and ends_at_anchor:
            reason = check_approximate_aggregate(candidate, history, mask)
        if reason and not is_agreed_amount(candidate, history):
            return reason
        if reason := check_last_event_function(candidate, history, mask):
            return reason
        reason = check_overwritten_status(candidate, history, ends_at_anchor)
        if reason and not is_agreed_amount(candidate, history):  # a loan's term also says when its payments stop
            return reason
    return check_event_flag(candidate, history)
