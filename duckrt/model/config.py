"""The hyperparameters of a model and their representation in config.json. Imports no torch."""

import json
from dataclasses import dataclass
from typing import Any, Literal

from duckrt.common.errors import DuckrtError

FORMAT_VERSION = 2
FORMAT_KEY = "duckrt_format"
DEFAULT_EMBEDDER = "sentence-transformers/all-MiniLM-L12-v2"
CELL_STYLES = ("rt-j", "evidence")
PRECISIONS = ("auto", "float32", "bfloat16", "int8")
SIZE_FIELDS = ("num_blocks", "d_model", "d_text", "num_heads", "d_ff")

# Below this d_model, matrix products are too small to gain from reduced precision or from an accelerator.
LARGE_MODEL_WIDTH = 256

# Key in the "model" object of config.json -> field of ModelConfig. The keys are the stored format and never change.
MODEL_KEYS = {
    "num_blocks": "num_blocks",
    "d_model": "d_model",
    "d_text": "d_text",
    "num_heads": "num_heads",
    "d_ff": "d_ff",
    "cell_style": "cell_style",
    "value_width": "value_width",
    "number_outputs": "number_outputs",
    "roles": "roles",
    "shortcut": "shortcut",
    "booleans": "booleans",
    "cells": "cells",
}
# The keys that format 2 added. The default of each field gives the behaviour of format 1.
FORMAT_2_KEYS = {
    "final_d_ff": "final_d_ff",
    "min_column_cells": "min_column_cells",
    "feature_cells": "feature_cells",
    "history": "reads_history",
    "names": "reads_names",
}
TOP_LEVEL_KEYS = (FORMAT_KEY, "embedder", "d_text", "model", "checkpoint_file")

_MINIMUM_VALUES = {
    **dict.fromkeys((*SIZE_FIELDS, "value_width", "number_outputs", "cells", "min_column_cells"), 1),
    **dict.fromkeys(("roles", "shortcut", "final_d_ff", "feature_cells"), 0),
}


@dataclass(frozen=True)
class ModelConfig:
    """The defaults describe the published RT-J."""

    num_blocks: int = 12
    d_model: int = 512
    d_text: int = 384
    num_heads: int = 8
    d_ff: int = 2048
    embedder: str = DEFAULT_EMBEDDER
    cell_style: Literal["rt-j", "evidence"] = "rt-j"
    value_width: int = 1  # channels in the value of a number, datetime or boolean cell
    number_outputs: int = 1  # outputs of the number decoder, such as quantiles
    roles: int = 0  # size of the role embedding table
    shortcut: int = 0  # if not 0, the role of the cell whose value is added to its context's final state
    booleans: bool = False  # whether booleans have their own encoder and decoder, or are treated as numbers
    cells: int = 1024  # the default context size; the published 8,192 takes 30 seconds for each row on a CPU
    final_d_ff: int = 0  # if not 0, the d_ff of the last block, whose feed-forward layer runs on few cells
    min_column_cells: int = 1  # the cells of a column with fewer in their context skip `col` attention
    feature_cells: int = 9  # the number of features that have an evidence cell
    reads_history: bool = False  # whether history cells replace the label cells of a series
    reads_names: bool = True  # whether names are embedded

    def __post_init__(self) -> None:
        for name, minimum in _MINIMUM_VALUES.items():
            value = getattr(self, name)
            if type(value) is not int or value < minimum:
                raise ValueError(f"{name} must be an integer of at least {minimum}, not {value!r}")
        if self.d_model % self.num_heads:
            raise ValueError(f"d_model {self.d_model} is not a multiple of num_heads {self.num_heads}")
        if self.cell_style not in CELL_STYLES:
            raise ValueError(f"cell_style must be one of {CELL_STYLES}, not {self.cell_style!r}")
        for name in ("reads_history", "reads_names"):
            if not isinstance(getattr(self, name), bool):
                raise ValueError(f"{name.removeprefix('reads_')} must be true or false, not {getattr(self, name)!r}")
        if not isinstance(self.embedder, str):
            raise ValueError(f"embedder must be a string, not {self.embedder!r}")

    @property
    def is_large(self) -> bool:
        return self.d_model >= LARGE_MODEL_WIDTH


def config_to_json(config: ModelConfig) -> str:
    """Serialize in the published layout, extended with a format version and duckrt's own keys.

    The format is the earliest that can hold `config`.
    """
    is_format_1 = all(getattr(config, name) == getattr(ModelConfig, name) for name in FORMAT_2_KEYS.values())
    keys = MODEL_KEYS if is_format_1 else MODEL_KEYS | FORMAT_2_KEYS
    document = {
        FORMAT_KEY: 1 if is_format_1 else FORMAT_VERSION,
        "embedder": config.embedder,
        "d_text": config.d_text,
        "model": {key: getattr(config, field_name) for key, field_name in keys.items()},
    }
    return json.dumps(document, indent=2) + "\n"


def config_from_json(text: str | bytes, model_name: str) -> ModelConfig:
    """Parse a config.json of duckrt or of a published checkpoint. `model_name` is used in error messages."""
    document = _parse_document(text, model_name)
    # Published configs also hold training settings, so only duckrt's own format is checked for unknown keys.
    if FORMAT_KEY in document:
        _reject_unknown_keys(document, model_name)

    values = {**document, **document.get("model", {})}
    arguments = {field_name: values[key] for key, field_name in _get_keys(document).items() if key in values}
    try:
        if missing_fields := [name for name in SIZE_FIELDS if name not in arguments]:
            raise ValueError(f"it lacks {', '.join(missing_fields)}")
        return ModelConfig(embedder=_get_embedder(values), **arguments)
    except ValueError as error:
        raise DuckrtError(
            f"The config.json of model '{model_name}' does not describe a Relational Transformer: {error}. "
            "Use 'base', 'stanford-star/rt-j', or a model that duckrt saved."
        ) from error


def _parse_document(text: str | bytes, model_name: str) -> dict[str, Any]:
    try:
        document = json.loads(text)
        version = document.get(FORMAT_KEY, FORMAT_VERSION)
        if version > FORMAT_VERSION:
            raise DuckrtError(
                f"Model '{model_name}' was saved in format {version}, and this duckrt reads up to format "
                f"{FORMAT_VERSION}. Upgrade duckrt."
            )
        if not isinstance(document.get("model", {}), dict):
            raise TypeError("'model' is not an object")
    except (ValueError, TypeError, AttributeError) as error:
        raise DuckrtError(
            f"The config.json of model '{model_name}' is corrupt. Download or save the model again."
        ) from error
    return document


def _get_keys(document: dict[str, Any]) -> dict[str, str]:
    return MODEL_KEYS | FORMAT_2_KEYS if document.get(FORMAT_KEY, 1) > 1 else MODEL_KEYS


def _reject_unknown_keys(document: dict[str, Any], model_name: str) -> None:
    """An ignored key would load the weights with a default value, and silently change the predictions."""
    unknown_keys = [key for key in document if key not in TOP_LEVEL_KEYS]
    unknown_keys += [f"model.{key}" for key in document.get("model", {}) if key not in _get_keys(document)]
    if unknown_keys:
        raise DuckrtError(
            f"The config.json of model '{model_name}' has the unknown key {unknown_keys[0]!r}. "
            "Correct or remove the key, or upgrade duckrt if a later version saved the model."
        )


def _get_embedder(values: dict[str, Any]) -> Any:
    embedder = values.get("embedder", values.get("embedding_model", DEFAULT_EMBEDDER))
    # Published configs omit the organization, as sentence-transformers allows.
    if isinstance(embedder, str) and "/" not in embedder and "\\" not in embedder:
        return f"sentence-transformers/{embedder}"
    return embedder
