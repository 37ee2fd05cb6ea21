"""Weights in the layout and the integers that `panel.py` multiplies."""

import math
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from inflight.kernels.cpu.primitives.functions import ACTIVATION_CODES
from inflight.kernels.cpu.primitives.jit import CROSSED, LANES
from inflight.kernels.cpu.primitives.jobs import MatrixJob
from inflight.kernels.cpu.primitives.memory import Arena
from inflight.kernels.cpu.primitives.rows import WEIGHT_LENGTH
from inflight.kernels.cpu.primitives.simd import BYTE_OFFSET
from inflight.kernels.cpu.primitives.threads import Team
from inflight.kernels.cpu.primitives.tile import COLUMNS, VECTORS
from inflight.kernels.cpu.products.arithmetic import Arithmetic
from inflight.kernels.cpu.products.operands import ROTATION, padded, rotate
from inflight.kernels.cpu.products.panel import TEN_BITS
from inflight.kernels.interface import Linear
from inflight.kernels.quantized import dequantized

CHUNK_ELEMENTS = 1 << 18  # converted at a time, so that the float32 copy stays in the processor's cache


@dataclass(frozen=True)
class PackedMatrix:
    panels: NDArray[Any]  # [panels, words, VECTORS, LANES, elements a word], or [panels, groups] of TEN_BITS
    factors: NDArray[np.float32]
    job: MatrixJob


def pack(linear: Linear, arithmetic: Arithmetic, arena: Arena, team: Team) -> PackedMatrix:
    """Integers have a scale for each row."""
    operand_type, stored_type, limit, _ = arithmetic
    weight = dequantized(linear.weight)
    parts = 2 if linear.gated else 1
    outputs, inputs = len(weight) // parts, weight.shape[1]
    columns = COLUMNS // parts  # of each part in a panel
    width = padded(inputs)
    count, per_word = -(-outputs // columns), 4 // np.dtype(operand_type).itemsize
    layout = width // per_word, VECTORS, LANES, per_word
    panels = arena.empty((count, width * VECTORS // 8) if stored_type == TEN_BITS else (count, *layout), stored_type)
    factors = arena.empty((count, 3, COLUMNS), np.float32)
    factors[:] = [[1], [0], [0]]

    def in_panels(rows: Tensor, chosen: slice, width: int) -> Tensor:
        """A copy, padded with zeros: [panels, COLUMNS, width]."""
        chunk = rows.reshape(parts, outputs, -1)[:, chosen.start * columns : chosen.stop * columns]
        chunk = functional.pad(chunk.detach(), (0, width - chunk.shape[2], 0, -chunk.shape[1] % columns))
        return chunk.reshape(parts, -1, columns, width).transpose(0, 1).reshape(-1, COLUMNS, width).float().contiguous()

    def convert(chosen: slice) -> None:
        with team.sole_threads():
            chunk = in_panels(weight, chosen, width)
            if stored_type != np.float32:
                rotate(chunk.numpy())
                factors[chosen, 0] = _round(chunk, limit) / ROTATION
                chunk = chunk.to(torch.int16 if per_word == 2 else torch.int8)
            factors[chosen, 2].view(np.int32)[:] = _surplus(chunk.numpy())
            words = chunk.view(torch.int32).transpose(1, 2).contiguous()  # moving whole words makes this quick
            _store(panels[chosen], words.view(chunk.dtype).numpy().reshape(-1, *layout))

    stride = max(1, CHUNK_ELEMENTS // (COLUMNS * inputs))
    with ThreadPoolExecutor(team.size) as pool:
        list(pool.map(convert, (slice(first, first + stride) for first in range(0, count, stride))))
    if linear.bias is not None:
        factors[:, 1] = in_panels(linear.bias, slice(0, count), 1)[..., 0]
    sizes = inputs, outputs, ACTIVATION_CODES[linear.activation], linear.gated
    return PackedMatrix(
        panels, factors, MatrixJob(panels.ctypes.data, count, panels[0].nbytes, factors.ctypes.data, *sizes)
    )


def _round(rows: Tensor, limit: int) -> NDArray[np.float32]:
    """In place, to the finest steps at which each row keeps within `limit` and WEIGHT_LENGTH. Returns the steps."""
    by_length = torch.linalg.vector_norm(rows, dim=-1) / (WEIGHT_LENGTH - math.sqrt(rows.shape[-1]) / 2)
    scales = torch.maximum(by_length, rows.abs().amax(dim=-1) / limit).clamp_min(1e-20)
    rows.div_(scales[..., None]).round_()
    return scales.numpy()


def _surplus(rows: NDArray[Any]) -> Any:
    if rows.dtype == np.int8:
        return BYTE_OFFSET * rows.sum(axis=-1, dtype=np.int32)
    if rows.dtype == np.int16 and CROSSED:
        return sum(np.einsum("prk,prk->pr", rows[..., i::4], rows[..., i + 2 :: 4], dtype=np.int32) for i in (0, 1))
    return 0


def _store(panels: NDArray[Any], values: NDArray[Any]) -> None:
    if panels.dtype != TEN_BITS:
        panels[:] = values
        return
    high, low = np.moveaxis(values.reshape(*panels.shape, 2, 2, LANES, 2), 2, 0)
    panels["words"] = high << 6 | low >> 4 & 63
    panels["tails"] = low[:, :, 0] & 15 | low[:, :, 1] << 4
