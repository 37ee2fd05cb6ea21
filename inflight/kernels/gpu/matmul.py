"""Matrix products: cuBLAS's, but our own for few tokens and where a row's bits must not depend on the batch."""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn import functional

from inflight.kernels.gpu.device import REGISTERS, Gpu, TileShape
from inflight.kernels.gpu.rows import ScaledRows, activated
from inflight.kernels.gpu.tiles import FEW_TOKENS
from inflight.kernels.interface import Activation, KernelOptions
from inflight.kernels.quantized import Coding


@dataclass(frozen=True)
class GpuMatrix:
    weight: Tensor  # [outputs, inputs]
    scales: Tensor | None  # [1, outputs], float32, if the weight is FP8
    bias: Tensor | None
    activation: Activation | None
    gated: bool
    tile: TileShape | None = None  # of `multiply_few`, if that suits it
    # If `weight` holds codes, laid out as in `codes.py`:
    coding: Coding | None = None
    inputs: int = 0
    group_scales: Tensor | None = None
    zeros: Tensor | None = None
    order: Tensor | None = None  # the input that each column meets, if they are not in order

    def reordered(self, x: Tensor) -> Tensor:
        return x if self.order is None else x.index_select(1, self.order)

    def takes_few(self, x: ScaledRows) -> bool:
        return self.tile is not None and 0 < len(x.values) <= FEW_TOKENS


@triton.jit(do_not_specialize=["tokens"])
def matmul_kernel(
    x: tl.tensor,  # [tokens, inputs]
    x_scales: tl.tensor,  # [tokens], or None
    weight: tl.tensor,  # [outputs, inputs]
    weight_scales: tl.tensor,  # [outputs], or None
    bias: tl.tensor,  # [outputs], or None
    out: tl.tensor,  # [tokens, outputs]
    tokens: tl.tensor,
    outputs: tl.tensor,
    inputs: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """x @ weight.T with one tile shape for any number of tokens, so that every sum has one order."""
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = tl.program_id(1).to(tl.int64) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    depths = tl.arange(0, DEPTH)
    left, right = x + rows * inputs + depths[None, :], weight + columns * inputs + depths[:, None]
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for start in range(0, inputs, DEPTH):
        a = tl.load(left + start, (rows < tokens) & (start + depths[None, :] < inputs), 0.0)
        b = tl.load(right + start, (columns < outputs) & (start + depths[:, None] < inputs), 0.0)
        total = tl.dot(a, b, total, input_precision="ieee")
    if x_scales is not None:
        total *= tl.load(x_scales + rows, rows < tokens) * tl.load(weight_scales + columns, columns < outputs)
    if bias is not None:
        total += tl.load(bias + columns, columns < outputs)
    tl.store(out + rows * outputs + columns, total, (rows < tokens) & (columns < outputs))


def multiply(gpu: Gpu, options: KernelOptions, x: ScaledRows, matrix: GpuMatrix) -> Tensor:
    """[tokens, inputs] -> [tokens, outputs], with the bias."""
    weight, bias, dtype = matrix.weight, matrix.bias, options.dtype
    if not options.batch_invariant:
        if x.scales is None or matrix.scales is None:
            return functional.linear(x.values, weight, bias)
        # With a scale for each row, bfloat16 is the one result type that torch gives on every GPU.
        if dtype == torch.bfloat16 and not gpu.interpreted:
            return torch._scaled_mm(x.values, weight.T, x.scales, matrix.scales, bias, None, dtype, use_fast_accum=True)
    tokens, (outputs, inputs) = len(x.values), weight.shape
    out = weight.new_empty((tokens, outputs), dtype=dtype)
    rows, columns, depth = (32, 64, 16) if weight.itemsize == 4 else (128, 64, 128 // weight.itemsize)
    grid = triton.cdiv(tokens, rows), triton.cdiv(outputs, columns)
    sizes = tokens, outputs, inputs, rows, columns, depth
    gpu.launch(matmul_kernel, grid, *x, weight, matrix.scales, bias, out, *sizes, maxnreg=REGISTERS)
    return out


@triton.jit
def multiply_tile(
    x: tl.tensor,
    x_scales: tl.tensor,
    sources: tl.tensor,  # [tokens of the tile]: their rows in x
    out: tl.tensor,
    targets: tl.tensor,  # and in `out`
    real: tl.tensor,  # and which of them are not padding
    weight: tl.tensor,
    weight_scales: tl.tensor,
    bias: tl.tensor,
    first: tl.tensor,  # the layer's first row in those three
    outputs: tl.tensor,
    inputs: tl.tensor,
    GATED: tl.constexpr,
    KIND: tl.constexpr,
    ROWS: tl.constexpr,
    DEPTH: tl.constexpr,
    WHOLE_ROWS: tl.constexpr,  # ROWS divides `outputs`
    WHOLE_DEPTHS: tl.constexpr,  # DEPTH divides `inputs`
) -> None:
    """Some tokens times this program's ROWS of a layer, with its scales, bias, activation and gate.

    A tensor core takes 64 rows on its left. With fewer tokens the weights go there, so that those need pad only to 16.
    """
    TOKENS: tl.constexpr = sources.shape[0]
    rows, depths, real = (
        first + tile_rows(outputs, GATED, ROWS, WHOLE_ROWS),
        tl.arange(0, DEPTH)[None, :],
        real[:, None],
    )
    weights, tokens = weight + rows.to(tl.int64)[:, None] * inputs + depths, x + sources[:, None] * inputs + depths
    sums = tl.zeros((ROWS, TOKENS) if TOKENS < 64 else (TOKENS, ROWS), tl.float32)
    for start in range(0, inputs, DEPTH):
        if WHOLE_DEPTHS:
            a, b = tl.load(weights + start), tl.load(tokens + start, real, 0.0)
        else:
            inside = start + depths < inputs
            a, b = tl.load(weights + start, inside, 0.0), tl.load(tokens + start, real & inside, 0.0)
        if TOKENS < 64:
            sums = tl.dot(a, tl.trans(b), sums, input_precision="ieee")
        else:
            sums = tl.dot(b, tl.trans(a), sums, input_precision="ieee")
    total = tl.trans(sums) if TOKENS < 64 else sums
    if x_scales is not None:
        total *= tl.load(x_scales + sources[:, None], real, 0.0)
        total *= tl.load(weight_scales + rows)[None, :]
    finish_tile(total, out, targets, real, bias, rows, outputs, GATED, KIND, WHOLE_ROWS)


@triton.jit
def tile_rows(outputs: tl.tensor, GATED: tl.constexpr, ROWS: tl.constexpr, WHOLE_ROWS: tl.constexpr) -> tl.tensor:
    """This program's rows of a layer. Each row of a gate lies beside the row that it gates."""
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    if not WHOLE_ROWS:
        rows %= outputs
    if GATED:
        rows = rows // 2 + rows % 2 * (outputs // 2)
    return rows


@triton.jit
def finish_tile(
    total: tl.tensor,  # [tokens, rows]
    out: tl.tensor,  # the rest are as in `multiply_tile`
    targets: tl.tensor,
    real: tl.tensor,  # [tokens, 1]
    bias: tl.tensor,
    rows: tl.tensor,
    outputs: tl.tensor,
    GATED: tl.constexpr,
    KIND: tl.constexpr,
    WHOLE_ROWS: tl.constexpr,
) -> None:
    if bias is not None:
        total += tl.load(bias + rows)[None, :]
    if GATED:
        gate, up = tl.split(tl.reshape(total, (total.shape[0], total.shape[1] // 2, 2)))
        total = activated(gate, up, KIND)
    elif KIND is not None:
        total = activated(total, None, KIND)
    columns = tl.program_id(0) * total.shape[1] + tl.arange(0, total.shape[1])[None, :]
    width = outputs // 2 if GATED else outputs
    tl.store(out + targets[:, None] * width + columns, total, real if WHOLE_ROWS else real & (columns < width))


@triton.jit(do_not_specialize=["tokens"])
def few_tokens_kernel(
    x: tl.tensor,  # these five are as in `matmul_kernel`
    x_scales: tl.tensor,
    weight: tl.tensor,
    weight_scales: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,  # [tokens, outputs], or half as wide if GATED
    tokens: tl.tensor,
    outputs: tl.tensor,
    inputs: tl.tensor,  # as a constant, it has the loop unrolled until registers spill
    GATED: tl.constexpr,
    KIND: tl.constexpr,  # of activation, or None
    TOKENS: tl.constexpr,
    ROWS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """x @ weight.T with its activation, in the time that reading the weights takes. A program has ROWS of them."""
    token = tl.arange(0, TOKENS)
    multiply_tile(
        x,
        x_scales,
        token,
        out,
        token,
        token < tokens,
        weight,
        weight_scales,
        bias,
        0,
        outputs,
        inputs,
        GATED,
        KIND,
        ROWS,
        DEPTH,
        True,
        True,
    )


def multiply_few(gpu: Gpu, dtype: torch.dtype, x: ScaledRows, matrix: GpuMatrix) -> Tensor:
    """[tokens, inputs] -> [tokens, outputs], with the bias, activation and gate."""
    weight, tile, tokens = matrix.weight, matrix.tile, len(x.values)
    assert tile
    out = weight.new_empty((tokens, len(weight) // (1 + matrix.gated)), dtype=dtype)
    tensors = *x, weight, matrix.scales, matrix.bias, out
    sizes = max(triton.next_power_of_2(tokens), 16), tile.rows, tile.columns // weight.itemsize
    constants = *weight.shape, matrix.gated, matrix.activation, *sizes
    gpu.launch(
        few_tokens_kernel,
        (len(weight) // tile.rows,),
        *tensors,
        tokens,
        *constants,
        num_warps=tile.warps,
        num_stages=tile.stages,
    )
    return out
