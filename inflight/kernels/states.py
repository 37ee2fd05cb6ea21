"""Gated DeltaNet's state, as every backend holds it. This file does not import torch."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from torch import Tensor

# The columns of `States.marks`.
REPLAYED = 0  # the last step's accepted drafts, which the state has yet to take in
DRAFTS = 1  # the last tokens, which leave the state as it is. In a drafter, they may begin among the replayed
COPY_AT = 2  # the positions at which to copy the state, or 0
COPIES = 2  # as many as the scheduler plans for a sequence in one step
COPY_TABLES = COPY_AT + COPIES  # then the blocks of each copy
UNIT_EPS = 1e-6  # in making queries and keys unit vectors


@dataclass(frozen=True, kw_only=True)
class StateShape:
    """A sequence's state is float32, in a *cell* for each layer and key head.

    A cell has a matrix of [key_dim, value_dim] for each of its value heads. Then comes a ring of the latest tokens'
    convolved channels and gates, as they were given: a token's place is its position modulo `ring`.
    """

    key_heads: int
    group: int  # value heads for each
    key_dim: int
    value_dim: int
    taps: int  # of the convolution
    layers: int = 1
    drafts: int = 0  # the most for a sequence in one step

    @property
    def channels(self) -> int:
        """A key head's query, key and values."""
        return 2 * self.key_dim + self.group * self.value_dim

    @property
    def ring(self) -> int:
        return self.taps + self.drafts

    @property
    def row(self) -> int:
        """The numbers in a row of a cell: a matrix's, in whole vectors. No row is split between blocks."""
        return -(-self.value_dim // 16) * 16

    @property
    def cell_rows(self) -> int:
        return self.group * self.key_dim + -(-self.ring * (self.channels + 2 * self.group) // self.row)

    @property
    def bytes(self) -> int:
        return 4 * self.layers * self.key_heads * self.cell_rows * self.row


class States(NamedTuple):
    """The seats' states, and where their copies go. A copy has a seat's rows, in order, in the blocks of its table."""

    shape: StateShape
    seats: Tensor  # [seats, blocks of a copy * rows of a block, row]
    pool: Tensor  # [blocks, rows of a block, row]: the memory of the KV cache
    marks: Tensor  # [seats, COPY_TABLES + COPIES * blocks of a copy], int32

    @classmethod
    def over(cls, memory: Tensor, shape: StateShape, seats: int) -> States:
        """`memory` is from `pool_memory`, and its blocks hold whole rows."""
        import torch

        pool, blocks = memory.view(torch.float32).unflatten(1, (-1, shape.row)), -(-shape.bytes // memory.shape[1])
        marks = pool.new_zeros((seats, COPY_TABLES + COPIES * blocks), dtype=torch.int32)
        return cls(shape, pool.new_empty((seats, blocks * pool.shape[1], shape.row)), pool, marks)

    @property
    def copy_blocks(self) -> int:
        return self.seats.shape[1] // self.pool.shape[1]

    def restore(self, seat: int, table: Tensor) -> None:
        import torch

        torch.index_select(self.pool, 0, table, out=self.seats[seat].view(len(table), *self.pool.shape[1:]))
