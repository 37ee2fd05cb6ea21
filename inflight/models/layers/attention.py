"""The usual mixer: attention, with grouped queries and an optional sliding window."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Self

from inflight.kernels.interface import Attention, CacheShape, Norm
from inflight.models.checkpoints.values import Values, read_size
from inflight.models.layers.cache import Kept
from inflight.models.layers.interface import Mixer
from inflight.models.layers.linear import Cut, Dense, ForwardPass, Module, Stream
from inflight.models.layers.rotary import Rotary, read_rotary

if TYPE_CHECKING:
    from torch import Tensor

    from inflight.kernels.reference_checks import ReferenceChecks
    from inflight.models.layers.loader import Loader

HEAD_NORMS = ("self_attn.q_norm", "self_attn.k_norm")


@dataclass(frozen=True, kw_only=True, eq=False)
class AttentionStyle:
    """How a family names this part's tensors, and where it departs from Llama."""

    qkv: tuple[str, ...] = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj")  # or one that holds all three
    head_norms: tuple[str, ...] = ()  # of queries, of keys
    norm_all_heads: bool = False  # those two span a token's heads, and not each one
    value_norm: bool = False  # with no weights
    gated: bool = False  # each head's query is followed by a gate for its result
    sinks: str | None = None
    out: str = "self_attn.o_proj"
    qkv_bias: bool = False  # whatever config.json says
    out_bias: bool | None = None  # whatever config.json says, unless it is None
    rotary: bool = True
    partial_rotary: bool = False  # whether partial_rotary_factor counts
    query_growth: bool = False  # whether that of `Rotary` does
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
        rope = values, head_dim, bool(window), self.rope_aliases, self.partial_rotary
        return AttentionConfig(
            style=self,
            # No later step reads an encoder's keys and values, so each layer writes over those of the first.
            cache_layer=layer if self.causal else 0,
            width=width,
            heads=Cut.all_of(heads),
            kv_heads=Cut.all_of(kv_heads),
            head_dim=head_dim,
            normed=bool(self.head_norms and values.get("use_qk_norm", True)),
            biased=bool(values.get("attention_bias")),
            scale=float(values.get("attention_multiplier", values.get("query_pre_attn_scalar", head_dim) ** -0.5)),
            softcap=float(values.get("attn_logit_softcapping") or 0),
            window=window,
            rotary=read_rotary(*rope) if self.rotary else None,
        )


@dataclass(frozen=True, kw_only=True)
class AttentionConfig:
    """Implements `MixerConfig`."""

    style: AttentionStyle
    cache_layer: int = field(compare=False)  # whose keys and values it uses
    borrows: bool = False  # those are an earlier layer's, and it makes none
    width: int
    inputs: int = 1  # vectors of that width, side by side, from which queries, keys and values are made
    heads: Cut
    kv_heads: Cut
    head_dim: int
    normed: bool
    biased: bool
    scale: float
    softcap: float
    window: int  # 0 for none
    rotary: Rotary | None

    def __str__(self) -> str:
        return f"{self.heads.size} attention heads"

    @property
    def parameters(self) -> int:
        heads = (2 + self.style.gated) * self.heads.size + (0 if self.borrows else 2 * self.kv_heads.size)
        return heads * self.head_dim * self.width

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
        style, width, dim, rotary = self.style, Cut.all_of(self.width), self.head_dim, self.rotary
        queries, keys, biased = self.heads.times(dim), self.kv_heads.times(dim), self.biased or style.qkv_bias
        group, index = loader.cache_layout.places[self.keeps[0]]
        qkv: list[str | Module] = [prefix + name for name in style.qkv]
        outputs, norm_names, gate = (
            [queries, keys, keys],
            [prefix + name for name in style.head_norms * self.normed],
            None,
        )
        factors = loader.cache_factors(prefix, self.cache_layer, self.borrows)
        if self.borrows:
            for unused in *style.qkv[1:], *style.head_norms[1:]:
                loader.weights.discard(f"{prefix}{unused}.")
                if loader.adapters:
                    loader.adapters.discard(prefix + unused)
            del qkv[1:], outputs[1:], norm_names[1:]
        elif len(set(qkv)) == 2:  # one matrix gives keys and values
            qkv[1:] = [loader.module(prefix + style.qkv[1], keys.whole, self.width, biased)] * 2
        if style.gated:
            both = loader.module(prefix + style.qkv[0], 2 * queries.whole, self.width, biased)
            qkv[0], gates = (
                both.rows([at for at in range(2 * queries.whole) if at // dim % 2 == half]) for half in (0, 1)
            )
            gate = loader.linear([gates], [queries], width, activation="sigmoid")
        spans = outputs if style.norm_all_heads else [Cut.all_of(dim)] * 2
        norms = [(loader.norm(name, span.whole), span) for name, span in zip(norm_names, spans, strict=False)]
        head_norms = [None] if style.norm_all_heads or not norms else [norm for norm, _ in norms]
        growth = style.query_growth and rotary and rotary.query_growth
        sinks = loader.vector(prefix + style.sinks, self.heads.whole) if style.sinks else None
        return SelfAttention(
            config=self,
            group=group,
            qkv=loader.linear(qkv, outputs, width.times(self.inputs), biased=biased),
            wide_norms=norms if style.norm_all_heads else (),
            attention=Attention(
                layer=index,
                causal=style.causal,
                scale=self.scale / factors[0],
                cache_factors=factors,
                rotary=loader.rotary_table(rotary) if rotary else None,
                query_norm=head_norms[0],
                key_norm=head_norms[-1],
                value_norm=Norm(loader.filled(dim, 1), loader.norm_eps) if style.value_norm else None,
                query_scales=loader.query_scales(*growth) if growth else None,
                sinks=None if sinks is None else sinks.narrow_copy(0, self.heads.start, self.heads.size),
                window=self.window,
                softcap=self.softcap,
            ),
            gate=gate,
            out=loader.linear([prefix + style.out], [width], queries, biased=self.out_biased),
        )

    @property
    def out_biased(self) -> bool:
        return self.biased if self.style.out_bias is None else self.style.out_bias


@dataclass(frozen=True, kw_only=True)
class SelfAttention(Mixer):
    config: AttentionConfig
    group: int  # of the cache
    qkv: Dense
    wide_norms: Sequence[tuple[Norm, Cut]]  # over all queries and all keys, with this rank's stretch of each; or none
    attention: Attention
    gate: Dense | None
    out: Dense

    def mix(self, run: ForwardPass, x: Stream) -> Tensor:
        qkv = run.norm_linear(x, self.qkv)
        mixed = self.attend(run, self._norm_all_heads(run, qkv) if self.wide_norms else qkv)
        if self.gate:
            run.kernels.multiply_add(mixed, run.norm_linear(x._replace(delta=None), self.gate))
        return mixed

    def _norm_all_heads(self, run: ForwardPass, qkv: Tensor) -> Tensor:
        kernels, (query_norm, queries), (key_norm, keys) = run.kernels, *self.wide_norms
        if run.ranks.size == 1:
            return kernels.join(
                kernels.norm(kernels.columns(qkv, 0, queries.size), query_norm),
                kernels.norm(kernels.columns(qkv, queries.size, keys.size), key_norm),
                kernels.columns(qkv, queries.size + keys.size, keys.size),
            )
        parts = qkv.split([queries.size, keys.size, keys.size], dim=1)
        # In float64, so that the order of a sum does not show. Ranks that hold one key head count it once between them.
        squares = kernels.join(*(part.double().square().sum(dim=1, keepdim=True) for part in parts[:2]))
        squares[:, 1] *= self.config.heads.start % (queries.whole // keys.whole) == 0
        for part, total, (norm, own) in zip(parts, run.ranks.sum(squares).T, self.wide_norms, strict=False):
            part *= (total[:, None] / own.whole + norm.eps).rsqrt().float() * norm.weight.narrow(0, own.start, own.size)
        return qkv

    def attend(self, run: ForwardPass, qkv: Tensor) -> Tensor:
        plan = run.plans[self.group]
        run.kernels.write_kv(qkv, self.attention, plan)
        mixed = run.kernels.attend(qkv, self.attention, plan)
        if (factor := self.attention.cache_factors[1]) != 1:
            run.kernels.multiply_add(mixed, 1 / factor)
        return mixed

    def output(self, run: ForwardPass, mixed: Tensor) -> Tensor:
        return run.linear(mixed, self.out)

    def check(self, checks: ReferenceChecks, block_size: int) -> dict[str, float]:
        config = self.config
        shape = replace(config.keeps[0].shape, block_size=block_size)
        error = checks.attention(shape, self.attention, borrows=config.borrows)
        queries, keys = config.heads.size * config.head_dim, 0 if config.borrows else shape.kv_heads * config.head_dim
        qkv = checks.layer(queries + 2 * keys, config.width, biased=config.biased or config.style.qkv_bias)
        out = checks.layer(config.width, queries, biased=config.out_biased)
        gate = checks.layer(queries, config.width, activation="sigmoid") if self.gate else 0
        return {"windowed attention" if config.window else "attention": error, "linear": max(qkv, out, gate)}
