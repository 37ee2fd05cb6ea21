"""Exponentials and activations on vectors, to about the precision of float32."""

import math

import numpy as np

from inflight.kernels.cpu.primitives.jit import inlined
from inflight.kernels.cpu.primitives.simd import Vector, floor, fma, if_at_least, maximum, splat, times_power_of_two
from inflight.kernels.interface import CLAMP, SLOPE

LOG2_E = math.log2(math.e)
SMALLEST_POWER = -64  # anything less counts as zero, which also keeps products clear of slow subnormal numbers
# Highest power first: formula 7.1.26 of Abramowitz and Stegun, for erf.
ERFC_SERIES = (1.061405429, -1.453152027, 1.421413741, -0.284496736, 0.254829592, 0.0)
ERFC_RATE = 0.3275911
SILU, GELU, GELU_TANH, SIGMOID, CLAMPED_SILU = 1, 2, 3, 4, 5
ACTIVATION_CODES = {
    None: 0,
    "silu": SILU,
    "gelu": GELU,
    "gelu_tanh": GELU_TANH,
    "sigmoid": SIGMOID,
    "clamped_silu": CLAMPED_SILU,
}


def _exp2_series(degree: int) -> tuple[float, ...]:
    """A polynomial near 2^x from 0 to 1, and exactly 1 at 0. Chebyshev's points spread its error evenly."""
    x = (np.polynomial.chebyshev.chebpts1(64) + 1) / 2
    return *map(float, np.polyfit(x, (2**x - 1) / x, degree - 1, w=x / 2**x)), 1.0


EXP2_SERIES, ROUGH_SERIES = _exp2_series(5), _exp2_series(3)


@inlined
def polynomial(x: Vector, coefficients: tuple[float, ...]) -> Vector:
    result = splat(coefficients[0])
    for index in range(1, len(coefficients)):
        result = fma(result, x, coefficients[index])
    return result


@inlined
def exp2(x: Vector, rough: bool = False) -> Vector:
    """2^x for x up to 127; if `rough`, to 13 bits. Exactly 0 for NaN and below SMALLEST_POWER."""
    whole = floor(x)
    fraction = polynomial(x - whole, ROUGH_SERIES) if rough else polynomial(x - whole, EXP2_SERIES)
    power = times_power_of_two(fraction, whole)
    return if_at_least(x, SMALLEST_POWER, power, 0)


@inlined
def absolute(x: Vector) -> Vector:
    return maximum(x, 0 - x)


@inlined
def sigmoid(x: Vector) -> Vector:
    decay = exp2(absolute(x) * -LOG2_E)
    return if_at_least(x, 0, 1, decay) / (1 + decay)


@inlined
def tanh(x: Vector) -> Vector:
    return fma(sigmoid(x * 2), 2, -1)


@inlined
def activate(x: Vector, activation: int) -> Vector:
    if activation == SILU:
        return x * sigmoid(x)
    if activation == GELU_TANH:
        return x * sigmoid(x * fma(x * x, 0.044715, 1) * math.sqrt(8 / math.pi))
    if activation == GELU:
        z = absolute(x) * math.sqrt(0.5)
        tail = 0.5 * polynomial(1 / fma(z, ERFC_RATE, 1), ERFC_SERIES) * exp2(z * z * -LOG2_E)
        return x * if_at_least(x, 0, 1 - tail, tail)
    if activation == SIGMOID:
        return sigmoid(x)
    if activation == CLAMPED_SILU:
        x = if_at_least(x, CLAMP, CLAMP, x)
        return x * sigmoid(x * SLOPE)
    return x


@inlined
def gate(activated: Vector, x: Vector, activation: int) -> Vector:
    if activation == CLAMPED_SILU:
        x = maximum(-CLAMP, if_at_least(x, CLAMP, CLAMP, x)) + 1
    return activated * x
