"""The GPU that kernels are launched on."""

from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
import triton

from inflight.errors import InflightError

Grid = tuple[int, ...]
REGISTERS = 255  # without a stated limit, ptxas spills a little to reach a rounder number


class TileShape(NamedTuple):
    """A kernel's tile, and how it is launched."""

    rows: int  # in attention, a row is one query head of one token
    columns: int  # in attention, the positions read at a time
    warps: int
    stages: int  # reading the block table takes half, so 5 keep two tiles of K and V on their way and 3 keep one
    registers: int = REGISTERS  # the most for a thread

    @property
    def resident(self) -> int:
        """The programs that a multiprocessor has registers for, up to the 8 that keep its memory reads busy."""
        return min(65536 // (32 * self.warps * self.registers), 8)

    @property
    def options(self) -> dict[str, int]:
        return {"num_warps": self.warps, "num_stages": self.stages, "maxnreg": self.registers}


@dataclass(frozen=True)
class Gpu:
    interpreted: ClassVar[bool] = False
    capability: int  # 90 for sm_90
    processors: int
    elements: int = 2048  # that a program of an elementwise kernel takes
    name: str = ""  # under which its tuned tiles are kept
    # These two are for `inflight check` to time the alternatives.
    shares_prefixes: bool = True
    tiles: tuple[TileShape, TileShape] | None = None  # for contexts and generation, in place of the usual ones

    def launch(self, kernel: Any, grid: Grid, *arguments: Any, **constants: Any) -> None:
        """Every launch goes through here. A grid depends on tensors' shapes only, so that a graph can freeze it."""
        self._run(kernel, grid, arguments, constants, warmup=False)

    def _run(self, kernel: Any, grid: Grid, arguments: Any, constants: Any, warmup: bool) -> Any:
        return kernel.run(*arguments, grid=grid, warmup=warmup, enable_fp_fusion=True, **constants)


class Interpreter(Gpu):
    """Triton's interpreter, which runs the kernels on the CPU."""

    interpreted = True

    def launch(self, kernel: Any, grid: Grid, *arguments: Any, **constants: Any) -> None:
        with np.errstate(all="ignore"):  # masked lanes compute with infinities, as they do on a GPU
            super().launch(kernel, grid, *arguments, **constants)


def find_gpu(device: torch.device) -> Gpu:
    if device.type != "cuda":
        return Interpreter(capability=90, processors=4, elements=1 << 16)  # it is slow for each program: use few
    if triton.knobs.runtime.interpret:
        raise InflightError("TRITON_INTERPRET is set, so the kernels would not run on the GPU: unset it.")
    properties = torch.cuda.get_device_properties(device)
    return Gpu(10 * properties.major + properties.minor, properties.multi_processor_count, name=properties.name)
