"""Linear layers, with the bias and the activation after them."""

from typing import NamedTuple

import numpy as np

from inflight.kernels.cpu.primitives.functions import activate, gate
from inflight.kernels.cpu.primitives.jit import LANES, ceil_div, helper, inlined
from inflight.kernels.cpu.primitives.jobs import CodedTile, Grouping, MatrixJob, Projection, Scratch, decode, encode
from inflight.kernels.cpu.primitives.pointers import Pointer, address, at, on_stack, per_word, pointer, prefetch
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

PIECE_STEPS = (28 << 10) // (4 * LANES * STEP_VECTORS)  # so that a piece of a panel stays in the L1 cache
RUN_TILES = 128  # the most that meet a panel at a time
RUN_SUMS = RUN_TILES * TILE_SIZE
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


class TileRun(NamedTuple):
    """Neighbouring tiles of one panel."""

    panel: int
    first: int
    end: int
    tiles: int  # that the whole panel has
    is_last: bool  # of the thread's share


@helper
def multiply_rows(
    part: int, parts: int, rows: int, job: Projection, scratch: Scratch, operands: Pointer, stored_type: Pointer
) -> None:
    """A thread takes an even share of the tiles, panel by panel, so a panel comes from memory once."""
    copy = pointer(scratch.private + part * scratch.private_bytes, np.int16)
    cost, spent = _cost_of_groups(job.grouping), 0
    for number in range(job.grouping.matrices):
        if job.grouping.stack:
            group, spent = _share_of_group(part, parts, job.grouping, number, cost, spent)
        else:
            group = _share_of_all(part, parts, rows, job)
        tiles, task = ceil_div(group.rows, PANEL_ROWS), group.first_task
        while task < group.end_task:
            index, first = divmod(task, tiles)
            count = min(group.end_task - task, tiles - first, RUN_TILES)
            task += count
            run = TileRun(index, first, first + count, tiles, task == group.end_task)
            _multiply_run(run, group, job, scratch, operands, stored_type, copy)


@inlined
def _multiply_run(
    run: TileRun,
    group: RowGroup,
    job: Projection,
    scratch: Scratch,
    operands: Pointer,
    stored_type: Pointer,
    copy: Pointer,
) -> None:
    """All the tiles meet one piece of the panel before any meets the next."""
    matrix, sums, step_depth = group.matrix, on_stack(RUN_SUMS, np.float32), 2 * per_word(operands)
    stride, coded, scales = matrix.depth, matrix.first_tile != 0, pointer(scratch.scales, np.float32)
    factors = at(pointer(matrix.factors, np.float32), run.panel * 3 * COLUMNS)
    surplus, copy_stride = pointer(at(factors, 2 * COLUMNS), np.int32), STEP_VECTORS * (run.tiles > 1)
    unit_steps = matrix.group_size // step_depth if coded else 1  # pieces are made of whole groups
    units = stride // (step_depth * unit_steps)
    unit_bytes, pieces = matrix.panel_bytes // units, ceil_div(units, max(PIECE_STEPS // unit_steps, 1))
    pieces = pieces if run.tiles > 1 else 1
    for piece in range(pieces):
        first_unit, end_unit = share(units, piece, pieces)
        stored = matrix.panels + run.panel * matrix.panel_bytes + first_unit * unit_bytes
        steps, size, ends = (
            (end_unit - first_unit) * unit_steps,
            (end_unit - first_unit) * unit_bytes,
            end_unit == units,
        )
        weights = pointer(address(copy) if coded else stored, stored_type)
        panel = Panel(weights, steps, surplus, copy, copy_stride, piece > 0, ends)
        ahead = group.ahead if ends and run.is_last else stored + size
        size = min(size // max(run.end - run.first - 1, 1), steps * AHEAD_BYTES)
        for tile in range(run.first, run.end):
            first_row, end_row = share(group.rows, tile, run.tiles)
            first_row, end_row = group.first_row + first_row, group.first_row + end_row
            start = at(operands, first_row * stride + first_unit * unit_steps * step_depth)
            left = OperandRows(start, stride, end_row - first_row, at(pointer(scratch.surplus, np.int32), first_row))
            own, order = at(sums, (tile - run.first) * TILE_SIZE), job.grouping.order
            if ends and job.addend:
                _fetch_addends(job.addend, first_row, end_row, run.panel, matrix)
            if coded and tile == run.first:
                _multiply_codes(own, left, panel, stored, unit_steps, matrix.first_tile)
            else:
                multiply_panel(own, left, panel, tile == run.first, ahead + (tile - run.first - 1) * size, size)
            if ends and job.addend:  # decided here, so that the usual loop is compiled without it
                _finish_tile(own, first_row, end_row, run.panel, factors, scales, matrix, job.addend, order, job.result)
            elif ends:
                _finish_tile(own, first_row, end_row, run.panel, factors, scales, matrix, 0, order, job.result)


@inlined
def _multiply_codes(sums: Pointer, rows: OperandRows, panel: Panel, stored: int, group_steps: int, tile: int) -> None:
    left, right = (address(sums), address(rows.start), rows.stride), (stored, panel.steps // group_steps, group_steps)
    rest = address(panel.surplus), address(panel.copy), panel.copy_stride, int(panel.resumes), int(panel.ends)
    call_with(tile, rows.count, CodedTile(*left + right + rest))


@inlined
def _share_of_all(part: int, parts: int, rows: int, job: Projection) -> RowGroup:
    tiles, following = ceil_div(rows, PANEL_ROWS), job.following
    first_task, end_task = share(job.matrix.panel_count * tiles, part, parts)
    ahead = following.panels + share(following.panel_count, part, parts)[0] * following.panel_bytes
    return RowGroup(job.matrix, 0, rows, first_task, end_task, ahead)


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
        return RowGroup(matrix, 0, 0, 0, 0, 0), spent
    tasks, length = matrix.panel_count * ceil_div(rows, PANEL_ROWS), (rows + READING_ROWS) * parts
    first_task = tasks * min(max(cost * part - spent * parts, 0), length) // length
    end_task = tasks * min(max(cost * (part + 1) - spent * parts, 0), length) // length
    following = min(number + 1, job.matrices - 1)
    while following + 1 < job.matrices and starts[following] == starts[following + 1]:
        following += 1
    ahead = decode(pointer(job.stack + following * MATRIX_JOB_BYTES, np.uint8), MatrixJob).panels
    group = RowGroup(matrix, starts[number] + 0, rows, first_task, end_task, ahead)
    return group, spent + rows + READING_ROWS


@inlined
def _fetch_addends(addend: int, first_row: int, end_row: int, panel: int, matrix: MatrixJob) -> None:
    """Another core may have written them, and they lie too far apart for the processor to fetch them by itself."""
    halves, columns = 1 + matrix.gated, COLUMNS >> matrix.gated
    for half in range(first_row * halves, end_row * halves):
        for column in range(0, columns, LANES):
            prefetch(at(pointer(addend, np.float32), half * matrix.outputs + panel * columns + column))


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
