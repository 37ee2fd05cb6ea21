"""Paged attention, by one path for contexts and generation alike.

A task is one tile of query rows (tokens times the query heads of one KV head) against its sequence's cache. Tasks go
head by head, so what several of them read, such as a shared prefix, comes from memory once.
The softmax is taken over fixed segments of absolute position, merged left to right, so chunking cannot change a bit.
"""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from inflight.kernels.batch import Batch
from inflight.kernels.cpu.attention.cache import (
    MAX_HEAD_DIM,
    SCALES,
    PanelCache,
    as_keys,
    keys_and_values,
    lane_of,
    panel_offset,
    value_bits,
)
from inflight.kernels.cpu.primitives.functions import LOG2_E, exp2, tanh
from inflight.kernels.cpu.primitives.jit import LANES, ceil_div, helper, inlined, kernel
from inflight.kernels.cpu.primitives.jobs import Attending, Paging
from inflight.kernels.cpu.primitives.pointers import (
    Pointer,
    at,
    moved,
    on_stack,
    per_word,
    pointer,
    prefetch,
    take_ticket,
)
from inflight.kernels.cpu.primitives.rows import fetch_row, narrow, scale_row
from inflight.kernels.cpu.primitives.simd import (
    Vector,
    fma,
    if_at_least,
    lane_numbers,
    largest,
    load,
    maximum,
    splat,
    store,
    total,
)
from inflight.kernels.cpu.primitives.tile import COLUMNS, ROWS, TILE_SIZE, VECTORS, Walk, multiply_tile

SEGMENT = 128
PRODUCT_BITS = 31 - math.log2(SEGMENT)  # so that a segment's sum fits 32 bits
SCALE_ROWS = SCALES * SEGMENT
PANELS = SEGMENT // LANES
LOOKAHEAD = VECTORS  # panels: near enough that they stay in the L1 cache
RUNS, LONGEST_RUN = 16, 32  # of tasks: how many a thread takes, and how long one is at most
HEAD_ROWS, SEGMENT_ROWS, LANE_ROWS = ROWS * MAX_HEAD_DIM, ROWS * SEGMENT, ROWS * LANES
Planned = tuple[NDArray[np.int64], NDArray[np.int64]]


def plan_tiles(batch: Batch, cache: PanelCache, group: int, window: int) -> Planned:
    """The `tiles` and `offsets` of a `Paging`."""
    shape = cache.shape
    planned: Planned = _plan(
        batch.query_starts.numpy(),
        batch.lengths.numpy(),
        batch.seats.numpy(),
        batch.block_tables[group].numpy(),
        window,
        shape.heads // shape.kv_heads,
        shape.block_size,
        cache.panel_stride,
        cache.shelf_stride,
    )
    return planned


@kernel
def _plan(
    query_starts: NDArray[np.int32],
    lengths: NDArray[np.int32],
    seats: NDArray[np.int32],
    block_tables: NDArray[np.int32],
    window: int,
    rows_per_token: int,
    block_size: int,
    panel_stride: int,
    shelf_stride: int,
) -> Planned:
    per_block, padding = ceil_div(block_size, LANES), PANELS  # tiles and fetches may pass a sequence's end
    row_starts = query_starts.astype(np.int64) * rows_per_token
    tile_count = offset_count = 0
    for sequence in range(len(lengths)):
        panels = ceil_div(lengths[sequence], block_size) * per_block
        tile_count += ceil_div(row_starts[sequence + 1] - row_starts[sequence], ROWS)
        offset_count += panels + padding
    tiles, offsets = np.empty((tile_count, 4), np.int64), np.empty(offset_count, np.int64)
    tile = start = 0
    for sequence in range(len(lengths)):
        panels, end_row = ceil_div(lengths[sequence], block_size) * per_block, row_starts[sequence + 1]
        # A segment may begin behind the window, where the table is stale. The first live block is read there instead.
        cached = lengths[sequence] - (query_starts[sequence + 1] - query_starts[sequence])
        first_live = (cached + 1 - window) // block_size if window else 0
        for index in range(panels + padding if panels else 0):
            block, part = divmod(min(max(index, first_live * per_block), panels - 1), per_block)
            panel = block_tables[seats[sequence], block] * per_block + part
            offsets[start + index] = panel_offset(panel, panel_stride, shelf_stride)
        for row in range(row_starts[sequence], end_row, ROWS):
            tiles[tile, 0], tiles[tile, 1] = row, min(ROWS, end_row - row)
            tiles[tile, 2], tiles[tile, 3] = start, lengths[sequence]
            tile += 1
        start += panels + padding
    return tiles, offsets


class Queries(NamedTuple):
    """A task's rows."""

    rows: int
    head_dim: int
    value_dim: int
    values: Pointer  # [rows, head_dim], narrowed
    scales: Pointer  # which turn their products into powers of two
    softcap: np.float32  # likewise
    firsts: Pointer  # the first lane that each sees
    ends: Pointer  # and the lane after its last
    sinks: Pointer  # as powers of two; minus infinity for none


class Segment(NamedTuple):
    cache: Pointer  # this layer's and head's part of panel 0
    panels: Pointer  # offsets from there
    ahead: Pointer  # likewise, of the panels to fetch meanwhile
    first_lane: int
    lanes: int  # a whole number of panels
    scales: Pointer  # [SCALES, SEGMENT], gathered from the panels


class Following(NamedTuple):
    """Where the thread's next task begins. A task's last segment fetches that, since many have only one or two."""

    panels: Pointer
    shift: int  # from this head's cache to that task's


@helper
def attend_tiles(part: int, parts: int, counter: Pointer, job: Attending, paging: Paging, cache: Pointer) -> None:
    """Tasks differ in length, so each thread takes the next run of them that is free."""
    qkv, result = pointer(job.qkv, np.float32), pointer(job.result, np.float32)
    heads, kv_heads, head_dim, block_size = paging.heads, paging.kv_heads, paging.head_dim, paging.block_size
    group, softcap = heads // kv_heads, np.float32(job.softcap * LOG2_E)
    values, scales = on_stack(HEAD_ROWS, as_keys(cache)), on_stack(ROWS, np.float32)
    firsts, ends, places = on_stack(ROWS, np.int64), on_stack(ROWS, np.int64), on_stack(ROWS, np.int64)
    sinks, value_dim = on_stack(ROWS, np.float32), paging.latent or head_dim
    mixed, totals = on_stack(HEAD_ROWS, np.float32), on_stack(LANE_ROWS, np.float32)
    tasks, ticket = kv_heads * paging.tile_count, -1
    run = max(1, min(tasks // (parts * RUNS), LONGEST_RUN))
    while True:
        ticket = ticket + 1 if (ticket + 1) % run else take_ticket(counter) * run
        if ticket >= tasks:
            return
        kv_head, index = divmod(ticket, paging.tile_count)
        task = at(pointer(paging.tiles, np.int64), 4 * index)
        first_row, rows, start, length = task[0], task[1], task[2], task[3]
        for row in range(rows):
            token, head = (first_row + row) // group, kv_head * group + (first_row + row) % group
            query = at(qkv, token * job.width + head * head_dim)
            scales[row] = narrow(at(values, row * head_dim), query, head_dim) * job.scale * LOG2_E
            position = pointer(paging.positions, np.int32)[token]
            firsts[row] = lane_of(max(position + 1 - job.window, 0), block_size) if job.window else 0
            ends[row] = lane_of(position if job.causal else length - 1, block_size) + 1
            places[row] = (token * heads + head) * value_dim
            fetch_row(at(result, places[row]), value_dim)
            sinks[row] = pointer(job.sinks, np.float32)[head] * LOG2_E if job.sinks else -np.inf
        queries = Queries(rows, head_dim, value_dim, values, scales, softcap, firsts, ends, sinks)
        own_cache = moved(cache, (job.layer * kv_heads + kv_head) * paging.head_stride)
        next_head, next_index = divmod(ticket + ((ticket + 1) % run > 0 and ticket + 1 < tasks), paging.tile_count)
        offsets, next_task = pointer(paging.offsets, np.int64), at(pointer(paging.tiles, np.int64), 4 * next_index)
        for row in range(next_task[0], next_task[0] + next_task[1]):
            fetch_row(at(qkv, row // group * job.width + (next_head * group + row % group) * head_dim), head_dim)
        following = Following(at(offsets, next_task[2]), (next_head - kv_head) * paging.head_stride)
        _attend(queries, own_cache, at(offsets, start), following, mixed, totals)
        for row in range(rows):
            factor = np.float32(1) / total(load(totals, row * LANES))
            scale_row(at(result, places[row]), at(mixed, row * MAX_HEAD_DIM), value_dim, factor)


@inlined
def _attend(
    queries: Queries, cache: Pointer, offsets: Pointer, following: Following, mixed: Pointer, totals: Pointer
) -> None:
    """Each row's values, weighted by its softmax's numerators, into `mixed`; those numerators' sums into `totals`."""
    rows = queries.rows
    scores, weights = on_stack(SEGMENT_ROWS, np.float32), on_stack(SEGMENT_ROWS, as_keys(cache))
    scales, peaks, highest = (
        on_stack(SCALE_ROWS, np.float32),
        on_stack(LANE_ROWS, np.float32),
        on_stack(LANE_ROWS, np.float32),
    )
    kept, added = on_stack(LANE_ROWS, np.float32), on_stack(LANE_ROWS, np.float32)
    for row in range(rows):  # the sink is the first score
        store(totals, row * LANES, splat(2 ** _weight_bits(cache) / LANES))
        store(highest, row * LANES, splat(queries.sinks[row]))
        for column in range(0, ceil_div(queries.value_dim, COLUMNS) * COLUMNS, LANES):
            store(mixed, row * MAX_HEAD_DIM + column, splat(0))
    end, ahead = ceil_div(queries.ends[rows - 1], LANES) * LANES, on_stack(PANELS, np.int64)
    for lane in range(queries.firsts[0] // SEGMENT * SEGMENT, end, SEGMENT):
        for index in range(PANELS):
            panel = lane // LANES + LOOKAHEAD + index
            beyond = min(panel - end // LANES, PANELS - 1)
            ahead[index] = offsets[panel] if beyond < 0 else following.panels[beyond] + following.shift
        segment = Segment(cache, at(offsets, lane // LANES), ahead, lane, min(SEGMENT, end - lane), scales)
        _score(queries, segment, scores, peaks)
        for index in range(0, rows * LANES, LANES):
            peak, before = splat(largest(load(peaks, index))), load(highest, index)
            after = maximum(peak, before)
            store(peaks, index, peak)
            store(highest, index, after)
            store(kept, index, exp2(before - after))
            store(added, index, exp2(peak - after))
        for row in range(rows):
            index = row * LANES
            numerators = _weigh(at(weights, row * SEGMENT), at(scores, row * SEGMENT), peaks[index], segment)
            store(totals, index, fma(numerators, load(added, index), load(totals, index) * load(kept, index)))
        _mix(queries, segment, weights, kept, added, mixed)


@inlined
def _score(queries: Queries, segment: Segment, scores: Pointer, peaks: Pointer) -> None:
    """log2 of each weight, with its value's scale folded in, and each row's largest lane by lane."""
    sums, pair, head_dim = on_stack(TILE_SIZE, np.float32), per_word(queries.values), queries.head_dim
    keys, _ = keys_and_values(segment.cache, head_dim)
    for row in range(queries.rows):
        store(peaks, row * LANES, splat(-np.inf))
    for lane in range(0, segment.lanes, COLUMNS):
        panels, later = at(segment.panels, lane // LANES), at(segment.ahead, lane // LANES)
        walk, ahead = Walk(keys, panels, 1, 0, 4 * LANES), Walk(keys, later, 1, 0, 4 * LANES)
        multiply_tile(sums, queries.values, head_dim, queries.rows, walk, ahead, 1, head_dim // pair)
        scales = at(segment.scales, lane)
        for v in range(VECTORS):
            _gather_scales(at(scales, v * LANES), moved(segment.cache, panels[v]), moved(segment.cache, later[v]))
        for row in range(queries.rows):
            row_sums, row_scores, scale = at(sums, row * COLUMNS), at(scores, row * SEGMENT + lane), queries.scales[row]
            first, end = queries.firsts[row] - segment.first_lane - lane, queries.ends[row] - segment.first_lane - lane
            peak = load(peaks, row * LANES)
            if first <= 0 and end >= COLUMNS and not queries.softcap:
                for column in range(0, COLUMNS, LANES):
                    score = fma(load(row_sums, column) * load(scales, column), scale, load(scales, SEGMENT + column))
                    store(row_scores, column, score)
                    peak = maximum(score, peak)
            else:
                for column in range(0, COLUMNS, LANES):
                    product, factor = load(row_sums, column) * load(scales, column), scale
                    if queries.softcap:
                        product, factor = tanh(product * scale / queries.softcap), queries.softcap
                    score, place = fma(product, factor, load(scales, SEGMENT + column)), lane_numbers() + column
                    score = if_at_least(place, end, -np.inf, if_at_least(place, first, score, -np.inf))
                    store(row_scores, column, score)
                    peak = maximum(score, peak)
            store(peaks, row * LANES, peak)


@inlined
def _gather_scales(scales: Pointer, panel: Pointer, later_panel: Pointer) -> None:
    stored = pointer(panel, np.float32)
    key_scales = load(stored, 0)
    store(scales, 0, key_scales)
    store(scales, SEGMENT, if_at_least(0, key_scales, -np.inf, load(stored, LANES)))
    store(scales, 2 * SEGMENT, load(stored, 2 * LANES))
    for index in range(0, SCALES * LANES, LANES):
        prefetch(at(pointer(later_panel, np.float32), index))


@inlined
def _weight_bits(cache: Pointer) -> float:
    """log2 of a segment's largest weight."""
    return min(15, PRODUCT_BITS - value_bits(cache)) - 0.01


@inlined
def _weigh(weights: Pointer, scores: Pointer, peak: float, segment: Segment) -> Vector:
    """Turn a row's scores into weights, as large as fit. Returns their sum without the values' scales."""
    numerators, bits = splat(0), _weight_bits(segment.cache)
    for lane in range(0, segment.lanes, LANES):
        weight = exp2(load(scores, lane) - peak + bits, per_word(weights) > 1)
        store(weights, lane, weight)
        numerators = fma(weight, load(segment.scales, 2 * SEGMENT + lane), numerators)
    return numerators


@inlined
def _mix(queries: Queries, segment: Segment, weights: Pointer, kept: Pointer, added: Pointer, mixed: Pointer) -> None:
    sums, pair, value_dim = on_stack(TILE_SIZE, np.float32), per_word(weights), queries.value_dim
    _, values = keys_and_values(segment.cache, queries.head_dim)
    word = 4 * pair // per_word(values)  # the bytes that meet a word of weights
    for first in range(0, value_dim, COLUMNS):
        walk = Walk(at(values, first * pair), segment.panels, 0, LANES * word, value_dim * word)
        ahead = Walk(walk.start, segment.ahead, 0, LANES * word, value_dim * word)
        multiply_tile(sums, weights, SEGMENT, queries.rows, walk, ahead, segment.lanes // LANES, LANES // pair)
        for row in range(queries.rows):
            row_mixed, keep, add = (
                at(mixed, row * MAX_HEAD_DIM + first),
                load(kept, row * LANES),
                load(added, row * LANES),
            )
            for column in range(0, COLUMNS, LANES):
                store(row_mixed, column, fma(load(sums, row * COLUMNS + column), add, load(row_mixed, column) * keep))
