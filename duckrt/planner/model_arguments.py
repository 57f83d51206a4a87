"""Parses the arguments that select the model and configure its contexts."""

from duckrt.common.model_options import REQUIRES_RTJ_REASON, RTJ_ARGUMENTS, ModelOptions
from duckrt.planner.arguments import Arguments
from duckrt.tasks.query import PredictionQuery, TaskType


def parse_model_options(arguments: Arguments, query: PredictionQuery) -> ModelOptions:
    defaults = ModelOptions()
    if query.task_type is not TaskType.REGRESSION:
        arguments.reject(("level",), f"on a {query.task_type} target")
    model = arguments.get_text("model") or defaults.model
    if model == defaults.model and not arguments.get_value("fitted"):
        arguments.reject(RTJ_ARGUMENTS, REQUIRES_RTJ_REASON)
    return ModelOptions(
        model=model,
        head=arguments.get_choice("head") or defaults.head,
        cells=arguments.get_integer("cells"),
        seed=arguments.get_integer("seed") or defaults.seed,
        device=arguments.get_text("device"),
        level=arguments.get_fraction("level") or defaults.level,
        precision=arguments.get_choice("precision") or defaults.precision,
        local_cells=arguments.get_integer("local_cells") or defaults.local_cells,
        width=arguments.get_integer("width") or defaults.width,
        recency=arguments.get_boolean("recency") is not False,
        samples=arguments.get_integer("samples") or defaults.samples,
        rtj_arguments=tuple(filter(arguments.is_explicit, RTJ_ARGUMENTS)),
    )
