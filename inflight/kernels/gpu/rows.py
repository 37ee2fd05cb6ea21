"""Kernels that treat each token's row alone. They are bound by memory, so each reads and writes a row once."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from inflight.kernels.gpu.device import Gpu
from inflight.kernels.gpu.fp8 import FP8, LARGEST, saturate
from inflight.kernels.interface import Activation, Norm


class ScaledRows(NamedTuple):
    values: Tensor  # [tokens, width]
    scales: Tensor | None  # [tokens, 1], float32, if the values are FP8


@triton.jit(do_not_specialize=["tokens"])
def norm_kernel(
    x: tl.tensor,  # [tokens, WIDTH]
    delta: tl.tensor,  # like x, or None
    weight: tl.tensor,  # [WIDTH], or None for no norm
    bias: tl.tensor,  # [WIDTH], or None for an RMS norm
    out: tl.tensor,  # like x
    scales: tl.tensor,  # [tokens], or None unless `out` is FP8
    tokens: tl.tensor,
    eps: tl.tensor,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Add `delta` to x in place, norm the sum, and quantize that. A program holds whole rows in registers."""
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = tl.arange(0, COLUMNS)[None, :]
    places, inside = rows * WIDTH + columns, (rows < tokens) & (columns < WIDTH)
    values = tl.load(x + places, inside, 0.0)
    if delta is not None:
        values += tl.load(delta + places, inside, 0.0)
        tl.store(x + places, values, inside)
    values = values.to(tl.float32)
    if bias is not None:
        values = tl.where(inside, values - tl.sum(values, 1)[:, None] / WIDTH, 0.0)
    if weight is not None:
        values *= tl.rsqrt(tl.sum(values * values, 1)[:, None] / WIDTH + eps)
        values *= tl.load(weight + columns, columns < WIDTH, 0.0)
    if bias is not None:
        values += tl.load(bias + columns, columns < WIDTH, 0.0)
    if scales is not None:
        scale = tl.maximum(tl.max(tl.abs(values), 1)[:, None], 1e-12) / LARGEST
        tl.store(scales + rows, scale, rows < tokens)
        values = saturate(values * (1 / scale))
    tl.store(out + places, values, inside)


def norm_rows(gpu: Gpu, x: Tensor, delta: Tensor | None, norm: Norm | None, quantize: bool) -> ScaledRows:
    tokens, width = x.shape
    out = torch.empty_like(x, dtype=FP8 if quantize else x.dtype)
    scales = x.new_empty((tokens, 1), dtype=torch.float32) if quantize else None
    weight, bias, eps = (norm.weight, norm.bias, norm.eps) if norm else (None, None, 0.0)
    columns = triton.next_power_of_2(width)
    rows = max(gpu.elements // columns, 1)
    warps = min(max(columns // 1024, 4), 16)
    grid = (triton.cdiv(tokens, rows),)
    gpu.launch(
        norm_kernel, grid, x, delta, weight, bias, out, scales, tokens, eps, width, rows, columns, num_warps=warps
    )
    return ScaledRows(out, scales)


@triton.jit(do_not_specialize=["tokens"])
def activation_kernel(
    x: tl.tensor,  # [tokens, WIDTH], or [tokens, 2 * WIDTH] if GATED
    out: tl.tensor,  # [tokens, WIDTH]
    tokens: tl.tensor,
    WIDTH: tl.constexpr,
    GATED: tl.constexpr,
    KIND: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """activation(x), or activation(gate) * up. Wide rows are cut, so that one token still occupies several programs."""
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    inside = (rows < tokens) & (columns < WIDTH)
    source = x + rows * (2 * WIDTH if GATED else WIDTH) + columns
    values = tl.load(source, inside).to(tl.float32)
    if KIND == "silu":
        values /= 1 + tl.exp(-values)
    elif KIND == "sigmoid":
        values = tl.sigmoid(values)
    elif KIND == "gelu":
        values *= 0.5 + 0.5 * tl.erf(values * 0.7071067811865476)
    else:
        values /= 1 + tl.exp(-1.5957691216057308 * (values + 0.044715 * values * values * values))
    if GATED:
        values *= tl.load(source + WIDTH, inside).to(tl.float32)
    tl.store(out + rows * WIDTH + columns, values, inside)


def activate(gpu: Gpu, x: Tensor, kind: Activation, gated: bool) -> Tensor:
    tokens, width = x.shape[0], x.shape[1] // (1 + gated)
    out = x.new_empty((tokens, width))
    columns = min(triton.next_power_of_2(width), gpu.elements)
    rows = gpu.elements // columns
    grid = triton.cdiv(tokens, rows), triton.cdiv(width, columns)
    gpu.launch(activation_kernel, grid, x, out, tokens, width, gated, kind, rows, columns, num_warps=8)
    return out
