"""Memory for the kernels."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from inflight.kernels.cpu.primitives.jit import CACHE_LINE

SLAB_BYTES = 256 << 20


def aligned(shape: tuple[int, ...], dtype: Any) -> NDArray[Any]:
    """An array that starts on a cache line. What is never written takes no memory."""
    return Arena(0).empty(shape, dtype)


class Arena:
    """Aligned arrays cut from slabs so large that NumPy asks for huge pages: streaming then seldom misses the TLB."""

    def __init__(self, slab_bytes: int = SLAB_BYTES) -> None:
        self.slab_bytes, self.free = slab_bytes, np.empty(0, np.uint8)

    def empty(self, shape: tuple[int, ...], dtype: Any) -> NDArray[Any]:
        size = math.prod(shape) * np.dtype(dtype).itemsize
        if size + CACHE_LINE > len(self.free):
            self.free = np.empty(max(size + CACHE_LINE, self.slab_bytes), np.uint8)
        start = -self.free.ctypes.data % CACHE_LINE
        taken, self.free = self.free[start : start + size], self.free[start + size :]
        return np.ndarray(shape, dtype, taken)
