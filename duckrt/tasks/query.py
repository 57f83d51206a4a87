"""The parsed arguments that say what to predict. Only names and types have been checked, not the data."""

from dataclasses import dataclass, field
from enum import StrEnum

from duckrt.common.sql_settings import SqlSettings
from duckrt.common.timestamps import Interval
from duckrt.schema.model import Column, Link, Provenance, Table
from duckrt.schema.types import DATETIME_FAMILIES, get_type_family
from duckrt.tasks.expressions import AggregateExpression

DECISION_PROBABILITY = 0.5  # a binary prediction is true from this probability
TARGET_EXCLUSION = Provenance("given", "the target")


class QueryType(StrEnum):
    """Where the labels come from."""

    FORECAST = "forecast"  # an aggregate over the events in a future window
    FILL_IN = "fill-in"  # a column of the target table that is NULL in some rows
    LABEL_TABLE = "label table"  # a table of (entity, time, label) rows that the user has computed


class TaskType(StrEnum):
    BINARY = "binary"
    REGRESSION = "regression"
    MULTICLASS = "multiclass"
    RANKING = "ranking"
    SURVIVAL = "survival"


class MissingPattern(StrEnum):
    """What the NULLs of a fill-in mean. The values are written into stored models."""

    NEWEST = "newest"  # not known yet, so each row is read as it was created
    SCATTERED = "scattered"  # lost, whatever the row's age, so each row is read with all its events
    PENDING = "pending"  # an end time that has not come by the end of the data


@dataclass(frozen=True)
class RowExpression:
    """An expression over one row of the target table. The caller's own statement evaluates it."""

    sql: str
    type: str
    columns: tuple[Column, ...] = ()  # that it reads
    masked_sql: str | None = None  # `sql` with sentinel dates as NULL, if it reads a date


@dataclass(frozen=True)
class KnownAhead:
    """Plans or a calendar, whose rows may be read for the forecast window."""

    table: Table
    columns: tuple[Column, ...]  # empty for the whole table


@dataclass
class PredictionQuery:
    target_table: Table
    target_text: str  # the `column` argument
    query_type: QueryType
    task_type: TaskType
    label_type: str
    target_name: str  # the name that the model reads
    forecast: AggregateExpression | None = None  # the target of a forecast
    label: RowExpression | None = None  # the target of the other query types
    label_link: Link | None = None  # set if the target is a foreign key, or a list of them
    horizon: Interval | None = None
    anchors: list[int] = field(default_factory=list)
    anchor_column: Column | None = None
    row_filter: str | None = None  # the `rows` argument, an SQL predicate
    active_window: Interval | None = None
    among: AggregateExpression | None = None
    via: list[Link] = field(default_factory=list)
    is_via_explicit: bool = True  # false for a default from a variable, which is ignored where it does not apply
    steps: int | None = None
    known_at: RowExpression | None = None
    new_rows: Table | None = None
    known_ahead: list[KnownAhead] = field(default_factory=list)
    settings: SqlSettings = field(default_factory=dict)  # the non-default settings that its expressions depend on
    new_row_filter: str | None = None  # the conditions of `among` that read no aggregate, as an SQL predicate
    # These are set from the data, or from a stored model.
    updates_open_rows: bool = True  # whether a fill-in's probability is conditional on the row being still open
    anchors_open_rows: bool = True  # whether every open row of a fill-in is predicted as of the end of the data
    missing_pattern: MissingPattern = MissingPattern.NEWEST
    untimed_reference_time: int | None = None  # the time from which ages are measured if no table has times

    @property
    def predicts_time(self) -> bool:
        return self.task_type is TaskType.REGRESSION and get_type_family(self.label_type) in DATETIME_FAMILIES

    @property
    def has_series(self) -> bool:
        """Whether each entity has a series of numeric or binary labels, on windows that all entities share."""
        return (
            self.query_type is QueryType.FORECAST
            and self.task_type in (TaskType.BINARY, TaskType.REGRESSION)
            and not (self.anchor_column or self.predicts_time)
        )

    @property
    def may_be_null(self) -> bool:
        return self.forecast is not None and self.forecast.nullable and self.task_type is not TaskType.RANKING

    @property
    def checkpoint_task(self) -> str:
        """The variant of a checkpoint to load. Each class or item is scored as a binary task."""
        return TaskType.REGRESSION if self.task_type is TaskType.REGRESSION else TaskType.BINARY

    @property
    def requested_anchors(self) -> list[int | None]:
        """`anchors`, or [None] if the call gives none."""
        return [*self.anchors] or [None]

    @property
    def step_numbers(self) -> range:
        return range(1, (self.steps or 1) + 1)

    @property
    def aggregate_expressions(self) -> list[AggregateExpression]:
        return [expression for expression in (self.forecast, self.among) if expression]

    @property
    def aggregated_tables(self) -> list[Table]:
        """The tables that a forecast's target reads."""
        aggregates = self.forecast.aggregates if self.forecast else []
        return [table for aggregate in aggregates for table in aggregate.tables]

    def list_aggregated_columns(self, table: Table) -> list[Column]:
        """Return the columns of `table` that a forecast's target reads."""
        return [column for other, column in (self.forecast.columns if self.forecast else []) if other is table]

    @property
    def required_columns(self) -> list[tuple[Table, Column]]:
        """The columns that labels and populations are computed from. They are transferred despite `exclude`."""
        columns = [column for expression in self.aggregate_expressions for column in expression.columns]
        for expression in filter(None, (self.label, self.known_at)):
            columns += [(self.target_table, column) for column in expression.columns]
        if self.anchor_column:
            columns.append((self.target_table, self.anchor_column))
        return columns
