"""The host's time for a generation step: the real scheduler and GPU runner, over a model that costs nothing."""

import statistics
import time
from contextlib import nullcontext

import torch
from torch import Tensor

from inflight.check.correctness import checked_step
from inflight.check.subject import Rows, Subject
from inflight.engine.forward.device import Action, Cuda
from inflight.engine.loop import Loop
from inflight.engine.runners.model import ModelRunner
from inflight.kernels.batch import Batch
from inflight.kernels.interface import CacheShape, Draw, KernelOptions
from inflight.kernels.reference import ReferenceKernels
from inflight.models.layers.cache import CacheLayout, Kept, KVCache
from inflight.scheduler.request import Request
from inflight.scheduler.settings import SchedulingSettings

TARGETS_MS = {256: 1.0, 2048: 6.0}  # by batch size
LENGTHS = 128, 4096
STEPS = 64


class NoGpu(Cuda):
    """The GPU's device layer on host memory, without its CUDA calls. A graph does nothing."""

    def __init__(self, name: str = "cpu") -> None:
        super().__init__(torch.device(name))
        self._active = nullcontext

    def _pinned(self, size: int) -> Tensor:
        return torch.empty(size, dtype=torch.uint8)

    def mark(self) -> Action:
        return lambda: None

    def capture(self, work: Action) -> Action:
        return lambda: None

    def release(self) -> None:
        pass

    def free_memory(self) -> int:
        return 80 << 30


class FreeKernels(ReferenceKernels):
    capturable, needs_warmup = True, False

    def sample(self, logits: Tensor, draw: Draw) -> Tensor:
        return torch.zeros(len(logits), dtype=torch.int32)


class FreeModel:
    """Implements `Model`, and computes nothing."""

    vocab_size, max_positions = 1, 1 << 17

    def __init__(self) -> None:
        self.kernels = FreeKernels(KernelOptions(device=torch.device("cpu"), dtype=torch.float16))
        self.cache_layout = CacheLayout([Kept(0, CacheShape(heads=1, kv_heads=1, head_dim=1), 0)], self.max_positions)

    def forward(self, batch: Batch, cache: KVCache) -> Tensor:
        return torch.zeros(len(batch.output_rows), 1)

    def logits(self, hidden: Tensor) -> Tensor:
        return hidden

    def kernel_errors(self, block_size: int) -> dict[str, float]:
        return {}


def generating_loop(batch: int, length: int) -> Loop:
    """A loop in which `batch` sequences of about `length` tokens are all in generation, for STEPS steps and more."""
    longest = length + 4 * STEPS
    settings = SchedulingSettings(
        max_batch_size=batch, max_num_tokens=batch * longest, max_seq_len=longest, kv_cache_tokens=batch * longest
    )
    loop = Loop(settings, ModelRunner(FreeModel(), settings, NoGpu()))
    for index in range(batch):
        # Lengths differ, so that some sequences take a block at every step.
        loop.add(Request(id=str(index), prompt=[index] * (length + index % 16), max_tokens=3 * STEPS, seed=index))
    while loop.stats().step_generation_tokens < batch:
        checked_step(loop)
    return loop


def host_time(subject: Subject) -> Rows:
    for batch, target in TARGETS_MS.items():
        for length in LENGTHS:
            loop, times = generating_loop(batch, length), []
            for _ in range(STEPS):
                start = time.perf_counter()
                loop.step()
                times.append(1e3 * (time.perf_counter() - start))
            middle = {"median ms": statistics.median(times), "mean ms": statistics.mean(times)}
            yield {"batch": batch, "length": length, **middle, "target ms": target}
