"""From a `Step` to the arrays of a forward pass. The work grows with the step's tokens, never with their positions."""

from typing import NamedTuple

import numpy as np
import torch

from inflight.engine.runners.device import Array
from inflight.scheduler.settings import Limits
from inflight.scheduler.step import Step


class Entries(NamedTuple):
    """A step's lists as int32 arrays."""

    seats: Array  # [entries]
    positions: Array  # [entries]
    counts: Array  # [entries]
    starts: Array  # [entries + 1], where each entry's tokens begin

    @classmethod
    def of(cls, step: Step) -> "Entries":
        seats, positions, counts = (np.array(each, np.int32) for each in (step.seats, step.positions, step.counts))
        starts = np.zeros(len(counts) + 1, np.int32)
        counts.cumsum(out=starts[1:])
        return cls(seats, positions, counts, starts)


class HostBatch(NamedTuple):
    """The fields of a `Batch` that change with each step."""

    token_ids: Array  # 0 for a generating entry's first token, which only the device knows
    positions: Array
    slots: Array
    query_starts: Array
    lengths: Array
    seats: Array
    output_rows: Array

    def padded(self, tokens: int, sequences: int) -> "HostBatch":
        return HostBatch(
            token_ids=_pad(self.token_ids, tokens, 0),
            positions=_pad(self.positions, tokens, 0),
            slots=_pad(self.slots, tokens, -1),
            query_starts=_pad(self.query_starts, sequences + 1, len(self.token_ids)),
            lengths=_pad(self.lengths, sequences, 0),
            seats=_pad(self.seats, sequences, 0),
            output_rows=_pad(self.output_rows, tokens, 0),
        )


def _pad(array: Array, size: int, filler: int) -> Array:
    result = np.full(size, filler, np.int32)
    result[: len(array)] = array
    return result


class Inputs:
    """Each seat's context tokens and block table."""

    def __init__(self, limits: Limits, device: torch.device) -> None:
        self._block_size = limits.block_size
        self._known: dict[int, Array] = {}
        self._tables = np.zeros((limits.max_batch_size, -(-limits.max_seq_len // limits.block_size)), np.int32)
        self.block_tables = torch.zeros(self._tables.shape, dtype=torch.int32, device=device)

    def update(self, step: Step) -> tuple[Array, Array]:
        """Take in a step's changes. Returns the places in the flat `block_tables` to write, and their blocks."""
        for start in step.starts:
            self._known[start.seat] = np.array([*start.request.prompt, *start.output], np.int32)
        width = self._tables.shape[1]
        changed: list[int] = []
        blocks: list[int] = []
        for seat, first, added in step.new_blocks:
            changed += range(seat * width + first, seat * width + first + len(added))
            blocks += added
        places, flat = np.array(changed, np.int64), self._tables.ravel()
        flat[places] = blocks
        return places, flat[places]

    def batch(self, step: Step, entries: Entries, output_rows: Array) -> HostBatch:
        seats, first, counts, starts = entries
        positions = np.arange(starts[-1], dtype=np.int32) + (first - starts[:-1]).repeat(counts)
        block, offset = np.divmod(positions, self._block_size)
        slots = self._tables[seats.repeat(counts), block] * self._block_size + offset
        token_ids = np.zeros(len(positions), np.int32)
        for entry, drafts in step.drafts.items():
            token_ids[starts[entry] + 1 : starts[entry + 1]] = drafts
        for entry in range(step.generating, len(seats)):
            known = self._known[step.seats[entry]][step.positions[entry] :]
            token_ids[starts[entry] : starts[entry + 1]] = known[: step.counts[entry]]
        return HostBatch(token_ids, positions, slots, starts, first + counts, seats, output_rows)
