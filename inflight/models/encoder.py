"""The one encoder: the decoder's layers, with attention that looks both ways and each norm after its sum."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from inflight.kernels.batch import Batch
from inflight.kernels.interface import CacheShape, Norm
from inflight.models.checkpoints.head import Head
from inflight.models.decoder import Model, Packed


@dataclass(frozen=True, kw_only=True)
class Encoder(Model):
    head: Head
    places: Tensor  # [positions, token types, width]: what a token's place adds to its embedding
    embedding_norm: Norm
    scorer: tuple[Packed, ...]  # a reranker's two layers

    def cache_shape(self, block_size: int) -> CacheShape:
        """No later step reads a key or a value, so each layer writes over those of the one before."""
        return replace(super().cache_shape(block_size), layers=1)

    def forward(self, batch: Batch, token_types: Tensor, cache: Any) -> Tensor:
        """Each sequence's embedding, [sequences, width], or its score, [sequences, 1], in float32."""
        kernels, pooling, firsts = self.kernels, self.head.pooling, batch.query_starts[:-1]
        plan = kernels.plan(batch, cache)
        hidden = kernels.embed(batch.token_ids, self.embedding)
        hidden += self.places.flatten(0, 1).index_select(0, batch.positions * self.config.token_types + token_types)
        hidden = kernels.norm(hidden, self.embedding_norm)
        for layer in self.layers:
            qkv = kernels.linear(hidden, layer.qkv)
            kernels.write_kv(qkv, layer.attention, plan)
            attended = kernels.attend(qkv, layer.attention, plan)
            if pooling == "cls" and layer is self.layers[-1]:
                attended, hidden = (x.index_select(0, firsts) for x in (attended, hidden))
            hidden = kernels.norm(kernels.linear(attended, layer.out).add_(hidden), layer.attention_norm)
            delta = kernels.linear(kernels.linear(hidden, layer.up), layer.down)
            hidden = kernels.norm(delta.add_(hidden), layer.mlp_norm)
        if self.scorer:
            scores = kernels.linear(kernels.linear(hidden, self.scorer[0]).tanh(), self.scorer[1])
            # In float64, since torch's float32 sigmoid rounds a value by its place in the batch.
            return (scores.double().sigmoid() if self.head.normalizes else scores).float()
        vectors = hidden.float()
        if pooling != "cls":
            rows = torch.arange(len(vectors), dtype=torch.int32, device=vectors.device)
            vectors = functional.embedding_bag(rows, vectors, firsts, mode=pooling)
        return functional.normalize(vectors) if self.head.normalizes else vectors
