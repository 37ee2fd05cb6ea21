"""Gated DeltaNet: the convolution, the recurrence for short entries and for long ones, and the gated norm.

Between these kernels, each sequence's rows follow room for the drafts that it may have to replay.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from inflight.kernels import states as layout
from inflight.kernels.batch import Batch
from inflight.kernels.gpu.device import Gpu, TileShape
from inflight.kernels.interface import KernelOptions, Recurrence
from inflight.kernels.states import States

REPLAYED, DRAFTS, COPY_AT, COPIES, COPY_TABLES, UNIT_EPS = map(
    tl.constexpr, (layout.REPLAYED, layout.DRAFTS, layout.COPY_AT, layout.COPIES, layout.COPY_TABLES, layout.UNIT_EPS)
)
SIZES = "layer", "cell_rows", "block_rows", "blocks", "room"  # which do not make another binary
SHORT = 8  # tokens of an entry, up to which they go one by one
# Tokens at a time, and a matrix's columns. Chosen to fit the registers, and not timed.
ONE_BY_ONE, CHUNKS = TileShape(1, 32, 8, 1), TileShape(16, 32, 8, 1)


class StatePlan(NamedTuple):
    batch: Batch
    states: States
    owners: Tensor  # [rows], each one's sequence; past the last for padding
    longest: Tensor | None  # some sequences, among which are all that go by chunks


def plan_states(batch: Batch, states: States, options: KernelOptions) -> StatePlan:
    tokens, sequences, room, device = len(batch.positions), len(batch.seats), states.shape.drafts, options.device
    ends = batch.query_starts[1:] + room * torch.arange(1, sequences + 1, device=device)
    owners = torch.searchsorted(ends, torch.arange(tokens + room * sequences, device=device), right=True)
    long = 0 if options.batch_invariant else min(sequences, tokens // (SHORT + 1))  # chunks round differently
    return StatePlan(batch, states, owners, batch.query_starts.diff().topk(long).indices if long else None)


@triton.jit(do_not_specialize=["rows", "sequences", *SIZES])
def convolution_kernel(
    x: tl.tensor,  # [tokens, KEY_HEADS, channels + GROUP * VALUE]
    gates: tl.tensor,  # [tokens, KEY_HEADS, 2 * GROUP]
    weights: tl.tensor,  # [KEY_HEADS, TAPS, channels], or the norm's to finish
    read: tl.tensor,  # [rows, KEY_HEADS * GROUP, VALUE] to finish, or None
    out: tl.tensor,  # [rows, KEY_HEADS, channels + 2 * GROUP], or [tokens, KEY_HEADS * GROUP, VALUE] to finish
    owners: tl.tensor,
    rows: tl.tensor,
    sequences: tl.tensor,
    eps: tl.tensor,
    query_starts: tl.tensor,
    lengths: tl.tensor,
    seats: tl.tensor,
    states: tl.tensor,
    pool: tl.tensor,
    marks: tl.tensor,
    layer: tl.tensor,
    cell_rows: tl.tensor,
    block_rows: tl.tensor,
    blocks: tl.tensor,  # of a copy
    room: tl.tensor,  # for drafts
    KEY_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    KEY: tl.constexpr,
    VALUE: tl.constexpr,
    ROW: tl.constexpr,
    TAPS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Before the recurrence: convolve, and give copies their rings. After it: norm, gate, and update the seats' rings.

    A tile's row is one piece of one token's key head: its query, its key, one of its values, or its gates.
    """
    channels: tl.constexpr = 2 * KEY + GROUP * VALUE
    width: tl.constexpr = channels + 2 * GROUP
    index, column = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None], tl.arange(0, COLUMNS)[None, :]
    row, head, piece = index // (GROUP + 3) // KEY_HEADS, index // (GROUP + 3) % KEY_HEADS, index % (GROUP + 3)
    is_gates = piece == GROUP + 2
    channel = tl.where(piece < 2, piece * KEY, 2 * KEY + (piece - 2) * VALUE) + column
    inside = column < tl.where(piece < 2, KEY, tl.where(is_gates, 2 * GROUP, VALUE))
    owner = tl.load(owners + row, row < rows, sequences)
    real = owner < sequences
    end, length = tl.load(query_starts + owner + 1, real, 0), tl.load(lengths + owner, real, 0)
    seat, first = tl.load(seats + owner, real, 0).to(tl.int64), length - end + tl.load(query_starts + owner, real, 0)
    marks += seat * (COPY_TABLES + COPIES * blocks)
    token = row - room * (owner + 1)  # in 64 bits, as `owner` is
    position = (length - end + token).to(tl.int32)
    real &= (first < length) & (position >= first - tl.load(marks + REPLAYED))
    ring = ((layer * KEY_HEADS + head) * cell_rows + GROUP * KEY) * ROW + channel
    states += seat * blocks * block_rows * ROW
    stride = tl.where(is_gates, 2 * GROUP, channels + GROUP * VALUE)
    source = tl.where(is_gates, gates - channels, x) + (token * KEY_HEADS + head) * stride + channel
    if read is None:
        table, copied = marks, position < -1
        for copy in tl.static_range(COPIES):
            here = real & (tl.load(marks + COPY_AT + copy) == position + 1)
            table, copied = tl.where(here, marks + COPY_TABLES + copy * blocks, table), copied | here
        sums = tl.zeros((ROWS, COLUMNS), tl.float32)
        for tap in tl.static_range(TAPS):
            earlier = position - (TAPS - 1 - tap)
            known, place = real & inside & (earlier >= 0), ring + earlier % (TAPS + room) * width
            given = tl.load(source - (TAPS - 1 - tap) * KEY_HEADS * stride, known & (earlier >= first), 0.0)
            given = given.to(tl.float32) + tl.load(states + place, known & (earlier < first), 0.0)
            sums += given * tl.load(
                weights + (head * TAPS + tap) * channels + channel, inside & (channel < channels), 0.0
            )
            if tl.max(copied.to(tl.int32)):
                block = tl.load(table + place // (block_rows * ROW), known & copied, 0).to(tl.int64)
                tl.store(pool + block * (block_rows * ROW) + place % (block_rows * ROW), given, known & copied)
        sums *= tl.sigmoid(sums)
        squares = (tl.sum(sums * sums, 1)[:, None] + UNIT_EPS) * tl.where(piece == 0, KEY, 1)
        sums = tl.where(is_gates, given, tl.where(piece < 2, sums * tl.rsqrt(squares), sums))
        tl.store(out + (index // (GROUP + 3)).to(tl.int64) * width + channel, sums, real & inside)
    else:
        inside &= real & (position >= first)
        latest = inside & (position >= length - TAPS - room)
        tl.store(states + ring + position % (TAPS + room) * width, tl.load(source, latest), latest)
        offset, inside = (head * GROUP + piece - 2) * VALUE + column, inside & (piece >= 2) & ~is_gates
        values = tl.load(read + row.to(tl.int64) * KEY_HEADS * GROUP * VALUE + offset, inside, 0.0)
        values *= tl.rsqrt(tl.sum(values * values, 1)[:, None] / VALUE + eps)
        gate = tl.load(source + GROUP * VALUE, inside, 0.0).to(tl.float32)
        values *= tl.load(weights + column, column < VALUE) * gate * tl.sigmoid(gate)
        tl.store(out + token * KEY_HEADS * GROUP * VALUE + offset, values, inside)


@triton.jit(do_not_specialize=["rows"])
def solve_kernel(
    prepared: tl.tensor,  # [rows, KEY_HEADS, channels + 2 * GROUP]
    rates: tl.tensor,
    biases: tl.tensor,
    solved: tl.tensor,  # [rows, KEY_HEADS * GROUP, 2, CHUNK]
    rows: tl.tensor,
    KEY_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    KEY: tl.constexpr,
    VALUE: tl.constexpr,
    CHUNK: tl.constexpr,
    COLUMNS: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    """What does not wait for the state: each chunk's triangular system (see `reference_recurrence.py`), and its scores.

    Chunks are cut by rows, whatever sequences those hold: a stretch of a triangular inverse is that stretch's own.
    """
    channels: tl.constexpr = 2 * KEY + GROUP * VALUE
    later, earlier, column = tl.arange(0, CHUNK)[:, None], tl.arange(0, CHUNK)[None, :], tl.arange(0, COLUMNS)[None, :]
    row, index = tl.program_id(0).to(tl.int64) * CHUNK + later, tl.program_id(1) % GROUP
    given = prepared + (row * KEY_HEADS + tl.program_id(1) // GROUP) * (channels + 2 * GROUP)
    scores, system = tl.zeros((CHUNK, CHUNK), tl.float32), tl.zeros((CHUNK, CHUNK), tl.float32)
    for start in range(0, KEY, COLUMNS):
        inside = (row < rows) & (start + column < KEY)
        query, key = tl.load(given + start + column, inside, 0.0), tl.load(given + KEY + start + column, inside, 0.0)
        scores = tl.dot(query, tl.trans(key), scores, input_precision=PRECISION)
        system = tl.dot(key, tl.trans(key), system, input_precision=PRECISION)
    strength = tl.sigmoid(tl.load(given + channels + index, row < rows, 0.0))
    log_decay = _log_decay(tl.load(given + channels + GROUP + index, row < rows, 0.0), rates, biases)
    between = tl.exp(tl.cumsum(tl.where(later > earlier, log_decay, 0.0), 0))
    system *= strength * between
    system = tl.where((later > earlier) & (tl.abs(system) < 2), system, 0.0)  # an unwritten row must not spread NaN
    # Invert the blocks on the diagonal, at twice the size each time. A power series would lose all precision.
    inverse = tl.where(later == earlier, 1.0, tl.where((later ^ earlier) == 1, -system, 0.0))
    for level in range(1, CHUNK.bit_length() - 1):
        corners = tl.where((later ^ earlier) >> level == 1, system, 0.0)
        inverse -= tl.dot(tl.dot(inverse, corners, input_precision=PRECISION), inverse, input_precision=PRECISION)
    solved += (row * KEY_HEADS * GROUP + tl.program_id(1)) * 2 * CHUNK + earlier
    tl.store(solved, inverse * tl.trans(strength), row < rows)
    tl.store(solved + CHUNK, scores * between, row < rows)


@triton.jit(do_not_specialize=["short", *SIZES])
def recurrence_kernel(
    prepared: tl.tensor,  # [rows, KEY_HEADS, channels + 2 * GROUP]
    rates: tl.tensor,
    biases: tl.tensor,
    read: tl.tensor,  # [rows, KEY_HEADS * GROUP, VALUE]
    solved: tl.tensor,  # or None, if CHUNK is 1
    longest: tl.tensor,  # likewise
    short: tl.tensor,
    query_starts: tl.tensor,
    lengths: tl.tensor,
    seats: tl.tensor,
    states: tl.tensor,
    pool: tl.tensor,
    marks: tl.tensor,
    layer: tl.tensor,
    cell_rows: tl.tensor,
    block_rows: tl.tensor,
    blocks: tl.tensor,  # of a copy
    room: tl.tensor,  # for drafts
    KEY_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    KEY: tl.constexpr,
    VALUE: tl.constexpr,
    ROW: tl.constexpr,
    CHUNK: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    """A program holds some columns of one matrix in registers, which it reads once and writes once.

    It takes its sequence's tokens one by one, or a chunk at a time on the tensor cores. A chunk ends at a copy.
    """
    channels: tl.constexpr = 2 * KEY + GROUP * VALUE
    width: tl.constexpr = channels + 2 * GROUP
    sequence = tl.program_id(2) if CHUNK == 1 else tl.load(longest + tl.program_id(2))
    end = tl.load(query_starts + sequence + 1)
    count = end - tl.load(query_starts + sequence)
    if count == 0 or (count > short) != (CHUNK > 1):
        return
    head, index = tl.program_id(1) // GROUP, tl.program_id(1) % GROUP
    row, column = tl.arange(0, ROWS), tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    seat, length = tl.load(seats + sequence).to(tl.int64), tl.load(lengths + sequence)
    marks += seat * (COPY_TABLES + COPIES * blocks)
    position, sure = length - count - tl.load(marks + REPLAYED), length - tl.load(marks + DRAFTS)
    state_row = (layer * KEY_HEADS + head) * cell_rows + index * KEY
    states += (seat * blocks * block_rows + state_row) * ROW
    inside = (row[:, None] < KEY) & (column < VALUE)
    matrix = tl.where(position > 0, tl.load(states + (row[:, None] * ROW + column), inside, 0.0), 0.0)
    token, origin = (
        tl.arange(0, CHUNK)[:, None],
        (end + room * (sequence + 1) - length).to(tl.int32),
    )  # position 0's
    while position < length:
        stop = tl.where(position < sure, sure, length)
        for copy in tl.static_range(COPIES):
            copy_at = tl.load(marks + COPY_AT + copy)
            stop = tl.where(copy_at > position, tl.minimum(stop, copy_at), stop)
        while position < stop:
            cut = tl.minimum(position + CHUNK - (origin + position) % CHUNK, stop)
            real = position + token < cut
            place = (origin + position).to(tl.int64) * KEY_HEADS + head  # the one 64-bit offset, to spare registers
            first = prepared + place * width
            given = first + token * (KEY_HEADS * width)
            value = tl.load(given + 2 * KEY + index * VALUE + column, real & (column < VALUE), 0.0)
            gates, heads = given + channels + index, token * (KEY_HEADS * GROUP)
            log_decay = tl.where(real, _log_decay(tl.load(gates + GROUP, real, 0.0), rates, biases), 0.0)
            if CHUNK == 1:
                query = tl.load(given + row[:, None], row[:, None] < KEY, 0.0)
                key = tl.load(given + KEY + row[:, None], row[:, None] < KEY, 0.0)
                matrix *= tl.exp(log_decay)
                matrix += key * (tl.sigmoid(tl.load(gates)) * (value - tl.sum(key * matrix, 0)[None, :]))
                result = tl.sum(query * matrix, 0)[None, :]
            else:
                other = tl.trans(token)
                pairs = solved + (place * GROUP + index) * 2 * CHUNK + (origin + position) % CHUNK
                pairs += heads * 2 * CHUNK + other
                since_start = tl.exp(tl.sum(tl.where(other <= token, tl.trans(log_decay), 0.0), 1))[:, None]
                until_end = tl.exp(tl.sum(tl.where(other > token, tl.trans(log_decay), 0.0), 1))[:, None]
                both = tl.arange(0, 2 * CHUNK)[:, None]  # queries above keys: two such products would spill registers
                offsets = both % CHUNK * KEY_HEADS * width + both // CHUNK * KEY + row[None, :]
                probes = tl.load(first + offsets, (position + both % CHUNK < cut) & (row[None, :] < KEY), 0.0)
                found = tl.dot(probes, matrix, input_precision=PRECISION).reshape(2, CHUNK, COLUMNS)
                result, recalled = found.permute(1, 2, 0).split()
                value -= since_start * recalled
                value = tl.dot(tl.load(pairs, real & (other <= token), 0.0), value, input_precision=PRECISION)
                scores = tl.load(pairs + CHUNK, real & (other <= token), 0.0)
                result = tl.dot(scores, value, since_start * result, input_precision=PRECISION)
                key = tl.load(given + KEY + row[None, :], real & (row[None, :] < KEY), 0.0)
                matrix *= tl.exp(tl.sum(log_decay))
                matrix = tl.dot(tl.trans(key), value * until_end, matrix, input_precision=PRECISION)
            tl.store(read + (place * GROUP + index) * VALUE + (heads * VALUE + column), result, real & (column < VALUE))
            position = cut
        if stop == sure:
            tl.store(states + (row[:, None] * ROW + column), matrix, inside)
        copied = -1
        for copy in tl.static_range(COPIES):
            copied = tl.where(stop == tl.load(marks + COPY_AT + copy), copy, copied)
        if stop <= sure and copied >= 0:
            target = copied * blocks * block_rows + state_row + row[:, None]
            block = tl.load(marks + COPY_TABLES + target // block_rows, row[:, None] < KEY, 0).to(tl.int64)
            tl.store(pool + (block * block_rows + target % block_rows) * ROW + column, matrix, inside)


@triton.jit
def _log_decay(gate: tl.tensor, rates: tl.tensor, biases: tl.tensor) -> tl.tensor:
    """For the program's value head. The series is log1p, where a logarithm would lose its digits."""
    x = gate + tl.load(biases + tl.program_id(1))
    small = tl.exp(-tl.abs(x))
    rest = tl.where(small < 0.01, small * (1 - small * (0.5 - small / 3)), tl.log(1 + small))
    return -tl.load(rates + tl.program_id(1)) * (tl.maximum(x, 0.0) + rest)


def recur(gpu: Gpu, x: Tensor, gates: Tensor, layer: Recurrence, plan: StatePlan) -> Tensor:
    batch, states, owners, longest = plan
    shape, rows, sequences = states.shape, len(owners), len(batch.seats)
    heads, key_dim, value_dim = shape.key_heads * shape.group, shape.key_dim, shape.value_dim
    common = batch.query_starts, batch.lengths, batch.seats, states.seats, states.pool, states.marks, layer.layer
    sizes = shape.cell_rows, states.pool.shape[1], states.copy_blocks, shape.drafts
    constants = shape.key_heads, shape.group, key_dim, value_dim, shape.row
    prepared = states.seats.new_empty((rows, shape.key_heads, shape.channels + 2 * shape.group))
    read, out = states.seats.new_empty((rows, heads, value_dim)), x.new_empty((len(x), heads * value_dim))
    short, precision = len(x) if longest is None else SHORT, "tf32x3" if x.dtype == torch.float32 else "tf32"

    def by_rows(weights: Tensor, given: Tensor | None, result: Tensor) -> None:
        columns = triton.next_power_of_2(max(key_dim, value_dim, 2 * shape.group))
        tile = max(gpu.elements // 8 // columns, 1)
        grid = (triton.cdiv(rows * shape.key_heads * (shape.group + 3), tile),)
        arguments = x, gates, weights, given, result, owners, rows, sequences, layer.norm.eps
        gpu.launch(convolution_kernel, grid, *arguments, *common, *sizes, *constants, shape.taps, tile, columns)

    def in_order(tile: TileShape, solved: Tensor | None, chosen: Tensor | None) -> None:
        grid = triton.cdiv(value_dim, tile.columns), heads, sequences if chosen is None else len(chosen)
        arguments = prepared, layer.rates, layer.biases, read, solved, chosen, short
        tiling = tile.rows, max(triton.next_power_of_2(key_dim), 16), tile.columns, precision
        gpu.launch(recurrence_kernel, grid, *arguments, *common, *sizes, *constants, *tiling, **tile.options)

    by_rows(layer.convolution, None, prepared)
    in_order(ONE_BY_ONE, None, None)
    if longest is not None:
        solved, grid = prepared.new_empty((rows, heads, 2, CHUNKS.rows)), (triton.cdiv(rows, CHUNKS.rows), heads)
        arguments = prepared, layer.rates, layer.biases, solved, rows
        gpu.launch(solve_kernel, grid, *arguments, *constants[:-1], CHUNKS.rows, 32, precision, num_stages=1)
        in_order(CHUNKS, solved, longest)
    by_rows(layer.norm.weight, read, out)
    return out
