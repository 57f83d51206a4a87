"""Random models and contexts, and a dense reference implementation of the forward pass."""

import numpy as np
import torch
import torch.nn.functional as F

from duckrt.model.cells import Cells, CellType
from duckrt.model.config import ModelConfig
from duckrt.model.transformer import RelationalTransformer

RTJ_STYLE_CONFIG = ModelConfig(num_blocks=2, d_model=32, d_text=12, num_heads=4, d_ff=48)
BUILTIN_STYLE_CONFIG = ModelConfig(
    num_blocks=3,
    d_model=16,
    d_text=12,
    num_heads=2,
    d_ff=32,
    cell_style="evidence",
    value_width=8,
    number_outputs=11,
    roles=16,
    booleans=True,
    cells=64,
)
TEXT_COUNT = 7


def create_random_model(config, seed=0):
    """Randomize every parameter, because the blocks of a new model output zero."""
    torch.manual_seed(seed)
    model = RelationalTransformer(config)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if name.endswith("scale"):
                parameter.uniform_(0.5, 1.5)
            else:
                parameter.normal_(std=parameter.shape[-1] ** -0.5)
    return model


def create_random_cells(config, seed=0, context_count=4, max_rows=12, max_row_cells=6, column_count=9):
    """Return graphs with empty rows, hubs, cycles, self-references and unreachable rows."""
    rng = np.random.default_rng(seed)
    cell_rows = []
    row_contexts = []
    edges = []
    targets = []
    for context_index in range(context_count):
        first_row = len(row_contexts)
        first_cell = len(cell_rows)
        row_count = rng.integers(max_rows // 4 + 1, max_rows + 1)
        row_sizes = rng.integers(0, max_row_cells + 1, row_count)
        row_sizes[rng.integers(row_count)] += 1
        cell_rows += list(first_row + np.repeat(np.arange(row_count), row_sizes))
        row_contexts += [context_index] * row_count
        targets.append(rng.integers(first_cell, len(cell_rows)))
        for child in range(row_count):
            parents = {int(row_count * rng.random() ** 3) for _ in range(rng.integers(0, 4))}
            edges += [(first_row + child, first_row + parent) for parent in parents]
    cell_count = len(cell_rows)
    masked = rng.random(cell_count) < 0.1
    masked[targets] = True
    return Cells(
        type=rng.integers(0, len(CellType), cell_count).astype(np.int8),
        value=rng.normal(size=(cell_count, config.value_width)).astype(np.float32),
        text=rng.integers(0, TEXT_COUNT, cell_count).astype(np.int32),
        column=(column_count * rng.random(cell_count) ** 2).astype(np.int32),
        role=rng.integers(0, max(config.roles, 1), cell_count).astype(np.int8),
        masked=masked,
        row=np.array(cell_rows, np.int32),
        context=np.array(row_contexts, np.int32),
        edges=rng.permutation(np.array(edges, np.int32).reshape(-1, 2)),
        targets=np.array(targets, np.int32),
        names=rng.normal(size=(column_count, config.d_text)).astype(np.float32),
        texts=rng.normal(size=(TEXT_COUNT, config.d_text)).astype(np.float32),
    )


def run_dense_forward(model, cells):
    """Compute the target states with a full attention mask over all cells."""
    weights = dict(model.named_parameters())
    config = model.config

    def normalize(x, name):
        return x / (x.square().mean(-1, keepdim=True) + 1e-6).sqrt() * weights[f"{name}.scale"]

    def project(x, name):
        return F.linear(x, weights[f"{name}.weight"], weights.get(f"{name}.bias"))

    def encode_value(value, type_name):
        return normalize(project(torch.tensor(value), f"enc_dict.{type_name}"), f"norm_dict.{type_name}")

    def embed_cell(index):
        type_name = ["number", "text", "datetime", "boolean" if config.booleans else "number"][cells.type[index]]
        value = cells.texts[cells.text[index]] if type_name == "text" else cells.value[index]
        token = weights[f"mask_embs.{type_name}"] if cells.masked[index] else encode_value(value, type_name)
        token = token + encode_value(cells.names[cells.column[index]], "col_name")
        return token + weights["role_embs"][int(cells.role[index])] if config.roles else token

    def compare_pairs(ids):
        return ids[:, None] == ids[None]

    references = np.zeros((len(cells.context),) * 2, bool)
    references[cells.edges[:, 0], cells.edges[:, 1]] = True
    references = references[cells.row][:, cells.row]
    masks = {
        "col": compare_pairs(cells.column) & compare_pairs(cells.context[cells.row]),
        "feat": compare_pairs(cells.row) | references,
        "nbr": references.T,
    }

    x = torch.stack([embed_cell(index) for index in range(len(cells.type))])
    for block in range(config.num_blocks):
        for attention_type, is_visible in masks.items():
            prefix = f"blocks.{block}.attns.{attention_type}"
            mask = torch.tensor(is_visible)
            hidden = normalize(x, f"blocks.{block}.norms.{attention_type}")
            q, k, v = (project(hidden, f"{prefix}.w{name}").view(len(x), config.num_heads, -1) for name in "qkv")
            log_counts = mask.sum(1).clamp_min(1).bfloat16().float().log().bfloat16().float()
            q = normalize(q, f"{prefix}.q_norm") * weights[f"{prefix}.scale"].view(-1, 1) * log_counts[:, None, None]
            scores = torch.einsum("qhd,khd->hqk", q, normalize(k, f"{prefix}.k_norm")) / q.shape[-1]
            probabilities = scores.masked_fill(~mask, -1e30).softmax(-1) * mask
            attended = torch.einsum("hqk,khd->qhd", probabilities, v).flatten(1)
            x = x + project(2 * torch.sigmoid(project(hidden, f"{prefix}.wg")) * attended, f"{prefix}.wo")
        prefix = f"blocks.{block}.ffn"
        hidden = normalize(x, f"blocks.{block}.norms.ffn")
        x = x + project(F.silu(project(hidden, f"{prefix}.w1")) * project(hidden, f"{prefix}.w3"), f"{prefix}.w2")
    return normalize(x, "norm_out")[torch.tensor(cells.targets).long()]
