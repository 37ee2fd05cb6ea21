"""The flash-attn backend, against stand-ins that take that library's arguments and make its checks."""

import sys
from dataclasses import replace
from itertools import pairwise
from types import SimpleNamespace

import pytest
import torch

from inflight.errors import InflightError
from inflight.kernels.gpu.flash import FlashKernels
from inflight.kernels.interface import Attention, CacheShape, KernelOptions
from inflight.kernels.reference_checks import ReferenceChecks

OPTIONS = KernelOptions(device=torch.device("cpu"), dtype=torch.float16)
SHAPE = CacheShape(layers=1, heads=6, kv_heads=2, head_dim=32, block_size=16)


def paged(q, k, v, starts, longest, lengths, tables, softmax_scale, causal, window_size, softcap):
    assert starts.dtype == lengths.dtype == tables.dtype == torch.int32 and q.stride(-1) == 1
    assert len(tables) == len(lengths) == len(starts) - 1 and longest >= starts.diff().max()
    out = torch.full(q.shape, torch.nan, dtype=q.dtype)
    for (begin, end), length, table in zip(pairwise(starts.tolist()), lengths.tolist(), tables, strict=True):
        keys, values = (x[table].flatten(0, 1)[:length].repeat_interleave(q.shape[1] // k.shape[2], 1) for x in (k, v))
        scores = q[begin:end].transpose(0, 1).float() @ keys.permute(1, 2, 0).float() * softmax_scale
        scores = softcap * (scores / softcap).tanh() if softcap else scores
        ahead = torch.arange(length) - torch.arange(length - (end - begin), length)[:, None]
        left, right = (length if side < 0 else side for side in (window_size[0], 0 if causal else window_size[1]))
        scores.masked_fill_((ahead < -left) | (ahead > right), -torch.inf)
        out[begin:end] = (scores.softmax(-1) @ values.transpose(0, 1).float()).transpose(0, 1)
    return out


def flash_attn_varlen_func(q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, *, block_table, **rest):
    assert k.shape[1] % 256 == 0 and max_seqlen_k >= cu_seqlens_k.diff().max()
    return paged(q, k, v, cu_seqlens_q, max_seqlen_q, cu_seqlens_k.diff(), block_table, **rest)


def flash_attn_with_kvcache(q, k_cache, v_cache, *, cache_seqlens, page_table, cu_seqlens_q, max_seqlen_q, **rest):
    return paged(q, k_cache, v_cache, cu_seqlens_q, max_seqlen_q, cache_seqlens, page_table, **rest)


def install(monkeypatch, version):
    two, three = (
        SimpleNamespace(flash_attn_varlen_func=flash_attn_varlen_func),
        SimpleNamespace(flash_attn_with_kvcache=flash_attn_with_kvcache),
    )
    monkeypatch.setitem(sys.modules, "flash_attn", two if version else None)
    monkeypatch.setitem(sys.modules, "flash_attn_interface", three if version == 3 else None)


@pytest.mark.parametrize(("version", "block_size"), [(2, 256), (3, 16)])
@pytest.mark.parametrize("changes", [{}, {"window": 20, "softcap": 2.0}, {"causal": False}], ids=str)
def test_each_version_matches_the_reference(monkeypatch, version, block_size, changes):
    install(monkeypatch, version)
    kernels = FlashKernels(OPTIONS)
    assert kernels.block_size == block_size
    assert (
        ReferenceChecks(kernels).attention(
            replace(SHAPE, block_size=block_size), Attention(layer=0, scale=0.3, **changes)
        )
        <= 1
    )


def test_what_it_cannot_do_is_refused(monkeypatch):
    install(monkeypatch, 2)
    with pytest.raises(InflightError, match="multiple of 256"):
        FlashKernels(OPTIONS).allocate(SHAPE, 1)
    with pytest.raises(InflightError, match="--backend triton"):
        FlashKernels(replace(OPTIONS, batch_invariant=True))
    install(monkeypatch, None)
    with pytest.raises(InflightError, match="pip install flash-attn"):
        FlashKernels(OPTIONS)
