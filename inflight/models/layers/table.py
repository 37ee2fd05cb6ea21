"""A table with a row for each token: an embedding, or the matrix that gives logits. Ranks divide its rows."""

from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor
from torch.nn import functional

from inflight.kernels.interface import AnyKernels, Linear, Norm
from inflight.kernels.ranks import RankGroup
from inflight.models.layers.linear import Cut, Dense, ForwardPass, Stream
from inflight.models.layers.loader import Loader


@dataclass(frozen=True)
class Table:
    matrix: Any
    ranks: RankGroup
    rows: int  # of the whole table
    held: int  # by each rank; the last rank's may end in zeros

    @classmethod
    def load(cls, loader: Loader, module: str, rows: int, width: int) -> Self:
        ranks, held = loader.ranks, -(-rows // loader.ranks.size)
        own = loader.tensor(f"{module}.weight", rows, width)[ranks.rank * held :][:held]
        padded = functional.pad(own, (0, 0, 0, held - len(own))) if len(own) < held else own
        return cls(loader.kernels.pack(Linear(padded, vocabulary=True)), ranks, rows, held)

    def embed(self, kernels: AnyKernels, ids: Tensor) -> Tensor:
        """[tokens] -> [tokens, width]"""
        if self.ranks.size == 1:
            return kernels.embed(ids, self.matrix)
        wanted = ids - self.ranks.rank * self.held
        nearest = wanted.clamp(0, self.held - 1)
        return self.ranks.sum(kernels.embed(nearest, self.matrix).masked_fill_((nearest != wanted)[:, None], 0))

    def logits(self, kernels: AnyKernels, x: Stream) -> Tensor:
        """[tokens, width] -> [tokens, rows]"""
        own = kernels.norm_linear(*x, self.matrix)
        return own if self.ranks.size == 1 else torch.cat(self.ranks.gather(own), dim=1)[:, : self.rows]


@dataclass(frozen=True)
class LayerInputs:
    """Gemma 4 gives each layer a narrow embedding of its own: a row of a table, plus a projection of the usual one."""

    table: Table
    projection: Dense
    norm: Norm  # of one layer's part of that

    @classmethod
    def load(cls, loader: Loader, rows: int, width: int, layers: int, own_width: int) -> Self:
        outputs, norm = Cut.all_of(layers * own_width), loader.norm("per_layer_projection_norm", own_width)
        return cls(
            Table.load(loader, "embed_tokens_per_layer", rows, outputs.size),
            loader.linear(["per_layer_model_projection"], [outputs], Cut.all_of(width)),
            Norm(norm.weight, norm.eps * width),  # which stands for dividing the projection by the root of `width`
        )

    def embed(self, run: ForwardPass, ids: Tensor, embedded: Tensor) -> Tensor:
        """[tokens, layers * own width]"""
        width, rows = len(self.norm.weight), self.table.embed(run.kernels, ids)
        projected = run.kernels.norm(run.linear(embedded, self.projection).view(-1, width), self.norm)
        return rows.mul_(width**0.5).add_(projected.view_as(rows)).mul_(0.5**0.5)
