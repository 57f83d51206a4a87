"""Opens the stored model that `fitted` names, and checks that the call matches it."""

from dataclasses import replace

from duckrt.common.errors import DuckrtError
from duckrt.common.model_options import RTJ_ARGUMENTS
from duckrt.common.workspace import Workspace
from duckrt.planner.plan import CallPlan
from duckrt.schema.raw_tables import get_raw_table_name
from duckrt.serialization.fingerprint import check_fingerprint, compute_fingerprint
from duckrt.serialization.hash_check import check_hash_probe
from duckrt.serialization.stored_fits import ModelMetadata
from duckrt.serialization.stored_model import StoredModel

FIT_TIME_OPTIONS = ("model", "head", "cells", "seed", *RTJ_ARGUMENTS)
PREDICT_TIME_OPTIONS = ("level", "device", "precision")


def open_stored_model(plan: CallPlan, workspace: Workspace) -> tuple[StoredModel, CallPlan]:
    """Return the model, and a plan with the model's options. The model's schema is applied to `plan.schema`."""
    assert plan.model_table and plan.query
    model_name = plan.model_table.name
    raw_table = get_raw_table_name(plan.model_table)
    stored_model = StoredModel.from_rows(workspace.fetch_rows(f"FROM {raw_table}"), model_name)
    workspace.drop_table(raw_table)
    metadata = stored_model.metadata
    check_fingerprint(metadata.fingerprint, compute_fingerprint(plan.query), model_name)
    _check_fit_time_options(plan, metadata, model_name)
    has_folds = any(fit.key.fold is not None for fit in stored_model.fits)
    check_hash_probe(metadata.hash_probe, has_folds, workspace, model_name)
    metadata.schema.apply_to(plan.schema, plan.transfer.columns, workspace, model_name)
    plan.query.missing_pattern = metadata.missing_pattern
    plan.query.updates_open_rows = metadata.updates_open_rows
    plan.query.anchors_open_rows = metadata.anchors_open_rows
    plan.query.untimed_reference_time = max((fit.cutoff_time for fit in stored_model.fits), default=None)
    set_arguments = plan.argument_sources.explicit | plan.argument_sources.variables
    overrides = {name: getattr(plan.options, name) for name in set_arguments.intersection(PREDICT_TIME_OPTIONS)}
    k = plan.parameters.k if "k" in set_arguments else metadata.k
    return stored_model, plan.with_options(replace(metadata.options, **overrides), k)


def _check_fit_time_options(plan: CallPlan, metadata: ModelMetadata, model_name: str) -> None:
    for name in plan.argument_sources.explicit.intersection(FIT_TIME_OPTIONS):
        stored_value = getattr(metadata.options, name)
        if stored_value is None:  # only `cells` can be None
            stored_value = metadata.config.cells
        if getattr(plan.options, name) != stored_value:
            raise DuckrtError(
                f"'{model_name}' was fitted with {name} := {stored_value!r}. Remove `{name}`, or fit again."
            )
