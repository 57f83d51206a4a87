"""Selects the device that runs the model."""

import warnings
from functools import cache

import numpy as np
import torch
import torch.nn.functional as F

from duckrt.common.errors import DuckrtError, format_suggestion
from duckrt.model.config import ModelConfig
from duckrt.model.threads import apply_thread_limit

# Just below the 32 MiB limit of glibc's dynamic mmap threshold.
ALLOCATOR_WARMUP_BYTES = 31 * 2**20


def select_device(name: str | None = None, config: ModelConfig | None = None) -> torch.device:
    """Return the device `name`, or for None or 'auto' the fastest device that can run the model.

    A small `config` defaults to the CPU, because initializing an accelerator takes longer than most calls.
    """
    apply_thread_limit()  # every path that loads a model passes through here
    requested = "auto" if name is None else name.strip().lower()
    is_small_model = config is not None and not config.is_large
    if requested in ("cpu", "cpu:0") or (requested == "auto" and is_small_model):
        return torch.device("cpu")

    accelerators = _list_accelerators()
    if requested == "auto":
        usable = (accelerator for accelerator in accelerators if _find_device_error(accelerator) is None)
        return torch.device(next(usable, "cpu"))
    if requested not in accelerators:
        raise _build_missing_device_error(str(name), [*accelerators, "cpu"])
    if cause := _find_device_error(requested):
        raise DuckrtError(
            f"Device '{name}' cannot run the model with torch {torch.__version__}: {cause}. "
            "Use device := 'cpu', or install a build of torch that supports the device."
        )
    return torch.device(requested)


def copy_to_device(array: np.ndarray, device: torch.device) -> torch.Tensor:
    """On a CPU the tensor shares memory with `array`. On CUDA the copy does not wait for the queued kernels."""
    tensor = torch.from_numpy(array)
    if device.type == "cuda":
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


@cache
def raise_malloc_thresholds() -> None:
    """Stop glibc from returning each layer's activations to the system and page-faulting them in again.

    glibc retains twice the size of the largest block freed so far. Small models become 20% faster.
    """
    torch.empty(ALLOCATOR_WARMUP_BYTES, dtype=torch.uint8, device="cpu")


def _list_accelerators() -> list[str]:
    """Return the names of the accelerators that torch reports, in order of preference."""
    device_counts = {
        "cuda": torch.cuda.device_count() if torch.cuda.is_available() else 0,
        "xpu": torch.xpu.device_count() if torch.xpu.is_available() else 0,
        "mps": int(torch.backends.mps.is_available()),
    }
    names = []
    for device_type, device_count in device_counts.items():
        if device_count:
            names.append(device_type)
            names.extend(f"{device_type}:{index}" for index in range(device_count))
    return names


def _find_device_error(name: str) -> str | None:
    """Return why the device cannot run the model's operators, or None if it can.

    `is_available` is not sufficient: it is true for a CUDA card that the build has no kernels for, and for MPS
    before torch 2.10, which has no `embedding_bag`. Failures are not cached, as out-of-memory errors are transient.
    """
    try:
        _run_probe(name)
    except Exception as error:  # each backend raises its own exception types
        return str(error).strip().partition("\n")[0].rstrip(".") or type(error).__name__
    return None


@cache
def _run_probe(name: str) -> None:
    with warnings.catch_warnings(action="ignore"):  # torch warns about an unsupported card before it fails
        table = torch.ones(2, 8, dtype=torch.float32, device=name)
        indices = torch.zeros(2, 2, dtype=torch.int64, device=name)
        x = F.embedding_bag(indices, table, mode="sum")[None, None]
        # The copy synchronizes, so that an asynchronous kernel error is raised here.
        (F.scaled_dot_product_attention(x, x, x) @ table.T).cpu()


def _build_missing_device_error(name: str, available: list[str]) -> DuckrtError:
    requested = name.strip().lower()
    try:
        torch.device(requested)
    except RuntimeError:
        choices = dict.fromkeys([*available, "cuda", "mps"])
        return DuckrtError(f"Unknown device '{name}'. {format_suggestion(requested, choices)}")
    return DuckrtError(
        f"Device '{name}' is not present, or torch {torch.__version__} was built without it. "
        f"Choose from: {', '.join(available)}."
    )
