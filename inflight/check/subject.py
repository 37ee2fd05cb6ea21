"""What a check runs on, and how it times things there."""

import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch

from inflight.engine.forward.device import open_device
from inflight.kernels.backends import choose_kernels
from inflight.kernels.interface import AnyKernels
from inflight.kernels.reference import ReferenceKernels
from inflight.models.checkpoints.weights import RandomWeights
from inflight.models.config import load_config
from inflight.models.decoder import Decoder
from inflight.models.loading import build_decoder
from inflight.models.settings import ModelSettings

Row = dict[str, Any]  # of a part's table; one whose `faults` is not empty fails the check
Rows = Iterator[Row]
FP8: dict[str, Any] = {"quantization": "fp8", "kv_cache_dtype": "fp8"}
TIMED_SECONDS, CALLS_IN_A_GRAPH = 0.1, 4


@dataclass(frozen=True)
class Subject:
    settings: ModelSettings  # of a model with random weights

    def kernels(self, **changes: Any) -> AnyKernels:
        settings = replace(self.settings, **changes)
        return choose_kernels(
            device=settings.device,
            backend=settings.backend,
            dtype=settings.dtype,
            kv_cache_dtype=settings.kv_cache_dtype,
            quantization=settings.quantization,
            batch_invariant=settings.batch_invariant,
        )

    @property
    def device(self) -> torch.device:
        return self.kernels().options.device

    @property
    def gpu(self) -> bool:
        return self.device.type == "cuda"

    @property
    def triton(self) -> bool:
        """Whether our own kernels run on a GPU."""
        return self.gpu and self.settings.backend in (None, "triton")

    def precisions(self) -> dict[str, dict[str, Any]]:
        """The changes of settings to time, by name: none, and FP8 where it runs."""
        fp8 = self.triton and torch.cuda.get_device_capability() >= (8, 9)
        return {"as set": {}} | ({"fp8": FP8} if fp8 else {})

    def one_layer(self, **changes: Any) -> Decoder:
        config = load_config(self.settings).with_one_layer_each()
        return build_decoder(config, self.kernels(**changes), RandomWeights(self.device))

    def seconds(self, work: Callable[[], object], kernels: AnyKernels | None = None) -> float:
        """How long `work` takes, on `kernels` or on torch. A GPU replays a graph, to leave out Python's launch time."""
        device, calls = open_device(kernels or ReferenceKernels(self.kernels().options)), 1
        run = work
        if device.is_gpu and (kernels is None or kernels.capturable):
            calls = CALLS_IN_A_GRAPH

            def several() -> None:
                for _ in range(calls):
                    work()

            run = device.capture(several)

        def timed(repeats: int) -> float:
            device.mark()()
            start = time.perf_counter()
            for _ in range(repeats):
                run()
            device.mark()()
            return (time.perf_counter() - start) / repeats

        with device.active():
            return timed(max(1, int(TIMED_SECONDS / min(timed(1), timed(1))))) / calls


@dataclass(frozen=True)
class Ceilings:
    bytes_per_s: float
    flops: float


def measure_ceilings(subject: Subject) -> Ceilings:
    """FLOP/s are those of torch's matrix product, for which a CPU tries float32 and bfloat16."""
    side, dtypes = (8192, [torch.bfloat16]) if subject.gpu else (1024, [torch.bfloat16, torch.float32])
    matrices = [torch.randn((side, side), dtype=dtype, device=subject.device) for dtype in dtypes]
    flops = 2 * side**3 / min(subject.seconds(partial(torch.mm, each, each.T)) for each in matrices)
    if subject.gpu:  # from the memory's clock and width, since attention reads faster than torch copies
        from triton.testing import get_dram_gbps

        return Ceilings(1e9 * get_dram_gbps(subject.device.index), flops)
    source, target = torch.zeros((2, 1 << 26))
    return Ceilings(2 * source.nbytes / subject.seconds(lambda: target.copy_(source)), flops)
