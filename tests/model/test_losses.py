from dataclasses import replace

import numpy as np
import pytest
import torch

from duckrt.model.cells import CellType
from duckrt.model.channels import AdditiveScoreChannel, Role, encode_sample_size
from duckrt.model.examples import Examples
from duckrt.model.losses import MAX_PRIOR_LABEL_COUNT, MIN_PRIOR_LABEL_COUNT, compute_losses
from duckrt.model.transformer import RelationalTransformer
from tests.support.random_models import BUILTIN_STYLE_CONFIG, create_random_cells

CONFIG = replace(BUILTIN_STYLE_CONFIG, shortcut=Role.ADDITIVE_SCORE.value)


@pytest.fixture
def model():
    """A new model, whose decoders output zero."""
    return RelationalTransformer(CONFIG).requires_grad_(False)


@pytest.fixture
def examples():
    """Four contexts with a boolean target, whose cell also holds the additive model's score."""
    cells = create_random_cells(CONFIG)
    cells.role[:] = Role.EVENT
    cells.role[cells.targets] = Role.ADDITIVE_SCORE
    cells.type[cells.targets] = CellType.BOOLEAN
    cells.value[cells.targets, AdditiveScoreChannel.LOG_SCALE] = 0
    return Examples(cells, label=np.array([0.0, 1, 1, 0]), weight=np.array([1.0, 1, 2, 0]))


def test_compute_losses_is_weighted_cross_entropy_for_booleans(model, examples):
    np.testing.assert_allclose(compute_losses(model, examples), np.log(2) * examples.weight, atol=1e-6)


def test_compute_losses_is_proportional_to_the_error_for_numbers(model, examples):
    examples.cells.type[examples.cells.targets] = CellType.NUMBER
    losses = compute_losses(model, Examples(examples.cells, label=np.arange(4.0), weight=np.ones(4)))
    assert losses[1] > 0
    torch.testing.assert_close(losses, losses[1] * torch.arange(4))


@pytest.mark.parametrize(
    ("label_count", "expected"), [(10, 0), (MIN_PRIOR_LABEL_COUNT, 0.3), (MAX_PRIOR_LABEL_COUNT, 1.5)]
)
def test_compute_losses_penalizes_leaving_the_additive_model_more_with_more_labels(
    model, examples, label_count, expected
):
    cells = examples.cells
    cells.value[cells.targets, AdditiveScoreChannel.SCORE] = 1  # a logit of 2, whose smooth L1 distance from 0 is 1.5
    cells.value[cells.targets, AdditiveScoreChannel.SAMPLE_SIZE] = encode_sample_size(label_count)
    penalties = compute_losses(model, examples, prior_weight=1) - compute_losses(model, examples)
    np.testing.assert_allclose(penalties, expected * examples.weight, atol=1e-5)


def test_examples_round_trip_through_bytes(examples):
    assert Examples.from_bytes(examples.to_bytes()).to_bytes() == examples.to_bytes()
