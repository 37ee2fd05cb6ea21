"""A matrix as a quantized checkpoint holds it. It reaches `Kernels.pack` so, and the backend chooses what to keep.

This file imports torch only as it runs, since `interface.py` must load without it.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Literal, NamedTuple

from inflight.errors import InflightError

if TYPE_CHECKING:
    from torch import Tensor

Code = Literal["int4", "int8", "fp4", "fp8"]  # the integers are unsigned; the floats are e2m1 and e4m3
BITS: dict[Code, int] = {"int4": 4, "int8": 8, "fp4": 4, "fp8": 8}
FP4_LEVELS = tuple(sign * level for sign in (1, -1) for level in (0, 0.5, 1, 1.5, 2, 3, 4, 6))
SMALLEST_GROUP, LARGEST_GROUP = 16, 128  # kernels take the powers of two between these


class Coding(NamedTuple):
    """How most of a checkpoint's matrices are stored."""

    code: Code
    group_size: int  # 0 for whole rows


@dataclass(frozen=True)
class Quantized:
    """A weight is (the level that its code stands for - its group's zero) * its group's scale."""

    code: Code
    codes: Tensor  # [outputs, inputs], uint8
    scales: Tensor  # [outputs, groups], float32
    zeros: Tensor  # like scales, uint8; 0 if the codes are floats
    group_size: int  # neighbouring inputs that make a group; the last group may have fewer
    groups: Tensor | None = None  # [inputs], int64: each one's group, if they are not such neighbours

    @property
    def shape(self) -> tuple[int, ...]:
        return self.codes.shape

    def __getitem__(self, rows: slice | list[int] | Tensor) -> Quantized:
        return replace(self, codes=self.codes[rows], scales=self.scales[rows], zeros=self.zeros[rows])

    def narrow(self, axis: int, start: int, length: int) -> Quantized:
        """Like `Tensor.narrow`. A cut through a group makes all the groups smaller."""
        if axis == 0:
            return self[start : start + length]
        codes = self.codes.narrow(1, start, length)
        if self.groups is not None or self.scales.shape[1] == 1:
            return replace(self, codes=codes, groups=None if self.groups is None else self.groups[start:][:length])
        size = math.gcd(start, self.group_size)
        kept = [first // self.group_size for first in range(start, start + length, size)]
        return Quantized(self.code, codes, self.scales[:, kept], self.zeros[:, kept], size)

    def joins(self, other: Quantized) -> bool:
        """Whether the rows of both can make one matrix."""
        return (self.code, self.group_size) == (other.code, other.group_size) and _same_order(self.groups, other.groups)

    def input_groups(self) -> Tensor:
        import torch

        neighbours = torch.arange(self.shape[1], device=self.codes.device) // self.group_size
        return neighbours if self.groups is None else self.groups

    def levels(self) -> Tensor:
        """The weights before their scales, in float32."""
        import torch

        if self.code == "fp8":
            return self.codes.view(torch.float8_e4m3fn).float()
        if self.code == "fp4":
            return self.scales.new_tensor(FP4_LEVELS)[self.codes.int()]
        return self.codes.float().sub_(self.for_each_input(self.zeros))

    def for_each_input(self, by_group: Tensor) -> Tensor:
        """[outputs, groups] -> [outputs, inputs]"""
        if self.groups is not None:
            return by_group[:, self.groups]
        return by_group[..., None].expand(-1, -1, self.group_size).flatten(1)[:, : self.shape[1]]


def require_alike(layouts: Sequence[tuple[object, Tensor | None]]) -> None:
    """The matrices of a stack meet the same rows in one kernel. Each gives its layout, and the order of its inputs."""
    if any(layout != layouts[0][0] or not _same_order(order, layouts[0][1]) for layout, order in layouts):
        raise InflightError(
            "Experts of one layer that are quantized differently, as with desc_act or actorder, are not implemented: "
            "choose a checkpoint without that."
        )


def _same_order(one: Tensor | None, other: Tensor | None) -> bool:
    return one is other or (one is not None and other is not None and one.equal(other))


def dequantized(weight: Tensor | Quantized) -> Tensor:
    """In float32 if it was quantized, and otherwise as it is."""
    return weight.levels().mul_(weight.for_each_input(weight.scales)) if isinstance(weight, Quantized) else weight


def regular(weight: Quantized, multiple: int) -> tuple[Quantized, Tensor | None]:
    """The matrix as kernels take it: in whole groups of neighbours, and with weights of 0 up to a `multiple` of inputs.

    If that moves its inputs, the second result has the input for each new column, or -1 for none.
    """
    import torch
    from torch.nn.functional import pad

    codes, order, inputs = weight.codes, None, weight.shape[1]
    size = math.gcd(weight.group_size if weight.group_size < inputs else 0, LARGEST_GROUP)
    if weight.groups is None and size >= SMALLEST_GROUP:
        kept = torch.arange(0, inputs, size) // weight.group_size
    else:
        groups, sources = weight.input_groups().sort(stable=True)
        counts = groups.bincount()
        size = max(math.gcd(*counts.tolist(), LARGEST_GROUP), SMALLEST_GROUP)
        kept = torch.repeat_interleave(-(-counts // size))  # uneven groups are filled up
        places = torch.searchsorted(kept, groups) * size + torch.arange(inputs) - torch.searchsorted(groups, groups)
        order = torch.full((len(kept) * size,), -1).index_put_((places,), sources)
    kept = pad(kept, (0, -len(kept) % max(multiple // size, 1)))
    scales, zeros, depth = weight.scales[:, kept], weight.zeros[:, kept], len(kept) * size
    if order is not None or depth > inputs:
        given = torch.arange(inputs) if order is None else order
        given = pad(given, (0, depth - len(given)), value=-1)
        codes = torch.where(given.to(codes.device) < 0, zeros.repeat_interleave(size, dim=1), codes[:, given])
        order = None if order is None else given
    return Quantized(weight.code, codes, scales, zeros, size), order


def round_to_int4(
    weight: Tensor, group_size: int, storable: Callable[[Tensor], Tensor] = lambda scales: scales
) -> Quantized:
    """From float32 rows of whole groups, with no calibration. `storable` rounds scales to what a backend can hold."""
    groups = weight.unflatten(1, (-1, group_size))
    low, high = groups.amin(dim=2).clamp_(max=0), groups.amax(dim=2).clamp_(min=0)
    # Clipping the two extremes a little costs less than the finer steps gain.
    scales = storable((high - low).mul_(0.97 / 15)).clamp_(min=1e-20)
    zeros = (7.5 - (high + low) / 2 / scales).round_().clamp_(0, 15)
    codes = (groups / scales[..., None]).add_(zeros[..., None]).round_().clamp_(0, 15)
    return Quantized("int4", codes.flatten(1).byte(), scales, zeros.byte(), group_size)
