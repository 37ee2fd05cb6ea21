"""Weights in the layout and the integers that `panel.py` and `codes.py` multiply."""

import math
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, NamedTuple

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
from inflight.kernels.cpu.primitives.tile import COLUMNS
from inflight.kernels.cpu.products.arithmetic import WIDEST, Arithmetic
from inflight.kernels.cpu.products.codes import UNITS, first_tile
from inflight.kernels.cpu.products.operands import ROTATION, rotate
from inflight.kernels.cpu.products.panel import TEN_BITS
from inflight.kernels.interface import Linear
from inflight.kernels.quantized import BITS, Quantized, dequantized, regular, round_to_int4

INT4_GROUP = 32  # with 64, SmolLM2-1.7B errs as much as in OpenVINO's int4, and saves only 7% of its memory
CHUNK_ELEMENTS = 1 << 18  # converted at a time, so that the float32 copy stays in the processor's cache


@dataclass(frozen=True)
class PackedMatrix:
    panels: NDArray[np.uint8]  # [panels, bytes], as `panel.py` or `codes.py` reads them
    factors: NDArray[np.float32]
    order: Tensor | None
    job: MatrixJob


class Panels(NamedTuple):
    """Some panels, with a row for each of their columns."""

    stored: NDArray[Any]
    steps: Any  # what one unit of each row's integers stands for
    surplus: Any


def pack(linear: Linear, arithmetic: Arithmetic, arena: Arena, team: Team) -> PackedMatrix:
    """Integers have a scale for each row."""
    weight, order, byte_rows = linear.weight, None, arithmetic.operands == np.uint8
    parts = 2 if linear.gated else 1
    outputs, inputs = weight.shape[0] // parts, weight.shape[1]
    columns = COLUMNS // parts  # of each part in a panel
    count, depth, coding = -(-outputs // columns), inputs + -inputs % ROTATION, (0, 0)
    keeps = isinstance(weight, Quantized) and arithmetic.keeps_codes
    rounds = arithmetic.rounds_to_int4 and not linear.vocabulary and not linear.sensitive
    if isinstance(weight, Quantized) and keeps:
        weight, order = regular(weight, ROTATION)
        depth, coding = weight.shape[1], (first_tile(weight.code, False), weight.group_size)
    elif rounds:
        coding = first_tile("int4", byte_rows), INT4_GROUP
    rotated = not keeps and arithmetic.weights != np.float32
    # The row that each column of each panel holds. Past the end, the last is repeated.
    rows = torch.arange(count * columns).clamp_(max=outputs - 1).view(count, 1, columns)
    rows = (rows + outputs * torch.arange(parts)[:, None]).flatten(1)

    def convert(chosen: slice) -> Panels:
        chunk = weight[rows[chosen].flatten()]
        if isinstance(chunk, Quantized) and keeps:
            return _coded_for_int16(chunk)
        floats = functional.pad(dequantized(chunk).detach().float(), (0, depth - inputs)).contiguous()
        if rotated:
            rotate(floats.numpy())
        if not rounds:
            return _plain(floats, arithmetic)
        return _coded_for_bytes(floats) if byte_rows else _coded_for_int16(round_to_int4(floats, INT4_GROUP))

    def fill(chosen: slice) -> None:
        with team.sole_threads():
            stored, steps, surplus = convert(chosen)
        panels[chosen] = stored.view(np.uint8).reshape(-1, panels.shape[1])
        factors[chosen, 0] = steps.view(-1, COLUMNS) / (ROTATION if rotated else 1)
        factors[chosen, 2].view(np.int32)[:] = surplus.reshape(-1, COLUMNS)

    panels = arena.empty((count, convert(slice(1)).stored.nbytes), np.uint8)
    factors = arena.empty((count, 3, COLUMNS), np.float32)
    factors[:, 1] = 0 if linear.bias is None else linear.bias.detach()[rows].float()
    stride = max(1, CHUNK_ELEMENTS // (COLUMNS * inputs))
    with ThreadPoolExecutor(team.size) as pool:
        list(pool.map(fill, (slice(first, first + stride) for first in range(0, count, stride))))
    order = None if order is None else order.int()
    places = panels.ctypes.data, count, panels.shape[1], factors.ctypes.data
    sizes = inputs, outputs, ACTIVATION_CODES[linear.activation], linear.gated, depth, rotated
    job = MatrixJob(*places, *sizes, 0 if order is None else order.data_ptr(), *coding)
    return PackedMatrix(panels, factors, order, job)


def _plain(rows: Tensor, arithmetic: Arithmetic) -> Panels:
    steps = torch.ones(len(rows))
    if arithmetic.weights != np.float32:
        steps = _finest_steps(rows, arithmetic.weight_limit, 0.5)
        rows = rows.div_(steps[:, None]).round_().to(torch.int16 if arithmetic.operands == np.int16 else torch.int8)
    words = _in_words(rows).numpy()
    if arithmetic.weights is not TEN_BITS:
        return Panels(words.astype(arithmetic.weights, copy=False), steps, _surplus(rows))
    high, low = np.moveaxis(words.reshape(-1, 2, 2, LANES, 2), 1, 0)
    stored = np.empty(len(high), TEN_BITS)
    stored["words"], stored["tails"] = high << 6 | low >> 4 & 63, low[:, 0] & 15 | low[:, 1] << 4
    return Panels(stored, steps, _surplus(rows))


def _coded_for_int16(weight: Quantized) -> Panels:
    unit, levels = UNITS[weight.code], weight.levels().unflatten(1, (-1, weight.group_size))
    # Both a scale and its product with a level are rounded, each by up to half a step.
    steps = _finest_steps((levels * weight.scales[..., None]).flatten(1), WIDEST - 1, 1)
    steps = torch.maximum(steps, weight.scales.abs().amax(dim=1) * (1.0001 / unit))  # a scale must fit an int16
    scales = (weight.scales / (steps[:, None] * (unit / 2**15))).round_()
    widened = levels.mul_(unit).int().mul_(scales.int()[..., None]).add_(1 << 14).bitwise_right_shift_(15)
    zeros = weight.zeros * (unit >> 8 or 1) if weight.code.startswith("int") else None
    if BITS[weight.code] == 4:  # two words of int16 are the even and the odd bytes of one word
        codes = _in_nibbles(weight.codes.unflatten(1, (-1, 2, 2)).transpose(2, 3).flatten(1))
    else:
        codes = _in_words(weight.codes, torch.int16)
    return Panels(_in_groups(codes, scales.short(), zeros), steps, _surplus(widened.flatten(1).short()))


def _coded_for_bytes(rows: Tensor) -> Panels:
    """A group's scale is a whole number of its row's steps, at most 15. Rounding by half of it leaves a signed byte."""
    steps = (rows.abs().amax(dim=1, keepdim=True) / 119).clamp_(min=1e-20)
    weight = round_to_int4(rows.div_(steps), INT4_GROUP, lambda scales: scales.add_(0.2).round_().clamp_(1, 15))
    sums = weight.codes.unflatten(1, (-1, INT4_GROUP)).sum(dim=2, dtype=torch.int16) - INT4_GROUP * weight.zeros.short()
    stored = _in_groups(_in_nibbles(weight.codes), weight.zeros << 4 | weight.scales.byte(), None)
    return Panels(stored, steps, BYTE_OFFSET * (sums * weight.scales).sum(dim=1).int())


def _in_words(rows: Tensor, word: torch.dtype = torch.int32) -> Tensor:
    """[panels * COLUMNS, depth] -> [panels, words, COLUMNS * elements a word]. Moving whole words makes this quick."""
    words = rows.contiguous().view(word).view(len(rows) // COLUMNS, COLUMNS, -1)
    return words.transpose(1, 2).contiguous().view(rows.dtype)


def _in_nibbles(codes: Tensor) -> Tensor:
    low, high = _in_words(codes).view(len(codes) // COLUMNS, -1, 2, 4 * LANES).unbind(2)
    return torch.bitwise_or(low, high << 4)


def _in_groups(codes: Tensor, scales: Tensor, zeros: Tensor | None) -> NDArray[Any]:
    headers = [_in_words(each, each.dtype).view(torch.uint8) for each in (scales, zeros) if each is not None]
    return torch.cat([*headers, codes.view(len(codes), scales.shape[1], -1)], dim=2).numpy()


def _finest_steps(rows: Tensor, limit: int, rounding: float) -> Tensor:
    """Those at which each row keeps within `limit`, and within WEIGHT_LENGTH once it is rounded by up to so much."""
    by_length = torch.linalg.vector_norm(rows, dim=1) / (WEIGHT_LENGTH - rounding * math.sqrt(rows.shape[1]))
    return torch.maximum(by_length, rows.abs().amax(dim=1) / limit).clamp_min(1e-20)


def _surplus(integers: Tensor) -> Any:
    rows = integers.numpy()
    if rows.dtype == np.int8:
        return BYTE_OFFSET * rows.sum(axis=1, dtype=np.int32)
    if rows.dtype == np.int16 and CROSSED:
        return sum(np.einsum("rk,rk->r", rows[:, i::4], rows[:, i + 2 :: 4], dtype=np.int32) for i in (0, 1))
    return np.zeros(len(rows), np.int32)
