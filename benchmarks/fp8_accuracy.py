"""What the GPU's FP8 settings cost on real weights, simulated on a CPU: transformers in float32, rounded as they round.

python benchmarks/fp8_accuracy.py [MODEL]
"""

import sys

import torch
import transformers
from accuracy import MODEL, logprobs_of, prose, report
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from inflight.kernels.gpu.fp8 import FP8, LARGEST, quantize_weight

SETTINGS = {
    "--kv-cache-dtype fp8": {"cache"},
    "--quantization fp8": {"products"},
    "both": {"cache", "products"},
    "both, with FP8 queries": {"cache", "products", "queries"},
}


def rounded_rows(x: torch.Tensor) -> torch.Tensor:
    values, scales = quantize_weight(x.flatten(0, -2))
    return (values.float() * scales.T).view(x.shape)


def simulated(name: str, rounded: set[str]) -> torch.nn.Module:
    def attend(module, query, key, value, *rest, **options):
        if "cache" in rounded:
            key, value = (x.clamp(-LARGEST.value, LARGEST.value).to(FP8).float() for x in (key, value))
        query = rounded_rows(query) if "queries" in rounded else query
        return sdpa_attention_forward(module, query, key, value, *rest, **options)

    transformers.AttentionInterface.register("sdpa", attend)
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32, attn_implementation="sdpa")
    for layer in model.base_model.modules() if "products" in rounded else ():
        if isinstance(layer, torch.nn.Linear):
            layer.weight.data = rounded_rows(layer.weight.data)
            layer.register_forward_pre_hook(lambda _, inputs: rounded_rows(*inputs))
    return model


if __name__ == "__main__":
    name = sys.argv[1] if len(sys.argv) > 1 else MODEL
    passages = prose(name)
    exact = logprobs_of(simulated(name, set()), passages)
    print(f"Perplexity in float32: {(-exact.mean()).exp():.2f}")
    for label, rounded in SETTINGS.items():
        report(label, logprobs_of(simulated(name, rounded), passages), exact)
