"""The code path of an accelerator, on torch's meta device, which needs no hardware.

Meta tensors have no values, so this detects only errors of shape, and operands that remain on the CPU.
"""

import numpy as np
import pytest

from duckrt.model.examples import Examples
from duckrt.model.losses import compute_losses
from duckrt.model.precision import convert_precision
from duckrt.model.sources import find_checkpoint
from tests.support.random_models import RTJ_STYLE_CONFIG, create_random_cells, create_random_model

pytestmark = pytest.mark.slow


def create_small_cells(config):
    return create_random_cells(config, context_count=2, max_rows=4, max_row_cells=3)


def test_bfloat16_forward_pass_stays_on_the_device():
    model = convert_precision(create_random_model(RTJ_STYLE_CONFIG).to("meta"), "bfloat16")
    states = model(create_small_cells(model.config))
    assert states.is_meta
    assert states.shape == (2, model.config.d_model)


def test_builtin_loss_and_gradients_stay_on_the_device():
    model = create_random_model(find_checkpoint("base", "binary").read_config()).to("meta")
    examples = Examples(create_small_cells(model.config), label=np.ones(2), weight=np.ones(2))
    compute_losses(model, examples, prior_weight=0.5).sum().backward()
    assert model.norm_out.scale.grad.is_meta
