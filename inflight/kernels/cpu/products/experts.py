"""What a mixture of experts needs around its products: routing, grouping rows by expert, and the weighted sum.

A token's routes are a row of float32: its experts' numbers, then their weights. A *pair* is a token and one of its
choices. Each pair is multiplied as a dense layer's row is, and a token's pairs are added in the order of its choices,
so no bit depends on the other tokens.
"""

import numpy as np

from inflight.kernels.cpu.primitives.functions import LOG2_E, exp2, sigmoid
from inflight.kernels.cpu.primitives.jit import LANES, helper, inlined
from inflight.kernels.cpu.primitives.jobs import Combining, Grouping, Routing
from inflight.kernels.cpu.primitives.pointers import Pointer, at, pointer
from inflight.kernels.cpu.primitives.rows import load_until, row_max, store_until
from inflight.kernels.cpu.primitives.simd import fma, load, maximum, splat, store, total
from inflight.kernels.cpu.primitives.threads import share

LOWEST_RANK = -1e30  # above minus infinity, which marks what cannot be chosen


@helper
def route_rows(part: int, parts: int, rows: int, job: Routing) -> None:
    experts, choices, bias = job.experts, job.choices, pointer(job.bias, np.float32)
    for row in range(*share(rows, part, parts)):
        logits, routes = (
            at(pointer(job.logits, np.float32), row * experts),
            at(pointer(job.result, np.float32), row * 2 * choices),
        )
        scores = at(pointer(job.room, np.float32), row * 3 * experts)
        ranks, peak, sums = at(scores, experts), row_max(logits, experts), splat(0)
        for index in range(0, experts, LANES):
            values = load_until(logits, index, experts, -np.inf)
            values = sigmoid(values) if job.sigmoid else exp2((values - peak) * LOG2_E)
            store_until(scores, index, experts, values)
            sums += values
        unit = np.float32(1) if job.sigmoid else np.float32(1) / total(sums)
        for index in range(0, experts, LANES):
            ranked = fma(load_until(scores, index, experts), unit, load_until(bias, index, experts))
            store_until(ranks, index, experts, maximum(ranked, LOWEST_RANK))
        if job.kept_groups < job.groups:
            _drop_groups(ranks, at(ranks, experts), job)
        chosen = np.float32(1e-20)
        for choice in range(choices):
            routes[choice] = expert = _take_best(ranks, experts)
            chosen += scores[expert]
        for choice in range(choices):
            expert = int(routes[choice])
            weight = scores[expert] / chosen if job.normalized else scores[expert] * unit
            routes[choices + choice] = weight * pointer(job.scales, np.float32)[expert]


@inlined
def _take_best(ranks: Pointer, count: int) -> int:
    """The first of the highest, which is then struck out."""
    highest, best = row_max(ranks, count), 0
    while ranks[best] < highest:
        best += 1
    ranks[best] = -np.inf
    return best


@inlined
def _drop_groups(ranks: Pointer, group_ranks: Pointer, job: Routing) -> None:
    size = job.experts // job.groups
    for group in range(job.groups):
        first = second = np.float32(-np.inf)
        for index in range(group * size, (group + 1) * size):
            first, second = max(first, ranks[index]), max(second, min(first, ranks[index]))
        group_ranks[group] = first + second
    for _ in range(job.kept_groups):
        _take_best(group_ranks, job.groups)
    for index in range(job.experts):
        if group_ranks[index // size] > -np.inf:
            ranks[index] = -np.inf


@helper
def sort_pairs(rows: int, job: Grouping) -> None:
    """A counting sort by matrix, into the job's `starts` and `order`. The unsorted rows keep the first places."""
    starts, order = pointer(job.starts, np.int32), pointer(job.order, np.int32)
    routes, choices = pointer(job.routes, np.float32), job.choices
    for matrix in range(job.matrices + 1):
        starts[matrix] = 0
    starts[0] = rows * job.sources
    for row in range(rows):
        for choice in range(choices):
            starts[int(routes[row * 2 * choices + choice]) if job.routes else choice] += 1
    for matrix in range(job.matrices):
        starts[matrix + 1] += starts[matrix]
    for row in range(rows - 1, -1, -1):
        for choice in range(choices):
            matrix = int(routes[row * 2 * choices + choice]) if job.routes else choice
            starts[matrix] -= 1
            order[starts[matrix]] = row * choices + choice


@helper
def gather_pairs(part: int, parts: int, rows: int, job: Grouping, words: int) -> None:
    """Copy each pair's prepared row, of so many 32-bit words, to its place in the order."""
    operands, scales = pointer(job.operands, np.float32), pointer(job.scales, np.float32)
    surplus, (first, end) = pointer(job.surplus, np.int32), share(rows * job.choices, part, parts)
    for target in range(rows * job.sources + first, rows * job.sources + end):
        source = pointer(job.order, np.int32)[target] * job.sources // job.choices
        scales[target], surplus[target] = scales[source], surplus[source]
        for index in range(0, words, LANES):
            store(operands, target * words + index, load(operands, source * words + index))


@helper
def combine_rows(part: int, parts: int, rows: int, job: Combining) -> None:
    width, choices = job.width, job.choices
    for row in range(*share(rows, part, parts)):
        outputs = at(pointer(job.x, np.float32), row * choices * width)
        weights = at(pointer(job.routes, np.float32), (2 * row + 1) * choices)
        for index in range(0, width, LANES):
            sums = splat(0)
            for choice in range(choices):
                sums = fma(load_until(at(outputs, choice * width), index, width), weights[choice], sums)
            store_until(at(pointer(job.result, np.float32), row * width), index, width, sums)
