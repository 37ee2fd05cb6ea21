"""Linear layers, with the bias and the activation after them."""

from typing import NamedTuple

import numpy as np

from inflight.kernels.cpu.primitives.functions import activate, gate
from inflight.kernels.cpu.primitives.jit import LANES, ceil_div, helper, inlined
from inflight.kernels.cpu.primitives.jobs import CodedTile, Grouping, MatrixJob, Projection, Scratch, decode, encode
from inflight.kernels.cpu.primitives.pointers import Pointer, address, at, on_stack, per_word, pointer
from inflight.kernels.cpu.primitives.rows import load_until, store_until
from inflight.kernels.cpu.primitives.simd import Vector, fma, load
from inflight.kernels.cpu.primitives.threads import call_with, share
from inflight.kernels.cpu.primitives.tile import COLUMNS, TILE_SIZE
from inflight.kernels.cpu.products.panel import (
    AHEAD_BYTES,
    PANEL_ROWS,
    STEP_VECTORS,
    OperandRows,
    Panel,
    multiply_panel,
)

COPY_TILES = 3  # up to here, widening a panel in each tile costs less than writing a copy
READING_ROWS = 6  # reading a matrix from memory takes about as long as multiplying so many rows by it
MATRIX_JOB_BYTES = len(encode(MatrixJob()))


class RowGroup(NamedTuple):
    """The rows that meet one matrix, and a thread's share of their tiles."""

    matrix: MatrixJob
    first_row: int
    rows: int
    first_task: int
    end_task: int
    ahead: int  # the panel that the thread will need next
    ahead_bytes: int


@helper
def multiply_rows(
    part: int, parts: int, rows: int, job: Projection, scratch: Scratch, operands: Pointer, stored_type: Pointer
) -> None:
    """A thread takes an even share of the tiles, panel by panel, so a panel comes from memory once."""
    sums, copy = on_stack(TILE_SIZE, np.float32), pointer(scratch.private + part * scratch.private_bytes, np.int16)
    stride, scales = job.matrix.depth, pointer(scratch.scales, np.float32)
    steps, order = stride // (2 * per_word(operands)), job.grouping.order
    cost, spent = _cost_of_groups(job.grouping), 0
    for number in range(job.grouping.matrices):
        if job.grouping.stack:
            group, spent = _share_of_group(part, parts, job.grouping, number, cost, spent)
        else:
            group = _share_of_all(part, parts, rows, job)
        if group.first_task == group.end_task:
            continue
        matrix, first_task, end_task = group.matrix, group.first_task, group.end_task
        tiles = ceil_div(group.rows, PANEL_ROWS)
        for index in range(first_task // tiles, ceil_div(end_task, tiles)):
            stored = matrix.panels + index * matrix.panel_bytes
            factors = at(pointer(matrix.factors, np.float32), index * 3 * COLUMNS)
            surplus, coded = pointer(at(factors, 2 * COLUMNS), np.int32), matrix.first_tile != 0
            copy_stride = STEP_VECTORS * (tiles > (1 if coded else COPY_TILES))
            panel = Panel(pointer(address(copy) if coded else stored, stored_type), steps, surplus, copy, copy_stride)
            first, end = max(first_task - index * tiles, 0), min(end_task - index * tiles, tiles)
            ahead, size = stored + matrix.panel_bytes, matrix.panel_bytes
            if (index + 1) * tiles >= end_task:
                ahead, size = group.ahead, group.ahead_bytes
            size = min(size // max(end - first - 1, 1), steps * AHEAD_BYTES)
            for tile in range(first, end):
                first_row, end_row = share(group.rows, tile, tiles)
                first_row, end_row = group.first_row + first_row, group.first_row + end_row
                row_surplus = at(pointer(scratch.surplus, np.int32), first_row)
                left = OperandRows(at(operands, first_row * stride), stride, end_row - first_row, row_surplus)
                if coded and tile == first:
                    _multiply_codes(sums, left, panel, stored, matrix)
                else:
                    multiply_panel(sums, left, panel, tile == first, ahead + (tile - first - 1) * size, size)
                if job.addend:  # decided here, so that the usual loop is compiled without it
                    _finish_tile(
                        sums, first_row, end_row, index, factors, scales, matrix, job.addend, order, job.result
                    )
                else:
                    _finish_tile(sums, first_row, end_row, index, factors, scales, matrix, 0, order, job.result)


@inlined
def _multiply_codes(sums: Pointer, rows: OperandRows, panel: Panel, stored: int, matrix: MatrixJob) -> None:
    groups = matrix.depth // matrix.group_size
    left, right = (address(sums), address(rows.start), rows.stride), (stored, groups, panel.steps // groups)
    job = CodedTile(*left + right + (address(panel.surplus), address(panel.copy), panel.copy_stride))
    call_with(matrix.first_tile, rows.count, job)


@inlined
def _share_of_all(part: int, parts: int, rows: int, job: Projection) -> RowGroup:
    tiles, following = ceil_div(rows, PANEL_ROWS), job.following
    first_task, end_task = share(job.matrix.panel_count * tiles, part, parts)
    ahead = following.panels + share(following.panel_count, part, parts)[0] * following.panel_bytes
    return RowGroup(job.matrix, 0, rows, first_task, end_task, ahead, following.panel_bytes)


@inlined
def _cost_of_groups(job: Grouping) -> int:
    """In rows."""
    starts, cost = pointer(job.starts, np.int32), 0
    for number in range(job.matrices if job.stack else 0):
        rows = starts[number + 1] - starts[number]
        cost += rows + READING_ROWS if rows else 0
    return cost


@inlined
def _share_of_group(part: int, parts: int, job: Grouping, number: int, cost: int, spent: int) -> tuple[RowGroup, int]:
    """Groups lie end to end, each as long as its cost, and a thread takes one stretch. This one begins at `spent`."""
    starts = pointer(job.starts, np.int32)
    rows, matrix = (
        starts[number + 1] - starts[number],
        decode(pointer(job.stack + number * MATRIX_JOB_BYTES, np.uint8), MatrixJob),
    )
    if not rows:
        return RowGroup(matrix, 0, 0, 0, 0, 0, 0), spent
    tasks, length = matrix.panel_count * ceil_div(rows, PANEL_ROWS), (rows + READING_ROWS) * parts
    first_task = tasks * min(max(cost * part - spent * parts, 0), length) // length
    end_task = tasks * min(max(cost * (part + 1) - spent * parts, 0), length) // length
    following = min(number + 1, job.matrices - 1)
    while following + 1 < job.matrices and starts[following] == starts[following + 1]:
        following += 1
    ahead = decode(pointer(job.stack + following * MATRIX_JOB_BYTES, np.uint8), MatrixJob).panels
    group = RowGroup(matrix, starts[number] + 0, rows, first_task, end_task, ahead, matrix.panel_bytes)
    return group, spent + rows + READING_ROWS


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
    order: int,  # the address of each row's place in the result, if that is not its own
    result: int,
) -> None:
    """A gated panel holds gates in its first half and the values that they gate in its second."""
    outputs, columns = matrix.outputs, COLUMNS // 2 if matrix.gated else COLUMNS
    for row in range(first_row, end_row):
        row_sums = at(sums, (row - first_row) * COLUMNS)
        row_result = at(pointer(result, np.float32), (pointer(order, np.int32)[row] if order else row) * outputs)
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
                values = gate(values, gated, matrix.activation)
            store_until(row_result, output, outputs, values)


@inlined
def _restored(sums: Pointer, column: int, row_scale: float, factors: Pointer) -> Vector:
    return fma(load(sums, column) * row_scale, load(factors, column), load(factors, COLUMNS + column))
