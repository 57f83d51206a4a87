"""SQL for column expressions, event times and label histories, and the fixed point in which values are summed."""

from dataclasses import dataclass

import numpy as np

from duckrt.common.sql_text import format_double, quote_literal
from duckrt.common.timestamps import MAX_TIMESTAMP
from duckrt.features.specs import ColumnExpression, Transform
from duckrt.graph.join_paths import JoinPath, build_path_join_sql
from duckrt.graph.nodes import build_folded_text_sql, build_value_sql
from duckrt.graph.profile import DatabaseProfile
from duckrt.schema.model import Schema

# Values are summed in fixed point, so that sums do not depend on row order or thread count.
FIXED_POINT_RESOLUTION = 2.0**16
MAX_FIXED_POINT_VALUE = 2.0**36


@dataclass(frozen=True)
class EventTimeSql:
    """The times of the event `e`. Events for which either is NULL are not aggregated."""

    visible_at_sql: str
    window_time_sql: str | None = None  # the time that places it in windows, if that is not `visible_at_sql`
    window_edges: np.ndarray | None = None  # the bucket edges of `window_time_sql`

    @classmethod
    def from_availability(cls, date_sql: str) -> "EventTimeSql":
        """Return the time of the cells of `e` that are masked until `date_sql`."""
        return cls(f"coalesce(CASE WHEN {date_sql} < e.visible_at THEN e.visible_at END, {date_sql}, {MAX_TIMESTAMP})")


def build_expression_sql(schema: Schema, expression: ColumnExpression, alias: str) -> str:
    column = expression.get_column(schema)
    value = build_value_sql(column, alias)
    match expression.transform:
        case Transform.EQUALS if isinstance(expression.equals, str):
            # With no CASE or coalesce around it, DuckDB folds a text once for all its expressions.
            folded = build_folded_text_sql(column, alias)
            return f"({folded} IS NOT DISTINCT FROM {quote_literal(expression.equals)})::INTEGER"
        case Transform.EQUALS:
            return f"({value} IS NOT DISTINCT FROM {format_double(float(expression.equals or 0.0))})::INTEGER"
        case Transform.FILLED:
            return f"({alias}.{column.field} IS NOT NULL)::INTEGER"
        case Transform.LENGTH:
            return f"length({value})"
        case Transform.CATEGORY:
            return f"{value}::VARCHAR"
        case _:
            return value


def get_fixed_point_step(profile: DatabaseProfile, expression: ColumnExpression) -> float:
    """Return the power of two that one fixed-point unit of `expression` represents."""
    if expression.transform != Transform.VALUE:
        return 1.0
    scale = profile.get_column(expression.table, expression.column).scale
    magnitude = max(scale.unit, abs(scale.center) / 1024)
    return float(2.0 ** np.round(np.log2(magnitude)) / FIXED_POINT_RESOLUTION)


def to_fixed_point(values: np.ndarray, step: float) -> np.ndarray:
    """Return the nearest whole number of `step`s to each of `values`, as floats, up to MAX_FIXED_POINT_VALUE."""
    scaled = values * (1 / step)
    scaled += 0.5
    return np.clip(np.floor(scaled, scaled), -MAX_FIXED_POINT_VALUE, MAX_FIXED_POINT_VALUE, scaled)


def build_label_history_sql(schema: Schema, label_table: str, path: JoinPath, label_count: int) -> str:
    """Select (key, time, label) of the first `label_count` labels, for `ancestors(ancestor_id, base_key)`."""
    join = build_path_join_sql(schema, path, label_table)
    ancestor_id = join.ancestor_id_sql
    visible_at = join.build_visible_at_sql("e.label_available_at")
    return (
        f"SELECT base_key + e.id AS key, e.time, e.label FROM {join.from_sql} "
        f"JOIN ancestors ON ancestors.ancestor_id = {ancestor_id} "
        f"WHERE e.id < {label_count} AND {visible_at} <= greatest(e.label_available_at, e.time)"
    )
