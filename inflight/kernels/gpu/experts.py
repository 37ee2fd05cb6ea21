"""A mixture of experts: routing, products grouped by expert, and the weighted sum. Nothing is read on the host.

A *pair* is a token and one of its choices. Its number, token * choices + choice, is its row in the products' results.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from inflight.kernels.gpu.codes import BLOCK, coded_tile, sum_blocks
from inflight.kernels.gpu.device import REGISTERS, Gpu
from inflight.kernels.gpu.matmul import GpuMatrix, finish_tile, multiply_tile, tile_rows
from inflight.kernels.gpu.rows import ScaledRows
from inflight.kernels.interface import KernelOptions, Router
from inflight.kernels.quantized import require_alike

LOWEST_RANK = tl.constexpr(-1e30)  # above minus infinity, which marks what cannot be chosen
# Pairs, outputs, bytes of inputs, warps and stages. The first two were timed on an H100, at Qwen3-30B-A3B's shapes.
FEW_PAIRS, MANY_PAIRS_90 = (16, 64, 256, 4, 4), (128, 256, 128, 8, 4)
MANY_PAIRS, FLOAT32_PAIRS = (64, 128, 64, 8, 4), (16, 64, 128, 8, 2)


class GpuRoutes(NamedTuple):
    weights: Tensor  # [tokens, choices], float32
    counts: Tensor  # [experts], of the pairs that chose each
    members: Tensor  # [experts, tokens]: those pairs, in any order


@triton.jit(do_not_specialize=["tokens"])
def route_kernel(
    logits: tl.tensor,  # [tokens, EXPERTS]
    bias: tl.tensor,  # these two and the constants are of a Router
    scales: tl.tensor,
    weights: tl.tensor,  # these three are of GpuRoutes; `counts` starts at zero
    counts: tl.tensor,
    members: tl.tensor,
    tokens: tl.tensor,
    EXPERTS: tl.constexpr,
    CHOICES: tl.constexpr,
    SIGMOID: tl.constexpr,
    GROUPS: tl.constexpr,
    KEPT_GROUPS: tl.constexpr,
    NORMALIZED: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """A program holds whole rows in registers. Each pair takes the next place in its expert's list."""
    rows, columns = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None], tl.arange(0, COLUMNS)[None, :]
    real = columns < EXPERTS
    scores = tl.load(logits + rows * EXPERTS + columns, (rows < tokens) & real, -float("inf")).to(tl.float32)
    if SIGMOID:
        scores = tl.sigmoid(scores)
    else:
        scores = tl.exp(scores - tl.max(scores, 1)[:, None])
        scores /= tl.sum(scores, 1)[:, None]
    ranks = scores + tl.load(bias + columns, real, 0.0)
    ranks = tl.where(real, tl.where(ranks > LOWEST_RANK, ranks, LOWEST_RANK), -float("inf"))  # NaN too
    if KEPT_GROUPS < GROUPS:
        group, group_ranks = columns // (EXPERTS // GROUPS), tl.full((ROWS, COLUMNS), -float("inf"), tl.float32)
        for each in range(GROUPS):
            own = tl.where(group == each, ranks, -float("inf"))
            second = tl.max(tl.where(columns == tl.argmax(own, 1)[:, None], -float("inf"), own), 1)
            group_ranks = tl.where(group == each, (tl.max(own, 1) + second)[:, None], group_ranks)
        for _ in range(KEPT_GROUPS):
            best = tl.argmax(group_ranks, 1)[:, None] // (EXPERTS // GROUPS)
            group_ranks = tl.where(group == best, -float("inf"), group_ranks)
        ranks = tl.where(group_ranks == -float("inf"), ranks, -float("inf"))
    pair = tl.full((ROWS, COLUMNS), -1, tl.int32)
    for choice in range(CHOICES):
        taken = columns == tl.argmax(ranks, 1)[:, None]
        pair, ranks = tl.where(taken, rows * CHOICES + choice, pair), tl.where(taken, -float("inf"), ranks)
    if NORMALIZED:
        scores /= tl.sum(tl.where(pair >= 0, scores, 0.0), 1)[:, None] + 1e-20
    chosen, expert = (pair >= 0) & (rows < tokens), tl.broadcast_to(columns, (ROWS, COLUMNS))
    tl.store(weights + pair, scores * tl.load(scales + columns, real, 0.0), chosen)
    place = tl.atomic_add(counts + expert, 1, chosen, sem="relaxed")
    tl.store(members + expert * tokens + place, pair, chosen)


def route(gpu: Gpu, logits: Tensor, router: Router) -> GpuRoutes:
    tokens, experts = logits.shape
    routes = GpuRoutes(
        logits.new_empty((tokens, router.choices), dtype=torch.float32),
        logits.new_zeros(experts, dtype=torch.int32),
        logits.new_empty((experts, tokens), dtype=torch.int32),
    )
    columns = triton.next_power_of_2(experts)
    rows = max(gpu.elements // 16 // columns, 1)  # one warp, so that its many reductions wait for no other
    constants = experts, router.choices, router.sigmoid, router.groups, router.kept_groups, router.normalized
    arguments = logits, router.bias, router.scales, *routes, tokens, *constants, rows, columns
    gpu.launch(route_kernel, (triton.cdiv(tokens, rows),), *arguments, num_warps=1, maxnreg=REGISTERS)
    return routes


def stack(matrices: Sequence[GpuMatrix]) -> GpuMatrix:
    """Each of its tensors but `order` has a first dimension more."""
    require_alike([((each.coding, each.weight.dtype), each.order) for each in matrices])
    fields = [name for name, value in vars(matrices[0]).items() if isinstance(value, Tensor) and name != "order"]
    return replace(matrices[0], **{name: torch.stack([getattr(each, name) for each in matrices]) for name in fields})  # type: ignore[arg-type]


@triton.jit(do_not_specialize=["tokens"])
def grouped_kernel(
    x: tl.tensor,  # [pairs / SHARERS, inputs]
    x_scales: tl.tensor,  # [pairs / SHARERS], or None
    weight: tl.tensor,  # [MATRICES, OUTPUTS, inputs]
    weight_scales: tl.tensor,  # [MATRICES, OUTPUTS], or None
    bias: tl.tensor,  # likewise
    group_scales: tl.tensor,  # with these two, CODE and GROUP, `weight` holds codes as in `sum_blocks`
    zeros: tl.tensor,
    out: tl.tensor,  # [pairs, OUTPUTS], or half as wide if GATED
    counts: tl.tensor,  # these two are of GpuRoutes, or None if each token chooses every matrix
    members: tl.tensor,
    tokens: tl.tensor,
    inputs: tl.tensor,  # not a constant, as in `few_tokens_kernel`
    MATRICES: tl.constexpr,
    OUTPUTS: tl.constexpr,
    SHARERS: tl.constexpr,
    GATED: tl.constexpr,
    KIND: tl.constexpr,
    PAIRS: tl.constexpr,
    ROWS: tl.constexpr,
    DEPTH: tl.constexpr,
    WHOLE_DEPTHS: tl.constexpr,
    PADDED_MATRICES: tl.constexpr,
    CODE: tl.constexpr,
    GROUP: tl.constexpr,
) -> None:
    """A tile is PAIRS of one matrix's. The grid has as many as any routing needs, and those left over do nothing."""
    tile = tl.program_id(1)
    if counts is None:
        matrix, first, count = tile % MATRICES, tile // MATRICES * PAIRS, tokens
    else:
        numbers = tl.arange(0, PADDED_MATRICES)
        sizes = tl.load(counts + numbers, numbers < MATRICES, 0)
        tiles = (sizes + (PAIRS - 1)) // PAIRS
        before = tl.cumsum(tiles, 0) <= tile
        matrix, first = tl.sum(before.to(tl.int32)), (tile - tl.sum(tl.where(before, tiles, 0))) * PAIRS
        count = tl.sum(tl.where(numbers == matrix, sizes, 0))
    if first < count:
        places = first + tl.arange(0, PAIRS)
        real = places < count
        pair = places * MATRICES + matrix if counts is None else tl.load(members + matrix * tokens + places, real, 0)
        sources, targets = (pair // SHARERS).to(tl.int64), pair.to(tl.int64)
        WHOLE: tl.constexpr = OUTPUTS % ROWS == 0
        if CODE is not None:
            rows, lines, end = tile_rows(OUTPUTS, GATED, ROWS, WHOLE), x + sources * inputs, tl.cdiv(inputs, DEPTH)
            sums = sum_blocks(
                lines,
                real,
                weight,
                group_scales,
                zeros,
                matrix,
                rows,
                0,
                end,
                OUTPUTS,
                inputs,
                CODE,
                GROUP,
                WHOLE_DEPTHS,
            )
            rows += matrix * OUTPUTS
            finish_tile(tl.trans(sums), out, targets, real[:, None], bias, rows, OUTPUTS, GATED, KIND, WHOLE)
        else:
            multiply_tile(
                x,
                x_scales,
                sources,
                out,
                targets,
                real,
                weight,
                weight_scales,
                bias,
                matrix * OUTPUTS,
                OUTPUTS,
                inputs,
                GATED,
                KIND,
                ROWS,
                DEPTH,
                WHOLE,
                WHOLE_DEPTHS,
            )


def multiply_groups(
    gpu: Gpu, options: KernelOptions, tokens: int, x: ScaledRows, stack: GpuMatrix, routes: GpuRoutes | None
) -> Tensor:
    """`x` has a row for each token or for each pair."""
    matrices, outputs, inputs = len(stack.weight), stack.weight.shape[-2], x.values.shape[1]
    choices = routes.weights.shape[1] if routes else matrices
    pairs, tile = tokens * choices, MANY_PAIRS_90 if gpu.capability == 90 else MANY_PAIRS
    if stack.coding:
        shape = coded_tile(pairs / matrices, options)
        tile = shape.rows, shape.columns, BLOCK.value * stack.weight.itemsize, shape.warps, shape.stages
    elif options.dtype == torch.float32:
        tile = FLOAT32_PAIRS
    elif pairs <= FEW_PAIRS[0] * matrices and not options.batch_invariant:
        tile = FEW_PAIRS
    rows, columns, depth_bytes, warps, stages = tile
    depth = depth_bytes // stack.weight.itemsize
    out = x.values.new_empty((tokens, choices * outputs // (1 + stack.gated)), dtype=options.dtype)
    tiles = min(pairs, matrices + pairs // rows) if routes else matrices * triton.cdiv(tokens, rows)
    gpu.launch(
        grouped_kernel,
        (triton.cdiv(outputs, columns), tiles),
        *x,
        *(stack.weight, stack.scales, stack.bias, stack.group_scales, stack.zeros, out),
        *(routes[1:] if routes else (None, None)),
        *(tokens, inputs, matrices, outputs, 1 if len(x.values) == pairs else choices, stack.gated, stack.activation),
        *(rows, columns, depth, inputs % depth == 0, triton.next_power_of_2(matrices)),
        *(stack.coding or (None, None)),
        num_warps=warps,
        num_stages=stages,
        maxnreg=REGISTERS,
    )
    return out


@triton.jit(do_not_specialize=["tokens"])
def combine_kernel(
    x: tl.tensor,  # [tokens, CHOICES, WIDTH]
    weights: tl.tensor,  # [tokens, CHOICES]
    out: tl.tensor,  # [tokens, WIDTH]
    tokens: tl.tensor,
    WIDTH: tl.constexpr,
    CHOICES: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """The sum is in the order of the choices, so the order in which pairs were grouped changes no bit."""
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    inside, total = (rows < tokens) & (columns < WIDTH), tl.zeros((ROWS, COLUMNS), tl.float32)
    for choice in tl.static_range(CHOICES):
        pair = rows * CHOICES + choice
        total += tl.load(x + pair * WIDTH + columns, inside, 0.0) * tl.load(weights + pair, rows < tokens, 0.0)
    tl.store(out + rows * WIDTH + columns, total, inside)


def combine(gpu: Gpu, x: Tensor, routes: GpuRoutes) -> Tensor:
    tokens, choices = routes.weights.shape
    width = x.shape[1] // choices
    out, columns = x.new_empty((tokens, width)), min(triton.next_power_of_2(width), gpu.elements // 2)
    rows = gpu.elements // 2 // columns
    grid = triton.cdiv(tokens, rows), triton.cdiv(width, columns)
    gpu.launch(combine_kernel, grid, x, routes.weights, out, tokens, width, choices, rows, columns, maxnreg=REGISTERS)
    return out
