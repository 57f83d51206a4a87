"""Muon for the transformer blocks' matrices and AdamW for all other parameters, with a state of plain tensors."""

from collections import defaultdict

import torch
from torch import Tensor, nn

MUON_MOMENTUM = 0.95
MUON_WEIGHT_DECAY = 0.05
MUON_UPDATE_RMS = 0.2  # matches AdamW's typical update, so that both can use one learning rate
ADAM_BETAS = (0.9, 0.98)
MAX_GRADIENT_NORM = 1.0
NEWTON_SCHULZ_COEFFICIENTS = (3.4445, -4.7750, 2.0315)
NEWTON_SCHULZ_STEP_COUNT = 5


def _orthogonalize(updates: Tensor) -> Tensor:
    """Apply Newton-Schulz iterations to [matrices, rows, columns] `updates`.

    `torch.optim.Muon` processes one matrix at a time in bfloat16, which is slow on a CPU.
    """
    a, b, c = NEWTON_SCHULZ_COEFFICIENTS
    is_tall = updates.shape[1] > updates.shape[2]
    x = updates.mT if is_tall else updates
    x = x / (x.norm(dim=(1, 2), keepdim=True) + 1e-7)
    for _ in range(NEWTON_SCHULZ_STEP_COUNT):
        gram = x @ x.mT
        x = a * x + (b * gram + c * gram @ gram) @ x
    return x.mT if is_tall else x


class MuonAdamOptimizer:
    def __init__(self, model: nn.Module) -> None:
        self.parameters = list(model.parameters())
        self.muon_groups: dict[torch.Size, list[Tensor]] = defaultdict(list)  # by shape, so that each can be stacked
        self.adam_parameters: list[Tensor] = []
        for name, parameter in model.named_parameters():
            parameter.grad = torch.zeros_like(parameter)  # a batch may give some parameters no gradient
            if name.startswith("blocks") and parameter.ndim == 2:
                self.muon_groups[parameter.shape].append(parameter)
            else:
                self.adam_parameters.append(parameter)
        self.momentum_buffers = [torch.zeros_like(torch.stack(group).detach()) for group in self.muon_groups.values()]
        self.adam = torch.optim.AdamW(self.adam_parameters, lr=0, betas=ADAM_BETAS, weight_decay=0, fused=True)
        self.adam.step()  # allocates AdamW's state, so that `state_tensors` is complete before the first update

    @torch.no_grad()
    def step(self, learning_rate: float) -> None:
        """Clip the gradients, update the parameters, and zero the gradients."""
        nn.utils.clip_grad_norm_(self.parameters, MAX_GRADIENT_NORM)
        for (shape, group), momentum in zip(self.muon_groups.items(), self.momentum_buffers, strict=True):
            gradients = torch.stack([parameter.grad for parameter in group if parameter.grad is not None])
            momentum.lerp_(gradients, 1 - MUON_MOMENTUM)
            updates = _orthogonalize(gradients.lerp(momentum, MUON_MOMENTUM)) * (MUON_UPDATE_RMS * max(shape) ** 0.5)
            for parameter, update in zip(group, updates, strict=True):
                parameter.mul_(1 - learning_rate * MUON_WEIGHT_DECAY).sub_(update, alpha=learning_rate)
        self.adam.param_groups[0]["lr"] = learning_rate
        self.adam.step()
        for gradient in self.gradients:
            gradient.zero_()

    @property
    def gradients(self) -> list[Tensor]:
        return [parameter.grad for parameter in self.parameters if parameter.grad is not None]

    @property
    def state_tensors(self) -> list[Tensor]:
        """The live state, in the order that `state.safetensors` stores it."""
        adam_state = [tensor for parameter in self.adam_parameters for tensor in self.adam.state[parameter].values()]
        return [*self.momentum_buffers, *adam_state]
