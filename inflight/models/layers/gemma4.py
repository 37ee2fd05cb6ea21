"""What is particular to Gemma 4: heads by kind of layer, shared caches, and all that follows attention in a layer."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Self

from inflight.kernels.interface import Norm
from inflight.models.checkpoints.values import Values, read_size, require
from inflight.models.layers.attention import HEAD_NORMS, AttentionConfig, AttentionStyle
from inflight.models.layers.experts import Experts, ExpertsConfig, ExpertsStyle
from inflight.models.layers.interface import FeedForward
from inflight.models.layers.linear import Cut, Dense, ForwardPass, Stream
from inflight.models.layers.mlp import Mlp, MlpConfig, MlpStyle

if TYPE_CHECKING:
    from torch import Tensor

    from inflight.kernels.reference_checks import ReferenceChecks
    from inflight.models.layers.loader import Loader

ATTENTION = AttentionStyle(head_norms=HEAD_NORMS, value_norm=True)
KEYS_AS_VALUES = replace(ATTENTION, qkv=(*ATTENTION.qkv[:2], ATTENTION.qkv[1]))
EXPERTS = ExpertsStyle(experts="experts", router="router.proj", expert_scales="router.per_expert_scale")
EXPERT_NORMS = "post_feedforward_layernorm_1", "pre_feedforward_layernorm_2", "post_feedforward_layernorm_2"


def _own_caches(values: Values) -> int:
    """The layers after so many use the keys and values of the last of those that is of their kind."""
    return int(values["num_hidden_layers"] - (values.get("num_kv_shared_layers") or 0))


def read_gemma4_attention(values: Values, layer: int) -> AttentionConfig:
    count = values["num_hidden_layers"]
    kinds = values["layer_types"] or (["sliding_attention"] * 5 + ["full_attention"]) * count
    kinds = [*kinds[: count - 1], "full_attention"]
    full, owner = kinds[layer] == "full_attention", layer
    if layer >= _own_caches(values):
        alike = [each for each in range(_own_caches(values)) if kinds[each] == kinds[layer]]
        if not alike:
            raise ValueError(f"num_kv_shared_layers leaves no {kinds[layer]} layer with a cache")
        owner = alike[-1]
    same = full and values.get("attention_k_eq_v")
    if values["per_layer_config"] is not None:  # newer files spell it so
        changes = {int(at): each for at, each in values["per_layer_config"].items()}.get(owner, {})
    else:
        changes = {"head_dim": values["global_head_dim"]} if full else {}
        if same and values.get("num_global_key_value_heads"):
            changes["num_key_value_heads"] = values["num_global_key_value_heads"]
    for key in changes:
        require("per_layer_config's key", key, ["head_dim", "num_key_value_heads"])
    config = (KEYS_AS_VALUES if same else ATTENTION)({**values, **changes, "layer_types": kinds}, layer)
    return replace(config, scale=1.0, cache_layer=owner, borrows=owner != layer)


def read_gemma4_feed_forward(values: Values, layer: int) -> Gemma4Config:
    inner = read_size(values, "intermediate_size")
    doubled = bool(values.get("use_double_wide_mlp")) and layer >= _own_caches(values)
    return Gemma4Config(
        layer=layer,
        mlp=MlpStyle()({**values, "intermediate_size": inner * (1 + doubled)}, layer),
        experts=EXPERTS.read(values) if values.get("enable_moe_block") else None,
        input_width=int(values["hidden_size_per_layer_input"] or 0),
    )


@dataclass(frozen=True, kw_only=True)
class Gemma4Config:
    """Implements `FeedForwardConfig`."""

    layer: int = field(compare=False)
    mlp: MlpConfig
    experts: ExpertsConfig | None  # beside the MLP
    input_width: int  # of the layer's own embedding of each token

    def __str__(self) -> str:
        return str(self.experts or self.mlp)

    @property
    def parameters(self) -> int:
        dense = self.mlp.parameters + 3 * self.input_width * self.mlp.width
        return dense + (self.experts.parameters if self.experts else 0)

    @property
    def most_ranks(self) -> int:
        return min(self.mlp.most_ranks, (self.experts or self.mlp).most_ranks)

    def shard(self, rank: int, ranks: int) -> Self:
        return replace(self, mlp=self.mlp.shard(rank, ranks), experts=self.experts and self.experts.shard(rank, ranks))

    def load(self, loader: Loader, prefix: str) -> Gemma4FeedForward:
        width, own = Cut.all_of(self.mlp.width), Cut.all_of(self.input_width)

        def norm(name: str) -> Norm:
            return loader.norm(prefix + name, width.size)

        experts = own_input = None
        if self.experts:
            router_norm = Norm(loader.vector(prefix + "router.scale", width.size) * width.size**-0.5, loader.norm_eps)
            experts = self.experts.load(loader, prefix), router_norm, list(map(norm, EXPERT_NORMS))
        if own.size:
            own_input = (
                loader.linear([prefix + "per_layer_input_gate"], [own], width, activation=self.mlp.activation),
                loader.linear([prefix + "per_layer_projection"], [width], own),
                norm("post_per_layer_input_norm"),
            )
        output_norm, scalar = norm("post_feedforward_layernorm"), float(loader.tensor(prefix + "layer_scalar", 1))
        (own_input[2] if own_input else output_norm).weight.mul_(scalar)
        return Gemma4FeedForward(self, self.mlp.load(loader, prefix), experts, output_norm, own_input, scalar)


@dataclass(frozen=True)
class Gemma4FeedForward(FeedForward):
    config: Gemma4Config
    mlp: Mlp
    experts: tuple[Experts, Norm, list[Norm]] | None  # with the router's norm, and EXPERT_NORMS
    output_norm: Norm
    own_input: tuple[Dense, Dense, Norm] | None  # a gate for the layer's embedding, and its way into the stream
    scalar: float  # multiplies the stream at the layer's end. The last norm's weights have it too.

    def forward(self, run: ForwardPass, x: Stream) -> Tensor:
        kernels, residual, delta = run.kernels, x.residual, self.mlp.forward(run, x)
        if self.experts:
            experts, router_norm, (after_mlp, before_experts, after_experts) = self.experts
            logits = run.norm_linear(Stream(residual, None, router_norm), experts.scorer)
            mixed = experts.apply(run, kernels.norm(residual, before_experts), logits)
            delta = kernels.norm(delta, after_mlp)
            kernels.multiply_add(delta, addend=kernels.norm(mixed, after_experts))
        delta = kernels.norm(delta, self.output_norm)
        if self.own_input:
            (gate, projection, norm), width = self.own_input, self.config.input_width
            assert run.layer_inputs is not None
            kernels.multiply_add(residual, addend=delta)
            gated = run.linear(residual, gate)
            kernels.multiply_add(gated, kernels.columns(run.layer_inputs, self.config.layer * width, width))
            delta = kernels.norm(run.linear(gated, projection), norm)
        kernels.multiply_add(residual, self.scalar)
        return delta

    def check(self, checks: ReferenceChecks, block_size: int) -> dict[str, float]:
        return self.mlp.check(checks, block_size) | (self.experts[0].check(checks, block_size) if self.experts else {})
