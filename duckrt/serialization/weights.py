"""Embeds the transformer's weights in a stored model, or refers to them."""

import hashlib
from dataclasses import dataclass, replace
from pathlib import Path

from duckrt.common.errors import DuckrtError
from duckrt.common.model_options import ModelOptions
from duckrt.common.workspace import Workspace
from duckrt.heads.backbone import Backbone
from duckrt.model.checkpoints import load_model, model_from_bytes, model_to_bytes
from duckrt.model.sources import CheckpointSource, find_checkpoint


@dataclass
class WeightsReference:
    """Weights that are too large to embed: a Hub model's exact revision, or a directory and its digest."""

    name: str
    digest: str | None = None

    def load_backbone(self, options: ModelOptions, task_type: str, workspace: Workspace, model_name: str) -> Backbone:
        if self.digest and self.digest != _compute_digest(find_checkpoint(self.name, task_type)):
            raise DuckrtError(
                f"The weights in '{self.name}' have changed since '{model_name}' was fitted. "
                "Restore them, or fit again."
            )
        return Backbone.load(replace(options, model=self.name), task_type, workspace)


def _compute_digest(source: CheckpointSource) -> str:
    with source.fetch_weights().open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def serialize_weights(model: str, task_type: str) -> WeightsReference | bytes:
    source = find_checkpoint(model, task_type)
    if source.repo:
        # The Hub's cache names a snapshot by its commit.
        return WeightsReference(f"{source.repo}@{source.config_path.parents[1 if source.subfolder else 0].name}")
    if source.read_config().is_large:
        return WeightsReference(str(Path(model).expanduser().resolve()), _compute_digest(source))
    return model_to_bytes(load_model(model, task_type, "cpu", "float32"))


def load_embedded_weights(data: bytes, options: ModelOptions, workspace: Workspace, model_name: str) -> Backbone:
    return Backbone(model_from_bytes(data, options.device, options.precision, model_name), workspace)
