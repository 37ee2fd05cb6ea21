"""Running a list of jobs in one native call, and recording such a list.

A step makes hundreds of small calls, and each streams enough weights to push the interpreter out of the processor's
cache. So a model's layers are recorded once and replayed, as CUDA graphs do on a GPU.
"""

import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from inflight.kernels.cpu.attention.attend import attend_tiles
from inflight.kernels.cpu.attention.cache import write_tokens
from inflight.kernels.cpu.primitives.jit import kernel
from inflight.kernels.cpu.primitives.jobs import (
    Attending,
    Normalization,
    Paging,
    Projection,
    Scratch,
    Writing,
    decode,
    encode,
)
from inflight.kernels.cpu.primitives.pointers import at, on_stack, pointer, start_of
from inflight.kernels.cpu.primitives.threads import Mailboxes, in_parallel
from inflight.kernels.cpu.products.linear import multiply_rows
from inflight.kernels.cpu.products.operands import normalize_rows, prepare_rows

Job = Projection | Normalization | Writing | Attending
PROJECTING, NORMALIZING, WRITING, ATTENDING = range(4)
CODES = {Projection: PROJECTING, Normalization: NORMALIZING, Writing: WRITING, Attending: ATTENDING}
JOB_BYTES = 256
SERIAL_ROWS = 8  # so few are prepared sooner than a second thread would start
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
    encoded_paging: Bytes,
    operand_type: NDArray[Any],
    stored_type: NDArray[Any],
    value_type: NDArray[Any],
) -> None:
    """The last three are there for their types alone."""
    team, threads = start_of(mailboxes), len(mailboxes)
    scratch = decode(start_of(encoded_scratch), Scratch)
    operands, few = pointer(scratch.operands, operand_type), threads if rows > SERIAL_ROWS else 1
    for start in range(0, len(program), JOB_BYTES):
        job, code = at(start_of(program), start), program[start + JOB_BYTES - 1]
        if code == PROJECTING:
            projection = decode(job, Projection)
            in_parallel(team, prepare_rows, few, (rows, projection, scratch, operands))
            in_parallel(team, multiply_rows, threads, (rows, projection, scratch, operands, pointer(0, stored_type)))
        elif code == NORMALIZING:
            in_parallel(team, normalize_rows, few, (rows, decode(job, Normalization)))
        else:
            paging = decode(start_of(encoded_paging), Paging)
            cache, counter = pointer(paging.cache, value_type), on_stack(1, np.int64)
            counter[0] = 0
            if code == WRITING:
                in_parallel(team, write_tokens, few, (rows, decode(job, Writing), paging, cache))
            else:
                in_parallel(team, attend_tiles, threads, (counter, decode(job, Attending), paging, cache))


class Recording:
    """Jobs in order, and the memory between them. A tensor's room is used again once nothing refers to the tensor."""

    def __init__(self) -> None:
        self.jobs: list[Job] = []
        self.rooms: list[Tensor] = []
        self._lent: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()

    def empty(self, rows: int, width: int) -> Tensor:
        free = [
            index for index, room in enumerate(self.rooms) if room.shape == (rows, width) and index not in self._lent
        ]
        if not free:
            free.append(len(self.rooms))
            self.rooms.append(torch.empty(rows, width, dtype=torch.float32, device="cpu"))
        self._lent[free[0]] = tensor = self.rooms[free[0]].detach()
        return tensor

    def add(self, job: Job) -> None:
        if isinstance(job, Projection):
            for index in reversed(range(len(self.jobs))):
                if isinstance(last := self.jobs[index], Projection):
                    self.jobs[index] = last._replace(following=job.matrix)
                    break
        self.jobs.append(job)
