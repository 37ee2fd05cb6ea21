"""A register of float32 values as a Numba type, so that kernels are plain loops over `LANES` values at a time.

Arithmetic works between vectors and numbers. Each intrinsic returns its signature and a function that emits LLVM code.
"""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic, models, overload, register_model

from inflight.kernels.cpu.primitives.jit import LANES
from inflight.kernels.cpu.primitives.pointers import I32, call, emit_load

Vector = Any
FLOATS = ir.VectorType(ir.FloatType(), LANES)
INTS = ir.VectorType(I32, LANES)
# Adding this to a float under 2^22 rounds it to a whole number, and leaves that number in the sum's low bits.
ROUNDER = 1.5 * 2**23
BYTE_OFFSET = 128  # the processor multiplies signed bytes by unsigned ones


class VectorType(types.Type):  # type: ignore[misc]
    pass


vector = VectorType("Vector")
register_model(VectorType)(lambda manager, kind: models.PrimitiveModel(manager, kind, FLOATS))


def emit_splat(builder: Any, value: Any) -> Any:
    undefined = ir.VectorType(value.type, LANES)(ir.Undefined)
    return builder.shuffle_vector(builder.insert_element(undefined, value, I32(0)), undefined, INTS(None))


def emit_fma(builder: Any, left: Any, right: Any, addend: Any) -> Any:
    return call(builder, f"llvm.fmuladd.v{LANES}f32", FLOATS, left, right, addend)


def _lanewise(emit: Callable[..., Any], *kinds: Any) -> Any:
    """An intrinsic's result for an operation on vectors. A number stands for a vector full of it."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        operands = [
            value if kind == vector else emit_splat(builder, context.cast(builder, value, kind, types.float32))
            for value, kind in zip(args, kinds, strict=True)
        ]
        return emit(builder, *operands)

    return vector(*kinds), generate


def _define_operator(emit: Callable[..., Any], *operators: Any) -> None:
    operation = intrinsic(lambda typing, left, right: _lanewise(emit, left, right))
    for each in operators:
        overload(each, jit_options={"forceinline": True})(
            lambda left, right: (lambda left, right: operation(left, right)) if vector in (left, right) else None
        )


_define_operator(ir.IRBuilder.fadd, operator.add, operator.iadd)
_define_operator(ir.IRBuilder.fsub, operator.sub)
_define_operator(ir.IRBuilder.fmul, operator.mul, operator.imul)
_define_operator(ir.IRBuilder.fdiv, operator.truediv)


def _emit_max(builder: Any, left: Any, right: Any) -> Any:
    return builder.select(builder.fcmp_ordered(">", left, right), left, right)


@intrinsic
def splat(typing: Any, value: Any) -> Any:
    return _lanewise(lambda builder, value: value, value)


@intrinsic
def fma(typing: Any, left: Any, right: Any, addend: Any) -> Any:
    return _lanewise(emit_fma, left, right, addend)


@intrinsic
def maximum(typing: Any, left: Any, right: Any) -> Any:
    """`right` where either is NaN."""
    return _lanewise(_emit_max, left, right)


@intrinsic
def if_at_least(typing: Any, value: Any, bound: Any, then: Any, otherwise: Any) -> Any:
    def emit(builder: Any, value: Any, bound: Any, then: Any, otherwise: Any) -> Any:
        return builder.select(builder.fcmp_ordered(">=", value, bound), then, otherwise)

    return _lanewise(emit, value, bound, then, otherwise)


@intrinsic
def floor(typing: Any, values: Any) -> Any:
    return _lanewise(lambda builder, values: call(builder, f"llvm.floor.v{LANES}f32", FLOATS, values), values)


@intrinsic
def times_power_of_two(typing: Any, value: Any, power: Any) -> Any:
    """value * 2^power, for a whole power that leaves a normal number."""

    def emit(builder: Any, value: Any, power: Any) -> Any:
        if LANES == 16:
            every_lane, usual_rounding = ir.IntType(16)(-1), I32(4)
            return call(
                builder, "llvm.x86.avx512.mask.scalef.ps.512", FLOATS, value, power, value, every_lane, usual_rounding
            )
        whole = builder.bitcast(builder.fadd(power, FLOATS([ROUNDER] * LANES)), INTS)
        exponent = builder.shl(whole, INTS([23] * LANES))
        return builder.bitcast(builder.add(builder.bitcast(value, INTS), exponent), FLOATS)

    return _lanewise(emit, value, power)


def emit_swap(builder: Any, values: Any, distance: int) -> Any:
    return builder.shuffle_vector(values, values, INTS([lane ^ distance for lane in range(LANES)]))


@intrinsic
def hadamard(typing: Any, values: Any) -> Any:
    """The vector times the Hadamard matrix of its size."""

    def emit(builder: Any, values: Any) -> Any:
        for distance in (1 << stage for stage in range(LANES.bit_length() - 1)):
            signs = FLOATS([-1.0 if lane & distance else 1.0 for lane in range(LANES)])
            values = emit_fma(builder, values, signs, emit_swap(builder, values, distance))
        return values

    return _lanewise(emit, values)


def _across(combine: Callable[..., Any]) -> Any:
    """An intrinsic's result for folding a vector in halves, down to one number."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        folded, half = args[0], LANES // 2
        while half:
            folded, half = combine(builder, folded, emit_swap(builder, folded, half)), half // 2
        return builder.extract_element(folded, I32(0))

    return types.float32(vector), emit


@intrinsic
def total(typing: Any, values: Any) -> Any:
    return _across(ir.IRBuilder.fadd)


@intrinsic
def largest(typing: Any, values: Any) -> Any:
    return _across(_emit_max)


@intrinsic
def load(typing: Any, start: Any, index: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return emit_load(builder, builder.gep(args[0], [args[1]]), FLOATS)

    return vector(types.CPointer(types.float32), types.intp), emit


def _emit_stored(builder: Any, values: Any, element: Any) -> Any:
    if element == types.float32:
        return values
    rounder = ROUNDER + BYTE_OFFSET * (element == types.uint8)
    rounded = builder.bitcast(builder.fadd(values, FLOATS([rounder] * LANES)), INTS)
    return builder.trunc(rounded, ir.VectorType(ir.IntType(element.bitwidth), LANES))


@intrinsic
def store(typing: Any, start: Any, index: Any, values: Any) -> Any:
    """To float32, or rounded to int16 or to a byte with BYTE_OFFSET: the values must be within range."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        stored = _emit_stored(builder, args[2], start.dtype)
        builder.store(stored, builder.bitcast(builder.gep(args[0], [args[1]]), stored.type.as_pointer()), align=1)

    return types.void(start, types.intp, vector), emit


def _emit_mask(builder: Any, count: Any) -> Any:
    return builder.icmp_signed("<", INTS(list(range(LANES))), emit_splat(builder, builder.trunc(count, I32)))


@intrinsic
def load_some(typing: Any, start: Any, count: Any, filler: Any) -> Any:
    """`count` values, then `filler`."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        operands = args[0], I32(4), _emit_mask(builder, args[1]), emit_splat(builder, args[2])
        return call(builder, f"llvm.masked.load.v{LANES}f32.p0", FLOATS, *operands)

    return vector(types.CPointer(types.float32), types.intp, types.float32), emit


@intrinsic
def store_some(typing: Any, start: Any, count: Any, values: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        stored = _emit_stored(builder, args[2], start.dtype)
        name = f"llvm.masked.store.v{LANES}{stored.type.element.intrinsic_name}.p0"
        call(builder, name, ir.VoidType(), stored, args[0], I32(1), _emit_mask(builder, args[1]))

    return types.void(start, types.intp, vector), emit


@intrinsic
def lane_numbers(typing: Any) -> Any:
    return vector(), lambda *_: FLOATS([float(lane) for lane in range(LANES)])
