"""RMS normalization with a fused backward pass.

On a CPU, a training step of the built-in model is faster than with `F.rms_norm`: see benchmarks/rtj_norm.py.
"""

from typing import Any

import torch
from torch import Tensor, nn

EPSILON = 1e-6


class RMSNorm(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.scale = nn.Parameter(torch.ones(width, dtype=torch.float32))

    def forward(self, x: Tensor) -> Tensor:
        return rms_norm(x, self.scale).to(self.scale.dtype)


def rms_norm(x: Tensor, scale: Tensor | None = None, gain: Tensor | None = None) -> Tensor:
    """Return x / sqrt(mean(x²) + EPSILON) over the last axis, times `scale` and `gain`, in float32.

    `scale` is a parameter with the shape of x[0]. `gain` is a constant with one value for each x[i].
    """
    return _RMSNormFunction.apply(x.float(), None if scale is None else scale.float(), gain)


class _RMSNormFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, scale: Tensor | None, gain: Tensor | None) -> Tensor:
        width = x.shape[-1]
        squared_norm = torch.linalg.vector_norm(x, dim=-1, keepdim=True).square_()
        inverse_squared_norm = squared_norm.add_(EPSILON * width).reciprocal_()
        factor = (inverse_squared_norm * width).sqrt_()
        if gain is not None:
            factor *= gain
        ctx.save_for_backward(x, scale, inverse_squared_norm, factor)
        return x * factor if scale is None else (x * factor).mul_(scale)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor, Tensor | None, None]:
        x, scale, inverse_squared_norm, factor = ctx.saved_tensors
        grad_x = grad_output * factor
        product = grad_x * x
        grad_scale = None
        if scale is not None:
            grad_scale = product.sum(0)
            product *= scale
            grad_x *= scale
        projection = product.sum(-1, keepdim=True).mul_(inverse_squared_norm)
        return grad_x.addcmul_(x, projection, value=-1), grad_scale, None
