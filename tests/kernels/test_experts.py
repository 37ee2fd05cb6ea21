"""The kernels of a mixture of experts against the reference's, on the cpu and triton backends."""

import pytest
import torch

from inflight.kernels.backends import choose_kernels
from inflight.kernels.interface import Linear, Router
from inflight.kernels.reference_checks import ReferenceChecks

MODES = {
    "cpu, float32": {"backend": "cpu", "dtype": "float32"},
    "cpu": {"backend": "cpu"},
    "cpu, int8": {"backend": "cpu", "quantization": "int8"},
    "triton, float32": {"backend": "triton", "dtype": "float32"},
    "triton, float16": {"backend": "triton", "dtype": "float16"},
    "triton, fp8": {"backend": "triton", "dtype": "float16", "quantization": "fp8"},
}


@pytest.fixture(params=MODES)
def checks(request):
    return ReferenceChecks(choose_kernels(device="cpu", **MODES[request.param]))


def make_router(experts, choices, sigmoid=False, groups=1, kept_groups=1, normalized=True):
    return Router(
        choices=choices,
        sigmoid=sigmoid,
        bias=torch.zeros(experts),
        groups=groups,
        kept_groups=kept_groups,
        normalized=normalized,
        scales=torch.ones(experts),
    )


@pytest.mark.parametrize(
    ("router", "options"),
    [
        (make_router(20, 3, normalized=False), {"tokens": 1, "activation": "gelu_tanh"}),
        (make_router(12, 3, sigmoid=True, groups=4, kept_groups=2), {"side": 40}),
        (make_router(3, 2), {"tokens": 40, "biased": True, "activation": "clamped_silu"}),
    ],
    ids=["softmax", "sigmoid and groups", "many tokens, clamped"],
)
def test_experts_match(checks, router, options):
    assert checks.experts(router, **options) <= 1


def test_without_routes_each_part_of_a_row_meets_its_own_matrix(checks):
    assert checks.by_head(3, 48, 32) <= 1


@pytest.mark.parametrize("threads", [1, 7])
def test_on_the_cpu_a_token_has_the_bits_of_dense_products_in_any_batch(monkeypatch, threads):
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
    monkeypatch.setattr("inflight.kernels.cpu.primitives.threads.cpu_quota", lambda: threads)
    checks = ReferenceChecks(choose_kernels(backend="cpu"))
    kernels, x, logits = checks.kernels, checks.random(50, 100), checks.random(50, 5).argsort().float()
    matrices = [kernels.pack(Linear(checks.random(300, 100), activation="silu", gated=True)) for _ in range(5)]
    dense = torch.stack([kernels.linear(x, matrix) for matrix in matrices], dim=1)
    for rows in slice(0, 50), slice(3, 4), slice(20, 31):
        routes = kernels.route(logits[rows], make_router(5, 2))
        expected = dense[rows].take_along_dim(logits[rows].topk(2).indices[..., None], dim=1).flatten(1)
        assert torch.equal(kernels.grouped_linear(x[rows], kernels.stack(matrices), routes), expected)
