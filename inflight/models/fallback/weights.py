"""transformers' model with our products in it. Each matrix leaves the host when the model first uses it."""

import re
from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils._pytree import tree_map_only

from inflight.errors import InflightError
from inflight.kernels.interface import AnyKernels, Linear
from inflight.models.checkpoints.weights import UNUSED
from inflight.models.layers.loader import finite

DESCRIBING = {"shape", "dtype", "device", "ndim", "size", "dim", "numel", "is_floating_point", "__len__"}
CASTING = {"float", "to", "type", "contiguous"}
ROUTER = re.compile(r"\.gate\.|router")


class Unread(NamedTuple):
    """Stands for a tensor in a state dict. transformers slices and casts each, and so gets it as it is stored."""

    read: Callable[[], Tensor]

    def __getitem__(self, _: Any) -> Self:  # type: ignore[override]
        return self

    def to(self, *_: Any, **__: Any) -> Tensor:
        return self.read()


class Weight(Tensor):
    """Looks like a float32 matrix on the device. Products by it, and look-ups in it, go to our kernels.

    For any other use it becomes what it looks like. Activations are float32 between the kernels.
    """

    source: Tensor | None  # on the host, until it has moved
    key: str
    kernels: AnyKernels
    activations: torch.dtype  # of the kernels
    vocabulary: bool

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not kwargs and function is functional.linear and type(args[1]) is cls:
            return args[1].product(args[0], args[1].matrix, *args[2:])
        if not kwargs and function is torch.addmm and type(args[2]) is cls:  # GPT-2's way
            return args[2].product(args[1], args[2].transposed, args[0])
        if function is functional.embedding and args[1].vocabulary:
            return args[1].kernels.embed(args[0].flatten().int(), args[1].matrix).float().view(*args[0].shape, -1)
        name = (function.__self__ if function.__name__ == "__get__" else function).__name__
        if name == "T":
            return Transposed(args[0])
        if name in DESCRIBING or name in CASTING:
            with torch._C.DisableTorchFunctionSubclass():
                result = function(*args, **kwargs or {})
            if result is args[0] or name in DESCRIBING or type(args[0]) is not cls:
                return result
        args, kwargs = tree_map_only(cls, lambda each: each.widened, (args, kwargs or {}))
        return function(*args, **kwargs)

    def product(self, x: Tensor, matrix: Any, bias: Tensor | None = None) -> Tensor:
        rows = x.reshape(-1, x.shape[-1]).to(self.activations).contiguous()
        result = self.kernels.linear(rows, matrix).float().view(*x.shape[:-1], -1)
        return result if bias is None else result.add_(bias)

    def hand_over(self) -> Tensor:
        source, self.source = self.source, None
        if source is None:
            raise InflightError(f"it uses the tensor {self.key} in two ways")
        finite(self.key, source)
        return source

    def pack(self, matrix: Tensor) -> Any:
        linear = Linear(matrix.contiguous(), vocabulary=self.vocabulary, sensitive=bool(ROUTER.search(self.key)))
        return self.kernels.pack(linear)

    @cached_property
    def matrix(self) -> Any:
        return self.pack(self.hand_over())

    @cached_property
    def transposed(self) -> Any:
        return self.pack(self.hand_over().T)

    @cached_property
    def widened(self) -> Tensor:
        return self.hand_over().to(self.kernels.options.device, torch.float32, copy=True)


class Transposed(NamedTuple):
    """For Falcon's `x @ weight.T`."""

    weight: Weight

    def __rmatmul__(self, x: Tensor) -> Tensor:
        return self.weight.product(x, self.weight.matrix)


def load_pretrained(empty: Any, tensors: Mapping[str, Callable[[], Tensor]]) -> Any:
    """A model like `empty`, on the host. transformers renames and joins the tensors, and opens no file itself."""
    model, report = type(empty).from_pretrained(
        None,
        config=empty.config,
        state_dict={key: Unread(read) for key, read in tensors.items()},
        dtype=torch.float32,
        use_kernels=False,  # which would be code from the Hub
        ignore_mismatched_sizes=True,
        output_loading_info=True,
    )
    faults = {
        "lacks the tensor": report["missing_keys"],
        "has another shape than config.json implies for": [key for key, *_ in report["mismatched_keys"]],
        "has the unexpected tensor": [key for key in report["unexpected_keys"] if not UNUSED.search(key)],
    }
    for fault, keys in faults.items():
        if keys:
            raise InflightError(f"the checkpoint {fault} {min(keys)}")
    return model.requires_grad_(False)


def place(model: Any, kernels: AnyKernels, activations: torch.dtype, vocab_size: int) -> None:
    """Put a `Weight` in place of each matrix, and move everything else to the device."""
    device = kernels.options.device

    def moved(key: str, tensor: Tensor) -> Tensor:
        learned = isinstance(tensor, torch.nn.Parameter) and tensor.is_floating_point()
        if learned and tensor.dim() >= 2:
            weight = torch.empty((), dtype=torch.float32, device=device).expand(tensor.shape).as_subclass(Weight)
            weight.source, weight.key, weight.kernels = tensor.detach(), key, kernels
            weight.activations, weight.vocabulary = activations, len(tensor) >= vocab_size
            return weight
        if learned:
            finite(key, tensor)
        return tensor.to(device, torch.float32 if tensor.is_floating_point() else None, copy=True)

    placed: dict[int, Tensor] = {}  # by id, so that tied tensors stay one
    for prefix, module in model.named_modules():
        for held in module._parameters, module._buffers:
            for name, tensor in held.items():
                if tensor is not None and id(tensor) not in placed:
                    placed[id(tensor)] = moved(f"{prefix}.{name}", tensor)
                held[name] = placed.get(id(tensor))
