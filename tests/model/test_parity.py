"""The same checkpoint and cells through duckrt and through the official RT-J package."""

import json

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from duckrt.model.cells import CellType
from duckrt.model.checkpoints import load_model
from duckrt.model.config import SIZE_FIELDS, ModelConfig
from tests.support.random_models import RTJ_STYLE_CONFIG, create_random_cells, create_random_model

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]

MAX_PARENTS = 5


@pytest.fixture
def official_model_class(monkeypatch):
    # Without compilation, the official attention needs no C++ compiler.
    monkeypatch.setenv("TORCHDYNAMO_DISABLE", "1")
    monkeypatch.setenv("WANDB_MODE", "disabled")
    return pytest.importorskip("rt.model").RelationalTransformer


def build_official_batch(cells):
    """Convert one context. The official model masks exactly its targets, and reads booleans as numbers."""
    parents = np.full((len(cells.context), MAX_PARENTS), -1)
    for row in range(len(parents)):
        row_parents = cells.edges[cells.edges[:, 0] == row, 1]
        parents[row, : len(row_parents)] = row_parents
    arrays = {
        "node_idxs": cells.row,
        "f2p_nbr_idxs": parents[cells.row],
        "col_name_idxs": cells.column,
        "table_name_idxs": np.zeros_like(cells.column),
        "sem_types": np.where(cells.type == CellType.BOOLEAN, 0, cells.type),
        "is_targets": cells.masked,
        "is_padding": np.zeros_like(cells.masked),
        "number_values": cells.value,
        "datetime_values": cells.value,
        "text_values": cells.texts[cells.text],
        "col_name_values": cells.names[cells.column],
    }
    return {name: torch.tensor(values)[None] for name, values in arrays.items()}


@pytest.mark.parametrize(
    ("config", "shape"),
    [
        (RTJ_STYLE_CONFIG, {"context_count": 4, "max_rows": 30}),
        (RTJ_STYLE_CONFIG, {"context_count": 1, "max_rows": 300, "column_count": 2}),
        (ModelConfig(), {"context_count": 1, "max_rows": 40}),
    ],
    ids=["small", "long columns", "full size"],
)
@torch.no_grad()
def test_forward_equals_the_official_package(official_model_class, config, shape, tmp_path):
    save_file(create_random_model(config).bfloat16().state_dict(), tmp_path / "model.safetensors")
    sizes = {name: getattr(config, name) for name in SIZE_FIELDS}
    (tmp_path / "config.json").write_text(json.dumps({"embedder": "all-MiniLM-L12-v2", "model": sizes}))
    model = load_model(str(tmp_path), device="cpu", precision="float32")
    official_model = official_model_class.from_pretrained(str(tmp_path)).float()

    cells = create_random_cells(config, **shape)
    for index, state in enumerate(model(cells)):
        context = cells.take([index])
        official_states = official_model(build_official_batch(context), return_embeddings=True)
        is_target = np.argsort(context.column, kind="stable") == context.targets  # its output is sorted by column
        expected = official_states[0, is_target][0]
        torch.testing.assert_close(state, expected, atol=1e-4, rtol=0)
        for cell_type in (CellType.NUMBER, CellType.TEXT, CellType.DATETIME):
            expected_output = official_model.dec_dict[cell_type.name.lower()](expected)
            torch.testing.assert_close(model.decode(state, cell_type), expected_output, atol=1e-4, rtol=0)
