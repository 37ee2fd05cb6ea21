"""Raw pointers for the kernels. Unlike arrays they carry no reference count, which threads would fight over.

Each intrinsic returns its signature and a function that emits its LLVM code.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

Pointer = Any  # indexed like an array, without bounds
I32 = ir.IntType(32)
# Where a prefetch puts its line. The second level of the cache can have more misses pending than the first.
PASSING, SECOND_LEVEL, FIRST_LEVEL = 0, 2, 3


def call(builder: Any, name: str, result: Any, *args: Any) -> Any:
    """Emit a call to one of LLVM's own functions."""
    signature = ir.FunctionType(result, [arg.type for arg in args])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), args)


def emit_load(builder: Any, start: Any, kind: Any, index: int = 0) -> Any:
    """One of the values of an LLVM type that lie from `start` on."""
    return builder.load(builder.gep(builder.bitcast(start, kind.as_pointer()), [I32(index)]), align=1)


def emit_prefetch(builder: Any, address: Any, locality: int) -> None:
    read, data = I32(0), I32(1)
    call(
        builder,
        "llvm.prefetch.p0",
        ir.VoidType(),
        builder.bitcast(address, cgutils.voidptr_t),
        read,
        I32(locality),
        data,
    )


@intrinsic
def pointer(typing: Any, address: Any, element: Any) -> Any:
    """An address or pointer, as a pointer to `element`: a NumPy type, or an array or pointer to take it from."""
    result = types.CPointer(element.dtype)

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        convert = builder.inttoptr if isinstance(address, types.Integer) else builder.bitcast
        return convert(args[0], context.get_value_type(result))

    return result(address, element), emit


@intrinsic
def address(typing: Any, start: Any) -> Any:
    return types.intp(start), lambda context, builder, _, args: builder.ptrtoint(args[0], cgutils.intp_t)


@intrinsic
def start_of(typing: Any, array: Any) -> Any:
    """A pointer to an array that the caller keeps alive."""
    return types.CPointer(array.dtype)(
        array
    ), lambda context, builder, _, args: context.make_array(array)(context, builder, args[0]).data


@intrinsic
def at(typing: Any, start: Any, index: Any) -> Any:
    """A pointer to `start[index]`."""
    return start(start, types.intp), lambda context, builder, _, args: builder.gep(args[0], [args[1]])


@intrinsic
def moved(typing: Any, start: Any, size: Any) -> Any:
    """A pointer `size` bytes on."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.bitcast(builder.gep(builder.bitcast(args[0], cgutils.voidptr_t), [args[1]]), args[0].type)

    return start(start, types.intp), emit


@intrinsic
def per_word(typing: Any, start: Any) -> Any:
    """How many of the elements fill 32 bits."""
    return types.intp(start), lambda *_: cgutils.intp_t(32 // start.dtype.bitwidth)


@intrinsic(prefer_literal=True)
def on_stack(typing: Any, count: Any, element: Any) -> Any:
    """Uninitialised room for a constant number of elements, until the calling function returns."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        with builder.goto_entry_block():
            room = builder.alloca(context.get_data_type(element.dtype), count.literal_value)
        room.align = 64
        return room

    return types.CPointer(element.dtype)(count, element), emit


@intrinsic(prefer_literal=True)
def prefetch(typing: Any, start: Any, locality: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        emit_prefetch(builder, args[0], locality.literal_value)

    return types.void(start, locality), emit


@intrinsic
def take_ticket(typing: Any, counter: Any) -> Any:
    """Add one to a counter that threads share, and return what it held."""
    return types.int64(counter), lambda context, builder, _, args: builder.atomic_rmw(
        "add", args[0], ir.IntType(64)(1), "monotonic"
    )
