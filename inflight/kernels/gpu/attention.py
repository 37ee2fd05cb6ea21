"""Paged attention over the items that `plan.py` makes."""

import math

import triton
import triton.language as tl
from torch import Tensor

from inflight.kernels.gpu.cache import GpuCache
from inflight.kernels.gpu.device import REGISTERS, Gpu
from inflight.kernels.gpu.fp8 import scale_rows
from inflight.kernels.gpu.plan import Launch, Split
from inflight.kernels.gpu.tiles import split_queries
from inflight.kernels.interface import Attention, CacheShape

UNBOUNDED = 1 << 30
LOG2_E = tl.constexpr(math.log2(math.e))
NOTHING = tl.constexpr(-1e30)  # the largest score before any is seen; finite, so that differences are not NaN
MERGED_HEADS, MERGES_PER_PROCESSOR = 4, 6


@triton.jit
def _rows(
    tokens: tl.tensor, item: tl.tensor, GROUP: tl.constexpr, TOKENS: tl.constexpr, ROWS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The token (or -1) and the query head of each row of an item's tile."""
    rows = (item * (TOKENS * GROUP) + tl.arange(0, ROWS)).to(tl.uint32)  # divides in fewer registers
    token = tl.load(tokens + rows // GROUP, tl.arange(0, ROWS) < TOKENS * GROUP, -1)
    return token, tl.program_id(0) * GROUP + (rows % GROUP).to(tl.int32)


@triton.jit
def _places(
    blocks: tl.tensor,
    columns: tl.tensor,
    KV_HEADS: tl.constexpr,
    BLOCK: tl.constexpr,
    DIM: tl.constexpr,
    EXTRA: tl.constexpr,
    STRIDE: tl.constexpr,
) -> tl.tensor:
    """Where each column's value, and the part of its key that is as wide, begins for this program's KV head."""
    if EXTRA > 0 or STRIDE != KV_HEADS * BLOCK * DIM:
        within = ((0 if EXTRA > 0 else tl.program_id(0) * BLOCK) + columns % BLOCK) * (EXTRA + DIM) + EXTRA
        return (blocks.to(tl.int64) * STRIDE + within)[:, None]
    page = (blocks * KV_HEADS + tl.program_id(0)).to(tl.uint32)  # 2**32 heads would fill any GPU with one layer
    return (page * BLOCK + columns.to(tl.uint32) % BLOCK).to(tl.int64)[:, None] * DIM


@triton.jit
def _scores(
    query: tl.tensor, key: tl.tensor, scale: tl.tensor, softcap: tl.tensor, addend: tl.tensor = None
) -> tuple[tl.tensor, tl.tensor]:
    """The scores, and what each row of them must still be multiplied by."""
    scores = tl.dot(query, tl.trans(key.to(query.dtype)), addend, input_precision="ieee")
    if softcap is not None:
        scores = 1 - 2 / (1 + tl.exp(scores * (2 * scale / softcap)[:, None]))  # tanh
        scale = tl.zeros_like(scale) + softcap
    return scores, scale


@triton.jit
def _softmax(
    scores: tl.tensor, factor: tl.tensor, largest: tl.tensor, total: tl.tensor, result: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """These columns' shares, and the running values, all relative to the largest score so far."""
    previous, largest = largest, tl.maximum(largest, tl.max(scores, 1) * factor)
    shares, kept = tl.exp2(scores * factor[:, None] - largest[:, None]), tl.exp2(previous - largest)
    return shares, largest, total * kept + tl.sum(shares, 1), result * kept[:, None]


@triton.jit(do_not_specialize=["table_width", "window", "ahead"], do_not_specialize_on_alignment=["count"])
def attention_kernel(
    qkv: tl.tensor,  # [tokens, ALL_HEADS, EXTRA + DIM]
    keys: tl.tensor,  # [blocks, KV_HEADS, BLOCK, EXTRA + DIM], with blocks STRIDE apart
    values: tl.tensor,  # like keys
    out: tl.tensor,  # [tokens, KV_HEADS * GROUP, DIM]
    positions: tl.tensor,  # [tokens]
    tables: tl.tensor,  # [seats, table_width]
    items: tl.tensor,  # these three are of a Launch
    tokens: tl.tensor,
    count: tl.tensor,
    starts: tl.tensor,  # and these of a Split
    results: tl.tensor,
    weights: tl.tensor,
    table_width: tl.tensor,
    window: tl.tensor,  # a token at p sees the positions above p - window
    ahead: tl.tensor,  # and below p + ahead
    scale: tl.tensor,  # to scores in base 2
    softcap: tl.tensor,  # in base 2, or None
    sinks: tl.tensor,  # [KV_HEADS * GROUP], or None
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    ALL_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    EXTRA: tl.constexpr,  # of a key before its latent. KV_HEADS programs then share the one KV head's queries
    PADDED_EXTRA: tl.constexpr,
    STRIDE: tl.constexpr,
    BLOCK: tl.constexpr,
    TOKENS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    PADDED_DIM: tl.constexpr,
    UNMASKED: tl.constexpr,  # these two are of the Launch
    FP8_QUERIES: tl.constexpr,
    WINDOWED: tl.constexpr,  # the blocks behind the window may hold anything, so they are not read
) -> None:
    """Online softmax over one KV head and one item at a time.

    A tile's rows are the GROUP query heads of each of the item's tokens, so K and V are read once for all of them.
    Its columns start at multiples of COLUMNS in absolute position, whatever the item. Those that every row sees
    may come first, in a loop with no masks; the second loop takes what lies before and after them.
    """
    # FP8 widens to float16 in one instruction, and to bfloat16 in several.
    HALF: tl.constexpr = keys.dtype.element_ty == tl.float8e4nv and qkv.dtype.element_ty == tl.bfloat16
    wide: tl.constexpr = tl.float16 if HALF else qkv.dtype.element_ty
    offsets, dims = tl.arange(0, COLUMNS), tl.arange(0, PADDED_DIM)[None, :]
    # Most programs have one item, so whatever was hoisted out of this loop would only take up registers.
    for item in tl.range(tl.program_id(1), tl.load(count), tl.num_programs(1), disable_licm=True):
        fields = items + item * 6
        token, head = _rows(tokens, item, GROUP, TOKENS, ROWS)
        position = tl.load(positions + tl.where(token >= 0, token, tl.load(tokens + item * TOKENS)))
        earliest, latest = tl.min(position), tl.max(position)
        begin = tl.maximum(tl.load(fields + 1), earliest + 1 - window) // COLUMNS * COLUMNS
        end = tl.minimum(tl.load(fields + 2), latest + ahead)
        piece = tl.load(fields + 3)
        span = tl.cdiv(tl.maximum(end - begin, 0), tl.load(fields + 4) * COLUMNS) * COLUMNS
        begin += piece * span
        end = tl.minimum(end, begin + span)

        source = qkv + (token.to(tl.int64) * ALL_HEADS + head)[:, None] * (EXTRA + DIM)
        query = tl.load(source + EXTRA + dims, (token >= 0)[:, None] & (dims < DIM), 0.0)
        if EXTRA > 0:
            extras = tl.arange(0, PADDED_EXTRA)[None, :]
            extra_query = tl.load(source + extras, (token >= 0)[:, None] & (extras < EXTRA), 0.0).to(wide)
        scales = tl.zeros((ROWS,), tl.float32) + scale
        if FP8_QUERIES:
            rounded, units = scale_rows(query.to(tl.float32))
            query, scales = rounded.to(tl.float8e4nv), scales * units
        else:
            query = query.to(wide)
        table = tables + tl.load(fields).to(tl.int64) * table_width
        largest = tl.full((ROWS,), NOTHING, tl.float32)
        total = tl.zeros((ROWS,), tl.float32)
        result = tl.zeros((ROWS, PADDED_DIM), tl.float32)
        clear, skipped = begin, 0  # every row sees `skipped` columns from `clear` on
        if UNMASKED:
            if WINDOWED:
                clear = tl.cdiv(tl.maximum(begin, latest + 1 - window), COLUMNS) * COLUMNS
            skipped = tl.maximum(tl.minimum(end, earliest + ahead) - clear, 0) // COLUMNS * COLUMNS
            for start in range(clear, clear + skipped, COLUMNS):
                columns = tl.multiple_of(start, COLUMNS) + offsets
                blocks = tl.load(table + columns.to(tl.uint32) // BLOCK)
                place = _places(blocks, columns, KV_HEADS, BLOCK, DIM, EXTRA, STRIDE) + dims
                scores, factor = _scores(query, tl.load(keys + place, dims < DIM, 0.0), scales, softcap)
                shares, largest, total, result = _softmax(scores, factor, largest, total, result)
                value = tl.load(values + place, dims < DIM, 0.0).to(wide)
                result = tl.dot(shares.to(wide), value, result, input_precision="ieee")
        for unskipped in range(begin, end - skipped, COLUMNS):
            start = unskipped + (tl.where(unskipped >= clear, skipped, 0) if WINDOWED else skipped)
            columns = tl.multiple_of(start, COLUMNS) + offsets
            blocks = tl.load(table + columns.to(tl.uint32) // BLOCK, offsets < end - start, 0)
            places = _places(blocks, columns, KV_HEADS, BLOCK, DIM, EXTRA, STRIDE)
            place = places + dims
            written = (offsets < end - start)[:, None] & (dims < DIM)
            seen = offsets[None, :] < (tl.minimum(end, position + ahead) - start)[:, None]
            if WINDOWED:
                written &= (offsets > earliest - window - start)[:, None]
                seen &= offsets[None, :] > (position - window - start)[:, None]
            # A key past the end spoils only its own scores, which are replaced. A NaN value would spoil the sum.
            key = tl.load(keys + place, written if WINDOWED or EXTRA > 0 else dims < DIM, 0.0)
            if EXTRA > 0:
                extra, _ = _scores(
                    extra_query, tl.load(keys + places - EXTRA + extras, extras < EXTRA, 0.0), scales, None
                )
                scores, factor = _scores(query, key, scales, softcap, extra)
            else:
                scores, factor = _scores(query, key, scales, softcap)
            scores = tl.where(seen, scores, -float("inf"))
            shares, largest, total, result = _softmax(scores, factor, largest, total, result)
            value = (key if EXTRA > 0 else tl.load(values + place, written, 0.0)).to(wide)
            result = tl.dot(shares.to(wide), value, result, input_precision="ieee")

        if sinks is not None:  # for a partial result, the merge adds it
            total += tl.where(tl.load(fields + 5) < 0, tl.exp2(tl.load(sinks + head) * LOG2_E - largest), 0.0)
        result *= (1 / tl.maximum(total, 1e-30))[:, None]
        # The minimum is always `item`. The compiler cannot know that, so it computes the rows again here, instead of
        # holding them in registers through the loop.
        token, head = _rows(tokens, tl.minimum(item, tl.load(count, volatile=True)), GROUP, TOKENS, ROWS)
        real = (token >= 0)[:, None] & (dims < DIM)
        offset = tl.load(fields + 5)
        if offset < 0:
            tl.store(out + (token.to(tl.int64) * (KV_HEADS * GROUP) + head)[:, None] * DIM + dims, result, real)
        else:
            partial = (tl.load(starts + token, token >= 0, 0) + offset + piece) * (KV_HEADS * GROUP) + head
            tl.store(results + (partial[:, None] * DIM + dims), result, real)
            tl.store(weights + partial, largest + tl.log2(total), token >= 0)


@triton.jit(do_not_specialize_on_alignment=["count"])
def merge_kernel(
    out: tl.tensor,  # [tokens, HEADS, DIM]
    starts: tl.tensor,  # these five are of a Split
    results: tl.tensor,
    weights: tl.tensor,
    tokens: tl.tensor,
    count: tl.tensor,
    sinks: tl.tensor,  # [HEADS], or None
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    ROWS: tl.constexpr,
    PADDED_DIM: tl.constexpr,
) -> None:
    """The weighted mean of a token's partial results, for ROWS heads. Eight are read at once, to hide the latency."""
    for index in range(tl.program_id(0), tl.load(count), tl.num_programs(0)):
        token = tl.load(tokens + index)
        first, end = tl.load(starts + token), tl.load(starts + token + 1)
        heads, dims = tl.program_id(1) * ROWS + tl.arange(0, ROWS), tl.arange(0, PADDED_DIM)
        largest = tl.full((ROWS,), NOTHING, tl.float32)
        total = tl.zeros((ROWS,), tl.float32)
        merged = tl.zeros((ROWS, PADDED_DIM), tl.float32)
        for start in range(first, end, 8):
            partials = start + tl.arange(0, 8)[None, :]
            real = (partials < end) & (heads[:, None] < HEADS)
            place = partials.to(tl.int64) * HEADS + heads[:, None]
            weight = tl.load(weights + place, real, -float("inf"))
            result = tl.load(results + place[:, :, None] * DIM + dims, real[:, :, None] & (dims < DIM), 0.0)
            previous, largest = largest, tl.maximum(largest, tl.max(weight, 1))
            shares, kept = tl.exp2(weight - largest[:, None]), tl.exp2(previous - largest)
            total = total * kept + tl.sum(shares, 1)
            merged = merged * kept[:, None] + tl.sum(shares[:, :, None] * result, 1)
        if sinks is not None:
            total += tl.exp2(tl.load(sinks + heads, heads < HEADS, 0.0) * LOG2_E - largest)
        target = out + (token.to(tl.int64) * HEADS + heads[:, None]) * DIM + dims
        tl.store(target, merged / total[:, None], (heads[:, None] < HEADS) & (dims < DIM))


def padded_dim(dim: int) -> int:
    return max(int(triton.next_power_of_2(dim)), 16)


def attend(
    gpu: Gpu,
    tensors: tuple[Tensor, Tensor, Tensor, Tensor],  # qkv, out, positions, block tables
    attention: Attention,
    cache: GpuCache,
    launch: Launch,
    split: Split,
) -> None:
    (qkv, out, positions, tables), shape, tile = tensors, split_queries(cache.shape), launch.tile
    gpu.launch(
        attention_kernel,
        (shape.kv_heads, min(launch.programs, 65535)),
        qkv,
        cache.keys[attention.layer],
        cache.values[attention.layer],
        out,
        positions,
        tables,
        launch.items,
        launch.tokens,
        launch.total,
        *split[:3],
        tables.stride(0),
        attention.window or UNBOUNDED,
        1 if attention.causal else UNBOUNDED,
        attention.scale * LOG2_E.value,
        attention.softcap * LOG2_E.value or None,
        attention.sinks,
        KV_HEADS=shape.kv_heads,
        GROUP=shape.heads // shape.kv_heads,
        ALL_HEADS=qkv.shape[1] // shape.head_dim,
        DIM=shape.value_dim,
        EXTRA=shape.head_dim - shape.value_dim,
        PADDED_EXTRA=padded_dim(shape.head_dim - shape.value_dim),
        STRIDE=cache.keys[0].stride(0),
        BLOCK=shape.block_size,
        TOKENS=launch.tokens.shape[1],
        ROWS=tile.rows,
        COLUMNS=tile.columns,
        PADDED_DIM=padded_dim(shape.value_dim),
        UNMASKED=launch.unmasked,
        FP8_QUERIES=launch.fp8_queries,
        WINDOWED=attention.window > 0,
        **tile.options,
    )


def merge(gpu: Gpu, out: Tensor, shape: CacheShape, split: Split, sinks: Tensor | None) -> None:
    each = triton.cdiv(shape.heads, MERGED_HEADS)
    grid = min(len(split.tokens), triton.cdiv(gpu.processors * MERGES_PER_PROCESSOR, each)), each
    sizes = shape.heads, shape.value_dim, MERGED_HEADS, padded_dim(shape.value_dim)
    gpu.launch(merge_kernel, grid, out, *split, sinks, *sizes, maxnreg=REGISTERS)
