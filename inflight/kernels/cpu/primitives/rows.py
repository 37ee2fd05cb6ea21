"""Operations on one row of any length, which the kernels share."""

import math

import numpy as np

from inflight.kernels.cpu.primitives.functions import absolute
from inflight.kernels.cpu.primitives.jit import CACHE_LINE, LANES, helper, inlined
from inflight.kernels.cpu.primitives.jobs import NormJob
from inflight.kernels.cpu.primitives.pointers import FIRST_LEVEL, Pointer, at, per_word, pointer, prefetch
from inflight.kernels.cpu.primitives.simd import (
    Vector,
    fma,
    largest,
    load,
    load_some,
    maximum,
    splat,
    store,
    store_some,
    total,
)

# No partial or whole dot product passes the product of its vectors' Euclidean lengths. So rows that are scaled to these
# lengths cannot overflow a 32-bit sum, whatever they hold and however wide they are, and the sum is exact.
ACTIVATION_LENGTH = 28000
WEIGHT_LENGTH = 76000
TINY = np.float32(1e-15)  # stands in for a length of zero


@inlined
def load_until(start: Pointer, index: int, end: int, filler: float = 0.0) -> Vector:
    """A vector whose lanes from `end` on hold `filler`."""
    return load(start, index) if index + LANES <= end else load_some(at(start, index), end - index, filler)


@inlined
def store_until(start: Pointer, index: int, end: int, values: Vector) -> None:
    if index + LANES <= end:
        store(start, index, values)
    else:
        store_some(at(start, index), end - index, values)


@inlined
def fetch_row(row: Pointer, width: int) -> None:
    for index in range(0, width, CACHE_LINE // 4 * per_word(row)):
        prefetch(at(row, index), FIRST_LEVEL)


@inlined
def row_max(row: Pointer, width: int) -> float:
    """NaN is passed over."""
    even = odd = splat(-np.inf)
    for index in range(0, width, LANES):
        even, odd = odd, maximum(load_until(row, index, width, -np.inf), even)  # two chains hide the latency
    return largest(maximum(even, odd))  # type: ignore[no-any-return]


@inlined
def row_peak(row: Pointer, width: int) -> float:
    """The largest magnitude."""
    peak = splat(0)
    for index in range(0, width, LANES):
        peak = maximum(peak, absolute(load_until(row, index, width)))
    return largest(peak)  # type: ignore[no-any-return]


@inlined
def sum_of_squares(row: Pointer, width: int, centre: float) -> float:
    first = second = third = splat(0)
    for index in range(0, width, LANES):
        values = load_until(row, index, width, centre) - centre
        first, second, third = second, third, fma(values, values, first)
    return total(first + second + third)  # type: ignore[no-any-return]


@inlined
def scale_row(result: Pointer, row: Pointer, width: int, factor: float) -> None:
    for index in range(0, width, LANES):
        store_until(result, index, width, load_until(row, index, width) * factor)


@helper
def normalize(result: Pointer, row: Pointer, width: int, norm: NormJob) -> None:
    """RMS norm, or layer norm if there is a bias. `result` may be `row`."""
    weight, bias, centred = pointer(norm.weight, np.float32), pointer(norm.bias, np.float32), norm.bias != 0
    sums = splat(0)
    for index in range(0, width if centred else 0, LANES):
        sums += load_until(row, index, width)
    mean = total(sums) / width
    factor = 1 / math.sqrt(sum_of_squares(row, width, mean) / width + norm.eps)
    for index in range(0, width, LANES):
        values = (load_until(row, index, width) - mean) * factor * load_until(weight, index, width)
        store_until(result, index, width, values + load_until(bias, index, width) if centred else values)


@inlined
def narrow_to(result: Pointer, row: Pointer, width: int, size: float, target: float) -> float:
    """Store a row in `result`'s type, and return the scale that restores it. As integers, `size` becomes `target`."""
    scale = np.float32(1) if per_word(result) == 1 else (np.float32(size) + TINY) * np.float32(1 / target)
    scale_row(result, row, width, np.float32(1) / scale)
    return scale  # type: ignore[return-value]


@helper
def narrow(result: Pointer, row: Pointer, width: int) -> float:
    """`narrow_to` for a row that will be one side of a dot product. Rounding may add half a unit to each element."""
    length = math.sqrt(sum_of_squares(row, width, 0.0))
    return narrow_to(result, row, width, length, ACTIVATION_LENGTH - math.sqrt(width) / 2)  # type: ignore[no-any-return]
