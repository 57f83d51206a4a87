"""Creates the tasks of a call: one for each anchor, and for each forecast step that needs its own fit."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import product

from duckrt.common.errors import DuckrtError
from duckrt.common.parallel import Result, map_parallel
from duckrt.encoding.encoder import get_encoder_class
from duckrt.pipeline.database import PreparedDatabase
from duckrt.serialization.stored_fits import FitKey
from duckrt.tasks.forecast import ForecastTask, build_is_defined_query
from duckrt.tasks.labeled import LabeledTask
from duckrt.tasks.query import PredictionQuery, QueryType, TaskType
from duckrt.tasks.survival import SurvivalTask
from duckrt.tasks.task import Task


def create_task(
    database: PreparedDatabase, anchor: int | None, step: int = 1, query: PredictionQuery | None = None
) -> Task:
    """`query` defaults to the call's query."""
    query = query or database.query
    seed = database.plan.options.seed
    if query.task_type is TaskType.SURVIVAL:
        return SurvivalTask(query, database.graph, seed, anchor, database.now)
    if query.query_type is QueryType.FORECAST:
        return _enable_series(database, ForecastTask(query, database.graph, seed, anchor, database.now, step))
    return LabeledTask(query, database.graph, seed, anchor, database.now)


def uses_series_model(database: PreparedDatabase) -> bool:
    """Test whether one task predicts all the steps of the call's forecast."""
    plan = database.plan
    if not (database.query.has_series and plan.function.accepts_argument("model")):
        return False
    is_supported = plan.options.head == "auto" and get_encoder_class(database.model_config).has_feature_cells
    if not is_supported and "known_ahead" in plan.argument_sources.explicit:
        raise DuckrtError(
            "`known_ahead` has no effect with head := 'none' or with RT-J. Remove it, or those arguments."
        )
    # Format 1 stores one fit for each step.
    return is_supported and not (database.stored_model and database.stored_model.has_fit(FitKey(step=2)))


def _enable_series(database: PreparedDatabase, task: Task) -> Task:
    if isinstance(task, ForecastTask) and uses_series_model(database):
        task.enable_series(database.now)
    return task


def create_is_defined_task(database: PreparedDatabase, task: Task) -> Task:
    """Return the binary task that predicts whether the target of `task` is not NULL."""
    return create_task(database, task.requested_anchor, task.step, build_is_defined_query(task.query))


def iter_tasks(database: PreparedDatabase) -> Iterator[Task]:
    """Yield the tasks in order of anchor, then of step."""
    return (create() for create in _list_task_factories(database))


def map_tasks(function: Callable[[Task], Result], database: PreparedDatabase) -> list[Result]:
    """Create the tasks of `iter_tasks` and apply `function` to them, in parallel."""
    return map_parallel(lambda create: function(create()), _list_task_factories(database))


def _list_task_factories(database: PreparedDatabase) -> list[Callable[[], Task]]:
    query = database.query
    steps = [1] if query.task_type is TaskType.SURVIVAL or uses_series_model(database) else query.step_numbers
    factories: list[Callable[[], Task]] = [
        partial(create_task, database, anchor, step) for anchor, step in product(query.requested_anchors, steps)
    ]
    if database.first_task:
        factories[0] = partial(_enable_series, database, database.first_task)
    return factories
