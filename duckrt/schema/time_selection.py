"""Selects each table's time column by testing the candidates against the rows and the verified links.

A wrong choice can leak future rows, so an ambiguous choice is recorded as an error for the user to resolve.
"""

from dataclasses import dataclass
from functools import partial
from itertools import permutations

from duckrt.common.sql_text import build_union_all, join_with_commas
from duckrt.common.timestamps import MICROS_PER_DAY
from duckrt.schema.model import Column, Link, RoleExclusions, Schema, Table
from duckrt.schema.raw_tables import RawTables, build_created_at_sql, build_join_condition_sql, build_visible_at_sql
from duckrt.schema.time_columns import classify_datetime_columns, is_time_inferred, set_inferred_time_column
from duckrt.schema.time_roles import TimeColumnRole
from duckrt.schema.types import TypeFamily

MAX_CANDIDATES = 12
# The fraction of rows in which one column must not be on a later day than another, to count as preceding it.
MIN_PRECEDENCE_FRACTION = 0.95
# An update timestamp with fewer distinct days records bulk loads, not events.
MIN_UPDATE_DAY_COUNT = 3

# The minimum non-NULL fraction of a time column, by its role and the kind of table. An absent role is rejected.
_COMMON_MIN_NON_NULL = {
    TimeColumnRole.OWN_EVENT: 0.2,
    TimeColumnRole.GENERIC: 0.2,
    TimeColumnRole.CREATED: 0.5,
    TimeColumnRole.START: 0.8,
}
_ENTITY_MIN_NON_NULL = {
    **_COMMON_MIN_NON_NULL,
    TimeColumnRole.FIRST: 1.0,
    TimeColumnRole.OTHER: 1.0,
    TimeColumnRole.END: 1.0,
}
_EVENT_MIN_NON_NULL = {
    **_COMMON_MIN_NON_NULL,
    TimeColumnRole.FIRST: 0.98,
    TimeColumnRole.OTHER: 0.8,
    TimeColumnRole.END: 0.98,
    TimeColumnRole.UPDATED: 0.8,
}
_UNLINKED_MIN_NON_NULL = {
    **_COMMON_MIN_NON_NULL,
    TimeColumnRole.FIRST: 0.98,
    TimeColumnRole.OTHER: 0.98,
}

# Limits on the fraction of an entity's child rows that predate the entity.
MAX_EARLY_CHILD_FRACTION = 0.02
MAX_EARLY_CHILD_FRACTION_FOR_START = 0.2
MIN_EARLY_CHILD_FRACTION_FOR_MIGRATION = 0.5


@dataclass(frozen=True)
class _TimeCandidate:
    column: Column
    role: TimeColumnRole
    non_null_fraction: float
    day_count: int  # the approximate number of distinct days


def select_time_columns(schema: Schema, raw_tables: RawTables, exclusions: RoleExclusions) -> None:
    """Set or clear the time column of each table for which it is inferred."""
    selector = _TimeColumnSelector(schema, raw_tables, exclusions)
    # An entity's candidates are tested against the times of its events, so event tables come first.
    for table in sorted(filter(is_time_inferred, schema.tables), key=partial(is_entity_table, schema)):
        selector.select_time_column(table)


def _list_parent_links(schema: Schema, table: Table) -> list[Link]:
    """Return the links from `table`, except its date keys, which count as dates."""
    return [link for link in schema.links if link.child is table and not link.columns[0].time_encoding]


def list_parent_tables(schema: Schema, table: Table) -> list[Table]:
    """Return the other tables that `table` references."""
    return [link.parent for link in _list_parent_links(schema, table) if link.parent is not table]


def is_entity_table(schema: Schema, table: Table) -> bool:
    """Return whether other tables reference `table`, and none of its own parents has a time column."""
    has_children = any(link.child is not table for link in schema.get_links_to(table))
    return has_children and not any(parent.time_column for parent in list_parent_tables(schema, table))


def has_many_rows_per_parent(schema: Schema, table: Table, raw_tables: RawTables) -> bool:
    links = [link for link in _list_parent_links(schema, table) if not link.is_list]
    return not any(raw_tables.is_unique(table, link.columns) for link in links)


def _build_day_sql(column: Column) -> str:
    return f"{build_created_at_sql(column, 't')} // {MICROS_PER_DAY}"


def _record_ambiguity(table: Table, columns: list[Column], is_often_null: bool) -> None:
    alternatives = " or ".join(column.name for column in columns)
    caveat = ", which is often NULL" if is_often_null else ""
    example = table.format_columns(columns[0])
    # Ruling out the only candidate would leave the table without a time.
    alternative = "" if is_often_null else f", or rule one out with 'not {example}'"
    table.error_message = (
        f"The time column of '{table.name}' may be {alternatives}{caveat}, and a wrong choice could leak future rows. "
        f"Specify when its rows were created, like times := ['{example}']{alternative}."
    )
    for column in columns:
        column.note = table.error_message


class _TimeColumnSelector:
    def __init__(self, schema: Schema, raw_tables: RawTables, exclusions: RoleExclusions) -> None:
        self._schema = schema
        self._raw_tables = raw_tables
        self._exclusions = exclusions

    def select_time_column(self, table: Table) -> None:
        candidates = self._profile_candidates(table)
        # All the acceptable candidates that have the best role among acceptable ones.
        accepted: list[_TimeCandidate] = []
        for candidate in candidates:
            if (not accepted or candidate.role == accepted[0].role) and self._is_acceptable(table, candidate):
                accepted.append(candidate)
        column = self._break_tie(table, accepted) if accepted else None
        set_inferred_time_column(table, column)
        if column is None and (ambiguous := self._find_ambiguous(table, candidates, accepted)):
            _record_ambiguity(table, [candidate.column for candidate in ambiguous], is_often_null=not accepted)

    def _is_event_table(self, table: Table) -> bool:
        return bool(list_parent_tables(self._schema, table)) and not is_entity_table(self._schema, table)

    def _profile_candidates(self, table: Table) -> list[_TimeCandidate]:
        """Return up to MAX_CANDIDATES columns with their statistics, ordered by role."""
        roles = classify_datetime_columns(table, self._exclusions)
        columns = [column for column, role in roles.items() if role != TimeColumnRole.INELIGIBLE]
        columns = sorted(columns, key=lambda column: roles[column])[:MAX_CANDIDATES]
        if not columns:
            return []
        statistics_sql = join_with_commas(
            f"count({build_created_at_sql(column, 't')}), approx_count_distinct({_build_day_sql(column)})"
            for column in columns
        )
        row_count, *statistics = self._raw_tables.workspace.fetch_row(
            f"SELECT count(*), {statistics_sql} FROM {self._raw_tables.build_all_rows_sql(table)} t"
        )
        return [
            _TimeCandidate(column, roles[column], non_null_count / row_count if row_count else 1, day_count)
            for column, non_null_count, day_count in zip(columns, statistics[::2], statistics[1::2], strict=True)
        ]

    def _is_acceptable(self, table: Table, candidate: _TimeCandidate) -> bool:
        is_entity = is_entity_table(self._schema, table)
        if is_entity:
            min_fractions = _ENTITY_MIN_NON_NULL
        elif self._is_event_table(table):
            min_fractions = _EVENT_MIN_NON_NULL
        else:
            min_fractions = _UNLINKED_MIN_NON_NULL
        if candidate.role not in min_fractions or candidate.non_null_fraction < min_fractions[candidate.role]:
            return False
        if is_entity:
            return self._is_consistent_with_children(table, candidate)
        if candidate.role == TimeColumnRole.UPDATED:
            return (
                candidate.day_count >= MIN_UPDATE_DAY_COUNT
                and table is not self._raw_tables.source_table
                and has_many_rows_per_parent(self._schema, table, self._raw_tables)
            )
        return True

    def _is_consistent_with_children(self, table: Table, candidate: _TimeCandidate) -> bool:
        """Return whether the child rows of the entity `table` support `candidate` as its creation time."""
        role = candidate.role
        if role <= TimeColumnRole.GENERIC or (role == TimeColumnRole.CREATED and candidate.day_count > 1):
            return True
        early_fraction = self._measure_early_children(table, candidate.column)
        if early_fraction is None:
            # Events with untimed children, such as visits and their pages, have many rows for each parent.
            return role <= TimeColumnRole.FIRST or (
                table is not self._raw_tables.source_table
                and bool(list_parent_tables(self._schema, table))
                and has_many_rows_per_parent(self._schema, table, self._raw_tables)
            )
        if role == TimeColumnRole.CREATED:
            # A creation date that is the same for all rows, and later than their events, is the date of a migration.
            return early_fraction < MIN_EARLY_CHILD_FRACTION_FOR_MIGRATION
        if role == TimeColumnRole.START:
            return early_fraction <= MAX_EARLY_CHILD_FRACTION_FOR_START
        return early_fraction <= MAX_EARLY_CHILD_FRACTION

    def _measure_early_children(self, table: Table, column: Column) -> float | None:
        """Return the fraction of child rows that predate their parent's `column` by over a day, or None if no rows."""
        raw_tables = self._raw_tables
        parent_time_sql = build_created_at_sql(column, "parent")
        selects = []
        for link in self._schema.get_links_to(table):
            if link.child.time_column and link.child is not table:
                child_time_sql = build_visible_at_sql(link.child.time_column, "child")
                selects.append(f"""
                    SELECT {child_time_sql} + {MICROS_PER_DAY} < {parent_time_sql} AS is_early
                    FROM {raw_tables.build_visible_rows_sql(link.child)} child
                    JOIN {raw_tables.build_all_rows_sql(table)} parent
                        ON {build_join_condition_sql(link, "child", "parent")}""")
        if not selects:
            return None
        return raw_tables.workspace.fetch_row(f"SELECT avg(is_early::INTEGER) FROM ({build_union_all(selects)})")[0]

    def _break_tie(self, table: Table, candidates: list[_TimeCandidate]) -> Column | None:
        """Choose among `candidates`, which have the same role, or return None if the choice is ambiguous.

        Columns that agree on the day are equivalent, and a timestamp is then preferred to a date. Of several creation
        times, the earliest is the row's. Of several update timestamps, any will do.
        """
        role = candidates[0].role
        columns = [candidate.column for candidate in candidates]
        if len(columns) == 1:
            return columns[0]
        earliest_columns = self._find_earliest_columns(table, columns)
        if earliest_columns == columns or (earliest_columns and role == TimeColumnRole.CREATED):
            return min(earliest_columns, key=lambda column: (column.family is TypeFamily.DATE, bool(column.exclusion)))
        # `exclude` can settle the choice, unless the remaining date is the earliest and could expose rows too soon.
        included_columns = [column for column in columns if not column.exclusion]
        if len(included_columns) == 1 and included_columns[0] not in earliest_columns:
            return included_columns[0]
        return columns[0] if role == TimeColumnRole.UPDATED else None

    def _find_earliest_columns(self, table: Table, columns: list[Column]) -> list[Column]:
        """Return the `columns` that are, in nearly all rows, on the same day as each of the others or earlier."""
        pairs = list(permutations(columns, 2))
        comparisons_sql = join_with_commas(
            f"avg(({_build_day_sql(column)} <= {_build_day_sql(other)})::INTEGER) >= {MIN_PRECEDENCE_FRACTION}"
            for column, other in pairs
        )
        results = self._raw_tables.workspace.fetch_row(
            f"SELECT {comparisons_sql} FROM {self._raw_tables.build_visible_rows_sql(table)} t"
        )
        later_columns = {column for (column, _), precedes in zip(pairs, results, strict=True) if not precedes}
        return [column for column in columns if column not in later_columns]

    def _find_ambiguous(
        self, table: Table, candidates: list[_TimeCandidate], accepted: list[_TimeCandidate]
    ) -> list[_TimeCandidate]:
        """Return the candidates that the user must choose from, or none if `table` can do without a time column."""
        is_event = self._is_event_table(table)
        if accepted:
            return accepted if is_event or accepted[0].role <= TimeColumnRole.CREATED else []
        plausible = [candidate for candidate in candidates if candidate.role <= TimeColumnRole.OTHER]
        return (
            plausible
            if plausible and is_event and has_many_rows_per_parent(self._schema, table, self._raw_tables)
            else []
        )
