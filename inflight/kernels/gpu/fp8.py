"""Rounding to FP8 (e4m3)."""

import torch
import triton
import triton.language as tl
from torch import Tensor

FP8 = torch.float8_e4m3fn
LARGEST = tl.constexpr(448.0)
INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)


@triton.jit
def saturate(x: tl.tensor) -> tl.tensor:
    """Prepare float32 values for a store as FP8."""
    x = tl.minimum(tl.maximum(x, -LARGEST), LARGEST)
    if INTERPRETED:
        # The interpreter loses the carry when it rounds up to a power of two, so the rounding is done here.
        power = (x.to(tl.int32, bitcast=True) & 0x7F800000).to(tl.float32, bitcast=True)
        shift = tl.maximum(power, 0.015625) * 1572864.0
        x = (x + shift) - shift
    return x


@triton.jit
def scale_rows(x: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Float32 rows, each stretched over FP8's range and ready to be stored so, and the scale of each."""
    scales = tl.maximum(tl.max(tl.abs(x), 1), 1e-12) / LARGEST
    return saturate(x * (1 / scales)[:, None]), scales


def quantize_weight(weight: Tensor) -> tuple[Tensor, Tensor]:
    """[outputs, inputs] as FP8, and a float32 scale for each output."""
    scales = weight.abs().amax(dim=1, keepdim=True).float().clamp_(min=1e-12) / LARGEST.value
    return (weight / scales).clamp_(-LARGEST.value, LARGEST.value).to(FP8), scales.view(1, -1)
