"""The families with parts of their own, through the real scheduler and runner."""

import random
from dataclasses import replace

import pytest
import torch

from inflight.engine.forward import graphs
from inflight.engine.loop import Loop
from inflight.engine.runners.model import ModelRunner
from inflight.models.loading import load_model
from inflight.models.settings import ModelSettings
from inflight.params import SamplingParams
from inflight.scheduler.request import Request
from inflight.scheduler.settings import SchedulingSettings
from tests.engine.runners.test_gpu import frozen_runner
from tests.models.test_families import FAMILIES
from tests.scheduler.harness import drain
from tests.support import make_batch, make_cache, save_tiny_model

NAMES = ["qwen2_moe", "gpt_oss", "deepseek_v3", "minimax_m2", "gemma4", "gemma4, experts"]
PREFIX = random.Random(0).choices(range(300), k=22)
REQUESTS = [
    Request(id=str(at), prompt=prompt, max_tokens=8, params=SamplingParams(logprobs=5), seed=at)
    for at, prompt in enumerate([[*PREFIX, 3], [4], [5], [6], [*PREFIX, 7], [*PREFIX, 8]])
]
CROWDED = SchedulingSettings(
    max_num_tokens=16, max_batch_size=8, block_size=4, kv_cache_tokens=44, policy="max-utilization"
)


@pytest.fixture(scope="module", params=NAMES)
def saved(request, tmp_path_factory):
    folder, (model_type, config) = tmp_path_factory.mktemp("family"), FAMILIES[request.param]
    return str(folder), save_tiny_model(folder, model_type, **config).requires_grad_(False)


def serve(runner, requests):
    """Each request's tokens, each with its likeliest rivals."""
    loop, said = Loop(CROWDED, runner), {request.id: [] for request in requests}
    for request in requests:
        loop.add(request)
    for update in drain(loop):
        said[update.id] += zip(update.tokens, (list(each.top) for each in update.logprobs), strict=True)
    return said, loop.stats()


def assert_like_transformers(runner, oracle, requests):
    said, stats = serve(runner, requests)
    for request in requests:
        tokens, tops = zip(*said[request.id], strict=True)
        ids, ours = torch.tensor(tops).unbind(-1)
        theirs = oracle(torch.tensor([[*request.prompt, *tokens[:-1]]])).logits[0, -len(tokens) :].log_softmax(-1)
        torch.testing.assert_close(ours, theirs.gather(1, ids.long()), atol=3e-4, rtol=0)
    return stats


def test_logprobs_are_transformers_through_chunks_pauses_and_prefix_hits(saved):
    runner = ModelRunner(ModelSettings(model=saved[0], backend="cpu", dtype="float32"), CROWDED)
    stats = assert_like_transformers(runner, saved[1], REQUESTS)
    assert stats.pauses and stats.cached_tokens and runner.model.kernels._replays


@pytest.mark.parametrize("quantization", [None, "int8"])
def test_on_the_cpu_bits_are_the_same_alone_and_under_load(saved, quantization):
    runner = ModelRunner(ModelSettings(model=saved[0], quantization=quantization), CROWDED)
    assert serve(runner, REQUESTS)[0] == {each.id: serve(runner, [each])[0][each.id] for each in REQUESTS}


def test_triton_kernels_in_frozen_graphs_give_transformers_logprobs(saved, monkeypatch):
    monkeypatch.setattr(graphs, "BUCKETS", (4,))
    runner = frozen_runner(saved[0], CROWDED)
    requests = [replace(each, max_tokens=2) for each in REQUESTS[1:3]]
    assert_like_transformers(runner, saved[1], requests)
    assert runner.device.replays


def test_fp8_weights_and_cache_stay_near_transformers(saved):
    fp8 = {"quantization": "fp8", "kv_cache_dtype": "fp8"}
    model = load_model(ModelSettings(model=saved[0], backend="triton", dtype="float32", **fp8))
    cache, tables = make_cache(model, [[0]])
    ours = model.logits(model.forward(make_batch([(0, 0, PREFIX[:5])], tables, 16), cache))
    theirs = saved[1](torch.tensor([PREFIX[:5]])).logits[0]
    assert 0.01 < ((ours - theirs).norm(dim=-1) / theirs.norm(dim=-1)).median() < 0.3  # unrelated logits give 1.4


def test_each_kernel_passes_its_check_at_the_models_shapes(saved):
    errors = load_model(ModelSettings(model=saved[0], backend="cpu")).kernel_errors(16)
    assert max(errors.values()) <= 1
