"""The usual feed-forward: two linear layers, with an activation and perhaps a gate between them."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Self

from inflight.kernels.interface import Activation
from inflight.models.checkpoints.values import Values, read_size, require
from inflight.models.layers.interface import FeedForward
from inflight.models.layers.linear import Cut, Dense, ForwardPass, Module, Stream

if TYPE_CHECKING:
    from torch import Tensor

    from inflight.kernels.reference_checks import ReferenceChecks
    from inflight.models.layers.loader import Loader

ACTIVATIONS: dict[str, Activation] = {
    "silu": "silu",
    "swish": "silu",
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
}
SHARD_UNIT = 16  # FP8 products need sides that are multiples of this


@dataclass(frozen=True, kw_only=True)
class MlpStyle:
    """How a family names this part's tensors, and where it departs from Llama."""

    up: tuple[str, ...] = ("mlp.gate_proj", "mlp.up_proj")  # or one that holds both
    down: str = "mlp.down_proj"
    gated: bool = True
    biased: bool = False  # whatever config.json says

    def __call__(self, values: Values, layer: int) -> MlpConfig:
        require("hidden_act", values["hidden_act"], list(ACTIVATIONS))
        width = read_size(values, "hidden_size")
        return MlpConfig(
            style=self,
            width=width,
            inner=Cut.all_of(read_size(values, "intermediate_size", 4 * width)),
            activation=ACTIVATIONS[values["hidden_act"]],
            biased=self.biased or bool(values.get("mlp_bias")),
        )


@dataclass(frozen=True, kw_only=True)
class MlpConfig:
    """Implements `FeedForwardConfig`."""

    style: MlpStyle
    width: int
    inner: Cut
    activation: Activation
    biased: bool

    def __str__(self) -> str:
        return f"an MLP of {self.inner.size}"

    @property
    def parameters(self) -> int:
        return (2 + self.style.gated) * self.inner.size * self.width

    @property
    def most_ranks(self) -> int:
        return self.inner.whole // math.gcd(self.inner.whole, SHARD_UNIT)

    def shard(self, rank: int, ranks: int) -> Self:
        units = self.most_ranks
        return replace(self, inner=Cut.share(units, rank, ranks).times(self.inner.whole // units))

    def load(self, loader: Loader, prefix: str) -> Mlp:
        return self.assemble(loader, [prefix + name for name in self.style.up], prefix + self.style.down)

    def assemble(self, loader: Loader, up: Sequence[str | Module], down: str | Module) -> Mlp:
        style, width, biased = self.style, Cut.all_of(self.width), self.biased
        halves = [self.inner] * (1 + style.gated)
        return Mlp(
            config=self,
            up=loader.linear(up, halves, width, biased=biased, activation=self.activation, gated=style.gated),
            down=loader.linear([down], [width], self.inner, biased=biased),
        )


@dataclass(frozen=True, kw_only=True)
class Mlp(FeedForward):
    config: MlpConfig
    up: Dense
    down: Dense

    def forward(self, run: ForwardPass, x: Stream) -> Tensor:
        return run.mlp(x, self.up, self.down)

    def check(self, checks: ReferenceChecks, block_size: int) -> dict[str, float]:
        config = self.config
        return checks.mlp(config.width, config.inner.size, config.activation, config.style.gated, config.biased)
