"""Linear layers: the order in which tiles of rows meet panels of weights."""

from typing import NamedTuple

import numpy as np

from inflight.kernels.cpu.primitives.jit import LANES, ceil_div, helper, inlined
from inflight.kernels.cpu.primitives.jobs import CodedTile, MatrixJob, Projection, Scratch
from inflight.kernels.cpu.primitives.pointers import Pointer, address, at, on_stack, per_word, pointer, take_ticket
from inflight.kernels.cpu.primitives.rows import fetch_row
from inflight.kernels.cpu.primitives.threads import call_with, share, tickets_of
from inflight.kernels.cpu.primitives.tile import COLUMNS, TILE_SIZE
from inflight.kernels.cpu.products.finishing import FACTORS, Finish, fetch_places, finish_tile
from inflight.kernels.cpu.products.panel import (
    AHEAD_BYTES,
    PANEL_ROWS,
    STEP_VECTORS,
    OperandRows,
    Panel,
    multiply_panel,
)
from inflight.kernels.cpu.products.shares import RowGroup, cost_of_groups, share_of_all, share_of_group

PIECE_STEPS = (28 << 10) // (4 * LANES * STEP_VECTORS)  # so that a piece of a panel stays in the L1 cache
RUN_TILES = 128  # the most that meet a panel at a time
RUN_SUMS = RUN_TILES * TILE_SIZE
NEIGHBOURS = 3  # whom a thread helps. Asking all of many threads would take longer than a small product
ALL_TAKEN = -1 << 30  # in place of a share's next ticket, so that nobody else looks through it


class TileRun(NamedTuple):
    """Neighbouring tiles of one panel."""

    panel: int
    first_row: int
    rows: int
    tiles: int
    is_last: bool  # of the thread's share


@helper
def multiply_rows(
    part: int,
    parts: int,
    team: Pointer,
    rows: int,
    job: Projection,
    scratch: Scratch,
    operands: Pointer,
    stored_type: Pointer,
) -> None:
    """A thread does its own share, and then helps with its neighbours': cores are seldom equally fast."""
    copy = pointer(scratch.private + part * scratch.private_bytes, np.int16)
    for owner in range(part, part + min(1 + NEIGHBOURS, parts)):
        tickets = tickets_of(team, owner % parts)
        if tickets[0] >= 0:
            _multiply_share(owner % parts, parts, tickets, rows, job, scratch, operands, stored_type, copy)
            tickets[0] = ALL_TAKEN


@inlined
def _multiply_share(
    part: int,
    parts: int,
    tickets: Pointer,
    rows: int,
    job: Projection,
    scratch: Scratch,
    operands: Pointer,
    stored_type: Pointer,
    copy: Pointer,
) -> None:
    """Panel by panel, so that a panel comes from memory once. Each run of tiles is done by whoever has its ticket."""
    scales, result, surplus = (
        pointer(scratch.scales, np.float32),
        pointer(job.result, np.float32),
        pointer(scratch.surplus, np.int32),
    )
    cost, spent, ticket, runs = cost_of_groups(job.grouping), 0, take_ticket(tickets), 0
    for number in range(job.grouping.matrices):
        if job.grouping.stack:
            group, spent = share_of_group(part, parts, job.grouping, number, cost, spent)
        else:
            group = share_of_all(part, parts, rows, job)
        matrix, tiles, task = group.matrix, ceil_div(group.rows, PANEL_ROWS), group.first_task
        while task < group.end_task and ticket >= 0:
            panel, first = divmod(task, tiles)
            count = min(group.end_task - task, tiles - first, RUN_TILES)
            task, runs = task + count, runs + 1
            if runs <= ticket:
                continue
            first_row, end_row = group.rows * first // tiles, group.rows * (first + count) // tiles
            run = TileRun(panel, group.first_row + first_row, end_row - first_row, count, task == group.end_task)
            factors = at(pointer(matrix.factors, np.float32), panel * FACTORS)
            fetch_row(at(factors, FACTORS), FACTORS)  # the next panel's
            columns = matrix.outputs, panel * (COLUMNS >> matrix.gated), matrix.activation, matrix.gated
            finish = Finish(factors, scales, result, job.addend, job.grouping.order, *columns)
            _multiply_run(run, group, OperandRows(operands, matrix.depth, 0, surplus), stored_type, copy, finish)
            ticket = take_ticket(tickets)


@inlined
def _multiply_run(
    run: TileRun, group: RowGroup, rows: OperandRows, stored_type: Pointer, copy: Pointer, finish: Finish
) -> None:
    """All the tiles meet one piece of the panel before any meets the next."""
    matrix, sums, step_depth = group.matrix, on_stack(RUN_SUMS, np.float32), 2 * per_word(rows.start)
    surplus, coded = pointer(at(finish.factors, 2 * COLUMNS), np.int32), matrix.first_tile != 0
    unit_steps = matrix.group_size // step_depth if coded else 1  # pieces are made of whole groups
    units = matrix.depth // (step_depth * unit_steps)
    unit_bytes = matrix.panel_bytes // units
    pieces = ceil_div(units, max(PIECE_STEPS // unit_steps, 1)) if run.tiles > 1 else 1
    for piece in range(pieces):
        first, end = share(units, piece, pieces)
        stored = matrix.panels + run.panel * matrix.panel_bytes + first * unit_bytes
        weights, steps = pointer(address(copy) if coded else stored, stored_type), (end - first) * unit_steps
        panel = Panel(weights, steps, surplus, copy, STEP_VECTORS * (run.tiles > 1), piece > 0, end == units)
        ahead = group.ahead if panel.ends and run.is_last else stored + (end - first) * unit_bytes
        stride = min(unit_bytes // (unit_steps * max(run.tiles - 1, 1)), AHEAD_BYTES)
        left = OperandRows(at(rows.start, first * unit_steps * step_depth), rows.stride, 0, rows.surplus)
        _multiply_piece(sums, run, left, panel, stored, matrix, ahead, stride, finish)


@inlined
def _multiply_piece(
    sums: Pointer,
    run: TileRun,
    rows: OperandRows,
    panel: Panel,
    stored: int,
    matrix: MatrixJob,
    ahead: int,
    ahead_stride: int,
    finish: Finish,
) -> None:
    (height, taller), end_row = divmod(run.rows, run.tiles), run.first_row
    for tile in range(run.tiles):
        first_row, end_row = end_row, end_row + height + (tile >= run.tiles - taller)
        start, own = at(rows.start, first_row * rows.stride), at(sums, tile * TILE_SIZE)
        left = OperandRows(start, rows.stride, end_row - first_row, at(rows.surplus, first_row))
        if panel.ends:
            fetch_places(first_row, end_row, finish)
        if matrix.first_tile and not tile:
            _multiply_codes(own, left, panel, stored, matrix)
        else:
            multiply_panel(own, left, panel, not tile, ahead + (tile - 1) * panel.steps * ahead_stride, ahead_stride)
        if panel.ends:
            finish_tile(own, first_row, end_row, finish)


@inlined
def _multiply_codes(sums: Pointer, rows: OperandRows, panel: Panel, stored: int, matrix: MatrixJob) -> None:
    group_steps = matrix.group_size // (2 * per_word(rows.start))
    left, right = (address(sums), address(rows.start), rows.stride), (stored, panel.steps // group_steps, group_steps)
    rest = address(panel.surplus), address(panel.copy), panel.copy_stride, int(panel.resumes), int(panel.ends)
    call_with(matrix.first_tile, rows.count, CodedTile(*left + right + rest))
