"""The dtype of the matrix products in the blocks. Tokens, the residual stream and the decoders stay in float32."""

import torch
from torch import nn

from duckrt.common.errors import DuckrtError, format_suggestion
from duckrt.model.config import PRECISIONS, ModelConfig
from duckrt.model.linear import Int8Linear, has_cpu_feature
from duckrt.model.transformer import RelationalTransformer

MIN_BFLOAT16_CUDA_CAPABILITY = 8  # Ampere


def select_precision(name: str, config: ModelConfig, device: torch.device) -> str:
    """Validate `name` for `device`, and resolve 'auto'."""
    if name not in PRECISIONS:
        raise DuckrtError(f"Unknown precision '{name}'. {format_suggestion(name, PRECISIONS)}")
    if name == "int8" and not (device.type == "cpu" and torch.backends.mkldnn.is_available()):
        raise DuckrtError("Precision 'int8' needs device 'cpu' and a build of torch with oneDNN. Use precision 'auto'.")
    if name == "auto":
        return "bfloat16" if config.is_large and _has_native_bfloat16(device) else "float32"
    return name


def convert_precision(model: RelationalTransformer, precision: str) -> RelationalTransformer:
    """Convert a float32 model in place, and return it."""
    if precision == "bfloat16":
        model.blocks.bfloat16()
    elif precision == "int8":
        for module in list(model.blocks.modules()):
            for name, child in module.named_children():
                if isinstance(child, nn.Linear):
                    setattr(module, name, Int8Linear(child.weight.detach()))
    return model


def _has_native_bfloat16(device: torch.device) -> bool:
    """Emulated bfloat16 is slower than float32."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device)[0] >= MIN_BFLOAT16_CUDA_CAPABILITY
    return device.type == "cpu" and (has_cpu_feature("avx512_bf16") or has_cpu_feature("amx_tile"))
