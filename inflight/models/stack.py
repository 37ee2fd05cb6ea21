"""What the decoder and the encoder share: an embedding, and a stack of layers."""

from dataclasses import dataclass
from typing import Any

from rich.console import Console
from rich.progress import track

from inflight.kernels.interface import AnyKernels
from inflight.kernels.ranks import RankGroup
from inflight.kernels.reference_checks import ReferenceChecks
from inflight.models.config import ModelConfig
from inflight.models.layers.cache import CacheLayout
from inflight.models.layers.interface import Layer
from inflight.models.layers.loader import Loader
from inflight.models.layers.table import Table


@dataclass(frozen=True, kw_only=True)
class Stack:
    config: ModelConfig
    kernels: AnyKernels
    ranks: RankGroup
    embedding: Table
    layers: tuple[Layer[Any, Any], ...]

    @property
    def vocab_size(self) -> int:
        return self.config.vocab_size

    @property
    def max_positions(self) -> int:
        return self.config.max_positions

    @property
    def cache_layout(self) -> CacheLayout:
        return self.config.cache_layout

    def kernel_errors(self, block_size: int) -> dict[str, float]:
        """Parts whose configs are equal are checked once."""
        layout, config = self.cache_layout, self.config
        room = layout.block_bytes(self.kernels, block_size) // len(layout.shapes)
        checks = ReferenceChecks(self.kernels, room if layout.pooled else 0)
        pairs = list(zip(config.layers, self.layers, strict=True))
        feed_forwards = {described.feed_forward: layer.feed_forward for described, layer in pairs}
        mixers = {described.mixer: layer.mixer for described, layer in pairs}
        norm = checks.make_norm(config.width, config.family.layer_norm)
        found = [
            {"norm": checks.product(inputs=config.width, norm=norm)},
            {"linear": checks.logits(self.embedding.held, config.width)},
            *(part.check(checks, block_size) for part in feed_forwards.values()),
            {"sample": checks.sample(config.vocab_size)},
            *(part.check(checks, block_size) for part in mixers.values()),
            {"adapters": checks.low_rank(config.width, [(20, 72), (0, 8), (8, 136)])} if config.adapters else {},
        ]
        return {name: max(other.get(name, 0.0) for other in found) for errors in found for name in errors}


def load_layers(config: ModelConfig, loader: Loader) -> tuple[Layer[Any, Any], ...]:
    names, width, console = config.family.names, config.width, Console(stderr=True)

    def load(index: int) -> Layer[Any, Any]:
        prefix, (mixer, feed_forward) = names.layer.format(index), config.layers[index]
        return Layer(
            mixer_norm=loader.norm(prefix + names.mixer_norm, width),
            mixer=mixer.load(loader, prefix),
            feed_forward_norm=loader.norm(prefix + names.feed_forward_norm, width),
            feed_forward=feed_forward.load(loader, prefix),
            output_norms=tuple(loader.norm(prefix + name, width) for name in names.output_norms),
        )

    indices = track(range(len(config.layers)), "Loading weights", console=console, transient=console.is_terminal)
    return tuple(map(load, indices))
