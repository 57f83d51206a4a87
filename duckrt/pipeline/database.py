"""The first stage of a call: from the transferred tables to a verified schema and its graph."""

from dataclasses import dataclass

from duckrt.common.timestamps import MAX_TIMESTAMP
from duckrt.common.workspace import Workspace
from duckrt.features.shared_buckets import SharedEventBuckets
from duckrt.graph.assumptions import CounterfactualGraph
from duckrt.graph.nodes import Graph
from duckrt.model.config import ModelConfig
from duckrt.model.sources import read_config
from duckrt.pipeline import partial_transfer
from duckrt.pipeline.execution import ExecutionContext
from duckrt.pipeline.graph_building import build_graph
from duckrt.pipeline.schema_resolution import resolve_schema
from duckrt.pipeline.stored_model import open_stored_model
from duckrt.planner.plan import CallPlan
from duckrt.schema.model import Schema
from duckrt.serialization.stored_model import StoredModel
from duckrt.tasks.missing_values import detect_missing_pattern
from duckrt.tasks.query import PredictionQuery
from duckrt.tasks.task import Task


@dataclass(frozen=True)
class PreparedDatabase:
    """The inputs that all the tasks of one call share."""

    plan: CallPlan  # with `fitted`, its options are those of the stored model
    query: PredictionQuery
    schema: Schema
    workspace: Workspace
    now: int
    graph: Graph  # read by labels and fits
    query_graph: Graph  # read by query rows: `graph`, with the values that `assume` sets
    model_config: ModelConfig
    stored_model: StoredModel | None
    first_task: Task | None  # set if a partial transfer or fine-tuning has already computed this task's labels
    shared_buckets: SharedEventBuckets | None  # set if the call has several anchors or folds


def prepare_database(execution: ExecutionContext) -> PreparedDatabase:
    if execution.plan.model_table:
        # A stored model supplies the schema and the options, so nothing is inferred.
        stored_model, plan = open_stored_model(execution.plan, execution.workspace)
        database = build_database(execution, plan, stored_model)
        if plan.function.checks_inputs:
            stored_model.check_inputs(database.graph, database.query, database.now, execution.plan.model_table.name)
        return database
    resolve_schema(execution)
    return build_database(execution, execution.plan, None)


def build_database(execution: ExecutionContext, plan: CallPlan, stored_model: StoredModel | None) -> PreparedDatabase:
    """Build the graph for `plan`, whose schema must be resolved."""
    query = plan.query
    assert query
    if stored_model is None:
        execution.workspace.access.check_model_access(plan.options.model)
    elif weights_reference := stored_model.metadata.weights_reference:
        execution.workspace.access.check_model_access(weights_reference.name)
    first_task = None
    if stored_model and plan.transfer.deferred_tables:
        first_task = partial_transfer.prepare_partial_task(execution, plan, stored_model)
    graph = first_task.graph if first_task else build_graph(plan, execution.workspace)
    if not stored_model:
        query.missing_pattern = detect_missing_pattern(query, graph, execution.session["now"])
    assumptions = plan.parameters.assumptions
    config = stored_model.metadata.config if stored_model else read_config(plan.options.model, query.checkpoint_task)
    return PreparedDatabase(
        plan=plan,
        query=query,
        schema=plan.schema,
        workspace=execution.workspace,
        now=execution.session["now"],
        graph=graph,
        query_graph=CounterfactualGraph(graph, assumptions) if assumptions else graph,
        model_config=config,
        stored_model=stored_model,
        first_task=first_task,
        shared_buckets=_create_shared_buckets(plan, query),
    )


def _create_shared_buckets(plan: CallPlan, query: PredictionQuery) -> SharedEventBuckets | None:
    """A call at one anchor reads each path's events too few times to gain from sharing them."""
    has_several_folds = plan.function.accepts_argument("folds") and plan.parameters.folds != 1
    if len(query.anchors) > 1 or has_several_folds:
        return SharedEventBuckets(max(query.anchors, default=MAX_TIMESTAMP - 1))
    return None
