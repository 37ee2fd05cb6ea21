"""The runner of an encoder. Each input is computed whole in one step, so nothing outlives a step."""

from array import array
from dataclasses import replace
from typing import Generic, NamedTuple

import numpy as np
from torch import Tensor

from inflight.engine.forward.device import Action, Device, open_device
from inflight.engine.forward.inputs import BatchInputs, Entries, Held
from inflight.engine.runners.selftest import verify_kernels
from inflight.engine.sampling.masks import Masks
from inflight.kernels.batch import Batch
from inflight.models.encoder import Encoder, PooledDecoder
from inflight.models.layers.cache import CacheSize
from inflight.scheduler.request import Request
from inflight.scheduler.settings import Limits, SchedulingSettings
from inflight.scheduler.step import Start, Step, StepResult

CPU_TOKENS, GPU_TOKENS, SEATS = 1024, 16384, 256
CPU_WINDOW = 8192  # the most by default: a step must hold a whole window, and a longer one would take minutes


class EncoderInputs(NamedTuple, Generic[Held]):
    batch: BatchInputs[Held]
    block_tables: Held
    token_types: Held


class EncoderRunner:
    """Implements `Runner`. The attention kernels read keys and values from blocks, which here are only scratch."""

    def __init__(
        self, model: Encoder | PooledDecoder, scheduling: SchedulingSettings, device: Device | None = None
    ) -> None:
        self.model = model
        self.device = device or open_device(model.kernels)
        self.depth, self.description = self.device.depth, str(model.kernels.options)
        self.limits = self.ceiling = limits = self._size(scheduling)
        self._launched: tuple[Tensor, Action] | None = None
        self._sampled: tuple[Tensor, Action] | None = None
        with self.device.active():
            if self.device.torch_device.type == "cuda":
                verify_kernels(model.kernel_errors(limits.block_size))
            blocks = limits.max_num_tokens // limits.block_size + limits.max_batch_size
            self._cache = model.cache_layout.allocate(
                model.kernels, CacheSize(limits.block_size, blocks, limits.max_batch_size)
            )
        if model.kernels.needs_warmup:
            self._warm_up()

    def _size(self, scheduling: SchedulingSettings) -> Limits:
        positions, head = self.model.config.max_positions, self.model.config.head
        assert head
        window = scheduling.max_seq_len or (head.window if self.device.is_gpu else min(head.window, CPU_WINDOW))
        usual = GPU_TOKENS if self.device.is_gpu else CPU_TOKENS
        # A preferred batch of the longest inputs must fit a step, or it would wait out the delay for nothing.
        largest = max(scheduling.preferred_batch_size, default=1)
        defaults = Limits(
            max_num_tokens=max(usual, window * largest),
            max_batch_size=max(SEATS, largest),
            max_seq_len=positions,
            block_size=self.model.kernels.block_size,
            kv_cache_tokens=positions * SEATS,
        )
        limits = replace(scheduling, kv_cache_tokens=None).limits(defaults)
        return replace(limits, max_seq_len=min(window, limits.max_num_tokens))

    def _warm_up(self) -> None:
        for length in 1, self.limits.max_seq_len if self.device.is_gpu else min(self.limits.max_seq_len, CPU_TOKENS):
            start = Start(0, Request(id="", prompt=[0] * length, max_tokens=0), ())
            step = Step(
                number=-1, ids=[""], seats=[0], positions=[0], counts=[length], generating=0, sampled=(), starts=[start]
            )
            self.launch(step)
            self.sample(step, {})
            self.collect(step)

    def launch(self, step: Step) -> None:
        by_seat = {start.seat: start.request for start in step.starts}
        requests = [by_seat[seat] for seat in step.seats]
        _, _, counts, starts = Entries.of(step)
        block_size = self.limits.block_size
        blocks = -(-counts // block_size)
        first_blocks = blocks.cumsum(dtype=np.int32) - blocks
        tables = first_blocks[:, None] + np.arange(-(-self.limits.max_seq_len // block_size), dtype=np.int32)
        positions = np.arange(starts[-1], dtype=np.int32) - starts[:-1].repeat(counts)
        pair_starts = np.array([each.pair_start or len(each.prompt) for each in requests])
        groups = len(self._cache)  # all use the same blocks, since a layer reads only what it has just written
        batch = BatchInputs(
            token_ids=np.concatenate([each.prompt for each in requests]).astype(np.int32),
            positions=positions,
            slots=[(first_blocks * block_size).repeat(counts) + positions] * groups,
            query_starts=starts,
            lengths=counts,
            seats=np.arange(len(counts), dtype=np.int32),
            output_rows=starts[:-1],
        )
        token_types = (positions >= pair_starts.repeat(counts)).astype(np.int32)
        with self.device.active():
            inputs: EncoderInputs[Tensor] = self.device.upload_record(
                EncoderInputs(batch, np.minimum(tables, int(blocks.sum()) - 1), token_types)
            )
            whole = Batch(**inputs.batch._asdict(), block_tables=[inputs.block_tables] * groups)
            vectors = self.model.encode(whole, inputs.token_types, self._cache)
            self._launched = self.device.download(vectors), self.device.mark()

    def sample(self, step: Step, masks: Masks) -> None:
        self._sampled, self._launched = self._launched, None

    def collect(self, step: Step) -> StepResult:
        assert self._sampled is not None
        (vectors, wait), self._sampled = self._sampled, None
        wait()
        rows = vectors.numpy()
        not_finite = np.flatnonzero(~np.isfinite(rows).all(axis=1)).tolist()
        return StepResult((), vectors=dict(enumerate(array("f", row.tobytes()) for row in rows)), not_finite=not_finite)
