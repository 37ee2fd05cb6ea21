"""Reading rows back out of a packed matrix, so that an embedding and a tied output layer are stored once."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from inflight.kernels.cpu.primitives.jit import LANES, helper, inlined, kernel
from inflight.kernels.cpu.primitives.jobs import MatrixJob, decode
from inflight.kernels.cpu.primitives.pointers import Pointer, at, per_word, pointer, start_of
from inflight.kernels.cpu.primitives.rows import scale_row
from inflight.kernels.cpu.primitives.threads import Mailboxes, in_parallel, share
from inflight.kernels.cpu.primitives.tile import COLUMNS, VECTORS
from inflight.kernels.cpu.products.finishing import FACTORS
from inflight.kernels.cpu.products.operands import pad_and_rotate
from inflight.kernels.cpu.products.panel import TEN_BITS

GROUP_BYTES = TEN_BITS.itemsize


@kernel
def look_up(
    mailboxes: Mailboxes,
    ids: NDArray[np.int32],
    encoded_matrix: NDArray[np.uint8],
    result: NDArray[np.float32],
    ten_bits: bool,
    operand_type: NDArray[Any],
    stored_type: NDArray[Any],
) -> None:
    matrix, parts = decode(start_of(encoded_matrix), MatrixJob), min(len(mailboxes), len(ids))
    if len(ids) and not 0 <= ids.min() <= ids.max() < matrix.panel_count * COLUMNS:
        raise IndexError("There is no such row.")
    scratch = np.empty((parts, matrix.depth), np.float32)
    job = ids, matrix, start_of(result), scratch, ten_bits, pointer(0, operand_type), pointer(0, stored_type)
    in_parallel(start_of(mailboxes), _look_up_share, max(parts, 1), job)


@helper
def _look_up_share(
    part: int,
    parts: int,
    ids: NDArray[np.int32],
    matrix: MatrixJob,
    result: Pointer,
    scratch: NDArray[np.float32],
    ten_bits: bool,
    operand_type: Pointer,
    stored_type: Pointer,
) -> None:
    width, size = matrix.depth, per_word(operand_type)
    values = at(start_of(scratch), part * width)
    for row in range(*share(len(ids), part, parts)):
        panel, column = divmod(ids[row], COLUMNS)
        start = matrix.panels + panel * matrix.panel_bytes
        for index in range(width):
            vector, place = index // size * VECTORS + column // LANES, column % LANES * size + index % size
            if ten_bits:
                values[index] = _ten_bit_weight(start + vector // 4 * GROUP_BYTES, vector % 4, place)
            else:
                values[index] = pointer(start, stored_type)[vector * LANES * size + place]
        pad_and_rotate(values, values, width, width, size > 1)
        scale = pointer(matrix.factors, np.float32)[panel * FACTORS + column]
        scale_row(at(result, row * matrix.inputs), values, matrix.inputs, scale)


@inlined
def _ten_bit_weight(group: int, vector: int, place: int) -> int:
    word: int = pointer(group, np.int16)[vector % 2 * 2 * LANES + place]
    if vector < 2:
        return word >> 6
    tail: int = np.int16(pointer(group, np.uint8)[8 * LANES + place]) >> 4 * (vector % 2)  # type: ignore[assignment]
    return np.int16(word << 10) >> 6 | tail & 15  # type: ignore[return-value]
