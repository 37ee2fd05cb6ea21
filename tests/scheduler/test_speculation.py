import pytest

from inflight.scheduler.request import Request
from tests.scheduler import harness
from tests.scheduler.harness import drain, toy_loop


def run(monkeypatch, right=True, count=1, depth=1, **fields):
    monkeypatch.setattr(harness, "next_token", lambda tokens: 1)
    monkeypatch.setattr(harness, "guess", lambda tokens, most: [int(right)] * most)
    loop = toy_loop(depth, speculate="ngram", max_num_tokens=8192 // 4, max_batch_size=64)
    for index in range(count):
        loop.add(Request(id=str(index), prompt=range(100), max_tokens=100, **fields))
    drain(loop)
    assert not loop.runner.faults
    return loop.stats()


@pytest.mark.parametrize("depth", [1, 2])
def test_drafts_grow_while_they_are_right(monkeypatch, depth):
    assert run(monkeypatch, depth=depth).steps < 15


def test_drafts_back_off_when_they_miss(monkeypatch):
    stats = run(monkeypatch, right=False)
    assert stats.accepted_draft_tokens == 0 < stats.draft_tokens <= 14


def test_a_request_with_a_grammar_has_no_drafts(monkeypatch):
    assert run(monkeypatch, grammar="any").draft_tokens == 0


def test_a_full_batch_has_no_drafts(monkeypatch):
    assert run(monkeypatch, count=20).draft_tokens == 0
