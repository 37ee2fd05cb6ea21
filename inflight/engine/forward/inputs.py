"""From a `Step` to the arrays of a forward pass. The work grows with the step's tokens, never with their positions."""

from typing import Generic, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from inflight.engine.forward.device import Array
from inflight.kernels.batch import Batch, SeatAdapters
from inflight.scheduler.settings import Limits
from inflight.scheduler.step import Step

Held = TypeVar("Held", Array, Tensor)  # a record holds arrays on the host, and tensors once it is uploaded


class Entries(NamedTuple):
    """A step's lists as int32 arrays."""

    seats: Array  # [entries]
    positions: Array  # [entries]
    counts: Array  # [entries]
    starts: Array  # [entries + 1], where each entry's tokens begin

    @classmethod
    def of(cls, step: Step) -> "Entries":
        seats, positions, counts = (
            np.fromiter(each, np.int32, len(each)) for each in (step.seats, step.positions, step.counts)
        )
        return cls.spanning(seats, positions, counts)

    @classmethod
    def spanning(cls, seats: Array, positions: Array, counts: Array | int) -> "Entries":
        counts = np.full(len(seats), counts, np.int32) if isinstance(counts, int) else counts
        starts = np.zeros(len(counts) + 1, np.int32)
        counts.cumsum(out=starts[1:])
        return cls(seats, positions, counts, starts)


class BatchInputs(NamedTuple, Generic[Held]):
    """The fields of a `Batch` that change with each step."""

    token_ids: Held  # 0 for a generating entry's tokens, which only the device knows
    positions: Held
    slots: list[Held]
    query_starts: Held
    lengths: Held
    seats: Held
    output_rows: Held


class TableChanges(NamedTuple, Generic[Held]):
    places: Held  # in all the block tables, laid end to end
    blocks: Held


def empty_batch(groups: int) -> BatchInputs[Array]:
    none = np.zeros(0, np.int32)
    return BatchInputs(none, none, [none] * groups, none, none, none, none)


def padded(batch: BatchInputs[Array], tokens: int, sequences: int) -> BatchInputs[Array]:
    return BatchInputs(
        token_ids=_pad(batch.token_ids, tokens, 0),
        positions=_pad(batch.positions, tokens, 0),
        slots=[_pad(each, tokens, -1) for each in batch.slots],
        query_starts=_pad(batch.query_starts, sequences + 1, len(batch.token_ids)),
        lengths=_pad(batch.lengths, sequences, 0),
        seats=_pad(batch.seats, sequences, 0),
        output_rows=_pad(batch.output_rows, tokens, 0),
    )


def _pad(array: Array, size: int, filler: int) -> Array:
    result = np.full(size, filler, np.int32)
    result[: len(array)] = array
    return result


class Inputs:
    """Each seat's context tokens, and its block table in each cache group. The device has a copy of the tables."""

    def __init__(self, limits: Limits, device: torch.device) -> None:
        self._block_size = limits.block_size
        self._known: dict[int, Array] = {}
        shape = len(limits.windows), limits.max_batch_size, -(-limits.max_seq_len // limits.block_size)
        self.tables = np.zeros(shape, np.int32)
        self._device_tables = torch.zeros(shape, dtype=torch.int32, device=device)
        self._group_tables = self._device_tables.unbind()

    def update(self, step: Step) -> TableChanges[Array]:
        """Take in a step's changes. Returns those that `write_tables` must make on the device."""
        for start in step.starts:
            self._known[start.seat] = np.array([*start.request.prompt, *start.output], np.int32)
        groups, seats, width = self.tables.shape
        changed: list[int] = []
        blocks: list[int] = []
        for table, first, added in step.new_blocks:
            place = (table % groups * seats + table // groups) * width + first
            changed += range(place, place + len(added))
            blocks += added
        places, flat = np.array(changed, np.int64), self.tables.ravel()
        flat[places] = blocks
        return TableChanges(places, flat[places])

    def write_tables(self, changes: TableChanges[Tensor]) -> None:
        self._device_tables.view(-1).index_put_((changes.places,), changes.blocks)

    def roll_back(self, batch: BatchInputs[Tensor], entries: int, owners: Tensor, rejected: Tensor) -> None:
        """Move the first `entries` back by their seats' `rejected`. `owners` has the seat of each of their tokens."""
        positions = batch.positions[: len(owners)].sub_(rejected[owners])
        batch.lengths[:entries].sub_(rejected[batch.seats[:entries]])
        blocks, offsets = self._device_tables[:, owners, positions // self._block_size], positions % self._block_size
        for slots, held in zip(batch.slots, blocks, strict=True):
            torch.add(offsets, held, alpha=self._block_size, out=slots[: len(owners)])

    def with_tables(self, batch: BatchInputs[Tensor], adapters: SeatAdapters | None = None) -> Batch:
        return Batch(**batch._asdict(), block_tables=self._group_tables, adapters=adapters)

    def layout(self, entries: Entries, output_rows: Array) -> BatchInputs[Array]:
        """A batch whose token ids are all 0."""
        seats, first, counts, starts = entries
        positions = np.arange(starts[-1], dtype=np.int32) + (first - starts[:-1]).repeat(counts)
        owners, (block, offset) = seats.repeat(counts), np.divmod(positions, self._block_size)
        slots = [tables[owners, block] * self._block_size + offset for tables in self.tables]
        return BatchInputs(
            np.zeros(len(positions), np.int32), positions, slots, starts, first + counts, seats, output_rows
        )

    def batch(self, step: Step, entries: Entries, output_rows: Array) -> BatchInputs[Array]:
        batch, starts = self.layout(entries, output_rows), entries.starts
        for entry in range(step.generating, len(step.seats)):
            known = self._known[step.seats[entry]][step.positions[entry] :]
            batch.token_ids[starts[entry] : starts[entry + 1]] = known[: step.counts[entry]]
        return batch
