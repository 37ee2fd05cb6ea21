"""How the tiles of a product are divided among threads."""

from typing import NamedTuple

import numpy as np

from inflight.kernels.cpu.primitives.jit import ceil_div, inlined
from inflight.kernels.cpu.primitives.jobs import Grouping, MatrixJob, Projection, decode, encode
from inflight.kernels.cpu.primitives.pointers import pointer
from inflight.kernels.cpu.primitives.threads import share
from inflight.kernels.cpu.products.panel import PANEL_ROWS

READING_ROWS = 6  # reading a matrix from memory takes about as long as multiplying so many rows by it
BAND_ROWS = 64  # the fewest that are worth reading a matrix again for
MATRIX_JOB_BYTES = len(encode(MatrixJob()))


class RowGroup(NamedTuple):
    """The rows that meet one matrix, and a thread's share of their tiles."""

    matrix: MatrixJob
    first_row: int
    rows: int
    first_task: int
    end_task: int
    ahead: int  # the panel that the thread will need next


@inlined
def share_of_all(part: int, parts: int, rows: int, job: Projection) -> RowGroup:
    """Many rows are cut into bands, so that a thread mostly reads rows that it wrote, from its own cache."""
    bands = max(min(rows // BAND_ROWS, parts), 1)
    while parts % bands:
        bands -= 1
    parts //= bands
    (first_row, end_row), part = share(rows, part // parts, bands), part % parts
    tiles, following = ceil_div(end_row - first_row, PANEL_ROWS), job.following
    first_task, end_task = share(job.matrix.panel_count * tiles, part, parts)
    ahead = following.panels + share(following.panel_count, part, parts)[0] * following.panel_bytes
    return RowGroup(job.matrix, first_row, end_row - first_row, first_task, end_task, ahead)


@inlined
def cost_of_groups(job: Grouping) -> int:
    """In rows."""
    starts, cost = pointer(job.starts, np.int32), 0
    for number in range(job.matrices if job.stack else 0):
        rows = starts[number + 1] - starts[number]
        cost += rows + READING_ROWS if rows else 0
    return cost


@inlined
def share_of_group(part: int, parts: int, job: Grouping, number: int, cost: int, spent: int) -> tuple[RowGroup, int]:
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
