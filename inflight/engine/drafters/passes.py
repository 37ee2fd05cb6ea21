"""What the drafters that run a model share: its cache, its graphs, and one forward pass for each draft."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from inflight.engine.drafters.interface import Drafter, Proposal, Workspace
from inflight.engine.forward.device import Array
from inflight.engine.forward.graphs import Graphs
from inflight.engine.forward.inputs import BatchInputs, Entries
from inflight.engine.forward.states import StateInputs
from inflight.kernels.batch import Batch
from inflight.kernels.reference import pool_memory
from inflight.kernels.states import States
from inflight.models.layers.cache import KVCache
from inflight.models.stack import Stack
from inflight.scheduler.speculation import LONGEST
from inflight.scheduler.step import Step

# The drafter's own probability of all its drafts so far. Below it, one more is seldom accepted, and not worth a pass.
LEAST_CONFIDENCE = 0.35


class ModelDrafter(Drafter, ABC):
    """Its cache has a block for each of the pool's, and all its layers use the table of the first cache group.

    So it needs nothing of the scheduler, and its keys and values are shared, kept and freed with the model's.
    """

    def __init__(self, model: Stack, forward: Callable[[Batch, KVCache], Tensor], workspace: Workspace) -> None:
        self._workspace, self._device, limits = workspace, workspace.device, workspace.limits
        self._kernels, blocks = model.kernels, limits.blocks * len(limits.windows)
        cache = [
            model.kernels.allocate(replace(shape, block_size=limits.block_size), blocks)
            for shape in model.cache_layout.shapes
        ]
        self._recurrent, self._longest = None, LONGEST
        if state := model.cache_layout.state:  # it keeps no copies, so a single block stands for their pool
            state = replace(state, drafts=LONGEST)
            cache.append(
                States.over(pool_memory(self._device.torch_device, 1, state.bytes), state, limits.max_batch_size)
            )
            # Its ring holds the drafts of the step in flight and of the next, and the tokens between them.
            self._recurrent, self._longest = StateInputs(self._device, cache[-1]), (LONGEST - 1) // 2
        self._reach = min(model.max_positions, limits.windows[0] or limits.max_seq_len)  # a window's table goes stale

        def run(inputs: BatchInputs[Tensor]) -> Tensor:
            batch = workspace.inputs.with_tables(inputs)
            slots, tables = [batch.slots[0]] * len(cache), [batch.block_tables[0]] * len(cache)
            return forward(replace(batch, slots=slots, block_tables=tables), cache)

        self._graphs = Graphs(self._device, run, workspace.buckets, limits.max_batch_size, len(limits.windows))

    @abstractmethod
    def _first_pass(self, seats: Array, positions: Array, rejected: Tensor | None) -> Tensor:
        """The hidden states from which each seat's first draft is chosen. `positions` are of its last token."""

    @abstractmethod
    def _next_pass(self, entries: Entries, drafts: Tensor, hidden: Tensor, rejected: Tensor | None) -> Tensor:
        """The same for the next, given the last drafts, their positions, and the states that they were chosen from."""

    @abstractmethod
    def _logits(self, hidden: Tensor) -> Tensor:
        """[rows, the tokens that it may choose]"""

    def _choose(self, hidden: Tensor) -> tuple[Tensor, Array | float]:
        """The likeliest tokens, [rows] int32: they are also the drafts most often accepted when a request samples.

        Then their probabilities, or 1 where reading those would mean waiting for the device.
        """
        logits = self._logits(hidden)
        if self._device.is_gpu:
            return logits.argmax(1).int(), 1.0
        _, logprobs, ids = self._kernels.logprobs(logits, torch.zeros(len(logits), dtype=torch.int64), 1)
        return ids[:, 0].int(), np.exp(logprobs[:, 0].numpy())

    def _ready(self, step: Step, entries: list[int]) -> list[int]:
        """Those that it can draft for now."""
        return entries

    def propose(self, step: Step, rejected: Tensor | None) -> Proposal | None:
        within = [entry for entry in step.drafts if step.positions[entry] + step.counts[entry] <= self._reach]
        if not (counts := {entry: min(step.drafts[entry], self._longest) for entry in self._ready(step, within)}):
            return None
        order = sorted(counts, key=lambda entry: -counts[entry])  # so that those who go on are always the first rows
        seats, positions = (np.array([each[at] for at in order], np.int32) for each in (step.seats, step.positions))
        hidden = self._first_pass(seats, positions, rejected)
        passes, confidence = [], np.ones(len(order))
        while True:
            drafts, probabilities = self._choose(hidden)
            passes.append(drafts)
            rows = sum(count > len(passes) for count in counts.values())
            confidence = (confidence * probabilities)[:rows]
            if not (confidence >= LEAST_CONFIDENCE).any():
                break
            entries = Entries.spanning(seats[:rows], positions[:rows] + len(passes), 1)
            hidden = self._next_pass(entries, drafts[:rows], hidden[:rows], rejected)
        counts = {entry: min(count, len(passes)) for entry, count in counts.items()}
        firsts, row_of = np.cumsum([0, *map(len, passes)]), {entry: row for row, entry in enumerate(order)}
        (places,) = self._device.upload(np.concatenate([firsts[: counts[entry]] + row_of[entry] for entry in counts]))
        return Proposal(counts, torch.cat(passes)[places])

    def _compute(self, entries: Entries, tokens: Tensor, rejected: Tensor | None) -> Tensor:
        """A forward pass. Returns the hidden state of each entry's last token, which lasts until the next."""
        return self._graphs.run(self._batch(entries, tokens, rejected))[: len(entries.seats)]

    def _batch(self, entries: Entries, tokens: Tensor, rejected: Tensor | None) -> BatchInputs[Tensor]:
        inputs = self._workspace.inputs
        padded = self._graphs.pad(inputs.layout(entries, entries.starts[1:] - 1))
        batch: BatchInputs[Tensor] = self._device.upload_record(padded)
        batch.token_ids[: len(tokens)] = tokens
        if rejected is not None:
            (owners,) = self._device.upload(entries.seats.repeat(entries.counts))
            inputs.roll_back(batch, len(entries.seats), owners, rejected)
        return batch

    def _last_kept(self, step: Step, entries: Entries) -> list[Tensor]:
        """The seats of the sampled entries, and for each the row of the batch from which its last token was chosen."""
        sampled = np.array(step.sampled, np.int64)
        seats, rows = self._device.upload(entries.seats[sampled], entries.starts[sampled + 1] - 1)
        return [seats, rows - self._workspace.rejected[seats] if step.drafts else rows]
