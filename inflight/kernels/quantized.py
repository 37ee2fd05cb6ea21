"""A matrix as a quantized checkpoint holds it. It reaches `Kernels.pack` so, and the backend chooses what to keep."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True)
class Quantized:
    values: Tensor  # [outputs, inputs], FP8
    scales: Tensor  # [outputs, groups], float32
    group_size: int  # neighbouring inputs that share a scale; the last group may have fewer

    def __getitem__(self, rows: slice | list[int]) -> Quantized:
        return Quantized(self.values[rows], self.scales[rows], self.group_size)

    def narrow(self, axis: int, start: int, length: int) -> Quantized:
        """Like `Tensor.narrow`. A cut through a group makes all the groups smaller."""
        values = self.values.narrow(axis, start, length)
        if axis == 0:
            return Quantized(values, self.scales.narrow(0, start, length), self.group_size)
        size = math.gcd(start, self.group_size)
        scales = self.scales.repeat_interleave(self.group_size // size, dim=1)
        return Quantized(values, scales.narrow(1, start // size, -(-length // size)), size)


def dequantized(weight: Tensor | Quantized) -> Tensor:
    """In float32 if it was quantized, and otherwise as it is."""
    if not isinstance(weight, Quantized):
        return weight
    result = weight.values.float()
    for columns, scales in zip(result.split(weight.group_size, dim=1), weight.scales.split(1, dim=1), strict=True):
        columns *= scales
    return result
