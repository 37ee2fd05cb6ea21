"""Forward passes as CUDA graphs, one for each bucket of token counts. Mixed steps use them too."""

from bisect import bisect_left
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from inflight.engine.forward.device import Array, Device, arrays_in
from inflight.engine.forward.inputs import BatchInputs, empty_batch, padded

Forward = Callable[[BatchInputs[Tensor]], Tensor]  # gives hidden states

# Above the last, the GPU takes longer over a step than Python takes to launch it.
BUCKETS = (1, 2, 4, 8, *range(16, 256, 16), *range(256, 1024, 32), *range(1024, 2049, 128))


def buckets_for(max_num_tokens: int) -> list[int]:
    return sorted({min(bucket, max_num_tokens) for bucket in BUCKETS})


class Graphs:
    """A graph freezes its kernels' arguments, so each has input tensors of its own that a step is copied into."""

    def __init__(self, device: Device, forward: Forward, buckets: Sequence[int], seats: int, groups: int) -> None:
        self._device, self._forward, self._buckets, self._seats = device, forward, buckets, seats
        self._empty = empty_batch(groups)
        self._hidden: Tensor | None = None  # shared by all: a step is sampled before the next is launched
        # The largest goes first, so that the others fit in the scratch memory that it leaves.
        self._graphs = {bucket: self._capture(bucket) for bucket in reversed(buckets)}

    def pad(self, batch: BatchInputs[Array]) -> BatchInputs[Array]:
        index = bisect_left(self._buckets, len(batch.token_ids))
        return batch if index == len(self._buckets) else self._padded(batch, self._buckets[index])

    def run(self, inputs: BatchInputs[Tensor]) -> Tensor:
        """The hidden states of a batch that went through `pad`."""
        graph = self._graphs.get(len(inputs.token_ids))
        return graph(inputs) if graph else self._forward(inputs)

    def _padded(self, batch: BatchInputs[Array], bucket: int) -> BatchInputs[Array]:
        return padded(batch, bucket, min(bucket, self._seats))

    def _capture(self, bucket: int) -> Forward:
        frozen = self._device.upload_record(self._padded(self._empty, bucket))
        targets = arrays_in(frozen)
        if self._hidden is None:
            self._hidden = self._forward(frozen)
        hidden = self._hidden[:bucket]

        def work() -> None:
            hidden.copy_(self._forward(frozen))

        replay = self._device.capture(work)

        def run(inputs: BatchInputs[Tensor]) -> Tensor:
            torch._foreach_copy_(targets, arrays_in(inputs))
            replay()
            return hidden

        return run
