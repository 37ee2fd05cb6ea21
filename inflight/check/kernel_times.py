"""Each kernel's time at the model's shapes, beside torch's and beside the device's ceilings."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from inflight.check.subject import Ceilings, Row, Rows, Subject, measure_ceilings
from inflight.kernels.interface import AnyKernels, Attention, CacheShape, Draw, Linear
from inflight.kernels.reference import ReferenceKernels, pool_memory
from inflight.kernels.reference_checks import ReferenceChecks
from inflight.kernels.states import States, StateShape
from inflight.kernels.synthetic import Span, SyntheticBatches
from inflight.models.config import ModelConfig
from inflight.models.decoder import Decoder

# Sequences and their length.
GPU_GENERATION, CPU_GENERATION = ((1, 32768), (64, 2048), (256, 1024), (1024, 256)), ((1, 4096), (32, 512))
GPU_CONTEXTS, CPU_CONTEXTS = ((64, 128), (4, 2048), (1, 8192)), ((4, 128), (1, 1024))


def attention(subject: Subject) -> Rows:
    ceilings = measure_ceilings(subject)
    yield {"case": "ceilings", "GB/s": ceilings.bytes_per_s / 1e9, "TFLOP/s": ceilings.flops / 1e12}
    for variant, changes in subject.precisions().items():
        model = subject.one_layer(**changes)
        shape, token_bytes = cache_shape(model), model.cache_layout.block_bytes(model.kernels, 16) / 16
        cases = [(count, length, 1) for count, length in (GPU_GENERATION if subject.gpu else CPU_GENERATION)]
        cases += [(count, length, length) for count, length in (GPU_CONTEXTS if subject.gpu else CPU_CONTEXTS)]
        for count, length, queries in cases:
            seconds = attention_seconds(subject, model, [Span(length - queries, queries)] * count)
            read = count * length * token_bytes / seconds
            flops = 2 * count * length * (queries + 1) * shape.heads * shape.head_dim / seconds
            yield {
                "case": f"{'generation' if queries == 1 else 'context'} {count} x {length}",
                "variant": variant,
                "us": seconds * 1e6,
                **({"GB/s": read / 1e9} if queries == 1 else {"TFLOP/s": flops / 1e12}),
                "of ceiling": max(read / ceilings.bytes_per_s, flops / ceilings.flops),
                **({} if changes else _torch_attention(subject, model, count, length, queries)),
            }
        if (state := model.cache_layout.state) and not changes:
            yield from (_recurrence(subject, model.kernels, state, case[0], case[2], ceilings) for case in cases)


def _recurrence(
    subject: Subject, kernels: AnyKernels, shape: StateShape, count: int, tokens: int, ceilings: Ceilings
) -> Row:
    """Its ceiling is to read and write each state once, with three products for each token and element."""
    checks, batch = ReferenceChecks(kernels), SyntheticBatches([Span(1, tokens)] * count, 16, subject.device).step()
    layer, x, gates = checks.make_recurrence(shape, count * tokens)
    states = States.over(pool_memory(subject.device, 1, shape.bytes), shape, count)
    states.seats.zero_()
    inputs = x.to(checks.activations), gates.to(checks.activations)
    seconds = subject.seconds(partial(kernels.recur, *inputs, layer, kernels.plan_states(batch, states)), kernels)
    least = count * shape.bytes * max(2 / ceilings.bytes_per_s, tokens * 6 / 4 / ceilings.flops)
    return {"case": f"recurrence {count} x {tokens}", "us": seconds * 1e6, "of ceiling": least / seconds}


def cache_shape(model: Decoder) -> CacheShape:
    return replace(model.cache_layout.shapes[0], block_size=model.kernels.block_size)


def attention_seconds(subject: Subject, model: Decoder, spans: Sequence[Span]) -> float:
    kernels, checks = model.kernels, ReferenceChecks(model.kernels)
    shape = cache_shape(model)
    layer = Attention(layer=0, scale=shape.head_dim**-0.5)  # with no window, like the rates and torch's times beside it
    batches = SyntheticBatches(spans, shape.block_size, subject.device)
    cache = kernels.allocate(shape, batches.blocks)
    for batch in batches.everything(), batches.step():
        size = len(batch.positions), (shape.heads + 2 * shape.kv_heads) * shape.head_dim
        qkv, plan = torch.randn(size, dtype=checks.activations, device=subject.device), kernels.plan(batch, cache)
        kernels.write_kv(qkv, layer, plan)
    return subject.seconds(partial(kernels.attend, qkv, layer, plan), kernels)


def _torch_attention(subject: Subject, model: Decoder, count: int, length: int, queries: int) -> dict[str, Any]:
    """The times of torch's own attention, on tensors that are not paged."""
    shape, dtype = cache_shape(model), ReferenceChecks(model.kernels).activations
    sizes = (shape.heads, queries), (shape.kv_heads, length), (shape.kv_heads, length)
    q, k, v = (torch.randn((count, *size, shape.head_dim), dtype=dtype, device=subject.device) for size in sizes)
    work = partial(functional.scaled_dot_product_attention, q, k, v, is_causal=queries > 1, enable_gqa=True)
    backends = {"torch flash us": SDPBackend.FLASH_ATTENTION, "cuDNN us": SDPBackend.CUDNN_ATTENTION}
    times: dict[str, Any] = {}
    for name, backend in list(backends.items())[: 1 + subject.gpu]:
        with sdpa_kernel(backend):
            try:
                work()
            except RuntimeError:  # it has no kernel for this case
                continue
            times[name] = subject.seconds(work) * 1e6
    return times


def products_and_sampling(subject: Subject) -> Rows:
    ceilings = measure_ceilings(subject)
    for variant, changes in subject.precisions().items():
        model = subject.one_layer(**changes)
        kernels, config, checks = model.kernels, model.config, ReferenceChecks(model.kernels)
        norm, outputs = checks.make_norm(config.width, False), _gate_and_up(config)
        linear = Linear(checks.random(outputs, config.width), activation="silu", gated=True)
        plain = ReferenceKernels(replace(kernels.options, dtype=checks.activations))
        ours, theirs = kernels.pack(linear), plain.pack(linear)
        weight_bytes = outputs * config.width * kernels.weight_bytes
        flops = ceilings.flops * (2 if kernels.options.quantization in ("int8", "fp8") else 1)
        for tokens in (1, 256, 8192) if subject.gpu else (1, 32, 512):
            x = checks.random(tokens, config.width).to(checks.activations)
            seconds = subject.seconds(partial(kernels.norm_linear, x, None, norm, ours), kernels)
            least = max(weight_bytes / ceilings.bytes_per_s, 2 * tokens * outputs * config.width / flops)
            yield {
                "case": f"norm, gate and up, {tokens} tokens",
                "variant": variant,
                "us": seconds * 1e6,
                "of ceiling": least / seconds,
                "torch us": subject.seconds(partial(plain.norm_linear, x, None, norm, theirs)) * 1e6,
            }
    yield from _sampling(subject, config.vocab_size)


def _gate_and_up(config: ModelConfig) -> int:
    """The outputs of a gated MLP that has as many weights as the first layer's feed-forward, or a token's experts."""
    chosen = (each.choices * each.expert.parameters for each in config.mixtures)
    return next(chosen, config.layers[0].feed_forward.parameters) // (3 * config.width) * 2


def _sampling(subject: Subject, vocabulary: int) -> Rows:
    checks = ReferenceChecks(subject.kernels())
    cases = {"greedy": (0, vocabulary, 1), "temperature": (1, vocabulary, 1), "top-k and top-p": (1, 40, 0.9)}
    for rows in 1, 256 if subject.gpu else 8:
        logits, ones = 3 * checks.random(rows, vocabulary), torch.ones(rows, device=subject.device)
        for case, (temperature, top_k, top_p) in cases.items():
            top_ks = (ones * min(top_k, vocabulary)).int()
            draw = Draw(
                temperature=ones * temperature, top_k=top_ks, top_p=ones * top_p, min_p=ones * 0, uniform=ones / 2
            )
            ours, theirs = (
                subject.seconds(partial(each.sample, logits, draw), each) for each in (checks.kernels, checks.reference)
            )
            yield {"case": f"{case}, {rows} rows", "us": ours * 1e6, "torch us": theirs * 1e6}
