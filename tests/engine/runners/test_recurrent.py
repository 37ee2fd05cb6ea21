"""A model with gated DeltaNet layers, through the real scheduler and runner."""

import random
from dataclasses import replace

import pytest
import torch

from inflight.check.subject import FP8
from inflight.engine.forward import graphs
from inflight.engine.loop import Loop
from inflight.engine.runners.model import ModelRunner
from inflight.models.settings import ModelSettings
from inflight.params import SamplingParams
from inflight.scheduler.request import Request
from inflight.scheduler.settings import SchedulingSettings
from inflight.scheduler.speculation import DraftPlanner
from tests.engine.drafters.support import draft_at_random, note_guesses, serve
from tests.engine.runners import test_gpu, test_newer_families
from tests.engine.runners.test_identical_bits import run
from tests.engine.runners.test_newer_families import assert_like_transformers
from tests.engine.stand_ins import Border
from tests.models.test_families import HYBRID
from tests.scheduler.harness import drain
from tests.support import save_tiny_model

SMALL = {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"], "head_dim": 64}
SMALL |= {"linear_num_key_heads": 1, "linear_num_value_heads": 2, "linear_key_head_dim": 8}
SETTINGS = SchedulingSettings(max_num_tokens=32, max_batch_size=8, block_size=4, kv_cache_tokens=160, speculate="ngram")
# Among two tokens, drafts are often right and often wrong.
COIN = SamplingParams(temperature=20, logit_bias={7: 100.0, 9: 100.0}, top_k=2, logprobs=5)
PREFIX = random.Random(0).choices([7, 9], k=30)
REQUESTS = [Request(id=str(at), prompt=[*PREFIX, at], max_tokens=40, params=COIN, seed=at) for at in range(6)]


@pytest.fixture(autouse=True)
def drafts_whatever_they_cost(monkeypatch):
    draft_at_random(monkeypatch)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("recurrent")
    return str(folder), save_tiny_model(folder, "qwen3_5_text", **HYBRID | SMALL).requires_grad_(False)


@pytest.fixture(scope="module")
def runner(saved):
    return ModelRunner(ModelSettings(model=saved[0]), SETTINGS)


@pytest.fixture(scope="module")
def alone(runner):
    return {each.id: run(runner, [each], 32, prefix_cache=False)[0][each.id] for each in REQUESTS}


@pytest.mark.parametrize("depth", [1, 2])
@pytest.mark.parametrize(
    ("settings", "what_happened"),
    [
        ({"budget": 7, "chunking": "equal"}, ["cached_tokens"]),
        ({"budget": 21, "policy": "max-utilization"}, ["pauses", "cached_tokens"]),
        ({"budget": 32, "policy": "mlfq(quantum=9)", "seats": 1, "speculate": "ngram"}, ["pauses", "cached_tokens"]),
        ({"budget": 32, "policy": "max-utilization", "speculate": "ngram"}, ["pauses", "accepted_draft_tokens"]),
    ],
)
def test_bits_are_the_same_alone_and_under_load(runner, alone, settings, what_happened, depth, monkeypatch):
    monkeypatch.setattr(runner, "depth", depth)
    said, stats = run(runner, REQUESTS, **settings)
    assert said == alone
    assert all(getattr(stats, each) for each in what_happened)
    assert "speculate" not in settings or stats.accepted_draft_tokens < stats.draft_tokens


@pytest.mark.parametrize("speculate", [None, "ngram"])
def test_five_turns_hit_the_cache_and_answer_as_without_it(saved, speculate):
    settings = SchedulingSettings(max_batch_size=1, kv_cache_tokens=2048, speculate=speculate)
    runner, rng = ModelRunner(ModelSettings(model=saved[0]), settings), random.Random(0)
    loop, text, turns = Loop(settings, runner), [], []
    for turn in range(5):
        before, text = len(text), text + rng.choices(range(300), k=30)
        loop.add(request := Request(id=str(turn), prompt=text, max_tokens=50, params=COIN, seed=turn))
        updates = drain(loop)
        assert updates[-1].cached_tokens >= 0.8 * before
        turns.append((request, [each.value for update in updates for each in update.logprobs]))
        text = text + [token for update in updates for token in update.tokens]
    for request, logprobs in turns:
        assert [value for _, value, _ in run(runner, [request], prefix_cache=False)[0][request.id]] == logprobs


@pytest.mark.parametrize("backend", ["reference", "cpu"])
def test_logprobs_are_transformers_through_chunks_pauses_hits_and_drafts(saved, backend, monkeypatch):
    monkeypatch.setattr(test_newer_families, "CROWDED", crowded := replace(SETTINGS, policy="max-utilization"))
    runner = ModelRunner(ModelSettings(model=saved[0], backend=backend, dtype="float32"), crowded)
    stats = assert_like_transformers(runner, saved[1], REQUESTS)
    assert stats.pauses and stats.cached_tokens and 0 < stats.accepted_draft_tokens < stats.draft_tokens


def test_triton_kernels_in_frozen_graphs_resume_from_a_copy_and_roll_drafts_back(saved, monkeypatch):
    monkeypatch.setattr(graphs, "BUCKETS", (32,))
    monkeypatch.setattr(test_newer_families, "CROWDED", settings := replace(SETTINGS, max_batch_size=1))
    runner = test_gpu.frozen_runner(saved[0], settings)
    prompt, sevens = [*range(10, 18), 7, 7, 7, 9, 5, 7, 7], SamplingParams(logit_bias={7: 100.0}, logprobs=5)
    requests = [Request(id=str(most), prompt=prompt, max_tokens=most, params=sevens) for most in (1, 12)]
    stats = assert_like_transformers(runner, saved[1], requests)
    assert stats.cached_tokens and 0 < stats.accepted_draft_tokens < stats.draft_tokens and runner.device.replays


@pytest.mark.parametrize("options", [{}, FP8], ids=str)
def test_no_step_waits_for_the_device_or_needs_another_binary(saved, monkeypatch, options):
    runner, settings = test_gpu.remote_runner(monkeypatch, saved[0], "ngram", **options)
    gpu = runner.model.kernels.gpu
    at_start = test_gpu.specialisations(gpu)
    runner._graphs, runner.device.waits = None, 0  # so that every size of step reaches the kernels
    with Border(runner.device):
        stats = test_gpu.serve(runner, settings, test_gpu.requests(7, 70, (9, 20), prefix=40))[3]
    assert stats.cached_tokens and stats.draft_tokens and runner.device.waits == stats.steps
    assert {each for each in test_gpu.specialisations(gpu) - at_start if each[0] != "sample_kernel"} == set()


@pytest.mark.parametrize(
    ("backend", "depth", "most"), [("reference", 2, 3), ("cpu", 1, 3), ("cpu", 2, 3), ("cpu", 2, 9)]
)
def test_a_recurrent_drafter_guesses_as_transformers_does(saved, monkeypatch, backend, depth, most):
    """It is the model itself, so it is always right for a greedy request, and often wrong for one that samples."""
    if most > 3:
        monkeypatch.setattr(
            DraftPlanner, "choose", lambda _, generating, *__: dict.fromkeys(range(len(generating)), most)
        )
    settings = replace(SETTINGS, speculate=saved[0], policy="max-utilization", max_batch_size=3, kv_cache_tokens=120)
    runner = ModelRunner(ModelSettings(model=saved[0], backend=backend, dtype="float32"), settings)
    runner.depth, guesses = depth, note_guesses(runner)
    load = [
        Request(
            id=str(at),
            prompt=PREFIX[: 1 + 9 * at],
            max_tokens=30,
            params=SamplingParams(temperature=at % 2 / 3),
            seed=at,
        )
        for at in range(4)
    ]
    tokens, stats = serve(runner, settings, [load])
    assert 0 < stats.accepted_draft_tokens < stats.draft_tokens
    assert max(len(guess.drafts) for guess in guesses) == min(most, 7)
    for guess in guesses:
        theirs = saved[1](torch.tensor([guess.text + guess.drafts[:-1]])).logits[0, -len(guess.drafts) :]
        torch.testing.assert_close(guess.logits, theirs, atol=1e-3, rtol=0)
    assert tokens == serve(runner, replace(settings, speculate=None), [load])[0]
