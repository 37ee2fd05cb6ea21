"""The `triton` backend."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
import triton
from torch import Tensor
from torch.nn import functional

from inflight.errors import InflightError
from inflight.kernels.batch import Batch
from inflight.kernels.gpu import experts, recurrence
from inflight.kernels.gpu.attention import attend, merge
from inflight.kernels.gpu.cache import GpuCache, write_kv
from inflight.kernels.gpu.codes import INT4_GROUP, multiply_codes, pack_codes
from inflight.kernels.gpu.device import Gpu, find_gpu
from inflight.kernels.gpu.fp8 import FP8, quantize_weight
from inflight.kernels.gpu.low_rank import TOKENS, GpuAdapters, low_rank
from inflight.kernels.gpu.matmul import GpuMatrix, multiply, multiply_few
from inflight.kernels.gpu.plan import AttentionPlanner
from inflight.kernels.gpu.rows import ScaledRows, activate, norm_rows
from inflight.kernels.gpu.sampling import sample
from inflight.kernels.gpu.tiles import product_tile
from inflight.kernels.interface import (
    Attention,
    CacheShape,
    Draw,
    KernelOptions,
    Kernels,
    Linear,
    LowRank,
    Norm,
    Recurrence,
    Router,
)
from inflight.kernels.low_rank import tiles_of
from inflight.kernels.quantized import Quantized, dequantized, round_to_int4
from inflight.kernels.reference import view_blocks
from inflight.kernels.states import States


class TritonPlan(NamedTuple):
    batch: Batch
    cache: GpuCache
    group: int
    attention: Any  # whatever the backend's `attend` wants


class TritonKernels(Kernels[GpuMatrix, GpuCache, TritonPlan]):
    capturable = True

    def __init__(self, options: KernelOptions, gpu: Gpu | None = None) -> None:
        self.options = options
        self.gpu = gpu or find_gpu(options.device)
        self.needs_warmup = not self.gpu.interpreted
        self._cache_dtype = FP8 if options.kv_cache_dtype == "fp8" else options.dtype
        if self.gpu.capability < 80:
            raise InflightError("The triton backend needs a GPU of compute capability 8.0: use --backend reference.")
        if self.gpu.capability < 89 and "fp8" in (options.quantization, options.kv_cache_dtype):
            raise InflightError("fp8 needs a GPU of compute capability 8.9: drop --quantization and --kv-cache-dtype.")
        if self.gpu.interpreted:
            _check_interpreter()

    def pack(self, linear: Linear) -> GpuMatrix:
        options, weight, scales = self.options, linear.weight, None
        device, dtype = options.device, options.dtype
        bias = None if linear.bias is None else linear.bias.to(device, dtype, copy=True)
        # Logits keep their precision, and so do the layers that a checkpoint in FP8 has spared.
        spared = linear.vocabulary or linear.sensitive or (options.stored == ("fp8", 0) and isinstance(weight, Tensor))
        if options.quantization == "int4" and not spared:
            floats = functional.pad(dequantized(weight).to(device).float(), (0, -weight.shape[1] % INT4_GROUP))
            rounded = round_to_int4(floats, INT4_GROUP, lambda scales: scales.to(dtype).float())
            return pack_codes(linear, rounded.narrow(1, 0, weight.shape[1]), bias, options)
        if options.quantization == "fp8" and not spared and not any(side % 16 for side in weight.shape):
            if isinstance(weight, Quantized) and weight.code == "fp8" and weight.scales.shape[1] == 1:
                own = weight.codes.view(FP8), weight.scales.flatten()[None]
                weight, scales = (each.to(device, copy=True).contiguous() for each in own)
            else:
                weight, scales = quantize_weight(dequantized(weight).to(device).contiguous())
        elif isinstance(weight, Quantized):
            return pack_codes(linear, weight, bias, options)
        else:
            weight = weight.to(device, dtype, copy=True).contiguous()
        tile = (
            None
            if self.options.batch_invariant or linear.vocabulary or linear.sensitive
            else product_tile(self.gpu, weight)
        )
        return GpuMatrix(weight, scales, bias, linear.activation, linear.gated, tile)

    def block_bytes(self, shape: CacheShape) -> int:
        return shape.elements * self._cache_dtype.itemsize

    def allocate(self, shape: CacheShape, blocks: int, memory: Tensor | None = None) -> GpuCache:
        if memory is None:
            size = blocks, shape.kv_heads, shape.block_size, shape.head_dim
            empty = partial(torch.empty, size, dtype=self._cache_dtype, device=self.options.device)
            sides = [[empty() for _ in range(shape.layers)] for _ in range(shape.sides)]
        else:
            sides = [list(side) for side in view_blocks(memory, self._cache_dtype, shape)]
        return GpuCache(shape, sides[0], sides[-1])

    def plan(self, batch: Batch, cache: GpuCache, group: int = 0, window: int = 0) -> TritonPlan:
        planner = AttentionPlanner(self.gpu, batch, batch.block_tables[group], window, cache.shape, self.options)
        return TritonPlan(batch, cache, group, planner.plan())

    def embed(self, token_ids: Tensor, table: GpuMatrix) -> Tensor:
        return table.weight.index_select(0, token_ids)

    def norm(self, x: Tensor, norm: Norm) -> Tensor:
        return norm_rows(self.gpu, x, None, norm, quantize=False).values

    def linear(self, x: Tensor, matrix: GpuMatrix, addend: Tensor | None = None) -> Tensor:
        rows = ScaledRows(x, None) if matrix.scales is None else norm_rows(self.gpu, x, None, None, quantize=True)
        return self._product(rows, matrix, addend)

    def norm_linear(self, residual: Tensor, delta: Tensor | None, norm: Norm, matrix: GpuMatrix) -> Tensor:
        return self._product(norm_rows(self.gpu, residual, delta, norm, matrix.scales is not None), matrix)

    def mlp(self, residual: Tensor, delta: Tensor | None, norm: Norm, up: GpuMatrix, down: GpuMatrix) -> Tensor:
        rows = norm_rows(self.gpu, residual, delta, norm, up.scales is not None)
        if down.scales is None or not up.activation or up.takes_few(rows):
            return self.linear(self._product(rows, up), down)
        product = self._multiply(rows, up)
        return self._product(activate(self.gpu, product, up.activation, up.gated, quantize=True), down)

    def _product(self, rows: ScaledRows, matrix: GpuMatrix, addend: Tensor | None = None) -> Tensor:
        if matrix.takes_few(rows) and addend is None:
            return multiply_few(self.gpu, self.options.dtype, rows, matrix)
        product = self._multiply(rows, matrix)
        if addend is not None:
            product += addend
        return activate(self.gpu, product, matrix.activation, matrix.gated).values if matrix.activation else product

    def _multiply(self, rows: ScaledRows, matrix: GpuMatrix) -> Tensor:
        if matrix.coding:
            return multiply_codes(self.gpu, self.options, rows.values, matrix)
        return multiply(self.gpu, self.options, rows, matrix)

    def write_kv(self, qkv: Tensor, attention: Attention, plan: TritonPlan) -> None:
        write_kv(self.gpu, qkv, attention, plan.batch.positions, plan.batch.slots[plan.group], plan.cache)

    def attend(self, qkv: Tensor, attention: Attention, plan: TritonPlan) -> Tensor:
        """The results for padding tokens are left unwritten."""
        batch, cache, group, (launches, split) = plan
        out = qkv.new_empty((len(qkv), cache.shape.heads * cache.shape.value_dim))
        for launch in launches:
            attend(self.gpu, (qkv, out, batch.positions, batch.block_tables[group]), attention, cache, launch, split)
        if not self.options.batch_invariant:
            merge(self.gpu, out, cache.shape, split, attention.sinks)
        return out

    def plan_adapters(self, memory: Tensor, slots: Tensor) -> GpuAdapters:
        return GpuAdapters(memory, slots, tiles_of(slots, len(memory), TOKENS.value))

    def low_rank(self, x: Tensor, layer: LowRank, plan: GpuAdapters) -> Tensor:
        return low_rank(self.gpu, x, layer, plan)

    def join(self, *parts: Tensor) -> Tensor:
        return torch.cat(parts, dim=1)

    def stack(self, matrices: Sequence[GpuMatrix]) -> GpuMatrix:
        return experts.stack(matrices)

    def route(self, logits: Tensor, router: Router) -> experts.GpuRoutes:
        return experts.route(self.gpu, logits, router)

    def grouped_linear(self, x: Tensor, stack: GpuMatrix, routes: experts.GpuRoutes | None = None) -> Tensor:
        flat = stack.reordered(x.view(-1, stack.inputs or stack.weight.shape[2]))
        rows = ScaledRows(flat, None) if stack.scales is None else norm_rows(self.gpu, flat, None, None, quantize=True)
        return experts.multiply_groups(self.gpu, self.options, len(x), rows, stack, routes)

    def combine(self, x: Tensor, routes: experts.GpuRoutes) -> Tensor:
        return experts.combine(self.gpu, x, routes)

    def plan_states(self, batch: Batch, states: States) -> recurrence.StatePlan:
        return recurrence.plan_states(batch, states, self.options)

    def recur(self, x: Tensor, gates: Tensor, layer: Recurrence, plan: recurrence.StatePlan) -> Tensor:
        return recurrence.recur(self.gpu, x, gates, layer, plan)

    def sample(self, logits: Tensor, draw: Draw) -> Tensor:
        return sample(self.gpu, logits, draw)


def _check_interpreter() -> None:
    if isinstance(triton.language.sum, triton.JITFunction):
        raise InflightError("Triton was imported for a GPU, and cannot run on the CPU now: set TRITON_INTERPRET=1.")
    release = tuple(map(int, triton.__version__.split(".")[:2]))
    if release < (3, 8) and np.lib.NumpyVersion(np.__version__) >= "2.4.0":
        raise InflightError("This Triton's interpreter fails with NumPy 2.4 and later: pip install 'triton>=3.8'.")
