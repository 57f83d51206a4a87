"""Feature specifications, and the enumeration of the candidate features of a target table."""

from dataclasses import dataclass
from enum import StrEnum
from itertools import zip_longest

from duckrt.common.cycles import YEAR
from duckrt.common.timestamps import MICROS_PER_DAY
from duckrt.graph.join_paths import JoinPath, JoinPaths
from duckrt.graph.profile import ColumnKind, DatabaseProfile
from duckrt.schema.model import Column, Schema, Table

NO_LINK = -1

UNBOUNDED_WINDOW = 0.0
COUNT_WINDOWS = (0.25, 1.0, 3.0, 12.0, UNBOUNDED_WINDOW)
LABEL_WINDOWS = (1.0, 2.0, 4.0, 8.0, 16.0, 64.0, UNBOUNDED_WINDOW)
UNTIMED_LABEL_WINDOWS = (16.0, UNBOUNDED_WINDOW)
RECENT_LABEL_COUNT = 8
TREND_SHORT_WINDOW = 3.0
TREND_LONG_WINDOW = 12.0

# Expressions for one event path. The paths of a wide schema share MAX_EVENT_FEATURES.
MIN_EXPRESSIONS_PER_PATH = 4
MAX_EXPRESSIONS_PER_PATH = 24
MAX_EVENT_FEATURES = 800
MAX_OWN_EXPRESSIONS = 300
# An event table with this few expressions is a junction table, so its parents' columns get the full limit.
MAX_JUNCTION_EXPRESSIONS = 2
MAX_INDICATOR_DEPTH = 1  # ancestors beyond this many links get no indicators of single values


# The values of these three enums are written into stored models.
class FeatureSource(StrEnum):
    OWN = "own"  # a column of the row or of an ancestor
    EVENTS = "events"  # an aggregate over descendant rows
    LABELS = "labels"  # an aggregate over earlier labels
    CALENDAR = "calendar"  # a part of the row's timestamp


class Statistic(StrEnum):
    VALUE = "value"
    AGE = "age"
    COUNT = "count"
    RECENCY = "recency"
    TENURE = "tenure"
    SPAN = "span"  # from the first event to the last
    RATE = "rate"
    OVERDUE = "overdue"
    TREND = "trend"
    MEAN = "mean"
    SUM = "sum"
    LAST = "last"
    MEDIAN = "median"
    MINIMUM = "lowest"
    MAXIMUM = "highest"
    STD = "spread"
    DECAYED_MEAN = "fading"
    YEAR_AGO = "year ago"
    HOUR = "hour"
    WEEKDAY = "weekday"
    MONTH = "month"
    LEAD_TIME = "lead time"
    # For these two, `window` numbers the forecast windows from 1, and 0 is the window that ends at the anchor.
    PLANNED = "planned"  # the count, or an expression's sum, of the events that are planned for the window
    PLANNED_AFTER = "planned after"  # the count of those that are planned for after it


class Transform(StrEnum):
    VALUE = "value"
    EQUALS = "equals"
    LENGTH = "length"
    FILLED = "filled"  # IS NOT NULL
    AGE = "age"
    CATEGORY = "category"
    WORDS = "words"


TEXT_TRANSFORMS = (Transform.CATEGORY, Transform.WORDS)
INDICATOR_TRANSFORMS = (Transform.EQUALS, Transform.FILLED)

_NUMERIC_TRANSFORMS = {ColumnKind.NUMBER: Transform.VALUE, ColumnKind.TEXT: Transform.LENGTH}
_OWN_TRANSFORMS = {
    ColumnKind.CATEGORY: Transform.CATEGORY,
    ColumnKind.TEXT: Transform.WORDS,
    ColumnKind.DATE: Transform.AGE,
}
_LAST_ROW_TRANSFORMS = {ColumnKind.CATEGORY: Transform.CATEGORY, ColumnKind.DATE: Transform.AGE}

_TIMING_STATISTICS = (Statistic.RECENCY, Statistic.TENURE, Statistic.RATE, Statistic.OVERDUE, Statistic.TREND)
_RECENT_LABEL_STATISTICS = (
    Statistic.MEDIAN,
    Statistic.MINIMUM,
    Statistic.MAXIMUM,
    Statistic.STD,
    Statistic.DECAYED_MEAN,
)
_CALENDAR_PERIODS = {Statistic.HOUR: MICROS_PER_DAY, Statistic.WEEKDAY: 7 * MICROS_PER_DAY, Statistic.MONTH: YEAR}

# (statistic, window)
_TIMED_AGGREGATES = (
    (Statistic.MEAN, 1.0),
    (Statistic.MEAN, 3.0),
    (Statistic.MEAN, 12.0),
    (Statistic.MEAN, UNBOUNDED_WINDOW),
    (Statistic.LAST, UNBOUNDED_WINDOW),
    (Statistic.SUM, 3.0),
    (Statistic.SUM, 12.0),
)
_TIMED_VALUE_AGGREGATES = (*_TIMED_AGGREGATES, (Statistic.SUM, 1.0))
_PARENT_AGGREGATES = ((Statistic.MEAN, 3.0), (Statistic.MEAN, UNBOUNDED_WINDOW), (Statistic.LAST, UNBOUNDED_WINDOW))
_UNTIMED_AGGREGATES = ((Statistic.MEAN, UNBOUNDED_WINDOW), (Statistic.SUM, UNBOUNDED_WINDOW))


@dataclass(frozen=True)
class ColumnExpression:
    """A number or a string for each row at the end of a join path."""

    table: int
    column: int
    transform: Transform = Transform.VALUE
    equals: float | str | None = None  # the operand of Transform.EQUALS
    via_link: int = NO_LINK  # the link to the parent that holds the column, if the row itself does not

    def get_column(self, schema: Schema) -> Column:
        return schema.tables[self.table].get_column_by_index(self.column)


@dataclass(frozen=True)
class FeatureSpec:
    source: FeatureSource
    path: JoinPath
    statistic: Statistic | str  # a plain string only from `from_description`
    window: float = UNBOUNDED_WINDOW  # in time units for events, and a row count for labels
    expression: ColumnExpression | None = None
    planned_column: int | None = None  # the index of the planned date that places events in `window`
    activity_links: tuple[int, ...] = ()  # if set, the events of all these links from the end of `path` together

    @classmethod
    def from_description(cls, path: JoinPath, description: str) -> "FeatureSpec":
        """Name a feature that the caller computes itself. Format 1 stores it under the calendar source."""
        return cls(FeatureSource.CALENDAR, path, description)

    @property
    def is_text(self) -> bool:
        """Whether the values are strings, which need a fitted encoder."""
        return self.expression is not None and self.expression.transform in TEXT_TRANSFORMS


def _list_numeric_expressions(
    schema: Schema, profile: DatabaseProfile, table: Table, via_link: int = NO_LINK
) -> list[ColumnExpression]:
    """Every column's first expression precedes any column's second, so that truncation affects columns evenly."""
    table_profile = profile.tables[table.index]
    by_column = []
    for index, column in table_profile.columns.items():
        expressions = []
        if transform := _NUMERIC_TRANSFORMS.get(column.kind):
            expressions.append(ColumnExpression(table.index, index, transform, via_link=via_link))
        for value in column.frequent_values:
            expressions.append(ColumnExpression(table.index, index, Transform.EQUALS, value, via_link))
        by_column.append(expressions)
    for link_index in table_profile.optional_links:
        index = schema.links[link_index].columns[0].index
        by_column.append([ColumnExpression(table.index, index, Transform.FILLED, via_link=via_link)])
    return [expression for same_rank in zip_longest(*by_column) for expression in same_rank if expression]


def _list_own_specs(schema: Schema, profile: DatabaseProfile, path: JoinPath, table: Table) -> list[FeatureSpec]:
    expressions = _list_numeric_expressions(schema, profile, table)
    if len(path.parent_links) > MAX_INDICATOR_DEPTH:
        expressions = [expression for expression in expressions if expression.transform != Transform.EQUALS]
    for index, column in profile.tables[table.index].columns.items():
        if transform := _OWN_TRANSFORMS.get(column.kind):
            expressions.insert(0, ColumnExpression(table.index, index, transform))
    specs = [
        FeatureSpec(FeatureSource.OWN, path, Statistic.VALUE, expression=expression)
        for expression in expressions[:MAX_OWN_EXPRESSIONS]
    ]
    if table.time_column or table.derived_from:
        specs.append(FeatureSpec(FeatureSource.OWN, path, Statistic.AGE))
    return specs


def _list_event_expressions(
    schema: Schema, profile: DatabaseProfile, path: JoinPath, table: Table, limit: int
) -> list[ColumnExpression]:
    """The expressions of the event table, then those of its parents outside `path`."""
    expressions = _list_numeric_expressions(schema, profile, table)[:limit]
    parent_limit = limit // 4 if len(expressions) > MAX_JUNCTION_EXPRESSIONS else limit
    ancestor_table = schema.links[path.child_links[0]].parent
    for link in schema.get_links_from(table):
        if link.index != path.child_links[-1] and link.parent is not ancestor_table:
            expressions += _list_numeric_expressions(schema, profile, link.parent, link.index)[:parent_limit]
    return expressions[: limit + limit // 3 if len(path.child_links) == 1 else limit // 2]


def _get_aggregates(expression: ColumnExpression, is_timed: bool) -> tuple[tuple[Statistic, float], ...]:
    if not is_timed:
        return _UNTIMED_AGGREGATES
    if expression.via_link != NO_LINK:
        return _PARENT_AGGREGATES
    return _TIMED_VALUE_AGGREGATES if expression.transform == Transform.VALUE else _TIMED_AGGREGATES


def _list_event_specs(
    schema: Schema, profile: DatabaseProfile, path: JoinPath, table: Table, is_timed: bool, limit: int
) -> list[FeatureSpec]:
    source = FeatureSource.EVENTS
    count_windows = COUNT_WINDOWS if is_timed else (UNBOUNDED_WINDOW,)
    specs = [FeatureSpec(source, path, Statistic.COUNT, window) for window in count_windows]
    if is_timed:
        specs += [FeatureSpec(source, path, statistic) for statistic in _TIMING_STATISTICS]
    for expression in _list_event_expressions(schema, profile, path, table, limit):
        for statistic, window in _get_aggregates(expression, is_timed):
            specs.append(FeatureSpec(source, path, statistic, window, expression))
    if is_timed:
        last_row_expressions = [
            ColumnExpression(table.index, index, _LAST_ROW_TRANSFORMS[column.kind])
            for index, column in profile.tables[table.index].columns.items()
            if column.kind in _LAST_ROW_TRANSFORMS
        ]
        for expression in last_row_expressions[: limit // 4]:
            specs.append(FeatureSpec(source, path, Statistic.LAST, UNBOUNDED_WINDOW, expression))
    return specs


def _list_label_specs(path: JoinPath, profile: DatabaseProfile, is_timed: bool) -> list[FeatureSpec]:
    source = FeatureSource.LABELS
    if path.parent_links and not path.child_links:
        return [FeatureSpec(source, path, Statistic.MEAN, 1.0)]
    if not is_timed:
        return [FeatureSpec(source, path, Statistic.MEAN, window) for window in UNTIMED_LABEL_WINDOWS]
    specs = [FeatureSpec(source, path, Statistic.MEAN, window) for window in LABEL_WINDOWS]
    specs += [FeatureSpec(source, path, statistic, float(RECENT_LABEL_COUNT)) for statistic in _RECENT_LABEL_STATISTICS]
    specs.append(FeatureSpec(source, path, Statistic.RECENCY))
    if profile.time_unit < YEAR / 2:
        specs.append(FeatureSpec(source, path, Statistic.YEAR_AGO))
    return specs


def list_feature_specs(
    schema: Schema,
    target_table: Table,
    profile: DatabaseProfile,
    paths: JoinPaths,
    timed_tables: set[Table],
    label_span: float,
    horizon: float | None,
) -> list[FeatureSpec]:
    """List the candidate features. `label_span` is the time between the first training row and the last."""
    specs = []
    for path in paths.label_paths:
        specs += _list_label_specs(path, profile, label_span > 0)
    for path in paths.ancestor_paths:
        specs += _list_own_specs(schema, profile, path, path.get_ancestor_table(schema, target_table))
    budget_per_path = MAX_EVENT_FEATURES // (len(_TIMED_AGGREGATES) * max(len(paths.event_paths), 1))
    limit = max(MIN_EXPRESSIONS_PER_PATH, min(MAX_EXPRESSIONS_PER_PATH, budget_per_path))
    for path in paths.event_paths:
        table = path.get_end_table(schema, target_table)
        specs += _list_event_specs(schema, profile, path, table, table in timed_tables, limit)
    for statistic, period in _CALENDAR_PERIODS.items():
        # Seasonality can be distinguished from a trend only after two periods.
        if label_span > 2 * period and (period > horizon if horizon else target_table.time_column):
            specs.append(FeatureSpec(FeatureSource.CALENDAR, JoinPath(), statistic))
    return specs


def get_feature_source(spec: FeatureSpec, schema: Schema, target_table: Table) -> tuple[Table, str | None]:
    """Return the table and the name of the column that `spec` reads."""
    if spec.expression:
        table = schema.tables[spec.expression.table]
        return table, table.get_column_by_index(spec.expression.column).name
    table = spec.path.get_end_table(schema, target_table)
    if spec.planned_column is not None:
        return table, table.get_column_by_index(spec.planned_column).name
    reads_time = spec.source != FeatureSource.LABELS and not spec.activity_links
    return table, table.time_column.name if table.time_column and reads_time else None
