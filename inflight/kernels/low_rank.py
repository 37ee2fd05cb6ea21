"""What the backends share of adapters: how one lies in memory, and how a step's tokens are grouped by adapter."""

from collections.abc import Sequence

import torch
from torch import Tensor

from inflight.kernels.interface import LowRank, LowRankPart

# Ranks and rows are filled up with zeros to multiples of these, so that kernels read whole, aligned vectors.
RANK_UNIT, ROW_UNIT = 4, 64


def laid_out(start: int, sizes: Sequence[tuple[int, int]], inputs: int, device: torch.device) -> LowRank:
    """A layer whose numbers begin at `start`, from the rank and the columns of each part."""
    parts, end, column = [], start, 0
    for rank, columns in sizes:
        parts.append(LowRankPart(end, rank + -rank % RANK_UNIT, column, columns))
        end, column = end + parts[-1].rank * (stride_of(inputs) + stride_of(columns)), column + columns
    return LowRank(parts, torch.tensor(parts, device=device), inputs, column, end - start)


def stride_of(width: int) -> int:
    return width + -width % ROW_UNIT


def factors_of(adapter: Tensor, part: LowRankPart, inputs: int) -> tuple[Tensor, Tensor]:
    """Views of an adapter's row: A, [rank, inputs], and B, [rank, columns]. The part's product is x @ A.T @ B."""
    a = adapter.narrow(0, part.start, part.rank * stride_of(inputs)).view(part.rank, stride_of(inputs))
    b = adapter.narrow(0, part.start + a.numel(), part.rank * stride_of(part.columns))
    return a[:, :inputs], b.view(part.rank, stride_of(part.columns))[:, : part.columns]


def tiles_of(slots: Tensor, count: int, height: int) -> Tensor:
    """[tiles, height] int32: tokens, in the order of their slots, and all of one slot in each tile. -1 fills up.

    There are as many tiles as any choice among `count` slots could need, so nothing waits for the device.
    """
    tokens, (ordered, order) = len(slots), slots.sort(stable=True)
    places = (torch.arange(tokens, device=slots.device) - torch.searchsorted(ordered, ordered)) % height
    tiles = slots.new_full((min(tokens // height + count + 1, tokens), height), -1)
    return tiles.index_put_(((places == 0).cumsum(0) - 1, places), order.int())
