"""The runner of a real model, on any device and backend."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Generic, NamedTuple

import numpy as np
import torch
from torch import Tensor

from inflight.engine.drafters.interface import ForwardResult
from inflight.engine.drafters.loading import load_drafter
from inflight.engine.forward.adapters import MEMORY_SHARE, AdapterSlots
from inflight.engine.forward.device import Action, Device, open_device
from inflight.engine.forward.graphs import Graphs, buckets_for
from inflight.engine.forward.inputs import BatchInputs, Entries, Held, Inputs, TableChanges
from inflight.engine.forward.states import StateInputs
from inflight.engine.runners.interface import ReadDrafts
from inflight.engine.runners.memory import cpu_ceiling, default_limits, fit_cache
from inflight.engine.runners.selftest import verify_kernels
from inflight.engine.runners.speculation import Drafted, Speculation
from inflight.engine.runners.warmup import warmup_steps
from inflight.engine.sampling.masks import Masks
from inflight.engine.sampling.sampler import DrawInputs, Sampler, Sampling
from inflight.errors import InflightError
from inflight.kernels.interface import Draw
from inflight.models.decoder import Decoder
from inflight.models.interface import Model
from inflight.models.layers.cache import CacheSize
from inflight.models.loading import load_generator
from inflight.models.settings import ModelSettings
from inflight.scheduler.settings import Limits, SchedulingSettings
from inflight.scheduler.speculation import LONGEST
from inflight.scheduler.step import Step, StepResult

CPU_WARMUP_TOKENS, CPU_WARMUP_SEATS = 24, 2  # enough to load every kernel


class StepInputs(NamedTuple, Generic[Held]):
    """All that a step sends to the device, which goes in one copy."""

    tables: TableChanges[Held]
    batch: BatchInputs[Held]
    draws: DrawInputs[Held]


class Launched(NamedTuple):
    step: Step  # with the drafts that it really has
    drafted: Drafted | None
    sampling: Sampling


class ModelRunner:
    """Implements `Runner`. State lives in seats, and nothing but `collect` waits for the device."""

    def __init__(
        self,
        model: ModelSettings | Model,
        scheduling: SchedulingSettings,
        device: Device | None = None,
    ) -> None:
        self.model = load_generator(model) if isinstance(model, ModelSettings) else model
        self.device = device or open_device(self.model.kernels)
        self.depth, self.description = self.device.depth, str(self.model.kernels.options)
        self._drafting = load_drafter(scheduling.speculate, self.model) if scheduling.speculate else None
        self._forward_with_states = self._drafting.forward if self._drafting else None
        self._speculation: Speculation | None = None
        self._launched: tuple[Launched, Tensor, DrawInputs[Tensor], ForwardResult] | None = None
        self._memory_share = scheduling.gpu_memory_utilization if isinstance(scheduling, ModelSettings) else 1
        self._sampled: tuple[Launched, Action] | None = None
        self._graphs: Graphs | None = None
        self._adapters: AdapterSlots | None = None
        self._most_drafts = LONGEST if scheduling.speculate else 0
        try:
            with self.device.active():
                self.limits, self.ceiling = self._size(scheduling)
                self._set_up(self.ceiling, buckets_for(self.limits.max_num_tokens))
        except torch.OutOfMemoryError as error:
            raise InflightError(
                "The GPU has too little memory left beside the weights: "
                "lower --max-num-tokens or --max-batch-size, or use --quantization fp8."
            ) from error

    def _size(self, scheduling: SchedulingSettings) -> tuple[Limits, Limits]:
        """The limits, and the most that the budgets may be raised to while serving."""
        model, layout, gpu = self.model, self.model.cache_layout, self.device.is_gpu
        block_size = scheduling.block_size or model.kernels.block_size
        layouts = layout, self._drafting.cache_layout if self._drafting else None
        state_bytes = self._largest(sum(each.state_bytes(self._most_drafts) for each in layouts if each))
        defaults = default_limits(gpu, self._free_memory(), model.max_positions, block_size, state_bytes)
        wanted = scheduling.limits(replace(defaults, windows=layout.windows, adapter_slots=self._adapter_slots()))
        state_blocks = layout.state_blocks(layout.block_bytes(model.kernels, wanted.block_size), self._most_drafts)
        wanted = replace(wanted, state_tokens=self._largest(state_blocks) * wanted.block_size)
        if self.device.torch_device.type == "cuda":
            verify_kernels(model.kernel_errors(wanted.block_size))
        free = self._free_at_peak(wanted) if gpu else self._free_memory()
        block_bytes = self._largest(self._block_bytes(wanted.block_size))
        limits = fit_cache(scheduling, wanted, block_bytes, free, gpu, state_bytes)
        return limits, limits if gpu else cpu_ceiling(limits, defaults.max_batch_size)

    def _adapter_slots(self) -> int:
        """The default. A CPU reads the adapters where they lie."""
        weights = self.model.adapter_weights if isinstance(self.model, Decoder) else None
        if weights is None or not self.device.is_gpu:
            return 0
        fitting = int(MEMORY_SHARE * self._free_memory()) // self._largest(weights[0].nbytes)
        return min(max(fitting, 1), len(weights))

    def _free_memory(self) -> int:
        """Ranks override this, `_largest` and `_draw_function`, to agree with each other."""
        free = self.device.free_memory()
        return min(free, self.device.left_of(self._memory_share)) if self._memory_share < 1 else free

    def _largest(self, size: int) -> int:
        return size

    def _block_bytes(self, block_size: int) -> int:
        kernels, layout = self.model.kernels, self.model.cache_layout
        drafters = self._drafting.cache_layout.shapes if self._drafting and self._drafting.cache_layout else ()
        more = sum(kernels.block_bytes(replace(shape, block_size=block_size)) for shape in drafters)
        return layout.block_bytes(kernels, block_size) + len(layout.windows) * more

    def _draw_function(self) -> Callable[[Tensor, Draw], Tensor]:
        return self.model.kernels.sample

    def _free_at_peak(self, limits: Limits) -> int:
        """Run the largest step beside the largest graph, over the smallest cache, and see what memory is left."""
        self.device.release()
        self._set_up(replace(limits, kv_cache_tokens=limits.block_size), buckets_for(limits.max_num_tokens)[-1:])
        free = self._free_memory()
        self._graphs = self._speculation = self._adapters = None
        del self._cache, self._states, self._inputs, self._sampler
        self.device.release()
        return free

    def _set_up(self, limits: Limits, buckets: Sequence[int]) -> None:
        model, device = self.model, self.device
        tokens, seats, vocabulary = limits.max_num_tokens, limits.max_batch_size, model.vocab_size
        size = CacheSize(limits.block_size, limits.blocks, seats, self._most_drafts)
        self._cache = model.cache_layout.allocate(model.kernels, size)
        self._states = StateInputs(device, self._cache[-1]) if limits.state_tokens else None
        self._inputs = Inputs(limits, device.torch_device)
        self._sampler = Sampler(device, model, self._draw_function(), seats)
        if isinstance(model, Decoder) and model.adapter_weights is not None:
            names = [each.name for each in model.config.adapters]
            self._adapters = AdapterSlots(device, names, model.adapter_weights, limits.adapter_slots, seats)
        if self._drafting:
            captured = buckets if device.is_gpu and model.kernels.capturable else ()
            self._speculation = Speculation(self._drafting, device, limits, captured, self._inputs, self._sampler)
        if not device.is_gpu:
            tokens, seats = min(tokens, CPU_WARMUP_TOKENS), min(seats, CPU_WARMUP_SEATS)
        elif model.kernels.capturable:
            self._graphs = Graphs(device, self._forward, buckets, seats, len(limits.windows))
        if model.kernels.needs_warmup:
            for step, masks in warmup_steps(tokens, seats, limits.max_seq_len, vocabulary, bool(self._drafting)):
                self.launch(step)
                self.sample(step, masks)
                self.collect(step)

    def _forward(self, batch: BatchInputs[Tensor]) -> Tensor:
        whole = self._inputs.with_tables(batch, self._adapters.needed if self._adapters else None)
        return (self._forward_with_states or self.model.forward)(whole, self._cache)

    def launch(self, step: Step) -> ReadDrafts | None:
        with self.device.active():
            for start in step.starts:
                self._sampler.start(start)
            changes, drafted, read_drafts = self._inputs.update(step), None, None
            if self._speculation:
                if step.drafts and step.new_blocks:  # the drafter needs them first
                    self._inputs.write_tables(self.device.upload_record(changes))
                drafted = self._speculation.draft(step, self._sampled[0].drafted if self._sampled else None)
                step, read_drafts = drafted.step, self._speculation.for_grammars(drafted)
            entries = Entries.of(step)
            if self._adapters:
                self._adapters.update(step, entries.seats)
            sampling = self._sampler.prepare(step, entries)
            rows = np.arange(entries.starts[-1], dtype=np.int32) if self._forward_with_states else sampling.output_rows
            batch = self._inputs.batch(step, entries, rows)
            batch = self._graphs.pad(batch) if self._graphs else batch
            inputs: StepInputs[Tensor] = self.device.upload_record(
                StepInputs(changes, batch, self._sampler.draw_inputs(sampling))
            )
            if step.new_blocks:
                self._inputs.write_tables(inputs.tables)
            if step.generating:
                self._fill_last_tokens(step, inputs.batch)
            if self._speculation and drafted:
                self._speculation.fill(drafted, entries, inputs.batch)
            if self._states:
                self._states.update(step, entries, inputs.batch)
            hidden, states = self._graphs.run(inputs.batch) if self._graphs else self._forward(inputs.batch), None
            output_rows = inputs.batch.output_rows
            if self._forward_with_states:
                (output_rows,), (hidden, states) = self.device.upload(sampling.output_rows), hidden.chunk(2, 1)
                hidden = hidden.index_select(0, output_rows)
            if step.drafts:
                sampling.computed = inputs.batch.token_ids[output_rows[: len(sampling.seats)]]
            computed = ForwardResult(entries, inputs.batch, states)
            self._launched = Launched(step, drafted, sampling), hidden, inputs.draws, computed
            return read_drafts

    def _fill_last_tokens(self, step: Step, batch: BatchInputs[Tensor]) -> None:
        last, seats = self._sampler.last_tokens, batch.seats[: step.generating]
        if step.drafts:
            batch.token_ids.index_put_((batch.query_starts[: step.generating],), last.index_select(0, seats))
        else:
            torch.index_select(last, 0, seats, out=batch.token_ids[: step.generating])

    def sample(self, step: Step, masks: Masks) -> None:
        assert self._launched is not None
        (launched, hidden, draws, computed), self._launched = self._launched, None
        step, drafted, sampling = launched
        with self.device.active():
            if self._speculation and drafted and drafted.rejected is not None:
                self._speculation.settle(step, sampling)
                draws = self.device.upload_record(self._sampler.draw_inputs(sampling))  # which depend on the positions
            self._sampler.sample(sampling, hidden, draws, masks)
            self._sampled = launched, self.device.mark()
            if self._speculation:
                self._speculation.drafter.follow(step, computed)

    def collect(self, step: Step) -> StepResult:
        assert self._sampled is not None
        ((step, _, sampling), wait), self._sampled = self._sampled, None
        wait()
        with self.device.active():
            result = self._sampler.collect(step, sampling)
        if self._speculation:
            self._speculation.collected(step, result)
        return result
