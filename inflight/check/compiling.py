"""Compiles the kernels for a GPU that need not be present, with models that together launch every tile shape."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor

from inflight.check.subject import FP8, Rows
from inflight.kernels.gpu.absent import GPUS, absent_gpu, usage
from inflight.kernels.gpu.backend import TritonKernels
from inflight.kernels.gpu.device import REGISTERS
from inflight.kernels.interface import Draw, KernelOptions
from inflight.kernels.low_rank import laid_out
from inflight.kernels.quantized import Coding, Quantized
from inflight.kernels.reference_checks import MIXED, TOKEN_COUNTS
from inflight.kernels.synthetic import Span, SyntheticBatches, random_codes
from inflight.models.config import ModelConfig, read_config
from inflight.models.decoder import Decoder
from inflight.models.layers.cache import CacheSize
from inflight.models.loading import build_decoder
from inflight.models.shapes import SHAPES

META = torch.device("meta")
LIMITED_SPILL = 256  # bytes, for a tile that was timed with fewer registers than it could use
BASE = SHAPES["llama-3.1-8b"] | {"head_dim": 128}
LARGE = {"hidden_size": 8192, "intermediate_size": 28672, "num_attention_heads": 56}
SMALL = {
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "head_dim": 64,
    "hidden_size": 576,
    "intermediate_size": 1536,
    "vocab_size": 49152,
}
GEMMA = {"model_type": "gemma2", "num_attention_heads": 16, "head_dim": 256, "sliding_window": None}
GEMMA3 = GEMMA | {"model_type": "gemma3", "sliding_window": 512}
WINDOWED = {"model_type": "mistral", "sliding_window": 512}
GPT2 = {"model_type": "gpt2", "activation_function": "gelu", "vocab_size": 50257}
GPT_OSS = {"model_type": "gpt_oss", "intermediate_size": 2880, "num_local_experts": 8, "num_experts_per_tok": 4}
DEEPSEEK = {
    **{"model_type": "deepseek_v3", "q_lora_rank": None, "n_shared_experts": 0, "kv_lora_rank": 512, "v_head_dim": 128},
    **{"qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "first_k_dense_replace": 0},
    **{"n_routed_experts": 16, "num_experts_per_tok": 8, "moe_intermediate_size": 768},
}
GEMMA4 = {"model_type": "gemma4", "num_hidden_layers": 1, "num_key_value_heads": 4, "hidden_size_per_layer_input": 0}
# Its vocabulary stands for a reranker's one output.
MINILM = {"num_attention_heads": 12, "num_key_value_heads": 12, "head_dim": 32, "hidden_size": 384, "vocab_size": 1}

# How each differs from Llama 3.1 8B in bfloat16: in config.json, and in the kernels' options.
VARIANTS: dict[str, tuple[dict[str, Any], dict[str, Any]]] = {
    "8B": ({}, {}),
    "8B, fp8": ({}, FP8),
    "8B, fp8 cache": ({}, {"kv_cache_dtype": "fp8"}),
    "8B, windowed": (WINDOWED, {}),
    "8B, batch-invariant": ({}, {"batch_invariant": True}),
    "70B's widths, heads in sevens, fp8, batch-invariant": (LARGE, FP8 | {"batch_invariant": True}),
    "heads of 64 in threes, float16": (SMALL, {"dtype": torch.float16}),
    "heads of 96, ungrouped": ({"num_key_value_heads": 32, "head_dim": 96}, {}),
    "heads of 32, layer norms, float16": (GPT2 | MINILM, {"dtype": torch.float16, "batch_invariant": True}),
    "heads of 256, capped": (GEMMA, {}),
    "heads of 256, capped, fp8": (GEMMA, FP8),
    "heads of 256, normed, windowed": (GEMMA3, {}),
    "heads of 256, normed, windowed, fp8": (GEMMA3, FP8),
    "sinks, clamped experts": (GPT_OSS, {}),
    "latent, experts in fp8": (DEEPSEEK, FP8 | {"kv_cache_dtype": "auto"}),
    "heads of 512": (GEMMA4, {}),
    "recurrent": ({"model_type": "qwen3_5_text", "full_attention_interval": 2}, {}),
    "8B, int4": ({}, {"quantization": "int4"}),
    "experts in MXFP4": (GPT_OSS, {"stored": Coding("fp4", 32)}),
    "layer norms, float32": (GPT2, {"dtype": torch.float32, "batch_invariant": True}),
}
ADAPTED = "8B", "layer norms, float32"


class NoWeights(NamedTuple):
    coding: Coding | None = None  # of the MLPs and experts

    def take(self, name: str, *shape: int) -> Tensor | Quantized:
        tensor = torch.ones(1) if shape == (1,) else torch.empty(shape, device=META)  # a scalar is read at load
        coded = self.coding and ".mlp." in name and name.endswith("proj.weight")
        return random_codes(self.coding, tensor) if self.coding and coded else tensor

    def has(self, name: str) -> bool:
        return False

    def discard(self, prefix: str) -> None:
        pass

    def finish(self) -> None:
        pass


def meta_model(config: ModelConfig, kernels: TritonKernels) -> Decoder:
    """Of tensors that have shapes and no values."""
    weights = NoWeights(kernels.options.stored)
    return build_decoder(replace(config.with_one_layer_each(), max_positions=1024), kernels, weights)


def compile_kernels(capability: int) -> Rows:
    """A row for each distinct binary, with its `faults`."""
    with absent_gpu(capability) as gpu:
        for variant, (changes, options) in VARIANTS.items():
            if capability < 89 and "kv_cache_dtype" in options:
                continue
            known = len(gpu.compiled)
            kernels = TritonKernels(replace(KernelOptions(device=META, dtype=torch.bfloat16), **options), gpu)
            synthetic_step(meta_model(read_config(BASE | changes), kernels))
            if variant in ADAPTED:
                adapters_step(kernels)
            for name, binary in list(gpu.compiled.values())[known:]:
                used = usage(name, binary)
                wide = capability == 90 and name.startswith(("attention 128", "attention 64", "few_tokens"))
                limited = (binary.metadata.maxnreg or REGISTERS) < REGISTERS
                faults = {
                    "spills registers": used.spilled_bytes > limited * LIMITED_SPILL,
                    "too much shared memory": used.shared_bytes > 1024 * GPUS[capability][1],
                    "no wgmma": wide and used.matrix_instruction != "wgmma",
                }
                found = ", ".join(filter(faults.get, faults))
                yield {"triton": triton.__version__, "variant": variant, **used._asdict(), "faults": found}


def adapters_step(kernels: TritonKernels) -> None:
    """Queries, keys and values, at ranks that take two blocks, none and one."""
    layer, dtype = laid_out(0, [(32, 4096), (0, 1024), (8, 1024)], 4096, META), kernels.options.dtype
    memory, x = (torch.empty((8, width), dtype=dtype, device=META) for width in (layer.size, layer.inputs))
    kernels.low_rank(x, layer, kernels.plan_adapters(memory, x.new_empty(8, dtype=torch.int32)))


def synthetic_step(model: Decoder, spans: Sequence[Span] = MIXED) -> None:
    batches = SyntheticBatches(spans, 16, model.kernels.options.device)
    cache = model.cache_layout.allocate(model.kernels, CacheSize(16, batches.blocks, len(spans)))
    batch = batches.step(groups=len(model.cache_layout.windows))
    for outputs in TOKEN_COUNTS:  # the last layer goes on with these rows only
        logits = model.logits(model.forward(replace(batch, output_rows=batch.output_rows[:outputs]), cache))
    floats = logits.new_empty(len(logits))
    model.kernels.sample(
        logits, Draw(temperature=floats, top_k=floats.int(), top_p=floats, min_p=floats, uniform=floats)
    )
