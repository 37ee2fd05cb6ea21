"""Gated DeltaNet's kernels on every backend. tests/models/test_families.py holds them to transformers."""

import pytest

from inflight.kernels.backends import choose_kernels
from inflight.kernels.reference_checks import ReferenceChecks
from inflight.kernels.states import StateShape

REAL = StateShape(key_heads=1, group=1, key_dim=128, value_dim=128, taps=4)
RAGGED = StateShape(key_heads=2, group=3, key_dim=10, value_dim=20, taps=2)


def kernels_of(backend, dtype="float32", **options):
    usual = {"stored_dtype": dtype, "kv_cache_dtype": "auto", "quantization": None, "batch_invariant": False}
    return choose_kernels(device="cpu", backend=backend, dtype=dtype, overflows_float16=False, **usual | options)


@pytest.mark.parametrize("shape", [REAL, RAGGED], ids=["real", "ragged"])
@pytest.mark.parametrize("backend", ["reference", "cpu", "triton"])
def test_chunks_copies_and_drafts_give_what_one_pass_does(backend, shape):
    assert ReferenceChecks(kernels_of(backend)).recurrence(shape) < 0.2
