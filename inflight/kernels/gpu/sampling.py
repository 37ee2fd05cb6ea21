"""Drawing tokens with no sort. Top-k, top-p and min-p each come to a least weight, and the first two search for it."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from inflight.kernels.gpu.device import Gpu
from inflight.kernels.interface import Draw

ONE = tl.constexpr(0x3F800000)  # the bits of 1.0, the largest weight
PIVOTS = tl.constexpr(8)


@triton.jit
def _weights(
    logits: tl.tensor, ids: tl.tensor, largest: tl.tensor, cold: tl.tensor, least: tl.tensor, SIZE: tl.constexpr
) -> tl.tensor:
    """0 for the tokens that weigh less than `least`, for NaN, and past the vocabulary."""
    weights = tl.exp((tl.load(logits + ids, ids < SIZE, -float("inf")) - largest) * cold)
    return tl.where(weights >= least, weights, 0.0)


@triton.jit
def _chunk_sums(
    logits: tl.tensor,
    largest: tl.tensor,
    cold: tl.tensor,
    least: tl.tensor,
    SIZE: tl.constexpr,
    CHUNK: tl.constexpr,
    CHUNKS: tl.constexpr,
) -> tl.tensor:
    sums = tl.zeros((CHUNKS,), tl.float32)
    for start in range(0, SIZE, CHUNK):
        total = tl.sum(_weights(logits, start + tl.arange(0, CHUNK), largest, cold, least, SIZE))
        sums = tl.where(tl.arange(0, CHUNKS) * CHUNK == start, total, sums)
    return sums


@triton.jit
def _least_weight(
    logits: tl.tensor,
    largest: tl.tensor,
    cold: tl.tensor,
    least: tl.tensor,
    wanted: tl.tensor,
    BY_WEIGHT: tl.constexpr,
    SIZE: tl.constexpr,
    CHUNK: tl.constexpr,
) -> tl.tensor:
    """The greatest weight, from `least` up, such that the tokens that reach it are (or weigh) `wanted` or more.

    Weights are ordered as their bits are. Each pass cuts the range of bits into PIVOTS parts, and also shrinks it to
    the weights that are in it, so the search ends as soon as one is left.
    """
    low = least.to(tl.int32, bitcast=True)
    high = tl.full((), ONE, tl.int32)
    while low < high:
        step = (high - low) // PIVOTS + 1
        pivots = low + tl.arange(0, PIVOTS) * step
        reached = tl.zeros((PIVOTS, CHUNK), tl.float32)
        lightest, heaviest = tl.full((CHUNK,), ONE, tl.int32), tl.zeros((CHUNK,), tl.int32)
        for start in tl.range(0, SIZE, CHUNK, num_stages=3):
            weights = _weights(logits, start + tl.arange(0, CHUNK), largest, cold, least, SIZE)
            bits = weights.to(tl.int32, bitcast=True)
            reached += tl.where(bits[None, :] >= pivots[:, None], weights[None, :] if BY_WEIGHT else 1.0, 0.0)
            lightest = tl.minimum(lightest, tl.where(bits >= low, bits, ONE))
            heaviest = tl.maximum(heaviest, tl.where(bits <= high, bits, 0))
        pivot = tl.max(tl.where((tl.sum(reached, 1) >= wanted) & (pivots <= high), pivots, low))
        low, high = tl.maximum(pivot, tl.min(lightest)), tl.minimum(pivot + step - 1, tl.max(heaviest))
    return low.to(tl.float32, bitcast=True)


@triton.jit
def _first_past(weights: tl.tensor, target: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    """The first index at which the running weight passes `target`, or the last with weight if rounding leaves none."""
    index = tl.arange(0, SIZE)
    last = tl.max(tl.where(weights > 0, index, 0))
    return tl.min(tl.where((weights > 0) & (tl.cumsum(weights, 0) > target), index, last))


@triton.jit(do_not_specialize_on_alignment=["temperatures", "top_ks", "top_ps", "min_ps", "uniforms"])
def sample_kernel(
    all_logits: tl.tensor,  # [rows, SIZE]
    temperatures: tl.tensor,  # these five are of a Draw
    top_ks: tl.tensor,
    top_ps: tl.tensor,
    min_ps: tl.tensor,
    uniforms: tl.tensor,
    out: tl.tensor,  # [rows]
    SIZE: tl.constexpr,
    CHUNK: tl.constexpr,
    CHUNKS: tl.constexpr,
    SEARCH_CHUNK: tl.constexpr,
) -> None:
    """One program a row, making only the passes that its row asks for: one if greedy, two with just a temperature."""
    row = tl.program_id(0)
    logits = all_logits + row.to(tl.int64) * SIZE
    best, best_start = tl.full((CHUNK,), -float("inf"), tl.float32), tl.zeros((CHUNK,), tl.int32)
    for start in range(0, SIZE, CHUNK):
        chunk = tl.load(logits + start + tl.arange(0, CHUNK), start + tl.arange(0, CHUNK) < SIZE, -float("inf"))
        best_start = tl.where(chunk > best, start, best_start)
        best = tl.where(chunk > best, chunk, best)
    largest = tl.max(best)
    token = tl.min(tl.where(best == largest, best_start + tl.arange(0, CHUNK), SIZE - 1))
    temperature = tl.load(temperatures + row)
    if temperature > 0:
        cold, top_k, top_p = 1 / temperature, tl.load(top_ks + row), tl.load(top_ps + row)
        least = tl.zeros((), tl.float32)
        if top_k < SIZE:
            least = _least_weight(logits, largest, cold, least, top_k.to(tl.float32), False, SIZE, SEARCH_CHUNK)
        if top_p < 1:
            wanted = top_p * tl.sum(_chunk_sums(logits, largest, cold, least, SIZE, CHUNK, CHUNKS))
            least = _least_weight(logits, largest, cold, least, wanted, True, SIZE, SEARCH_CHUNK)
        least = tl.maximum(least, tl.load(min_ps + row))
        sums = _chunk_sums(logits, largest, cold, least, SIZE, CHUNK, CHUNKS)
        target = tl.load(uniforms + row) * tl.sum(sums)
        chosen = _first_past(sums, target, CHUNKS)
        target -= tl.sum(tl.where(tl.arange(0, CHUNKS) < chosen, sums, 0.0))
        weights = _weights(logits, chosen * CHUNK + tl.arange(0, CHUNK), largest, cold, least, SIZE)
        token = chosen * CHUNK + _first_past(weights, target, CHUNK)
    tl.store(out + row, token)


def sample(gpu: Gpu, logits: Tensor, draw: Draw) -> Tensor:
    rows, size = logits.shape
    out = logits.new_empty(rows, dtype=torch.int32)
    chunk = min(triton.next_power_of_2(size), 8192)
    chunks = triton.next_power_of_2(triton.cdiv(size, chunk))
    shaping = draw.temperature, draw.top_k, draw.top_p, draw.min_p, draw.uniform
    gpu.launch(sample_kernel, (rows,), logits, *shaping, out, size, chunk, chunks, min(chunk, 2048), num_warps=16)
    return out
