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
    keys: list[Tensor]  # for each layer [blocks, kv_heads, block_size, head_dim]; FP8 ones have a scale of 1
    values: list[Tensor]  # like keys


@triton.jit(do_not_specialize=["tokens"])
def write_kv_kernel(
    qkv: tl.tensor,  # [tokens, HEADS + 2 * KV_HEADS, DIM]
    keys: tl.tensor,  # [blocks, KV_HEADS, BLOCK, DIM]
    values: tl.tensor,  # like keys
    positions: tl.tensor,  # [tokens]
    slots: tl.tensor,  # [tokens]
    rotary: tl.tensor,  # [positions, DIM], or None
    query_weight: tl.tensor,  # [DIM], or None
    key_weight: tl.tensor,  # like query_weight
    tokens: tl.tensor,
    eps: tl.tensor,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    BLOCK: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Norm and rotate queries and keys; store queries in place, and keys and values in their slots.

    A row is one head of one token, held as the two halves that turn into each other.
    """
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    token, head = rows // (HEADS + 2 * KV_HEADS), rows % (HEADS + 2 * KV_HEADS)
    low = tl.arange(0, COLUMNS)[None, :]
    high = low + DIM // 2
    slot = tl.load(slots + token, token < tokens, -1)
    inside = (slot >= 0) & (high < DIM)
    is_query, is_value = head < HEADS, head >= HEADS + KV_HEADS
    source = qkv + rows.to(tl.int64) * DIM
    first = tl.load(source + low, inside, 0.0).to(tl.float32)
    second = tl.load(source + high, inside, 0.0).to(tl.float32)
    if query_weight is not None:
        scale = tl.rsqrt(tl.sum(first * first + second * second, 1)[:, None] / DIM + eps)
        first *= tl.where(is_value, 1.0, scale * _weights(query_weight, key_weight, low, high < DIM, is_query))
        second *= tl.where(is_value, 1.0, scale * _weights(query_weight, key_weight, high, high < DIM, is_query))
    if rotary is not None:
        angles = rotary + tl.load(positions + token, token < tokens, 0).to(tl.int64) * DIM
        cos = tl.load(angles + low, inside & ~is_value, 1.0)
        sin = tl.load(angles + high, inside & ~is_value, 0.0)
        first, second = first * cos - second * sin, second * cos + first * sin
    tl.store(source + low, first, inside & is_query)
    tl.store(source + high, second, inside & is_query)
    if keys.dtype.element_ty == tl.float8e4nv:
        first, second = saturate(first), saturate(second)
    place = (((slot // BLOCK).to(tl.int64) * KV_HEADS + (head - HEADS) % KV_HEADS) * BLOCK + slot % BLOCK) * DIM
    tl.store(keys + place + low, first, inside & ~is_query & ~is_value)
    tl.store(keys + place + high, second, inside & ~is_query & ~is_value)
    tl.store(values + place + low, first, inside & is_value)
    tl.store(values + place + high, second, inside & is_value)


@triton.jit
def _weights(
    queries: tl.tensor, keys: tl.tensor, columns: tl.tensor, inside: tl.tensor, is_query: tl.tensor
) -> tl.tensor:
    return tl.where(is_query, tl.load(queries + columns, inside, 0.0), tl.load(keys + columns, inside, 0.0))


def write_kv(gpu: Gpu, qkv: Tensor, attention: Attention, positions: Tensor, slots: Tensor, cache: GpuCache) -> None:
    shape, query_norm, key_norm = cache.shape, attention.query_norm, attention.key_norm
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
        query_norm and query_norm.weight,
        key_norm and key_norm.weight,
        len(qkv),
        query_norm.eps if query_norm else 0.0,
        HEADS=shape.heads,
        KV_HEADS=shape.kv_heads,
        DIM=shape.head_dim,
        BLOCK=shape.block_size,
        ROWS=rows,
        COLUMNS=columns,
    )
