"""Recording a model's kernel calls as a list of jobs.

A step makes hundreds of small calls, and each streams enough weights to push the interpreter out of the processor's
cache. So a model's layers are recorded once and replayed, as CUDA graphs do on a GPU.
"""

import weakref
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from inflight.errors import InflightError
from inflight.kernels.cpu.primitives.jobs import Projection
from inflight.kernels.cpu.program import Job


class Recording(TorchFunctionMode):
    """Jobs in order, and the buffers between them. A buffer is used again once nothing refers to its tensor.

    While this is entered, a torch operation outside a kernel raises, since a replay would leave it out.
    """

    def __init__(self, plans: Sequence[Any]) -> None:
        super().__init__()
        self.plans = plans
        self.jobs: list[Job] = []
        self.buffers: list[Tensor] = []
        self._lent: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()
        self._in_kernel = False

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not self._in_kernel:
            raise _unrecordable(f"the torch operation {torch.overrides.resolve_name(function) or function}")
        return function(*args, **(kwargs or {}))

    @contextmanager
    def kernel_call(self, arguments: Iterable[object]) -> Iterator[None]:
        self.require_own(arguments)
        self._in_kernel = True
        try:
            yield
        finally:
            self._in_kernel = False

    def require_own(self, values: Iterable[object]) -> None:
        """A replay would find any other tensor at its old address, with the rows of an old step."""
        own = set(map(id, self._lent.values()))
        if any(isinstance(each, Tensor) and id(each) not in own for each in values):
            raise _unrecordable("a tensor that was made outside the layers")

    def empty(self, rows: int, width: int) -> Tensor:
        free = [
            index for index, each in enumerate(self.buffers) if each.shape == (rows, width) and index not in self._lent
        ]
        if not free:
            free.append(len(self.buffers))
            self.buffers.append(torch.empty(rows, width, dtype=torch.float32, device="cpu"))
        self._lent[free[0]] = tensor = self.buffers[free[0]].detach()
        return tensor

    def add(self, job: Job) -> None:
        """Each product is told the next one's matrix, which it prefetches."""
        if isinstance(job, Projection) and not job.grouping.stack:
            for index in reversed(range(len(self.jobs))):
                if isinstance(last := self.jobs[index], Projection):
                    self.jobs[index] = last._replace(following=job.matrix)
                    break
        self.jobs.append(job)


def _unrecordable(what: str) -> InflightError:
    return InflightError(
        f"A layer uses {what}, which the cpu backend cannot record: "
        "call only kernels there, or set `replayable = False` on that part of the layer."
    )
