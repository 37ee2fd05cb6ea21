"""Compiling for a GPU that is not here: launches on meta tensors go through Triton's own specialisation, and stop."""

import re
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import triton
from triton.backends.compiler import GPUTarget

from inflight.kernels.gpu.device import Gpu, Grid

# By compute capability: multiprocessors of a usual GPU, and the KiB of shared memory that a program may have.
GPUS = {80: (108, 163), 86: (84, 99), 89: (142, 99), 90: (132, 227), 100: (148, 227), 120: (170, 99)}


class Usage(NamedTuple):
    kernel: str
    registers: int  # of a thread
    spilled_bytes: int  # of a thread
    shared_bytes: int
    matrix_instruction: str  # tcgen05, wgmma, mma or none


@dataclass(frozen=True)
class AbsentGpu(Gpu):
    compiled: dict[str, tuple[str, Any]] = field(default_factory=dict)  # a name and the kernel, by its hash

    def launch(self, kernel: Any, grid: Grid, *arguments: Any, **constants: Any) -> None:
        binary = self._run(kernel, grid, arguments, constants, warmup=True)
        named = dict(zip(kernel.arg_names, arguments, strict=False)) | constants
        sides = [str(named[side]) for side in ("ROWS", "COLUMNS", "DEPTH") if side in named and "TOKENS" in named]
        tile = f" {'x'.join(sides)}".rstrip() + (f", {named['TOKENS']} tokens" if sides and "DEPTH" in named else "")
        self.compiled[binary.hash] = binary.name.removesuffix("_kernel") + tile, binary


class _Driver:
    """All that Triton asks of a driver before it loads a kernel."""

    def __init__(self, capability: int) -> None:
        self._capability = capability

    def get_current_device(self) -> str:
        return f"sm_{self._capability}"

    def get_current_stream(self, device: str) -> None:
        return None

    def get_current_target(self) -> GPUTarget:
        return GPUTarget("cuda", self._capability, 32)


@contextmanager
def absent_gpu(capability: int) -> Iterator[AbsentGpu]:
    triton.runtime.driver.set_active(_Driver(capability))
    try:
        yield AbsentGpu(capability, GPUS[capability][0])
    finally:
        triton.runtime.driver.set_active(None)


def usage(name: str, binary: Any) -> Usage:
    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        cubin.write(binary.asm["cubin"])
        cubin.flush()
        report = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin.name], text=True)
    used = {key: int(value) for key, value in re.findall(r"(\w+):(\d+)", report)}
    instruction = next((each for each in ("tcgen05", "wgmma", "mma") if f"{each}." in binary.asm["ptx"]), "none")
    return Usage(name, used["REG"], used["STACK"] + used["LOCAL"], binary.metadata.shared, instruction)
