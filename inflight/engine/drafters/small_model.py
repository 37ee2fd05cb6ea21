"""Drafts from a smaller model with the same tokenizer."""

import numpy as np
import torch
from torch import Tensor

from inflight.engine.drafters.interface import ForwardResult, Workspace
from inflight.engine.drafters.passes import ModelDrafter
from inflight.engine.forward.device import Array
from inflight.engine.forward.inputs import BatchInputs, Entries
from inflight.models.decoder import Decoder
from inflight.scheduler.step import Step

CATCH_UP_TOKENS = 512  # in one step, so that a long text does not stall the streams beside it


class SmallModelDrafter(ModelDrafter):
    """It computes nothing for a sequence until that is to have drafts, so it costs a busy engine no time.

    It then catches up on the text, past the blocks that it has filled before for any sequence. A recurrent
    one has no copies of its state, so it computes all of the text.
    """

    def __init__(self, model: Decoder, vocabulary: int, workspace: Workspace) -> None:
        super().__init__(model, model.forward, workspace)
        limits = workspace.limits
        self._model, self._vocabulary = model, vocabulary  # two models may pad one tokenizer's differently
        self._filled = np.zeros(limits.blocks * len(limits.windows), bool)  # by block
        self._known = np.zeros(limits.max_batch_size, np.int32)  # by seat: at least so many tokens are in its cache
        self._current = np.zeros(limits.max_batch_size, bool)  # by seat: its last step had drafts
        self._previous = torch.zeros_like(workspace.last_tokens)  # the token before the last

    def follow(self, step: Step, computed: ForwardResult) -> None:
        entries = computed.entries
        self._known[[start.seat for start in step.starts]] = 0
        self._current[entries.seats] = False
        self._current[entries.seats[list(step.drafts)]] = True
        groups, size = len(self._workspace.limits.windows), self._workspace.limits.block_size
        cached = {seat: at // size for seat, at in zip(step.seats, step.positions, strict=True)} if step.starts else {}
        for table, first, blocks in step.new_blocks:
            if table % groups == 0:  # a start's table begins with its prefix hits, which keep their content
                self._filled[blocks[max(0, cached.get(table // groups, 0) - first) :]] = False
        seats, rows = self._last_kept(step, entries)
        self._previous.index_put_((seats,), computed.batch.token_ids[rows])

    def _ready(self, step: Step, entries: list[int]) -> list[int]:
        workspace, size = self._workspace, self._workspace.limits.block_size
        budget = min(CATCH_UP_TOKENS, workspace.limits.max_num_tokens)
        ready, chunks, tokens = [], [], list[int]()
        for entry in entries:
            seat = step.seats[entry]
            text, table, first = workspace.texts[seat], workspace.inputs.tables[0, seat], int(self._known[seat])
            end = known = min(len(text), step.positions[entry]) - 1  # the first pass computes the rest
            if not self._current[seat]:
                while first < end and not self._recurrent and self._filled[table[first // size]]:
                    first = min(first + size - first % size, end)
                known = min(end, first + budget - len(tokens))
                if known > first:
                    chunks.append((seat, first, known - first))
                    tokens += text[first:known]
            self._filled[table[self._known[seat] // size : known // size]] = True
            self._known[seat] = known
            if known == end:
                ready.append(entry)
        if chunks:
            (uploaded,) = self._device.upload(np.array(tokens, np.int32))
            self._compute(Entries.spanning(*np.array(chunks, np.int32).T.copy()), uploaded, None)
        return ready

    def _first_pass(self, seats: Array, positions: Array, rejected: Tensor | None) -> Tensor:
        """Two tokens, since the last draft of the step before may have been accepted, and was never computed here."""
        (rows,) = self._device.upload(seats)
        tokens = torch.stack([self._previous[rows], self._workspace.last_tokens[rows]], 1).flatten()
        return self._compute(Entries.spanning(seats, positions - 1, 2), tokens, rejected)

    def _next_pass(self, entries: Entries, drafts: Tensor, hidden: Tensor, rejected: Tensor | None) -> Tensor:
        return self._compute(entries, drafts, rejected)

    def _batch(self, entries: Entries, tokens: Tensor, rejected: Tensor | None) -> BatchInputs[Tensor]:
        batch = super()._batch(entries, tokens.clamp(max=self._model.vocab_size - 1), rejected)
        if self._recurrent:  # its states take in only the text that the host knows
            (known,) = self._device.upload(self._known[entries.seats])
            self._recurrent.mark_drafts(batch, batch.lengths[: len(known)] - known, len(known))
        return batch

    def _logits(self, hidden: Tensor) -> Tensor:
        return self._model.logits(hidden)[:, : self._vocabulary]
