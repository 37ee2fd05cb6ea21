"""The first tile of a panel of quantized weights. It widens their codes as it multiplies, and leaves the rest a copy.

A code is widened to the integer that a plain panel would hold, with its group's scale already in it. So a row is still
one exact sum, and all that follows is as in `panel.py`.

A panel is a run of groups, each a header and then its codes. Rows of int16 meet `level * UNIT * scale / 2^15`, rounded.
Their header has COLUMNS scales as int16, then as many zeros as bytes if the codes are integers. Rows of bytes, which
only the weights of `--quantization int4` see, meet `(code - zero) * scale`. Their header has a byte for each column:
its zero above its scale.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from inflight.kernels.cpu.primitives.jit import CACHE_LINE, FEATURES, LANES, address_of
from inflight.kernels.cpu.primitives.jobs import CodedTile
from inflight.kernels.cpu.primitives.pointers import I32, call, emit_load, emit_prefetch
from inflight.kernels.cpu.primitives.simd import INTS
from inflight.kernels.cpu.primitives.tile import (
    BYTE_PAIRS,
    COLUMNS,
    PAIRS,
    VECTORS,
    Index,
    Tile,
    emit_widened,
    for_each_height,
)
from inflight.kernels.cpu.products.panel import PANEL_ROWS, PREFETCH_BYTES, STEP_VECTORS, STREAMING
from inflight.kernels.quantized import BITS, FP4_LEVELS, Code

UNITS: dict[Code, int] = {"int4": 2048, "int8": 128, "fp4": 4096, "fp8": 64}  # the largest level then fills an int16
BYTE, SHORT = BYTE_PAIRS.element, PAIRS.element
BYTES = ir.VectorType(BYTE, 4 * LANES)
X86 = {4: "llvm.x86.ssse3.{}.128", 8: "llvm.x86.avx2.{}", 16: "llvm.x86.avx512.{}.512"}[LANES]


@cache
def first_tile(code: Code, byte_rows: bool) -> int:
    """The address of a function that does a `CodedTile`. Each is compiled only once a model needs it."""
    return address_of(_tile_function(code, byte_rows))


def _tile_function(code: Code, byte_rows: bool) -> Callable[[int, int], None]:
    def multiply_codes(height: int, job: int) -> None:
        _multiply(height, job, code, byte_rows)

    return multiply_codes


@intrinsic(prefer_literal=True)
def _multiply(typing: Any, height: Any, job: Any, code: Any, byte_rows: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        start = builder.inttoptr(args[1], Index.as_pointer())
        fields = CodedTile._make(emit_load(builder, start, Index, index) for index in range(len(CodedTile._fields)))
        loop = _CodedLoop(builder, fields, code.literal_value, byte_rows.literal_value)
        for_each_height(builder, args[0], PANEL_ROWS, loop.emit_tile)

    return types.void(types.intp, types.intp, code, byte_rows), emit


def _all(kind: Any, value: int) -> Any:
    return kind([value] * kind.count)


class _CodedLoop:
    def __init__(self, builder: Any, job: Any, code: Code, byte_rows: bool) -> None:
        self.builder, self.job, self.code, self.byte_rows = builder, job, code, byte_rows
        self.has_zeros = code.startswith("int")
        self.step_bytes = STEP_VECTORS * LANES * (4 if byte_rows else 2) * BITS[code] // 8

    def emit_tile(self, height: int) -> None:
        builder, job, header = self.builder, self.job, (1 if self.byte_rows else 2 + self.has_zeros) * COLUMNS
        tile = Tile(builder, self._pointer(job.rows, BYTE if self.byte_rows else SHORT), job.stride, height)

        def begin() -> None:
            for row in tile.sums if self.byte_rows else ():
                for v, cell in enumerate(row):
                    builder.store(builder.neg(emit_load(builder, self._pointer(job.surplus), INTS, v)), cell)

        group_bytes = builder.add(builder.mul(job.group_steps, Index(self.step_bytes)), Index(header))
        summing = tile.summing(self._pointer(job.sums), job.resumes, job.ends, begin)
        with summing, cgutils.for_range(builder, job.groups) as group:
            start = self._fetched(self._pointer(job.stored), builder.mul(group.index, group_bytes), header)
            scales, zeros = zip(*(self._header(start, v) for v in range(VECTORS)), strict=True)
            with cgutils.for_range(builder, job.group_steps) as within:
                offset = builder.add(builder.mul(within.index, Index(self.step_bytes)), Index(header))
                codes = self._fetched(start, offset, self.step_bytes)
                step = builder.add(builder.mul(group.index, job.group_steps), within.index)
                copy = builder.gep(self._pointer(job.copy, INTS), [builder.mul(step, job.copy_stride)])
                for word in range(2):
                    vectors = [self._widened(codes, word, v, scales[v], zeros[v]) for v in range(VECTORS)]
                    for v, vector in enumerate(vectors):
                        builder.store(vector, builder.gep(copy, [Index(word * VECTORS + v)]))
                    tile.add_word(builder.add(builder.mul(step, Index(2)), Index(word)), vectors)

    def _pointer(self, address: Any, element: Any = BYTE) -> Any:
        return self.builder.inttoptr(address, element.as_pointer())

    def _fetched(self, start: Any, offset: Any, size: int) -> Any:
        """A pointer to so many bytes. As many are fetched from further on."""
        start = self.builder.gep(start, [offset])
        for line in range(0, size, CACHE_LINE):
            emit_prefetch(self.builder, self.builder.gep(start, [Index(PREFETCH_BYTES + line)]), STREAMING)
        return start

    def _spread(self, start: Any, element: Any, index: int, times: int) -> Any:
        """A vector's columns have a value each, which is repeated to fill its lane."""
        values = emit_load(self.builder, start, ir.VectorType(element, LANES), index)
        lanes = ir.VectorType(I32, LANES * times)([place // times for place in range(LANES * times)])
        return self.builder.shuffle_vector(values, values, lanes)

    def _header(self, start: Any, v: int) -> tuple[Any, Any]:
        """The scales and zeros of one vector of columns."""
        builder = self.builder
        if self.byte_rows:
            both = builder.bitcast(self._spread(start, BYTE, v, 4), PAIRS)
            scales = builder.and_(both, _all(PAIRS, 15))
            zeros = builder.and_(builder.lshr(both, _all(PAIRS, 4)), _all(PAIRS, 0x0F0F))
            return scales, builder.bitcast(builder.mul(zeros, scales), BYTES)
        scales = self._spread(start, SHORT, v, 2)
        if self.code == "int8":
            return scales, builder.zext(self._spread(start, BYTE, 2 * VECTORS + v, 2), PAIRS)
        return scales, self._spread(start, BYTE, 2 * VECTORS + v, 4) if self.has_zeros else None

    def _widened(self, codes: Any, word: int, v: int, scales: Any, zeros: Any) -> Any:
        """One of a step's two words, for one vector of columns."""
        builder = self.builder
        if self.byte_rows:
            # A code times its scale fits a byte, so one multiplication of int16 does two.
            scaled = builder.mul(builder.bitcast(self._nibbles(codes, word * VECTORS + v), PAIRS), scales)
            return builder.bitcast(builder.sub(builder.bitcast(scaled, BYTES), zeros), INTS)
        if self.code == "int8":
            levels = builder.zext(emit_load(builder, codes, BYTE_PAIRS, word * VECTORS + v), PAIRS)
            levels = builder.shl(builder.sub(levels, zeros), _all(PAIRS, 7))
        elif self.code == "fp8":
            levels = self._fp8_levels(emit_widened(builder, codes, word * VECTORS + v))
        else:
            table = range(16) if self.code == "int4" else FP4_LEVELS
            levels = self._look_up([int(each * UNITS[self.code]) >> 8 for each in table], self._nibbles(codes, v))
            # Even bytes are the first word's, and odd bytes the second's. Each becomes the high byte of an int16.
            levels = builder.bitcast(builder.sub(levels, zeros) if self.has_zeros else levels, PAIRS)
            levels = builder.and_(levels, _all(PAIRS, -256)) if word else builder.shl(levels, _all(PAIRS, 8))
        return builder.bitcast(self._rounded_product(levels, scales), INTS)

    def _nibbles(self, codes: Any, index: int) -> Any:
        """Two vectors of bytes are stored as the low and the high halves of one."""
        both = emit_load(self.builder, codes, BYTES, index // 2)
        return self.builder.lshr(both, _all(BYTES, 4)) if index % 2 else self.builder.and_(both, _all(BYTES, 15))

    def _fp8_levels(self, codes: Any) -> Any:
        """In UNITS, rounded toward zero. That leaves 0 of the subnormal numbers, which so need no case of their own."""
        builder = self.builder
        mantissa = builder.or_(builder.shl(builder.and_(codes, _all(PAIRS, 7)), _all(PAIRS, 11)), _all(PAIRS, 1 << 14))
        size = builder.lshr(mantissa, builder.and_(builder.not_(builder.lshr(codes, _all(PAIRS, 3))), _all(PAIRS, 15)))
        return builder.select(builder.icmp_signed("<", codes, _all(PAIRS, 0)), builder.neg(size), size)

    def _look_up(self, table: list[int], indices: Any) -> Any:
        builder, tables = self.builder, BYTES(table * (LANES // 4))
        if "ssse3" in FEATURES:
            return call(builder, X86.format("pshuf.b"), BYTES, tables, indices)
        if "neon" in FEATURES:
            return call(builder, "llvm.aarch64.neon.tbl1.v16i8", BYTES, tables, indices)
        result = BYTES(None)
        for place in map(I32, range(BYTES.count)):
            entry = builder.extract_element(tables, builder.extract_element(indices, place))
            result = builder.insert_element(result, entry, place)
        return result

    def _rounded_product(self, left: Any, right: Any) -> Any:
        """left * right / 2^15"""
        builder, wide = self.builder, ir.VectorType(I32, PAIRS.count)
        if "ssse3" in FEATURES:
            return call(builder, X86.format("pmul.hr.sw"), PAIRS, left, right)
        product = builder.add(builder.mul(builder.sext(left, wide), builder.sext(right, wide)), _all(wide, 1 << 14))
        return builder.trunc(builder.ashr(product, _all(wide, 15)), PAIRS)
