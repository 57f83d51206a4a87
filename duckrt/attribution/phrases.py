"""The statement that a reason makes about each kind of feature and cell."""

from dataclasses import dataclass, replace

from duckrt.attribution.names import format_column_noun, format_row_noun, format_rows_noun, get_column_comment
from duckrt.attribution.sentences import Phrase, ValueFormat
from duckrt.common.timestamps import format_duration
from duckrt.features.descriptions import describe_planned_period, find_distinguishing_link
from duckrt.features.specs import (
    INDICATOR_TRANSFORMS,
    NO_LINK,
    TREND_LONG_WINDOW,
    TREND_SHORT_WINDOW,
    UNBOUNDED_WINDOW,
    ColumnExpression,
    FeatureSource,
    FeatureSpec,
    Statistic,
    Transform,
)
from duckrt.graph.join_paths import JoinPath
from duckrt.graph.profile import ColumnKind, DatabaseProfile
from duckrt.schema.model import Column, Schema, Table
from duckrt.schema.types import NUMERIC_FAMILIES, TypeFamily
from duckrt.tasks.query import PredictionQuery

_LABEL_STATISTIC_NAMES: dict[str, str] = {
    Statistic.MEAN: "average",
    Statistic.DECAYED_MEAN: "recent average",
    Statistic.STD: "relative spread",
}


@dataclass
class PhraseBuilder:
    query: PredictionQuery
    schema: Schema
    profile: DatabaseProfile
    has_binary_labels: bool

    def build_cell_phrase(self, table: Table, column: Column, is_own: bool) -> Phrase:
        value_format = self._get_cell_format(table, column)
        if not is_own:
            subject = f"The {format_column_noun(column)} of one of the related {format_rows_noun(table)}"
            return Phrase.from_subject(subject, value_format)
        return Phrase.from_subject(self._format_own_column(table, column), value_format)

    def build_feature_phrase(self, spec: FeatureSpec) -> Phrase:
        """`spec` is not a part of the date."""
        if spec.statistic == Statistic.LEAD_TIME:
            return Phrase.from_subject("The number of periods between now and this step")
        table = spec.path.get_end_table(self.schema, self.query.target_table)
        if spec.source == FeatureSource.LABELS:
            return self._build_label_phrase(spec)
        if spec.source == FeatureSource.OWN:
            return self._build_own_phrase(table, spec.expression)
        row = format_row_noun(table) + self._format_scope(spec.path)
        rows = format_rows_noun(table) + self._format_scope(spec.path)
        period = self._format_period(spec, table)
        if spec.expression is None:
            return self._build_timing_phrase(spec, row, rows, period)
        if spec.statistic == Statistic.LAST:
            return self._build_last_event_phrase(spec.expression, row, rows)
        return self._build_aggregate_phrase(spec, spec.expression, row, rows, period)

    def _get_cell_format(self, table: Table, column: Column) -> ValueFormat:
        profile = self.profile.tables[table.index].columns.get(column.index)
        if column.family in NUMERIC_FAMILIES and profile and profile.kind == ColumnKind.NUMBER:
            return ValueFormat.NUMBER
        return ValueFormat.TEXT if column.family is TypeFamily.TEXT else ValueFormat.VERBATIM

    def _format_own_column(self, table: Table, column: Column) -> str:
        if table is self.query.target_table and (comment := get_column_comment(column)):
            return comment
        return f"The {format_row_noun(table)}'s {format_column_noun(column)}"

    def _format_scope(self, path: JoinPath) -> str:
        ancestor_table = path.get_ancestor_table(self.schema, self.query.target_table)
        scope = f" of the same {format_row_noun(ancestor_table)}" if path.parent_links else ""
        link = find_distinguishing_link(path, self.schema, ancestor_table)
        return f"{scope} (by {', '.join(map(format_column_noun, link.columns))})" if link else scope

    def _format_period(self, spec: FeatureSpec, table: Table) -> str:
        time_unit = self.profile.time_unit
        if spec.planned_column is not None:
            date = format_column_noun(table.get_column_by_index(spec.planned_column))
            return f" with {date} {describe_planned_period(spec, time_unit)}"
        if spec.window == UNBOUNDED_WINDOW:
            return ""
        return f" in the last {format_duration(spec.window * time_unit).removeprefix('1 ')}"

    def _format_expression(self, expression: ColumnExpression) -> str:
        """A noun for the quantity, or for an indicator, the object of "has"."""
        column = expression.get_column(self.schema)
        noun = format_column_noun(column)
        if expression.via_link != NO_LINK:
            noun = f"{format_row_noun(self.schema.tables[expression.table])} {noun}"
        if expression.transform == Transform.EQUALS:
            operand = expression.equals
            if not isinstance(operand, str):
                return f"{noun} {operand:.12g}"
            spellings = self.profile.tables[expression.table].columns[expression.column].spellings
            return f"{noun} '{spellings.get(operand, operand)}'"
        nouns = {Transform.LENGTH: f"length of {noun}", Transform.FILLED: f"a value in {noun}"}
        return nouns.get(expression.transform, noun)

    def _build_own_phrase(self, table: Table, expression: ColumnExpression | None) -> Phrase:
        row = f"The {format_row_noun(table)}"
        if expression is None and table.time_column is None:
            return Phrase(f"{row} first appeared ", " ago", ValueFormat.DAYS, {None: f"{row} is unknown"})
        column = expression.get_column(self.schema) if expression else table.time_column
        assert column
        if expression is None or expression.transform == Transform.AGE:
            return _build_age_phrase(self._format_own_column(table, column))
        if expression.transform == Transform.FILLED:
            return _build_indicator_phrase(row, self._format_expression(expression), f"{row} is unknown")
        if expression.transform == Transform.LENGTH:
            return replace(Phrase.from_subject(self._format_own_column(table, column)), suffix=" characters long")
        return self.build_cell_phrase(table, column, is_own=True)

    def _build_timing_phrase(self, spec: FeatureSpec, row: str, rows: str, period: str) -> Phrase:
        time_unit = self.profile.time_unit
        no_rows: dict[str | None, str] = {None: f"No {rows}{period}"}
        match spec.statistic:
            case Statistic.RECENCY:
                recent = Phrase(f"The last {row} was ", " ago", ValueFormat.DAYS)
                return Phrase(f"No {rows} for ", "", ValueFormat.DAYS, no_rows, below_typical=recent)
            case Statistic.TENURE:
                return Phrase(f"The first {row} was ", " ago", ValueFormat.DAYS, no_rows)
            case Statistic.RATE:
                return Phrase("About ", f" {rows} per {format_duration(time_unit)}", statements=no_rows)
            case Statistic.OVERDUE:
                return Phrase(f"The time since the last {row} is ", " times the usual gap", statements=no_rows)
            case Statistic.TREND:
                long_period = f"the last {format_duration(TREND_LONG_WINDOW * time_unit)}"
                suffix = f" of the {rows} of {long_period} came in the last "
                suffix += format_duration(TREND_SHORT_WINDOW * time_unit)
                return Phrase("", suffix, ValueFormat.FRACTION, {None: f"No {rows} in {long_period}"})
        return _build_count_phrase(row + period, rows + period)

    def _build_last_event_phrase(self, expression: ColumnExpression, row: str, rows: str) -> Phrase:
        noun = self._format_expression(expression)
        if expression.transform in INDICATOR_TRANSFORMS:
            return _build_indicator_phrase(f"The latest {row}", noun, f"No {rows} with {noun}")
        subject = f"The {noun} of the latest {row}"
        if expression.transform == Transform.AGE:
            return _build_age_phrase(subject)
        is_text = expression.transform == Transform.CATEGORY
        return Phrase.from_subject(subject, ValueFormat.TEXT if is_text else ValueFormat.NUMBER)

    def _build_aggregate_phrase(
        self, spec: FeatureSpec, expression: ColumnExpression, row: str, rows: str, period: str
    ) -> Phrase:
        noun = self._format_expression(expression)
        is_mean = spec.statistic == Statistic.MEAN
        if expression.transform not in INDICATOR_TRANSFORMS:
            return Phrase.from_subject(f"The {'average' if is_mean else 'total'} {noun} of {rows}{period}")
        count_phrase = _build_count_phrase(f"{row} with {noun}{period}", f"{rows} with {noun}{period}")
        if not is_mean:
            return count_phrase
        return Phrase("", f" of {rows}{period} have {noun}", ValueFormat.FRACTION, {None: count_phrase.statements["0"]})

    def _build_label_phrase(self, spec: FeatureSpec) -> Phrase:
        is_own = self.query.forecast and not spec.path.parent_links and not spec.path.child_links
        scope = "" if is_own else self._format_scope(spec.path)
        label = "outcome" if self.query.forecast else f"known {self.query.target_name} value"
        unknown: dict[str | None, str] = {None: f"No earlier {label}{scope}"}
        if spec.statistic == Statistic.RECENCY:
            return Phrase(f"The last {label}{scope} was ", " ago", ValueFormat.DAYS, unknown)
        if spec.window == 1 or spec.statistic == Statistic.YEAR_AGO:
            subject = f"The last {label}{scope}" if spec.window == 1 else f"The {label}{scope} a year earlier"
            if not self.has_binary_labels:
                return Phrase(f"{subject} was ", statements=unknown)
            statements = unknown | {"0": f"{subject} was false", "1": f"{subject} was true"}
            return Phrase(f"{subject} averaged ", "", ValueFormat.INDICATOR, statements)
        count = "all earlier" if spec.window == UNBOUNDED_WINDOW else f"the last {spec.window:.0f}"
        labels = f"{count} {label}s{scope}"
        if self.has_binary_labels and spec.statistic == Statistic.MEAN:
            return Phrase("", f" of {labels} were true", ValueFormat.FRACTION, unknown)
        statistic = _LABEL_STATISTIC_NAMES.get(spec.statistic, spec.statistic)
        return Phrase(f"The {statistic} of {labels} is ", statements=unknown)


def _build_count_phrase(row: str, rows: str) -> Phrase:
    return Phrase("", f" {rows}", statements={None: f"No {rows}", "0": f"No {rows}", "1": f"1 {row}"})


def _build_age_phrase(subject: str) -> Phrase:
    return Phrase(f"{subject} was ", " ago", ValueFormat.DAYS, {None: f"{subject} is unknown"})


def _build_indicator_phrase(subject: str, predicate: str, if_missing: str) -> Phrase:
    statements = {None: if_missing, "true": f"{subject} has {predicate}", "false": f"{subject} lacks {predicate}"}
    return Phrase("", "", ValueFormat.INDICATOR, statements)
