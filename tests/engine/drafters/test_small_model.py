"""A wrong drafter is only slow, so equal answers prove little: its logits are compared with transformers' too."""

import json
import random
import shutil
from dataclasses import replace

import pytest
import torch

from inflight import LLM, InflightError
from inflight.engine.drafters import passes, small_model
from inflight.engine.drafters.loading import read_drafter
from inflight.engine.forward import graphs
from inflight.engine.runners.model import ModelRunner
from inflight.kernels.reference import ReferenceKernels
from inflight.models.config import load_config
from inflight.models.settings import ModelSettings
from inflight.scheduler.settings import SchedulingSettings
from inflight.scheduler.speculation import DraftPlanner
from tests.engine.drafters.support import draft_at_random, note_guesses, serve, waves
from tests.engine.runners.test_gpu import model_of
from tests.engine.stand_ins import Lagging
from tests.support import save_tiny_model

PLAIN = SchedulingSettings(
    max_num_tokens=24, max_batch_size=3, block_size=4, kv_cache_tokens=64, policy="max-utilization"
)
PREFIX = random.Random(0).choices(range(300), k=22)


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """The target has windows and several cache groups. The drafter is its first layers, so it is sometimes right."""
    target, drafter = (tmp_path_factory.mktemp(name) for name in ("target", "drafter"))
    kinds = ["full_attention", "sliding_attention", "sliding_attention"]
    oracle = save_tiny_model(
        target, "qwen2", num_hidden_layers=3, layer_types=kinds, use_sliding_window=True, sliding_window=9
    )
    oracle.config.num_hidden_layers, oracle.config.layer_types, oracle.model.layers = (
        2,
        kinds[:2],
        oracle.model.layers[:2],
    )
    oracle.save_pretrained(drafter)
    return str(target), str(drafter), oracle.requires_grad_(False)


def assert_like_transformers(runner, settings, models, load):
    guesses = note_guesses(runner)
    tokens, stats = serve(runner, settings, load)
    assert tokens == serve(ModelRunner(model_of(models[0]), PLAIN), PLAIN, load)[0]
    assert 0 < stats.accepted_draft_tokens < stats.draft_tokens and stats.cached_tokens
    for guess in guesses:
        theirs = models[2](torch.tensor([guess.text + guess.drafts[:-1]])).logits[0, -len(guess.drafts) :]
        torch.testing.assert_close(guess.logits, theirs, atol=1e-3, rtol=0)
        assert guess.drafts == theirs.argmax(1).tolist()
    return stats


@pytest.mark.parametrize(("backend", "depth"), [("reference", 2), ("cpu", 1), ("cpu", 2)])
def test_drafts_are_the_small_models_through_prefix_hits_pauses_and_gaps(models, monkeypatch, backend, depth):
    draft_at_random(monkeypatch)
    monkeypatch.setattr(small_model, "CATCH_UP_TOKENS", 10)
    settings = replace(PLAIN, speculate=models[1], kv_cache_tokens=56)
    monkeypatch.setattr(graphs, "BUCKETS", (2, 8, 16))
    monkeypatch.setattr(ReferenceKernels, "capturable", True)
    runner = ModelRunner(model_of(models[0], backend), settings, Lagging() if backend == "reference" else None)
    runner.depth = depth
    load = [
        *waves(PREFIX, outputs=28),
        *([replace(each, id=each.id * 2) for each in wave] for wave in waves(PREFIX[::-1])),
    ]
    assert assert_like_transformers(runner, settings, models, load).pauses


def test_on_a_cpu_it_stops_once_it_doubts_its_own_drafts(models, monkeypatch):
    monkeypatch.setattr(DraftPlanner, "choose", lambda *_: {0: 4})
    monkeypatch.setattr(passes, "LEAST_CONFIDENCE", 0.005)
    settings = replace(PLAIN, speculate=models[1])
    runner = ModelRunner(model_of(models[0], "cpu"), settings)
    guesses = note_guesses(runner)
    serve(runner, settings, waves(PREFIX, count=1, outputs=30))
    early = [guess for guess in guesses if len(guess.text) < len(PREFIX) + 24]  # far from max_tokens
    assert len({len(guess.drafts) for guess in early}) > 1
    for guess in early:
        *before, last = (guess.logits.softmax(1).amax(1).cumprod(0) >= 0.005).tolist()
        assert all(before) and (not last or len(guess.drafts) == 4)


def test_it_computes_only_for_sequences_that_draft_and_a_shared_prefix_once(models, monkeypatch):
    settings = replace(PLAIN, speculate=models[1], kv_cache_tokens=512)
    runner, computed = ModelRunner(model_of(models[0]), settings), []
    compute = runner._speculation.drafter._compute
    runner._speculation.drafter._compute = lambda *given: (computed.append(len(given[1])), compute(*given))[1]
    monkeypatch.setattr(DraftPlanner, "choose", lambda *_: {})
    serve(runner, settings, waves(PREFIX * 4))
    assert computed == []
    monkeypatch.setattr(DraftPlanner, "choose", lambda _, generating, *__: dict.fromkeys(range(len(generating)), 1))
    stats = serve(runner, settings, waves(PREFIX * 4))[1]
    assert 88 < sum(computed) - 2 * stats.draft_tokens < 88 + 20


@pytest.mark.parametrize(
    "changes", [{"vocab_size": 200}, {"vocab_size": 400}, {"max_position_embeddings": 30}], ids=str
)
def test_a_drafter_may_pad_its_vocabulary_otherwise_or_be_shorter(models, tmp_path, monkeypatch, changes):
    draft_at_random(monkeypatch)
    save_tiny_model(tmp_path, **changes)
    settings, load = replace(PLAIN, speculate=str(tmp_path)), waves(PREFIX)
    tokens, stats = serve(ModelRunner(model_of(models[0]), settings), settings, load)
    assert stats.draft_tokens and tokens == serve(ModelRunner(model_of(models[0]), PLAIN), PLAIN, load)[0]


def test_what_cannot_draft_is_refused_by_name(tiny_chat_model, tmp_path):
    other = shutil.copytree(tiny_chat_model, tmp_path / "other")
    stored = json.loads((other / "tokenizer.json").read_text())
    (other / "tokenizer.json").write_text(json.dumps(stored, indent=1))  # the same, saved otherwise
    read_drafter(str(other), load_config(ModelSettings(model=tiny_chat_model)))
    vocabulary = stored["model"]["vocab"]
    vocabulary["a"], vocabulary["b"] = vocabulary["b"], vocabulary["a"]
    (other / "tokenizer.json").write_text(json.dumps(stored))
    with pytest.raises(InflightError, match=f"{other} cannot draft .* another tokenizer"):
        LLM(tiny_chat_model, speculate=other)
    with pytest.raises(InflightError, match="and its weights"):
        LLM(tiny_chat_model, speculate=tiny_chat_model, random_weights=True)
