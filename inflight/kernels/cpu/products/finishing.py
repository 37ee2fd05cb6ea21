"""From a tile's sums to a layer's result: the scales, the bias, an addend, the activation and the gate."""

from typing import NamedTuple

import numpy as np

from inflight.kernels.cpu.primitives.functions import SILU, activate, gate
from inflight.kernels.cpu.primitives.jit import LANES, inlined
from inflight.kernels.cpu.primitives.pointers import Pointer, at, pointer
from inflight.kernels.cpu.primitives.rows import fetch_row, load_until, store_until
from inflight.kernels.cpu.primitives.simd import Vector, fma, load
from inflight.kernels.cpu.primitives.tile import COLUMNS

FACTORS = 3 * COLUMNS  # of a panel: its columns' scales, biases and surpluses


class Finish(NamedTuple):
    """For one panel. If it is gated, it holds gates in its first half and the values that they gate in its second."""

    factors: Pointer  # its columns' scales and biases
    scales: Pointer  # the rows'
    result: Pointer
    addend: int  # an address, as is the next
    order: int  # each row's place in the result, if that is not its own
    outputs: int
    first_output: int
    activation: int
    gated: int


@inlined
def fetch_places(first_row: int, end_row: int, finish: Finish) -> None:
    """A tile's rows of the result and the addend lie too far apart for the processor to fetch them by itself."""
    halves, columns = 1 + finish.gated, COLUMNS >> finish.gated
    for row in range(first_row, end_row):
        fetch_row(_place(row, finish), columns)
    for half in range(first_row * halves, end_row * halves if finish.addend else 0):
        fetch_row(at(pointer(finish.addend, np.float32), half * finish.outputs + finish.first_output), columns)


@inlined
def finish_tile(sums: Pointer, first_row: int, end_row: int, finish: Finish) -> None:
    """The two usual cases are compiled apart, with no branch left in their loops."""
    width, activation, gated = finish.outputs - finish.first_output, finish.activation, finish.gated
    if not finish.addend and not gated and not activation and width >= COLUMNS:
        _finish_rows(sums, first_row, end_row, finish, COLUMNS, 0, 0, 0)
    elif not finish.addend and gated and activation == SILU and width >= COLUMNS // 2:
        _finish_rows(sums, first_row, end_row, finish, COLUMNS, SILU, 1, 0)
    else:
        _finish_rows(sums, first_row, end_row, finish, width, activation, gated, finish.addend)


@inlined
def _finish_rows(
    sums: Pointer, first_row: int, end_row: int, finish: Finish, width: int, activation: int, gated: int, addend: int
) -> None:
    columns = COLUMNS >> gated
    for row in range(first_row, end_row):
        row_sums, scale, result = at(sums, (row - first_row) * COLUMNS), finish.scales[row], _place(row, finish)
        addends = at(pointer(addend, np.float32), row * finish.outputs * (1 + gated) + finish.first_output)
        for column in range(0, columns, LANES):
            values = _restored(row_sums, column, scale, finish.factors)
            if addend:
                values += load_until(addends, column, width)
            values = activate(values, activation)
            if gated:
                opened = _restored(row_sums, columns + column, scale, finish.factors)
                if addend:
                    opened += load_until(at(addends, finish.outputs), column, width)
                values = gate(values, opened, activation)
            store_until(result, column, width, values)


@inlined
def _place(row: int, finish: Finish) -> Pointer:
    place = pointer(finish.order, np.int32)[row] if finish.order else row
    return at(finish.result, place * finish.outputs + finish.first_output)


@inlined
def _restored(sums: Pointer, column: int, row_scale: float, factors: Pointer) -> Vector:
    return fma(load(sums, column) * row_scale, load(factors, column), load(factors, COLUMNS + column))
