import pytest

from duckrt.common.errors import DuckrtError
from duckrt.pretraining.config import read_training_config


@pytest.mark.parametrize("text", ["1e-3", "1E-3", "1.0e-3", "0.001"])
def test_read_training_config_accepts_scientific_notation(text, tmp_path):
    path = tmp_path / "settings.yaml"
    path.write_text(f"rate: {text}")
    assert read_training_config(None, [f"rate={text}"]).rate == 0.001
    assert read_training_config(path, []).rate == 0.001


def test_read_training_config_applies_overrides_after_the_file(tmp_path):
    path = tmp_path / "settings.yaml"
    path.write_text("steps: 10\nbatch: 4")
    config = read_training_config(path, ["steps=20", "prior=0"])
    assert (config.steps, config.batch, config.prior) == (20, 4, 0)


@pytest.mark.parametrize(
    "override", ["rate=fast", "rate=nan", "rate=.inf", "rate=0", "rate=true", "rate", "prior=-1e-3", "steps=1.5"]
)
def test_read_training_config_rejects_an_invalid_value(override):
    with pytest.raises(DuckrtError, match=f"The setting {override.partition('=')[0]} is"):
        read_training_config(None, [override])


def test_read_training_config_rejects_shares_that_exceed_a_batch():
    with pytest.raises(DuckrtError, match="exceeds 1"):
        read_training_config(None, ["real_share=0.7", "panel_share=0.4"])


def test_read_training_config_rejects_a_file_without_a_mapping(tmp_path):
    path = tmp_path / "settings.yaml"
    path.write_text("- steps")
    with pytest.raises(DuckrtError, match="cannot be read"):
        read_training_config(path, [])
