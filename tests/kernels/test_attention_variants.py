"""What the newer families ask of attention, against the reference, on the cpu and triton backends."""

import pytest
import torch

from inflight.kernels.backends import choose_kernels
from inflight.kernels.interface import Attention, CacheShape, Norm
from inflight.kernels.reference_checks import ReferenceChecks
from inflight.kernels.synthetic import Span

MODES = {
    "cpu, float32": {"backend": "cpu", "dtype": "float32"},
    "cpu": {"backend": "cpu"},
    "triton, float32": {"backend": "triton", "dtype": "float32"},
    "triton, fp8": {"backend": "triton", "dtype": "float16", "quantization": "fp8", "kv_cache_dtype": "fp8"},
}
# The checks put values of their own in place of these.
SOME, NORM = torch.empty(1, 8), Norm(torch.empty(0), 0.0)
NORMS = {"query_norm": NORM, "key_norm": NORM, "value_norm": NORM}
SPANS = Span(260, 1), Span(15, 2), Span(0, 1), Span(20, 13)  # on a GPU the first is cut into pieces


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ({"heads": 6, "kv_heads": 2, "head_dim": 24}, {"sinks": SOME, "query_scales": SOME}),
        ({"heads": 18, "kv_heads": 1, "head_dim": 48, "latent": 40}, {}),
        ({"heads": 2, "kv_heads": 1, "head_dim": 32}, {"window": 19, "sinks": SOME, **NORMS}),
    ],
    ids=["sinks and scaled queries", "latent", "borrowed, in a pool"],
)
def test_attention_matches(mode, shape, options):
    borrows = "window" in options
    checks = ReferenceChecks(choose_kernels(device="cpu", **MODES[mode]), pooled=16384 if borrows else 0)
    attention = Attention(layer=0, scale=0.2, rotary=SOME, **options)
    assert checks.attention(CacheShape(block_size=16, **shape), attention, SPANS, borrows=borrows) <= 1


def test_the_cpu_takes_deepseeks_latent():
    shape = CacheShape(heads=4, kv_heads=1, head_dim=576, latent=512, block_size=16)
    attention = Attention(layer=0, scale=0.07, rotary=torch.empty(1, 64))
    assert ReferenceChecks(choose_kernels(backend="cpu")).attention(shape, attention, SPANS) <= 1
