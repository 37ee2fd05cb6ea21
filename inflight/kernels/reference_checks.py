"""Comparing a backend's kernels with those of `reference.py`.

Each error is the worst row's distance from the reference's, divided by what the precision allows. Up to 1 passes.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from inflight.kernels.interface import (
    Activation,
    AnyKernels,
    Attention,
    CacheShape,
    Draw,
    Linear,
    Norm,
    Recurrence,
    Router,
)
from inflight.kernels.low_rank import factors_of, laid_out
from inflight.kernels.quantized import Coding, Quantized
from inflight.kernels.reference import ReferenceKernels, pool_memory
from inflight.kernels.states import COPIES, COPY_TABLES, States, StateShape
from inflight.kernels.synthetic import Span, SyntheticBatches, random_codes

TOLERANCES = {torch.float32: 1e-4, torch.float16: 4e-3, torch.bfloat16: 3e-2}
QUANTIZED_TOLERANCES = {None: 0, "int4": 0.25, "int8": 0.15, "fp8": 0.15}
FEW = 256  # a size for the side of a test matrix that the kernel in question is not specialised on
DISTINCT_EXPERTS = 7  # the others repeat them, which spares the reference memory
TOKEN_COUNTS = 3, 19, 35  # a GPU has a kernel for up to 16 tokens, one for up to 32, and one for more
CODED_TOKEN_COUNTS = *TOKEN_COUNTS, 67  # and for quantized weights, one for more than 64
RECURRENCE_TOLERANCE = 1e-2  # beside 16-bit activations, products of states may be in TF32
FP8_CACHE_TOLERANCE = 3e-2  # the reference's cache is rounded too, but a near tie may go the other way
FP8_QUERY_TOLERANCE = 0.1  # with FP8 weights too, a backend may round queries. That gives about 0.03

# Every path of attention: a long sequence, five that share its prefix, drafts, block edges, a context and a chunk.
MIXED = (
    Span(700, 1),
    *(Span(520 + 7 * index, 1, 520) for index in range(5)),
    Span(29, 4),
    *(Span(cached, 1) for cached in (0, 15, 16, 63, 64)),
    Span(0, 50),
    Span(600, 29),
)
# Every path of a recurrence, as steps over one text. For each seat: its span, the drafts that it replays and that it
# has, and where it is copied. A span begins from the copy at its start, if there is one.
RECURRENT_STEPS = (
    ((Span(0, 75), 0, 0, 16, 56), (Span(0, 1), 0, 0, 0, 0), (Span(0, 9), 0, 0, 2, 0)),
    ((Span(75, 5), 0, 4, 78, 0), (Span(56, 40), 0, 0, 0, 0), (Span(9, 1), 0, 0, 10, 0)),
    ((Span(79, 3), 3, 2, 78, 0), (Span(16, 2), 0, 0, 0, 0), (Span(2, 1), 0, 0, 0, 0)),
    ((Span(81, 1), 1, 2, 0, 0), (Span(78, 2), 0, 0, 0, 0), (Span(10, 1), 0, 0, 0, 0)),
)
WIDEST_WINDOW = 560  # the five still fit in it, and the chunk does not


class ReferenceChecks:
    def __init__(self, kernels: AnyKernels, pooled: int = 0) -> None:
        """If caches lie in memory that they share with other shapes or with states, `pooled` is a block's bytes."""
        self.kernels, self.options, self._pooled = kernels, kernels.options, pooled
        self.reference = ReferenceKernels(replace(self.options, dtype=torch.float32))
        self._product_tolerance = QUANTIZED_TOLERANCES[self.options.quantization]
        self._generator = torch.Generator(self.options.device).manual_seed(0)
        table = kernels.pack(Linear(self.random(16, 16), vocabulary=True))
        self.activations = kernels.embed(torch.zeros(1, dtype=torch.int32, device=self.options.device), table).dtype

    def random(self, *size: int) -> Tensor:
        """float32 values that the backend's type holds exactly."""
        return torch.randn(size, generator=self._generator, device=self.options.device).to(self.options.dtype).float()

    def make_norm(self, width: int, biased: bool) -> Norm:
        return Norm(1 + self.random(width) / 4, 1e-5, self.random(width) / 4 if biased else None)

    def _given(self, x: Tensor) -> Tensor:
        return x.to(self.activations, copy=True)

    def _error(self, ours: Tensor, theirs: Tensor, least_tolerance: float = 0) -> float:
        distance = (ours.float() - theirs).norm(dim=-1) / theirs.norm(dim=-1)
        return float(distance.nan_to_num(torch.inf).max()) / max(TOLERANCES[self.options.dtype], least_tolerance)

    def product(
        self,
        outputs: int = FEW,
        inputs: int = FEW,
        *,
        biased: bool = False,
        activation: Activation | None = None,
        gated: bool = False,
        sensitive: bool = False,
        norm: Norm | None = None,
        tokens: int = 19,
        coding: Coding | None = None,
    ) -> float:
        """Of `linear`, with and without an addend. Or, given a norm, of `norm` and `norm_linear`."""
        kind = {"activation": activation, "gated": gated, "sensitive": sensitive}
        ours, theirs = self._matrices(outputs, inputs, biased, coding, **kind)
        x, delta = self.random(tokens, inputs) + 0.5, self.random(tokens, inputs)
        tolerance = self._product_tolerance
        if norm is None:
            addend = delta[:, torch.arange(outputs, device=x.device) % inputs]
            return max(
                self._error(
                    self.kernels.linear(self._given(x), ours, given), self.reference.linear(x, theirs, added), tolerance
                )
                for given, added in ((None, None), (self._given(addend), addend))
            )
        residual = self._given(x)
        errors = [self._error(self.kernels.norm(residual, norm), self.reference.norm(x, norm))]
        for given, added in (None, None), (self._given(delta), delta):
            product = self.kernels.norm_linear(residual, given, norm, ours)
            errors.append(self._error(product, self.reference.norm_linear(x, added, norm, theirs), tolerance))
        return max(*errors, self._error(residual, x))

    def layer(self, outputs: int, inputs: int, **kind: Any) -> float:
        """`product` by each of the kernels that a layer can meet. Which those are depends on its shape."""
        return max(
            self.product(outputs, inputs, tokens=tokens, coding=coding, **kind)
            for coding in dict.fromkeys([self.options.stored, None])  # a quantized checkpoint leaves some as floats
            for tokens in (CODED_TOKEN_COUNTS if self.keeps_codes(coding) else TOKEN_COUNTS)
        )

    def keeps_codes(self, coding: Coding | None) -> bool:
        return bool(coding) or self.options.quantization == "int4"

    def logits(self, count: int, width: int, biased: bool = False) -> float:
        """Of a product that gives logits, unquantized. Its kernel depends only on whether 16 divides their count."""
        return self.product(FEW + count % 16, width, biased=biased, sensitive=True, norm=self.make_norm(width, False))

    def mlp(self, width: int, inner: int, activation: Activation, gated: bool, biased: bool) -> dict[str, float]:
        """Of each of its layers, and of the two in a row."""
        kind: dict[str, Any] = {"biased": biased, "activation": activation, "gated": gated}
        outputs = inner * (1 + gated)
        errors = {"activation": self.layer(outputs, width, **kind), "linear": self.layer(width, inner, biased=biased)}
        matrices = partial(self._matrices, coding=self.options.stored)
        ours, theirs = zip(matrices(outputs, FEW, **kind), matrices(FEW, inner), strict=True)
        x, norm = self.random(TOKEN_COUNTS[-1], FEW), self.make_norm(FEW, False)
        results = self.kernels.mlp(self._given(x), None, norm, *ours), self.reference.mlp(x, None, norm, *theirs)
        return errors | {"mlp": self._error(*results, self._product_tolerance)}

    def _matrices(
        self, outputs: int, inputs: int, biased: bool = False, coding: Coding | None = None, **kind: Any
    ) -> tuple[Any, Any]:
        """A random layer, packed by the backend and by the reference."""
        weight = torch.empty((outputs, inputs), dtype=self.options.dtype, device=self.options.device)
        weight.normal_(std=inputs**-0.5, generator=self._generator)
        linear = Linear(self._stored(weight, coding), self.random(outputs) if biased else None, **kind)
        return self.kernels.pack(linear), self.reference.pack(linear)

    def _stored(self, weight: Tensor, coding: Coding | None) -> Tensor | Quantized:
        """With a coding, a quantized matrix of as large weights."""
        return random_codes(coding, weight, self._generator) if coding else weight

    def experts(
        self,
        router: Router,
        *,
        biased: bool = False,
        activation: Activation = "silu",
        tokens: int = 19,
        side: int = 64,
        inner: int = 64,
        coding: Coding | None = None,
    ) -> float:
        """Of `route`, `grouped_linear`, `combine` and `multiply_add`. One token's logits are NaN, and harm no other."""
        count, dtype = len(router.bias), self.options.dtype
        router = replace(router, bias=self.random(count) / 8 * router.sigmoid, scales=1 + self.random(count) / 4)

        def layers(outputs: int, inputs: int, *options: Any) -> list[Linear]:
            weights = ((self.random(outputs, inputs) * 2 * inputs**-0.5).to(dtype) for _ in range(DISTINCT_EXPERTS))
            return [
                Linear(self._stored(it, coding), self.random(outputs) if biased else None, *options) for it in weights
            ]

        ups, downs = layers(2 * inner, side, activation, True), layers(side, inner)
        # Logits that are far apart, so that no rounding changes a choice.
        logits = (self.random(tokens + 1, count).argsort(dim=1) * (6 / count) - 2.9).to(dtype).float()
        x, factor, addend = (size * self.random(tokens + 1, side) for size in (2, 1, 1))
        logits[0] = torch.nan

        def mixed(kernels: AnyKernels, given: Callable[[Tensor], Tensor]) -> Tensor:
            routes, hidden = kernels.route(given(logits), router), given(x)
            for linears in ups, downs:
                stack = kernels.stack((list(map(kernels.pack, linears)) * count)[:count])
                hidden = kernels.grouped_linear(hidden, stack, routes)
            result = kernels.combine(hidden, routes)
            for scale, added in (given(factor), None), (0.5, given(addend)), (given(factor[:, :1]), None):
                kernels.multiply_add(result, scale, added)
            return result[1:]

        return self._error(
            mixed(self.kernels, self._given), mixed(self.reference, torch.clone), 2 * self._product_tolerance
        )

    def low_rank(self, inputs: int, parts: Sequence[tuple[int, int]], tokens: int = 53) -> float:
        """`parts` has the rank and the columns of each. One token is NaN, and harms no other."""
        kernels, device, layer = self.kernels, self.options.device, laid_out(64, parts, inputs, self.options.device)
        memory = torch.zeros((4, 64 + layer.size), device=device)
        for factor in (each for row in memory for part in layer.parts for each in factors_of(row, part, inputs)):
            factor.copy_(self.random(*factor.shape) / 8)
        slots = torch.tensor([3, -1, 0, 3, 3, 1, 3] * tokens, dtype=torch.int32, device=device)[:tokens]
        x, held = self.random(tokens, inputs), kernels.adapter_memory(*memory.shape).copy_(memory).to(device)
        x[0] = torch.nan
        ours = kernels.low_rank(self._given(x), layer, kernels.plan_adapters(held, slots))
        theirs = self.reference.low_rank(x, layer, self.reference.plan_adapters(memory, slots))
        return self._error(ours[1:] + 0.01, theirs[1:] + 0.01)  # the base's rows have no length

    def by_head(self, heads: int, outputs: int, inputs: int, tokens: int = 19) -> float:
        """Of `grouped_linear` without routes. A GPU has another tile for up to 16 tokens."""
        kernels, weights, x = self.kernels, self.random(heads, outputs, inputs), self.random(tokens, heads * inputs)
        stack = kernels.stack([kernels.pack(Linear(weight, sensitive=True)) for weight in weights])
        expected = torch.einsum("thi,hoi->tho", x.view(tokens, heads, inputs), weights).flatten(1)
        tolerance = self._product_tolerance
        return max(
            self._error(kernels.grouped_linear(self._given(x[:count]), stack), expected[:count], tolerance)
            for count in (3, tokens)
        )

    def attention(
        self,
        shape: CacheShape,
        attention: Attention,
        spans: Sequence[Span] = MIXED,
        padding: int = 3,
        borrows: bool = False,
    ) -> float:
        """Of `write_kv` and `attend`, over a cache that has NaN wherever nothing was written or is still seen.

        If the layer `borrows` another's keys and values, the step is given again with its queries alone.
        """
        layers = 1 if 0 < self._pooled < self.kernels.block_bytes(replace(shape, layers=2)) else 2
        shape, batches = replace(shape, layers=layers), SyntheticBatches(spans, shape.block_size, self.options.device)
        positions, dim = max(span.cached + span.new for span in spans) + shape.block_size, shape.head_dim
        # A trained model's head norms can be large enough to blow rounding up past any tolerance.
        norms = [name for name in ("query_norm", "key_norm", "value_norm") if getattr(attention, name)]
        changes: dict[str, Any] = {name: self.make_norm(dim, False) for name in norms}
        if attention.rotary is not None:
            angles = 3 * self.random(positions, (attention.rotary.shape[-1] or dim) // 2)
            changes["rotary"] = torch.cat([angles.cos(), angles.sin()], dim=1)
        if attention.query_scales is not None:
            changes["query_scales"] = 1 + self.random(positions) / 4
        if attention.sinks is not None:
            changes["sinks"] = 3 + self.random(shape.heads)
        changes["cache_factors"] = 1.0, 1.0  # which suit the trained model's keys and values
        # With queries and keys near 1, a scale that suits trained ones could make the softmax a maximum.
        attention = replace(attention, layer=layers - 1, scale=min(attention.scale, 2 * dim**-0.5), **changes)
        memory = pool_memory(self.options.device, batches.blocks, self._pooled) if self._pooled else None
        cache = self.kernels.allocate(shape, batches.blocks, memory)
        reference_cache = self.reference.allocate(shape, batches.blocks)
        attention = replace(attention, window=min(attention.window, WIDEST_WINDOW))
        window, unwritten = attention.window, torch.nan if self.kernels.ignores_nan else 100
        for batch, factor in (
            (batches.everything(), unwritten),
            (batches.history(), 1),
            (batches.step(padding, window), 1),
        ):
            qkv = self.random(len(batch.positions), (shape.heads + shape.sides * shape.kv_heads) * dim) * factor
            if window:
                qkv[batch.slots[0] // shape.block_size == batches.unused_block] = torch.nan
            given, plan = self._given(qkv), self.kernels.plan(batch, cache, window=window)
            reference_plan = self.reference.plan(batch, reference_cache, window=window)
            self.kernels.write_kv(given, attention, plan)
            self.reference.write_kv(qkv, attention, reference_plan)
        if borrows:
            given = self._given(qkv := self.random(len(qkv), shape.heads * dim))
            self.kernels.write_kv(given, attention, plan)
            self.reference.write_kv(qkv, attention, reference_plan)
        fp8 = self.options.kv_cache_dtype == "fp8"
        for stored in (reference_cache.keys, reference_cache.values) if fp8 else ():
            stored.copy_(stored.to(torch.float8_e4m3fn))
        ours, theirs = (
            self.kernels.attend(given, attention, plan),
            self.reference.attend(qkv, attention, reference_plan),
        )
        real = len(qkv) - padding
        sharpness = max(attention.scale * shape.head_dim**0.5, 1)  # an error in a score grows with the score
        tolerance = FP8_QUERY_TOLERANCE * sharpness if self.options.quantization == "fp8" else FP8_CACHE_TOLERANCE
        return self._error(ours[:real], theirs[:real], tolerance if fp8 else 0)

    def make_recurrence(self, shape: StateShape, tokens: int) -> tuple[Recurrence, Tensor, Tensor]:
        """The last of the shape's layers, and its inputs and gates."""
        heads = shape.key_heads * shape.group
        layer = Recurrence(
            layer=shape.layers - 1,
            convolution=self.random(shape.key_heads, shape.taps, shape.channels) / 2,
            rates=(self.random(heads) - 4).exp(),  # slow, so that a wrong state shows
            biases=self.random(heads),
            norm=self.make_norm(shape.value_dim, False),
        )
        width = shape.key_heads * shape.channels + heads * shape.value_dim
        return layer, self.random(tokens, width), self.random(tokens, 2 * heads)

    def recurrence(self, shape: StateShape, padding: int = 2) -> float:
        """Of `recur`, over states that are NaN until written, against the reference's one pass over the text."""
        shape, device = replace(shape, layers=2, drafts=4), self.options.device
        layer, x, gates = self.make_recurrence(shape, 96)
        size, copies = -(-shape.bytes // (block_bytes := 7 * 4 * shape.row)), (0, 2, 10, 16, 56, 78)
        states = States.over(pool_memory(device, len(copies) * size, block_bytes).fill_(255), shape, 3)
        tables = dict(zip(copies, self.random(len(copies) * size).argsort().chunk(len(copies)), strict=True))
        theirs = self.reference.recur(x, gates, layer, (SyntheticBatches([Span(0, 96)], 16, device).step(), states))
        states.seats.fill_(torch.nan)
        errors, tolerance = [], 0 if self.activations == torch.float32 else RECURRENCE_TOLERANCE
        for step in RECURRENT_STEPS:
            batch = SyntheticBatches([span for span, *_ in step], 16, device).step(padding)
            batch.seats[: len(step)] = torch.tensor(seats := (2, 0, 1))
            for seat, (span, *marks) in zip(seats, step, strict=True):
                states.marks[seat, :COPY_TABLES] = torch.tensor(marks)
                states.marks[seat, COPY_TABLES:] = torch.cat([tables[at] for at in marks[-COPIES:]])
                if span.cached in copies[1:]:
                    states.restore(seat, tables[span.cached])
            rows, plan = batch.positions, self.kernels.plan_states(batch, states)
            ours = self.kernels.recur(self._given(x[rows]), self._given(gates[rows]), layer, plan)
            errors.append(self._error(ours[:-padding], theirs[rows[:-padding]], tolerance))
        return max(errors)

    def sample(self, vocabulary: int) -> float:
        """The number of rows that draw another token than the reference does, doubled."""
        cases = [  # temperature, top_k, top_p, min_p
            (0, vocabulary, 1, 0),
            (1e-8, vocabulary, 1, 0),
            (1, vocabulary, 1, 0),
            (3, min(20, vocabulary), 1, 0),
            (1, vocabulary, 0.7, 0),
            (1, vocabulary, 0, 0),
            (2, vocabulary, 1, 0.2),
            (3, min(50, vocabulary), 0.6, 0.01),
            (2, vocabulary, 0.9, 0),  # these two keep more tokens than a GPU has room for in registers
            (3, vocabulary // 3 + 1, 0.8, 0),
        ] * 2
        temperature, top_k, top_p, min_p = torch.tensor(cases, device=self.options.device).T.contiguous()
        logits = 3 * self.random(len(cases), vocabulary)
        logits[:, 1::7] = -torch.inf
        uniform = 0.01 + 0.98 * torch.rand(len(cases), generator=self._generator, device=self.options.device)
        draw = Draw(temperature=temperature, top_k=top_k.int(), top_p=top_p, min_p=min_p, uniform=uniform)
        tokens = self.kernels.sample(logits, draw)
        # Sums in another order may tip a draw that falls between two tokens, or the last token that top-p keeps.
        wrong = torch.ones_like(tokens, dtype=torch.bool)
        for near in top_p, top_p * (1 - 1e-5), (top_p * (1 + 1e-5)).clamp(max=1):
            draws = (replace(draw, top_p=near, uniform=uniform + nudge) for nudge in (-2e-5, 2e-5))
            least, most = (self.reference.sample(logits, each) for each in draws)
            wrong &= (tokens < least) | (tokens > most)
        return 2.0 * wrong.sum().item()
