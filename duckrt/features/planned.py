"""Features of the events whose planned date lies ahead, such as a promotion that starts in the forecast window."""

from dataclasses import replace

from duckrt.features.specs import ColumnExpression, FeatureSource, FeatureSpec, Statistic
from duckrt.graph.join_paths import JoinPaths
from duckrt.graph.nodes import Graph
from duckrt.graph.profile import ColumnKind, DatabaseProfile
from duckrt.schema.availability import is_planned_date

MAX_PLANNED_DATES = 3  # of one table
MAX_SUMMED_COLUMNS = 4


def list_planned_specs(graph: Graph, profile: DatabaseProfile, paths: JoinPaths, step: int) -> list[FeatureSpec]:
    """List the candidates for forecast window `step`, and for the one before it, whose plans may still be running."""
    specs = []
    for path in paths.event_paths:
        table = path.get_end_table(graph.schema, graph.target_table)
        kinds = {
            table.get_column_by_index(index): column.kind
            for index, column in profile.tables[table.index].columns.items()
        }
        numbers = [column for column, kind in kinds.items() if kind == ColumnKind.NUMBER and not column.available_at]
        for date in list(filter(is_planned_date, kinds))[:MAX_PLANNED_DATES]:
            count = FeatureSpec(FeatureSource.EVENTS, path, Statistic.PLANNED, step, planned_column=date.index)
            for window in (step, step - 1):
                specs.append(replace(count, window=window))
                specs.append(replace(count, window=window, statistic=Statistic.PLANNED_AFTER))
            for column in numbers[:MAX_SUMMED_COLUMNS]:
                specs.append(replace(count, expression=ColumnExpression(table.index, column.index)))
    return specs
