"""The inner loop of a linear layer: a tile of rows times a panel of COLUMNS weights, two words a step.

Rows of float32 or of bytes meet weights of their own size. Rows of int16 meet weights of 8, 10 or 16 bits, which a tile
widens as it goes. The first tile of a panel keeps a widened copy for the others.

A *crossed* sum is Winograd's inner product, which trades multiplications for additions. It comes out too large by a
known *surplus* for each row and each column, which is then taken off.

Integer sums are exact, so every way gives the same bits.
"""

from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from inflight.kernels.cpu.primitives.jit import CACHE_LINE, CROSSED, LANES, ZEN
from inflight.kernels.cpu.primitives.pointers import I32, PASSING, SECOND_LEVEL, Pointer, call, emit_load, emit_prefetch
from inflight.kernels.cpu.primitives.simd import INTS, emit_splat, emit_swap
from inflight.kernels.cpu.primitives.tile import (
    BYTE_PAIRS,
    PAIRS,
    ROWS,
    VECTORS,
    Index,
    Tile,
    emit_pair_products,
    emit_widened,
    for_each_height,
    out_of_line,
)

PANEL_ROWS = ROWS - 1 if CROSSED else ROWS  # crossing holds two words' vectors at once
STEP_VECTORS = 2 * VECTORS
CROSSED_VECTORS = 3 * CROSSED  # of VECTORS. With all of them, the units that can multiply would be idle at times
PREFETCH_BYTES = 4096  # enough to cover the latency of memory
# Zen keeps passing lines out of its L3 cache, which then still holds the interpreter after a step's weights.
STREAMING = PASSING if ZEN else SECOND_LEVEL
AHEAD_BYTES = STEP_VECTORS * LANES  # the most that a later tile prefetches in a step; the processor drops more
# Four vectors of 10-bit weights. Each word holds a weight of the first or second vector above the top six bits of one
# of the third or fourth; the tails hold the last four bits of those two.
TEN_BITS = np.dtype([("words", np.int16, (2, LANES, 2)), ("tails", np.uint8, (LANES, 2))])


class OperandRows(NamedTuple):
    start: Pointer
    stride: int
    count: int  # type: ignore[assignment]
    surplus: Pointer  # what each row adds to a crossed sum


class Panel(NamedTuple):
    """Or a piece of one, cut along the depth."""

    stored: Pointer  # uint8 stands for TEN_BITS
    steps: int
    surplus: Pointer  # what each column adds to a sum that is crossed, or whose rows are bytes
    copy: Pointer  # of the widened weights
    copy_stride: int  # in vectors a step; 0 if no tile will read the copy
    resumes: bool  # an earlier piece has left its sums
    ends: bool


@intrinsic
def multiply_panel(typing: Any, sums: Any, rows: Any, panel: Any, first: Any, ahead: Any, ahead_stride: Any) -> Any:
    """sums[rows, COLUMNS] = rows @ panel.

    A panel's first tile fetches the weights just ahead of it. Later ones find them in the processor's cache, and keep
    memory busy by fetching `ahead_stride` bytes a step from the address `ahead`.
    """
    left_type, stored_type = rows[0].dtype, panel[0].dtype

    @out_of_line
    def emit(builder: Any, args: Any) -> None:
        loop = _Loop(builder, args, ten_bits=stored_type == types.uint8)
        widens = left_type == types.int16
        offset_vectors = VECTORS * (left_type == types.uint8)
        with builder.if_else(args[3]) as (first, later):
            with first:
                loop.emit(loop.widen_and_multiply if widens else loop.multiply_stored, offset_vectors, loop.fetch_own)
            with later:
                if widens:
                    loop.emit(loop.multiply_copy, CROSSED_VECTORS, loop.fetch_ahead)
                else:
                    loop.emit(loop.multiply_stored, offset_vectors, loop.fetch_ahead)

    return types.void(sums, rows, panel, types.boolean, types.intp, types.intp), emit


@intrinsic
def row_surplus(typing: Any, row: Any, width: Any) -> Any:
    """What a row adds to a crossed sum: the products of each step's two words. 0 where nothing is crossed."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        if not CROSSED or row.dtype != types.int16:
            return I32(0)
        sums = cgutils.alloca_once_value(builder, INTS(None))
        with cgutils.for_range_slice(builder, Index(0), args[1], Index(PAIRS.count)) as (index, _):
            words = emit_load(builder, builder.gep(args[0], [index]), INTS)
            products = emit_pair_products(builder, words, emit_swap(builder, words, 1))
            builder.store(builder.add(builder.load(sums), products), sums)
        twice = call(builder, f"llvm.vector.reduce.add.v{LANES}i32", I32, builder.load(sums))
        return builder.ashr(twice, I32(1))

    return types.int32(row, types.intp), emit


class _Loop:
    def __init__(self, builder: Any, args: Any, ten_bits: bool) -> None:
        self.builder, self.ten_bits = builder, ten_bits
        self.sums, rows, panel, _, self.ahead, self.ahead_stride = args
        self.rows, self.panel = (
            OperandRows(*cgutils.unpack_tuple(builder, rows)),
            Panel(*cgutils.unpack_tuple(builder, panel)),
        )
        self.bytewise = self.panel.stored.type.pointee == BYTE_PAIRS.element
        widens = self.bytewise and self.rows.start.type.pointee == PAIRS.element
        self.step_bytes = STEP_VECTORS * (TEN_BITS.itemsize // 4 if ten_bits else 2 * LANES if widens else 4 * LANES)

    def emit(self, emit_step: Any, offset_vectors: int, emit_fetch: Any) -> None:
        """The sums of the first `offset_vectors` would have a surplus."""

        def emit_tile(height: int) -> None:
            tile, panel = Tile(self.builder, self.rows.start, self.rows.stride, height), self.panel
            begin = partial(self._start_below_zero, tile, offset_vectors)
            summing = tile.summing(self.sums, panel.resumes, panel.ends, begin)
            with summing, cgutils.for_range(self.builder, panel.steps) as step:
                emit_fetch(step.index)
                emit_step(tile, step.index)

        for_each_height(self.builder, self.rows.count, PANEL_ROWS, emit_tile)

    def fetch_own(self, step: Any) -> None:
        for offset in range(0, self.step_bytes, CACHE_LINE):
            emit_prefetch(
                self.builder, self.builder.gep(self._stored(step), [Index(PREFETCH_BYTES + offset)]), STREAMING
            )

    def fetch_ahead(self, step: Any) -> None:
        builder = self.builder
        start = builder.inttoptr(builder.add(self.ahead, builder.mul(step, self.ahead_stride)), cgutils.voidptr_t)
        for offset in range(0, AHEAD_BYTES, CACHE_LINE):
            emit_prefetch(builder, builder.gep(start, [Index(offset)]), SECOND_LEVEL)

    def _start_below_zero(self, tile: Tile, vectors: int) -> None:
        builder = self.builder
        columns = [emit_load(builder, self.panel.surplus, INTS, v) for v in range(vectors)]
        for row in tile.rows:
            start = builder.neg(emit_splat(builder, builder.load(builder.gep(self.rows.surplus, [Index(row)]))))
            for cell, column in zip(tile.sums[row], columns, strict=False):
                builder.store(builder.sub(start, column), cell)

    def _stored(self, step: Any) -> Any:
        start = self.builder.bitcast(self.panel.stored, cgutils.voidptr_t)
        return self.builder.gep(start, [self.builder.mul(step, Index(self.step_bytes))])

    def _copied(self, step: Any, stride: Any) -> Any:
        start = self.builder.bitcast(self.panel.copy, INTS.as_pointer())
        return self.builder.gep(start, [self.builder.mul(step, stride)])

    def _depths(self, step: Any) -> tuple[Any, Any]:
        even = self.builder.mul(step, Index(2))
        return even, self.builder.add(even, Index(1))

    def _multiply(self, tile: Tile, step: Any, start: Any) -> None:
        for word, depth in enumerate(self._depths(step)):
            tile.add_word(
                depth, [emit_load(self.builder, start, tile.kind, word * VECTORS + v) for v in range(VECTORS)]
            )

    def multiply_stored(self, tile: Tile, step: Any) -> None:
        self._multiply(tile, step, self._stored(step))

    def widen_and_multiply(self, tile: Tile, step: Any) -> None:
        builder, stored, copy = self.builder, self._stored(step), self._copied(step, self.panel.copy_stride)
        for word, depth in enumerate(self._depths(step)):
            indices = range(word * VECTORS, (word + 1) * VECTORS)
            vectors = [builder.bitcast(self._widened(stored, index), INTS) for index in indices]
            for index, vector in zip(indices, vectors, strict=True):
                builder.store(vector, builder.gep(copy, [Index(index)]))
            tile.add_word(depth, vectors)

    def _widened(self, stored: Any, index: int) -> Any:
        builder = self.builder
        if not self.ten_bits:
            return emit_widened(builder, stored, index) if self.bytewise else emit_load(builder, stored, PAIRS, index)
        four, six, ten, fifteen = (PAIRS([value] * PAIRS.count) for value in (4, 6, 10, 15))
        group = builder.gep(stored, [Index(index // 4 * TEN_BITS.itemsize)])
        words = emit_load(builder, group, PAIRS, index % 2)
        if index % 4 < 2:
            return builder.ashr(words, six)
        tails = builder.zext(emit_load(builder, group, BYTE_PAIRS, 4), PAIRS)
        tail = builder.lshr(tails, four) if index % 2 else builder.and_(tails, fifteen)
        return builder.or_(builder.ashr(builder.shl(words, ten), six), tail)

    def multiply_copy(self, tile: Tile, step: Any) -> None:
        """Winograd's inner product: (a + y)(b + x) is ax + by, plus ab and xy, which are known beforehand."""
        builder, copy = self.builder, self._copied(step, Index(STEP_VECTORS))
        if not CROSSED:
            self._multiply(tile, step, copy)
            return
        vectors = [emit_load(builder, copy, PAIRS, index) for index in range(STEP_VECTORS)]
        for row in tile.rows:
            a, b = (builder.bitcast(tile.word(row, depth), PAIRS) for depth in self._depths(step))
            for v, (cell, x, y) in enumerate(zip(tile.sums[row], vectors[:VECTORS], vectors[VECTORS:], strict=True)):
                if v < CROSSED_VECTORS:
                    tile.add_product(cell, builder.add(a, y), builder.add(b, x))
                else:
                    tile.add_product(cell, a, x)
                    tile.add_product(cell, b, y)
