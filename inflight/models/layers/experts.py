"""A mixture of experts: a router sends each token to a few of many MLPs, and all tokens may pass through a shared one.

Ranks split each expert as they split an MLP, so their loads are even whatever the router chooses.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Self

from inflight.kernels.interface import Activation, Router
from inflight.kernels.quantized import Quantized, dequantized
from inflight.models.checkpoints.values import Values, read_size
from inflight.models.layers.interface import FeedForward
from inflight.models.layers.linear import Cut, Dense, ForwardPass, Module, Stream
from inflight.models.layers.mlp import Mlp, MlpConfig, MlpStyle

if TYPE_CHECKING:
    from torch import Tensor

    from inflight.kernels.reference_checks import ReferenceChecks
    from inflight.models.layers.loader import Loader

# Each counts only in a family whose defaults name it.
EXPERT_KEYS = (
    *("first_k_dense_replace", "decoder_sparse_step", "mlp_only_layers"),
    *("norm_topk_prob", "n_group", "topk_group", "routed_scaling_factor", "n_shared_experts"),
)


@dataclass(frozen=True, kw_only=True)
class ExpertsStyle:
    """How a family names this part's tensors, and where it departs from Qwen3."""

    experts: str = "mlp.experts"
    router: str = "mlp.gate"
    ranking_bias: str | None = None  # a router that has one scores by a sigmoid
    expert_scales: str | None = None
    shared: str | None = None
    shared_gate: str | None = None
    biased: bool = False  # the experts and the router
    activation: Activation | None = None  # whatever config.json says
    interleaved: bool = False  # stacked matrices are [experts, inputs, outputs], with gate and up in alternate outputs

    def __call__(self, values: Values, layer: int) -> ExpertsConfig | MlpConfig:
        if (
            layer < (values.get("first_k_dense_replace") or 0)
            or (layer + 1) % values.get("decoder_sparse_step", 1)
            or layer in (values.get("mlp_only_layers") or ())
        ):
            return MlpStyle()(values, layer)
        return self.read(values)

    def read(self, values: Values) -> ExpertsConfig:
        count, choices = read_size(values, "num_experts"), read_size(values, "num_experts_per_tok")
        groups, kept_groups = read_size(values, "n_group", 1), read_size(values, "topk_group", 1)
        if (
            count % groups
            or groups > max(count // 2, 1)
            or not choices * groups <= kept_groups * count <= groups * count
        ):
            raise ValueError(f"{choices} of {count} experts cannot be chosen from {kept_groups} of {groups} groups")

        def mlp(module: str, inner: int) -> MlpConfig:
            style = MlpStyle(up=(f"{module}.gate_proj", f"{module}.up_proj"), down=f"{module}.down_proj")
            return style({**values, "intermediate_size": inner, "mlp_bias": self.biased}, 0)

        inner = read_size(values, "moe_intermediate_size")
        shared = (
            values["shared_expert_intermediate_size"] if self.shared_gate else values.get("n_shared_experts", 0) * inner
        )
        expert = mlp(self.experts + ".{}", inner)
        return ExpertsConfig(
            style=self,
            expert=replace(expert, activation=self.activation or expert.activation),
            shared=mlp(self.shared, shared) if self.shared and shared else None,
            count=count,
            choices=choices,
            groups=groups,
            kept_groups=kept_groups,
            normalized=bool(values.get("norm_topk_prob", True)),
            scale=float(values.get("routed_scaling_factor", 1)),
        )


@dataclass(frozen=True, kw_only=True)
class ExpertsConfig:
    """Implements `FeedForwardConfig`."""

    style: ExpertsStyle
    expert: MlpConfig  # its tensors' names have a place for the expert's number
    shared: MlpConfig | None
    count: int
    # As in `Router`:
    choices: int
    groups: int
    kept_groups: int
    normalized: bool
    scale: float

    def __str__(self) -> str:
        return f"experts of {self.expert.inner.size}"

    @property
    def parameters(self) -> int:
        return self.count * (self.expert.parameters + self.expert.width) + (
            self.shared.parameters if self.shared else 0
        )

    @property
    def most_ranks(self) -> int:
        return min(self.expert.most_ranks, (self.shared or self.expert).most_ranks)

    def shard(self, rank: int, ranks: int) -> Self:
        return replace(
            self, expert=self.expert.shard(rank, ranks), shared=self.shared and self.shared.shard(rank, ranks)
        )

    def load(self, loader: Loader, prefix: str) -> Experts:
        style, count, width, gate = self.style, self.count, Cut.all_of(self.expert.width), None
        unadapted = replace(loader, adapters=None)  # so an adapter of the routed experts is refused
        mlps = [self.expert.assemble(unadapted, up, down) for up, down in self._modules(loader, prefix)]
        scales = loader.vector(prefix + style.expert_scales, count) if style.expert_scales else loader.filled(count, 1)
        if self.shared and style.shared_gate:
            gate = loader.linear([prefix + style.shared_gate], [Cut.all_of(1)], width, activation="sigmoid")
        return Experts(
            config=self,
            scorer=loader.linear(
                [prefix + style.router], [Cut.all_of(count)], width, biased=style.biased, sensitive=True
            ),
            router=Router(
                choices=self.choices,
                sigmoid=bool(style.ranking_bias),
                bias=loader.vector(prefix + style.ranking_bias, count)
                if style.ranking_bias
                else loader.filled(count, 0),
                groups=self.groups,
                kept_groups=self.kept_groups,
                normalized=self.normalized,
                scales=scales * self.scale,
            ),
            up=Dense(loader.kernels.stack([mlp.up.matrix for mlp in mlps]), False, quantized=mlps[0].up.quantized),
            down=Dense(loader.kernels.stack([mlp.down.matrix for mlp in mlps]), mlps[0].down.partial),
            shared=self.shared.load(loader, prefix) if self.shared else None,
            shared_gate=gate,
        )

    def _modules(self, loader: Loader, prefix: str) -> Iterator[tuple[Sequence[str | Module], str | Module]]:
        """Each expert's layers. A checkpoint has them one by one, or stacked in two tensors."""
        expert, stacked = self.expert, f"{prefix}{self.style.experts}."
        if not loader.weights.has(stacked + "gate_up_proj"):
            for index in range(self.count):
                yield (
                    [prefix + name.format(index) for name in expert.style.up],
                    prefix + expert.style.down.format(index),
                )
            return
        ups = self._unstacked(loader, stacked + "gate_up_proj", 2 * expert.inner.whole, expert.width)
        downs = self._unstacked(loader, stacked + "down_proj", expert.width, expert.inner.whole)
        for up, down in zip(ups, downs, strict=True):
            yield [up.rows(slice(first, None, 2)) for first in (0, 1)] if self.style.interleaved else [up], down

    def _unstacked(self, loader: Loader, name: str, outputs: int, inputs: int) -> Iterator[Module]:
        turned = self.style.interleaved and not loader.weights.has(f"{name}_blocks")  # MXFP4 has outputs first
        rows, columns = (inputs, outputs) if turned else (outputs, inputs)
        weights = loader.weights.take(name, self.count, rows, columns)
        biases = loader.tensor(f"{name}_bias", self.count, outputs) if self.style.biased else None
        for index in range(self.count):
            weight = weights.narrow(0, index * rows, rows) if isinstance(weights, Quantized) else weights[index]
            weight = dequantized(weight).T.contiguous() if turned else weight
            yield Module(name, weight, None if biases is None else biases[index])


@dataclass(frozen=True, kw_only=True)
class Experts(FeedForward):
    config: ExpertsConfig
    scorer: Dense
    router: Router
    up: Dense  # these two are stacks
    down: Dense
    shared: Mlp | None
    shared_gate: Dense | None

    def forward(self, run: ForwardPass, x: Stream) -> Tensor:
        logits = run.norm_linear(x, self.scorer)
        return self.apply(run, run.kernels.norm(x.residual, x.norm), logits)

    def apply(self, run: ForwardPass, x: Tensor, logits: Tensor) -> Tensor:
        kernels = run.kernels
        routes = kernels.route(logits, self.router)
        hidden = kernels.grouped_linear(x, self.up.matrix, routes)
        mixed = kernels.combine(kernels.grouped_linear(hidden, self.down.matrix, routes), routes)
        if self.shared is None:
            return run.summed(mixed, self.down)
        hidden = run.linear(x, self.shared.up)
        if self.shared_gate:
            kernels.multiply_add(hidden, run.linear(x, self.shared_gate))
        return run.linear(hidden, self.shared.down, addend=mixed)

    def check(self, checks: ReferenceChecks, block_size: int) -> dict[str, float]:
        config, expert = self.config, self.config.expert
        coding = checks.options.stored if self.up.quantized else None
        compare = partial(
            checks.experts, self.router, biased=expert.biased, activation=expert.activation, coding=coding
        )
        # A GPU has another tile from 16 tokens an expert on, and for codes a third from 64.
        counts = 3, *(each * config.count // config.choices + 1 for each in (16, 64)[: 1 + checks.keeps_codes(coding)])
        errors = {
            "experts": max(compare(tokens=tokens, side=expert.width, inner=expert.inner.size) for tokens in counts),
            "router": checks.logits(config.count, expert.width, config.style.biased),
        }
        if self.shared_gate:
            errors["shared gate"] = checks.layer(1, expert.width, activation="sigmoid")
        return errors | (self.shared.check(checks, block_size) if self.shared else {})
