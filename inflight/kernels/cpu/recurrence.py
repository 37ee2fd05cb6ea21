"""Gated DeltaNet, token by token, so that the result is the same however a sequence is cut into steps.

A thread takes one sequence's cell at a time. A matrix is stored in strips, [row / LANES, key_dim, LANES]. Its columns
are independent, so a strip stays in the first-level cache while a run of tokens passes over it.
"""

import math

import numpy as np

from inflight.kernels.cpu.primitives.functions import SILU, activate
from inflight.kernels.cpu.primitives.jit import LANES, helper, inlined
from inflight.kernels.cpu.primitives.jobs import Recurring, StateStep, decode
from inflight.kernels.cpu.primitives.pointers import FIRST_LEVEL, Pointer, at, on_stack, pointer, prefetch, take_ticket
from inflight.kernels.cpu.primitives.rows import load_until, normalize, scale_row, store_until, sum_of_squares
from inflight.kernels.cpu.primitives.simd import Vector, fma, load, splat, store
from inflight.kernels.states import COPY_AT, COPY_TABLES, DRAFTS, REPLAYED, UNIT_EPS

RUN = 32  # tokens; a step's drafts must fit in one
MAX_CHANNELS = 2048  # of a key head, with its gates
RUN_ROOM, STRIP_ROOM = RUN * MAX_CHANNELS, MAX_CHANNELS // 2 * LANES


def recur_cells(part: int, shared: int) -> None:
    """`shared` is the address of a counter, and then of the addresses of the job and the step."""
    words = pointer(shared, np.int64)
    job, step = decode(pointer(words[1], np.uint8), Recurring), decode(pointer(words[2], np.uint8), StateStep)
    task = take_ticket(words)
    while task < step.sequences * step.key_heads:
        # Contexts come last in a batch, and take longest.
        _recur_cell(job, step, step.sequences - 1 - task // step.key_heads, task % step.key_heads)
        task = take_ticket(words)


@helper
def _recur_cell(job: Recurring, step: StateStep, sequence: int, head: int) -> None:
    starts, seat = pointer(step.query_starts, np.int32), pointer(step.seats, np.int32)[sequence]
    marks, length = (
        at(pointer(step.marks, np.int32), seat * step.marks_width),
        pointer(step.lengths, np.int32)[sequence],
    )
    first, sure = length - (starts[sequence + 1] - starts[sequence]), length - marks[DRAFTS]
    if first == length:
        return
    cell_row = (job.layer * step.key_heads + head) * step.cell_rows
    cell = at(pointer(step.states, np.float32), (seat * step.seat_rows + cell_row) * step.row)
    for index in range(0, 0 if first else step.cell_rows * step.row, LANES):
        store(cell, index, splat(0))
    values = step.group * step.value_dim
    width, ring = step.channels + 2 * step.group, at(cell, step.group * step.key_dim * step.row)
    run, position = on_stack(RUN_ROOM, np.float32), first - marks[REPLAYED]
    while position < length:
        end = min(position + RUN, sure) if position < sure else length
        for column in range(COPY_AT, COPY_TABLES):
            end = marks[column] if position < marks[column] < end <= sure else end
        place = (starts[sequence] - first) * step.key_heads + head  # among the heads of all rows, for position 0
        for token in range(position, end):
            if token >= first:
                given, kept = place + token * step.key_heads, at(ring, token % step.ring * width)
                _copy(kept, at(pointer(job.x, np.float32), given * (step.channels + values)), step.channels)
                _copy(
                    at(kept, step.channels), at(pointer(job.gates, np.float32), given * 2 * step.group), 2 * step.group
                )
            _prepare(at(run, (token - position) * width), ring, token, head, job, step)
        _delta_rule(run, end - position, cell, position < sure, step)
        for token in range(max(position, first), end):
            given = place + token * step.key_heads
            read, result = (
                at(run, (token - position) * width + 2 * step.key_dim),
                at(pointer(job.result, np.float32), given * values),
            )
            for start in range(0, values, step.value_dim):
                normalize(at(read, start), at(read, start), step.value_dim, job.norm)
            gate = at(pointer(job.x, np.float32), given * (step.channels + values) + step.channels)
            for index in range(0, values, LANES):
                opened = activate(load_until(gate, index, values), SILU)
                store_until(result, index, values, opened * load_until(read, index, values))
        for column in range(COPY_AT, COPY_TABLES):
            table = at(marks, COPY_TABLES + (column - COPY_AT) * (step.seat_rows // step.block_rows))
            for row in range(cell_row, cell_row + step.cell_rows if marks[column] == end <= sure else 0):
                target = table[row // step.block_rows] * step.block_rows + row % step.block_rows
                _copy(
                    at(pointer(step.pool, np.float32), target * step.row),
                    at(cell, (row - cell_row) * step.row),
                    step.row,
                )
        position = end


@helper
def _copy(target: Pointer, source: Pointer, count: int) -> None:
    scale_row(target, source, count, 1)


@helper
def _prepare(result: Pointer, ring: Pointer, position: int, head: int, job: Recurring, step: StateStep) -> None:
    """A token's query, key and values, and then each value head's strength and decay."""
    channels, width, key_dim = step.channels, step.channels + 2 * step.group, step.key_dim
    oldest, weights = (
        (position + 1 - step.taps) % step.ring,
        at(pointer(job.convolution, np.float32), head * step.taps * channels),
    )
    for index in range(0, channels, LANES):
        sums, place = splat(0), oldest
        for tap in range(step.taps):
            given, place = at(ring, place * width), place + 1 if place + 1 < step.ring else 0
            sums = fma(
                load_until(given, index, channels), load_until(at(weights, tap * channels), index, channels), sums
            )
        store_until(result, index, channels, activate(sums, SILU))
    for start in range(0, 2 * key_dim, key_dim):
        squares = (sum_of_squares(at(result, start), key_dim, 0.0) + UNIT_EPS) * (1 if start else key_dim)
        scale_row(at(result, start), at(result, start), key_dim, 1 / math.sqrt(squares))
    gates = at(ring, position % step.ring * width + channels)
    rates, biases = pointer(job.rates, np.float32), pointer(job.biases, np.float32)
    for index in range(step.group):
        forgetting = gates[step.group + index] + biases[head * step.group + index]
        softplus = forgetting if forgetting > 20 else math.log1p(math.exp(forgetting))
        result[channels + index] = 1 / (1 + math.exp(-gates[index]))
        # Not so near zero as to make subnormal numbers, which are slow.
        result[channels + step.group + index] = math.exp(max(-rates[head * step.group + index] * softplus, -40))


@helper
def _delta_rule(run: Pointer, tokens: int, cell: Pointer, keeps: bool, step: StateStep) -> None:
    """Replace each token's values by what it reads. Unless it `keeps` them, the matrices stay as they were."""
    key_dim, value_dim, spare = step.key_dim, step.value_dim, on_stack(STRIP_ROOM, np.float32)
    width = step.channels + 2 * step.group
    for index in range(step.group):
        for column in range(0, value_dim, LANES):
            strip = at(cell, (index * step.row + column) * key_dim)
            target, following = strip if keeps else spare, at(strip, key_dim * LANES)
            recalled = _recall(strip, at(run, key_dim), key_dim)
            for token in range(tokens):
                query, next_key = at(run, token * width), at(run, min(token + 1, tokens - 1) * width + key_dim)
                key, values = at(query, key_dim), at(query, 2 * key_dim + index * value_dim)
                strength, decay = query[step.channels + index], query[step.channels + step.group + index]
                correction = (load_until(values, column, value_dim) - recalled * decay) * strength
                a = b = c = d = e = f = g = h = splat(0)  # four sums in turn, twice, which hides their latency
                for row in range(key_dim):
                    if not token:
                        prefetch(at(following, row * LANES), FIRST_LEVEL)
                    updated = fma(correction, key[row], load(strip, row * LANES) * decay)
                    store(target, row * LANES, updated)
                    a, b, c, d = b, c, d, fma(updated, query[row], a)
                    e, f, g, h = f, g, h, fma(updated, next_key[row], e)  # the next `_recall`, bit for bit
                store_until(values, column, value_dim, a + b + c + d)
                strip, recalled = target, e + f + g + h


@inlined
def _recall(strip: Pointer, key: Pointer, key_dim: int) -> Vector:
    a = b = c = d = splat(0)
    for row in range(key_dim):
        a, b, c, d = b, c, d, fma(load(strip, row * LANES), key[row], a)
    return a + b + c + d
