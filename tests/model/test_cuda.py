"""The model on a CUDA device against the same model on the CPU. Skipped where there is no such device."""

import copy
from dataclasses import replace

import numpy as np
import pytest
import torch

from duckrt.model import inference
from duckrt.model.checkpoints import load_model, save_model
from duckrt.model.config import ModelConfig
from duckrt.model.inference import compute_target_states
from duckrt.model.precision import convert_precision
from tests.support.random_models import (
    BUILTIN_STYLE_CONFIG,
    RTJ_STYLE_CONFIG,
    create_random_cells,
    create_random_model,
)

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")]

LARGE_CONFIG = ModelConfig(num_blocks=3, d_text=12, d_ff=600)
CONTEXT_SHAPES = {
    "small groups": {"context_count": 32, "max_rows": 30},
    "long columns": {"context_count": 4, "max_rows": 600, "column_count": 2},
    "pruned cells": {"context_count": 32, "max_rows": 40, "max_row_cells": 2, "column_count": 500},
    "one cell": {"context_count": 1, "max_rows": 1, "max_row_cells": 0},
}


def compute_relative_error(actual, expected):
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


def copy_to_cuda(model, precision="float32"):
    return convert_precision(copy.deepcopy(model).cuda(), precision)


@pytest.mark.parametrize("config", [RTJ_STYLE_CONFIG, BUILTIN_STYLE_CONFIG], ids=["rt-j", "built-in"])
def test_float32_states_and_gradients_equal_the_cpu(config):
    cpu_model = create_random_model(config)
    cells = create_random_cells(config, max_rows=40)
    results = []
    for model in (copy_to_cuda(cpu_model), cpu_model):
        states = model(cells)
        results.append((states, torch.autograd.grad(states.sum(), list(model.parameters()), materialize_grads=True)))
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-4, check_device=False)


@pytest.mark.parametrize("shape", CONTEXT_SHAPES)
@pytest.mark.parametrize("config", [LARGE_CONFIG, replace(LARGE_CONFIG, d_model=256)], ids=["512", "256"])
def test_bfloat16_states_are_close_to_the_cpu(config, shape):
    cpu_model = create_random_model(config)
    cells = create_random_cells(config, **CONTEXT_SHAPES[shape])
    expected = compute_target_states(cpu_model, cells)
    model = copy_to_cuda(cpu_model, "bfloat16")
    assert compute_relative_error(compute_target_states(model, cells), expected) < 0.02


def test_bfloat16_states_are_deterministic_and_independent_of_batch_size(monkeypatch):
    model = copy_to_cuda(create_random_model(LARGE_CONFIG), "bfloat16")
    cells = create_random_cells(LARGE_CONFIG, context_count=16, max_rows=60)
    expected = compute_target_states(model, cells)
    np.testing.assert_array_equal(compute_target_states(model, cells), expected)
    monkeypatch.setattr(inference, "GPU_BATCH_ELEMENTS", 300 * LARGE_CONFIG.d_model)
    assert compute_relative_error(compute_target_states(model, cells), expected) < 0.01


def test_load_model_defaults_to_cuda_only_for_large_models(tmp_path):
    save_model(create_random_model(LARGE_CONFIG), tmp_path)
    assert load_model(str(tmp_path)).device.type == "cuda"
    assert load_model("base").device.type == "cpu"


@pytest.mark.parametrize("target", ["count(orders.*) = 0", "sum(orders.price)"])
def test_predict_on_cuda_equals_the_cpu(shop, target):
    call = f"rt_predict('customers', '{target}', horizon := '30 days', device := '{{}}')"
    column = "probability" if "=" in target else "prediction"
    sql = f"SELECT {column} FROM {call} ORDER BY id"
    actual = shop.execute(sql.format("cuda")).fetchall()
    expected = shop.execute(sql.format("cpu")).fetchall()
    np.testing.assert_allclose(actual, expected, atol=1e-4, rtol=1e-4)
