import pytest
import torch

from duckrt.common.errors import DuckrtError
from duckrt.model import devices
from duckrt.model.config import ModelConfig
from duckrt.model.devices import select_device
from tests.support.random_models import BUILTIN_STYLE_CONFIG

CPU = torch.device("cpu")
PROBE_ERRORS = {
    "cuda": RuntimeError("CUDA error: no kernel image is available for execution on the device\nFor debugging..."),
    "mps": NotImplementedError("The operator 'aten::_embedding_bag' is not currently implemented for the MPS device."),
}


@pytest.fixture
def mock_accelerators(monkeypatch):
    """Report accelerators as present. The probe fails on those in `failing`."""

    def install(present, failing=()):
        def run_probe(name):
            if name in failing:
                raise PROBE_ERRORS[name]

        monkeypatch.setattr(devices, "_list_accelerators", lambda: present)
        monkeypatch.setattr(devices, "_run_probe", run_probe)

    return install


def test_select_device_returns_a_usable_device():
    assert select_device("CPU") == CPU
    assert torch.ones(1, device=select_device(None)).item() == 1


def test_probe_passes_on_the_cpu():
    assert devices._find_device_error("cpu") is None


@pytest.mark.parametrize("accelerator", ["cuda", "mps"])
def test_select_device_defaults_to_the_cpu_only_for_small_models(mock_accelerators, accelerator):
    mock_accelerators([accelerator])
    assert select_device(None, BUILTIN_STYLE_CONFIG) == CPU
    assert select_device(None, ModelConfig()).type == accelerator
    assert select_device(accelerator, BUILTIN_STYLE_CONFIG).type == accelerator


@pytest.mark.parametrize(
    ("present", "expected"), [(["cuda"], "cpu"), (["mps"], "cpu"), (["cuda", "xpu", "mps"], "xpu")]
)
def test_select_device_skips_accelerators_that_cannot_run_the_model(mock_accelerators, present, expected):
    mock_accelerators(present, failing=PROBE_ERRORS)
    assert select_device("auto", ModelConfig()).type == expected


@pytest.mark.parametrize(("name", "cause"), [("cuda", "no kernel image"), ("mps", "_embedding_bag")])
def test_select_device_reports_why_a_requested_device_fails(mock_accelerators, name, cause):
    mock_accelerators([name], failing=PROBE_ERRORS)
    with pytest.raises(DuckrtError, match=f"Device '{name}' cannot run the model.*{cause}.*device := 'cpu'"):
        select_device(name)


@pytest.mark.parametrize(
    ("name", "message"),
    [("cudda", "Unknown device 'cudda'. Did you mean 'cuda'"), ("cuda:99", "not present.*cpu"), ("", "Unknown")],
)
def test_select_device_rejects_an_invalid_name(name, message):
    with pytest.raises(DuckrtError, match=message):
        select_device(name)
