"""The vector functions against NumPy's in float64."""

import numba
import numpy as np
import pytest

from inflight.kernels.cpu.primitives.functions import SMALLEST_POWER, exp2
from inflight.kernels.cpu.primitives.jit import LANES
from inflight.kernels.cpu.primitives.pointers import start_of
from inflight.kernels.cpu.primitives.simd import load, store


@numba.njit
def powers_of_two(x, rough):
    result = np.empty_like(x)
    for index in range(0, len(x), LANES):
        store(start_of(result), index, exp2(load(start_of(x), index), rough))
    return result


@pytest.mark.parametrize(("rough", "bits"), [(False, 22), (True, 13)])
def test_exp2_is_as_close_as_it_says(rough, bits):
    x = np.linspace(SMALLEST_POWER, 127, 1 << 16, dtype=np.float32)
    np.testing.assert_allclose(powers_of_two(x, rough), np.exp2(x.astype(np.float64)), rtol=2.0**-bits)
    edges = np.resize(np.float32([0, -np.inf, np.nan, SMALLEST_POWER - 0.1]), LANES)
    assert powers_of_two(edges, rough)[:4].tolist() == [1, 0, 0, 0]
