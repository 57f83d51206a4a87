"""Masked column values train the decoders of all four cell types."""

import numpy as np
import pytest
import torch

from duckrt.model.cells import CellType
from duckrt.model.channels import ValueChannel
from duckrt.model.checkpoints import save_model
from duckrt.model.examples import Examples
from duckrt.model.losses import compute_losses
from duckrt.pretraining.config import TrainingConfig
from duckrt.pretraining.examples_function import fetch_examples, open_connection
from duckrt.pretraining.masking import mask_values
from duckrt.pretraining.mining import MinedQuery
from duckrt.pretraining.sources import SourceDatabase
from duckrt.pretraining.trainer import initialize_model

pytestmark = pytest.mark.slow

REVIEWS_SQL = """
CREATE TABLE reviews AS SELECT id, 1 + id % 5 AS stars, id % 7 AS length, DATE '1990-01-01' + id::INTEGER AS born_on,
    'This was the ' || ['worst', 'dullest', 'usual', 'nicest', 'best'][1 + id % 5] || ' of visit ' || id % 8 AS body
FROM range(600) AS _(id)"""


@pytest.fixture(scope="module")
def examples(tmp_path_factory):
    model_directory = tmp_path_factory.mktemp("model")
    save_model(initialize_model(TrainingConfig(width=16)), model_directory)
    source = SourceDatabase("reviews", ["reviews.id"], [], [])
    parts = []
    with open_connection(thread_count=1) as con:
        con.execute(REVIEWS_SQL)
        for target in ("length > 3", "length"):
            parts += fetch_examples(con, source, MinedQuery("reviews", target, None, {}), str(model_directory))
    return Examples.concatenate(parts)


def test_mask_values_makes_the_masked_cell_the_target(examples):
    original_cells = examples.cells
    masked = mask_values(examples, 200, np.random.default_rng(0))
    has_new_target = masked.cells.targets != original_cells.targets
    new_targets = masked.cells.targets[has_new_target]
    assert 100 < has_new_target.sum() <= 200
    assert masked.cells.masked[new_targets].all()
    assert not original_cells.masked[new_targets].any()
    expected_labels = 2 * original_cells.value[new_targets, ValueChannel.STANDARDIZED_VALUE]
    np.testing.assert_array_equal(masked.label[has_new_target], expected_labels)
    np.testing.assert_array_equal(masked.label[~has_new_target], examples.label[~has_new_target])
    text_targets = new_targets[original_cells.type[new_targets] == CellType.TEXT]
    np.testing.assert_array_equal(masked.embeddings, original_cells.texts[original_cells.text[text_targets]])


def test_mask_values_gives_every_decoder_a_gradient(examples):
    model = initialize_model(TrainingConfig(width=16))
    masked = mask_values(examples, len(examples) // 2, np.random.default_rng(0))
    compute_losses(model, masked).mean().backward()
    assert all(torch.count_nonzero(decoder.weight.grad) for decoder in model.dec_dict.values())
    assert len(model.dec_dict) == len(CellType)
