"""The runner of a real model, on any device and backend."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from inflight.engine.runners.device import Action, Cuda, Device, open_device
from inflight.engine.runners.graphs import Graphs, buckets_for
from inflight.engine.runners.inputs import Entries, HostBatch, Inputs
from inflight.engine.runners.interface import Masks
from inflight.engine.runners.memory import cpu_ceiling, default_limits, fit_cache
from inflight.engine.runners.selftest import verify_kernels
from inflight.engine.runners.warmup import warmup_steps
from inflight.engine.sampling.sampler import Sampler, Sampling
from inflight.errors import InflightError
from inflight.kernels.batch import Batch
from inflight.models.decoder import Decoder
from inflight.models.loading import load_model
from inflight.models.settings import ModelSettings
from inflight.scheduler.settings import Limits, SchedulingSettings
from inflight.scheduler.step import Step, StepResult

CPU_WARMUP_TOKENS, CPU_WARMUP_SEATS = 24, 2  # enough to load every kernel


class Launched(NamedTuple):
    sampling: Sampling
    hidden: Tensor
    draws: Sequence[Tensor]


class ModelRunner:
    """Implements `Runner`. State lives in seats, and nothing but `collect` waits for the device."""

    def __init__(
        self,
        model: ModelSettings | Decoder,
        scheduling: SchedulingSettings,
        device: Device | None = None,
    ) -> None:
        self.model = load_model(model) if isinstance(model, ModelSettings) else model
        self.device = device or open_device(self.model.kernels)
        self.depth, self.description = self.device.depth, str(self.model.kernels.options)
        self._launched: Launched | None = None
        self._sampled: tuple[Sampling, Action] | None = None
        self._graphs: Graphs | None = None
        try:
            with self.device.active():
                self.limits = self._size(scheduling)
                # The most that the budgets may be raised to while serving.
                self.ceiling = self.limits if isinstance(self.device, Cuda) else cpu_ceiling(self.limits)
                self._set_up(self.ceiling, buckets_for(self.limits.max_num_tokens))
        except torch.OutOfMemoryError as error:
            raise InflightError(
                "The GPU has too little memory left beside the weights: "
                "lower --max-num-tokens or --max-batch-size, or use --quantization fp8."
            ) from error

    def _size(self, scheduling: SchedulingSettings) -> Limits:
        kernels, device = self.model.kernels, self.device
        gpu = isinstance(device, Cuda)
        block_size = scheduling.block_size or getattr(kernels, "block_size", 16)
        defaults = default_limits(gpu, self._free_memory(), self.model.config.max_positions, block_size)
        wanted = scheduling.limits(defaults)
        if device.torch_device.type == "cuda":
            verify_kernels(self.model, wanted.block_size)
        free = self._free_at_peak(device, wanted) if isinstance(device, Cuda) else self._free_memory()
        return fit_cache(
            scheduling, defaults, kernels.block_bytes(self.model.cache_shape(wanted.block_size)), free, gpu
        )

    def _free_memory(self) -> int:
        return self.device.free_memory()

    def _free_at_peak(self, device: Cuda, limits: Limits) -> int:
        """Run the largest step beside the largest graph, over a cache of one block, and see what memory is left."""
        device.release()
        self._set_up(replace(limits, kv_cache_tokens=limits.block_size), buckets_for(limits.max_num_tokens)[-1:])
        free = self._free_memory()
        self._graphs = None
        del self._cache, self._inputs, self._sampler
        device.release()
        return free

    def _set_up(self, limits: Limits, buckets: Sequence[int]) -> None:
        model, device = self.model, self.device
        tokens, seats, vocabulary = limits.max_num_tokens, limits.max_batch_size, model.config.vocab_size
        self._cache = model.kernels.allocate(model.cache_shape(limits.block_size), limits.blocks)
        self._inputs = Inputs(limits, device.torch_device)
        self._sampler = Sampler(device, model.logits, model.kernels.sample, seats, vocabulary)
        if not isinstance(device, Cuda):
            tokens, seats = min(tokens, CPU_WARMUP_TOKENS), min(seats, CPU_WARMUP_SEATS)
        elif getattr(model.kernels, "capturable", False):
            self._graphs = Graphs(device, self._forward, buckets, seats)
        if getattr(model.kernels, "compiles", True):
            for step, masks in warmup_steps(tokens, seats, limits.max_seq_len, vocabulary):
                self.launch(step)
                self.sample(step, masks)
                self.collect(step)

    def _forward(self, inputs: Sequence[Tensor]) -> Tensor:
        fields = dict(zip(HostBatch._fields, inputs, strict=True))
        return self.model.forward(Batch(**fields, block_tables=self._inputs.block_tables), self._cache)

    def launch(self, step: Step) -> None:
        with self.device.active():
            for start in step.starts:
                self._sampler.start(start)
            entries = Entries.of(step)
            changes = self._inputs.update(step)
            sampling = self._sampler.prepare(step, entries)
            batch = self._inputs.batch(step, entries, sampling.output_rows)
            batch = self._graphs.pad(batch) if self._graphs else batch
            places, blocks, *rest = self.device.upload(*changes, *batch, *self._sampler.arrays(sampling))
            inputs, draws = rest[: len(batch)], rest[len(batch) :]
            if step.new_blocks:
                self._inputs.block_tables.view(-1).index_put_((places,), blocks)
            if step.generating:
                self._fill_last_tokens(step, inputs)
            hidden = self._graphs.run(inputs) if self._graphs else self._forward(inputs)
            self._launched = Launched(sampling, hidden, draws)

    def _fill_last_tokens(self, step: Step, inputs: Sequence[Tensor]) -> None:
        token_ids, _, _, query_starts, _, seats, _ = inputs
        last, seats = self._sampler.last_tokens, seats[: step.generating]
        if step.drafts:
            token_ids.index_put_((query_starts[: step.generating],), last.index_select(0, seats))
        else:
            torch.index_select(last, 0, seats, out=token_ids[: step.generating])

    def sample(self, step: Step, masks: Masks) -> None:
        assert self._launched is not None
        (sampling, hidden, draws), self._launched = self._launched, None
        with self.device.active():
            self._sampler.sample(step, sampling, hidden, draws, masks)
            self._sampled = sampling, self.device.mark()

    def collect(self, step: Step) -> StepResult:
        assert self._sampled is not None
        (sampling, wait), self._sampled = self._sampled, None
        wait()
        with self.device.active():
            return self._sampler.collect(step, sampling)
