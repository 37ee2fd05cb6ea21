"""Sampling without a sort: each cutoff is found by bisection, on a list of candidates that shrinks as it goes."""

import numpy as np
from numpy.typing import NDArray

from inflight.kernels.cpu.primitives.functions import LOG2_E, SMALLEST_POWER, exp2
from inflight.kernels.cpu.primitives.jit import LANES, ceil_div, helper, inlined, kernel
from inflight.kernels.cpu.primitives.pointers import Pointer, at, on_stack, pointer, start_of
from inflight.kernels.cpu.primitives.rows import load_until, row_max, store_until
from inflight.kernels.cpu.primitives.simd import if_at_least, largest, maximum, splat, total
from inflight.kernels.cpu.primitives.threads import Mailboxes, in_parallel, share

Floats = NDArray[np.float32]
Ints = NDArray[np.int32]
Draws = tuple[Floats, Ints, Floats, Floats, Floats]  # the fields of a `Draw`
LIGHTEST = np.float32(2.0 ** (SMALLEST_POWER - 1))  # below every weight but zero
SHRINKAGE = 8  # the list is compacted when that makes it this many times shorter
RUN = 256  # weights summed at a time, in the search for the one drawn


@kernel
def sample_rows(mailboxes: Mailboxes, logits: Floats, draw: Draws, weights: Floats, ids: Ints, chosen: Ints) -> None:
    """`weights` and `ids` are scratch: [threads, vocabulary]."""
    in_parallel(
        start_of(mailboxes),
        _sample_share,
        min(len(mailboxes), len(logits)),
        (logits, draw, start_of(weights), start_of(ids), chosen),
    )


@helper
def _sample_share(
    part: int, parts: int, logits: Floats, draw: Draws, weights: Pointer, ids: Pointer, chosen: Ints
) -> None:
    temperature, top_k, top_p, min_p, uniform = draw
    rows, size = logits.shape
    weights, ids = at(weights, part * size), at(ids, part * size)
    for row in range(*share(rows, part, parts)):
        values = at(start_of(logits), row * size)
        if temperature[row] == 0:
            chosen[row] = _first_largest(values, size)
        else:
            count = _list_candidates(values, size, top_k[row], weights, ids)
            _weigh(weights, count, temperature[row])
            chosen[row] = _choose(weights, ids, count, top_k[row], top_p[row], min_p[row], uniform[row])


@helper
def _first_largest(logits: Pointer, size: int) -> int:
    peak = row_max(logits, size)
    for start in range(0, size, LANES):
        if largest(if_at_least(load_until(logits, start, size, -np.inf), peak, 1, 0)):
            for token in range(start, min(start + LANES, size)):
                if logits[token] == peak:
                    return token
    return 0


@helper
def _list_candidates(logits: Pointer, size: int, top_k: int, listed: Pointer, ids: Pointer) -> int:
    """Copy out logits that include the `top_k` largest, and return how many."""
    groups = ceil_div(top_k, LANES) * LANES
    if groups * SHRINKAGE > size:
        for token in range(size):
            listed[token], ids[token] = logits[token], token
        return size
    # Each of `top_k` groups or more has a logit as large as the least of their maxima.
    negated = splat(-np.inf)
    for first in range(0, groups, LANES):
        maxima = splat(-np.inf)
        for index in range(first, size, groups):
            maxima = maximum(load_until(logits, index, size, -np.inf), maxima)
        negated = maximum(0 - maxima, negated)
    return _compact(logits, listed, ids, size, -largest(negated), False)  # type: ignore[no-any-return]


@helper
def _weigh(logits: Pointer, size: int, temperature: float) -> None:
    """In place."""
    peak, sharpness = row_max(logits, size), min(LOG2_E / temperature, 1e30)
    for index in range(0, size, LANES):
        store_until(logits, index, size, exp2((load_until(logits, index, size) - peak) * sharpness))


@helper
def _choose(weights: Pointer, ids: Pointer, size: int, top_k: int, top_p: float, min_p: float, uniform: float) -> int:
    cutoff = LIGHTEST
    if top_k < size:
        cutoff, size = _raise_cutoff(weights, ids, size, cutoff, top_k, 0.0)
    if top_p < 1:
        cutoff, size = _raise_cutoff(weights, ids, size, cutoff, 1, float(top_p) * _measure(weights, size, cutoff)[1])
    cutoff = max(cutoff, np.float32(min_p))
    left = 0.0
    for start in range(0, size, RUN):
        left += _measure(at(weights, start), min(RUN, size - start), cutoff)[1]
    left, chosen = left * uniform, 0
    for start in range(0, size, RUN):
        mass = _measure(at(weights, start), min(RUN, size - start), cutoff)[1]
        if mass > left:
            # Rounding may leave this sum short of the target. The run's last candidate is then chosen.
            for index in range(start, min(start + RUN, size)):
                if weights[index] >= cutoff and left >= 0:
                    left, chosen = left - weights[index], ids[index]
            break
        left -= mass
    return chosen


@helper
def _raise_cutoff(
    weights: Pointer, ids: Pointer, size: int, cutoff: float, count: int, mass: float
) -> tuple[float, int]:
    """The highest cutoff that keeps `count` candidates and `mass` of weight, and the list's new size."""
    # Positive floats are ordered as their bits are, so bisecting the bits ends on an exact weight.
    pivot = on_stack(1, np.float32)
    bits = pointer(pivot, np.int32)
    pivot[0] = 2
    high = bits[0]
    pivot[0] = cutoff
    low = bits[0]
    while high - low > 1:
        bits[0] = (low + high) // 2
        kept, kept_mass = _measure(weights, size, pivot[0])
        if kept < count or kept_mass < mass:
            high = bits[0]
            continue
        low, cutoff = bits[0], pivot[0]
        if kept * SHRINKAGE < size:
            size = _compact(weights, weights, ids, size, cutoff, True)
    return cutoff, size


@inlined
def _measure(weights: Pointer, size: int, cutoff: float) -> tuple[float, float]:
    """How many candidates weigh `cutoff` or more, and their total weight."""
    count = mass = splat(0)
    for index in range(0, size, LANES):
        values = load_until(weights, index, size)
        count += if_at_least(values, cutoff, 1, 0)
        mass += if_at_least(values, cutoff, values, 0)
    return total(count), total(mass)


@inlined
def _compact(given: Pointer, weights: Pointer, ids: Pointer, size: int, cutoff: float, has_ids: bool) -> int:
    kept = 0
    for start in range(0, size, LANES):
        if largest(if_at_least(load_until(given, start, size), cutoff, 1, 0)):
            for index in range(start, min(start + LANES, size)):
                weight = given[index]
                weights[kept], ids[kept] = weight, ids[index] if has_ids else index
                kept += weight >= cutoff
    return kept
