import copy
from dataclasses import replace

import numpy as np
import pytest
import torch

from duckrt.common.errors import DuckrtError
from duckrt.model import attention, transformer
from duckrt.model.attention_plan import build_attention_plan
from duckrt.model.cells import CellType
from duckrt.model.config import ModelConfig
from duckrt.model.transformer import RelationalTransformer
from tests.support.random_models import (
    BUILTIN_STYLE_CONFIG,
    RTJ_STYLE_CONFIG,
    create_random_cells,
    create_random_model,
    run_dense_forward,
)

MAX_SPARSE_PAIRS_BY_MODE = {"sparse": 1024, "buckets": 0, "both": 12}


@pytest.fixture(params=MAX_SPARSE_PAIRS_BY_MODE)
def attention_mode(request, monkeypatch):
    """A GPU runs only buckets."""
    monkeypatch.setattr(attention, "MAX_SPARSE_PAIRS", MAX_SPARSE_PAIRS_BY_MODE[request.param])
    monkeypatch.setattr(attention, "CPU_BUCKET_KEYS", 32)
    monkeypatch.setattr(transformer, "CPU_HIDDEN_ELEMENTS", 2000)


def compute_gradients(states, inputs):
    direction = torch.randn(states.shape, generator=torch.Generator().manual_seed(0))
    return torch.autograd.grad((states * direction).sum(), list(inputs), materialize_grads=True)


def assert_equals_dense_forward(model, cells, tolerance=1e-5):
    torch.testing.assert_close(model(cells), run_dense_forward(model, cells), atol=tolerance, rtol=0)


@pytest.mark.parametrize("config", [RTJ_STYLE_CONFIG, BUILTIN_STYLE_CONFIG], ids=["rt-j", "built-in"])
@pytest.mark.parametrize("seed", range(4))
def test_forward_and_backward_equal_the_dense_reference(config, seed, attention_mode):
    model = create_random_model(config, seed)
    cells = create_random_cells(config, seed)
    actual = model(cells)
    expected = run_dense_forward(model, cells)
    torch.testing.assert_close(actual, expected, atol=1e-5, rtol=0)
    actual_gradients = compute_gradients(actual, model.parameters())
    expected_gradients = compute_gradients(expected, model.parameters())
    torch.testing.assert_close(actual_gradients, expected_gradients, atol=1e-4, rtol=1e-4)


@torch.no_grad()
def test_forward_is_exact_when_most_cells_are_pruned(attention_mode):
    config = replace(BUILTIN_STYLE_CONFIG, num_blocks=2)
    model = create_random_model(config)
    for seed in range(8):
        cells = create_random_cells(config, seed, context_count=2, max_rows=40, max_row_cells=2, column_count=500)
        assert_equals_dense_forward(model, cells)


@torch.no_grad()
def test_forward_rounds_large_key_counts_to_bfloat16():
    cells = create_random_cells(RTJ_STYLE_CONFIG, context_count=1, max_rows=300, column_count=2)
    assert np.bincount(cells.column).max() > 256
    assert_equals_dense_forward(create_random_model(RTJ_STYLE_CONFIG), cells)


@torch.no_grad()
def test_forward_does_not_overflow_on_large_scores():
    config = replace(BUILTIN_STYLE_CONFIG, num_blocks=1)
    model = create_random_model(config)
    for layer in model.blocks[0].attns.values():
        layer.scale *= 200
    assert_equals_dense_forward(model, create_random_cells(config), tolerance=1e-3)


def test_forward_accepts_a_context_of_one_cell(attention_mode):
    cells = create_random_cells(BUILTIN_STYLE_CONFIG, context_count=1, max_rows=1, max_row_cells=0)
    cells = replace(cells, edges=np.empty((0, 2), np.int64))
    assert_equals_dense_forward(create_random_model(BUILTIN_STYLE_CONFIG), cells)


@pytest.mark.slow
def test_transform_tokens_gives_the_same_gradients_with_checkpointing():
    model = create_random_model(BUILTIN_STYLE_CONFIG)
    cells = create_random_cells(BUILTIN_STYLE_CONFIG)
    plan = build_attention_plan(cells, model.config.num_blocks)
    tokens = model.embed_cells(cells, plan.cell_indices)
    expected = compute_gradients(model.transform_tokens(tokens, plan), [tokens])
    actual = compute_gradients(model.transform_tokens(tokens, plan, checkpoint_blocks=True), [tokens])
    torch.testing.assert_close(actual, expected)


def test_attention_plan_keeps_only_cells_that_reach_a_target():
    cells = create_random_cells(BUILTIN_STYLE_CONFIG, context_count=3, max_rows=40)
    cell_count = len(cells.row)
    cells = replace(cells, edges=cells.edges[:0], column=np.arange(cell_count), names=np.zeros((cell_count, 1)))
    plan = build_attention_plan(cells, num_blocks=3)
    assert list(plan.cell_indices[:3]) == list(cells.targets)
    assert sorted(plan.cell_indices) == list(np.flatnonzero(np.isin(cells.row, cells.row[cells.targets])))
    assert plan.layers[-1].output_count == 3
    assert all(len(neighbor_layer.queries) == 0 for neighbor_layer in plan.layers[2::3])


def test_forward_ignores_unused_values_and_text_indices():
    model = create_random_model(BUILTIN_STYLE_CONFIG)
    cells = create_random_cells(BUILTIN_STYLE_CONFIG)
    corrupted = copy.deepcopy(cells)
    corrupted.value[cells.masked | (cells.type == CellType.TEXT)] = np.nan
    corrupted.text[~cells.has_text] = 10**6
    assert torch.equal(model(corrupted), model(cells))


@pytest.mark.slow
def test_default_config_has_the_published_tensors():
    with torch.device("meta"):
        tensors = RelationalTransformer(ModelConfig()).state_dict()
    assert len(tensors) == 394
    assert sum(tensor.numel() for tensor in tensors.values()) == 85_562_530


@pytest.mark.parametrize(
    ("config", "expected_widths"), [(RTJ_STYLE_CONFIG, [1, 12, 1, 1]), (BUILTIN_STYLE_CONFIG, [11, 12, 1, 1])]
)
def test_decode_returns_the_width_of_each_cell_type(config, expected_widths):
    model = create_random_model(config)
    states = torch.ones(5, config.d_model)
    shapes = [model.decode(states, cell_type).shape for cell_type in CellType]
    assert shapes == [(5, width) for width in expected_widths]


@pytest.mark.slow
def test_new_model_learns_from_its_context():
    torch.manual_seed(0)
    model = RelationalTransformer(replace(BUILTIN_STYLE_CONFIG, num_blocks=1))
    cells = create_random_cells(BUILTIN_STYLE_CONFIG, context_count=16)
    labels = torch.arange(16.0)[:, None] % 2
    for field in (cells.type, cells.column, cells.role):
        field[cells.targets] = 0
    optimizer = torch.optim.Adam(model.parameters(), lr=0.02)
    for _ in range(40):
        loss = (model.decode(model(cells), CellType.BOOLEAN) - labels).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    assert loss < 0.05


def test_forward_rejects_embeddings_of_another_width():
    cells = create_random_cells(replace(BUILTIN_STYLE_CONFIG, d_text=5))
    with pytest.raises(DuckrtError, match="has width 5.*d_text 12.*DUCKRT_EMBEDDER"):
        create_random_model(BUILTIN_STYLE_CONFIG)(cells)
