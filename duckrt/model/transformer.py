"""The Relational Transformer. Parameters have the same names as in the published checkpoints."""

from collections.abc import Callable

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from duckrt.common.errors import DuckrtError
from duckrt.model.attention import AttentionPattern, take_prefix
from duckrt.model.attention_plan import ATTENTION_TYPES, AttentionPlan, build_attention_plan
from duckrt.model.cells import Cells, CellType
from duckrt.model.channels import VALUE_WIDTH, AdditiveScoreChannel
from duckrt.model.config import ModelConfig
from duckrt.model.devices import copy_to_device, raise_malloc_thresholds
from duckrt.model.norm import RMSNorm, rms_norm

# Cells × d_ff in one chunk of the feed-forward layer, so that its hidden activations fit in a CPU's cache.
CPU_HIDDEN_ELEMENTS = 2**21


def _create_linear(input_width: int, output_width: int, *, bias: bool = False, zero_init: bool = False) -> nn.Linear:
    # Every dtype is explicit, because the host program can change torch's default dtype.
    layer = nn.Linear(input_width, output_width, bias=bias, dtype=torch.float32)
    if zero_init:
        for parameter in layer.parameters():
            nn.init.zeros_(parameter)
    return layer


def _create_embedding(*shape: int) -> nn.Parameter:
    return nn.Parameter(torch.randn(shape, dtype=torch.float32))


def _multiply_temporary(temporary: Tensor, factor: Tensor) -> Tensor:
    """Overwrite `temporary` unless a backward pass needs it, so that fewer activations compete for the cache."""
    return temporary * factor if torch.is_grad_enabled() else temporary.mul_(factor)


class Attention(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        d_model = config.d_model
        self.head_count = config.num_heads
        self.head_width = d_model // config.num_heads
        self.wq = _create_linear(d_model, d_model)
        self.wk = _create_linear(d_model, d_model)
        self.wv = _create_linear(d_model, d_model)
        self.wg = _create_linear(d_model, d_model, zero_init=True)
        self.wo = _create_linear(d_model, d_model, zero_init=True)
        self.q_norm = RMSNorm(self.head_width)
        self.k_norm = RMSNorm(self.head_width)
        self.scale = nn.Parameter(torch.ones(1, self.head_count, 1, 1, dtype=torch.float32))

    def forward(self, x: Tensor, normalized: Tensor, pattern: AttentionPattern, on_step: Callable[[], None]) -> Tensor:
        """Add the attention output to the residual stream `x`: [cells, d_model] -> [output cells, d_model]."""
        query_inputs = pattern.queries.gather(normalized)
        key_inputs = pattern.keys.gather(normalized)
        head_shape = (-1, self.head_count, self.head_width)
        # The scores depend only on q·k, so every learned scale is applied to q in one pass.
        scale = self.scale.view(-1, 1).float() / self.head_width * self.q_norm.scale * self.k_norm.scale
        gain = pattern.log_key_counts[:, None, None]
        q = rms_norm(self.wq(query_inputs).view(head_shape), scale, gain).to(normalized.dtype)
        k = rms_norm(self.wk(key_inputs).view(head_shape)).to(normalized.dtype)
        attended = pattern.attend(q, k, self.wv(key_inputs).view(head_shape), on_step).flatten(1)
        update = self.wo(_multiply_temporary(self.wg(query_inputs).sigmoid_(), attended))
        # The gate is 2 × sigmoid.
        return pattern.queries.scatter_add(take_prefix(x, pattern.output_count), update, alpha=2)


class FeedForward(nn.Module):
    def __init__(self, d_model: int, d_ff: int) -> None:
        super().__init__()
        self.w1 = _create_linear(d_model, d_ff)
        self.w3 = _create_linear(d_model, d_ff)
        self.w2 = _create_linear(d_ff, d_model, zero_init=True)

    def forward(self, x: Tensor) -> Tensor:
        return self.w2(_multiply_temporary(F.silu(self.w1(x), inplace=not torch.is_grad_enabled()), self.w3(x)))


class TransformerBlock(nn.Module):
    def __init__(self, config: ModelConfig, d_ff: int) -> None:
        super().__init__()
        self.norms = nn.ModuleDict({name: RMSNorm(config.d_model) for name in (*ATTENTION_TYPES, "ffn")})
        self.attns = nn.ModuleDict({name: Attention(config) for name in ATTENTION_TYPES})
        self.ffn = FeedForward(config.d_model, d_ff)
        self.d_ff = d_ff

    def forward(self, x: Tensor, patterns: list[AttentionPattern], on_step: Callable[[], None]) -> Tensor:
        for name, pattern in zip(ATTENTION_TYPES, patterns, strict=True):
            if pattern.queries.count:
                x = self.attns[name](x, self.norms[name](x), pattern, on_step)
            on_step()
        chunks = x.split(max(1, CPU_HIDDEN_ELEMENTS // self.d_ff)) if x.is_cpu else [x]
        outputs = []
        for chunk in chunks:
            outputs.append(chunk + self.ffn(self.norms["ffn"](chunk)))
            on_step()
        return torch.cat(outputs) if len(outputs) > 1 else outputs[0]


class RelationalTransformer(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.config = config
        d_model = config.d_model
        input_widths = {"number": config.value_width, "text": config.d_text, "datetime": config.value_width}
        output_widths = {"number": config.number_outputs, "text": config.d_text, "datetime": 1}
        if config.booleans:
            input_widths["boolean"] = config.value_width
            output_widths["boolean"] = 1
        self.mask_embs = nn.ParameterDict({name: _create_embedding(d_model) for name in input_widths})
        if config.reads_names:
            input_widths["col_name"] = config.d_text
        self.enc_dict = nn.ModuleDict(
            {name: _create_linear(width, d_model, bias=True) for name, width in input_widths.items()}
        )
        self.norm_dict = nn.ModuleDict({name: RMSNorm(d_model) for name in input_widths})
        self.role_embs = _create_embedding(config.roles, d_model) if config.roles else None
        hidden_widths = [config.d_ff] * (config.num_blocks - 1) + [config.final_d_ff or config.d_ff]
        self.blocks = nn.ModuleList(TransformerBlock(config, d_ff) for d_ff in hidden_widths)
        self.norm_out = RMSNorm(d_model)
        self.dec_dict = nn.ModuleDict(
            {name: _create_linear(d_model, width, bias=True, zero_init=True) for name, width in output_widths.items()}
        )

    @property
    def device(self) -> torch.device:
        return self.norm_out.scale.device

    def forward(self, cells: Cells, on_step: Callable[[], None] = lambda: None) -> Tensor:
        """Return the final states of the target cells, [B, d_model]. `on_step` can raise to cancel."""
        raise_malloc_thresholds()
        plan = self.plan_attention(cells)
        states = self.transform_tokens(self.embed_cells(cells, plan.cell_indices), plan, on_step)
        return self.scale_states(states, cells) + self.build_shortcut(cells) if self.config.shortcut else states

    def plan_attention(self, cells: Cells) -> AttentionPlan:
        return build_attention_plan(cells, self.config.num_blocks, self.config.min_column_cells)

    def transform_tokens(
        self,
        tokens: Tensor,
        plan: AttentionPlan,
        on_step: Callable[[], None] = lambda: None,
        checkpoint_blocks: bool = False,
    ) -> Tensor:
        """Run the blocks and the final norm: [len(plan.cell_indices), d_model] -> [B, d_model], without the shortcut.

        `checkpoint_blocks` recomputes each block's activations in the backward pass instead of storing them.
        """
        distinct_layers = dict.fromkeys(plan.layers)
        patterns = {layer: AttentionPattern(layer, self.config.num_heads, self.device) for layer in distinct_layers}
        layers = iter(plan.layers)
        x = tokens
        for block in self.blocks:
            block_patterns = [patterns[next(layers)] for _ in ATTENTION_TYPES]
            if checkpoint_blocks:
                x = checkpoint(block, x, block_patterns, on_step, use_reentrant=False)
            else:
                x = block(x, block_patterns, on_step)
        return self.norm_out(x)

    def build_shortcut(self, cells: Cells) -> Tensor:
        """Return the skip connection from the additive model's cell, [B, d_model]. The blocks learn its residual."""
        shortcut = np.zeros((len(cells), self.config.d_model), np.float32)
        cell_indices = np.flatnonzero(cells.role == self.config.shortcut)
        values = cells.value[cell_indices, :VALUE_WIDTH]
        shortcut[cells.context[cells.row[cell_indices]], : values.shape[1]] = values
        return copy_to_device(shortcut, self.device)

    def scale_states(self, states: Tensor, cells: Cells) -> Tensor:
        """Multiply the second half of `states` [B, d_model] by the unit of each context's history cells."""
        if not self.config.reads_history:
            return states
        scales = self.build_shortcut(cells)[:, AdditiveScoreChannel.LOG_SCALE, None].exp()
        unscaled, scaled = states.tensor_split(2, 1)
        return torch.cat([unscaled, scaled * scales], 1)

    def decode(self, states: Tensor, cell_type: CellType) -> Tensor:
        """[B, d_model] -> [B, number_outputs] for numbers, [B, d_text] for text, otherwise [B, 1]."""
        return self.dec_dict[self._get_type_name(cell_type)](states)

    def embed_cells(self, cells: Cells, cell_indices: np.ndarray) -> Tensor:
        """Return the input tokens, [len(cell_indices), d_model]: value + column name + role embeddings."""
        if cells.texts.shape[1] != self.config.d_text:
            raise DuckrtError(
                f"The text embedder has width {cells.texts.shape[1]}, but the model has d_text "
                f"{self.config.d_text}. Set DUCKRT_EMBEDDER to a copy of '{self.config.embedder}'."
            )
        # Each term of a token is a row of one table, so that a repeated name or text is encoded once.
        tables = [torch.stack([self.mask_embs[self._get_type_name(cell_type)] for cell_type in CellType])]

        def append_table(table: Tensor) -> int:
            """Return the row offset of `table` in the concatenation of `tables`."""
            offset = sum(map(len, tables))
            tables.append(table)
            return offset

        cell_types = cells.type[cell_indices].astype(np.int64)
        is_unmasked = ~cells.masked[cell_indices]
        value_rows = cell_types.copy()  # a masked cell keeps the mask embedding of its type
        for cell_type in CellType:
            positions = np.flatnonzero((cell_types == cell_type.value) & is_unmasked)
            if not len(positions):
                continue
            if cell_type == CellType.TEXT:
                used_texts, rows = np.unique(cells.text[cell_indices[positions]], return_inverse=True)
                values = cells.texts[used_texts]
            else:
                rows = np.arange(len(positions))
                values = cells.value.take(cell_indices[positions], axis=0)
            value_rows[positions] = append_table(self._encode_values(self._get_type_name(cell_type), values)) + rows

        term_rows = [value_rows]
        if self.config.reads_names:
            used_columns, rows = np.unique(cells.column[cell_indices], return_inverse=True)
            term_rows.append(append_table(self._encode_values("col_name", cells.names[used_columns])) + rows)
        if self.role_embs is not None:
            term_rows.append(append_table(self.role_embs) + cells.role[cell_indices].astype(np.int64))
        return F.embedding_bag(copy_to_device(np.stack(term_rows, axis=1), self.device), torch.cat(tables), mode="sum")

    def _encode_values(self, encoder_name: str, values: np.ndarray) -> Tensor:
        inputs = copy_to_device(values.astype(np.float32, copy=False), self.device)
        return self.norm_dict[encoder_name](self.enc_dict[encoder_name](inputs))

    def _get_type_name(self, cell_type: CellType) -> str:
        is_number = cell_type == CellType.BOOLEAN and not self.config.booleans
        return "number" if is_number else CellType(cell_type).name.lower()
