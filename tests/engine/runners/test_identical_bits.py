"""On the real model and the cpu backend, a request's tokens and logprobs do not depend on the rest of the batch."""

import random

import pytest

from inflight import SamplingParams
from inflight.engine.build import LoopSettings
from inflight.engine.frontend.tokenizer import Tokenizer
from inflight.engine.loop import Loop
from inflight.engine.runners.model import ModelRunner
from inflight.models.checkpoints.files import open_checkpoint
from inflight.scheduler.request import Request
from inflight.scheduler.settings import SchedulingSettings
from tests.engine.drafters.support import draft_at_random
from tests.scheduler.harness import drain
from tests.support import MODEL

OPENING = (
    "Say it again and again: the tide comes in, and the tide goes out, and the gulls go up, and the tide comes in, "
)
ENDINGS = ("and the tide", "and the gulls", "and then, at last,", "but on Tuesdays the harbour master")


@pytest.fixture(scope="module")
def runner():
    settings = LoopSettings(
        model=MODEL, backend="cpu", block_size=16, kv_cache_tokens=160, max_batch_size=8, speculate="ngram"
    )
    return ModelRunner(settings, settings)


@pytest.fixture(scope="module")
def requests():
    tokenizer = Tokenizer(open_checkpoint(MODEL, None).folder)
    return [
        Request(
            id=str(index),
            prompt=tokenizer.encode(OPENING + ending),
            max_tokens=24,
            seed=index,
            params=SamplingParams(temperature=0.8 * (index > 0), top_p=0.95, logprobs=2, frequency_penalty=index / 10),
        )
        for index, ending in enumerate(ENDINGS)
    ]


def run(runner, requests, budget=512, seats=8, **settings):
    loop = Loop(SchedulingSettings(**settings), runner)
    loop.reconfigure({"max_num_tokens": budget, "max_batch_size": min(seats, budget)})
    for request in random.Random(budget).sample(requests, len(requests)):
        loop.add(request)
    said = {request.id: [] for request in requests}
    for update in drain(loop):
        said[update.id] += [
            (token, each.value, list(each.top)) for token, each in zip(update.tokens, update.logprobs, strict=True)
        ]
    return said, loop.stats()


@pytest.fixture(scope="module")
def alone(runner, requests):
    said = {each.id: run(runner, [each], prefix_cache=False)[0][each.id] for each in requests}
    assert all(len(tokens) == 24 for tokens in said.values())
    return said


@pytest.mark.parametrize(
    ("settings", "what_happened"),
    [
        ({"policy": "balanced"}, "cached_tokens"),
        ({"policy": "max-utilization", "prefix_cache": False, "budget": 21, "chunking": "equal"}, "pauses"),
        ({"policy": "mlfq(quantum=2)", "seats": 1}, "pauses"),
        ({"policy": "prefill-first", "budget": 7}, "cached_tokens"),
        ({"policy": "guaranteed-no-evict", "speculate": "ngram"}, "accepted_draft_tokens"),
        ({"policy": "guaranteed-no-evict", "speculate": "ngram", "depth": 2}, "accepted_draft_tokens"),
    ],
)
def test_bits_are_the_same_alone_and_under_load(runner, requests, alone, settings, what_happened, monkeypatch):
    draft_at_random(monkeypatch)
    monkeypatch.setattr(runner, "depth", settings.pop("depth", 1))
    said, stats = run(runner, requests, **settings)
    assert said == alone
    assert getattr(stats, what_happened)
