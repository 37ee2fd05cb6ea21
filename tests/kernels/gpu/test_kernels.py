"""Every Triton kernel, under the interpreter, against the reference kernel."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from inflight.check.subject import FP8
from inflight.errors import InflightError
from inflight.kernels.gpu import sampling
from inflight.kernels.gpu.backend import TritonKernels
from inflight.kernels.gpu.device import Interpreter
from inflight.kernels.gpu.plan import FINAL
from inflight.kernels.gpu.rows import activate, norm_rows
from inflight.kernels.gpu.tiles import TILES, usual_tiles
from inflight.kernels.interface import Attention, CacheShape, Draw, KernelOptions, Linear, Norm
from inflight.kernels.reference import ReferenceKernels
from inflight.kernels.reference_checks import FP8_CACHE_TOLERANCE, FP8_QUERY_TOLERANCE, MIXED, ReferenceChecks
from inflight.kernels.synthetic import Span, SyntheticBatches

CPU = torch.device("cpu")
SHAPE = CacheShape(layers=1, heads=3, kv_heads=1, head_dim=64, block_size=16)
PLAIN = Attention(layer=0, scale=0.15, rotary=torch.empty(0))
GPU_TILES = Interpreter(capability=90, processors=4)


def checks(dtype=torch.float16, gpu=None, **options):
    return ReferenceChecks(TritonKernels(KernelOptions(device=CPU, dtype=dtype, **options), gpu))


@pytest.mark.parametrize(
    ("heads", "kv_heads", "head_dim", "block_size", "dtype"),
    [
        (6, 2, 64, 16, torch.float16),
        (7, 1, 128, 5, torch.float16),
        (2, 1, 256, 256, torch.float16),
        (1, 1, 80, 1, torch.float16),
        (20, 1, 8, 32, torch.float16),
        (3, 1, 96, 16, torch.float32),
    ],
)
def test_attention_at_each_shape(heads, kv_heads, head_dim, block_size, dtype):
    shape = CacheShape(layers=1, heads=heads, kv_heads=kv_heads, head_dim=head_dim, block_size=block_size)
    assert checks(dtype).attention(shape, replace(PLAIN, scale=head_dim**-0.5)) <= 1


@pytest.mark.parametrize(
    "changes",
    [{"window": 1}, {"window": 70}, {"window": 300, "softcap": 2.0}, {"causal": False, "rotary": None}],
    ids=str,
)
def test_attention_with_each_mask(changes):
    assert checks().attention(SHAPE, replace(PLAIN, **changes)) <= 1


def test_a_prefix_is_shared_only_by_sequences_that_are_within_the_window():
    """The others' tables all begin with one stale block, full of NaN, which looks like a common prefix."""
    spans = [Span(900, 1), *[Span(890, 1, 512)] * 4, *[Span(520, 1, 512)] * 4, Span(0, 30)]
    both = checks()
    assert both.attention(SHAPE, replace(PLAIN, window=540), spans) <= 1
    batch = SyntheticBatches(spans, 16, CPU).step(window=540)
    shared = both.kernels.plan(batch, both.kernels.allocate(SHAPE, 1), window=540).attention[0][0]
    assert shared.tokens[: shared.total].unique().tolist() == [-1, 5, 6, 7, 8]


def test_heads_are_normed_before_they_are_rotated():
    both = checks(gpu=GPU_TILES)
    attention = replace(PLAIN, query_norm=both.make_norm(48, False), key_norm=both.make_norm(48, False))
    assert both.attention(replace(SHAPE, heads=6, kv_heads=2, head_dim=48), attention, [Span(17, 1), Span(3, 9)]) <= 1


def test_attention_at_every_tile_in_the_table():
    """With a window and a cap, whose code holds all of the plain kernel's but its loads of keys with no mask."""
    spans, used = [Span(230, 1), Span(15, 2), Span(200, 20)], set()
    for capability, head_dim, options in [
        *((90, 64, each) for each in ({}, {"kv_cache_dtype": "fp8"}, FP8, {"batch_invariant": True})),
        (89, 64, FP8),
        (90, 256, FP8),
        (90, 272, {}),
        *((90, head_dim, {"dtype": torch.float32}) for head_dim in (64, 256)),
    ]:
        both, shape = checks(gpu=Interpreter(capability, 4, 1 << 16), **options), replace(SHAPE, head_dim=head_dim)
        attention = replace(PLAIN, scale=head_dim**-0.5, window=170, softcap=3.0)
        assert both.attention(shape, attention, spans) <= 1, (capability, head_dim, options)
        used |= set(usual_tiles(both.kernels.gpu, shape, both.options))
    assert used == {tile for (_, case), tile in TILES.items() if not case.startswith("product")}


def test_queries_are_rounded_only_with_fp8_weights():
    """Either error is far inside its tolerance, so that other random values cannot stop a start."""
    rounded = checks(**FP8).attention(SHAPE, PLAIN) * FP8_QUERY_TOLERANCE
    exact = checks(kv_cache_dtype="fp8").attention(SHAPE, PLAIN) * FP8_CACHE_TOLERANCE
    assert exact < 0.005 and 0.02 < rounded < 0.6 * FP8_QUERY_TOLERANCE


def test_only_tokens_with_several_pieces_are_merged():
    kernels = checks(gpu=Interpreter(90, 132)).kernels
    batch = SyntheticBatches([Span(20, 1), Span(900, 1), *[Span(20, 1)] * 50, Span(900, 1)], 16, CPU).step(3)
    split = kernels.plan(batch, kernels.allocate(SHAPE, 1)).attention[1]
    assert split.tokens[: split.total].tolist() == [1, 52]


def test_attention_of_one_long_sequence_with_many_pieces():
    assert checks(gpu=Interpreter(90, 132, 1 << 16)).attention(SHAPE, PLAIN, [Span(2500, 1)], padding=0) <= 1


def test_attention_with_more_items_than_programs():
    spans = [Span(300, 1), *[Span(256, 1, 256)] * 20, *[Span(0, 9)] * 22, Span(5, 2)]
    assert checks().attention(replace(SHAPE, heads=16, head_dim=16), PLAIN, spans) <= 1


def test_each_kind_of_item_is_used_and_a_prefix_is_read_once():
    kernels = checks().kernels
    launches, _ = kernels.plan(SyntheticBatches(MIXED, 16, CPU).step(3), kernels.allocate(SHAPE, 1)).attention
    shared, generation, context = ((work.items[: work.total], work.tokens[: work.total]) for work in launches)
    assert shared[0][:, 1:3].tolist() == [[0, 512]] and shared[1][shared[1] >= 0].tolist() == list(range(6))
    assert {begin for _, begin, *_ in generation[0][generation[1][:, 0] < 6].tolist()} == {512}
    assert generation[1].unique().tolist() == list(range(15))
    assert (generation[0][generation[1][:, 0] >= 6, 5] == FINAL).all()
    assert context[1][context[1] >= 0].sort().values.tolist() == list(range(15, 94))


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
@pytest.mark.parametrize("options", [{}, {"batch_invariant": True}, {"quantization": "fp8"}], ids=str)
def test_products_with_norms_biases_and_activations(dtype, options):
    both = checks(dtype, GPU_TILES, **options)
    errors = [
        both.product(80, 208, norm=both.make_norm(208, False), tokens=131),
        both.product(160, 48, norm=both.make_norm(48, True), biased=True, activation="gelu"),
        both.product(150, 37, activation="gelu_tanh", gated=True),
        both.product(4128, 16, activation="silu", gated=True, biased=True, tokens=2),
    ]
    assert max(errors) <= 1, errors


@pytest.mark.parametrize("options", [{}, {"quantization": "fp8"}], ids=str)
@pytest.mark.parametrize(("outputs", "case"), [(128, "product, few outputs"), (192, "product")])
def test_products_for_few_tokens_at_each_tile(options, outputs, case):
    both = checks(**options)
    assert both.kernels.pack(Linear(torch.ones(outputs, 1024))).tile == TILES[90, case]
    errors = [
        both.product(outputs, 1024, tokens=1),
        both.product(outputs, 1024, tokens=16, biased=True, activation="gelu"),
        both.product(outputs, 1024, tokens=17, biased=True, activation="silu", gated=True),
        both.product(outputs, 1024, tokens=32, activation="gelu_tanh", gated=True),
    ]
    assert max(errors) <= 1, errors


def test_few_tokens_in_fp8_get_what_many_do():
    """The reference is too far from FP8 to show a scale that is a little wrong."""
    both = checks(torch.float32, quantization="fp8")
    weight = both.random(256, 512) * torch.rand(256, 1, generator=torch.Generator().manual_seed(0)) / 16
    up = both.kernels.pack(Linear(weight, both.random(256), "silu", gated=True))
    down, norm = both.kernels.pack(Linear(both.random(32, 128))), both.make_norm(512, False)
    x = both.random(40, 512) ** 3
    torch.testing.assert_close(both.kernels.linear(x[:20], up), both.kernels.linear(x, up)[:20], atol=1e-4, rtol=1e-4)
    apart = both.kernels.linear(both.kernels.norm_linear(x, None, norm, up), down)
    assert torch.equal(both.kernels.mlp(x, None, norm, up, down), apart)


@pytest.mark.parametrize(
    ("gpu", "shape", "options"),
    [
        (Interpreter(89, 4), (256, 512), {}),
        (Interpreter(90, 132), (2048, 512), {}),
        (None, (250, 512), {}),
        (None, (256, 576), {}),
        (None, (256, 512), {"dtype": torch.float32}),
        (None, (256, 512), {"batch_invariant": True}),
    ],
)
def test_products_unlike_those_timed_are_left_to_the_other_kernels(gpu, shape, options):
    assert checks(gpu=gpu, **options).kernels.pack(Linear(torch.ones(shape))).tile is None


def test_activation_and_rounding_in_one_kernel_take_a_row_wider_than_a_program_usually_has():
    x = checks().random(3, 2 * 2100)
    values, scales = activate(GPU_TILES, x, "silu", gated=True, quantize=True)
    exact = torch.nn.functional.silu(x[:, :2100]) * x[:, 2100:]
    torch.testing.assert_close(scales, exact.abs().amax(1, keepdim=True) / 448)
    torch.testing.assert_close(values.float() * scales, exact, atol=1e-4, rtol=2**-4)


def test_rows_are_rounded_to_the_nearest_fp8():
    x = torch.randn(9, 500, generator=torch.Generator().manual_seed(0)) ** 5
    x[3] = 0
    values, scales = norm_rows(GPU_TILES, x, None, None, quantize=True)
    assert torch.equal(scales[:3], x[:3].abs().amax(1, keepdim=True) / 448)
    assert torch.equal(values.float(), (x * (1 / scales)).to(torch.float8_e4m3fn).float())


def test_batch_invariance_gives_a_token_the_same_bits_in_any_step(monkeypatch):
    # The interpreter multiplies tiles with BLAS, which unlike a tensor core rounds a row by its place in the tile.
    monkeypatch.setattr(np, "matmul", lambda a, b, dtype: (a[:, :, None].astype(dtype) * b).cumsum(1)[:, -1])
    both = checks(batch_invariant=True)
    kernels, attention = both.kernels, replace(PLAIN, rotary=None)
    matrix = kernels.pack(Linear(both.random(320, 100) / 10))
    x = both.random(150, 100).half()

    def last_row(first):
        batches = SyntheticBatches([Span(first, 150 - first)], 16, CPU)
        cache = kernels.allocate(SHAPE, batches.blocks)
        for batch, rows in (batches.history(), x[:first]), (batches.step(), x[first:]):
            qkv, plan = kernels.linear(rows, matrix), kernels.plan(batch, cache)
            kernels.write_kv(qkv, attention, plan)
        return kernels.attend(qkv, attention, plan)[-1]

    assert torch.equal(last_row(149), last_row(7))


@pytest.mark.parametrize("vocabulary", [5, 300, 17001])
def test_sampling(vocabulary):
    assert checks().sample(vocabulary) == 0


@pytest.mark.parametrize("crowded", [False, True])
def test_a_peaked_row_is_read_again_only_if_three_kept_tokens_share_a_lane(monkeypatch, crowded):
    both, size, lanes, reads, weights = checks(), 5 * 2048 + 5, 2048, [], sampling._weights
    logits = both.random(1, size)
    heavy = torch.arange(5) * (lanes if crowded else lanes + 1) + 7
    logits[0, heavy] = torch.tensor([12.0, 13.0, 11.9, 12.5, 10.0])
    monkeypatch.setattr(
        sampling, "_weights", lambda row, ids, *rest: reads.append(ids.numel) or weights(row, ids, *rest)
    )
    ones = torch.ones(6)
    draw = Draw(
        temperature=ones,
        top_k=torch.tensor([4, 4, size, size, 40, 40]).int(),
        top_p=torch.tensor([1, 1, 0.9, 0.9, 0.9, 0.9]),
        min_p=ones * 0,
        uniform=torch.tensor([0.68, 0.999] * 3),
    )
    tokens = both.kernels.sample(logits.repeat(6, 1), draw)
    assert tokens.tolist() == both.reference.sample(logits.repeat(6, 1), draw).tolist() == heavy[2:4].tolist() * 3
    assert (sum(map(int, reads)) > 6 * (size + lanes + 8192)) == crowded  # one pass, and the chunk that is chosen


def test_sampling_keeps_ties_and_survives_bad_rows():
    both = checks()
    logits = both.random(40, 70).round()
    logits[0], logits[1], logits[2, 5], logits[3] = torch.nan, -torch.inf, torch.inf, torch.nan
    ones, row = torch.ones(40), torch.arange(40)
    draw = Draw(
        temperature=ones * (row % 8 != 3),
        top_k=(1 + row * 11 % 70).int(),
        top_p=1 - 0.29 * (row % 4),
        min_p=ones * 0,
        uniform=row / 39 * (1 - 2**-24),
    )
    tokens = both.kernels.sample(logits, draw)
    assert tokens.min() >= 0 and tokens.max() < 70
    assert torch.equal(tokens[4:], both.reference.sample(logits, draw)[4:])


def test_offsets_pass_32_bits():
    """The cache is 8 GiB of addresses, of which only two blocks are ever touched."""
    both, blocks = checks(kv_cache_dtype="fp8"), 2**32 // (16 * 64) + 9
    kernels, batch, qkv = both.kernels, SyntheticBatches([Span(0, 20)], 16, CPU).step(), both.random(20, 5 * 64).half()
    far = replace(batch, slots=[batch.slots[0] + (blocks - 3) * 16], block_tables=[batch.block_tables[0] + blocks - 3])
    attention, results = replace(PLAIN, rotary=None), []
    for placed, size in (far, blocks), (batch, 3):
        cache = kernels.allocate(SHAPE, size)
        plan = kernels.plan(placed, cache)
        kernels.write_kv(qkv, attention, plan)
        results += [
            kernels.attend(qkv, attention, plan),
            cache.keys[0].squeeze(1).flatten(0, 1)[placed.slots[0]].float(),
        ]
    torch.testing.assert_close(results[:2], results[2:], atol=0, rtol=0)


def test_large_trained_head_norms_do_not_fail_a_correct_backend():
    both = ReferenceChecks(ReferenceKernels(KernelOptions(device=CPU, dtype=torch.bfloat16)))
    large = Norm(torch.full((64,), 9.0), 1e-6)
    assert both.attention(SHAPE, replace(PLAIN, query_norm=large, key_norm=large)) <= 0.5


def test_the_interpreter_is_refused_on_a_gpu():
    with pytest.raises(InflightError, match="TRITON_INTERPRET"):
        TritonKernels(KernelOptions(device=torch.device("cuda"), dtype=torch.bfloat16))


def test_gpus_that_cannot_run_the_kernels_are_refused():
    with pytest.raises(InflightError, match=r"8\.0"):
        checks(gpu=Interpreter(75, 4))
    with pytest.raises(InflightError, match=r"8\.9"):
        checks(gpu=Interpreter(80, 4), kv_cache_dtype="fp8")
