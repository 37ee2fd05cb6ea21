"""One rank's part of a decoder: some of each layer's heads and of its MLP, and some of the vocabulary."""

import math
import re
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from inflight.errors import InflightError
from inflight.kernels.ranks import RankGroup
from inflight.kernels.sharded import Partial, ShardedKernels
from inflight.models.checkpoints.weights import Weights
from inflight.models.config import ModelConfig
from inflight.models.decoder import Decoder
from inflight.models.loading import decoder_loader
from inflight.models.settings import ModelSettings

MLP_UNIT = 16  # FP8 products need sides that are multiples of this


class Cut(NamedTuple):
    kept: range
    whole: int

    @classmethod
    def of(cls, whole: int, part: int, parts: int) -> Self:
        return cls(range(whole * part // parts, whole * (part + 1) // parts), whole)

    def times(self, unit: int) -> "Cut":
        return Cut(range(self.kept.start * unit, self.kept.stop * unit), self.whole * unit)


@dataclass(frozen=True)
class Shard:
    rank: int
    heads: Cut
    kv_heads: Cut
    mlp: Cut

    @classmethod
    def of(cls, config: ModelConfig, rank: int, size: int) -> Self:
        """A key head stays with its queries. With more ranks than key heads, several hold each and divide those."""
        unit, group = math.gcd(config.mlp_width, MLP_UNIT), config.heads // config.kv_heads
        if config.head:
            raise InflightError("--tp-size does not split an encoder: use --replicas.")
        if size > (most := min(config.heads, config.mlp_width // unit)):
            raise InflightError(
                f"A model of {config.heads} attention heads and an MLP of {config.mlp_width} cannot be split "
                f"{size} ways: set --tp-size to {most} or less."
            )
        mlp = Cut.of(config.mlp_width // unit, rank, size).times(unit)
        if size <= config.kv_heads:
            kv_heads = Cut.of(config.kv_heads, rank, size)
            return cls(rank, kv_heads.times(group), kv_heads, mlp)
        owners = [each * config.kv_heads // size for each in range(size)]
        head = owners[rank]
        own = Cut.of(group, rank - owners.index(head), owners.count(head)).kept
        heads = Cut(range(head * group + own.start, head * group + own.stop), config.heads)
        return cls(rank, heads, Cut(range(head, head + 1), config.kv_heads), mlp)


class ShardWeights:
    """Implements `Weights` for a shard's shapes. Files are mapped, so the rest of a tensor is never copied."""

    def __init__(self, weights: Weights, config: ModelConfig, shard: Shard) -> None:
        self._weights, self._rank, self._family = weights, shard.rank, config.family
        self.discard, self.finish = weights.discard, weights.finish
        names = config.family.names
        queries, keys = shard.heads.times(config.head_dim), shard.kv_heads.times(config.head_dim)
        self._by_input = {names.out: [queries], names.down: [shard.mlp]}
        self._cuts = dict(self._by_input)
        for modules, cuts in (names.qkv, [queries, keys, keys]), (names.up, [shard.mlp] * (1 + config.family.gated)):
            joined = len(modules) == 1
            self._cuts |= dict(zip(modules, [cuts] if joined else [[cut] for cut in cuts], strict=True))

    def take(self, name: str, *shape: int) -> Tensor:
        module, _, kind = re.sub(r"^.*?\d+\.", "", name).rpartition(".")
        by_input = module in self._by_input
        if module not in self._cuts or (by_input and kind == "bias"):
            whole = self._weights.take(name, *shape)
            return torch.zeros_like(whole) if by_input and self._rank else whole  # the sum must hold the bias once
        cuts, axis = self._cuts[module], int(kind == "weight" and by_input != self._family.transposed)
        sizes = [cut.whole for cut in cuts]
        parts = self._weights.take(name, *shape[:axis], sum(sizes), *shape[axis + 1 :]).split(sizes, axis)
        return torch.cat(
            [part.narrow(axis, cut.kept.start, len(cut.kept)) for part, cut in zip(parts, cuts, strict=True)], axis
        )


def load_shard(settings: ModelSettings, config: ModelConfig, rank: int, size: int) -> tuple[Decoder, RankGroup]:
    """The decoder runs once its group is connected."""
    shard = Shard.of(config, rank, size)
    own = replace(config, heads=len(shard.heads.kept), kv_heads=len(shard.kv_heads.kept), mlp_width=len(shard.mlp.kept))
    loader = decoder_loader(settings, own)
    group = RankGroup(rank, size, loader.kernels.options)
    kernels: Any = ShardedKernels(loader.kernels, group)
    loader.kernels, loader.weights = kernels, ShardWeights(loader.weights, config, shard)
    decoder = loader.decoder()
    layers = tuple(replace(layer, out=Partial(layer.out), down=Partial(layer.down)) for layer in decoder.layers)
    return replace(decoder, layers=layers), group
