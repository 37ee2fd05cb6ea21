"""Quantized matrices, and the kernels that multiply by their codes."""

from dataclasses import replace

import pytest
import torch

from inflight import InflightError
from inflight.kernels.backends import choose_kernels
from inflight.kernels.interface import Linear
from inflight.kernels.quantized import BITS, Coding, dequantized, regular
from inflight.kernels.reference_checks import ReferenceChecks
from inflight.kernels.synthetic import random_codes
from tests.kernels.test_experts import make_router


def random_matrix(code, group_size, outputs, inputs, shuffled=False):
    generator = torch.Generator().manual_seed(0)
    matrix = random_codes(Coding(code, group_size), torch.ones(outputs, inputs) / inputs**0.5, generator)
    return replace(matrix, groups=torch.randperm(inputs, generator=generator) // group_size) if shuffled else matrix


@pytest.mark.parametrize(("group_size", "shuffled"), [(1, False), (16, False), (40, False), (16, True)])
@pytest.mark.parametrize(("axis", "start", "length"), [(0, 2, 3), (1, 0, 40), (1, 16, 24), (1, 12, 9), (1, 39, 1)])
def test_a_cut_keeps_each_weights_scale_and_zero(group_size, shuffled, axis, start, length):
    matrix = random_matrix("int4", group_size, 6, 40, shuffled)
    groups = matrix.groups if shuffled else torch.arange(40) // group_size
    expected = ((matrix.codes.float() - matrix.zeros[:, groups]) * matrix.scales[:, groups]).narrow(axis, start, length)
    cut = matrix.narrow(axis, start, length)
    assert torch.equal(dequantized(cut), expected)
    whole, order = regular(cut, 64)
    order = torch.arange(whole.shape[1]).clamp(max=expected.shape[1]) if order is None else order
    assert torch.equal(dequantized(whole), torch.nn.functional.pad(expected, (0, 1))[:, order])


@pytest.mark.parametrize("backend", ["cpu", "triton"])
@pytest.mark.parametrize(
    ("code", "group_size", "shuffled"),
    [("int4", 128, False), ("int4", 32, True), ("int8", 0, False), ("fp4", 16, False), ("fp8", 64, False)],
)
def test_codes_stay_small_and_multiply_as_their_weights(backend, code, group_size, shuffled):
    kernels = choose_kernels(backend=backend, dtype="float16")
    weight, x, addend = random_matrix(code, group_size, 128, 1000, shuffled), torch.randn(9, 1000), torch.randn(9, 128)
    matrix = kernels.pack(Linear(weight, bias := torch.randn(128), "silu", gated=True))
    gate, up = (x @ dequantized(weight).T + bias + addend).chunk(2, dim=1)
    given = torch.float32 if backend == "cpu" else torch.float16
    ours = kernels.linear(x.to(given), matrix, addend.to(given))
    assert (ours - torch.nn.functional.silu(gate) * up).norm() < 0.002 * ours.float().norm()
    held = [matrix.panels] if backend == "cpu" else [matrix.weight, matrix.group_scales]
    assert sum(each.nbytes for each in held) < weight.codes.numel() * (BITS[code] + 2) / 8


@pytest.mark.parametrize("code", BITS)
def test_on_the_cpu_codes_give_a_row_the_same_bits_in_any_batch(code):
    kernels, x = choose_kernels(backend="cpu"), torch.randn(41, 200)
    matrix = kernels.pack(Linear(random_matrix(code, 32, 300, 200)))
    for size in 1, 7:
        assert torch.equal(torch.cat([kernels.linear(it, matrix) for it in x.split(size)]), kernels.linear(x, matrix))


@pytest.mark.parametrize("backend", ["cpu", "triton"])
def test_experts_rounded_to_int4_match(backend):
    kernels = choose_kernels(backend=backend, dtype="float16", quantization="int4")
    assert ReferenceChecks(kernels).experts(make_router(4, 2), biased=True, tokens=5) <= 1


@pytest.mark.parametrize("backend", ["cpu", "triton"])
def test_experts_whose_inputs_are_in_different_orders_are_refused(backend):
    kernels = choose_kernels(backend=backend, dtype="float16")
    matrices = [kernels.pack(Linear(random_matrix("int4", 32, 16, 64, shuffled))) for shuffled in (False, True)]
    with pytest.raises(InflightError, match="desc_act"):
        kernels.stack(matrices)


def test_fp8_by_row_keeps_its_scales_on_a_gpu_and_spared_layers_stay_so():
    kernels = choose_kernels(backend="triton", dtype="float16", quantization="fp8", stored=Coding("fp8", 0))
    weight = random_matrix("fp8", 0, 32, 64)
    matrix = kernels.pack(Linear(weight))
    assert torch.equal(matrix.weight.float() * matrix.scales.T, dequantized(weight))
    assert kernels.pack(Linear(dequantized(weight))).scales is None
