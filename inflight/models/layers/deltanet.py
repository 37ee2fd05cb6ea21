"""Gated DeltaNet, a mixer that sums up all earlier tokens in a state of fixed size. `Kernels.recur` defines it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate
from typing import TYPE_CHECKING, Self

from inflight.kernels.interface import Norm, Recurrence
from inflight.kernels.states import StateShape
from inflight.models.checkpoints.values import Values, read_size, require
from inflight.models.layers.attention import HEAD_NORMS, AttentionConfig, AttentionStyle
from inflight.models.layers.cache import KeptState
from inflight.models.layers.interface import Mixer
from inflight.models.layers.linear import Cut, Dense, ForwardPass, Stream

if TYPE_CHECKING:
    from torch import Tensor

    from inflight.kernels.reference_checks import ReferenceChecks
    from inflight.models.layers.loader import Loader

GATED_ATTENTION = AttentionStyle(head_norms=HEAD_NORMS, gated=True, partial_rotary=True)


@dataclass(frozen=True, kw_only=True)
class HybridStyle:
    """Qwen's layers: mostly gated DeltaNet, and some of gated attention."""

    by_head: bool  # the checkpoint has two matrices whose rows go head by head, and not four

    def __call__(self, values: Values, layer: int) -> DeltaNetConfig | AttentionConfig:
        layers, interval = range(values["num_hidden_layers"]), read_size(values, "full_attention_interval", 4)
        kinds = values["layer_types"] or [
            "linear_attention" if (at + 1) % interval else "full_attention" for at in layers
        ]
        if "full_attention" not in kinds[: len(layers)]:
            raise ValueError("no layer is of the type full_attention")
        if kinds[layer] == "full_attention":
            return GATED_ATTENTION(values, layer)
        require("hidden_act", values["hidden_act"], ["silu", "swish"])
        key_heads, heads, key_dim, value_dim, taps = (
            read_size(values, f"linear_{name}")
            for name in ("num_key_heads", "num_value_heads", "key_head_dim", "value_head_dim", "conv_kernel_dim")
        )
        if heads % key_heads:
            raise ValueError("linear_num_key_heads must divide linear_num_value_heads")
        shape = StateShape(
            key_heads=key_heads, group=heads // key_heads, key_dim=key_dim, value_dim=value_dim, taps=taps
        )
        return DeltaNetConfig(self, layer, read_size(values, "hidden_size"), Cut.all_of(key_heads), shape)


@dataclass(frozen=True)
class DeltaNetConfig:
    """Implements `MixerConfig`."""

    style: HybridStyle
    layer: int = field(compare=False)
    width: int
    key_heads: Cut
    shape: StateShape
    max_positions = None
    pair_flops = 0

    def __str__(self) -> str:
        return f"{self.key_heads.size} recurrent key heads"

    @property
    def parameters(self) -> int:
        shape = self.shape
        return shape.key_heads * (shape.channels + 2 * shape.group * (shape.value_dim + 1)) * self.width

    @property
    def keeps(self) -> Sequence[KeptState]:
        return [KeptState(self.layer, self.shape)]

    @property
    def most_ranks(self) -> int:
        return self.key_heads.whole

    def shard(self, rank: int, ranks: int) -> Self:
        own = Cut.share(self.key_heads.whole, rank, ranks)
        return replace(self, key_heads=own, shape=replace(self.shape, key_heads=own.size))

    def load(self, loader: Loader, prefix: str) -> DeltaNet:
        prefix, shape, (first, count, whole) = prefix + "linear_attn.", self.shape, self.key_heads
        keys, group, values = shape.key_dim, shape.group, shape.group * shape.value_dim
        own, heads = range(first, first + count), slice(first * group, (first + count) * group)

        def stretches(head: int, sizes: Sequence[int], by_head: bool = False) -> list[slice]:
            """A key head's rows of a tensor that has several parts, each of a size for each head."""
            starts = zip(accumulate(sizes, initial=0), sizes, strict=False)
            firsts = [head * sum(sizes) + start if by_head else whole * start + head * size for start, size in starts]
            return [slice(start, start + size) for start, size in zip(firsts, sizes, strict=True)]

        def joined(parts: dict[str, Sequence[int]], sensitive: bool = False) -> Dense:
            """Head by head, as the kernel takes them."""
            stored = {it: loader.module(prefix + it, whole * sum(sizes), self.width) for it, sizes in parts.items()}
            cuts = [
                (it, rows) for head in own for it in parts for rows in stretches(head, parts[it], self.style.by_head)
            ]
            outputs = [Cut.all_of(rows.stop - rows.start) for _, rows in cuts]
            modules = [stored[it].rows(rows) for it, rows in cuts]
            return loader.linear(modules, outputs, Cut.all_of(self.width), sensitive=sensitive)

        convolved = [keys, keys, values]
        if self.style.by_head:
            inputs, gates = joined({"in_proj_qkvz": [*convolved, values]}), joined({"in_proj_ba": [group, group]}, True)
        else:
            inputs = joined({"in_proj_qkv": convolved, "in_proj_z": [values]})
            gates = joined({"in_proj_b": [group], "in_proj_a": [group]}, True)
        taps = loader.tensor(prefix + "conv1d.weight", whole * shape.channels, 1, shape.taps)
        order = [row for head in own for rows in stretches(head, convolved) for row in range(rows.start, rows.stop)]
        taps = taps[order].view(count, -1, shape.taps).mT
        recurrence = Recurrence(
            layer=loader.cache_layout.state_places[self.layer],
            convolution=taps.float().contiguous().to(loader.kernels.options.device),
            rates=loader.vector(prefix + "A_log", whole * group)[heads].exp(),
            biases=loader.vector(prefix + "dt_bias", whole * group)[heads].clone(),
            norm=Norm(loader.vector(prefix + "norm.weight", shape.value_dim), loader.norm_eps),
        )
        out = loader.linear([prefix + "out_proj"], [Cut.all_of(self.width)], self.key_heads.times(values))
        return DeltaNet(width=self.width, shape=shape, inputs=inputs, gates=gates, recurrence=recurrence, out=out)


@dataclass(frozen=True, kw_only=True)
class DeltaNet(Mixer):
    width: int
    shape: StateShape
    inputs: Dense
    gates: Dense  # apart, since an error in a decay lasts
    recurrence: Recurrence
    out: Dense

    def mix(self, run: ForwardPass, x: Stream) -> Tensor:
        inputs, gates = run.norm_linear(x, self.inputs), run.norm_linear(x._replace(delta=None), self.gates)
        return run.kernels.recur(inputs, gates, self.recurrence, run.plans[-1])

    def output(self, run: ForwardPass, mixed: Tensor) -> Tensor:
        return run.linear(mixed, self.out)

    def check(self, checks: ReferenceChecks, block_size: int) -> dict[str, float]:
        shape, heads = self.shape, self.shape.key_heads * self.shape.group
        products = (
            checks.layer(shape.key_heads * shape.channels + heads * shape.value_dim, self.width),
            checks.layer(2 * heads, self.width, sensitive=True),
            checks.layer(self.width, heads * shape.value_dim),
        )
        return {"recurrence": checks.recurrence(shape), "linear": max(products)}
