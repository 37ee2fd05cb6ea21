"""A layer is a mixer, which lets tokens see each other, and a feed-forward, which treats each token alone.

Each of these parts has a config, which is read from config.json, counts its weights, shards itself and loads the part.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Generic, NamedTuple, Protocol, Self, TypeVar

from inflight.kernels.interface import Norm
from inflight.models.layers.cache import Kept, KeptState
from inflight.models.layers.linear import ForwardPass, Stream

if TYPE_CHECKING:
    from torch import Tensor

    from inflight.kernels.reference_checks import ReferenceChecks
    from inflight.models.layers.loader import Loader


class LayerPart(Protocol):
    replayable: bool = True  # it only calls kernels: see `Kernels.replay`. If false, it may use torch freely.

    def check(self, checks: ReferenceChecks, block_size: int) -> dict[str, float]:
        """The error of each kernel that it uses, at its own shapes."""


class Mixer(LayerPart, Protocol):
    """In two halves, since in the last layer only the tokens that yield logits need the second."""

    def mix(self, run: ForwardPass, x: Stream) -> Tensor:
        """All that reads other tokens or writes the cache: [tokens, any width]."""

    def output(self, run: ForwardPass, mixed: Tensor) -> Tensor:
        """Some rows of `mix`'s result -> [rows, width]"""


class FeedForward(LayerPart, Protocol):
    def forward(self, run: ForwardPass, x: Stream) -> Tensor:
        """[tokens, width]"""


class PartConfig(Protocol):
    """Hashable, and equal to another if one check does for both. Its `str` is for messages: "9 attention heads"."""

    @property
    def parameters(self) -> int:
        """In its matrices; norms and biases are too few to count."""

    @property
    def most_ranks(self) -> int:
        """How many ways it can be split."""

    def shard(self, rank: int, ranks: int) -> Self:
        """One rank's share."""


class MixerConfig(PartConfig, Protocol):
    @property
    def keeps(self) -> Sequence[Kept | KeptState]:
        """What it needs of the cache."""

    @property
    def max_positions(self) -> int | None:
        """The longest sequence that it can take, if it sets a limit."""

    @property
    def pair_flops(self) -> int:
        """The arithmetic for one token to see one other."""

    def load(self, loader: Loader, prefix: str) -> Mixer: ...


class FeedForwardConfig(PartConfig, Protocol):
    def load(self, loader: Loader, prefix: str) -> FeedForward: ...


class LayerConfig(NamedTuple):
    mixer: MixerConfig
    feed_forward: FeedForwardConfig


SomeMixer = TypeVar("SomeMixer", bound=Mixer)
SomeFeedForward = TypeVar("SomeFeedForward", bound=FeedForward)


@dataclass(frozen=True, kw_only=True)
class Layer(Generic[SomeMixer, SomeFeedForward]):
    mixer_norm: Norm
    mixer: SomeMixer
    feed_forward_norm: Norm
    feed_forward: SomeFeedForward
    output_norms: tuple[Norm, ...]  # of the mixer's output and of the feed-forward's; or the first, or none
