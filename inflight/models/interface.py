"""What a runner needs of a model that generates text."""

from typing import Protocol

from torch import Tensor

from inflight.kernels.batch import Batch
from inflight.kernels.interface import AnyKernels
from inflight.models.layers.cache import CacheLayout, KVCache


class Model(Protocol):
    @property
    def kernels(self) -> AnyKernels: ...

    @property
    def vocab_size(self) -> int: ...

    @property
    def max_positions(self) -> int: ...

    @property
    def cache_layout(self) -> CacheLayout:
        """What it keeps between steps. The runner allocates that."""

    def forward(self, batch: Batch, cache: KVCache) -> Tensor:
        """Compute the batch's tokens into the cache. Returns the hidden states of its output rows: [outputs, width]."""

    def logits(self, hidden: Tensor) -> Tensor:
        """[rows, width] -> [rows, vocabulary], float32"""

    def kernel_errors(self, block_size: int) -> dict[str, float]:
        """Each kernel's distance from the reference at this model's shapes, as a share of what its precision allows."""
