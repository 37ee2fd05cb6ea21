"""Forward passes as CUDA graphs, one for each bucket of token counts. Mixed steps use them too."""

from bisect import bisect_left
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from inflight.engine.runners.device import Cuda
from inflight.engine.runners.inputs import HostBatch

Forward = Callable[[Sequence[Tensor]], Tensor]  # from the fields of a `HostBatch`, on the device, to hidden states

# Above the last, the GPU takes longer over a step than Python takes to launch it.
BUCKETS = (1, 2, 4, 8, *range(16, 256, 16), *range(256, 1024, 32), *range(1024, 2049, 128))


def buckets_for(max_num_tokens: int) -> list[int]:
    return sorted({min(bucket, max_num_tokens) for bucket in BUCKETS})


class Graphs:
    """A graph freezes its kernels' arguments, so each has input tensors of its own that a step is copied into."""

    def __init__(self, device: Cuda, forward: Forward, buckets: Sequence[int], seats: int) -> None:
        self._device, self._forward, self._buckets, self._seats = device, forward, buckets, seats
        self._hidden: Tensor | None = None  # shared by all: a step is sampled before the next is launched
        # The largest goes first, so that the others fit in the scratch memory that it leaves.
        self._graphs = {bucket: self._capture(bucket) for bucket in reversed(buckets)}

    def pad(self, batch: HostBatch) -> HostBatch:
        index = bisect_left(self._buckets, len(batch.token_ids))
        return batch if index == len(self._buckets) else self._padded(batch, self._buckets[index])

    def run(self, inputs: Sequence[Tensor]) -> Tensor:
        """The hidden states of a batch that went through `pad`."""
        graph = self._graphs.get(len(inputs[0]))
        return graph(inputs) if graph else self._forward(inputs)

    def _padded(self, batch: HostBatch, bucket: int) -> HostBatch:
        return batch.padded(bucket, min(bucket, self._seats))

    def _capture(self, bucket: int) -> Forward:
        nothing = HostBatch(*[np.zeros(0, np.int32)] * len(HostBatch._fields))
        frozen = list(self._device.upload(*self._padded(nothing, bucket)))
        if self._hidden is None:
            self._hidden = self._forward(frozen)
        hidden = self._hidden[:bucket]

        def work() -> None:
            hidden.copy_(self._forward(frozen))

        replay = self._device.capture(work)

        def run(inputs: Sequence[Tensor]) -> Tensor:
            torch._foreach_copy_(frozen, list(inputs))
            replay()
            return hidden

        return run
