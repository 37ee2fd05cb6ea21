"""What differs between a CPU and a GPU for the runner: moving data, waiting, graphs and memory."""

import gc
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from inflight.host import available_memory
from inflight.kernels.interface import AnyKernels

Array = NDArray[Any]
Action = Callable[[], None]

TORCH_TYPES = {"i4": torch.int32, "i8": torch.int64, "f4": torch.float32, "u1": torch.uint8}
ALIGNMENT = 16  # Triton compiles a kernel again for a pointer that is not a multiple of this


def arrays_in(record: Any) -> list[Any]:
    """The arrays or tensors of a named tuple, whose fields may also be lists of them or further named tuples."""
    return [each for field in record for each in (arrays_in(field) if isinstance(field, (tuple, list)) else (field,))]


def _refilled(record: Any, tensors: Iterator[Tensor]) -> Any:
    fields = [_refilled(field, tensors) if isinstance(field, (tuple, list)) else next(tensors) for field in record]
    return fields if isinstance(record, list) else record._make(fields)


class Device:
    """The CPU, where work is done by the time that a call returns."""

    depth = 1  # steps in flight at once
    is_gpu = False  # it has memory of its own, and reading a result means waiting for it

    def __init__(
        self, torch_device: torch.device, active: Callable[[], AbstractContextManager[Any]] = nullcontext
    ) -> None:
        self.torch_device, self._active = torch_device, active

    @contextmanager
    def active(self) -> Iterator[None]:
        """Run this thread's kernels here. It leaves inference mode, whose tensors could not be written later."""
        with self._active(), torch.inference_mode(False):
            yield

    def upload(self, *arrays: Array) -> Sequence[Tensor]:
        """The arrays on the device, in one copy. The caller must leave them as they are."""
        return [torch.from_numpy(array) for array in arrays]

    def upload_record(self, record: Any) -> Any:
        """`upload`, for a record of arrays: see `arrays_in`. Returns the same record, of tensors."""
        return _refilled(record, iter(self.upload(*arrays_in(record))))

    def download(self, tensor: Tensor) -> Tensor:
        """A tensor on the host, which may be read once a later `mark` has been waited for."""
        return tensor

    def mark(self) -> Action:
        """A function that waits for all the work asked for so far."""
        return lambda: None

    def capture(self, work: Action) -> Action:
        """A function that does `work` again, on the same tensors."""
        return work

    def release(self) -> None:
        """Give back the memory of dropped tensors and graphs."""

    def free_memory(self) -> int:
        return available_memory()

    def left_of(self, share: float) -> int:
        """What this process has not yet taken of that share of a GPU's memory."""
        return sys.maxsize


class Cuda(Device):
    """An NVIDIA GPU. All work goes to one stream, so it happens in the order of the calls."""

    depth = 2
    is_gpu = True

    def __init__(self, torch_device: torch.device) -> None:
        super().__init__(torch_device, lambda: torch.cuda.device(torch_device))
        self._graph_pool: Any = None
        self._capture_stream: torch.cuda.Stream | None = None

    def upload(self, *arrays: Array) -> Sequence[Tensor]:
        offsets = [0, *accumulate(-(-array.nbytes // ALIGNMENT) * ALIGNMENT for array in arrays)]
        staged = self._pinned(offsets[-1])
        view = staged.numpy()
        for array, offset in zip(arrays, offsets, strict=False):
            view[offset : offset + array.nbytes] = array.ravel().view(np.uint8)
        copied = staged.to(self.torch_device, non_blocking=True)
        return [
            copied[offset : offset + array.nbytes].view(TORCH_TYPES[array.dtype.str[1:]]).view(array.shape)
            for array, offset in zip(arrays, offsets, strict=False)
        ]

    def _pinned(self, size: int) -> Tensor:
        """torch reuses pinned memory, but not before the copies that read it have run."""
        return torch.empty(size, dtype=torch.uint8, pin_memory=True)

    def download(self, tensor: Tensor) -> Tensor:
        return tensor.to("cpu", non_blocking=True)  # into pinned memory

    def mark(self) -> Action:
        event = torch.cuda.Event()
        event.record()
        return event.synchronize

    def capture(self, work: Action) -> Action:
        """Run `work`, then record it. Graphs share their scratch memory, so they must run one at a time."""
        if self._graph_pool is None:
            self._graph_pool = torch.cuda.graph_pool_handle()
        if self._capture_stream is None:
            self._capture_stream = torch.cuda.Stream()  # torch reuses memory only within a stream
        torch.cuda.synchronize()
        with torch.cuda.stream(self._capture_stream):
            work()  # loads the kernels and makes cuBLAS's workspace, which a capture must not do
        graph = torch.cuda.CUDAGraph()
        # By default, a CUDA call from any other thread of the process would spoil the capture.
        with torch.cuda.graph(graph, self._graph_pool, self._capture_stream, capture_error_mode="thread_local"):
            work()
        return graph.replay

    def release(self) -> None:
        gc.collect()
        self._graph_pool = None  # a pool dies with its last graph
        torch.cuda.synchronize()
        torch.cuda.empty_cache()

    def free_memory(self) -> int:
        """Scratch memory that torch has kept counts as used, so after a step this is what was free at its peak."""
        torch.cuda.synchronize()
        return torch.cuda.mem_get_info()[0]

    def left_of(self, share: float) -> int:
        return int(share * torch.cuda.mem_get_info()[1]) - torch.cuda.memory_reserved()


def open_device(kernels: AnyKernels) -> Device:
    torch_device = kernels.options.device
    return Cuda(torch_device) if torch_device.type == "cuda" else Device(torch_device, kernels.active)
