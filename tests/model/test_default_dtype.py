"""The host program can change torch's default dtype. duckrt must neither depend on it nor change it."""

import os
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest
import torch

from duckrt.model.checkpoints import model_from_bytes, model_to_bytes
from duckrt.model.inference import compute_target_states
from tests.support.random_models import BUILTIN_STYLE_CONFIG, create_random_cells, create_random_model

SHOP_SQL = Path(__file__).parents[2] / "sql" / "shop.sql"
FORECAST_SQL = "SELECT prediction FROM rt_predict('customers', 'count(orders.*)', horizon := '30 days') ORDER BY id"
FLOAT64_SCRIPT = """
import sys, duckdb, duckrt, torch
torch.set_default_dtype(torch.float64)
connection = duckdb.connect()
connection.execute("SET enable_progress_bar = false")
duckrt.register(connection)
connection.execute(sys.argv[1])
predictions = connection.execute(sys.argv[2]).fetchall()
assert torch.get_default_dtype() == torch.float64
print(*(prediction for (prediction,) in predictions))
"""


@contextmanager
def use_default_dtype(dtype):
    original_dtype = torch.get_default_dtype()
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(original_dtype)


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
def test_model_loads_and_runs_under_another_default_dtype(dtype):
    model = create_random_model(BUILTIN_STYLE_CONFIG)
    cells = create_random_cells(BUILTIN_STYLE_CONFIG)
    with use_default_dtype(dtype):
        actual = compute_target_states(model_from_bytes(model_to_bytes(model), "cpu"), cells)
    np.testing.assert_allclose(actual, compute_target_states(model, cells), atol=1e-6, rtol=0)


@pytest.mark.slow
def test_first_forecast_of_a_process_ignores_a_float64_default(shop, tmp_path):
    # The empty name cache makes the process load the text embedder too.
    command = [sys.executable, "-c", FLOAT64_SCRIPT, SHOP_SQL.read_text(), FORECAST_SQL]
    output = subprocess.check_output(command, env=os.environ | {"DUCKRT_CACHE": str(tmp_path)}, text=True)
    expected = shop.execute(FORECAST_SQL).fetchnumpy()["prediction"]
    np.testing.assert_allclose(np.array(output.split(), float), expected, atol=1e-3, rtol=0)
