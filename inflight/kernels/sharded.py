"""Any backend's kernels, for one rank's part of a model."""

from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from inflight.kernels.interface import CacheShape, Draw, Kernels, Linear, Norm
from inflight.kernels.ranks import RankGroup


class Partial(NamedTuple):
    """A matrix that has this rank's inputs alone, so the ranks' products must be summed."""

    matrix: Any


class Rows(NamedTuple):
    """This rank's rows of a table. Every rank has as many, the last ones zeros."""

    matrix: Any
    held: int
    total: int


class ShardedKernels:
    """Implements `Kernels`. What needs no other rank goes straight to the backend."""

    replay = None  # a recording would leave out the sums

    def __init__(self, kernels: Kernels[Any, Any, Any], group: RankGroup) -> None:
        self._kernels, self._group = kernels, group

    def __getattr__(self, name: str) -> Any:
        return getattr(self._kernels, name)

    def pack(self, linear: Linear) -> Any:
        if not linear.vocabulary:
            return self._kernels.pack(linear)
        count = -(-len(linear.weight) // self._group.size)
        own = linear.weight[self._group.rank * count :][:count]
        padded = torch.nn.functional.pad(own, (0, 0, 0, count - len(own)))
        return Rows(self._kernels.pack(replace(linear, weight=padded)), count, len(linear.weight))

    def block_bytes(self, shape: CacheShape) -> int:
        """The largest rank's, since all must hold as many blocks."""
        return max(self._group.numbers(self._kernels.block_bytes(shape)))

    def embed(self, token_ids: Tensor, table: Rows) -> Tensor:
        wanted = token_ids - self._group.rank * table.held
        nearest = wanted.clamp(0, table.held - 1)
        return self._group.sum(self._kernels.embed(nearest, table.matrix).masked_fill_((nearest != wanted)[:, None], 0))

    def linear(self, x: Tensor, matrix: Any) -> Tensor:
        if isinstance(matrix, Partial):
            return self._group.sum(self._kernels.linear(x, matrix.matrix))
        return self._kernels.linear(x, matrix)

    def norm_linear(self, residual: Tensor, delta: Tensor | None, norm: Norm, matrix: Any) -> Tensor:
        if isinstance(matrix, Rows):
            own = self._kernels.norm_linear(residual, delta, norm, matrix.matrix)
            return torch.cat(self._group.gather(own), dim=1)[:, : matrix.total]
        return self._kernels.norm_linear(residual, delta, norm, matrix)

    def sample(self, logits: Tensor, draw: Draw) -> Tensor:
        """The first rank's choice, since GPUs that rounded differently would go on with different texts."""
        return self._group.gather(self._kernels.sample(logits, draw))[0]
