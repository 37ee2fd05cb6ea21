"""Making rows ready to multiply: the residual sum, the norm, and for integers a rotation and a scale."""

import numpy as np
from numpy.typing import NDArray

from inflight.kernels.cpu.primitives.jit import LANES, helper, inlined, kernel
from inflight.kernels.cpu.primitives.jobs import Normalization, Projection, Scaling, Scratch
from inflight.kernels.cpu.primitives.pointers import Pointer, at, on_stack, per_word, pointer, start_of
from inflight.kernels.cpu.primitives.rows import (
    fetch_row,
    load_until,
    narrow,
    narrow_to,
    normalize,
    row_peak,
    store_until,
)
from inflight.kernels.cpu.primitives.simd import hadamard, load, store
from inflight.kernels.cpu.primitives.threads import share
from inflight.kernels.cpu.products.panel import row_surplus

# Rows and weights are both multiplied by a Hadamard matrix of this size. That leaves their product as it is, but
# spreads an outlier over its group, so that it no longer sets the scale of its row.
ROTATION = 64


@helper
def normalize_rows(part: int, parts: int, rows: int, job: Normalization) -> None:
    x, result = pointer(job.x, np.float32), pointer(job.result, np.float32)
    for row in range(*share(rows, part, parts)):
        normalize(at(result, row * job.width), at(x, row * job.width), job.width, job.norm)


@helper
def scale_rows(part: int, parts: int, rows: int, job: Scaling) -> None:
    width = job.width
    for row in range(*share(rows, part, parts)):
        factors = at(pointer(job.factors, np.float32), row * job.factor_width)
        constant = job.constant * factors[0] if job.factor_width == 1 else job.constant
        for index in range(0, width, LANES):
            values = load_until(at(pointer(job.x, np.float32), row * job.stride), index, width) * constant
            if job.factor_width > 1:
                values *= load_until(factors, index, width)
            if job.addend:
                values += load_until(at(pointer(job.addend, np.float32), row * width), index, width)
            store_until(at(pointer(job.result, np.float32), row * job.result_stride), index, width, values)


@helper
def prepare_rows(part: int, parts: int, rows: int, job: Projection, scratch: Scratch, operands: Pointer) -> None:
    width, stride = job.matrix.inputs, job.matrix.depth
    ready = pointer(scratch.private + part * scratch.private_bytes, np.float32)
    for row in range(*share(rows, part, parts)):
        values, result = at(pointer(job.x, np.float32), row * width), at(operands, row * stride)
        fetch_row(result, stride)  # another core may hold these lines
        fetch_row(at(pointer(job.delta or job.x, np.float32), (row + 1) * width), width)
        if job.delta:
            added = at(pointer(job.delta, np.float32), row * width)
            for index in range(0, width, LANES):
                store_until(values, index, width, load_until(values, index, width) + load_until(added, index, width))
        if job.norm.weight:
            normalize(ready, values, width, job.norm)
            values = ready
        if job.matrix.order:
            sources, reordered = pointer(job.matrix.order, np.int32), at(ready, stride)
            for index in range(stride):
                reordered[index] = values[sources[index]] if sources[index] >= 0 else np.float32(0)
            values = reordered
        pad_and_rotate(ready, values, stride if job.matrix.order else width, stride, job.matrix.rotated != 0)
        if per_word(result) == 4:
            scale = narrow_to(result, ready, stride, row_peak(ready, stride), 127)
        else:
            scale = narrow(result, ready, stride)
        pointer(scratch.scales, np.float32)[row] = scale
    # A loop of its own: reading a row right after writing it would wait for cache lines that another core may hold.
    for row in range(*share(rows, part, parts)):
        pointer(scratch.surplus, np.int32)[row] = row_surplus(at(operands, row * stride), stride)


@kernel
def rotate(rows: NDArray[np.float32]) -> None:
    """In place. The width is a multiple of ROTATION."""
    pad_and_rotate(start_of(rows), start_of(rows), rows.size, rows.size, True)


@inlined
def pad_and_rotate(result: Pointer, row: Pointer, width: int, depth: int, rotate: bool) -> None:
    whole = width // ROTATION * ROTATION
    for group in range(0, whole, ROTATION):  # apart from the rest, so that a group stays in registers
        _rotate_group(at(result, group), at(row, group), ROTATION, rotate)
    for group in range(whole, depth, ROTATION):
        _rotate_group(at(result, group), at(row, group), width - group, rotate)


@inlined
def _rotate_group(result: Pointer, row: Pointer, width: int, rotate: bool) -> None:
    group = on_stack(ROTATION, np.float32)
    for index in range(0, ROTATION, LANES):
        values = load_until(row, index, width)
        store(group, index, hadamard(values) if rotate else values)
    half = LANES
    while rotate and half < ROTATION:
        for index in range(0, ROTATION, LANES):
            if not index & half:
                low, high = load(group, index), load(group, index + half)
                store(group, index, low + high)
                store(group, index + half, low - high)
        half *= 2
    for index in range(0, ROTATION, LANES):
        store(result, index, load(group, index))
