"""The CPU kernels against the reference kernels, in each arithmetic."""

import gc
import threading
from dataclasses import replace
from itertools import pairwise
from unittest.mock import Mock

import numpy as np
import pytest
import torch

from inflight.kernels.backends import choose_kernels
from inflight.kernels.cpu.attention.plan import plan_tiles
from inflight.kernels.interface import Attention, CacheShape, Draw, Linear
from inflight.kernels.reference_checks import ReferenceChecks
from inflight.kernels.synthetic import Span, SyntheticBatches

MODES = {
    "float32": {"dtype": "float32"},
    "float16": {"dtype": "float16"},
    "default": {},
    "int8": {"quantization": "int8"},
    "int4": {"quantization": "int4"},
}


def make_kernels(mode="default"):
    return choose_kernels(backend="cpu", **MODES[mode])


@pytest.fixture(scope="module", params=MODES)
def checks(request):
    return ReferenceChecks(make_kernels(request.param))


@pytest.mark.parametrize("tokens", [1, 6, 19])
@pytest.mark.parametrize(("outputs", "inputs"), [(64, 64), (202, 77), (330, 1536)])
def test_products_match(checks, tokens, outputs, inputs):
    assert checks.product(outputs, inputs, tokens=tokens) <= 1
    assert checks.product(outputs, inputs, biased=True, norm=checks.make_norm(inputs, True), tokens=tokens) <= 1


@pytest.mark.parametrize("activation", ["silu", "gelu", "gelu_tanh"])
@pytest.mark.parametrize("gated", [False, True])
def test_activations_match(checks, activation, gated):
    assert checks.product(600, 96, activation=activation, gated=gated, norm=checks.make_norm(96, False)) <= 1


@pytest.mark.parametrize(
    ("heads", "kv_heads", "head_dim", "block_size", "options"),
    [
        (9, 3, 64, 16, {}),
        (8, 1, 24, 5, {"window": 150}),
        (2, 2, 160, 48, {"softcap": 3.0}),
        (4, 2, 32, 1, {"window": 7}),
        (4, 4, 32, 16, {"causal": False}),
    ],
)
def test_attention_matches(checks, heads, kv_heads, head_dim, block_size, options):
    shape = CacheShape(layers=1, heads=heads, kv_heads=kv_heads, head_dim=head_dim, block_size=block_size)
    norm = checks.make_norm(head_dim, False)
    attention = Attention(
        layer=0, scale=head_dim**-0.5, rotary=torch.empty(0), query_norm=norm, key_norm=norm, **options
    )
    spans = Span(300, 1), Span(270, 1, 256), Span(29, 4), Span(0, 1), Span(127, 2), Span(0, 50), Span(100, 129)
    assert checks.attention(shape, attention, spans) <= 1


@pytest.mark.parametrize(("heads", "block_size", "window"), [(2, 16, 0), (6, 16, 130), (4, 5, 0), (2, 48, 20)])
def test_reading_a_shared_prefix_once_changes_no_bit(checks, heads, block_size, window):
    kernels, shape = checks.kernels, CacheShape(layers=1, heads=heads, kv_heads=2, head_dim=64, block_size=block_size)
    sharing = [(400, 1, 0), (400, 1, 390), (300, 2, 290), (395, 1, 150), (200, 1, 0), (384, 1, 384), (399, 9, 390)]
    batches = SyntheticBatches([Span(*each) for each in sharing], block_size, torch.device("cpu"))
    cache, step = kernels.allocate(shape, batches.blocks), batches.step()
    attention = Attention(layer=0, scale=1 / 8, window=window, sinks=checks.random(heads) if heads == 6 else None)
    for batch in batches.history(), step:
        qkv, plan = checks.random(len(batch.positions), (heads + 4) * 64), kernels.plan(batch, cache)
        kernels.write_kv(qkv, attention, plan)
    tasks, tiles, _ = plan_tiles(step, cache, 0, 0)
    assert len(tasks) - 1 < len(tiles)
    together = kernels.attend(qkv, attention, plan)
    for index, (start, end) in enumerate(pairwise(step.query_starts.tolist())):
        one = {name: getattr(step, name)[index : index + 1] for name in ("lengths", "seats")}
        starts = torch.tensor([0, end - start], dtype=torch.int32)
        unwritten = [torch.full_like(step.positions[start:end], -1)]  # or else the plan would clear a new block again
        alone = replace(step, positions=step.positions[start:end], query_starts=starts, slots=unwritten, **one)
        assert kernels.attend(qkv[start:end], attention, kernels.plan(alone, cache)).equal(together[start:end])


@pytest.mark.parametrize("vocabulary", [7, 1000, 49152])
def test_sampling_matches(vocabulary):
    assert ReferenceChecks(make_kernels()).sample(vocabulary) == 0


@pytest.mark.parametrize("top_k", [5, 3000])
def test_a_draw_stays_within_the_vocabulary_and_off_banned_tokens(top_k):
    logits = torch.full((4, 3000), -torch.inf)
    logits[0], logits[2, 1234], logits[3, 1234], logits[3, 16::16] = torch.nan, -1e30, 0, torch.nan
    ones = torch.ones(4)
    for uniform in 0, 1 - 2**-24:
        draw = Draw(temperature=ones, top_k=(top_k * ones).int(), top_p=ones, min_p=0 * ones, uniform=uniform * ones)
        first, second, *rest = make_kernels().sample(logits, draw).tolist()
        assert 0 <= first < 3000 and 0 <= second < 3000 and rest == [1234, 1234]


def test_a_table_gives_back_its_rows(checks):
    table, ids = checks.random(150, 77), torch.tensor([0, 149, 17, 33, 50, 64, 17], dtype=torch.int32)
    rows = checks.kernels.embed(ids, checks.kernels.pack(Linear(table, vocabulary=True)))
    torch.testing.assert_close(rows, table[ids], rtol=0, atol=0.04 if checks.options.quantization else 0.02)


def test_packing_leaves_the_weights_as_they_were(checks):
    weight = checks.random(64, 64)
    before = weight.clone()
    checks.kernels.pack(Linear(weight))
    assert torch.equal(weight, before)


def test_a_row_has_the_same_bits_in_any_batch(checks):
    kernels, x = checks.kernels, checks.random(41, 200)
    matrix = kernels.pack(Linear(checks.random(300, 200), activation="silu", gated=True))
    together = kernels.linear(x, matrix)
    for size in 1, 2, 7:
        assert torch.equal(torch.cat([kernels.linear(part, matrix) for part in x.split(size)]), together)


@pytest.mark.parametrize("spacing", [1, 64, 32768], ids=["flat", "flat once rotated", "one spike"])
def test_sums_do_not_overflow_when_rows_and_weights_line_up(checks, spacing):
    row = torch.zeros(32768)
    row[::spacing] = 3e4
    rows = torch.stack([row, -row] * 6)
    product = checks.kernels.linear(rows, checks.kernels.pack(Linear(rows / 1e9)))
    clipped = 0.03 * (checks.options.quantization == "int4")  # off each group's extremes
    torch.testing.assert_close(product, rows @ rows.T / 1e9, rtol=0.01 + clipped, atol=0)


def test_groups_that_span_a_rows_whole_range_keep_their_scales(checks):
    """Rotated, each row of the identity is its largest value and the negative of that."""
    identity = torch.eye(64)
    product = checks.kernels.linear(identity, checks.kernels.pack(Linear(identity)))
    torch.testing.assert_close(product, identity, rtol=0, atol=0.1 if checks.options.quantization == "int4" else 0.02)


def test_a_row_of_nan_harms_no_other(checks):
    x, matrix = checks.random(12, 64), checks.kernels.pack(Linear(checks.random(64, 64)))
    clean = checks.kernels.linear(x, matrix)
    x[5] = torch.nan
    spoilt = checks.kernels.linear(x, matrix)
    assert spoilt[5].isnan().all() and torch.equal(spoilt[:5], clean[:5]) and torch.equal(spoilt[6:], clean[6:])


def test_a_replay_equals_the_calls_that_it_recorded(checks):
    kernels, norm = checks.kernels, checks.make_norm(64, False)
    matrices = [kernels.pack(Linear(checks.random(64, 64) / 8)) for _ in range(4)]

    def layers(x, plans):
        early = delta = kernels.linear(x, matrices[0])
        for matrix in matrices:
            delta = kernels.norm(kernels.norm_linear(x, delta, norm, matrix), norm)
        return x, early, delta

    plans = ()
    for rows in 3, 40, 1:
        x = checks.random(rows, 64)
        assert all(map(torch.equal, kernels.replay(layers, x, plans), layers(x.clone(), plans)))


@pytest.mark.parametrize("allocator", ["backend.aligned", "recording.Recording.empty"])
def test_a_replay_that_runs_out_of_memory_harms_no_later_call(monkeypatch, allocator):
    kernels, plans = make_kernels(), ()
    x, matrix = torch.randn(40, 64), kernels.pack(Linear(torch.randn(64, 64)))

    def layers(x, plans):
        return (kernels.linear(x, matrix),)

    expected = kernels.replay(layers, x[:1], plans)[0].clone()
    with monkeypatch.context() as patch, pytest.raises(MemoryError):
        patch.setattr(f"inflight.kernels.cpu.{allocator}", Mock(side_effect=MemoryError))
        kernels.replay(layers, x, plans)
    assert len(kernels._scratch_buffers[0]) >= kernels._scratch_rows
    assert torch.equal(kernels.linear(x, matrix)[:1], expected)


def test_weight_bytes_are_those_packed(checks):
    header_bytes = 1 if checks.kernels._arithmetic.operands == np.uint8 else 3
    scales = 64 * 4 * header_bytes * (checks.options.quantization == "int4")
    packed = checks.kernels.pack(Linear(checks.random(64, 128))).panels.nbytes
    assert packed == 64 * 128 * checks.kernels.weight_bytes + scales


def test_work_is_done_when_no_helper_turns_up(monkeypatch):
    monkeypatch.setattr("inflight.kernels.cpu.primitives.threads._help", lambda *_: None)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 5)
    assert ReferenceChecks(make_kernels()).product(700, 64) <= 1


def test_a_containers_limit_bounds_the_threads_and_they_end_with_their_engine(monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 16)
    monkeypatch.setattr("inflight.kernels.cpu.primitives.threads.cpu_quota", lambda: 3.5)
    before = set(threading.enumerate())
    checks = ReferenceChecks(make_kernels())
    assert checks.product(700, 64) <= 1
    helpers = set(threading.enumerate()) - before
    assert len(helpers) == 2
    del checks
    gc.collect()
    for helper in helpers:
        helper.join(30)
        assert not helper.is_alive()


def test_torch_is_held_to_one_thread_only_while_the_kernels_are_active():
    before = torch.get_num_threads()
    with make_kernels().active():
        assert torch.get_num_threads() == 1
    assert torch.get_num_threads() == before


@pytest.mark.parametrize(("vocabulary", "count"), [(5, 5), (301, 0), (301, 20), (150_000, 3)])
def test_logprobs_are_those_of_a_softmax_in_float64(vocabulary, count):
    torch.manual_seed(0)
    logits = torch.randn(5, vocabulary) * torch.tensor([[0.1], [3], [30], [3], [3]]) - 100
    logits[3], logits[4] = logits[3].sort().values, torch.nan  # ascending, each logit enters the list
    tokens, exact = torch.randint(vocabulary, (5,)), logits.double().log_softmax(1).float()
    values, top, ids = make_kernels().logprobs(logits, tokens, count)
    torch.testing.assert_close(values, exact[range(5), tokens], equal_nan=True)
    torch.testing.assert_close(top[:4], exact[:4].topk(count).values)
    torch.testing.assert_close(top[:4], exact.gather(1, ids.long())[:4])
    assert all(len({*row}) == count and all(0 <= id < vocabulary for id in row) for row in ids.tolist())
