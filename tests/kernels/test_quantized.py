import pytest
import torch

from inflight.kernels.quantized import Quantized, dequantized


@pytest.mark.parametrize("group_size", [1, 16, 40])
@pytest.mark.parametrize(("axis", "start", "length"), [(0, 2, 3), (1, 0, 40), (1, 16, 24), (1, 12, 9), (1, 39, 1)])
def test_a_cut_keeps_each_weights_scale(group_size, axis, start, length):
    generator = torch.Generator().manual_seed(0)
    values = torch.randn(6, 40, generator=generator).to(torch.float8_e4m3fn)
    scales = torch.rand(6, -(-40 // group_size), generator=generator)
    expected = values.float() * scales[:, torch.arange(40) // group_size]
    cut = Quantized(values, scales, group_size).narrow(axis, start, length)
    assert torch.equal(dequantized(cut), expected.narrow(axis, start, length))
