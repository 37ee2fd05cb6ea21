"""A tile of a matrix product, summed in registers, and the loop that attention runs it in.

The left side is row-major, and each 32-bit word of it (one float32, two int16 or four bytes) is broadcast in turn. The
right side is read a vector at a time: for each of LANES columns, the elements that meet that word.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from inflight.kernels.cpu.primitives.jit import CACHE_LINE, FEATURES, LANES, REGISTERS
from inflight.kernels.cpu.primitives.pointers import FIRST_LEVEL, I32, Pointer, call, emit_load, emit_prefetch
from inflight.kernels.cpu.primitives.simd import FLOATS, INTS, emit_fma, emit_splat

# The sums take three quarters of the registers; the rest hold the right side's vectors and the broadcast word.
ROWS = 6
VECTORS = REGISTERS // 8
COLUMNS = VECTORS * LANES
TILE_SIZE = ROWS * COLUMNS
PAIRS = ir.VectorType(ir.IntType(16), 2 * LANES)
BYTE_PAIRS = ir.VectorType(ir.IntType(8), 2 * LANES)
PMADDWD = {4: "llvm.x86.sse2.pmadd.wd", 8: "llvm.x86.avx2.pmadd.wd", 16: "llvm.x86.avx512.pmaddw.d.512"}[LANES]
Index = cgutils.intp_t


class Tile:
    """Emits the arithmetic of one tile. Integer words and vectors are all passed as INTS."""

    def __init__(self, builder: Any, left: Any, stride: Any, rows: int) -> None:
        self.builder, self.rows = builder, range(rows)
        self.kind = FLOATS if left.type.pointee == FLOATS.element else INTS
        self.bytewise = left.type.pointee == ir.IntType(8)
        self.sums = [[cgutils.alloca_once_value(builder, self.kind(None)) for _ in range(VECTORS)] for _ in self.rows]
        starts = [builder.gep(left, [builder.mul(stride, Index(row))]) for row in self.rows]
        self.words = [builder.bitcast(start, self.kind.element.as_pointer()) for start in starts]

    def word(self, row: int, depth: Any) -> Any:
        return emit_splat(self.builder, self.builder.load(self.builder.gep(self.words[row], [depth])))

    def add_word(self, depth: Any, vectors: list[Any]) -> None:
        """Multiply each row's word at `depth` by the vectors."""
        for row in self.rows:
            word = self.word(row, depth)
            for cell, vector in zip(self.sums[row], vectors, strict=True):
                self.add_product(cell, word, vector)
            self._end_row(row)

    def _end_row(self, row: int) -> None:
        """A barrier with no instructions. Without it LLVM loads every row's word first, and then has to spill sums."""
        if LANES == 16:
            kind = ir.FunctionType(self.kind, [self.kind])
            for cell in self.sums[row]:
                self.builder.store(self.builder.asm(kind, "", "=v,0", [self.builder.load(cell)], True), cell)

    def add_product(self, cell: Any, left: Any, right: Any) -> None:
        builder, sums = self.builder, self.builder.load(cell)
        if self.kind is FLOATS:
            sums = emit_fma(builder, left, right, sums)
        elif self.bytewise:
            sums = call(builder, f"llvm.x86.avx512.vpdpbusd.{32 * LANES}", INTS, sums, left, right)
        else:
            sums = builder.add(sums, emit_pair_products(builder, left, right))
        builder.store(sums, cell)

    def store(self, result: Any, converts: bool = True) -> None:
        """[rows, COLUMNS], as float32 or else bit for bit."""
        builder, vectors = self.builder, self.builder.bitcast(result, FLOATS.as_pointer())
        convert = builder.sitofp if converts and self.kind is INTS else builder.bitcast
        for index, cell in enumerate(cell for row in self.sums for cell in row):
            builder.store(convert(builder.load(cell), FLOATS), builder.gep(vectors, [Index(index)]), align=4)

    @contextmanager
    def summing(self, result: Any, resumes: Any, ends: Any, begin: Callable[[], None]) -> Iterator[None]:
        """Around the loop over one piece of the depth. Between pieces, the sums wait in `result`."""
        builder = self.builder
        with builder.if_else(cgutils.is_not_null(builder, resumes)) as (resuming, beginning):
            with resuming:
                for index, cell in enumerate(cell for row in self.sums for cell in row):
                    builder.store(emit_load(builder, result, self.kind, index), cell)
            with beginning:
                begin()
        yield
        with builder.if_else(cgutils.is_not_null(builder, ends)) as (ending, pausing):
            with ending:
                self.store(result)
            with pausing:
                self.store(result, converts=False)


def emit_pair_products(builder: Any, left: Any, right: Any) -> Any:
    """a0 * b0 + a1 * b1 in each lane: twice the multiplications of a float32 FMA. Under VNNI, LLVM fuses the sum."""
    left, right = builder.bitcast(left, PAIRS), builder.bitcast(right, PAIRS)
    if "sse2" in FEATURES:
        return call(builder, PMADDWD, INTS, left, right)
    wide = ir.VectorType(I32, PAIRS.count)
    products = builder.mul(builder.sext(left, wide), builder.sext(right, wide))
    even, odd = (builder.shuffle_vector(products, products, INTS(list(range(i, PAIRS.count, 2)))) for i in (0, 1))
    return builder.add(even, odd)


def emit_widened(builder: Any, start: Any, index: int = 0) -> Any:
    """A vector of int16, from as many bytes."""
    return builder.sext(emit_load(builder, start, BYTE_PAIRS, index), PAIRS)


def out_of_line(emit: Callable[[Any, Any], None]) -> Callable[..., None]:
    """Give an intrinsic's code a function of its own. Inlined, a tile loses registers to the loops around it."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        kind = ir.FunctionType(ir.VoidType(), [arg.type for arg in args])
        function = ir.Function(builder.module, kind, builder.module.get_unique_name("tile"))
        function.linkage = "internal"
        function.attributes.add("noinline")
        inner = ir.IRBuilder(function.append_basic_block())
        emit(inner, function.args)
        inner.ret_void()
        builder.call(function, args)

    return generate


def for_each_height(builder: Any, rows: Any, most: int, emit: Callable[[int], None]) -> None:
    """Registers cannot be indexed, so each number of rows gets code of its own."""
    done = builder.append_basic_block("done")
    by_rows = builder.switch(rows, done)
    for count in range(1, most + 1):
        case = builder.append_basic_block(f"rows{count}")
        by_rows.add_case(count, case)
        builder.position_at_end(case)
        emit(count)
        builder.branch(done)
    builder.position_at_end(done)


class Walk(NamedTuple):
    """A path through memory, in bytes. Vector v at a step of a run is at

    start + offsets[run + v * vector_offsets] + v * vector_stride + step * step_stride
    """

    start: Pointer
    offsets: Pointer
    vector_offsets: int
    vector_stride: int
    step_stride: int


@intrinsic
def multiply_tile(
    typing: Any, sums: Any, left: Any, left_stride: Any, rows: Any, right: Any, ahead: Any, runs: Any, steps: Any
) -> Any:
    """sums[rows, COLUMNS] is the product over `runs` runs of `steps` words each.

    `right` and `ahead` are Walks: the first is multiplied, while the second is fetched into the processor's cache.
    """

    widens = right[0].dtype == types.int8

    @out_of_line
    def emit(builder: Any, args: Any) -> None:
        sums, left, stride, rows, right, ahead, runs, steps = args

        def emit_tile(height: int) -> None:
            tile = Tile(builder, left, stride, height)

            def load(address: Any) -> Any:
                return emit_widened(builder, address) if widens else emit_load(builder, address, tile.kind)

            with cgutils.for_range(builder, runs) as run:
                right_at, ahead_at = _emit_walk(builder, right, run.index), _emit_walk(builder, ahead, run.index)
                with cgutils.for_range(builder, steps) as step:
                    for address in ahead_at(step.index)[:: CACHE_LINE // (2 * LANES) if widens else 1]:
                        emit_prefetch(builder, address, FIRST_LEVEL)
                    vectors = [load(address) for address in right_at(step.index)]
                    tile.add_word(builder.add(builder.mul(run.index, steps), step.index), vectors)
            tile.store(sums)

        for_each_height(builder, rows, ROWS, emit_tile)

    return types.void(sums, left, types.intp, types.intp, right, ahead, types.intp, types.intp), emit


def _emit_walk(builder: Any, walk: Any, run: Any) -> Any:
    """A function from a step of this run to the addresses of its vectors."""
    start, offsets, vector_offsets, vector_stride, step_stride = cgutils.unpack_tuple(builder, walk)
    start, firsts = builder.bitcast(start, cgutils.voidptr_t), []
    for v in map(Index, range(VECTORS)):
        offset = builder.load(builder.gep(offsets, [builder.add(run, builder.mul(v, vector_offsets))]))
        firsts.append(builder.gep(start, [builder.add(offset, builder.mul(v, vector_stride))]))
    return lambda step: [builder.gep(first, [builder.mul(step, step_stride)]) for first in firsts]
