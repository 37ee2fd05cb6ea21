"""Linear layers: which part of one a rank holds, and the one place where a forward pass multiplies by them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from inflight.kernels.interface import AnyKernels, LowRank, Norm
from inflight.kernels.quantized import Quantized

if TYPE_CHECKING:
    from torch import Tensor

    from inflight.kernels.ranks import RankGroup


class Cut(NamedTuple):
    """The stretch of a dimension that one rank holds."""

    start: int
    size: int
    whole: int

    @classmethod
    def all_of(cls, whole: int) -> Cut:
        return cls(0, whole, whole)

    @classmethod
    def share(cls, whole: int, rank: int, ranks: int) -> Cut:
        start = whole * rank // ranks
        return cls(start, whole * (rank + 1) // ranks - start, whole)

    def times(self, unit: int) -> Cut:
        return Cut(self.start * unit, self.size * unit, self.whole * unit)


class StoredRows(NamedTuple):
    """Which rows of which of a checkpoint's layers. An adapter's are chosen alike."""

    module: str
    whole: int
    rows: Sequence[int]

    def narrowed(self, chosen: slice | list[int]) -> StoredRows:
        return self._replace(rows=self.rows[chosen] if isinstance(chosen, slice) else [self.rows[at] for at in chosen])


class Module(NamedTuple):
    """A linear layer, or some of its rows, as the checkpoint holds it."""

    name: str  # of the tensor, for messages
    weight: Tensor | Quantized  # [outputs, inputs]
    bias: Tensor | None = None
    origin: StoredRows | None = None  # None if it was worked out from a layer, and can take no adapter

    def rows(self, chosen: slice | list[int]) -> Module:
        bias = None if self.bias is None else self.bias[chosen]
        return Module(self.name, self.weight[chosen], bias, self.origin and self.origin.narrowed(chosen))


class Dense(NamedTuple):
    """A loaded linear layer."""

    matrix: Any  # in its backend's own layout
    partial: bool  # it has only this rank's inputs, so the ranks' products must be summed
    low_rank: LowRank | None = None  # if any adapter changes it
    quantized: bool = False  # in the checkpoint


class Stream(NamedTuple):
    """A part's input, norm(residual + delta). It is left undone, for the backend to fuse with the part's first product.

    A part must add `delta` to `residual` exactly once, as `norm_linear` does.
    """

    residual: Tensor  # [tokens, width]
    delta: Tensor | None  # like residual
    norm: Norm


class ForwardPass(NamedTuple):
    """What the parts of a layer are given in a step."""

    kernels: AnyKernels
    ranks: RankGroup
    plans: Sequence[Any]  # the backend's, for each cache group, and then for the states if there are any
    layer_inputs: Tensor | None = None  # begins with those of `LayerInputs`, if the model has them
    adapters: Any = None  # the backend's plan, if a token may have one

    def linear(self, x: Tensor, layer: Dense, addend: Tensor | None = None) -> Tensor:
        if layer.low_rank and self.adapters is not None:
            given, addend = addend, self.kernels.low_rank(x, layer.low_rank, self.adapters)
            if given is not None:
                self.kernels.multiply_add(addend, addend=given)
        return self.summed(self.kernels.linear(x, layer.matrix, addend), layer)

    def summed(self, product: Tensor, layer: Dense) -> Tensor:
        return self.ranks.sum(product) if layer.partial else product

    def norm_linear(self, x: Stream, layer: Dense) -> Tensor:
        if not self.adapts(layer):
            return self.kernels.norm_linear(*x, layer.matrix)
        if x.delta is not None:
            self.kernels.multiply_add(x.residual, addend=x.delta)
        return self.linear(self.kernels.norm(x.residual, x.norm), layer)

    def mlp(self, x: Stream, up: Dense, down: Dense) -> Tensor:
        if self.adapts(up) or self.adapts(down):
            return self.linear(self.norm_linear(x, up), down)
        return self.summed(self.kernels.mlp(*x, up.matrix, down.matrix), down)

    def adapts(self, layer: Dense) -> bool:
        return layer.low_rank is not None and self.adapters is not None
