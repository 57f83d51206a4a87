"""A linear layer with int8 weights and activations, for CPUs."""

import torch
from torch import Tensor, nn

INT8_MAX = 127
# Without VNNI, two products are summed in 16 bits, so weights with the full range would overflow.
INT8_MAX_WITHOUT_VNNI = 63
ACTIVATION_ZERO_POINT = 128
MIN_SCALE = 1e-30


class Int8Linear(nn.Module):
    """Quantizes each cell with its own scale, so that a context does not affect the others in its batch.

    torch's public dynamic quantization uses one scale for the whole batch, so this calls oneDNN's operators.
    """

    def __init__(self, weight: Tensor) -> None:
        super().__init__()
        max_weight = INT8_MAX if has_cpu_feature("vnni") else INT8_MAX_WITHOUT_VNNI
        weight_scales = _compute_max_magnitudes(weight) / max_weight  # [outputs, 1]
        self.packed_weight = torch.ops.onednn.qlinear_prepack((weight / weight_scales).round().to(torch.int8), None)
        self.weight_scales = weight_scales.flatten()
        self.weight_zero_points = torch.zeros(len(weight), dtype=torch.long)

    def forward(self, x: Tensor) -> Tensor:
        input_scales = _compute_max_magnitudes(x) / INT8_MAX  # [cells, 1]
        quantized = (x / input_scales).add_(ACTIVATION_ZERO_POINT + 0.5).to(torch.uint8)  # the cast truncates
        product = torch.ops.onednn.qlinear_pointwise(
            quantized,
            1.0,  # input scale, which is applied to each cell below
            ACTIVATION_ZERO_POINT,
            self.packed_weight,
            self.weight_scales,
            self.weight_zero_points,
            None,  # bias
            1.0,  # output scale
            0,  # output zero point
            torch.float32,
            "none",  # no fused activation, and so no arguments or algorithm for it
            [],
            "",
        )
        return product.mul_(input_scales)


def has_cpu_feature(feature: str) -> bool:
    is_supported = getattr(torch.cpu, f"_is_{feature}_supported", None)
    return bool(is_supported and is_supported())


def _compute_max_magnitudes(x: Tensor) -> Tensor:
    """[rows, columns] -> [rows, 1]."""
    return torch.maximum(x.amax(1, keepdim=True), -x.amin(1, keepdim=True)).clamp_min(MIN_SCALE)
