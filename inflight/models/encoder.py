"""The one encoder: the decoder's layers, with attention that looks both ways and each norm after its sum."""

from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor
from torch.nn import functional

from inflight.kernels.batch import Batch
from inflight.kernels.interface import Norm
from inflight.models.checkpoints.head import Head
from inflight.models.config import ModelConfig
from inflight.models.decoder import Decoder
from inflight.models.layers.attention import SelfAttention
from inflight.models.layers.cache import KVCache
from inflight.models.layers.interface import Layer
from inflight.models.layers.linear import Cut, Dense, ForwardPass
from inflight.models.layers.loader import Loader
from inflight.models.layers.mlp import Mlp
from inflight.models.layers.table import Table
from inflight.models.stack import Stack, load_layers


@dataclass(frozen=True, kw_only=True)
class Encoder(Stack):
    layers: tuple[Layer[SelfAttention, Mlp], ...]
    head: Head
    places: Tensor  # [positions, token types, width]: what a token's position and type add to its embedding
    embedding_norm: Norm
    scorer: tuple[Dense, ...]  # a reranker's two layers

    @classmethod
    def load(cls, config: ModelConfig, loader: Loader) -> Self:
        names, width = config.family.names, config.width
        assert config.head and names.positions
        scorer = zip(names.scorer, (width, 1), strict=True) if config.head.reranks else ()
        positions = loader.tensor(f"{names.positions}.weight", config.first_position + config.max_positions, width)
        types = loader.tensor("embeddings.token_type_embeddings.weight", config.token_types, width)
        encoder = cls(
            config=config,
            kernels=loader.kernels,
            ranks=loader.ranks,
            head=config.head,
            embedding=Table.load(loader, names.embedding, config.vocab_size, width),
            places=(positions[config.first_position :, None].float() + types).to(loader.kernels.options.device),
            embedding_norm=loader.norm(names.outer_norm, width),
            layers=load_layers(config, loader),
            scorer=tuple(
                loader.linear([module], [Cut.all_of(outputs)], Cut.all_of(width), biased=True)
                for module, outputs in scorer
            ),
        )
        for left_from_training in ("pooler.", "cls.", "lm_head."):
            loader.weights.discard(left_from_training)
        return encoder

    def encode(self, batch: Batch, token_types: Tensor, cache: KVCache) -> Tensor:
        """Each sequence's embedding, [sequences, width], or its score, [sequences, 1], in float32."""
        kernels, rows = self.kernels, _pooled_rows(self.head, batch)
        run = ForwardPass(kernels, self.ranks, self.cache_layout.plan(kernels, batch, cache))
        hidden = self.embedding.embed(kernels, batch.token_ids)
        hidden += self.places.flatten(0, 1).index_select(0, batch.positions * self.config.token_types + token_types)
        hidden = kernels.norm(hidden, self.embedding_norm)
        for layer in self.layers:
            attention, mlp = layer.mixer, layer.feed_forward
            attended = attention.attend(run, run.linear(hidden, attention.qkv))
            if rows is not None and layer is self.layers[-1]:
                attended, hidden = (x.index_select(0, rows) for x in (attended, hidden))
            hidden = kernels.norm(run.linear(attended, attention.out, addend=hidden), layer.mixer_norm)
            summed = run.linear(run.linear(hidden, mlp.up), mlp.down, addend=hidden)
            hidden = kernels.norm(summed, layer.feed_forward_norm)
        if self.scorer:
            scores = run.linear(run.linear(hidden, self.scorer[0]).tanh(), self.scorer[1])
            # In float64, since torch's float32 sigmoid rounds a value by its place in the batch.
            return (scores.double().sigmoid() if self.head.normalizes else scores).float()
        return _pooled(hidden, self.head, batch)


class PooledDecoder(Decoder):
    """A decoder that was trained to embed, as Qwen3-Embedding."""

    def encode(self, batch: Batch, token_types: Tensor, cache: KVCache) -> Tensor:
        head = self.config.head
        assert head
        rows = _pooled_rows(head, batch)
        hidden = self.forward(replace(batch, output_rows=_every(batch.positions) if rows is None else rows), cache)
        return _pooled(self.kernels.norm(hidden, self.final_norm), head, batch)


def _pooled_rows(head: Head, batch: Batch) -> Tensor | None:
    """If one token stands for its sequence, then the last layer need finish no others."""
    return {"cls": batch.query_starts[:-1], "lasttoken": batch.query_starts[1:] - 1}.get(head.pooling)


def _pooled(hidden: Tensor, head: Head, batch: Batch) -> Tensor:
    """`hidden` has the rows of `_pooled_rows`, or else all."""
    vectors = hidden.float()
    if head.pooling in ("mean", "max"):
        vectors = functional.embedding_bag(_every(vectors), vectors, batch.query_starts[:-1], mode=head.pooling)
    return functional.normalize(vectors) if head.normalizes else vectors


def _every(rows: Tensor) -> Tensor:
    return torch.arange(len(rows), dtype=torch.int32, device=rows.device)
