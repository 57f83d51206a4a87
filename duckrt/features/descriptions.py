"""English descriptions of features. They are result values of rt_explain and rt_context."""

from os.path import commonprefix

from duckrt.common.timestamps import format_duration
from duckrt.features.specs import (
    INDICATOR_TRANSFORMS,
    TREND_LONG_WINDOW,
    TREND_SHORT_WINDOW,
    UNBOUNDED_WINDOW,
    ColumnExpression,
    FeatureSource,
    FeatureSpec,
    Statistic,
    Transform,
    get_feature_source,
)
from duckrt.graph.join_paths import JoinPath
from duckrt.schema.model import Link, Schema, Table
from duckrt.schema.naming import get_table_stem, singularize, split_identifier

_CALENDAR_DESCRIPTIONS: dict[str, str] = {
    Statistic.HOUR: "hour of the day",
    Statistic.WEEKDAY: "day of the week (Monday is 1)",
    Statistic.MONTH: "month of the year",
    Statistic.LEAD_TIME: "number of earlier steps with no event",
}


def singularize_identifier(name: str) -> str:
    """Return `name` with its last word in the singular, in its own letter case: PdM_error for PdM_errors."""
    last_word = "".join(split_identifier(name)[-1:])
    singular = singularize(last_word)
    if singular == last_word or not name.lower().endswith(last_word):
        return name
    shared_length = len(commonprefix([last_word, singular]))
    ending = singular[shared_length:]
    return name[: len(name) - len(last_word) + shared_length] + (ending.upper() if name[-1].isupper() else ending)


def _format_singular_noun(table: Table) -> str:
    if table.name != table.name.lower():  # capitals do not always start a word, as in PdM_errors
        return singularize_identifier(table.name)
    return " ".join(get_table_stem(table)) or f"{table.name} row"


def _format_plural_noun(table: Table) -> str:
    is_plural = singularize(table.name.lower()) != table.name.lower()
    return table.name if is_plural else f"{table.name} rows"


def find_distinguishing_link(path: JoinPath, schema: Schema, ancestor_table: Table) -> Link | None:
    """Return the first child link of `path`, if there are several between the same tables."""
    if not path.child_links:
        return None
    first_link = schema.links[path.child_links[0]]
    link_count = sum(link.child is first_link.child for link in schema.get_links_to(ancestor_table))
    return first_link if link_count > 1 else None


def _describe_scope(path: JoinPath, schema: Schema, target_table: Table) -> str:
    """The suffix that names the shared ancestor, and the link if there are several between the same tables."""
    if not path.child_links:
        return ""
    ancestor_table = path.get_ancestor_table(schema, target_table)
    scope = f" of the same {_format_singular_noun(ancestor_table)}" if path.parent_links else ""
    if link := find_distinguishing_link(path, schema, ancestor_table):
        scope += f" (by {link.name})"
    return scope


def _describe_expression(expression: ColumnExpression | None, column_name: str) -> str:
    if expression is None:
        return column_name
    operand = f"{expression.equals:g}" if isinstance(expression.equals, float) else f"'{expression.equals}'"
    descriptions = {
        Transform.EQUALS: f"{column_name} = {operand}",
        Transform.LENGTH: f"length of {column_name}",
        Transform.FILLED: f"{column_name} is set",
        Transform.AGE: f"days since {column_name}",
    }
    return descriptions.get(expression.transform, column_name)


def _describe_label_feature(spec: FeatureSpec, scope: str) -> str:
    if spec.window == 1:
        is_parent_label = spec.path.parent_links and not spec.path.child_links
        return "its parent's value" if is_parent_label else f"the last known value{scope}"
    if spec.statistic == Statistic.RECENCY:
        return f"days since the last known value{scope}"
    if spec.statistic == Statistic.YEAR_AGO:
        return f"the value a year earlier{scope}"
    statistic = "recent mean" if spec.statistic == Statistic.DECAYED_MEAN else spec.statistic
    labels = "all known values" if spec.window == UNBOUNDED_WINDOW else f"the last {spec.window:.0f} known values"
    return f"{statistic} of {labels}{scope}"


def _describe_period(spec: FeatureSpec, time_unit: float) -> str:
    return "" if spec.window == UNBOUNDED_WINDOW else f" in the last {format_duration(spec.window * time_unit)}"


def _describe_event_feature(spec: FeatureSpec, event_table: Table, expression: str, time_unit: float) -> str:
    row = _format_singular_noun(event_table)
    rows = _format_plural_noun(event_table)
    period = _describe_period(spec, time_unit)
    short_window = format_duration(TREND_SHORT_WINDOW * time_unit)
    long_window = format_duration(TREND_LONG_WINDOW * time_unit)
    is_indicator = spec.expression is not None and spec.expression.transform in INDICATOR_TRANSFORMS
    mean_prefix = f"share of {rows} with" if is_indicator else "average"
    sum_prefix = f"number of {rows} with" if is_indicator else "total"
    descriptions: dict[str, str] = {
        Statistic.COUNT: f"number of {rows}{period}",
        Statistic.RECENCY: f"days since the last {row}",
        Statistic.TENURE: f"days since the first {row}",
        Statistic.RATE: f"{rows} per {format_duration(time_unit)}",
        Statistic.OVERDUE: f"time since the last {row}, as a multiple of the usual gap",
        Statistic.TREND: f"share of the {rows} of the last {long_window} that came in the last {short_window}",
        Statistic.LAST: f"latest {expression}",
        Statistic.MEAN: f"{mean_prefix} {expression}{period}",
        Statistic.SUM: f"{sum_prefix} {expression}{period}",
    }
    return descriptions[spec.statistic]


def _describe_activity_feature(spec: FeatureSpec, schema: Schema, time_unit: float) -> str:
    tables = ", ".join(dict.fromkeys(schema.links[index].child.name for index in spec.activity_links))
    descriptions: dict[str, str] = {
        Statistic.COUNT: f"typical number of rows{_describe_period(spec, time_unit)}",
        Statistic.RECENCY: "days since the last row",
        Statistic.TENURE: "days since the first row",
        Statistic.SPAN: "days from the first row to the last",
    }
    return f"{descriptions[spec.statistic]}, across {tables}"


def describe_planned_period(spec: FeatureSpec, time_unit: float) -> str:
    end = format_duration(max(spec.window, 1) * time_unit)
    if spec.statistic == Statistic.PLANNED_AFTER:
        return f"more than {end} ahead" if spec.window else "still ahead"
    if spec.window <= 1:
        return f"in the {'next' if spec.window else 'last'} {end}"
    return f"{format_duration((spec.window - 1) * time_unit)} to {end} ahead"


def _describe_planned_feature(spec: FeatureSpec, event_table: Table, expression: str, time_unit: float) -> str:
    assert spec.planned_column is not None
    date = event_table.get_column_by_index(spec.planned_column).name
    quantity = f"total {expression} of" if spec.expression else "number of"
    return f"{quantity} {_format_plural_noun(event_table)} with {date} {describe_planned_period(spec, time_unit)}"


def describe_feature(spec: FeatureSpec, schema: Schema, target_table: Table, time_unit: float) -> str:
    if spec.source == FeatureSource.CALENDAR:
        return _CALENDAR_DESCRIPTIONS.get(spec.statistic, spec.statistic)
    if spec.activity_links:
        return _describe_activity_feature(spec, schema, time_unit)
    scope = _describe_scope(spec.path, schema, target_table)
    if spec.source == FeatureSource.LABELS:
        return _describe_label_feature(spec, scope)
    table, column_name = get_feature_source(spec, schema, target_table)
    expression = _describe_expression(spec.expression, f"{table.name}.{column_name}")
    if spec.source == FeatureSource.OWN:
        return expression if spec.expression else f"days since {expression if column_name else 'the first row'}"
    if spec.planned_column is not None:
        return _describe_planned_feature(spec, table, expression, time_unit) + scope
    return _describe_event_feature(spec, spec.path.get_end_table(schema, target_table), expression, time_unit) + scope
