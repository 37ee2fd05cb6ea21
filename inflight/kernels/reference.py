"""The kernels in plain torch: slow, and the specification of the others."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from inflight.kernels.batch import Batch
from inflight.kernels.interface import (
    CLAMP,
    SLOPE,
    Activation,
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
from inflight.kernels.low_rank import factors_of
from inflight.kernels.quantized import dequantized
from inflight.kernels.reference_recurrence import recur
from inflight.kernels.states import States

ACTIVATIONS: dict[str | None, Callable[[Tensor], Tensor]] = {
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "sigmoid": torch.sigmoid,
    "clamped_silu": lambda x: functional.silu(SLOPE * x.clamp(max=CLAMP)) / SLOPE,
}


@dataclass(frozen=True)
class PagedCache:
    shape: CacheShape
    keys: Tensor  # [layers, blocks, block_size, kv_heads, head_dim]
    values: Tensor  # like keys


class PlainMatrix(NamedTuple):
    weight: Tensor
    bias: Tensor | None
    activation: Activation | None
    gated: bool


class PlainRoutes(NamedTuple):
    experts: Tensor  # [tokens, choices]
    weights: Tensor  # like experts


class PlainPlan(NamedTuple):
    batch: Batch
    cache: PagedCache
    group: int


class ReferenceKernels(Kernels[PlainMatrix, PagedCache, PlainPlan]):
    def __init__(self, options: KernelOptions) -> None:
        self.options = options

    @property
    def weight_bytes(self) -> float:
        return self.options.dtype.itemsize

    def pack(self, linear: Linear) -> PlainMatrix:
        placement = self.options.device, self.options.dtype
        bias = None if linear.bias is None else linear.bias.to(*placement, copy=True)
        return PlainMatrix(dequantized(linear.weight).to(*placement, copy=True), bias, linear.activation, linear.gated)

    def stack(self, matrices: Sequence[PlainMatrix]) -> Sequence[PlainMatrix]:
        return matrices

    def block_bytes(self, shape: CacheShape) -> int:
        return shape.elements * self.options.dtype.itemsize

    def allocate(self, shape: CacheShape, blocks: int, memory: Tensor | None = None) -> PagedCache:
        if memory is None:
            memory = pool_memory(self.options.device, blocks, self.block_bytes(shape))
        stored = view_blocks(memory, self.options.dtype, shape).transpose(3, 4)
        return PagedCache(shape, stored[0], stored[-1, ..., -shape.value_dim :])

    def plan(self, batch: Batch, cache: PagedCache, group: int = 0, window: int = 0) -> PlainPlan:
        return PlainPlan(batch, cache, group)

    def embed(self, token_ids: Tensor, table: PlainMatrix) -> Tensor:
        return table.weight[token_ids]

    def norm(self, x: Tensor, norm: Norm) -> Tensor:
        if norm.bias is None:
            return functional.rms_norm(x.float(), x.shape[-1:], norm.weight, norm.eps).to(x.dtype)
        return functional.layer_norm(x.float(), x.shape[-1:], norm.weight, norm.bias, norm.eps).to(x.dtype)

    def linear(self, x: Tensor, matrix: PlainMatrix, addend: Tensor | None = None) -> Tensor:
        product = functional.linear(x, matrix.weight, matrix.bias)
        if addend is not None:
            product += addend
        if matrix.activation is None:
            return product
        if not matrix.gated:
            return ACTIVATIONS[matrix.activation](product)
        gate, up = product.chunk(2, dim=-1)
        if matrix.activation == "clamped_silu":
            up = up.clamp(-CLAMP, CLAMP) + 1
        return ACTIVATIONS[matrix.activation](gate) * up

    def norm_linear(self, residual: Tensor, delta: Tensor | None, norm: Norm, matrix: PlainMatrix) -> Tensor:
        if delta is not None:
            residual += delta
        return self.linear(self.norm(residual, norm), matrix)

    def plan_adapters(self, memory: Tensor, slots: Tensor) -> list[tuple[Tensor, Tensor]]:
        return [(memory[slot], slots == slot) for slot in slots.unique().tolist() if slot >= 0]

    def low_rank(self, x: Tensor, layer: LowRank, plan: list[tuple[Tensor, Tensor]]) -> Tensor:
        result = x.new_zeros((len(x), layer.outputs))
        for adapter, tokens in plan:
            factors = (factors_of(adapter, part, layer.inputs) for part in layer.parts)
            result[tokens] = torch.cat([x[tokens] @ a.T @ b for a, b in factors], dim=1)
        return result

    def join(self, *parts: Tensor) -> Tensor:
        return torch.cat(parts, dim=1)

    def route(self, logits: Tensor, router: Router) -> PlainRoutes:
        scores = logits.float().sigmoid() if router.sigmoid else logits.float().softmax(dim=-1)
        ranks = (scores + router.bias).unflatten(1, (router.groups, -1))
        if dropped := router.groups - router.kept_groups:
            worst = ranks.topk(2).values.sum(dim=-1).topk(dropped, largest=False).indices
            ranks.scatter_(1, worst[..., None].expand(-1, -1, ranks.shape[2]), -torch.inf)
        experts = ranks.flatten(1).sort(descending=True, stable=True).indices[:, : router.choices]
        weights = scores.gather(1, experts)
        if router.normalized:
            weights /= weights.sum(dim=-1, keepdim=True) + 1e-20
        return PlainRoutes(experts, weights * router.scales[experts])

    def grouped_linear(self, x: Tensor, stack: Sequence[PlainMatrix], routes: PlainRoutes | None = None) -> Tensor:
        chosen = routes.experts if routes else torch.arange(len(stack), device=x.device).expand(len(x), -1)
        outputs, inputs = stack[0].weight.shape
        x = x.unflatten(1, (-1, inputs)).expand(*chosen.shape, inputs)
        result = x.new_empty((*chosen.shape, outputs // (1 + stack[0].gated)))
        for index, matrix in enumerate(stack):
            result[chosen == index] = self.linear(x[chosen == index], matrix)
        return result.flatten(1)

    def combine(self, x: Tensor, routes: PlainRoutes) -> Tensor:
        weighted = x.unflatten(1, (routes.weights.shape[1], -1)) * routes.weights[..., None]
        return torch.sum(weighted, dim=1).to(x.dtype)

    def write_kv(self, qkv: Tensor, attention: Attention, plan: PlainPlan) -> None:
        batch, cache, group = plan
        query, key, value = split_heads(qkv, cache.shape)
        for heads, norm in (query, attention.query_norm), (key, attention.key_norm), (value, attention.value_norm):
            if norm is not None:
                heads.copy_(self.norm(heads, norm))
        if attention.rotary is not None:
            cos, sin = attention.rotary[batch.positions, None].chunk(2, dim=-1)
            for heads in query, key:
                turning = heads[..., : attention.rotary.shape[1]]
                first, second = turning.chunk(2, dim=-1)
                turning.copy_(torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1))
        if attention.query_scales is not None:
            query *= attention.query_scales[batch.positions, None, None]
        real = batch.slots[group] >= 0
        slots, block_size = batch.slots[group][real], cache.shape.block_size
        for stored, heads in ((cache.keys, key), (cache.values, value)) if key.shape[1] else ():
            stored[attention.layer, slots // block_size, slots % block_size] = heads[real]

    def attend(self, qkv: Tensor, attention: Attention, plan: PlainPlan) -> Tensor:
        batch, cache, group = plan
        shape = cache.shape
        query = split_heads(qkv, shape)[0]
        result = qkv.new_zeros((len(qkv), shape.heads, shape.value_dim))
        spans = pairwise(batch.query_starts.tolist())
        for (start, end), length, seat in zip(spans, batch.lengths.tolist(), batch.seats.tolist(), strict=True):
            if start == end:
                continue
            # Behind the window the table may be stale, so the first position that any token sees is read instead.
            first = length - (end - start) + 1 - attention.window if attention.window else 0
            columns = torch.arange(length, device=qkv.device)
            read = columns.clamp(min=first)
            blocks = batch.block_tables[group][seat, read // shape.block_size]
            keys, values = (
                stored[attention.layer, blocks, read % shape.block_size]
                .float()
                .repeat_interleave(shape.heads // shape.kv_heads, dim=1)
                for stored in (cache.keys, cache.values)
            )
            scores = torch.einsum("qhd,khd->hqk", query[start:end].float(), keys) * attention.scale
            if attention.softcap:
                scores = attention.softcap * torch.tanh(scores / attention.softcap)
            behind = batch.positions[start:end, None] - columns
            if attention.causal:
                scores.masked_fill_(behind < 0, -torch.inf)
            if attention.window:
                scores.masked_fill_(behind >= attention.window, -torch.inf)
            if attention.sinks is not None:
                scores = torch.cat([scores, attention.sinks[:, None, None].expand(-1, end - start, 1)], dim=-1)
            result[start:end] = torch.einsum("hqk,khd->qhd", scores.softmax(dim=-1)[..., :length], values)
        return result.flatten(1)

    def recur(self, x: Tensor, gates: Tensor, layer: Recurrence, plan: tuple[Batch, States]) -> Tensor:
        return recur(x, gates, layer, *plan)

    def sample(self, logits: Tensor, draw: Draw) -> Tensor:
        below_largest = logits - logits.amax(dim=-1, keepdim=True)
        weights = (below_largest / draw.temperature[:, None]).exp().nan_to_num(0.0).double()
        ranked = weights.sort(dim=-1, descending=True).values
        ranked = ranked * (ranked >= ranked.gather(1, draw.top_k[:, None].long() - 1))
        running = ranked.cumsum(dim=-1)
        last_kept = (running < draw.top_p[:, None] * running[:, -1:]).sum(dim=-1, keepdim=True)
        lightest = torch.maximum(ranked.gather(1, last_kept), draw.min_p[:, None])
        running = (weights * (weights >= lightest)).cumsum(dim=-1)
        chosen = (running > draw.uniform[:, None] * running[:, -1:]).int().argmax(dim=-1)
        return torch.where(draw.temperature == 0, logits.argmax(dim=-1), chosen).int()


def split_heads(qkv: Tensor, shape: CacheShape) -> tuple[Tensor, ...]:
    """Views of the queries, keys and values, each [tokens, its heads, head_dim]."""
    heads = qkv.view(len(qkv), qkv.shape[1] // shape.head_dim, shape.head_dim)
    query, key, value = heads.tensor_split([shape.heads, shape.heads + shape.kv_heads], dim=1)
    return query, key, key[..., -shape.latent :] if shape.latent else value


def pool_memory(device: torch.device, blocks: int, block_bytes: int) -> Tensor:
    """[blocks, bytes] of uint8. A row to spare follows, since a kernel may read a little past a block."""
    return torch.empty((blocks + 1, block_bytes), dtype=torch.uint8, device=device)[:blocks]


def view_blocks(memory: Tensor, dtype: torch.dtype, shape: CacheShape) -> Tensor:
    """The `memory` of `Kernels.allocate`, as [sides, layers, blocks, kv_heads, block_size, head_dim]."""
    size = len(memory), shape.sides, shape.layers, shape.kv_heads, shape.block_size, shape.head_dim
    return memory.view(dtype)[:, : shape.elements].view(size).movedim(0, 2)
