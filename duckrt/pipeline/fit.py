"""The stages of rt_fit: the metadata of a stored model, and its estimators."""

from dataclasses import replace

from duckrt.common.parallel import flat_map_parallel, map_parallel, run_parallel
from duckrt.heads.backbone import Backbone
from duckrt.pipeline.database import PreparedDatabase, build_database
from duckrt.pipeline.estimators import build_fit_key, fit_split
from duckrt.pipeline.execution import ExecutionContext
from duckrt.pipeline.schema_resolution import resolve_schema
from duckrt.pipeline.task_factory import create_is_defined_task
from duckrt.serialization.fingerprint import compute_fingerprint
from duckrt.serialization.stored_fits import ModelMetadata, StoredFit
from duckrt.serialization.stored_schema import StoredSchema
from duckrt.tasks.label_tables import TaskLabels
from duckrt.tasks.task import QueryGroup, Task, TrainingSplit


def prepare_fit(execution: ExecutionContext) -> tuple[PreparedDatabase, ModelMetadata]:
    """Run the stages of `prepare_database`, and record the state that a call with `fitted` restores in their place."""
    plan = execution.plan
    assert plan.query
    # That call compares the fingerprint of the unresolved query, and applies the schema before it builds the graph.
    fingerprint = compute_fingerprint(plan.query)
    stored_schema = StoredSchema.from_schema(resolve_schema(execution))
    database = build_database(execution, plan, None)
    options = replace(plan.options, device=None)
    metadata = ModelMetadata(fingerprint, stored_schema, options, database.model_config, plan.parameters.k)
    return database, replace(
        metadata, missing_pattern=database.query.missing_pattern, updates_open_rows=True, anchors_open_rows=True
    )


def fit_task(database: PreparedDatabase, task: Task, backbone: Backbone | None) -> list[StoredFit]:
    """Fit the estimators of `task`, and those for `probability_defined` if its target may be NULL."""
    if not task.query.may_be_null:
        return _fit_distinct_splits(database, task, backbone)
    fits, is_defined_fits = run_parallel(
        lambda: _fit_distinct_splits(database, task, backbone),
        lambda: _fit_distinct_splits(database, create_is_defined_task(database, task), backbone),
    )
    return fits + is_defined_fits


def _fit_distinct_splits(database: PreparedDatabase, task: Task, backbone: Backbone | None) -> list[StoredFit]:
    """Fit the splits of rt_predict, so that its predictions are reproducible, and then one for later rows."""

    def fit_stored_split(labels: TaskLabels, split: TrainingSplit) -> StoredFit:
        estimator = fit_split(database, task, labels, split, backbone)
        return StoredFit(build_fit_key(database, task, labels), task.get_stored_cutoff_time(split), estimator)

    def fit_group(group: QueryGroup) -> list[StoredFit]:
        with group as (labels, query_rows):
            return map_parallel(lambda build: fit_stored_split(labels, build()), task.list_splits(labels, query_rows))

    fits = flat_map_parallel(fit_group, task.list_query_groups()) if database.plan.fits_depend_on_rows else []
    labels = task.load_labels()
    final_split = task.build_final_split(labels)
    final_identity = (build_fit_key(database, task, labels), task.get_stored_cutoff_time(final_split))
    if all((fit.key, fit.cutoff_time) != final_identity for fit in fits):
        fits.append(fit_stored_split(labels, final_split))
    task.drop_labels()
    return fits
