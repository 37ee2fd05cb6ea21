"""What a part loads itself with: each method takes tensors from the checkpoint, and hands them to the backend."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cache

import torch
from torch import Tensor

from inflight.errors import InflightError
from inflight.kernels.interface import Activation, AnyKernels, Linear, Norm
from inflight.kernels.quantized import Quantized, dequantized
from inflight.kernels.ranks import RankGroup
from inflight.models.checkpoints.weights import StoredWeights, Weights
from inflight.models.layers.adapters import AdapterLoader
from inflight.models.layers.cache import CacheLayout
from inflight.models.layers.linear import Cut, Dense, Module, StoredRows
from inflight.models.layers.rotary import Rotary

# Where an attention's scale of keys or of values may lie, as llm-compressor, ModelOpt, vLLM and AutoFP8 save it.
CACHE_SCALES = "{0}_scale", "{0}_proj.{0}_scale", "qkv_proj.{0}_scale", "attn.{0}_scale", "kv_scale"
# FP8 is as fine at an eighth of its range. The rest is for values larger than any that the calibration met.
CACHE_HEADROOM = 8


@dataclass(kw_only=True)
class Loader:
    kernels: AnyKernels
    ranks: RankGroup
    weights: Weights
    cache_layout: CacheLayout
    max_positions: int
    norm_eps: float
    # As in `Family`:
    norm_offset: float
    layer_norm: bool
    transposed: bool
    adapters: AdapterLoader | None = None
    _rotary_tables: dict[Rotary, Tensor] = field(default_factory=dict)
    _cache_factors: dict[int, tuple[float, float]] = field(default_factory=dict)
    _join_buffers: dict[tuple[object, ...], Tensor] = field(default_factory=dict)

    def tensor(self, name: str, *shape: int) -> Tensor:
        """Whole, and in a float type."""
        return dequantized(finite(name, self.weights.take(name, *shape)))

    def vector(self, name: str, size: int) -> Tensor:
        """In float32, on the device."""
        return self.tensor(name, size).to(self.kernels.options.device, torch.float32, copy=True)

    def filled(self, size: int, value: float) -> Tensor:
        """Like `vector`, for one that no checkpoint holds."""
        return torch.full((size,), value, dtype=torch.float32, device=self.kernels.options.device)

    def module(self, name: str, outputs: int, inputs: int, biased: bool = False) -> Module:
        """For a part that rearranges a layer's rows before it gives them to `linear`."""
        if self.transposed and not self.weights.has(f"{name}.qweight"):
            weight: Tensor | Quantized = dequantized(self.weights.take(f"{name}.weight", inputs, outputs)).T
        else:
            weight = self.weights.take(f"{name}.weight", outputs, inputs)
        bias = self.tensor(f"{name}.bias", outputs) if biased else None
        return Module(f"{name}.weight", weight, bias, StoredRows(name, outputs, range(outputs)))

    def linear(
        self,
        modules: Sequence[str | Module],
        outputs: Sequence[Cut],
        inputs: Cut,
        *,
        biased: bool = False,
        activation: Activation | None = None,
        gated: bool = False,
        sensitive: bool = False,
    ) -> Dense:
        """One matrix, from a module for each of `outputs` or from one module that holds them all.

        Files are mapped into memory, so what a rank does not hold is never copied.
        """
        weights, biases, origins = [], [], []
        for module, cuts in zip(modules, [[cut] for cut in outputs] if len(modules) > 1 else [outputs], strict=True):
            if isinstance(module, str):
                module = self.module(module, sum(cut.whole for cut in cuts), inputs.whole, biased)
            (name, weight, bias, origin), first = module, 0
            weight = weight.narrow(1, inputs.start, inputs.size)
            for cut in cuts:
                weights.append(finite(name, weight.narrow(0, first + cut.start, cut.size)))
                biases += [] if bias is None else [bias.narrow(0, first + cut.start, cut.size)]
                origins += [origin.narrowed(slice(first + cut.start, first + cut.start + cut.size))] if origin else []
                first += cut.whole
        bias = torch.cat(biases) if biases else None
        if bias is not None and inputs.start:
            bias.zero_()  # the sum over the ranks must hold it once
        joined = self._joined(weights)
        matrix = self.kernels.pack(Linear(joined, bias, activation, gated, sensitive=sensitive))
        low_rank = self.adapters.low_rank(origins, inputs) if self.adapters and len(origins) == len(weights) else None
        return Dense(matrix, inputs.size < inputs.whole, low_rank, isinstance(joined, Quantized))

    def norm(self, module: str, width: int) -> Norm:
        weight = self.vector(f"{module}.weight", width) + self.norm_offset
        return Norm(weight, self.norm_eps, self.vector(f"{module}.bias", width) if self.layer_norm else None)

    def rotary_table(self, rotary: Rotary) -> Tensor:
        """As `Attention.rotary`. Layers that turn alike share one."""
        if rotary not in self._rotary_tables:
            frequencies = torch.tensor(rotary.frequencies, dtype=torch.float32)
            angles = torch.outer(torch.arange(self.max_positions).float(), frequencies)
            table = rotary.amplitude * torch.cat([angles.cos(), angles.sin()], dim=1)
            self._rotary_tables[rotary] = table.to(self.kernels.options.device)
        return self._rotary_tables[rotary]

    def query_scales(self, beta: float, period: int) -> Tensor:
        """As `Attention.query_scales`, for `Rotary.query_growth`."""
        periods = torch.arange(self.max_positions, device=self.kernels.options.device) // period
        return 1 + beta * periods.float().log1p()

    def cache_factors(self, prefix: str, cache_layer: int, borrows: bool) -> tuple[float, float]:
        """As `Attention.cache_factors`, from the checkpoint's k_scale and v_scale. Powers of two round nothing."""
        if self.kernels.options.kv_cache_dtype != "fp8" or not isinstance(weights := self.weights, StoredWeights):
            return 1.0, 1.0
        if borrows:
            return self._cache_factors[cache_layer]

        @cache  # one tensor may be for both
        def factor(name: str | None) -> float:
            if name is None or (scale := weights.take_largest(name)) == 1:  # which is saved for want of a calibration
                return 1.0
            if not 1e-7 < scale < 1e4:
                raise InflightError(f"The tensor {name} is {scale:g}, which is no sound scale: drop --kv-cache-dtype.")
            return 2.0 ** -math.ceil(math.log2(CACHE_HEADROOM * scale))

        names = [[f"{prefix}self_attn.{each.format(side)}" for each in CACHE_SCALES] for side in "kv"]
        keys, values = [next(filter(weights.has, each), None) for each in names]
        factors = self._cache_factors[cache_layer] = factor(keys), factor(values)
        return factors

    def _joined(self, parts: Sequence[Tensor | Quantized]) -> Tensor | Quantized:
        """One under the other. They stay quantized if all are, in the same way."""
        quantized = [part for part in parts if isinstance(part, Quantized)]
        if len(quantized) == len(parts) and all(map(quantized[0].joins, quantized)):
            codes = self._stacked([part.codes for part in quantized])
            scales, zeros = (torch.cat([getattr(part, name) for part in quantized]) for name in ("scales", "zeros"))
            return replace(quantized[0], codes=codes, scales=scales, zeros=zeros)
        return self._stacked([dequantized(part) for part in parts])

    def _stacked(self, parts: list[Tensor]) -> Tensor:
        if len(parts) == 1:
            return parts[0].contiguous()
        # Every layer reuses the first one's buffer. A new one each time would leave holes in the process's heap.
        key = *(part.shape for part in parts), parts[0].dtype
        return torch.cat(parts, out=self._join_buffers.setdefault(key, parts[0].new_empty(0)))


def finite(name: str, weight: Tensor | Quantized) -> Tensor | Quantized:
    tensors = [weight.scales if isinstance(weight, Quantized) else weight]
    if isinstance(weight, Quantized) and weight.code == "fp8":
        tensors.append((weight.codes & 127).amax().view(torch.float8_e4m3fn).float())  # the last code is NaN
    for tensor in tensors:
        # The extremes are NaN if any value is, and are found 50 times as fast as `isfinite` of every value.
        if tensor.is_cpu and not all(map(math.isfinite, tensor.aminmax())):
            raise InflightError(f"The tensor {name} holds NaN or infinity: download it again, or use another model.")
    return weight
