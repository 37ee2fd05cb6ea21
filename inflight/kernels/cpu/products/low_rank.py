"""Adapters' products, x @ A.T @ B, in float32. A task is one part of a layer, for a tile of tokens of one adapter.

A token's sums have one order whoever shares its tile, so no bit depends on the batch.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from inflight.kernels.cpu.primitives.jit import LANES, ceil_div, helper, inlined
from inflight.kernels.cpu.primitives.jobs import AdapterStep, Adapting, decode
from inflight.kernels.cpu.primitives.pointers import SECOND_LEVEL, Pointer, at, emit_load, on_stack, pointer, prefetch
from inflight.kernels.cpu.primitives.rows import load_until, store_until
from inflight.kernels.cpu.primitives.simd import FLOATS, INTS, fma, splat, total, vector
from inflight.kernels.cpu.primitives.threads import share
from inflight.kernels.interface import MAX_RANK
from inflight.kernels.low_rank import ROW_UNIT

HEIGHT = 4  # tokens in a tile. Each has four vectors of sums, which stay in registers.
PART_RANKS = 4 * MAX_RANK  # a part may hold several modules
INNER_ROOM = HEIGHT * PART_RANKS
Four = Any  # a tuple of vectors, or of pointers


def adapt_rows(thread: int, shared: int) -> None:
    """`shared` is the address of a counter, and then of the addresses of the job and the step."""
    words = pointer(shared, np.int64)
    job, step = decode(pointer(words[1], np.uint8), Adapting), decode(pointer(words[2], np.uint8), AdapterStep)
    tiles, result = pointer(step.tiles, np.int32), pointer(job.result, np.float32)
    for place in range(*share(step.base_tokens, thread, step.threads)):
        for column in range(0, job.outputs, LANES):
            store_until(at(result, tiles[place] * job.outputs), column, job.outputs, splat(0))
    if step.bfloat16:
        _adapt_tiles(thread, job, step, pointer(step.memory, np.uint16))
    else:
        _adapt_tiles(thread, job, step, pointer(step.memory, np.float32))


@helper
def _adapt_tiles(thread: int, job: Adapting, step: AdapterStep, memory: Pointer) -> None:
    """Each adapter meets few tokens in generation, so the next tile's numbers are fetched while this one's are used."""
    tiles, slots, inner = pointer(step.tiles, np.int32), pointer(step.slots, np.int32), on_stack(INNER_ROOM, np.float32)
    skipped, stride = ceil_div(step.base_tokens, HEIGHT), ceil_div(job.inputs, ROW_UNIT) * ROW_UNIT
    first, end = share((step.tile_count - skipped) * job.part_count, thread, step.threads)
    for task in range(first, end):
        tile, part = task // job.part_count, at(pointer(job.parts, np.int64), task % job.part_count * 4)
        start, rank, column, columns = part[0], part[1], part[2], part[3]
        tokens = at(tiles, (skipped + tile) * HEIGHT)
        # After its last tile, a thread goes on to its first one in the next layer, which lies behind this.
        is_last = task + job.part_count >= end
        following = tiles[(skipped + (first // job.part_count if is_last else tile + 1)) * HEIGHT]
        ahead = (slots[following] - slots[tokens[0]]) * step.size + is_last * job.size
        a, x = at(memory, slots[tokens[0]] * step.size + start), _rows(job.x, job.inputs, tokens)
        for index in range(0, rank, 4):
            _shrink(at(inner, index), x, at(a, index * stride), job.inputs, stride, ahead)
        _expand(_rows(job.result + 4 * column, job.outputs, tokens), inner, at(a, rank * stride), rank, columns, ahead)


@inlined
def _rows(address: int, width: int, tokens: Pointer) -> Four:
    """A tile that is not full repeats its first token, which is its lowest."""
    start, first = pointer(address, np.float32), tokens[0]
    return (
        at(start, first * width),
        at(start, max(tokens[1], first) * width),
        at(start, max(tokens[2], first) * width),
        at(start, max(tokens[3], first) * width),
    )


@inlined
def _shrink(inner: Pointer, x: Four, a: Pointer, inputs: int, stride: int, ahead: int) -> None:
    """Each token's dot products with four rows of A."""
    first = second = third = fourth = (splat(0), splat(0), splat(0), splat(0))
    for index in range(0, inputs, LANES):
        _fetch(at(a, ahead + 4 * index))
        weights = _four(at(a, index), stride)
        first = _add(first, load_until(x[0], index, inputs), weights)
        second = _add(second, load_until(x[1], index, inputs), weights)
        third = _add(third, load_until(x[2], index, inputs), weights)
        fourth = _add(fourth, load_until(x[3], index, inputs), weights)
    _store_totals(inner, first)
    _store_totals(at(inner, PART_RANKS), second)
    _store_totals(at(inner, 2 * PART_RANKS), third)
    _store_totals(at(inner, 3 * PART_RANKS), fourth)


@inlined
def _expand(result: Four, inner: Pointer, b: Pointer, rank: int, columns: int, ahead: int) -> None:
    stride = ceil_div(columns, ROW_UNIT) * ROW_UNIT
    for column in range(0, columns, 4 * LANES):
        first = second = third = fourth = (splat(0), splat(0), splat(0), splat(0))
        for index in range(rank):
            _fetch(at(b, ahead + column * rank + index * 4 * LANES))
            weights = _four(at(b, index * stride + column), LANES)
            first = _add(first, inner[index], weights)
            second = _add(second, inner[PART_RANKS + index], weights)
            third = _add(third, inner[2 * PART_RANKS + index], weights)
            fourth = _add(fourth, inner[3 * PART_RANKS + index], weights)
        _store_four(result[0], column, columns, first)
        _store_four(result[1], column, columns, second)
        _store_four(result[2], column, columns, third)
        _store_four(result[3], column, columns, fourth)


@inlined
def _fetch(start: Pointer) -> None:
    prefetch(start, SECOND_LEVEL)
    prefetch(at(start, 2 * LANES), SECOND_LEVEL)


@inlined
def _four(start: Pointer, step: int) -> Four:
    return _widened(start), _widened(at(start, step)), _widened(at(start, 2 * step)), _widened(at(start, 3 * step))


@inlined
def _add(sums: Four, factor: Any, four: Four) -> Four:
    return (
        fma(factor, four[0], sums[0]),
        fma(factor, four[1], sums[1]),
        fma(factor, four[2], sums[2]),
        fma(factor, four[3], sums[3]),
    )


@inlined
def _store_totals(result: Pointer, sums: Four) -> None:
    result[0], result[1], result[2], result[3] = total(sums[0]), total(sums[1]), total(sums[2]), total(sums[3])


@inlined
def _store_four(row: Pointer, column: int, columns: int, sums: Four) -> None:
    store_until(row, column, columns, sums[0])
    store_until(row, column + LANES, columns, sums[1])
    store_until(row, column + 2 * LANES, columns, sums[2])
    store_until(row, column + 3 * LANES, columns, sums[3])


@intrinsic
def _widened(typing: Any, start: Any) -> Any:
    """A vector, from float32 or from the bits of bfloat16."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        if start.dtype == types.float32:
            return emit_load(builder, args[0], FLOATS)
        halves = builder.zext(emit_load(builder, args[0], ir.VectorType(ir.IntType(16), LANES)), INTS)
        return builder.bitcast(builder.shl(halves, INTS([16] * LANES)), FLOATS)

    return vector(start), emit
