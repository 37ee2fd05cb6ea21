"""The ranks that share one model, and the sums between them."""

import functools
import os
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from inflight.kernels.interface import KernelOptions

TIMEOUT = timedelta(minutes=10)  # ranks may compile their kernels minutes apart


class RankGroup:
    """Separate from torch's default group, so that a process may hold several. It listens on loopback only.

    A group of one needs no `connect`.
    """

    def __init__(self, rank: int, size: int, options: KernelOptions) -> None:
        self.rank, self.size, self._device = rank, size, options.device
        # In an all-reduce, the order of a sum depends on the tensor's size, and so on the batch.
        self._ordered = options.batch_invariant or options.device.type != "cuda"
        self._backend: Any = None

    def connect(self, meeting_file: str) -> None:
        store = dist.FileStore(meeting_file, self.size)  # type: ignore[attr-defined]
        options: Any
        if self._device.type == "cuda":
            os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
            kind: Any = dist.ProcessGroupNCCL
            options = kind.Options()
        else:
            kind = dist.ProcessGroupGloo
            options = kind._Options()
            options._devices = [kind.create_device(hostname="127.0.0.1")]
        options._timeout = TIMEOUT
        self._backend = kind(store, self.rank, self.size, options)

    def sum(self, x: Tensor) -> Tensor:
        """May overwrite `x`."""
        if self._ordered:
            return functools.reduce(torch.add, self.gather(x))
        self._backend.allreduce([x]).wait()  # on a GPU the stream waits, not the host, so a graph can capture it
        return x

    def gather(self, x: Tensor) -> list[Tensor]:
        parts = [torch.empty_like(x) for _ in range(self.size)]
        if x.numel():
            self._backend.allgather([parts], [x]).wait()
        return parts

    def numbers(self, own: int) -> list[int]:
        """Every rank's number."""
        return [int(each) for each in self.gather(torch.tensor([own], device=self._device))]

    def abort(self) -> None:
        """NCCL would wait for ever for a rank that has died. Gloo notices by itself."""
        if self._backend and self._device.type == "cuda":
            self._backend.abort()
