"""Watching the torch operations that transformers' layers do between our kernels."""

from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from inflight.models.fallback.weights import Transposed, Weight

# On a CPU, torch takes whole vectors of elements through one formula for these, and the rest through another.
ELEMENTWISE = {"sigmoid", "silu", "gelu", "softplus", "mish", "elu", "log_sigmoid", "expm1"}
VECTOR_ELEMENTS = 32
# These sum in an order that depends on the number of rows.
PRODUCTS = {"linear", "addmm", "matmul", "mm", "bmm", "einsum"}
WAITING = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


class SameBits(TorchFunctionMode):
    """Does in float64 whatever would round a token's numbers by its place in the batch."""

    needed = False

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = function.__name__
        ragged = name in ELEMENTWISE and args[0].shape[-1] % VECTOR_ELEMENTS
        if ragged or (name in PRODUCTS and all(type(each) not in (Weight, Transposed) for each in args)):
            self.needed = True
            return function(*tree_map_only(Tensor, Tensor.double, args), **kwargs or {}).float()
        if name == "gelu" and not args[0].is_contiguous():  # which takes another formula than a single row does
            self.needed, args = True, (args[0].contiguous(), *args[1:])
        return function(*args, **kwargs or {})


class CaptureSurvey(TorchDispatchMode):
    """Finds what a CUDA graph cannot hold: waiting for the device's values, and copying from or to the host."""

    capturable = True

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **kwargs or {})
        tensors = [each for each in tree_leaves((args, kwargs, result)) if isinstance(each, Tensor)]
        waits = not WAITING.isdisjoint(op.tags)
        if op in (torch.ops.aten.index.Tensor, torch.ops.aten.index_put_.default):  # they wait only to apply a mask
            waits = any(each.dtype == torch.bool for each in tensors)
        if waits or op is torch.ops.aten.lift_fresh.default or len({each.device for each in tensors}) > 1:
            self.capturable = False
        return result
