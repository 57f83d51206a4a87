import numpy as np
import pytest
import torch

from duckrt.common.errors import DuckrtError
from duckrt.model import inference, precision
from duckrt.model.cells import Cells
from duckrt.model.config import ModelConfig
from duckrt.model.inference import compute_target_states
from duckrt.model.precision import convert_precision, select_precision
from tests.support.random_models import (
    BUILTIN_STYLE_CONFIG,
    RTJ_STYLE_CONFIG,
    create_random_cells,
    create_random_model,
)

CPU = torch.device("cpu")


@pytest.fixture(scope="module")
def model():
    return create_random_model(BUILTIN_STYLE_CONFIG)


@pytest.fixture(scope="module")
def cells():
    return create_random_cells(BUILTIN_STYLE_CONFIG, context_count=12)


@pytest.mark.parametrize("max_batch_cells", [1, 70])
def test_target_states_are_independent_of_batch_size(model, cells, max_batch_cells, monkeypatch):
    expected = compute_target_states(model, cells)
    completed_counts = []
    monkeypatch.setattr(inference, "CPU_BATCH_ELEMENTS", max_batch_cells * model.config.d_model)
    actual = compute_target_states(model, cells, completed_counts.append)
    np.testing.assert_allclose(actual, expected, atol=1e-5, rtol=0)
    assert actual.dtype == np.float32
    assert len(completed_counts) > 2
    assert completed_counts == sorted(set(completed_counts))
    assert completed_counts[-1] == len(cells)


def test_cells_take_reorders_repeats_and_compacts(model, cells):
    indices = [7, 0, 7, 11]
    expected = compute_target_states(model, cells)[indices]
    np.testing.assert_allclose(compute_target_states(model, cells.take(indices)), expected, atol=1e-5)
    context = cells.take([3])
    assert list(context.context_sizes) == [cells.context_sizes[3]]
    assert set(context.column) == set(range(len(context.names)))
    assert set(context.text[context.has_text]) == set(range(len(context.texts)))


def test_cells_concatenate_preserves_each_context(model, cells):
    wide_cells = create_random_cells(BUILTIN_STYLE_CONFIG, seed=1, column_count=300)
    parts = [cells, cells.take([]), wide_cells, cells.take([2])]
    concatenated = Cells.concatenate(parts)
    expected = np.concatenate([compute_target_states(model, part) for part in parts])
    np.testing.assert_allclose(compute_target_states(model, concatenated), expected, atol=1e-5)
    assert set(concatenated.column) == set(range(len(concatenated.names)))


def test_target_states_accept_an_empty_batch(model, cells):
    assert compute_target_states(model, cells.take([])).shape == (0, model.config.d_model)


@pytest.mark.parametrize("callback_name", ["on_batch", "on_step"])
def test_callback_cancels_and_leaves_the_model_usable(model, cells, callback_name):
    def cancel(*_):
        raise KeyboardInterrupt

    expected = compute_target_states(model, cells)
    with pytest.raises(KeyboardInterrupt):
        compute_target_states(model, cells, **{callback_name: cancel})
    assert torch.is_grad_enabled()
    np.testing.assert_array_equal(compute_target_states(model, cells), expected)


@pytest.mark.parametrize("name", ["bfloat16", "int8"])
def test_reduced_precision_has_a_small_error(name):
    if name == "int8" and not torch.backends.mkldnn.is_available():
        pytest.skip("needs oneDNN")
    model = create_random_model(RTJ_STYLE_CONFIG)
    cells = create_random_cells(RTJ_STYLE_CONFIG, max_rows=150, column_count=3)
    expected = compute_target_states(model, cells)
    errors = compute_target_states(convert_precision(model, name), cells) - expected
    assert 0 < np.sqrt(np.mean(errors**2)) < 0.05


@pytest.mark.parametrize(("has_bfloat16", "expected"), [(True, "bfloat16"), (False, "float32")])
def test_auto_precision_is_bfloat16_only_for_large_models_with_cpu_support(has_bfloat16, expected, monkeypatch):
    monkeypatch.setattr(precision, "has_cpu_feature", lambda feature: has_bfloat16)
    assert select_precision("auto", ModelConfig(), CPU) == expected
    assert select_precision("auto", BUILTIN_STYLE_CONFIG, CPU) == "float32"


def test_select_precision_rejects_unknown_and_unsupported_values():
    with pytest.raises(DuckrtError, match="Did you mean 'bfloat16'"):
        select_precision("bflaot16", ModelConfig(), CPU)
    with pytest.raises(DuckrtError, match="needs device 'cpu'"):
        select_precision("int8", ModelConfig(), torch.device("cuda"))
