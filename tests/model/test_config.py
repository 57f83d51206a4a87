import json
from dataclasses import fields, replace
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

from duckrt.common.errors import DuckrtError
from duckrt.model.cells import Cells
from duckrt.model.checkpoints import load_model, model_from_bytes
from duckrt.model.config import FORMAT_2_KEYS, MODEL_KEYS, ModelConfig, config_from_json, config_to_json
from duckrt.model.inference import compute_target_states

# Written by duckrt 0.1.0, with a random model, random contexts and that version's outputs. Never regenerate it.
FORMAT_1_DIRECTORY = Path(__file__).parent / "fixtures" / "format_1"
FORMAT_1_CONFIG = ModelConfig(
    num_blocks=1,
    d_model=8,
    d_text=6,
    num_heads=2,
    d_ff=12,
    cell_style="evidence",
    value_width=4,
    number_outputs=3,
    roles=5,
    shortcut=2,
    booleans=True,
    cells=40,
)


@pytest.fixture
def document():
    return json.loads((FORMAT_1_DIRECTORY / "config.json").read_text())


def test_format_1_checkpoint_gives_the_recorded_states():
    arrays = load_file(FORMAT_1_DIRECTORY / "contexts.safetensors")
    expected = arrays.pop("expected_states")
    weights = (FORMAT_1_DIRECTORY / "model.safetensors").read_bytes()
    for model in (load_model(str(FORMAT_1_DIRECTORY)), model_from_bytes(weights)):
        assert model.config == FORMAT_1_CONFIG
        np.testing.assert_allclose(compute_target_states(model, Cells(**arrays)), expected, atol=1e-5, rtol=0)


def test_config_to_json_writes_format_1(document):
    assert json.loads(config_to_json(FORMAT_1_CONFIG)) == document


def test_model_keys_cover_every_config_field():
    expected = {field.name for field in fields(ModelConfig)}
    assert {*MODEL_KEYS.values(), *FORMAT_2_KEYS.values(), "embedder"} == expected


def test_config_from_json_rejects_an_unknown_model_key(document):
    document["model"]["skip_role"] = document["model"].pop("shortcut")
    with pytest.raises(DuckrtError, match="model 'edited' has the unknown key 'model.skip_role'"):
        config_from_json(json.dumps(document), "edited")


def test_config_from_json_rejects_an_unknown_top_level_key(document):
    with pytest.raises(DuckrtError, match="unknown key 'tokenizer'"):
        config_from_json(json.dumps(document | {"tokenizer": "bert"}), "edited")


def test_config_from_json_ignores_unknown_keys_of_a_published_config(document):
    del document["duckrt_format"]
    document["model"]["loss_fn"] = "huber"
    assert config_from_json(json.dumps(document | {"step": 100}), "published") == FORMAT_1_CONFIG


@pytest.mark.parametrize("text", ["[]", '{"model": 3}', '{"duckrt_format": "one"}'])
def test_config_from_json_rejects_a_malformed_document(text):
    with pytest.raises(DuckrtError, match="is corrupt"):
        config_from_json(text, "edited")


def test_format_2_keys_round_trip_and_are_refused_in_format_1():
    config = replace(FORMAT_1_CONFIG, final_d_ff=20, reads_history=True, reads_names=False)
    document = json.loads(config_to_json(config))
    assert document["duckrt_format"] == 2
    assert config_from_json(json.dumps(document), "saved") == config
    with pytest.raises(DuckrtError, match="unknown key 'model.final_d_ff'"):
        config_from_json(json.dumps(document | {"duckrt_format": 1}), "edited")
