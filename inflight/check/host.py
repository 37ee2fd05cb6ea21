"""The host's time for a generation step: the real scheduler and GPU runner, over a model that costs nothing."""

import statistics
import time
from contextlib import nullcontext
from dataclasses import replace
from typing import cast

import torch
from torch import Tensor

from inflight.check.correctness import checked_step
from inflight.check.subject import Rows, Subject
from inflight.engine.loop import Loop
from inflight.engine.runners.device import Action, Cuda
from inflight.engine.runners.model import ModelRunner
from inflight.kernels.batch import Batch
from inflight.models.config import load_config
from inflight.models.decoder import Decoder
from inflight.models.settings import ModelSettings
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


class StubModel:
    """Stands for both a model and its kernels."""

    capturable, compiles, options = True, False, "nothing"

    def __init__(self) -> None:
        config = load_config(ModelSettings(model="llama-3.1-8b", random_weights=True))
        self.config, self.kernels = replace(config, vocab_size=1), self

    def cache_shape(self, block_size: int) -> None:
        pass

    def block_bytes(self, shape: None) -> int:
        return 1

    def allocate(self, shape: None, blocks: int) -> None:
        pass

    def forward(self, batch: Batch, cache: None) -> Tensor:
        return torch.zeros(len(batch.output_rows), 1)

    def logits(self, hidden: Tensor) -> Tensor:
        return hidden

    def sample(self, logits: Tensor, draw: object) -> Tensor:
        return torch.zeros(len(logits), dtype=torch.int32)


def generating_loop(batch: int, length: int) -> Loop:
    """A loop in which `batch` sequences of about `length` tokens are all in generation, for STEPS steps and more."""
    longest = length + 4 * STEPS
    settings = SchedulingSettings(
        max_batch_size=batch, max_num_tokens=batch * longest, max_seq_len=longest, kv_cache_tokens=batch * longest
    )
    loop = Loop(settings, ModelRunner(cast(Decoder, StubModel()), settings, NoGpu()))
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
