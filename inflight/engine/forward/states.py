"""From a `Step` to a recurrent model's states: which begin from a copy, which are copied, and what drafts owe them."""

import numpy as np
import torch
from torch import Tensor

from inflight.engine.forward.device import Device
from inflight.engine.forward.inputs import BatchInputs, Entries
from inflight.kernels.states import COPIES, COPY_AT, DRAFTS, REPLAYED, States
from inflight.scheduler.step import Step


class StateInputs:
    """All is written in place, before the forward pass, so a graph needs no further inputs."""

    def __init__(self, device: Device, states: States) -> None:
        self._device, self._states = device, states
        self._taken_in = torch.zeros_like(states.marks[:, 0])  # by seat, the tokens that its state sums up

    def update(self, step: Step, entries: Entries, batch: BatchInputs[Tensor]) -> None:
        """`batch` has the true positions."""
        if step.starts or step.copies:
            self._place_copies(step)
        if self._states.shape.drafts:
            drafts = np.zeros_like(entries.counts)
            drafts[list(step.drafts)] = list(step.drafts.values())
            self.mark_drafts(batch, self._device.upload(drafts)[0], step.generating)

    def mark_drafts(self, batch: BatchInputs[Tensor], drafts: Tensor, resuming: int) -> None:
        """Keep each entry's last `drafts` tokens out of its state. The first `resuming` may have some to replay."""
        count = len(drafts)
        seats, lengths = batch.seats[:count], batch.lengths[:count]
        replayed = (lengths - batch.query_starts[: count + 1].diff() - self._taken_in[seats]).clamp(min=0)
        replayed[resuming:].zero_()
        self._states.marks[seats, REPLAYED], self._states.marks[seats, DRAFTS] = replayed, drafts
        self._taken_in[seats] = lengths - drafts

    def _place_copies(self, step: Step) -> None:
        """A rank with fewer heads than another leaves a copy's last blocks unused."""
        states, size = self._states, self._states.copy_blocks
        seats = np.array([*{start.seat for start in step.starts}.union(step.copies)])
        marks = np.zeros((len(seats), COPIES * (1 + size)), np.int32)
        for row, seat in zip(marks, seats.tolist(), strict=True):
            for index, (position, blocks) in enumerate(step.copies.get(seat, ())):
                row[index], row[COPIES + index * size :][:size] = position, blocks[:size]
        hits = {start.seat: np.array(start.state[:size], np.int32) for start in step.starts if start.state}
        chosen, marked, *tables = self._device.upload(seats, marks.ravel(), *hits.values())
        states.marks[chosen, COPY_AT:] = marked.view(marks.shape)
        for seat, table in zip(hits, tables, strict=True):
            states.restore(seat, table)
