"""The types that the kernels compute in, for each `--dtype` and `--quantization`."""

from typing import Any, NamedTuple

import numpy as np
import torch

from inflight.errors import InflightError
from inflight.kernels.cpu.primitives.jit import BYTE_PRODUCTS
from inflight.kernels.cpu.products.panel import TEN_BITS
from inflight.kernels.interface import KernelOptions

WIDEST = 4095  # such a weight and an activation add up within 16 bits


class Arithmetic(NamedTuple):
    operands: Any  # the rows that a linear layer multiplies
    weights: Any
    weight_limit: int
    # In the cache. Their errors average out, so 8 bits do. Those of keys are exponentiated, so keys always get 16.
    values: Any
    keeps_codes: bool = False  # of a quantized checkpoint, in place of `weights`
    rounds_to_int4: bool = False  # likewise, all but tables and sensitive layers


def choose_arithmetic(options: KernelOptions) -> Arithmetic:
    if options.dtype == torch.float32:
        if options.quantization:
            raise InflightError("--dtype float32 means float32 arithmetic: drop it or --quantization.")
        return Arithmetic(np.float32, np.float32, 0, np.float32)
    if options.quantization:
        return Arithmetic(
            np.uint8 if BYTE_PRODUCTS else np.int16, np.int8, 127, np.int8, False, options.quantization == "int4"
        )
    if options.dtype == torch.float16:
        return Arithmetic(np.int16, np.int16, WIDEST, np.int16, True)
    return Arithmetic(np.int16, TEN_BITS, 511, np.int8, True)
