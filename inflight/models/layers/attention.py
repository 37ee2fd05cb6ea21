"""The usual mixer: attention, with grouped queries and an optional sliding window."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Self

from inflight.kernels.interface import Attention, CacheShape
from inflight.models.checkpoints.values import Values, read_size
from inflight.models.layers.cache import Kept
from inflight.models.layers.interface import Mixer
from inflight.models.layers.linear import Cut, Dense, ForwardPass, Stream
from inflight.models.layers.rotary import Rotary, read_rotary

if TYPE_CHECKING:
    from torch import Tensor

    from inflight.kernels.reference_checks import ReferenceChecks
    from inflight.models.layers.loader import Loader


@dataclass(frozen=True, kw_only=True, eq=False)
class AttentionStyle:
    """How a family names this part's tensors, and where it departs from Llama."""

    qkv: tuple[str, ...] = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj")  # or one that holds all three
    head_norms: tuple[str, ...] = ()  # of queries, of keys
    out: str = "self_attn.o_proj"
    qkv_bias: bool = False  # whatever config.json says
    out_bias: bool | None = None  # whatever config.json says, unless it is None
    rotary: bool = True
    rope_aliases: Mapping[str, str] = field(default_factory=dict)  # what the family means by a rope_type
    slides: Callable[[Values, int], bool] = lambda values, layer: False  # whether a layer has the sliding window
    causal: bool = True

    def __call__(self, values: Values, layer: int) -> AttentionConfig:
        width, heads = read_size(values, "hidden_size"), read_size(values, "num_attention_heads")
        head_dim = read_size(values, "head_dim", width // heads)
        kv_heads = read_size(values, "num_key_value_heads", heads)
        if heads % kv_heads or head_dim % 2:
            raise ValueError("num_key_value_heads must divide num_attention_heads, and head_dim must be even")
        kinds = values.get("layer_types")
        slides = kinds[layer] == "sliding_attention" if kinds else self.slides(values, layer)
        window = int(values.get("sliding_window") or 0) if slides else 0
        return AttentionConfig(
            style=self,
            # No later step reads an encoder's keys and values, so each layer writes over those of the first.
            cache_layer=layer if self.causal else 0,
            width=width,
            heads=Cut.all_of(heads),
            kv_heads=Cut.all_of(kv_heads),
            head_dim=head_dim,
            biased=bool(values.get("attention_bias")),
            scale=float(values.get("attention_multiplier", values.get("query_pre_attn_scalar", head_dim) ** -0.5)),
            softcap=float(values.get("attn_logit_softcapping") or 0),
            window=window,
            rotary=read_rotary(values, head_dim, bool(window), self.rope_aliases) if self.rotary else None,
        )


@dataclass(frozen=True, kw_only=True)
class AttentionConfig:
    """Implements `MixerConfig`."""

    style: AttentionStyle
    cache_layer: int = field(compare=False)  # whose keys and values it uses
    width: int
    heads: Cut
    kv_heads: Cut
    head_dim: int
    biased: bool
    scale: float
    softcap: float
    window: int  # 0 for none
    rotary: Rotary | None

    def __str__(self) -> str:
        return f"{self.heads.size} attention heads"

    @property
    def parameters(self) -> int:
        return 2 * (self.heads.size + self.kv_heads.size) * self.head_dim * self.width

    @property
    def pair_flops(self) -> int:
        return 4 * self.heads.size * self.head_dim

    @property
    def keeps(self) -> Sequence[Kept]:
        shape = CacheShape(heads=self.heads.size, kv_heads=self.kv_heads.size, head_dim=self.head_dim)
        return [Kept(self.cache_layer, shape, self.window)]

    @property
    def max_positions(self) -> int | None:
        return self.rotary.positions if self.rotary else None

    @property
    def most_ranks(self) -> int:
        return self.heads.whole

    def shard(self, rank: int, ranks: int) -> Self:
        """A key head stays with its queries. With more ranks than key heads, several hold each and divide those."""
        heads, kv_heads = self.heads.whole, self.kv_heads.whole
        group = heads // kv_heads
        if ranks <= kv_heads:
            own = Cut.share(kv_heads, rank, ranks)
            return replace(self, heads=own.times(group), kv_heads=own)
        held = [each * kv_heads // ranks for each in range(ranks)]  # the key head of each rank
        head = held[rank]
        own = Cut.share(group, rank - held.index(head), held.count(head))
        return replace(self, heads=Cut(head * group + own.start, own.size, heads), kv_heads=Cut(head, 1, kv_heads))

    def load(self, loader: Loader, prefix: str) -> SelfAttention:
        style, width = self.style, Cut.all_of(self.width)
        queries, keys = self.heads.times(self.head_dim), self.kv_heads.times(self.head_dim)
        group, index = loader.cache_layout.places[self.keeps[0]]
        norms = [loader.norm(prefix + name, self.head_dim) for name in style.head_norms]
        qkv = [prefix + name for name in style.qkv]
        return SelfAttention(
            config=self,
            group=group,
            qkv=loader.linear(qkv, [queries, keys, keys], width, biased=self.biased or style.qkv_bias),
            attention=Attention(
                layer=index,
                causal=style.causal,
                scale=self.scale,
                rotary=loader.rotary_table(self.rotary) if self.rotary else None,
                query_norm=norms[0] if norms else None,
                key_norm=norms[1] if norms else None,
                window=self.window,
                softcap=self.softcap,
            ),
            out=loader.linear(
                [prefix + style.out], [width], queries, biased=self.biased if style.out_bias is None else style.out_bias
            ),
        )


@dataclass(frozen=True, kw_only=True)
class SelfAttention(Mixer):
    config: AttentionConfig
    group: int  # of the cache
    qkv: Dense
    attention: Attention
    out: Dense

    def mix(self, run: ForwardPass, x: Stream) -> Tensor:
        return self.attend(run, run.norm_linear(x, self.qkv))

    def attend(self, run: ForwardPass, qkv: Tensor) -> Tensor:
        plan = run.plans[self.group]
        run.kernels.write_kv(qkv, self.attention, plan)
        return run.kernels.attend(qkv, self.attention, plan)

    def output(self, run: ForwardPass, mixed: Tensor) -> Tensor:
        return run.linear(mixed, self.out)

    def check(self, checks: ReferenceChecks, block_size: int) -> dict[str, float]:
        config = self.config
        error = checks.attention(replace(config.keeps[0].shape, block_size=block_size), self.attention)
        queries, keys, style = config.heads.size * config.head_dim, config.kv_heads.size * config.head_dim, config.style
        qkv = checks.layer(queries + 2 * keys, config.width, biased=config.biased or style.qkv_bias)
        out = checks.layer(config.width, queries, biased=config.biased or style.out_bias)
        return {"windowed attention" if config.window else "attention": error, "linear": max(qkv, out)}
