"""The paged KV cache, and the kernel that rotates a step's queries and keys and fills it."""

from dataclasses import dataclass

import triton
import triton.language as tl
from torch import Tensor

from inflight.kernels.gpu.device import Gpu
from inflight.kernels.gpu.fp8 import saturate
from inflight.kernels.interface import Attention, CacheShape


@dataclass(frozen=True)
class GpuCache:
    shape: CacheShape
    keys: list[Tensor]  # for each layer [blocks, kv_heads, block_size, head_dim]
    values: list[Tensor]  # like keys; for a latent, the keys themselves


@triton.jit(do_not_specialize=["tokens"])
def write_kv_kernel(
    qkv: tl.tensor,  # [tokens, ALL_HEADS, DIM]
    keys: tl.tensor,  # [blocks, KV_HEADS, BLOCK, DIM], with blocks STRIDE apart
    values: tl.tensor,  # like keys
    positions: tl.tensor,  # [tokens]
    slots: tl.tensor,  # [tokens]
    rotary: tl.tensor,  # [positions, TURNING], or None
    query_scales: tl.tensor,  # [positions], or None
    query_weight: tl.tensor,  # [DIM], or None
    key_weight: tl.tensor,  # like query_weight
    value_weight: tl.tensor,  # likewise
    tokens: tl.tensor,
    eps: tl.tensor,
    key_factor: tl.tensor,
    value_factor: tl.tensor,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    ALL_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    TURNING: tl.constexpr,
    STRIDE: tl.constexpr,
    BLOCK: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Norm and rotate queries and keys; store queries in place, and keys and values in their slots.

    A row is one head of one token, held as the two halves that turn into each other. Each half ends with half
    of the elements that do not turn.
    """
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    token, head = rows // ALL_HEADS, rows % ALL_HEADS
    low = tl.arange(0, COLUMNS)[None, :]
    high, turns = low + DIM // 2, low < TURNING // 2
    if TURNING < DIM:
        low, high = tl.where(turns, low, low + TURNING // 2), tl.where(turns, low + TURNING // 2, high)
    slot = tl.load(slots + token, token < tokens, -1)
    inside = (slot >= 0) & (high < DIM)
    is_query, is_value = head < HEADS, head >= HEADS + KV_HEADS
    source = qkv + rows.to(tl.int64) * DIM
    first = tl.load(source + low, inside, 0.0).to(tl.float32)
    second = tl.load(source + high, inside, 0.0).to(tl.float32)
    if query_weight is not None:
        scale = tl.rsqrt(tl.sum(first * first + second * second, 1)[:, None] / DIM + eps)
        weights = tl.where(is_query, query_weight, key_weight)
        if value_weight is not None:
            weights = tl.where(is_value, value_weight, weights)
        normed = ~is_value if value_weight is None else inside
        first *= tl.where(normed, scale * tl.load(weights + low, inside, 0.0), 1.0)
        second *= tl.where(normed, scale * tl.load(weights + high, inside, 0.0), 1.0)
    if rotary is not None:
        angles = rotary + tl.load(positions + token, token < tokens, 0).to(tl.int64) * TURNING
        cos = tl.load(angles + low, inside & turns & ~is_value, 1.0)
        sin = tl.load(angles + high, inside & turns & ~is_value, 0.0)
        first, second = first * cos - second * sin, second * cos + first * sin
    if query_scales is not None:
        factor = tl.load(query_scales + tl.load(positions + token, token < tokens, 0), is_query, 1.0)
        first, second = first * factor, second * factor
    tl.store(source + low, first, inside & is_query)
    tl.store(source + high, second, inside & is_query)
    if keys.dtype.element_ty == tl.float8e4nv:
        stretch = tl.where(is_value, value_factor, key_factor)
        first, second = saturate(first * stretch), saturate(second * stretch)
    place = (slot // BLOCK).to(tl.int64) * STRIDE + ((head - HEADS) % KV_HEADS * BLOCK + slot % BLOCK) * DIM
    tl.store(keys + place + low, first, inside & ~is_query & ~is_value)
    tl.store(keys + place + high, second, inside & ~is_query & ~is_value)
    tl.store(values + place + low, first, inside & is_value)
    tl.store(values + place + high, second, inside & is_value)


def write_kv(gpu: Gpu, qkv: Tensor, attention: Attention, positions: Tensor, slots: Tensor, cache: GpuCache) -> None:
    shape, norms = cache.shape, (attention.query_norm, attention.key_norm, attention.value_norm)
    columns = triton.next_power_of_2(shape.head_dim // 2)
    rows = gpu.elements // (2 * columns)
    gpu.launch(
        write_kv_kernel,
        (triton.cdiv(qkv.numel() // shape.head_dim, rows),),
        qkv,
        cache.keys[attention.layer],
        cache.values[attention.layer],
        positions,
        slots,
        attention.rotary,
        attention.query_scales,
        *(norm and norm.weight for norm in norms),
        len(qkv),
        norms[0].eps if norms[0] else 0.0,
        *attention.cache_factors,
        HEADS=shape.heads,
        KV_HEADS=shape.kv_heads,
        ALL_HEADS=qkv.shape[1] // shape.head_dim,
        DIM=shape.head_dim,
        TURNING=shape.head_dim if attention.rotary is None else attention.rotary.shape[1],
        STRIDE=cache.keys[0].stride(0),
        BLOCK=shape.block_size,
        ROWS=rows,
        COLUMNS=columns,
    )
