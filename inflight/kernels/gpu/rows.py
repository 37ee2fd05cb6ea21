"""Kernels that treat each token's row alone. They are bound by memory, so each reads and writes a row once."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from inflight.kernels import interface
from inflight.kernels.gpu.device import Gpu
from inflight.kernels.gpu.fp8 import FP8, scale_rows
from inflight.kernels.interface import Activation, Norm

CLAMP, SLOPE = tl.constexpr(interface.CLAMP), tl.constexpr(interface.SLOPE)


class ScaledRows(NamedTuple):
    values: Tensor  # [tokens, width]
    scales: Tensor | None  # [tokens, 1], float32, if the values are FP8


@triton.jit
def activated(x: tl.tensor, up: tl.tensor, KIND: tl.constexpr) -> tl.tensor:
    """activation(x), times `up` unless that is None. All are float32."""
    if KIND == "silu":
        x /= 1 + tl.exp(-x)
    elif KIND == "sigmoid":
        x = tl.sigmoid(x)
    elif KIND == "clamped_silu":
        x, up = tl.where(x > CLAMP, CLAMP, x), tl.clamp(up, -CLAMP, CLAMP) + 1
        x *= tl.sigmoid(x * SLOPE)
    elif KIND == "gelu":
        x *= 0.5 + 0.5 * tl.erf(x * 0.7071067811865476)
    else:
        x /= 1 + tl.exp(-1.5957691216057308 * (x + 0.044715 * x * x * x))
    if up is not None:
        x *= up
    return x


@triton.jit
def _store(
    values: tl.tensor, out: tl.tensor, inside: tl.tensor, scales: tl.tensor, rows: tl.tensor, tokens: tl.tensor
) -> None:
    """With `scales`, as FP8: `values` are then whole rows."""
    if scales is not None:
        values, units = scale_rows(values)
        tl.store(scales + rows, units[:, None], rows < tokens)
    tl.store(out, values, inside)


def _empty_rows(x: Tensor, width: int, quantize: bool) -> ScaledRows:
    values = x.new_empty((len(x), width), dtype=FP8 if quantize else x.dtype)
    return ScaledRows(values, x.new_empty((len(x), 1), dtype=torch.float32) if quantize else None)


def _warps(columns: int) -> int:
    return min(max(columns // 1024, 4), 16)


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
    _store(values, out + places, inside, scales, rows, tokens)


def norm_rows(gpu: Gpu, x: Tensor, delta: Tensor | None, norm: Norm | None, quantize: bool) -> ScaledRows:
    tokens, width = x.shape
    out = _empty_rows(x, width, quantize)
    weight, bias, eps = (norm.weight, norm.bias, norm.eps) if norm else (None, None, 0.0)
    columns = triton.next_power_of_2(width)
    rows = max(gpu.elements // columns, 1)
    grid, sizes = (triton.cdiv(tokens, rows),), (width, rows, columns)
    gpu.launch(norm_kernel, grid, x, delta, weight, bias, *out, tokens, eps, *sizes, num_warps=_warps(columns))
    return out


@triton.jit(do_not_specialize=["tokens"])
def activation_kernel(
    x: tl.tensor,  # [tokens, WIDTH], or [tokens, 2 * WIDTH] if GATED
    out: tl.tensor,  # [tokens, WIDTH]
    scales: tl.tensor,  # [tokens], or None unless `out` is FP8
    tokens: tl.tensor,
    WIDTH: tl.constexpr,
    GATED: tl.constexpr,
    KIND: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """activation(x), or activation(gate) * up. Wide rows are cut among programs, unless FP8 needs their largest."""
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    inside = (rows < tokens) & (columns < WIDTH)
    source = x + rows * (2 * WIDTH if GATED else WIDTH) + columns
    up = tl.load(source + WIDTH, inside, 0.0).to(tl.float32) if GATED else None
    values = activated(tl.load(source, inside, 0.0).to(tl.float32), up, KIND)
    _store(tl.where(columns < WIDTH, values, 0.0), out + rows * WIDTH + columns, inside, scales, rows, tokens)


def activate(gpu: Gpu, x: Tensor, kind: Activation, gated: bool, quantize: bool = False) -> ScaledRows:
    tokens, width = x.shape[0], x.shape[1] // (1 + gated)
    out, whole = _empty_rows(x, width, quantize), triton.next_power_of_2(width)
    columns = whole if quantize else min(whole, gpu.elements)
    rows = max(gpu.elements // columns, 1)
    grid, warps = (triton.cdiv(tokens, rows), triton.cdiv(width, columns)), max(_warps(columns), 8)
    gpu.launch(activation_kernel, grid, x, *out, tokens, width, gated, kind, rows, columns, num_warps=warps)
    return out
