"""Adapters' products, x @ A.T @ B, in two kernels. A tile is TOKENS tokens of one adapter.

No tile shape and no sum's order depends on the batch.
"""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from inflight.kernels.gpu.device import REGISTERS, Gpu
from inflight.kernels.interface import LowRank
from inflight.kernels.low_rank import ROW_UNIT, stride_of

TOKENS = RANKS = tl.constexpr(16)  # the least that a tensor core takes
UNIT = tl.constexpr(ROW_UNIT)
COLUMNS, DEPTH_BYTES = tl.constexpr(128), 256
MOST_SPLITS = 8  # of the inputs. Unsplit, a step of few tokens would have a program or two for each adapter.


class GpuAdapters(NamedTuple):
    memory: Tensor  # [slots, size]
    slots: Tensor  # [tokens]
    tiles: Tensor  # from `tiles_of`


@triton.jit
def _tile(slots: tl.tensor, tiles: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """This program's tokens, [TOKENS, 1], and their slot."""
    first = tl.load(tiles + tl.program_id(0) * TOKENS)
    tokens = tl.load(tiles + tl.program_id(0) * TOKENS + tl.arange(0, TOKENS))
    return tokens.to(tl.int64)[:, None], tl.load(slots + first, first >= 0, -1).to(tl.int64)


@triton.jit
def _multiple(address: tl.tensor, OF: tl.constexpr) -> tl.tensor:
    """The rounding changes nothing, but tells the compiler that loads and stores can be wide."""
    return tl.load(address) // OF * OF


@triton.jit
def shrink_kernel(
    memory: tl.tensor,  # these three are of GpuAdapters
    slots: tl.tensor,
    tiles: tl.tensor,
    parts: tl.tensor,  # `LowRank.table`
    x: tl.tensor,  # [tokens, INPUTS]
    inner: tl.tensor,  # [tiles, PARTS, BLOCKS, SPLITS, TOKENS, RANKS], float32
    size: tl.tensor,
    INPUTS: tl.constexpr,
    STRIDE: tl.constexpr,
    PARTS: tl.constexpr,
    BLOCKS: tl.constexpr,  # of RANKS ranks
    SPLITS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """x @ A.T, for one block of a part's ranks and one share of the inputs."""
    tokens, slot = _tile(slots, tiles)
    block, split = tl.program_id(1), tl.program_id(2)
    start, rank = _multiple(parts + block // BLOCKS * 4, UNIT), tl.load(parts + block // BLOCKS * 4 + 1)
    if (slot >= 0) & (block % BLOCKS * RANKS < rank):
        ranks = block % BLOCKS * RANKS + tl.arange(0, RANKS)[:, None]
        a = memory + slot * size + start + ranks * STRIDE
        sums = tl.zeros((TOKENS, RANKS), tl.float32)
        for first in range(split * DEPTH, INPUTS, SPLITS * DEPTH):
            depths = first + tl.arange(0, DEPTH)[None, :]
            left = tl.load(x + tokens * INPUTS + depths, (tokens >= 0) & (depths < INPUTS), 0.0)
            right = tl.load(a + depths, (ranks < rank) & (depths < STRIDE), 0.0)
            sums = tl.dot(left, tl.trans(right), sums, input_precision="ieee")
        own = (tl.program_id(0).to(tl.int64) * PARTS * BLOCKS + block) * SPLITS + split
        tl.store(inner + (own * TOKENS + tl.arange(0, TOKENS)[:, None]) * RANKS + tl.arange(0, RANKS)[None, :], sums)


@triton.jit
def expand_kernel(
    memory: tl.tensor,
    slots: tl.tensor,
    tiles: tl.tensor,
    parts: tl.tensor,
    inner: tl.tensor,
    out: tl.tensor,  # [tokens, OUTPUTS]
    size: tl.tensor,
    OUTPUTS: tl.constexpr,
    ALIGNED: tl.constexpr,  # divides every part's columns
    STRIDE: tl.constexpr,
    PARTS: tl.constexpr,
    BLOCKS: tl.constexpr,
    SPLITS: tl.constexpr,
) -> None:
    """The sum of those shares, times COLUMNS of a part's B. Tokens with no adapter get zeros."""
    tokens, slot = _tile(slots, tiles)
    part = tl.program_id(1)
    start, rank = _multiple(parts + part * 4, UNIT), tl.load(parts + part * 4 + 1).to(tl.int32)
    first, width = _multiple(parts + part * 4 + 2, ALIGNED), _multiple(parts + part * 4 + 3, ALIGNED)
    if tl.program_id(2) * COLUMNS < width:
        columns, ranks = tl.program_id(2) * COLUMNS + tl.arange(0, COLUMNS)[None, :], tl.arange(0, RANKS)
        b, stride = memory + slot * size + start + rank * STRIDE + columns, (width + UNIT - 1) // UNIT * UNIT
        shares = inner + tl.arange(0, TOKENS)[:, None] * RANKS + ranks[None, :]
        sums = tl.zeros((TOKENS, COLUMNS), tl.float32)
        for block in range(tl.where(slot >= 0, tl.cdiv(rank, RANKS), 0)):
            own = ((tl.program_id(0).to(tl.int64) * PARTS + part) * BLOCKS + block) * SPLITS
            left = tl.zeros((TOKENS, RANKS), tl.float32)
            for split in tl.static_range(SPLITS):
                left += tl.load(shares + (own + split) * TOKENS * RANKS)
            rows = block * RANKS + ranks[:, None]
            right = tl.load(b + rows * stride, (rows < rank) & (columns < stride), 0.0)
            sums = tl.dot(left.to(right.dtype), right, sums, input_precision="ieee")
        tl.store(out + tokens * OUTPUTS + first + columns, sums, (tokens >= 0) & (columns < width))


def low_rank(gpu: Gpu, x: Tensor, layer: LowRank, plan: GpuAdapters) -> Tensor:
    tiles, parts, widths = len(plan.tiles), len(layer.parts), [part.columns for part in layer.parts]
    blocks = triton.cdiv(max(part.rank for part in layer.parts), RANKS.value)
    depth = DEPTH_BYTES // x.itemsize
    splits = min(triton.cdiv(layer.inputs, depth), MOST_SPLITS)
    inner = x.new_empty((tiles, parts, blocks, splits, TOKENS.value, RANKS.value), dtype=torch.float32)
    out, size = x.new_empty((len(x), layer.outputs)), plan.memory.shape[1]
    shared = stride_of(layer.inputs), parts, blocks, splits
    shrinking = *plan, layer.table, x, inner, size, layer.inputs, *shared, depth
    gpu.launch(shrink_kernel, (tiles, parts * blocks, splits), *shrinking, maxnreg=REGISTERS)
    expanding = *plan, layer.table, inner, out, size, layer.outputs, math.gcd(16, *widths), *shared
    gpu.launch(expand_kernel, (tiles, parts, triton.cdiv(max(widths), COLUMNS.value)), *expanding, maxnreg=REGISTERS)
    return out
