import pytest

from duckrt.heads import rtj_state
from duckrt.heads.backbone import Backbone
from duckrt.sampler.rtj import walks


@pytest.fixture(scope="session")
def tiny_checkpoint(tmp_path_factory):
    """A small checkpoint with random weights, in the published layout."""
    from benchmarks.rtj_task import TINY_CONFIG, write_random_checkpoint  # imports torch

    return write_random_checkpoint(tmp_path_factory.mktemp("tiny"), TINY_CONFIG)


@pytest.fixture
def reduced_sampling(monkeypatch):
    """Fewer random walks and calibration rows than the defaults."""
    monkeypatch.setattr(walks, "WALK_COUNT", 300)
    monkeypatch.setattr(rtj_state, "CALIBRATION_CELLS", 2**14)


@pytest.fixture
def encoded_batches(monkeypatch):
    """Every batch of cells that reaches the model."""
    batches = []
    compute_states = Backbone.compute_states

    def record_batch(backbone, cells):
        batches.append(cells)
        return compute_states(backbone, cells)

    monkeypatch.setattr(Backbone, "compute_states", record_batch)
    return batches
