"""Products by weights that stay as their codes in memory, and are widened in registers. Activations keep their type.

Inputs come in blocks of 128, and a block in four planes of 32. For 4 bits, a row's block is 32 int16, each with a code
of every plane, so one shift and one mask give a whole plane. For 8 bits it is 128 bytes in order.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from inflight.kernels.gpu.device import REGISTERS, Gpu, TileShape
from inflight.kernels.gpu.fp8 import INTERPRETED
from inflight.kernels.gpu.matmul import GpuMatrix
from inflight.kernels.interface import KernelOptions, Linear
from inflight.kernels.quantized import BITS, LARGEST_GROUP, Coding, Quantized, regular

BLOCK, PLANE = tl.constexpr(LARGEST_GROUP), tl.constexpr(LARGEST_GROUP // 4)
# Tokens by outputs. Timed on an H100 for int4 in groups of 128, at Llama 3.1 8B's shapes.
CODED_TILES = TileShape(16, 64, 4, 4), TileShape(64, 128, 8, 3), TileShape(128, 128, 8, 3)
FLOAT32_TILE = TileShape(16, 32, 8, 1)
INT4_GROUP = 64  # of `--quantization int4`, which so takes 4.5 bits a weight
SHORTEST_RUN = 4  # of blocks that a program sums; fewer would not fill its pipeline
# A code in the low bits of this float's mantissa adds itself to the float.
CARRIERS = {torch.bfloat16: 128, torch.float16: 1024}


def pack_codes(linear: Linear, weight: Quantized, bias: Tensor | None, options: KernelOptions) -> GpuMatrix:
    device, dtype, inputs = options.device, options.dtype, linear.weight.shape[1]
    weight, order = regular(weight, LARGEST_GROUP)
    blocks = weight.codes.to(device).unflatten(1, (-1, LARGEST_GROUP)).transpose(0, 1)
    if BITS[weight.code] == 4:
        planes = blocks.unflatten(2, (4, -1)).unbind(2)
        blocks = torch.stack([planes[0] | planes[1] << 4, planes[2] | planes[3] << 4], dim=3).view(torch.int16)[..., 0]
    # The scales of 8 bits are too small for float16, and bfloat16 would round away what their codes tell apart.
    scales = weight.scales.T.to(device, dtype if BITS[weight.code] == 4 else torch.float32).contiguous()
    zeros = weight.zeros.T.to(device, dtype).contiguous() + CARRIERS.get(dtype, 0) * (weight.code == "int4")
    return GpuMatrix(
        *(blocks.contiguous(), None, bias, linear.activation, linear.gated),
        coding=Coding(weight.code, weight.group_size),
        inputs=inputs,
        group_scales=scales,
        zeros=zeros if weight.code.startswith("int") else None,
        order=None if order is None else order.clamp(min=0).to(device),  # what fills a group meets weights of 0
    )


@triton.jit
def _widened(codes: tl.tensor, PLACE: tl.constexpr, CODE: tl.constexpr, TYPE: tl.constexpr) -> tl.tensor:
    """A plane's levels. Those of int4 are too large by their type's carrier."""
    if CODE == "int8":
        levels = codes.to(tl.float32).to(TYPE)
    elif CODE == "int4" and tl.float32 == TYPE:
        levels = (codes >> 4 * PLACE & 15).to(TYPE)
    elif CODE == "int4":
        CARRIER: tl.constexpr = 0x4300 if tl.bfloat16 == TYPE else 0x6400
        if INTERPRETED:
            bits = codes >> 4 * PLACE & 15 | CARRIER
        else:  # two instructions for two weights
            PTX: tl.constexpr = f"shr.b32 t, $1, {4 * PLACE}; lop3.b32 $0, t, 0x000F000F, {CARRIER * 0x10001}, 0xEA;"
            bits = tl.inline_asm_elementwise("{ .reg .b32 t; " + PTX + " }", "=r,r", [codes], tl.int16, True, 2)
        levels = bits.to(TYPE, bitcast=True)
    # A small float's bits, put in their places in a larger one, give its value over a power of two, subnormal or not.
    elif CODE == "fp8":
        bits = codes.to(tl.uint16)
        levels = ((bits & 127) << 7 | (bits & 128) << 8).to(tl.float16, bitcast=True) * 256.0
    else:
        bits = codes.to(tl.uint16, bitcast=True) >> 4 * PLACE
        levels = (((bits & 7) << 9 | (bits & 8) << 12).to(tl.float16, bitcast=True) * 16384.0).to(TYPE)
    return levels


@triton.jit
def _of_plane(by_group: tl.tensor, start: tl.tensor, outputs: tl.tensor, GROUP: tl.constexpr) -> tl.tensor:
    """The scales or the zeros of the plane that begins at an input."""
    values = tl.load(by_group + start // GROUP * outputs)
    if GROUP < PLANE:
        second = tl.load(by_group + (start // GROUP + 1) * outputs)
        values = tl.where(tl.arange(0, PLANE)[None, :] < GROUP, values, second)
    return values


@triton.jit
def sum_blocks(
    x: tl.tensor,  # [tokens]: where each one's row begins
    real: tl.tensor,  # like x
    codes: tl.tensor,  # [blocks, outputs, 32 or 128]
    scales: tl.tensor,  # [groups, outputs]
    zeros: tl.tensor,  # like scales, or None
    matrix: tl.tensor,  # its place in a stack of these three
    columns: tl.tensor,
    first: tl.tensor,
    end: tl.tensor,
    outputs: tl.tensor,
    inputs: tl.tensor,
    CODE: tl.constexpr,
    GROUP: tl.constexpr,
    WHOLE_BLOCKS: tl.constexpr,  # BLOCK divides `inputs`
) -> tl.tensor:
    """[columns, tokens], over the blocks from `first` to `end`. The weights are on the left, which may be registers."""
    TYPE: tl.constexpr = x.dtype.element_ty
    NIBBLES: tl.constexpr = CODE == "int4" or CODE == "fp4"
    WIDTH: tl.constexpr = PLANE if NIBBLES else BLOCK
    depths, columns, blocks = tl.arange(0, PLANE), columns[:, None], tl.cdiv(inputs, BLOCK)
    codes += (columns + matrix * blocks * outputs).to(tl.int64) * WIDTH + depths[None, :]
    places = columns + matrix * blocks * (BLOCK // GROUP) * outputs
    total = tl.zeros((columns.shape[0], x.shape[0]), tl.float32)
    for block in range(first, end):
        stored = tl.load(codes + block * (outputs * WIDTH))
        for plane in tl.static_range(4):
            start = block * BLOCK + plane * PLANE
            if plane > 0 and not NIBBLES:
                stored = tl.load(codes + block * (outputs * WIDTH) + plane * PLANE)
            if plane * PLANE % GROUP == 0:
                scale = _of_plane(scales + places, start, outputs, GROUP)
                if zeros is not None:
                    zero = _of_plane(zeros + places, start, outputs, GROUP)
            levels = _widened(stored, plane, CODE, TYPE)
            if zeros is not None:
                levels -= zero
            taken = start + depths[:, None]
            rows = tl.load(x[None, :] + taken, real[None, :] if WHOLE_BLOCKS else real[None, :] & (taken < inputs), 0.0)
            total = tl.dot((levels * scale).to(TYPE), rows, total, input_precision="ieee")
    return total


@triton.jit(do_not_specialize=["tokens", "run"])
def coded_kernel(
    x: tl.tensor,  # [tokens, inputs]
    codes: tl.tensor,  # these three are as in `sum_blocks`
    scales: tl.tensor,
    zeros: tl.tensor,
    bias: tl.tensor,  # [outputs], or None
    out: tl.tensor,  # [runs, tokens, outputs]
    tokens: tl.tensor,
    run: tl.tensor,  # the blocks that a program sums
    outputs: tl.tensor,
    inputs: tl.tensor,
    CODE: tl.constexpr,
    GROUP: tl.constexpr,
    WHOLE_BLOCKS: tl.constexpr,
    WHOLE_COLUMNS: tl.constexpr,
    TOKENS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    rows, part = tl.program_id(0).to(tl.int64) * TOKENS + tl.arange(0, TOKENS), tl.program_id(2)
    wanted = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    columns = wanted if WHOLE_COLUMNS else wanted % outputs
    first, end = part * run, tl.minimum((part + 1) * run, tl.cdiv(inputs, BLOCK))
    starts, real = x + rows * inputs, rows < tokens
    total = sum_blocks(
        starts, real, codes, scales, zeros, 0, columns, first, end, outputs, inputs, CODE, GROUP, WHOLE_BLOCKS
    )
    if bias is not None:
        total += tl.load(bias + columns)[:, None] * (part == 0).to(tl.float32)
    target = out + (part * tokens + rows[None, :]) * outputs + wanted[:, None]
    tl.store(target, total, real[None, :] & (wanted[:, None] < outputs))


def coded_tile(tokens: float, options: KernelOptions) -> TileShape:
    if options.dtype == torch.float32:
        return FLOAT32_TILE
    if options.batch_invariant:
        return CODED_TILES[1]
    return next((tile for tile in CODED_TILES if tokens <= tile.rows), CODED_TILES[-1])


def multiply_codes(gpu: Gpu, options: KernelOptions, x: Tensor, matrix: GpuMatrix) -> Tensor:
    """[tokens, inputs] -> [tokens, outputs], with the bias. With too few tiles to fill the GPU, inputs are cut too."""
    assert matrix.coding
    x, (blocks, outputs, _), tile = matrix.reordered(x), matrix.weight.shape, coded_tile(len(x), options)
    grid = triton.cdiv(len(x), tile.rows), triton.cdiv(outputs, tile.columns)
    wanted = gpu.processors * (7 if tile is CODED_TILES[0] else 2) // max(grid[0] * grid[1], 1)
    run = triton.cdiv(blocks, 1 if options.batch_invariant else max(min(wanted, blocks // SHORTEST_RUN), 1))
    out = x.new_empty((triton.cdiv(blocks, run), len(x), outputs))
    gpu.launch(
        coded_kernel,
        (*grid, len(out)),
        *(x, matrix.weight, matrix.group_scales, matrix.zeros, matrix.bias, out, len(x), run),
        *(
            outputs,
            x.shape[1],
            *matrix.coding,
            x.shape[1] % LARGEST_GROUP == 0,
            outputs % tile.columns == 0,
            tile.rows,
            tile.columns,
        ),
        num_warps=tile.warps,
        num_stages=tile.stages,
        maxnreg=REGISTERS,
    )
    return out[0] if len(out) == 1 else out.sum(dim=0)
