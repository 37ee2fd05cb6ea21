"""Running a list of jobs in one native call."""

from collections.abc import Sequence
from typing import Any, get_args

import numpy as np
from numpy.typing import NDArray

from inflight.kernels.cpu.attention.attend import attend_tiles
from inflight.kernels.cpu.attention.cache import write_tokens
from inflight.kernels.cpu.primitives.jit import kernel
from inflight.kernels.cpu.primitives.jobs import (
    Adapting,
    Attending,
    Combining,
    Normalization,
    Paging,
    Projection,
    Recurring,
    Routing,
    Scaling,
    Scratch,
    Separate,
    Writing,
    decode,
    encode,
)
from inflight.kernels.cpu.primitives.pointers import address, at, on_stack, per_word, pointer, start_of
from inflight.kernels.cpu.primitives.threads import Mailboxes, in_parallel, share_out, tickets_of
from inflight.kernels.cpu.products.experts import combine_rows, gather_pairs, route_rows, sort_pairs
from inflight.kernels.cpu.products.linear import multiply_rows
from inflight.kernels.cpu.products.operands import normalize_rows, prepare_rows, scale_rows

Job = Projection | Normalization | Writing | Attending | Routing | Combining | Scaling | Recurring | Adapting
CODES = {kind: code for code, kind in enumerate(get_args(Job))}
PROJECTING, NORMALIZING, WRITING, ATTENDING, ROUTING, COMBINING, SCALING, RECURRING, ADAPTING = CODES.values()
JOB_BYTES = 384
SERIAL_ROWS = 8  # one thread prepares this many rows sooner than a second thread would start
Bytes = NDArray[np.uint8]


def as_bytes(encoded: bytes) -> Bytes:
    return np.frombuffer(encoded, np.uint8)


def assemble(jobs: Sequence[Job]) -> Bytes:
    """Each job, and in its last byte its kind."""
    return as_bytes(b"".join(encode(job).ljust(JOB_BYTES - 1) + bytes([CODES[type(job)]]) for job in jobs))


@kernel
def run(
    mailboxes: Mailboxes,
    rows: int,
    program: Bytes,
    encoded_scratch: Bytes,
    encoded_pagings: Bytes,
    operand_type: NDArray[Any],
    stored_type: NDArray[Any],
    value_type: NDArray[Any],
) -> None:
    """The last three arguments are empty arrays: their types choose the arithmetic that is compiled."""
    team, threads = start_of(mailboxes), len(mailboxes)
    scratch = decode(start_of(encoded_scratch), Scratch)
    few = threads if rows > SERIAL_ROWS else 1
    for start in range(0, len(program), JOB_BYTES):
        job, code = at(start_of(program), start), program[start + JOB_BYTES - 1]
        if code == PROJECTING:
            projection, room = decode(job, Projection), scratch
            grouping = projection.grouping
            if grouping.stack:
                room = Scratch(grouping.operands, grouping.scales, grouping.surplus, room.private, room.private_bytes)
            operands, stored = pointer(room.operands, operand_type), pointer(0, stored_type)
            in_parallel(team, prepare_rows, few, (rows * grouping.sources, projection, room, operands))
            if grouping.stack:
                sort_pairs(rows, grouping)
                in_parallel(team, gather_pairs, few, (rows, grouping, projection.matrix.depth // per_word(operands)))
            in_parallel(team, multiply_rows, threads, (team, rows, projection, room, operands, stored))
        elif code == ROUTING:
            in_parallel(team, route_rows, few, (rows, decode(job, Routing)))
        elif code == COMBINING:
            in_parallel(team, combine_rows, few, (rows, decode(job, Combining)))
        elif code == SCALING:
            in_parallel(team, scale_rows, few, (rows, decode(job, Scaling)))
        elif code in (RECURRING, ADAPTING):
            separate, shared = decode(job, Separate), on_stack(3, np.int64)
            shared[0], shared[1], shared[2] = 0, address(job), address(start_of(encoded_pagings)) + separate.step
            share_out(team, threads, separate.function, address(shared))
        elif code == NORMALIZING:
            in_parallel(team, normalize_rows, few, (rows, decode(job, Normalization)))
        elif code == WRITING:
            writing = decode(job, Writing)
            paging = decode(at(start_of(encoded_pagings), writing.paging), Paging)
            in_parallel(team, write_tokens, few, (rows, writing, paging, pointer(paging.cache, value_type)))
        else:
            attending, tickets = decode(job, Attending), tickets_of(team, 0)
            paging = decode(at(start_of(encoded_pagings), attending.paging), Paging)
            in_parallel(team, attend_tiles, threads, (tickets, attending, paging, pointer(paging.cache, value_type)))
