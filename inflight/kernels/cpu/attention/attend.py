"""Paged attention, by one path for contexts and generation alike.

Tasks go head by head, so what several of them read, such as a shared prefix, comes from memory once.
The softmax is taken over fixed segments of absolute position, merged left to right, so chunking cannot change a bit.
"""

import math
from typing import NamedTuple

import numpy as np

from inflight.kernels.cpu.attention.cache import (
    MAX_HEAD_DIM,
    SCALES,
    as_keys,
    keys_and_values,
    lane_of,
    value_bits,
)
from inflight.kernels.cpu.attention.plan import PANELS, SEGMENT
from inflight.kernels.cpu.primitives.functions import LOG2_E, exp2, tanh
from inflight.kernels.cpu.primitives.jit import LANES, ceil_div, helper, inlined
from inflight.kernels.cpu.primitives.jobs import Attending, Paging
from inflight.kernels.cpu.primitives.pointers import (
    FIRST_LEVEL,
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

PRODUCT_BITS = 31 - math.log2(SEGMENT)  # so that a segment's sum fits 32 bits
SCALE_ROWS = SCALES * SEGMENT
LOOKAHEAD = VECTORS  # panels: near enough that they stay in the L1 cache
RUNS, LONGEST_RUN = 16, 32  # of tasks: how many a thread takes, and how long one is at most
HEAD_ROWS, SEGMENT_ROWS, LANE_ROWS = ROWS * MAX_HEAD_DIM, ROWS * SEGMENT, ROWS * LANES


class Queries(NamedTuple):
    """A task's rows, or some of them, and what they have summed so far."""

    rows: int
    head_dim: int
    value_dim: int
    values: Pointer  # [rows, head_dim], narrowed
    scales: Pointer  # which turn their products into powers of two
    softcap: np.float32  # likewise
    firsts: Pointer  # the first lane that each sees
    ends: Pointer  # and the lane after its last
    highest: Pointer  # [rows, LANES]: the largest score
    totals: Pointer  # [rows, LANES]: the softmax's numerators
    mixed: Pointer  # [rows, MAX_HEAD_DIM]: the values, weighted by those


class Segment(NamedTuple):
    cache: Pointer  # this layer's and head's part of panel 0
    panels: Pointer  # offsets from there
    ahead: Pointer  # likewise, of the panels to fetch meanwhile
    first_lane: int
    lanes: int  # a whole number of panels
    scales: Pointer  # [SCALES, SEGMENT], gathered from the panels


class Following(NamedTuple):
    """Where the thread will read next. A tile's last segment fetches that, since many have only one or two."""

    panels: Pointer
    shift: int  # from this head's cache to that task's


@helper
def attend_tiles(part: int, parts: int, counter: Pointer, job: Attending, paging: Paging, cache: Pointer) -> None:
    """Tasks differ in length, so each thread takes the next run of them that is free."""
    tasks, ticket = paging.kv_heads * paging.task_count, -1
    run = max(1, min(tasks // (parts * RUNS), LONGEST_RUN))
    while True:
        ticket = ticket + 1 if (ticket + 1) % run else take_ticket(counter) * run
        if ticket >= tasks:
            return
        _do_task(ticket, ticket + ((ticket + 1) % run > 0 and ticket + 1 < tasks), job, paging, cache)


@inlined
def _do_task(ticket: int, next_ticket: int, job: Attending, paging: Paging, cache: Pointer) -> None:
    tasks, tiles, offsets = (
        pointer(paging.tasks, np.int64),
        pointer(paging.tiles, np.int64),
        pointer(paging.offsets, np.int64),
    )
    (head, task), (next_head, next_task) = divmod(ticket, paging.task_count), divmod(next_ticket, paging.task_count)
    first_tile, shared, end_tile = tasks[2 * task], tasks[2 * task + 1], tasks[2 * task + 2]
    first_row, next_tile = tiles[4 * first_tile], at(tiles, 4 * tasks[2 * next_task])
    rows, places = tiles[4 * end_tile - 4] + tiles[4 * end_tile - 3] - first_row, on_stack(ROWS, np.int64)
    queries = Queries(
        rows,
        paging.head_dim,
        paging.latent or paging.head_dim,
        on_stack(HEAD_ROWS, as_keys(cache)),
        on_stack(ROWS, np.float32),
        np.float32(job.softcap * LOG2_E),
        on_stack(ROWS, np.int64),
        on_stack(ROWS, np.int64),
        on_stack(LANE_ROWS, np.float32),
        on_stack(LANE_ROWS, np.float32),
        on_stack(HEAD_ROWS, np.float32),
    )
    for index in range(first_tile, end_tile):
        tile = at(tiles, 4 * index)
        for row in range(tile[0], tile[0] + tile[1]):
            token, query_head = _token_and_head(row, head, paging)
            _begin(_some(queries, row - first_row, 1), token, query_head, tile[3], job, paging, cache)
            places[row - first_row] = (token * paging.heads + query_head) * queries.value_dim
            fetch_row(at(pointer(job.result, np.float32), places[row - first_row]), queries.value_dim)
    for row in range(next_tile[0], next_tile[0] + next_tile[1]):
        fetch_row(_query(*_token_and_head(row, next_head, paging), job, paging), paging.head_dim)
    cache = moved(cache, (job.layer * paging.kv_heads + head) * paging.head_stride)
    earliest = shared  # a layer may have a window though its cache group has none
    for row in range(rows):
        earliest = min(earliest, queries.firsts[row])
    # One turn for each tile, after one in which all the rows meet the shared lanes. `_attend` is too large to repeat.
    for index in range(first_tile - (shared > 0), end_tile):
        tile, some, first, end = at(tiles, 4 * max(index, first_tile)), queries, earliest // SEGMENT * SEGMENT, shared
        if index >= first_tile:
            some = _some(queries, tile[0] - first_row, tile[1])
            first, end = max(shared, some.firsts[0] // SEGMENT * SEGMENT), some.ends[some.rows - 1]
        following = Following(at(offsets, next_tile[2]), (next_head - head) * paging.head_stride)
        if index + 1 < end_tile:
            following = Following(at(offsets, at(tiles, 4 * (index + 1))[2] + shared // LANES), 0)
        _attend(some, cache, at(offsets, tile[2]), first, ceil_div(end, LANES) * LANES, following)
    for row in range(rows):
        result, factor = pointer(job.result, np.float32), np.float32(1) / total(load(queries.totals, row * LANES))
        scale_row(at(result, places[row]), at(queries.mixed, row * MAX_HEAD_DIM), queries.value_dim, factor)


@inlined
def _token_and_head(row: int, kv_head: int, paging: Paging) -> tuple[int, int]:
    group = paging.heads // paging.kv_heads
    return row // group, kv_head * group + row % group


@inlined
def _query(token: int, head: int, job: Attending, paging: Paging) -> Pointer:
    return at(pointer(job.qkv, np.float32), token * job.width + head * paging.head_dim)


@inlined
def _some(of: Queries, first: int, rows: int) -> Queries:
    given = (
        at(of.values, first * of.head_dim),
        at(of.scales, first),
        of.softcap,
        at(of.firsts, first),
        at(of.ends, first),
    )
    summed = at(of.highest, first * LANES), at(of.totals, first * LANES), at(of.mixed, first * MAX_HEAD_DIM)
    return Queries(rows, of.head_dim, of.value_dim, *given + summed)


@inlined
def _begin(row: Queries, token: int, head: int, length: int, job: Attending, paging: Paging, cache: Pointer) -> None:
    """The sink is the first score."""
    row.scales[0] = narrow(row.values, _query(token, head, job, paging), row.head_dim) * job.scale * LOG2_E
    position, block_size = pointer(paging.positions, np.int32)[token], paging.block_size
    row.firsts[0] = lane_of(max(position + 1 - job.window, 0), block_size) if job.window else 0
    row.ends[0] = lane_of(position if job.causal else length - 1, block_size) + 1
    store(row.highest, 0, splat(pointer(job.sinks, np.float32)[head] * LOG2_E if job.sinks else -np.inf))
    store(row.totals, 0, splat(2 ** _weight_bits(cache) / LANES))
    for column in range(0, ceil_div(row.value_dim, COLUMNS) * COLUMNS, LANES):
        store(row.mixed, column, splat(0))


@inlined
def _attend(queries: Queries, cache: Pointer, offsets: Pointer, first: int, end: int, following: Following) -> None:
    """Add so many lanes of a sequence's cache to the rows' sums."""
    rows, highest, totals, mixed = queries.rows, queries.highest, queries.totals, queries.mixed
    scores, weights = on_stack(SEGMENT_ROWS, np.float32), on_stack(SEGMENT_ROWS, as_keys(cache))
    scales, peaks = on_stack(SCALE_ROWS, np.float32), on_stack(LANE_ROWS, np.float32)
    kept, added, ahead = on_stack(LANE_ROWS, np.float32), on_stack(LANE_ROWS, np.float32), on_stack(PANELS, np.int64)
    for lane in range(first, end, SEGMENT):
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
        prefetch(at(pointer(later_panel, np.float32), index), FIRST_LEVEL)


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
