"""Loads and saves models in the safetensors format. torch is imported only when weights are read or written."""

from __future__ import annotations

import json
import threading
from pathlib import Path
from typing import TYPE_CHECKING

from cachetools import LRUCache

from duckrt.common.errors import DuckrtError
from duckrt.common.files import get_file_fingerprint, write_atomically
from duckrt.model.config import ModelConfig, config_from_json, config_to_json
from duckrt.model.sources import CONFIG_FILE, WEIGHTS_FILE, find_checkpoint

if TYPE_CHECKING:
    from torch import Tensor

    from duckrt.model.transformer import RelationalTransformer

MODEL_CACHE_SIZE = 3
CONFIG_METADATA_KEY = "duckrt_config"  # in the metadata of a safetensors file
HEADER_LENGTH_BYTES = 8  # a safetensors file starts with the length of its JSON header

_model_cache: LRUCache[tuple, RelationalTransformer] = LRUCache(MODEL_CACHE_SIZE)
_lock = threading.Lock()


def load_model(
    name: str, task: str = "binary", device: str | None = None, precision: str = "auto"
) -> RelationalTransformer:
    """Load 'base', a directory, or a Hub id with an optional '@revision'.

    The result is cached and shared between callers. To train it, load it in float32 and `copy.deepcopy` it.
    """
    from duckrt.model.devices import select_device
    from duckrt.model.precision import convert_precision, select_precision

    source = find_checkpoint(name, task)
    config = source.read_config()
    torch_device = select_device(device, config)
    precision = select_precision(precision, config, torch_device)
    path = source.fetch_weights()
    with _lock:
        try:
            key = (get_file_fingerprint(path), config, torch_device, precision)
            if key not in _model_cache:
                model = _build_model(path.read_bytes(), config, name)
                _model_cache[key] = convert_precision(model.to(torch_device), precision)
        except OSError as error:
            raise DuckrtError(f"Cannot read '{path}': {error.strerror}. Check its permissions.") from error
        return _model_cache[key]


def save_model(model: RelationalTransformer, directory: str | Path) -> None:
    """Write config.json and model.safetensors, each atomically.

    The weights file holds a copy of the config, so loading detects files from two different saves.
    """
    path = Path(directory).expanduser()
    try:
        write_atomically(path / WEIGHTS_FILE, model_to_bytes(model))
        write_atomically(path / CONFIG_FILE, config_to_json(model.config).encode())
    except OSError as error:
        raise DuckrtError(
            f"Cannot save the model in '{directory}': {error.strerror}. Choose a writable directory."
        ) from error


def model_to_bytes(model: RelationalTransformer) -> bytes:
    """Serialize as one safetensors file, with the config in its metadata."""
    from safetensors.torch import save

    from duckrt.model.linear import Int8Linear

    if any(isinstance(module, Int8Linear) for module in model.modules()):
        raise DuckrtError("An int8 model cannot be saved. Load it with precision 'float32'.")
    tensors = {name: tensor.cpu().contiguous() for name, tensor in model.state_dict().items()}
    return save(tensors, metadata={CONFIG_METADATA_KEY: config_to_json(model.config)})


def model_from_bytes(
    data: bytes, device: str | None = None, precision: str = "auto", model_name: str = "stored model"
) -> RelationalTransformer:
    """Invert `model_to_bytes`. `model_name` is used in error messages."""
    from duckrt.model.devices import select_device
    from duckrt.model.precision import convert_precision, select_precision

    config = _read_embedded_config(data, model_name)
    if config is None:
        raise DuckrtError(f"Model '{model_name}' was not stored by duckrt. Fit the model again.")
    torch_device = select_device(device, config)
    precision = select_precision(precision, config, torch_device)
    return convert_precision(_build_model(data, config, model_name).to(torch_device), precision)


def _build_corrupt_weights_error(model_name: str) -> DuckrtError:
    return DuckrtError(
        f"The weights of model '{model_name}' are truncated or are not safetensors. Download or save the model again."
    )


def _read_embedded_config(data: bytes, model_name: str) -> ModelConfig | None:
    # The safetensors package reads metadata only from a path, so the header is parsed here.
    header_length = int.from_bytes(data[:HEADER_LENGTH_BYTES], "little")
    try:
        header = json.loads(data[HEADER_LENGTH_BYTES : HEADER_LENGTH_BYTES + header_length])
        config_text = (header.get("__metadata__") or {}).get(CONFIG_METADATA_KEY)
    except (ValueError, AttributeError) as error:
        raise _build_corrupt_weights_error(model_name) from error
    return None if config_text is None else config_from_json(config_text, model_name)


def _build_model(data: bytes, config: ModelConfig, model_name: str) -> RelationalTransformer:
    import torch
    from safetensors import SafetensorError
    from safetensors.torch import load

    from duckrt.model.transformer import RelationalTransformer

    try:
        tensors = load(data)
    except SafetensorError as error:
        raise _build_corrupt_weights_error(model_name) from error
    if not config.booleans:  # legacy published files hold untrained boolean tensors
        tensors = {name: tensor for name, tensor in tensors.items() if "boolean" not in name.split(".")}
    # The meta device skips the random initialization, but its first use takes longer than initializing a small model.
    with torch.device("meta" if config.is_large else "cpu"), torch.random.fork_rng(devices=[]):
        model = RelationalTransformer(config)
    mismatch = _find_tensor_mismatch(tensors, model.state_dict()) or _find_config_mismatch(data, config, model_name)
    if mismatch:
        raise DuckrtError(
            f"The weights of model '{model_name}' do not match its {CONFIG_FILE}: {mismatch}. "
            "Use both files from one RT-J, RT-PluRel or duckrt checkpoint."
        )
    model.load_state_dict({name: tensor.float() for name, tensor in tensors.items()}, assign=True)
    return model.eval()


def _find_tensor_mismatch(actual: dict[str, Tensor], expected: dict[str, Tensor]) -> str | None:
    for name, expected_tensor in expected.items():
        if name not in actual:
            return f"tensor '{name}' is missing"
        tensor = actual[name]
        if tensor.shape != expected_tensor.shape:
            return f"tensor '{name}' has shape {list(tensor.shape)}, not {list(expected_tensor.shape)}"
        if not tensor.is_floating_point() or not tensor.abs().max().isfinite():
            return f"tensor '{name}' does not hold finite floating-point numbers"
    unexpected_names = sorted(actual.keys() - expected.keys())
    return f"tensor '{unexpected_names[0]}' is not part of this architecture" if unexpected_names else None


def _find_config_mismatch(data: bytes, config: ModelConfig, model_name: str) -> str | None:
    """Detect a difference that changes the meaning of the weights but not the shape of any tensor."""
    embedded_config = _read_embedded_config(data, model_name) or config
    if embedded_config.cell_style != config.cell_style:
        return f"they were trained with cell_style '{embedded_config.cell_style}', not '{config.cell_style}'"
    return None
