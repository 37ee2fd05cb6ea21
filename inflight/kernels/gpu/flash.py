"""The `flash-attn` backend: our kernels, with that library's attention. Version 3 is preferred on Hopper."""

from collections.abc import Callable
from contextlib import suppress
from typing import NoReturn

import torch
from torch import Tensor

from inflight.errors import InflightError
from inflight.kernels.batch import Batch
from inflight.kernels.gpu.backend import TritonKernels, TritonPlan
from inflight.kernels.gpu.cache import GpuCache
from inflight.kernels.gpu.device import Gpu
from inflight.kernels.interface import Attention, CacheShape, KernelOptions
from inflight.kernels.reference import split_heads
from inflight.kernels.states import States

VERSION_2_BLOCK = 256


class FlashKernels(TritonKernels):
    ignores_nan = False  # version 3 may read a block's unwritten values and multiply them by 0

    def __init__(self, options: KernelOptions, gpu: Gpu | None = None) -> None:
        super().__init__(options, gpu)
        if options.dtype == torch.float32 or options.kv_cache_dtype == "fp8" or options.batch_invariant:
            raise InflightError("flash-attn has no float32, fp8 cache or --batch-invariant: use --backend triton.")
        self._version, self._attend = _find_library(self.gpu.capability)
        if self._version == 2:
            self.block_size = VERSION_2_BLOCK

    def allocate(self, shape: CacheShape, blocks: int, memory: Tensor | None = None) -> GpuCache:
        if self._version == 2 and shape.block_size % VERSION_2_BLOCK:
            raise InflightError(f"flash-attn 2 needs a --block-size that is a multiple of {VERSION_2_BLOCK}.")
        if shape.head_dim % 8 or shape.head_dim > 256:
            raise InflightError(f"flash-attn has no heads of size {shape.head_dim}: use --backend triton.")
        if shape.latent:
            raise InflightError("flash-attn has no latent attention: use --backend triton.")
        cache = super().allocate(shape, blocks, memory)
        for stored in cache.keys + cache.values:
            stored.zero_()
        return cache

    def plan(self, batch: Batch, cache: GpuCache, group: int = 0, window: int = 0) -> TritonPlan:
        tables = batch.block_tables[group].index_select(0, batch.seats)
        if window:
            # The library reads whole tiles, which may begin behind the window. So stale entries get the first live one.
            first = (batch.lengths - batch.query_starts.diff() + 1 - window).clamp_(min=0) // cache.shape.block_size
            tables = tables.gather(1, torch.arange(tables.shape[1], device=tables.device).maximum(first[:, None]))
        if self._version == 3:
            return TritonPlan(batch, cache, group, {"page_table": tables, "cache_seqlens": batch.lengths})
        key_starts = torch.nn.functional.pad(batch.lengths, (1, 0)).cumsum(0, dtype=torch.int32)
        longest = tables.shape[1] * cache.shape.block_size
        return TritonPlan(
            batch, cache, group, {"block_table": tables, "cu_seqlens_k": key_starts, "max_seqlen_k": longest}
        )

    def plan_states(self, batch: Batch, states: States) -> NoReturn:
        raise InflightError("flash-attn cannot share its blocks with a recurrent model's states: use --backend triton.")

    def attend(self, qkv: Tensor, attention: Attention, plan: TritonPlan) -> Tensor:
        if attention.sinks is not None:
            raise InflightError("flash-attn has no attention sinks: use --backend triton.")
        batch, cache, _, paging = plan
        return self._attend(
            split_heads(qkv, cache.shape)[0],
            cache.keys[attention.layer].transpose(1, 2),  # the library follows every stride but the last
            cache.values[attention.layer].transpose(1, 2),
            cu_seqlens_q=batch.query_starts,
            max_seqlen_q=len(qkv),  # a bound, since a graph would freeze the true value
            softmax_scale=attention.scale,
            causal=attention.causal,
            window_size=(attention.window - 1, -1),  # the positions seen to either side; -1 for all
            softcap=attention.softcap,
            **paging,
        ).flatten(1)


def _find_library(capability: int) -> tuple[int, Callable[..., Tensor]]:
    if capability == 90:
        with suppress(ImportError):
            from flash_attn_interface import flash_attn_with_kvcache

            return 3, flash_attn_with_kvcache
    try:
        from flash_attn import flash_attn_varlen_func
    except ImportError as error:
        raise InflightError(
            f"Cannot import flash-attn ({error}): pip install flash-attn, or drop --backend."
        ) from error
    return 2, flash_attn_varlen_func
