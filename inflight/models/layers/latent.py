"""DeepSeek's latent attention. A token caches one short vector, which each head's key and value are linear in.

Those keys and values are never made. Each query is multiplied by its head's matrix for keys instead, and attends to the
cached vectors themselves; what it gathers is then multiplied by the head's matrix for values.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, Self

from inflight.kernels.interface import Attention, CacheShape, Norm
from inflight.kernels.quantized import dequantized
from inflight.models.checkpoints.values import Values, read_size
from inflight.models.layers.cache import Kept
from inflight.models.layers.interface import Mixer
from inflight.models.layers.linear import Cut, Dense, ForwardPass, Module, Stream
from inflight.models.layers.rotary import Rotary, read_rotary

if TYPE_CHECKING:
    from torch import Tensor

    from inflight.kernels.reference_checks import ReferenceChecks
    from inflight.models.layers.loader import Loader

INNER_NORM_EPS = 1e-6  # whatever rms_norm_eps is


def read_latent_attention(values: Values, layer: int) -> LatentConfig:
    plain_dim, rotary_dim = read_size(values, "qk_nope_head_dim"), read_size(values, "qk_rope_head_dim")
    rotary = read_rotary(values, rotary_dim, False, {})
    return LatentConfig(
        layer=layer,
        width=read_size(values, "hidden_size"),
        heads=Cut.all_of(read_size(values, "num_attention_heads")),
        query_rank=read_size(values, "q_lora_rank") if values["q_lora_rank"] else 0,
        latent=read_size(values, "kv_lora_rank"),
        plain_dim=plain_dim,
        rotary_dim=rotary_dim,
        value_dim=read_size(values, "v_head_dim"),
        rotary=rotary,
        interleaved=bool(values["rope_interleave"]),
    )


@dataclass(frozen=True, kw_only=True)
class LatentConfig:
    """Implements `MixerConfig`. Ranks divide the heads, and each keeps the whole cache."""

    layer: int = field(compare=False)
    width: int
    heads: Cut
    query_rank: int  # queries pass through a vector of this size; 0 for none
    latent: int
    plain_dim: int  # the part of a head's query and key that does not turn
    rotary_dim: int  # the part that does. All heads have the same in their keys, and it is cached before the latent.
    value_dim: int
    rotary: Rotary
    interleaved: bool  # neighbouring elements turn into each other

    def __str__(self) -> str:
        return f"{self.heads.size} attention heads"

    @property
    def parameters(self) -> int:
        query = (self.query_rank or self.width) * (self.plain_dim + self.rotary_dim)
        head = query + self.latent * (self.plain_dim + self.value_dim) + self.value_dim * self.width
        return self.heads.size * head + self.width * (self.query_rank + self.rotary_dim + self.latent)

    @property
    def pair_flops(self) -> int:
        return 2 * self.heads.size * (self.rotary_dim + 2 * self.latent)

    @property
    def keeps(self) -> Sequence[Kept]:
        head_dim = self.rotary_dim + self.latent
        return [
            Kept(self.layer, CacheShape(heads=self.heads.size, kv_heads=1, head_dim=head_dim, latent=self.latent), 0)
        ]

    @property
    def max_positions(self) -> int:
        return self.rotary.positions

    @property
    def most_ranks(self) -> int:
        return self.heads.whole

    def shard(self, rank: int, ranks: int) -> Self:
        return replace(self, heads=Cut.share(self.heads.whole, rank, ranks))

    def load(self, loader: Loader, prefix: str) -> LatentAttention:
        prefix, width, rank = prefix + "self_attn.", Cut.all_of(self.width), Cut.all_of(self.query_rank)
        latent, turning, plain = self.latent, self.rotary_dim, self.plain_dim
        queries, (group, index) = self.heads.times(plain + turning), loader.cache_layout.places[self.keeps[0]]
        order = [*range(0, turning, 2), *range(1, turning, 2)] if self.interleaved else list(range(turning))
        cached = loader.module(prefix + "kv_a_proj_with_mqa", latent + turning, self.width)
        cached = cached.rows([*(latent + each for each in order), *range(latent)])
        name, both, *_ = loader.module(prefix + "kv_b_proj", self.heads.whole * (plain + self.value_dim), latent)
        both = dequantized(both).view(self.heads.whole, -1, latent).narrow(0, self.heads.start, self.heads.size)
        to_keys = both.new_zeros(len(both), turning + latent, plain + turning)
        to_keys[:, turning:, :plain] = both[:, :plain].mT
        to_keys[:, range(turning), [plain + each for each in order]] = 1

        def by_head(matrices: Tensor) -> Any:
            outputs, inputs = map(Cut.all_of, matrices.shape[1:])
            layers = (loader.linear([Module(name, each)], [outputs], inputs, sensitive=True) for each in matrices)
            return loader.kernels.stack([layer.matrix for layer in layers])

        def norm(name: str, size: int) -> Norm:
            return replace(loader.norm(prefix + name, size), eps=INNER_NORM_EPS)

        query, query_outputs = ("q_a_proj", rank) if rank.size else ("q_proj", queries)
        return LatentAttention(
            config=self,
            group=group,
            first=loader.linear([prefix + query, cached], [query_outputs, Cut.all_of(turning + latent)], width),
            query_norm=norm("q_a_layernorm", rank.size) if rank.size else None,
            query_up=loader.linear([prefix + "q_b_proj"], [queries], rank) if rank.size else None,
            latent_norm=norm("kv_a_layernorm", latent),
            to_keys=by_head(to_keys),
            attention=Attention(
                layer=index,
                scale=self.rotary.sharpening**2 * (plain + turning) ** -0.5,
                rotary=loader.rotary_table(self.rotary),
            ),
            to_values=by_head(both[:, plain:]),
            out=loader.linear([prefix + "o_proj"], [width], self.heads.times(self.value_dim)),
        )


@dataclass(frozen=True, kw_only=True)
class LatentAttention(Mixer):
    config: LatentConfig
    group: int  # of the cache
    first: Dense  # gives the queries or what they are made from, the key's turning part, and the latent
    query_norm: Norm | None
    query_up: Dense | None
    latent_norm: Norm
    to_keys: Any  # a stack, with a matrix for each head
    attention: Attention
    to_values: Any  # likewise
    out: Dense

    def mix(self, run: ForwardPass, x: Stream) -> Tensor:
        config, kernels, plan = self.config, run.kernels, run.plans[self.group]
        first = run.norm_linear(x, self.first)
        start = config.query_rank or config.heads.size * (config.plain_dim + config.rotary_dim)
        queries = kernels.columns(first, 0, start)
        if self.query_norm and self.query_up:
            queries = run.norm_linear(Stream(queries, None, self.query_norm), self.query_up)
        queries_and_key = kernels.join(
            kernels.grouped_linear(queries, self.to_keys),
            kernels.columns(first, start, config.rotary_dim),
            kernels.norm(kernels.columns(first, start + config.rotary_dim, config.latent), self.latent_norm),
        )
        kernels.write_kv(queries_and_key, self.attention, plan)
        return kernels.attend(queries_and_key, self.attention, plan)

    def output(self, run: ForwardPass, mixed: Tensor) -> Tensor:
        return run.linear(run.kernels.grouped_linear(mixed, self.to_values), self.out)

    def check(self, checks: ReferenceChecks, block_size: int) -> dict[str, float]:
        config, heads = self.config, self.config.heads.size
        query, key = config.plain_dim + config.rotary_dim, config.rotary_dim + config.latent
        layers = [((config.query_rank or heads * query) + key, config.width), (config.width, heads * config.value_dim)]
        layers += [(heads * query, config.query_rank)] if config.query_rank else []
        norms = [checks.make_norm(size, False) for size in (config.latent, config.query_rank) if size]
        return {
            "latent attention": checks.attention(replace(config.keeps[0].shape, block_size=block_size), self.attention),
            "linear by head": max(
                checks.by_head(heads, *sides) for sides in ((key, query), (config.value_dim, config.latent))
            ),
            "linear": max(checks.layer(*sides) for sides in layers),
            "norm": max(checks.product(inputs=len(norm.weight), norm=norm) for norm in norms),
        }
