"""What requests do to their logits before the draw: biases, penalties, banned tokens and grammars.

Only the rows that ask are touched, and only by operations on single elements, so no row depends on another.
"""

from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from inflight.engine.forward.device import Array, Device
from inflight.scheduler.request import Request
from inflight.scheduler.step import Start

IN_PROMPT, IN_OUTPUT = 1, 2  # what a token adds to its count: the prompt's share one bit, and outputs add up above it


class Row(NamedTuple):
    """A row of logits that a processor changes."""

    place: int
    seat: int
    position: int  # of the token to choose
    drafts: Sequence[int]  # that come before it in this step, as indices of `computed`
    mask: Array | None  # of its grammar


def _penalised(
    logits: Tensor,  # [rows, tokens], which may be overwritten
    counts: Tensor,  # [rows, tokens]
    penalties: Tensor,  # [rows, 3]
    repeats: bool,  # whether any row has a repetition penalty
) -> Tensor:
    repetition, frequency, presence = penalties.split(1, dim=1)
    if repeats:
        logits = torch.where(counts > 0, torch.where(logits > 0, logits / repetition, logits * repetition), logits)
    outputs = (counts >> 1).float()
    logits -= outputs * frequency
    logits -= outputs.clamp_(max=1).mul_(presence)
    return logits


class LogitsProcessors:
    def __init__(self, device: Device, seats: int, vocabulary: int) -> None:
        self._device, self._vocabulary = device, vocabulary
        self._requests: dict[int, Request] = {}
        self._biases: dict[int, tuple[Array, Array]] = {}
        self._penalties = np.zeros((seats, 3), np.float32)  # repetition, frequency, presence
        self._counts = torch.empty((seats, vocabulary), dtype=torch.int32, device=device.torch_device)
        (self._bits,) = device.upload(1 << np.arange(8, dtype=np.uint8))
        self._allowed_by: dict[int, Array | None] = {}  # a bit for each of `allowed_token_ids`
        self.outputs: dict[int, deque[int]] = {}  # the last few, for bad words of several tokens
        self.penalised = np.zeros(seats, bool)
        self.until = np.zeros(seats, np.int32)  # a seat's rows are processed before this position

    def start(self, start: Start) -> None:
        seat, request, params = start.seat, start.request, start.request.params
        self._requests[seat] = request
        bias = {token: value for token, value in params.logit_bias.items() if 0 <= token < self._vocabulary}
        self._biases[seat] = np.array(list(bias), np.int64), np.array(list(bias.values()), np.float32)
        penalties = params.repetition_penalty, params.frequency_penalty, params.presence_penalty
        self._penalties[seat] = penalties
        self.penalised[seat] = penalties != (1, 0, 0)
        forever = np.iinfo(np.int32).max
        held = min(len(request.prompt) + params.min_tokens, forever) if params.min_tokens else 0
        always = bias or self.penalised[seat] or request.bad_endings or params.allowed_token_ids
        self.until[seat] = forever if always else held
        self._allowed_by[seat] = None
        if params.allowed_token_ids:
            allowed = np.bincount(params.allowed_token_ids, minlength=self._vocabulary)
            self._allowed_by[seat] = np.packbits(allowed, bitorder="little")
        self.outputs.pop(seat, None)
        if longest := max(map(len, request.bad_endings), default=0):
            self.outputs[seat] = deque(start.output, longest)
        if self.penalised[seat]:
            counts = np.bincount(np.array(start.output, np.int64), minlength=self._vocabulary) * IN_OUTPUT
            counts[np.array(request.prompt)] |= IN_PROMPT
            self._counts[seat].copy_(self._device.upload(counts.astype(np.int32))[0])

    def count(self, seats: Array, uploaded: Tensor, tokens: Tensor, lost: Tensor | None = None) -> None:
        """Note new output tokens on the device, but for those that are `lost` behind a wrong draft."""
        if self.penalised[seats].any():  # the counts of a seat without penalties are never read
            places = uploaded.long() * self._vocabulary + tokens
            added = torch.full_like(tokens, IN_OUTPUT)
            self._counts.view(-1).index_add_(0, places, added if lost is None else added.masked_fill_(lost, 0))

    def collected(self, seats: Array, tokens: Array) -> None:
        """Note them on the host, which is in time for the next step's `apply`."""
        for seat, token in zip(seats.tolist(), tokens.tolist(), strict=True) if self.outputs else ():
            if seat in self.outputs:
                self.outputs[seat].append(token)

    def apply(self, logits: Tensor, rows: Sequence[Row], computed: Tensor | None = None) -> None:
        """Change `logits`, [rows, vocabulary] float32, in place. `computed` has the step's tokens, if it has drafts."""
        rows = [row._replace(mask=self._allowed_by[row.seat]) if row.mask is None else row for row in rows]
        additions = [(row.place, *self._biases[row.seat]) for row in rows if len(self._biases[row.seat][0])]
        for row in rows:
            if row.mask is None and (banned := self._banned(row)):
                additions.append((row.place, np.array(banned), np.full(len(banned), -np.inf, np.float32)))
        if additions:
            places = np.concatenate([place * self._vocabulary + tokens for place, tokens, _ in additions])
            logits.view(-1).index_add_(0, *self._device.upload(places, np.concatenate([each[2] for each in additions])))
        if penalised := [row for row in rows if self.penalised[row.seat]]:
            self._penalise(logits, penalised, computed)
        if masks := {row.place: self._allowed(row, row.mask) for row in rows if row.mask is not None}:
            self._mask(logits, masks)

    def _banned(self, row: Row) -> list[int]:
        request = self._requests[row.seat]
        early = row.position < len(request.prompt) + request.params.min_tokens
        banned = [token for token in request.stop_token_ids if 0 <= token < self._vocabulary] if early else []
        if request.bad_endings:
            output = tuple(self.outputs.get(row.seat, ()))
            banned += [token for at in range(len(output) + 1) for token in request.bad_endings.get(output[at:], ())]
        return banned

    def _allowed(self, row: Row, mask: Array) -> Array:
        """A bit for each token. `min_tokens` and `bad_words` give way to a mask that leaves nothing else."""
        allowed = np.unpackbits(mask.view(np.uint8), count=self._vocabulary, bitorder="little")
        continuing = allowed.copy()
        continuing[self._banned(row)] = 0
        return np.packbits(continuing if continuing.any() else allowed, bitorder="little")

    def _penalise(self, logits: Tensor, rows: Sequence[Row], computed: Tensor | None) -> None:
        seats = np.array([row.seat for row in rows])
        drafted = [(index * self._vocabulary, at) for index, row in enumerate(rows) for at in row.drafts]
        places, on_seats, drafts, penalties = self._device.upload(
            np.array([row.place for row in rows]), seats, np.array(drafted, np.int64), self._penalties[seats]
        )
        counts = self._counts.index_select(0, on_seats)
        if drafted and computed is not None:
            tokens = computed[drafts[:, 1]]
            counts.view(-1).index_add_(0, drafts[:, 0] + tokens, torch.full_like(tokens, IN_OUTPUT))
        repeats = bool((self._penalties[seats, 0] != 1).any())
        if self._device.is_gpu:
            logits.index_copy_(0, places, _penalised(logits.index_select(0, places), counts, penalties, repeats))
            return
        # Few tokens have occurred, and a CPU can list them without waiting for anything.
        row, token = map(torch.from_numpy, np.divmod(np.flatnonzero(counts.numpy() != 0), self._vocabulary))
        seen = places[row], token
        logits[seen] = _penalised(logits[seen][:, None], counts[row, token, None], penalties[row], repeats)[:, 0]

    def _mask(self, logits: Tensor, masks: dict[int, Array]) -> None:
        places, packed = self._device.upload(np.array(list(masks)), np.stack(list(masks.values())))
        forbidden = (packed.unsqueeze(2) & self._bits).flatten(1)[:, : self._vocabulary] == 0
        logits.index_copy_(0, places, logits.index_select(0, places).masked_fill_(forbidden, -torch.inf))
