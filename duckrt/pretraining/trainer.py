"""The pretraining loop, in which the model predicts the masked target cell of each context."""

import json
from pathlib import Path
from typing import cast

import numpy as np
import torch
import torch.distributed as dist
from safetensors.torch import load_file, save
from torch import Tensor
from torch.optim.swa_utils import AveragedModel
from tqdm import tqdm

from duckrt.common.files import write_atomically
from duckrt.model.channels import QUANTILE_LEVELS, VALUE_WIDTH, AdditiveScoreChannel
from duckrt.model.checkpoints import save_model
from duckrt.model.examples import Examples
from duckrt.model.losses import compute_losses
from duckrt.model.transformer import RelationalTransformer
from duckrt.pretraining.config import TrainingConfig
from duckrt.pretraining.corpus import Corpus
from duckrt.pretraining.optimizer import MuonAdamOptimizer

STATE_FILE_NAME = "state.safetensors"
LOG_FILE_NAME = "log.jsonl"
WARMUP_STEP_COUNT = 200
DECAY_STEP_FRACTION = 0.7  # the learning rate falls linearly to zero over this final fraction of the steps
AVERAGING_WARMUP_STEP_COUNT = 10
MAX_VALIDATION_CONTEXT_COUNT = 30_000
VALIDATION_BATCH_SIZE = 128

_CHANNEL_QUANTILES = {AdditiveScoreChannel.P10: 0.1, AdditiveScoreChannel.MEDIAN: 0.5, AdditiveScoreChannel.P90: 0.9}


@torch.no_grad()
def initialize_model(config: TrainingConfig) -> RelationalTransformer:
    """Create a model whose decoders initially reproduce the additive model's prediction from the shortcut."""
    torch.manual_seed(config.seed)
    model = RelationalTransformer(config.model)
    model.norm_out.scale[:VALUE_WIDTH] = 0
    model.get_parameter("dec_dict.boolean.weight")[0, AdditiveScoreChannel.SCORE] = 2  # the channel is half the logit
    number_weights = model.get_parameter("dec_dict.number.weight")  # [quantile levels, width]
    channel_levels = list(_CHANNEL_QUANTILES.values())
    for channel, one_hot in zip(_CHANNEL_QUANTILES, np.eye(len(channel_levels)), strict=True):
        number_weights[:, channel] = torch.from_numpy(np.interp(QUANTILE_LEVELS, channel_levels, one_hot))
    return model


@torch.no_grad()
def compute_validation_loss(model: RelationalTransformer, examples: Examples) -> float:
    """Return the mean loss over at most MAX_VALIDATION_CONTEXT_COUNT evenly spaced `examples`."""
    indices = np.arange(0, len(examples), len(examples) // MAX_VALIDATION_CONTEXT_COUNT + 1)
    batches = np.array_split(indices, len(indices) // VALIDATION_BATCH_SIZE + 1)
    return float(torch.cat([compute_losses(model, examples.take(batch)) for batch in batches]).mean())


def compute_learning_rate(step: int, config: TrainingConfig) -> float:
    """Linear warmup, a plateau at `config.rate`, and linear decay."""
    return config.rate * min((step + 1) / WARMUP_STEP_COUNT, 1, (1 - step / config.steps) / DECAY_STEP_FRACTION)


class _TrainingState:
    """Everything that a resumed run needs: the weights, their moving average and the optimizer."""

    def __init__(self, model: RelationalTransformer, averaging_decay: float) -> None:
        def update_average(average: Tensor, parameter: Tensor, step: Tensor | int) -> Tensor:
            # Early steps use a shorter window, so that the average does not retain the initial weights.
            warmup_weight = AVERAGING_WARMUP_STEP_COUNT / (int(step) + AVERAGING_WARMUP_STEP_COUNT)
            return average.lerp(parameter, max(1 - averaging_decay, warmup_weight))

        self.model = model
        self.average = AveragedModel(model, avg_fn=update_average)
        self.optimizer = MuonAdamOptimizer(model)

    @property
    def completed_step_count(self) -> int:
        return int(self.average.n_averaged)

    @property
    def averaged_model(self) -> RelationalTransformer:
        return cast(RelationalTransformer, self.average.module)

    def _list_tensors(self) -> list[Tensor]:
        """The state file names each tensor by its index in this list, so the order is part of the file format."""
        parameters = [*self.model.parameters(), *self.averaged_model.parameters()]
        return [self.average.n_averaged, *(parameter.data for parameter in parameters), *self.optimizer.state_tensors]

    def load(self, path: Path) -> None:
        tensors = self._list_tensors()
        for index, saved_tensor in load_file(path).items():
            tensors[int(index)].copy_(saved_tensor)

    def save(self, path: Path) -> None:
        write_atomically(path, save({str(index): tensor.cpu() for index, tensor in enumerate(self._list_tensors())}))


def train_model(model: RelationalTransformer, corpus: Corpus, config: TrainingConfig, output_directory: Path) -> None:
    """Train `model`, resuming from the state in `output_directory`, and save the averaged weights there."""
    rank = dist.get_rank() if dist.is_initialized() else 0
    state = _TrainingState(model, config.averaging)
    if (output_directory / STATE_FILE_NAME).exists():
        state.load(output_directory / STATE_FILE_NAME)
    first_step = state.completed_step_count
    steps = tqdm(
        range(first_step, config.steps), "Training", config.steps, initial=first_step, disable=rank > 0 or None
    )
    recent_losses = []
    for step in steps:
        loss = compute_losses(model, corpus.sample_batch(step, rank, config), config.prior).mean()
        loss.backward()
        if dist.is_initialized():
            _average_gradients(state.optimizer.gradients)
        state.optimizer.step(compute_learning_rate(step, config))
        state.average.update_parameters(model)
        recent_losses.append(loss.item())
        if rank == 0 and ((step + 1) % config.save_every == 0 or step + 1 == config.steps):
            steps.write(_save_checkpoint(state, corpus, float(np.mean(recent_losses)), output_directory))
            recent_losses = []


def _average_gradients(gradients: list[Tensor]) -> None:
    """Average `gradients` in place over all processes, with one all-reduce."""
    flat_gradients = torch.cat([gradient.flatten() for gradient in gradients])
    dist.all_reduce(flat_gradients)
    totals = flat_gradients.split([gradient.numel() for gradient in gradients])
    for gradient, total in zip(gradients, totals, strict=True):
        gradient.copy_(total.view_as(gradient) / dist.get_world_size())


def _save_checkpoint(state: _TrainingState, corpus: Corpus, training_loss: float, output_directory: Path) -> str:
    """Validate and save the averaged model, save `state`, and append a line to the log. Return that line."""
    record = {"step": state.completed_step_count, "training": round(training_loss, 4)}
    for name, examples in corpus.held_out.items():
        record[f"held-out {name}"] = round(compute_validation_loss(state.averaged_model, examples), 4)
    log_line = json.dumps(record)
    save_model(state.averaged_model, output_directory)
    state.save(output_directory / STATE_FILE_NAME)
    with (output_directory / LOG_FILE_NAME).open("a", encoding="utf-8") as log_file:
        print(log_line, file=log_file)
    return log_line
