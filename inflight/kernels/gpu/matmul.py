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


@dataclass(frozen=True)
class GpuMatrix:
    weight: Tensor  # [outputs, inputs]
    scales: Tensor | None  # [1, outputs], float32, if the weight is FP8
    bias: Tensor | None
    activation: Activation | None
    gated: bool
    tile: TileShape | None = None  # of `multiply_few`, if that suits it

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
    """x @ weight.T with its activation, in the time that reading the weights takes. A program has ROWS of them.

    The weights are the left operand, of which a tensor core takes 64 rows, so that the tokens need pad only to 16.
    """
    token, depths = tl.arange(0, TOKENS)[:, None], tl.arange(0, DEPTH)[None, :]
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    if GATED:  # each row of the gate lies beside the row that it gates
        rows = rows // 2 + rows % 2 * (outputs // 2)
    left, right = weight + rows.to(tl.int64)[:, None] * inputs + depths, x + token * inputs + depths
    turned = tl.zeros((ROWS, TOKENS), tl.float32)
    for start in range(0, inputs, DEPTH):
        turned = tl.dot(tl.load(left + start), tl.trans(tl.load(right + start, token < tokens, 0.0)), turned)
    total = tl.trans(turned)
    if x_scales is not None:
        total *= tl.load(x_scales + token, token < tokens, 0.0) * tl.load(weight_scales + rows)[None, :]
    if bias is not None:
        total += tl.load(bias + rows)[None, :]
    if GATED:
        gate, up = tl.split(tl.reshape(total, (TOKENS, ROWS // 2, 2)))
        total = activated(gate, up, KIND)
    elif KIND is not None:
        total = activated(total, None, KIND)
    columns = tl.program_id(0) * total.shape[1] + tl.arange(0, total.shape[1])[None, :]
    tl.store(out + token * (outputs // 2 if GATED else outputs) + columns, total, token < tokens)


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
