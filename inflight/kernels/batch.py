"""One step's tokens, packed flat."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from torch import Tensor


class SeatAdapters(NamedTuple):
    memory: Tensor  # [slots, size], like `Kernels.adapter_memory`: an adapter in each row
    slots: Tensor  # [seats]; -1 for the base model


@dataclass(frozen=True, kw_only=True)
class Batch:
    """Every tensor is contiguous int32, on the model's device."""

    token_ids: Tensor  # [tokens]
    positions: Tensor  # [tokens]
    query_starts: Tensor  # [sequences + 1], where each sequence's tokens begin; padding sequences have none
    lengths: Tensor  # [sequences], tokens in the cache once this step's are written
    seats: Tensor  # [sequences], rows of the block tables
    output_rows: Tensor  # [outputs], the tokens whose hidden states are wanted
    # One for each cache group:
    slots: Sequence[Tensor]  # [tokens], block * block_size + offset of each token's K and V; -1 for padding
    block_tables: Sequence[Tensor]  # [seats, most blocks a sequence]
    adapters: SeatAdapters | None = None
