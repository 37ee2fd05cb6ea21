"""Choosing the device, the precision and the kernels."""

import gc
import os
from importlib.util import find_spec
from pkgutil import resolve_name
from typing import Literal, NamedTuple

import torch

from inflight.errors import InflightError
from inflight.host import available_memory
from inflight.kernels.interface import AnyKernels, KernelOptions, Quantization
from inflight.kernels.quantized import BITS, Coding


class Backend(NamedTuple):
    constructor: str  # MODULE:CLASS, imported only once it is chosen
    devices: tuple[str, ...]
    quantizations: tuple[str, ...]
    library: str


BACKENDS = {
    "reference": Backend("inflight.kernels.reference:ReferenceKernels", ("cpu", "cuda"), (), "torch"),
    "cpu": Backend("inflight.kernels.cpu.backend:CpuKernels", ("cpu",), ("int4", "int8"), "numba"),
    "triton": Backend("inflight.kernels.gpu.backend:TritonKernels", ("cpu", "cuda"), ("int4", "fp8"), "triton"),
    "flash-attn": Backend("inflight.kernels.gpu.flash:FlashKernels", ("cuda",), ("int4", "fp8"), "triton"),
}


def choose_kernels(
    *,
    device: str | None = None,
    backend: str | None = None,
    dtype: str = "auto",
    stored_dtype: str = "bfloat16",
    stored: Coding | None = None,
    overflows_float16: bool = False,
    kv_cache_dtype: Literal["auto", "fp8"] = "auto",
    quantization: Quantization | None = None,
    batch_invariant: bool = False,
) -> AnyKernels:
    """The kernels that the settings ask for. The checkpoint's type and coding guide what they leave open."""
    torch_device = choose_device(device, backend)
    on_gpu = torch_device.type == "cuda"
    backend = backend or ("triton" if on_gpu else "cpu")
    chosen = BACKENDS[backend]
    if torch_device.type not in chosen.devices:
        raise InflightError(f"--backend {backend} does not run on {torch_device.type}: drop --backend.")
    if quantization not in (None, *chosen.quantizations):
        raise InflightError(f"The {backend} backend has no {quantization}: use int4, int8 on a CPU or fp8 on a GPU.")
    if kv_cache_dtype == "fp8" and "fp8" not in chosen.quantizations:
        raise InflightError(f"The {backend} backend has no fp8 cache: drop --kv-cache-dtype.")
    if find_spec(chosen.library) is None:
        raise InflightError(f"The {backend} backend needs {chosen.library}: pip install {chosen.library}.")
    capability = torch.cuda.get_device_capability(torch_device) if on_gpu else (0, 0)
    if stored and BITS[stored.code] == 4 and quantization == "int4":
        quantization = None  # rounding again would only add to the error
    if stored and stored.code == "fp8":
        stored_dtype = "bfloat16"
        if not stored.group_size and dtype == "auto" and "fp8" in chosen.quantizations and capability >= (8, 9):
            quantization = quantization or "fp8"  # whose products take a scale for each row
    if overflows_float16 and dtype == "float16" and backend != "cpu":  # whose activations are always float32
        raise InflightError("This model's activations overflow float16: drop --dtype, or use bfloat16 or float32.")
    if dtype == "auto" and on_gpu and overflows_float16:
        dtype = "float32" if capability < (8, 0) else "bfloat16"
    elif dtype == "auto" and on_gpu:
        dtype = "float16" if stored_dtype == "float16" or capability < (8, 0) else "bfloat16"
    elif dtype == "auto":
        dtype = "float32" if backend != "cpu" else "float16" if stored_dtype == "float16" else "bfloat16"
    if backend == "triton" and not on_gpu:
        if dtype == "bfloat16":
            raise InflightError("Triton's interpreter computes bfloat16 wrongly: use --dtype float16 or float32.")
        os.environ["TRITON_INTERPRET"] = "1"
    options = KernelOptions(
        device=torch_device,
        dtype=getattr(torch, dtype),
        kv_cache_dtype=kv_cache_dtype,
        quantization=quantization,
        stored=stored,
        batch_invariant=batch_invariant,
    )
    kernels: AnyKernels = resolve_name(chosen.constructor)(options)
    return kernels


def free_memory(device: torch.device) -> int:
    if device.type != "cuda":
        return available_memory()
    gc.collect()  # so that the memory of an engine that was dropped counts as free
    torch.cuda.empty_cache()
    return torch.cuda.mem_get_info(device)[0]


def choose_device(name: str | None, backend: str | None) -> torch.device:
    name = name or ("cuda" if backend != "cpu" and torch.cuda.is_available() else "cpu")
    kind, _, index = name.partition(":")
    if name == "cpu":
        return torch.device("cpu")
    if kind != "cuda" or not (index or "0").isdigit():
        raise InflightError(f"--device must be cpu, cuda or cuda:N, not {name!r}.")
    if int(index or 0) >= (count := torch.cuda.device_count()):
        advice = "Check that NVIDIA's driver is on the library path" if torch.version.cuda else "Install a CUDA torch"
        raise InflightError(
            f"There is no {name}: torch sees {count} GPUs. {'Choose one of them' if count else advice}, "
            "or use --device cpu."
        )
    return torch.device("cuda", int(index or 0))
