"""Loads the transformer, and builds the context from which its inputs are encoded."""

from duckrt.encoding.context import EncodingContext
from duckrt.encoding.names import format_cell_name
from duckrt.graph.query_rows import VisibilityRules
from duckrt.heads.backbone import Backbone
from duckrt.pipeline.database import PreparedDatabase
from duckrt.tasks.query import PredictionQuery


def load_backbone(database: PreparedDatabase) -> Backbone:
    """Load the stored model's weights, or else the checkpoint that `model` names."""
    plan = database.plan
    checkpoint_task = database.query.checkpoint_task
    if database.stored_model and plan.model_table:
        return database.stored_model.load_backbone(
            plan.options, checkpoint_task, database.workspace, plan.model_table.name
        )
    return Backbone.load(plan.options, checkpoint_task, database.workspace)


def build_encoding_context(
    database: PreparedDatabase, query: PredictionQuery, visibility: VisibilityRules
) -> EncodingContext:
    options = database.plan.options
    return EncodingContext(
        graph=database.graph,
        visibility=visibility,
        target_name=_format_target_name(query),
        horizon=query.horizon.micros if query.horizon else None,
        max_cells=options.cells or database.model_config.cells,
        options=options,
        config=database.model_config,
        shared_buckets=database.shared_buckets,
    )


def _format_target_name(query: PredictionQuery) -> str:
    """Return the target cell's name. A forecast takes it from the first column or table that it aggregates."""
    if not query.forecast:
        return format_cell_name(query.target_table, query.target_name)
    aggregate = query.forecast.aggregates[0]
    if not aggregate.column_aliases:
        return format_cell_name(aggregate.tables[0], None)
    table, column = next(iter(aggregate.column_aliases.values()))
    return format_cell_name(table, column.name)
