"""Linear layers, with the bias and the activation after them."""

import numpy as np

from inflight.kernels.cpu.primitives.functions import activate
from inflight.kernels.cpu.primitives.jit import LANES, ceil_div, helper, inlined
from inflight.kernels.cpu.primitives.jobs import MatrixJob, Projection, Scratch
from inflight.kernels.cpu.primitives.pointers import Pointer, at, on_stack, per_word, pointer
from inflight.kernels.cpu.primitives.rows import load_until, store_until
from inflight.kernels.cpu.primitives.simd import Vector, fma, load
from inflight.kernels.cpu.primitives.threads import share
from inflight.kernels.cpu.primitives.tile import COLUMNS, TILE_SIZE
from inflight.kernels.cpu.products.operands import padded
from inflight.kernels.cpu.products.panel import (
    AHEAD_BYTES,
    PANEL_ROWS,
    STEP_VECTORS,
    OperandRows,
    Panel,
    multiply_panel,
)

COPY_TILES = 3  # up to here, widening a panel in each tile costs less than writing a copy


@helper
def multiply_rows(
    part: int, parts: int, rows: int, job: Projection, scratch: Scratch, operands: Pointer, stored_type: Pointer
) -> None:
    """A thread takes an even share of the tiles, panel by panel, so a panel comes from memory once."""
    matrix, tiles, sums = job.matrix, ceil_div(rows, PANEL_ROWS), on_stack(TILE_SIZE, np.float32)
    stride = padded(matrix.inputs)
    steps = stride // (2 * per_word(operands))
    copy = pointer(scratch.private + part * scratch.private_bytes, np.int16)
    first_task, end_task = share(matrix.panel_count * tiles, part, parts)
    for index in range(first_task // tiles, ceil_div(end_task, tiles)):
        stored = matrix.panels + index * matrix.panel_bytes
        factors = at(pointer(matrix.factors, np.float32), index * 3 * COLUMNS)
        surplus = pointer(at(factors, 2 * COLUMNS), np.int32)
        panel = Panel(pointer(stored, stored_type), steps, surplus, copy, STEP_VECTORS if tiles > COPY_TILES else 0)
        first, end = max(first_task - index * tiles, 0), min(end_task - index * tiles, tiles)
        ahead, size = stored + matrix.panel_bytes, matrix.panel_bytes
        if (index + 1) * tiles >= end_task:
            size = job.following.panel_bytes
            ahead = job.following.panels + share(job.following.panel_count * tiles, part, parts)[0] // tiles * size
        ahead_bytes = min(size // max(end - first - 1, 1), steps * AHEAD_BYTES)
        for tile in range(first, end):
            first_row, end_row = share(rows, tile, tiles)
            row_surplus = at(pointer(scratch.surplus, np.int32), first_row)
            left = OperandRows(at(operands, first_row * stride), stride, end_row - first_row, row_surplus)
            multiply_panel(sums, left, panel, tile == first, ahead + (tile - first - 1) * ahead_bytes, ahead_bytes)
            scales = pointer(scratch.scales, np.float32)
            if job.addend:  # decided here, so that the usual loop is compiled without it
                _finish_tile(sums, first_row, end_row, index, factors, scales, matrix, job.addend, job.result)
            else:
                _finish_tile(sums, first_row, end_row, index, factors, scales, matrix, 0, job.result)


@inlined
def _finish_tile(
    sums: Pointer,
    first_row: int,
    end_row: int,
    panel: int,
    factors: Pointer,
    scales: Pointer,
    matrix: MatrixJob,
    addend: int,
    result: int,
) -> None:
    """A gated panel holds gates in its first half and the values that they gate in its second."""
    outputs, columns = matrix.outputs, COLUMNS // 2 if matrix.gated else COLUMNS
    for row in range(first_row, end_row):
        row_sums = at(sums, (row - first_row) * COLUMNS)
        row_result = at(pointer(result, np.float32), row * outputs)
        addends = at(pointer(addend, np.float32), row * outputs * (1 + matrix.gated))
        for column in range(0, columns, LANES):
            output, values = panel * columns + column, _restored(row_sums, column, scales[row], factors)
            if addend:
                values += load_until(addends, output, outputs)
            values = activate(values, matrix.activation)
            if matrix.gated:
                gated = _restored(row_sums, columns + column, scales[row], factors)
                if addend:
                    gated += load_until(at(addends, outputs), output, outputs)
                values *= gated
            store_until(row_result, output, outputs, values)


@inlined
def _restored(sums: Pointer, column: int, row_scale: float, factors: Pointer) -> Vector:
    return fma(load(sums, column) * row_scale, load(factors, column), load(factors, COLUMNS + column))
