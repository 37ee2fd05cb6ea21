"""Drawing tokens with no sort. Top-k, top-p and min-p each come to a least weight, and the first two search for it.

They search a row's candidates, which are in registers: the two heaviest tokens of each lane. Real distributions are so
peaked that these nearly always hold every token that is kept. If they do not, the search goes on over the whole row.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from inflight.kernels.gpu.device import Gpu
from inflight.kernels.interface import Draw

ONE = tl.constexpr(0x3F800000)  # the bits of 1.0, the largest weight
PIVOTS = tl.constexpr(8)


class SampledRow(NamedTuple):
    logits: tl.tensor
    largest: tl.tensor
    cold: tl.tensor  # 1 / temperature


class Candidates(NamedTuple):
    first: tl.tensor  # [LANES], the heaviest weight of each lane
    second: tl.tensor
    first_start: tl.tensor  # [LANES], that token's id, less its lane
    second_start: tl.tensor
    third: tl.tensor  # the heaviest weight of all other tokens


@triton.jit
def _weights(row: SampledRow, ids: tl.tensor, least: tl.tensor, size: tl.tensor) -> tl.tensor:
    """0 for the tokens that weigh less than `least`, for NaN, and past the vocabulary."""
    weights = tl.exp((tl.load(row.logits + ids, ids < size, -float("inf")) - row.largest) * row.cold)
    return tl.where(weights >= least, weights, 0.0)


@triton.jit
def _candidates(row: SampledRow, size: tl.tensor, LANES: tl.constexpr) -> tuple[Candidates, tl.tensor]:
    """The candidates, and the weight of the whole row."""
    zeros = tl.zeros((LANES,), tl.float32)
    first, second, third, total = zeros, zeros, zeros, zeros
    first_start, second_start = zeros.to(tl.int32), zeros.to(tl.int32)
    for start in tl.range(0, size, LANES, num_stages=3):
        weights = _weights(row, start + tl.arange(0, LANES), 0.0, size)
        total += weights
        second_start = tl.where(weights > first, first_start, tl.where(weights > second, start, second_start))
        first_start = tl.where(weights > first, start, first_start)
        third = tl.maximum(third, tl.minimum(second, weights))
        second = tl.maximum(second, tl.minimum(first, weights))
        first = tl.maximum(first, weights)
    return Candidates(first, second, first_start, second_start, tl.max(third)), tl.sum(total)


@triton.jit
def _chunk_sums(
    row: SampledRow,
    candidates: Candidates,
    least: tl.tensor,
    size: tl.tensor,
    CHUNK: tl.constexpr,
    CHUNKS: tl.constexpr,
) -> tl.tensor:
    """Each chunk's weight, of the tokens that reach `least`. `candidates` may be None."""
    sums = tl.zeros((CHUNKS,), tl.float32)
    for start in range(0, size, CHUNK):
        if candidates is None:
            total = tl.sum(_weights(row, start + tl.arange(0, CHUNK), least, size))
        else:
            first, second, first_start, second_start, _ = candidates
            kept = tl.where((first >= least) & (first_start // CHUNK * CHUNK == start), first, 0.0)
            total = tl.sum(kept + tl.where((second >= least) & (second_start // CHUNK * CHUNK == start), second, 0.0))
        sums = tl.where(tl.arange(0, CHUNKS) * CHUNK == start, total, sums)
    return sums


@triton.jit
def _search(
    row: SampledRow,
    candidates: Candidates,  # or None, to search the whole row
    least: tl.tensor,
    most: tl.tensor,
    wanted: tl.tensor,
    BY_WEIGHT: tl.constexpr,
    size: tl.tensor,
    LANES: tl.constexpr,
) -> tl.tensor:
    """The greatest weight, from `least` to `most`, such that the tokens that reach it are (or weigh) `wanted` or more.

    Weights are ordered as their bits are. Each pass cuts the range of bits into PIVOTS parts, and also shrinks it to
    the weights that are in it, so the search ends as soon as one is left.
    """
    low, high = least.to(tl.int32, bitcast=True), most.to(tl.int32, bitcast=True)
    while low < high:
        step = (high - low) // PIVOTS + 1
        pivots = low + tl.arange(0, PIVOTS) * step
        reached = tl.zeros((PIVOTS, LANES), tl.float32)
        lightest, heaviest = tl.full((LANES,), ONE, tl.int32), tl.zeros((LANES,), tl.int32)
        for start in tl.range(0, size if candidates is None else 2 * LANES, LANES, num_stages=3):
            if candidates is None:
                weights = _weights(row, start + tl.arange(0, LANES), 0.0, size)
            else:
                weights = tl.where(start == 0, candidates.first, candidates.second)
            bits = weights.to(tl.int32, bitcast=True)
            reached += tl.where(bits[None, :] >= pivots[:, None], weights[None, :] if BY_WEIGHT else 1.0, 0.0)
            lightest = tl.minimum(lightest, tl.where(bits >= low, bits, ONE))
            heaviest = tl.maximum(heaviest, tl.where(bits <= high, bits, 0))
        pivot = tl.max(tl.where((tl.sum(reached, 1) >= wanted) & (pivots <= high), pivots, -1))
        # If not even `low` is reached, the search ends there.
        low = tl.where(pivot < 0, low, tl.maximum(pivot, tl.min(lightest)))
        high = tl.where(pivot < 0, low, tl.minimum(pivot + step - 1, tl.max(heaviest)))
    return low.to(tl.float32, bitcast=True)


@triton.jit
def _least_weight(
    row: SampledRow,
    candidates: Candidates,
    least: tl.tensor,
    wanted: tl.tensor,
    BY_WEIGHT: tl.constexpr,
    size: tl.tensor,
    LANES: tl.constexpr,
) -> tl.tensor:
    """The candidates' answer is exact if it is above the heaviest other token. If not, the answer lies between them."""
    least = _search(row, candidates, least, tl.full((), 1, tl.float32), wanted, BY_WEIGHT, size, LANES)
    return _search(row, None, least, candidates.third, wanted, BY_WEIGHT, size, LANES)


@triton.jit
def _kept_sums(
    row: SampledRow,
    candidates: Candidates,
    least: tl.tensor,
    size: tl.tensor,
    CHUNK: tl.constexpr,
    CHUNKS: tl.constexpr,
) -> tl.tensor:
    if least > candidates.third:
        sums = _chunk_sums(row, candidates, least, size, CHUNK, CHUNKS)
    else:
        sums = _chunk_sums(row, None, least, size, CHUNK, CHUNKS)
    return sums


@triton.jit
def _first_past(weights: tl.tensor, target: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    """The first index at which the running weight passes `target`, or the last with weight if rounding leaves none."""
    index = tl.arange(0, SIZE)
    last = tl.max(tl.where(weights > 0, index, 0))
    return tl.min(tl.where((weights > 0) & (tl.cumsum(weights, 0) > target), index, last))


@triton.jit(do_not_specialize_on_alignment=["temperatures", "top_ks", "top_ps", "min_ps", "uniforms"])
def sample_kernel(
    all_logits: tl.tensor,  # [rows, size]
    temperatures: tl.tensor,  # these five are of a Draw
    top_ks: tl.tensor,
    top_ps: tl.tensor,
    min_ps: tl.tensor,
    uniforms: tl.tensor,
    out: tl.tensor,  # [rows]
    size: tl.tensor,
    CHUNK: tl.constexpr,
    CHUNKS: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    """One program a row, making only the passes that its row asks for: one if greedy, and nearly always two if not."""
    index = tl.program_id(0)
    logits = all_logits + index.to(tl.int64) * size
    best, best_start = tl.full((CHUNK,), -float("inf"), tl.float32), tl.zeros((CHUNK,), tl.int32)
    for start in range(0, size, CHUNK):
        chunk = tl.load(logits + start + tl.arange(0, CHUNK), start + tl.arange(0, CHUNK) < size, -float("inf"))
        best_start = tl.where(chunk > best, start, best_start)
        best = tl.where(chunk > best, chunk, best)
    largest = tl.max(best)
    token = tl.min(tl.where(best == largest, best_start + tl.arange(0, CHUNK), size - 1))
    temperature = tl.load(temperatures + index)
    if temperature > 0:
        row, least = SampledRow(logits, largest, 1 / temperature), tl.load(min_ps + index)
        top_k, top_p = tl.load(top_ks + index), tl.load(top_ps + index)
        if (top_k < size) | (top_p < 1):
            candidates, total = _candidates(row, size, LANES)
            bound = tl.zeros((), tl.float32)
            if top_k < size:
                bound = _least_weight(row, candidates, bound, top_k.to(tl.float32), False, size, LANES)
            if top_p < 1:
                if top_k < size:
                    total = tl.sum(_kept_sums(row, candidates, bound, size, CHUNK, CHUNKS))
                bound = _least_weight(row, candidates, bound, top_p * total, True, size, LANES)
            least = tl.maximum(least, bound)
            sums = _kept_sums(row, candidates, least, size, CHUNK, CHUNKS)
        else:
            sums = _chunk_sums(row, None, least, size, CHUNK, CHUNKS)
        target = tl.load(uniforms + index) * tl.sum(sums)
        chosen = _first_past(sums, target, CHUNKS)
        target -= tl.sum(tl.where(tl.arange(0, CHUNKS) < chosen, sums, 0.0))
        weights = _weights(row, chosen * CHUNK + tl.arange(0, CHUNK), least, size)
        token = chosen * CHUNK + _first_past(weights, target, CHUNK)
    tl.store(out + index, token)


def sample(gpu: Gpu, logits: Tensor, draw: Draw) -> Tensor:
    rows, size = logits.shape
    out = logits.new_empty(rows, dtype=torch.int32)
    chunk = min(triton.next_power_of_2(size), 4096 if size % 16 else 8192)  # unaligned loads take more registers
    chunks = triton.next_power_of_2(triton.cdiv(size, chunk))
    shaping = draw.temperature, draw.top_k, draw.top_p, draw.min_p, draw.uniform
    gpu.launch(sample_kernel, (rows,), logits, *shaping, out, size, chunk, chunks, min(chunk, 2048), num_warps=16)
    return out
